//! The host's time to queue one collective call, outside a graph.

use super::config;
use crate::part::{PartError, PartResult, Settings};
use crate::sample::Sample;
use gin_rt::collectives::{Moe, MoeOptions, ReduceOp, Standard, StandardOptions};
use gin_rt::device::{Bf16, F8E4M3};
use gin_rt::{Communicator, Transport};
use std::time::Instant;

/// The steps of a run. They are few enough that no stream is ever full, which would make the host wait.
const STEPS: usize = 80;
const HIDDEN: usize = 7168;
const TOPK: usize = 8;
const NOTE: &str = "while the peer's host is idle and the GPU runs the calls";

pub fn measure(settings: &Settings) -> PartResult {
    let mut ranks = gin_rt::run_local(2, &config::for_threads(Transport::Direct)?, |comm| {
        Ok::<_, PartError>(vec![
            Sample::new("gin.host.allreduce", "us", allreduce(comm, settings)?).with_note(NOTE),
            Sample::new("gin.host.moe", "us", moe(comm, settings)?).with_note(NOTE),
        ])
    })?;
    Ok(ranks.remove(1))
}

/// The µs for each call in each run, where `step` makes `calls` calls.
///
/// The ranks take turns, since threads of one process would share the driver's locks. Rank 1 is second,
/// so its calls run as it queues them, and its times include retiring them.
fn time_calls(
    comm: &Communicator,
    settings: &Settings,
    calls: usize,
    step: impl Fn() -> gin_rt::Result<()>,
) -> gin_rt::Result<Vec<f64>> {
    let mut runs = Vec::new();
    for _ in 0..=settings.repeats {
        for turn in 0..2 {
            if comm.rank() == turn {
                let started = Instant::now();
                for _ in 0..STEPS {
                    step()?;
                }
                runs.push(started.elapsed().as_secs_f64() * 1e6 / (STEPS * calls) as f64);
            }
            comm.host_barrier()?;
        }
        comm.stream().synchronize()?;
        comm.host_barrier()?;
    }
    Ok(runs.split_off(1)) // The first run warms up.
}

fn allreduce(comm: &Communicator, settings: &Settings) -> Result<Vec<f64>, PartError> {
    let plan = Standard::new(comm, &comm.world()?, &StandardOptions::default())?;
    let values = comm.buffer_from(&[1.0 + comm.rank() as f32; 256])?;
    let sums = comm.buffer::<f32>(256)?;
    let step = || plan.all_reduce(comm.stream(), &sums, &values, 256, ReduceOp::Sum);
    let runs = time_calls(comm, settings, 1, step)?;
    if sums.to_vec()? != [3.0; 256] {
        return Err(PartError::Failed("an allreduce gave wrong sums".into()));
    }
    Ok(runs)
}

/// A dispatch and a combine of one token, whose experts all put out ones.
fn moe(comm: &Communicator, settings: &Settings) -> Result<Vec<f64>, PartError> {
    let options = MoeOptions::decode().tokens(1).hidden(HIDDEN).topk(TOPK).experts(2 * TOPK);
    let moe = Moe::<F8E4M3>::new(comm, &comm.world()?, &options)?;
    let one = Bf16::from_f32(1.0);
    moe.outputs().write(0, &vec![one; moe.outputs().len()])?;
    let token = comm.buffer_from(&[one; HIDDEN])?;
    let ids = comm.buffer_from(&[0, 2, 4, 6, 8, 10, 12, 14])?;
    let weights = comm.buffer_from(&[0.5; TOPK])?;
    let sums = comm.buffer::<Bf16>(HIDDEN)?;
    let runs = time_calls(comm, settings, 2, || {
        let dispatched = moe.dispatch(comm.stream(), &token, &ids, 1)?;
        moe.combine(comm.stream(), moe.outputs(), &weights, &dispatched, &sums)
    })?;
    if sums.to_vec()?.iter().any(|sum| sum.to_f32() != 0.5 * TOPK as f32) {
        return Err(PartError::Failed("a combine gave wrong sums".into()));
    }
    Ok(runs)
}
