//! Allreduce and all-to-all on the CPU backend, and the same in Open MPI. Each rank is a process.
//!
//! A call is timed as an MPI program sees it: on the host's clock, from the launch until `synchronize` has
//! returned, between buffers that the peers cannot reach.

use super::child;
use crate::part::{PartError, PartResult, Settings};
use crate::program;
use crate::sample::{Sample, best_of};
use gin_rt::collectives::{Number, ReduceOp, Standard, StandardOptions};
use gin_rt::device::Bf16;
use gin_rt::report::percentile;
use gin_rt::{Communicator, Config, Job};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::io;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

/// The bytes of a rank's source.
const SIZES: [usize; 8] = [8, 1 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20];
/// A run makes as many calls as come to this many bytes, within `CALLS`.
const BYTES_PER_RUN: usize = 64 << 20;
const CALLS: [usize; 2] = [5, 2000];

#[derive(Clone, Copy, PartialEq)]
enum Collective {
    AllReduce,
    AllToAll,
}

/// Four ranks if each can have a core, and otherwise two.
fn ranks() -> usize {
    if std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= 4) { 4 } else { 2 }
}

pub fn measure_open_mpi(settings: &Settings) -> PartResult {
    let mut command = Command::new("benches/peers/run-open-mpi");
    command.args([ranks(), settings.repeats].iter().chain(&SIZES).map(usize::to_string));
    Ok(best_of(program::run(&mut command)?))
}

pub fn measure(settings: &Settings) -> PartResult {
    if child::is_this_process() {
        child::exit_with(run_rank(settings));
    }
    let start = |job: &Job| {
        let mut command = child::command(None, settings, "cpu-collectives")?;
        command.envs(job.env()).env("GIN_BACKEND", "cpu");
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    };
    let jobs = Job::local_processes(ranks())?;
    let children = jobs.iter().map(start).collect::<io::Result<Vec<Child>>>()?;
    let outputs = Vec::from_iter(children.into_iter().map(Child::wait_with_output));
    // Each rank checks its own data, and all print the same samples.
    let mut samples = Vec::new();
    for output in outputs {
        samples = program::parse_output(&output?)?;
    }
    Ok(samples)
}

fn run_rank(settings: &Settings) -> PartResult {
    let job = Job::from_env()?;
    bind_to_core(job.rank())?;
    let comm = Communicator::connect(&job, &Config::from_env()?)?;
    let plan = Standard::new(&comm, &comm.world()?, &StandardOptions::default())?;
    let mut samples = Vec::new();
    for bytes in SIZES {
        let case = Case { comm: &comm, plan: &plan, bytes, repeats: settings.repeats };
        for (name, runs) in [
            ("gin.cpu.allreduce", case.time(Collective::AllReduce, |value| value)?),
            ("gin.cpu.allreduce_bf16", case.time(Collective::AllReduce, Bf16::from_f32)?),
            ("gin.cpu.alltoall", case.time(Collective::AllToAll, |value| value)?),
        ] {
            let note = format!("{} ranks", comm.world_size());
            samples.push(Sample::new(name, "us", runs).with_bytes(bytes).with_note(note));
        }
    }
    comm.host_barrier()?;
    Ok(samples)
}

/// Confines this thread, and those that it starts, to one core, as `mpirun` does with Open MPI's ranks.
fn bind_to_core(rank: usize) -> io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)));
    let mut own = CpuSet::new();
    own.set(cores[rank % cores.len()]);
    Ok(sched_setaffinity(None, &own)?)
}

/// An element of a rank's source in the data set numbered `version`. BF16 holds the sum of four exactly.
fn source_value(version: usize, sender: usize, index: usize) -> f32 {
    ((index + 7 * sender + 13 * version) % 61) as f32
}

/// The measurements at one size.
struct Case<'a> {
    comm: &'a Communicator,
    plan: &'a Standard,
    bytes: usize,
    repeats: usize,
}

impl Case<'_> {
    /// For each run, the median microseconds of a call on the slowest rank.
    fn time<T: Number + PartialEq>(
        &self,
        collective: Collective,
        element: impl Fn(f32) -> T,
    ) -> Result<Vec<f64>, PartError> {
        let Self { comm, plan, bytes, repeats } = *self;
        let ranks = comm.world_size();
        let pieces = if collective == Collective::AllToAll { ranks } else { 1 };
        let count = (bytes / size_of::<T>()).div_ceil(pieces);
        let len = count * pieces;
        let from = comm.buffer::<T>(len)?;
        let to = comm.buffer::<T>(len)?;
        let call = || {
            match collective {
                Collective::AllReduce => {
                    plan.all_reduce(comm.stream(), &to, &from, count, ReduceOp::Sum)?
                }
                Collective::AllToAll => plan.all_to_all(comm.stream(), &to, &from, count)?,
            }
            comm.stream().synchronize()
        };
        let fill = |version| {
            let value = |index| element(source_value(version, comm.rank(), index));
            from.write(0, &Vec::from_iter((0..len).map(value)))
        };
        let verify = |version| {
            let expected = |index| match collective {
                Collective::AllReduce => {
                    (0..ranks).map(|rank| source_value(version, rank, index)).sum()
                }
                Collective::AllToAll => {
                    source_value(version, index / count, comm.rank() * count + index % count)
                }
            };
            if !to.to_vec()?.into_iter().eq((0..len).map(expected).map(&element)) {
                return Err(PartError::Failed(format!("wrong data in a call of {bytes} bytes")));
            }
            Ok(())
        };

        fill(0)?;
        call()?;
        let mut runs = Vec::new();
        for _ in 0..repeats {
            comm.host_barrier()?;
            let mut times = Vec::new();
            for _ in 0..(BYTES_PER_RUN / bytes).clamp(CALLS[0], CALLS[1]) {
                let started = Instant::now();
                call()?;
                times.push(started.elapsed().as_secs_f64() * 1e6);
            }
            let medians = comm.host_allgather(&percentile(&mut times, 50).to_le_bytes())?;
            let medians = medians.iter().map(|bytes| bytemuck::pod_read_unaligned::<f64>(bytes));
            runs.push(medians.fold(0.0, f64::max));
        }
        verify(0)?;
        // All those calls had the same data, which would hide one that gave an earlier call's result.
        fill(1)?;
        call()?;
        verify(1)?;
        Ok(runs)
    }
}
