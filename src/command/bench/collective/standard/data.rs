//! A case's memory on the device.

use super::case::{Case, Kind, ROOT};
use crate::collectives::{Number, Operand, ReduceOp, Standard};
use crate::command::bench::flags::Op;
use crate::device::{Bf16, F16};
use crate::{Buffer, Communicator, Result, Stream, Window};
use std::convert::identity;

/// What a destination holds before the call. No source or result has this value.
const UNWRITTEN: i64 = 1 << 30;

/// An element type of these benchmarks.
pub trait Element: Number + PartialEq {
    /// The value nearest to `number`.
    fn nearest(number: i64) -> Self;
}

macro_rules! elements {
    ($($type:ty: $convert:expr),+) => {$(
        impl Element for $type {
            fn nearest(number: i64) -> Self {
                $convert(number as _)
            }
        }
    )+};
}

elements!(f32: identity, f64: identity, i32: identity, i64: identity);
elements!(F16: F16::from_f32, Bf16: Bf16::from_f32);

/// The destination and the source of a call, in that order.
enum Operands<T> {
    Buffers([Buffer<T>; 2]),
    Windows([Window<T>; 2]),
}

/// The device memory of one case.
pub struct Data<'a, T> {
    case: &'a Case,
    operands: Operands<T>,
    /// The counts that `all_to_all_v` receives, and those that it sends.
    to_counts: Buffer<u64>,
    from_counts: Buffer<u64>,
}

impl<'a, T: Element> Data<'a, T> {
    /// Collective.
    pub fn new(comm: &Communicator, case: &'a Case, in_windows: bool) -> Result<Self> {
        let to_len = case.result_len();
        let from_len = case.source_len();
        let operands = if in_windows {
            Operands::Windows([comm.window(to_len)?, comm.window(from_len)?])
        } else {
            Operands::Buffers([comm.buffer(to_len)?, comm.buffer(from_len)?])
        };
        let counts = (0..case.ranks).map(|peer| case.piece_len(case.rank, peer) as u64);
        let from_counts = comm.buffer_from(&Vec::from_iter(counts))?;
        Ok(Self { case, operands, to_counts: comm.buffer(case.ranks)?, from_counts })
    }

    fn buffers(&self) -> [&Buffer<T>; 2] {
        match &self.operands {
            Operands::Buffers([to, from]) => [to, from],
            Operands::Windows([to, from]) => [to, from],
        }
    }

    /// Writes the data set numbered `version` to the source, and marks the destination as unwritten.
    pub fn fill(&self, version: u64) -> Result<()> {
        let [to, from] = self.buffers();
        let case = self.case;
        to.write(0, &vec![T::nearest(UNWRITTEN); to.len()])?;
        let source = if case.kind == Kind::Broadcast && case.rank == ROOT { to } else { from };
        source.write(0, &Vec::from_iter(case.source(version).map(T::nearest)))
    }

    /// The elements and counts that differ from the expected result for that data set.
    pub fn count_wrong(&self, version: u64) -> Result<u64> {
        let results = self.buffers()[0].to_vec()?.into_iter().zip(self.case.result(version));
        let mut wrong = results.filter(|&(got, expected)| got != T::nearest(expected)).count();
        if self.case.kind == Kind::AllToAllV {
            let counts = self.to_counts.to_vec()?.into_iter().zip(self.from_counts.to_vec()?);
            wrong += counts.filter(|(got, expected)| got != expected).count();
        }
        Ok(wrong as u64)
    }

    /// Queues one call of the collective.
    pub fn queue(&self, plan: &Standard, stream: &Stream) -> Result<()> {
        match &self.operands {
            Operands::Buffers(buffers) => self.queue_on(plan, stream, buffers),
            Operands::Windows(windows) => self.queue_on(plan, stream, windows),
        }
    }

    fn queue_on(
        &self,
        plan: &Standard,
        stream: &Stream,
        [to, from]: &[impl Operand<T>; 2],
    ) -> Result<()> {
        let count = self.case.count;
        let op = match self.case.op {
            Op::Sum => ReduceOp::Sum,
            Op::Min => ReduceOp::Min,
            Op::Max => ReduceOp::Max,
        };
        match self.case.kind {
            Kind::AllToAll => plan.all_to_all(stream, to, from, count),
            Kind::AllToAllV => {
                let [to, from] = self.buffers();
                plan.all_to_all_v(stream, to, &self.to_counts, from, &self.from_counts)
            }
            Kind::AllGather => plan.all_gather(stream, to, from, count),
            Kind::Broadcast => plan.broadcast(stream, to, count, ROOT),
            Kind::ReduceScatter => plan.reduce_scatter(stream, to, from, count, op),
            Kind::AllReduce => plan.all_reduce(stream, to, from, count, op),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::StandardOptions;

    #[test]
    fn unwritten_stale_and_wrong_results_are_counted() {
        let counts = crate::run_local(2, &crate::Config::default(), |comm| -> Result<_> {
            let plan = Standard::new(comm, &comm.world()?, &StandardOptions::default())?;
            let case = Case::new(Kind::AllReduce, Op::Sum, comm, 10);
            let data = Data::<i32>::new(comm, &case, false)?;
            data.fill(0)?;
            let unwritten = data.count_wrong(0)?;
            data.buffers()[1].write(3, &[1000])?;
            data.queue(&plan, comm.stream())?;
            comm.stream().synchronize()?;
            Ok([unwritten, data.count_wrong(1)?, data.count_wrong(0)?])
        });
        assert_eq!(counts.unwrap(), [[10, 10, 1]; 2]);
    }
}
