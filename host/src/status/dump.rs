//! Writes reports to files, called dumps, and reads them back.

use super::report::{Report, host_name};
use super::snapshot::snapshot_of_set_up;
use super::verdict::conclude;
use crate::monitor::Monitor;
use gin_base::config::Config;
use gin_base::error::{Error, ErrorKind, Result};
use gin_base::job::Job;
use gin_base::logging::warn;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

/// The most dumps that one process leaves. The first ones show the cause, and the last is replaced by
/// each later one.
const MAX_DUMPS: usize = 4;

/// Dumps the error of a rank that could not connect. It has no communicator, and so is in no other report.
pub fn dump_set_up(job: &Job, config: &Config, monitor: &Monitor, error: &Error) {
    if let Some(folder) = &config.dump_dir {
        dump(folder, &snapshot_of_set_up(job, config, monitor, error).to_json());
    }
}

/// Writes `report` to a new file in `folder`, or warns that it could not.
pub fn dump(folder: &Path, report: &[u8]) {
    match write_dump(folder, report) {
        Ok(path) => tracing::info!("wrote the dump {}", path.display()),
        Err(why) => warn(format_args!("no dump was written to {}: {why}", folder.display())),
    }
}

/// The file appears whole or not at all, and only this user can read it.
fn write_dump(folder: &Path, report: &[u8]) -> io::Result<PathBuf> {
    static WRITTEN: AtomicUsize = AtomicUsize::new(0);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::Builder::new().prefix(".gin").tempfile_in(folder)?;
    file.write_all(report)?;
    let path = folder.join(format!(
        "gin-{}-{}-{:08x}-{}.json",
        host_name().replace('/', "_"),
        std::process::id(),
        // Containers repeat host names and process ids.
        gin_proxy::shm::process_identity() as u32,
        WRITTEN.fetch_add(1, Ordering::Relaxed).min(MAX_DUMPS - 1)
    ));
    file.persist(&path)?;
    Ok(path)
}

/// The reports in these files, and in the `gin-*.json` of these folders, merged. `-` is standard input.
pub fn read_dumps(paths: &[PathBuf]) -> Result<Report> {
    let mut reports = Vec::new();
    for path in paths {
        if path == Path::new("-") {
            let report = Report::from_json(io::stdin().lock());
            reports.push(report.map_err(|why| bad_input(Path::new("standard input"), why))?);
            continue;
        }
        for file in if path.is_dir() { dumps_in(path)? } else { vec![path.clone()] } {
            let report =
                File::open(&file).map_err(|why| why.to_string()).and_then(Report::from_json);
            reports.push(report.map_err(|why| bad_input(&file, why))?);
        }
    }
    Ok(conclude(reports))
}

fn dumps_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut dumps = Vec::new();
    for entry in fs::read_dir(folder).map_err(|why| bad_input(folder, why))? {
        let entry = entry.map_err(|why| bad_input(folder, why))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with("gin-") && name.ends_with(".json") && entry.path().is_file() {
            dumps.push(entry.path());
        }
    }
    if dumps.is_empty() {
        return Err(bad_input(folder, "it has no dumps, which are called gin-*.json"));
    }
    Ok(dumps)
}

fn bad_input(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format_args!("{}: {why}", path.display()))
}
