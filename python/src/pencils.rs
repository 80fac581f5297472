//! Python's `Pencils`. Its axes 0, 1 and 2 are the plan's X, Y and Z, and by default the last is the fastest.

use crate::communicator::Communicator;
use crate::errors::invalid;
use crate::export::View;
use crate::grids::{slices, team_of};
use crate::plan::Plan;
use crate::rank::Rank;
use crate::tensor::{Dims, Dtype, Tensor};
use crate::windows::Symmetric;
use gin_rt::collectives::{Axis, Domain, PencilOptions, Transpose, UntypedPencils};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use std::sync::Arc;

const AXES: [Axis; 3] = [Axis::X, Axis::Y, Axis::Z];

/// The axis of that number, which may count from the end.
fn axis_at(number: isize) -> PyResult<Axis> {
    if !(-3..3).contains(&number) {
        invalid!("a grid of three dimensions has no axis {number}");
    }
    Ok(AXES[number.rem_euclid(3) as usize])
}

/// Collective: a plan that transposes a 3-D array of the global `shape` between pencils.
///
/// A pencil along an axis has all of that axis. The other two are cut, in their order, into `parts`. With
/// `axis_contiguous`, each pencil's own axis is its fastest in memory, and it is indexed as before.
#[pyclass(frozen, module = "gin_rt")]
pub struct Pencils {
    plan: Plan<UntypedPencils>,
    dtype: Dtype,
    is_torch: bool,
}

impl Pencils {
    fn pencil(&self, axis: isize) -> PyResult<Domain<3>> {
        let (_, plan) = self.plan.open()?;
        Ok(plan.pencil(axis_at(axis)?))
    }

    /// The array of `pencil`, at the start of `memory`.
    fn array<'py>(
        &self,
        py: Python<'py>,
        rank: &Rank,
        memory: Arc<Symmetric>,
        pencil: Domain<3>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let needed = pencil.len() * self.dtype.size();
        let bytes = memory.window.byte_len();
        if bytes < needed {
            invalid!("the pencil takes {needed} bytes, but the symmetric tensor has {bytes}");
        }
        let view = View {
            address: memory.window.as_ptr().addr(),
            memory,
            device: rank.device,
            dtype: self.dtype,
            shape: Dims::from_iter(pencil.extent()),
            strides: Dims::from_iter(pencil.strides()),
        };
        view.into_tensor(py, self.is_torch)
    }

    /// Checks that `array` is this rank's pencil along `axis`, and returns its window.
    fn window_of(&self, rank: &Rank, array: &Tensor, axis: isize) -> PyResult<Arc<Symmetric>> {
        array.check_dtype(self.dtype)?;
        let pencil = self.pencil(axis)?;
        let shape = pencil.extent();
        let strides = pencil.strides();
        let has_stride = |at: usize| shape[at] == 1 || array.strides[at] == strides[at];
        if array.shape[..] != shape || !(pencil.is_empty() || (0..3).all(has_stride)) {
            invalid!(
                "`{}` has the shape {:?} and the strides {:?}, but a pencil along axis {axis} has {shape:?} and {strides:?}",
                array.name,
                array.shape,
                array.strides
            );
        }
        rank.window_of(array)
    }
}

#[pymethods]
impl Pencils {
    #[new]
    #[pyo3(signature = (
        comm, shape, parts, *, dtype = None, axis_contiguous = false, in_place = false, ranks = None, sms = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn new(
        comm: &Bound<Communicator>,
        shape: Vec<usize>,
        parts: Vec<usize>,
        dtype: Option<&Bound<PyAny>>,
        axis_contiguous: bool,
        in_place: bool,
        ranks: Option<Vec<usize>>,
        sms: Option<usize>,
    ) -> PyResult<Self> {
        let py = comm.py();
        let handle = &comm.get().handle;
        let (Ok(grid), Ok(process_grid)) = (shape[..].try_into(), parts[..].try_into()) else {
            invalid!(
                "`shape` must have three numbers and `parts` two, but they are {shape:?} and {parts:?}"
            );
        };
        let Tensor { dtype, is_torch, .. } = handle.open()?.example_of(py, dtype)?;
        let mut options = PencilOptions::new(grid, process_grid).in_place(in_place);
        for (number, axis) in AXES.into_iter().enumerate() {
            let fastest = if axis_contiguous { number } else { 2 };
            options = options.order(axis, [fastest, (fastest + 2) % 3, (fastest + 1) % 3]);
        }
        if let Some(sms) = sms {
            options = options.sms(sms);
        }
        let (data_type, components) = dtype.components();
        let plan = Plan::new(py, handle, |comm| {
            UntypedPencils::new(
                comm,
                &team_of(comm, ranks.as_deref())?,
                &options,
                data_type,
                components,
            )
        })?;
        Ok(Self { plan, dtype, is_torch })
    }

    /// The shape of this rank's pencil along `axis`.
    fn shape<'py>(&self, py: Python<'py>, axis: isize) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.pencil(axis)?.extent())
    }

    /// The slices of the global array that are this rank's pencil along `axis`.
    fn owned<'py>(&self, py: Python<'py>, axis: isize) -> PyResult<Bound<'py, PyTuple>> {
        let pencil = self.pencil(axis)?;
        slices(py, &pencil.origin(), &pencil.extent())
    }

    /// Collective: a symmetric tensor of zeros for the pencil along `axis`. Its memory has room for the others too.
    fn empty<'py>(&self, py: Python<'py>, axis: isize) -> PyResult<Bound<'py, PyAny>> {
        let (rank, plan) = self.plan.open()?;
        let pencil = self.pencil(axis)?;
        let memory = rank.allocate_symmetric(py, self.dtype, plan.max_len() * self.dtype.size())?;
        self.array(py, &rank, memory, pencil)
    }

    /// The memory of a symmetric tensor, as a pencil along `axis`. Nothing is moved.
    fn view<'py>(&self, tensor: &Bound<'py, PyAny>, axis: isize) -> PyResult<Bound<'py, PyAny>> {
        let rank = self.plan.handle.open()?;
        let memory = rank.window_of(&Tensor::strided(tensor, "tensor")?)?;
        self.array(tensor.py(), &rank, memory, self.pencil(axis)?)
    }

    /// Turns the pencils along `from_axis` in `src` into those along `to_axis` in `dst`. One of the two axes is 1.
    /// Every member gives the same symmetric tensors.
    fn transpose(
        &self,
        dst: &Bound<PyAny>,
        src: &Bound<PyAny>,
        from_axis: isize,
        to_axis: isize,
    ) -> PyResult<()> {
        let (rank, plan) = self.plan.open()?;
        let axes = (axis_at(from_axis)?, axis_at(to_axis)?);
        let Some(transpose) =
            Transpose::ALL.into_iter().find(|it| (it.input(), it.output()) == axes)
        else {
            invalid!(
                "a transpose is between axis 1 and another, not from {from_axis} to {to_axis}"
            );
        };
        let written = Tensor::strided(dst, "dst")?;
        written.check_writable()?;
        let to = self.window_of(&rank, &written, to_axis)?;
        let from = self.window_of(&rank, &Tensor::strided(src, "src")?, from_axis)?;
        rank.queue(dst.py(), |stream| plan.transpose(stream, transpose, &to.window, &from.window))
    }

    /// Drops the plan, as dropping this object does.
    fn close(&self, py: Python) {
        self.plan.close(py);
    }
}
