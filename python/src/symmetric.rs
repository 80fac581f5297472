//! Symmetric tensors, which peers can reach: allocating them, registering them, and viewing a peer's.

use crate::communicator::Communicator;
use crate::errors::invalid;
use crate::export::{self, Unused, View};
use crate::owners::{self, Owner};
use crate::rank::Rank;
use crate::tensor::{Device, Dims, Dtype, Tensor, contiguous_strides};
use crate::waits::lock;
use crate::windows::{ALIGNMENT, Symmetric};
use gin_base::fail;
use gin_base::outcome::agree;
use gin_rt::{Memory, Result, UntypedWindow};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use std::alloc::Layout;
use std::sync::Arc;

const BYTE: Layout = Layout::new::<u8>();

/// Collective: tells the other ranks where in `window` this rank's tensor starts. All must have the same `dtype`.
fn describe(
    comm: &gin_rt::Communicator,
    window: UntypedWindow,
    dtype: Dtype,
    start: usize,
) -> Result<Arc<Symmetric>> {
    let mut starts = Vec::new();
    let mut dtypes = Vec::new();
    for message in comm.host_allgather(&[&[start as u8], dtype.to_string().as_bytes()].concat())? {
        let Some((&start, dtype)) = message.split_first() else {
            fail!(Mismatch, "not all ranks are making a symmetric tensor");
        };
        starts.push(start.into());
        dtypes.push(String::from_utf8_lossy(dtype).into_owned());
    }
    agree("a symmetric tensor's dtype", dtypes)?;
    Ok(Arc::new(Symmetric { window, starts, start }))
}

impl Rank {
    /// The symmetric tensor that `tensor` is, or is a view of.
    pub fn symmetric(&self, tensor: &Tensor) -> PyResult<Arc<Symmetric>> {
        tensor.check_device(self.device)?;
        let place = tensor.place()?;
        let symmetric = lock(&self.windows).holding(place, tensor.span());
        let Some(symmetric) = symmetric else {
            invalid!(
                "`{}` is not symmetric: get it from this communicator's `empty`, or `register` it",
                tensor.name
            );
        };
        Ok(symmetric)
    }

    /// An empty tensor of the argument `dtype`, which is torch's or NumPy's.
    pub fn example_of<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Tensor<'py>> {
        let example = py.import("gin_rt._arguments")?.call_method1("example_of", (dtype,))?;
        let example = Tensor::input(&example, "dtype")?;
        if !example.is_torch && self.device != Device::Cpu {
            invalid!("`dtype` must be torch's, since the communicator is on {}", self.device);
        }
        Ok(example)
    }

    /// Collective: the zeroed memory of a new symmetric tensor.
    pub fn allocate_symmetric(
        &self,
        py: Python,
        dtype: Dtype,
        bytes: usize,
    ) -> PyResult<Arc<Symmetric>> {
        let memory = self.allocating(py, |comm| {
            describe(comm, comm.window_untyped(Memory::Device, BYTE, bytes)?, dtype, 0)
        })?;
        lock(&self.windows).add(&memory);
        Ok(memory)
    }

    pub fn check_rank(&self, rank: usize) -> PyResult<()> {
        let world_size = self.comm.world_size();
        if rank >= world_size {
            invalid!("there is no rank {rank} among {world_size}");
        }
        Ok(())
    }
}

#[pymethods]
impl Communicator {
    /// Collective: a new symmetric tensor, filled with zeros. It is a NumPy array if `dtype` is NumPy's.
    #[pyo3(signature = (*size, dtype = None))]
    fn empty<'py>(
        &self,
        size: &Bound<'py, PyTuple>,
        dtype: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = size.py();
        let rank = self.handle.open()?;
        let arguments = py.import("gin_rt._arguments")?;
        let shape = Dims::from_vec(arguments.call_method1("shape_of", (size,))?.extract()?);
        let example = rank.example_of(py, dtype)?;
        let memory =
            rank.allocate_symmetric(py, example.dtype, export::byte_len(example.dtype, &shape)?)?;
        let address = memory.window.as_ptr().addr();
        let strides = contiguous_strides(&shape);
        let view =
            View { memory, address, device: rank.device, dtype: example.dtype, shape, strides };
        view.into_tensor(py, example.is_torch)
    }

    /// Collective: makes an existing tensor symmetric, and returns it. It stays so, and alive, until `deregister`.
    fn register<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = tensor.py();
        let rank = self.handle.open()?;
        let given = Tensor::output(tensor, "tensor")?;
        given.check_device(rank.device)?;
        if given.len() == 0 {
            invalid!(
                "`tensor` has no elements, so no later call could name it; register one element"
            );
        }
        if lock(&rank.windows).overlaps(given.address, given.bytes()) {
            invalid!("`tensor` overlaps a tensor that is symmetric already");
        }
        // A tensor of its own keeps the memory, even if `tensor.data` is replaced.
        let owner = Owner::of(&if given.is_torch {
            tensor.call_method0("detach")?
        } else {
            tensor.clone()
        });
        let start = given.address % ALIGNMENT;
        let base = given.address - start;
        let bytes = start + given.bytes();
        let dtype = given.dtype;
        let stream = rank.current_stream(py)?;
        let symmetric = rank.allocating(py, |comm| {
            let stream = stream.as_deref().unwrap_or(comm.stream());
            // SAFETY: the owner keeps the tensor. The bytes before it are on its first page, and no call names them.
            let window = unsafe {
                comm.register_on_untyped(stream, Memory::Device, BYTE, base as _, bytes, owner)
            }?;
            describe(comm, window, dtype, start)
        })?;
        lock(&rank.windows).add_registered(symmetric);
        Ok(tensor.clone())
    }

    /// Collective: undoes `register`. It waits for every rank's work on the tensor.
    fn deregister(&self, tensor: &Bound<PyAny>) -> PyResult<()> {
        let py = tensor.py();
        let rank = self.handle.open()?;
        let given = Tensor::strided(tensor, "tensor")?;
        let symmetric = lock(&rank.windows).take_registered(given.address);
        let Some(symmetric) = symmetric else { invalid!("`tensor` has not been registered") };
        let dropped_views = match rank.device {
            Device::Cuda(gpu) => {
                Some(Unused::of(gpu, &symmetric)).filter(|views| !views.is_empty())
            }
            Device::Cpu => None,
        };
        let mut symmetric = Some(symmetric);
        let outcome = rank.allocating(py, |comm| {
            // torch's kernels may still be using views of the peers' copies that have been dropped.
            if let Some(views) = dropped_views
                && comm.await_device().is_ok()
            {
                views.free();
            }
            // Views of the peers' copies share the window. All ranks must learn if any has one.
            let unshared =
                symmetric.take_if(|it| Arc::strong_count(it) == 1).and_then(Arc::into_inner);
            let Some(mut unshared) = unshared else {
                comm.host_allgather(&[0])?;
                fail!(
                    InvalidInput,
                    "`tensor` cannot be deregistered while this rank has a view of a peer's"
                );
            };
            let outcome = comm.host_allgather(&[1]).and_then(|ready| {
                match ready.iter().position(|it| it != &[1]) {
                    Some(other) => fail!(
                        InvalidInput,
                        "`tensor` cannot be deregistered while rank {other} has a view of a peer's"
                    ),
                    None => comm.deregister_untyped(&mut unshared.window),
                }
            });
            outcome.inspect_err(|_| symmetric = Some(Arc::new(unshared)))
        });
        if let Some(symmetric) = symmetric {
            lock(&rank.windows).add_registered(symmetric);
        }
        owners::drop_released(py);
        outcome
    }

    /// `peer`'s copy of a symmetric tensor or of a view of one, as a tensor that this rank can read and write.
    /// It is `None` unless this rank has that copy mapped, as on the direct path.
    fn peer_view<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        peer: usize,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let rank = self.handle.open()?;
        rank.check_rank(peer)?;
        let given = Tensor::strided(tensor, "tensor")?;
        if given.len() == 0 {
            return Ok(Some(tensor.clone()));
        }
        let symmetric = rank.symmetric(&given)?;
        if peer == rank.comm.rank() {
            return Ok(Some(tensor.clone()));
        }
        let Some(base) = symmetric.window.peer_ptr(peer) else { return Ok(None) };
        let offset = symmetric.offset_at(peer, given.address);
        if (offset + given.span()) as u64 > symmetric.window.byte_lens()[peer] {
            invalid!("`tensor` reaches past the end of rank {peer}'s, which is shorter");
        }
        let Tensor { device, dtype, shape, strides, is_torch, .. } = given;
        let view = View {
            memory: symmetric,
            address: base.addr() + offset,
            device,
            dtype,
            shape,
            strides,
        };
        view.into_tensor(tensor.py(), is_torch).map(Some)
    }
}
