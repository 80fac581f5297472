//! What is measured, and the parts of a run that measure it.

use gin_rt::report::Spread;
use serde::{Deserialize, Serialize};

/// One quantity, measured in each of several runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// Begins with whose it is, such as `gin.`, `bare.` or `nvshmem.`.
    pub name: String,
    pub bytes: Option<u64>,
    pub unit: String,
    pub runs: Vec<f64>,
    /// The hardware, version or settings, where the name does not tell.
    #[serde(default)]
    pub note: String,
}

impl Sample {
    pub fn new(name: &str, unit: &str, runs: impl IntoIterator<Item = f64>) -> Self {
        let runs = runs.into_iter().collect();
        Self { name: name.into(), bytes: None, unit: unit.into(), runs, note: String::new() }
    }

    pub fn of_bytes(self, bytes: usize) -> Self {
        Self { bytes: Some(bytes as u64), ..self }
    }

    pub fn noting(self, note: impl Into<String>) -> Self {
        Self { note: note.into(), ..self }
    }

    pub fn spread(&self) -> Spread {
        Spread::of(&self.runs)
    }
}

/// Why a part has no samples.
#[derive(Debug)]
pub enum Stop {
    /// It cannot run here, for want of this.
    Needs(String),
    Failed(String),
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

pub type Samples = Result<Vec<Sample>, Stop>;

/// What every part is given.
pub struct Bench {
    pub repeats: usize,
    /// The `gin` command.
    pub gin: std::path::PathBuf,
}

/// What can be run by itself.
pub struct Part {
    pub name: &'static str,
    pub measure: fn(&Bench) -> Samples,
}
