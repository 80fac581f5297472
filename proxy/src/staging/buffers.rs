//! The host memory through which one agent's GPU data passes. Its size does not depend on the peers.

use super::frame::CHUNK;
use super::window::Span;
use crate::error::SetupError;
use crate::memory::{Allocation, Gpu};

const SEND_BLOCKS: usize = 16;
/// A payload starts up to 15 bytes into its room, so that it has the alignment of its source.
const SEND_BLOCK: u32 = CHUNK + 128;
const RECEIVE_BLOCKS: usize = 4;
const RECEIVE_BLOCK: usize = 2 * CHUNK as usize;
/// Less room than this is not worth a read.
const LEAST_ROOM: usize = 64 << 10;

/// One agent's pinned memory. Pinning calls the driver, so a proxy thread is handed these ready-made.
pub struct Buffers {
    pub(super) receive_buffer: ReceiveBuffer,
    pub(super) pool: SendPool,
}

impl Buffers {
    pub fn new(gpu: &dyn Gpu) -> Result<Self, SetupError> {
        let memory = Allocation::private(SEND_BLOCKS as u64 * u64::from(SEND_BLOCK), Some(gpu))?;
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

/// Where streams are read into. Only bytes that have arrived take room, and only until the GPU has
/// copied them, so a peer that stops in mid-frame holds nothing.
pub struct ReceiveBuffer {
    memory: Allocation,
    /// The mark after which each block is free.
    busy_until: [u64; RECEIVE_BLOCKS],
    block: usize,
    used: usize,
}

impl ReceiveBuffer {
    /// With no GPU, only the start of the first block is ever touched.
    pub fn new(gpu: Option<&dyn Gpu>) -> Result<Self, SetupError> {
        let memory = Allocation::private((RECEIVE_BLOCKS * RECEIVE_BLOCK) as u64, gpu)?;
        Ok(Self { memory, busy_until: [0; RECEIVE_BLOCKS], block: 0, used: 0 })
    }

    /// What to add, with wrapping, to an address in it for the GPU's own copies.
    pub fn kernel_offset(&self) -> u64 {
        self.memory.kernel_address().wrapping_sub(self.memory.address())
    }

    /// Aligned bytes that no copy is reading.
    pub fn room(&mut self, reached: u64) -> Option<&mut [u8]> {
        if self.busy_until[self.block] <= reached {
            self.used = 0;
        } else if RECEIVE_BLOCK - self.used < LEAST_ROOM {
            let next = (self.block + 1) % RECEIVE_BLOCKS;
            if self.busy_until[next] > reached {
                return None;
            }
            (self.block, self.used) = (next, 0);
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

#[derive(Default)]
struct SendBlock {
    address: u64,
    kernel_address: u64,
    used: u32,
    /// Payloads in it that are not sent yet.
    payloads: u32,
}

/// Room for one payload in a block of the pool.
pub struct SendSlot {
    pub block: usize,
    pub address: u64,
    pub kernel_address: u64,
}

/// One link's part of the pool.
#[derive(Default)]
pub struct PoolShare {
    blocks: usize,
    /// The block that small payloads are being packed into.
    filling: Option<usize>,
}

/// Where GPU data waits to be sent. A block serves one link at a time.
#[derive(Default)]
pub struct SendPool {
    blocks: Vec<SendBlock>,
    free: Vec<usize>,
    _memory: Option<Allocation>,
}

impl SendPool {
    /// Room for a copy of at most `CHUNK` bytes, which is aligned as they are.
    pub fn take(&mut self, share: &mut PoolShare, payload: &Span) -> Option<SendSlot> {
        let skew = payload.kernel_address() % 16;
        let len = skew as u32 + payload.len();
        let index = match share.filling {
            Some(index) if self.blocks[index].used + len <= SEND_BLOCK => index,
            // Half is kept for links that have none, so that slow peers do not hold up the rest.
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

    /// If a copy into the block may still be running, the caller fences the copy queue.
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
