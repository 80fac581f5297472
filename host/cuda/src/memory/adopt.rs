//! Memory that the application allocated.

use crate::driver::{call, check, code_of};
use crate::gpu::CudaGpu;
use crate::release::{self, Deferred};
use crate::sys;
use gin_base::backend::KeepAlive;
use gin_base::error::{Result, fail};
use gin_proxy::{Allocation, Memory, SetupError};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

/// What the driver knows of an address. All is zero if it knows nothing.
#[derive(Default)]
struct PointerAttributes {
    kind: u32,
    ordinal: i32,
    managed: u32,
    kernel_address: u64,
    start: u64,
    len: usize,
}

/// The start and end of each range of the application's that we have pinned and not yet released.
fn pinned() -> MutexGuard<'static, BTreeMap<u64, u64>> {
    static PINNED: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
    PINNED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn overlaps_pinned(start: u64, end: u64) -> bool {
    pinned().range(..end).next_back().is_some_and(|(_, &last)| last > start)
}

/// Removes a range from `pinned` when dropped.
struct PinnedRange(u64);

impl Drop for PinnedRange {
    fn drop(&mut self) {
        pinned().remove(&self.0);
    }
}

/// Waits for the current context. Callers take an error of kind `Device` to mean that no kernel is running
/// any more, so a refusal because of a capture has another kind.
fn synchronize_context() -> Result<()> {
    // SAFETY: it takes no arguments.
    match unsafe { code_of!(cuCtxSynchronize()) }? {
        sys::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED | sys::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => {
            fail!(InvalidInput, "the GPU cannot be synchronised while a graph is being captured")
        }
        code => check(code, "cuCtxSynchronize"),
    }
}

impl CudaGpu {
    fn look_up(&self, address: u64) -> Result<PointerAttributes> {
        let mut known = PointerAttributes::default();
        let mut attributes = [
            sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            sys::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            sys::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            sys::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            sys::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut values = [
            (&raw mut known.kind).cast(),
            (&raw mut known.ordinal).cast(),
            (&raw mut known.managed).cast(),
            (&raw mut known.kernel_address).cast(),
            (&raw mut known.start).cast(),
            (&raw mut known.len).cast(),
        ];
        // SAFETY: each attribute has room for its value. An unknown address is no error.
        self.context.with(|| unsafe {
            call!(cuPointerGetAttributes(6, attributes.as_mut_ptr(), values.as_mut_ptr(), address))
        })?;
        Ok(known)
    }

    /// The first address from `next` up to `end` that has no GPU memory behind it. The range of virtual
    /// memory that `look_up` gives is all that was reserved, mapped or not.
    fn first_unmapped(&self, mut next: u64, end: u64) -> Result<Option<u64>> {
        self.context.with(|| {
            while next < end {
                let mut start = 0;
                let mut len = 0;
                // SAFETY: room for the answers. The driver checks the address.
                let found = unsafe { call!(cuMemGetAddressRange_v2(&mut start, &mut len, next)) };
                if found.is_err() || start + len as u64 <= next {
                    return Ok(Some(next));
                }
                next = start + len as u64;
            }
            Ok(None)
        })
    }

    /// Waits for the work on all streams of the context, unless one of our kernels is waiting for a call
    /// that has yet to be made.
    pub fn await_application(&self, launch_limit: Duration, deadline: Duration) -> Result<bool> {
        if !release::await_launches(self.context, launch_limit) {
            return Ok(false);
        }
        // The driver's call has no deadline, so it gets a thread that can be left behind.
        let context = self.context;
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new()
            .name("gin-register".into())
            .spawn(move || sender.send(context.with(synchronize_context).map(|()| true)))
            .map_err(SetupError::during("starting a thread"))?;
        receiver.recv_timeout(deadline).unwrap_or_else(|_| {
            fail!(
                Timeout,
                "the application's work on {} has not ended after {deadline:?}, and may be writing the memory to register",
                self.name
            )
        })
    }

    /// # Safety
    /// As for `Device::adopt`.
    pub unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        memory: Memory,
        owner: KeepAlive,
    ) -> Result<Allocation> {
        let end = address.saturating_add(bytes);
        if overlaps_pinned(address, end) {
            release::reclaim(); // Its last buffer or window may have been dropped.
        }
        let known = self.look_up(address)?;
        let on_gpu = known.kind == sys::CU_MEMORYTYPE_DEVICE;
        let what = format!("the {bytes} bytes at {address:#x}");
        if known.managed != 0 {
            fail!(
                InvalidInput,
                "{what} are managed memory, which moves and so cannot be registered"
            );
        } else if on_gpu != (memory == Memory::Device) {
            fail!(InvalidInput, "{what} are not in {memory} memory");
        } else if on_gpu && known.ordinal != self.ordinal as i32 {
            fail!(
                InvalidInput,
                "{what} are on GPU {}, but this rank has {}",
                known.ordinal,
                self.name
            );
        } else if overlaps_pinned(address, end) {
            fail!(
                InvalidInput,
                "{what} overlap host memory that is registered, or whose release waits for a launch"
            );
        } else if known.kind != 0 && end - known.start > known.len as u64 {
            fail!(
                InvalidInput,
                "{what} run past the end of their allocation of {} bytes",
                known.len
            );
        } else if on_gpu && let Some(gap) = self.first_unmapped(address, end)? {
            fail!(InvalidInput, "{what} are reserved, but nothing is mapped at {gap:#x}");
        } else if known.kind != 0 {
            // An owner may free the memory, which would wait for running kernels.
            let defer = if owner.is::<()>() { Deferred::non_blocking } else { Deferred::blocking };
            let owner = defer(bytes, self.context, move || {
                drop(owner);
                Ok(())
            });
            // SAFETY: the caller's contract, and the driver says where kernels find the memory.
            return Ok(unsafe {
                Allocation::new(address, known.kernel_address, bytes, memory, owner)
            });
        }
        pinned().insert(address, end);
        // SAFETY: the caller's contract. Pinning gives kernels their address.
        self.pin(unsafe {
            Allocation::new(address, address, bytes, memory, (PinnedRange(address), owner))
        })
    }
}
