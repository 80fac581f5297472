//! Runs the conformance suite on ranks that it starts, or on the job in the environment.

use clap::Parser;
use gin_conformance::{CASES, KERNELS, Needs, is_simulated_unchecked};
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

fn run(options: &Options) -> Result<bool> {
    let mut config = Config::from_env()?;
    config = options.backend.into_iter().fold(config, Config::backend);
    config = options.transport.into_iter().fold(config, Config::transport);
    for kernels in [KERNELS, gin_rt::SHIPPED_KERNELS] {
        config =
            config.kernels(if options.portable_ptx { kernels.portable_only() } else { kernels });
    }
    let memory = if options.memory == "host" { Memory::Host } else { Memory::Device };
    let mut ranks = Ranks::start(Ranks::count(options.ranks)?, options.processes)?;
    if ranks.world_size() < 2 {
        eprintln!("the suite needs at least 2 ranks");
        return Ok(false);
    }
    let prints = ranks.has_root();
    let say = |line: String| prints.then(|| println!("{line}"));
    let mut passed = 0;
    let mut skipped = 0;
    let mut has_heading = false;
    for case in
        CASES.iter().filter(|case| case.name.contains(options.filter.as_deref().unwrap_or("")))
    {
        if options.skip.iter().any(|word| case.name.contains(word.trim())) {
            (skipped, _) = (skipped + 1, say(format!("skipped {}: --skip names it", case.name)));
            continue;
        }
        if options.sanitized
            && matches!(case.needs, Needs::Overlap | Needs::Process | Needs::GpuProcess)
        {
            (skipped, _) =
                (skipped + 1, say(format!("skipped {}: --sanitized was given", case.name)));
            continue;
        }
        let config = (case.configure)(config.clone());
        let started = Instant::now();
        let check = |comm: &Communicator| {
            Ok((case.run(comm, memory, !options.no_large)?, format!("{:?}", comm.placement())))
        };
        let outcome = if config.is_simulated() {
            let first = config.chosen_seed().unwrap_or(0);
            (first..first.saturating_add(options.seeds)).try_fold(Vec::new(), |_, seed| {
                let simulation =
                    Simulation::new(ranks.world_size()).config(&config.clone().seed(seed));
                let unchecked = is_simulated_unchecked(case.name);
                if unchecked { simulation.unchecked() } else { simulation }.run_once(check)
            })
        } else {
            ranks.run(|job| Setup::new(job, &config), |setup| check(&setup.connect()?))
        };
        let (skip, placement) =
            outcome.inspect_err(|_| eprintln!("FAILED {}", case.name))?.swap_remove(0);
        if !std::mem::replace(&mut has_heading, true) {
            say(format!(
                "rank 0 of {}, windows in {memory} memory: {placement}",
                ranks.world_size()
            ));
        }
        match skip {
            Some(why) => (skipped += 1, say(format!("skipped {}: {why}", case.name))),
            None => (passed += 1, say(format!("ok {} ({:.1?})", case.name, started.elapsed()))),
        };
    }
    ranks.finish(Duration::from_secs(30))?;
    say(format!("{passed} passed, 0 failed, {skipped} skipped"));
    Ok(passed + skipped > 0)
}

fn main() -> ExitCode {
    let options = Options::parse();
    // SAFETY: no other thread has been started.
    unsafe { reserve_cuda_queues(options.processes) };
    // Some cases run three ranks in each process, and a client of MPS may get too few queues for that.
    if std::env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: as above.
        unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "8") };
    }
    match run(&options) {
        Ok(true) => ExitCode::SUCCESS,
        outcome => {
            if let Err(error) = outcome {
                eprintln!("gin-conformance: {error}");
            }
            ExitCode::FAILURE
        }
    }
}
