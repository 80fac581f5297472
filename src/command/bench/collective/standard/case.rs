//! One size of one collective: its lengths, and the numbers that go in and must come out.

use crate::Communicator;
use crate::command::bench::flags::Op;

/// The root of a broadcast.
pub const ROOT: usize = 0;

/// Which collective runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllToAll,
    AllToAllV,
    AllGather,
    Broadcast,
    ReduceScatter,
    AllReduce,
}

/// One collective at one size, as one rank sees it. It computes the expected result on the host.
pub struct Case {
    pub kind: Kind,
    pub op: Op,
    /// The `count` argument of the call.
    pub count: usize,
    pub ranks: usize,
    pub rank: usize,
}

/// Element `index` of a rank's source, in the data set numbered `version`. It is a hash from -128 to 127, so
/// every element type holds it exactly, and `f32` holds the sums.
fn source_value(version: u64, rank: usize, index: usize) -> i64 {
    let key = index as u64 ^ (rank as u64) << 40 ^ version << 56;
    let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) as i64) >> 56
}

impl Case {
    /// `elements` is the length of a rank's longer buffer, which is rounded down to whole pieces.
    pub fn new(kind: Kind, op: Op, comm: &Communicator, elements: usize) -> Self {
        let ranks = comm.world_size();
        let rank = comm.rank();
        let has_one_piece = matches!(kind, Kind::Broadcast | Kind::AllReduce);
        Self {
            kind,
            op,
            count: if has_one_piece { elements } else { elements / ranks },
            ranks,
            rank,
        }
    }

    /// The elements of the longer buffer.
    pub fn longer_len(&self) -> usize {
        self.source_len().max(self.result_len())
    }

    /// The ratio of bus bandwidth to algorithm bandwidth.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.kind {
            Kind::Broadcast => 1.0,
            Kind::AllReduce => 2.0 * others,
            _ => others,
        }
    }

    /// The elements that each of two ranks sends the other in an all-to-all. Those of `AllToAllV` range
    /// from nearly none to nearly twice the count.
    pub fn piece_len(&self, a: usize, b: usize) -> usize {
        match self.kind {
            Kind::AllToAllV => self.count * (2 * ((a + b) % self.ranks) + 1) / self.ranks,
            _ => self.count,
        }
    }

    pub fn source_len(&self) -> usize {
        match self.kind {
            Kind::AllGather | Kind::Broadcast | Kind::AllReduce => self.count,
            _ => self.piece_offset(self.rank, self.ranks),
        }
    }

    pub fn result_len(&self) -> usize {
        match self.kind {
            Kind::ReduceScatter | Kind::Broadcast | Kind::AllReduce => self.count,
            _ => self.piece_offset(self.rank, self.ranks),
        }
    }

    /// Where the piece for `receiver` starts in the source of `sender`.
    fn piece_offset(&self, sender: usize, receiver: usize) -> usize {
        (0..receiver).map(|earlier| self.piece_len(sender, earlier)).sum()
    }

    /// What this rank passes in.
    pub fn source(&self, version: u64) -> impl Iterator<Item = i64> {
        (0..self.source_len()).map(move |index| source_value(version, self.rank, index))
    }

    /// What this rank must get.
    pub fn result(&self, version: u64) -> Box<dyn Iterator<Item = i64> + '_> {
        let piece_from = move |sender, start: usize| {
            (start..start + self.piece_len(sender, self.rank))
                .map(move |index| source_value(version, sender, index))
        };
        let reduced = move |index| {
            let values = (0..self.ranks).map(move |rank| source_value(version, rank, index));
            match self.op {
                Op::Sum => values.sum(),
                Op::Min => values.fold(i64::MAX, i64::min),
                Op::Max => values.fold(i64::MIN, i64::max),
            }
        };
        let senders = 0..self.ranks;
        let own_start = self.rank * self.count;
        match self.kind {
            Kind::AllToAll | Kind::AllToAllV => {
                Box::new(senders.flat_map(move |sender| {
                    piece_from(sender, self.piece_offset(sender, self.rank))
                }))
            }
            Kind::AllGather => Box::new(senders.flat_map(move |sender| piece_from(sender, 0))),
            Kind::Broadcast => Box::new(piece_from(ROOT, 0)),
            Kind::ReduceScatter => Box::new((own_start..own_start + self.count).map(reduced)),
            Kind::AllReduce => Box::new((0..self.count).map(reduced)),
        }
    }
}
