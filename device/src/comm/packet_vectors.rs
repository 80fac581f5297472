//! Packets for the shipped collectives: a thread moves 16 bytes of data as two [`PacketPair`]s.
//!
//! A short kernel's time goes to the instructions on one thread's path. So a thread finds its peer's memory
//! once, before it knows what to send, and a wait polls a few times before it sets up its deadline.

use super::operation::Operation;
use crate::abi::opcode;
use crate::arch;
use crate::call::{Call, CallSite};
use crate::collective::{CollectiveCall, Needs, polls_briefly};
use crate::fault::Fault;
use crate::gin::Gin;
use crate::memory::{Buffer, Packet, PacketPair, Window, same_length};
use crate::observe::{self, KernelEvent};
use crate::team::Team;
use bytemuck::{Zeroable, cast};

/// The calling thread's way to send packets to one peer's copy of a window.
#[derive(Clone, Copy)]
pub struct PacketSender {
    peer: usize,
    window: Window<PacketPair>,
    /// The peer's copy if that is mapped, and otherwise this rank's.
    target: Buffer<PacketPair>,
    is_mapped: bool,
}

impl PacketSender {
    /// Prepares to send to `member`'s copy of `window`.
    #[inline(always)]
    #[track_caller]
    pub fn new(
        gin: Gin,
        team: Team,
        member: usize,
        window: Window<PacketPair>,
    ) -> Result<Self, Fault> {
        let peer = team.world_rank(member)?;
        let view = team.view_or_empty(member, window);
        let is_mapped = gin.is_direct_only != 0 || !view.is_empty();
        Ok(Self { peer, window, target: if is_mapped { view } else { *window }, is_mapped })
    }

    /// The member's world rank.
    #[inline(always)]
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// Whether [`store`](Self::store) writes to the peer's copy. If not, it writes to this rank's, from
    /// where [`Gin::put_stored_packets`] sends the packets.
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.is_mapped
    }

    /// Stores `data` in the two pairs at `places`.
    #[inline(always)]
    #[track_caller]
    pub fn store(
        &self,
        gin: Gin,
        places: [usize; 2],
        data: [u32; 4],
        flag: u32,
    ) -> Result<(), Fault> {
        let site = Call::Put.here();
        for half in 0..2 {
            let place = places[half];
            let to = self.target.part(site, place, 1)?.as_ptr();
            let packets =
                [Packet::new(data[2 * half], flag), Packet::new(data[2 * half + 1], flag)];
            for (index, packet) in packets.into_iter().enumerate() {
                observe::note(|| self.event(gin, site, place, index, packet));
            }
            // SAFETY: an aligned element inside the target.
            unsafe { arch::store_pair(to.cast(), cast(packets)) };
        }
        Ok(())
    }

    /// The simulator's event for the store of packet `index` of the pair at `place`.
    fn event(
        &self,
        gin: Gin,
        site: CallSite,
        place: usize,
        index: usize,
        packet: Packet,
    ) -> KernelEvent {
        if self.is_mapped {
            let put = Operation::copy(opcode::PACKETS, self.peer, self.window.into(), self.window);
            return gin.direct_packet(site, &put, 2 * place + index, packet);
        }
        let address = self.target.as_ptr().cast::<Packet>().wrapping_add(2 * place + index) as u64;
        KernelEvent::Access { address, len: 8, writes: true, at: site.line() }
    }
}

impl Gin {
    /// The calling thread has the proxy send the packets that its block has stored in `outbox`.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn put_stored_packets(
        self,
        peer: usize,
        to: Window<PacketPair>,
        outbox: Window<PacketPair>,
    ) -> Result<(), Fault> {
        let site = Call::Put.here();
        let put = Operation::copy(opcode::PACKETS, peer, to.into(), outbox);
        same_length(site, to.len(), outbox.len())?;
        self.check(site, &put)?;
        self.send(site, &put, 0)
    }
}

/// The two pairs of this rank's window in which a peer's 16 bytes arrive.
#[derive(Clone, Copy)]
pub struct PacketReceiver {
    site: CallSite,
    /// The place of the first pair.
    place: usize,
    pairs: [*mut PacketPair; 2],
    call: CollectiveCall,
}

impl PacketReceiver {
    /// Prepares to receive what a peer stores at `places` of `window` in that `call`.
    #[inline(always)]
    #[track_caller]
    pub fn new(
        call: CollectiveCall,
        window: Window<PacketPair>,
        [low, high]: [usize; 2],
    ) -> Result<Self, Fault> {
        let site = Call::WaitPacket.here();
        let pairs = [window.part(site, low, 1)?.as_ptr(), window.part(site, high, 1)?.as_ptr()];
        Ok(Self { site, place: low, pairs, call })
    }

    /// The whole warp calls this, and [polls briefly](polls_briefly) until each lane that `waits` has its data.
    /// The other lanes get unspecified data. If only some lanes polled, a GPU would run them apart from the others
    /// for the rest of the kernel.
    #[inline(always)]
    pub fn try_receive(self, gin: Gin, waits: bool) -> Option<[u32; 4]> {
        let load = || {
            let packets = self.load();
            (packets, gin.warp().ballot(waits & !self.is_complete(packets)))
        };
        let (packets, _) = polls_briefly(gin, load, |(_, missing)| missing == 0)?;
        Some(if waits { self.take(packets) } else { packets.map(Packet::data) })
    }

    /// The calling thread waits for the data. `shows_stall` is as for [`CollectiveCall::wait`].
    #[inline(always)]
    pub fn receive(self, gin: Gin, sender: usize, shows_stall: bool) -> Result<[u32; 4], Fault> {
        let site = self.site;
        gin.check_rank(site, sender)?;
        let poll = || match self.load() {
            packets if self.is_complete(packets) => Ok(packets),
            [first, ..] => {
                Err([2 * self.place as u64, self.call.flag().into(), first.flag().into()])
            }
        };
        let packets = self.call.wait(
            gin,
            (sender, Needs::ThisCall),
            shows_stall,
            #[inline(always)]
            |gin| {
                let find_failure = |check| gin.sender_failure(site, check, sender);
                gin.poll_until(site, Some(sender), poll, find_failure)
            },
        )?;
        Ok(self.take(packets))
    }

    #[inline(always)]
    fn load(self) -> [Packet; 4] {
        let [low, high] = self.pairs;
        // SAFETY: aligned elements inside a window.
        cast(unsafe { [arch::load_pair(low.cast()), arch::load_pair(high.cast())] })
    }

    #[inline(always)]
    fn is_complete(self, [a, b, c, d]: [Packet; 4]) -> bool {
        let flag = self.call.flag();
        (a.flag() == flag) & (b.flag() == flag) & (c.flag() == flag) & (d.flag() == flag)
    }

    /// Returns the packets' data, and clears them. Flags wrap, and no call until then may be long enough to
    /// overwrite these.
    #[inline(always)]
    fn take(self, [a, b, c, d]: [Packet; 4]) -> [u32; 4] {
        let at = self.site.line();
        for pair in self.pairs {
            let address = pair as u64;
            observe::note(|| KernelEvent::SawPacket { address, at });
            observe::note(|| KernelEvent::SawPacket { address: address + 8, at });
            observe::note(|| KernelEvent::Access { address, len: 16, writes: true, at });
            // SAFETY: an aligned element inside a window.
            unsafe { arch::store(pair, PacketPair::zeroed(), 16) };
        }
        [a.data(), b.data(), c.data(), d.data()]
    }
}
