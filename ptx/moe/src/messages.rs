//! The signals and waits between members. A block makes them with a thread for each member.

use crate::launch::flag;
use crate::leader::PATIENCE;
use crate::plan::{Area, DIRECT, KernelPlan, NONE, Peer, rarely_reached};

use gin_device::collective::{Needs, opaque};
use gin_device::prelude::*;

/// The messages between members. Each is a signal, and some have a put before it.
pub mod message {
    /// In prefill or an ordered plan, to all members: how many tokens their experts will get. It also shows that the
    /// sender has finished the last round.
    pub const COUNTS: u8 = 0;
    /// To the members that write to this rank: its rows and its inboxes are free.
    pub const READY: u8 = 1;
    /// To direct members and forwarders: the tokens have been sent. Forwarders also get the tokens'
    /// ids.
    pub const SENT: u8 = 2;
    /// In prefill, to direct members: the tokens that the sender forwards have been delivered too.
    pub const FORWARDING_DONE: u8 = 3;
    /// To direct members: the sender's outputs can be read, or have been pushed. In prefill it also goes to forwarders,
    /// with the weights.
    pub const OUTPUTS_READY: u8 = 4;
    /// From forwarders: the outputs or their sums have been sent back. It says which choices they
    /// cover.
    pub const RETURNED: u8 = 5;
    /// To all, in the first call after the host has masked a rank or set an expert map. The signal's amount is a
    /// hash of both, so of two members that differ, one waits here and the other then waits for it.
    pub const MASKS: u8 = 6;
    /// The number of messages, each of which has a signal.
    pub const ALL: usize = 7;
}

/// What a wait for a message waits for.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    /// This much more on its signal. Only one block of a launch may wait in this way.
    More(u32),
    /// This total on its signal, which any number of blocks may wait for. A follower gives up after
    /// `PATIENCE`, and raises its flag `GAVE_UP`.
    Total { count: u64, is_follower: bool },
}

impl KernelPlan {
    /// The handle of a kernel that signals and waits.
    #[inline(always)]
    pub(crate) fn signalling(gin: Gin, masks_failures: bool) -> Gin {
        if masks_failures { gin.carrying_on().best_effort() } else { gin }
    }

    /// The block sends `message`, whose signal adds `amount`, to each member that gets it from this rank.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn send(&self, message: u8, amount: u32) -> Result<(), Fatal> {
        let thread = self.gin.thread();
        let signal = self.signals.at(message.into());
        for member in self.members_of_thread() {
            let peer = self.peer(member)?;
            let is_direct = peer.forwarder == DIRECT;
            let is_sent =
                self.is_sent_between(message, is_direct, peer.link != NONE, peer.its_inbox != NONE);
            if member == self.shape.member || peer.is_masked != 0 || !is_sent {
                continue;
            }
            let gin = self.context_for(peer.rank)?;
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

    /// The block waits for `message` from each member that sends it here, and ends with a barrier. If
    /// the plan masks failures, it masks the members that fail meanwhile.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn wait(&self, message: u8, wait: Wait) -> Result<(), Fatal> {
        let gin = self.gin;
        let signal = self.signals.at(message.into());
        for member in self.members_of_thread() {
            let peer = self.peer(member)?;
            let is_direct = peer.forwarder == DIRECT;
            let is_sent =
                self.is_sent_between(message, is_direct, peer.its_inbox != NONE, peer.link != NONE);
            if member == self.shape.member || peer.is_masked != 0 || !is_sent {
                continue;
            }
            let rank = peer.rank as usize;
            // The first try has none of the code that shows a stall to the host.
            let mut outcome = wait.for_rank(gin.with_timeout(PATIENCE), rank, signal);
            if outcome.as_ref().is_err_and(|fault| fault.kind() == FaultKind::Timeout) {
                rarely_reached();
                if let Wait::Total { is_follower: true, .. } = wait {
                    self.raise_flag(flag::GAVE_UP)?;
                    break;
                }
                outcome = self.call()?.wait(
                    gin,
                    (rank, Needs::ThisCall),
                    true,
                    #[inline(always)]
                    |gin| wait.for_rank(gin, rank, signal),
                );
            }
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

    /// The block sends `message` and waits for it.
    #[inline(always)]
    pub(crate) fn exchange(&self, message: u8, amount: u32) -> Result<(), Fatal> {
        self.send(message, amount)?;
        self.wait(message, Wait::More(amount))
    }

    /// The block masks the members that are known to have failed.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn mask_failed(&self) -> Result<(), Fatal> {
        for member in self.members_of_thread() {
            let peer = self.peer(member)?;
            if member != self.shape.member
                && peer.is_masked == 0
                && self.gin.has_failed(peer.rank as usize)
            {
                self.mask(member)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn mask(&self, member: usize) -> Result<(), Fatal> {
        rarely_reached();
        // Loading the entry again is cheaper than the registers that would hold it during a wait.
        let member = opaque(member as u64) as usize;
        let peer = self.peers.load(member)?;
        self.peers.store(member, Peer { is_masked: 1, ..peer })?;
        // In prefill, its tokens may have reached a forwarder although its counts have not arrived
        // here. They have no room then, so the forwarder must not pass them on.
        let cursors = self.area::<u64>(self.shape.cursors)?;
        let word = self.shape.first_refusal + member;
        cursors.atomic(word, Scope::System)?.store(1, Ordering::Relaxed);
        self.note_masked()
    }

    /// Whether a member sends `message` to a receiver that is direct, is its forwarder, or is one
    /// that it forwards for.
    #[inline(always)]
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
    #[inline(always)]
    fn payload(&self, message: u8, member: usize, peer: Peer) -> Result<[Window<u8>; 2], Fatal> {
        let shape = &self.shape;
        let choices = self.shape.choices();
        let (from, part, to, place, len): (Area, _, Area, _, _) = match message {
            message::COUNTS => {
                let [from, to] = self.counts(shape.member, member, self.round()? as usize)?;
                return Ok([from.cast()?, to.cast()?]);
            }
            _ if peer.forwarder == DIRECT => Default::default(),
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

impl Wait {
    #[inline(always)]
    fn for_rank(self, gin: Gin, rank: usize, signal: Signal) -> Result<(), Fault> {
        match self {
            Self::More(amount) => gin.wait_more_from(gin.thread(), rank, signal, amount.into()),
            Self::Total { count, .. } => gin.wait_from(gin.thread(), rank, signal, count),
        }
    }
}
