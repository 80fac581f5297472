//! A block's copies for all members, divided among its warps.

use crate::call::Members;
use crate::spans::Span;
use crate::workers::{WARP, Workers, find_now, no_elements};
use gin_device::prelude::*;

/// What a warp copies with one load.
const ROW_BYTES: usize = 512;
/// A member's copy gets another warp for each this many rows.
const LEAST_ROWS: u32 = 4;

/// What a block has to copy.
#[derive(Clone, Copy)]
pub struct CopyShape {
    /// The most bytes for one member.
    pub len: usize,
    /// The members that may have any.
    pub members: Members,
}

/// One warp's copies. Each member's bytes are cut into parts, and a *task* is one of those. `Ends` gives a
/// part's destination and source, and the shorter of the two sets the length.
pub struct Copies<Ends> {
    ends: Ends,
    team: Team,
    shape: CopyShape,
    parts: u32,
    part_len: usize,
    /// The warp takes `task`, `task + warps` and so on, up to `tasks`.
    task: u32,
    warps: u32,
    tasks: u32,
    /// The destination and the source of `task`.
    current: [Buffer<u8>; 2],
}

impl<Ends: Fn(usize, Span) -> Result<[Buffer<u8>; 2], Fatal>> Copies<Ends> {
    /// Finds the calling warp's first task, and touches no data.
    #[inline(always)]
    pub fn prepare(
        gin: Gin,
        team: Team,
        workers: Workers,
        shape: CopyShape,
        ends: Ends,
    ) -> Result<Self, Fatal> {
        // A last warp that is not whole would copy slowly, and is left out.
        let warps = (workers.count / WARP).max(1);
        let task = workers.place / WARP;
        let current = [no_elements(gin.block())?; 2];
        let mut copies =
            Self { ends, team, shape, parts: 1, part_len: 0, task, warps, tasks: 0, current };
        if task < warps {
            // Finding a member's memory takes as long as a batch of loads, so a warp keeps to one if it can.
            let members = shape.members.count;
            let rows = shape.len.div_ceil(ROW_BYTES) as u32;
            copies.parts = rows.div_ceil(LEAST_ROWS).min(warps / members.max(1)).max(1);
            copies.part_len = rows.div_ceil(copies.parts) as usize * ROW_BYTES;
            copies.tasks = members * copies.parts;
            if task < copies.tasks {
                copies.current = copies.ends_of_task()?;
                find_now(copies.current[0]);
                find_now(copies.current[1]);
            }
        }
        Ok(copies)
    }

    /// Each warp works by itself, so the block is not synchronised.
    #[inline(always)]
    pub fn run(mut self, gin: Gin) -> Result<(), Fatal> {
        loop {
            let [to, from] = self.current;
            if !to.is_empty() {
                gin.warp().copy(to, from)?;
            }
            self.task += self.warps;
            if self.task >= self.tasks {
                return Ok(());
            }
            self.current = self.ends_of_task()?;
        }
    }

    /// The two have one length, which is zero if the data is in place.
    #[inline(always)]
    fn ends_of_task(&self) -> Result<[Buffer<u8>; 2], Fatal> {
        let Self { team, shape: CopyShape { len, members }, parts, part_len, task, .. } = *self;
        let member = members.at(task / parts, team.size());
        let part = Span { start: 0, len }.part((task % parts) as usize * part_len, part_len);
        let [to, from] = (self.ends)(member, part)?;
        let len = if to.as_ptr() == from.as_ptr() { 0 } else { to.len().min(from.len()) };
        Ok([to.slice(..len)?, from.slice(..len)?])
    }
}
