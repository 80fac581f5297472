//! What `gin doctor` checks: first this machine, and then, inside a job, each pair of ranks.

mod checks;
mod finding;
mod gather;
mod machine;
mod pairs;
#[cfg(test)]
mod tests;

pub use finding::{Finding, Level, Pair, Report};
pub use pairs::Probe;

use crate::backends::gpu_census;
use finding::Check;
use gin_base::config::{Backend, Config};
use gin_base::job::Job;
use gin_base::kernels::Kernels;
use pairs::JobChecks;
use std::time::Duration;

/// The doctor's deadline. It is long enough for a NIC to run out of retries, which gives a better
/// reason than a timeout does.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);
/// How many signals a probe may use, whatever the settings say.
const PROBE_SIGNALS: usize = 8;

/// Checks everything, and returns whether there is no problem. `probe` may launch `kernels`. Within a
/// job, only rank 0 calls `present`, unless the ranks cannot reach rank 0.
pub fn examine(kernels: Kernels, probe: Probe, present: impl FnOnce(&Report)) -> bool {
    let mut findings = Vec::new();
    let defaults = Config::default().timeout(DEFAULT_TIMEOUT);
    let config = defaults.clone().with_env().unwrap_or_else(|error| {
        let remedy = "correct or unset it; the other checks use the default settings";
        findings.push(Check("settings").problem(error, remedy));
        defaults
    });
    let assignments = Config::from_env().unwrap_or_default().assignments();
    if !assignments.is_empty() {
        findings.push(Check("settings").ok(assignments.join(", ")));
    }
    let signals = config.signals.max(PROBE_SIGNALS);
    let config = config.signals(signals).kernels(kernels);
    let job = Job::is_in_env().then(Job::from_env).transpose().unwrap_or_else(|error| {
        findings.push(Check("job").problem(error, "correct the variables, or use a launcher"));
        None
    });
    findings.extend(checks::check_machine(&gather::gather(&config, job.as_ref())));

    let mut report = Report::new(findings);
    let mut job_checks = None;
    if let Some(job) = &job {
        match JobChecks::run(job, &config, &mut report, probe) {
            Ok(checks) => job_checks = Some(checks),
            Err(error) => {
                let summary = format!("rank {} cannot confer with the others: {error}", job.rank);
                let remedy = "start `gin doctor` as every rank, with the same GIN_ROOT and GIN_TOKEN, and let TCP through to rank 0";
                report.findings.push(Check("job").problem(summary, remedy));
            }
        }
    }
    if job_checks.is_none() || job.as_ref().is_some_and(|job| job.rank == 0) {
        present(&report);
    }
    if let Some(checks) = job_checks {
        checks.finish();
    }
    report.problems() == 0
}

/// These settings with the cuda backend, if they name no backend and this build can use a GPU here.
pub fn prefer_gpu(config: Config) -> Config {
    if !config.is_set("GIN_BACKEND") && matches!(gpu_census(), Some(Ok((_, 1..)))) {
        return config.backend(Backend::Cuda);
    }
    config
}
