//! Two writes to the same bytes have no order.

use super::{LEN, ROUNDS, check, memory_of, ranks_of};
use gin_device::prelude::*;
use gin_rt::Grid;
use gin_rt::sim::FindingKind::UnorderedWrites;

const ARRIVED: Signal = Signal::new(0);
const READY: Signal = Signal::new(1);

/// In a ring, a rank hears only from the previous one, and so can get a round ahead of the next.
#[kernel]
fn runs_ahead(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let warp = gin.warp();
    let ranks = gin.world_size();
    let next = (gin.rank() + 1) % ranks;
    let previous = (gin.rank() + ranks - 1) % ranks;
    for _ in 0..ROUNDS {
        gin.put_signal(warp, next, recv, send, ARRIVED)?; // <-
        gin.wait_next_from(warp, previous, ARRIVED)?;
        gin.flush(warp)?;
        send.store(warp.member(), recv.load(warp.member())? + 1)?;
    }
    Ok(())
}

#[kernel]
fn waits_until_ready(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let warp = gin.warp();
    let ranks = gin.world_size();
    let next = (gin.rank() + 1) % ranks;
    let previous = (gin.rank() + ranks - 1) % ranks;
    for _ in 0..ROUNDS {
        gin.signal(warp, previous, READY)?;
        gin.wait_next_from(warp, next, READY)?;
        gin.put_signal(warp, next, recv, send, ARRIVED)?;
        gin.wait_next_from(warp, previous, ARRIVED)?;
        gin.flush(warp)?;
        send.store(warp.member(), recv.load(warp.member())? + 1)?;
    }
    Ok(())
}

#[test]
fn a_fast_ranks_next_round_overwrites_a_slow_ranks_buffer() {
    let finding = check::<runs_ahead, waits_until_ready>(3, Grid::new(1, 4), UnorderedWrites);
    let fast = finding.parties[0].rank;
    assert_eq!(
        (ranks_of(&finding), memory_of(&finding)),
        (vec![fast; 2], Some(((fast + 1) % 3, 0..4 * 3 * LEN)))
    );
}

/// Ranks 1 and 2 send to rank 0, at offsets that are one element too close.
#[kernel]
fn gathers_with_an_overlap(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let start = gin.rank() * (LEN - 1);
    if gin.rank() != 0 {
        gin.put(gin.thread(), 0, recv.slice(start..start + LEN)?, send.slice(..LEN)?)?; // <-
    }
    Ok(())
}

#[kernel]
fn gathers(gin: Gin, send: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    if gin.rank() != 0 {
        gin.put(gin.thread(), 0, recv.chunk(gin.rank(), LEN)?, send.slice(..LEN)?)?;
    }
    Ok(())
}

#[test]
fn two_ranks_put_to_overlapping_ranges() {
    let finding = check::<gathers_with_an_overlap, gathers>(3, Grid::new(1, 1), UnorderedWrites);
    let shared = 4 * (2 * LEN - 2);
    assert_eq!(
        (ranks_of(&finding).iter().sum::<usize>(), memory_of(&finding)),
        (3, Some((0, shared..shared + 4)))
    );
}

/// A packet's place is used again before its reader is known to have seen it.
#[kernel]
fn overruns_its_packet(gin: Gin, _: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let packets = recv.cast::<Packet>()?;
    for round in 1..=ROUNDS {
        if gin.rank() == 0 {
            gin.put_value(gin.thread(), 1, packets, 0, Packet::new(7, round))?; // <-
        } else {
            gin.wait_packet(0, packets, 0, round)?;
        }
    }
    Ok(())
}

#[kernel]
fn answers_each_packet(gin: Gin, _: Window<u32>, recv: Window<u32>) -> Result<(), Fault> {
    let packets = recv.cast::<Packet>()?;
    for round in 1..=ROUNDS {
        if gin.rank() == 0 {
            gin.put_value(gin.thread(), 1, packets, 0, Packet::new(7, round))?;
            gin.wait_packet(1, packets, 0, round)?;
        } else {
            let data = gin.wait_packet(0, packets, 0, round)?;
            gin.put_value(gin.thread(), 0, packets, 0, Packet::new(data, round))?;
        }
    }
    Ok(())
}

#[test]
fn a_packet_is_sent_over_one_that_may_be_unread() {
    let finding =
        check::<overruns_its_packet, answers_each_packet>(2, Grid::new(1, 1), UnorderedWrites);
    assert_eq!(memory_of(&finding), Some((1, 0..8)));
}
