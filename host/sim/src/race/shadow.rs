//! The memory whose accesses are checked: windows, buffers and shared memory.

use super::cells::ShadowCells;
use gin_device::observe::Line;
use gin_proxy::Allocation;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Weak;

/// What to call some memory.
#[derive(Clone, Copy)]
pub struct Label {
    pub what: &'static str,
    pub process: usize,
    pub made_at: Option<Line>,
}

pub struct Region {
    pub label: Label,
    pub addresses: Range<u64>,
    allocation: Weak<Allocation>,
    pub runs: ShadowCells,
}

#[derive(Default)]
pub struct Shadow(BTreeMap<u64, Region>);

impl Shadow {
    /// Returns whether the memory is new. The application may register what is a buffer already.
    pub fn add(
        &mut self,
        addresses: Range<u64>,
        allocation: Weak<Allocation>,
        label: Label,
    ) -> bool {
        let overlapping = self
            .0
            .range(..addresses.end)
            .rev()
            .take_while(|(_, old)| old.addresses.end > addresses.start);
        let overlapping: Vec<_> =
            overlapping.map(|(&start, old)| (start, old.allocation.strong_count())).collect();
        if addresses.is_empty() || overlapping.iter().any(|&(_, users)| users != 0) {
            return false;
        }
        for (start, _) in overlapping.iter() {
            drop(self.0.remove(start));
        }
        if self.0.len().is_power_of_two() {
            self.0.retain(|_, region| region.allocation.strong_count() != 0);
        }
        self.0.insert(
            addresses.start,
            Region { label, runs: ShadowCells::new(addresses.clone()), addresses, allocation },
        );
        true
    }

    pub fn region(&mut self, address: u64) -> Option<&mut Region> {
        let (_, region) = self.0.range_mut(..=address).next_back()?;
        (address < region.addresses.end && region.allocation.strong_count() != 0).then_some(region)
    }
}
