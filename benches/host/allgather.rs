//! The allgather that carries set-up data, such as windows' keys, among ranks that are threads.

use crate::case::Case;
use gin_rt::{Communicator, Config, Result, Transport};
use std::time::{Duration, Instant};

/// With more ranks than cores, the times would be those of the scheduler.
const RANKS: usize = 2;
/// A message that fits one round of the allgather, and one that takes many.
const SIZES: [usize; 2] = [8, 64 << 10];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for transport in [Transport::Shm, Transport::Tcp] {
        for bytes in SIZES {
            let time = move |iterations| {
                let config = Config::default().transport(transport);
                let rank = |comm: &Communicator| time_rank(comm, bytes, iterations);
                Ok(gin_rt::run_local(RANKS, &config, rank)?[0])
            };
            let name = format!("{transport}/{bytes}_bytes");
            cases.push(Case { name, operations: 1, time: Box::new(time) });
        }
    }
    cases
}

/// Collective. Returns the time that this rank spent in the allgathers.
fn time_rank(comm: &Communicator, bytes: usize, iterations: u64) -> Result<Duration> {
    let mut messages = Vec::new();
    for rank in 0..RANKS {
        let mut message = vec![0; bytes];
        fastrand::Rng::with_seed(rank as u64).fill(&mut message);
        messages.push(message);
    }
    comm.host_barrier()?;

    let mut total = Duration::ZERO;
    for iteration in 0..iterations {
        // Both ends of each message change, so that an earlier iteration's data would show.
        for message in &mut messages {
            message[0] = message[0].wrapping_add(1);
            message[bytes - 1] = message[bytes - 1].wrapping_add(1);
        }
        let started = Instant::now();
        let gathered = comm.host_allgather(&messages[comm.rank()])?;
        total += started.elapsed();
        assert!(gathered == messages, "allgather {iteration} gave wrong data");
    }
    Ok(total)
}
