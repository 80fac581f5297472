//! Low-latency packets: the flag travels with the data, so neither side needs a fence or a signal.

use super::operation::Operation;
use crate::abi::opcode;
use crate::arch::{Scope, atomic64};
use crate::call::{Argument, Call, CallSite};
use crate::fault::{Fault, FaultKind};
use crate::gin::{Gin, NO_COUNTER};
use crate::group::Group;
use crate::memory::{Buffer, Packet, Remote, Window, same_length};
use crate::observe::{self, KernelEvent, Transfer, WindowOffset};

impl Gin {
    /// Starts to send each element of `from` as a packet of `to` at `peer`. All three have one length.
    ///
    /// `from` may be changed at once. Unless the peer is direct, the packets are made in `outbox`,
    /// which is the source of a put.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn put_packets(
        self,
        group: impl Group,
        peer: usize,
        to: impl Into<Remote<Packet>>,
        from: Buffer<u32>,
        outbox: Window<Packet>,
        flag: u32,
    ) -> Result<(), Fault> {
        let site = Call::Put.here();
        let to = to.into();
        let put = Operation::copy(opcode::PACKETS, peer, to, outbox);
        check_flag(site, flag)?;
        same_length(site, to.len(), from.len())?;
        same_length(site, outbox.len(), from.len())?;
        self.check(site, &put)?;
        let remote_address = self.locate(&put);
        let packets =
            if remote_address == 0 { outbox.as_ptr().cast() } else { remote_address as *mut u64 };
        let mut present = group.enter(site, |call| {
            self.list_options(put.list_arguments(call))
                .with(Argument::From, from.as_ptr() as u64)
                .with(Argument::Flag, flag.into())
        })?;
        for index in present.share(group, from.len()) {
            let packet = Packet::new(from.load(index)?, flag);
            observe::note(|| match remote_address {
                0 => {
                    let address = packets.wrapping_add(index) as u64;
                    KernelEvent::Access { address, len: 8, writes: true, at: site.line() }
                }
                _ => self.direct_packet(site, &put, index, packet),
            });
            // SAFETY: an aligned element inside the outbox, or inside the checked range at the peer.
            unsafe { atomic64::store(packets.add(index), packet.0, Scope::System) };
        }
        if remote_address == 0 || self.counter != NO_COUNTER {
            present = group.synchronize(site)?;
        }
        let unreleased = Self { released: 0, ..self };
        group.share_outcome(
            site,
            if present.is_leader { unreleased.send(site, &put, remote_address) } else { Ok(()) },
        )
    }

    /// The simulator's event for one packet on the direct path. Each packet is an operation of its
    /// own, since the peer can see it before the others are sent.
    pub(super) fn direct_packet(
        &self,
        site: CallSite,
        put: &Operation,
        index: usize,
        packet: Packet,
    ) -> KernelEvent {
        let transfer = Transfer {
            opcode: opcode::PUT_VALUE,
            remote: WindowOffset {
                window: put.remote.id,
                offset: put.remote_offset + 8 * index as u64,
            },
            local_address: None,
            len: 8,
            value: packet.0,
            counter: None,
        };
        let peer = put.peer;
        let context = self.context;
        let at = site.line();
        KernelEvent::Issues { peer, context, transfer: Some(transfer), addition: None, at }
    }

    /// Waits until each packet of `from`, which `sender` sends, has `flag`, and stores their data in `to`.
    #[inline(always)]
    #[track_caller]
    pub fn wait_packets(
        self,
        group: impl Group,
        sender: usize,
        to: Buffer<u32>,
        from: Window<Packet>,
        flag: u32,
    ) -> Result<(), Fault> {
        let site = Call::WaitPacket.here();
        self.check_rank(site, sender)?;
        check_flag(site, flag)?;
        same_length(site, to.len(), from.len())?;
        let present = group.enter(site, |call| {
            call.with(Argument::Sender, sender as u64)
                .with(Argument::To, to.as_ptr() as u64)
                .with(Argument::From, from.as_ptr() as u64)
                .with(Argument::ToLen, to.len() as u64)
                .with(Argument::Flag, flag.into())
        })?;
        let mine = present.share(group, to.len());
        let unpack = || {
            for index in mine {
                let data = self.await_packet(site, sender, from, index, flag)?;
                observe::note(|| KernelEvent::ActsFor(site.line()));
                to.store(index, data)?;
            }
            Ok(())
        };
        group.share_outcome(site, unpack())
    }

    /// The calling thread waits until packet `index` of `from`, which `sender` sends, has `flag`, and
    /// returns its data.
    #[inline(always)]
    #[track_caller]
    pub fn wait_packet(
        self,
        sender: usize,
        from: Window<Packet>,
        index: usize,
        flag: u32,
    ) -> Result<u32, Fault> {
        let site = Call::WaitPacket.here();
        self.check_rank(site, sender)?;
        check_flag(site, flag)?;
        self.await_packet(site, sender, from, index, flag)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_packet(
        &self,
        site: CallSite,
        sender: usize,
        from: Window<Packet>,
        index: usize,
        flag: u32,
    ) -> Result<u32, Fault> {
        let word = from.part(site, index, 1)?.as_ptr().cast();
        // SAFETY: an aligned element inside the window.
        let poll = || match Packet(unsafe { atomic64::load(word, Scope::System) }) {
            packet if packet.flag() == flag => Ok(packet.data()),
            packet => Err([index as u64, flag.into(), packet.flag().into()]),
        };
        self.poll_until(site, Some(sender), poll, |check| self.sender_failure(site, check, sender))
            .inspect(|_| {
                observe::note(|| KernelEvent::SawPacket { address: word as u64, at: site.line() })
            })
    }
}

#[inline(always)]
fn check_flag(site: CallSite, flag: u32) -> Result<(), Fault> {
    if flag == 0 { Err(site.fault(FaultKind::ZeroFlag, [0; 3])) } else { Ok(()) }
}
