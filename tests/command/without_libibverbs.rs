//! A build with the `verbs` feature, on a machine whose libibverbs cannot be loaded.

use crate::support::{assert_fails, bench, gin, rows};
use serde_json::Value;
use std::process::Command;
use tempfile::TempDir;

/// Hides the installed library behind an empty file, for as long as the returned folder exists. A
/// program that was linked against the library would then not even start.
fn hide_libibverbs(command: &mut Command) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    let inherited = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    command.env("LD_LIBRARY_PATH", format!("{}:{inherited}", folder.path().display()));
    folder
}

#[test]
fn auto_joins_nodes_over_tcp() {
    let mut command = bench("put-latency --ranks-per-node 1 --sizes 8 --iters 1 --json");
    let _folder = hide_libibverbs(&mut command);
    let output = command.env("GIN_LOG", "info").output().unwrap();
    assert_eq!(rows(&output).len(), 1);
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(log.lines().any(|line| line.contains("tcp") && line.contains("libibverbs")), "{log}");
}

#[test]
fn asking_for_verbs_fails_with_the_name_of_the_library() {
    let mut command = bench("put-latency --transport verbs --sizes 8 --iters 1");
    let _folder = hide_libibverbs(&mut command);
    assert_fails(&mut command, 1, "libibverbs, which is part of rdma-core, cannot be loaded");
}

#[test]
fn the_doctor_names_the_library_and_its_packages() {
    let mut command = gin("doctor --json");
    let _folder = hide_libibverbs(&mut command);
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    let rdma = findings.iter().find(|finding| finding["check"] == "rdma").unwrap();
    assert!(rdma["summary"].as_str().unwrap().contains("libibverbs.so.1"), "{rdma}");
    assert!(rdma["remedy"].as_str().unwrap().contains("ibverbs-providers"), "{rdma}");
}
