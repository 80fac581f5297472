//! The layout of the memory that a kernel shares with its host and proxy. It is internal, and
//! changes between releases.

mod descriptor;
mod inbox;
mod layout;
mod record;
mod waits;

pub use descriptor::*;
pub use inbox::*;
pub use layout::*;
pub use record::*;
pub use waits::*;

/// Whether a counter that may wrap has reached `target`.
#[inline(always)]
pub fn reached(value: u64, target: u64) -> bool {
    value.wrapping_sub(target) as i64 >= 0
}
