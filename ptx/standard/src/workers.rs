//! The threads of a block that move data.

use bytemuck::Pod;
use gin_device::collective::opaque;
use gin_device::prelude::*;

/// The threads in a warp.
pub const WARP: u32 = 32;

/// Consecutive threads of a block, from the start of a warp to the end of the block.
#[derive(Clone, Copy)]
pub struct Workers {
    /// The calling thread's place among them. It is not below `count` if the thread is not one.
    pub place: u32,
    pub count: u32,
}

impl Workers {
    /// The whole block.
    #[inline(always)]
    pub fn all(block: Block) -> Self {
        Self { place: block.member() as u32, count: block.size() as u32 }
    }

    /// All but the first warp, unless that is the only one. While it holds a meeting, they find their memory for
    /// what follows, which takes about as long as moving a megabyte.
    #[inline(always)]
    pub fn beside_meetings(block: Block) -> Self {
        let Self { place, count } = Self::all(block);
        let skipped = if count > WARP { WARP } else { 0 };
        Self { place: place.wrapping_sub(skipped), count: count - skipped }
    }
}

/// Has the compiler work `buffer` out here, and not where it is first used.
#[inline(always)]
pub fn find_now<T: Pod>(buffer: Buffer<T>) {
    opaque(buffer.as_ptr().addr() as u64);
    opaque(buffer.len() as u64);
}

/// An empty buffer, for a thread that has nothing to do. In an `Option`, its work would not stay in registers.
#[inline(always)]
pub fn no_elements<T: Pod>(block: Block) -> Result<Buffer<T>, Fatal> {
    Ok(block.shared().slice(..0)?)
}
