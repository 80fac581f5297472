//! Two kernels send a value back and forth. The host code only launches them.

use gin_example_kernels::ping_pong::ping_pong;
use gin_rt::{Communicator, Grid, Result};

const ROUNDS: u64 = 200;

fn main() -> Result<()> {
    gin_examples::run(2, rank_main)
}

fn rank_main(comm: &Communicator) -> Result<()> {
    assert_eq!(comm.world_size(), 2, "ping-pong takes two ranks");

    // Every rank has a copy of a window, which its peers can write to. A buffer is private to its rank.
    let value = comm.window::<u64>(1)?;
    let elapsed_ns = comm.buffer::<u64>(1)?;
    // This launches one block of one thread, and waits for it to end.
    comm.run::<ping_pong>(Grid::new(1, 1), (&value, ROUNDS, &elapsed_ns))?;

    if comm.rank() == 0 {
        assert_eq!(value.to_vec()?, [ROUNDS * (ROUNDS + 1)], "both ranks added every round");
        let micros = elapsed_ns.to_vec()?[0] as f64 / 1e3 / ROUNDS as f64;
        let device = &comm.placement().device;
        let path = comm.placement().paths[1];
        println!("{ROUNDS} round trips of {micros:.1} µs each, on {device} and the {path} path");
    }
    // A rank must not exit while its peer may still access its windows.
    comm.host_barrier()
}
