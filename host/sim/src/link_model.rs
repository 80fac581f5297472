//! The costs from which the simulator estimates time.

use gin_base::error::{Result, fail};
use std::fmt;
use std::time::Duration;

/// A simple network, in which every rank has a NIC and a port to the other ranks of its node.
///
/// Each sends one message at a time, and a NIC also receives one at a time. A put with a signal is
/// two messages. Computing takes no time, and switches are never congested.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkModel {
    latency: Duration,
    bandwidth: f64,
    message_rate: f64,
    node_latency: Duration,
    node_bandwidth: f64,
}

impl Default for LinkModel {
    fn default() -> Self {
        Self {
            latency: Duration::from_micros(5),
            bandwidth: 50e9,
            message_rate: 20e6,
            node_latency: Duration::from_micros(1),
            node_bandwidth: 300e9,
        }
    }
}

impl LinkModel {
    /// From a kernel's call until a small message has arrived. The default is 5 µs.
    #[must_use]
    pub fn latency(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }

    /// A NIC's bytes a second, each way. The default is 50 GB/s.
    #[must_use]
    pub fn bandwidth(self, bandwidth: f64) -> Self {
        Self { bandwidth, ..self }
    }

    /// A NIC's messages a second, each way. The default is 20 million.
    #[must_use]
    pub fn message_rate(self, message_rate: f64) -> Self {
        Self { message_rate, ..self }
    }

    /// The latency of the direct path. The default is 1 µs.
    #[must_use]
    pub fn node_latency(self, node_latency: Duration) -> Self {
        Self { node_latency, ..self }
    }

    /// A rank's bytes a second on the direct path. The default is 300 GB/s.
    #[must_use]
    pub fn node_bandwidth(self, node_bandwidth: f64) -> Self {
        Self { node_bandwidth, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let rates = [self.bandwidth, self.message_rate, self.node_bandwidth];
        if !rates.iter().all(|&rate| rate >= 1.0)
            || self.latency.max(self.node_latency).as_secs() >= 1
        {
            fail!(
                InvalidInput,
                "a link model's rates must be at least 1, and its latencies below 1 s: {self}"
            );
        }
        Ok(())
    }
}

impl fmt::Display for LinkModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?}, {} GB/s and {} M messages/s between nodes; {:?} and {} GB/s within one",
            self.latency,
            self.bandwidth / 1e9,
            self.message_rate / 1e6,
            self.node_latency,
            self.node_bandwidth / 1e9
        )
    }
}

/// One direction of a NIC or a port, which carries one message at a time.
#[derive(Clone, Copy, Default)]
struct Channel {
    /// When its last message will have passed, in nanoseconds.
    free_at: f64,
}

impl Channel {
    /// Queues a message that is ready at `ready` and takes `cost` nanoseconds. Returns when it has passed.
    fn carry(&mut self, ready: f64, cost: f64) -> u64 {
        self.free_at = self.free_at.max(ready) + cost;
        self.free_at.ceil() as u64
    }
}

/// The links of one process.
#[derive(Clone, Copy, Default)]
struct ProcessLinks {
    nic_out: Channel,
    nic_in: Channel,
    /// Its port to the other ranks of its node.
    direct_out: Channel,
}

/// A [`LinkModel`] in use: how busy each process's links are. All times are in nanoseconds.
pub struct Links {
    model: LinkModel,
    /// By process.
    processes: Vec<ProcessLinks>,
}

impl Links {
    pub fn new(model: LinkModel, processes: usize) -> Self {
        Self { model, processes: vec![ProcessLinks::default(); processes] }
    }

    /// The latency between nodes.
    pub fn latency(&self) -> u64 {
        self.model.latency.as_nanos() as u64
    }

    /// How long a message keeps a NIC busy.
    fn nic_cost(&self, bytes: u64) -> f64 {
        1e9 * (bytes as f64 / self.model.bandwidth).max(1.0 / self.model.message_rate)
    }

    /// Sends a message, and returns when its last byte reaches the receiver's NIC.
    pub fn send(&mut self, sender: usize, now: u64, bytes: u64) -> u64 {
        let cost = self.nic_cost(bytes);
        self.processes[sender].nic_out.carry(now as f64, cost).saturating_add(self.latency())
    }

    /// Receives a message whose last byte has just come, and returns when it is in memory. That is now
    /// if the NIC was idle, since it has then taken the message in as it came.
    pub fn receive(&mut self, receiver: usize, now: u64, bytes: u64) -> u64 {
        let cost = self.nic_cost(bytes);
        self.processes[receiver].nic_in.carry(now as f64 - cost, cost).max(now)
    }

    /// Returns when a thread will have copied `bytes` on the direct path, and waited for the node's latency
    /// `crossings` times.
    pub fn copy_directly(&mut self, process: usize, now: u64, bytes: u64, crossings: u64) -> u64 {
        let cost = 1e9 * bytes as f64 / self.model.node_bandwidth;
        let copied = self.processes[process].direct_out.carry(now as f64, cost);
        copied.saturating_add(crossings * self.model.node_latency.as_nanos() as u64)
    }
}
