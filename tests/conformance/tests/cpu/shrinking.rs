//! Ranks that fail or stall in the middle of `shrink`.

use crate::faulty_device::FaultyDevice;
use crate::ranks::{long_timeout, run_ranks, three_ranks};
use gin_rt::{Communicator, ErrorKind, Job, Result, Setup};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

/// The old ranks of a shrunk communicator that works.
fn members(shrunk: Result<Communicator>) -> Result<Vec<usize>, ErrorKind> {
    let used = shrunk.and_then(|comm| comm.host_barrier().map(|()| comm));
    used.map(|comm| comm.placement().former_ranks.clone()).map_err(|error| error.kind())
}

/// Rank 1 joins a shrink, times out and never comes to connect. Then `victims` are aborted. The others
/// have a timeout of a day, so only that can end their set-up.
fn shrink_until_the_abort_of(victims: &[usize]) -> Vec<Result<Vec<usize>, ErrorKind>> {
    let setup = |job: &Job| {
        let seconds = if job.rank() == 1 { 2 } else { 86_400 };
        Setup::new(job, &long_timeout().timeout(Duration::from_secs(seconds)))
    };
    let setups = Vec::from_iter(Job::local(3).unwrap().iter().map(setup));
    let monitors = Vec::from_iter(setups.iter().map(Setup::monitor));
    let has_joined = Barrier::new(3);
    run_ranks(setups, |comm| {
        let early = (comm.rank() == 1).then(|| comm.shrink());
        has_joined.wait();
        if comm.rank() == 1 {
            thread::sleep(Duration::from_millis(300));
            for &victim in victims.iter() {
                monitors[victim].abort();
            }
        }
        (members(early.unwrap_or_else(|| comm.shrink())), Some(comm))
    })
}

#[test]
fn the_others_go_on_without_a_rank_that_fails_while_they_shrink() {
    let outcomes = shrink_until_the_abort_of(&[1]);
    assert_eq!(outcomes, [Ok(vec![0, 2]), Err(ErrorKind::Timeout), Ok(vec![0, 2])]);
}

#[test]
fn an_abort_ends_a_shrink_that_is_connecting() {
    let outcomes = shrink_until_the_abort_of(&[0, 2]);
    assert_eq!(outcomes, [ErrorKind::Aborted, ErrorKind::Timeout, ErrorKind::Aborted].map(Err));
}

/// Rank 2 holds up the last exchange until rank 1 has timed out, which rank 0 cannot see from its set-up.
#[test]
fn a_shrink_that_fails_at_the_very_end_on_one_rank_fails_on_all() {
    let device = Arc::new(FaultyDevice::default());
    let mut setups = three_ranks(true);
    let last = setups.pop().unwrap().on_device(device.clone());
    setups.push(last);
    let all_failed = Barrier::new(3);
    let (gave_up, has_given_up) = mpsc::channel();
    let has_given_up = std::sync::Mutex::new(Some(has_given_up));
    let outcomes = run_ranks(setups, |comm| {
        if comm.rank() == 2 {
            let has_given_up = has_given_up.lock().unwrap().take().unwrap();
            *device.0.before_last_exchange.lock().unwrap() =
                Some(Box::new(move || has_given_up.recv().unwrap()));
        }
        let first = comm.shrink().is_ok();
        if comm.rank() == 1 {
            gave_up.send(()).unwrap();
        }
        all_failed.wait();
        ((first, members(comm.shrink())), Some(comm))
    });
    assert_eq!(outcomes, [(); 3].map(|()| (false, Ok(vec![0, 1, 2]))));
}
