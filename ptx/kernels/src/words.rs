//! Kernels that time one word from one thread. They do no more work than the probes of the hardware
//! do.
//!
//! Each kernel runs one round for each element of `times`, and stores the round's nanoseconds
//! there. A wrong word is a fault, with the round as its code.

use gin_device::prelude::*;

const ARRIVED: Signal = Signal::new(0);

/// Two ranks put element `round` of `send`, which holds that number, to each other's `recv` in turn.
///
/// A second block meanwhile streams the first half of `bulk` to the peer's second half, on another
/// context. It counts its puts in `bulk_puts[0]`, and stops when `bulk_puts[1]` is set.
#[kernel]
pub fn relay(
    gin: Gin,
    peer: usize,
    starts: u32,
    send: Window<u64>,
    recv: Window<u64>,
    bulk: Window<u8>,
    bulk_puts: Buffer<u64>,
    times: Buffer<u64>,
) -> Result<(), Fatal> {
    let me = gin.thread();
    let stop = bulk_puts.atomic(1, Scope::Device)?;
    if gin.block().index() == 1 {
        let stream = gin.context(1)?.already_released();
        let half = bulk.len() / 2;
        let mut pending = stream.start_flush(me)?;
        let mut puts = 0;
        while stop.load(Ordering::Relaxed) == 0 {
            stream.put(me, peer, bulk.chunk(1, half)?, bulk.chunk(0, half)?)?;
            stream.finish_flush(me, core::mem::replace(&mut pending, stream.start_flush(me)?))?;
            puts += 1;
        }
        bulk_puts.store(0, puts)?;
        return Ok(stream.quiet(me)?);
    }
    for round in 0..times.len() {
        let start = gin.now_ns();
        for sends in [starts != 0, starts == 0] {
            if sends {
                gin.put_signal(me, peer, recv, send.chunk(round, 1)?, ARRIVED)?;
            } else {
                gin.wait_next_from(me, peer, ARRIVED)?;
                expect(recv.load(0)?, round)?;
            }
        }
        times.store(round, gin.now_ns() - start)?;
    }
    stop.store(1, Ordering::Relaxed);
    Ok(gin.flush(me)?)
}

/// Gets element `round` of the peer's `source`, which holds that number, flushes and reads it.
#[kernel]
pub fn fetch(
    gin: Gin,
    peer: usize,
    source: Window<u64>,
    recv: Window<u64>,
    times: Buffer<u64>,
) -> Result<(), Fatal> {
    let me = gin.thread();
    for round in 0..times.len() {
        let start = gin.now_ns();
        gin.get(me, peer, recv, source.chunk(round, 1)?)?;
        gin.flush(me)?;
        expect(recv.load(0)?, round)?;
        times.store(round, gin.now_ns() - start)?;
    }
    Ok(())
}

/// Two ranks send each other the round's number in a packet, in turn.
#[kernel]
pub fn relay_packets(
    gin: Gin,
    peer: usize,
    starts: u32,
    inbox: Window<Packet>,
    times: Buffer<u64>,
) -> Result<(), Fatal> {
    let me = gin.thread();
    for round in 0..times.len() {
        let flag = round as u32 + 1;
        let start = gin.now_ns();
        for sends in [starts != 0, starts == 0] {
            if sends {
                gin.put_value(me, peer, inbox, 0, Packet::new(round as u32, flag))?;
            } else {
                expect(gin.wait_packet(peer, inbox, 0, flag)?.into(), round)?;
            }
        }
        times.store(round, gin.now_ns() - start)?;
    }
    Ok(gin.flush(me)?)
}

#[inline(always)]
fn expect(word: u64, round: usize) -> Result<(), Fault> {
    if word == round as u64 { Ok(()) } else { Err(Fault::custom(round as u32)) }
}
