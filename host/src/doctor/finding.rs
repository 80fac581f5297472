//! The doctor's results. Their fields are those of `gin doctor --json`.

use serde::{Deserialize, Serialize};
use std::fmt::Display;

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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub summary: String,
    /// All but `Level::Ok` have one.
    pub remedy: Option<String>,
    /// Inside a job, the ranks that found it.
    pub ranks: Vec<usize>,
}

/// Makes the findings of one check.
#[derive(Clone, Copy)]
pub(super) struct Topic(pub &'static str);

impl Topic {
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

/// Whether puts with signals went both ways between two ranks.
#[derive(Clone, Debug, Serialize)]
pub struct Pair {
    pub ranks: [usize; 2],
    /// Nothing if they did not get as far as connecting.
    pub path: Option<String>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub version: u32,
    pub findings: Vec<Finding>,
    /// By rank. Both are empty outside a job.
    pub hosts: Vec<String>,
    pub pairs: Vec<Pair>,
}

impl Report {
    pub(super) fn new(findings: Vec<Finding>) -> Self {
        Self { version: 1, findings, hosts: Vec::new(), pairs: Vec::new() }
    }

    pub fn problems(&self) -> usize {
        self.findings.iter().filter(|finding| finding.level == Level::Problem).count()
    }
}
