//! A communicator's kernels and streams.

use super::Communicator;
use crate::launch::stream::Stream;
use crate::launch::{Args, DeviceHandle, Grid, Launch};
use crate::network::Step;
use crate::runtime::Runtime;
use gin_base::config::Backend;
use gin_base::error::{Error, Result, fail};
use gin_base::kernels::Kernels;
use gin_device::Kernel;
use std::ffi::c_void;

impl Communicator {
    /// Collective: loads PTX that [`Config::kernels`](crate::Config::kernels) was not given, unless that
    /// has been done. Loading may wait for running kernels.
    #[track_caller]
    pub fn load_kernels(&self, kernels: &Kernels) -> Result<()> {
        let control = self.runtime.network.control();
        self.collectively(|_| {
            // A running kernel may be waiting for one that its peer has yet to launch.
            control.confirm(Step::Load, Ok(()))?;
            control.confirm(Step::Load, self.runtime.device.load(kernels))
        })
    }

    /// The index of this rank's GPU among the visible ones, or nothing if kernels run on the CPU.
    pub fn gpu(&self) -> Option<usize> {
        self.runtime.device.gpu_index()
    }

    /// This rank's share of its GPU's SMs, or nothing if kernels run on the CPU.
    pub fn sms(&self) -> Option<usize> {
        let Runtime { device, sharers, .. } = &**self.runtime;
        Some((device.multiprocessors()? / sharers).max(1))
    }

    /// The number of ranks that use this rank's device, this one included.
    pub fn ranks_on_device(&self) -> usize {
        self.runtime.sharers
    }

    /// Starts kernel `K` on this rank, after the earlier work of this communicator's own stream.
    ///
    /// `args` is a tuple with a `&Window` or `&Buffer` for each such parameter, and a value for each
    /// other. The launch keeps their memory alive.
    #[track_caller]
    pub fn launch<K: Kernel>(&self, grid: Grid, args: impl Args<K::Params>) -> Result<Launch> {
        self.stream.start::<K>(grid, args)
    }

    /// [`launch`](Self::launch) and then [`wait`](Launch::wait).
    #[track_caller]
    pub fn run<K: Kernel>(&self, grid: Grid, args: impl Args<K::Params>) -> Result<()> {
        self.launch::<K>(grid, args)?.wait()
    }

    /// A handle for kernels that the application launches with its own CUDA calls. Errors and
    /// `gin status` call those kernels `name`. It involves no other rank.
    #[track_caller]
    pub fn device_handle(&self, name: &'static str) -> Result<DeviceHandle> {
        self.runtime.note_call();
        DeviceHandle::new(&self.runtime, name)
    }

    /// Has `hook` called, on another thread, with the first error of the kernels that are launched or
    /// captured from now on. No kernel with an error ends until the hook has returned or run for 5 s. So the
    /// application learns of the error before later work on a stream can use such a kernel's results.
    ///
    /// `synchronize` still returns the error. A communicator can have only one hook, and none in
    /// the simulator.
    pub fn on_kernel_error(&self, hook: impl FnOnce(Error) + Send + 'static) -> Result<()> {
        if self.placement().backend == Backend::Sim {
            fail!(InvalidInput, "the simulator has no hook for kernels' errors");
        }
        if !self.runtime.set_kernel_error_hook(hook) {
            fail!(InvalidInput, "the communicator already has a hook for kernels' errors");
        }
        Ok(())
    }

    /// This communicator's own stream, which [`launch`](Self::launch) uses.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A new stream, whose work runs beside that of the others. Kernels that wait for each other
    /// must fit on the device together, which is checked only for each by itself.
    pub fn new_stream(&self) -> Result<Stream> {
        Stream::new(self.runtime.clone(), self.runtime.device.open_queue()?)
            .inspect(|stream| self.streams.add(stream))
    }

    /// A handle to the application's `CUstream` or `cudaStream_t`, which must belong to the primary
    /// context of this rank's GPU. Null is the default stream.
    ///
    /// # Safety
    /// The stream lives for as long as the handle. A handle to `cudaStreamPerThread` is used only on
    /// the thread that made it.
    pub unsafe fn stream_from_raw(&self, stream: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller's contract.
        let queue = unsafe { self.runtime.device.adopt_queue(stream) }?;
        Stream::new(self.runtime.clone(), queue).inspect(|stream| self.streams.add(stream))
    }
}
