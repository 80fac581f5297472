//! What `gin-sim` needs to build a [`Communicator`] out of its own parts. It is not a supported API.
//!
//! The simulator supplies a device, a [`Network`] and a way for gossip of failures to travel. Everything
//! else in a simulated communicator is this crate's real code.

pub use crate::communicator::Shrinker;
pub use crate::failure::{
    FailureHandler, Gossip, GossipChannel, Quorum, ShrinkEnvironment, ShrinkPlan, shrink,
};
pub use crate::network::{AddedWindow, Control, Network, Prepare, Step, drain_verdict};
pub use crate::runtime::shared::{SharedMemory, Wiring};
pub use crate::runtime::{Parts, Runtime, error_of_record};
pub use gin_base::topology::Nodes;

use crate::communicator::Communicator;
use crate::runtime::Placement;
use gin_base::backend::Queue;
use gin_base::{Backend, Transport};
use gin_proxy::Memory;
use std::sync::Arc;

/// Assembles a communicator whose default stream is `queue`.
pub fn communicator(
    runtime: Runtime,
    queue: Arc<dyn Queue>,
    placement: Placement,
    shrinker: Box<dyn Shrinker>,
) -> gin_base::Result<Communicator> {
    Communicator::new(runtime, queue, placement, shrinker)
}

/// The placement of a simulated `rank`, which has no NICs. `paths` has its path to each peer.
pub fn simulated_placement(
    rank: usize,
    nodes: &Nodes,
    device: String,
    paths: Vec<Transport>,
    former_ranks: Vec<usize>,
) -> Placement {
    Placement {
        host: format!("simulated node {}", nodes.node(rank)),
        backend: Backend::Sim,
        device,
        paths,
        node: nodes.node(rank),
        local_rank: nodes.local_rank(rank),
        former_ranks,
        nics: Vec::new(),
        signal_memory: Memory::Host,
    }
}
