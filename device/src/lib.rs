//! What a gin-rt kernel calls. The same source runs on a GPU and on the CPU.
//!
//! ```
//! use gin_device::prelude::*;
//!
//! const ARRIVED: Signal = Signal::new(0);
//!
//! /// Sends `send` to the next rank and waits for the previous rank's data.
//! #[kernel]
//! pub fn shift(gin: Gin, send: Window<f32>, recv: Window<f32>) -> Result<(), Fault> {
//!     let block = gin.block();
//!     let arrived = ARRIVED.at(block.index());
//!     let next = (gin.rank() + 1) % gin.world_size();
//!     let previous = (gin.rank() + gin.world_size() - 1) % gin.world_size();
//!     gin.put_signal(block, next, recv.share_of(block), send.share_of(block), arrived)?;
//!     gin.wait_next_from(block, previous, arrived)?;
//!     gin.flush(block)
//! }
//! ```
//!
//! Start at [`Gin`] for communication, [`Group`] for cooperation between threads, and [`Buffer`]
//! for memory access.
#![no_std]
// Functions are `inline(always)` for the GPU, where a call costs registers and stack. The large
// ones are not inlined for the CPU, or kernels would take minutes to compile.
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch))]
// Only `#[kernel]` needs this feature, so it is enabled only under `gin-build`.
#![cfg_attr(gin_panic_handler, feature(const_type_name))]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

#[doc(hidden)]
pub mod abi;
#[doc(hidden)]
pub mod arch;
mod call;
#[doc(hidden)]
pub mod collective;
mod comm;
#[doc(hidden)]
pub mod copy;
#[doc(hidden)]
pub mod entry;
mod fault;
mod float;
mod gin;
mod group;
#[doc(hidden)]
pub mod inbox;
pub mod math;
mod memory;
mod mirror;
#[doc(hidden)]
pub mod observe;
mod print;
#[doc(hidden)]
pub mod ring;
mod spin;
mod team;

pub use arch::Scope;
pub use bytemuck::{Pod, Zeroable};
pub use comm::{Counter, Issuer, PendingFlush, Signal, SignalUpdate, Strided};
pub use entry::{Kernel, Param, enter};
pub use fault::{Fatal, Fault, FaultKind};
pub use float::{Bf16, F8E4M3, F8E5M2, F16};
pub use gin::Gin;
pub use gin_macros::kernel;
#[doc(hidden)]
pub use gin_macros::kernel_of_gin_rt;
pub use group::{Block, EachLane, Group, Stride, Thread, Warp};
pub use memory::{Atomic, AtomicInteger, AtomicValue, Buffer, Packet, Remote, Window};
pub use team::Team;

/// Everything that a typical kernel needs.
pub mod prelude {
    pub use crate::{
        Bf16, Block, Buffer, Counter, F8E4M3, F8E5M2, F16, Fatal, Fault, FaultKind, Gin, Group,
        Packet, Remote, Scope, Signal, Strided, Team, Thread, Warp, Window, debug_print, kernel,
        math,
    };
    pub use core::sync::atomic::Ordering;
    pub use core::time::Duration;
}
