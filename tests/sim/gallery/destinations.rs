//! A destination is read before a signal, barrier or flush covers it.

use super::{LEN, check, memory_of, ranks_of};
use gin_device::prelude::*;
use gin_rt::Grid;
use gin_rt::sim::FindingKind::UncoveredRead;

const ARRIVED: Signal = Signal::new(0);

/// A weak signal covers the put that carries it, and may overtake the one before.
#[kernel]
fn signals_weakly(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    if gin.rank() == 0 {
        gin.put(me, 1, recv.chunk(0, LEN)?, send.chunk(0, LEN)?)?; // <-
        gin.put_signal(me, 1, recv.chunk(1, LEN)?, send.chunk(1, LEN)?, ARRIVED.weak())
    } else {
        gin.wait_next_from(me, 0, ARRIVED)?;
        send.store(0, recv.load(LEN + 2)? + recv.load(2)?) // <-
    }
}

#[kernel]
fn signals_strongly(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    if gin.rank() == 0 {
        gin.put(me, 1, recv.chunk(0, LEN)?, send.chunk(0, LEN)?)?;
        gin.put_signal(me, 1, recv.chunk(1, LEN)?, send.chunk(1, LEN)?, ARRIVED)
    } else {
        gin.wait_next_from(me, 0, ARRIVED)?;
        send.store(0, recv.load(LEN + 2)? + recv.load(2)?)
    }
}

#[test]
fn a_weak_signal_is_taken_to_cover_an_earlier_put() {
    let finding = check::<signals_weakly, signals_strongly>(2, Grid::new(1, 1), UncoveredRead);
    assert_eq!((ranks_of(&finding), memory_of(&finding)), (vec![0, 1], Some((1, 8..12))));
}

/// Block 0 signals for both blocks, though the other's put may come later.
#[kernel]
fn signals_for_another_block(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let block = gin.block();
    let peer = 1 - gin.rank();
    gin.put(block, peer, recv.share_of(block), send.share_of(block))?; // <-
    if block.index() == 0 {
        gin.signal(block, peer, ARRIVED)?;
    }
    gin.wait_from(block, peer, ARRIVED, 1)?;
    recv.share_of(block).load(block.member()).map(drop) // <-
}

#[kernel]
fn waits_for_the_other_block(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let block = gin.block();
    let peer = 1 - gin.rank();
    gin.put(block, peer, recv.share_of(block), send.share_of(block))?;
    gin.grid_sync()?;
    if block.index() == 0 {
        gin.signal(block, peer, ARRIVED)?;
    }
    gin.wait_from(block, peer, ARRIVED, 1)?;
    recv.share_of(block).load(block.member()).map(drop)
}

#[test]
fn a_signal_is_taken_to_cover_another_blocks_put() {
    let finding = check::<signals_for_another_block, waits_for_the_other_block>(
        2,
        Grid::new(2, LEN),
        UncoveredRead,
    );
    assert!(finding.parties.iter().all(|party| party.thread.unwrap().block == 1));
}

/// A signal says nothing of a get.
#[kernel]
fn reads_its_get_at_once(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    let peer = 1 - gin.rank();
    gin.get(me, peer, recv, send)?; // <-
    gin.signal(me, peer, ARRIVED)?;
    gin.wait_next_from(me, peer, ARRIVED)?;
    recv.load(0).map(drop) // <-
}

#[kernel]
fn flushes_its_get(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    let peer = 1 - gin.rank();
    gin.get(me, peer, recv, send)?;
    gin.flush_peer(me, peer)?;
    recv.load(0).map(drop)
}

#[test]
fn a_get_is_read_with_no_flush() {
    let finding =
        check::<reads_its_get_at_once, flushes_its_get>(2, Grid::new(1, 1), UncoveredRead);
    assert_eq!(memory_of(&finding), Some((finding.parties[0].rank, 0..4)));
}

/// `sync_team` says that everyone has arrived, but not that their puts have.
#[kernel]
fn only_synchronises(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let warp = gin.warp();
    let next = (gin.rank() + 1) % gin.world_size();
    gin.put(warp, next, recv, send)?; // <-
    gin.sync_team(warp, gin.world(), ARRIVED)?;
    recv.load(warp.member()).map(drop) // <-
}

#[kernel]
fn passes_a_barrier(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let warp = gin.warp();
    let next = (gin.rank() + 1) % gin.world_size();
    gin.put(warp, next, recv, send)?;
    gin.barrier(warp, gin.world(), ARRIVED)?;
    recv.load(warp.member()).map(drop)
}

#[test]
fn a_team_sync_is_taken_for_a_barrier() {
    let finding = check::<only_synchronises, passes_a_barrier>(3, Grid::new(1, 4), UncoveredRead);
    assert_eq!((finding.parties[0].rank + 1) % 3, finding.parties[1].rank);
}
