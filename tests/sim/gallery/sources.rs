//! A source is overwritten before its flush or counter.

use super::{LEN, ROUNDS, check, memory_of, ranks_of};
use gin_device::prelude::*;
use gin_rt::Grid;
use gin_rt::sim::FindingKind::SourceOverwritten;

/// Rank 0 sends each round's number from the same element, which a put may read at any time.
#[kernel]
fn reuses_its_source(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    for round in (0..ROUNDS as usize).filter(|_| gin.rank() == 0) {
        send.store(0, round as u32)?; // <-
        gin.put(gin.thread(), 1, recv.chunk(round, 1)?, send.slice(..1)?)?; // <-
    }
    Ok(())
}

#[kernel]
fn flushes_its_source(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    for round in (0..ROUNDS as usize).filter(|_| gin.rank() == 0) {
        send.store(0, round as u32)?;
        gin.put(gin.thread(), 1, recv.chunk(round, 1)?, send.slice(..1)?)?;
        gin.flush(gin.thread())?;
    }
    Ok(())
}

#[test]
fn a_source_is_reused_with_no_flush() {
    let finding =
        check::<reuses_its_source, flushes_its_source>(2, Grid::new(1, 1), SourceOverwritten);
    assert_eq!((ranks_of(&finding), memory_of(&finding)), (vec![0, 0], Some((0, 0..4))));
}

/// Two puts share a counter, and the first to be counted may be either.
#[kernel]
fn trusts_half_a_count(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let (warp, sent) = (gin.warp(), Counter::new(0));
    if gin.rank() == 0 {
        for peer in 1..3 {
            gin.counting(sent)?.put(warp, peer, recv.slice(..LEN)?, send.chunk(peer, LEN)?)?; // <-
        }
        gin.wait_counter(warp, sent, 1)?;
        send.store(LEN + warp.member(), 7)?; // <-
    }
    Ok(())
}

#[kernel]
fn counts_each_put(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let (warp, sent) = (gin.warp(), Counter::new(0));
    if gin.rank() == 0 {
        for peer in 1..3 {
            gin.counting(sent.at(peer))?.put(
                warp,
                peer,
                recv.slice(..LEN)?,
                send.chunk(peer, LEN)?,
            )?;
        }
        gin.wait_counter(warp, sent.at(1), 1)?;
        send.store(LEN + warp.member(), 7)?;
    }
    Ok(())
}

#[test]
fn a_source_is_reused_when_its_counter_has_counted_another_put() {
    let finding =
        check::<trusts_half_a_count, counts_each_put>(3, Grid::new(1, LEN), SourceOverwritten);
    let writer = finding.parties[1].thread.unwrap().thread;
    assert_eq!(memory_of(&finding), Some((0, 4 * (LEN + writer)..4 * (LEN + writer + 1))));
}
