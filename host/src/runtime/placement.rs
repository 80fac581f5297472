//! Where a rank runs, and how it reaches its peers.

use gin_base::config::{Backend, Transport};
use gin_proxy::Memory;

/// What a rank really runs on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// The host's name.
    pub host: String,
    /// What runs the kernels.
    pub backend: Backend,
    /// The GPU or CPU, described for people.
    pub device: String,
    /// The path to each rank, this one included. None is `Auto`.
    pub paths: Vec<Transport>,
    /// This rank's node. Nodes are numbered in the order of their first ranks.
    pub node: usize,
    /// This rank's place on its node.
    pub local_rank: usize,
    /// Each rank's number in the communicator that this one was shrunk from, or else in this one.
    pub former_ranks: Vec<usize>,
    /// Each context's RDMA port, or nothing if the transport uses none.
    pub nics: Vec<String>,
    /// Where this rank keeps the signals that come through a proxy.
    pub signal_memory: Memory,
}
