//! All-to-all-v, whose counts only the device knows.
//!
//! The first round carries the counts in its headers, along with the first slots of data. So a
//! short call takes only that round.

use crate::error;
use crate::slot_channel::{PlanState, STOP, SlotChannel};
use crate::spans::{LINE_BYTES, Span, copy_each};
use bytemuck::{Pod, Zeroable};
use gin_device::collective::CallLabel;
use gin_device::prelude::*;

/// What a member whose counts are bad sends in place of a count.
const REFUSED: u64 = u64::MAX;

/// The parameters of a call of [`all_to_all_v()`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct VariableCall {
    /// The size of an element.
    pub element_bytes: usize,
    /// The most bytes that a block sends to a member in a round.
    pub slot: usize,
    /// The fewest bytes of a piece that a channel takes. A short piece uses fewer channels. It fits
    /// in a slot.
    pub least_share: usize,
    /// The call's hash, for the check that all members make the same call.
    pub label: CallLabel,
}

impl VariableCall {
    /// The shared memory that a block needs in a team of `size`.
    pub fn shared_bytes(size: usize) -> usize {
        4 * size * size_of::<u64>() + crate::tickets::TICKET_BYTES
    }

    /// The share that `channel_index` has of a piece of `len` bytes.
    #[inline(always)]
    fn share(self, gin: Gin, channel_index: usize, len: usize) -> Span {
        let even = len.div_ceil(gin.block().count()).next_multiple_of(LINE_BYTES);
        Span::of_channel(channel_index, even.max(self.least_share))
    }
}

/// A buffer that holds a piece for each member, one after another.
#[derive(Clone, Copy)]
struct PackedPieces {
    bytes: Buffer<u8>,
    /// In shared memory: each member's count, and then where its piece starts.
    counts: Buffer<u64>,
    starts: Buffer<u64>,
}

impl PackedPieces {
    /// Fills in the counts and the starts. Returns the sum of the counts, which saturates, and the
    /// greatest count.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn lay_out(
        self,
        block: Block,
        count_of: impl Fn(usize) -> Result<u64, Fatal>,
    ) -> Result<[u64; 2], Fatal> {
        for member in block.stride(self.counts.len()) {
            self.counts.store(member, count_of(member)?)?;
        }
        block.sync()?;
        let mut total = 0u64;
        let mut greatest = 0;
        if block.member() == 0 {
            for member in 0..self.counts.len() {
                let count = self.counts.load(member)?;
                self.starts.store(member, total)?;
                total = total.saturating_add(count);
                greatest = count.max(greatest);
            }
        }
        Ok(block.broadcast([total, greatest], 0)?)
    }

    /// What this block moves of `member`'s piece in the round after `done` bytes of its share.
    #[inline(always)]
    fn part(
        self,
        gin: Gin,
        channel_index: usize,
        call: VariableCall,
        member: usize,
        done: usize,
    ) -> Result<Buffer<u8>, Fatal> {
        let start = self.starts.load(member)? as usize * call.element_bytes;
        let len = self.counts.load(member)? as usize * call.element_bytes;
        Ok(call
            .share(gin, channel_index, len)
            .part(done, call.slot)
            .of(Span { start, len }.of(self.bytes)))
    }
}

/// Sends the next `from_counts[m]` elements of `from` to each member `m`. Packs what arrives into
/// `to`, in the members' order, and stores its counts in `to_counts`.
///
/// A block needs [`VariableCall::shared_bytes`].
#[kernel(max_threads = 256)]
pub fn all_to_all_v(
    gin: Gin,
    team: Team,
    signals: Signal,
    scratch: Window<u8>,
    tickets: Buffer<u64>,
    stall_record: Buffer<u64>,
    call: VariableCall,
    to: Buffer<u8>,
    to_counts: Buffer<u64>,
    from: Buffer<u8>,
    from_counts: Buffer<u64>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let me = team.rank();
    let state = PlanState { signals, scratch, tickets, stall_record };
    let Some(mut channel) = SlotChannel::open(gin, team, state, call.slot, call.label)? else {
        return Ok(());
    };
    let channel_index = channel.index;
    let table = |index| block.shared::<u64>().chunk(index, team.size());
    let from = PackedPieces { bytes: from, counts: table(0)?, starts: table(1)? };
    let to = PackedPieces { bytes: to, counts: table(2)?, starts: table(3)? };

    let [total, greatest] = from.lay_out(block, |member| Ok(from_counts.load(member)?))?;
    let source_len = (from.bytes.len() / call.element_bytes) as u64;
    let are_counts_valid = total <= source_len;
    if !are_counts_valid && block.member() == 0 {
        let text =
            "the counts of an all-to-all-v add up to {} or more, but its source has {} elements";
        gin.report(
            error::BAD_COUNTS,
            text,
            [total.min(i64::MAX as u64) as usize, source_len as usize],
        );
    }
    let sent = |member, done| match are_counts_valid {
        true => from.part(gin, channel_index, call, member, done),
        false => Ok(from.bytes.slice(..0)?),
    };
    let count_for = |member| if are_counts_valid { from.counts.load(member) } else { Ok(REFUSED) };
    let vote = if are_counts_valid { greatest } else { STOP };

    let mut done = 0;
    let mut has_room = false;
    loop {
        copy_each(gin, team, call.slot, |member| {
            let part = sent(member, done)?;
            Ok([if member == me { part } else { channel.outgoing(member)? }, part])
        })?;
        let longest =
            channel.exchange(vote, |member| Ok((sent(member, done)?.len(), count_for(member)?)))?;
        let Some(longest) = longest else {
            report_refusals(&channel)?;
            break;
        };
        if done == 0 {
            // A rank with no room still sends, and keeps step with the others.
            has_room = read_counts(&channel, call, to, to_counts)?;
        }
        if has_room {
            copy_each(gin, team, call.slot, |member| {
                let part = to.part(gin, channel_index, call, member, done)?;
                let source =
                    if member == me { sent(me, done)? } else { channel.incoming(member)? };
                Ok([part, source])
            })?;
        }
        done += call.slot;
        if done >= call.share(gin, channel_index, longest as usize * call.element_bytes).len {
            break;
        }
    }
    channel.close()
}

/// Reads the counts from the first round's headers. Returns whether `to` has room for them.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn read_counts(
    channel: &SlotChannel,
    call: VariableCall,
    to: PackedPieces,
    to_counts: Buffer<u64>,
) -> Result<bool, Fatal> {
    let gin = channel.gin;
    let block = channel.gin.block();
    let [total, _] = to.lay_out(block, |member| {
        let count = channel.extra_from(member)?;
        if channel.index == 0 {
            to_counts.store(member, count)?;
        }
        Ok(count)
    })?;
    let room = (to.bytes.len() / call.element_bytes) as u64;
    if total > room && block.member() == 0 {
        let text = "an all-to-all-v sends {} elements to this rank, but its destination has {}";
        gin.report(error::NO_ROOM, text, [total as usize, room as usize]);
    }
    Ok(total <= room)
}

/// Reports the members whose counts were bad.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn report_refusals(channel: &SlotChannel) -> Result<(), Fatal> {
    let SlotChannel { gin, team, .. } = *channel;
    for member in gin.block().stride(team.size()) {
        if channel.extra_from(member)? == REFUSED {
            let text =
                "the counts of an all-to-all-v on rank {} add up to more than its source has";
            gin.report(error::BAD_COUNTS, text, [team.world_rank(member)?]);
        }
    }
    Ok(())
}
