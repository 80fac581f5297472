//! Choosing the path between two ranks: direct, shm, verbs or tcp.

use gin_base::config::Transport;
use serde::{Deserialize, Serialize};

/// The paths that a rank can use towards one peer. Each error says why it cannot.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerCapabilities {
    pub direct: Result<(), String>,
    pub verbs: Result<(), String>,
}

/// The path to one peer, with the reason for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathChoice {
    pub path: Transport,
    pub why: String,
}

/// Chooses the path between two ranks, each of which comes with its capabilities towards the other.
/// Both ranks make this call, and get the same path. It fails if `wanted` is a path that they cannot use.
pub fn choose(
    wanted: Transport,
    same_node: bool,
    ends: [(usize, &PeerCapabilities); 2],
) -> Result<PathChoice, String> {
    let direct = on_both_ends(ends.map(|(rank, capabilities)| (rank, &capabilities.direct)));
    let verbs = on_both_ends(ends.map(|(rank, capabilities)| (rank, &capabilities.verbs)));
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
            let [(a, _), (b, _)] = ends;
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

/// Succeeds if both ranks have a capability, and otherwise says which has not, and why.
fn on_both_ends(ends: [(usize, &Result<(), String>); 2]) -> Result<(), String> {
    for (rank, capability) in ends {
        if let Err(why) = capability {
            return Err(format!("on rank {rank}, {why}"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use Transport::*;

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
