//! The second half of shutdown, which runs when nothing can launch a kernel any more. The first half
//! is `Communicator::shut_down`.

use super::Runtime;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

impl Runtime {
    /// Runs when the communicator, and all its streams, launches and graphs, have been dropped. So none
    /// of its kernels is running.
    fn shut_down(&mut self) {
        // A forked child has none of the threads, and shares the memory and the GPU context with its
        // parent. It leaks everything.
        if self.monitor.is_inherited() {
            std::mem::forget(self.device.clone());
            return;
        }

        // 1. Stop the proxy threads, close the transports, and unmap the peers' windows. The proxies
        //    send their last acknowledgements on the way.
        self.launch_tracker.drop_now();
        self.network.drop_now();

        // 2. Tell the other ranks that this one has left, and stop the failure detector. That ends their
        //    waits for this rank, so it must follow those acknowledgements.
        self.leave();

        // 3. Free the fault records, rings and signals, which no thread of this rank reads any more.
        //    First, a kernel with a released device handle loses its way to those records.
        self.shared.released_handles().words.clear();
        self.failures.drop_now();
        self.fault_poller.drop_now();
        self.shared.drop_now();
        self.launches.drop_now();

        // 4. Wait briefly for peers to unmap the GPU memory that has been dropped. Only then is it freed.
        self.device.await_unmapping();
    }

    /// Step 2, unless a [`Goodbye`](super::Goodbye) has done it.
    pub(super) fn leave(&self) {
        self.has_left.get_or_init(|| self.failures.leave());
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.shut_down();
    }
}

/// A field that only a shutdown function drops, so that the order of fields does not matter. It leaks
/// its value unless [`drop_now`](Self::drop_now) is called.
pub struct ExplicitDrop<T>(ManuallyDrop<Option<T>>);

impl<T> ExplicitDrop<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(Some(value)))
    }

    /// Drops the value. The field must not be used afterwards.
    pub(crate) fn drop_now(&mut self) {
        *self.0 = None;
    }
}

impl<T> Deref for ExplicitDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is used after its step of the shutdown")
    }
}

impl<T> DerefMut for ExplicitDrop<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is used after its step of the shutdown")
    }
}
