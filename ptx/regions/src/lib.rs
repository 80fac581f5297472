//! The kernel behind gin-rt's halo exchanges and pencil transposes.
//!
//! Both copy parts of arrays between ranks in a pattern that never changes. So the host works the
//! pattern out once, as [`tables`] of copy jobs and messages, and one kernel, [`exchange()`],
//! follows them. It is safe code on the device API, and its protocol is described in `protocol`.
//!
//! This crate is internal and changes between releases. Copy from it freely.
#![no_std]
#![forbid(unsafe_code)]

mod copy;
mod protocol;
mod stopwatch;
pub mod tables;
mod task_queue;
mod transpose;
mod unmapped;

pub use copy::LONG_ROW;
pub use protocol::exchange;
pub use transpose::{SHARED_BYTES_PER_WARP, tile_side};
