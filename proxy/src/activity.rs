//! Tells a communicator's proxy threads whether kernels may post operations, and wakes them.
//!
//! A kernel cannot wake a thread. So a proxy blocks only while no kernel can be running, and the host wakes
//! it before it starts one.
//!
//! No wake-up is lost. The host changes the state first, and then adds to each proxy's eventfd. A proxy
//! empties its eventfd first, then reads the state, and then polls. So it either sees the change, or finds the
//! eventfd readable.

use crate::error::SetupError;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

/// What the host knows of the kernels that could post to the rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernels {
    /// None is running, and the host will say so before one does.
    Idle,
    /// The application can start one unseen, with a device handle or a graph of its own.
    Unseen,
    /// A launch or a replay has been queued, and is not known to have ended.
    Running,
}

/// The state of a communicator's kernels, and the way to wake its proxy threads.
#[derive(Default)]
pub struct Activity {
    /// Whether any kernel could need a proxy. None does while it can reach all memory by itself.
    uses_rings: AtomicBool,
    is_running: AtomicBool,
    /// How many [`UnseenKernels`] exist.
    unseen: AtomicUsize,
    wakers: Mutex<Vec<Weak<Waker>>>,
}

/// A guard for as long as the application can start kernels without telling the host.
pub struct UnseenKernels(Arc<Activity>);

impl Activity {
    pub fn kernels(&self) -> Kernels {
        if self.is_running.load(SeqCst) {
            Kernels::Running
        } else if self.uses_rings() && self.unseen.load(SeqCst) > 0 {
            Kernels::Unseen
        } else {
            Kernels::Idle
        }
    }

    /// Whether kernels can post to the rings at all. If not, their launches need not be reported.
    #[inline]
    pub fn uses_rings(&self) -> bool {
        self.uses_rings.load(SeqCst)
    }

    /// Notes, for good, that some peer or window is reached through the proxies. Call it before any kernel
    /// can be given that peer or window.
    pub fn start_using_rings(&self) {
        if !self.uses_rings.swap(true, SeqCst) {
            self.wake_proxies();
        }
    }

    /// Says whether any launch may be running. It makes a system call only when that becomes true.
    pub fn set_running(&self, is_running: bool) {
        let was_running = self.is_running.swap(is_running, SeqCst);
        if is_running && !was_running {
            self.wake_proxies();
        }
    }

    /// Keeps the proxies looking at their rings until the result is dropped.
    pub fn expect_unseen_kernels(self: &Arc<Self>) -> UnseenKernels {
        if self.unseen.fetch_add(1, SeqCst) == 0 {
            self.wake_proxies();
        }
        UnseenKernels(self.clone())
    }

    /// Makes each proxy thread take at least one more step.
    pub(crate) fn wake_proxies(&self) {
        for waker in self.wakers().iter().filter_map(Weak::upgrade) {
            waker.wake();
        }
    }

    /// Makes the waker of a new proxy thread.
    pub(crate) fn new_waker(&self) -> Result<Arc<Waker>, SetupError> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let waker = Arc::new(Waker(descriptor.map_err(SetupError::during("eventfd"))?));
        self.wakers().push(Arc::downgrade(&waker));
        Ok(waker)
    }

    fn wakers(&self) -> MutexGuard<'_, Vec<Weak<Waker>>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for UnseenKernels {
    fn drop(&mut self) {
        self.0.unseen.fetch_sub(1, SeqCst);
    }
}

/// The eventfd on which one proxy thread sleeps.
pub(crate) struct Waker(OwnedFd);

impl Waker {
    /// Ends the thread's current sleep, or else its next.
    pub fn wake(&self) {
        // The write fails only if the counter is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Sleeps until a `wake`, until `sockets` is readable, or for `limit`. Returns whether `sockets` is readable.
    pub fn sleep(&self, sockets: Option<BorrowedFd>, limit: Option<Duration>) -> bool {
        let readable = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
        let own = self.0.as_fd();
        let mut watched = [readable(own), readable(sockets.unwrap_or(own))];
        let count = 1 + usize::from(sockets.is_some());
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        // An interrupted sleep does no harm.
        let _ = poll(&mut watched[..count], limit.as_ref());
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
        !watched[1].revents().is_empty()
    }
}
