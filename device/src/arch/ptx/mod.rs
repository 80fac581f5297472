//! All of the crate's inline PTX. It needs sm_70; `cfg(gin_sm90)` selects faster forms.
//!
//! Only `core` and register operands are used, so that other Rust-to-PTX compilers can build it.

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
