//! What signals count, and how waits compare.

use crate::rank::{Rank, assert_same, noise};
use crate::script::{GROUPS, Script, counts};
use gin_rt::{Config, Result};
use gin_test_kernels::script::action::*;
use gin_test_kernels::script::by;

pub fn senders_are_counted_apart_and_summed(rank: &Rank) -> Result<()> {
    const LAST: usize = 1023;
    let window = rank.zeros(1)?;
    let world = rank.world_size() as u64;
    let mut script = Script::default();
    let total = 10 * world * (world + 1) / 2;
    for peer in 0..rank.world_size() {
        script.signal(peer, LAST, 10 * (rank.rank() as u64 + 1));
    }
    script.wait_total(LAST, total);
    for peer in 0..rank.world_size() {
        script.record_signal(peer, LAST);
    }
    script.record_signal(0, LAST - 1);
    let expected: Vec<_> =
        (1..=world).flat_map(|sender| counts(10 * sender, total)).chain(counts(0, 0)).collect();
    assert_eq!(script.run(rank, by::THREAD, &window, &window)?, expected);
    Ok(())
}

pub fn any_amount_can_follow_a_put(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 400))?;
    let remote = rank.zeros(400)?;
    let mut script = Script::default();
    let mut expected = Vec::new();
    for (signal, amount) in [(1 << 26) - 1, 1 << 26, 1 << 40, (1 << 63) - 1].into_iter().enumerate()
    {
        let span = [signal * 100, signal * 100, 100];
        script.put_signal(rank.next(), span, signal, amount);
        script.wait_from(rank.previous(), signal, amount);
        script.data(LOOK_REMOTE, 0, span);
        script.record_signal(rank.previous(), signal);
        expected.extend(
            noise(rank.previous(), 400)[span[0]..][..100]
                .iter()
                .copied()
                .chain(counts(amount, amount)),
        );
    }
    assert_same("what was seen", &script.run(rank, by::THREAD, &local, &remote)?, &expected);
    Ok(())
}

pub fn waiting_for_the_next_carries_over_between_launches(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 5))?;
    let remote = rank.zeros(5)?;
    for round in 0..5 {
        if rank.rank() == round % 2 {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        let mut script = Script::default();
        script.put_signal(rank.next(), [round, round, 1], 0, 1);
        script.wait_next_from(rank.previous(), 0);
        script.record_remote(round, 1);
        assert_eq!(
            script.run(rank, by::BLOCK, &local, &remote)?,
            [noise(rank.previous(), 5)[round]]
        );
    }
    Ok(())
}

/// 2 to the power of `bits`, less 4.
fn four_below(bits: u32) -> u64 {
    1u64.checked_shl(bits).unwrap_or(0).wrapping_sub(4)
}

/// Makes the rings' tickets start just below 2 to the power of `bits`.
pub fn start_below(config: Config, bits: u32) -> Config {
    config.first_ticket(four_below(bits)).ring_depth(8)
}

/// A signal and a ring's tickets both pass 2 to the power of `BITS`.
pub fn counters_wrap_at<const BITS: u32>(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 16))?;
    let remote = rank.zeros(16)?;
    let start = four_below(BITS);
    // On another context, so that context 0's tickets are still 4 below.
    let mut script = Script::default();
    script.context(1);
    script.signal(rank.next(), 0, start);
    script.signal(rank.next(), 1, 1);
    script.wait_next_from(rank.previous(), 1);
    script.context(0);
    for put in 0..16 {
        script.put_signal(rank.next(), [put, put, 1], 0, 1);
        script.flush();
        script.wait_from(rank.previous(), 0, start.wrapping_add(put as u64 + 1));
        script.record_remote(put, 1);
    }
    script.signal(rank.next(), 1, 1);
    script.wait_next_from(rank.previous(), 1);
    script.record_signal(rank.previous(), 0);
    let end = start.wrapping_add(16);
    assert_eq!(
        script.run(rank, by::THREAD, &local, &remote)?,
        [noise(rank.previous(), 16), counts(end, end)].concat()
    );
    Ok(())
}

pub fn incremental_waits_consume_the_sum_and_each_senders_count_apart(rank: &Rank) -> Result<()> {
    let window = rank.zeros(1)?;
    let world = rank.world_size();
    let previous = rank.previous();
    for (round, group) in (1..).zip(GROUPS) {
        let mut script = Script::default();
        for peer in 0..world {
            script.signal(peer, 7, 3);
        }
        script.wait_more_from(previous, 7, 3);
        script.wait_more(7, 3 * world as u64);
        script.record_signal(previous, 7);
        script.test_more_from(previous, 7, 1);
        script.barrier(0);
        let expected = [counts(3 * round, 3 * round * world as u64), vec![0]].concat();
        assert_eq!(script.run(rank, group, &window, &window)?, expected);
    }
    Ok(())
}

pub fn a_reset_signal_starts_again_from_zero(rank: &Rank) -> Result<()> {
    let window = rank.zeros(1)?;
    let next = rank.next();
    let previous = rank.previous();
    for group in GROUPS {
        let mut script = Script::default();
        script.signal(next, 1, 100);
        script.wait_from(previous, 1, 100);
        script.reset_signal(1);
        script.record_signal(previous, 1);
        script.test_more_from(previous, 1, 1);
        script.barrier(0);
        script.signal(next, 1, 2);
        script.wait_total(1, 2);
        script.record_signal(previous, 1);
        script.wait_more(1, 2);
        script.reset_signal(1);
        script.barrier(0);
        assert_eq!(
            script.run(rank, group, &window, &window)?,
            [counts(0, 0), vec![0], counts(2, 2)].concat()
        );
    }
    Ok(())
}

pub fn a_weak_signal_covers_its_own_put(rank: &Rank) -> Result<()> {
    const LEN: usize = 100_000;
    let local = rank.filled(&noise(rank.rank(), LEN))?;
    for (amount, group) in [1, 7, 1 << 40].into_iter().zip(GROUPS) {
        let remote = rank.zeros(LEN)?;
        let mut script = Script::default();
        script.step(PUT_WEAK, rank.next(), [0, 0, LEN], 0, amount);
        script.wait_more_from(rank.previous(), 0, amount);
        script.record_remote(0, LEN);
        assert_same(
            "the window",
            &script.run(rank, group, &local, &remote)?,
            &noise(rank.previous(), LEN),
        );
    }
    Ok(())
}

pub fn a_signal_at_a_window_address_follows_its_data(rank: &Rank) -> Result<()> {
    const LEN: usize = 100_000;
    const WORD: usize = LEN / 8;
    let local = rank.filled(&noise(rank.rank(), LEN))?;
    let next = rank.next();
    let previous = rank.previous();
    for group in GROUPS {
        // The word starts just below a wrap.
        let remote = rank.filled(&[vec![0; LEN], (u64::MAX - 20).to_le_bytes().into()].concat())?;
        let mut script = Script::default();
        script.put(next, [0, 0, LEN / 2]);
        script.step(PUT_WORD, next, [LEN / 2; 3], WORD, 30);
        for _ in 0..20 {
            script.signal_word(next, WORD, 1 << 33);
        }
        script.wait_word(previous, WORD, 9);
        script.record_remote(0, LEN);
        script.wait_word(previous, WORD, 9 + (20 << 33));
        script.record_remote(LEN, 8);
        let expected = [noise(previous, LEN), (9 + (20u64 << 33)).to_le_bytes().into()].concat();
        assert_same("what was seen", &script.run(rank, group, &local, &remote)?, &expected);
    }
    Ok(())
}

/// Every rank adds to one word of rank 0's, on two contexts.
pub fn a_signal_at_a_window_address_counts_every_sender(rank: &Rank) -> Result<()> {
    let each = if rank.is_simulated() { 20 } else { 2000 };
    let local = rank.zeros(8)?;
    let words = rank.zeros(8)?;
    let mut script = Script::default();
    for context in 0..2 {
        script.context(context);
        for _ in 0..each / 2 {
            script.signal_word(0, 0, 1);
        }
    }
    script.data(QUIET_ALL, 0, [0; 3]);
    rank.host_barrier()?;
    script.run(rank, GROUPS[0], &local, &words)?;
    rank.host_barrier()?;
    if rank.rank() == 0 {
        assert_eq!(words.to_vec()?, (each * rank.world_size() as u64).to_le_bytes());
    }
    Ok(())
}
