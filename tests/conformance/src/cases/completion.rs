//! Counters, flushes of one peer, quiet, and waits that give up.

use crate::rank::{Rank, assert_fault, assert_same, noise};
use crate::script::{GROUPS, Script};
use gin_rt::Result;
use gin_rt::device::FaultKind;
use gin_test_kernels::script::action::*;
use gin_test_kernels::script::by;

const PIECE: usize = 20_000;

/// Each round refills one source as soon as `release` lets it.
fn reuse_a_source(rank: &Rank, group: u32, release: impl Fn(&mut Script, u64)) -> Result<()> {
    let local = rank.zeros(PIECE)?;
    let remote = rank.zeros(4 * PIECE)?;
    let mut script = Script::default();
    script.on_signal(RESET_COUNTER, 0, 5, 0).on_signal(COUNTING, 0, 5, 1);
    for round in 0..4 {
        script.data(FILL, 0, [round + 1, 0, PIECE]).data(
            PUT,
            rank.next(),
            [round * PIECE, 0, PIECE],
        );
        release(&mut script, round as u64 + 1);
    }
    script.on_signal(BARRIER, 0, 0, 0).data(LOOK_REMOTE, 0, [0, 0, 4 * PIECE]);
    let expected: Vec<u8> = (1..=4).flat_map(|round| [round; PIECE]).collect();
    assert_same("the window", &script.run(rank, group, &local, &remote)?, &expected);
    Ok(())
}

pub fn a_source_can_be_reused_once_its_counter_has_moved(rank: &Rank) -> Result<()> {
    reuse_a_source(rank, by::THREAD, |script, sent| {
        _ = script.on_signal(WAIT_COUNTER, 0, 5, sent)
    })?;
    reuse_a_source(rank, by::BLOCK, |script, _| _ = script.on_signal(WAIT_COUNTER_MORE, 0, 5, 1))
}

pub fn a_source_can_be_reused_after_a_flush_of_its_peer_or_in_two_halves(
    rank: &Rank,
) -> Result<()> {
    let ways = [&[FLUSH_PEER][..], &[START_FLUSH, FINISH_FLUSH], &[START_FLUSH_PEER, FINISH_FLUSH]];
    for (actions, group) in ways.into_iter().zip(GROUPS) {
        reuse_a_source(rank, group, |script, _| {
            actions.iter().for_each(|&action| _ = script.on_signal(action, rank.next(), 0, 0))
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
        script.on_signal(RESET_COUNTER, 0, 1023, 0).on_signal(COUNTING, 0, 1023, 1);
        script.data(GET, next, [0, 0, PIECE]).context(1).data(GET, next, [PIECE, PIECE, PIECE]);
        script.on_signal(WAIT_COUNTER, 0, 1023, 2).data(LOOK_LOCAL, 0, [0, 0, 2 * PIECE]);
        script
            .data(PUT, next, [0; 3])
            .data(PUT_VALUE, next, [2 * PIECE, 7, 8])
            .on_signal(SIGNAL, next, 0, 1);
        script.step(PUT_STRIDED, next, [2 * PIECE + 8, 0, 10], 5, 10 << 32 | 20);
        script.on_signal(COUNTING, 0, 0, 0).data(PUT, next, [2 * PIECE + 100, 0, 1]).flush();
        script.on_signal(LOOK_COUNTER, 0, 1023, 0).on_signal(LOOK_COUNTER, 0, 1022, 0);
        script.on_signal(QUIET, 0, 0, 0); // The next group puts to the same bytes.
        let expected = [noise(next, 2 * PIECE), 9u64.to_le_bytes().into(), vec![0; 8]].concat();
        assert_same("what was seen", &script.run(rank, group, &local, &remote)?, &expected);
    }
    Ok(())
}

pub fn after_a_quiet_of_all_contexts_one_signal_vouches_for_them(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 16_384))?;
    for group in GROUPS {
        let remote = rank.zeros(16_384)?;
        let mut script = Script::default();
        for context in 0..4 {
            _ = script.context(context).data(
                PUT,
                rank.next(),
                [context * 4096, context * 4096, 4096],
            )
        }
        script.context(0).on_signal(QUIET_ALL, 0, 0, 0).on_signal(SIGNAL, rank.next(), 0, 1);
        script.on_signal(WAIT_NEXT, rank.previous(), 0, 0).data(LOOK_REMOTE, 0, [0, 0, 16_384]);
        assert_same(
            "the window",
            &script.run(rank, group, &local, &remote)?,
            &noise(rank.previous(), 16_384),
        );
    }
    Ok(())
}

/// The news goes the other way round the ring, and on another context.
pub fn after_a_quiet_any_rank_can_vouch_for_a_put(rank: &Rank) -> Result<()> {
    const LEN: usize = 200_000;
    let local = rank.filled(&noise(0, LEN))?;
    let me = rank.rank();
    let last = rank.world_size() - 1;
    for quiet in [&[QUIET][..], &[START_QUIET, FINISH_FLUSH]] {
        let remote = rank.zeros(LEN)?;
        let mut script = Script::default();
        if me == 0 {
            script.context(1).data(PUT, last, [0, 0, LEN]);
            quiet.iter().for_each(|&action| _ = script.on_signal(action, 0, 0, 0));
        } else {
            script.on_signal(WAIT_NEXT, me - 1, 0, 0);
        }
        if me == last {
            script.data(LOOK_REMOTE, 0, [0, 0, LEN]);
        } else {
            script.context(0).on_signal(SIGNAL, me + 1, 0, 1);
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
            script.data(TIMEOUT, 0, [micros, 0, 0]).step(action, peer, [0, 32, 4], 3, 2);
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

pub fn a_test_never_waits_and_takes_only_what_is_there(rank: &Rank) -> Result<()> {
    let window = rank.zeros(1)?;
    let next = rank.next();
    let previous = rank.previous();
    for group in GROUPS {
        let mut script = Script::default();
        script.on_signal(TEST, previous, 1, 1).on_signal(BARRIER, 0, 0, 0);
        script.on_signal(SIGNAL, next, 1, 5).on_signal(POLL, previous, 1, 2);
        [4, 3, 1].into_iter().for_each(|count| _ = script.on_signal(TEST, previous, 1, count));
        script.on_signal(BARRIER, 0, 0, 0);
        assert_eq!(script.run(rank, group, &window, &window)?, [0, 0, 1, 0]);
    }
    Ok(())
}
