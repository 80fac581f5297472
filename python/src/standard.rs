//! The standard collectives, as methods of Python's `Communicator`.

use crate::communicator::Communicator;
use crate::errors::invalid;
use crate::operands::{Elements, reduce_op};
use crate::rank::Rank;
use crate::tensor::Tensor;
use gin_rt::collectives::{Standard, StandardOptions, UntypedOperand};
use gin_rt::{DataType, Result, Stream};
use pyo3::prelude::*;

type Object<'py> = Bound<'py, PyAny>;

impl Rank {
    /// Collective: makes the plan of the standard collectives.
    fn prepare_standard(&self, py: Python, options: &StandardOptions) -> PyResult<&Standard> {
        self.check_not_capturing(py, "make one collective call, or call `prepare_collectives`")?;
        let plan = self.allocating(py, |comm| Standard::new(comm, &comm.world()?, options))?;
        Ok(self.standard.get_or_init(|| plan))
    }

    /// The plan of the standard collectives. The first call makes it, unless the application has.
    fn standard(&self, py: Python) -> PyResult<&Standard> {
        match self.standard.get() {
            Some(plan) => Ok(plan),
            None => self.prepare_standard(py, &StandardOptions::default()),
        }
    }

    /// Queues `call` with the memory of `to` and `from`, and returns `to`.
    fn queue_standard<'py>(
        &self,
        to: &Tensor<'py>,
        from: &Tensor<'py>,
        call: impl FnOnce(&Standard, &Stream, UntypedOperand, UntypedOperand) -> Result<()> + Send,
    ) -> PyResult<Object<'py>> {
        let py = to.object.py();
        from.check_dtype(to.dtype)?;
        let lent_to = self.lend(to)?;
        let lent_from = if from.object.is(&to.object) { None } else { Some(self.lend(from)?) };
        let lent_from = lent_from.as_ref().unwrap_or(&lent_to);
        let plan = self.standard(py)?;
        self.queue(py, |stream| call(plan, stream, lent_to.operand(), lent_from.operand()))?;
        Ok(to.object.clone())
    }

    /// Fails unless `whole` has one piece like `piece` for each rank.
    fn check_pieces(&self, whole: &Tensor, piece: &Tensor) -> PyResult<()> {
        let ranks = self.comm.world_size();
        if Some(whole.len()) != piece.len().checked_mul(ranks) {
            invalid!(
                "`{}` must have the {} elements of `{}` for each of {ranks} ranks, but has {}",
                whole.name,
                piece.len(),
                piece.name,
                whole.len()
            );
        }
        Ok(())
    }

    /// The elements for each rank, if `tensor` is split along its first dimension: evenly, or into `rows`.
    fn split(&self, tensor: &Tensor, rows: Option<Vec<i64>>) -> PyResult<Vec<usize>> {
        let ranks = self.comm.world_size();
        let Tensor { name, shape, .. } = tensor;
        let Some((&all_rows, row_shape)) = shape.split_first() else {
            invalid!("`{name}` has no dimension to split");
        };
        let rows = rows.unwrap_or_else(|| vec![(all_rows / ranks) as i64; ranks]);
        let total: i128 = rows.iter().map(|&count| i128::from(count)).sum();
        if rows.len() != ranks || total != all_rows as i128 || rows.iter().any(|&count| count < 0) {
            invalid!(
                "the {all_rows} rows of `{name}` cannot be split as {rows:?} among {ranks} ranks"
            );
        }
        let row = row_shape.iter().product::<usize>() * Elements::to_copy(tensor).per_element;
        Ok(rows.iter().map(|&count| count as usize * row).collect())
    }
}

fn check_same_len(out: &Tensor, input: &Tensor) -> PyResult<()> {
    if out.len() != input.len() {
        invalid!("`out` has {} elements, but `{}` has {}", out.len(), input.name, input.len());
    }
    Ok(())
}

/// The destination and the source of a reduction, which works in place if there is no `out`.
fn in_place_or_out<'py>(
    tensor: &Object<'py>,
    out: Option<&Object<'py>>,
) -> PyResult<(Tensor<'py>, Option<Tensor<'py>>)> {
    let Some(out) = out else { return Ok((Tensor::output(tensor, "tensor")?, None)) };
    let out = Tensor::output(out, "out")?;
    let input = Tensor::input(tensor, "tensor")?;
    check_same_len(&out, &input)?;
    Ok((out, Some(input)))
}

#[pymethods]
impl Communicator {
    /// Collective: allocates what the collectives need. Otherwise the first one does that, with the defaults.
    #[pyo3(signature = (*, sms = None, scratch_bytes = None))]
    fn prepare_collectives(
        &self,
        py: Python,
        sms: Option<usize>,
        scratch_bytes: Option<usize>,
    ) -> PyResult<()> {
        let rank = self.handle.open()?;
        if rank.standard.get().is_some() {
            invalid!("`prepare_collectives` must come once, before the first collective call");
        }
        let mut options = StandardOptions::default();
        if let Some(sms) = sms {
            options = options.sms(sms);
        }
        if let Some(bytes) = scratch_bytes {
            options = options.scratch_bytes(bytes);
        }
        rank.prepare_standard(py, &options).map(drop)
    }

    /// Combines every rank's `tensor`, in place or into `out`, and returns the result. A sum is multiplied by
    /// `scale`, which all ranks share, before it is rounded.
    #[pyo3(signature = (tensor, op = "sum", *, out = None, scale = None))]
    fn all_reduce<'py>(
        &self,
        tensor: &Object<'py>,
        op: &str,
        out: Option<&Object<'py>>,
        scale: Option<f64>,
    ) -> PyResult<Object<'py>> {
        let (out, input) = in_place_or_out(tensor, out)?;
        let op = reduce_op(op, scale)?;
        let Elements { data_type, count, .. } = Elements::to_reduce(&out, op)?;
        let input = input.as_ref().unwrap_or(&out);
        self.handle.open()?.queue_standard(&out, input, |plan, stream, to, from| {
            plan.all_reduce_untyped(stream, to, from, count, data_type, op)
        })
    }

    /// As `all_reduce`, but only `root` gets the result.
    #[pyo3(signature = (tensor, root, op = "sum", *, out = None, scale = None))]
    fn reduce<'py>(
        &self,
        tensor: &Object<'py>,
        root: usize,
        op: &str,
        out: Option<&Object<'py>>,
        scale: Option<f64>,
    ) -> PyResult<Object<'py>> {
        let rank = self.handle.open()?;
        rank.check_rank(root)?;
        let (out, input) = in_place_or_out(tensor, out)?;
        let op = reduce_op(op, scale)?;
        let Elements { data_type, count, .. } = Elements::to_reduce(&out, op)?;
        rank.queue_standard(&out, input.as_ref().unwrap_or(&out), |plan, stream, to, from| {
            plan.reduce_untyped(stream, to, from, count, data_type, op, root)
        })
    }

    /// Combines piece `r` of every rank's `input` into the `out` of rank `r`, and returns `out`.
    #[pyo3(signature = (out, input, op = "sum", *, scale = None))]
    fn reduce_scatter<'py>(
        &self,
        out: &Object<'py>,
        input: &Object<'py>,
        op: &str,
        scale: Option<f64>,
    ) -> PyResult<Object<'py>> {
        let rank = self.handle.open()?;
        let out = Tensor::output(out, "out")?;
        let input = Tensor::input(input, "input")?;
        rank.check_pieces(&input, &out)?;
        let op = reduce_op(op, scale)?;
        let Elements { data_type, count, .. } = Elements::to_reduce(&out, op)?;
        rank.queue_standard(&out, &input, |plan, stream, to, from| {
            plan.reduce_scatter_untyped(stream, to, from, count, data_type, op)
        })
    }

    /// Copies the `tensor` of `root` to every other rank's, and returns it.
    fn broadcast<'py>(&self, tensor: &Object<'py>, root: usize) -> PyResult<Object<'py>> {
        let rank = self.handle.open()?;
        rank.check_rank(root)?;
        let read = if root == rank.comm.rank() { Tensor::input } else { Tensor::output };
        let tensor = read(tensor, "tensor")?;
        let Elements { data_type, count, .. } = Elements::to_copy(&tensor);
        rank.queue_standard(&tensor, &tensor, |plan, stream, data, _| {
            plan.broadcast_untyped(stream, data, count, data_type, root)
        })
    }

    /// Stores the `input` of rank `r` as piece `r` of every rank's `out`, and returns `out`.
    fn all_gather<'py>(&self, out: &Object<'py>, input: &Object<'py>) -> PyResult<Object<'py>> {
        let rank = self.handle.open()?;
        let out = Tensor::output(out, "out")?;
        let input = Tensor::input(input, "input")?;
        rank.check_pieces(&out, &input)?;
        let Elements { data_type, count, .. } = Elements::to_copy(&input);
        rank.queue_standard(&out, &input, |plan, stream, to, from| {
            plan.all_gather_untyped(stream, to, from, count, data_type)
        })
    }

    /// As `all_gather`, but only to `root`. On the other ranks `out` is not used, and may be `None`.
    fn gather<'py>(
        &self,
        out: Object<'py>,
        input: &Object<'py>,
        root: usize,
    ) -> PyResult<Object<'py>> {
        let rank = self.handle.open()?;
        rank.check_rank(root)?;
        let input = Tensor::input(input, "input")?;
        let whole = (root == rank.comm.rank()).then(|| Tensor::output(&out, "out")).transpose()?;
        if let Some(whole) = &whole {
            rank.check_pieces(whole, &input)?;
        }
        let Elements { data_type, count, .. } = Elements::to_copy(&input);
        rank.queue_standard(whole.as_ref().unwrap_or(&input), &input, |plan, stream, to, from| {
            plan.gather_untyped(stream, to, from, count, data_type, root)
        })?;
        Ok(out)
    }

    /// Stores piece `r` of the `input` of `root` in the `out` of rank `r`, and returns `out`. On the other
    /// ranks `input` is not used, and may be `None`.
    fn scatter<'py>(
        &self,
        out: &Object<'py>,
        input: &Object<'py>,
        root: usize,
    ) -> PyResult<Object<'py>> {
        let rank = self.handle.open()?;
        rank.check_rank(root)?;
        let out = Tensor::output(out, "out")?;
        let whole =
            (root == rank.comm.rank()).then(|| Tensor::input(input, "input")).transpose()?;
        if let Some(whole) = &whole {
            rank.check_pieces(whole, &out)?;
        }
        let Elements { data_type, count, .. } = Elements::to_copy(&out);
        rank.queue_standard(&out, whole.as_ref().unwrap_or(&out), |plan, stream, to, from| {
            plan.scatter_untyped(stream, to, from, count, data_type, root)
        })
    }

    /// Sends piece `r` of `input` to rank `r`, stores what that sends as piece `r` of `out`, and returns `out`.
    /// The pieces are equal, unless the splits give their lengths along the first dimension.
    #[pyo3(signature = (out, input, out_splits = None, input_splits = None))]
    fn all_to_all<'py>(
        &self,
        out: &Object<'py>,
        input: &Object<'py>,
        out_splits: Option<Vec<i64>>,
        input_splits: Option<Vec<i64>>,
    ) -> PyResult<Object<'py>> {
        let rank = self.handle.open()?;
        let out = Tensor::output(out, "out")?;
        let input = Tensor::input(input, "input")?;
        let Elements { data_type, count, .. } = Elements::to_copy(&input);
        if out_splits.is_some() || input_splits.is_some() {
            let to_counts = rank.split(&out, out_splits)?;
            let from_counts = rank.split(&input, input_splits)?;
            return rank.queue_standard(&out, &input, |plan, stream, to, from| {
                plan.all_to_all_uneven_untyped(
                    stream,
                    to,
                    &to_counts,
                    from,
                    &from_counts,
                    data_type,
                )
            });
        }
        check_same_len(&out, &input)?;
        let ranks = rank.comm.world_size();
        if !input.len().is_multiple_of(ranks) {
            invalid!("the {} elements of `input` do not divide among {ranks} ranks", input.len());
        }
        rank.queue_standard(&out, &input, |plan, stream, to, from| {
            plan.all_to_all_untyped(stream, to, from, count / ranks, data_type)
        })
    }

    /// An all-to-all whose counts are `int64` tensors, which the host never reads. It sends the next
    /// `input_counts[r]` elements to each rank `r`, packs what arrives into `out`, and fills in `out_counts`.
    fn all_to_all_v<'py>(
        &self,
        out: &Object<'py>,
        out_counts: &Object<'py>,
        input: &Object<'py>,
        input_counts: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let py = out.py();
        let rank = self.handle.open()?;
        let out = Tensor::output(out, "out")?;
        let out_counts = Tensor::output(out_counts, "out_counts")?;
        let input = Tensor::input(input, "input")?;
        let input_counts = Tensor::input(input_counts, "input_counts")?;
        input.check_dtype(out.dtype)?;
        out_counts.check_dtype(DataType::I64)?;
        input_counts.check_dtype(DataType::I64)?;
        let Some(data_type) = out.dtype.data_type() else {
            invalid!(
                "`all_to_all_v` cannot count elements of {}; view them as integers",
                out.dtype
            );
        };
        let to = rank.lend_as_buffer(&out)?;
        let to_counts = rank.lend_as_buffer(&out_counts)?;
        let from = rank.lend_as_buffer(&input)?;
        let from_counts = rank.lend_as_buffer(&input_counts)?;
        let plan = rank.standard(py)?;
        rank.queue(py, |stream| {
            plan.all_to_all_v_untyped(
                stream,
                to.operand(),
                to_counts.operand(),
                from.operand(),
                from_counts.operand(),
                data_type,
            )
        })?;
        Ok(out.object)
    }

    /// A barrier on the current stream. Its later work starts once every rank's earlier work has ended.
    fn barrier(&self, py: Python) -> PyResult<()> {
        let rank = self.handle.open()?;
        let plan = rank.standard(py)?;
        rank.queue(py, |stream| plan.barrier(stream))
    }
}
