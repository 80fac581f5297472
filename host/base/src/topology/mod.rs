//! Where ranks run: which of them share a node, which GPU a rank takes, and which NICs and cores are near it.

mod gpu;
mod locality;
mod nodes;
mod pinning;
mod sysfs;
#[cfg(test)]
mod tests;

pub use gpu::choose_gpu;
pub use locality::{GpuLocality, gpus_on_bus};
pub use nodes::{Nodes, RankLocation};
pub use pinning::Pinning;
pub use sysfs::{Distance, all_cpus_have_local_memory};
