//! Buffers and windows: the host's handles to memory that kernels use.
//!
//! `untyped` holds the logic, with the element type as a run-time value. `typed` wraps it in the
//! generic `Buffer<T>` and `Window<T>`.

mod storage;
mod typed;
mod untyped;
pub(crate) mod users;
pub mod windows;

pub(crate) use storage::{Hold, Storage, await_users_of, is_any_dropped_memory_kept};
pub(crate) use typed::layout_of;
pub use typed::{Buffer, Window};
pub use untyped::{UntypedBuffer, UntypedWindow};
pub(crate) use untyped::{adopt, bytes_of};
