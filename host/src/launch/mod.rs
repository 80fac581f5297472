//! Launching kernels, and turning their faults into errors.
//!
//! A launch binds its arguments (`args`), checks its shape (`grid`), takes a slot for its fault record
//! (`slot`) and goes to a backend's queue (`call`). Waiting for it (`running`) ends in `outcome`.
//! The application's own launches share one lasting slot (`handle`), and end there too. `order` keeps a
//! plan's launches from overlapping on different streams.

mod args;
mod call;
mod grid;
mod handle;
mod order;
mod outcome;
mod running;
mod slot;
pub mod stream;

pub(crate) use args::Binder;
pub use args::{AnyWindow, Arg, Args, ByteRange, Bytes, Listed};
pub(crate) use call::{Call, Submitted};
pub use grid::{Dims, Grid};
pub use handle::DeviceHandle;
pub(crate) use order::{LaunchOrder, OrderState};
pub use running::Launch;
pub(crate) use running::{CapturedGraph, Work, finish_all};
