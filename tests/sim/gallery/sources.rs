//! A source is overwritten before its flush or counter.

use super::{LEN, ROUNDS, check, launch, memory_of, ranks_of};
use gin_device::prelude::*;
use gin_rt::sim::FindingKind::SourceOverwritten;
use gin_rt::{Grid, simulate};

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
    let warp = gin.warp();
    let sent = Counter::new(0);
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
    let warp = gin.warp();
    let sent = Counter::new(0);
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

/// Rank 0 says that it is ready while its own put may still be reading.
#[kernel]
fn invites_too_soon(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let thread = gin.thread();
    let ready = Signal::new(0);
    if gin.rank() == 0 {
        gin.put(thread, 0, recv, send)?;
        gin.signal(thread, 1, ready)?;
    } else {
        gin.wait_next_from(thread, 0, ready)?;
        gin.put(thread, 0, send, send)?;
    }
    gin.flush(thread)
}

#[test]
fn a_peer_that_puts_over_a_source_is_told_to_wait_until_it_may() {
    let finding = simulate(2, launch::<invites_too_soon>(Grid::new(1, 1))).unwrap_err();
    assert_eq!(finding.kind, SourceOverwritten);
    assert!(finding.to_string().contains("help: have the receiver flush"), "{finding}");
}

#[kernel]
fn faults_before_its_flush(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    send.store(0, 7)?;
    gin.put(gin.thread(), 0, recv, send)?;
    send.load(send.len())?;
    gin.flush(gin.thread())
}

#[test]
fn a_race_between_launches_names_them_and_the_fault_that_skipped_the_flush() {
    let finding = simulate(1, |comm| {
        let send = comm.window::<u32>(4)?;
        let recv = comm.window::<u32>(4)?;
        for _ in 0..2 {
            comm.stream().launch::<faults_before_its_flush>(Grid::new(1, 1), (&send, &recv))?;
        }
        comm.stream().synchronize()
    })
    .unwrap_err();
    assert_eq!(finding.kind, SourceOverwritten, "{finding}");
    for (party, launch) in finding.parties.iter().zip(["launch 1 of", "launch 2 of"]) {
        assert!(party.to_string().contains(launch), "{finding}");
    }
    let cause = "an earlier fault: kernel `faults_before_its_flush` failed on rank 0";
    assert!(finding.to_string().contains(cause), "{finding}");
}
