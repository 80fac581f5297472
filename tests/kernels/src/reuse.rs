//! A stream whose receiver reuses its buffers at once, so that a put which lands twice is seen.

use gin_device::prelude::*;

/// The puts of one round, and the elements of each.
const PUTS: usize = 6;
const LEN: usize = 600;
/// The elements of the window: what is sent, what is received, and what is got.
pub const WINDOW: usize = (2 * PUTS + 1) * LEN;

/// Even puts raise the first and odd ones the second.
const ARRIVED: Signal = Signal::new(0);
const STEP: Signal = Signal::new(2);
const REUSED: u32 = u32::MAX;

fn stamp(rank: usize, round: u64, at: usize) -> u32 {
    (rank as u32) << 30 | (round as u32 & 0xffff) << 14 | at as u32
}

/// One thread of each of two ranks exchanges the rounds from `first` to before `end`. It counts in
/// `wrong` the elements that arrived wrong, were overwritten once reused or were got wrong, and then
/// the signals that had another value than was sent.
#[kernel]
pub fn reusing_stream(
    gin: Gin,
    window: Window<u32>,
    first: u64,
    end: u64,
    wrong: Buffer<u32>,
) -> Result<(), Fault> {
    let me = gin.thread();
    let peer = 1 - gin.rank();
    let half = PUTS * LEN;
    let cells = window.chunk(1, half)?;
    let got = window.chunk(2 * PUTS, LEN)?;
    let check = |kind, is_right: bool| wrong.store(kind, wrong.load(kind)? + u32::from(!is_right));
    let meet = || gin.signal(me, peer, STEP).and_then(|()| gin.wait_next_from(me, peer, STEP));
    for round in first..end {
        for at in 0..half {
            window.store(at, stamp(gin.rank(), round, at))?;
        }
        for put in 0..PUTS {
            let to = cells.chunk(put, LEN)?;
            let from = window.chunk(put, LEN)?;
            gin.put_signal(me, peer, to, from, ARRIVED.at(put % 2))?;
        }
        for put in 0..PUTS {
            gin.wait_next_from(me, peer, ARRIVED.at(put % 2))?;
            if put == 0 {
                gin.get(me, peer, got, window.chunk(0, LEN)?)?;
            }
            for at in put * LEN..(put + 1) * LEN {
                check(0, cells.load(at)? == stamp(peer, round, at))?;
                cells.store(at, REUSED)?;
            }
        }
        gin.flush(me)?;
        meet()?; // Whatever the peer would repeat, it has repeated.
        for at in 0..half {
            check(1, cells.load(at)? == REUSED)?;
        }
        for at in 0..LEN {
            check(2, got.load(at)? == stamp(peer, round, at))?;
        }
        for signal in 0..2 {
            let sent = (round + 1) * PUTS as u64 / 2;
            check(3, gin.read_signal_from(peer, ARRIVED.at(signal))? == sent)?;
        }
        meet()?;
    }
    check(3, gin.read_signal_from(peer, STEP)? == 2 * end)
}
