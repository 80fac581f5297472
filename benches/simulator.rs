//! The time and memory in which the simulator checks large jobs, each beside its target.

use gin_kernels::exchange::all_to_all;
use gin_kernels::latency::put_and_barrier;
use gin_rt::sim::Simulation;
use gin_rt::{Communicator, Grid, Result};
use std::time::Instant;

/// Two rounds in which each pair swaps 1 KiB, by two blocks of 64 threads.
fn exchange(comm: &Communicator) -> Result<()> {
    const LEN: usize = 256;
    let me = comm.rank();
    let len = comm.world_size() * LEN;
    let send = comm.window(len)?;
    let recv = comm.window(len)?;
    for round in 0..2 {
        let value =
            |from: usize, to: usize, at: usize| (((round * 64 + from) * 64 + to) * LEN + at) as f32;
        send.write(0, &Vec::from_iter((0..len).map(|at| value(me, at / LEN, at % LEN))))?;
        comm.run::<all_to_all>(Grid::new(2, 64), (&send, &recv, LEN))?;
        assert!(recv.to_vec()?.into_iter().eq((0..len).map(|at| value(at / LEN, me, at % LEN))));
    }
    Ok(())
}

/// Two rounds in which a warp puts to the next rank, passes a barrier and checks what came.
fn barrier(comm: &Communicator) -> Result<()> {
    let send = comm.window(8)?;
    let recv = comm.window(16)?;
    let times = comm.buffer(2)?;
    let wrong = comm.buffer(1)?;
    comm.run::<put_and_barrier>(Grid::new(1, 32), (&send, &recv, 1, &times, &wrong))?;
    assert_eq!(wrong.to_vec()?, [0]);
    Ok(())
}

/// The most memory that this process has had resident, in MiB.
fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("VmHWM:")?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}

fn main() {
    // `cargo test` runs it too, without this flag, and then only to see that it works.
    let scale = if std::env::args().any(|flag| flag == "--bench") { 1 } else { 16 };
    type Job = fn(&Communicator) -> Result<()>;
    for (name, job, ranks, seconds) in
        [("all-to-all", exchange as Job, 64, 10), ("barrier", barrier, 1024, 60)]
    {
        let ranks = ranks / scale;
        let started = Instant::now();
        Simulation::new(ranks).seeds(0..1).run(job).unwrap();
        println!(
            "{name} on {ranks} ranks, one seed: {:.1?} (target {seconds} s), peak {} MiB (target 2048)",
            started.elapsed(),
            peak_memory().unwrap_or(0)
        );
    }
}
