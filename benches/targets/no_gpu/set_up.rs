//! What it costs a rank to connect and make a window, as the job grows. Each rank is a process.

use super::child;
use crate::sample::{Bench, Sample, Samples, Stop};
use gin_rt::{Communicator, Config, Job};
use rustix::time::{ClockId, clock_gettime};
use std::io::{self, Read, Write};
use std::process::{Child, Stdio};
use std::time::Instant;

const RANKS: [usize; 4] = [8, 20, 40, 80];
/// The ranks share this host's cores, so only their CPU time tells what each would need by itself.
const COSTS: [(&str, &str); 3] = [("cpu", "ms"), ("wall", "ms"), ("memory", "MiB")];

type Costs = [f64; COSTS.len()];

pub fn measure(bench: &Bench) -> Samples {
    if child::is_this_process() {
        child::answer(be_a_rank());
    }
    let mut samples = Vec::new();
    for path in ["direct", "tcp"] {
        let mut runs = RANKS.map(|_| Vec::new());
        for _ in 0..bench.repeats {
            for (runs, ranks) in runs.iter_mut().zip(RANKS) {
                runs.push(mean_costs(bench, path, ranks)?);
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

fn mean_costs(bench: &Bench, path: &str, ranks: usize) -> Result<Costs, Stop> {
    let start = |job: &Job| {
        let mut command = child::command(None, bench, "set-up")?;
        command.envs(job.env()).env("GIN_TRANSPORT", path).env("GIN_BACKEND", "cpu");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    };
    let jobs = Job::local_processes(ranks)?;
    let mut children = jobs.iter().map(start).collect::<io::Result<Vec<Child>>>()?;
    for stdout in children.iter_mut().flat_map(|child| &mut child.stdout) {
        // One that has ended instead says why below.
        let _ = stdout.read_exact(&mut [0]);
    }
    for child in children.iter_mut() {
        drop(child.stdin.take());
    }
    let outputs = Vec::from_iter(children.into_iter().map(Child::wait_with_output));
    let mut mean = Costs::default();
    for output in outputs {
        let costs: Costs = child::answer_of(&output?)?;
        for (mean, cost) in mean.iter_mut().zip(costs) {
            *mean += cost / ranks as f64;
        }
    }
    Ok(mean)
}

fn be_a_rank() -> Result<Costs, Stop> {
    let job = Job::from_env()?;
    let config = Config::from_env()?;
    // All say that they are ready, and start when their input ends.
    io::stdout().write_all(b"\n")?;
    io::stdin().read_to_end(&mut Vec::new())?;

    let memory = resident_mib()?;
    let cpu = cpu_ms();
    let started = Instant::now();
    let comm = Communicator::connect(&job, &config)?;
    let _window = comm.window::<u64>(512)?;
    let costs = [cpu_ms() - cpu, started.elapsed().as_secs_f64() * 1e3, resident_mib()? - memory];

    let names = comm.host_allgather(&comm.rank().to_le_bytes())?;
    if !names.into_iter().eq((0..job.world_size()).map(usize::to_le_bytes)) {
        return Err(Stop::Failed("an allgather gave wrong data".into()));
    }
    Ok(costs)
}

fn cpu_ms() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

/// Private and shared pages, without the program's code.
fn resident_mib() -> Result<f64, Stop> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = |field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or_default();
        line.trim_end_matches("kB").trim().parse::<f64>()
    };
    Ok((kib("RssAnon:")? + kib("RssShmem:")?) / 1024.0)
}
