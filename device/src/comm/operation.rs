//! One put, get or signal, and how a single thread sends it on the direct path or through the ring.

use super::signal::{Signal, SignalUpdate};
use crate::abi::{COUNTER_SHIFT, Descriptor, WindowId, flag, opcode};
use crate::arch;
use crate::call::{Argument, CallSite, GroupCall};
use crate::copy::{CopyGroup, store_value};
use crate::fault::{Fault, FaultKind};
use crate::gin::{Gin, NO_COUNTER};
use crate::memory::{Packet, Remote, Window, WindowRef};
use crate::observe::{self, AddTarget, Addition, KernelEvent, Transfer, WindowOffset};
use bytemuck::Pod;
use core::any::TypeId;

/// A put, get or signal with all its arguments.
///
/// Its kind and most of its options are constants where it is made, so the compiler removes the
/// branches on them.
#[derive(Clone, Copy)]
pub struct Operation {
    pub(super) peer: usize,
    /// `SIGNAL` if there is no data.
    pub(super) opcode: u8,
    pub(super) remote: WindowRef,
    pub(super) remote_offset: u64,
    pub(super) len: u64,
    local_window: WindowId,
    pub(super) local_address: u64,
    /// The local offset, or the value.
    operand: u64,
    /// Whether the value is a `Packet`.
    is_packet: bool,
    pub(super) update: Option<SignalUpdate>,
}

impl Operation {
    /// A signal with no data.
    #[inline(always)]
    pub(super) fn signal(peer: usize, update: SignalUpdate) -> Self {
        Self {
            peer,
            opcode: opcode::SIGNAL,
            remote: WindowRef::NONE,
            remote_offset: 0,
            len: 0,
            local_window: WindowId(0),
            local_address: 0,
            operand: 0,
            is_packet: false,
            update: Some(update),
        }
    }

    /// A put or a get of as many elements as `local` has.
    #[inline(always)]
    pub(super) fn copy<T: Pod>(
        opcode: u8,
        peer: usize,
        remote: Remote<T>,
        local: Window<T>,
    ) -> Self {
        Self {
            peer,
            opcode,
            remote: remote.window,
            // An empty range fits every copy of a window, however short.
            remote_offset: if local.is_empty() { 0 } else { remote.offset },
            len: (local.len() * size_of::<T>()) as u64,
            local_window: local.id(),
            local_address: local.as_ptr() as u64,
            operand: local.byte_offset(),
            is_packet: false,
            update: None,
        }
    }

    /// A put of `value` to the first element of `to`.
    #[inline(always)]
    pub(super) fn value<T: Pod>(peer: usize, to: Remote<T>, value: T) -> Self {
        const { assert!(size_of::<T>() <= 8, "put_value takes at most 8 bytes; use put") };
        let mut operand = 0u64;
        // SAFETY: a `T` fits in the word, and has no padding.
        unsafe { (&raw mut operand).cast::<T>().write_unaligned(value) };
        Self {
            peer,
            opcode: opcode::PUT_VALUE,
            remote: to.window,
            remote_offset: to.offset,
            len: size_of::<T>() as u64,
            local_window: WindowId(0),
            local_address: 0,
            operand,
            is_packet: TypeId::of::<T>() == TypeId::of::<Packet>(),
            update: None,
        }
    }

    /// The same operation, followed by a signal update.
    #[inline(always)]
    pub(super) fn then(self, update: impl Into<SignalUpdate>) -> Self {
        Self { update: Some(update.into()), ..self }
    }

    /// Adds the arguments that made it to `call`.
    pub(super) fn list_arguments<'a>(&self, call: &'a mut GroupCall) -> &'a mut GroupCall {
        call.with(Argument::Peer, self.peer as u64);
        let remote = WindowOffset { window: self.remote.id, offset: self.remote_offset };
        let local = WindowOffset { window: self.local_window, offset: self.operand };
        match self.opcode {
            opcode::SIGNAL => &mut *call,
            opcode::PUT_VALUE => call.to(remote).with(Argument::Value, self.operand),
            opcode::GET => call.to(local).from(remote).with(Argument::Bytes, self.len),
            opcode::PACKETS => call.to(remote).outbox(local).with(Argument::Bytes, self.len),
            _ => call.to(remote).from(local).with(Argument::Bytes, self.len),
        };
        if let Some(update) = self.update {
            call.with(Argument::SignalWindow, update.window.id.0.into())
                .with(Argument::Signal, if update.in_window { update.at / 8 } else { update.at })
                .with(Argument::Amount, update.amount)
                .with(Argument::Weak, update.weak.into());
        }
        call
    }

    /// Whether a `CopyGroup` copies its data on the direct path.
    #[inline(always)]
    pub(super) fn is_copy(&self) -> bool {
        matches!(self.opcode, opcode::PUT | opcode::GET)
    }

    #[inline(always)]
    fn puts_an_aligned_word(&self) -> bool {
        self.opcode == opcode::PUT
            && self.len == 8
            && (self.local_address | self.remote_offset).is_multiple_of(8)
    }

    /// The destination and the source, given where the remote range is.
    #[inline(always)]
    pub(super) fn ends(&self, remote_address: u64) -> [u64; 2] {
        let here = self.local_address;
        if self.opcode == opcode::GET { [here, remote_address] } else { [remote_address, here] }
    }

    /// Copies the caller's share of the data on the direct path.
    ///
    /// # Safety
    /// The operation has been checked, and `remote_address` is its direct address.
    #[inline(always)]
    pub(super) unsafe fn copy_by(&self, copy_group: CopyGroup, remote_address: u64) {
        let [to, from] = self.ends(remote_address);
        // SAFETY: the caller's contract.
        unsafe { copy_group.copy(to, from, self.len as usize) };
    }
}

impl SignalUpdate {
    /// Adds the amount to a direct peer's `word`. With `release`, whoever sees that also sees the caller's
    /// earlier accesses.
    ///
    /// # Safety
    /// `word` is the direct address of the checked signal or element.
    #[inline(always)]
    pub(super) unsafe fn add_directly(self, word: u64, release: bool) {
        // SAFETY: the caller's contract, and windows are aligned.
        unsafe {
            if release {
                // Partner: the acquire fence that ends the peer's wait.
                arch::add_global_release(word as _, self.amount);
            } else {
                arch::add_global(word as _, self.amount);
            }
        }
        observe::note(|| KernelEvent::Added(word));
    }
}

impl Gin {
    /// The end of the signals that `signal` must be one of.
    #[inline(always)]
    pub(super) fn end_of(&self, signal: Signal) -> usize {
        if signal.reserved_end != 0 { signal.reserved_end } else { self.signals() }
    }

    #[inline(always)]
    pub(super) fn check_signal(&self, site: CallSite, signal: Signal) -> Result<(), Fault> {
        let end = self.end_of(signal);
        if signal.index() < end {
            return Ok(());
        }
        let is_reserved = signal.reserved_end != 0;
        let details = [signal.index() as u64, end as u64, is_reserved.into()];
        Err(site.fault(FaultKind::BadSignal, details))
    }

    /// Adds the handle's options, which also affect a transfer, to `call`.
    pub(super) fn list_options<'a>(&self, call: &'a mut GroupCall) -> &'a mut GroupCall {
        call.with(Argument::Context, self.context.into())
            .with(Argument::Counter, self.counter.into())
    }

    /// Checks the peer's rank, the range in its copy of the window, and the signal.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn check(&self, site: CallSite, operation: &Operation) -> Result<(), Fault> {
        let &Operation { peer, remote, remote_offset, len, .. } = operation;
        self.check_rank(site, peer)?;
        remote.check(site, peer, remote_offset, len)?;
        match operation.update {
            Some(update) if update.in_window => update.window.check(site, peer, update.at, 8),
            Some(update) => self.check_signal(site, update.signal()),
            None => Ok(()),
        }
    }

    /// The address of a checked operation's remote range, or zero if a kernel cannot reach it
    /// directly.
    #[inline(always)]
    pub(super) fn locate(&self, operation: &Operation) -> u64 {
        match operation.opcode {
            opcode::SIGNAL => 0,
            _ => self.direct_address(operation.peer, operation.remote, operation.remote_offset),
        }
    }

    /// Reports a checked operation to the simulator.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn note_issue(&self, site: CallSite, operation: &Operation) {
        let &Operation { peer, opcode, remote, remote_offset, len, operand, .. } = operation;
        let transfer = || Transfer {
            opcode,
            remote: WindowOffset { window: remote.id, offset: remote_offset },
            local_address: Some(operation.local_address).filter(|&address| address != 0),
            len,
            value: operand,
            counter: (self.counter != NO_COUNTER).then_some(self.counter as usize),
        };
        let addition = |SignalUpdate { window, in_window, at, amount, weak, .. }| Addition {
            to: match in_window {
                true => AddTarget::Word(WindowOffset { window: window.id, offset: at }),
                false => AddTarget::Signal(at as usize),
            },
            amount,
            is_weak: weak,
        };
        observe::note(|| KernelEvent::Issues {
            peer,
            context: self.context,
            transfer: (opcode != opcode::SIGNAL).then(transfer),
            addition: operation.update.map(addition),
            at: site.line(),
        });
    }

    /// Sends a checked operation: it posts the descriptor or stores the value, counts the transfer
    /// and updates the signal. The caller has already finished the copy, if that was direct.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn send(
        &self,
        site: CallSite,
        operation: &Operation,
        remote_address: u64,
    ) -> Result<(), Fault> {
        let direct = self.reaches(operation.peer);
        let has_data = operation.opcode != opcode::SIGNAL;
        let attached = operation.update.filter(|update| has_data && update.fits_a_put());
        // Direct packets have been reported to the simulator one by one, and are only counted here.
        let shown = operation.opcode == opcode::PACKETS && remote_address != 0;
        self.note_issue(
            site,
            &Operation { len: if shown { 0 } else { operation.len }, ..*operation },
        );
        if has_data {
            // A value has no source, and the others are complete at once on a direct peer.
            let counts_here = direct || operation.opcode == opcode::PUT_VALUE;
            if remote_address == 0 {
                let descriptor = self.describe(operation, attached, direct, counts_here);
                self.post_to(site, descriptor, direct, self.released == 0)?;
            } else if operation.opcode == opcode::PUT_VALUE {
                // SAFETY: the range has been checked.
                unsafe { store_value(remote_address, operation.operand, operation.len) };
            }
            if counts_here {
                self.count_now(1);
            }
        }
        match operation.update {
            Some(update) if direct || attached.is_none() => {
                let fenced = !direct && (has_data || self.released != 0);
                self.send_update(site, operation.peer, update, has_data, fenced)
            }
            _ => Ok(()),
        }
    }

    /// The descriptor of a transfer that goes through the proxy. `attached` is the signal update
    /// that travels in it.
    #[inline(always)]
    fn describe(
        &self,
        operation: &Operation,
        attached: Option<SignalUpdate>,
        direct: bool,
        counts_here: bool,
    ) -> Descriptor {
        let mut descriptor = Descriptor {
            opcode: operation.opcode,
            flags: if operation.is_packet { flag::PACKET } else { 0 },
            peer: operation.peer as u32,
            remote_window: operation.remote.id,
            remote_offset: operation.remote_offset,
            local_window: operation.local_window,
            operand: operation.operand,
            len: operation.len,
            ..Descriptor::default()
        };
        if let Some(update) = attached {
            descriptor.signal = update.at as u32;
            descriptor.amount = if direct { 0 } else { update.amount as u32 };
            descriptor.flags |= if update.weak { flag::WEAK } else { 0 };
        }
        if self.counter != NO_COUNTER && !counts_here {
            descriptor.operand |= u64::from(self.counter) << COUNTER_SHIFT;
            descriptor.flags |= flag::COUNTED;
        } else if self.view.uses_inbox != 0 && operation.puts_an_aligned_word() {
            // In the descriptor, the word spares the proxy a trip through the inbox to fetch it.
            descriptor.opcode = opcode::PUT_VALUE;
            // SAFETY: the source has been checked, and is an aligned word.
            descriptor.operand = unsafe { arch::load(operation.local_address as *const u64, 8) };
        }
        descriptor
    }

    /// Sends a checked signal update that is not attached to a put's descriptor. `fenced` means
    /// that the caller has already released all that the update must cover.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn send_update(
        &self,
        site: CallSite,
        peer: usize,
        update: SignalUpdate,
        follows_put: bool,
        fenced: bool,
    ) -> Result<(), Fault> {
        let direct = self.reaches(peer);
        let word = match update.in_window {
            true if update.window.proxy_adds != 0 => 0,
            true => self.direct_address(peer, update.window, update.at),
            false if direct => self.signal_address(peer, update.at as usize),
            false => 0,
        };
        let adds_directly = if update.in_window { word != 0 } else { direct };
        if adds_directly {
            // SAFETY: the signal or the element has been checked.
            unsafe { update.add_directly(word, !fenced) };
            return Ok(());
        } else if follows_put && update.fits_a_put() {
            return Ok(()); // Unreachable. Saying so removes a second `post` from most puts.
        }
        let descriptor = Descriptor {
            opcode: if update.in_window { opcode::ADD } else { opcode::SIGNAL },
            // An update that is sent apart from its put must be strong in order to cover that
            // put.
            flags: if update.weak && !follows_put { flag::WEAK } else { 0 },
            peer: peer as u32,
            remote_window: update.window.id,
            remote_offset: if update.in_window { update.at } else { 0 },
            signal: if update.in_window { 0 } else { update.at as u32 },
            operand: update.amount,
            ..Descriptor::default()
        };
        self.post_to(site, descriptor, update.in_window && direct, !fenced)
    }

    /// Posts a descriptor for a peer, and waits for its completion if that peer is `direct`.
    ///
    /// A direct peer's signals bypass the ring, which is only correct if all operations with it are
    /// complete when their call returns, even those on memory that only the proxy reaches.
    #[inline(always)]
    fn post_to(
        &self,
        site: CallSite,
        mut descriptor: Descriptor,
        direct: bool,
        release: bool,
    ) -> Result<(), Fault> {
        descriptor.flags |= if direct { flag::PUBLISHED } else { 0 };
        if self.is_best_effort != 0 && descriptor.opcode != opcode::GET {
            descriptor.flags |= flag::BEST_EFFORT;
        }
        let ticket = self.post(site, descriptor, release)?;
        if !direct {
            return Ok(());
        }
        let with_full_timeout = Self { wait_ns: self.view.timeout_ns, ..self.blocking() };
        with_full_timeout.await_peer(site, descriptor.peer as usize, ticket)
    }

    /// Posts a descriptor to this context's ring, and returns its ticket.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn post(
        &self,
        site: CallSite,
        descriptor: Descriptor,
        release: bool,
    ) -> Result<u64, Fault> {
        if self.is_direct_only != 0 {
            return Err(site.fault(FaultKind::Rejected, [1, 0, 0]));
        }
        observe::note(|| KernelEvent::Posts(self.context));
        let posted = self.ring().post(descriptor.encode(), release).map_err(|kind| {
            site.fault(kind, [self.context.into(), 0, 0]).with_peer(descriptor.peer as usize)
        });
        let alone = matches!(descriptor.opcode, opcode::SIGNAL | opcode::ADD);
        let adds = if alone { descriptor.operand != 0 } else { descriptor.amount != 0 };
        posted.inspect(|&ticket| {
            observe::note(|| KernelEvent::Posted {
                context: self.context,
                ticket,
                adds,
                is_weak: descriptor.flags & flag::WEAK != 0,
            })
        })
    }
}
