//! Chooses a call's algorithm, and lays out its pieces for the kernel. All lengths are in bytes.

use super::sizes::{MOST_REDUCED_BYTES, PlanSizes};
use gin_standard_kernels::{
    Call, Hop, LINE_BYTES, Members, Pieces, Reduction, VECTOR_BYTES, data_type, operator,
};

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
        let scattered = match collective {
            Collective::AllReduce(reduction) => Some(scattered_reduction(sizes, len, reduction)),
            Collective::Broadcast { root } if sizes.size > 2 => {
                Some(scattered_broadcast(sizes, len, root))
            }
            _ => None,
        };
        let scattered_piece = scattered.map(|(_, gather)| gather.received.len);
        let (algorithm, scatters) = self.choose(sizes, scattered_piece);
        let (first, second) = match scattered {
            Some((scatter, gather)) if scatters => (scatter, Some(gather)),
            _ => (self.single_hop(sizes), None),
        };
        // A call of no elements still takes a block, which hears that the others make it too.
        let piece = second.map_or(len, |second| second.received.len).max(1);
        let share = match algorithm {
            Algorithm::Packets => sizes.packet_share(piece),
            _ => sizes.bulk_share(piece),
        };
        let mut call = Call {
            first,
            second: second.unwrap_or_default(),
            hops: 1 + usize::from(second.is_some()),
            share,
            slot: sizes.slot,
            packet_slot: sizes.packet_slot as u32,
            ..Call::default()
        };
        if algorithm == Algorithm::BetweenWindows {
            self.join_hops(sizes, &mut call);
        }
        Schedule { algorithm, blocks: piece.div_ceil(share), call }
    }

    /// The algorithm, and whether the call scatters and then gathers. A call that can has a `scattered_piece`.
    fn choose(&self, sizes: &PlanSizes, scattered_piece: Option<usize>) -> (Algorithm, bool) {
        if self.len <= sizes.one_hop_limit {
            return (Algorithm::Packets, false);
        }
        // Two hops of packets are quicker than any other algorithm, since those have fences.
        if sizes.maps_mailboxes && scattered_piece.is_some_and(|len| len <= sizes.packet_limit) {
            return (Algorithm::Packets, true);
        }
        if self.len <= sizes.packet_limit {
            return (Algorithm::Packets, false);
        }
        let is_long = self.len > sizes.one_round_limit;
        // On a CPU, a second meeting costs more than the copies of a short call.
        let is_worth_windows = is_long || !sizes.is_bound_by_arithmetic;
        if self.has_windows && is_worth_windows && self.suits_windows(sizes) {
            return (Algorithm::BetweenWindows, true);
        }
        // With two members, a scatter and a gather move as much as one hop does, but divide the arithmetic.
        let saves_work = sizes.size > 2 || sizes.size == 2 && sizes.is_bound_by_arithmetic;
        (Algorithm::Slots, is_long && saves_work)
    }

    fn suits_windows(&self, sizes: &PlanSizes) -> bool {
        match self.collective {
            Collective::AllToAll => !self.is_in_place,
            Collective::AllGather => true,
            Collective::Broadcast { .. } if sizes.size <= 2 => true,
            _ => self.len.is_multiple_of(VECTOR_BYTES) && self.len <= MOST_REDUCED_BYTES,
        }
    }

    /// Folds a call's hops into one pass between windows, in which a member reads its piece from its sources
    /// and stores it on its destinations.
    fn join_hops(&self, &PlanSizes { size, rank, .. }: &PlanSizes, call: &mut Call) {
        let members = |first, count| Members { first: first as u32, count: count as u32 };
        (call.sources, call.destinations) = match self.collective {
            Collective::AllReduce(_) => (members(0, size), members(rank, size)),
            Collective::Broadcast { root } if size > 2 => {
                let pieces = broadcast_pieces(size, self.len, root);
                // Any reduction of one source is a copy.
                let reduction = Reduction { data_type: data_type::I64, operator: operator::SUM };
                call.first = Hop { sent: pieces, received: pieces, reduction };
                (members(root, 1), members((root + 1) % size, size - 1))
            }
            _ => (members(0, size), members(rank, 1)),
        };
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
) -> (Hop, Hop) {
    let each = cut(len, len.div_ceil(size).next_multiple_of(LINE_BYTES), 0, size);
    let own = repeat(each, rank);
    let gather = Hop { sent: own, received: each, ..Hop::default() };
    (Hop { sent: each, received: own, reduction }, gather)
}

/// A broadcast as two hops. The root sends each byte once, and the other members pass their pieces
/// on to each other.
fn scattered_broadcast(
    &PlanSizes { size, rank, .. }: &PlanSizes,
    len: usize,
    root: usize,
) -> (Hop, Hop) {
    let each = broadcast_pieces(size, len, root);
    if rank == root {
        let idle = Hop { received: Pieces { count: 0, ..each }, ..Hop::default() };
        return (Hop { sent: each, ..Hop::default() }, idle);
    }
    let own = repeat(each, (rank + size - root - 1) % size);
    let gather = Hop { sent: own, received: each, ..Hop::default() };
    (Hop { received: only(own, root), ..Hop::default() }, gather)
}

/// A piece for each member but the root.
fn broadcast_pieces(size: usize, len: usize, root: usize) -> Pieces {
    cut(len, len.div_ceil(size - 1).next_multiple_of(LINE_BYTES), (root + 1) % size, size - 1)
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
