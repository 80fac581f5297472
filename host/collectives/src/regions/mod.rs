//! Region exchange, on which halos and transposes are built: copies of fixed parts of arrays between ranks.
//!
//! The host works everything out when the plan is made, in these steps:
//!
//! | File | Step |
//! |---|---|
//! | `pattern` | Which points go to which rank. A halo or a transpose builds this from its `domain`s. |
//! | `routing` | Whether each transfer lands in place or in an inbox, and where those lie |
//! | `schedule`, `copies` | The copy jobs, messages and receive stages for those transfers |
//! | `tables` | That schedule on the device, and the launches that run it |
//!
//! `exchange` drives those steps. A call then only checks its windows' `lengths` and queues the launches
//! of one kernel, which is in `gin-region-kernels`.

mod copies;
mod domain;
mod exchange;
mod lengths;
mod pattern;
mod routing;
mod schedule;
mod tables;

pub use domain::Domain;
pub(crate) use domain::{Domain3, MAX_BYTES, part_of};
pub(crate) use exchange::{RegionExchange, Settings};
pub(crate) use lengths::RequiredLengths;
pub(crate) use pattern::{Pattern, Region, RegionView, Transfer};
pub(crate) use routing::Field;
pub use routing::Receive;
pub(crate) use tables::Phase;
