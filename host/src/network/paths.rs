//! Which ranks share a node, and which path each pair takes.

use gin_base::config::Transport;
use gin_base::error::printable;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::hash::Hash;
use std::os::unix::fs::MetadataExt;

/// Where a rank runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankLocation {
    pub host: String,
    /// With the host's name, the same for ranks that can map each other's memory and share a loopback.
    system: String,
    pub process: u64,
}

impl RankLocation {
    pub fn of_process() -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespaces = ["net", "pid"].map(|kind| {
            std::fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(0, |file| file.ino())
        });
        Self {
            host: printable(&rustix::system::uname().nodename().to_string_lossy()),
            system: format!("{boot} {namespaces:?} {}", rustix::process::geteuid().as_raw()),
            process: gin_proxy::shm::process_identity(),
        }
    }
}

/// The job's ranks, grouped into nodes that are numbered in the order of their first ranks.
pub struct Nodes {
    /// By rank: its node, and its place there.
    places: Vec<(usize, usize)>,
}

impl Nodes {
    /// With a `pretend_size`, each real node is cut into nodes of that many ranks.
    pub fn new(ranks: &[RankLocation], pretend_size: Option<usize>) -> Self {
        Self::of_keys(ranks.iter().map(|rank| (&rank.host, &rank.system)), pretend_size)
    }

    /// Ranks with equal keys share a real node.
    pub fn of_keys<K: Copy + Eq + Hash>(
        keys: impl Iterator<Item = K>,
        pretend_size: Option<usize>,
    ) -> Self {
        let mut seen = HashMap::new();
        let mut numbers = HashMap::new();
        let size = pretend_size.unwrap_or(usize::MAX);
        let place = |key: K| {
            let earlier: usize = *seen.entry(key).and_modify(|count| *count += 1).or_default();
            let next = numbers.len();
            (*numbers.entry((key, earlier / size)).or_insert(next), earlier % size)
        };
        Self { places: keys.map(place).collect() }
    }

    pub fn node(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    pub fn local_rank(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    pub fn is_single(&self) -> bool {
        self.places.iter().all(|place| place.0 == 0)
    }

    /// The ranks of `rank`'s node, and those of its rail.
    pub fn teams(&self, rank: usize) -> [Vec<u32>; 2] {
        [Self::node, Self::local_rank].map(|key| {
            let ranks = (0..self.places.len()).filter(|&other| key(self, other) == key(self, rank));
            ranks.map(|other| other as u32).collect()
        })
    }
}

/// What a rank can do towards one peer, or why not.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerCapabilities {
    pub direct: Result<(), String>,
    pub verbs: Result<(), String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathChoice {
    pub path: Transport,
    pub why: String,
}

/// The path between two ranks, which both work out alike.
pub fn choose(
    wanted: Transport,
    same_node: bool,
    ends: [(usize, &PeerCapabilities); 2],
) -> Result<PathChoice, String> {
    let both = |ability: fn(&PeerCapabilities) -> &Result<(), String>| {
        let of_end = |&(rank, end): &(usize, _)| {
            ability(end).clone().map_err(|why| format!("on rank {rank}, {why}"))
        };
        ends.iter().try_for_each(of_end)
    };
    let direct = both(|end| &end.direct);
    let verbs = both(|end| &end.verbs);
    let (path, why) = match (wanted, same_node) {
        (Transport::Auto, true) => match direct {
            Ok(()) => (Transport::Direct, "it is on this node".into()),
            Err(why) => (Transport::Shm, format!("it is on this node, but {why}")),
        },
        (Transport::Auto, false) => match verbs {
            Ok(()) => (Transport::Verbs, "it is on another node, and both have RDMA".into()),
            Err(why) => (Transport::Tcp, format!("it is on another node, and {why}")),
        },
        (Transport::Direct | Transport::Shm, false) => {
            let [a, b] = ends.map(|end| end.0);
            return Err(format!(
                "the {wanted} path needs all ranks on one node, but ranks {a} and {b} are not; use auto"
            ));
        }
        (Transport::Direct, true) => {
            direct.map_err(|why| format!("the direct path cannot be used: {why}"))?;
            (wanted, "it was asked for".into())
        }
        _ => (wanted, "it was asked for".into()),
    };
    Ok(PathChoice { path, why })
}

#[cfg(test)]
mod tests {
    use super::*;
    use Transport::*;

    fn nodes(hosts: &str, pretend_size: Option<usize>) -> Nodes {
        let rank =
            |host: char| RankLocation { host: host.into(), system: String::new(), process: 0 };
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
    fn auto_takes_the_best_path_that_both_ends_have() {
        let able = PeerCapabilities { direct: Ok(()), verbs: Ok(()) };
        let unable =
            PeerCapabilities { direct: Err("no link".into()), verbs: Err("no NIC".into()) };
        let between =
            |wanted, same_node, other| choose(wanted, same_node, [(0, &able), (5, other)]);
        for (same_node, other, path, why) in [
            (true, &able, Direct, "this node"),
            (true, &unable, Shm, "on rank 5, no link"),
            (false, &able, Verbs, "both have RDMA"),
            (false, &unable, Tcp, "on rank 5, no NIC"),
        ] {
            let choice = between(Auto, same_node, other).unwrap();
            assert!(choice.path == path && choice.why.contains(why), "{choice:?}");
        }
        assert_eq!(between(Tcp, true, &able).unwrap().path, Tcp);
        assert!(between(Shm, false, &able).unwrap_err().contains("ranks 0 and 5"));
        assert!(between(Direct, true, &unable).unwrap_err().contains("on rank 5, no link"));
    }
}
