//! Lets code deep inside a coroutine suspend it, without being handed the coroutine's yielder.

use corosensei::{Coroutine, Yielder};
use std::cell::Cell;
use std::ptr::NonNull;

/// The coroutine of one GPU thread, on a stack of type `S`.
pub type ThreadCoroutine<S> = Coroutine<(), (), (), S>;

/// The way from the running coroutine back to its scheduler. One serves all of a scheduler's coroutines.
#[derive(Default)]
pub struct Suspender {
    /// The running coroutine's. There is none between turns.
    yielder: Cell<Option<NonNull<Yielder<(), ()>>>>,
}

impl Suspender {
    /// Runs `body`, the whole of a coroutine's work, and lets it call [`suspend`](Self::suspend).
    pub fn enter<R>(&self, yielder: &Yielder<(), ()>, body: impl FnOnce() -> R) -> R {
        struct Leave<'a>(&'a Suspender);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.yielder.set(None);
            }
        }
        self.yielder.set(Some(yielder.into()));
        let _leave = Leave(self);
        body()
    }

    /// Whether the caller is one of the coroutines, and not their scheduler.
    #[inline]
    pub fn is_inside(&self) -> bool {
        self.yielder.get().is_some()
    }

    /// Ends the running coroutine's turn, and returns at its next.
    ///
    /// # Panics
    /// If no coroutine is running.
    #[inline]
    pub fn suspend(&self) {
        let yielder = self.yielder.take().expect("only a running coroutine can wait");
        // SAFETY: the pointer is set only while `enter` borrows the yielder and its coroutine is running.
        unsafe { yielder.as_ref() }.suspend(());
        self.yielder.set(Some(yielder));
    }
}
