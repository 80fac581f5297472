//! The shuffle of a distributed hash join: each key goes to the rank that owns it. The kernel groups the
//! keys by owner and sends as many as it finds, so the host never needs to know a message size.

use gin_example_kernels::all_to_all::shuffle;
use gin_rt::{Communicator, Grid, Result};

const KEYS: usize = 2000;
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    gin_examples::run(4, rank_main)
}

/// The keys that `rank` has in `round`. Any rank can compute them, to check what it receives.
fn keys_of(rank: usize, round: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed((rank * ROUNDS + round) as u64);
    (0..KEYS).map(|_| random.u32(..)).collect()
}

fn rank_main(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.world_size();
    // Each box has a chunk for every peer, large enough for all the keys.
    let outbox = comm.window::<u32>(ranks * KEYS)?;
    let inbox = comm.window::<u32>(ranks * KEYS)?;
    let counts = comm.window::<u32>(ranks)?;
    let keys = comm.buffer::<u32>(KEYS)?;
    // The kernel needs a block for each peer, with a counter in shared memory.
    let grid = Grid::new(ranks, 64).shared_bytes(size_of::<u32>());

    for round in 0..ROUNDS {
        keys.write(0, &keys_of(rank, round))?;
        comm.run::<shuffle>(grid, (&keys, &outbox, &inbox, &counts))?;

        for (sender, count) in counts.to_vec()?.into_iter().enumerate() {
            let mut received = vec![0; count as usize];
            let mut expected = keys_of(sender, round);
            inbox.read(sender * KEYS, &mut received)?;
            expected.retain(|&key| key as usize % ranks == rank);
            received.sort();
            expected.sort();
            assert_eq!(received, expected, "the keys from rank {sender} in round {round}");
        }
    }
    println!("rank {rank} got the right keys; the last round's counts were {:?}", counts.to_vec()?);
    comm.host_barrier()
}
