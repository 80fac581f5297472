//! The benchmarks of halo exchange and pencil transposes, on cubes.

mod cubes;
mod halo;
mod transpose;

pub use halo::HALO;
pub use transpose::TRANSPOSE;
