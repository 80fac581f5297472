//! The dispatches and combines of Python's `Moe`, and the checks of their tensors' types and shapes.

use super::Moe;
use crate::errors::invalid;
use crate::rank::Rank;
use crate::tensor::{Dtype, Tensor};
use crate::waits::lock;
use gin_rt::collectives::{self, RowCopies, Tokens, TopK, UntypedMoe};
use gin_rt::{DataType, Result, Stream, UntypedBuffer};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use std::cell::RefCell;
use std::sync::{Arc, Mutex};

/// A dispatch that has been sent, which `dispatch_receive` finishes.
#[pyclass(frozen, module = "gin_rt")]
pub struct Dispatching {
    handle: collectives::Dispatching,
    tokens: usize,
}

/// A dispatch that has been received, which a combine sends back.
#[pyclass(frozen, module = "gin_rt")]
pub struct Dispatched {
    handle: collectives::Dispatched,
    /// The number of tokens that this rank sent.
    #[pyo3(get)]
    tokens: usize,
}

/// A combine that has been sent, which `combine_receive` finishes.
#[pyclass(frozen, module = "gin_rt")]
pub struct Combining {
    handle: collectives::Combining,
    tokens: usize,
}

type Argument<'a, 'py> = &'a Bound<'py, PyAny>;

/// One call: its plan, which is open until the call returns.
struct Call<'a, 'py> {
    py: Python<'py>,
    moe: &'a Moe,
    rank: Arc<Rank>,
    plan: Arc<Mutex<UntypedMoe>>,
    /// The copies of misaligned arguments, which must last until the work has been queued.
    copies: RefCell<Vec<Bound<'py, PyAny>>>,
}

/// The tokens of a dispatch, and the experts that they go to.
struct DispatchInput {
    count: usize,
    tokens: UntypedBuffer,
    scales: Option<Scales>,
    ids: UntypedBuffer,
    /// Says what `ids` holds.
    topk: for<'a> fn(&'a UntypedBuffer, usize) -> TopK<'a>,
    weights: Option<UntypedBuffer>,
}

/// A matrix of scales, with the distance between its columns if it is stored by column.
struct Scales {
    words: UntypedBuffer,
    stride: Option<usize>,
}

impl DispatchInput {
    fn tokens(&self) -> Tokens<'_> {
        match &self.scales {
            None => Tokens::bf16(&self.tokens),
            Some(Scales { words, stride: None }) => Tokens::fp8(&self.tokens, words),
            Some(Scales { words, stride: Some(stride) }) => {
                Tokens::fp8_by_column(&self.tokens, words, *stride)
            }
        }
    }

    fn topk(&self) -> TopK<'_> {
        let topk = (self.topk)(&self.ids, self.count);
        self.weights.as_ref().map_or(topk, |weights| topk.weights(weights))
    }
}

/// Fails unless `tensor` has that type and that shape.
fn check(tensor: &Tensor, data_type: DataType, shape: &[usize]) -> PyResult<()> {
    tensor.check_dtype(data_type)?;
    if tensor.shape[..] != *shape {
        invalid!("`{}` has the shape {:?}, but must have {shape:?}", tensor.name, tensor.shape);
    }
    Ok(())
}

/// The number of rows of a matrix.
fn rows_of(tensor: &Tensor) -> usize {
    tensor.shape.first().copied().unwrap_or(0)
}

impl<'py> Call<'_, 'py> {
    fn queue<R: Send>(
        &self,
        queue: impl FnOnce(&UntypedMoe, &Stream) -> Result<R> + Send,
    ) -> PyResult<R> {
        let plan = &*self.plan;
        self.rank.queue(self.py, |stream| queue(&lock(plan), stream))
    }

    /// Lends a tensor that the call reads. The kernels need it to start on 16 bytes, so another is copied.
    fn read(&self, tensor: &Tensor) -> PyResult<UntypedBuffer> {
        if let Some(buffer) = self.rank.lend_aligned(tensor)? {
            return Ok(buffer);
        }
        self.write(&Tensor::input(&self.copy_of(tensor)?, tensor.name)?)
    }

    fn copy_of(&self, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let copy = tensor.object.call_method0("clone")?.unbind().into_bound(self.py);
        self.copies.borrow_mut().push(copy.clone());
        Ok(copy)
    }

    /// Lends a tensor that the call writes.
    fn write(&self, tensor: &Tensor) -> PyResult<UntypedBuffer> {
        let Some(buffer) = self.rank.lend_aligned(tensor)? else {
            invalid!("`{}` must start at a multiple of 16 bytes", tensor.name);
        };
        Ok(buffer)
    }

    fn input(
        &self,
        object: Argument,
        name: &'static str,
        data_type: DataType,
        shape: &[usize],
    ) -> PyResult<UntypedBuffer> {
        let tensor = Tensor::input(object, name)?;
        check(&tensor, data_type, shape)?;
        self.read(&tensor)
    }

    fn output(
        &self,
        object: Argument,
        name: &'static str,
        data_type: DataType,
        shape: &[usize],
    ) -> PyResult<UntypedBuffer> {
        let tensor = Tensor::output(object, name)?;
        check(&tensor, data_type, shape)?;
        self.write(&tensor)
    }

    /// The weights of that many `tokens`, if there are any.
    fn weights(&self, weights: Option<Argument>, tokens: usize) -> PyResult<Option<UntypedBuffer>> {
        let shape = [tokens, self.moe.topk];
        weights.map(|it| self.input(it, "weights", DataType::F32, &shape)).transpose()
    }

    fn routing(&self, routing: Argument, tokens: usize) -> PyResult<UntypedBuffer> {
        self.output(routing, "routing", DataType::I32, &[self.moe.routing_len(tokens)])
    }

    /// The scales of that many `rows`, which may be stored by row or by column.
    fn scales(&self, object: Argument, rows: usize, is_written: bool) -> PyResult<Scales> {
        let Some(scale_type) = self.moe.scale_type else {
            invalid!("`scales` need a plan whose `dtype` is float8_e4m3fn");
        };
        let tensor = Tensor::strided(object, "scales")?;
        check(&tensor, scale_type, &[rows, self.moe.scale_words])?;
        let stride = if tensor.is_contiguous() {
            None
        } else if (rows == 1 || tensor.strides[0] == 1) && tensor.strides[1] >= rows {
            Some(tensor.strides[1])
        } else {
            invalid!(
                "`scales` has the strides {:?}, so it is by neither row nor column",
                tensor.strides
            );
        };
        match self.rank.lend_aligned(&tensor)? {
            Some(words) => Ok(Scales { words, stride }),
            None if is_written => Ok(Scales { words: self.write(&tensor)?, stride }),
            None => self.scales(&self.copy_of(&tensor)?, rows, true),
        }
    }

    fn dispatch_input(
        &self,
        x: Argument,
        ids: Option<Argument>,
        weights: Option<Argument>,
        scales: Option<Argument>,
        routing: Option<Argument>,
    ) -> PyResult<DispatchInput> {
        let x = Tensor::input(x, "x")?;
        let count = rows_of(&x);
        let format = if scales.is_some() { DataType::F8E4M3 } else { DataType::Bf16 };
        check(&x, format, &[count, self.moe.hidden])?;
        let topk: for<'a> fn(&'a UntypedBuffer, usize) -> TopK<'a>;
        let ids = match (ids, routing) {
            (Some(ids), None) => {
                let ids = Tensor::input(ids, "ids")?;
                let is_narrow = ids.dtype == Dtype::from(DataType::I32);
                let id_type = if is_narrow { DataType::I32 } else { DataType::I64 };
                check(&ids, id_type, &[count, self.moe.topk])?;
                topk =
                    if is_narrow { |ids, n| TopK::i32(ids, n) } else { |ids, n| TopK::i64(ids, n) };
                self.read(&ids)?
            }
            (None, Some(routing)) => {
                topk = |routing, count| TopK::saved(routing, count);
                self.routing(routing, count)?
            }
            _ => return Err(PyTypeError::new_err("a dispatch takes either `ids` or `routing`")),
        };
        Ok(DispatchInput {
            count,
            tokens: self.read(&x)?,
            scales: scales.map(|scales| self.scales(scales, count, false)).transpose()?,
            ids,
            topk,
            weights: self.weights(weights, count)?,
        })
    }

    /// The experts' outputs, whose rows may be grouped in any number of dimensions.
    fn outputs(&self, outputs: Argument) -> PyResult<UntypedBuffer> {
        let outputs = Tensor::input(outputs, "outputs")?;
        outputs.check_dtype(DataType::Bf16)?;
        let pitch = self.moe.pitch;
        if outputs.shape.last() != Some(&pitch) {
            invalid!("`outputs` has the shape {:?}, but must have rows of {pitch}", outputs.shape);
        }
        self.read(&outputs)
    }

    /// The tensor for the sums of that many `tokens`, which is a new one if none is given.
    fn sums(
        &self,
        out: Option<Bound<'py, PyAny>>,
        tokens: usize,
    ) -> PyResult<(Bound<'py, PyAny>, UntypedBuffer)> {
        let hidden = self.moe.hidden;
        let out = match out {
            Some(out) => out,
            None => {
                let like = self.moe.outputs.bind(self.py);
                like.call_method1(intern!(self.py, "new_empty"), ((tokens, hidden),))?
            }
        };
        let sums = self.output(&out, "out", DataType::Bf16, &[tokens, hidden])?;
        Ok((out, sums))
    }
}

impl Moe {
    fn call<'py>(&self, py: Python<'py>) -> PyResult<Call<'_, 'py>> {
        let (rank, plan) = self.plan.open()?;
        Ok(Call { py, moe: self, rank, plan, copies: RefCell::default() })
    }
}

#[pymethods]
impl Moe {
    /// Sends each row of `x` to the experts that its `ids` name, or along a saved `routing`. `x` is BF16, or FP8
    /// with `scales`.
    #[pyo3(signature = (x, ids = None, *, weights = None, scales = None, routing = None))]
    fn dispatch(
        &self,
        x: Argument,
        ids: Option<Argument>,
        weights: Option<Argument>,
        scales: Option<Argument>,
        routing: Option<Argument>,
    ) -> PyResult<Dispatched> {
        let call = self.call(x.py())?;
        let input = call.dispatch_input(x, ids, weights, scales, routing)?;
        let handle =
            call.queue(|moe, stream| moe.dispatch_with(stream, input.tokens(), input.topk()))?;
        Ok(Dispatched { handle, tokens: input.count })
    }

    /// The first half of a `dispatch`, after which its arguments may be changed.
    #[pyo3(signature = (x, ids = None, *, weights = None, scales = None, routing = None))]
    fn dispatch_send(
        &self,
        x: Argument,
        ids: Option<Argument>,
        weights: Option<Argument>,
        scales: Option<Argument>,
        routing: Option<Argument>,
    ) -> PyResult<Dispatching> {
        let call = self.call(x.py())?;
        let input = call.dispatch_input(x, ids, weights, scales, routing)?;
        let handle =
            call.queue(|moe, stream| moe.dispatch_send_with(stream, input.tokens(), input.topk()))?;
        Ok(Dispatching { handle, tokens: input.count })
    }

    /// The second half of a `dispatch`.
    fn dispatch_receive(&self, py: Python, sent: &Dispatching) -> PyResult<Dispatched> {
        let handle =
            self.call(py)?.queue(|moe, stream| moe.dispatch_receive(stream, &sent.handle))?;
        Ok(Dispatched { handle, tokens: sent.tokens })
    }

    /// Stores a dispatch's routing, before its combine, in an int32 tensor of `routing_len` elements.
    fn save_routing(&self, dispatched: &Dispatched, routing: Argument) -> PyResult<()> {
        let call = self.call(routing.py())?;
        let routing = call.routing(routing, dispatched.tokens)?;
        call.queue(|moe, stream| moe.save_routing(stream, &dispatched.handle, &routing))
    }

    /// A dispatch along a saved `routing` of that many `tokens` that moves none, so that a combine can follow.
    fn resume(&self, routing: Argument, tokens: usize) -> PyResult<Dispatched> {
        let call = self.call(routing.py())?;
        let routing = call.routing(routing, tokens)?;
        let handle = call.queue(|moe, stream| moe.resume(stream, &routing, tokens))?;
        Ok(Dispatched { handle, tokens })
    }

    /// Returns each token's sum of its experts' `outputs` times their `weights`. With no weights, it adds each
    /// row once.
    #[pyo3(signature = (outputs, weights, dispatched, out = None))]
    fn combine<'py>(
        &self,
        outputs: &Bound<'py, PyAny>,
        weights: Option<Argument>,
        dispatched: &Dispatched,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let call = self.call(outputs.py())?;
        let Dispatched { handle, tokens } = dispatched;
        let outputs = call.outputs(outputs)?;
        let weights = call.weights(weights, *tokens)?;
        let (out, sums) = call.sums(out, *tokens)?;
        call.queue(|moe, stream| match &weights {
            Some(weights) => moe.combine(stream, &outputs, weights, handle, &sums),
            None => moe.combine_unweighted(stream, &outputs, handle, &sums),
        })?;
        Ok(out)
    }

    /// The first half of a `combine`, after which its arguments may be changed, but for the plan's own `outputs`.
    #[pyo3(signature = (outputs, weights, dispatched))]
    fn combine_send(
        &self,
        outputs: Argument,
        weights: Option<Argument>,
        dispatched: &Dispatched,
    ) -> PyResult<Combining> {
        let call = self.call(outputs.py())?;
        let Dispatched { handle, tokens } = dispatched;
        let outputs = call.outputs(outputs)?;
        let weights = call.weights(weights, *tokens)?;
        let handle = call.queue(|moe, stream| match &weights {
            Some(weights) => moe.combine_send(stream, &outputs, weights, handle),
            None => moe.combine_send_unweighted(stream, &outputs, handle),
        })?;
        Ok(Combining { handle, tokens: *tokens })
    }

    /// The second half of a `combine`.
    #[pyo3(signature = (sent, out = None))]
    fn combine_receive<'py>(
        &self,
        py: Python<'py>,
        sent: &Combining,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let call = self.call(py)?;
        let (out, sums) = call.sums(out, sent.tokens)?;
        call.queue(|moe, stream| moe.combine_receive(stream, &sent.handle, &sums))?;
        Ok(out)
    }

    /// Copies the latest dispatch's used rows to `rows`, which is `[any number, hidden]`, in one launch. The
    /// other tensors get what the plan's of those names have, and `ends` gets `offsets + counts`.
    ///
    /// An unused row gets ids and origins of -1 and no weights, and with `zero_unused` it is all zeros.
    #[pyo3(signature = (
        rows, *, scales = None, ids = None, weights = None, origins = None, ends = None,
        expert_counts = None, zero_unused = false
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keyword arguments")]
    fn copy_rows(
        &self,
        rows: Argument,
        scales: Option<Argument>,
        ids: Option<Argument>,
        weights: Option<Argument>,
        origins: Option<Argument>,
        ends: Option<Argument>,
        expert_counts: Option<Argument>,
        zero_unused: bool,
    ) -> PyResult<()> {
        let py = rows.py();
        let call = self.call(py)?;
        let tokens = Tensor::output(rows, "rows")?;
        let rows = rows_of(&tokens);
        let format = if self.scale_type.is_some() { DataType::F8E4M3 } else { DataType::Bf16 };
        check(&tokens, format, &[rows, self.hidden])?;
        let tokens = call.write(&tokens)?;
        let scales = scales.map(|scales| call.scales(scales, rows, true)).transpose()?;
        let output = |object: Option<Argument>, name, data_type, shape: &[usize]| {
            object.map(|object| call.output(object, name, data_type, shape)).transpose()
        };
        let labels = &[rows, self.topk][..1 + usize::from(self.is_by_rank)];
        let ids = output(ids, "ids", DataType::I64, labels)?;
        let weights = output(weights, "weights", DataType::F32, labels)?;
        let origins = output(origins, "origins", DataType::I32, &[rows, 2])?;
        let ends = output(ends, "ends", DataType::I32, &[self.segments])?;
        let experts = self.local_experts.bind(py).len()?;
        let expert_counts = output(expert_counts, "expert_counts", DataType::I32, &[experts])?;

        let mut to = RowCopies::new(&tokens, rows).zero_unused(zero_unused);
        to = match &scales {
            Some(Scales { words, stride: Some(stride) }) => to.scales_by_column(words, *stride),
            Some(Scales { words, stride: None }) => to.scales(words),
            None => to,
        };
        to = ids.iter().fold(to, RowCopies::ids);
        to = weights.iter().fold(to, RowCopies::weights);
        to = origins.iter().fold(to, RowCopies::origins);
        to = ends.iter().fold(to, RowCopies::ends);
        to = expert_counts.iter().fold(to, RowCopies::expert_counts);
        call.queue(|moe, stream| moe.copy_rows(stream, to))
    }
}
