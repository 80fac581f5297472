//! Python's `Halo`. Its arrays are row-major, so the grid's last dimension is the fastest.

use crate::communicator::Communicator;
use crate::errors::{invalid, raise};
use crate::grids::{slices, team_of};
use crate::plan::Plan;
use crate::rank::Rank;
use crate::tensor::{Dims, Dtype, Tensor};
use crate::waits::lock;
use crate::windows::Symmetric;
use gin_base::fail;
use gin_rt::collectives::{self, Domain, HaloOptions};
use gin_rt::{AnyWindow, Result, Stream, Team};
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};
use std::array::from_fn;
use std::sync::{Arc, Mutex};

/// An argument that is one value for all dimensions or fields, or a sequence with one for each.
#[derive(FromPyObject)]
enum OneOrEach<T> {
    Each(Vec<T>),
    One(T),
}

impl<T: Clone> OneOrEach<T> {
    /// `what` is the thing of which there are `count`.
    fn each(self, name: &str, count: usize, what: &str) -> PyResult<Vec<T>> {
        match self {
            Self::One(value) => Ok(vec![value; count]),
            Self::Each(values) if values.len() == count => Ok(values),
            Self::Each(values) => {
                invalid!(
                    "`{name}` has {} values, but needs one for each {what}: {count}",
                    values.len()
                )
            }
        }
    }
}

/// The halo's width in one dimension.
#[derive(Clone, FromPyObject)]
enum Width {
    Both(usize),
    BelowAndAbove([usize; 2]),
}

/// What one field has at each point.
struct Field {
    dtype: Dtype,
    /// The length of the array's extra last dimension, if it has one.
    components: Option<usize>,
}

/// Reads the arguments that describe the fields.
fn fields_of(
    rank: &Rank,
    py: Python,
    dtype: Option<OneOrEach<Bound<PyAny>>>,
    components: Option<OneOrEach<Option<usize>>>,
    sms: Option<usize>,
) -> PyResult<(Vec<Field>, HaloOptions)> {
    let dtypes = match dtype {
        Some(OneOrEach::Each(dtypes)) => dtypes,
        Some(OneOrEach::One(dtype)) => vec![dtype],
        None => vec![py.None().into_bound(py)],
    };
    let components = components.unwrap_or(OneOrEach::One(None));
    let components = components.each("components", dtypes.len(), "dtype")?;
    let mut options = sms.map_or_else(HaloOptions::default, |sms| HaloOptions::default().sms(sms));
    let mut fields = Vec::new();
    for (dtype, components) in dtypes.iter().zip(components) {
        let dtype = rank.example_of(py, Some(dtype))?.dtype;
        let (data_type, values) = dtype.components();
        options = options.field_untyped(data_type, values.saturating_mul(components.unwrap_or(1)));
        fields.push(Field { dtype, components });
    }
    Ok((fields, options))
}

/// A structured grid, and the box of it that this rank owns. Each list has one entry for each dimension.
struct Grid {
    shape: Vec<usize>,
    origin: Vec<usize>,
    extent: Vec<usize>,
    widths: Vec<[usize; 2]>,
    periodic: Vec<bool>,
}

impl Grid {
    /// Takes `member`'s box of an even split.
    fn split(&mut self, parts: &[usize], member: usize, members: usize) -> Result<()> {
        let dimensions = self.shape.len();
        let product = parts.iter().try_fold(1usize, |product, &count| product.checked_mul(count));
        if parts.len() != dimensions || product != Some(members) {
            fail!(
                InvalidInput,
                "`parts` is {parts:?}, but must be {dimensions} numbers whose product is {members}"
            );
        }
        let widened = |values: &[usize]| from_fn(|at| values.get(at).copied().unwrap_or(1));
        let domain = Domain::<3>::split(widened(&self.shape), widened(parts), member)?;
        self.origin = domain.origin()[..dimensions].into();
        self.extent = domain.extent()[..dimensions].into();
        Ok(())
    }

    /// Takes the box that `owned` selects.
    fn select(&mut self, owned: &[Bound<PySlice>]) -> PyResult<()> {
        if owned.len() != self.shape.len() {
            invalid!(
                "`owned` has {} slices, but the grid has {} dimensions",
                owned.len(),
                self.shape.len()
            );
        }
        for (slice, &len) in owned.iter().zip(&self.shape) {
            let selected = slice.indices(len.try_into().unwrap_or(isize::MAX))?;
            if selected.step != 1 {
                invalid!("`owned` has a slice with a step of {}", selected.step);
            }
            self.origin.push(selected.start as usize);
            self.extent.push(selected.slicelength);
        }
        Ok(())
    }

    fn plan<const D: usize>(
        &self,
        comm: &gin_rt::Communicator,
        team: &Team,
        options: &HaloOptions,
    ) -> Result<collectives::Halo> {
        let [shape, origin, extent] =
            [&self.shape, &self.origin, &self.extent].map(|values| from_fn(|at| values[at]));
        let domain = Domain::<D>::new(shape, origin, extent)
            .halo_widths(from_fn(|at| self.widths[at]))
            .periodic(from_fn(|at| self.periodic[at]))
            .order(from_fn(|at| D - 1 - at));
        collectives::Halo::structured(comm, team, &domain, options)
    }

    /// The shape of this rank's array. An empty box has no halo.
    fn array_shape(&self) -> Dims {
        let mut shape = Dims::from(&self.extent[..]);
        if !shape.contains(&0) {
            for (len, [below, above]) in shape.iter_mut().zip(&self.widths) {
                *len += below + above;
            }
        }
        shape
    }
}

/// A plan, and the fields of the exchange that it has started and not waited for.
struct Exchanges {
    halo: collectives::Halo,
    started: Option<Vec<Arc<Symmetric>>>,
}

fn windows(fields: &[Arc<Symmetric>]) -> Vec<&dyn AnyWindow> {
    fields.iter().map(|field| &field.window as _).collect()
}

/// Collective: a plan that fills the margin around each rank's part of a grid from the ranks that own those points.
///
/// The grid has the global `shape`, of 1 to 3 dimensions. It is cut evenly into `parts`, or else each rank names the
/// slices that it has `owned`. `dtype` may be a list, with one for each field. A field with `components` has
/// that many values at each point, in an extra last dimension.
#[pyclass(frozen, module = "gin_rt")]
pub struct Halo {
    plan: Plan<Mutex<Exchanges>>,
    fields: Vec<Field>,
    /// Of this rank's array, without any components.
    array_shape: Dims,
    /// A mesh has none.
    grid: Option<Grid>,
}

impl Halo {
    fn grid(&self) -> PyResult<&Grid> {
        let Some(grid) = &self.grid else { invalid!("a mesh's points are not a box") };
        Ok(grid)
    }

    /// Checks the arrays of an exchange, and has `begin` queue it.
    fn begin(
        &self,
        arrays: &Bound<PyTuple>,
        begin: impl FnOnce(&mut Exchanges, &Stream, Vec<Arc<Symmetric>>) -> Result<()> + Send,
    ) -> PyResult<()> {
        let (rank, exchanges) = self.plan.open()?;
        if arrays.len() != self.fields.len() {
            invalid!("the plan has {} fields, but {} were given", self.fields.len(), arrays.len());
        }
        let mut symmetric = Vec::with_capacity(arrays.len());
        for (number, (array, field)) in arrays.iter().zip(&self.fields).enumerate() {
            let array = Tensor::output(&array, "field")?;
            array.check_dtype(field.dtype)?;
            let mut shape = self.array_shape.clone();
            shape.extend(field.components);
            if array.shape != shape {
                invalid!("field {number} has the shape {:?}, but must have {shape:?}", array.shape);
            }
            symmetric.push(rank.window_of(&array)?);
        }
        rank.queue(arrays.py(), |stream| {
            let mut exchanges = lock(&exchanges);
            if exchanges.started.is_some() {
                fail!(InvalidInput, "an exchange has been started, so call `wait` first");
            }
            begin(&mut exchanges, stream, symmetric)
        })
    }
}

#[pymethods]
impl Halo {
    #[new]
    #[pyo3(signature = (
        comm, shape, parts = None, *, owned = None, width = OneOrEach::One(Width::Both(1)),
        periodic = OneOrEach::One(false), dtype = None, components = None, ranks = None, sms = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn new(
        comm: &Bound<Communicator>,
        shape: Vec<usize>,
        parts: Option<Vec<usize>>,
        owned: Option<Vec<Bound<PySlice>>>,
        width: OneOrEach<Width>,
        periodic: OneOrEach<bool>,
        dtype: Option<OneOrEach<Bound<PyAny>>>,
        components: Option<OneOrEach<Option<usize>>>,
        ranks: Option<Vec<usize>>,
        sms: Option<usize>,
    ) -> PyResult<Self> {
        let py = comm.py();
        let handle = &comm.get().handle;
        let rank = handle.open()?;
        let dimensions = shape.len();
        let make = match dimensions {
            1 => Grid::plan::<1>,
            2 => Grid::plan::<2>,
            3 => Grid::plan::<3>,
            _ => invalid!(
                "`shape` must have 1 to 3 dimensions, not {dimensions}; more can be `components`"
            ),
        };
        let (fields, options) = fields_of(&rank, py, dtype, components, sms)?;
        let mut widths = Vec::new();
        for width in width.each("width", dimensions, "dimension")? {
            widths.push(match width {
                Width::Both(width) => [width; 2],
                Width::BelowAndAbove(both) => both,
            });
        }
        let periodic = periodic.each("periodic", dimensions, "dimension")?;
        let team = team_of(&rank.comm, ranks.as_deref()).map_err(raise)?;
        let mut grid = Grid { shape, origin: Vec::new(), extent: Vec::new(), widths, periodic };
        match (parts, owned) {
            (Some(parts), None) => grid.split(&parts, team.rank(), team.size()).map_err(raise)?,
            (None, Some(owned)) => grid.select(&owned)?,
            _ => invalid!("give either `parts` or `owned`"),
        }
        let plan = Plan::new(py, handle, |comm| {
            Ok(Mutex::new(Exchanges { halo: make(&grid, comm, &team, &options)?, started: None }))
        })?;
        Ok(Self { plan, fields, array_shape: grid.array_shape(), grid: Some(grid) })
    }

    /// Collective: a plan for a mesh, of which this rank's point `i` has the global id `ids[i]`. `halo_points` lists
    /// the points that it does not own.
    #[staticmethod]
    #[pyo3(signature = (comm, ids, halo_points, *, dtype = None, components = None, ranks = None, sms = None))]
    fn unstructured(
        comm: &Bound<Communicator>,
        ids: &Bound<PyAny>,
        halo_points: &Bound<PyAny>,
        dtype: Option<OneOrEach<Bound<PyAny>>>,
        components: Option<OneOrEach<Option<usize>>>,
        ranks: Option<Vec<usize>>,
        sms: Option<usize>,
    ) -> PyResult<Self> {
        let py = comm.py();
        let handle = &comm.get().handle;
        let (fields, options) = fields_of(&*handle.open()?, py, dtype, components, sms)?;
        let arguments = py.import("gin_rt._arguments")?;
        let ids: Vec<u64> = arguments.call_method1("indices_of", (ids, "ids"))?.extract()?;
        let halo_points: Vec<usize> =
            arguments.call_method1("indices_of", (halo_points, "halo_points"))?.extract()?;
        let plan = Plan::new(py, handle, |comm| {
            let team = team_of(comm, ranks.as_deref())?;
            let halo = collectives::Halo::unstructured(comm, &team, &ids, &halo_points, &options)?;
            Ok(Mutex::new(Exchanges { halo, started: None }))
        })?;
        Ok(Self { plan, fields, array_shape: Dims::from_elem(ids.len(), 1), grid: None })
    }

    /// The shape of this rank's array, with its halo and without any components.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.array_shape[..])
    }

    /// The slices of the global grid that this rank owns.
    #[getter]
    fn owned<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let grid = self.grid()?;
        slices(py, &grid.origin, &grid.extent)
    }

    /// The slices of this rank's array that hold those points.
    #[getter]
    fn interior<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let Grid { widths, extent, .. } = self.grid()?;
        let has_halo = !extent.contains(&0);
        let below =
            Vec::from_iter(widths.iter().map(|&[below, _]| if has_halo { below } else { 0 }));
        slices(py, &below, extent)
    }

    /// Fills the halos of `fields`, which are symmetric tensors. Every member gives the same ones.
    #[pyo3(signature = (*fields))]
    fn exchange(&self, fields: &Bound<PyTuple>) -> PyResult<()> {
        self.begin(fields, |exchanges, stream, fields| {
            exchanges.halo.exchange(stream, &windows(&fields))
        })
    }

    /// The first half of `exchange`. Until `wait`, work may change this rank's own points, but must not touch the halo.
    #[pyo3(signature = (*fields))]
    fn start(&self, fields: &Bound<PyTuple>) -> PyResult<()> {
        self.begin(fields, |exchanges, stream, fields| {
            exchanges.halo.start(stream, &windows(&fields))?.detach();
            exchanges.started = Some(fields);
            Ok(())
        })
    }

    /// The second half of the exchange that was started.
    fn wait(&self, py: Python) -> PyResult<()> {
        let (rank, exchanges) = self.plan.open()?;
        rank.queue(py, |stream| {
            let mut exchanges = lock(&exchanges);
            let Some(fields) = exchanges.started.take() else {
                fail!(InvalidInput, "no exchange has been started");
            };
            exchanges.halo.wait_detached(stream, &windows(&fields))
        })
    }

    /// Drops the plan, as dropping this object does.
    fn close(&self, py: Python) {
        self.plan.close(py);
    }
}
