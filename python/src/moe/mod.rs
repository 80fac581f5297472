//! Python's `Moe`: making the plan, its memory as tensors, masks and expert maps.
//!
//! `options` reads its keyword arguments, and `calls` has its dispatches and combines.

mod calls;
mod options;

use crate::communicator::Communicator;
use crate::errors::raise;
use crate::export::View;
use crate::plan::Plan;
use crate::tensor::{Device, Dims};
use crate::waits::lock;
use gin_rt::collectives::UntypedMoe;
use gin_rt::{DataType, Result, UntypedBuffer};
use options::Options;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyRange};
use std::sync::Mutex;

/// The all-to-all of a mixture of experts, for torch tensors. Its own tensors are valid until its next call.
#[pyclass(frozen, weakref, module = "gin_rt")]
pub struct Moe {
    /// It is locked only without the GIL.
    plan: Plan<Mutex<UntypedMoe>>,
    /// The type of the scales' words, if there are scales.
    scale_type: Option<DataType>,
    scale_words: usize,
    is_by_rank: bool,
    /// The length of `counts`.
    segments: usize,
    /// The words of a saved routing for no tokens.
    routing_header: usize,

    /// The most tokens that a rank dispatches at once.
    #[pyo3(get)]
    tokens: usize,
    /// A token's channels.
    #[pyo3(get)]
    hidden: usize,
    /// The ids that each token has.
    #[pyo3(get)]
    topk: usize,
    /// The experts of all ranks.
    #[pyo3(get)]
    experts: usize,
    /// The rows of `received` and `outputs`.
    #[pyo3(get)]
    rows: usize,
    /// The elements of such a row: `hidden`, rounded up to a multiple of 16.
    #[pyo3(get)]
    pitch: usize,
    /// The device memory that the plan takes on this rank.
    #[pyo3(get)]
    nbytes: usize,
    /// The experts that this rank has, or with an expert map its slots.
    #[pyo3(get)]
    local_experts: Py<PyRange>,

    /// `[rows, pitch]`: the tokens for this rank's experts.
    #[pyo3(get)]
    received: Py<PyAny>,
    /// `[rows, words]`, or by column `[matrices, words, rows of a matrix]`. In BF16 there are no words.
    #[pyo3(get)]
    scales: Py<PyAny>,
    /// `[rows, pitch]`: room for the experts' outputs, which a combine reads in place.
    #[pyo3(get)]
    outputs: Py<PyAny>,
    /// How many rows each local expert has, or by rank how many came from each rank.
    #[pyo3(get)]
    counts: Py<PyAny>,
    /// The first row of each of those.
    #[pyo3(get)]
    offsets: Py<PyAny>,
    /// How many tokens each local expert has.
    #[pyo3(get)]
    expert_counts: Py<PyAny>,
    /// `[rows, 2]`: the rank that sent each row, and the token's index there.
    #[pyo3(get)]
    origins: Py<PyAny>,
    /// By rank, `[rows, topk]`: each row's local experts, or -1. Otherwise it is empty.
    #[pyo3(get)]
    row_ids: Py<PyAny>,
    /// By rank, the weights of the `row_ids`. By expert with `send_weights`, one for each row.
    #[pyo3(get)]
    row_weights: Py<PyAny>,
    /// After a combine, how many of each token's ids are missing from its sum.
    #[pyo3(get)]
    lost: Py<PyAny>,
    /// For each rank, a number that is not zero once the rank is masked.
    #[pyo3(get)]
    masked: Py<PyAny>,
}

/// Adds the classes to the module.
pub fn add_classes(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Moe>()?;
    module.add_class::<calls::Dispatching>()?;
    module.add_class::<calls::Dispatched>()?;
    module.add_class::<calls::Combining>()
}

impl Moe {
    /// Wraps a plan that has just been made.
    fn of(py: Python, plan: Plan<Mutex<UntypedMoe>>, options: &Options) -> PyResult<Self> {
        let (rank, moe) = plan.open()?;
        // No other thread has the plan yet.
        let moe = lock(&moe);
        let tensor = |buffer: &UntypedBuffer, data_type: DataType, shape: &[usize]| {
            View::of(buffer, rank.device, data_type, shape)?
                .into_tensor(py, true)
                .map(Bound::unbind)
        };
        let list = |buffer: &UntypedBuffer, data_type: DataType| {
            tensor(buffer, data_type, &[buffer.byte_len() / data_type.size()])
        };
        let rows = moe.rows();
        let pitch = moe.pitch();
        let (scale_type, scale_words) = options.scale_words();
        let scales = match scale_type {
            Some(DataType::I32) => moe.packed_scales().untyped(),
            _ => moe.scales().untyped(),
        };
        let scale_shape = match options.scales_by_column {
            true => vec![rows / moe.scale_stride(), scale_words, moe.scale_stride()],
            false => vec![rows, scale_words],
        };
        let labels = [if options.is_by_rank { rows } else { 0 }, options.topk];
        let local_experts = moe.local_experts();
        Ok(Self {
            scale_type,
            scale_words,
            is_by_rank: options.is_by_rank,
            segments: moe.counts().len(),
            routing_header: moe.routing_len(0),
            tokens: options.tokens,
            hidden: options.hidden,
            topk: options.topk,
            experts: options.experts,
            rows,
            pitch,
            nbytes: moe.bytes(),
            local_experts: PyRange::new(py, local_experts.start as _, local_experts.end as _)?
                .unbind(),
            received: tensor(moe.received(), options.format, &[rows, pitch])?,
            scales: tensor(scales, scale_type.unwrap_or(DataType::F32), &scale_shape)?,
            outputs: tensor(moe.outputs(), DataType::Bf16, &[rows, pitch])?,
            counts: list(moe.counts(), DataType::I32)?,
            offsets: list(moe.offsets(), DataType::I32)?,
            expert_counts: list(moe.expert_counts(), DataType::I32)?,
            origins: tensor(moe.origins(), DataType::I32, &[rows, 2])?,
            row_ids: tensor(moe.row_ids(), DataType::I32, &labels)?,
            row_weights: match options.is_by_rank {
                true => tensor(moe.row_weights(), DataType::F32, &labels)?,
                false => list(moe.row_weights(), DataType::F32)?,
            },
            lost: list(moe.lost(), DataType::I32)?,
            masked: mask_view(&moe, rank.device)?.into_tensor(py, true)?.unbind(),
            plan,
        })
    }

    /// Changes the plan between two steps, once the queued work has ended.
    fn change(
        &self,
        py: Python,
        change: impl FnOnce(&mut UntypedMoe) -> Result<()> + Send,
    ) -> PyResult<()> {
        let (rank, moe) = self.plan.open()?;
        rank.synchronize(py)?;
        py.detach(|| change(&mut lock(&moe))).map_err(raise)
    }
}

/// The column of the plan's table of members that says which are masked.
fn mask_view(moe: &UntypedMoe, device: Device) -> PyResult<View> {
    let (table, first, stride) = moe.mask_table();
    let word = DataType::I32.size();
    let mut view = View::of(table, device, DataType::I32, &[table.byte_len() / word / stride])?;
    view.address += first * word;
    view.strides = Dims::from_slice(&[stride]);
    Ok(view)
}

#[pymethods]
impl Moe {
    /// Collective: makes a plan. docs/moe.md and docs/moe_layouts.md describe the options.
    #[new]
    #[pyo3(signature = (comm, **options))]
    fn new(py: Python, comm: &Communicator, options: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let options = Options::read(py, options)?;
        let plan = Plan::new(py, &comm.handle, |comm| {
            let team = match &options.ranks {
                Some(ranks) => comm.team(ranks)?,
                None => comm.world()?,
            };
            UntypedMoe::new(comm, &team, &options.plan, options.format).map(Mutex::new)
        })?;
        // Tensors that are made in inference mode could not be written outside it.
        let mode = py.import("torch")?.call_method1("inference_mode", (false,))?;
        mode.call_method0("__enter__")?;
        let moe = Self::of(py, plan, &options);
        mode.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
        moe
    }

    /// The length of the int32 tensor in which `save_routing` stores a dispatch of that many tokens.
    fn routing_len(&self, tokens: usize) -> usize {
        tokens.saturating_mul(self.topk).saturating_add(self.routing_header)
    }

    /// Leaves those ranks out from now on. Every other rank gives the same ones between the same two steps.
    fn mask(&self, py: Python, ranks: Vec<usize>) -> PyResult<()> {
        self.change(py, |moe| moe.mask(&ranks))
    }

    /// Says which expert each slot holds, or -1 for none. Every rank gives the same map between the same two steps.
    fn set_expert_map(&self, py: Python, experts: Vec<i32>) -> PyResult<()> {
        self.change(py, |moe| moe.set_expert_map(&experts))
    }

    /// The expert in each slot, or -1. It is empty without `expert_slots`.
    #[getter]
    fn expert_map(&self, py: Python) -> PyResult<Vec<i32>> {
        let (_, moe) = self.plan.open()?;
        Ok(py.detach(|| lock(&moe).expert_map().to_vec()))
    }

    /// Limits the SMs of this rank's later calls, to at most those that the plan was made with.
    fn set_sms(&self, py: Python, sms: usize) -> PyResult<()> {
        let (_, moe) = self.plan.open()?;
        py.detach(|| lock(&moe).set_sms(sms)).map_err(raise)
    }

    fn __repr__(&self) -> String {
        let Self { tokens, hidden, topk, experts, .. } = self;
        format!("<gin_rt.Moe: {tokens} tokens of {hidden}, top-{topk} of {experts} experts>")
    }
}
