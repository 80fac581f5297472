//! Keeps a registered tensor alive for as long as its window.
//!
//! gin-rt drops a window's owner on any thread, and may hold its own locks then. A tensor's destructor needs
//! the GIL, and may call gin-rt. So an owner only lists its tensor, and the next call from Python drops it.

use crate::waits::lock;
use pyo3::prelude::*;
use std::sync::Mutex;

/// The tensors that no work uses any more.
static RELEASED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());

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
