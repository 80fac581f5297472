//! Chooses a call's algorithm, and lays out its pieces for the kernel. All lengths are in bytes.

use super::sizes::PlanSizes;
use gin_standard_kernels::{Call, Hop, LINE_BYTES, Pieces, Reduction, VECTOR_BYTES};

/// The kind of a call whose counts the host knows.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    AllToAll,
    AllGather,
    Broadcast { root: usize },
    ReduceScatter(Reduction),
    AllReduce(Reduction),
}

/// A call whose arguments have been checked.
pub struct Request {
    pub collective: Collective,
    /// The bytes of the call's count of elements.
    pub len: usize,
    pub is_in_place: bool,
    /// Whether the destination and the source are both windows that every member maps.
    pub has_windows: bool,
}

/// The way in which a call's data moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Algorithm {
    Packets,
    Slots,
    BetweenWindows,
}

/// A call's algorithm, its number of blocks, and its kernel's parameters.
pub struct Schedule {
    pub algorithm: Algorithm,
    pub blocks: usize,
    /// Its label is not set yet.
    pub call: Call,
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllToAll => "all_to_all",
            Self::AllGather => "all_gather",
            Self::Broadcast { .. } => "broadcast",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllReduce(_) => "all_reduce",
        }
    }

    /// How many times the call's count the destination and the source hold.
    pub fn pieces(self, size: usize) -> [usize; 2] {
        match self {
            Self::AllToAll => [size, size],
            Self::AllGather => [size, 1],
            Self::ReduceScatter(_) => [1, size],
            Self::Broadcast { .. } | Self::AllReduce(_) => [1, 1],
        }
    }
}

impl Request {
    pub fn schedule(&self, sizes: &PlanSizes) -> Schedule {
        let Self { collective, len, .. } = *self;
        let uses_packets = len <= sizes.packet_limit && len.is_multiple_of(size_of::<u32>());
        let is_long = len > sizes.one_round_limit;
        // On a CPU, a second meeting costs more than the copies of a short call.
        let is_worth_windows =
            if sizes.is_bound_by_arithmetic { is_long } else { len > sizes.packet_limit };
        let uses_windows = self.has_windows && is_worth_windows && self.suits_windows(sizes);
        // With two members, a scatter and a gather move as much as one hop does.
        let scatters = is_long && sizes.size > 2;
        let divides_arithmetic = is_long && sizes.size == 2 && sizes.is_bound_by_arithmetic;
        let (first, second) = match collective {
            Collective::AllReduce(reduction) if scatters || divides_arithmetic || uses_windows => {
                scattered_reduction(sizes, len, reduction)
            }
            Collective::Broadcast { root } if scatters => scattered_broadcast(sizes, len, root),
            _ => (self.single_hop(sizes), None),
        };
        // A call of no elements still takes a block, which hears that the others make it too.
        let piece = second.map_or(len, |second| second.received.len).max(1);
        let (algorithm, share, slot) = if uses_packets {
            (Algorithm::Packets, sizes.packet_share(piece), sizes.packet_slot)
        } else if uses_windows {
            (Algorithm::BetweenWindows, sizes.bulk_share(piece), sizes.packet_slot)
        } else {
            (Algorithm::Slots, sizes.bulk_share(piece), sizes.slot)
        };
        let call = Call {
            first,
            second: second.unwrap_or_default(),
            hops: 1 + usize::from(second.is_some()),
            share,
            slot,
            is_direct: sizes.is_direct.into(),
            ..Call::default()
        };
        Schedule { algorithm, blocks: piece.div_ceil(share), call }
    }

    fn suits_windows(&self, sizes: &PlanSizes) -> bool {
        match self.collective {
            Collective::AllToAll => !self.is_in_place,
            Collective::AllGather => true,
            Collective::Broadcast { .. } => sizes.size <= 2,
            Collective::ReduceScatter(_) | Collective::AllReduce(_) => {
                self.len.is_multiple_of(VECTOR_BYTES)
            }
        }
    }

    /// The call as one hop, in which every member sends each of the others all that that one needs.
    fn single_hop(&self, &PlanSizes { size, rank, .. }: &PlanSizes) -> Hop {
        let each = cut(size * self.len, self.len, 0, size);
        let all = repeat(each, 0);
        let none = Reduction::default();
        let own = if self.is_in_place { repeat(each, rank) } else { all };
        let (sent, received, reduction) = match self.collective {
            Collective::AllToAll => (each, each, none),
            Collective::AllGather => (own, each, none),
            Collective::Broadcast { root } => {
                (if rank == root { all } else { Pieces::default() }, only(all, root), none)
            }
            Collective::ReduceScatter(reduction) => (each, own, reduction),
            Collective::AllReduce(reduction) => (all, all, reduction),
        };
        Hop { sent, received, reduction }
    }
}

/// An allreduce as two hops: a reduce-scatter, and then an allgather.
fn scattered_reduction(
    &PlanSizes { size, rank, .. }: &PlanSizes,
    len: usize,
    reduction: Reduction,
) -> (Hop, Option<Hop>) {
    let each = cut(len, len.div_ceil(size).next_multiple_of(LINE_BYTES), 0, size);
    let own = repeat(each, rank);
    let gather = Hop { sent: own, received: each, ..Hop::default() };
    (Hop { sent: each, received: own, reduction }, Some(gather))
}

/// A broadcast as two hops. The root sends each byte once, and the other members pass their pieces
/// on to each other.
fn scattered_broadcast(
    &PlanSizes { size, rank, .. }: &PlanSizes,
    len: usize,
    root: usize,
) -> (Hop, Option<Hop>) {
    let piece = len.div_ceil(size - 1).next_multiple_of(LINE_BYTES);
    let each = cut(len, piece, (root + 1) % size, size - 1);
    if rank == root {
        let idle = Hop { received: Pieces { count: 0, ..each }, ..Hop::default() };
        return (Hop { sent: each, ..Hop::default() }, Some(idle));
    }
    let own = repeat(each, (rank + size - root - 1) % size);
    let gather = Hop { sent: own, received: each, ..Hop::default() };
    (Hop { received: only(own, root), ..Hop::default() }, Some(gather))
}

/// `total` bytes in pieces of `len`, for `count` members from `first_member` on.
fn cut(total: usize, len: usize, first_member: usize, count: usize) -> Pieces {
    let first_member = first_member as u32;
    let count = count as u32;
    Pieces { start: 0, stride: len, len, end: total, first_member, count }
}

/// Piece number `place` for all the members that `pieces` has.
fn repeat(pieces: Pieces, place: usize) -> Pieces {
    Pieces { start: place * pieces.stride, stride: 0, ..pieces }
}

/// The first of `pieces`, for `member` alone.
fn only(pieces: Pieces, member: usize) -> Pieces {
    Pieces { first_member: member as u32, count: 1, ..pieces }
}
