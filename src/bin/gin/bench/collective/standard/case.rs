//! One size of one collective: its lengths, and the numbers that go in and must come out.

use clap::ValueEnum;
use gin_rt::Communicator;

pub const ROOT: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllToAll,
    AllToAllV,
    AllGather,
    Broadcast,
    ReduceScatter,
    AllReduce,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Op {
    Sum,
    Min,
    Max,
}

pub struct Case {
    pub kind: Kind,
    pub op: Op,
    /// The call's count.
    pub count: usize,
    pub ranks: usize,
    pub rank: usize,
}

/// Element `index` of a rank's source. Every type holds it exactly, and `f32` holds the sums.
fn number(version: u64, rank: usize, index: usize) -> i64 {
    let key = index as u64 ^ (rank as u64) << 40 ^ version << 56;
    let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) as i64) >> 56
}

impl Case {
    /// `elements` is the length of a rank's longer buffer, which is rounded down to whole pieces.
    pub fn new(kind: Kind, op: Op, comm: &Communicator, elements: usize) -> Self {
        let ranks = comm.world_size();
        let rank = comm.rank();
        let is_whole = matches!(kind, Kind::Broadcast | Kind::AllReduce);
        Self { kind, op, count: if is_whole { elements } else { elements / ranks }, ranks, rank }
    }

    /// The elements of the longer buffer.
    pub fn total(&self) -> usize {
        self.source_len().max(self.result_len())
    }

    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.kind {
            Kind::Broadcast => 1.0,
            Kind::AllReduce => 2.0 * others,
            _ => others,
        }
    }

    /// The elements that each of two ranks sends the other in an all-to-all. Uneven pieces run from
    /// nearly none to nearly twice the count.
    pub fn piece(&self, a: usize, b: usize) -> usize {
        match self.kind {
            Kind::AllToAllV => self.count * (2 * ((a + b) % self.ranks) + 1) / self.ranks,
            _ => self.count,
        }
    }

    pub fn source_len(&self) -> usize {
        match self.kind {
            Kind::AllGather | Kind::Broadcast | Kind::AllReduce => self.count,
            _ => self.pieces_before(self.rank, self.ranks),
        }
    }

    pub fn result_len(&self) -> usize {
        match self.kind {
            Kind::ReduceScatter | Kind::Broadcast | Kind::AllReduce => self.count,
            _ => self.pieces_before(self.rank, self.ranks),
        }
    }

    fn pieces_before(&self, sender: usize, receiver: usize) -> usize {
        (0..receiver).map(|earlier| self.piece(sender, earlier)).sum()
    }

    pub fn source(&self, version: u64) -> impl Iterator<Item = i64> {
        (0..self.source_len()).map(move |index| number(version, self.rank, index))
    }

    pub fn result(&self, version: u64) -> Box<dyn Iterator<Item = i64> + '_> {
        let from = move |sender, start: usize| {
            (start..start + self.piece(sender, self.rank))
                .map(move |at| number(version, sender, at))
        };
        let reduced = move |index| {
            let numbers = (0..self.ranks).map(move |rank| number(version, rank, index));
            match self.op {
                Op::Sum => numbers.sum(),
                Op::Min => numbers.fold(i64::MAX, i64::min),
                Op::Max => numbers.fold(i64::MIN, i64::max),
            }
        };
        let senders = 0..self.ranks;
        let own = self.rank * self.count;
        match self.kind {
            Kind::AllToAll | Kind::AllToAllV => Box::new(
                senders.flat_map(move |sender| from(sender, self.pieces_before(sender, self.rank))),
            ),
            Kind::AllGather => Box::new(senders.flat_map(move |sender| from(sender, 0))),
            Kind::Broadcast => Box::new(from(ROOT, 0)),
            Kind::ReduceScatter => Box::new((own..own + self.count).map(reduced)),
            Kind::AllReduce => Box::new((0..self.count).map(reduced)),
        }
    }
}
