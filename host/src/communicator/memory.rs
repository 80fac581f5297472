//! A communicator's calls that make and free typed windows and buffers. Each wraps its untyped form.

use super::Communicator;
use crate::launch::stream::Stream;
use crate::memory::{Buffer, Window, layout_of};
use bytemuck::Pod;
use gin_base::error::Result;
use gin_proxy::Memory;

impl Communicator {
    /// Collective: a zeroed window in device memory, of which this rank's copy has `len` elements.
    /// Each rank may give its own length, even zero.
    #[track_caller]
    pub fn window<T: Pod>(&self, len: usize) -> Result<Window<T>> {
        self.window_in(Memory::Device, len)
    }

    /// Collective: as [`window`](Self::window), in `memory`.
    #[track_caller]
    pub fn window_in<T: Pod>(&self, memory: Memory, len: usize) -> Result<Window<T>> {
        self.window_untyped(memory, layout_of::<T>(), len)?.try_into()
    }

    /// Collective: a window whose copy on this rank is the application's own `len` elements at
    /// `start`, which is aligned to 16 bytes. Other ranks may allocate their copies instead.
    ///
    /// It first waits for the work that may still be writing the memory: the launches that were given
    /// it, and all that has been queued on the GPU. So it fails if a kernel is waiting for a later call.
    ///
    /// `owner` is dropped once nothing can reach the memory any more, so it can be what frees it.
    /// Other processes cannot map the application's host memory, and their transfers with that are
    /// staged. Before Linux 5.12, a program that forks while verbs has its host memory
    /// must set `RDMAV_FORK_SAFE=1`.
    ///
    /// # Safety
    /// The elements are in `memory`, and may be read and written until `owner` is dropped or
    /// [`deregister`](Self::deregister) has succeeded. No Rust reference to them exists while a kernel
    /// or a peer may use them.
    #[track_caller]
    pub unsafe fn register<T: Pod>(
        &self,
        memory: Memory,
        start: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Window<T>> {
        // SAFETY: the caller's contract.
        unsafe { self.register_untyped(memory, layout_of::<T>(), start.cast(), len, owner) }?
            .try_into()
    }

    /// Collective: as [`register`](Self::register), but of the application's own work it waits only for
    /// that on `stream`. So other kernels may go on running, and other threads may be capturing graphs.
    ///
    /// # Safety
    /// As for `register`.
    #[track_caller]
    pub unsafe fn register_on<T: Pod>(
        &self,
        stream: &Stream,
        memory: Memory,
        start: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Window<T>> {
        let element = layout_of::<T>();
        // SAFETY: the caller's contract.
        unsafe { self.register_on_untyped(stream, memory, element, start.cast(), len, owner) }?
            .try_into()
    }

    /// Collective: waits for every rank's kernels and operations that use `window`, and then frees it.
    /// When this succeeds, nothing reads or writes the memory any more, and the handle is left empty.
    ///
    /// It fails, and may be called again, while a graph, a device handle or an open group has the window. A stream
    /// keeps a graph that it has replayed until it is synchronised. It also fails once a transfer of
    /// the communicator has been lost, since that may still be under way.
    #[track_caller]
    pub fn deregister<T: Pod>(&self, window: &mut Window<T>) -> Result<()> {
        self.deregister_untyped(&mut window.untyped)
    }

    /// A zeroed buffer of `len` elements in device memory.
    #[track_caller]
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.buffer_in(Memory::Device, len)
    }

    /// A zeroed buffer of `len` elements in `memory`.
    #[track_caller]
    pub fn buffer_in<T: Pod>(&self, memory: Memory, len: usize) -> Result<Buffer<T>> {
        self.buffer_untyped(memory, layout_of::<T>(), len)?.try_into()
    }

    /// A buffer in device memory that holds a copy of `values`.
    #[track_caller]
    pub fn buffer_from<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        Buffer::from_values(&self.runtime.device, values)
    }

    /// A buffer on the application's own `len` elements at `start`, which is aligned to 16 bytes. Unlike
    /// [`register`](Self::register), it involves no other rank.
    ///
    /// `owner` is dropped once no launch or graph uses the memory any more, so it can be what frees it.
    ///
    /// # Safety
    /// The elements are in `memory`, and may be read and written until `owner` is dropped. No Rust
    /// reference to them exists while a kernel may use them.
    #[track_caller]
    pub unsafe fn buffer_from_raw<T: Pod>(
        &self,
        memory: Memory,
        start: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer<T>> {
        // SAFETY: the caller's contract.
        unsafe { self.buffer_from_raw_untyped(memory, layout_of::<T>(), start.cast(), len, owner) }?
            .try_into()
    }
}
