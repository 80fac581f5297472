//! Loading the CUDA driver, calling it, and turning its codes into errors.

use crate::sys::{self, CUcontext, CUresult, Driver};
use gin_base::error::{Error, ErrorKind, Result, fail};
use libloading::Library;
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

/// The driver's table, or why it could not be loaded.
static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

fn load(file: &str) -> Result<Driver> {
    // SAFETY: loading runs the driver's initialisers, as linking to it would.
    let library = match unsafe { Library::new(file) } {
        Ok(library) => Box::leak(Box::new(library)),
        Err(why) => fail!(
            Device,
            "the NVIDIA driver is not installed, or not on the library path ({why}); GIN_BACKEND=cpu needs none"
        ),
    };
    // SAFETY: the library has been leaked, so it is never unloaded.
    match unsafe { Driver::of(library) } {
        Ok(driver) => Ok(driver),
        Err(name) => {
            fail!(Device, "{file} has no `{name}`; gin-rt needs a driver for CUDA 12.4 or later")
        }
    }
}

/// The first call loads the driver.
pub fn driver() -> Result<&'static Driver> {
    DRIVER.get_or_init(|| load("libcuda.so.1")).as_ref().map_err(Error::clone)
}

/// Has this process use `table` in place of the driver. Only the first call has an effect.
#[cfg(test)]
pub fn replace_driver(table: Driver) {
    DRIVER.get_or_init(|| Ok(table));
}

/// Makes a driver call, and gives its code. It fails only if there is no driver.
macro_rules! code_of {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::driver::driver() {
            Ok(driver) => Ok((driver.$function)($($argument),*)),
            Err(error) => Err(error),
        }
    };
}

/// Makes a driver call, and names it in the error.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        $crate::driver::code_of!($function $arguments)
            .and_then(|code| $crate::driver::check(code, stringify!($function)))
    };
}
pub(crate) use {call, code_of};

/// Turns the code that `function` returned into a result.
pub fn check(code: CUresult, function: &str) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let driver = driver()?;
    let describe = |ask: unsafe extern "C" fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = std::ptr::null();
        // SAFETY: on success the driver leaves a pointer to a static, terminated string.
        unsafe {
            (ask(code, &mut text) == 0 && !text.is_null())
                .then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let why = match (describe(driver.cuGetErrorString), describe(driver.cuGetErrorName)) {
        (Some(text), Some(name)) => format!("{text} ({name})"),
        _ if code == sys::CUDA_ERROR_STUB_LIBRARY => {
            "the libcuda that was loaded is a stub, and not the driver's; check LD_LIBRARY_PATH"
                .into()
        }
        _ => format!("CUDA error {code}"),
    };
    Err(Error::new(ErrorKind::Device, format_args!("{function}: {why}")))
}

/// Logs the error of a clean-up step, which has no caller to return it to.
pub fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(target: "gin_host", "{error}");
    }
}

/// A GPU's primary context. gin-rt retains it until the process ends.
#[derive(Clone, Copy, PartialEq)]
pub struct Context(pub CUcontext);

impl Context {
    /// Runs `body` with this context current, and then restores the calling thread's own context.
    ///
    /// While the application captures a graph in CUDA's default mode, calls such as a free would fail
    /// on every thread and invalidate the capture. Ours touch no captured stream, so `body` runs in
    /// the relaxed capture mode, which allows them.
    pub fn with<T>(self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.with_for_launch(|| {
            let mut mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: a valid mode, and room for the old one.
            let mut swap_mode = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
            swap_mode()?;
            let result = body();
            swap_mode().and(result)
        })
    }

    /// A cheaper `with`, for the calls that queue work. Every capture mode allows those.
    pub fn with_for_launch<T>(self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: a live context.
        unsafe { call!(cuCtxPushCurrent_v2(self.0)) }?;
        let result = body();
        // SAFETY: pops what was pushed above.
        unsafe { call!(cuCtxPopCurrent_v2(&mut CUcontext::default())) }?;
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_driver_or_function_is_named() {
        let missing = load("libcuda-absent.so.1").err().unwrap().to_string();
        assert!(missing.contains("NVIDIA driver is not installed"), "{missing}");
        assert!(missing.contains("libcuda-absent.so.1"), "{missing}");
        let too_old = load("libc.so.6").err().unwrap().to_string();
        assert!(too_old.contains("has no `cuCtxEnablePeerAccess`"), "{too_old}");
    }
}
