//! A channel that exchanges packets. Each carries its own flag, so it needs no fence and no signal.
//!
//! Even and odd calls use different mailboxes. In every call, of any algorithm, a member hears from all the
//! others, which shows that they have finished the call before.

use crate::mailboxes::{COUNT_PAIRS, DATA_PAIRS, Mailboxes, pairs_per_mailbox};
use crate::member_groups::MemberGroups;
use crate::tickets::{Ticket, on_context_of};
use crate::vectors::{VECTOR_BYTES, Vector};
use bytemuck::cast;
use gin_device::collective::{
    CallLabel, CollectiveCall, PacketPair, PacketReceiver, PacketSender, keep_rolled,
    rarely_reached,
};
use gin_device::prelude::*;

/// What a thread knows of the member that its group serves. None of it depends on the block's ticket.
#[derive(Clone, Copy)]
pub struct Link {
    pub member: usize,
    pub is_own: bool,
    sender: PacketSender,
}

impl Link {
    #[inline(always)]
    pub fn new(
        gin: Gin,
        team: Team,
        packets: Window<PacketPair>,
        member: usize,
    ) -> Result<Self, Fatal> {
        let sender = PacketSender::new(gin, team, member, packets)?;
        Ok(Self { member, is_own: member == team.rank(), sender })
    }
}

/// The bytes of each piece that one channel moves.
#[derive(Clone, Copy)]
pub struct Share {
    start: u32,
    pub len: u32,
}

impl Share {
    /// The share of `channel`, when each has `len` bytes.
    #[inline(always)]
    pub fn new(channel: u32, len: u32) -> Self {
        Self { start: channel * len, len }
    }

    /// The vectors that it has of a piece of `len` bytes.
    #[inline(always)]
    pub fn vectors(self, len: usize) -> u32 {
        let bytes = self.len.min((len as u32).saturating_sub(self.start));
        bytes.div_ceil(VECTOR_BYTES as u32)
    }

    /// Where its vector `index` starts in a piece.
    #[inline(always)]
    pub fn offset(self, index: u32) -> u32 {
        self.start + index * VECTOR_BYTES as u32
    }
}

/// The messages that a call can send to a member, each of which has its own place.
#[derive(Clone, Copy, PartialEq)]
pub enum Message {
    Data,
    /// The data of a second hop. Only a team that maps all its mailboxes has room for it.
    MoreData,
    /// The counts of an all-to-all-v, in one vector.
    Offer,
}

/// One block's connection by packets to the same channel on the other members.
#[derive(Clone, Copy)]
pub struct PacketChannel {
    pub gin: Gin,
    pub team: Team,
    pub groups: MemberGroups,
    /// The channel's number.
    pub index: u32,
    packets: Window<PacketPair>,
    mailboxes: Mailboxes,
    call: CollectiveCall,
    /// Whether this rank receives from itself too.
    includes_own: bool,
}

/// The plan's memory for packets, which lasts from one call to the next.
#[derive(Clone, Copy)]
pub struct PacketMemory {
    pub packets: Window<PacketPair>,
    /// The most bytes of data in a mailbox.
    pub slot: u32,
    pub stall_record: Buffer<u64>,
}

impl PacketMemory {
    #[inline(always)]
    pub fn mailboxes(&self, team: Team, ticket: Ticket) -> Mailboxes {
        Mailboxes::new(ticket.channel(), team, pairs_per_mailbox(self.slot))
    }

    /// The call. Its flag keeps members that made different calls from taking each other's packets.
    #[inline(always)]
    pub fn call(&self, label: CallLabel, ticket: Ticket) -> CollectiveCall {
        CollectiveCall { label, number: ticket.call(), record: self.stall_record }
    }
}

impl PacketChannel {
    #[inline(always)]
    pub fn new(
        gin: Gin,
        team: Team,
        groups: MemberGroups,
        memory: PacketMemory,
        label: CallLabel,
        ticket: Ticket,
    ) -> Self {
        Self {
            gin,
            team,
            groups,
            index: ticket.channel() as u32,
            packets: memory.packets,
            mailboxes: memory.mailboxes(team, ticket),
            call: memory.call(label, ticket),
            includes_own: false,
        }
    }

    /// The same channel, for a rank that maps its own mailboxes and sends to itself.
    #[inline(always)]
    pub fn including_own(self) -> Self {
        Self { includes_own: true, ..self }
    }

    /// Runs `work` for each member of the calling thread's group. `prepare` makes what that needs of a
    /// member, and has made `first` for the first one.
    #[inline(always)]
    pub fn for_each_member<T>(
        &self,
        first: T,
        prepare: impl Fn(Link) -> Result<T, Fatal>,
        work: impl Fn(T) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        // Few teams have more members than a block has threads, so the first is kept out of the loop.
        work(first)?;
        let mut member = self.groups.first_member(self.gin.block());
        while let Some(link) = self.link_after(member)? {
            member = link.member;
            work(prepare(link)?)?;
        }
        Ok(())
    }

    /// The link to the member that the calling thread's group takes after `member`, if any.
    #[inline(always)]
    fn link_after(&self, member: usize) -> Result<Option<Link>, Fatal> {
        let next = self.groups.next_member(member);
        if next >= self.team.size() {
            return Ok(None);
        }
        rarely_reached();
        Link::new(self.gin, self.team, self.packets, next).map(Some)
    }

    /// Runs `work` for the calling thread's share of its group's `vectors`.
    #[inline(always)]
    pub fn for_each_vector(
        &self,
        vectors: u32,
        work: impl Fn(u32) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        let mut index = self.groups.place(self.gin.block());
        while index < vectors {
            keep_rolled();
            work(index)?;
            index += self.groups.threads;
        }
        Ok(())
    }

    /// Sends vector `index` of a message of `vectors`. Unless the member's mailboxes are mapped, it waits in
    /// an outbox for [`post`](Self::post).
    #[inline(always)]
    pub fn send(
        &self,
        link: &Link,
        message: Message,
        [index, vectors]: [u32; 2],
        vector: Vector,
    ) -> Result<(), Fatal> {
        let start = match link.sender.is_mapped() {
            true => self.inbox(message, self.team.rank()),
            false => self.outbox(link),
        };
        let places = places(start, index, vectors);
        Ok(link.sender.store(self.gin, places, cast(vector), self.call.flag())?)
    }

    /// One thread has the proxy send the `Data` in the member's outbox, if any, after a barrier.
    #[inline(always)]
    pub fn post(&self, link: &Link, vectors: u32) -> Result<(), Fatal> {
        if link.is_own || link.sender.is_mapped() || self.groups.place(self.gin.block()) != 0 {
            return Ok(());
        }
        let pairs = |start| self.packets.slice(start..start + 2 * vectors as usize);
        let to = pairs(self.inbox(Message::Data, self.team.rank()))?;
        let gin = on_context_of(self.gin, self.index)?;
        Ok(gin.put_stored_packets(link.sender.peer(), to, pairs(self.outbox(link))?)?)
    }

    /// The whole block calls this. Each thread receives its share of a `message` from each other member of its group, and gives
    /// each vector and its index to `deliver`. `prepare` gives the number of vectors in a member's message,
    /// and what `deliver` needs of that member. It has made `prepared` for the `first` one.
    #[inline(always)]
    pub fn receive_from_each<T>(
        &self,
        message: Message,
        (first, prepared): (Link, (u32, T)),
        prepare: impl Fn(Link) -> Result<(u32, T), Fatal>,
        deliver: impl Fn(&T, u32, Vector) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        let Self { gin, groups, packets, call, .. } = *self;
        let mut link = first;
        let others_only =
            |link: Link, vectors| if link.is_own & !self.includes_own { 0 } else { vectors };
        let (mut vectors, mut target) = prepared;
        vectors = others_only(link, vectors);
        let mut index = groups.place(gin.block());
        // The usual path has none of a proper wait's code, parts of which the compiler would run up front.
        while cfg!(target_arch = "nvptx64") && gin.warp().ballot(index < vectors) != 0 {
            keep_rolled();
            let waits = index < vectors;
            let start = self.inbox(message, link.member);
            let places = if waits { places(start, index, vectors) } else { [start; 2] };
            let receiver = PacketReceiver::new(call, packets, places)?;
            let Some(data) = receiver.try_receive(gin, waits) else { break };
            if waits {
                deliver(&target, index, cast(data))?;
            }
            index += groups.threads;
        }
        let is_last = groups.next_member(link.member) >= self.team.size();
        if is_last & (index >= vectors) {
            return Ok(());
        }
        rarely_reached();
        loop {
            while index < vectors {
                let places = places(self.inbox(message, link.member), index, vectors);
                // One thread for each member shows the host if it stalls.
                let shows_stall = index | self.index == 0;
                let receiver = PacketReceiver::new(call, packets, places)?;
                let data = receiver.receive(gin, link.sender.peer(), shows_stall)?;
                deliver(&target, index, cast(data))?;
                index += groups.threads;
            }
            let Some(next) = self.link_after(link.member)? else { return Ok(()) };
            link = next;
            (vectors, target) = prepare(link)?;
            vectors = others_only(link, vectors);
            index = groups.place(gin.block());
        }
    }

    #[inline(always)]
    fn inbox(&self, message: Message, sender: usize) -> usize {
        let round = self.call.number;
        match message {
            Message::Data => self.mailboxes.inbox(round, sender) + DATA_PAIRS,
            Message::MoreData => self.mailboxes.spare_inbox(round, sender) + DATA_PAIRS,
            Message::Offer => self.mailboxes.inbox(round, sender) + COUNT_PAIRS,
        }
    }

    #[inline(always)]
    fn outbox(&self, link: &Link) -> usize {
        self.mailboxes.outbox(self.call.number, link.member) + DATA_PAIRS
    }
}

/// A message has all its vectors' first halves, and then their second halves. So each store of a warp fills
/// whole lines.
#[inline(always)]
fn places(start: usize, index: u32, vectors: u32) -> [usize; 2] {
    [start + index as usize, start + (vectors + index) as usize]
}
