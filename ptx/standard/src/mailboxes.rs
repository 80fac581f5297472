//! The layout of the scratch window, in which each channel has mailboxes for each member.

use crate::error;
use bytemuck::Pod;
use gin_device::prelude::*;

/// For each member, a channel has an inbox and an outbox for even rounds, and the same for odd
/// ones.
pub const MAILBOXES_PER_MEMBER: usize = 4;

/// One channel's mailboxes.
#[derive(Clone, Copy)]
pub struct Mailboxes<T> {
    window: Window<T>,
    members: usize,
    len: usize,
}

impl<T: Pod> Mailboxes<T> {
    /// The mailboxes of `channel`, which have `len` elements each.
    #[inline(always)]
    pub fn new(channel: usize, team: Team, scratch: Window<T>, len: usize) -> Result<Self, Fatal> {
        let members = team.size();
        let window = scratch.chunk(channel, MAILBOXES_PER_MEMBER * members * len)?;
        Ok(Self { window, members, len })
    }

    /// The place, on any member, where `sender`'s data of `round` arrives.
    #[inline(always)]
    pub fn inbox(self, round: u32, sender: usize) -> Result<Window<T>, Fatal> {
        Ok(self.window.chunk(round as usize % 2 * self.members + sender, self.len)?)
    }

    /// The source of the put to a `receiver` that only the proxy reaches.
    #[inline(always)]
    pub fn outbox(self, round: u32, receiver: usize) -> Result<Window<T>, Fatal> {
        Ok(self.window.chunk((2 + round as usize % 2) * self.members + receiver, self.len)?)
    }
}

/// The block's last warp checks that this rank maps the `scratch` of the first 32 members.
///
/// That also brings the members' addresses into the L1 cache while the first warp waits for the
/// block's ticket, so that the first stores to them wait for one trip to the L2 cache less.
#[inline(always)]
pub fn check_mapped<T: Pod>(gin: Gin, team: Team, scratch: Window<T>) -> Result<(), Fatal> {
    let member = gin.block().size() - 1 - gin.block().member();
    if member < team.size().min(32) && member != team.rank() {
        let view = gin.peer_view(team.world_rank(member)?, scratch.slice(..0)?)?;
        view.ok_or_else(|| Fault::custom(error::UNMAPPED_WINDOW))?;
    }
    Ok(())
}
