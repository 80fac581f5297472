//! Tensors whose memory is gin-rt's.
//!
//! When such a tensor is dropped on a GPU, the framework's kernels may still be using it, and freeing it would
//! make them fault. So GPU memory is kept until a later call has synchronised the GPU.

use crate::errors::invalid;
use crate::tensor::{Device, Dims, Dtype, contiguous_strides};
use crate::waits::lock;
use dlpark::ffi::DLDevice;
use dlpark::metadata::Dynamic;
use dlpark::versioned::Dlpack;
use gin_rt::UntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::any::Any;
use std::sync::{Arc, Mutex};

/// A value that keeps some memory allocated.
pub type Memory = Arc<dyn Any + Send + Sync>;

/// All GPU memory that tensors have been made of, with the index of its GPU.
static EXPORTED: Mutex<Vec<(usize, Memory)>> = Mutex::new(Vec::new());

/// A description of a tensor to be made, from which a framework's `from_dlpack` makes it.
#[pyclass(frozen, module = "gin_rt._native")]
pub struct View {
    pub memory: Memory,
    pub address: usize,
    pub device: Device,
    pub dtype: Dtype,
    pub shape: Dims,
    pub strides: Dims,
}

impl View {
    /// A contiguous tensor at the start of `buffer`, which must be long enough.
    pub fn of(
        buffer: &UntypedBuffer,
        device: Device,
        dtype: impl Into<Dtype>,
        shape: &[usize],
    ) -> PyResult<Self> {
        let dtype = dtype.into();
        if byte_len(dtype, shape)? > buffer.byte_len() {
            invalid!(
                "a {dtype} tensor of shape {shape:?} does not fit in {} bytes",
                buffer.byte_len()
            );
        }
        Ok(Self {
            memory: buffer.keep_alive(),
            address: buffer.as_ptr().addr(),
            device,
            dtype,
            shape: shape.into(),
            strides: contiguous_strides(shape),
        })
    }

    /// Makes a torch tensor of it, or else a NumPy array.
    pub fn into_tensor(self, py: Python, is_torch: bool) -> PyResult<Bound<PyAny>> {
        if let Device::Cuda(gpu) = self.device {
            let mut exported = lock(&EXPORTED);
            if !exported.iter().rev().any(|(_, known)| Arc::ptr_eq(known, &self.memory)) {
                exported.push((gpu, self.memory.clone()));
            }
        }
        py.import(if is_torch { "torch" } else { "numpy" })?.call_method1("from_dlpack", (self,))
    }

    fn dlpack_device(&self) -> DLDevice {
        match self.device {
            Device::Cpu => DLDevice::CPU,
            Device::Cuda(gpu) => DLDevice::cuda(gpu as i32),
        }
    }
}

#[pymethods]
impl View {
    /// Only `into_tensor` has a view, so the consumer is one that takes DLPack 1 and needs no stream.
    #[pyo3(signature = (**_request))]
    fn __dlpack__(&self, _request: Option<&Bound<PyDict>>) -> PyResult<Dlpack> {
        let metadata = Dynamic::new(&self.shape[..], &self.strides[..]);
        let mut tensor = metadata
            .initialize(Box::new(self.memory.clone()))
            .map_err(|error| PyBufferError::new_err(error.to_string()))?;
        tensor.set_data(self.address as _).set_device(self.dlpack_device()).set_dtype(self.dtype.0);
        // SAFETY: the tensor owns `memory`, which keeps what the other fields describe.
        Ok(unsafe { tensor.finish() })
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = self.dlpack_device();
        (device.device_type.0, device.device_id)
    }
}

/// The bytes of a contiguous tensor.
pub fn byte_len(dtype: Dtype, shape: &[usize]) -> PyResult<usize> {
    match shape.iter().try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len)) {
        Some(bytes) => Ok(bytes),
        None => invalid!("a tensor of shape {shape:?} is larger than any memory"),
    }
}

/// The exported memory of one GPU that nothing refers to any more. Dropping it keeps the memory for later.
pub struct Unused {
    gpu: usize,
    memory: Vec<Memory>,
}

impl Unused {
    pub fn on(gpu: usize) -> Self {
        Self::matching(gpu, |memory| Arc::strong_count(memory) == 1)
    }

    /// The export of `held`, if no tensor has it and the caller has its only other reference.
    pub fn of<T>(gpu: usize, held: &Arc<T>) -> Self {
        Self::matching(gpu, |memory| {
            std::ptr::addr_eq(Arc::as_ptr(memory), Arc::as_ptr(held))
                && Arc::strong_count(held) == 2
        })
    }

    fn matching(gpu: usize, is_unused: impl Fn(&Memory) -> bool) -> Self {
        let is_unused = |(on, memory): &mut (usize, Memory)| *on == gpu && is_unused(memory);
        let memory = lock(&EXPORTED).extract_if(.., is_unused).map(|(_, memory)| memory).collect();
        Self { gpu, memory }
    }

    pub fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    /// Frees it. The GPU must have been synchronised since this was made.
    pub fn free(mut self) {
        self.memory.clear();
    }
}

impl Drop for Unused {
    fn drop(&mut self) {
        lock(&EXPORTED).extend(self.memory.drain(..).map(|memory| (self.gpu, memory)));
    }
}

/// Frees the GPU memory of gin-rt's tensors that have been dropped. It synchronises their GPUs.
#[pyfunction]
pub fn empty_cache(py: Python) -> PyResult<()> {
    let gpus = std::collections::BTreeSet::from_iter(lock(&EXPORTED).iter().map(|&(gpu, _)| gpu));
    for gpu in gpus {
        let unused = Unused::on(gpu);
        if !unused.is_empty() {
            py.import("torch.cuda")?.call_method1("synchronize", (gpu,))?;
            py.detach(|| unused.free());
        }
    }
    Ok(())
}
