//! `gin new`: makes a project from the files in `template/`.

mod source;

pub use source::Source;

use crate::command::console::print;
use crate::command::parse::usage_error;
use crate::{Error, ErrorKind, Result};
use clap::Args;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Each file of a new project, and its template. The manifests' templates end in `.in`, because Cargo
/// would leave a folder with a `Cargo.toml` out of this package.
const FILES: [(&str, &str); 6] = [
    (".gitignore", "/target\n"),
    ("Cargo.toml", include_str!("template/Cargo.toml.in")),
    ("build.rs", include_str!("template/build.rs")),
    ("src/main.rs", include_str!("template/src/main.rs")),
    ("kernels/Cargo.toml", include_str!("template/kernels/Cargo.toml.in")),
    ("kernels/src/lib.rs", include_str!("template/kernels/src/lib.rs")),
];

/// Names with which the project or its `NAME-kernels` would clash with one of gin-rt's packages.
const GIN_PACKAGES: &[&str] = &[
    "gin",
    "gin-base",
    "gin-build",
    "gin-collectives",
    "gin-cpu",
    "gin-cuda",
    "gin-device",
    "gin-host",
    "gin-host-kernel",
    "gin-kernels",
    "gin-macros",
    "gin-moe",
    "gin-moe-kernels",
    "gin-proxy",
    "gin-region",
    "gin-region-kernels",
    "gin-rt",
    "gin-sim",
    "gin-standard",
    "gin-standard-kernels",
];
/// Folders that Cargo makes beside the program.
const CARGO_FOLDERS: [&str; 4] = ["build", "deps", "examples", "incremental"];
/// Rust's keywords, which no crate can be called.
const KEYWORDS: &str = "Self abstract as async await become box break const continue crate do dyn \
    else enum extern false final fn for gen if impl in let loop macro match mod move mut override \
    priv pub ref return self static struct super trait true try type typeof unsafe unsized use \
    virtual where while yield";
/// The crates that come with Rust.
const RUST_CRATES: [&str; 5] = ["alloc", "core", "proc_macro", "std", "test"];

/// The command line of `gin new`.
#[derive(Args)]
#[command(after_help = "\
The project has a kernel crate, a build.rs, a host program and a simulator test. It depends on the
gin-rt that this command was installed from.

Examples:
  gin new my-ring && cd my-ring && cargo run
  gin new .")]
pub struct Options {
    /// A new or empty folder, whose name the project takes
    #[arg(value_name = "NAME")]
    folder: PathBuf,
}

pub fn run(options: &Options, source: &Source) -> Result<()> {
    let shown = options.folder.display();
    let failed = |why| Error::new(ErrorKind::Setup, format_args!("cannot make {shown}: {why}"));
    let folder = std::path::absolute(&options.folder).map_err(failed)?;
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    if !is_new_or_empty(&folder).map_err(failed)? {
        return Err(usage_error(format_args!(
            "{shown} is already there, and is not an empty folder"
        )));
    }
    if let Some(why) = problem_with_name(&name) {
        return Err(usage_error(format_args!("a project cannot be named `{name}`: {why}")));
    }
    fs::create_dir_all(folder.join("kernels/src")).map_err(failed)?;
    fs::create_dir(folder.join("src")).map_err(failed)?;
    for (file, template) in FILES {
        let text = template
            .replace("{{name}}", &name)
            .replace("{{gin-rt}}", &source.dependency(""))
            .replace("{{gin-build}}", &source.dependency("ptx/build"))
            .replace("{{gin-device}}", &source.dependency("device"));
        fs::write(folder.join(file), text).map_err(failed)?;
    }
    print(&format!(
        "Made {name} in {}, on gin-rt from {source}. In that folder:

  cargo run                    # on the CPU
  cargo test                   # in the simulator, which finds races and deadlocks
  cargo run --features cuda    # on a GPU

The kernel is in kernels/src/lib.rs.\n",
        folder.display()
    ))
}

/// Whether a project can be made in `folder`. A fresh git repository counts as empty.
fn is_new_or_empty(folder: &Path) -> io::Result<bool> {
    match fs::read_dir(folder) {
        Ok(mut entries) => {
            Ok(entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == ".git")))
        }
        Err(why) if why.kind() == io::ErrorKind::NotFound => Ok(true),
        Err(_) if folder.exists() => Ok(false),
        Err(why) => Err(why),
    }
}

/// Why a project cannot have this name, if it cannot.
fn problem_with_name(name: &str) -> Option<&'static str> {
    if !name.starts_with(|c: char| c.is_ascii_alphabetic())
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    {
        Some("start with a letter, and use only ASCII letters, digits, `-` and `_`")
    } else if GIN_PACKAGES.contains(&name) {
        Some("it would clash with one of gin-rt's own packages")
    } else if KEYWORDS.split(' ').any(|keyword| keyword == name) {
        Some("it is a keyword of Rust")
    } else if RUST_CRATES.contains(&&*name.replace('-', "_")) {
        Some("it would clash with one of Rust's own crates")
    } else if CARGO_FOLDERS.contains(&name) {
        Some("Cargo has a folder of that name where the program would go")
    } else {
        None
    }
}
