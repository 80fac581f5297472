//! What it costs a rank to connect and make a window, as the job grows. Each rank is a process.

use super::child;
use crate::part::{PartError, PartResult, Settings};
use crate::program;
use crate::sample::Sample;
use gin_rt::{Communicator, Config, Job};
use rustix::time::{ClockId, clock_gettime};
use std::io::{self, Read, Write};
use std::process::{Child, Stdio};
use std::time::Instant;

const RANKS: [usize; 4] = [8, 20, 40, 80];
/// The name and unit of each cost. The ranks share this host's cores, so only their CPU time tells what
/// each would need on a host of its own.
const COSTS: [(&str, &str); 3] = [("cpu", "ms"), ("wall", "ms"), ("memory", "MiB")];

/// One rank's value of each of `COSTS`.
type Costs = [f64; COSTS.len()];

pub fn measure(settings: &Settings) -> PartResult {
    if child::is_this_process() {
        child::exit_with(run_rank().map(Vec::from));
    }
    let mut samples = Vec::new();
    for path in ["direct", "tcp"] {
        let mut runs = RANKS.map(|_| Vec::new());
        for _ in 0..settings.repeats {
            for (runs, ranks) in runs.iter_mut().zip(RANKS) {
                runs.push(mean_costs(settings, path, ranks)?);
            }
        }
        for (index, (cost, unit)) in COSTS.into_iter().enumerate() {
            samples.extend(runs.iter().zip(RANKS).map(|(runs, ranks)| {
                let name = format!("gin.set_up.{path}.{cost}.{ranks}");
                Sample::new(&name, unit, runs.iter().map(|costs| costs[index]))
            }));
        }
    }
    Ok(samples)
}

/// Starts a job of `ranks` processes, and returns the mean of their costs.
fn mean_costs(settings: &Settings, path: &str, ranks: usize) -> Result<Costs, PartError> {
    let start = |job: &Job| {
        let mut command = child::command(None, settings, "set-up")?;
        command.envs(job.env()).env("GIN_TRANSPORT", path).env("GIN_BACKEND", "cpu");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    };
    let jobs = Job::local_processes(ranks)?;
    let mut children = jobs.iter().map(start).collect::<io::Result<Vec<Child>>>()?;
    // Each rank prints a byte when it is ready, and they all start when their input closes.
    for stdout in children.iter_mut().flat_map(|child| &mut child.stdout) {
        // If the rank has exited instead, its error is reported below.
        let _ = stdout.read_exact(&mut [0]);
    }
    for child in &mut children {
        drop(child.stdin.take());
    }
    let outputs = Vec::from_iter(children.into_iter().map(Child::wait_with_output));
    let mut mean = Costs::default();
    for output in outputs {
        let costs: Vec<f64> = program::parse_output(&output?)?;
        for (mean, cost) in mean.iter_mut().zip(costs) {
            *mean += cost / ranks as f64;
        }
    }
    Ok(mean)
}

fn run_rank() -> Result<Costs, PartError> {
    let job = Job::from_env()?;
    let config = Config::from_env()?;
    // Tell the parent that this rank is ready, and wait for the common start.
    io::stdout().write_all(b"\n")?;
    io::stdin().read_to_end(&mut Vec::new())?;

    let memory = resident_mib()?;
    let cpu = cpu_ms();
    let started = Instant::now();
    let comm = Communicator::connect(&job, &config)?;
    let _window = comm.window::<u64>(512)?;
    let costs = [cpu_ms() - cpu, started.elapsed().as_secs_f64() * 1e3, resident_mib()? - memory];

    let gathered = comm.host_allgather(&comm.rank().to_le_bytes())?;
    if !gathered.into_iter().eq((0..job.world_size()).map(usize::to_le_bytes)) {
        return Err(PartError::Failed("an allgather gave wrong data".into()));
    }
    Ok(costs)
}

fn cpu_ms() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

/// This process's resident memory, private and shared, without the program's code.
fn resident_mib() -> Result<f64, PartError> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = |field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or_default();
        line.trim_end_matches("kB").trim().parse::<f64>()
    };
    Ok((kib("RssAnon:")? + kib("RssShmem:")?) / 1024.0)
}
