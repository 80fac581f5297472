//! Puts and gets. Each rank sends to the next and checks what came from the previous.

use crate::rank::{Rank, assert_same, noise};
use crate::script::{GROUPS, Script, Span, counts};
use gin_rt::{Memory, Result};
use gin_test_kernels::script::action::*;
use gin_test_kernels::script::by;

const LEN: usize = 300_000;

/// Spans of awkward lengths and offsets, and then aligned ones, with a gap after each on both sides.
fn spans() -> Vec<Span> {
    let mut remote = 0;
    let mut local = 3;
    let lengths = [0, 1, 2, 3, 7, 8, 9, 16, 31, 64, 255, 256, 4095, 4096, 4097, 140_001];
    let span = |len: usize| {
        let span = [remote, local, len];
        remote += len + 1 + len % 5;
        local += len + 2;
        span
    };
    let mut spans: Vec<_> = lengths.into_iter().map(span).collect();
    // The direct path has code of its own for aligned copies, which differs by length and group.
    for len in [8, 16, 24, 56, 64, 72, 128, 504, 512, 520, 1016, 1024, 3600, 60_000] {
        remote = remote.next_multiple_of(16);
        local = local.next_multiple_of(16);
        spans.push([remote, local, len]);
        remote += len + 1;
        local += len + 1;
    }
    spans.push([remote.next_multiple_of(16) + 8, local.next_multiple_of(16), 8]);
    spans
}

/// Zeros, with each span of `source` copied in as a put would.
fn after_puts(source: &[u8], spans: &[Span]) -> Vec<u8> {
    let mut window = vec![0; source.len()];
    for &[to, from, len] in spans {
        window[to..to + len].copy_from_slice(&source[from..from + len])
    }
    window
}

pub fn puts_of_any_length_and_alignment_arrive_before_their_signal(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), LEN))?;
    for group in GROUPS {
        let remote = rank.zeros(LEN)?;
        let mut script = Script::default();
        for span in spans() {
            script.put(rank.next(), span);
        }
        script.signal(rank.next(), 0, 1);
        script.wait_next_from(rank.previous(), 0);
        script.record_remote(0, LEN);
        assert_same(
            "the window",
            &script.run(rank, group, &local, &remote)?,
            &after_puts(&noise(rank.previous(), LEN), &spans()),
        );
    }
    Ok(())
}

pub fn gets_are_visible_after_a_flush(rank: &Rank) -> Result<()> {
    let remote = rank.filled(&noise(rank.rank(), LEN))?;
    let reversed: Vec<_> =
        spans().into_iter().map(|[remote, local, len]| [local, remote, len]).collect();
    for group in GROUPS {
        let local = rank.zeros(LEN)?;
        let mut script = Script::default();
        for span in spans() {
            script.get(rank.next(), span);
        }
        script.flush();
        script.record_local(0, LEN);
        assert_same(
            "the window",
            &script.run(rank, group, &local, &remote)?,
            &after_puts(&noise(rank.next(), LEN), &reversed),
        );
    }
    Ok(())
}

pub fn values_of_every_size_arrive(rank: &Rank) -> Result<()> {
    let value = |sender: usize| 0x8877_6655_4433_2211 + sender;
    for group in GROUPS {
        let remote = rank.zeros(48)?;
        let mut script = Script::default();
        let mut expected = vec![0; 48];
        for (offset, len) in [(1, 1), (4, 2), (7, 3), (12, 4), (24, 8), (40, 8)] {
            let action = if offset == 40 { PUT_VALUE_SIGNAL } else { PUT_VALUE };
            script.step(action, rank.next(), [offset, value(rank.rank()), len], 0, 1);
            expected[offset..offset + len]
                .copy_from_slice(&value(rank.previous()).to_le_bytes()[..len]);
        }
        script.wait_next_from(rank.previous(), 0);
        script.record_remote(0, 48);
        assert_eq!(script.run(rank, group, &remote, &remote)?, expected);
    }
    Ok(())
}

pub fn a_rank_can_address_itself(rank: &Rank) -> Result<()> {
    let me = rank.rank();
    let data = noise(rank.rank(), 1000);
    let local = rank.filled(&data)?;
    let remote = rank.zeros(1000)?;
    let mut script = Script::default();
    script.put_signal(me, [1, 0, 500], 0, 1);
    script.wait_next_from(me, 0);
    script.get(me, [1, 500, 500]);
    script.flush();
    script.record_local(0, 1000);
    assert_same(
        "the window",
        &script.run(rank, by::WARP, &local, &remote)?,
        &data[..500].repeat(2),
    );
    Ok(())
}

pub fn a_source_can_be_reused_after_a_flush(rank: &Rank) -> Result<()> {
    const PIECE: usize = 20_000;
    let local = rank.zeros(PIECE)?;
    let remote = rank.zeros(8 * PIECE)?;
    let mut script = Script::default();
    for round in 0..8 {
        script.fill_local(round + 1, 0, PIECE);
        script.put(rank.next(), [round * PIECE, 0, PIECE]);
        script.flush();
    }
    script.signal(rank.next(), 0, 1);
    script.wait_next_from(rank.previous(), 0);
    script.record_remote(0, 8 * PIECE);
    let expected: Vec<u8> = (1..=8).flat_map(|round| [round; PIECE]).collect();
    assert_same("the window", &script.run(rank, by::BLOCK, &local, &remote)?, &expected);
    Ok(())
}

pub fn an_empty_put_signals_and_writes_nothing(rank: &Rank) -> Result<()> {
    let local = rank.filled(&[9; 16])?;
    let remote = rank.zeros(16)?;
    let empty = rank.zeros(0)?;
    let mut script = Script::default();
    script.put_signal(rank.next(), [16, 4, 0], 0, 1);
    script.get(rank.next(), [0; 3]);
    script.flush();
    script.wait_next_from(rank.previous(), 0);
    script.record_signal(rank.previous(), 0);
    script.record_remote(0, 16);
    assert_eq!(
        script.run(rank, by::THREAD, &local, &remote)?,
        [counts(1, 1), vec![0; 16]].concat()
    );

    let mut script = Script::default();
    script.put_signal(rank.next(), [0; 3], 1, 1);
    script.wait_next_from(rank.previous(), 1);
    script.flush();
    script.run(rank, by::THREAD, &empty, &empty).map(drop)
}

pub fn a_split_put_signals_once_after_its_last_byte(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 10_000))?;
    let remote = rank.zeros(10_000)?;
    let mut script = Script::default();
    script.put_signal(rank.next(), [0, 0, 10_000], 0, 1);
    script.wait_from(rank.previous(), 0, 1);
    script.record_remote(0, 10_000);
    // The second signal is behind whatever the put added to the first.
    script.signal(rank.next(), 1, 1);
    script.wait_from(rank.previous(), 1, 1);
    script.record_signal(rank.previous(), 0);
    assert_same(
        "what was seen",
        &script.run(rank, by::THREAD, &local, &remote)?,
        &[noise(rank.previous(), 10_000), counts(1, 1)].concat(),
    );
    Ok(())
}

pub fn each_context_delivers_its_own_puts(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 16_384))?;
    let remote = rank.zeros(16_384)?;
    let mut script = Script::default();
    for context in 0..4 {
        script.context(context);
        script.put(rank.next(), [context * 4096, context * 4096, 4096]);
        script.signal(rank.next(), 0, 1);
    }
    script.wait_from(rank.previous(), 0, 4);
    script.record_remote(0, 16_384);
    script.record_signal(rank.previous(), 0);
    assert_same(
        "what was seen",
        &script.run(rank, by::WARP, &local, &remote)?,
        &[noise(rank.previous(), 16_384), counts(4, 4)].concat(),
    );
    Ok(())
}

pub fn windows_of_both_memories_mix(rank: &Rank) -> Result<()> {
    for (from, to) in [(Memory::Host, Memory::Device), (Memory::Device, Memory::Host)] {
        let local = rank.window_in(from, 10_000)?;
        let remote = rank.window_in(to, 5000)?;
        let mut script = Script::default();
        local.write(0, &noise(rank.rank(), 5000))?;
        script.put_signal(rank.next(), [0, 0, 5000], 0, 1);
        script.wait_next_from(rank.previous(), 0);
        script.record_remote(0, 5000);
        // Once the next rank has seen the put, it is read back from there.
        script.signal(rank.previous(), 1, 1);
        script.wait_next_from(rank.next(), 1);
        script.get(rank.next(), [0, 5000, 5000]);
        script.flush();
        script.record_local(5000, 5000);
        let expected = [noise(rank.previous(), 5000), noise(rank.rank(), 5000)].concat();
        assert_same("what was seen", &script.run(rank, by::BLOCK, &local, &remote)?, &expected);
    }
    Ok(())
}

/// Rank 0's window is the source, and rank 1's the destination.
pub fn offsets_and_lengths_pass_4_gib(rank: &Rank) -> Result<()> {
    const FOUR_GIB: usize = 1 << 32;
    const PIECE: usize = 1 << 24;
    let window = rank.zeros::<u8>(FOUR_GIB + 4096)?;
    let mut piece = noise(0, PIECE);
    let sends = rank.rank() == 0;
    let transfer = |span: Span| {
        let mut script = Script::default();
        if sends {
            script.put_signal(1, span, 0, 1)
        } else {
            script.wait_next_from(0, 0)
        };
        rank.host_barrier().and_then(|()| script.run(rank, by::BLOCK, &window, &window))
    };
    let read = |start: usize, len: usize| {
        let mut bytes = vec![0; len];
        window.read(start, &mut bytes).map(|()| bytes)
    };
    let stamp =
        |piece: &mut [u8], start: usize| piece[100..108].copy_from_slice(&start.to_le_bytes());

    for start in (0..=FOUR_GIB).step_by(PIECE).filter(|_| sends) {
        stamp(&mut piece, start);
        window.write(start, &piece[..PIECE.min(window.len() - start)])?;
    }
    transfer([FOUR_GIB + 64, 0, 16])?;
    if !sends {
        assert_eq!((read(FOUR_GIB + 64, 16)?, read(64, 16)?), (piece[..16].to_vec(), vec![0; 16]));
    }
    transfer([0, 0, FOUR_GIB + 1])?;
    if !sends {
        for start in (0..FOUR_GIB).step_by(PIECE) {
            stamp(&mut piece, start);
            assert!(read(start, PIECE)? == piece, "the 16 MiB at {start} are wrong");
        }
        assert_eq!(read(FOUR_GIB, 2)?, [piece[0], 0]);
    }
    Ok(())
}
