//! The signals and waits between members. A block makes them with a thread for each member.

use crate::plan::{Area, DIRECT, KernelPlan, NONE, Peer};
use crate::shares::PATIENCE;
use crate::state::{FIRST_NOTICE, NOTICES};
use gin_device::Atomic;
use gin_device::collective::{Needs, opaque, rarely_reached};
use gin_device::prelude::*;

/// The messages between members. Each is a signal, and some have a put before it. But between direct
/// members, those from `COUNTS` to `OUTPUTS_READY` are *notices*: packets whose flag names the call.
pub mod message {
    /// To all, in the first call after the host has masked a rank or set an expert map. The signal's amount is a
    /// hash of both, so of two members that differ, one waits here and the other then waits for it.
    pub const MASKS: u8 = 0;
    /// In an ordered plan, to all members: how many tokens their experts will get. It also shows that the
    /// sender has finished the last round.
    pub const COUNTS: u8 = 1;
    /// To the members that write to this rank: its rows and its inboxes are free.
    pub const READY: u8 = 2;
    /// To direct members and forwarders: the tokens have been sent. Forwarders also get the tokens'
    /// ids.
    pub const SENT: u8 = 3;
    /// In prefill, to direct members: the tokens that the sender forwards have been delivered too.
    pub const FORWARDING_DONE: u8 = 4;
    /// To direct members: the sender's outputs can be read, or have been pushed. The notice says where they
    /// are. In prefill it also goes to forwarders, with the weights.
    pub const OUTPUTS_READY: u8 = 5;
    /// From forwarders: the outputs or their sums have been sent back. It says which choices they
    /// cover.
    pub const RETURNED: u8 = 6;
    /// The number of messages, each of which has a signal.
    pub const ALL: usize = 7;
}

#[inline(always)]
fn is_notice(message: u8, peer: Peer) -> bool {
    peer.forwarder == DIRECT && usize::from(message.wrapping_sub(message::COUNTS)) < NOTICES
}

impl KernelPlan {
    /// The word of the state that holds the notice `message` from `member`.
    #[inline(always)]
    fn notice_word(&self, message: u8, member: usize) -> usize {
        let line = u32::from(message - message::COUNTS);
        (FIRST_NOTICE as u32 + line * self.shape.members as u32 + member as u32) as usize
    }

    /// The block sends `message` to each member that gets it from this rank. As a signal it adds `amount`,
    /// and as a notice it carries `data`. It covers all that the block has seen, and its first thread fences.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn send(&self, message: u8, amount: u32, data: u32) -> Result<(), Fatal> {
        let thread = self.gin.thread();
        let signal = self.signals.at(message.into());
        for member in self.members_of_thread() {
            let peer = self.peer(member)?;
            let notice =
                if is_notice(message, peer) { self.notice_for(message, peer)? } else { None };
            // Partner: the acquire that ends the member's `wait`.
            let gin = self.context_for(peer.rank)?.release(thread)?;
            if let Some(word) = notice {
                word.store(self.notice_with(data)?, Ordering::Relaxed);
            }
            if is_notice(message, peer) {
                continue;
            }
            let is_direct = peer.forwarder == DIRECT;
            let is_sent =
                self.is_sent_between(message, is_direct, peer.link != NONE, peer.its_inbox != NONE);
            if member == self.shape.member || peer.is_masked != 0 || !is_sent {
                continue;
            }
            let rank = peer.rank as usize;
            if self.has_network {
                let [from, to] = self.payload(message, member, peer)?;
                if !from.is_empty() {
                    gin.put_signal(thread, rank, to, from, signal)?;
                    continue;
                }
            }
            gin.signal(thread, rank, signal.by(amount.into()))?;
        }
        Ok(())
    }

    /// The word for this rank's notice on a direct `peer`, which may be this rank, unless that is masked.
    #[inline(always)]
    pub(crate) fn notice_for(&self, message: u8, peer: Peer) -> Result<Option<Atomic<u64>>, Fatal> {
        let its_state = self.view(peer.rank, self.state)?;
        let word = its_state.atomic(self.notice_word(message, self.shape.member), Scope::System)?;
        Ok((peer.is_masked == 0).then_some(word))
    }

    /// The bits of this call's notice with that `data`.
    #[inline(always)]
    pub(crate) fn notice_with(&self, data: u32) -> Result<u64, Fatal> {
        Ok(bytemuck::cast(Packet::new(data, self.call()?.flag())))
    }

    /// The block waits for `message` from each member that sends it here, and ends with a barrier. A signal
    /// must add `amount`. If the plan masks failures, it masks the members that fail meanwhile.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn wait(&self, message: u8, amount: u32) -> Result<(), Fatal> {
        let gin = self.gin;
        let signal = self.signals.at(message.into());
        // Other threads may still be sending, and must not see an entry change.
        if self.shape.masks_failures != 0 {
            gin.block().sync()?;
        }
        for member in self.share_from_end(self.shape.members) {
            let peer = self.peer(member)?;
            let is_direct = peer.forwarder == DIRECT;
            let is_sent =
                self.is_sent_between(message, is_direct, peer.its_inbox != NONE, peer.link != NONE);
            if member == self.shape.member || peer.is_masked != 0 || !is_sent {
                continue;
            }
            let is_notice = is_notice(message, peer);
            // This first try has none of the code that shows a stall to the host.
            if is_notice && self.try_for_notice(message, member)?.is_some() {
                continue;
            }
            rarely_reached();
            let rank = peer.rank as usize;
            let call = self.call()?;
            let outcome = call.wait(
                gin,
                (rank, Needs::ThisCall),
                true,
                #[inline(always)]
                |gin| {
                    if !is_notice {
                        return gin.wait_more_from(gin.thread(), rank, signal, amount.into());
                    }
                    let word = self.notice_word(message, member);
                    gin.wait_packet(rank, self.state.cast()?, word, call.flag())?;
                    // Partner: the release in `send`.
                    self.state.atomic(word, Scope::System)?.load(Ordering::Acquire);
                    Ok(())
                },
            );
            match outcome {
                Err(_) if self.shape.masks_failures != 0 && gin.has_failed(rank) => {
                    self.mask(member)?
                }
                outcome => outcome?,
            }
        }
        gin.help_waiting_threads();
        Ok(gin.block().sync()?)
    }

    /// The calling thread waits for the notice of `member` for at most `PATIENCE`, and returns its data.
    #[inline(always)]
    pub(crate) fn try_for_notice(&self, message: u8, member: usize) -> Result<Option<u32>, Fatal> {
        let word = self.state.atomic(self.notice_word(message, member), Scope::System)?;
        let flag = self.call()?.flag();
        // Partner: the release in `send`, or the end of the member's earlier kernels.
        let poll = || bytemuck::cast::<u64, Packet>(word.load(Ordering::Acquire));
        let notice = self.gin.poll_at_most(PATIENCE, poll, |notice| notice.flag() == flag)?;
        Ok(notice.map(Packet::data))
    }

    /// The data of the notice of `member`, which has come.
    #[inline(always)]
    pub(crate) fn notice_data(&self, message: u8, member: usize) -> Result<u32, Fatal> {
        let word = self.state.atomic(self.notice_word(message, member), Scope::System)?;
        Ok(bytemuck::cast::<u64, Packet>(word.load(Ordering::Relaxed)).data())
    }

    /// The block sends `message`, and waits for the same.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn exchange(&self, message: u8, amount: u32) -> Result<(), Fatal> {
        self.send(message, amount, 0)?;
        self.wait(message, amount)
    }

    /// In the first call after the host has changed its tables, the block compares them with the members'.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn compare_masks(&self) -> Result<(), Fatal> {
        let hash = self.masks_to_compare()?;
        if hash == 0 {
            return Ok(());
        }
        rarely_reached();
        self.exchange(message::MASKS, hash)
    }

    /// If the plan masks failures, the block masks the members that are known to have failed.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn mask_failed(&self) -> Result<(), Fatal> {
        if self.shape.masks_failures == 0 {
            return Ok(());
        }
        for member in self.members_of_thread() {
            let peer = self.peer(member)?;
            if member != self.shape.member
                && peer.is_masked == 0
                && self.gin.has_failed(peer.rank as usize)
            {
                self.mask(member)?;
            }
        }
        Ok(self.gin.block().sync()?)
    }

    #[inline(always)]
    fn mask(&self, member: usize) -> Result<(), Fatal> {
        rarely_reached();
        // Loading the entry again is cheaper than the registers that would hold it during a wait.
        let member = opaque(member as u64) as usize;
        let peer = self.peers.load(member)?;
        self.peers.store(member, Peer { is_masked: 1, ..peer })?;
        self.note_masked()
    }

    /// Whether a member sends `message` to a receiver that is direct, is its forwarder, or is one
    /// that it forwards for.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn is_sent_between(
        &self,
        message: u8,
        is_direct: bool,
        to_forwarder: bool,
        from_forwarder: bool,
    ) -> bool {
        let is_prefill = self.shape.is_prefill != 0;
        match message {
            message::COUNTS | message::MASKS => true,
            message::READY => is_direct || from_forwarder && !is_prefill,
            message::SENT => is_direct || to_forwarder,
            message::FORWARDING_DONE => is_direct,
            message::OUTPUTS_READY => is_direct || to_forwarder && is_prefill,
            _ => from_forwarder,
        }
    }

    /// The source and the destination of what goes with `message`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn payload(&self, message: u8, member: usize, peer: Peer) -> Result<[Window<u8>; 2], Fatal> {
        let shape = &self.shape;
        let choices = self.shape.choices();
        let (from, part, to, place, len): (Area, _, Area, _, _) = match message {
            _ if peer.forwarder == DIRECT => Default::default(),
            message::COUNTS => {
                let [from, to] = self.list_put(member, self.round()? as usize)?;
                return Ok([from.cast()?, to.cast()?]);
            }
            message::SENT => (shape.ids_out, 0, shape.ids_in, peer.inbox, 4 * choices),
            message::OUTPUTS_READY => {
                (shape.weights_out, 0, shape.weights_in, peer.inbox, 4 * choices)
            }
            message::RETURNED => {
                (shape.served_out, peer.its_inbox, shape.served_in, peer.its_link, choices)
            }
            _ => Default::default(),
        };
        Ok([
            self.area(from)?.chunk(part as usize, len)?,
            self.area(to)?.chunk(place as usize, len)?,
        ])
    }
}
