//! VMM memory on the stand-in for the driver.

use super::*;
use crate::descriptors::WaitLimit;
use crate::release::release_due;
use crate::stand_in::{self, OUTSTANDING, give};
use std::ffi::c_uint;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const PAGE: u64 = stand_in::PAGE as u64;
const DESCRIPTOR: c_uint = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Runs one test at a time, and checks that it has undone every step.
fn on_stand_in(test: impl FnOnce(&Vmm, &WaitLimit)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let vmm = Vmm {
        context: stand_in::context(0),
        device: 0,
        numa_node: 0,
        supports_rdma: false,
        has_host_memory: false,
        shares_host_memory: false,
    };
    test(&vmm, &WaitLimit { timeout: Duration::from_secs(30), health: Default::default() });
    release_until(|| OUTSTANDING.load(Relaxed) == 0);
}

/// Another test's child process may hold a lease between its fork and its exec.
fn release_until(is_done: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(10), "something was never released");
        release_due();
    }
}

fn load(address: u64) -> u64 {
    // SAFETY: the stand-in's GPU memory is host memory, which the callers keep mapped.
    unsafe { *(address as *const u64) }
}

/// An allocator's segment, with a chunk of each length in pages and each mask of handle types.
fn segment(chunks: &[(u64, c_uint)]) -> Arc<Mapping> {
    let mut mapping = Mapping::reserve(16 * PAGE).unwrap();
    for &(pages, handle_types) in chunks {
        let properties =
            sys::CUmemAllocationProp { requestedHandleTypes: handle_types, ..Default::default() };
        let mut handle = 0;
        // SAFETY: valid properties, and room for the handle.
        unsafe { call!(cuMemCreate(&mut handle, (pages * PAGE) as usize, &properties, 0)) }
            .unwrap();
        mapping.append(PhysicalMemory(handle), pages * PAGE).unwrap();
    }
    Arc::new(mapping)
}

/// A part of `segment`, as `adopt` wraps it.
fn tensor(vmm: &Vmm, segment: &Arc<Mapping>, offset: u64, bytes: u64) -> Allocation {
    let address = segment.address + offset;
    let segment = segment.clone();
    let owner = Deferred::non_blocking(bytes, vmm.context, move || {
        drop(segment);
        Ok(())
    });
    // SAFETY: the callers give a range that is mapped, and the owner keeps it.
    unsafe { Allocation::new(address, address, bytes, Memory::Device, owner) }
}

#[test]
fn shared_memory_outlives_its_owner() {
    on_stand_in(|vmm, limit| {
        let own = vmm.allocate(PAGE + 1, Memory::Device, true).unwrap();
        assert_eq!(own.bytes(), 2 * PAGE);
        give((own.address() + 48) as *mut u64, 0x5eed);
        let (mut handle, offer) = export(vmm.context, &own).unwrap().unwrap();
        let imported = import(vmm, &handle, limit).unwrap();

        let refusal = |handle: &VmmHandle| import(vmm, handle, limit).err().unwrap().to_string();
        handle.offset = 16;
        assert!(refusal(&handle).contains("do not suit"));
        handle.chunks[0].bytes += PAGE;
        assert!(refusal(&handle).contains("cuMemMap"));
        drop(offer);
        assert!(refusal(&handle).contains("its owner has given up"));

        let address = own.address();
        drop(own);
        release_until(|| !registry().contains_key(&address));
        assert_eq!(load(imported.address() + 48), 0x5eed);
    });
}

#[test]
fn any_range_of_an_applications_chunks_is_mapped_whole() {
    on_stand_in(|vmm, limit| {
        let fabric = sys::CU_MEM_HANDLE_TYPE_FABRIC;
        let segment = segment(&[(1, DESCRIPTOR), (3, DESCRIPTOR), (1, fabric), (2, DESCRIPTOR)]);
        for offset in (0..7 * PAGE).step_by(8) {
            give((segment.address + offset) as *mut u64, offset);
        }
        let ranges = [
            (0, 7 * PAGE, 4),
            (2 * PAGE + 16, 64, 1),
            (PAGE, 3 * PAGE, 1),
            (PAGE - 16, 24, 2),
            (3 * PAGE + 32, 2 * PAGE, 3),
        ];
        for (start, bytes, chunks) in ranges {
            let own = tensor(vmm, &segment, start, bytes);
            let (handle, _offer) = export(vmm.context, &own).unwrap().unwrap();
            assert_eq!(handle.chunks.len(), chunks);
            let imported = import(vmm, &handle, limit).unwrap();
            assert_eq!(imported.bytes(), bytes);
            for offset in (0..bytes).step_by(8) {
                assert_eq!(load(imported.address() + offset), start + offset);
            }
        }
    });
}

#[test]
fn each_registration_keeps_its_owner_until_its_own_peers_have_unmapped_it() {
    on_stand_in(|vmm, limit| {
        let segment = segment(&[(1, DESCRIPTOR)]);
        let owners = || Arc::strong_count(&segment) - 1;
        let [first, second] = [(); 2].map(|()| {
            let own = tensor(vmm, &segment, 64, 1024);
            let (handle, _offer) = export(vmm.context, &own).unwrap().unwrap();
            import(vmm, &handle, limit).unwrap()
        });
        // A buffer on the same memory was never offered, and waits for nobody.
        drop(tensor(vmm, &segment, 64, 1024));
        release_due();
        assert_eq!(owners(), 2);
        drop(first);
        release_until(|| owners() < 2);
        assert_eq!(owners(), 1);
        drop(second);
    });
}

#[test]
fn memory_that_cannot_be_exported_says_why() {
    on_stand_in(|vmm, _| {
        let segment = segment(&[(1, DESCRIPTOR), (1, 0)]);
        let refusal = export(vmm.context, &tensor(vmm, &segment, 16, PAGE)).err().unwrap();
        assert!(refusal.to_string().contains("TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"), "{refusal}");
        let not_vmm = Allocation::private(8).unwrap();
        assert!(export(vmm.context, &not_vmm).unwrap().is_none());
    });
}
