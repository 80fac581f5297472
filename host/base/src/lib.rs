//! What all of gin-rt's host crates share: errors, settings, the job, and the trait of a backend.
//! Depend on `gin-rt`, which re-exports the supported part.

pub mod backend;
pub mod config;
pub mod credentials;
mod data_type;
mod env;
pub mod error;
pub mod interface;
pub mod interrupt;
pub mod job;
pub mod kernels;
pub mod logging;
pub mod outcome;
pub mod ptx;
pub mod rank_names;
pub mod report;
pub mod topology;
pub mod units;

pub use config::{Backend, Config, ProxyCpus, Transport};
pub use data_type::DataType;
pub use error::{Error, ErrorKind, KernelFault, Result};
pub use job::Job;
pub use kernels::{ForeignKernel, Kernels, Params};
