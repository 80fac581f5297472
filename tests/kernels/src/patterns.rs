//! The ways to move data that a script cannot say.

use gin_device::prelude::*;

const DONE: Signal = Signal::new(0);

fn neighbours(gin: Gin) -> (usize, usize) {
    ((gin.rank() + gin.world_size() - 1) % gin.world_size(), (gin.rank() + 1) % gin.world_size())
}

/// Thread `t` follows `plan[t]`: a peer, where in its `cells`, where in `source`, and a length. A peer
/// of `u32::MAX` leaves it out. It puts with a signal, or with a non-zero `gets` goes the other way.
#[kernel]
pub fn each_lane_transfers(
    gin: Gin,
    gets: u32,
    plan: Buffer<[u32; 4]>,
    source: Window<u8>,
    cells: Window<u8>,
) -> Result<(), Fault> {
    let warp = gin.warp();
    let [peer, there, here, len] = plan.load(gin.thread().index())?.map(|word| word as usize);
    let lanes = warp.each_lane(peer != u32::MAX as usize);
    let there = cells.slice(there..there + len)?;
    let here = source.slice(here..here + len)?;
    if gets == 0 {
        gin.put_signal(lanes, peer, there, here, DONE)
    } else {
        gin.get(lanes, peer, here, there)
    }
}

/// Each block puts its share of `rows`, which are pairs of row numbers, to the next rank.
#[kernel]
pub fn put_rows(
    gin: Gin,
    rows: Buffer<[u32; 2]>,
    row_len: usize,
    source: Window<u16>,
    cells: Window<u16>,
) -> Result<(), Fault> {
    let block = gin.block();
    let rows = rows.share_of(gin.block());
    let starts =
        |row| rows.load(row).map(|[to, from]| (to as usize * row_len, from as usize * row_len));
    gin.put_indexed(block, neighbours(gin).1, cells, source, rows.len(), row_len, starts)?;
    gin.quiet(block)
}

/// Stores `100 × rank + index` in the next rank's cells, through a view if there is one, and copies
/// this rank's cells to `seen`. `direct` gets whether there was a view, and whether the peer is direct.
#[kernel]
pub fn write_through_view(
    gin: Gin,
    cells: Window<u32>,
    seen: Buffer<u32>,
    direct: Buffer<[u32; 2]>,
) -> Result<(), Fault> {
    let block = gin.block();
    let (previous, next) = neighbours(gin);
    let view = gin.peer_view(next, cells)?;
    if block.member() == 0 {
        direct.store(0, [view.is_some().into(), gin.is_direct(next).into()])?;
    }
    for index in block.stride(cells.len()) {
        let value = (100 * gin.rank() + index) as u32;
        match view {
            Some(view) => view.store(index, value)?,
            None => gin.put_value(gin.thread(), next, cells, index, value)?,
        }
    }
    gin.signal(block, next, DONE)?;
    gin.wait_next_from(block, previous, DONE)?;
    for index in block.stride(cells.len()) {
        seen.store(index, cells.load(index)?)?;
    }
    Ok(())
}

/// Each thread's number goes round the ring `laps` times in a packet, and every rank adds one to it.
#[kernel]
pub fn relay_packets(
    gin: Gin,
    laps: u32,
    packets: Window<Packet>,
    numbers: Buffer<u32>,
) -> Result<(), Fault> {
    let me = gin.thread();
    let (previous, next) = neighbours(gin);
    let mut number = me.index() as u32;
    for lap in 1..=laps {
        if gin.rank() != 0 {
            number = gin.wait_packet(previous, packets, me.index(), lap)?;
        }
        gin.already_released().put_value(
            me,
            next,
            packets,
            me.index(),
            Packet::new(number + 1, lap),
        )?;
        if gin.rank() == 0 {
            number = gin.wait_packet(previous, packets, me.index(), lap)?;
        }
    }
    numbers.store(me.index(), number)
}

/// Adds `addend` to each of `from`'s elements, in `to`.
#[kernel]
pub fn add_to_each(gin: Gin, to: Buffer<u32>, from: Buffer<u32>, addend: u32) -> Result<(), Fault> {
    for index in gin.thread().grid_stride(to.len()) {
        to.store(index, from.load(index)? + addend)?;
    }
    Ok(())
}

/// Signals this rank. No other case launches it.
#[kernel]
pub fn signal_oneself(gin: Gin) -> Result<(), Fault> {
    gin.signal(gin.thread(), gin.rank(), DONE)
}
