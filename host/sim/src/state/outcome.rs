//! Whether a run has ended, and what it has found.

use crate::finding::{Finding, FindingKind, Party};
use crate::settings::RunSettings;
use gin_base::error::Error;

/// The outcome of a run so far.
pub struct Outcome {
    seed: u64,
    /// Whether a hang is a finding. Otherwise waits end at their deadlines, as on hardware.
    pub reports_hangs: bool,
    /// The first fault of any kernel.
    pub first_fault: Option<Error>,
    pub finding: Option<Finding>,
    /// Once this is set, the driver takes no more events.
    pub has_ended: bool,
}

impl Outcome {
    pub fn new(settings: &RunSettings) -> Self {
        Self {
            seed: settings.seed,
            reports_hangs: settings.checks,
            first_fault: None,
            finding: None,
            has_ended: false,
        }
    }

    /// A finding of this run, for [`report`](Self::report).
    pub fn new_finding(&self, kind: FindingKind, subject: String, parties: Vec<Party>) -> Finding {
        // A kernel that faults skips its flushes and signals, which then seem to be missing.
        let fault = self.first_fault.as_ref();
        let help =
            fault.map(|fault| format!("this may only follow from an earlier fault: {fault}"));
        Finding { kind, seed: self.seed, parties, memory: None, subject, help }
    }

    /// Ends the run. Only the first finding is kept.
    pub fn report(&mut self, finding: Finding) {
        self.finding.get_or_insert(finding);
        self.has_ended = true;
    }

    /// Ends the run because the simulator itself has failed.
    pub fn report_error(&mut self, process: usize, error: &Error) {
        self.report(Finding::failed(self.seed, format!("on rank {process}: {error}")));
    }
}
