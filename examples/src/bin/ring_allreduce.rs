//! An allreduce round a ring, in one kernel. It takes any length and any number of ranks.

use gin_example_kernels::ring_allreduce::ring_allreduce;
use gin_rt::{Communicator, Grid, Result};

const LEN: usize = 10_007;
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    gin_examples::run(4, reduce)
}

/// Whole numbers, so that their sums are exact in any order.
fn input(rank: usize, round: usize, at: usize) -> f32 {
    ((rank + 1) * (at + round) % 1009) as f32
}

fn reduce(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.world_size();
    let data = comm.window::<f32>(LEN)?;
    let inbox = comm.window::<f32>(LEN)?;
    for round in 0..ROUNDS {
        data.write(0, &Vec::from_iter((0..LEN).map(|at| input(rank, round, at))))?;
        comm.run::<ring_allreduce>(Grid::new(4, 64), (&data, &inbox))?;

        for (at, sum) in data.to_vec()?.into_iter().enumerate() {
            let expected: f32 = (0..ranks).map(|rank| input(rank, round, at)).sum();
            assert_eq!(sum, expected, "element {at} of round {round}");
        }
    }
    comm.host_barrier()?;
    if rank == 0 {
        println!("{ranks} ranks summed {LEN} numbers {ROUNDS} times, and all got the right sums");
    }
    Ok(())
}
