//! The pinned host memory through which one agent's GPU data passes. Its size does not depend on
//! the number of peers.

use super::frame::CHUNK;
use super::window::Span;
use crate::error::SetupError;
use crate::memory::{Allocation, Gpu, HugePages};

/// As many as fit into three pages of 2 MiB.
const SEND_BLOCKS: usize = 23;
/// The size of a send block. It exceeds a chunk, since a payload may have its header before it, and
/// starts up to 15 bytes in so as to have the alignment of its source.
const SEND_BLOCK: u32 = CHUNK + 2048;
/// Payloads are this far apart, and a header takes this much room.
const SLOT_ALIGNMENT: u32 = 128;
/// The most blocks that wait for peers to read them. Beyond that, payloads are copied. So a slow or
/// distant peer costs no bandwidth, and lost peers cannot use up the pool.
const MAX_SPLICED_BLOCKS: usize = 8;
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
    /// With `splices`, long payloads are sent without a copy if the system has huge pages.
    pub fn new(gpu: &dyn Gpu, splices: bool) -> Result<Self, SetupError> {
        let bytes = SEND_BLOCKS as u64 * u64::from(SEND_BLOCK);
        let huge = gpu
            .huge_pages()
            .filter(|_| splices)
            .and_then(|pages| Some((pages.take(bytes, |memory| gpu.pin(memory))?, Some(pages))));
        let (memory, huge_pages) = match huge {
            Some(huge) => huge,
            None => (gpu.allocate_pinned(bytes)?, None),
        };
        let block = |index| SendBlock {
            address: memory.address() + index * u64::from(SEND_BLOCK),
            kernel_address: memory.kernel_address() + index * u64::from(SEND_BLOCK),
            ..SendBlock::default()
        };
        let pool = SendPool {
            blocks: (0..SEND_BLOCKS as u64).map(block).collect(),
            free: (0..SEND_BLOCKS).collect(),
            spliced_blocks: 0,
            memory: Some(memory),
            huge_pages,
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
    /// One for each payload in it that has not been sent yet, and one for each that is `spliced`.
    references: u32,
    /// How many of its payloads a socket may still refer to.
    spliced: u32,
}

/// The space for one payload in a block of the pool.
pub struct SendSlot {
    pub block: usize,
    pub address: u64,
    pub kernel_address: u64,
    /// Whether it may be spliced. There is then room for its header just before it.
    pub can_splice: bool,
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
    /// How many blocks have spliced payloads.
    spliced_blocks: usize,
    memory: Option<Allocation>,
    /// Where the memory came from, if it can be spliced.
    huge_pages: Option<HugePages>,
}

impl SendPool {
    /// Allocates space for a copy of `payload`, with the same alignment. It is at most `CHUNK`
    /// bytes long.
    pub fn take(
        &mut self,
        share: &mut PoolShare,
        payload: &Span,
        wants_splice: bool,
    ) -> Option<SendSlot> {
        let can_splice = wants_splice && self.huge_pages.is_some();
        let header_room = if can_splice { SLOT_ALIGNMENT } else { 0 };
        let skew = u64::from(header_room) + payload.kernel_address() % 16;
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
            can_splice,
        };
        block.used += len.next_multiple_of(SLOT_ALIGNMENT);
        block.references += 1;
        Some(room)
    }

    /// Keeps block `index` until `end_splice`. Returns false, having done nothing, if too many are kept.
    pub fn start_splice(&mut self, index: usize) -> bool {
        let block = &mut self.blocks[index];
        if block.spliced == 0 {
            if self.spliced_blocks == MAX_SPLICED_BLOCKS {
                return false;
            }
            self.spliced_blocks += 1;
        }
        block.spliced += 1;
        block.references += 1;
        true
    }

    /// Notes that the peer has read one of the block's spliced payloads.
    pub fn end_splice(&mut self, share: &mut PoolShare, index: usize) {
        self.blocks[index].spliced -= 1;
        self.spliced_blocks -= usize::from(self.blocks[index].spliced == 0);
        self.give_back(share, index);
    }

    /// Frees one payload of block `index`. If a copy into the block may still be running, the
    /// caller must fence the copy queue.
    pub fn give_back(&mut self, share: &mut PoolShare, index: usize) {
        let block = &mut self.blocks[index];
        block.references -= 1;
        if block.references == 0 {
            block.used = 0;
            self.free.push(index);
            share.blocks -= 1;
            share.filling.take_if(|filling| *filling == index);
        }
    }
}

/// If a peer may yet read a block, the memory is unmapped instead of reused. The kernel then keeps those
/// pages as they are.
impl Drop for SendPool {
    fn drop(&mut self) {
        if self.spliced_blocks == 0
            && let Some(huge_pages) = &self.huge_pages
            && let Some(memory) = self.memory.take()
        {
            huge_pages.give_back(memory);
        }
    }
}
