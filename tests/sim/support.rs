//! A workload that several tests share.

use gin_kernels::exchange::all_to_all;
use gin_rt::{Communicator, Grid, Result};

/// Three rounds of a verified all-to-all of `len` elements for each pair, and then a barrier. `rounds` counts
/// the rounds that have ended.
pub fn exchange(comm: &Communicator, grid: Grid, len: usize, rounds: &mut usize) -> Result<()> {
    let me = comm.rank();
    let total = comm.world_size() * len;
    let send = comm.window(total)?;
    let recv = comm.window(total)?;
    for round in 0..3 {
        let value = |from: usize, to: usize, at: usize| {
            (((round * 100 + from) * 100 + to) * 64 + at) as f32
        };
        let sent: Vec<_> = (0..total).map(|at| value(me, at / len, at % len)).collect();
        let expected: Vec<_> = (0..total).map(|at| value(at / len, me, at % len)).collect();
        send.write(0, &sent)?;
        comm.run::<all_to_all>(grid, (&send, &recv, len))?;
        assert_eq!(recv.to_vec()?, expected);
        *rounds += 1;
    }
    comm.host_barrier()
}
