//! The kernel that carries out the host's stream-ordered operations. As a kernel, they keep a
//! stream's order, can be captured in a graph, and take the same paths and deadlines as any other.
//!
//! This crate is internal and changes between releases. Only `gin-host` may launch it.
#![no_std]
#![doc(hidden)]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch))]

pub mod service;

use gin_device::Param;
use gin_device::abi::WindowId;
use gin_device::prelude::*;

/// The operations of one launch, which travel in its parameters so that a graph keeps them.
pub const BATCH: usize = 16;
/// The word of `halted` that operations in graphs set, since a graph may be replayed on any stream.
pub const GRAPHS_WORD: usize = 0;

/// The values of `Operation::kind`.
pub mod kind {
    pub const PUT: u64 = 1;
    pub const GET: u64 = 2;
    pub const SIGNAL: u64 = 3;
    pub const QUIET: u64 = 4;
    pub const WAIT_FROM: u64 = 5;
    pub const WAIT_MORE_FROM: u64 = 6;
    pub const WAIT_TOTAL: u64 = 7;
    pub const WAIT_MORE: u64 = 8;
    pub const BARRIER: u64 = 9;
}

/// One end of a transfer: the arguments of `Window::new`, and a byte offset in that window.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Place {
    pub address: u64,
    pub bytes: u64,
    pub id: u64,
    pub copies: u64,
    pub least_bytes: u64,
    pub offset: u64,
}

/// One of the host's operations, in the form that the kernel reads.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Operation {
    pub kind: u64,
    pub peer: u64,
    pub signal: u64,
    /// A transfer's bytes, or a signal's amount.
    pub count: u64,
    pub local: Place,
    pub remote: Place,
}

/// The operations of one launch. The kernel trusts their addresses, so this is no `Pod`: safe code
/// cannot make one, and so cannot launch or call the kernel.
///
/// ```compile_fail
/// let batch: gin_host_kernel::Operations = gin_device::Zeroable::zeroed();
/// ```
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Operations([Operation; BATCH]);

// SAFETY: `repr(C)` structs of 64-bit words.
unsafe impl Param for Operations {}

impl Operations {
    /// # Safety
    /// The places of each put and get describe windows of the launching communicator, which live
    /// until the launch ends. The kernel's `count` covers only such operations.
    pub unsafe fn new(operations: [Operation; BATCH]) -> Self {
        Self(operations)
    }
}

impl Place {
    #[inline(always)]
    fn window(self) -> Window<u8> {
        // SAFETY: promised to `Operations::new`.
        unsafe {
            let local = Buffer::from_raw_parts(self.address as _, self.bytes as usize);
            Window::new(local, WindowId(self.id as u32), self.copies as _, self.least_bytes)
        }
    }
}

/// Executes the first `count` operations in order. A launch of several blocks has only transfers.
///
/// Once an operation has failed, a word of `halted` stops the later ones until the host has
/// reported it. Otherwise a signal could cover data that a failed wait was meant to hold back.
/// The launch stops if its stream's word or `GRAPHS_WORD` is set, and a failure sets `word_to_set`,
/// which is one of those.
#[kernel]
pub fn host_operations(
    gin: Gin,
    halted: Buffer<u32>,
    [streams_word, word_to_set]: [usize; 2],
    count: usize,
    operations: Operations,
) -> Result<(), Fault> {
    if gin.block().max(halted.load(GRAPHS_WORD)? | halted.load(streams_word)?)? != 0 {
        return Err(Fault::of_kernel(FaultKind::Cancelled));
    }
    carry_out(gin, count, operations.0)
        .or_else(|fault| halted.store(word_to_set, 1).and(Err(fault)))
}

#[inline(always)]
fn carry_out(gin: Gin, count: usize, operations: [Operation; BATCH]) -> Result<(), Fault> {
    let block = gin.block();
    let all = gin;
    let gin = gin.host_context().already_released();
    // Indexed by a variable, the parameters would first be copied to every thread's stack.
    macro_rules! pick {
        ($index:ident: $($constant:literal)+) => {
            match $index { $($constant => operations[$constant],)+ _ => operations[BATCH - 1] }
        };
    }
    for index in 0..count {
        let operation = &pick!(index: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14);
        let peer = operation.peer as usize;
        let count = operation.count;
        let signal = Signal::new(operation.signal as usize);
        match operation.kind {
            kind::PUT | kind::GET => transfer(gin, block, operation)?,
            kind::SIGNAL => gin.signal(block, peer, signal.by(count))?,
            kind::QUIET => gin.quiet(block)?,
            kind::WAIT_FROM => gin.wait_from(block, peer, signal, count)?,
            kind::WAIT_MORE_FROM => gin.wait_more_from(block, peer, signal, count)?,
            kind::WAIT_MORE => gin.wait_more(block, signal, count)?,
            kind::WAIT_TOTAL => gin.wait_total(block, signal, count)?,
            _ => {
                all.quiet_all(block)?;
                gin.sync_team(block, gin.world(), signal)?;
            }
        }
    }
    Ok(())
}

/// Executes this block's part of a put or a get. The blocks divide a direct copy. For a proxy,
/// block 0 posts the whole transfer, which is faster than pieces.
#[inline(always)]
fn transfer(gin: Gin, block: Block, operation: &Operation) -> Result<(), Fault> {
    let &Operation { local, remote, .. } = operation;
    let peer = operation.peer as usize;
    let len = operation.count as usize;
    let (start, end) = if gin.is_direct(peer) {
        let part = len.div_ceil(block.count().max(1)).next_multiple_of(512);
        (len.min(block.index() * part), len.min((block.index() + 1) * part))
    } else {
        (0, if block.index() == 0 { len } else { 0 })
    };
    if start == end {
        return Ok(());
    }
    let here = local.window().slice(local.offset as usize..)?.slice(start..end)?;
    let there =
        gin.remote(peer, remote.window())?.slice(remote.offset as usize..)?.slice(start..end)?;
    if operation.kind == kind::PUT {
        gin.put(block, peer, there, here)
    } else {
        gin.get(block, peer, here, there)
    }
}

/// Resets `count` signals from `first` on. With none, it waits until all that this rank has sent
/// has arrived.
#[kernel]
pub fn renew_signals(gin: Gin, first: Signal, count: usize) -> Result<(), Fault> {
    if count == 0 {
        return gin.quiet_all(gin.thread());
    }
    for offset in 0..count {
        gin.reset_signal(gin.thread(), first.at(offset))?;
    }
    Ok(())
}
