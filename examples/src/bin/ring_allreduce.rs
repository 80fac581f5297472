//! A ring allreduce in one kernel. It works for any length and any number of ranks.

use gin_example_kernels::ring_allreduce::ring_allreduce;
use gin_rt::{Communicator, Grid, Result};

const LEN: usize = 10_007;
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    gin_examples::run(4, rank_main)
}

/// An element of a rank's input. These are whole numbers, so their sums are exact in any order.
fn input(rank: usize, round: usize, index: usize) -> f32 {
    ((rank + 1) * (index + round) % 1009) as f32
}

fn rank_main(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.world_size();
    let data = comm.window::<f32>(LEN)?;
    let inbox = comm.window::<f32>(LEN)?;
    for round in 0..ROUNDS {
        let own: Vec<f32> = (0..LEN).map(|index| input(rank, round, index)).collect();
        data.write(0, &own)?;
        comm.run::<ring_allreduce>(Grid::new(4, 64), (&data, &inbox))?;

        for (index, sum) in data.to_vec()?.into_iter().enumerate() {
            let expected: f32 = (0..ranks).map(|rank| input(rank, round, index)).sum();
            assert_eq!(sum, expected, "element {index} of round {round}");
        }
    }
    // A rank must not exit while a peer may still access its windows.
    comm.host_barrier()?;
    if rank == 0 {
        println!("{ranks} ranks summed {LEN} numbers {ROUNDS} times, and all got the right sums");
    }
    Ok(())
}
