//! Running `gin bench`, which checks its own data, and reading its rows.

use super::{config, mps};
use crate::part::{PartError, PartResult, Settings};
use crate::program;
use crate::sample::Sample;
use serde_json::Value;
use std::process::Command;

/// The output of several runs of one `gin bench` command.
pub struct Runs {
    /// For each run, its JSON rows.
    rows: Vec<Vec<Value>>,
    arguments: String,
}

fn run_once(settings: &Settings, arguments: &str) -> Result<Vec<Value>, PartError> {
    config::gpu_name()?;
    let mut command = Command::new(&settings.gin);
    command.arg("bench").args(arguments.split_whitespace()).args(["--backend", "cuda", "--json"]);
    if arguments.contains("--processes") {
        mps::join(&mut command)?;
    }
    program::run(&mut command)
}

impl Runs {
    /// Starts the command anew for each run, for figures that depend on where its threads land.
    pub fn of(settings: &Settings, arguments: &str) -> Result<Self, PartError> {
        let mut rows = Vec::new();
        for _ in 0..settings.repeats {
            rows.push(run_once(settings, arguments)?);
        }
        Ok(Self { rows, arguments: arguments.into() })
    }

    /// Starts the command once. `arguments` ends in a list, which is repeated for each run. Each item gets new
    /// memory.
    pub fn of_list(settings: &Settings, arguments: &str) -> Result<Self, PartError> {
        let list = arguments.split_whitespace().last().unwrap_or_default();
        let repeated = format!(",{list}").repeat(settings.repeats - 1);
        let all = run_once(settings, &format!("{arguments}{repeated}"))?;
        let rows = all.chunks((all.len() / settings.repeats).max(1)).map(Vec::from).collect();
        Ok(Self { rows, arguments: arguments.into() })
    }

    /// The number of rows in a run.
    pub fn len(&self) -> usize {
        self.rows.first().map_or(0, Vec::len)
    }

    /// One field of one row, in each run.
    pub fn values(&self, row: usize, field: &str) -> Result<Vec<f64>, PartError> {
        let read = |run: &Vec<Value>| run.get(row)?[field].as_f64();
        let values: Option<Vec<_>> = self.rows.iter().map(read).collect();
        let values = values.filter(|values| !values.is_empty());
        values.ok_or_else(|| PartError::Failed(format!("{} gave no {field}", self.arguments)))
    }

    /// The sample of one field of one row, which is a time.
    pub fn sample(&self, row: usize, name: &str, field: &str) -> Result<Sample, PartError> {
        let sample = Sample::new(name, "us", self.values(row, field)?);
        let bytes = self.values(row, "bytes")?[0] as usize;
        Ok(sample.with_bytes(bytes).with_note(format!("gin bench {}", self.arguments)))
    }

    /// A sample of `field` for each row.
    pub fn by_size(&self, name: &str, field: &str) -> PartResult {
        (0..self.len()).map(|row| self.sample(row, name, field)).collect()
    }
}
