//! A block's reduction of several buffers into one or more others.

use crate::reduce::Reduction;
use crate::reduce_rare::reduce_rare;
use crate::vectors::Vector;
use crate::workers::{Workers, find_now, no_elements};
use bytemuck::Zeroable;
use core::ops::Range;
use gin_device::collective::keep_rolled;
use gin_device::prelude::*;

/// On the direct path, a thread has this many vectors of each source of a batch in flight.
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
            let batch = self.find_batch((BATCH * N) as u32)?;
            // A buffer that is too short is a fault only once it is used, since until a meeting has ended the
            // members may be in different calls. With one length for all, the batch takes half the registers.
            let mut fits = true;
            for buffer in &batch {
                fits &= buffer.len() >= self.len as usize;
            }
            self.ready[BATCH] = cut(batch, if fits { self.len as usize } else { 0 })?;
            for &buffer in &self.ready[BATCH] {
                find_now(buffer);
            }
        }
        Ok(())
    }

    /// The first `len` vectors of the batch that starts with buffer `first`. If it reaches past the last buffer,
    /// that is repeated.
    #[inline(always)]
    fn batch(&self, first: u32, len: usize) -> Result<[Buffer<Vector>; N], Fatal> {
        match self.ready[..] {
            [batch, ..] if first == 0 => cut(batch, len),
            [_, batch] if first == N as u32 => cut(batch, len),
            _ => cut(self.find_batch(first)?, len),
        }
    }

    #[inline(always)]
    fn find_batch(&self, first: u32) -> Result<[Buffer<Vector>; N], Fatal> {
        let mut buffers = [(self.find)(first)?; N];
        for (ahead, buffer) in buffers.iter_mut().enumerate().skip(1) {
            *buffer = (self.find)((first + ahead as u32).min(self.count - 1))?;
        }
        Ok(buffers)
    }
}

/// The first `len` vectors of each buffer. Finding a buffer takes a load, and with the checks afterwards those are in
/// flight together.
#[inline(always)]
fn cut<const N: usize>(
    mut buffers: [Buffer<Vector>; N],
    len: usize,
) -> Result<[Buffer<Vector>; N], Fatal> {
    for buffer in &mut buffers {
        *buffer = buffer.slice(..len)?;
    }
    Ok(buffers)
}

/// The calling thread does its share, as one of the `workers`, of combining the vectors in `range` of the
/// `sources`, and of storing the results in each of the `destinations`. A source may be a destination.
///
/// It loads `VECTORS` vectors from each source of a batch before it waits for the first. The reduction may
/// be a rare one only if no batch is `READY`, as in a kernel that has registers to spare.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn reduce_buffers<const VECTORS: usize, const N: usize, const M: usize, const READY: usize>(
    reduction: Reduction,
    workers: Workers,
    range: Range<u32>,
    sources: Operands<N, READY, impl Fn(u32) -> Result<Buffer<Vector>, Fatal>>,
    destinations: Operands<M, READY, impl Fn(u32) -> Result<Buffer<Vector>, Fatal>>,
) -> Result<(), Fatal> {
    #[cfg(not(target_arch = "nvptx64"))]
    if workers.count == 1 {
        let work = crate::reduce_on_cpu::TiledReduction {
            range: range.start as usize..range.end as usize,
            sources: (sources.count, &sources.find),
            destinations: (destinations.count, &destinations.find),
        };
        return reduction.run(work);
    }
    if READY == 0 && reduction.is_rare() {
        let sources = (sources.count, sources.find);
        let destinations = (destinations.count, destinations.find);
        return reduce_rare(reduction, workers, range, sources, destinations);
    }
    let end = range.end as usize;
    let mut first = range.start.saturating_add(workers.place);
    while (first as usize) < end {
        keep_rolled();
        let place = |turn: usize| (first + turn as u32 * workers.count) as usize;
        let results = reduction.fold::<VECTORS, N>(
            sources.count,
            #[inline(always)]
            |member| {
                let mut vectors = [[Vector::zeroed(); VECTORS]; N];
                for (ahead, buffer) in sources.batch(member, end)?.into_iter().enumerate() {
                    if ahead == 0 || member + (ahead as u32) < sources.count {
                        for (turn, vector) in vectors[ahead].iter_mut().enumerate() {
                            // Past the end, loading the first again is quicker than a branch.
                            let is_inside = place(turn) < end;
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
            let buffers = destinations.batch(index, end)?;
            for (turn, &result) in results.iter().enumerate() {
                for (ahead, to) in buffers.into_iter().enumerate() {
                    if place(turn) < end && index + (ahead as u32) < destinations.count {
                        to.store(place(turn), result)?;
                    }
                }
            }
            index += M as u32;
        }
        first += VECTORS as u32 * workers.count;
    }
    Ok(())
}
