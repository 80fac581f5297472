//! Killed ranks, failed NICs and lost messages.

use crate::support::exchange;
use gin_device::prelude::*;
use gin_rt::sim::{Moment, Simulation};
use gin_rt::{Config, ErrorKind, Grid};
use std::cell::RefCell;
use std::collections::BTreeSet;

#[test]
fn survivors_blame_a_rank_that_is_killed_at_any_point_and_carry_on() {
    for (ranks, seeds, config) in [
        (4, 100, Config::default()),
        (4, 40, Config::default().pretend_node_size(2)),
        (18, 4, Config::default()),
    ] {
        let reached = RefCell::new(BTreeSet::new());
        let simulation =
            Simulation::new(ranks).config(&config).seeds(0..seeds).kill_rank(2, Moment::Random);
        let ran = simulation.run(|comm| {
            let mut rounds = 0;
            if let Err(error) = exchange(comm, Grid::new(2, 4), 8, &mut rounds) {
                assert_eq!(error.culprit(), Some(2), "{error}");
                reached.borrow_mut().insert(rounds);
            }
            // Some may have finished before the kill, which may even come during what follows.
            let mut comm = comm.shrink()?;
            while let Err(error) = exchange(&comm, Grid::new(1, 1), 1, &mut 0) {
                assert_eq!(
                    error.culprit().map(|rank| comm.placement().former_ranks[rank]),
                    Some(2),
                    "{error}"
                );
                comm = comm.shrink()?;
            }
            match comm.host_barrier() {
                Err(error) if error.culprit().is_none() => Err(error),
                _ => Ok(()),
            }
        });
        ran.unwrap();
        assert!(seeds < 100 || reached.take() == [0, 1, 2, 3].into());
    }
}

/// A rank's step 0 is the barrier, and its step 1 is the set-up of the new communicator.
#[test]
fn a_shrink_starts_again_without_a_rank_that_is_killed_while_it_connects() {
    for (ranks, seeds) in [(4, 20), (200, 1)] {
        let finished = RefCell::new(0);
        let simulation = Simulation::new(ranks)
            .seeds(0..seeds)
            .kill_rank(0, Moment::Step(0))
            .kill_rank(2, Moment::Step(1));
        let ran = simulation.run(|comm| {
            assert_eq!(comm.host_barrier().unwrap_err().culprit(), Some(0));
            let shrunk = comm.shrink()?;
            let survivors = Vec::from_iter([1].into_iter().chain(3..ranks));
            assert_eq!(shrunk.placement().former_ranks, survivors);
            *finished.borrow_mut() += 1;
            shrunk.host_barrier()
        });
        ran.unwrap();
        assert_eq!(finished.take(), seeds as usize * (ranks - 2));
    }
}

#[test]
fn a_rank_that_never_shrinks_is_named_in_the_deadlock() {
    let ran = Simulation::new(3).seeds(0..1).run(|comm| match comm.rank() {
        1 => Ok(()),
        _ => comm.shrink().map(drop),
    });
    let report = ran.unwrap_err().to_string();
    assert_eq!(report.matches("is waiting in `shrink` for rank 1").count(), 2, "{report}");
}

const SENT: Signal = Signal::new(0);

/// Rank 0 signals rank 1 ten times, and waits for each to be complete. Rank 1 counts them.
#[kernel]
fn count_signals(gin: Gin, count: Buffer<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    for seen in 1..=10 {
        if gin.rank() == 0 {
            gin.signal(me, 1, SENT)?;
            gin.flush(me)?;
        } else {
            gin.wait_next_from(me, 0, SENT)?;
            count.store(0, seen)?;
        }
    }
    Ok(())
}

#[test]
fn a_rank_is_killed_at_the_chosen_step() {
    let ran = Simulation::new(2).seeds(0..10).kill_rank(0, Moment::Step(4)).run(|comm| {
        let count = comm.buffer(1)?;
        let error = comm.run::<count_signals>(Grid::new(1, 1), (&count,)).unwrap_err();
        assert_eq!((comm.rank(), count.to_vec()?, comm.failed_ranks()), (1, vec![4], vec![0]));
        assert!(error.to_string().contains("rank 0 was killed by the simulator"), "{error}");
        Ok(())
    });
    ran.unwrap();
}

#[test]
fn a_failed_nic_is_a_completion_error_and_ends_the_peers_wait() {
    let ran = Simulation::new(2).seeds(0..10).fail_nic(0, Moment::Step(4)).run(|comm| {
        let count = comm.buffer(1)?;
        let error = comm.run::<count_signals>(Grid::new(1, 1), (&count,)).unwrap_err();
        assert!(error.to_string().contains("retries exceeded"), "{error}");
        match comm.rank() {
            0 => assert_eq!(error.completion().map(|request| request.peer), Some(1)),
            _ => assert_eq!((count.to_vec()?, error.culprit()), (vec![4], Some(0))),
        }
        Ok(())
    });
    ran.unwrap();
}

#[test]
fn a_nic_that_fails_at_any_point_hangs_no_one() {
    let failures = RefCell::new(0);
    let ran = Simulation::new(3).seeds(0..60).fail_nic(1, Moment::Random).run(|comm| {
        if let Err(error) = exchange(comm, Grid::new(1, 4), 8, &mut 0) {
            assert!(error.culprit().is_some(), "{error}");
            *failures.borrow_mut() += 1;
        }
        Ok(())
    });
    ran.unwrap();
    assert!(failures.take() > 120);
}

#[test]
fn a_dropped_clear_to_send_times_out_and_names_its_sender() {
    for moment in [Moment::Step(0), Moment::Random] {
        let timeouts_that_name_it = RefCell::new(0);
        let ran = Simulation::new(3).seeds(0..10).drop_clear_to_send(1, moment).run(|comm| {
            if let Err(error) = exchange(comm, Grid::new(1, 1), 1, &mut 0)
                && error.kind() == ErrorKind::Timeout
                && error.to_string().contains("no clear-to-send came from rank 1")
            {
                *timeouts_that_name_it.borrow_mut() += 1;
            }
            Ok(())
        });
        ran.unwrap();
        assert_eq!(timeouts_that_name_it.take(), 10, "one for each seed");
    }
}
