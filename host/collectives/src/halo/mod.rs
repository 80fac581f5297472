//! Halo exchange, on structured grids and on meshes.
//!
//! `structured` and `unstructured` work out who owns each halo point. `plan` makes a region exchange of
//! that pattern.

mod options;
mod plan;
mod structured;
mod unstructured;

pub use options::HaloOptions;
pub use plan::{Halo, Neighbour, PendingHalo};
