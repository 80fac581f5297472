//! The host side of gin-rt: communicators, windows and kernel launch. Depend on `gin-rt`, which
//! re-exports it.
//!
//! | To find | Start at |
//! |---|---|
//! | How ranks connect | `setup`, whose first stage uses `bootstrap` |
//! | Which path a pair of ranks takes | `network/paths.rs` |
//! | How windows and buffers are made and freed | `memory` |
//! | How a kernel is launched, and how its error comes back | `launch` |
//! | How a put becomes a work request, and how to add a transport | The crate `gin-proxy` |
//! | Who decides that a rank has failed | `failure` |
//! | What happens at shutdown | `communicator/shutdown.rs`, and then `runtime/shutdown.rs` |
//! | What a backend must implement | `gin_base::backend` |

mod backends;
mod bootstrap;
mod communicator;
#[doc(hidden)]
pub mod doctor;
mod failure;
#[doc(hidden)]
pub mod internals;
mod launch;
mod local;
mod memory;
mod monitor;
mod network;
mod runtime;
mod setup;
#[doc(hidden)]
pub mod status;

pub use communicator::Communicator;
pub use communicator::signals::Signals;
pub use communicator::team::Team;
pub use communicator::{CallCounter, DescribedCall, PlanCalls};
#[doc(hidden)]
pub use gin_base::logging::{init_logging, mute_logging};
#[doc(hidden)]
pub use gin_base::rank_names::name_ranks;
pub use gin_base::report::{HangReport, RingState, SignalState};
pub use gin_base::{
    Backend, Config, DataType, Error, ErrorKind, ForeignKernel, Job, KernelFault, Kernels, Params,
    ProxyCpus, Result, Transport, include_kernels,
};
pub use gin_proxy::{
    CompletionError, ErrorReader, ErrorRecord, LinkLayer, Memory, RequestKind, Route, Status,
};
pub use launch::stream::{Graph, Stream};
pub use launch::{AnyWindow, Arg, Args, Bytes, DeviceHandle, Dims, Grid, Launch};
#[doc(hidden)]
pub use launch::{ByteRange, Listed};
pub use local::run_local;
#[doc(hidden)]
pub use local::run_setups;
pub use memory::{Buffer, UntypedBuffer, UntypedWindow, Window};
pub use monitor::Monitor;
#[doc(hidden)]
pub use runtime::Goodbye;
pub use runtime::Placement;
#[doc(hidden)]
pub use setup::FabricContext;
pub use setup::Setup;
