//! Private methods of Python's `Communicator`, by which `gin_rt.torch` and `gin_rt.moe` learn of errors that
//! no call of theirs returns, and choose when a kernel's wait becomes one.

use crate::communicator::Communicator;
use crate::errors::raise;
use crate::tensor::Device;
use gin_rt::Error;
use pyo3::prelude::*;
use std::ffi::{c_int, c_void};
use std::time::Duration;

/// A kernel's error, on its way to the Python function that is to get it.
struct PendingError {
    handler: Py<PyAny>,
    error: Error,
}

impl PendingError {
    /// Has the main thread call the handler before it executes more bytecode, as it does a signal's.
    fn schedule(self) {
        extern "C" fn run(pending: *mut c_void) -> c_int {
            // SAFETY: `schedule` gave up the box, and Python makes each pending call once.
            let PendingError { handler, error } = *unsafe { Box::from_raw(pending.cast()) };
            let status = Python::try_attach(|py| match handler.call1(py, (raise(error),)) {
                Ok(_) => 0,
                Err(exception) => {
                    exception.restore(py);
                    -1
                }
            });
            status.unwrap_or(0)
        }
        let pending = Box::into_raw(Box::new(self)).cast();
        // SAFETY: neither call needs the GIL. The second fails only while Python's short queue is full.
        while unsafe {
            pyo3::ffi::Py_IsInitialized() != 0
                && pyo3::ffi::Py_AddPendingCall(Some(run), pending) != 0
        } {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[pymethods]
impl Communicator {
    /// On a GPU, has the main thread call `on_error` with the first error of a later kernel, before anything
    /// that waited for that kernel returns to Python. Whatever `on_error` raises is raised there.
    fn _on_kernel_error(&self, on_error: Py<PyAny>) -> PyResult<()> {
        let rank = self.handle.open()?;
        if rank.device == Device::Cpu {
            return Ok(());
        }
        rank.comm
            .on_kernel_error(|error| PendingError { handler: on_error, error }.schedule())
            .map_err(raise)
    }

    /// Sets the deadline of later kernels' waits, up to the communicator's `timeout`.
    fn _set_kernel_timeout(&self, timeout: Duration) -> PyResult<()> {
        self.handle.open()?.comm.set_kernel_timeout(timeout).map_err(raise)
    }

    /// Whether `rank` is known to have failed or left.
    fn _is_gone(&self, rank: usize) -> bool {
        self.handle.monitor.is_gone(rank)
    }

    /// The error for the first rank that is known to have failed, or for an abort. It is returned, not raised.
    fn _first_failure(&self) -> Option<PyErr> {
        self.handle.monitor.async_error().err().map(raise)
    }
}
