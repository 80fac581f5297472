//! VMM memory on the stand-in for the driver.

use super::*;
use crate::release::release_dropped;
use crate::stand_in::{self, OUTSTANDING, PAGE, give};
use std::sync::atomic::Ordering::Relaxed;

#[test]
fn shared_memory_outlives_its_owner_and_every_step_is_undone() {
    let limit =
        WaitLimit { timeout: std::time::Duration::from_secs(30), health: Default::default() };
    let context = stand_in::context(0);
    let vmm = Vmm {
        context,
        device: 0,
        numa_node: 0,
        supports_rdma: false,
        has_host_memory: false,
        shares_host_memory: false,
    };
    let own = vmm.allocate(PAGE as u64 + 1, Memory::Device, true).unwrap();
    assert_eq!(own.bytes(), 2 * PAGE as u64);
    give((own.address() + 48) as *mut u64, 0x5eed);

    // SAFETY: a part of `own`, which is only exported.
    let part = unsafe { Allocation::new(own.address() + 48, 0, 8, Memory::Device, ()) };
    let handle = export(&part).unwrap().unwrap();
    let imported = vmm.import(&handle, &limit).unwrap();
    assert!(export(&imported).unwrap().is_none());
    let refusal = |handle| vmm.import(&handle, &limit).err().unwrap().to_string();
    let longer = VmmHandle { allocation_bytes: 3 * PAGE as u64, ..export(&own).unwrap().unwrap() };
    assert!(refusal(longer).contains("cuMemMap"));
    let outside = VmmHandle { offset: 16, ..export(&own).unwrap().unwrap() };
    assert!(refusal(outside).contains("do not suit"));

    drop(own);
    release_dropped();
    assert!(refusal(handle).contains("its owner has freed it"));
    // SAFETY: the stand-in's GPU memory is host memory, and `imported` keeps it mapped.
    assert_eq!(unsafe { *(imported.address() as *const u64) }, 0x5eed);
    drop(imported);
    release_dropped();
    assert_eq!(OUTSTANDING.load(Relaxed), 0);
}
