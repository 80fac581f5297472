//! Which ranks share a node.
//!
//! A *node* is a set of ranks that can map each other's memory and reach each other over loopback.
//! Containers on one host are separate nodes unless they share the namespaces for that.

use crate::error::printable;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::hash::Hash;
use std::os::unix::fs::MetadataExt;

/// Where a rank runs: its host, namespaces, user and process.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RankLocation {
    /// The host's name.
    pub host: String,
    /// Tells apart hosts that have the same name.
    boot_id: String,
    network_namespace: u64,
    pid_namespace: u64,
    user: u32,
    /// A number that is equal for ranks that are threads of one process.
    pub process: u64,
}

impl RankLocation {
    /// That of the calling thread.
    pub fn of_process() -> Self {
        let namespace = |kind: &str| {
            std::fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(0, |file| file.ino())
        };
        Self {
            host: printable(&rustix::system::uname().nodename().to_string_lossy()),
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            network_namespace: namespace("net"),
            pid_namespace: namespace("pid"),
            user: rustix::process::geteuid().as_raw(),
            process: gin_proxy::shm::process_identity(),
        }
    }

    /// What is equal for ranks that reach each other over loopback.
    pub(crate) fn loopback_key(&self) -> (&str, &str, u64) {
        (&self.host, &self.boot_id, self.network_namespace)
    }

    /// What is equal for ranks of one node. They open each other's memory through `/proc`.
    fn node_key(&self) -> impl Copy + Eq + Hash {
        (self.loopback_key(), self.pid_namespace, self.user)
    }
}

/// A job's ranks, grouped into nodes. The nodes are numbered in the order of their first ranks.
pub struct Nodes {
    /// By rank: its node, and its place among that node's ranks.
    places: Vec<(usize, usize)>,
}

impl Nodes {
    /// Groups `ranks`. With a `pretend_size`, each real node is cut into nodes of that many ranks.
    pub fn new(ranks: &[RankLocation], pretend_size: Option<usize>) -> Self {
        Self::of_keys(ranks.iter().map(RankLocation::node_key), pretend_size)
    }

    /// As `new`, from a key for each rank. Ranks with equal keys share a real node.
    pub fn of_keys<K: Copy + Eq + Hash>(
        keys: impl Iterator<Item = K>,
        pretend_size: Option<usize>,
    ) -> Self {
        let node_size = pretend_size.unwrap_or(usize::MAX);
        let mut ranks_so_far = HashMap::new();
        let mut node_numbers = HashMap::new();
        let mut places = Vec::new();
        for key in keys {
            let earlier: &mut usize = ranks_so_far.entry(key).or_default();
            let next_number = node_numbers.len();
            let node = *node_numbers.entry((key, *earlier / node_size)).or_insert(next_number);
            places.push((node, *earlier % node_size));
            *earlier += 1;
        }
        Self { places }
    }

    /// The number of `rank`'s node.
    pub fn node(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    /// The place of `rank` among the ranks of its node.
    pub fn local_rank(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    /// Whether all ranks are on one node.
    pub fn is_single(&self) -> bool {
        self.places.iter().all(|&(node, _)| node == 0)
    }

    /// The ranks of `rank`'s node, and those of its rail, which have the same local rank as it.
    pub fn teams(&self, rank: usize) -> [Vec<u32>; 2] {
        let mut of_node = Vec::new();
        let mut of_rail = Vec::new();
        for other in 0..self.places.len() {
            if self.node(other) == self.node(rank) {
                of_node.push(other as u32);
            }
            if self.local_rank(other) == self.local_rank(rank) {
                of_rail.push(other as u32);
            }
        }
        [of_node, of_rail]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(hosts: &str, pretend_size: Option<usize>) -> Nodes {
        let rank = |host: char| RankLocation { host: host.into(), ..RankLocation::default() };
        Nodes::new(&hosts.chars().map(rank).collect::<Vec<_>>(), pretend_size)
    }

    #[test]
    fn nodes_may_be_uneven_and_interleaved() {
        let nodes = nodes("babcab", None);
        assert_eq!(nodes.places, [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)]);
        assert_eq!(nodes.teams(2), [vec![0, 2, 5], vec![2, 4]]);
        assert_eq!(nodes.teams(3), [vec![3], vec![0, 1, 3]]);
    }

    #[test]
    fn pretend_nodes_never_span_hosts() {
        assert_eq!(nodes("aaabb", Some(2)).places, [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1)]);
    }

    #[test]
    fn only_another_process_is_still_the_same_node() {
        let first = RankLocation::default;
        let ranks = [
            first(),
            RankLocation { process: 1, ..first() },
            RankLocation { boot_id: "other".into(), ..first() },
            RankLocation { network_namespace: 1, ..first() },
            RankLocation { pid_namespace: 1, ..first() },
            RankLocation { user: 1, ..first() },
        ];
        let nodes = Nodes::new(&ranks, None);
        assert_eq!(Vec::from_iter((0..6).map(|rank| nodes.node(rank))), [0, 0, 1, 2, 3, 4]);
    }
}
