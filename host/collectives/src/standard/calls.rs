//! The public calls of a [`Standard`] plan. Each has a generic form, and an untyped one for callers that
//! know the element type only at run time. Both queue the same call, so members may mix them.

use super::operands::{Operand, UntypedOperand};
use super::operators::{Number, ReduceOp};
use super::plan::Standard;
use super::schedule::Collective;
use crate::element::ElementType;
use gin_device::Pod;
use gin_host::{Buffer, DataType, Result, Stream};

impl Standard {
    /// Sends piece `m` of `from` to member `m`, and stores what member `m` sends as piece `m` of
    /// `to`. Pieces have `count` elements.
    pub fn all_to_all<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
    ) -> Result<()> {
        self.copy(stream, Collective::AllToAll, to, from, count)
    }

    /// Sends the next `from_counts[m]` elements of `from` to each member `m` in turn. What arrives is
    /// packed into `to` in the members' order, and its counts are stored in `to_counts`. The kernel
    /// reads the counts, so earlier work on the stream can make them. It does not work in place.
    ///
    /// Bad counts are errors of [`Stream::synchronize`], and the plan stays usable. If a member's add
    /// up to more than its `from` holds, all members get the error and store nothing. If more
    /// arrives than `to` holds, that member alone gets the error, and stores only `to_counts`.
    pub fn all_to_all_v<T: Pod>(
        &self,
        stream: &Stream,
        to: &Buffer<T>,
        to_counts: &Buffer<u64>,
        from: &Buffer<T>,
        from_counts: &Buffer<u64>,
    ) -> Result<()> {
        let to = [to.untyped().into(), to_counts.untyped().into()];
        let from = [from.untyped().into(), from_counts.untyped().into()];
        self.queue_all_to_all_v(stream, to, from, ElementType::of::<T>())
    }

    /// As [`all_to_all_v`](Self::all_to_all_v), but the host knows the counts, and `to_counts[m]` says how many
    /// elements member `m` will send.
    ///
    /// If any member expects another count than it is sent, [`Stream::synchronize`] fails on every member with
    /// [`Mismatch`](gin_host::ErrorKind::Mismatch). Nothing is stored, and the plan stays usable.
    pub fn all_to_all_uneven<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        to_counts: &[usize],
        from: &impl Operand<T>,
        from_counts: &[usize],
    ) -> Result<()> {
        let to = (to.to_untyped(), to_counts);
        let from = (from.to_untyped(), from_counts);
        self.queue_all_to_all_uneven(stream, to, from, ElementType::of::<T>())
    }

    /// Stores the `count` elements of member `m`'s `from` as piece `m` of every member's `to`. In
    /// place, each member's elements are already in its own piece.
    pub fn all_gather<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
    ) -> Result<()> {
        self.copy(stream, Collective::AllGather, to, from, count)
    }

    /// As [`all_gather`](Self::all_gather), but only member `root` receives. The others do not use `to`, and may
    /// pass `from` for it.
    pub fn gather<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
        root: usize,
    ) -> Result<()> {
        self.copy(stream, Collective::Gather { root }, to, from, count)
    }

    /// Stores piece `m` of member `root`'s `from` in member `m`'s `to`. Pieces have `count` elements. The others do
    /// not use `from`, and may pass `to` for it. In place, the root's piece stays where it is.
    pub fn scatter<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
        root: usize,
    ) -> Result<()> {
        self.copy(stream, Collective::Scatter { root }, to, from, count)
    }

    /// Copies the first `count` elements of member `root`'s `data` to every other member's.
    pub fn broadcast<T: Pod>(
        &self,
        stream: &Stream,
        data: &impl Operand<T>,
        count: usize,
        root: usize,
    ) -> Result<()> {
        self.copy(stream, Collective::Broadcast { root }, data, data, count)
    }

    /// As [`all_reduce`](Self::all_reduce), but only member `root` gets the result. The others do not use `to`, and
    /// may pass `from` for it.
    pub fn reduce<T: Number>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        let operands = [to.to_untyped(), from.to_untyped()];
        self.queue_reduction(stream, Collective::Reduce { op, root }, operands, count, T::DATA_TYPE)
    }

    /// Combines piece `m` of every member's `from` into member `m`'s `to`. Pieces have `count`
    /// elements. In place, each member's result replaces its own piece.
    pub fn reduce_scatter<T: Number>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
        op: ReduceOp,
    ) -> Result<()> {
        let operands = [to.to_untyped(), from.to_untyped()];
        self.queue_reduction(stream, Collective::ReduceScatter(op), operands, count, T::DATA_TYPE)
    }

    /// Combines the first `count` elements of every member's `from` into every member's `to`.
    pub fn all_reduce<T: Number>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
        op: ReduceOp,
    ) -> Result<()> {
        let operands = [to.to_untyped(), from.to_untyped()];
        self.queue_reduction(stream, Collective::AllReduce(op), operands, count, T::DATA_TYPE)
    }

    fn copy<T>(
        &self,
        stream: &Stream,
        collective: Collective,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
    ) -> Result<()> {
        let operands = [to.to_untyped(), from.to_untyped()];
        self.queue_copy(stream, collective, operands, count, ElementType::of::<T>())
    }
}

/// The same calls for bindings to other languages. Counts are in elements of `data_type`.
impl Standard {
    /// [`all_to_all`](Self::all_to_all) of elements of `data_type`.
    pub fn all_to_all_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
    ) -> Result<()> {
        self.queue_copy(stream, Collective::AllToAll, [to, from], count, data_type.into())
    }

    /// [`all_to_all_v`](Self::all_to_all_v) of elements of `data_type`. The counts are `u64`s.
    pub fn all_to_all_v_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        to_counts: UntypedOperand,
        from: UntypedOperand,
        from_counts: UntypedOperand,
        data_type: DataType,
    ) -> Result<()> {
        self.queue_all_to_all_v(stream, [to, to_counts], [from, from_counts], data_type.into())
    }

    /// [`all_to_all_uneven`](Self::all_to_all_uneven) of elements of `data_type`.
    pub fn all_to_all_uneven_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        to_counts: &[usize],
        from: UntypedOperand,
        from_counts: &[usize],
        data_type: DataType,
    ) -> Result<()> {
        self.queue_all_to_all_uneven(stream, (to, to_counts), (from, from_counts), data_type.into())
    }

    /// [`all_gather`](Self::all_gather) of elements of `data_type`.
    pub fn all_gather_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
    ) -> Result<()> {
        self.queue_copy(stream, Collective::AllGather, [to, from], count, data_type.into())
    }

    /// [`gather`](Self::gather) of elements of `data_type`.
    pub fn gather_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
        root: usize,
    ) -> Result<()> {
        self.queue_copy(stream, Collective::Gather { root }, [to, from], count, data_type.into())
    }

    /// [`scatter`](Self::scatter) of elements of `data_type`.
    pub fn scatter_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
        root: usize,
    ) -> Result<()> {
        self.queue_copy(stream, Collective::Scatter { root }, [to, from], count, data_type.into())
    }

    /// [`broadcast`](Self::broadcast) of elements of `data_type`.
    pub fn broadcast_untyped(
        &self,
        stream: &Stream,
        data: UntypedOperand,
        count: usize,
        data_type: DataType,
        root: usize,
    ) -> Result<()> {
        self.queue_copy(stream, Collective::Broadcast { root }, [data; 2], count, data_type.into())
    }

    /// [`reduce`](Self::reduce) of elements of `data_type`.
    #[expect(clippy::too_many_arguments, reason = "they are those of `ncclReduce`")]
    pub fn reduce_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.queue_reduction(stream, Collective::Reduce { op, root }, [to, from], count, data_type)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) of elements of `data_type`.
    pub fn reduce_scatter_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<()> {
        self.queue_reduction(stream, Collective::ReduceScatter(op), [to, from], count, data_type)
    }

    /// [`all_reduce`](Self::all_reduce) of elements of `data_type`.
    pub fn all_reduce_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<()> {
        self.queue_reduction(stream, Collective::AllReduce(op), [to, from], count, data_type)
    }
}
