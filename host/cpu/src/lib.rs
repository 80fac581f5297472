//! The CPU backend, which runs kernels with no GPU. Depend on `gin-rt`, which uses it.
//!
//! A kernel runs on one OS thread: its stream's, or one that waits for it. Every GPU thread is a coroutine on
//! that thread, and gives way at waits, at barriers and, now and then, at atomics.
//!
//! | Module | Holds | The simulator |
//! |---|---|---|
//! | `device` | [`Cpu`]: memory, and the limits of a launch | Wraps it |
//! | `hooked` | The CPU with some calls replaced, for tests | |
//! | `queue` | A stream's order, and graphs | Shares it |
//! | `kernel`, `coroutine`, `panics` | One launch, and one turn of one of its threads | Shares them |
//! | `block` | A block's barriers, shuffles and votes | Shares it |
//! | `worker`, `scheduler` | The OS thread of a launch, on which threads take turns in a fixed order | Has its own |
//! | `stacks` | A pool of coroutine stacks | Has its own, for far more threads |

mod block;
mod coroutine;
mod device;
mod hooked;
mod kernel;
mod panics;
mod queue;
mod scheduler;
mod stacks;
mod worker;

pub use block::{BlockState, StuckThread};
pub use coroutine::{Suspender, ThreadCoroutine};
pub use device::{Cpu, refuse_foreign};
#[doc(hidden)]
pub use hooked::{Hooked, Hooks};
pub use kernel::{Kernel, SHARED_MEMORY_FILL};
pub use panics::panic_message;
pub use queue::{CpuQueue, Runner};
pub use stacks::{STACK_BYTES, mapping_limit};
