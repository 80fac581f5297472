//! What each call must leave in a member's destination, worked out sequentially.

use super::numbers::Type;
use fastrand::Rng;
use gin_rt::collectives::ReduceOp;

/// Every buffer has this many elements more than its call needs, which must stay as they are.
const SPARE: usize = 3;
/// The most elements that an offset skips.
const MOST_SKIPPED: usize = 16;
const UNWRITTEN: u8 = 0xa5;

/// Which collective a call is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllToAll,
    AllToAllV,
    AllGather,
    Broadcast,
    ReduceScatter,
    AllReduce,
    AllToAllUneven,
    Gather,
    Scatter,
    Reduce,
}

impl Kind {
    pub const ALL: [Self; 10] = [
        Self::AllToAll,
        Self::AllToAllV,
        Self::AllGather,
        Self::Broadcast,
        Self::ReduceScatter,
        Self::AllReduce,
        Self::AllToAllUneven,
        Self::Gather,
        Self::Scatter,
        Self::Reduce,
    ];

    pub fn reduces(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllReduce | Self::Reduce)
    }

    pub fn is_uneven(self) -> bool {
        matches!(self, Self::AllToAllV | Self::AllToAllUneven)
    }
}

/// The arguments of one call.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub kind: Kind,
    pub element: Type,
    /// In an uneven all-to-all, the most that a piece has.
    pub count: usize,
    pub op: ReduceOp,
    /// Modulo the team's size.
    pub root: usize,
    pub in_place: bool,
    pub in_windows: bool,
    /// Chooses the operands' offsets. With zero, they have none.
    pub shift: usize,
}

/// One member's buffers.
pub struct Contents {
    pub from: Vec<u8>,
    pub from_counts: Vec<u64>,
    pub to_before: Vec<u8>,
    pub to_after: Vec<u8>,
    pub to_counts: Vec<u64>,
}

impl Call {
    pub fn new(kind: Kind, element: Type, count: usize) -> Self {
        Self {
            kind,
            element,
            count,
            op: ReduceOp::Sum,
            root: 1,
            in_place: false,
            in_windows: false,
            shift: 0,
        }
    }

    pub fn has_one_buffer(&self) -> bool {
        self.kind == Kind::Broadcast || self.in_place && !self.kind.is_uneven()
    }

    /// The elements that member `me` skips of its destination and of its source. Only buffers' differ by member.
    fn skipped(&self, me: usize) -> [usize; 2] {
        if self.shift == 0 || self.kind == Kind::AllToAllV {
            return [0; 2];
        }
        let to = (self.shift + if self.in_windows { 0 } else { me }) % MOST_SKIPPED;
        [to, if self.has_one_buffer() { to } else { 3 * to % MOST_SKIPPED }]
    }

    /// The indices at which member `me` of `size` passes its destination and its source, if it gives any.
    pub fn offsets(&self, size: usize, me: usize) -> Option<[usize; 2]> {
        let [to, from] = self.skipped(me);
        let own = self.own_place(size, me) * self.count;
        (self.shift != 0).then_some(match self.kind {
            Kind::AllGather | Kind::Gather => [to, from + own],
            Kind::ReduceScatter | Kind::Scatter => [to + own, from],
            _ => [to, from],
        })
    }

    /// Which piece of its memory `member` uses for an operand that has just one.
    fn own_place(&self, size: usize, member: usize) -> usize {
        let has_both =
            member == self.root % size || !matches!(self.kind, Kind::Gather | Kind::Scatter);
        if self.in_place && has_both { member } else { 0 }
    }

    /// The counts of an uneven all-to-all, by sender and receiver.
    fn counts(&self, seed: u64, size: usize) -> Vec<Vec<usize>> {
        // A graph keeps the host's counts, so those do not change with the data.
        let mut rng =
            Rng::with_seed(if self.kind == Kind::AllToAllV { seed } else { self.count as u64 });
        let mut count = || [0, self.count, rng.usize(..=self.count)][rng.usize(..3)];
        (0..size).map(|_| (0..size).map(|_| count()).collect()).collect()
    }

    /// What member `me` receives and sends in `all_to_all_uneven`.
    pub fn host_counts(&self, size: usize, me: usize) -> [Vec<usize>; 2] {
        let counts = self.counts(0, size);
        [counts.iter().map(|counts| counts[me]).collect(), counts[me].clone()]
    }

    fn source_len(&self, size: usize) -> usize {
        let is_whole = matches!(self.kind, Kind::Broadcast | Kind::AllReduce | Kind::Reduce);
        SPARE + if is_whole { self.count } else { size * self.count }
    }

    /// The length of each of a member's two buffers.
    pub fn buffer_bytes(&self, size: usize) -> usize {
        (self.source_len(size) + MOST_SKIPPED) * self.element.bytes()
    }

    /// The buffers of member `me` of `size`.
    pub fn contents(&self, seed: u64, size: usize, me: usize) -> Contents {
        let mut rng = Rng::with_seed(seed);
        let piece = self.count * self.element.bytes();
        let len = self.source_len(size);
        let sources: Vec<_> = (0..size).map(|_| self.element.random(&mut rng, len)).collect();
        let counts = self.counts(seed, size);
        let root = self.root % size;

        let pieces = |place: &dyn Fn(usize) -> usize| -> Vec<&[u8]> {
            (0..size).map(|member| &sources[member][place(member) * piece..][..piece]).collect()
        };
        let own_place = |member| self.own_place(size, member);
        let (start, result) = match self.kind {
            Kind::AllToAll => (0, pieces(&|_| me).concat()),
            Kind::AllToAllV | Kind::AllToAllUneven => {
                let bytes = |counts: &[usize]| counts.iter().sum::<usize>() * self.element.bytes();
                let sent = sources.iter().zip(&counts);
                let sent = sent
                    .map(|(source, counts)| &source[bytes(&counts[..me])..bytes(&counts[..=me])]);
                (0, Vec::from_iter(sent).concat())
            }
            Kind::Gather | Kind::Reduce if me != root => (0, Vec::new()),
            Kind::Scatter => (own_place(me) * piece, pieces(&|_| me)[root].to_vec()),
            Kind::AllGather | Kind::Gather => (0, pieces(&own_place).concat()),
            Kind::Broadcast => (0, pieces(&|_| 0)[root].to_vec()),
            Kind::ReduceScatter => {
                (own_place(me) * piece, self.element.reduce(self.op, &pieces(&|_| me)))
            }
            Kind::AllReduce | Kind::Reduce => (0, self.element.reduce(self.op, &pieces(&|_| 0))),
        };
        let [to_start, from_start] = self.skipped(me).map(|skipped| skipped * self.element.bytes());
        let mut from = vec![!UNWRITTEN; self.buffer_bytes(size)];
        from[from_start..][..sources[me].len()].copy_from_slice(&sources[me]);
        let to_before =
            if self.has_one_buffer() { from.clone() } else { vec![UNWRITTEN; from.len()] };
        let mut to_after = to_before.clone();
        to_after[to_start + start..][..result.len()].copy_from_slice(&result);
        let to_counts = counts.iter().map(|counts| counts[me] as u64).collect();
        let from_counts = counts[me].iter().map(|&count| count as u64).collect();
        Contents { from, from_counts, to_before, to_after, to_counts }
    }
}
