//! The simulator's entry points, and the loop over seeds.

use crate::driver::{self, HostBody, RunResult, Stacks};
use crate::finding::{Finding, FindingKind};
use crate::injection::{InjectedFault, InjectedFaultKind, Moment};
use crate::link_model::LinkModel;
use crate::settings::RunSettings;
use gin_base::config::Config;
use gin_base::error::{Error, ErrorKind, Result};
use gin_base::logging::{init_logging, warn};
use gin_cpu::panic_message;
use gin_host::Communicator;
use gin_proxy::{Timeline, TraceFile};
use std::cell::RefCell;
use std::ops::{ControlFlow, Range};
use std::panic::resume_unwind;

/// Runs `body` on `ranks` simulated ranks, under many seeds, and returns the first bug that it finds.
///
/// It is short for [`Simulation::new`] and [`run`](Simulation::run).
pub fn simulate(ranks: usize, body: impl Fn(&Communicator) -> Result<()>) -> Result<(), Finding> {
    Simulation::new(ranks).run(body)
}

/// A job whose ranks, kernels, proxies and network all take turns on the calling thread.
///
/// The closure is a rank's host. It runs once for each rank and seed, and may wait for other ranks only
/// through its communicator: a lock, a channel or a sleep would stop them all.
#[derive(Clone, Debug)]
pub struct Simulation {
    settings: RunSettings,
    seeds: Range<u64>,
}

impl Simulation {
    /// `ranks` ranks, up to 4,096, each on a node of its own.
    pub fn new(ranks: usize) -> Self {
        let seeds = (256 / ranks.max(1)).clamp(1, 100);
        Self { settings: RunSettings::new(ranks), seeds: 0..seeds as u64 }
    }

    /// The seeds to try, unless `GIN_SEED` or the settings name one. By default there are 256 divided
    /// by the number of ranks, but 1 to 100.
    #[must_use]
    pub fn seeds(self, seeds: Range<u64>) -> Self {
        Self { seeds, ..self }
    }

    /// The communicators' settings. With [`Config::pretend_node_size`], ranks share nodes and take the
    /// direct path within them. Settings for hardware are ignored.
    #[must_use]
    pub fn config(mut self, config: &Config) -> Self {
        self.settings.config = config.clone();
        self
    }

    /// Estimates time, in place of the hostile network and scheduler. Kernels read it with `now_ns`.
    #[must_use]
    pub fn link_model(mut self, model: LinkModel) -> Self {
        self.settings.link_model = Some(model);
        self
    }

    /// Looks for no races or deadlocks, which is faster. Waits then end at their deadlines.
    #[must_use]
    pub fn unchecked(mut self) -> Self {
        self.settings.checks = false;
        self
    }

    /// Runs at most `blocks` blocks of each launch at once, as when other kernels hold the rest of the
    /// GPU. The seed chooses which start first on each rank.
    #[must_use]
    pub fn resident_blocks(mut self, blocks: usize) -> Self {
        self.settings.resident_blocks = blocks;
        self
    }

    /// Ends `rank` as if its process had been killed. Its closure is unwound.
    #[must_use]
    pub fn kill_rank(self, rank: usize, moment: Moment) -> Self {
        self.inject(InjectedFaultKind::Kill, rank, moment)
    }

    /// Fails `rank`'s only NIC for good. News of failures still gets through.
    #[must_use]
    pub fn fail_nic(self, rank: usize, moment: Moment) -> Self {
        self.inject(InjectedFaultKind::FailNic, rank, moment)
    }

    /// Loses the next clear-to-send of `rank`'s, so that a collective call on the host times out.
    #[must_use]
    pub fn drop_clear_to_send(self, rank: usize, moment: Moment) -> Self {
        self.inject(InjectedFaultKind::DropClearToSend, rank, moment)
    }

    fn inject(mut self, kind: InjectedFaultKind, process: usize, moment: Moment) -> Self {
        self.settings.faults.push(InjectedFault { kind, process, moment, delay_ns: 0 });
        self
    }

    /// Tries each seed in turn, and returns the first finding. An error or a panic of `body` is one.
    ///
    /// `GIN_SEED` picks a single seed. `GIN_TRACE` names a file for the timeline of the last that ran.
    pub fn run(&self, body: impl Fn(&Communicator) -> Result<()>) -> Result<(), Finding> {
        let Range { start, end } = self.seeds;
        let config = self.settings.config.clone().with_simulation_env();
        let config = config.map_err(|error| Finding::failed(start, error))?;
        let seeds = match config.seed {
            Some(seed) => seed..=seed,
            None if start < end => start..=end - 1,
            None => {
                return Err(Finding::failed(start, format!("there is no seed in {start}..{end}")));
            }
        };
        let settings = RunSettings { config, ..self.settings.clone() };

        let mut stacks = Stacks::default();
        for seed in seeds.clone() {
            let host_error = RefCell::new(None);
            let host = |comm: &Communicator| match body(comm) {
                Ok(()) => ControlFlow::Continue(()),
                Err(error) => {
                    host_error.replace(Some(format!("on rank {}: {error}", comm.rank())));
                    ControlFlow::Break(())
                }
            };
            let result = run_seed(&settings, seed, &mut stacks, &host, || drop(host_error.take()));
            let RunResult { finding, panic, timeline, .. } =
                result.map_err(|error| Finding::failed(seed, error))?;
            let panic = panic.map(|(rank, payload)| {
                format!("rank {rank} panicked: {}", panic_message(&*payload))
            });
            let host_failure = panic.or(host_error.take());
            if let Some(finding) = finding.or(host_failure.map(|why| Finding::failed(seed, why))) {
                _ = save_timeline(&settings, timeline); // The finding matters more than this error.
                return Err(finding);
            }
            if seed == *seeds.end() {
                save_timeline(&settings, timeline).map_err(|error| Finding::failed(seed, error))?;
            }
        }
        Ok(())
    }

    /// Runs the settings' seed, or else the first, as `run_local` would. A rank that was killed has no result.
    #[doc(hidden)]
    pub fn run_once<T, E: From<Error>>(
        &self,
        body: impl Fn(&Communicator) -> Result<T, E>,
    ) -> Result<Vec<T>, E> {
        let seed = self.settings.config.seed.unwrap_or(self.seeds.start);
        let results = RefCell::new(Vec::new());
        let host = |comm: &Communicator| {
            let result = body(comm);
            let flow =
                if result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
            results.borrow_mut().push((comm.rank(), result));
            flow
        };
        let RunResult { finding, panic, timeline, .. } =
            run_seed(&self.settings, seed, &mut Stacks::default(), &host, || drop(results.take()))?;
        save_timeline(&self.settings, timeline)?;
        if let Some(finding) = finding {
            return Err(Error::new(ErrorKind::Simulation, finding).into());
        }
        if let Some((_, payload)) = panic {
            resume_unwind(payload);
        }
        let mut results = results.take();
        results.sort_by_key(|&(rank, _)| rank);
        results.into_iter().map(|(_, result)| result).collect()
    }
}

/// Runs one seed, after a dry run if some failure has a random moment. `discard_dry_run` must drop what
/// `body` has kept from that.
fn run_seed(
    settings: &RunSettings,
    seed: u64,
    stacks: &mut Stacks,
    body: HostBody,
    discard_dry_run: impl Fn(),
) -> Result<RunResult> {
    init_logging(None)?;
    settings.check()?;
    let mut settings = settings.for_seed(seed);
    if settings.faults.iter().any(|fault| fault.moment == Moment::Random) {
        let dry_run =
            driver::run(RunSettings { is_dry_run: true, ..settings.clone() }, stacks, body)?;
        // A closure that counts on its failure may hang or fail without it, but must not race.
        if let Some(finding) = &dry_run.finding
            && !matches!(finding.kind, FindingKind::Deadlock | FindingKind::PartialBarrier)
        {
            return Ok(dry_run);
        }
        discard_dry_run();
        let mut random = fastrand::Rng::with_seed(seed);
        for fault in &mut settings.faults {
            fault.choose_moment(&dry_run.steps, &mut random);
        }
    }
    driver::run(settings, stacks, body)
}

/// Writes a run's timeline, if `GIN_TRACE` has asked for one.
fn save_timeline(settings: &RunSettings, timeline: Option<Timeline>) -> Result<()> {
    let (Some(path), Some(mut timeline)) = (&settings.config.trace, timeline) else {
        return Ok(());
    };
    let is_whole = TraceFile::create(path)?.append(&mut timeline)?;
    if !is_whole {
        warn("the timeline (GIN_TRACE) is full, and lacks the end of the run");
    }
    Ok(())
}
