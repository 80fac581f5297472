//! The doctor's results. Their fields are those of `gin doctor --json`.

use serde::{Deserialize, Serialize};
use std::fmt::Display;

/// How serious a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Something is absent that this machine may not need.
    Note,
    /// Jobs run, but slowly or only some of them.
    Warning,
    /// Jobs with these settings fail.
    Problem,
}

/// One thing that a check has found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub summary: String,
    /// What to do about it. It is `None` only for `Level::Ok`.
    pub remedy: Option<String>,
    /// Inside a job, the ranks that found it.
    pub ranks: Vec<usize>,
}

/// The name of a check, with constructors for its findings.
#[derive(Clone, Copy)]
pub(super) struct Check(pub &'static str);

impl Check {
    pub fn ok(self, summary: impl Display) -> Finding {
        Finding { remedy: None, ..self.at(Level::Ok, summary, "") }
    }

    pub fn note(self, summary: impl Display, remedy: &str) -> Finding {
        self.at(Level::Note, summary, remedy)
    }

    pub fn warning(self, summary: impl Display, remedy: &str) -> Finding {
        self.at(Level::Warning, summary, remedy)
    }

    pub fn problem(self, summary: impl Display, remedy: &str) -> Finding {
        self.at(Level::Problem, summary, remedy)
    }

    pub fn at(self, level: Level, summary: impl Display, remedy: &str) -> Finding {
        let check = self.0.into();
        let summary = summary.to_string();
        Finding { check, level, summary, remedy: Some(remedy.into()), ranks: Vec::new() }
    }
}

/// The result for one pair of ranks: whether puts with signals arrived both ways.
#[derive(Clone, Debug, Serialize)]
pub struct Pair {
    pub ranks: [usize; 2],
    /// The path between them. It is `None` if they did not get as far as connecting.
    pub path: Option<String>,
    pub error: Option<String>,
}

/// All that `gin doctor` has found.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub version: u32,
    pub findings: Vec<Finding>,
    /// Each rank's host. This and `pairs` are empty outside a job.
    pub hosts: Vec<String>,
    pub pairs: Vec<Pair>,
}

impl Report {
    pub(super) fn new(findings: Vec<Finding>) -> Self {
        Self { version: 1, findings, hosts: Vec::new(), pairs: Vec::new() }
    }

    /// How many findings are problems.
    pub fn problems(&self) -> usize {
        self.findings.iter().filter(|finding| finding.level == Level::Problem).count()
    }
}
