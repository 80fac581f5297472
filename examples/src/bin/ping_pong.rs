//! Two kernels send a value to and fro, with no help from their hosts' code.

use gin_example_kernels::ping_pong::ping_pong;
use gin_rt::{Communicator, Grid, Result};

const ROUNDS: u64 = 200;

fn main() -> Result<()> {
    gin_examples::run(2, play)
}

fn play(comm: &Communicator) -> Result<()> {
    assert_eq!(comm.world_size(), 2, "ping-pong takes two ranks");
    let ball = comm.window::<u64>(1)?;
    let elapsed_ns = comm.buffer::<u64>(1)?;
    comm.run::<ping_pong>(Grid::new(1, 1), (&ball, ROUNDS, &elapsed_ns))?;

    if comm.rank() == 0 {
        assert_eq!(ball.to_vec()?, [ROUNDS * (ROUNDS + 1)], "both ranks added every round");
        let micros = elapsed_ns.to_vec()?[0] as f64 / 1e3 / ROUNDS as f64;
        let device = &comm.placement().device;
        let path = comm.placement().paths[1];
        println!("{ROUNDS} round trips of {micros:.1} µs each, on {device} and the {path} path");
    }
    // A rank must not leave while its peer may still need it.
    comm.host_barrier()
}
