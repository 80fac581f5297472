//! Device handles, with which the application launches gin-rt kernels by its own CUDA calls.
//!
//! A handle is a launch slot that lasts. Its kernels get the same `Gin` as any other, and their faults
//! take the same way through the slot's record. The difference is that the host never learns when they
//! start or end. So it keeps their memory until the release, and asks the device when it must know.

use super::args::{Arg, Args, Binder};
use super::outcome::{self, Ended};
use super::slot::LaunchSlot;
use crate::memory::Hold;
use crate::runtime::Runtime;
use crate::runtime::released_handles::{ReleaseWord, ReleasedHandles};
use gin_base::backend::KeepAlive;
use gin_base::error::{ErrorKind, Result};
use gin_device::{Gin, Kernel};
use gin_proxy::UnseenKernels;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

/// Dropping a handle does not wait for a launch that takes longer than this.
const LONGEST_LAUNCH: Duration = Duration::from_secs(1);
/// The pause between attempts to release a handle while the device is busy.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The host's owner of a device handle: a [`Gin`] that the application passes to kernels which it
/// launches itself, as it would pass NCCL's `ncclDevComm`.
///
/// The handle is valid for any number of launches and graph replays, on any streams and at the same
/// time, until this owner is dropped. The launches may have any shape, and need no dynamic shared memory.
/// [`check`](Self::check) returns their errors.
///
/// Dropping it waits for all work on the GPU, as `cudaFree` does, and logs an error that has not been
/// checked. A kernel that is launched with the handle afterwards does not run. While the communicator
/// lives, its next `synchronize` or `check` reports that. After that, the launch fails with an illegal
/// address. If the GPU stays busy, the drop returns early, and the handle is released once that work has ended.
pub struct DeviceHandle {
    /// Only `drop` takes it.
    resources: ManuallyDrop<Resources>,
}

/// All that a handle's kernels may be using.
struct Resources {
    slot: LaunchSlot,
    release_word: ReleaseWord,
    /// The memory of the bound arguments, by the address of its `Storage`.
    bound: Mutex<HashMap<usize, Hold>>,
    /// Keeps the backend from calls that would block behind a kernel which it does not know of.
    _application_kernels: KeepAlive,
    /// Keeps the proxies looking at their rings, since the host is not told of a launch.
    _unseen: UnseenKernels,
}

impl DeviceHandle {
    pub(crate) fn new(runtime: &Arc<Runtime>, name: &'static str) -> Result<Self> {
        runtime.monitor.check_alive()?;
        reserve_slot_for_released_handles(runtime)?;
        let resources = Resources {
            slot: LaunchSlot::take(runtime, name, Vec::new(), false)?,
            release_word: ReleaseWord::new(&runtime.device)?,
            bound: Mutex::default(),
            _application_kernels: runtime.device.expect_application_kernels(),
            _unseen: runtime.monitor.0.activity.expect_unseen_kernels(),
        };
        runtime.launches().handles += 1;
        Ok(Self { resources: ManuallyDrop::new(resources) })
    }

    fn runtime(&self) -> &Runtime {
        &self.resources.slot.runtime
    }

    /// The kernel's first argument. It is plain data, which may be copied anywhere.
    ///
    /// Take it after making the windows that the kernel uses. It also works with later ones, but more
    /// slowly if they are the first to be staged. A grid barrier on it is a fault.
    ///
    /// # Safety
    /// The value is only passed to kernels on this rank's device, which were built with this release
    /// of `gin-device` and use it through `#[kernel]` or `enter`.
    pub unsafe fn gin(&self) -> Gin {
        // SAFETY: the caller's contract.
        unsafe { self.make_gin(false) }
    }

    /// As [`gin`](Self::gin), for kernels that call `grid_sync`.
    ///
    /// # Safety
    /// As for `gin`. Also, all blocks of such a kernel are resident together, which
    /// `cuLaunchCooperativeKernel` ensures, and two such kernels of one handle never overlap.
    pub unsafe fn cooperative_gin(&self) -> Gin {
        // SAFETY: the caller's contract.
        unsafe { self.make_gin(true) }
    }

    /// # Safety
    /// As for `gin`.
    unsafe fn make_gin(&self, resident: bool) -> Gin {
        let mut view = self.resources.slot.view(resident);
        view.release_word = self.resources.release_word.address() as _;
        // SAFETY: the slot keeps all that the view points to. It is given up only after the release word
        // has been set, which stops later kernels, and after the earlier ones have ended.
        unsafe { Gin::new(view) }
    }

    /// The plain form in which a kernel takes a window, a buffer, a team or reserved signals. The
    /// argument's memory stays alive until the handle is released, and cannot be deregistered before.
    ///
    /// The host's reads and writes of that memory do not wait for the handle's kernels.
    ///
    /// # Safety
    /// The value is only passed to kernels that also get this handle's `Gin`.
    pub unsafe fn bind<P>(&self, argument: impl Arg<P>) -> Result<P> {
        self.bind_with(|binder| argument.bind(binder))
    }

    /// [`bind`](Self::bind) for a tuple of all the arguments of kernel `K` after its `Gin`.
    ///
    /// # Safety
    /// As for `bind`.
    pub unsafe fn bind_all<K: Kernel>(&self, args: impl Args<K::Params>) -> Result<K::Params> {
        self.bind_with(|binder| args.bind_all(binder))
    }

    fn bind_with<P>(&self, bind: impl FnOnce(&mut Binder) -> Result<P>) -> Result<P> {
        self.runtime().monitor.check_not_inherited()?;
        let mut binder = Binder::new(self.runtime());
        let plain = bind(&mut binder)?;
        let mut bound = self.resources.bound.lock().unwrap_or_else(PoisonError::into_inner);
        for storage in &binder.kept {
            bound.entry(Arc::as_ptr(storage).addr()).or_insert_with(|| Hold::new(storage));
        }
        Ok(plain)
    }

    /// Waits for the operations that the handle's kernels have issued, and returns their first error
    /// since the last call, as [`Launch::wait`](super::Launch::wait) does. The handle then works again.
    ///
    /// It does not wait for the kernels, so first synchronise every stream that has one. Between a fault
    /// and this call, the waits of all the handle's kernels fail at once.
    #[track_caller]
    pub fn check(&self) -> Result<()> {
        let runtime = self.runtime();
        runtime.note_call();
        runtime.monitor.check_not_inherited()?;
        self.resources.collect().inspect_err(|error| runtime.failures.acknowledge(error))
    }
}

/// Takes the slot in which kernels with a released handle record their fault, unless it exists. Doing
/// this now leaves a release nothing to allocate.
fn reserve_slot_for_released_handles(runtime: &Runtime) -> Result<()> {
    let mut released = runtime.shared.released_handles();
    if released.fault_slot.is_none() {
        released.fault_slot = Some(LaunchSlot::reserve(runtime, ReleasedHandles::KERNEL_NAME)?);
    }
    Ok(())
}

impl Resources {
    /// The outcome of the handle's kernels, which have ended.
    fn collect(&self) -> Result<()> {
        let runtime = &self.slot.runtime;
        let mut kernels = vec![(self.slot.index, self.slot.kernel)];
        kernels.extend(outcome::kernel_with_released_handle(runtime));
        outcome::collect(runtime, &kernels, Ended { launches: 0, handles: 1 })
    }

    /// Waits for the kernels that have been launched so far, and returns whether they have ended.
    fn await_kernels(&self) -> bool {
        let runtime = &self.slot.runtime;
        match runtime.device.await_application(LONGEST_LAUNCH, runtime.timeout) {
            Ok(has_ended) => has_ended,
            Err(error) => error.kind() == ErrorKind::Device, // That ends every kernel.
        }
    }

    /// Keeps the kernels that start from now on from running.
    fn refuse_new_kernels(&self) {
        let shared = &self.slot.runtime.shared;
        let fault_slot = shared.released_handles().fault_slot;
        if let Some(slot) = fault_slot {
            // If the device has failed, it starts no more kernels.
            _ = self.release_word.redirect_to(shared.slots.record_address(slot));
        }
    }

    /// Gives everything back. None of the handle's kernels is running, and none can start.
    fn release(self) {
        if let Err(error) = self.collect() {
            tracing::error!("a device handle was dropped with an error: {error}");
        }
        let runtime = &self.slot.runtime;
        runtime.launches().handles -= 1;
        runtime.shared.released_handles().words.push(self.release_word);
    }

    /// Lets the queued kernels run, and refuses later ones. Returns whether all have ended.
    fn retire_kernels(&self) -> bool {
        if !self.await_kernels() {
            return false;
        }
        self.refuse_new_kernels();
        // Another thread may have launched one meanwhile.
        self.await_kernels()
    }

    /// Releases everything on a thread of its own, once the device has finished its work.
    fn release_later(self) {
        // If no thread can be started, the memory is leaked and not freed under a kernel.
        let resources = ManuallyDrop::new(self);
        let release = move || {
            while !resources.retire_kernels() {
                thread::sleep(RETRY_INTERVAL);
            }
            ManuallyDrop::into_inner(resources).release();
        };
        if let Err(error) = thread::Builder::new().name("gin-handle".into()).spawn(release) {
            tracing::error!(
                "a device handle's memory is leaked, since no thread can free it: {error}"
            );
        }
    }
}

impl Drop for DeviceHandle {
    fn drop(&mut self) {
        if self.runtime().monitor.is_inherited() {
            return; // The kernels are the parent's, and a forked child must not call the driver.
        }
        // SAFETY: the field is not used again.
        let resources = unsafe { ManuallyDrop::take(&mut self.resources) };
        if resources.retire_kernels() {
            resources.release();
        } else {
            resources.release_later();
        }
    }
}

impl std::fmt::Debug for DeviceHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "DeviceHandle({})", self.resources.slot.kernel)
    }
}

#[cfg(test)]
mod tests;
