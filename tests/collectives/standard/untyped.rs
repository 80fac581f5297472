//! The untyped calls, on memory that was made of bytes.

use super::numbers::{OPS, Type};
use super::reference::{Call, Contents, Kind};
use super::trial::{Prepared, Trial, prepare};
use crate::rounds::{assert_fails, assert_mismatch};
use crate::support::{Paths, run};
use bytemuck::cast_slice;
use gin_rt::collectives::{ReduceOp, Standard, UntypedOperand};
use gin_rt::{
    Buffer, Communicator, DataType, ErrorKind, Result, Stream, Team, UntypedBuffer, Window,
};

fn data_type(element: Type) -> DataType {
    format!("{element:?}").parse().unwrap()
}

/// A call through the untyped methods, with its memory.
pub struct Untyped {
    call: Call,
    size: usize,
    me: usize,
    to: Window<u8>,
    from: Window<u8>,
    to_counts: Buffer<u8>,
    from_counts: Buffer<u8>,
}

impl Untyped {
    pub fn new(comm: &Communicator, call: Call, team: &Team, bytes: usize) -> Result<Self> {
        let size = team.size();
        Ok(Self {
            call,
            size,
            me: team.rank(),
            to: comm.window(bytes)?,
            from: comm.window(bytes)?,
            to_counts: comm.buffer(8 * size)?,
            from_counts: comm.buffer(8 * size)?,
        })
    }

    fn operand<'a>(&self, window: &'a Window<u8>) -> UntypedOperand<'a> {
        if self.call.in_windows { window.untyped().into() } else { Buffer::untyped(window).into() }
    }
}

impl Prepared for Untyped {
    fn fill(&self, contents: &Contents) -> Result<()> {
        self.to.write(0, &contents.to_before)?;
        self.from.write(0, &contents.from)?;
        self.from_counts.write(0, cast_slice(&contents.from_counts))
    }

    fn queue(&self, plan: &Standard, stream: &Stream) -> Result<()> {
        let Call { kind, count, op, root, element, .. } = self.call;
        let data_type = data_type(element);
        let root = root % self.size;
        let mut to = self.operand(&self.to);
        let mut from = if self.call.has_one_buffer() { to } else { self.operand(&self.from) };
        if let Some([to_index, from_index]) = self.call.offsets(self.size, self.me) {
            to = to.at(to_index * element.bytes());
            from = from.at(from_index * element.bytes());
        }
        match kind {
            Kind::AllToAll => plan.all_to_all_untyped(stream, to, from, count, data_type),
            Kind::AllToAllV => {
                let [to_counts, from_counts] =
                    [&self.to_counts, &self.from_counts].map(|it| it.untyped().into());
                plan.all_to_all_v_untyped(stream, to, to_counts, from, from_counts, data_type)
            }
            Kind::AllToAllUneven => {
                let [to_counts, from_counts] = self.call.host_counts(self.size, self.me);
                plan.all_to_all_uneven_untyped(
                    stream,
                    to,
                    &to_counts,
                    from,
                    &from_counts,
                    data_type,
                )
            }
            Kind::Gather => plan.gather_untyped(stream, to, from, count, data_type, root),
            Kind::Scatter => plan.scatter_untyped(stream, to, from, count, data_type, root),
            Kind::Reduce => plan.reduce_untyped(stream, to, from, count, data_type, op, root),
            Kind::AllGather => plan.all_gather_untyped(stream, to, from, count, data_type),
            Kind::Broadcast => plan.broadcast_untyped(stream, to, count, data_type, root),
            Kind::ReduceScatter => {
                plan.reduce_scatter_untyped(stream, to, from, count, data_type, op)
            }
            Kind::AllReduce => plan.all_reduce_untyped(stream, to, from, count, data_type, op),
        }
    }

    fn fault(&self, contents: &Contents) -> Result<Option<String>> {
        if self.to.to_vec()? != contents.to_after {
            return Ok(Some("the destination is wrong".into()));
        }
        let has_counts = self.to_counts.to_vec()? == cast_slice::<u64, u8>(&contents.to_counts);
        Ok((self.call.kind == Kind::AllToAllV && !has_counts)
            .then(|| "the counts are wrong".into()))
    }
}

#[test]
fn every_kind_of_call_is_right_for_every_type() {
    for paths in [Paths::Direct, Paths::Nodes(2)] {
        run(3, paths, |comm| {
            let plan = Standard::new(comm, &comm.world()?, &Trial::cramped())?;
            let mut rng = fastrand::Rng::with_seed(1);
            for kind in Kind::ALL {
                for element in Type::NUMBERS {
                    let count = [0, 4, 37, 160][rng.usize(..4)];
                    let call = Call {
                        op: OPS[rng.usize(..3)],
                        in_place: rng.bool(),
                        in_windows: rng.bool(),
                        ..Call::new(kind, element, count)
                    };
                    let contents = call.contents(rng.u64(..), 3, comm.rank());
                    let untyped = Untyped::new(comm, call, &comm.world()?, contents.from.len())?;
                    untyped.fill(&contents)?;
                    untyped.queue(&plan, comm.stream())?;
                    comm.stream().synchronize()?;
                    assert_eq!(untyped.fault(&contents)?, None, "{call:?}");
                }
            }
            comm.host_barrier()
        });
    }
}

#[test]
fn typed_and_untyped_members_make_the_same_call() {
    run(2, Paths::Direct, |comm| {
        let plan = Standard::new(comm, &comm.world()?, &Trial::cramped())?;
        for (kind, element) in Kind::ALL.into_iter().zip(Type::NUMBERS.repeat(2)) {
            let call = Call::new(kind, element, 6);
            let contents = call.contents(0, 2, comm.rank());
            let bytes = contents.from.len();
            let world = comm.world()?;
            let forms: [Box<dyn Prepared>; 2] = [
                prepare(comm, call, &world, bytes)?,
                Box::new(Untyped::new(comm, call, &world, bytes)?),
            ];
            let own = &forms[comm.rank()];
            own.fill(&contents)?;
            own.queue(&plan, comm.stream())?;
            comm.stream().synchronize()?;
            assert_eq!(own.fault(&contents)?, None, "{call:?}");
        }
        comm.host_barrier()
    });
}

#[test]
fn a_type_that_does_not_suit_the_call_or_its_memory_is_refused() {
    run(2, Paths::Direct, |comm| {
        let plan = Standard::new(comm, &comm.world()?, &Trial::cramped())?;
        let bytes = comm.buffer::<u8>(15)?;
        let floats = comm.buffer::<f32>(4)?;
        let sum = |buffer: &UntypedBuffer, count, data_type| {
            let data = UntypedOperand::from(buffer);
            plan.all_reduce_untyped(comm.stream(), data, data, count, data_type, ReduceOp::Sum)
        };
        let invalid = ErrorKind::InvalidInput;
        for (data_type, op, words) in [
            (DataType::F32, ReduceOp::BitOr, "f32 cannot be reduced by BitOr"),
            (DataType::I32, ReduceOp::PreMulSum(2.0), "i32 cannot be reduced by PreMulSum(2.0)"),
            (DataType::Bool, ReduceOp::Avg, "bool cannot be reduced by Avg"),
            (DataType::F32, ReduceOp::PreMulSum(f64::NAN), "is not finite"),
        ] {
            let data = bytes.untyped().into();
            assert_fails(
                plan.all_reduce_untyped(comm.stream(), data, data, 1, data_type, op),
                invalid,
                words,
            );
        }
        assert_fails(sum(&bytes, 4, DataType::F32), invalid, "needs 4 elements, but has 3");
        assert_fails(sum(&floats, 1, DataType::F64), invalid, "has elements of 4 bytes");

        sum(&bytes, 3, [DataType::F32, DataType::I32][comm.rank()])?;
        assert_mismatch(comm.stream().synchronize(), &["of 3 f32", "of 3 i32"]);
        comm.host_barrier()
    });
}
