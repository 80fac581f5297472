//! The simulator's entry points, and the loop over seeds.

use crate::driver::stacks::Stacks;
use crate::driver::{self, Body, RunResult};
use crate::finding::{Finding, FindingKind};
use crate::injection::{InjectedFault, InjectedFaultKind, Moment};
use crate::link_model::LinkModel;
use crate::settings::RunSettings;
use gin_base::config::Config;
use gin_base::error::{Error, ErrorKind, Result};
use gin_base::logging::init_logging;
use gin_cpu::panic_message;
use gin_host::Communicator;
use gin_proxy::TraceFile;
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
    plan: RunSettings,
    seeds: Range<u64>,
}

impl Simulation {
    /// `ranks` ranks, up to 4,096, each on a node of its own.
    pub fn new(ranks: usize) -> Self {
        let config = Config::default();
        let plan = RunSettings {
            ranks,
            seed: 0,
            config,
            link_model: None,
            checks: true,
            resident_blocks: usize::MAX,
            mishaps: Vec::new(),
            is_rehearsal: false,
        };
        Self { plan, seeds: 0..(256 / ranks.max(1)).clamp(1, 100) as u64 }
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
        self.plan.config = config.clone();
        self
    }

    /// Estimates time, in place of the hostile network and scheduler. Kernels read it with `now_ns`.
    #[must_use]
    pub fn link_model(mut self, model: LinkModel) -> Self {
        self.plan.link_model = Some(model);
        self
    }

    /// Looks for no races or deadlocks, which is faster. Waits then end at their deadlines.
    #[must_use]
    pub fn unchecked(mut self) -> Self {
        self.plan.checks = false;
        self
    }

    /// Runs at most `blocks` blocks of each launch at once, as when other kernels hold the rest of the
    /// GPU. The seed chooses which start first on each rank.
    #[must_use]
    pub fn resident_blocks(mut self, blocks: usize) -> Self {
        self.plan.resident_blocks = blocks;
        self
    }

    /// Ends `rank` as if its process had been killed. Its closure is unwound.
    #[must_use]
    pub fn kill_rank(self, rank: usize, moment: Moment) -> Self {
        self.with_mishap(InjectedFaultKind::Kill, rank, moment)
    }

    /// Fails `rank`'s only NIC for good. News of failures still gets through.
    #[must_use]
    pub fn fail_nic(self, rank: usize, moment: Moment) -> Self {
        self.with_mishap(InjectedFaultKind::FailNic, rank, moment)
    }

    /// Loses the next clear-to-send of `rank`'s, so that a collective call on the host times out.
    #[must_use]
    pub fn drop_clear_to_send(self, rank: usize, moment: Moment) -> Self {
        self.with_mishap(InjectedFaultKind::DropClearToSend, rank, moment)
    }

    fn with_mishap(mut self, blow: InjectedFaultKind, process: usize, moment: Moment) -> Self {
        self.plan.mishaps.push(InjectedFault { blow, process, moment, delay_ns: 0 });
        self
    }

    /// Tries each seed in turn, and returns the first finding. An error or a panic of `body` is one.
    ///
    /// `GIN_SEED` picks a single seed. `GIN_TRACE` names a file for the timeline of the last that ran.
    pub fn run(&self, body: impl Fn(&Communicator) -> Result<()>) -> Result<(), Finding> {
        let failed = |seed, subject| Finding {
            kind: FindingKind::Failed,
            seed,
            parties: Vec::new(),
            memory: None,
            subject,
            help: None,
        };
        let mut plan = self.plan.clone();
        let config = plan.config.with_simulation_env();
        plan.config = config.map_err(|error| failed(self.seeds.start, error.to_string()))?;
        if plan.config.seed.is_none() && self.seeds.is_empty() {
            return Err(failed(self.seeds.start, format!("there is no seed in {:?}", self.seeds)));
        }
        let [first, last] = plan
            .config
            .seed
            .map_or_else(|| [self.seeds.start, self.seeds.end - 1], |seed| [seed; 2]);
        let mut stacks = Stacks::default();
        for seed in first..=last {
            let error = RefCell::new(None);
            let rank = |comm: &Communicator| match body(comm) {
                Ok(()) => ControlFlow::Continue(()),
                Err(why) => {
                    error.replace(Some(format!("on rank {}: {why}", comm.rank())));
                    ControlFlow::Break(())
                }
            };
            let ran = run_seed(&plan, seed, &mut stacks, &rank, || drop(error.take()));
            let mut ending = ran.map_err(|error| failed(seed, error.to_string()))?;
            let panic = ending
                .panic
                .take()
                .map(|(rank, panic)| format!("rank {rank} panicked: {}", panic_message(&*panic)));
            let finding =
                ending.finding.take().or(panic.or(error.take()).map(|why| failed(seed, why)));
            if finding.is_some() || seed == last {
                let saved =
                    save_timeline(&plan, ending).map_err(|error| failed(seed, error.to_string()));
                return finding.map_or(saved, Err);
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
        let seed = self.plan.config.seed.unwrap_or(self.seeds.start);
        let outcomes = RefCell::new(Vec::new());
        let rank = |comm: &Communicator| {
            let outcome = body(comm);
            let flow =
                if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
            outcomes.borrow_mut().push((comm.rank(), outcome));
            flow
        };
        let mut ending =
            run_seed(&self.plan, seed, &mut Stacks::default(), &rank, || drop(outcomes.take()))?;
        let finding = ending.finding.take();
        let panic = ending.panic.take();
        save_timeline(&self.plan, ending)?;
        match (finding, panic) {
            (Some(finding), _) => return Err(Error::new(ErrorKind::Simulation, finding).into()),
            (None, Some((_, panic))) => resume_unwind(panic),
            (None, None) => outcomes.borrow_mut().sort_by_key(|outcome| outcome.0),
        }
        outcomes.take().into_iter().map(|outcome| outcome.1).collect()
    }
}

/// `forget` drops what `body` has kept of a rehearsal.
fn run_seed(
    plan: &RunSettings,
    seed: u64,
    stacks: &mut Stacks,
    body: Body,
    forget: impl Fn(),
) -> Result<RunResult> {
    init_logging(None)?;
    plan.check()?;
    let mut plan = plan.for_seed(seed);
    if plan.mishaps.iter().any(|mishap| mishap.moment == Moment::Random) {
        let never =
            |&mishap: &InjectedFault| InjectedFault { moment: Moment::Step(u64::MAX), ..mishap };
        let rehearsal = RunSettings {
            mishaps: plan.mishaps.iter().map(never).collect(),
            is_rehearsal: true,
            ..plan.clone()
        };
        let rehearsed = driver::run(rehearsal, stacks, body)?;
        // A closure that counts on its failure may hang or fail without it, but must not race.
        if rehearsed.finding.as_ref().is_some_and(|it| {
            !matches!(it.kind, FindingKind::Deadlock | FindingKind::PartialBarrier)
        }) {
            return Ok(rehearsed);
        }
        let steps = rehearsed.steps;
        let mut random = fastrand::Rng::with_seed(seed);
        forget();
        for mishap in plan.mishaps.iter_mut() {
            *mishap = mishap.settled(&steps, &mut random);
        }
    }
    driver::run(plan, stacks, body)
}

fn save_timeline(plan: &RunSettings, ending: RunResult) -> Result<()> {
    let Some((path, mut timeline)) = plan.config.trace.as_ref().zip(ending.timeline) else {
        return Ok(());
    };
    if !TraceFile::create(path)?.append(&mut timeline)? {
        gin_base::logging::warn("the timeline (GIN_TRACE) is full, and lacks the end of the run");
    }
    Ok(())
}
