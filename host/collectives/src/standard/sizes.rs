//! How a plan divides its scratch memory among blocks, and a call's bytes among those blocks.

use gin_base::fail;
use gin_device::Kernel;
use gin_host::{Result, Team};
use gin_standard_kernels::{
    HEADER_BYTES, LINE_BYTES, MAILBOXES_PER_MEMBER, VECTOR_BYTES, VECTORS_IN_FLIGHT,
    pairs_per_mailbox, reduce_between_windows,
};

/// The most bytes that a block takes by packets from all members together, which is the default on the direct
/// path. Packets double the bytes, which costs more on a network.
const MOST_PACKET_BYTES: usize = 16 << 10;
const PROXIED_PACKET_BYTES: usize = 4 << 10;
/// On the direct path, a call gets one more block for each this many bytes of all its pieces
/// together.
const LEAST_PACKET_BYTES: usize = 4 << 10;
const LEAST_BULK_BYTES: usize = 8 << 10;
/// Through the proxy, each block costs a message for each member. So it takes at least this much of
/// each piece.
pub const LEAST_PROXIED_SHARE: usize = 32 << 10;
/// On the direct path, a block's slots for all members together have at most this much, or the second for each. Longer
/// ones are no quicker, and are less often still in the cache when they are read.
const MOST_DIRECT_SLOT_BYTES: [usize; 2] = [128 << 10, 32 << 10];
/// A call takes one round through slots up to this many times the limit of one hop of packets.
const ONE_ROUND_FACTOR: usize = 4;
/// On a CPU, it does up to this many bytes from all members together.
const CPU_ONE_ROUND_BYTES: usize = 64 << 10;
/// A CPU handles packets one by one, so only the shortest pieces go by them.
const CPU_PACKET_BYTES: usize = 16;
/// A CPU's slots are short enough to be still in its caches when they are read.
const CPU_SLOT_BYTES: usize = 256 << 10;

/// A reduction counts the vectors of a slot, or of a piece of a window, in 31 bits.
pub const MOST_REDUCED_BYTES: usize = 16 << 30;

/// The sizes of a plan. They are the same on every member, except for `rank`.
#[derive(Clone, Copy, Debug)]
pub struct PlanSizes {
    /// The number of members.
    pub size: usize,
    pub rank: usize,
    /// Whether all members reach each other on the direct path.
    pub is_direct: bool,
    /// Whether they also all map each other's mailboxes, and so run the kernels that have no proxy code. That is
    /// known only once the mailboxes exist.
    pub maps_mailboxes: bool,
    pub blocks: usize,
    /// The bytes that a block can send to a member in one round in bulk.
    pub slot: usize,
    /// The same by packets.
    pub packet_slot: usize,
    /// The longest piece that goes by packets.
    pub packet_limit: usize,
    /// The longest call for which one hop of packets is quicker than two.
    pub one_hop_limit: usize,
    /// The longest call for which a second round costs more than the copies that it saves.
    pub one_round_limit: usize,
    /// Whether a reduction's arithmetic costs more than moving its data.
    pub is_bound_by_arithmetic: bool,
}

impl PlanSizes {
    /// Refuses scratch memory that is too small for even one block, or too large for its slots.
    pub fn check(size: usize, scratch_bytes: usize) -> Result<()> {
        let least = least_scratch(size);
        if scratch_bytes < least {
            fail!(
                InvalidInput,
                "{scratch_bytes} bytes of scratch memory are too few: a team of {size} needs {least}"
            );
        }
        let most = MAILBOXES_PER_MEMBER * size * MOST_REDUCED_BYTES;
        if scratch_bytes > most {
            fail!(
                InvalidInput,
                "{scratch_bytes} bytes of scratch memory are too many: the limit for a team of {size} is {most}"
            );
        }
        Ok(())
    }

    /// `scratch_bytes` has been checked. If it is too little for all the `blocks`, the plan has
    /// fewer.
    pub fn new(
        team: &Team,
        is_direct: bool,
        blocks: usize,
        scratch_bytes: usize,
        packet_limit: Option<usize>,
    ) -> Self {
        let size = team.size();
        let rank = team.rank();
        let blocks = blocks.min(scratch_bytes / least_scratch(size));
        let mailbox = scratch_bytes / (MAILBOXES_PER_MEMBER * size * blocks);
        let [together, each] = MOST_DIRECT_SLOT_BYTES;
        let most_slot = if is_direct { (together / size).max(each) } else { usize::MAX };
        let usual = if is_direct { MOST_PACKET_BYTES } else { PROXIED_PACKET_BYTES };
        let wanted = packet_limit.unwrap_or(blocks * usual / size);
        let most = MOST_PACKET_BYTES / size / VECTOR_BYTES * VECTOR_BYTES;
        let packet_slot = wanted.div_ceil(blocks).min(most).max(1).next_multiple_of(VECTOR_BYTES);
        let is_default = packet_limit.is_none();
        let packet_limit = wanted.min(blocks * packet_slot);
        let one_hop_limit = if is_direct && is_default { packet_limit / 2 } else { packet_limit };
        Self {
            size,
            rank,
            is_direct,
            maps_mailboxes: false,
            blocks,
            slot: (mailbox - HEADER_BYTES).min(most_slot) / LINE_BYTES * LINE_BYTES,
            packet_slot,
            packet_limit,
            one_hop_limit,
            one_round_limit: ONE_ROUND_FACTOR * one_hop_limit,
            is_bound_by_arithmetic: false,
        }
    }

    /// The sizes for a grid of one thread on the CPU.
    pub fn for_single_thread(
        team: &Team,
        is_direct: bool,
        scratch_bytes: usize,
        packet_limit: Option<usize>,
    ) -> Self {
        let mut sizes =
            Self::new(team, is_direct, 1, scratch_bytes, packet_limit.or(Some(CPU_PACKET_BYTES)));
        if packet_limit.is_none() {
            sizes.one_round_limit = CPU_ONE_ROUND_BYTES / sizes.size;
        }
        if is_direct {
            let mailbox = scratch_bytes / sizes.mailboxes();
            sizes.slot = (mailbox - HEADER_BYTES).min(CPU_SLOT_BYTES) / LINE_BYTES * LINE_BYTES;
            sizes.is_bound_by_arithmetic = true;
        }
        sizes
    }

    /// Refuses a piece that has more chunks than a kernel can count.
    pub fn check_len(&self, piece: usize) -> Result<()> {
        if piece >> 30 >= self.slot {
            fail!(InvalidInput, "a piece of {piece} bytes needs a plan with more scratch memory");
        }
        Ok(())
    }

    pub fn scratch_bytes(&self) -> usize {
        self.mailboxes() * (HEADER_BYTES + self.slot)
    }

    pub fn packet_pairs(&self) -> usize {
        self.mailboxes() * pairs_per_mailbox(self.packet_slot as u32)
    }

    fn mailboxes(&self) -> usize {
        MAILBOXES_PER_MEMBER * self.size * self.blocks
    }

    /// One block's bytes of a `piece` that goes by packets.
    pub fn packet_share(&self, piece: usize) -> usize {
        let least = if self.is_direct { LEAST_PACKET_BYTES / self.size } else { piece };
        self.share(piece, least).min(self.packet_slot)
    }

    /// One block's bytes of a `piece` that goes in bulk.
    pub fn bulk_share(&self, piece: usize) -> usize {
        self.share(piece, self.least_bulk_share())
    }

    /// One block's bytes of a `piece` that is reduced between windows. A call that fills the GPU takes
    /// longer to start and to fence. So up to a quarter of the blocks are left out, if the others need only one pass.
    pub fn reduced_share(&self, piece: usize) -> usize {
        let one_pass =
            (reduce_between_windows::MAX_THREADS - 32) * VECTORS_IN_FLIGHT * VECTOR_BYTES;
        let share = self.bulk_share(piece);
        share.max((share + share / 3).next_multiple_of(LINE_BYTES).min(one_pass))
    }

    pub fn least_bulk_share(&self) -> usize {
        let least =
            if self.is_direct { LEAST_BULK_BYTES.div_ceil(self.size) } else { LEAST_PROXIED_SHARE };
        least.next_multiple_of(LINE_BYTES).min(self.slot)
    }

    fn share(&self, piece: usize, least: usize) -> usize {
        piece.div_ceil(self.blocks).max(least.min(piece)).next_multiple_of(LINE_BYTES)
    }
}

fn least_scratch(size: usize) -> usize {
    MAILBOXES_PER_MEMBER * size * (HEADER_BYTES + LINE_BYTES)
}
