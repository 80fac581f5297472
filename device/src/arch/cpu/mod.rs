//! The CPU's equivalents of the PTX instructions.

mod direct;
mod float;
mod memory;
mod thread;
mod word;

pub use direct::*;
pub use float::*;
pub use memory::*;
pub use thread::*;
pub use word::*;
