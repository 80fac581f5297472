//! Chooses a call's algorithm, and lays out its pieces for the kernel. All lengths are in bytes.

use super::operators::ReduceOp;
use super::sizes::{MOST_REDUCED_BYTES, PlanSizes};
use gin_standard_kernels::{
    Call, Hop, LINE_BYTES, Members, Pieces, Pipeline, Reduction, VECTOR_BYTES, data_type, operator,
};

/// The kind of a call whose counts the host knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllToAll,
    AllGather,
    Broadcast { root: usize },
    Gather { root: usize },
    Scatter { root: usize },
    Reduce { op: ReduceOp, root: usize },
    ReduceScatter(ReduceOp),
    AllReduce(ReduceOp),
    Barrier,
}

/// A call whose arguments have been checked.
pub struct Request {
    pub collective: Collective,
    /// The kernels' form of its operator, if it has one.
    pub reduction: Reduction,
    /// The bytes of the call's count of elements.
    pub len: usize,
    /// Whether it is in place, with operands that start together.
    pub is_in_place: bool,
    /// Whether the destination and the source are both windows that every member maps.
    pub has_windows: bool,
    /// Whether both start on a vector.
    pub is_aligned: bool,
}

/// The way in which a call's data moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Algorithm {
    Packets,
    /// Through slots, with a signal for each.
    Slots,
    /// Through slots that all members map, with meetings.
    DirectSlots,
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
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Reduce { .. } => "reduce",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllReduce(_) => "all_reduce",
            Self::Barrier => "barrier",
        }
    }

    pub fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast { root }
            | Self::Gather { root }
            | Self::Scatter { root }
            | Self::Reduce { root, .. } => Some(root),
            _ => None,
        }
    }

    pub fn operator(self) -> Option<ReduceOp> {
        match self {
            Self::Reduce { op, .. } | Self::ReduceScatter(op) | Self::AllReduce(op) => Some(op),
            _ => None,
        }
    }

    /// How many times the call's count `member`'s destination and source hold.
    pub fn pieces(self, size: usize, member: usize) -> [usize; 2] {
        let on_root = |pieces| if self.root() == Some(member) { pieces } else { 0 };
        match self {
            Self::AllToAll => [size, size],
            Self::AllGather => [size, 1],
            Self::Gather { .. } => [on_root(size), 1],
            Self::Scatter { .. } => [1, on_root(size)],
            Self::Reduce { .. } => [on_root(1), 1],
            Self::ReduceScatter(_) => [1, size],
            Self::Broadcast { .. } | Self::AllReduce(_) => [1, 1],
            Self::Barrier => [0, 0],
        }
    }
}

impl Request {
    pub fn schedule(&self, sizes: &PlanSizes) -> Schedule {
        let Self { collective, len, .. } = *self;
        let scattered = match collective {
            Collective::AllReduce(_) => Some(scattered_reduction(sizes, len)),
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
            Algorithm::BetweenWindows if self.reduction.is_some() => sizes.reduced_share(piece),
            _ => sizes.bulk_share(piece),
        };
        let mut call = Call {
            first,
            second: second.unwrap_or_default(),
            reduction: self.reduction,
            hops: 1 + usize::from(second.is_some()),
            share,
            slot: sizes.slot,
            packet_slot: sizes.packet_slot as u32,
            ..Call::default()
        };
        match algorithm {
            Algorithm::Packets => {}
            Algorithm::BetweenWindows => self.join_hops(sizes, &mut call),
            _ => call.pipeline = self.pipeline(&call, algorithm == Algorithm::DirectSlots),
        }
        Schedule { algorithm, blocks: piece.div_ceil(share), call }
    }

    /// The algorithm, and whether the call scatters and then gathers. A call that can has a `scattered_piece`.
    fn choose(&self, sizes: &PlanSizes, scattered_piece: Option<usize>) -> (Algorithm, bool) {
        let is_long = self.len > sizes.one_round_limit;
        // With two members, a scatter and a gather move as much as one hop does, but divide the arithmetic.
        let saves_work = sizes.size > 2 || sizes.size == 2 && sizes.is_bound_by_arithmetic;
        if self.reduction.is_rare() {
            return (Algorithm::Slots, is_long && sizes.size > 1);
        }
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
        // On a CPU, a second meeting costs more than the copies of a short call.
        let is_worth_windows = is_long || !sizes.is_bound_by_arithmetic;
        if self.has_windows && is_worth_windows && self.suits_windows(sizes) {
            return (Algorithm::BetweenWindows, true);
        }
        let algorithm =
            if sizes.maps_mailboxes { Algorithm::DirectSlots } else { Algorithm::Slots };
        (algorithm, is_long && saves_work)
    }

    fn suits_windows(&self, sizes: &PlanSizes) -> bool {
        match self.collective {
            Collective::AllToAll => !self.is_in_place,
            Collective::AllGather => true,
            Collective::Broadcast { .. } if sizes.size <= 2 => true,
            // Most members have no second operand.
            Collective::Gather { .. } | Collective::Scatter { .. } | Collective::Reduce { .. } => {
                false
            }
            _ => {
                self.is_aligned
                    && self.len.is_multiple_of(VECTOR_BYTES)
                    && self.len <= MOST_REDUCED_BYTES
            }
        }
    }

    /// The order of the work of a `call` through slots.
    fn pipeline(&self, call: &Call, is_direct: bool) -> Pipeline {
        let has_one_piece =
            matches!(self.collective, Collective::AllGather | Collective::Broadcast { .. });
        let period = if is_direct { 1 } else { call.hops };
        Pipeline {
            last_step: ((call.share.div_ceil(call.slot) - 1) * period + call.hops) as u32,
            period: period as u16,
            publishes: (is_direct && (call.hops == 2 || has_one_piece)).into(),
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
                call.reduction =
                    Reduction { data_type: data_type::I64, operator: operator::SUM, scale: 0 };
                call.first = Hop { sent: pieces, received: pieces };
                (members(root, 1), members((root + 1) % size, size - 1))
            }
            _ => (members(0, size), members(rank, 1)),
        };
    }

    /// The call as one hop, in which every member sends each of the others all that that one needs.
    fn single_hop(&self, &PlanSizes { size, rank, .. }: &PlanSizes) -> Hop {
        let each = cut(size * self.len, self.len, 0, size);
        let all = repeat(each, 0);
        let own = if self.is_in_place { repeat(each, rank) } else { all };
        let on_root =
            |pieces| if self.collective.root() == Some(rank) { pieces } else { Pieces::default() };
        let (sent, received) = match self.collective {
            Collective::AllToAll | Collective::Barrier => (each, each),
            Collective::AllGather => (own, each),
            Collective::Broadcast { root } => (on_root(all), only(all, root)),
            Collective::Gather { root } => (only(own, root), on_root(each)),
            Collective::Scatter { root } => (on_root(each), only(own, root)),
            Collective::Reduce { root, .. } => (only(all, root), on_root(all)),
            Collective::ReduceScatter(_) => (each, own),
            Collective::AllReduce(_) => (all, all),
        };
        Hop { sent, received }
    }
}

/// An allreduce as two hops: a reduce-scatter, and then an allgather.
fn scattered_reduction(&PlanSizes { size, rank, .. }: &PlanSizes, len: usize) -> (Hop, Hop) {
    let each = cut(len, len.div_ceil(size).next_multiple_of(LINE_BYTES), 0, size);
    let own = repeat(each, rank);
    (Hop { sent: each, received: own }, Hop { sent: own, received: each })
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
    let gather = Hop { sent: own, received: each };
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
