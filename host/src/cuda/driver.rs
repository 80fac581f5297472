//! Calling the CUDA driver.
//!
//! The raw layer of `cust` is used throughout. Its safe types free memory and unload modules when
//! dropped, which waits for every kernel on the GPU, and ours may be waiting for the caller.

use cust::sys::{self, CUcontext, CUdeviceptr, CUstream};
use gin_base::error::{Error, ErrorKind, Result};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// Calls that are newer than `cust`'s bindings, or that have none.
pub mod newer {
    use super::*;

    pub const DMA_BUF_FD: c_int = 1;

    unsafe extern "C" {
        pub fn cuMemGetHandleForAddressRange(
            handle: *mut c_void,
            start: CUdeviceptr,
            len: usize,
            kind: c_int,
            flags: u64,
        ) -> u32;
        pub fn cuGraphInstantiateWithFlags(
            instance: *mut sys::CUgraphExec,
            graph: sys::CUgraph,
            flags: u64,
        ) -> u32;
        pub fn cuCtxSynchronize() -> u32;
        pub fn cuGetErrorName(code: u32, name: *mut *const c_char) -> u32;
        pub fn cuGetErrorString(code: u32, text: *mut *const c_char) -> u32;
    }
}

/// Newer drivers return codes that `cust`'s enum lacks, so no call may be taken to return that enum.
pub trait DriverFunction {
    type ReturningCode;
    fn returning_code(self) -> Self::ReturningCode;
}

macro_rules! driver_functions {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<Returned, $first, $($rest),*> DriverFunction for unsafe extern "C" fn($first, $($rest),*) -> Returned {
            type ReturningCode = unsafe extern "C" fn($first, $($rest),*) -> u32;

            fn returning_code(self) -> Self::ReturningCode {
                const { assert!(size_of::<Returned>() == 4) };
                // SAFETY: only the type of the pointer changes, and calling it is unsafe.
                unsafe { std::mem::transmute(self) }
            }
        }
        driver_functions!($($rest)*);
    };
}
driver_functions!(A B C D E F G H I J K);

/// Makes a driver call, and gives its code.
macro_rules! code_of {
    (@type_of $argument:expr) => { _ };
    ($module:ident::$function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::cuda::driver;
        let function: unsafe extern "C" fn($(driver::code_of!(@type_of $argument)),*) -> _ = $module::$function;
        driver::DriverFunction::returning_code(function)($($argument),*)
    }};
}

/// Makes a driver call, and names it in the error.
macro_rules! call {
    ($module:ident::$function:ident $arguments:tt) => {
        $crate::cuda::driver::check($crate::cuda::driver::code_of!($module::$function $arguments), stringify!($function))
    };
}
pub(super) use {call, code_of};

pub fn check(code: u32, call: &str) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let describe = |ask: unsafe extern "C" fn(u32, *mut *const c_char) -> u32| {
        let mut text = std::ptr::null();
        // SAFETY: on success the driver leaves a pointer to a static, terminated string.
        unsafe {
            (ask(code, &mut text) == 0 && !text.is_null())
                .then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let why = match (describe(newer::cuGetErrorString), describe(newer::cuGetErrorName)) {
        (Some(text), Some(name)) => format!("{text} ({name})"),
        _ if code == sys::CUresult::CUDA_ERROR_STUB_LIBRARY as u32 => {
            "the libcuda that was loaded is a stub, and not the driver's; check LD_LIBRARY_PATH"
                .into()
        }
        _ => format!("CUDA error {code}"),
    };
    Err(Error::new(ErrorKind::Device, format_args!("{call}: {why}")))
}

/// For clean-up, where there is nobody to tell but the log.
pub fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{error}");
    }
}

/// Whether the current context's kernels can use that GPU address. Peer access does
/// not cover every GPU, nor another's pools and virtual memory.
pub fn is_mapped(address: u64) -> bool {
    let mut mapped = 0u64;
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
    // SAFETY: room for the answer. The driver checks the address.
    let asked =
        unsafe { call!(sys::cuPointerGetAttribute((&raw mut mapped).cast(), attribute, address)) };
    asked.is_ok() && mapped == address
}

/// A GPU's primary context, which is never released.
#[derive(Clone, Copy)]
pub struct Context(pub CUcontext);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Context {}

impl Context {
    /// Runs `body` with this context current, and leaves the caller's own context as it was.
    ///
    /// While the application captures a graph in CUDA's default mode, calls such as a free would fail
    /// on every thread and spoil the capture. Ours touch no captured stream, so they are exempted.
    pub fn with<T>(self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: a live context.
        unsafe { call!(sys::cuCtxPushCurrent_v2(self.0)) }?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: a valid mode, and room for the old one.
        let mut exchange = || unsafe { call!(sys::cuThreadExchangeStreamCaptureMode(&mut mode)) };
        let result = exchange().and_then(|()| {
            let result = body();
            exchange().and(result)
        });
        // SAFETY: pops what was pushed above.
        unsafe { call!(sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut())) }?;
        result
    }
}

/// A stream that does not synchronise with the default one.
pub struct Stream {
    pub raw: CUstream,
    pub context: Context,
    urgent: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Stream {}

static STREAMS: AtomicUsize = AtomicUsize::new(0);
/// Those that are not urgent, and so take the launches that may wait.
static LAUNCH_STREAMS: AtomicUsize = AtomicUsize::new(0);

pub fn hardware_queues() -> usize {
    std::env::var("CUDA_DEVICE_MAX_CONNECTIONS")
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or(8)
}

impl Stream {
    /// Where blocks wait for room on the GPU, those of an `urgent` stream get it first.
    pub fn new(context: Context, urgent: bool) -> Result<Self> {
        let priority = if urgent { -100 } else { 0 }; // The driver clamps it to its range.
        let mut raw = std::ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        context.with(|| {
            // SAFETY: room for the handle.
            unsafe { call!(sys::cuStreamCreateWithPriority(&mut raw, flags, priority)) }
        })?;
        let queues = hardware_queues();
        let streams = STREAMS.fetch_add(1, Ordering::Relaxed) + 1;
        let has_rival = !urgent && LAUNCH_STREAMS.fetch_add(1, Ordering::Relaxed) > 0;
        static WARNED: AtomicBool = AtomicBool::new(false);
        if has_rival && streams > queues && !WARNED.swap(true, Ordering::Relaxed) {
            gin_base::logging::warn(format_args!(
                "this process has more than {queues} CUDA streams, so a launch can get stuck behind a waiting kernel on another; \
                 set CUDA_DEVICE_MAX_CONNECTIONS=32, or run fewer ranks in it"
            ));
        }
        Ok(Self { raw, context, urgent })
    }

    /// Queues what `enqueue` does and waits for the stream.
    pub fn finish(&self, enqueue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        self.context.with(|| {
            enqueue(self.raw)?;
            // SAFETY: a live stream.
            unsafe { call!(sys::cuStreamSynchronize(self.raw)) }
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        STREAMS.fetch_sub(1, Ordering::Relaxed);
        LAUNCH_STREAMS.fetch_sub(usize::from(!self.urgent), Ordering::Relaxed);
        // SAFETY: a live stream. This does not wait for its work.
        log_failure(self.context.with(|| unsafe { call!(sys::cuStreamDestroy_v2(self.raw)) }));
    }
}
