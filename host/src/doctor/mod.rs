//! What `gin doctor` checks: first this machine, and then, inside a job, each pair of ranks.

mod finding;
mod gather;
mod judge;
mod machine;
mod pairs;
#[cfg(test)]
mod tests;

pub use finding::{Finding, Level, Pair, Report};
pub use pairs::Probe;

use crate::backends::gpu_census;
use finding::Topic;
use gin_base::config::{Backend, Config};
use gin_base::job::Job;
use gin_base::kernels::Kernels;
use pairs::Panel;
use std::time::Duration;

/// Long enough for a NIC to run out of retries, which gives a better reason than a timeout does.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);
/// A probe may use this many, whatever the settings say.
const PROBE_SIGNALS: usize = 8;

/// Checks everything, and returns whether all is well. `probe` may launch `kernels`. Within a job,
/// only rank 0 calls `present`, unless the ranks cannot confer.
pub fn examine(kernels: Kernels, probe: Probe, present: impl FnOnce(&Report)) -> bool {
    let mut findings = Vec::new();
    let defaults = Config::default().timeout(DEFAULT_TIMEOUT);
    let config = defaults.clone().with_env().unwrap_or_else(|error| {
        let remedy = "correct or unset it; the other checks use the default settings";
        findings.push(Topic("settings").problem(error, remedy));
        defaults
    });
    let assignments = Config::from_env().unwrap_or_default().assignments();
    if !assignments.is_empty() {
        findings.push(Topic("settings").ok(assignments.join(", ")));
    }
    let signals = config.signals.max(PROBE_SIGNALS);
    let config = config.signals(signals).kernels(kernels);
    let job = Job::is_in_env().then(Job::from_env).transpose().unwrap_or_else(|error| {
        findings.push(Topic("job").problem(error, "correct the variables, or use a launcher"));
        None
    });
    findings.extend(judge::judge(&gather::gather(&config, job.as_ref())));

    let mut report = Report::new(findings);
    let panel = job.as_ref().and_then(|job| {
        let consulted = Panel::meet(job, &config)
            .and_then(|mut panel| panel.complete(&mut report, probe).map(|()| panel));
        let remedy = "start `gin doctor` as every rank, with the same GIN_ROOT and GIN_TOKEN, and let TCP through to rank 0";
        let failed = |error| {
            let summary = format!("rank {} cannot confer with the others: {error}", job.rank);
            report.findings.push(Topic("job").problem(summary, remedy));
        };
        consulted.map_err(failed).ok()
    });
    if panel.is_none() || job.as_ref().is_some_and(|job| job.rank == 0) {
        present(&report);
    }
    panel.into_iter().for_each(Panel::part);
    report.problems() == 0
}

/// These settings with the cuda backend, if they name no backend and this build can use a GPU here.
pub fn prefer_gpu(config: Config) -> Config {
    if !config.is_set("GIN_BACKEND") && matches!(gpu_census(), Some(Ok((_, 1..)))) {
        return config.backend(Backend::Cuda);
    }
    config
}
