//! Keeps the child of a `fork` from harming its parent.
//!
//! The child has copies of its parent's values and file descriptors, and shares its mapped memory,
//! but has none of its threads. So it must not wait for those threads or tear anything down. It
//! must also close its copies of the sockets, because other ranks learn of the parent's death when
//! those close.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// The number of forks between the first process and this one. It changes only in a new child, which
/// has one thread, so its accesses are relaxed.
static FORKS: AtomicU32 = AtomicU32::new(0);

type Descriptors = MutexGuard<'static, Vec<RawFd>>;

/// The descriptor of every live [`CloseOnFork`].
fn descriptors() -> Descriptors {
    static DESCRIPTORS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// The forking thread holds the lock across the fork, so that the child sees a consistent list.
    static LOCKED: Cell<Option<ManuallyDrop<Descriptors>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    LOCKED.set(Some(ManuallyDrop::new(descriptors())));
}

extern "C" fn in_parent() {
    drop(LOCKED.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Some(mut descriptors) = LOCKED.take().map(ManuallyDrop::into_inner) else { return };
    for descriptor in descriptors.drain(..) {
        // SAFETY: its owner is a `CloseOnFork`, which a child neither uses nor drops.
        unsafe { libc::close(descriptor) };
    }
}

/// Identifies the process in which a value was made, among a chain of forks. The default is the
/// calling process.
#[derive(Clone, Copy, Debug)]
pub struct Creator(u32);

impl Default for Creator {
    fn default() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers take one lock, and the child's makes only async-signal-safe calls.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(FORKS.load(Ordering::Relaxed))
    }
}

impl Creator {
    /// Whether the caller is a forked child of that process, and so has only inherited the value.
    /// It makes no system call.
    #[inline]
    pub fn is_ancestor(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A value that is dropped only in the process that made it. A forked child leaks its copy.
#[derive(Default)]
pub struct LeakOnFork<T> {
    value: ManuallyDrop<T>,
    creator: Creator,
}

impl<T> LeakOnFork<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), creator: Creator::default() }
    }

    /// Whether the caller is a forked child of the process that made it.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.creator.is_ancestor()
    }
}

impl<T> Deref for LeakOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for LeakOnFork<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for LeakOnFork<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A socket that is closed in a forked child, as `O_CLOEXEC` closes it in a new program. Only a thread
/// that does not fork may use it.
pub struct CloseOnFork<T: AsFd>(LeakOnFork<T>);

impl<T: AsFd> CloseOnFork<T> {
    pub fn new(socket: T) -> Self {
        let socket = LeakOnFork::new(socket);
        descriptors().push(socket.as_fd().as_raw_fd());
        Self(socket)
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            let own = self.as_fd().as_raw_fd();
            descriptors().retain(|&descriptor| descriptor != own);
        }
    }
}
