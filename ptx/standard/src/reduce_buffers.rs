//! A block's reduction of several buffers into one or more others.

use crate::reduce::Reduction;
use crate::vectors::Vector;
use crate::workers::{Workers, find_now, no_elements};
use bytemuck::Zeroable;
use gin_device::collective::keep_rolled;
use gin_device::prelude::*;

/// A thread loads this many vectors from each source of a batch before it waits for the first.
pub const VECTORS_IN_FLIGHT: usize = 2;
/// The length of a batch on the direct path. Before sm_90, more would spill.
pub const MEMBERS_IN_FLIGHT: usize = if cfg!(gin_sm90) { 4 } else { 2 };

/// The sources or the destinations of a reduction. A thread takes them in batches of `N`, and keeps the first
/// `READY` batches in registers.
pub struct Operands<const N: usize, const READY: usize, Find> {
    count: u32,
    /// The vectors that are used of each. It is below 2^31.
    len: u32,
    find: Find,
    ready: [[Buffer<Vector>; N]; READY],
}

impl<const N: usize, const READY: usize, Find> Operands<N, READY, Find>
where
    Find: Fn(u32) -> Result<Buffer<Vector>, Fatal>,
{
    /// `len` vectors of each of the `count` buffers that `find` gives. A thread that is no worker
    /// gives a `len` of zero.
    #[inline(always)]
    pub fn new(block: Block, count: u32, len: u32, find: Find) -> Result<Self, Fatal> {
        const { assert!(READY <= 2) };
        let mut operands = Self { count, len, find, ready: [[no_elements(block)?; N]; READY] };
        if len != 0 {
            // The compiler would not unroll a loop over the two.
            operands.prepare::<0>()?;
            operands.prepare::<1>()?;
        }
        Ok(operands)
    }

    #[inline(always)]
    fn prepare<const BATCH: usize>(&mut self) -> Result<(), Fatal> {
        if BATCH < READY && (BATCH * N) < self.count as usize {
            self.ready[BATCH] = self.find_batch((BATCH * N) as u32)?;
            for buffer in self.ready[BATCH] {
                find_now(buffer);
            }
        }
        Ok(())
    }

    /// The batch that starts with buffer `first`. If it reaches past the last buffer, that is repeated.
    #[inline(always)]
    fn batch(&self, first: u32) -> Result<[Buffer<Vector>; N], Fatal> {
        match self.ready[..] {
            [batch, ..] if first == 0 => Ok(batch),
            [_, batch] if first == N as u32 => Ok(batch),
            _ => self.find_batch(first),
        }
    }

    #[inline(always)]
    fn find_batch(&self, first: u32) -> Result<[Buffer<Vector>; N], Fatal> {
        let mut buffers = [(self.find)(first)?; N];
        for (ahead, buffer) in buffers.iter_mut().enumerate().skip(1) {
            *buffer = (self.find)((first + ahead as u32).min(self.count - 1))?;
        }
        // Finding a buffer takes a load. With the checks afterwards, those are in flight together.
        for buffer in &mut buffers {
            *buffer = buffer.slice(..self.len as usize)?;
        }
        Ok(buffers)
    }
}

/// The calling thread does its share, as one of the `workers`, of combining the `sources`, and of storing
/// the results in each of the `destinations`. A source may be a destination.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn reduce_buffers<const N: usize, const READY: usize>(
    reduction: Reduction,
    workers: Workers,
    sources: Operands<N, READY, impl Fn(u32) -> Result<Buffer<Vector>, Fatal>>,
    destinations: Operands<N, READY, impl Fn(u32) -> Result<Buffer<Vector>, Fatal>>,
) -> Result<(), Fatal> {
    let len = sources.len as usize;
    #[cfg(not(target_arch = "nvptx64"))]
    if workers.count == 1 {
        let work = crate::reduce_on_cpu::TiledReduction {
            len,
            sources: (sources.count, &sources.find),
            destinations: (destinations.count, &destinations.find),
        };
        return reduction.run(work);
    }
    let mut first = workers.place;
    while (first as usize) < len {
        keep_rolled();
        let place = |turn: usize| (first + turn as u32 * workers.count) as usize;
        let results = reduction.fold::<VECTORS_IN_FLIGHT, N>(
            sources.count,
            #[inline(always)]
            |member| {
                let mut vectors = [[Vector::zeroed(); VECTORS_IN_FLIGHT]; N];
                for (ahead, buffer) in sources.batch(member)?.into_iter().enumerate() {
                    if ahead == 0 || member + (ahead as u32) < sources.count {
                        for (turn, vector) in vectors[ahead].iter_mut().enumerate() {
                            // Past the end, loading the first again is quicker than a branch.
                            let is_inside = place(turn) < buffer.len();
                            *vector =
                                buffer.load(if is_inside { place(turn) } else { place(0) })?;
                        }
                    }
                }
                Ok(vectors)
            },
        )?;
        let mut index = 0;
        while index < destinations.count {
            keep_rolled();
            let buffers = destinations.batch(index)?;
            for (turn, &result) in results.iter().enumerate() {
                for (ahead, to) in buffers.into_iter().enumerate() {
                    if place(turn) < to.len() && index + (ahead as u32) < destinations.count {
                        to.store(place(turn), result)?;
                    }
                }
            }
            index += N as u32;
        }
        first += VECTORS_IN_FLIGHT as u32 * workers.count;
    }
    Ok(())
}
