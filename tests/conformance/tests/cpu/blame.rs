//! Who is blamed once ranks have given up after a failure, and which waits that failure ends.

use crate::faulty_device::FaultyDevice;
use crate::ranks::{long_timeout, run_ranks, three_ranks, wait_for, with_judge};
use gin_conformance::tampered::Fate;
use gin_proxy::LaneId;
use gin_rt::device::Signal;
use gin_rt::{Communicator, Error, ErrorKind, Grid, Job, Result, Setup};
use gin_test_kernels::faults::{one_thread_fails, wait_and_carry_on};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, OnceLock};
use std::thread;
use std::time::Duration;

/// Runs a kernel that faults.
fn fault(comm: &Communicator) {
    let launch = comm.run::<one_thread_fails>(Grid::new(1, 1), (0, 0, &comm.buffer(1).unwrap()));
    assert_eq!(launch.unwrap_err().kind(), ErrorKind::Kernel);
}

fn wait_for_a_sum(comm: &Communicator) -> Result<()> {
    comm.stream().wait_total(Signal::new(0), 1).and(comm.stream().synchronize())
}

fn signal(comm: &Communicator, peer: usize) -> Result<()> {
    comm.stream().signal(peer, Signal::new(0), 1).and(comm.stream().synchronize())
}

fn culprit(outcome: Result<()>) -> Option<usize> {
    outcome.unwrap_err().culprit()
}

#[test]
fn a_rank_that_times_out_and_leaves_passes_the_blame_to_the_rank_that_it_waited_for() {
    let waits: [fn(&Communicator) -> Result<()>; 2] = [
        |comm| wait_for(comm, 2),
        |comm| {
            signal(comm, 1)?;
            comm.stream().wait_total(Signal::new(0), 3).and(comm.stream().synchronize())
        },
    ];
    let run = |wait: fn(&Communicator) -> Result<()>| {
        let culprits = run_ranks(three_ranks(true), |comm| match comm.rank() {
            0 => (culprit(signal(&comm, 1).and(wait_for(&comm, 1))), Some(comm)),
            1 => (culprit(wait(&comm)), None),
            _ => (None, Some(comm)),
        });
        assert_eq!(culprits[0], Some(2));
    };
    thread::scope(|scope| waits.into_iter().for_each(|wait| _ = scope.spawn(move || run(wait))));
}

/// Runs three ranks. Rank 0's requests to rank 1 fail, except those of collective calls.
fn with_a_broken_lane<T: Send>(body: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
    let judge = |set_up: bool, lane: LaneId, _| {
        if set_up || lane.peer != 1 { Fate::Pass } else { Fate::Fail(12) }
    };
    let connected = Barrier::new(3);
    with_judge(3, &long_timeout(), judge, |comm| {
        connected.wait();
        body(comm.unwrap())
    })
}

/// Puts to rank 1 from a kernel that ends without a flush, and so before the put can fail.
fn put_unflushed(comm: &Communicator, window: &gin_rt::Window<u8>) -> Result<()> {
    use gin_test_kernels::script::{action::PUT, by, script};
    let steps = comm.buffer_from(&[[PUT, 1, 0, 0, 8, 0, 0]])?;
    let seen = comm.buffer(0)?;
    comm.run::<script>(Grid::new(1, 1), (by::THREAD, &steps, window, window, &seen))
}

#[test]
fn a_put_that_is_lost_to_a_rank_that_had_given_up_blames_the_first_cause() {
    let gave_up = Barrier::new(3);
    let culprits = with_a_broken_lane(|comm| {
        let window = comm.window(8).unwrap();
        gave_up.wait();
        match comm.rank() {
            2 => fault(comm),
            1 => assert_eq!(culprit(wait_for(comm, 2)), Some(2)),
            _ => {}
        }
        gave_up.wait();
        (comm.rank() == 0).then(|| [put_unflushed(comm, &window), comm.monitor().async_error()])
    });
    for error in culprits[0].clone().unwrap().map(Result::unwrap_err) {
        assert_eq!((error.culprit(), error.completion().unwrap().peer), (Some(2), 1), "{error}");
    }
}

#[test]
fn a_rank_whose_unflushed_put_is_lost_tells_those_that_wait_for_it() {
    let has_window = Barrier::new(3);
    let culprits = with_a_broken_lane(|comm| {
        let window = comm.window(8).unwrap();
        has_window.wait();
        match comm.rank() {
            0 => culprit(put_unflushed(comm, &window)),
            1 => None,
            _ => culprit(wait_for(comm, 0)),
        }
    });
    assert_eq!(culprits, [Some(1), None, Some(1)]);
}

#[test]
fn a_rank_that_aborts_after_a_peers_fault_passes_the_blame_on() {
    let has_faulted = Barrier::new(3);
    let culprits = run_ranks(three_ranks(false), |comm| {
        if comm.rank() == 2 {
            fault(&comm);
        }
        has_faulted.wait();
        if comm.rank() == 1 {
            comm.monitor().abort();
        }
        ((comm.rank() == 0).then(|| culprit(wait_for(&comm, 1))), Some(comm))
    });
    assert_eq!(culprits[0], Some(Some(2)));
}

#[test]
fn a_kernel_that_carries_on_waits_for_a_rank_that_gave_up_but_not_for_the_cause() {
    let gave_up = Barrier::new(3);
    let outcomes = run_ranks(three_ranks(false), |comm| {
        match comm.rank() {
            1 => assert_eq!(culprit(comm.host_barrier()), Some(2)),
            2 => comm.monitor().abort(),
            _ => (),
        }
        gave_up.wait();
        if comm.rank() == 1 {
            // Long enough for a wait that did not carry on to have ended.
            thread::sleep(Duration::from_millis(500));
            signal(&comm, 0).unwrap();
        }
        let wait = |sender| comm.run::<wait_and_carry_on>(Grid::new(1, 1), (sender,));
        ((comm.rank() == 0).then(|| (wait(1).is_ok(), culprit(wait(2)))), Some(comm))
    });
    assert_eq!(outcomes[0], Some((true, Some(2))));
}

#[test]
fn a_collective_call_does_not_wait_for_a_rank_that_has_gone_to_shrink() {
    let outcomes = run_ranks(three_ranks(false), |comm| {
        if comm.rank() == 2 {
            fault(&comm);
        }
        let blame = (comm.rank() != 2).then(|| culprit(comm.host_barrier())).flatten();
        ((blame, comm.shrink().and_then(|comm| comm.host_barrier()).is_ok()), Some(comm))
    });
    assert_eq!(outcomes, [(Some(2), true), (Some(2), true), (None, true)]);
}

#[test]
fn a_collective_call_does_not_wait_for_a_rank_whose_own_call_has_failed() {
    let gave_up = Barrier::new(3);
    let errors = run_ranks(three_ranks(true), |comm| {
        let early = (comm.rank() == 1).then(|| comm.host_barrier());
        gave_up.wait();
        (early.unwrap_or_else(|| comm.host_barrier()).unwrap_err().kind(), Some(comm))
    });
    assert_eq!(errors, [ErrorKind::PeerFailed, ErrorKind::Timeout, ErrorKind::PeerFailed]);
}

#[test]
fn a_rank_that_gives_up_a_call_is_heard_by_one_that_finished_it() {
    let armed = Arc::new(AtomicBool::new(false));
    let culprits_monitor = OnceLock::new();
    let seen = armed.clone();
    let judge = move |_, lane: LaneId, _| match seen.load(SeqCst) && lane.peer == 1 {
        true => Fate::Vanish,
        false => Fate::Pass,
    };
    let errors = with_judge(3, &long_timeout(), judge, |comm| {
        let comm = comm.unwrap();
        if comm.rank() == 0 {
            culprits_monitor.get_or_init(|| comm.monitor());
            armed.store(true, SeqCst);
        }
        // Rank 0's part reaches rank 2, and never rank 1.
        comm.host_barrier()?;
        assert_eq!(comm.rank(), 2);
        culprits_monitor.wait().abort();
        wait_for(comm, 1)
    });
    let errors = Vec::from_iter(errors.into_iter().skip(1).map(Result::unwrap_err));
    let culprits = Vec::from_iter(errors.iter().map(|error| (error.kind(), error.culprit())));
    let expected = [(ErrorKind::PeerFailed, Some(0)), (ErrorKind::Kernel, Some(0))];
    assert_eq!(culprits, expected, "{errors:?}");
}

#[test]
fn collective_calls_go_on_after_a_shrink_that_lost_nobody() {
    let body = |comm: &Communicator| {
        comm.shrink()?;
        thread::sleep(Duration::from_millis(500) * comm.rank() as u32);
        comm.host_barrier()
    };
    gin_rt::run_local(2, &long_timeout(), body).unwrap();
}

/// The culprits of rank 0's waits for a sum, once ranks 1 and 2 have each faulted.
fn culprits_after_two_faults(waits: usize, before: fn(&Communicator)) -> Vec<Option<usize>> {
    let have_faulted = Barrier::new(3);
    let mut culprits = run_ranks(three_ranks(false), |comm| {
        if comm.rank() != 0 {
            fault(&comm);
        }
        have_faulted.wait();
        before(&comm);
        let waits = if comm.rank() == 0 { waits } else { 0 };
        ((0..waits).map(|_| culprit(wait_for_a_sum(&comm))).collect(), Some(comm))
    });
    culprits.swap_remove(0)
}

#[test]
fn a_failure_ends_waits_until_it_has_itself_been_reported() {
    assert_eq!(culprits_after_two_faults(2, |_| ()), [Some(1), Some(2)]);
    let list = |comm: &Communicator| assert!(comm.failed_ranks().is_empty());
    assert_eq!(culprits_after_two_faults(1, list), [Some(1)]);
}

#[test]
fn an_error_of_the_device_ends_the_peers_waits_and_is_dumped() {
    let folder = format!("{}/device-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let device = Arc::new(FaultyDevice::default());
    let jobs = Job::local(2).unwrap();
    let setups = vec![
        Setup::new(&jobs[0], &long_timeout()),
        Setup::new(&jobs[1], &long_timeout().dump_dir(&folder)).on_device(device.clone()),
    ];
    device.0.is_broken.store(true, SeqCst);
    let errors: Vec<Error> = run_ranks(setups, |comm| {
        let outcome = if comm.rank() == 0 { wait_for(&comm, 1) } else { signal(&comm, 1) };
        (outcome.unwrap_err(), Some(comm))
    });
    assert_eq!((errors[0].culprit(), errors[1].kind()), (Some(1), ErrorKind::Device));
    assert!(errors[0].to_string().contains("illegal address"), "{}", errors[0]);
    let dumped = gin_host::status::read_dumps(&[folder.clone().into()]).unwrap();
    std::fs::remove_dir_all(folder).unwrap();
    let mut faults = dumped.communicators.iter().flat_map(|state| &state.last_fault);
    assert!(faults.any(|fault| fault.message == errors[1].to_string()), "{dumped:?}");
}
