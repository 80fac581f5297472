//! Decides how each transfer travels: into its final place or through an inbox. It also lays out
//! the inboxes.

use super::copies::CopyOperand;
use super::pattern::{Pattern, Region, Transfer};
use gin_base::fail;
use gin_host::Result;
use gin_region_kernels::tables::STAGING;
use std::collections::BTreeMap;

/// Where the data from other ranks first lands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Receive {
    /// In its final place, if it comes on the direct path or is contiguous there. The rest is unpacked.
    #[default]
    Auto,
    /// In its final place. Making the plan fails unless what comes from each other rank is contiguous,
    /// whatever the paths are.
    InPlace,
    /// In the plan's own memory, from which it is unpacked.
    Packed,
}

/// One of the arrays that an exchange moves.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub point_bytes: usize,
    /// The launch that has its arrays, since one launch takes only a few.
    pub launch: usize,
    /// The numbers of its destination and of its source among that launch's arrays.
    pub to: u32,
    pub from: u32,
}

/// The facts from which a transfer's sender and its receiver both make the same choices.
pub struct Routing {
    pub rank: usize,
    /// For each world rank.
    pub is_direct: Vec<bool>,
    pub fields: Vec<Field>,
    pub receive: Receive,
    /// Whether the caller's work lies between the sends and the receives. Sources are then always
    /// copied, and inboxes have two halves so that a sender need not wait for the receiver to start.
    pub is_split: bool,
    /// The bytes at the start of the staging window that the kernel keeps for itself.
    pub header_bytes: usize,
}

/// One region of one field, and where it lies among its transfer's packed bytes.
pub struct Segment<'a> {
    pub field: Field,
    pub region: &'a Region,
    pub offset: usize,
    pub bytes: usize,
}

impl Segment<'_> {
    pub fn source(&self) -> CopyOperand {
        CopyOperand { array: self.field.from, base: 0, odd_round_offset: 0, view: self.region.from }
    }

    pub fn destination(&self) -> CopyOperand {
        CopyOperand { array: self.field.to, base: 0, odd_round_offset: 0, view: self.region.to }
    }

    /// Its place in an inbox or an outbox that starts at `start`.
    pub fn staged(&self, start: usize, odd_round_offset: usize) -> CopyOperand {
        CopyOperand {
            array: STAGING,
            base: start + self.offset,
            odd_round_offset,
            view: self.region.packed(),
        }
    }
}

/// The start of each sender's inbox, by world rank.
pub type Inboxes = BTreeMap<usize, usize>;

impl Routing {
    /// Whether a kernel can write to `peer`'s memory.
    pub fn is_reachable(&self, peer: usize) -> bool {
        peer == self.rank || self.is_direct[peer]
    }

    /// Whether the transfer goes through the receiver's inbox.
    pub fn is_packed(&self, transfer: &Transfer) -> bool {
        self.receive == Receive::Packed
            || !(self.is_reachable(transfer.peer) || transfer.is_contiguous())
    }

    pub fn check(&self, pattern: &Pattern) -> Result<()> {
        let mut others = pattern.receives.iter().filter(|transfer| transfer.peer != self.rank);
        match others.find(|transfer| self.receive == Receive::InPlace && !transfer.is_contiguous())
        {
            Some(Transfer { peer, .. }) => fail!(
                InvalidInput,
                "what rank {} gets from rank {peer} is not contiguous, so it cannot be received in place",
                self.rank
            ),
            None => Ok(()),
        }
    }

    /// The transfer's segments. Each starts at a multiple of 16 bytes, so that it can be copied in
    /// vectors.
    pub fn segments<'a>(&self, transfer: &'a Transfer) -> Vec<Segment<'a>> {
        let mut segments = Vec::new();
        let mut offset = 0;
        for &field in &self.fields {
            for region in &transfer.regions {
                let bytes = region.points() * field.point_bytes;
                segments.push(Segment { field, region, offset, bytes });
                offset += bytes.next_multiple_of(16);
            }
        }
        segments
    }

    pub fn packed_bytes(&self, transfer: &Transfer) -> usize {
        self.segments(transfer)
            .last()
            .map_or(0, |last| last.offset + last.bytes.next_multiple_of(16))
    }

    /// The distance between the halves of the transfer's inbox, which odd and even rounds use in
    /// turn. It is zero if the inbox has no halves.
    pub fn odd_round_offset(&self, transfer: &Transfer) -> usize {
        if self.is_split && transfer.peer != self.rank { self.packed_bytes(transfer) } else { 0 }
    }

    /// How many signals the receiver gets in a round.
    pub fn messages(&self, transfer: &Transfer) -> usize {
        match self.is_reachable(transfer.peer) || self.is_packed(transfer) {
            true => 1,
            false => self.fields.len() * transfer.regions.len(),
        }
    }

    /// Lays out this rank's inboxes after the staging window's header, and also returns where they
    /// end.
    pub fn inboxes(&self, pattern: &Pattern) -> (Inboxes, usize) {
        let mut inboxes = Inboxes::new();
        let mut end = self.header_bytes;
        for transfer in pattern.receives.iter().filter(|transfer| self.is_packed(transfer)) {
            inboxes.insert(transfer.peer, end);
            end += self.packed_bytes(transfer) + self.odd_round_offset(transfer);
        }
        (inboxes, end)
    }
}
