//! Finding out where this command was installed from, so that a new project can depend on the same
//! gin-rt.

use serde_json::Value;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::{env, fs};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Where Cargo gets gin-rt from.
#[derive(Debug, PartialEq)]
pub enum Source {
    /// The registry, at this version.
    Registry,
    /// A repository.
    Git {
        /// Its address.
        url: String,
        /// The commit's full hash.
        commit: String,
    },
    /// A folder.
    Checkout(PathBuf),
}

impl Source {
    pub(in crate::command) fn of_this_command() -> Self {
        let build_folder = Path::new(env!("CARGO_MANIFEST_DIR"));
        match install_record().and_then(|record| Self::from_install_record(&record)) {
            Some(git) => git,
            // A package from the registry holds only this crate, and a checkout holds all of them.
            None if build_folder.join("device/Cargo.toml").exists() => {
                Self::Checkout(build_folder.into())
            }
            None => Self::Registry,
        }
    }

    /// The git source in Cargo's record, if it has an entry such as `gin-rt 0.1.0
    /// (git+URL?branch=main#COMMIT)`.
    fn from_install_record(record: &Value) -> Option<Self> {
        let prefix = format!("gin-rt {VERSION} (git+");
        let mut packages = record["installs"].as_object()?.keys();
        let source =
            packages.find_map(|package| package.strip_prefix(&prefix)?.strip_suffix(')'))?;
        let (url, commit) = source.rsplit_once('#')?;
        Some(Self::Git { url: url.split('?').next()?.into(), commit: commit.into() })
    }

    /// The keys of a `Cargo.toml` dependency on one of our crates. `folder` is where a checkout has that
    /// crate.
    pub(super) fn dependency(&self, folder: &str) -> String {
        // A JSON string is also a valid TOML string.
        let quoted = |text: &str| Value::from(text);
        match self {
            Self::Registry => format!("version = \"={VERSION}\""),
            Self::Git { url, commit } => format!("git = {}, rev = {}", quoted(url), quoted(commit)),
            Self::Checkout(root) => {
                let path = root.join(folder);
                format!("path = {}", quoted(path.to_string_lossy().trim_end_matches('/')))
            }
        }
    }
}

/// The record that `cargo install` keeps beside the `bin` folder of this command. Nothing else tells a
/// program the URL that it was fetched from.
fn install_record() -> Option<Value> {
    let record = env::current_exe().ok()?.parent()?.with_file_name(".crates2.json");
    serde_json::from_slice(&fs::read(record).ok()?).ok()
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry => write!(f, "the registry, at version {VERSION}"),
            Self::Git { url, commit } => write!(f, "{url}, at commit {commit:.10}"),
            Self::Checkout(root) => root.display().fmt(f),
        }
    }
}
