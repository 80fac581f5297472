//! The kernel with which a proxy makes many short copies in GPU memory for one call to the driver.
//!
//! A launch is slow to start. So a lone block can linger, and take the next copy from a mailbox in
//! host memory. That copy is launched too, and the launch skips it if it is done, so it does not
//! matter when the block leaves.

/// The entry's name. It takes a `Batch`, and has a block for each copy.
pub const ENTRY: &str = "gin_gather";
pub const THREADS: u32 = 256;
/// They travel in the kernel's parameters, each KiB of which delays a launch by 0.3 µs.
pub const MAX_COPIES: usize = 32;
pub const LINGER_NS: u64 = 100_000;
pub const SHARED_BYTES: u32 = size_of::<Order>() as u32;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Piece {
    pub to: u64,
    pub from: u64,
    pub len: u64,
}

/// A piece's fields, and the mark to store behind it. No length sends a lingering block away.
pub type Order = [u64; 4];

#[repr(C, align(128))]
pub struct Mailbox {
    /// Each word has four bytes of an `Order`, below the turn of the block that it is for.
    pub order: [u64; 8],
    _apart: [u64; 8],
    pub progress: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct Batch {
    /// Unless it is zero, the `Mailbox` in whose `progress` a lone block stores `mark` behind its copy.
    pub mailbox: u64,
    pub mark: u64,
    /// Whether the block before was offered this copy.
    pub was_offered: bool,
    /// Whether it lingers, and then takes an order for `turn`.
    pub lingers: bool,
    pub turn: u32,
    pub pieces: [Piece; MAX_COPIES],
}

#[cfg(target_arch = "nvptx64")]
mod entry;
