//! Runs the conformance suite on ranks that it starts, or on the job in the environment.

use clap::Parser;
use gin_conformance::{CASES, Case, KERNELS, Needs, is_simulated_unchecked};
use gin_rt::launcher::{Ranks, reserve_cuda_queues};
use gin_rt::sim::Simulation;
use gin_rt::{Backend, Communicator, Config, Memory, Result, Setup, Transport};
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// Checks that a backend and a transport keep gin-rt's contract
///
/// Under gin run, torchrun, mpirun or srun, or with GIN_RANK set, it joins that job instead of starting
/// ranks. It stops at the first failure.
#[derive(Parser)]
struct Options {
    /// Run only the cases whose names contain this
    filter: Option<String>,
    /// How many ranks to start [default: 2]
    #[arg(long)]
    ranks: Option<usize>,
    /// Start the ranks as processes instead of threads
    #[arg(long)]
    processes: bool,
    /// cpu, cuda or sim [default: GIN_BACKEND, or cpu]
    #[arg(long)]
    backend: Option<Backend>,
    /// auto, direct, shm, verbs or tcp [default: GIN_TRANSPORT, or auto]
    #[arg(long)]
    transport: Option<Transport>,
    /// Where the windows live
    #[arg(long, default_value = "device", value_parser = ["device", "host"])]
    memory: String,
    /// Skip the case that needs 8 GiB
    #[arg(long)]
    no_large: bool,
    /// Skip the cases whose names contain any of these words
    #[arg(long, value_name = "WORD,...", value_delimiter = ',')]
    skip: Vec<String>,
    /// Skip the cases that compute-sanitizer cannot run
    #[arg(long)]
    sanitized: bool,
    /// Run the PTX for sm_70 on any GPU
    #[arg(long)]
    portable_ptx: bool,
    /// How many seeds each case gets in the simulator, from GIN_SEED or 0 on
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    seeds: u64,
}

impl Options {
    fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        if let Some(backend) = self.backend {
            config = config.backend(backend);
        }
        if let Some(transport) = self.transport {
            config = config.transport(transport);
        }
        Ok(config)
    }

    fn memory(&self) -> Memory {
        if self.memory == "host" { Memory::Host } else { Memory::Device }
    }

    /// Why the command line skips `case`, if it does.
    fn reason_to_skip(&self, case: &Case) -> Option<&'static str> {
        let overlaps = matches!(case.needs, Needs::Overlap | Needs::Process | Needs::GpuProcess);
        if self.skip.iter().any(|word| case.name.contains(word.trim())) {
            Some("--skip names it")
        } else if self.sanitized && overlaps {
            Some("--sanitized was given")
        } else {
            None
        }
    }
}

/// How a case went on one rank, if it did not fail.
struct Outcome {
    /// Why the case did not apply to this run, if it did not.
    skipped: Option<&'static str>,
    /// The rank's backend, device and paths, as text.
    placement: String,
}

/// Runs `case` on this process's ranks, and returns the outcome of the first of them.
fn run_case(case: &Case, options: &Options, config: &Config, ranks: &mut Ranks) -> Result<Outcome> {
    let mut config = config.clone();
    // The driver takes over a minute to compile these, which the device handle's cases do not need.
    if !case.uses_device_handle() {
        for kernels in [KERNELS, gin_rt::SHIPPED_KERNELS] {
            config = config.kernels(if options.portable_ptx {
                kernels.portable_only()
            } else {
                kernels
            });
        }
    }
    let config = (case.configure)(config);
    let run_rank = |comm: &Communicator| {
        let skipped = case.run(comm, options.memory(), !options.no_large)?;
        Ok(Outcome { skipped, placement: format!("{:?}", comm.placement()) })
    };
    let mut outcomes = Vec::new();
    if config.is_simulated() {
        let first_seed = config.chosen_seed().unwrap_or(0);
        for index in 0..options.seeds {
            let config = config.clone().seed(first_seed.wrapping_add(index));
            let mut simulation = Simulation::new(ranks.world_size()).config(&config);
            if is_simulated_unchecked(case.name) {
                simulation = simulation.unchecked();
            }
            outcomes = simulation.run_once(run_rank)?;
        }
    } else {
        outcomes =
            ranks.run(|job| Setup::new(job, &config), |setup| run_rank(&setup.connect()?))?;
    }
    Ok(outcomes.swap_remove(0))
}

/// Runs the chosen cases. It returns false if there was nothing to run, and an error if a case failed.
fn run(options: &Options) -> Result<bool> {
    let config = options.config()?;
    let mut ranks = Ranks::start(Ranks::count(options.ranks)?, options.processes)?;
    let world = ranks.world_size();
    if world < 2 {
        eprintln!("the suite needs at least 2 ranks");
        return Ok(false);
    }
    let has_root = ranks.has_root();
    let print = |line: String| {
        if has_root {
            println!("{line}");
        }
    };
    let filter = options.filter.as_deref().unwrap_or("");
    let mut passed = 0;
    let mut skipped = 0;
    let mut has_heading = false;
    for case in CASES.iter().filter(|case| case.name.contains(filter)) {
        let started = Instant::now();
        let mut reason_to_skip = options.reason_to_skip(case);
        if reason_to_skip.is_none() {
            let outcome = run_case(case, options, &config, &mut ranks)
                .inspect_err(|_| eprintln!("FAILED {}", case.name))?;
            if !has_heading {
                let memory = options.memory();
                print(format!(
                    "rank 0 of {world}, windows in {memory} memory: {}",
                    outcome.placement
                ));
                has_heading = true;
            }
            reason_to_skip = outcome.skipped;
        }
        if let Some(reason) = reason_to_skip {
            print(format!("skipped {}: {reason}", case.name));
            skipped += 1;
        } else {
            print(format!("ok {} ({:.1?})", case.name, started.elapsed()));
            passed += 1;
        }
    }
    ranks.finish(Duration::from_secs(30))?;
    print(format!("{passed} passed, 0 failed, {skipped} skipped"));
    Ok(passed + skipped > 0)
}

fn main() -> ExitCode {
    let options = Options::parse();
    // SAFETY: no other thread has been started.
    unsafe { reserve_cuda_queues(options.processes) };
    // Some cases run three ranks in one process, and a client of MPS has only two hardware queues.
    if std::env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: as above.
        unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "8") };
    }
    match run(&options) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("gin-conformance: {error}");
            ExitCode::FAILURE
        }
    }
}
