//! Python's `Communicator`: connecting, closing, and failures. Other modules add its other methods.

use crate::errors::{invalid, raise};
use crate::handle::Handle;
use crate::tensor::Device;
use crate::waits;
use gin_rt::{Backend, Config, Job, Setup};
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use std::sync::Arc;

/// One rank's connection to its job, on one device.
#[pyclass(frozen, weakref, module = "gin_rt")]
pub struct Communicator {
    pub handle: Arc<Handle>,
    /// This rank.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    world_size: usize,
    device: Device,
}

impl Communicator {
    fn of(py: Python, comm: gin_rt::Communicator) -> PyResult<Self> {
        let rank = comm.rank();
        let world_size = comm.world_size();
        let handle = Handle::new(py, comm)?;
        let device = handle.open()?.device;
        Ok(Self { handle, rank, world_size, device })
    }

    fn connect(py: Python, job: &Job, config: &Config) -> PyResult<Self> {
        let setup = Setup::new(job, config);
        Self::of(py, waits::host_calls(py, &setup.monitor(), || setup.connect())?)
    }
}

/// The settings: those given, then the environment's, and last the device, which tensors depend on.
fn config(
    py: Python,
    device: Option<&Bound<PyAny>>,
    settings: Option<&Bound<PyDict>>,
) -> PyResult<Config> {
    let arguments = py.import("gin_rt._arguments")?;
    let mut config = Config::default();
    for (name, value) in settings.into_iter().flatten() {
        let text: String = arguments.call_method1("setting_text", (&name, value))?.extract()?;
        config.set(name.extract()?, &text).map_err(raise)?;
    }
    let mut config = config.with_env().map_err(raise)?;
    let backend =
        config.is_set("GIN_BACKEND").then(|| config.get("backend")).transpose().map_err(raise)?;
    let chosen = arguments.call_method1("choose_device", (device, backend.flatten()))?;
    let (is_cuda, gpu): (bool, Option<usize>) = chosen.extract()?;
    config = config.backend(if is_cuda { Backend::Cuda } else { Backend::Cpu });
    if let Some(gpu) = gpu
        && (device.is_some() || !config.is_set("GIN_GPU"))
    {
        config = config.gpu(gpu);
    }
    Ok(config)
}

/// Whether a `with` block that ends with `exception` has succeeded: there is none, or it is `sys.exit(0)`.
fn is_success(exception: &Bound<PyAny>) -> PyResult<bool> {
    if !exception.is_instance_of::<PySystemExit>() {
        return Ok(exception.is_none());
    }
    let code = exception.getattr("code")?;
    Ok(code.is_none() || code.eq(0)?)
}

#[pymethods]
impl Communicator {
    /// Collective: connects the ranks of a torch process group, or with none, those that the launcher started.
    #[new]
    #[pyo3(signature = (group = None, *, device = None, **settings))]
    fn new(
        py: Python,
        group: Option<&Bound<PyAny>>,
        device: Option<&Bound<PyAny>>,
        settings: Option<&Bound<PyDict>>,
    ) -> PyResult<Self> {
        let Some(group) = group else {
            let job = Job::from_env().map_err(raise)?;
            return Self::connect(py, &job, &config(py, device, settings)?);
        };
        let members = py.import("gin_rt._arguments")?.call_method1("members_of", (group,))?;
        let (rank, world_size, allgather) = members.extract()?;
        Self::from_allgather(py, rank, world_size, &allgather, device, settings)
    }

    /// Collective: connects ranks that have an allgather already, such as mpi4py's. It takes this rank's
    /// `bytes`, and returns a list of every rank's.
    #[staticmethod]
    #[pyo3(signature = (rank, world_size, allgather, *, device = None, **settings))]
    fn from_allgather(
        py: Python,
        rank: usize,
        world_size: usize,
        allgather: &Bound<PyAny>,
        device: Option<&Bound<PyAny>>,
        settings: Option<&Bound<PyDict>>,
    ) -> PyResult<Self> {
        let config = config(py, device, settings)?;
        let gather = |mine: &[u8], all: &mut [u8]| -> PyResult<()> {
            let parts: Vec<Vec<u8>> = allgather.call1((PyBytes::new(py, mine),))?.extract()?;
            if parts.len() != world_size || parts.iter().any(|part| part.len() != mine.len()) {
                invalid!("`allgather` must return a list of the {world_size} ranks' bytes");
            }
            all.copy_from_slice(&parts.concat());
            Ok(())
        };
        let mut exception = None;
        let job = Job::from_allgather(rank, world_size, &config, |mine, all| {
            gather(mine, all).map_err(|error| exception.insert(error).to_string())
        });
        let job = job.map_err(|error| exception.unwrap_or_else(|| raise(error)))?;
        Self::connect(py, &job, &config)
    }

    /// Where its tensors must be: `"cpu"`, or a GPU such as `"cuda:0"`.
    #[getter]
    fn device(&self) -> String {
        self.device.to_string()
    }

    /// The path to each rank: `"direct"`, `"shm"`, `"verbs"` or `"tcp"`.
    #[getter]
    fn paths(&self) -> PyResult<Vec<String>> {
        Ok(self.handle.open()?.comm.placement().paths.iter().map(ToString::to_string).collect())
    }

    /// Each rank's number in the communicator that this one was shrunk from, or else in this one.
    #[getter]
    fn former_ranks(&self) -> PyResult<Vec<usize>> {
        Ok(self.handle.open()?.comm.placement().former_ranks.clone())
    }

    /// This rank's share of its GPU's SMs, or `None` on the CPU.
    #[getter]
    fn sms(&self) -> PyResult<Option<usize>> {
        Ok(self.handle.open()?.comm.sms())
    }

    /// Whether `close` has been called.
    #[getter]
    fn closed(&self) -> bool {
        self.handle.is_closed()
    }

    /// Whether calls tell torch's allocator which stream uses their tensors, as they do by default. Without
    /// that, a tensor from another stream must be kept until its work has ended, as for a torch operator.
    fn record_streams(&self, enabled: bool) -> PyResult<()> {
        self.handle.open()?.set_records_streams(enabled);
        Ok(())
    }

    /// Waits for the work that has been queued on any stream, and raises its first error.
    fn synchronize(&self, py: Python) -> PyResult<()> {
        self.handle.open()?.synchronize(py)
    }

    /// Raises the error of any queued work that is known to have failed. Otherwise it returns at once.
    fn check(&self, py: Python) -> PyResult<()> {
        self.handle.open()?.queue(py, |_| Ok(()))
    }

    /// Collective: returns once every rank has called it. It does not wait for queued work.
    fn host_barrier(&self, py: Python) -> PyResult<()> {
        self.handle.open()?.collectively(py, |comm| comm.host_barrier())
    }

    /// Collective: every rank's bytes, in rank order.
    fn host_allgather(&self, py: Python, data: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        self.handle.open()?.collectively(py, |comm| comm.host_allgather(data))
    }

    /// The ranks that are known to have died, frozen, aborted or been cut off.
    fn failed_ranks(&self) -> PyResult<Vec<usize>> {
        Ok(self.handle.open()?.comm.failed_ranks())
    }

    /// Collective among the ranks that have not failed: a new communicator of just those. With `quorum=False` it
    /// goes on however many ranks are cut off.
    #[pyo3(signature = (*, quorum = true))]
    fn shrink(&self, py: Python, quorum: bool) -> PyResult<Self> {
        let shrunk = self.handle.open()?.allocating(py, |comm| {
            if quorum { comm.shrink() } else { comm.shrink_without_quorum() }
        })?;
        Self::of(py, shrunk)
    }

    /// Ends this rank's waits and fails its later calls. To the other ranks, it has then failed.
    fn abort(&self) {
        self.handle.monitor.abort();
    }

    /// Waits for the queued work, raises its first error, and leaves the job. It is not collective.
    fn close(&self, py: Python) -> PyResult<()> {
        self.handle.close(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// After an exception, the other ranks must not wait for this one, nor this one for its queued work.
    fn __exit__(
        &self,
        py: Python,
        _class: &Bound<PyAny>,
        exception: &Bound<PyAny>,
        _traceback: &Bound<PyAny>,
    ) -> PyResult<()> {
        if is_success(exception)? {
            return self.close(py);
        }
        self.abort();
        _ = self.close(py); // Its error would hide the exception that led here.
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!(
            "<gin_rt.Communicator: rank {} of {}, on {}>",
            self.rank, self.world_size, self.device
        )
    }
}
