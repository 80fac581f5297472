//! A stand-in for the driver, for this crate's tests. It loads any module, and its physical memory is
//! files. A handle has the file's descriptor in its low half, and the types that it can be exported as in
//! its high half.

use crate::driver::{Context, replace_driver};
use crate::sys::{self, CUcontext, CUresult, Driver};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

pub const PAGE: usize = 1 << 16;
const INVALID_VALUE: CUresult = 1;

/// The handles, reservations and mappings that have been made and not undone.
pub static OUTSTANDING: AtomicIsize = AtomicIsize::new(0);

/// The length and handle of each mapping, by its address.
static MAPPINGS: Mutex<BTreeMap<u64, (usize, u64)>> = Mutex::new(BTreeMap::new());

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
    properties: *const sys::CUmemAllocationProp,
    _: u64,
) -> CUresult {
    let file = memfd_create("stand-in", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, size as u64).unwrap();
    // SAFETY: the driver's callers pass valid properties.
    let handle_types = unsafe { (*properties).requestedHandleTypes };
    give(handle, file.into_raw_fd() as u64 | u64::from(handle_types) << 32);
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
    MAPPINGS.lock().unwrap().insert(address, (size, handle));
    count(1)
}

extern "C" fn unmap(address: u64, size: usize) -> CUresult {
    let mut mappings = MAPPINGS.lock().unwrap();
    let before = mappings.len();
    mappings.retain(|start, _| !(address..address + size as u64).contains(start));
    count(mappings.len() as isize - before as isize)
}

/// The start, length and handle of the mapping that holds `address`.
fn mapping_at(address: u64) -> Option<(u64, usize, u64)> {
    let mappings = MAPPINGS.lock().unwrap();
    let (&start, &(size, handle)) = mappings.range(..=address).next_back()?;
    (address - start < size as u64).then_some((start, size, handle))
}

extern "C" fn address_range(start: *mut u64, size: *mut usize, address: u64) -> CUresult {
    let Some((found_start, found_size, _)) = mapping_at(address) else { return INVALID_VALUE };
    give(start, found_start);
    give(size, found_size);
    0
}

extern "C" fn retain(handle: *mut u64, address: *mut c_void) -> CUresult {
    let Some((.., found)) = mapping_at(address as u64) else { return INVALID_VALUE };
    give(handle, found);
    count(1)
}

extern "C" fn properties(properties: *mut sys::CUmemAllocationProp, handle: u64) -> CUresult {
    let handle_types = (handle >> 32) as c_uint;
    give(
        properties,
        sys::CUmemAllocationProp { requestedHandleTypes: handle_types, ..Default::default() },
    );
    0
}

extern "C" fn undo(_: u64, _: usize) -> CUresult {
    count(-1)
}

extern "C" fn allow(_: u64, _: usize, _: *const sys::CUmemAccessDesc, _: usize) -> CUresult {
    0
}

/// A fabric handle starts with the handle itself.
extern "C" fn export_handle(shared: *mut c_void, handle: u64, kind: c_uint, _: u64) -> CUresult {
    if (handle >> 32) as c_uint & kind == 0 {
        return INVALID_VALUE;
    } else if kind == sys::CU_MEM_HANDLE_TYPE_FABRIC {
        give(shared.cast(), handle);
    } else {
        give(shared.cast(), file_of(handle).try_clone_to_owned().unwrap().into_raw_fd());
    }
    0
}

extern "C" fn import_handle(handle: *mut u64, shared: *mut c_void, kind: c_uint) -> CUresult {
    let original = match kind {
        // SAFETY: for this type the callers pass the address of a fabric handle.
        sys::CU_MEM_HANDLE_TYPE_FABRIC => unsafe { *shared.cast() },
        _ => shared as u64,
    };
    give(handle, file_of(original).try_clone_to_owned().unwrap().into_raw_fd() as u64);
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
        cuMemUnmap: unmap,
        cuMemSetAccess: allow,
        cuMemExportToShareableHandle: export_handle,
        cuMemImportFromShareableHandle: import_handle,
        cuMemGetAddressRange_v2: address_range,
        cuMemRetainAllocationHandle: retain,
        cuMemGetAllocationPropertiesFromHandle: properties,
        cuModuleLoadDataEx: succeed_5,
        cuModuleGetFunction: succeed_3,
        cuFuncGetAttribute: succeed_3,
        cuFuncSetAttribute: succeed_3,
        cuCtxGetLimit: succeed_2,
        ..Driver::unsupported()
    });
    Context(CUcontext(std::ptr::without_provenance_mut(gpu)))
}
