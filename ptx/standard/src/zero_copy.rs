//! The fastest way for a long call: one pass straight between the members' own windows, with no
//! mailboxes.

use crate::call::{Call, Hop};
use crate::error;
use crate::reduce::VECTOR_BYTES;
use crate::slot_channel::SlotChannel;
use crate::spans::{Span, copy_each};
use gin_device::prelude::*;

/// Runs the call if every member maps all the others' windows. Returns false if some do not, and
/// the call must go through slots. All members get the same answer.
///
/// The call is one hop of copies, or a reduction of whole vectors.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn try_between_windows(
    channel: &mut SlotChannel,
    call: &Call,
    to: Window<u8>,
    from: Window<u8>,
) -> Result<bool, Fatal> {
    let gin = channel.gin;
    let team = channel.team;
    let block = channel.gin.block();
    let mut is_unmapped = 0;
    for member in block.stride(team.size()) {
        let peer = team.world_rank(member)?;
        let view_of = |window: Window<u8>| gin.peer_view(peer, window.slice(..0)?);
        is_unmapped |= u64::from(view_of(to)?.is_none() || view_of(from)?.is_none());
    }
    // After this, every member's source is ready and its destination is free.
    match channel.exchange(block.max(is_unmapped)?, |_| Ok((0, 0)))? {
        Some(0) => move_share(channel, call, to, from)?,
        Some(_) => return Ok(false),
        None => return Ok(true),
    }
    // And after this, no member still uses this rank's.
    channel.exchange(0, |_| Ok((0, 0)))?;
    Ok(true)
}

/// Copies or reduces this channel's share, with loads and stores to the other members' windows.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn move_share(
    channel: &SlotChannel,
    call: &Call,
    to: Window<u8>,
    from: Window<u8>,
) -> Result<(), Fatal> {
    let SlotChannel { gin, team, index, .. } = *channel;
    let Hop { sent, received, reduction } = call.first;
    let me = team.rank();
    let size = team.size();
    let share = Span::of_channel(index, call.share);
    let view = |member, window: Window<u8>, bytes: Span| -> Result<_, Fatal> {
        let view =
            gin.peer_view(team.world_rank(member)?, window.slice(bytes.within(window.len()))?)?;
        Ok(view.ok_or_else(|| Fault::custom(error::UNMAPPED_WINDOW))?)
    };
    let own_place = received.locate(me, size, share);
    if !reduction.is_some() {
        return copy_each(gin, team, share.len, |member| {
            Ok([view(member, to, own_place)?, sent.locate(member, size, share).of(*from)])
        });
    }
    let mine = sent.locate(me, size, share);
    let source = |member| view(member, from, mine);
    // Storing the results on every member saves the second hop.
    let destination = |turn| {
        let member = if me + turn < size { me + turn } else { me + turn - size };
        view(member, to, own_place)
    };
    let len = mine.len / VECTOR_BYTES;
    let destinations = if call.hops == 2 { size } else { 1 };
    reduction.apply(gin.block(), len, (size, source), (destinations, destination))
}
