//! The settings of the verbs transport.

use crate::health::Health;
use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::Duration;

/// The settings that one rank opens its NICs and connects its queue pairs with.
#[derive(Clone)]
pub struct Options {
    pub rank: usize,
    pub world: usize,
    /// This rank's index on its node, which spreads the node's ranks over its NICs.
    pub local_rank: usize,
    pub contexts: usize,
    pub queue_depth: u32,
    /// A list of devices in the syntax of `GIN_IB_HCA`.
    pub devices: Option<String>,
    pub locality: Option<Arc<dyn Locality>>,
    pub gid_index: Option<u8>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub partition: Partition,
    /// The queue pairs' `timeout`: an acknowledgement is overdue after 4.096 µs times 2 to this
    /// power, or never if it is 0.
    pub ack_timeout: u8,
    pub retries: u8,
    /// How long a lane that has lost its connection looks for another. `None` switches failover
    /// off.
    pub failover: Option<Duration>,
    /// The communicator's health, which says which peers are gone and whose errors these are.
    pub health: Arc<Health>,
    /// Prints a warning that the user sees even with logging off.
    pub warn: fn(fmt::Arguments),
    pub sources: Sources,
}

/// Tells which RDMA devices are near this rank's GPU.
pub trait Locality: Debug + Send + Sync {
    /// Returns the indices of the `devices` that this rank should use, or none if that is unknown.
    /// `devices` names a device once for each of its ports.
    fn preferred(&self, devices: &[&str]) -> Vec<usize>;
}

/// How the user has chosen the InfiniBand partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partition {
    /// The first entry of the port's table.
    Default,
    /// The entry with this key, with or without its membership bit.
    Key(u16),
    /// The entry at this index.
    Index(u16),
}

/// The names of the environment variables that errors mention: gin-rt's, or NCCL's where those were
/// read.
#[derive(Clone, Copy, Debug)]
pub struct Sources {
    pub devices: &'static str,
    pub gid_index: &'static str,
    pub partition: &'static str,
}
