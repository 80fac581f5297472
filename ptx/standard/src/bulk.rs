//! The algorithm for bandwidth. In each round, a block copies one slot of data to each member and
//! signals it.

use crate::call::{Call, Hop};
use crate::reduce::{Reduction, VECTOR_BYTES};
use crate::reduce_buffers::reduce_buffers;
use crate::slot_channel::{PlanState, SlotChannel};
use crate::spans::{Span, copy_each};
use gin_device::prelude::*;

macro_rules! entry {
    ($name:ident, is_direct: $is_direct:literal) => {
        /// Runs a call of any length.
        #[kernel(max_threads = 256)]
        pub fn $name(
            gin: Gin,
            team: Team,
            signals: Signal,
            scratch: Window<u8>,
            tickets: Buffer<u64>,
            stall_record: Buffer<u64>,
            call: Call,
            to: Buffer<u8>,
            from: Buffer<u8>,
        ) -> Result<(), Fatal> {
            let gin = if $is_direct { gin.direct_only() } else { gin };
            let state = PlanState { signals, scratch, tickets, stall_record };
            let Some(mut channel) = SlotChannel::open(gin, team, state, call.slot, call.label)?
            else {
                return Ok(());
            };
            call_by_slots(&mut channel, &call, to, from)?;
            channel.close()
        }
    };
}

entry!(in_bulk, is_direct: false);
// The same kernel without the proxy's code, for a rank that maps every member's `scratch`.
entry!(in_direct_bulk, is_direct: true);

/// Moves the channel's share of the call through the mailboxes, one slot at a time.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn call_by_slots(
    channel: &mut SlotChannel,
    call: &Call,
    to: Buffer<u8>,
    from: Buffer<u8>,
) -> Result<(), Fatal> {
    let share = Span::of_channel(channel.index, call.share);
    let mut done = 0;
    while done < share.len {
        for index in 0..call.hops {
            let (hop, from) = if index == 0 { (call.first, from) } else { (call.second, to) };
            if !hop_by_slots(channel, hop, share.part(done, call.slot), to, from)? {
                return Ok(());
            }
        }
        done += call.slot;
    }
    Ok(())
}

/// Moves `span` of every piece in one round. Returns whether the call goes on.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn hop_by_slots(
    channel: &mut SlotChannel,
    hop: Hop,
    span: Span,
    to: Buffer<u8>,
    from: Buffer<u8>,
) -> Result<bool, Fatal> {
    let gin = channel.gin;
    let team = channel.team;
    let me = channel.team.rank();
    let sent = |member| hop.sent.locate(member, team.size(), span).of(from);
    let received = |member| hop.received.locate(member, team.size(), span).of(to);

    copy_each(gin, team, span.len, |member| match member == me {
        // This rank's own piece needs no slot.
        true if hop.reduction.is_some() => Ok([sent(me); 2]),
        true => Ok([received(me), sent(me)]),
        false => Ok([channel.outgoing(member)?, sent(member)]),
    })?;
    if channel.exchange(0, |member| Ok((sent(member).len(), 0)))?.is_none() {
        return Ok(false);
    }
    if hop.reduction.is_some() {
        reduce_slots(channel, hop.reduction, received(me), sent(me))?;
    } else {
        copy_each(gin, team, span.len, |member| {
            let to = received(member);
            Ok([to, if member == me { to } else { channel.incoming(member)? }])
        })?;
    }
    gin.block().sync()?; // The next hop may send what this one received.
    Ok(true)
}

/// Combines what the other members sent with this rank's `own`.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn reduce_slots(
    channel: &SlotChannel,
    reduction: Reduction,
    to: Buffer<u8>,
    own: Buffer<u8>,
) -> Result<(), Fatal> {
    let block = channel.gin.block();
    let team = channel.team;
    let spare = channel.incoming(team.rank())?;
    let len = to.len().div_ceil(VECTOR_BYTES);
    // The reduction works on whole, aligned vectors. Other data takes a detour through this rank's
    // own slot, which is otherwise unused.
    let is_ragged =
        !(to.as_ptr().addr() | own.as_ptr().addr() | to.len()).is_multiple_of(VECTOR_BYTES);
    if is_ragged {
        block.copy(spare.slice(..own.len())?, own)?;
    }
    let source = |member| match member == team.rank() && !is_ragged {
        true => Ok(own),
        false => channel.incoming(member),
    };
    let destination = |_| Ok(if is_ragged { spare } else { to });
    reduce_buffers::<4, 1>(reduction, block, len, (team.size(), source), (1, destination))?;
    if is_ragged {
        block.copy(to, spare.slice(..to.len())?)?;
    }
    Ok(())
}
