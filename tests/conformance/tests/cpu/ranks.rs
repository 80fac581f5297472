//! Ways to run ranks as threads, for the tests of failures.

use gin_conformance::tampered::{Fate, Judge, Tampered};
use gin_proxy::{LaneId, Work};
use gin_rt::device::Signal;
use gin_rt::{Communicator, Config, Job, Result, Setup};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

/// Settings whose deadline only a failing test reaches.
pub fn long_timeout() -> Config {
    Config::default().timeout(Duration::from_secs(20))
}

/// Connects each set-up on a thread of its own, and runs `body` there. A communicator that `body`
/// gives back is kept until all ranks are done.
pub fn run_ranks<T: Send>(
    setups: Vec<Setup>,
    body: impl Fn(Communicator) -> (T, Option<Communicator>) + Sync,
) -> Vec<T> {
    let connected = Barrier::new(setups.len());
    let run = |setup: Setup| {
        let comm = setup.connect();
        connected.wait();
        body(comm.unwrap())
    };
    thread::scope(|scope| {
        let ranks = Vec::from_iter(setups.into_iter().map(|setup| scope.spawn(|| run(setup))));
        let ranks = Vec::from_iter(ranks.into_iter().map(|rank| rank.join().unwrap()));
        ranks.into_iter().map(|(outcome, _comm)| outcome).collect()
    })
}

/// The set-ups of three ranks. Rank 1 has a deadline of 2 s if `rank_1_times_out`.
pub fn three_ranks(rank_1_times_out: bool) -> Vec<Setup> {
    let setup = |job: &Job| match job.rank() {
        1 if rank_1_times_out => Setup::new(job, &long_timeout().timeout(Duration::from_secs(2))),
        _ => Setup::new(job, &long_timeout()),
    };
    Job::local(3).unwrap().iter().map(setup).collect()
}

/// Runs `body` on every rank, while `judge` decides what happens to each of rank 0's requests. Its first
/// argument says whether the request belongs to set-up or a collective call. No rank leaves before all
/// are done.
pub fn with_judge<T: Send>(
    world: usize,
    config: &Config,
    judge: impl Fn(bool, LaneId, Work) -> Fate + Send + Sync + 'static,
    body: impl Fn(Result<&Communicator>) -> T + Sync,
) -> Vec<T> {
    let judges: [Judge; 2] = [Arc::new(judge), Arc::new(|_, _, _| Fate::Pass)];
    let run = |job: &Job| {
        let judge = judges[job.rank().min(1)].clone();
        let comm = Setup::new(job, config)
            .connect_over(|context| Ok(Tampered::new(context.shm()?, judge)));
        (body(comm.as_ref().map_err(Clone::clone)), comm)
    };
    let jobs = Job::local(world).unwrap();
    thread::scope(|scope| {
        let ranks: Vec<_> = jobs.iter().map(|job| scope.spawn(|| run(job))).collect();
        let ranks: Vec<_> = ranks.into_iter().map(|rank| rank.join().unwrap()).collect();
        ranks.into_iter().map(|(outcome, _comm)| outcome).collect()
    })
}

/// Waits for one addition of `peer` to signal 0.
pub fn wait_for(comm: &Communicator, peer: usize) -> Result<()> {
    comm.stream().wait_from(peer, Signal::new(0), 1).and(comm.stream().synchronize())
}
