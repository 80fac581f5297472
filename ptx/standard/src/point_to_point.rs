//! Sends and receives, each of which involves only its two members.
//!
//! A *lane* is one channel's way from one member to another. It has two slots at the receiver, which the sender
//! fills in turn. One signal counts the slots that have been filled, and another those that have been emptied.
//!
//! Every message takes at least one slot of every lane, and each slot's header has the message's length. So a
//! receiver that expects another message still knows how many slots to empty, and the two stay in step. It
//! drops that message, and says so with a third signal, which the sender checks in its transfers with that member.

use crate::slot_channel::HEADER_BYTES;
use crate::spans::{LINE_BYTES, Span};
use crate::tickets::{TICKET_BYTES, TicketRequest, on_context_of};
use bytemuck::{Pod, Zeroable};
use gin_device::collective::{BufferList, MISMATCH, keep_rolled, opaque};
use gin_device::prelude::*;

/// The most sends and receives in one launch.
pub const TRANSFERS_PER_LAUNCH: usize = 32;
/// The slots of a lane.
pub const SLOTS_PER_LANE: usize = 2;
/// A block with several transfers, none of which can move, waits at most this long for each in turn, and is
/// blind to the others meanwhile. That frees a CPU's core. A GPU's block gains nothing by it, and only polls.
const LONGEST_TURN_NS: u64 = if cfg!(target_arch = "nvptx64") { 0 } else { 100_000 };

/// The signals of a plan with that many `channels`. The first counts dropped messages. Each channel then has one
/// for filled slots and one for emptied slots.
#[inline(always)]
pub fn point_to_point_signals(channels: usize) -> usize {
    1 + 2 * channels
}

/// A send or a receive, without its buffer.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Envelope {
    /// A hash of the element type and the tag.
    pub signature: u64,
    /// Twice the other member's number, plus one in a send.
    pub lane: u32,
    /// A bit for each transfer of the launch that comes before it in the same lane.
    pub follows: u32,
}

/// The parameters of a launch of sends and receives.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Batch {
    /// The first `count` are used.
    pub envelopes: [Envelope; TRANSFERS_PER_LAUNCH],
    /// The number of transfers, which is at least one.
    pub count: usize,
    /// The most bytes of data in a slot.
    pub slot: usize,
    /// The fewest bytes of a message that a channel takes. A short message leaves the later channels empty.
    pub least_share: usize,
    /// The communicator's deadline for a wait.
    pub timeout_ns: u64,
}

impl Batch {
    /// The shared memory that a block needs: its ticket, and the bytes that it has moved of each transfer.
    pub const SHARED_BYTES: usize = TICKET_BYTES + TRANSFERS_PER_LAUNCH * size_of::<u64>();
}

/// Moves a slot at a time of whichever transfer can, so that none waits for another. `rounds` counts the slots that each lane has
/// moved. `outboxes` is laid out like `inboxes`, or is empty if this rank maps all the members' inboxes.
#[kernel(max_threads = 256)]
pub fn send_and_receive(
    gin: Gin,
    team: Team,
    signals: Signal,
    inboxes: Window<u8>,
    outboxes: Window<u8>,
    tickets: Buffer<u64>,
    rounds: Buffer<u64>,
    batch: Batch,
    buffers: BufferList<TRANSFERS_PER_LAUNCH>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let request = TicketRequest::new(gin, tickets)?;
    let moved = block.shared::<u64>().slice(TICKET_BYTES / size_of::<u64>()..)?;
    for index in block.stride(batch.count) {
        moved.store(index, 0)?;
    }
    let Some(ticket) = request.take(gin, false)? else { return Ok(()) };
    let index = ticket.channel();
    let channel = Channel {
        gin: on_context_of(gin, index as u32)?,
        team,
        index,
        dropped: signals,
        filled: signals.at(1 + 2 * index),
        emptied: signals.at(2 + 2 * index),
        inboxes,
        outboxes,
        slot: batch.slot,
        least_share: batch.least_share,
    };
    let rounds = rounds.chunk(index, 2 * team.size())?;

    let mut unfinished = u32::MAX >> (TRANSFERS_PER_LAUNCH - batch.count);
    let mut idle_since = None;
    let mut idle_ns = 0u64;
    while unfinished != 0 {
        let mut has_moved = false;
        for transfer in 0..batch.count {
            keep_rolled();
            let envelope = select(&batch.envelopes, transfer);
            if unfinished >> transfer & 1 == 0 || unfinished & envelope.follows != 0 {
                continue;
            }
            let lane = Lane::new(team, envelope, rounds)?;
            // A turn is short while the block has been idle only briefly, as it often is in an exchange.
            let is_last_transfer = unfinished.is_power_of_two();
            #[allow(clippy::unnecessary_min_or_max, reason = "the limit is zero only on a GPU")]
            let turn_ns = idle_ns.div_ceil(4).min(LONGEST_TURN_NS);
            let wait_ns = if is_last_transfer { batch.timeout_ns } else { turn_ns };
            let must_succeed = is_last_transfer || idle_ns >= batch.timeout_ns;
            if !channel.has_slot(lane, wait_ns, must_succeed)? {
                continue;
            }
            let done = moved.load(transfer)? as usize;
            let buffer = select(&buffers.0, transfer);
            let (len, is_last) = channel.copy_slot(lane, envelope.signature, buffer, done)?;
            if block.member() == 0 {
                moved.store(transfer, (done + batch.slot) as u64)?;
                rounds.store(envelope.lane as usize, lane.round + 1)?;
            }
            block.sync()?;
            // On a GPU, this is another warp than the one that signals.
            if index == 0 && block.member() == block.size() - 1 {
                channel.report_dropped_message(lane);
            }
            if block.member() == 0 {
                channel.tell_peer(lane, len)?;
            }
            unfinished &= !(u32::from(is_last) << transfer);
            has_moved = true;
            (idle_since, idle_ns) = (None, 0);
        }
        if !has_moved {
            let now = block.broadcast(gin.now_ns(), 0)?;
            idle_ns = now.saturating_sub(*idle_since.get_or_insert(now));
        }
    }
    block.sync()?;
    ticket.finish(gin, None);
    Ok(())
}

/// `values[index]`, by a chain of selections. To index a kernel's parameter, a GPU would first copy all of it to
/// each thread's local memory.
#[inline(always)]
fn select<T: Copy>(values: &[T; TRANSFERS_PER_LAUNCH], index: usize) -> T {
    if !cfg!(target_arch = "nvptx64") {
        return values[index % TRANSFERS_PER_LAUNCH];
    }
    let bit = opaque(1 << index) as u32;
    let mut selected = values[0];
    macro_rules! consider {
        ($($place:literal)+) => {$(
            let value = values[$place];
            selected = core::hint::select_unpredictable(bit >> $place & 1 != 0, value, selected);
        )+};
    }
    consider!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    selected
}

/// This rank's end of a lane.
#[derive(Clone, Copy)]
struct Lane {
    member: usize,
    /// That member's world rank.
    peer: usize,
    sends: bool,
    /// The slots that this end has moved.
    round: u64,
}

impl Lane {
    #[inline(always)]
    fn new(team: Team, envelope: Envelope, rounds: Buffer<u64>) -> Result<Self, Fatal> {
        let member = envelope.lane as usize / 2;
        let round = rounds.load(envelope.lane as usize)?;
        Ok(Self { member, peer: team.world_rank(member)?, sends: envelope.lane % 2 == 1, round })
    }
}

/// One block's lanes to and from the same channel on every member.
struct Channel {
    gin: Gin,
    team: Team,
    index: usize,
    /// The first channel signals and checks this for all of them.
    dropped: Signal,
    filled: Signal,
    emptied: Signal,
    inboxes: Window<u8>,
    outboxes: Window<u8>,
    slot: usize,
    least_share: usize,
}

impl Channel {
    #[inline(always)]
    fn mailbox(
        &self,
        mailboxes: Window<u8>,
        member: usize,
        round: u64,
    ) -> Result<Window<u8>, Fatal> {
        let first = (self.index * self.team.size() + member) * SLOTS_PER_LANE;
        Ok(mailboxes.chunk(first + round as usize % SLOTS_PER_LANE, HEADER_BYTES + self.slot)?)
    }

    /// The place, on the receiver, of the lane's next slot.
    #[inline(always)]
    fn inbox(&self, lane: Lane) -> Result<Window<u8>, Fatal> {
        self.mailbox(
            self.inboxes,
            if lane.sends { self.team.rank() } else { lane.member },
            lane.round,
        )
    }

    /// The source of a put. It is free again once the receiver has emptied that slot.
    #[inline(always)]
    fn outbox(&self, lane: Lane) -> Result<Window<u8>, Fatal> {
        self.mailbox(self.outboxes, lane.member, lane.round)
    }

    /// The whole block calls this. Returns whether the lane's next slot becomes free, in a send, or else full,
    /// within `wait_ns`. If it `must_succeed`, a timeout is a fault.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn has_slot(&self, lane: Lane, wait_ns: u64, must_succeed: bool) -> Result<bool, Fatal> {
        let gin = self.gin;
        let (signal, count) = match lane.sends {
            true => (self.emptied, (lane.round + 1).saturating_sub(SLOTS_PER_LANE as u64)),
            false => (self.filled, lane.round + 1),
        };
        let wait = {
            #[inline(always)]
            |gin: Gin| gin.wait_from(gin.block(), lane.peer, signal, count)
        };
        if wait_ns == 0 && !must_succeed {
            return Ok(gin.test(wait)?);
        }
        match wait(gin.with_timeout(Duration::from_nanos(wait_ns))) {
            Ok(()) => Ok(true),
            Err(fault) if fault.kind() == FaultKind::Timeout && !must_succeed => Ok(false),
            Err(fault) => Err(fault.into()),
        }
    }

    /// The whole block fills or empties the lane's next slot, which comes after `done` bytes of the channel's share.
    /// Returns the bytes in it, and whether it is the message's last.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn copy_slot(
        &self,
        lane: Lane,
        signature: u64,
        buffer: Buffer<u8>,
        done: usize,
    ) -> Result<(usize, bool), Fatal> {
        let block = self.gin.block();
        let inbox = self.inbox(lane)?;
        let expected = [buffer.len() as u64, signature];
        let mut header = expected;
        let mut mailbox = *inbox;
        if lane.sends {
            let view = self.team.view_or_empty(lane.member, inbox);
            mailbox = if view.is_empty() { *self.outbox(lane)? } else { view };
            if block.member() == 0 {
                mailbox.cast::<u64>()?.store_vector(0, header)?;
            }
        } else {
            header = mailbox.cast::<u64>()?.load_vector(0)?;
        }
        let len = header[0] as usize;
        let share_len =
            len.div_ceil(block.count()).max(self.least_share).next_multiple_of(LINE_BYTES);
        let share = Span::of_channel(self.index, share_len);
        let mut data = share.part(done, self.slot).of(buffer);
        if (header[0] != expected[0]) | (header[1] != expected[1]) {
            data = data.slice(..0)?;
            if block.member() == 0 && self.index == 0 && done == 0 {
                self.drop_message(lane, len, buffer.len())?;
            }
        }
        let slot = mailbox.slice(HEADER_BYTES..HEADER_BYTES + data.len())?;
        let [to, from] = if lane.sends { [slot, data] } else { [data, slot] };
        block.copy(to, from)?;
        Ok((data.len(), done + self.slot >= share.within(len).len()))
    }

    /// One thread reports that a message of `len` bytes differs from its receive, and tells the sender.
    #[inline(always)]
    fn drop_message(&self, lane: Lane, len: usize, expected_len: usize) -> Result<(), Fatal> {
        let text = match len == expected_len {
            true => "rank {} sent {} bytes with another type or tag than this rank's receive has",
            false => "rank {} sent {} bytes, but this rank's receive is for {}",
        };
        self.gin.report(MISMATCH, text, [lane.peer, len, expected_len]);
        if lane.member != self.team.rank() {
            self.gin.best_effort().signal(self.gin.thread(), lane.peer, self.dropped)?;
        }
        Ok(())
    }

    /// One thread reports a message of this rank's that the other member has dropped, if there is a new one.
    #[inline(always)]
    fn report_dropped_message(&self, lane: Lane) {
        let is_dropped = self.gin.test(
            #[inline(always)]
            |gin| gin.wait_next_from(gin.thread(), lane.peer, self.dropped),
        );
        // The test fails if the member has left, which it may do after its last send.
        if is_dropped.unwrap_or(false) {
            let text = "rank {} dropped a message from this rank, because its receive had another count, type or tag";
            self.gin.report(MISMATCH, text, [lane.peer]);
        }
    }

    /// One thread tells the other member that the block has filled the slot with `len` bytes, or has emptied it.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn tell_peer(&self, lane: Lane, len: usize) -> Result<(), Fatal> {
        let inbox = self.inbox(lane)?;
        // What was stored through a view is there already, and needs only the signal.
        let needs_put = lane.sends && self.team.view_or_empty(lane.member, inbox).is_empty();
        let from = if needs_put {
            self.outbox(lane)?.slice(..HEADER_BYTES + len)?
        } else {
            inbox.slice(..0)?
        };
        // A sender does not wait for its last slots to be emptied, and may have left the job.
        let (gin, signal) = match lane.sends {
            true => (self.gin, self.filled),
            false => (self.gin.best_effort(), self.emptied),
        };
        Ok(gin.put_signal(gin.thread(), lane.peer, inbox.slice(..from.len())?, from, signal)?)
    }
}
