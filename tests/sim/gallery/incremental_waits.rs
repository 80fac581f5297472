//! Two groups make incremental waits on one count, and so can both consume the same update.

use super::check;
use gin_device::prelude::*;
use gin_rt::Grid;
use gin_rt::sim::FindingKind::SharedAccount;

#[kernel]
fn blocks_share_a_signal(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let block = gin.block();
    let peer = 1 - gin.rank();
    gin.signal(block, peer, Signal::new(2))?;
    gin.wait_next_from(block, peer, Signal::new(2)) // <-
}

#[kernel]
fn each_block_has_a_signal(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    let block = gin.block();
    let peer = 1 - gin.rank();
    gin.signal(block, peer, Signal::new(block.index()))?;
    gin.wait_next_from(block, peer, Signal::new(block.index()))
}

#[test]
fn two_blocks_wait_for_one_senders_signal() {
    let finding =
        check::<blocks_share_a_signal, each_block_has_a_signal>(2, Grid::new(2, 8), SharedAccount);
    let blocks = Vec::from_iter(finding.parties.iter().map(|party| party.thread.unwrap().block));
    assert!(blocks == [0, 1] || blocks == [1, 0]);
    let rank = finding.parties[0].rank;
    let peer = 1 - finding.parties[0].rank;
    assert!(finding.to_string().contains(&format!("signal 2 from rank {peer}, on rank {rank}")));
}

#[kernel]
fn blocks_greet_at_once(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    for peer in gin.ranks() {
        gin.signal(gin.block(), peer, Signal::new(0))?;
    }
    gin.wait_next_from_each(gin.block(), Signal::new(0)) // <-
}

#[kernel]
fn blocks_greet_in_turn(gin: Gin, _: Window<u32>, _: Window<u32>) -> Result<(), Fault> {
    for turn in 0..gin.block().count() {
        if gin.block().index() == turn {
            for peer in gin.ranks() {
                gin.signal(gin.block(), peer, Signal::new(0))?;
            }
            gin.wait_next_from_each(gin.block(), Signal::new(0))?;
        }
        gin.grid_sync()?;
    }
    Ok(())
}

#[test]
fn two_blocks_wait_for_every_rank() {
    check::<blocks_greet_at_once, blocks_greet_in_turn>(2, Grid::new(2, 2), SharedAccount);
}
