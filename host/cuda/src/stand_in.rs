//! A stand-in for the driver, for this crate's tests. Its physical memory is files, whose handles are their
//! descriptors, and it loads any module.

use crate::driver::{Context, replace_driver};
use crate::sys::{self, CUcontext, CUresult, Driver};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use std::ffi::{c_uint, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

pub const PAGE: usize = 1 << 16;
const INVALID_VALUE: CUresult = 1;

/// The handles, reservations and mappings that have been made and not undone.
pub static OUTSTANDING: AtomicIsize = AtomicIsize::new(0);

fn count(change: isize) -> CUresult {
    OUTSTANDING.fetch_add(change, Relaxed);
    0
}

/// Stores a call's result where the caller has asked for it.
pub fn give<T>(place: *mut T, value: T) {
    // SAFETY: the driver's callers pass room for the answer.
    unsafe { place.write(value) }
}

fn file_of(handle: u64) -> BorrowedFd<'static> {
    // SAFETY: a handle is a descriptor that stays open, since `release` closes none.
    unsafe { BorrowedFd::borrow_raw(handle as i32) }
}

fn mmap(address: u64, size: usize, flags: i32, descriptor: i32) -> u64 {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping, or one that replaces what `reserve` gave.
    unsafe { libc::mmap(address as _, size, access, flags, descriptor, 0) as u64 }
}

extern "C" fn succeed<T>(_: T) -> CUresult {
    0
}

extern "C" fn succeed_2<A, B>(_: A, _: B) -> CUresult {
    0
}

extern "C" fn succeed_3<A, B, C>(_: A, _: B, _: C) -> CUresult {
    0
}

extern "C" fn succeed_5<A, B, C, D, E>(_: A, _: B, _: C, _: D, _: E) -> CUresult {
    0
}

extern "C" fn granularity(
    page: *mut usize,
    _: *const sys::CUmemAllocationProp,
    _: c_uint,
) -> CUresult {
    give(page, PAGE);
    0
}

extern "C" fn create(
    handle: *mut u64,
    size: usize,
    _: *const sys::CUmemAllocationProp,
    _: u64,
) -> CUresult {
    let file = memfd_create("stand-in", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, size as u64).unwrap();
    give(handle, file.into_raw_fd() as u64);
    count(1)
}

extern "C" fn release(_: u64) -> CUresult {
    count(-1)
}

extern "C" fn reserve(address: *mut u64, size: usize, _: usize, _: u64, _: u64) -> CUresult {
    give(address, mmap(0, size, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1));
    count(1)
}

extern "C" fn map(address: u64, size: usize, _: usize, handle: u64, _: u64) -> CUresult {
    if fstat(file_of(handle)).unwrap().st_size as usize != size {
        return INVALID_VALUE;
    }
    mmap(address, size, libc::MAP_SHARED | libc::MAP_FIXED, handle as i32);
    count(1)
}

extern "C" fn undo(_: u64, _: usize) -> CUresult {
    count(-1)
}

extern "C" fn allow(_: u64, _: usize, _: *const sys::CUmemAccessDesc, _: usize) -> CUresult {
    0
}

extern "C" fn export_handle(descriptor: *mut c_void, handle: u64, _: c_uint, _: u64) -> CUresult {
    give(descriptor.cast(), file_of(handle).try_clone_to_owned().unwrap().into_raw_fd());
    0
}

extern "C" fn import_handle(handle: *mut u64, descriptor: *mut c_void, _: c_uint) -> CUresult {
    give(handle, file_of(descriptor as u64).try_clone_to_owned().unwrap().into_raw_fd() as u64);
    count(1)
}

/// Has this process use the stand-in, and returns the context of its GPU number `gpu`.
pub fn context(gpu: usize) -> Context {
    replace_driver(Driver {
        cuCtxPushCurrent_v2: succeed,
        cuCtxPopCurrent_v2: succeed,
        cuThreadExchangeStreamCaptureMode: succeed,
        cuMemGetAllocationGranularity: granularity,
        cuMemCreate: create,
        cuMemRelease: release,
        cuMemAddressReserve: reserve,
        cuMemAddressFree: undo,
        cuMemMap: map,
        cuMemUnmap: undo,
        cuMemSetAccess: allow,
        cuMemExportToShareableHandle: export_handle,
        cuMemImportFromShareableHandle: import_handle,
        cuDriverGetVersion: succeed,
        cuModuleLoadDataEx: succeed_5,
        cuModuleGetFunction: succeed_3,
        cuFuncGetAttribute: succeed_3,
        cuFuncSetAttribute: succeed_3,
        cuCtxGetLimit: succeed_2,
        ..Driver::unsupported()
    });
    Context(CUcontext(std::ptr::without_provenance_mut(gpu)))
}
