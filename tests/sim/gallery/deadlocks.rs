//! No wait can end.

use super::{check, ranks_of};
use gin_device::prelude::*;
use gin_rt::Grid;
use gin_rt::sim::FindingKind::Deadlock;

const TOKEN: Signal = Signal::new(3);

/// Every rank waits for the token before it passes it on.
#[kernel]
fn nobody_starts(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let block = gin.block();
    let ranks = gin.world_size();
    gin.wait_next_from(block, (gin.rank() + ranks - 1) % ranks, TOKEN)?; // <-
    gin.signal(block, (gin.rank() + 1) % ranks, TOKEN)
}

#[kernel]
fn everybody_starts(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let block = gin.block();
    let ranks = gin.world_size();
    gin.signal(block, (gin.rank() + 1) % ranks, TOKEN)?;
    gin.wait_next_from(block, (gin.rank() + ranks - 1) % ranks, TOKEN)
}

#[test]
fn ranks_wait_for_each_other_in_a_circle() {
    let finding = check::<nobody_starts, everybody_starts>(3, Grid::new(1, 8), Deadlock);
    assert_eq!(ranks_of(&finding), [0, 1, 2]);
    for (party, sender) in finding.parties.iter().zip([2, 0, 1]) {
        assert!(
            party.to_string().contains(&format!("signal 3 from rank {sender}: expected 1, saw 0"))
        );
    }
}

/// Rank 0 counts itself among the senders.
#[kernel]
fn counts_one_too_many(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    match gin.rank() {
        0 => gin.wait_total(gin.thread(), TOKEN, gin.world_size() as u64), // <-
        _ => gin.signal(gin.thread(), 0, TOKEN),
    }
}

#[kernel]
fn counts_the_others(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    match gin.rank() {
        0 => gin.wait_total(gin.thread(), TOKEN, gin.world_size() as u64 - 1),
        _ => gin.signal(gin.thread(), 0, TOKEN),
    }
}

#[test]
fn a_wait_expects_more_than_is_ever_sent() {
    let report =
        check::<counts_one_too_many, counts_the_others>(4, Grid::new(1, 1), Deadlock).to_string();
    assert!(report.contains("expected 4, saw 3") && report.contains("rank 3's host has returned"));
}

/// A loop of the kernel's own, on the wrong signal. It has no deadline, so it would hang a GPU.
#[kernel]
fn polls_the_wrong_signal(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    gin.signal(gin.thread(), 1 - gin.rank(), TOKEN)?;
    loop {
        let seen = gin.read_signal(TOKEN.at(1))?; // <-
        if seen != 0 {
            return Ok(());
        }
    }
}

#[kernel]
fn polls_its_signal(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    gin.signal(gin.thread(), 1 - gin.rank(), TOKEN)?;
    while gin.read_signal(TOKEN)? == 0 {}
    Ok(())
}

#[test]
fn a_polling_loop_never_ends() {
    let finding = check::<polls_the_wrong_signal, polls_its_signal>(2, Grid::new(1, 1), Deadlock);
    assert_eq!(ranks_of(&finding), [0, 1]);
}

#[kernel]
fn signals_the_wrong_way(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let previous = (gin.rank() + gin.world_size() - 1) % gin.world_size();
    gin.signal(gin.block(), previous, TOKEN)?;
    gin.wait_next_from(gin.block(), previous, TOKEN) // <-
}

#[test]
fn a_signal_comes_from_another_rank_than_the_one_waited_for() {
    let finding = check::<signals_the_wrong_way, everybody_starts>(3, Grid::new(1, 1), Deadlock);
    let first = finding.parties[0].to_string();
    assert!(first.contains("from rank 2: expected 1, saw 0; it has come from rank 1 instead"));
}
