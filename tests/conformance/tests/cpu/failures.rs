//! Requests that fail, vanish or never return, during set-up and under a kernel.

use crate::ranks::{wait_for, with_judge};
use gin_conformance::tampered::{Fate, Judge, Tampered};
use gin_proxy::{LaneId, Work};
use gin_rt::device::{FaultKind, Signal};
use gin_rt::{Communicator, Config, ErrorKind, Grid, Job, RequestKind, Result, Setup, Status};
use gin_test_kernels::faults::greet_everyone;
use gin_test_kernels::patterns::relay_packets;
use gin_test_kernels::script::{Step, action::*, by, script};
use gin_test_kernels::traffic::{every_warp_gets, everyone_puts};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::{Duration, Instant};

/// The error of rank 0's `window` call, when the requests that `fails` picks fail. Rank 1 never makes
/// the call, and so never sends its clear-to-send.
fn window_call_alone(fails: impl Fn(Work) -> bool + Send + Sync + 'static) -> gin_rt::Error {
    let armed = Arc::new(AtomicBool::new(false));
    let seen = armed.clone();
    let judge = move |_, lane: LaneId, work| {
        if seen.load(SeqCst) && lane.peer == 1 && fails(work) { Fate::Fail(5) } else { Fate::Pass }
    };
    let mut errors =
        with_judge(2, &Config::default().timeout(Duration::from_secs(20)), judge, |comm| {
            let comm = comm.unwrap();
            (comm.rank() == 0).then(|| {
                armed.store(true, SeqCst);
                let error = comm.window::<u8>(1).unwrap_err();
                assert_eq!(comm.host_barrier().unwrap_err().completion(), error.completion());
                error
            })
        });
    errors.swap_remove(0).unwrap()
}

#[test]
fn a_failed_receive_is_reported_while_the_send_waits_for_its_cts() {
    let error = window_call_alone(|work| matches!(work, Work::Add { .. }));
    let completion = error.completion().unwrap_or_else(|| panic!("{error}"));
    assert_eq!(
        (completion.peer, completion.kind, &completion.status),
        (1, RequestKind::Signal, &Status::Verbs(5))
    );
}

#[test]
fn a_failed_request_outlives_its_communicator_and_shows_in_the_status_of_another() {
    const STATUS: u32 = 20; // No other test of this process uses it.
    let judge = |_, lane: LaneId, _| if lane.peer == 1 { Fate::Fail(STATUS) } else { Fate::Pass };
    with_judge(2, &Config::default().timeout(Duration::from_secs(2)), judge, |comm| {
        comm.unwrap_err()
    });
    let records = gin_rt::ErrorReader::new().read();
    let record =
        records.iter().find(|record| record.error.status == Status::Verbs(STATUS)).unwrap();

    let ask = |_: &_| gin_host::status::ask_this_node(&[std::process::id()]);
    let report = gin_rt::run_local(1, &Config::default(), ask).unwrap().remove(0);
    let entry = report.errors.iter().find(|entry| entry.sequence == record.sequence).unwrap();
    assert_eq!((entry.status, &*entry.status_name), (Some(STATUS), "IBV_WC_RESP_TIMEOUT_ERR"));
    assert_eq!((entry.peer, &entry.job, &*entry.hint), (1, &None, record.error.hint()));
}

#[test]
fn a_connection_that_breaks_after_the_cts_has_left_is_reported_too() {
    let error = window_call_alone(|work| !matches!(work, Work::Add { .. }));
    assert_eq!(error.completion().map(|completion| completion.peer), Some(1), "{error}");
}

#[test]
fn a_dropped_cts_fails_set_up_at_the_deadline_and_names_the_peer() {
    let dropped = AtomicBool::new(false);
    let judge = move |_, lane: LaneId, _| {
        if lane.peer == 1 && !dropped.swap(true, SeqCst) { Fate::Vanish } else { Fate::Pass }
    };
    let started = Instant::now();
    let errors = with_judge(2, &Config::default().timeout(Duration::from_secs(2)), judge, |comm| {
        comm.unwrap_err()
    });
    assert!(started.elapsed() < Duration::from_secs(3));
    assert!(errors.iter().any(|error| error.kind() == ErrorKind::Timeout));
    for (rank, words) in ["with rank 1", "no clear-to-send came from rank 0"].iter().enumerate() {
        // The rank whose deadline comes second may hear first that the other has given up.
        let error = &errors[rank];
        assert!(error.to_string().contains(words) || error.culprit() == Some(1 - rank), "{error}");
    }
}

#[test]
fn there_is_no_asynchronous_error_before_the_transport_is_connected() {
    let job = Job::local(1).unwrap().remove(0);
    let requests = Arc::new(AtomicUsize::new(0));
    let setup = Setup::new(&job, &Config::default());
    let counted = requests.clone();
    let monitor = setup.monitor();
    let judge: Judge = Arc::new(move |_, _, _| {
        counted.fetch_add(1, SeqCst);
        Fate::Pass
    });
    let connected = setup.connect_over(|context| {
        let chosen = Tampered::new(context.shm()?, judge);
        assert!(monitor.async_error().is_ok());
        assert_eq!(requests.load(SeqCst), 0);
        Ok(chosen)
    });
    assert!(connected.is_ok() && requests.load(SeqCst) > 0);
}

#[test]
fn a_failed_get_fails_its_flush_with_the_cause() {
    let judge = |set_up: bool, _, _| if set_up { Fate::Pass } else { Fate::Fail(10) };
    let outcomes = with_judge(2, &Config::default(), judge, |comm| {
        let comm = comm?;
        let source = comm.window(10)?;
        let cells = comm.window(10)?;
        let seen = comm.buffer(10)?;
        let outcome = comm.run::<every_warp_gets>(Grid::new(1, 32), (&source, &cells, &seen));
        assert_eq!(comm.monitor().async_error().is_ok(), outcome.is_ok());
        outcome
    });
    let error = outcomes[0].as_ref().unwrap_err();
    let fault = error.kernel_fault().unwrap().fault;
    assert_eq!(
        (fault.kind(), fault.peer(), outcomes[1].is_ok()),
        (FaultKind::PeerFailed, Some(1), true)
    );
    assert!(error.to_string().contains("get of 40 bytes with rank 1 failed"), "{error}");
}

#[test]
fn a_wait_for_everyone_blames_the_failed_rank_and_not_one_that_is_only_late() {
    let judge = |set_up: bool, lane: LaneId, _| {
        if set_up || lane.peer != 2 { Fate::Pass } else { Fate::Fail(12) }
    };
    let outcomes =
        with_judge(3, &Config::default().timeout(Duration::from_secs(10)), judge, |comm| {
            let comm = comm?;
            if comm.rank() == 0 { comm.run::<greet_everyone>(Grid::new(1, 32), ()) } else { Ok(()) }
        });
    let fault = outcomes[0].as_ref().unwrap_err().kernel_fault().unwrap().fault;
    assert_eq!((fault.kind(), fault.peer()), (FaultKind::PeerFailed, Some(2)));
}

#[test]
fn a_ring_that_was_poisoned_works_again_in_the_next_launch() {
    let gate = Arc::new(RwLock::new(()));
    let shut = gate.clone();
    let judge = move |set_up: bool, _, _| {
        let _passed = (!set_up).then(|| shut.read().unwrap());
        Fate::Pass
    };
    let config = Config::default().timeout(Duration::from_secs(1)).ring_depth(8).contexts(1);
    let outcomes = with_judge(1, &config, judge, |comm| {
        let comm = comm?;
        let source = comm.window(256)?;
        let cells = comm.window(256)?;
        let seen = comm.buffer(256)?;
        let stuck = gate.write().unwrap();
        let launch = comm.launch::<everyone_puts>(Grid::new(2, 128), (&source, &cells, &seen))?;
        while !launch.is_finished() {
            thread::sleep(Duration::from_millis(10));
        }
        drop(stuck);
        let error = launch.wait().unwrap_err();
        let kind = error.kernel_fault().unwrap().fault.kind();
        assert!(matches!(kind, FaultKind::Timeout | FaultKind::Poisoned), "{error}");

        source.write(0, &[7; 256])?;
        comm.run::<every_warp_gets>(Grid::new(4, 128), (&source, &cells, &seen))?;
        seen.to_vec()
    });
    assert_eq!(outcomes[0].as_ref().unwrap(), &[7; 256]);
}

/// Runs `steps` in a kernel of rank 0, while `fate` says what happens to its requests to rank 1.
fn script_of_rank_0(steps: &[Step], fate: fn() -> Fate) -> Result<()> {
    let judge = move |set_up: bool, lane: LaneId, _| {
        if set_up || lane.peer != 1 { Fate::Pass } else { fate() }
    };
    let mut outcomes = with_judge(3, &Config::default(), judge, |comm| {
        let comm = comm?;
        let window = comm.window(64)?;
        let steps = if comm.rank() == 0 { steps } else { &[] };
        comm.run::<script>(
            Grid::new(1, 1),
            (by::THREAD, &comm.buffer_from(steps)?, &window, &window, &comm.buffer(0)?),
        )
    });
    outcomes.swap_remove(0)
}

#[test]
fn a_lost_put_fails_its_counter_its_peers_flush_and_a_quiet() {
    for wait in [WAIT_COUNTER, FLUSH_PEER, QUIET] {
        let steps =
            [[COUNTING, 0, 0, 0, 0, 2, 1], [PUT, 1, 0, 0, 8, 0, 0], [wait, 1, 0, 0, 0, 2, 1]];
        let error = script_of_rank_0(&steps, || Fate::Fail(12)).unwrap_err();
        let fault = error.kernel_fault().unwrap_or_else(|| panic!("{error}")).fault;
        assert_eq!((fault.kind(), fault.peer()), (FaultKind::PeerFailed, Some(1)), "{error}");
    }
}

#[test]
fn a_lost_put_does_not_fail_the_flush_of_another_peer() {
    let steps = [[PUT, 1, 0, 0, 8, 0, 0], [PUT, 2, 0, 0, 8, 0, 0], [FLUSH_PEER, 2, 0, 0, 0, 0, 0]];
    let error = script_of_rank_0(&steps, || Fate::Fail(12)).unwrap_err();
    assert!(error.kernel_fault().is_none() && error.completion().unwrap().peer == 1, "{error}");
}

#[test]
fn a_barrier_sends_a_number_of_signals_that_grows_with_the_log_of_its_team() {
    for (world, expected) in [(8, 7), (9, 7 + 1), (64, 7 + 7)] {
        let sent = Arc::new(AtomicUsize::new(0));
        let counted = sent.clone();
        let judge = move |set_up: bool, _, work| {
            counted.fetch_add(usize::from(!set_up && matches!(work, Work::Add { .. })), SeqCst);
            Fate::Pass
        };
        let outcomes = with_judge(world, &Config::default().signals(1), judge, |comm| {
            let comm = comm?;
            let stream = comm.stream();
            stream.barrier(Signal::new(0)).and(stream.synchronize())?;
            comm.host_barrier()
        });
        assert_eq!(
            (outcomes.into_iter().collect::<Result<()>>().ok(), sent.load(SeqCst)),
            (Some(()), expected)
        );
    }
}

/// A failover must not repeat a packet, but may repeat any other value.
#[test]
fn a_transport_is_told_which_values_are_packets() {
    let values = Arc::new(RwLock::new(Vec::new()));
    let noted = values.clone();
    let judge = move |set_up: bool, _, work| {
        if let (false, Work::Value { is_packet, .. }) = (set_up, work) {
            noted.write().unwrap().push(is_packet);
        }
        Fate::Pass
    };
    let outcomes = with_judge(2, &Config::default(), judge, |comm| {
        let comm = comm?;
        let one = Grid::new(1, 1);
        comm.run::<relay_packets>(one, (1, &comm.window(1)?, &comm.buffer(1)?))?;
        let bytes = comm.window::<u8>(16)?;
        let steps: [Step; 1] = [[PUT_VALUE, 1, 8 * comm.rank() as u64, 0, 8, 0, 0]];
        let steps = comm.buffer_from(&steps)?;
        comm.run::<script>(one, (by::THREAD, &steps, &bytes, &bytes, &comm.buffer(0)?))?;
        comm.host_barrier()
    });
    outcomes.into_iter().collect::<Result<()>>().unwrap();
    assert_eq!(*values.read().unwrap(), [true, false]);
}

#[test]
fn a_panic_in_the_proxy_ends_the_waits_of_its_own_rank_and_of_its_peers() {
    let judge = |set_up: bool, _, _| if set_up { Fate::Pass } else { panic!("on purpose") };
    let errors = with_judge(3, &Config::default(), judge, |comm| {
        let comm = comm.unwrap();
        comm.host_barrier()?;
        if comm.rank() == 0 {
            comm.stream().signal(1, Signal::new(0), 1)?;
        }
        wait_for(comm, (comm.rank() + 2) % 3)
    });
    for (rank, error) in errors.into_iter().map(Result::unwrap_err).enumerate() {
        assert!(error.to_string().contains("its thread panicked"), "rank {rank}: {error}");
        assert!(rank == 0 || error.culprit() == Some(0), "rank {rank}: {error}");
    }
}

/// Rank 1's culprit, when rank 2 aborts, rank 0 reacts to that on its host, and rank 1 waits only
/// for rank 0.
fn blame_after(reaction: fn(&Communicator)) -> Option<usize> {
    let config = Config::default();
    let all_done = std::sync::Barrier::new(3);
    let config = config.timeout(Duration::from_secs(10));
    let blames = gin_rt::run_local(3, &config, |comm| {
        comm.host_barrier()?;
        all_done.wait();
        let mut blame = None;
        match comm.rank() {
            2 => comm.monitor().abort(),
            0 => reaction(comm),
            _ => {
                blame = wait_for(comm, 0).unwrap_err().culprit();
                comm.monitor().abort(); // Rank 0 may be waiting for this one to shrink.
            }
        }
        all_done.wait();
        Ok::<_, gin_rt::Error>(blame)
    });
    blames.unwrap()[1]
}

#[test]
fn a_rank_that_shrinks_ends_the_waits_of_those_that_have_not_noticed() {
    let shrink = |comm: &Communicator| {
        while comm.failed_ranks().is_empty() {
            thread::yield_now();
        }
        drop(comm.shrink());
    };
    assert_eq!(blame_after(shrink), Some(2));
}

#[test]
fn a_rank_whose_collective_call_has_failed_ends_the_waits_of_those_that_have_not_noticed() {
    assert_eq!(blame_after(|comm| assert!(comm.host_barrier().is_err())), Some(2));
}

#[test]
fn a_shrink_that_timed_out_can_be_repeated_once_the_late_rank_has_come() {
    let gave_up = std::sync::Barrier::new(2);
    let sizes = gin_rt::run_local(2, &Config::default().timeout(Duration::from_secs(3)), |comm| {
        if comm.rank() == 0 {
            assert_eq!(comm.shrink().unwrap_err().kind(), ErrorKind::Timeout);
        }
        gave_up.wait();
        comm.shrink().map(|shrunk| shrunk.world_size())
    });
    assert_eq!(sizes.unwrap(), [2, 2]);
}
