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
    finding: Option<Finding>,
    /// The process whose host has ended the run, because it had to wait while it was panicking.
    panicking_host: Option<usize>,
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
            panicking_host: None,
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

    /// Ends the run because a host that is panicking would have to wait.
    pub fn end_during_panic(&mut self, process: usize) {
        self.panicking_host.get_or_insert(process);
        self.has_ended = true;
    }

    /// The finding of a run that has ended. `host_has_panicked` says whether a panic has left some closure.
    pub fn take_finding(&mut self, host_has_panicked: bool) -> Option<Finding> {
        // If the closure caught its panic, nothing else would say that the rest of it never ran.
        if let Some(rank) = self.panicking_host.filter(|_| !host_has_panicked) {
            let why = format!(
                "rank {rank} caught a panic during which a destructor had to wait, as that of a launch does. \
                 The simulation cannot go on after that"
            );
            self.report(Finding::failed(self.seed, why));
        }
        self.finding.take()
    }

    /// Ends the run because the simulator itself has failed.
    pub fn report_error(&mut self, process: usize, error: &Error) {
        self.report(Finding::failed(self.seed, format!("on rank {process}: {error}")));
    }
}
