//! Counters, flushes of one peer, quiet, and waits that time out.

use crate::rank::{Rank, assert_fault, assert_same, noise};
use crate::script::{GROUPS, Script};
use gin_rt::Result;
use gin_rt::device::FaultKind;
use gin_test_kernels::script::action::*;
use gin_test_kernels::script::by;

const PIECE: usize = 20_000;

/// Puts from one source four times, and overwrites it as soon as the steps that `release` adds are done.
fn reuse_a_source(rank: &Rank, group: u32, release: impl Fn(&mut Script, u64)) -> Result<()> {
    let local = rank.zeros(PIECE)?;
    let remote = rank.zeros(4 * PIECE)?;
    let mut script = Script::default();
    script.reset_counter(5);
    script.start_counting(5);
    for round in 0..4 {
        script.fill_local(round + 1, 0, PIECE);
        script.put(rank.next(), [round * PIECE, 0, PIECE]);
        release(&mut script, round as u64 + 1);
    }
    script.barrier(0);
    script.record_remote(0, 4 * PIECE);
    let expected: Vec<u8> = (1..=4).flat_map(|round| [round; PIECE]).collect();
    assert_same("the window", &script.run(rank, group, &local, &remote)?, &expected);
    Ok(())
}

pub fn a_source_can_be_reused_once_its_counter_has_moved(rank: &Rank) -> Result<()> {
    reuse_a_source(rank, by::THREAD, |script, sent| _ = script.wait_counter(5, sent))?;
    reuse_a_source(rank, by::BLOCK, |script, _| _ = script.on_signal(WAIT_COUNTER_MORE, 0, 5, 1))
}

pub fn a_source_can_be_reused_after_a_flush_of_its_peer_or_in_two_halves(
    rank: &Rank,
) -> Result<()> {
    let ways = [&[FLUSH_PEER][..], &[START_FLUSH, FINISH_FLUSH], &[START_FLUSH_PEER, FINISH_FLUSH]];
    for (actions, group) in ways.into_iter().zip(GROUPS) {
        reuse_a_source(rank, group, |script, _| {
            for &action in actions {
                script.on_signal(action, rank.next(), 0, 0);
            }
        })?;
    }
    Ok(())
}

pub fn a_counter_counts_each_transfer_once_and_shows_its_gets(rank: &Rank) -> Result<()> {
    let remote = rank.filled(&noise(rank.rank(), 3 * PIECE))?;
    let next = rank.next();
    for group in GROUPS {
        let local = rank.zeros(2 * PIECE)?;
        let mut script = Script::default();
        script.reset_counter(1023);
        script.start_counting(1023);
        script.get(next, [0, 0, PIECE]);
        script.context(1);
        script.get(next, [PIECE, PIECE, PIECE]);
        script.wait_counter(1023, 2);
        script.record_local(0, 2 * PIECE);
        script.put(next, [0; 3]);
        script.data(PUT_VALUE, next, [2 * PIECE, 7, 8]);
        script.signal(next, 0, 1);
        script.step(PUT_STRIDED, next, [2 * PIECE + 8, 0, 10], 5, 10 << 32 | 20);
        script.stop_counting();
        script.put(next, [2 * PIECE + 100, 0, 1]);
        script.flush();
        script.record_counter(1023);
        script.record_counter(1022);
        script.on_signal(QUIET, 0, 0, 0); // The next group puts to the same bytes.
        let expected = [noise(next, 2 * PIECE), 9u64.to_le_bytes().into(), vec![0; 8]].concat();
        assert_same("what was seen", &script.run(rank, group, &local, &remote)?, &expected);
    }
    Ok(())
}

pub fn after_a_quiet_of_all_contexts_one_signal_covers_them(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 16_384))?;
    for group in GROUPS {
        let remote = rank.zeros(16_384)?;
        let mut script = Script::default();
        for context in 0..4 {
            script.context(context);
            script.put(rank.next(), [context * 4096, context * 4096, 4096]);
        }
        script.context(0);
        script.on_signal(QUIET_ALL, 0, 0, 0);
        script.signal(rank.next(), 0, 1);
        script.wait_next_from(rank.previous(), 0);
        script.record_remote(0, 16_384);
        assert_same(
            "the window",
            &script.run(rank, group, &local, &remote)?,
            &noise(rank.previous(), 16_384),
        );
    }
    Ok(())
}

/// Rank 0 puts to the last rank. The signal reaches that rank through all the others, on another context.
pub fn after_a_quiet_any_ranks_signal_covers_a_put(rank: &Rank) -> Result<()> {
    const LEN: usize = 200_000;
    let local = rank.filled(&noise(0, LEN))?;
    let me = rank.rank();
    let last = rank.world_size() - 1;
    for quiet in [&[QUIET][..], &[START_QUIET, FINISH_FLUSH]] {
        let remote = rank.zeros(LEN)?;
        let mut script = Script::default();
        if me == 0 {
            script.context(1);
            script.put(last, [0, 0, LEN]);
            for &action in quiet {
                script.on_signal(action, 0, 0, 0);
            }
        } else {
            script.wait_next_from(me - 1, 0);
        }
        if me == last {
            script.record_remote(0, LEN);
        } else {
            script.context(0);
            script.signal(me + 1, 0, 1);
        }
        assert_same(
            "the window",
            &script.run(rank, by::BLOCK, &local, &remote)?,
            &noise(0, if me == last { LEN } else { 0 }),
        );
    }
    Ok(())
}

/// The communicator's own timeout is far longer than the suite would wait.
pub fn every_wait_takes_a_deadline_of_its_own(rank: &Rank) -> Result<()> {
    let window = rank.zeros(64)?;
    let peer = rank.next();
    let waits = [
        (WAIT_MORE_FROM, format!("signal 3 from rank {peer}: expected 2, saw 0")),
        (WAIT_MORE, "signal 3: expected 2, saw 0".into()),
        (WAIT_COUNTER, "counter 3: expected 2, saw 0".into()),
        (WAIT_WORD, format!("window signal at element 3 from rank {peer}: expected 2")),
        (WAIT_PACKETS, format!("packet 0 from rank {peer}: expected 2, saw 0")),
        (BARRIER, "barrier on signal 3 timed out waiting for rank".into()),
    ];
    for ((action, words), group) in waits.into_iter().zip(GROUPS.into_iter().cycle()) {
        if action != BARRIER || rank.rank() == 0 {
            // A barrier opens with a quiet, which a busy proxy must answer within the deadline.
            let micros = if action == BARRIER { 200_000 } else { 2000 };
            let mut script = Script::default();
            script.timeout_us(micros);
            script.step(action, peer, [0, 32, 4], 3, 2);
            assert_fault(
                script.run(rank, group, &window, &window).map(drop),
                FaultKind::Timeout,
                &words,
            );
        }
        rank.host_barrier()?;
    }
    Ok(())
}

pub fn a_test_never_waits_and_consumes_only_what_is_there(rank: &Rank) -> Result<()> {
    let window = rank.zeros(1)?;
    let next = rank.next();
    let previous = rank.previous();
    for group in GROUPS {
        let mut script = Script::default();
        script.test_more_from(previous, 1, 1);
        script.barrier(0);
        script.signal(next, 1, 5);
        script.on_signal(POLL, previous, 1, 2);
        for count in [4, 3, 1] {
            script.test_more_from(previous, 1, count);
        }
        script.barrier(0);
        assert_eq!(script.run(rank, group, &window, &window)?, [0, 0, 1, 0]);
    }
    Ok(())
}
