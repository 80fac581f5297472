//! The parts of the benchmark, each of which can be run by itself.

use crate::sample::Sample;
use std::path::PathBuf;

/// A group of measurements that the command line can select.
pub struct Part {
    pub name: &'static str,
    pub measure: fn(&Settings) -> PartResult,
}

/// What every part is given.
#[derive(Clone)]
pub struct Settings {
    /// The runs of each measurement.
    pub repeats: usize,
    /// The `gin` command.
    pub gin: PathBuf,
    /// The user's copy of DeepEP.
    pub deepep: Option<PathBuf>,
}

/// What a part returns.
pub type PartResult = Result<Vec<Sample>, PartError>;

/// Why a part has no samples.
#[derive(Debug)]
pub enum PartError {
    /// It is skipped, because this machine lacks what the text names.
    Needs(String),
    Failed(String),
}

impl<E: std::error::Error> From<E> for PartError {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}
