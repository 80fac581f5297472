//! `gin new`. `tests/install` builds and runs what it makes.

use crate::support::{PROGRAM, assert_fails, gin, printed};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;

/// What Cargo reads in the project as its dependencies on gin-rt's crates.
fn dependencies(project: &Path) -> Vec<Value> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--format-version=1"]).current_dir(project);
    let metadata: Value = printed(&cargo.output().unwrap()).parse().unwrap();
    let packages = metadata["packages"].as_array().unwrap().iter();
    let all = packages.flat_map(|package| package["dependencies"].as_array().unwrap().clone());
    let ours: Vec<_> =
        all.filter(|entry| entry["name"].as_str().unwrap().starts_with("gin-")).collect();
    assert_eq!(ours.len(), 3, "{metadata}");
    ours
}

#[test]
fn a_project_takes_its_folders_name_and_this_commands_source() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("a \"b\"/My_ring-2");
    fs::create_dir_all(folder.join(".git")).unwrap();
    let said = printed(&gin("new .").current_dir(&folder).output().unwrap());
    assert!(said.starts_with("Made My_ring-2 in "), "{said}");
    for dependency in dependencies(&folder) {
        let path = Path::new(dependency["path"].as_str().unwrap());
        assert!(path.starts_with(env!("CARGO_MANIFEST_DIR")), "{dependency}");
        let manifest = fs::read_to_string(path.join("Cargo.toml")).unwrap();
        assert!(manifest.contains(&format!("name = {}", dependency["name"])), "{dependency}");
    }
}

#[test]
fn a_command_from_git_pins_its_commit() {
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let gin = root.path().join("bin/gin");
    let project = root.path().join("new/ring");
    fs::create_dir(root.path().join("bin")).unwrap();
    fs::hard_link(PROGRAM, &gin).unwrap();
    let url = "ssh://git@example.com/gin-rt.git";
    let commit = "0123456789abcdef".repeat(2);
    let ours = format!("gin-rt {} (git+{url}?branch=next#{commit})", env!("CARGO_PKG_VERSION"));
    let record = json!({"installs": {"another 1.0.0 (git+file:///another#00)": {}, ours: {}}});
    fs::write(root.path().join(".crates2.json"), record.to_string()).unwrap();
    printed(&Command::new(gin).arg("new").arg(&project).output().unwrap());
    for dependency in dependencies(&project) {
        assert_eq!(dependency["source"], format!("git+{url}?rev={commit}"));
    }
}

#[test]
fn a_bad_name_or_a_folder_in_use_is_refused_and_nothing_changes() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("notes"), "mine").unwrap();
    for (name, words) in [
        (".", "not an empty folder"),
        ("notes", "not an empty folder"),
        ("my ring", "use only ASCII letters"),
        ("2d", "start with a letter"),
        ("gin", "gin-rt's own packages"),
        ("fn", "a keyword"),
        ("std", "one of Rust's own"),
        ("build", "Cargo has a folder"),
    ] {
        assert_fails(gin("new").arg(name).current_dir(&scratch), 2, words);
    }
    assert_fails(gin("new notes/ring").current_dir(&scratch), 1, "cannot make notes/ring");
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(scratch.path().join("notes")).unwrap(), "mine");
}

#[test]
fn a_project_cannot_take_the_name_of_any_of_our_packages() {
    let scratch = tempfile::tempdir().unwrap();
    // Those that are published have a version.
    let published = include_str!("../../Cargo.toml").lines().filter_map(|line| {
        let (name, _) = line.split_once(" = { version = \"=")?;
        Some(name)
    });
    let published: Vec<_> = published.collect();
    assert!(published.contains(&"gin-device"), "{published:?}");
    for package in published {
        // A project's kernel crate is named `NAME-kernels`.
        for name in [package, package.trim_end_matches("-kernels")] {
            assert_fails(gin("new").arg(name).current_dir(&scratch), 2, "gin-rt's own packages");
        }
    }
}
