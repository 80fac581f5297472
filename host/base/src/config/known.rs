//! Catching mistyped variable names.

use crate::logging;
use std::sync::Once;

/// Every `GIN_*` variable that some part of gin-rt reads.
pub(super) const VARIABLES: &[&str] = &[
    "GIN_ALLOW_FALLBACK",
    "GIN_BACKEND",
    "GIN_CONTEXTS",
    "GIN_DUMP_DIR",
    "GIN_GPU",
    "GIN_IB_DISABLE",
    "GIN_IB_FAILOVER",
    "GIN_IB_GID_INDEX",
    "GIN_IB_HCA",
    "GIN_IB_PKEY",
    "GIN_IB_RETRIES",
    "GIN_IB_SL",
    "GIN_IB_TC",
    "GIN_IB_TIMEOUT",
    "GIN_LOCAL_RANK",
    "GIN_LOG",
    "GIN_MAX_MESSAGE",
    "GIN_PEER_TIMEOUT",
    "GIN_PRETEND_NODE_SIZE",
    "GIN_PROXY_CPUS",
    "GIN_PROXY_SPIN",
    "GIN_PROXY_THREADS",
    "GIN_PTX_TARGET_DIR",
    "GIN_QUEUE_DEPTH",
    "GIN_RANK",
    "GIN_RING_DEPTH",
    "GIN_ROOT",
    "GIN_SEED",
    "GIN_SIGNALS",
    "GIN_SOCKET_IFNAME",
    "GIN_TCP_SOCKETS",
    "GIN_TIMEOUT",
    "GIN_TOKEN",
    "GIN_TRACE",
    "GIN_TRANSPORT",
    "GIN_WORLD_SIZE",
];

/// Warns of each `GIN_*` variable that nothing reads. Only a process's first call does anything.
pub fn warn_of_unknown_variables() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let names = std::env::vars_os().map(|(name, _)| name);
        names.filter_map(|name| complaint(&name.to_string_lossy())).for_each(logging::warn);
    });
}

/// The value is left out, since it may be a token under a mistyped name.
fn complaint(name: &str) -> Option<String> {
    let upper = name.to_uppercase();
    let typed = upper.strip_prefix("GIN_").filter(|_| !VARIABLES.contains(&name))?;
    // One measure favours a shared start, and the other few edits. Each alone suggests odd names.
    let likeness = |known: &str| {
        let known = &known["GIN_".len()..];
        strsim::jaro_winkler(typed, known) + strsim::normalized_levenshtein(typed, known)
    };
    let nearest = VARIABLES.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(format!("{name} is set, but gin-rt has no such variable; the nearest is {nearest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_name_is_answered_with_the_one_that_was_meant() {
        for (typed, meant) in [
            ("GIN_TIMOUT", "GIN_TIMEOUT"),
            ("GIN_WORLDSIZE", "GIN_WORLD_SIZE"),
            ("GIN_IB_RETRY_CNT", "GIN_IB_RETRIES"),
            ("GIN_IB_GID", "GIN_IB_GID_INDEX"),
            ("GIN_LOG_LEVEL", "GIN_LOG"),
            ("gin_transport", "GIN_TRANSPORT"),
        ] {
            let message = complaint(typed).unwrap();
            assert!(message.starts_with(typed) && message.ends_with(meant), "{message}");
        }
    }

    #[test]
    fn known_and_foreign_names_pass() {
        for name in ["GIN_TOKEN", "GIN_LOCAL_RANK", "NCCL_GIN_TYPE", "GINKGO_EDITOR", "PATH"] {
            assert_eq!(complaint(name), None);
        }
    }
}
