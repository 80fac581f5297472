//! What each call must leave in a member's destination, worked out sequentially.

use super::numbers::Type;
use fastrand::Rng;
use gin_rt::collectives::ReduceOp;

/// Every buffer has this many elements more than its call needs, which must stay as they are.
const SPARE: usize = 3;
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
}

impl Kind {
    pub const ALL: [Self; 6] = [
        Self::AllToAll,
        Self::AllToAllV,
        Self::AllGather,
        Self::Broadcast,
        Self::ReduceScatter,
        Self::AllReduce,
    ];

    pub fn reduces(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllReduce)
    }
}

/// The arguments of one call.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub kind: Kind,
    pub element: Type,
    /// In an all-to-all-v, the most that a piece has.
    pub count: usize,
    pub op: ReduceOp,
    /// Modulo the team's size.
    pub root: usize,
    pub in_place: bool,
    pub in_windows: bool,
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
        }
    }

    pub fn has_one_buffer(&self) -> bool {
        self.kind == Kind::Broadcast || self.in_place && self.kind != Kind::AllToAllV
    }

    /// The buffers of member `me` of `size`. Their lengths do not depend on `seed`.
    pub fn contents(&self, seed: u64, size: usize, me: usize) -> Contents {
        let mut rng = Rng::with_seed(seed);
        let piece = self.count * self.element.bytes();
        let is_whole = matches!(self.kind, Kind::Broadcast | Kind::AllReduce);
        let len = if is_whole { self.count } else { size * self.count } + SPARE;
        let sources: Vec<_> = (0..size).map(|_| self.element.random(&mut rng, len)).collect();
        let mut count = || [0, self.count, rng.usize(..=self.count)][rng.usize(..3)] as u64;
        let counts: Vec<Vec<_>> = (0..size).map(|_| (0..size).map(|_| count()).collect()).collect();

        let pieces = |place: &dyn Fn(usize) -> usize| -> Vec<&[u8]> {
            (0..size).map(|member| &sources[member][place(member) * piece..][..piece]).collect()
        };
        let own_place = |member| if self.in_place { member } else { 0 };
        let (start, result) = match self.kind {
            Kind::AllToAll => (0, pieces(&|_| me).concat()),
            Kind::AllToAllV => {
                let bytes =
                    |counts: &[u64]| counts.iter().sum::<u64>() as usize * self.element.bytes();
                let sent = sources.iter().zip(&counts);
                let sent = sent
                    .map(|(source, counts)| &source[bytes(&counts[..me])..bytes(&counts[..=me])]);
                (0, Vec::from_iter(sent).concat())
            }
            Kind::AllGather => (0, pieces(&own_place).concat()),
            Kind::Broadcast => (0, pieces(&|_| 0)[self.root % size].to_vec()),
            Kind::ReduceScatter => {
                (own_place(me) * piece, self.element.reduce(self.op, &pieces(&|_| me)))
            }
            Kind::AllReduce => (0, self.element.reduce(self.op, &pieces(&|_| 0))),
        };
        let from = sources[me].clone();
        let to_before =
            if self.has_one_buffer() { from.clone() } else { vec![UNWRITTEN; from.len()] };
        let mut to_after = to_before.clone();
        to_after[start..][..result.len()].copy_from_slice(&result);
        let to_counts = counts.iter().map(|counts| counts[me]).collect();
        Contents { from, from_counts: counts[me].clone(), to_before, to_after, to_counts }
    }
}
