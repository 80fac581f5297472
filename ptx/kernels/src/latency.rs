//! The kernels of the latency benchmarks. One thread has one operation in flight, or a block shares
//! one direct copy.
//!
//! Each kernel runs one round for each element of `times`, and stores the round's nanoseconds
//! there.

use crate::stamp;
use gin_device::Atomic;
use gin_device::prelude::*;

const ARRIVED: Signal = Signal::new(0);
const BARRIER: Signal = Signal::new(4);

/// Runs `$body` with the block as `$group`. A block of one thread uses that thread instead, which
/// saves the barriers.
macro_rules! as_one_group {
    ($gin:ident, |$group:ident| $body:block) => {
        if $gin.block().size() == 1 {
            let $group = $gin.thread();
            $body
        } else {
            let $group = $gin.block();
            $body
        }
    };
}

/// Two ranks put `send` into each other's `recv` in turn. The one with a non-zero `starts` starts,
/// and its times are round trips.
#[kernel]
pub fn ping_pong(
    gin: Gin,
    peer: usize,
    starts: u32,
    send: Window<u8>,
    recv: Window<u8>,
    first_round: u64,
    times: Buffer<u64>,
    wrong: Buffer<u64>,
) -> Result<(), Fault> {
    let wrong = wrong.atomic(0, Scope::Device)?;
    stamp::require_aligned(*send)?;
    stamp::require_aligned(*recv)?;
    as_one_group!(gin, |group| {
        for index in 0..times.len() {
            let round = first_round + index as u64;
            let start = gin.now_ns();
            // One thread is enough to wait, since the put synchronises its group.
            if group.member() == 0 {
                if starts == 0 {
                    gin.wait_next_from(gin.thread(), peer, ARRIVED)?;
                    stamp::check(*recv, round, wrong)?;
                }
                // The peer has answered the last put, so `send` is free without a flush.
                stamp::write(*send, round)?;
            }
            gin.put_signal(group, peer, recv, send, ARRIVED)?;
            if group.member() == 0 {
                if starts != 0 {
                    gin.wait_next_from(gin.thread(), peer, ARRIVED)?;
                    stamp::check(*recv, round, wrong)?;
                }
                times.store(index, gin.now_ns() - start)?;
            }
        }
        gin.flush(group)
    })
}

/// Gets one half of the peer's `source` into `recv` and flushes. Even rounds take the first half,
/// which is stamped 0, and odd rounds the second, which is stamped 1.
#[kernel]
pub fn get_and_flush(
    gin: Gin,
    peer: usize,
    source: Window<u8>,
    recv: Window<u8>,
    first_round: u64,
    times: Buffer<u64>,
    wrong: Buffer<u64>,
) -> Result<(), Fault> {
    let wrong = wrong.atomic(0, Scope::Device)?;
    as_one_group!(gin, |group| {
        for index in 0..times.len() {
            let half = (first_round + index as u64) % 2;
            let from = source.chunk(half as usize, recv.len())?;
            let start = gin.now_ns();
            gin.get(group, peer, recv, from)?;
            gin.flush(group)?;
            store_time(group, times, index, gin.now_ns() - start)?;
            check_stamp(group, *recv, half, wrong)?;
        }
        Ok(())
    })
}

/// One block on every rank puts `send`, unless that is empty, to the next rank and passes a barrier.
/// Rounds take turns between the halves of `recv`, so that a fast rank overwrites nothing unread.
#[kernel]
pub fn put_and_barrier(
    gin: Gin,
    send: Window<u8>,
    recv: Window<u8>,
    first_round: u64,
    times: Buffer<u64>,
    wrong: Buffer<u64>,
) -> Result<(), Fault> {
    let wrong = wrong.atomic(0, Scope::Device)?;
    let block = gin.block();
    let next = if gin.rank() + 1 == gin.world_size() { 0 } else { gin.rank() + 1 };
    for index in 0..times.len() {
        let round = first_round + index as u64;
        let half = recv.chunk(round as usize % 2, send.len())?;
        let start = gin.now_ns();
        if block.member() == 0 {
            stamp::write(*send, round)?;
        }
        if !send.is_empty() {
            gin.put(block, next, half, send)?;
        }
        gin.barrier(block, gin.world(), BARRIER)?;
        check_stamp(block, *half, round, wrong)?;
        store_time(block, times, index, gin.now_ns() - start)?;
    }
    Ok(())
}

/// The group's first member adds the wrongly stamped bytes of `message` to `wrong`.
#[inline(always)]
fn check_stamp(
    group: impl Group,
    message: Buffer<u8>,
    round: u64,
    wrong: Atomic<u64>,
) -> Result<(), Fault> {
    if group.member() == 0 { stamp::check(message, round, wrong) } else { Ok(()) }
}

#[inline(always)]
fn store_time(
    group: impl Group,
    times: Buffer<u64>,
    index: usize,
    nanoseconds: u64,
) -> Result<(), Fault> {
    if group.member() == 0 { times.store(index, nanoseconds) } else { Ok(()) }
}
