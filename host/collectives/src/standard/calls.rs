//! The public calls of a [`Standard`] plan. Each has a generic form, and an untyped one for callers that
//! know the element type only at run time. Both queue the same call, so members may mix them.

use super::operands::{Number, Operand, ReduceOp, UntypedOperand};
use super::plan::Standard;
use super::schedule::Collective;
use crate::element::ElementType;
use gin_device::Pod;
use gin_host::{Buffer, DataType, Result, Stream, UntypedBuffer};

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
        let to = to.to_untyped();
        let from = from.to_untyped();
        self.queue(stream, Collective::AllToAll, to, from, count, ElementType::of::<T>())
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
        self.queue_all_to_all_v(
            stream,
            [to, to_counts],
            [from, from_counts],
            ElementType::of::<T>(),
        )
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
        let to = to.to_untyped();
        let from = from.to_untyped();
        self.queue(stream, Collective::AllGather, to, from, count, ElementType::of::<T>())
    }

    /// Copies the first `count` elements of member `root`'s `data` to every other member's.
    pub fn broadcast<T: Pod>(
        &self,
        stream: &Stream,
        data: &impl Operand<T>,
        count: usize,
        root: usize,
    ) -> Result<()> {
        let data = data.to_untyped();
        self.queue(
            stream,
            Collective::Broadcast { root },
            data,
            data,
            count,
            ElementType::of::<T>(),
        )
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
        self.reduce_scatter_untyped(
            stream,
            to.to_untyped(),
            from.to_untyped(),
            count,
            T::DATA_TYPE,
            op,
        )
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
        self.all_reduce_untyped(stream, to.to_untyped(), from.to_untyped(), count, T::DATA_TYPE, op)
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
        self.queue(stream, Collective::AllToAll, to, from, count, data_type.into())
    }

    /// [`all_to_all_v`](Self::all_to_all_v) of elements of `data_type`. The counts are `u64`s.
    pub fn all_to_all_v_untyped(
        &self,
        stream: &Stream,
        to: &UntypedBuffer,
        to_counts: &UntypedBuffer,
        from: &UntypedBuffer,
        from_counts: &UntypedBuffer,
        data_type: DataType,
    ) -> Result<()> {
        self.queue_all_to_all_v(stream, [to, to_counts], [from, from_counts], data_type.into())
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
        self.queue(stream, Collective::AllGather, to, from, count, data_type.into())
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
        self.queue(stream, Collective::Broadcast { root }, data, data, count, data_type.into())
    }

    /// [`reduce_scatter`](Self::reduce_scatter) of elements of `data_type`, which is that of a [`Number`].
    pub fn reduce_scatter_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<()> {
        let collective = Collective::ReduceScatter(op.on(data_type)?);
        self.queue(stream, collective, to, from, count, data_type.into())
    }

    /// [`all_reduce`](Self::all_reduce) of elements of `data_type`, which is that of a [`Number`].
    pub fn all_reduce_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<()> {
        let collective = Collective::AllReduce(op.on(data_type)?);
        self.queue(stream, collective, to, from, count, data_type.into())
    }
}
