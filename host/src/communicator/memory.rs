//! A communicator's windows and buffers.

use super::Communicator;
use crate::memory::windows::Wish;
use crate::memory::{Buffer, Window, adopt, await_users_of, bytes_of};
use crate::network::Step;
use bytemuck::Pod;
use gin_base::error::Result;
use gin_proxy::{Allocation, Memory};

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
        self.add_window(memory, len, |bytes| self.runtime.device.allocate(bytes, memory, true))
    }

    /// Collective: a window whose copy on this rank is the application's own `len` elements at
    /// `start`, which is aligned to 16 bytes. Other ranks may allocate their copies instead.
    ///
    /// It first waits for the work that may still be writing the memory: the launches that were given
    /// it, and what the application has queued on the GPU with its own calls.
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
        let device = &*self.runtime.device;
        self.add_window(memory, len, |bytes| {
            await_users_of(start as u64..(start as u64).saturating_add(bytes))?;
            device.await_application(self.runtime.timeout)?;
            // SAFETY: the caller's contract.
            unsafe { adopt(device, memory, start, bytes, Box::new(owner)) }
        })
    }

    /// Collective: waits for every rank's kernels and operations that use `window`, and then frees it.
    /// When this succeeds, nothing reads or writes the memory any more, and the handle is left empty.
    ///
    /// It fails, and may be called again, while a graph or an open group has the window. A stream
    /// keeps a graph that it has replayed until it is synchronised. It also fails once a transfer of
    /// the communicator has been lost, since that may still be under way.
    #[track_caller]
    pub fn deregister<T: Pod>(&self, window: &mut Window<T>) -> Result<()> {
        let ready = window
            .check_owner(self.runtime.serial)
            .and_then(|()| self.buffer_in(window.memory(), 0));
        let own = ready.as_ref().map(|_| (window.id, &*window.storage)).map_err(Clone::clone);
        self.collectively(|windows| windows.remove(&self.runtime, own))?;
        let allocation = window.storage.allocation.clone();
        // This drops the mappings of the peers' copies. Ours can be freed once they have too.
        (window.buffer, window.owner) = (ready?, None);
        self.reclaim_together()?;
        drop(allocation);
        self.reclaim_together()
    }

    /// Collective: releases dropped memory. No rank returns, and so starts a kernel, before all have.
    #[track_caller]
    fn reclaim_together(&self) -> Result<()> {
        self.collectively(|_| {
            self.runtime.device.reclaim();
            self.runtime.network.control().confirm(Step::Deregister, Ok(()))
        })
    }

    #[track_caller]
    fn add_window<T: Pod>(
        &self,
        memory: Memory,
        len: usize,
        obtain: impl FnOnce(u64) -> Result<Allocation>,
    ) -> Result<Window<T>> {
        let wish = Wish { bytes: bytes_of::<T>(len), element_bytes: size_of::<T>(), memory };
        let (id, storage, registration) =
            self.collectively(|windows| windows.add(&self.runtime, wish, obtain))?;
        Ok(Window {
            buffer: Buffer::new(storage, len),
            id,
            owner: Some(self.runtime.serial),
            registration,
        })
    }

    /// A zeroed buffer of `len` elements in device memory.
    #[track_caller]
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.buffer_in(Memory::Device, len)
    }

    /// A zeroed buffer of `len` elements in `memory`.
    #[track_caller]
    pub fn buffer_in<T: Pod>(&self, memory: Memory, len: usize) -> Result<Buffer<T>> {
        self.runtime.note_call();
        Buffer::zeroed(&self.runtime.device, memory, len)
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
        self.runtime.note_call();
        let device = &self.runtime.device;
        // SAFETY: the caller's contract.
        let adopted =
            unsafe { adopt(&**device, memory, start, bytes_of::<T>(len)?, Box::new(owner)) };
        Ok(Buffer::on(device, adopted?, memory, len))
    }
}
