//! A warp's copy of rows, which are evenly spaced or listed.

use crate::tables::{CopyJob, NONE, RowLayout};
use bytemuck::{Pod, Zeroable};
use gin_device::prelude::*;

/// From this many bytes on, a row that is poorly aligned is worth a call of `Group::copy`.
pub const LONG_ROW: usize = 4096;

/// Sixteen aligned bytes, which are the widest load or store.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Vector([u64; 2]);

/// The source or the destination of a job.
#[derive(Clone, Copy)]
pub struct Rows<U> {
    units: Buffer<U>,
    stride: usize,
    list: u32,
}

impl Rows<u8> {
    /// The rows of `place` in `round`, as bytes. Their stride stays in the job's units.
    #[inline(always)]
    pub fn new(array: Buffer<u8>, place: RowLayout, unit: u32, round: u64) -> Result<Self, Fatal> {
        let unit = unit as usize;
        let units = array.slice(place.start_in(round) * unit..array.len() & !(unit - 1))?;
        Ok(Self { units, stride: place.stride, list: place.list })
    }

    #[inline(always)]
    pub fn cast<U: Pod>(self) -> Result<Rows<U>, Fatal> {
        Ok(Rows { units: self.units.cast()?, stride: self.stride, list: self.list })
    }
}

impl<U: Pod> Rows<U> {
    #[inline(always)]
    pub fn load(self, row: u32, column: u32) -> Result<U, Fatal> {
        Ok(self.units.load(row as usize * self.stride + column as usize)?)
    }

    #[inline(always)]
    pub fn store(self, row: u32, column: u32, value: U) -> Result<(), Fatal> {
        Ok(self.units.store(row as usize * self.stride + column as usize, value)?)
    }
}

/// Which row of its array a job's `row` is.
#[inline(always)]
pub fn look_up(indices: Buffer<u32>, list: u32, row: u32) -> Result<u32, Fatal> {
    Ok(if list == NONE { row } else { indices.load((list + row) as usize)? })
}

/// An array of `$value` for each `$turn`. A loop would keep the array in memory, not in registers.
macro_rules! unrolled {
    ($turn:ident in [$($number:literal),+] => $value:expr) => {
        [$({
            let $turn: usize = $number;
            $value
        }),+]
    };
}
pub(crate) use unrolled;

/// Does a job's copy, with the widest accesses that its alignment allows.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn copy(
    warp: Warp,
    job: &CopyJob,
    to: Rows<u8>,
    from: Rows<u8>,
    indices: Buffer<u32>,
) -> Result<(), Fatal> {
    match job.unit {
        16 => short_rows::<Vector>(warp, job, to.cast()?, from.cast()?, indices),
        _ if (job.width * job.unit) as usize >= LONG_ROW => long_rows(warp, job, to, from, indices),
        8 => short_rows::<u64>(warp, job, to.cast()?, from.cast()?, indices),
        4 => short_rows::<u32>(warp, job, to.cast()?, from.cast()?, indices),
        2 => short_rows::<u16>(warp, job, to.cast()?, from.cast()?, indices),
        _ => short_rows(warp, job, to, from, indices),
    }
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn long_rows(
    warp: Warp,
    job: &CopyJob,
    to: Rows<u8>,
    from: Rows<u8>,
    indices: Buffer<u32>,
) -> Result<(), Fatal> {
    let unit = job.unit as usize;
    let width = job.width as usize;
    for row in 0..job.rows {
        let there = look_up(indices, to.list, row)? as usize * to.stride;
        let here = look_up(indices, from.list, row)? as usize * from.stride;
        warp.copy(
            to.units.slice(there * unit..(there + width) * unit)?,
            from.units.slice(here * unit..(here + width) * unit)?,
        )?;
    }
    Ok(())
}

/// The lanes go through the rows as if they lay end to end, so that none idles on a narrow one.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn short_rows<U: Pod>(
    warp: Warp,
    &CopyJob { rows, width, .. }: &CopyJob,
    to: Rows<U>,
    from: Rows<U>,
    indices: Buffer<u32>,
) -> Result<(), Fatal> {
    let lane = warp.member() as u32;
    let lanes = warp.size() as u32;
    let width = width.max(1);
    let down = lanes / width;
    let across = lanes % width;
    let after = |(row, column): (u32, u32)| match column + across {
        column if column < width => (row + down, column),
        column => (row + down + 1, column - width),
    };
    let mut next = (lane / width, lane % width);
    while next.0 < rows {
        // Each statement starts all four of its loads before the next statement needs one.
        let cells = [next, after(next), after(after(next)), after(after(after(next)))];
        let listed = unrolled!(turn in [0, 1, 2, 3] => {
            let row = cells[turn].0.min(rows - 1);
            (look_up(indices, to.list, row)?, look_up(indices, from.list, row)?)
        });
        let values = unrolled!(turn in [0, 1, 2, 3] => {
            let (row, column) = cells[turn];
            if row < rows { from.load(listed[turn].1, column)? } else { U::zeroed() }
        });
        unrolled!(turn in [0, 1, 2, 3] => if cells[turn].0 < rows {
            to.store(listed[turn].0, cells[turn].1, values[turn])?;
        });
        next = after(cells[3]);
    }
    Ok(())
}
