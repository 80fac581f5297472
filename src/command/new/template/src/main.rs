//! Sums numbers across ranks. Alone, it starts four ranks as threads. Under `gin run`, torchrun,
//! mpirun or srun, it is one rank of that job.

use gin_rt::{Backend, Communicator, Config, Grid, Job, Result};
use kernels::ring_sum;
use std::process::ExitCode;

const RANKS: usize = 4;
const LEN: usize = 100;

/// What every rank does. It checks its sums, and returns them.
fn sum_across_ranks(comm: &Communicator) -> Result<Vec<u32>> {
    let value = |rank: usize, index: usize| (rank + index) as u32;
    let values = comm.window::<u32>(LEN)?;
    let inbox = comm.window::<u32>(LEN)?;
    let sums = comm.buffer::<u32>(LEN)?;
    let own: Vec<_> = (0..LEN).map(|index| value(comm.rank(), index)).collect();
    values.write(0, &own)?;

    comm.run::<ring_sum>(Grid::new(1, 64), (&values, &inbox, &sums))?;

    let sums = sums.to_vec()?;
    for (index, sum) in sums.iter().enumerate() {
        let expected: u32 = (0..comm.world_size()).map(|rank| value(rank, index)).sum();
        assert_eq!(*sum, expected, "sum {index} is wrong");
    }
    // A rank must not exit while another may still access its windows.
    comm.host_barrier()?;
    Ok(sums)
}

fn run() -> Result<()> {
    let backend = if cfg!(feature = "cuda") {
        Backend::Cuda
    } else {
        Backend::Cpu
    };
    // GIN_BACKEND and the other variables come last, so that they override the above.
    let config = Config::default()
        .kernels(gin_rt::include_kernels!("{{name}}-kernels"))
        .backend(backend)
        .with_env()?;
    let rank = |comm: &Communicator| {
        let sums = sum_across_ranks(comm)?;
        let rank = comm.rank();
        let backend = comm.placement().backend;
        println!("rank {rank} on {backend}: the sums begin {:?}", &sums[..4]);
        Ok(())
    };
    if Job::is_in_env() {
        rank(&Communicator::connect(&Job::from_env()?, &config)?)
    } else {
        gin_rt::run_local(RANKS, &config, rank).map(drop)
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The simulator runs the ranks under many seeds, with worst-case network timing.
#[test]
fn there_is_no_race_or_deadlock() {
    gin_rt::simulate(RANKS, |comm| sum_across_ranks(comm).map(drop)).unwrap();
}
