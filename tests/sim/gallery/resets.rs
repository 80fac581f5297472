//! A signal is reset while an update may be on its way.

use super::{ROUNDS, check, memory_of, ranks_of};
use gin_device::prelude::*;
use gin_rt::Grid;
use gin_rt::sim::FindingKind::ResetRace;

const ARRIVED: Signal = Signal::new(0);
const BARRIER: Signal = Signal::new(1);

/// The peer's signal for the next round can come between the wait and the reset, and is then lost.
#[kernel]
fn resets_after_each_round(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    let peer = 1 - gin.rank();
    for _ in 0..ROUNDS {
        gin.signal(me, peer, ARRIVED)?; // <-
        gin.wait_total(me, ARRIVED, 1)?;
        gin.reset_signal(me, ARRIVED)?; // <-
    }
    Ok(())
}

#[kernel]
fn resets_before_a_barrier(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    let peer = 1 - gin.rank();
    for _ in 0..ROUNDS {
        gin.signal(me, peer, ARRIVED)?;
        gin.wait_total(me, ARRIVED, 1)?;
        gin.reset_signal(me, ARRIVED)?;
        gin.sync_team(me, gin.world(), BARRIER)?;
    }
    Ok(())
}

#[test]
fn a_reset_races_with_the_next_rounds_signal() {
    let finding =
        check::<resets_after_each_round, resets_before_a_barrier>(2, Grid::new(1, 1), ResetRace);
    assert_eq!(ranks_of(&finding).iter().sum::<usize>(), 1);
    assert!(finding.to_string().contains("signal 0 of rank"));
}

/// Rank 1 clears its window signal at the start, when rank 0 may have sent already.
#[kernel]
fn clears_its_word_late(gin: Gin, _: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    let words = recv.cast::<u64>()?;
    if gin.rank() == 0 {
        gin.signal(me, 1, words.signal(1)?) // <-
    } else {
        words.store(1, 0)?; // <-
        gin.wait_word(me, 0, words, 1, 1)
    }
}

#[kernel]
fn clears_its_word_first(gin: Gin, _: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    let words = recv.cast::<u64>()?;
    words.store(1, 0)?;
    gin.sync_team(me, gin.world(), BARRIER)?;
    if gin.rank() == 0 {
        gin.signal(me, 1, words.signal(1)?)
    } else {
        gin.wait_word(me, 0, words, 1, 1)?;
        words.store(1, 0)
    }
}

#[test]
fn a_window_signal_is_cleared_while_its_update_may_come() {
    let finding =
        check::<clears_its_word_late, clears_its_word_first>(2, Grid::new(1, 1), ResetRace);
    assert_eq!(memory_of(&finding), Some((1, 8..16)));
}
