//! Keeps a lent tensor alive while work uses it.
//!
//! gin-rt drops a buffer's owner on any thread, and may hold its own locks then. A tensor's destructor needs
//! the GIL, and may call gin-rt. So an owner only lists its tensor, and the next call from Python drops it.

use crate::waits::lock;
use pyo3::prelude::*;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The tensors that no work uses any more.
static RELEASED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());
/// Whether the main thread has been asked to drop them.
static IS_SCHEDULED: AtomicBool = AtomicBool::new(false);

/// A reference to a tensor that any thread can give up, without blocking.
pub struct Owner(Option<Py<PyAny>>);

impl Owner {
    pub fn of(tensor: &Bound<PyAny>) -> Self {
        Self(Some(tensor.clone().unbind()))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&RELEASED).extend(self.0.take());
    }
}

/// Drops the released tensors, outside the lock.
pub fn drop_released(py: Python) {
    let next = || lock(&RELEASED).pop();
    while let Some(tensor) = next() {
        tensor.drop_ref(py);
    }
}

/// Has Python's main thread drop the released tensors soon. The interpreter must be running.
pub fn schedule_drop() {
    extern "C" fn run(_: *mut c_void) -> c_int {
        IS_SCHEDULED.store(false, Relaxed);
        Python::try_attach(drop_released);
        0
    }
    if !lock(&RELEASED).is_empty() && !IS_SCHEDULED.swap(true, Relaxed) {
        // SAFETY: this call needs no GIL, and `run` ignores its argument.
        let refused = unsafe { pyo3::ffi::Py_AddPendingCall(Some(run), std::ptr::null_mut()) } != 0;
        if refused {
            IS_SCHEDULED.store(false, Relaxed);
        }
    }
}
