//! Which of gin-rt's streams a call from Python goes to.

use crate::errors::{invalid, raise};
use crate::tensor::exchange_api;
use crate::waits::lock;
use dlpark::ffi::{DLDeviceType, DLPackExchangeAPI};
use gin_rt::{Communicator, Result, Stream};
use pyo3::prelude::*;
use pyo3::types::PyType;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// The streams of a communicator on the CPU, where a call waits for its work. Each call has a stream to itself,
/// so that calls from different threads run at the same time.
#[derive(Default)]
pub struct CpuStreams {
    idle: Mutex<Vec<Stream>>,
}

impl CpuStreams {
    /// Has `queue` queue its work, and waits for that.
    pub fn run<R>(
        &self,
        comm: &Communicator,
        queue: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<R> {
        let idle = lock(&self.idle).pop();
        let stream = idle.map_or_else(|| comm.new_stream(), Ok)?;
        let queued = queue(&stream);
        let ended = stream.synchronize();
        lock(&self.idle).push(stream);
        queued.and_then(|value| ended.map(|()| value))
    }
}

/// The streams of torch's that a communicator on a GPU has used.
pub struct TorchStreams {
    gpu: usize,
    current_stream: unsafe extern "C" fn(DLDeviceType, i32, *mut *mut c_void) -> c_int,
    /// It is replaced when a stream is added, so that no call holds the lock while it uses one.
    used: Mutex<Arc<[Arc<Stream>]>>,
    /// torch's object for each stream that has been recorded, by its `CUstream`.
    objects: Mutex<BTreeMap<usize, Py<PyAny>>>,
    /// `torch.Tensor.record_stream`.
    record_stream: Py<PyAny>,
    /// Whether `record` does anything. A caller that orders its tensors' streams by itself turns it off.
    pub records: AtomicBool,
}

impl TorchStreams {
    pub fn new(py: Python, gpu: usize) -> PyResult<Self> {
        let torch = py.import("torch")?;
        torch.getattr("cuda")?.call_method0("init")?;
        let class = torch.getattr("Tensor")?.cast_into::<PyType>()?;
        let Some(&DLPackExchangeAPI { current_work_stream: Some(current_stream), .. }) =
            exchange_api(&class)?
        else {
            invalid!(
                "a GPU needs torch 2.11 or later, but this is {}",
                torch.getattr("__version__")?
            );
        };
        Ok(Self {
            gpu,
            current_stream,
            used: Mutex::new(Arc::new([])),
            objects: Mutex::default(),
            record_stream: class.getattr("record_stream")?.unbind(),
            records: AtomicBool::new(true),
        })
    }

    fn used(&self) -> Arc<[Arc<Stream>]> {
        lock(&self.used).clone()
    }

    /// The `CUstream` of `torch.cuda.current_stream()` on the communicator's GPU.
    fn current_raw(&self, py: Python) -> PyResult<*mut c_void> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: room for the answer.
        if unsafe { (self.current_stream)(DLDeviceType::CUDA, self.gpu as i32, &mut raw) } != 0 {
            return Err(PyErr::fetch(py));
        }
        Ok(raw)
    }

    /// That stream, as one of the communicator's.
    pub fn current(&self, py: Python, comm: &Communicator) -> PyResult<Arc<Stream>> {
        let raw = self.current_raw(py)?;
        let mut used = lock(&self.used);
        if let Some(stream) = used.iter().find(|stream| stream.as_raw() == raw) {
            return Ok(stream.clone());
        }
        // SAFETY: torch never destroys its own streams. The docs ask the same of an `ExternalStream`.
        let adopted = unsafe { comm.stream_from_raw(raw) }.map(Arc::new);
        if let Ok(stream) = &adopted {
            *used = used.iter().chain([stream]).cloned().collect();
        }
        drop(used);
        adopted.map_err(raise)
    }

    /// Keeps torch's allocator from reusing `tensor`'s memory until the current stream's work has ended.
    ///
    /// A reference to the tensor would do that too. But it would also keep the same stream from reusing the
    /// memory, so a graph, or a host that runs ahead, would need room for every layer's tensors at once.
    pub fn record(&self, tensor: &Bound<PyAny>) -> PyResult<()> {
        if !self.records.load(Relaxed) {
            return Ok(());
        }
        let py = tensor.py();
        let raw = self.current_raw(py)?.addr();
        let known = lock(&self.objects).get(&raw).map(|stream| stream.bind(py).clone());
        let stream = match known {
            Some(stream) => stream,
            None => {
                let stream =
                    py.import("torch.cuda")?.call_method1("current_stream", (self.gpu,))?;
                lock(&self.objects).entry(raw).or_insert_with(|| stream.clone().unbind());
                stream
            }
        };
        self.record_stream.bind(py).call1((tensor, stream)).map(drop)
    }

    /// Returns the error of any work that is known to have failed. Only then does it wait.
    pub fn check(&self, current: &Stream) -> Result<()> {
        for stream in self.used().iter() {
            if stream.has_error() && !current.is_capturing()? {
                return self.synchronize();
            }
        }
        Ok(())
    }

    /// Waits for all the streams, and returns their first error.
    pub fn synchronize(&self) -> Result<()> {
        let mut outcome = Ok(());
        for stream in self.used().iter() {
            outcome = outcome.and(stream.synchronize());
        }
        outcome
    }
}
