//! The primitive instructions of a kernel: inline PTX on a GPU, and equivalents in plain Rust on
//! the CPU.
//!
//! The rest of the crate is the same on every backend. Under `--cfg loom`, the CPU's [`Word`] and
//! [`Half`] use loom's atomics, so that the model checker runs the shipped ring.

use bytemuck::Pod;
use core::mem::MaybeUninit;

#[cfg(target_arch = "nvptx64")]
mod ptx;
#[cfg(target_arch = "nvptx64")]
pub use ptx::*;

#[cfg(not(target_arch = "nvptx64"))]
mod cpu;
#[cfg(not(target_arch = "nvptx64"))]
pub use cpu::*;

/// Threads in a warp.
pub const WARP: u32 = 32;
/// The loads that a thread has in flight in a long copy. Each needs one of its seven predicate registers.
pub const TILE_UNITS: u32 = 7;
/// The shared memory that the runtime takes in each block, for its `SharedHeader`.
pub const BLOCK_HEADER_BYTES: usize = 640;

/// Which threads an atomic operation or a fence is coherent with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// The threads of the caller's block.
    Block,
    /// All threads on this GPU.
    Device,
    /// Also the host and other devices.
    System,
}

/// A read-modify-write operation.
#[derive(Clone, Copy, Debug)]
pub enum Update {
    Swap,
    Add,
    AddFloat,
    And,
    Or,
    Xor,
    Min,
    Max,
    MinSigned,
    MaxSigned,
}

/// A thread's coordinates: CUDA's `threadIdx`, `blockDim`, `blockIdx` and `gridDim`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub thread: [u32; 3],
    pub block_dims: [u32; 3],
    pub block: [u32; 3],
    pub grid_dims: [u32; 3],
}

impl Position {
    #[inline(always)]
    pub fn thread_in_block(&self) -> u32 {
        let [x, y, z] = self.thread;
        let [nx, ny, _] = self.block_dims;
        x + nx * (y + ny * z)
    }

    #[inline(always)]
    pub fn block_size(&self) -> u32 {
        self.block_dims[0] * self.block_dims[1] * self.block_dims[2]
    }

    /// The block's linear index. It fits, since a grid has fewer than 2^32 blocks.
    #[inline(always)]
    pub fn block_in_grid(&self) -> u32 {
        let [x, y, z] = self.block;
        let [nx, ny, _] = self.grid_dims;
        x + nx * (y + ny * z)
    }

    #[inline(always)]
    pub fn blocks(&self) -> u32 {
        self.grid_dims[0] * self.grid_dims[1] * self.grid_dims[2]
    }
}

/// The widest single access, up to 16 bytes, that `size` bytes divide into.
pub const fn widest_unit(size: usize) -> usize {
    1 << (size | 16).trailing_zeros()
}

/// Loads a `T` in pieces of `unit` bytes. A racing store gives an unspecified value.
///
/// # Safety
/// `from` is readable and aligned to `unit`, a power of two up to 16 that divides `T`'s size.
#[inline(always)]
pub unsafe fn load<T: Pod>(from: *const T, unit: usize) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let to = value.as_mut_ptr().cast::<u8>();
    for at in (0..size_of::<T>() / unit).map(|piece| piece * unit) {
        // SAFETY: both sides hold a whole `T`, and the caller guarantees the alignment.
        unsafe { load_unit(from.cast::<u8>().add(at), to.add(at), unit) };
    }
    // SAFETY: every byte was written, and any bytes make a `Pod`.
    unsafe { value.assume_init() }
}

/// Stores a `T` in pieces of `unit` bytes.
///
/// # Safety
/// `to` is writable and aligned to `unit`, a power of two up to 16 that divides `T`'s size.
#[inline(always)]
pub unsafe fn store<T: Pod>(to: *mut T, value: T, unit: usize) {
    let from = (&raw const value).cast::<u8>();
    for at in (0..size_of::<T>() / unit).map(|piece| piece * unit) {
        // SAFETY: both sides hold a whole `T`, and the caller guarantees the alignment.
        unsafe { store_unit(to.cast::<u8>().add(at), from.add(at), unit) };
    }
}

/// Gives the lanes in `mask` the `value` of lane `from`, 32 bits at a time.
#[inline(always)]
pub fn shuffle_value<T: Pod>(mask: u32, mut value: T, from: u32) -> T {
    let bytes = (&raw mut value).cast::<u8>();
    for at in (0..size_of::<T>().div_ceil(4)).map(|piece| piece * 4) {
        let len = (size_of::<T>() - at).min(4);
        let mut word = 0u32;
        // SAFETY: `len` bytes lie inside both `value` and `word`, and any bytes make a `Pod`.
        unsafe {
            bytes.add(at).copy_to_nonoverlapping((&raw mut word).cast(), len);
            word = shuffle(mask, word, from);
            bytes.add(at).copy_from_nonoverlapping((&raw const word).cast(), len);
        }
    }
    value
}
