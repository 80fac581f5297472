//! `gin bench`: starts the ranks, and runs one benchmark on each of them.
//!
//! To add a benchmark, give it a [`Benchmark`] and a [`Suite`], list it in `catalog`, and add any flags
//! of its own to `flags`.

mod benchmark;
mod catalog;
mod collective;
mod flags;
mod gather;
mod interrupt;
mod output;
mod report;
mod simulated;
mod transfer;

use crate::command::console::print_message;
use crate::command::parse::usage_error;
use crate::launcher::Ranks;
use crate::{Communicator, Config, Error, ErrorKind, Result, Setup};
use benchmark::{Benchmark, Request, Rounds, Suite};
use clap::{ArgMatches, Args};
use flags::Flags;
use interrupt::Interrupt;
use output::Output;
use report::Report;
use simulated::{SimFlags, Simulated};
use std::time::Duration;

/// The default number of timed rounds in the simulator, where rounds are slow and much alike.
const SIMULATED_ITERS: usize = 5;

/// The command line of `gin bench`.
#[derive(Args)]
#[command(after_help = "\
Under gin run, torchrun, mpirun or srun, or with GIN_RANK set, it joins that job instead of starting ranks.
It exits 0 on success, 1 on a failed run or wrong data, and 2 on bad usage.

Examples:
  gin bench put-latency
  gin bench bandwidth --backend cuda --sizes 64K,1M --json
  gin bench allreduce --ranks 4 --csv --plot allreduce.svg > allreduce.csv
  gin bench get-latency --transport verbs --processes
  gin bench barrier --backend sim --ranks 1024 --ranks-per-node 8 --link-latency 3us --iters 3
  gin run -n 4 -- gin bench barrier")]
pub struct Options {
    /// What to measure
    #[arg(ignore_case = true, value_parser = catalog::parser())]
    bench: &'static Benchmark,
    #[command(flatten)]
    flags: Flags,
}

impl Options {
    /// Whether the ranks are to be processes instead of threads.
    pub fn processes(&self) -> bool {
        self.flags.processes
    }
}

/// Runs the benchmark. `matches` is what `options` were parsed from.
pub fn run(options: &Options, matches: &ArgMatches) -> Result<()> {
    catalog::check_flags(options.bench, matches)?;
    let config = config(&options.flags)?;
    if config.is_simulated() { run_simulated(options, config) } else { run_real(options, &config) }
}

/// The settings: the flags override the environment, which overrides the benchmarks' defaults.
fn config(flags: &Flags) -> Result<Config> {
    let mut config = Config::default().proxy_spin(true).with_env()?.kernels(crate::SHIPPED_KERNELS);
    if let Some(backend) = flags.backend {
        config = config.backend(backend);
    }
    config = gin_host::doctor::prefer_gpu(config);
    if let Some(transport) = flags.transport {
        config = config.transport(transport);
    }
    if let Some(ranks) = flags.ranks_per_node {
        config = config.pretend_node_size(ranks);
    }
    if let Some(contexts) = flags.contexts {
        // Unlike the builder, `set` checks the range at once, and its error names the flag.
        config.set("--contexts", &contexts.to_string())?;
        config = config.proxy_threads(contexts);
    }
    Ok(config)
}

fn run_real(options: &Options, config: &Config) -> Result<()> {
    let flags = &options.flags;
    if flags.sim != SimFlags::default() {
        return Err(usage_error("--seed and the link model's flags need --backend sim"));
    }
    let count = Ranks::count(flags.ranks)?;
    let plan = Plan::new(options, count, None)?;
    let mut ranks = Ranks::start(count, flags.processes)?;
    let output = if ranks.has_root() { Some(Output::new(&flags.output)?) } else { None };
    run_interruptibly(output.as_ref(), |interrupt| {
        let run_rank = |setup: Setup| {
            interrupt.add_rank(setup.monitor());
            let comm = setup.connect()?;
            plan.check_same_on_all_ranks(&comm)?;
            plan.run_rank(&comm, output.as_ref())
        };
        let wrong = ranks.run(|job| Setup::new(job, config), run_rank)?[0];
        check_nothing_wrong(options.bench, wrong)?;
        ranks.finish(Duration::from_secs(30))
    })
}

fn run_simulated(options: &Options, config: Config) -> Result<()> {
    let flags = &options.flags;
    if flags.processes {
        let why = "--backend sim runs all ranks on one thread, so leave out --processes";
        return Err(usage_error(why));
    }
    let count = flags.ranks.unwrap_or(2);
    let (simulation, simulated) = flags.sim.simulation(count, config);
    let plan = Plan::new(options, count, Some(simulated))?;
    let output = Output::new(&flags.output)?;
    run_interruptibly(Some(&output), |_| {
        let wrong = simulation.run_once(|comm| plan.run_rank(comm, Some(&output)))?[0];
        check_nothing_wrong(options.bench, wrong)
    })
}

/// Runs `work`, which Ctrl-C may end, and leaves no progress bar behind. Only rank 0's process has an
/// `output`.
fn run_interruptibly(
    output: Option<&Output>,
    work: impl FnOnce(&Interrupt) -> Result<()>,
) -> Result<()> {
    let progress = output.map(|output| output.progress.clone());
    let interrupt = Interrupt::catch(move || {
        if let Some(progress) = &progress {
            progress.clear();
            print_message("interrupted");
        }
    })?;
    let outcome = work(&interrupt);
    interrupt.exit_if_caught();
    if let Some(output) = output {
        output.progress.clear();
    }
    outcome
}

fn check_nothing_wrong(benchmark: &Benchmark, wrong: u64) -> Result<()> {
    if wrong == 0 {
        return Ok(());
    }
    let unit = benchmark.checked_unit;
    Err(Error::new(ErrorKind::Transfer, format_args!("{wrong} {unit} arrived wrong")))
}

/// What every rank will do: the options, checked and with their defaults filled in.
#[derive(Debug)]
struct Plan {
    name: &'static str,
    suite: Box<dyn Suite>,
    rounds: Rounds,
    simulated: Option<Simulated>,
}

impl Plan {
    fn new(options: &Options, ranks: usize, simulated: Option<Simulated>) -> Result<Self> {
        let Options { bench, flags } = options;
        let is_simulated = simulated.is_some();
        let suite = (bench.prepare)(&Request { flags, ranks, is_simulated })?;
        let iters = flags.iters.unwrap_or(if is_simulated { SIMULATED_ITERS } else { bench.iters });
        if iters == 0 {
            return Err(usage_error("--iters must be at least 1"));
        }
        let rounds = Rounds { warmup: flags.warmup.unwrap_or(iters.div_ceil(10)), iters };
        Ok(Self { name: bench.name(), suite, rounds, simulated })
    }

    /// Collective. Ranks that were started by hand may have been given different flags.
    fn check_same_on_all_ranks(&self, comm: &Communicator) -> Result<()> {
        let plans = comm.host_allgather(format!("{self:?}").as_bytes())?;
        let Some(rank) = plans.iter().position(|plan| *plan != plans[0]) else { return Ok(()) };
        let first = String::from_utf8_lossy(&plans[0]);
        let other = String::from_utf8_lossy(&plans[rank]);
        Err(Error::new(
            ErrorKind::Mismatch,
            format_args!(
                "the ranks were given different options: rank 0 has {first} and rank {rank} has {other}"
            ),
        ))
    }

    /// Collective. Returns the number of wrong bytes or elements that all ranks found.
    fn run_rank(&self, comm: &Communicator, output: Option<&Output>) -> Result<u64> {
        let simulated = self.simulated.as_ref();
        let mut report = Report::new(comm, output, self.name, self.rounds.iters, simulated);
        self.suite.run(comm, self.rounds, &mut report)?;
        comm.host_barrier()?;
        Ok(report.wrong())
    }
}
