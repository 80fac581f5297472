//! `gin bench`: its options, and the loop over sizes.

mod choice;
mod collective;
mod interrupt;
mod measure;
mod output;
mod report;
mod simulated;
mod workload;

use crate::say::say;
use crate::sizes::{Sizes, parse_count, parse_pair, parse_sizes};
use choice::Choice;
use clap::{ArgMatches, Args, ValueEnum};
use gin_rt::launcher::Ranks;
use gin_rt::{Backend, Communicator, Config, Error, ErrorKind, Memory, Result, Setup, Transport};
use interrupt::Interrupt;
use output::{Output, OutputOptions};
use report::Report;
use simulated::{SimOptions, Simulated};
use std::time::Duration;
use workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Bench {
    /// Round trips of a put with a signal
    PutLatency,
    /// A get and its flush
    GetLatency,
    /// Bursts of large puts
    Bandwidth,
    /// Small puts from many threads
    Rate,
    /// Barriers among all ranks, each after a put to the next rank unless the size is 0
    Barrier,
}

#[derive(Clone, Copy, ValueEnum)]
enum MemoryChoice {
    Device,
    Host,
}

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
    #[arg(ignore_case = true, value_parser = Choice::parser())]
    bench: Choice,
    /// How many ranks to start [default: 2]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// Start the ranks as processes instead of threads
    #[arg(long)]
    processes: bool,
    /// What runs the kernels: cpu, cuda or sim [default: GIN_BACKEND, or cuda if there is a GPU]
    #[arg(long, value_name = "NAME")]
    backend: Option<Backend>,
    /// What carries the data: auto, direct, shm, verbs or tcp [default: GIN_TRANSPORT, or auto]
    #[arg(long, value_name = "NAME")]
    transport: Option<Transport>,
    /// Where the windows live
    #[arg(long, default_value = "device", ignore_case = true)]
    memory: MemoryChoice,
    /// Message sizes in bytes, such as 8,4K,1M (K is 1,024)
    #[arg(long, value_name = "LIST", value_parser = parse_sizes, num_args = 1)]
    sizes: Option<Sizes>,
    /// Timed rounds for each size [default: 1000 for latencies and barriers, otherwise 20; 5 if simulated]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    iters: Option<usize>,
    /// Rounds before those [default: a tenth as many]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    warmup: Option<usize>,
    /// The rank that starts and times each round, and its peer
    #[arg(long, value_name = "A,B", default_value = "0,1", value_parser = parse_pair)]
    pair: [usize; 2],
    /// Spread the puts of bandwidth and rate over this many contexts, each with a proxy thread
    #[arg(long, value_name = "N", value_parser = parse_count)]
    contexts: Option<usize>,
    /// Group the ranks into pretend nodes of this many [default: GIN_PRETEND_NODE_SIZE]
    #[arg(long, value_name = "N")]
    ranks_per_node: Option<usize>,
    #[command(flatten)]
    output: OutputOptions,
    #[command(flatten)]
    collective: collective::Flags,
    #[command(flatten)]
    sim: SimOptions,
}

/// The options with their defaults filled in.
#[derive(Debug)]
struct Plan {
    bench: Bench,
    memory: Memory,
    sizes: Vec<usize>,
    iters: usize,
    warmup: usize,
    pair: [usize; 2],
    contexts: usize,
    simulated: Option<Simulated>,
}

fn usage(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Options {
    /// The timed rounds, and those before them.
    fn rounds(&self, default: usize, is_simulated: bool) -> Result<(usize, usize)> {
        // Simulated rounds are slow, and much alike.
        match self.iters.unwrap_or(if is_simulated { 5 } else { default }) {
            0 => Err(usage("--iters must be at least 1".into())),
            iters => Ok((iters, self.warmup.unwrap_or(iters.div_ceil(10)))),
        }
    }
}

impl Plan {
    fn new(
        bench: Bench,
        options: &Options,
        ranks: usize,
        simulated: Option<Simulated>,
    ) -> Result<Self> {
        let (sizes, iters): (&[usize], _) = match bench {
            Bench::PutLatency | Bench::GetLatency => (&[8, 512, 4 << 10, 64 << 10], 1000),
            Bench::Bandwidth => (&[4 << 10, 64 << 10, 1 << 20], 20),
            Bench::Rate => (&[8], 20),
            Bench::Barrier => (&[0, 8], 1000),
        };
        let (iters, warmup) = options.rounds(iters, simulated.is_some())?;
        let [a, b] = options.pair;
        if ranks < 2 {
            return Err(usage(format!("a benchmark needs at least 2 ranks, not {ranks}")));
        } else if a.max(b) >= ranks {
            return Err(usage(format!(
                "--pair is {a},{b}, but {ranks} ranks count from 0 to {}",
                ranks - 1
            )));
        }
        Ok(Self {
            bench,
            memory: match options.memory {
                MemoryChoice::Device => Memory::Device,
                MemoryChoice::Host => Memory::Host,
            },
            sizes: options.sizes.clone().map_or(sizes.to_vec(), |sizes| sizes.0),
            iters,
            warmup,
            pair: options.pair,
            contexts: options.contexts.unwrap_or(1),
            simulated,
        })
    }
}

/// The plan of either kind of benchmark.
#[derive(Debug)]
enum Run {
    Transfer(Plan),
    Collective(collective::Plan),
}

impl Run {
    fn new(options: &Options, ranks: usize, simulated: Option<Simulated>) -> Result<Self> {
        let benchmark = match options.bench {
            Choice::Transfer(bench) => {
                return Plan::new(bench, options, ranks, simulated).map(Self::Transfer);
            }
            Choice::Collective(benchmark) => benchmark,
        };
        let flags = &options.collective;
        let is_simulated = simulated.is_some();
        let sizes = options.sizes.as_ref().map(|sizes| &sizes.0[..]);
        let suite =
            (benchmark.prepare)(&collective::Request { flags, sizes, ranks, is_simulated })?;
        let name = benchmark.names[0];
        let (iters, warmup) = options.rounds(benchmark.iters, is_simulated)?;
        Ok(Self::Collective(collective::Plan { name, suite, iters, warmup, simulated }))
    }

    /// Ranks that were started by hand can have been given different flags.
    fn agree(&self, comm: &Communicator) -> Result<()> {
        let plans = comm.host_allgather(format!("{self:?}").as_bytes())?;
        let Some(rank) = plans.iter().position(|plan| *plan != plans[0]) else { return Ok(()) };
        let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&plans[rank]));
        Err(Error::new(
            ErrorKind::Mismatch,
            format_args!(
                "the ranks were given different options: rank 0 has {first} and rank {rank} has {other}"
            ),
        ))
    }

    /// Returns the number of wrong bytes or elements on all ranks.
    fn run_rank(&self, comm: &Communicator, output: &Output) -> Result<u64> {
        let output = output.of_rank(comm);
        let wrong = match self {
            Self::Transfer(plan) => run_transfers(comm, plan, output)?,
            Self::Collective(plan) => collective::run_rank(comm, plan, output)?,
        };
        comm.host_barrier()?;
        Ok(wrong)
    }

    fn judge(&self, wrong: u64) -> Result<()> {
        let unit = if matches!(self, Self::Transfer(_)) { "bytes" } else { "elements" };
        match wrong {
            0 => Ok(()),
            _ => Err(Error::new(ErrorKind::Transfer, format_args!("{wrong} {unit} arrived wrong"))),
        }
    }
}

/// `given` is what `options` were parsed from.
pub fn run(options: &Options, given: &ArgMatches) -> Result<()> {
    options.bench.check_flags(given)?;
    let mut config =
        Config::default().proxy_spin(true).with_env()?.kernels(gin_rt::SHIPPED_KERNELS);
    if let Some(backend) = options.backend {
        config = config.backend(backend);
    }
    config = gin_host::doctor::prefer_gpu(config);
    for (flag, value, most) in [
        ("--contexts", options.contexts, 256),
        ("--ranks-per-node", options.ranks_per_node, 1 << 16),
    ] {
        if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
            return Err(usage(format!("{flag} is {value}, but it takes 1 to {most}")));
        }
    }
    if let Some(transport) = options.transport {
        config = config.transport(transport);
    }
    config = options.ranks_per_node.into_iter().fold(config, Config::pretend_node_size);
    if let Some(contexts) = options.contexts {
        config = config.contexts(contexts).proxy_threads(contexts);
    }
    if config.is_simulated() {
        return simulate(options, config);
    } else if options.sim != SimOptions::default() {
        return Err(usage("--seed and the link model's flags need --backend sim".into()));
    }
    let count = Ranks::count(options.ranks)?;
    let run = Run::new(options, count, None)?;
    let mut ranks = Ranks::start(count, options.processes)?;
    showing(options, ranks.has_root(), |output, interrupt| {
        let wrong = ranks.run(
            |job| Setup::new(job, &config),
            |setup| {
                interrupt.add(setup.monitor());
                let comm = setup.connect()?;
                run.agree(&comm)?;
                run.run_rank(&comm, output)
            },
        )?[0];
        run.judge(wrong)?;
        ranks.finish(Duration::from_secs(30))
    })
}

fn simulate(options: &Options, config: Config) -> Result<()> {
    if options.processes {
        return Err(usage(
            "--backend sim runs all ranks on one thread, so leave out --processes".into(),
        ));
    }
    let count = options.ranks.unwrap_or(2);
    let (simulation, simulated) = options.sim.simulation(count, config);
    let run = Run::new(options, count, Some(simulated))?;
    showing(options, true, |output, _| {
        run.judge(simulation.run_once(|comm| run.run_rank(comm, output))?[0])
    })
}

/// Runs `work`, which Ctrl-C may end, and leaves no progress bar behind.
fn showing(
    options: &Options,
    has_root: bool,
    work: impl FnOnce(&Output, &Interrupt) -> Result<()>,
) -> Result<()> {
    let output = if has_root { Output::new(&options.output)? } else { Output::default() };
    let progress = output.progress.clone();
    let interrupt = Interrupt::catch(move || {
        progress.clear();
        if has_root {
            say("interrupted");
        }
    })?;
    let outcome = work(&output, &interrupt);
    interrupt.end_if_caught();
    output.progress.clear();
    outcome
}

/// Returns the number of wrong bytes on all ranks.
fn run_transfers(comm: &Communicator, plan: &Plan, output: &Output) -> Result<u64> {
    let mut report = None;
    let mut wrong = 0;
    for bytes in output.progress.sizes(&plan.sizes) {
        let workload = Workload::new(comm, plan, bytes)?;
        let report = match &mut report {
            Some(report) => report,
            none => none.insert(Report::begin(comm, plan, workload.registration(), output)?),
        };
        let measured = measure::measure(comm, plan, &workload, &output.progress)?;
        report.row(bytes, workload.operations(), &measured)?;
        wrong += measured.wrong;
    }
    Ok(wrong)
}

/// The `value` of each rank that has one, in rank order.
fn gather<T: serde::Serialize + serde::de::DeserializeOwned>(
    comm: &Communicator,
    value: Option<&T>,
) -> Result<Vec<T>> {
    let malformed = |why| {
        Error::new(ErrorKind::Mismatch, format_args!("a rank's results cannot be read: {why}"))
    };
    let own = value.map(serde_json::to_vec).transpose().map_err(malformed)?;
    let gathered = comm.host_allgather(&own.unwrap_or_default())?;
    gathered
        .iter()
        .filter(|bytes| !bytes.is_empty())
        .map(|bytes| serde_json::from_slice(bytes).map_err(malformed))
        .collect()
}
