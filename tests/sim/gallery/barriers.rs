//! Only some members reach a barrier.

use super::{check, ranks_of};
use gin_device::prelude::*;
use gin_rt::Grid;
use gin_rt::sim::FindingKind::PartialBarrier;

const BARRIER: Signal = Signal::new(0);

/// Only the first warp makes the block's call, and so meets the others in their next one.
#[kernel]
fn syncs_in_a_branch(gin: Gin, send: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let block = gin.block();
    if block.member() < 32 {
        send.store(block.member(), 1)?;
        block.sync()?; // <-
    }
    gin.sync_team(block, gin.world(), BARRIER) // <-
}

#[kernel]
fn syncs_after_the_branch(gin: Gin, send: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let block = gin.block();
    if block.member() < 32 {
        send.store(block.member(), 1)?;
    }
    block.sync()?;
    gin.sync_team(block, gin.world(), BARRIER)
}

#[test]
fn one_warp_alone_reaches_a_block_barrier() {
    let finding =
        check::<syncs_in_a_branch, syncs_after_the_branch>(2, Grid::new(1, 40), PartialBarrier);
    let [first, second] = [0, 1].map(|side| finding.parties[side].thread.unwrap().thread);
    assert!(first.min(second) < 32 && first.max(second) >= 32);
}

/// A rank with nothing to send leaves early, and skips the barrier.
#[kernel]
fn skips_the_barrier(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    if gin.rank() == 2 {
        return Ok(());
    }
    gin.put(gin.warp(), 2, recv.chunk(gin.rank(), 4)?, send.slice(..4)?)?;
    gin.barrier(gin.warp(), gin.world(), BARRIER) // <-
}

#[kernel]
fn skips_only_the_put(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    if gin.rank() != 2 {
        gin.put(gin.warp(), 2, recv.chunk(gin.rank(), 4)?, send.slice(..4)?)?;
    }
    gin.barrier(gin.warp(), gin.world(), BARRIER)
}

#[test]
fn a_rank_skips_its_teams_barrier() {
    let finding =
        check::<skips_the_barrier, skips_only_the_put>(4, Grid::new(1, 4), PartialBarrier);
    assert_eq!(ranks_of(&finding), [2, 0, 1, 3]);
    assert!(finding.to_string().contains("rank 2 did not come"));
}

/// Blocks take different numbers of turns, each with a grid barrier.
#[kernel]
fn syncs_the_grid_in_its_turns(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    for _ in (gin.block().index()..3).step_by(2) {
        gin.grid_sync()?; // <-
    }
    Ok(())
}

#[kernel]
fn syncs_the_grid_in_every_turn(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    for _ in (0..3).step_by(2) {
        gin.grid_sync()?;
    }
    Ok(())
}

#[test]
fn a_block_misses_a_grid_barrier() {
    let finding = check::<syncs_the_grid_in_its_turns, syncs_the_grid_in_every_turn>(
        1,
        Grid::new(2, 4),
        PartialBarrier,
    );
    assert!(finding.to_string().contains("1 of 2 blocks arrived"));
}
