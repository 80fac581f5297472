//! The pinned host memory through which one agent's GPU data passes. Its size does not depend on
//! the number of peers.

use super::frame::CHUNK;
use super::window::Span;
use crate::error::SetupError;
use crate::memory::{Allocation, Gpu};

const SEND_BLOCKS: usize = 16;
/// The size of a send block. It exceeds a chunk, since a payload starts up to 15 bytes in so as to
/// have the alignment of its source.
const SEND_BLOCK: u32 = CHUNK + 128;
const RECEIVE_BLOCKS: usize = 4;
const RECEIVE_BLOCK: usize = 2 * CHUNK as usize;
/// A receive block with less room than this is not worth a read.
const LEAST_ROOM: usize = 64 << 10;

/// One agent's pinned memory. Pinning calls the driver, so another thread allocates it for the
/// proxy thread.
pub struct Buffers {
    pub(super) receive_buffer: ReceiveBuffer,
    pub(super) pool: SendPool,
}

impl Buffers {
    pub fn new(gpu: &dyn Gpu) -> Result<Self, SetupError> {
        let memory = gpu.allocate_pinned(SEND_BLOCKS as u64 * u64::from(SEND_BLOCK))?;
        let block = |index| SendBlock {
            address: memory.address() + index * u64::from(SEND_BLOCK),
            kernel_address: memory.kernel_address() + index * u64::from(SEND_BLOCK),
            ..SendBlock::default()
        };
        let pool = SendPool {
            blocks: (0..SEND_BLOCKS as u64).map(block).collect(),
            free: (0..SEND_BLOCKS).collect(),
            _memory: Some(memory),
        };
        Ok(Self { receive_buffer: ReceiveBuffer::new(Some(gpu))?, pool })
    }
}

/// The memory that all of an agent's streams are read into, as a ring of blocks.
///
/// Only bytes that have arrived take room, and only until the GPU has copied them. So a peer that
/// stops in mid-frame holds none of it.
pub struct ReceiveBuffer {
    memory: Allocation,
    /// For each block, the copy queue's mark at which it is free.
    busy_until: [u64; RECEIVE_BLOCKS],
    /// The block that is being filled.
    block: usize,
    used: usize,
}

impl ReceiveBuffer {
    /// With no GPU, only the start of the first block is ever touched.
    pub fn new(gpu: Option<&dyn Gpu>) -> Result<Self, SetupError> {
        let len = (RECEIVE_BLOCKS * RECEIVE_BLOCK) as u64;
        let memory = match gpu {
            Some(gpu) => gpu.allocate_pinned(len)?,
            None => Allocation::private(len)?,
        };
        Ok(Self { memory, busy_until: [0; RECEIVE_BLOCKS], block: 0, used: 0 })
    }

    /// The amount to add, with wrapping, to an address in the buffer to get the address that
    /// kernels use.
    pub fn kernel_offset(&self) -> u64 {
        self.memory.kernel_address().wrapping_sub(self.memory.address())
    }

    /// Returns aligned space that no copy is reading, or `None` if there is too little. `reached`
    /// is the copy queue's mark.
    pub fn room(&mut self, reached: u64) -> Option<&mut [u8]> {
        if self.busy_until[self.block] <= reached {
            self.used = 0;
        } else if RECEIVE_BLOCK - self.used < LEAST_ROOM {
            let next = (self.block + 1) % RECEIVE_BLOCKS;
            if self.busy_until[next] > reached {
                return None;
            }
            self.block = next;
            self.used = 0;
        }
        let start = self.memory.address() as usize + self.block * RECEIVE_BLOCK + self.used;
        // SAFETY: the rest of a block of private memory, past all that copies are reading.
        Some(unsafe { std::slice::from_raw_parts_mut(start as _, RECEIVE_BLOCK - self.used) })
    }

    /// Keeps the first `len` bytes of the last `room` until `mark` is reached.
    pub fn keep(&mut self, len: usize, mark: u64) {
        self.used = (self.used + len.next_multiple_of(64)).min(RECEIVE_BLOCK);
        self.busy_until[self.block] = mark;
    }
}

/// A block of the send pool, into which one link's payloads are packed.
#[derive(Default)]
struct SendBlock {
    address: u64,
    kernel_address: u64,
    used: u32,
    /// How many payloads in it have not been sent yet.
    payloads: u32,
}

/// The space for one payload in a block of the pool.
pub struct SendSlot {
    pub block: usize,
    pub address: u64,
    pub kernel_address: u64,
}

/// The blocks of the send pool that one link holds.
#[derive(Default)]
pub struct PoolShare {
    blocks: usize,
    /// The block that small payloads are being packed into.
    filling: Option<usize>,
}

/// The blocks in which GPU data waits to be sent. A block serves one link at a time.
#[derive(Default)]
pub struct SendPool {
    blocks: Vec<SendBlock>,
    free: Vec<usize>,
    _memory: Option<Allocation>,
}

impl SendPool {
    /// Allocates space for a copy of `payload`, with the same alignment. It is at most `CHUNK`
    /// bytes long.
    pub fn take(&mut self, share: &mut PoolShare, payload: &Span) -> Option<SendSlot> {
        let skew = payload.kernel_address() % 16;
        let len = skew as u32 + payload.len();
        let index = match share.filling {
            Some(index) if self.blocks[index].used + len <= SEND_BLOCK => index,
            // Half of the pool is kept for links that hold no block, so that slow peers do not hold
            // up the rest.
            _ if share.blocks > 0 && self.free.len() <= SEND_BLOCKS / 2 => return None,
            _ => {
                let index = self.free.pop()?;
                *share = PoolShare { blocks: share.blocks + 1, filling: Some(index) };
                index
            }
        };
        let block = &mut self.blocks[index];
        let room = SendSlot {
            block: index,
            address: block.address + u64::from(block.used) + skew,
            kernel_address: block.kernel_address + u64::from(block.used) + skew,
        };
        block.used += len.next_multiple_of(128);
        block.payloads += 1;
        Some(room)
    }

    /// Frees one payload of block `index`. If a copy into the block may still be running, the
    /// caller must fence the copy queue.
    pub fn give_back(&mut self, share: &mut PoolShare, index: usize) {
        let block = &mut self.blocks[index];
        block.payloads -= 1;
        if block.payloads == 0 {
            block.used = 0;
            self.free.push(index);
            share.blocks -= 1;
            share.filling.take_if(|filling| *filling == index);
        }
    }
}
