//! Running Cargo and rustc from within a build script.

use crate::Result;
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "nvptx64-nvidia-cuda";

const FLAGS: [&str; 6] = [
    // Unrolling polling loops costs registers, and ptxas unrolls where it pays.
    "-Cllvm-args=-unroll-runtime=false",
    // LLVM does no jump threading for a GPU, so each `?` would merge with its error path and keep
    // its value in registers throughout a loop. This pass may give diverged lanes their own copies
    // of a barrier or a shuffle, which the non-aligned forms in `gin-device` allow.
    "-Zmir-enable-passes=+JumpThreading",
    // The pass sees only what has been inlined before it.
    "-Zinline-mir-hint-threshold=2000",
    "-Zinline-mir-forwarder-threshold=2000",
    "-Zcrate-attr=feature(abi_ptx)",
    "--cfg=gin_panic_handler",
];

/// The release profile's settings, with which the one assembly file is the whole program.
const PROFILE: [(&str, &str); 6] = [
    ("LTO", "fat"),
    ("CODEGEN_UNITS", "1"),
    ("PANIC", "abort"),
    ("OPT_LEVEL", "3"),
    ("DEBUG", "false"),
    ("INCREMENTAL", "false"),
];

/// The program that Cargo names in `variable`.
fn tool(variable: &str, default: &str) -> Command {
    Command::new(env::var_os(variable).unwrap_or(default.into()))
}

/// Runs `command`, and returns its standard output.
fn output(command: &mut Command, what: &str) -> Result<String> {
    let output = command.output().map_err(|why| format!("{what}: {why}"))?;
    if !output.status.success() {
        return Err(format!("{what} failed:\n{}", String::from_utf8_lossy(&output.stderr)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|why| format!("reading {}: {why}", path.display()))
}

pub fn sysroot() -> Result<PathBuf> {
    Ok(output(tool("RUSTC", "rustc").args(["--print", "sysroot"]), "rustc --print sysroot")?
        .trim_end()
        .into())
}

/// The manifest of `package`, on which the build script's own depends. Building from there keeps the
/// features that the host program turns on, such as `std`, out of the kernels' dependencies.
pub fn manifest_of(package: &str) -> Result<PathBuf> {
    let packages = |flags: &[&str]| {
        let mut cargo = tool("CARGO", "cargo");
        let text =
            output(cargo.args(["metadata", "--format-version=1"]).args(flags), "cargo metadata")?;
        let mut metadata: Value = text.parse().map_err(|why| format!("cargo metadata: {why}"))?;
        Ok::<_, String>(metadata["packages"].as_array_mut().map(std::mem::take).unwrap_or_default())
    };
    let field =
        |of: &Value, field| of[field].as_str().filter(|_| of["name"] == package).map(PathBuf::from);
    // A path is known with nothing downloaded.
    let members = packages(&["--no-deps"])?;
    let mut dependencies = members.iter().filter_map(|it| it["dependencies"].as_array()).flatten();
    if let Some(folder) = dependencies.find_map(|dependency| field(dependency, "path")) {
        return Ok(folder.join("Cargo.toml"));
    }
    let host = env::var("HOST").map_err(|why| format!("HOST: {why}"))?;
    let all = packages(&["--filter-platform", &host])?;
    (all.iter().find_map(|it| field(it, "manifest_path")))
        .ok_or(format!("`{package}` is not among this package's dependencies"))
}

/// Builds the PTX, and has Cargo run the build script again when any of its sources changes.
pub fn emit_ptx(package: &str, manifest: &Path, target: &Path, flags: &[&str]) -> Result<String> {
    let target = std::path::absolute(target).map_err(|why| why.to_string())?;
    let ptx = target.join(format!("{package}.ptx"));
    let mut cargo = tool("CARGO", "cargo");
    cargo
        .args([
            "rustc",
            "--lib",
            "--release",
            "--quiet",
            "--crate-type=staticlib",
            "-Zbuild-std=core",
            "--target",
            TARGET,
        ])
        .arg("--message-format=json-render-diagnostics")
        .args(["--package", package])
        .arg("--manifest-path")
        .arg(manifest)
        .arg("--target-dir")
        .arg(&target)
        .arg("--")
        .arg(format!("--emit=asm={}", ptx.display()))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", [flags, &FLAGS].concat().join("\x1f"))
        .envs(PROFILE.map(|(key, value)| (format!("CARGO_PROFILE_RELEASE_{key}"), value)))
        // The outer Cargo holds the lock on its own build directory.
        .env("CARGO_BUILD_BUILD_DIR", &target)
        // Under `cargo clippy`, this would lint where it should compile.
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    let messages = output(&mut cargo, &format!("compiling `{package}` to PTX"))?;

    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let archive = artifacts
        .filter_map(|message| message["filenames"][0].as_str().map(PathBuf::from))
        .next_back()
        .ok_or("Cargo reported no artifact")?;
    println!("cargo::rerun-if-changed={}", manifest.display());
    let rule = read(&archive.with_extension("d"))?;
    let sources = rule.split_once(": ").map_or("", |(_, sources)| sources).replace("\\ ", "\0");
    for source in sources.split_whitespace() {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    read(&ptx)
}
