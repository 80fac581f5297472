//! `gin new`: a project to start from.

mod source;

use crate::console::print;
use clap::Args;
use gin_rt::{Error, ErrorKind, Result};
use source::Source;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Cargo would leave a folder with a `Cargo.toml` out of this package, hence the other names.
const FILES: [(&str, &str); 6] = [
    (".gitignore", "/target\n"),
    ("Cargo.toml", include_str!("template/Cargo.toml.in")),
    ("build.rs", include_str!("template/build.rs")),
    ("src/main.rs", include_str!("template/src/main.rs")),
    ("kernels/Cargo.toml", include_str!("template/kernels/Cargo.toml.in")),
    ("kernels/src/lib.rs", include_str!("template/kernels/src/lib.rs")),
];

/// With these, the project or its `NAME-kernels` would have the name of one of gin-rt's packages.
const OURS: [&str; 15] = [
    "gin",
    "gin-build",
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
    "gin-standard",
    "gin-standard-kernels",
];
/// Folders that Cargo makes beside the program.
const CARGOS: [&str; 4] = ["build", "deps", "examples", "incremental"];
/// Rust's keywords, which no crate can be called.
const KEYWORDS: &str = "Self abstract as async await become box break const continue crate do dyn \
    else enum extern false final fn for gen if impl in let loop macro match mod move mut override \
    priv pub ref return self static struct super trait true try type typeof unsafe unsized use \
    virtual where while yield";
/// The crates that come with Rust.
const BUILT_IN: [&str; 5] = ["alloc", "core", "proc_macro", "std", "test"];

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

pub fn run(options: &Options) -> Result<()> {
    let shown = options.folder.display();
    let failed = |why| Error::new(ErrorKind::Setup, format_args!("cannot make {shown}: {why}"));
    let folder = std::path::absolute(&options.folder).map_err(failed)?;
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    if !is_vacant(&folder).map_err(failed)? {
        let why = format!("{shown} is already there, and is not an empty folder");
        return Err(Error::new(ErrorKind::InvalidInput, why));
    } else if let Some(why) = objection(&name) {
        let why = format!("a project cannot be named `{name}`: {why}");
        return Err(Error::new(ErrorKind::InvalidInput, why));
    }
    let source = Source::of_this_command();
    fs::create_dir_all(folder.join("kernels/src")).map_err(failed)?;
    fs::create_dir(folder.join("src")).map_err(failed)?;
    for (file, template) in FILES {
        let text = (template.replace("{{name}}", &name))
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

/// A fresh git repository counts as empty.
fn is_vacant(folder: &Path) -> io::Result<bool> {
    match fs::read_dir(folder) {
        Ok(mut entries) => Ok(entries.all(|it| it.is_ok_and(|it| it.file_name() == ".git"))),
        Err(why) if why.kind() == io::ErrorKind::NotFound => Ok(true),
        Err(_) if folder.exists() => Ok(false),
        Err(why) => Err(why),
    }
}

fn objection(name: &str) -> Option<&'static str> {
    if !name.starts_with(|c: char| c.is_ascii_alphabetic())
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    {
        Some("start with a letter, and use only ASCII letters, digits, `-` and `_`")
    } else if OURS.contains(&name) {
        Some("it would clash with one of gin-rt's own packages")
    } else if KEYWORDS.split(' ').any(|keyword| keyword == name) {
        Some("it is a keyword of Rust")
    } else if BUILT_IN.contains(&&*name.replace('-', "_")) {
        Some("it would clash with one of Rust's own crates")
    } else {
        CARGOS
            .contains(&name)
            .then_some("Cargo has a folder of that name where the program would go")
    }
}
