//! A communicator's calls that make and free windows and buffers of any element type.

use super::Communicator;
use crate::launch::stream::Stream;
use crate::memory::windows::WindowRequest;
use crate::memory::{UntypedBuffer, UntypedWindow, adopt, await_users_of, bytes_of};
use crate::network::Step;
use gin_base::backend::KeepAlive;
use gin_base::error::{Result, fail};
use gin_proxy::{Allocation, Memory};
use std::alloc::Layout;
use std::time::Duration;

/// `register` takes a launch that runs for longer than this to be waiting for a later call.
const LONGEST_LAUNCH: Duration = Duration::from_secs(10);

/// The address of lent memory that has no bytes. It is aligned for any element, and not null.
const EMPTY_ADDRESS: u64 = 256;

/// The untyped layer. `element` is the size and alignment of one element, such as
/// [`DataType::layout`](crate::DataType::layout) gives.
impl Communicator {
    /// Collective: as [`window_in`](Self::window_in).
    #[track_caller]
    pub fn window_untyped(
        &self,
        memory: Memory,
        element: Layout,
        len: usize,
    ) -> Result<UntypedWindow> {
        let allocate = |bytes| self.runtime.device.allocate(bytes, memory, true);
        self.add_window(memory, element, len, allocate)
    }

    /// Collective: as [`register`](Self::register).
    ///
    /// # Safety
    /// As for `register`.
    #[track_caller]
    pub unsafe fn register_untyped(
        &self,
        memory: Memory,
        element: Layout,
        start: *mut u8,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<UntypedWindow> {
        // SAFETY: the caller's contract.
        unsafe { self.register_after(None, memory, element, start, len, Box::new(owner)) }
    }

    /// Collective: as [`register_on`](Self::register_on).
    ///
    /// # Safety
    /// As for `register_on`.
    #[track_caller]
    pub unsafe fn register_on_untyped(
        &self,
        stream: &Stream,
        memory: Memory,
        element: Layout,
        start: *mut u8,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<UntypedWindow> {
        // SAFETY: the caller's contract.
        unsafe { self.register_after(Some(stream), memory, element, start, len, Box::new(owner)) }
    }

    /// Registers memory once the work of `stream` has ended, or with no stream, all work on the device.
    ///
    /// # Safety
    /// As for `register`.
    #[track_caller]
    unsafe fn register_after(
        &self,
        stream: Option<&Stream>,
        memory: Memory,
        element: Layout,
        start: *mut u8,
        len: usize,
        owner: KeepAlive,
    ) -> Result<UntypedWindow> {
        let device = &*self.runtime.device;
        let address = start as u64;
        // The waits come after all ranks have made the call, and so have queued their earlier launches.
        self.add_window(memory, element, len, |bytes| {
            match stream {
                Some(stream) => stream.await_work("`register_on`")?,
                None => self.await_device()?,
            }
            await_users_of(address..address.saturating_add(bytes))?;
            // SAFETY: the caller's contract.
            unsafe { adopt(device, memory, element, address, bytes, owner) }
        })
    }

    /// Waits for all work on this rank's GPU, the application's too.
    #[doc(hidden)]
    pub fn await_device(&self) -> Result<()> {
        let timeout = self.runtime.timeout;
        // This error should come before the kernel's own timeout, which would not name the cause.
        let launch_limit = LONGEST_LAUNCH.min(timeout / 2);
        if !self.runtime.device.await_application(launch_limit, timeout)? {
            fail!(
                Timeout,
                "`register` waits for all work on the GPU, but a kernel has not ended in {launch_limit:?}; \
                 if it waits for a later call, use `register_on`, and otherwise synchronise first"
            );
        }
        Ok(())
    }

    /// Collective: as [`deregister`](Self::deregister).
    #[track_caller]
    pub fn deregister_untyped(&self, window: &mut UntypedWindow) -> Result<()> {
        // Whatever can fail on this rank alone comes first, so that the other ranks learn of it.
        let empty = window
            .check_owner(self.runtime.serial)
            .and_then(|()| self.buffer_untyped(window.memory(), window.element(), 0));
        let request = match &empty {
            Ok(_) => Ok((window.id, &*window.storage)),
            Err(error) => Err(error.clone()),
        };
        self.collectively(|windows| windows.remove(&self.runtime, request))?;

        // Every rank first unmaps its peers' copies. Only then can each free its own.
        let own_copy = window.storage.allocation.clone();
        self.streams.release(&window.storage);
        window.buffer = empty?;
        window.owner = None;
        self.reclaim_together()?;
        drop(own_copy);
        self.reclaim_together()
    }

    /// As [`buffer_in`](Self::buffer_in).
    #[track_caller]
    pub fn buffer_untyped(
        &self,
        memory: Memory,
        element: Layout,
        len: usize,
    ) -> Result<UntypedBuffer> {
        self.runtime.note_call();
        UntypedBuffer::zeroed(&self.runtime.device, memory, element, len)
    }

    /// As [`buffer_from_raw`](Self::buffer_from_raw).
    ///
    /// # Safety
    /// As for `buffer_from_raw`.
    #[track_caller]
    pub unsafe fn buffer_from_raw_untyped(
        &self,
        memory: Memory,
        element: Layout,
        start: *mut u8,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<UntypedBuffer> {
        self.runtime.note_call();
        let device = &self.runtime.device;
        let bytes = bytes_of(element, len)?;
        // SAFETY: the caller's contract.
        let allocation =
            unsafe { adopt(&**device, memory, element, start as u64, bytes, Box::new(owner)) }?;
        Ok(UntypedBuffer::from_allocation(device, allocation, memory, element, len))
    }

    /// As `buffer_from_raw_untyped` in device memory, for a binding that lends a framework's tensors in
    /// every call. It asks the driver nothing, and has no owner.
    ///
    /// # Safety
    /// As for `buffer_from_raw`. The memory is on this rank's device, is aligned to 16 bytes, and outlives
    /// all work that uses it.
    #[doc(hidden)]
    pub unsafe fn buffer_from_raw_unchecked(
        &self,
        element: Layout,
        start: *mut u8,
        len: usize,
    ) -> Result<UntypedBuffer> {
        let device = &self.runtime.device;
        let bytes = bytes_of(element, len)?;
        let address = if bytes == 0 { EMPTY_ADDRESS } else { start as u64 };
        let kind = if device.gpu_index().is_some() { Memory::Device } else { Memory::Host };
        // SAFETY: the caller's contract.
        let allocation = unsafe { Allocation::new(address, address, bytes, kind, ()) };
        Ok(UntypedBuffer::borrowed(device, allocation, element, len))
    }

    /// Collective. `obtain` gives this rank's copy, once all ranks have agreed on the window.
    #[track_caller]
    fn add_window(
        &self,
        memory: Memory,
        element: Layout,
        len: usize,
        obtain: impl FnOnce(u64) -> Result<Allocation>,
    ) -> Result<UntypedWindow> {
        let request = WindowRequest { memory, element, len };
        self.collectively(|windows| windows.add(&self.runtime, request, obtain))
    }

    /// Collective: releases dropped memory. No rank returns, and so starts a kernel, before all have.
    #[track_caller]
    fn reclaim_together(&self) -> Result<()> {
        self.collectively(|_| {
            self.runtime.device.reclaim();
            self.runtime.network.control().confirm(Step::Deregister, Ok(()))
        })
    }
}
