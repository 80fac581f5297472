//! A block's reduction of several buffers into one or more others.

use crate::reduce::{Reduction, Vector};
use bytemuck::Zeroable;
use gin_device::prelude::*;

/// The block combines `len` vectors of each of `sources`, and stores the results in each of
/// `destinations`. A source may be a destination. The block is not synchronised.
///
/// A thread loads `VECTORS` vectors from each of `SOURCES` sources before it waits for the first.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn reduce_buffers<const VECTORS: usize, const SOURCES: usize>(
    reduction: Reduction,
    block: Block,
    len: usize,
    (sources, source): (usize, impl Fn(usize) -> Result<Buffer<u8>, Fatal>),
    (destinations, destination): (usize, impl Fn(usize) -> Result<Buffer<u8>, Fatal>),
) -> Result<(), Fatal> {
    #[cfg(not(target_arch = "nvptx64"))]
    if block.size() == 1 {
        let operands = crate::reduce_on_cpu::Operands {
            bytes: len * size_of::<Vector>(),
            sources: (sources, &source),
            destinations: (destinations, &destination),
        };
        return operands.reduce(reduction);
    }
    let mut first = block.member();
    while first < len {
        let place = |turn: usize| Some(first + turn * block.size()).filter(|&at| at < len);
        let results = reduction.fold::<VECTORS, SOURCES>(
            sources,
            #[inline(always)]
            |member| {
                // Finding a source takes loads too. Between the data's, they would wait for those.
                let mut buffers = [source(member)?.cast::<Vector>()?.slice(..len)?; SOURCES];
                for (ahead, buffer) in buffers.iter_mut().enumerate().skip(1) {
                    if member + ahead < sources {
                        *buffer = source(member + ahead)?.cast()?.slice(..len)?;
                    }
                }
                let mut vectors = [[Vector::zeroed(); VECTORS]; SOURCES];
                for ahead in 0..SOURCES {
                    for (turn, vector) in vectors[ahead].iter_mut().enumerate() {
                        if let Some(at) =
                            place(turn).filter(|_| ahead == 0 || member + ahead < sources)
                        {
                            *vector = buffers[ahead].load(at)?;
                        }
                    }
                }
                Ok(vectors)
            },
        )?;
        for index in 0..destinations {
            let to = destination(index)?.cast::<Vector>()?.slice(..len)?;
            for (turn, &result) in results.iter().enumerate() {
                if let Some(at) = place(turn) {
                    to.store(at, result)?;
                }
            }
        }
        first += VECTORS * block.size();
    }
    Ok(())
}
