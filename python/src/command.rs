//! The `gin` command, for the wheel's script.

use gin_rt::command::{self, Source};
use pyo3::prelude::*;
use std::ffi::OsString;

/// Runs a command line, and returns the exit status. `git` is the URL and commit that pip installed from.
/// The process must have no other thread, so only `gin_rt.__main__` calls this.
#[pyfunction]
pub fn run_command(args: Vec<OsString>, git: Option<(String, String)>) -> u8 {
    // SAFETY: the script imports nothing that starts a thread.
    unsafe { command::main(args, git.map(|(url, commit)| Source::Git { url, commit })) }
}
