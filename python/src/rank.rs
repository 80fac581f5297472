//! [`Rank`]: an open communicator, and all that calls from Python need of it.

use crate::errors::{invalid, raise};
use crate::export::Unused;
use crate::streams::{CpuStreams, TorchStreams};
use crate::tensor::{Device, Tensor};
use crate::waits::{self, lock};
use crate::windows::{ALIGNMENT, Lent, LentMemory, Windows};
use gin_rt::collectives::{PointToPoint, Standard};
use gin_rt::{Communicator, Monitor, Result, Stream, UntypedBuffer};
use pyo3::prelude::*;
use std::alloc::Layout;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

/// A communicator's streams.
enum Streams {
    Cpu(CpuStreams),
    Torch(TorchStreams),
}

/// An open communicator. A call holds on to it until it returns.
pub struct Rank {
    streams: Streams,
    pub windows: Mutex<Windows>,
    /// The plans behind the communicator's own collectives and messages, once they are needed.
    pub standard: OnceLock<Standard>,
    pub point_to_point: OnceLock<PointToPoint>,
    pub device: Device,
    monitor: Arc<Monitor>,
    pub comm: Communicator,
}

impl Rank {
    pub fn new(py: Python, comm: Communicator) -> PyResult<Self> {
        let (device, streams) = match comm.gpu() {
            Some(gpu) => (Device::Cuda(gpu), Streams::Torch(TorchStreams::new(py, gpu)?)),
            None => (Device::Cpu, Streams::Cpu(CpuStreams::default())),
        };
        Ok(Self {
            streams,
            windows: Mutex::default(),
            standard: OnceLock::new(),
            point_to_point: OnceLock::new(),
            device,
            monitor: waits::listed(comm.monitor()),
            comm,
        })
    }

    /// Has `queue` queue its work, without the GIL. On a GPU that goes to torch's current stream, after a check
    /// for errors in earlier work. On the CPU this waits for the work.
    pub fn queue<R: Send>(
        &self,
        py: Python,
        queue: impl FnOnce(&Stream) -> Result<R> + Send,
    ) -> PyResult<R> {
        match &self.streams {
            Streams::Cpu(streams) => {
                waits::launches(py, &self.monitor, || streams.run(&self.comm, queue))
            }
            Streams::Torch(streams) => {
                let stream = streams.current(py, &self.comm)?;
                waits::launches(py, &self.monitor, || {
                    streams.check(&stream)?;
                    queue(&stream)
                })
            }
        }
    }

    /// Waits for the work of all streams, and raises its first error.
    pub fn synchronize(&self, py: Python) -> PyResult<()> {
        let Streams::Torch(streams) = &self.streams else { return Ok(()) };
        streams.current(py, &self.comm)?;
        waits::launches(py, &self.monitor, || streams.synchronize())
    }

    /// Fails if the current stream is being captured, since a plan cannot be made then. The error gives `advice`.
    pub fn check_not_capturing(&self, py: Python, advice: &str) -> PyResult<()> {
        if let Some(stream) = self.current_stream(py)?
            && stream.is_capturing().map_err(raise)?
        {
            invalid!(
                "this call must allocate, so it cannot be captured; before the capture, {advice}"
            );
        }
        Ok(())
    }

    /// Makes collective host calls, without the GIL.
    pub fn collectively<R: Send>(
        &self,
        py: Python,
        calls: impl FnOnce(&Communicator) -> Result<R> + Send,
    ) -> PyResult<R> {
        waits::host_calls(py, &self.monitor, || calls(&self.comm))
    }

    /// As `collectively`, for calls that allocate. It first frees the memory of dropped tensors.
    pub fn allocating<R: Send>(
        &self,
        py: Python,
        calls: impl FnOnce(&Communicator) -> Result<R> + Send,
    ) -> PyResult<R> {
        self.free_unused(py)?;
        self.collectively(py, calls)
    }

    /// Frees the memory of gin-rt's dropped tensors, unless the GPU cannot be synchronised now.
    pub fn free_unused(&self, py: Python) -> PyResult<()> {
        let Device::Cuda(gpu) = self.device else { return Ok(()) };
        let unused = Unused::on(gpu);
        if unused.is_empty()
            || self.current_stream(py)?.is_some_and(|it| it.is_capturing().unwrap_or(true))
        {
            return Ok(());
        }
        self.collectively(py, |comm| {
            if comm.await_device().is_ok() {
                unused.free();
            }
            Ok(())
        })
    }

    /// See `TorchStreams::records`.
    pub fn set_records_streams(&self, records: bool) {
        if let Streams::Torch(streams) = &self.streams {
            streams.records.store(records, Relaxed);
        }
    }

    /// torch's current stream, if the communicator is on a GPU.
    pub fn current_stream(&self, py: Python) -> PyResult<Option<Arc<Stream>>> {
        match &self.streams {
            Streams::Cpu(_) => Ok(None),
            Streams::Torch(streams) => streams.current(py, &self.comm).map(Some),
        }
    }

    /// The memory of `tensor`, from its first element to its last. It is for a call on the current stream.
    pub fn lend(&self, tensor: &Tensor) -> PyResult<Lent> {
        tensor.check_device(self.device)?;
        let bytes = tensor.span();
        let symmetric = lock(&self.windows).holding(tensor.address, bytes);
        if let Some(symmetric) = symmetric
            && symmetric.starts.iter().all(|&start| start == symmetric.start)
        {
            let offset = tensor.address - symmetric.window.as_ptr().addr();
            return Ok(Lent { memory: LentMemory::Window(symmetric), offset });
        }
        self.lend_as_buffer(tensor)
    }

    /// As `lend`, but never the window around a symmetric tensor. So the memory ends where the tensor does.
    pub fn lend_as_buffer(&self, tensor: &Tensor) -> PyResult<Lent> {
        tensor.check_device(self.device)?;
        let bytes = tensor.span();
        let offset = if bytes == 0 { 0 } else { tensor.address % ALIGNMENT };
        let buffer =
            self.borrow(tensor, tensor.address - offset, Layout::new::<u8>(), offset + bytes)?;
        Ok(Lent { memory: LentMemory::Buffer(buffer), offset })
    }

    /// As `lend`, for a call that takes no offset. The buffer has the tensor's elements, and starts where that
    /// does. If that is not on 16 bytes, there is none.
    pub fn lend_aligned(&self, tensor: &Tensor) -> PyResult<Option<UntypedBuffer>> {
        tensor.check_device(self.device)?;
        let bytes = tensor.span();
        if bytes != 0 && !tensor.address.is_multiple_of(ALIGNMENT) {
            return Ok(None);
        }
        let size = tensor.dtype.size();
        let Ok(element) = Layout::from_size_align(size, size.min(ALIGNMENT)) else {
            invalid!("`{}` has elements of {size} bytes, which is no power of two", tensor.name);
        };
        self.borrow(tensor, tensor.address, element, bytes / size).map(Some)
    }

    fn borrow(
        &self,
        tensor: &Tensor,
        start: usize,
        element: Layout,
        len: usize,
    ) -> PyResult<UntypedBuffer> {
        if let Streams::Torch(streams) = &self.streams {
            streams.record(&tensor.object)?;
        }
        // SAFETY: the callers have checked the device, and `start` is aligned. Any bytes before the tensor are
        // on its first page, and no call touches them. On the CPU, the call has the tensor until its work has
        // ended. On a GPU, torch reuses the memory only after the work on the current stream.
        unsafe { self.comm.buffer_from_raw_unchecked(element, start as _, len) }.map_err(raise)
    }
}
