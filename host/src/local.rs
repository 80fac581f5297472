//! A whole job in one process.

use crate::communicator::Communicator;
use crate::setup::Setup;
use gin_base::config::Config;
use gin_base::error::Error;
use gin_base::job::Job;
use gin_proxy::SetupError;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};
use std::thread;

/// Runs `body` on `world_size` ranks, each a thread of this process, and returns their results in
/// rank order. If one fails or panics, the others are aborted and its error or panic comes back.
///
/// It refuses the `sim` backend, which `gin_rt::run_local` hands to the simulator.
pub fn run_local<T: Send, E: From<Error> + Send>(
    world_size: usize,
    config: &Config,
    body: impl Fn(&Communicator) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let setups = Job::local(world_size)?.iter().map(|job| Setup::new(job, config)).collect();
    // Each communicator outlives every rank's work, since a peer may still be reading its windows.
    let done = run_setups(setups, |_, setup| {
        let communicator = setup.connect()?;
        Ok::<_, E>((body(&communicator)?, communicator))
    })?;
    Ok(done.into_iter().map(|(result, _)| result).collect())
}

/// Runs `body` with each set-up and its index on a thread of its own.
pub fn run_setups<T: Send, E: From<Error> + Send>(
    setups: Vec<Setup>,
    body: impl Fn(usize, Setup) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let monitors: Vec<_> = setups.iter().map(Setup::monitor).collect();
    let failures = Mutex::new(Vec::new());
    let fail = |rank: usize, failure: thread::Result<E>| {
        // A rank may return after those that heard of its end. It has heard of fewer than they have.
        let heard = monitors[rank].0.failures().into_iter().map(|failure| failure.cause.culprit);
        let heard_of = heard.filter(|&culprit| culprit != rank).collect::<BTreeSet<_>>().len();
        failures.lock().unwrap_or_else(PoisonError::into_inner).push((heard_of, failure));
        for monitor in monitors.iter() {
            monitor.abort();
        }
    };
    let run = |rank, setup| match catch_unwind(AssertUnwindSafe(|| body(rank, setup))) {
        Ok(result) => result.map_err(|error| fail(rank, Ok(error))).ok(),
        Err(panic) => {
            fail(rank, Err(panic));
            None
        }
    };
    let results: Vec<_> = thread::scope(|scope| {
        let spawn = |(rank, setup)| {
            let spawned = thread::Builder::new()
                .name(format!("rank {rank}"))
                .spawn_scoped(scope, move || run(rank, setup));
            spawned
                .map_err(|why| {
                    fail(
                        rank,
                        Ok(Error::from(SetupError::during("starting a rank's thread")(why)).into()),
                    )
                })
                .ok()
        };
        let ranks: Vec<_> = setups.into_iter().enumerate().map_while(spawn).collect();
        ranks.into_iter().filter_map(|rank| rank.join().ok()?).collect()
    });
    let failures = failures.into_inner().unwrap_or_else(PoisonError::into_inner);
    match failures.into_iter().min_by_key(|(heard_of, _)| *heard_of).map(|(_, failure)| failure) {
        None => Ok(results),
        Some(Ok(error)) => Err(error),
        Some(Err(panic)) => resume_unwind(panic),
    }
}
