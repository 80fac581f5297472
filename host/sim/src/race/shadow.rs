//! Shadow memory: the allocations whose accesses are checked, found by address.
//!
//! Those are windows, buffers and blocks' shared memory. An access to any other address is ignored.

use super::access::Access;
use super::cells::ShadowCells;
use gin_device::observe::SourceLine;
use gin_proxy::Allocation;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Weak;

/// How a report names an allocation.
#[derive(Clone, Copy)]
pub struct MemoryLabel {
    /// Such as "window".
    pub what: &'static str,
    pub process: usize,
    pub made_at: Option<SourceLine>,
}

/// One allocation in shadow memory.
pub struct ShadowRegion {
    pub label: MemoryLabel,
    pub addresses: Range<u64>,
    pub cells: ShadowCells,
    allocation: Weak<Allocation>,
}

impl ShadowRegion {
    fn is_freed(&self) -> bool {
        self.allocation.strong_count() == 0
    }
}

/// The shadows of all checked allocations.
#[derive(Default)]
pub struct ShadowMemory {
    /// By first address. They do not overlap. Freed ones linger until a later `add`.
    regions: BTreeMap<u64, ShadowRegion>,
}

impl ShadowMemory {
    /// Starts to shadow `addresses`, for as long as `allocation` lives.
    ///
    /// Returns false if they are shadowed already, as when the application registers a buffer as a window.
    pub fn add(
        &mut self,
        addresses: Range<u64>,
        allocation: Weak<Allocation>,
        label: MemoryLabel,
    ) -> bool {
        if addresses.is_empty() {
            return false;
        }
        let mut freed_here = Vec::new();
        for (&start, region) in self.regions.range(..addresses.end).rev() {
            if region.addresses.end <= addresses.start {
                break;
            }
            if !region.is_freed() {
                return false;
            }
            freed_here.push(start);
        }
        for start in freed_here {
            self.regions.remove(&start);
        }
        if self.regions.len().is_power_of_two() {
            self.regions.retain(|_, region| !region.is_freed());
        }
        let cells = ShadowCells::new(addresses.clone());
        self.regions.insert(addresses.start, ShadowRegion { label, addresses, cells, allocation });
        true
    }

    /// The live region that holds `address`.
    pub fn region(&mut self, address: u64) -> Option<&mut ShadowRegion> {
        let (_, region) = self.regions.range_mut(..=address).next_back()?;
        (address < region.addresses.end && !region.is_freed()).then_some(region)
    }

    /// The last store or transfer that wrote the byte at `address`.
    pub fn last_write(&mut self, address: u64) -> Option<&Access> {
        self.region(address)?.cells.last_write(address)
    }
}
