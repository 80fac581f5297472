//! Calling the CUDA driver directly, as another library in the application would.

use crate::rank::Rank;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

/// Any of the driver's opaque pointers.
pub type Handle = *mut c_void;

/// The address of one of the driver's functions. Looking it up at run time lets the suite build and start
/// without the driver.
pub fn function(name: &CStr) -> Handle {
    // SAFETY: both strings are valid, and the library stays loaded.
    let function = unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "the CUDA driver cannot be loaded");
        libc::dlsym(library, name.as_ptr())
    };
    assert!(!function.is_null(), "the CUDA driver has no {name:?}");
    function
}

/// Calls one of the driver's functions, which must succeed. Each argument is followed by its C type, as in
/// `cuda!(c"cuMemFree_v2"(address => u64))`.
macro_rules! cuda {
    ($name:literal($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> u32;
        let address = $crate::cases::driver::function($name);
        // SAFETY: the caller has given the function's parameters.
        let code = unsafe { std::mem::transmute::<*mut std::ffi::c_void, Function>(address)($($argument),*) };
        assert_eq!(code, 0, "{:?}", $name);
    }};
}

pub(super) use cuda;

/// Makes the rank's context the calling thread's.
pub fn enter_context(rank: &Rank) {
    let mut context = null_mut();
    cuda!(c"cuStreamGetCtx"(rank.stream().as_raw() => Handle, &mut context => *mut Handle));
    cuda!(c"cuCtxSetCurrent"(context => Handle));
}

pub fn used_gpu_bytes(rank: &Rank) -> usize {
    let mut free = 0;
    let mut total = 0;
    enter_context(rank);
    cuda!(c"cuMemGetInfo_v2"(&mut free => *mut usize, &mut total => *mut usize));
    total - free
}
