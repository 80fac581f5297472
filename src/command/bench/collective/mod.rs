//! The benchmarks of the collectives, which are replayed from a graph and timed between two small kernels.

pub mod grids;
pub mod moe;
mod rows;
pub mod standard;
mod timer;
