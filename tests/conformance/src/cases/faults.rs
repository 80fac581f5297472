//! Bad calls and waits that cannot succeed.

use crate::rank::{Rank, assert_error, assert_fault, assert_same};
use crate::script::{GROUPS, Script, counts};
use gin_rt::device::FaultKind::*;
use gin_rt::{ErrorKind, Grid, Result};
use gin_test_kernels::compute::rotate;
use gin_test_kernels::faults::*;
use gin_test_kernels::script::{action::*, by};

pub fn a_bad_call_faults_and_writes_nothing(rank: &Rank) -> Result<()> {
    let local = rank.filled(&[9; 64])?;
    let remote = rank.zeros(64)?;
    let words = rank.zeros::<u32>(8)?;
    let next = rank.next();
    let world = rank.world_size();
    let bad_rank = format!("names rank {world}, but there are {world} ranks");
    let bad_calls: [(_, _, _, _, _, &str); 11] = [
        (PUT, world, [0, 0, 8], 0, BadRank, &format!("put {bad_rank}")),
        (GET, usize::MAX, [0, 0, 8], 0, BadRank, "get names rank 18446744073709551615"),
        (WAIT_FROM, world, [0; 3], 0, BadRank, &bad_rank),
        (PUT_SIGNAL, next, [0, 0, 8], 1024, BadSignal, "signal 1024, but there are 1024"),
        (SIGNAL, next, [0; 3], 1 << 32, BadSignal, "signal 4294967296"),
        (WAIT_TOTAL, 0, [0; 3], 1024, BadSignal, "signal 1024"),
        (PUT, next, [60, 0, 8], 0, OutOfBounds, "0..8 is outside a length of 4"),
        (FLUSH_PEER, world, [0; 3], 0, BadRank, &bad_rank),
        (COUNTING, 0, [0; 3], 1024, BadCounter, "counter 1024 was asked for"),
        (SIGNAL_WORD, next, [0; 3], 8, OutOfBounds, "8..9 is outside a length of 8"),
        (CONTEXT, 0, [4, 0, 0], 0, BadContext, "context 4"),
    ];
    for (&(action, peer, span, signal, kind, text), group) in
        bad_calls.iter().zip(GROUPS.into_iter().cycle())
    {
        let outcome =
            Script::default().step(action, peer, span, signal, 1).run(rank, group, &local, &remote);
        let error = assert_fault(outcome.map(drop), kind, text);
        assert!(
            error.kernel_fault().unwrap().location.as_ref().unwrap().0.contains("script"),
            "{error}"
        );
    }
    let misuses = [
        (LengthMismatch, "a destination of 3 elements and a source of 4"),
        (OutOfBounds, "put_value of elements 8..9"),
        (BadCast, "elements of 4 bytes"),
        (OutOfBounds, "outside a length of 8"),
        (OutOfBounds, "5..9"),
        (NotResident, "independent"),
    ];
    for (how, (kind, text)) in (0..).zip(misuses) {
        assert_fault(
            rank.run::<misuse>(Grid::new(1, 1).independent_blocks(), (how, &words)),
            kind,
            text,
        );
    }

    rank.host_barrier()?; // The faults so far no longer end anyone's waits.
    let mut script = Script::default();
    script.signal(next, 0, 1);
    script.wait_next_from(rank.previous(), 0);
    script.record_remote(0, 64);
    assert_eq!(script.run(rank, by::THREAD, &local, &remote)?, [0; 64]);
    assert_eq!(words.to_vec()?, [0; 8]);
    Ok(())
}

pub fn a_stale_window_is_refused_and_the_next_launch_works(rank: &Rank) -> Result<()> {
    let words = rank.zeros::<u32>(1)?;
    let bytes = rank.zeros(1)?;
    let one = Grid::new(1, 1);
    assert_fault(rank.run::<put_to_stale_window>(one, (&words, 1)), Rejected, "is stale");
    let unflushed = rank.run::<put_to_stale_window>(one, (&words, 0)).unwrap_err();
    assert!(
        unflushed.kind() == ErrorKind::Transfer && unflushed.to_string().contains("is stale"),
        "{unflushed}"
    );

    // The signals that followed the refused puts were not sent either.
    let me = rank.rank();
    let mut script = Script::default();
    script.signal(me, 0, 1);
    script.flush();
    script.wait_next_from(me, 0);
    script.record_signal(me, 9);
    assert_eq!(
        (script.run(rank, by::THREAD, &bytes, &bytes)?, words.to_vec()?),
        (counts(0, 0), vec![0])
    );
    Ok(())
}

pub fn a_fault_ends_the_other_threads_waits(rank: &Rank) -> Result<()> {
    let ways = [
        (Custom, "fault code 42"),
        (OutOfBounds, "133..134 is outside a length of 128"),
        (Panic, "out of cheese"),
    ];
    for (how, (kind, text)) in (0..).zip(ways) {
        // One rank at a time, or a peer's fault could end the waits first.
        rank.host_barrier()?;
        if how as usize % rank.world_size() != rank.rank() {
            continue;
        }
        let kinds = rank.buffer(128)?;
        let error = assert_fault(
            rank.run::<one_thread_fails>(Grid::new(2, 64), (70, how, &kinds)),
            kind,
            text,
        );
        let fault = error.kernel_fault().unwrap();
        assert_eq!(
            (fault.rank, fault.kernel, fault.block, fault.thread),
            (rank.rank(), "one_thread_fails", 1, 6)
        );
        assert!(
            fault
                .location
                .as_ref()
                .is_some_and(|(file, line)| file.ends_with("faults.rs") && *line > 20),
            "{error}"
        );
        let expected: Vec<_> =
            (0..128).map(|thread| if thread == 70 { 0 } else { Cancelled as u32 }).collect();
        assert_same("the threads' faults", &kinds.to_vec()?, &expected);
    }
    Ok(())
}

pub fn a_wait_ends_at_the_deadline_for_every_member(rank: &Rank) -> Result<()> {
    let kinds = rank.buffer::<u32>(128)?;
    assert_fault(
        rank.run::<wait_in_vain>(Grid::new(2, 64), (&kinds,)),
        Timeout,
        "signal 9 from rank 1: expected 3, saw 0",
    );
    // Whichever group gives up first cancels the others.
    let kinds = kinds.to_vec()?;
    for group in [&kinds[..64], &kinds[64..96], &kinds[96..]] {
        assert!(
            [Timeout, Cancelled]
                .iter()
                .any(|&kind| group.iter().all(|&code| code == 1000 + kind as u32)),
            "{group:?}"
        );
    }
    Ok(())
}

pub fn a_grid_barrier_ends_at_the_deadline(rank: &Rank) -> Result<()> {
    assert_fault(
        rank.run::<incomplete_grid_barrier>(Grid::new(4, 32), ()),
        Timeout,
        "3 of 4 blocks arrived",
    );
    let cells = rank.buffer_from(&[10, 20, 30, 40])?;
    rank.run::<rotate>(Grid::new(4, 1), (&cells, 1, 1))?;
    assert_eq!(cells.to_vec()?, [21, 31, 41, 11]);
    Ok(())
}

/// Everyone waits for rank 1, which is aborted.
pub fn abort_ends_its_ranks_waits_and_those_for_it(rank: &Rank) -> Result<()> {
    let kinds = rank.buffer::<u32>(128)?;
    let launch = rank.launch::<wait_in_vain>(Grid::new(2, 64), (&kinds,))?;
    assert!(!launch.is_finished() && rank.monitor().async_error().is_ok());
    rank.host_barrier()?;
    if rank.rank() != 1 {
        let errors = [
            assert_fault(launch.wait(), PeerFailed, "rank 1 was aborted"),
            rank.host_barrier().unwrap_err(),
        ];
        assert_eq!(
            (errors.map(|error| error.culprit()), rank.failed_ranks()),
            ([Some(1); 2], vec![1])
        );
        return Ok(());
    }
    let polling = rank.launch::<poll_in_vain>(Grid::new(1, 1), (5_000_000_000,))?;
    rank.monitor().abort();
    assert_fault(launch.wait(), Aborted, "aborted");
    assert_fault(polling.wait(), Aborted, "signal read");
    let later = [rank.host_barrier(), rank.run::<wait_in_vain>(Grid::new(1, 1), (&kinds,))];
    assert_eq!(later.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Aborted; 2]);
    assert_eq!(rank.monitor().async_error().unwrap_err().kind(), ErrorKind::Aborted);
    Ok(())
}

pub fn divergent_barriers_are_reported(rank: &Rank) -> Result<()> {
    assert_fault(rank.run::<diverge>(Grid::new(1, 32), ()), Divergence, "different calls");
    Ok(())
}

pub fn a_kernel_whose_types_differ_between_the_builds_is_refused(rank: &Rank) -> Result<()> {
    let reals = rank.buffer::<Real>(1)?;
    for _ in 0..2 {
        let outcome = rank.run::<store_a_real>(Grid::new(1, 1), (0, &reals));
        assert_error(outcome, ErrorKind::LaunchRefused, "parameter 2 after its `Gin`");
    }
    assert_eq!(reals.to_vec()?, [0]);
    Ok(())
}
