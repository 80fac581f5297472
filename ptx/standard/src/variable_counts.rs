//! All-to-all-v, whose counts only the device knows.
//!
//! The first round carries the counts along with data, so a short call takes only that round. Each member
//! also *votes* for the length of its longest piece, from which all learn how many rounds there are.

use crate::call::Members;
use crate::copies::{Copies, CopyShape};
use crate::error;
use crate::host_counts::counts_agree;
use crate::meetings::MeetingMemory;
use crate::member_groups::MemberGroups;
use crate::packed_pieces::{self, Offer, PackedPieces, STOP, Sums};
use crate::packet_channel::{Link, Message, PacketChannel, PacketMemory, Share};
use crate::slot_channel::{Notice, SlotChannel};
use crate::spans::{LINE_BYTES, Span};
use crate::tickets::TicketRequest;
use crate::vectors::{VECTOR_BYTES, Vector};
use bytemuck::{Pod, Zeroable, cast};
use gin_device::collective::{CallLabel, PacketPair, keep_rolled, opaque, rarely_reached};
use gin_device::prelude::*;

/// The tables in shared memory: each member's offer, and the start and count of its piece in the source and in the
/// destination. Only rounds through slots need the last two.
const OFFERS: usize = 0;
const SOURCE_PLACES: usize = 1;
const DESTINATION_PLACES: usize = 2;
/// What a member whose counts are bad offers in place of a count.
const REFUSED: u64 = u64::MAX;

/// The fractional bits of [`VariableCall::per_channel`]. They leave room for pieces of a petabyte.
const SHARE_SHIFT: u32 = 20;

/// The parameters of an all-to-all-v.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct VariableCall {
    /// The size of an element.
    pub element_bytes: usize,
    /// The most bytes that a block sends to a member in a round in bulk.
    pub slot: usize,
    /// The fewest bytes of a piece that a channel takes in bulk. A short piece uses fewer channels. It fits
    /// in a slot.
    pub least_share: usize,
    /// Each channel's part of a piece, from [`per_channel`](Self::per_channel).
    pub per_channel: usize,
    /// The most elements of a piece that goes by packets. It is zero unless the team maps all its mailboxes.
    pub most_by_packets: u64,
    /// If the host knows the counts, the bits of an offered count that hold a digest, and otherwise zero.
    pub digest_mask: u64,
    /// This rank's digest, in those bits.
    pub digest: u64,
    /// The most bytes of a piece by packets that one channel takes.
    pub packet_slot: u32,
    /// How a block's threads are divided among the members, for packets.
    pub groups: MemberGroups,
    /// The call's hash, for the check that all members make the same call.
    pub label: CallLabel,
}

impl VariableCall {
    /// The shared memory that a block needs in a team of `size`.
    pub fn shared_bytes(size: usize) -> usize {
        packed_pieces::shared_bytes(size)
    }

    /// One over the number of `channels`, in fixed point and rounded up.
    pub fn per_channel(channels: usize) -> usize {
        (1usize << SHARE_SHIFT).div_ceil(channels)
    }

    /// What each channel takes of a piece of `len` bytes if all take part. It may be a line too long, but needs
    /// no division.
    #[inline(always)]
    fn even_share(&self, len: usize) -> usize {
        ((((len / LINE_BYTES + 1) * self.per_channel) >> SHARE_SHIFT) + 1) * LINE_BYTES
    }

    /// The share that `channel` has of a piece of `len` bytes in bulk.
    #[inline(always)]
    fn bulk_share(&self, channel: &SlotChannel, len: usize) -> Span {
        Span::of_channel(channel.index, self.even_share(len).max(self.least_share))
    }

    /// The share that `channel` has of a piece of `count` elements, and the vectors that it moves of that by
    /// packets.
    #[inline(always)]
    fn packet_share(&self, channel: &PacketChannel, count: u64) -> (u32, Share) {
        let is_short = count <= self.most_by_packets;
        let len = if is_short { count as u32 * self.element_bytes as u32 } else { 0 };
        let least = self.groups.threads * VECTOR_BYTES as u32;
        let even = self.even_share(len as usize) as u32;
        let share = Share::new(channel.index, even.max(least).min(self.packet_slot));
        (share.vectors(len as usize), share)
    }
}

/// Sends the next `from_counts[m]` elements of `from` to each member `m`. Packs what arrives into
/// `to`, in the members' order, and stores its counts in `to_counts`. The counts travel in the headers of
/// the first slots.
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
    to_counts: Buffer<u8>,
    from: Buffer<u8>,
    from_counts: Buffer<u8>,
) -> Result<(), Fatal> {
    let [to_counts, from_counts] = [to_counts.cast()?, from_counts.cast()?];
    let block = gin.block();
    let request = TicketRequest::new(gin, tickets)?;
    let mut transfer = Transfer::new(gin, team, &call, to, from, from_counts)?;
    let source = transfer.source_sums(0)?;
    transfer.record_places(SOURCE_PLACES, |member| transfer.source_sums(member))?;
    let Some(ticket) = request.take(gin, true)? else { return Ok(()) };
    let notice = Notice::by_signal(signals, stall_record, call.label, ticket);
    let mut channel = SlotChannel::open(gin, team, scratch, call.slot, notice, ticket)?;
    let vote = transfer.vote(source)?;

    let mut done = 0;
    loop {
        transfer.fill_slots(&channel, vote, done)?;
        let longest = channel.start_exchange(vote, |channel, member| {
            let len = transfer.part(channel, SOURCE_PLACES, member, done)?.len();
            Ok((len, transfer.offer(from_counts.load(member)?, vote).count))
        })?;
        if done == 0 {
            for member in block.stride(team.size()) {
                transfer.record_offer(
                    member,
                    Offer { count: channel.extra_from(member)?, vote: longest },
                )?;
            }
            block.sync()?;
            let sums = transfer.destination_sums(0)?;
            transfer.accept_offers(sums, to_counts, channel.index == 0)?;
            transfer
                .record_places(DESTINATION_PLACES, |member| transfer.destination_sums(member))?;
            block.sync()?;
        }
        transfer.empty_slots(&channel, longest, done)?;
        done += call.slot;
        if longest == STOP || transfer.round_len(&channel, longest, done) == 0 {
            break;
        }
    }
    channel.close();
    Ok(())
}

/// The same for a team that maps all its mailboxes. The counts and the short pieces travel as packets, and
/// only long pieces take rounds through slots.
///
/// A short call spends most of its time fetching instructions. To keep the code short, this rank's own piece travels
/// like any other, and one loop receives first the offers and then the data.
///
/// A block also has the threads that the call's groups ask for.
#[kernel(max_threads = 384)]
pub fn direct_all_to_all_v(
    gin: Gin,
    team: Team,
    packets: Window<PacketPair>,
    scratch: Window<u8>,
    tickets: Buffer<u64>,
    stall_record: Buffer<u64>,
    call: VariableCall,
    to: Buffer<u8>,
    to_counts: Buffer<u8>,
    from: Buffer<u8>,
    from_counts: Buffer<u8>,
) -> Result<(), Fatal> {
    let [to_counts, from_counts] = [to_counts.cast()?, from_counts.cast()?];
    let gin = gin.direct_only();
    let block = gin.block();
    let request = TicketRequest::new(gin, tickets)?;
    let link = Link::new(gin, team, packets, call.groups.first_member(block))?;
    let mut transfer = Transfer::new(gin, team, &call, to, from, from_counts)?;
    let source = transfer.source_sums(link.member)?;
    let vote = transfer.vote(source)?;
    let Some(ticket) = request.take(gin, true)? else { return Ok(()) };
    let memory = PacketMemory { packets, slot: call.packet_slot, stall_record };
    let channel =
        PacketChannel::new(gin, team, call.groups, memory, call.label, ticket).including_own();

    transfer.send_packets(&channel, (link, source), vote)?;
    let mut arrival = transfer.arrival_of_offer(link.member)?;
    let mut longest = 0;
    for turn in 0..opaque(2) {
        keep_rolled();
        channel.receive_from_each(
            if turn == 0 { Message::Offer } else { Message::Data },
            (link, arrival),
            #[inline(always)]
            |link| match turn {
                0 => transfer.arrival_of_offer(link.member),
                _ => {
                    Ok(transfer.arrival_of_data(&channel, transfer.destination_sums(link.member)?))
                }
            },
            #[inline(always)]
            |&(share, piece), index, vector| vector.store(piece, share.offset(index)),
        )?;
        block.sync()?;
        if turn == 0 {
            let destination = transfer.destination_sums(link.member)?;
            transfer.accept_offers(destination, to_counts, channel.index == 0)?;
            arrival = transfer.arrival_of_data(&channel, destination);
            longest = destination.longest;
        }
    }
    if longest <= call.most_by_packets || longest == STOP {
        ticket.finish(gin, Some(ticket.first_round()));
        return Ok(());
    }

    rarely_reached();
    transfer.record_places(SOURCE_PLACES, |member| transfer.source_sums(member))?;
    transfer.record_places(DESTINATION_PLACES, |member| transfer.destination_sums(member))?;
    block.sync()?;
    let meetings = MeetingMemory::new(gin, team, memory)?.meetings(team, call.label, ticket);
    let notice = Notice::Meeting(meetings);
    let mut channel = SlotChannel::open(gin, team, scratch, call.slot, notice, ticket)?;
    let mut done = 0;
    while transfer.round_len(&channel, longest, done) != 0 {
        transfer.fill_slots(&channel, vote, done)?;
        channel.start_exchange(0, |_, _| Ok((0, 0)))?;
        transfer.empty_slots(&channel, longest, done)?;
        done += call.slot;
    }
    channel.close();
    Ok(())
}

/// One block's view of a call's source and destination.
struct Transfer<'a> {
    gin: Gin,
    team: Team,
    call: &'a VariableCall,
    to: PackedPieces,
    from: PackedPieces,
    from_counts: Buffer<u64>,
}

/// The counts.
impl<'a> Transfer<'a> {
    #[inline(always)]
    fn new(
        gin: Gin,
        team: Team,
        call: &'a VariableCall,
        to: Buffer<u8>,
        from: Buffer<u8>,
        from_counts: Buffer<u64>,
    ) -> Result<Self, Fatal> {
        let to = PackedPieces::new(to, call.element_bytes);
        let from = PackedPieces::new(from, call.element_bytes);
        Ok(Self { gin, team, call, to, from, from_counts: from_counts.slice(..team.size())? })
    }

    #[inline(always)]
    fn table(&self, index: usize) -> Result<Buffer<Vector>, Fatal> {
        packed_pieces::table(self.gin.block(), self.team, index)
    }

    #[inline(always)]
    fn source_sums(&self, member: usize) -> Result<Sums, Fatal> {
        Sums::new(self.team, member, |member| {
            let count = self.from_counts.load(member)?;
            Ok(Offer { count, vote: count })
        })
    }

    /// The block has passed a barrier since it recorded the offers.
    #[inline(always)]
    fn destination_sums(&self, member: usize) -> Result<Sums, Fatal> {
        Sums::new(self.team, member, |member| {
            let offer = self.offer_of(member)?;
            Ok(Offer { count: offer.count & !self.call.digest_mask, ..offer })
        })
    }

    /// Checks the source's counts, and returns this rank's vote.
    #[inline(always)]
    fn vote(&mut self, source: Sums) -> Result<u64, Fatal> {
        Ok(if self.from.check_source(self.gin, source.total)? { source.longest } else { STOP })
    }

    /// What a rank with that `vote` tells a member for which it has `count` elements.
    #[inline(always)]
    fn offer(&self, count: u64, vote: u64) -> Offer {
        Offer { count: if vote == STOP { REFUSED } else { count | self.call.digest }, vote }
    }

    #[inline(always)]
    fn record_offer(&self, member: usize, offer: Offer) -> Result<(), Fatal> {
        Ok(self.table(OFFERS)?.store(member, offer.to_vector())?)
    }

    #[inline(always)]
    fn offer_of(&self, member: usize) -> Result<Offer, Fatal> {
        Ok(Offer::from_vector(self.table(OFFERS)?.load(member)?))
    }

    /// Checks the offers, and has the first channel store their counts in `to_counts`, unless the host has filled
    /// that. A rank with no room stores no data, but still sends, and keeps step with the others.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn accept_offers(
        &mut self,
        sums: Sums,
        to_counts: Buffer<u64>,
        is_first_channel: bool,
    ) -> Result<(), Fatal> {
        let Self { gin, team, .. } = *self;
        if sums.longest == STOP {
            rarely_reached();
            for member in gin.block().stride(team.size()) {
                if self.offer_of(member)?.count == REFUSED {
                    let text = "the counts of an all-to-all-v on rank {} add up to more than its source has";
                    gin.report(error::BAD_COUNTS, text, [team.world_rank(member)?]);
                }
            }
            return self.to.discard();
        }
        if self.call.digest_mask != 0 {
            rarely_reached();
            let agree =
                counts_agree(gin, team, to_counts, |member| Ok(self.offer_of(member)?.count))?;
            return if agree { Ok(()) } else { self.to.discard() };
        }
        self.to.check_destination(gin, sums.total)?;
        if is_first_channel {
            for member in gin.block().stride(team.size()) {
                keep_rolled();
                to_counts.store(member, self.offer_of(member)?.count)?;
            }
        }
        Ok(())
    }
}

/// The vectors in a member's message, and the share of a piece that they fill.
type Arrival = (u32, (Share, Buffer<u8>));

/// The short pieces.
impl Transfer<'_> {
    /// Sends the offers and the short pieces. `first` is the calling thread's first member, with its sums.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_packets(
        &self,
        channel: &PacketChannel,
        first: (Link, Sums),
        vote: u64,
    ) -> Result<(), Fatal> {
        channel.for_each_member(
            first,
            #[inline(always)]
            |link| Ok((link, self.source_sums(link.member)?)),
            #[inline(always)]
            |(link, sums)| {
                let offer = self.offer(sums.count, vote);
                if channel.groups.place(self.gin.block()) == 0 {
                    channel.send(&link, Message::Offer, [0, 1], offer.to_vector())?;
                }
                let (vectors, share) =
                    self.call.packet_share(channel, offer.count & !self.call.digest_mask);
                channel.for_each_vector(
                    vectors,
                    #[inline(always)]
                    |index| {
                        let piece = self.from.piece(sums.start, sums.count);
                        let vector = Vector::load(piece, share.offset(index))?;
                        channel.send(&link, Message::Data, [index, vectors], vector)
                    },
                )
            },
        )
    }

    #[inline(always)]
    fn arrival_of_offer(&self, member: usize) -> Result<Arrival, Fatal> {
        let place = self.table(OFFERS)?.slice(member..member + 1)?.cast()?;
        Ok((1, (Share::new(0, VECTOR_BYTES as u32), place)))
    }

    /// For the member that has these sums in the destination. Its packets must be cleared even if there is no room
    /// for the data.
    #[inline(always)]
    fn arrival_of_data(&self, channel: &PacketChannel, destination: Sums) -> Arrival {
        let (vectors, share) = self.call.packet_share(channel, destination.count);
        (vectors, (share, self.to.piece(destination.start, destination.count)))
    }
}

/// The long pieces. A round comes after `done` bytes of each channel's share.
impl Transfer<'_> {
    /// Fills a table of places, which is complete after a barrier.
    #[inline(always)]
    fn record_places(
        &self,
        table: usize,
        sums_of: impl Fn(usize) -> Result<Sums, Fatal>,
    ) -> Result<(), Fatal> {
        for member in self.gin.block().stride(self.team.size()) {
            keep_rolled();
            let Sums { start, count, .. } = sums_of(member)?;
            self.table(table)?.store(member, cast([start, count]))?;
        }
        Ok(())
    }

    /// What `channel` moves in a round of `member`'s piece, in the buffer that `table` describes.
    #[inline(always)]
    fn part(
        &self,
        channel: &SlotChannel,
        table: usize,
        member: usize,
        done: usize,
    ) -> Result<Buffer<u8>, Fatal> {
        let [start, count] = cast(self.table(table)?.load(member)?);
        let piece = if table == SOURCE_PLACES { self.from } else { self.to }.piece(start, count);
        let slot = if count <= self.call.most_by_packets { 0 } else { self.call.slot };
        Ok(self.call.bulk_share(channel, piece.len()).part(done, slot).of(piece))
    }

    /// The most that `channel` moves of any piece in a round, if the longest has `longest` elements.
    #[inline(always)]
    fn round_len(&self, channel: &SlotChannel, longest: u64, done: usize) -> usize {
        let bytes = if longest == STOP { 0 } else { longest as usize * self.call.element_bytes };
        self.call.bulk_share(channel, bytes).part(done, self.call.slot).len
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn fill_slots(&self, channel: &SlotChannel, longest: u64, done: usize) -> Result<(), Fatal> {
        let len = self.round_len(channel, longest, done);
        let copies = Copies::prepare(
            self.gin,
            self.team,
            channel.workers,
            CopyShape { len, members: Members::after_own(self.team, false) },
            #[inline(always)]
            |member, part: Span| {
                let from = self.part(channel, SOURCE_PLACES, member, done)?;
                Ok([part.of(channel.outgoing(member)?.cast()?), part.of(from)])
            },
        )?;
        copies.run(self.gin)
    }

    /// Finishes the exchange, and copies what it has brought to the destination.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn empty_slots(&self, channel: &SlotChannel, longest: u64, done: usize) -> Result<(), Fatal> {
        let len = self.round_len(channel, longest, done);
        let copies = Copies::prepare(
            self.gin,
            self.team,
            channel.workers,
            CopyShape { len, members: Members::after_own(self.team, true) },
            #[inline(always)]
            |member, part: Span| {
                let from = match member == self.team.rank() {
                    true => self.part(channel, SOURCE_PLACES, member, done)?,
                    false => channel.incoming(member)?.cast()?,
                };
                Ok([part.of(self.part(channel, DESTINATION_PLACES, member, done)?), part.of(from)])
            },
        )?;
        channel.finish_exchange()?;
        copies.run(self.gin)
    }
}
