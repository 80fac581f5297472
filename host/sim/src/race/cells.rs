//! The shadow of one allocation: the latest accesses to each of its bytes.
//!
//! Bytes with the same history share a *cell*, so a transfer of any length takes one. Cells of equal size
//! that lie side by side form a *segment*, in which a cell is found by index. Where threads touch single
//! elements, a segment of at most 1 KiB is cut into a cell for each:
//!
//! ```text
//! bytes      0                     65536            66560                131072
//! segments   | one put              | 256 loads      | never touched      |
//! cells      |______________________|_|_|_|_ ... _|_|_|___________________|
//! ```

use super::access::Access;
use std::collections::BTreeMap;
use std::ops::Range;

/// Beyond this many unordered readers of the same bytes, a random one is forgotten.
const MAX_SHARERS: usize = 16;
/// An access of up to this many bytes is taken to be one of many to single elements.
const ELEMENT_BYTES: u64 = 32;
/// The longest segment that is cut into cells for elements.
const FINE_SEGMENT_BYTES: u64 = 1024;

/// An earlier access that a new one races with.
pub struct Conflict {
    pub earlier: Access,
    /// The addresses of the cell in which they met.
    pub addresses: Range<u64>,
}

/// The accesses to some bytes that a later access could still race with.
#[derive(Clone, Default)]
struct ShadowCell {
    /// The last store or transfer that wrote them.
    last_write: Option<Access>,
    /// The reads, atomics and signal updates since.
    sharers: Vec<Access>,
}

impl ShadowCell {
    /// Records `access`, or returns an earlier one that conflicts with it and has not ended.
    fn record(
        &mut self,
        access: &Access,
        has_ended: impl Fn(&Access) -> bool,
        random: &mut fastrand::Rng,
    ) -> Result<(), Access> {
        for earlier in self.last_write.iter().chain(&self.sharers) {
            if earlier.conflicts_with(access) && !has_ended(earlier) {
                return Err(earlier.clone());
            }
        }
        if access.is_exclusive() {
            self.last_write = Some(access.clone());
            self.sharers.clear();
            return Ok(());
        }
        // The new access can stand for one that has ended, unless only that one writes. To ask costs
        // time, so while there is room we ask only about the same thread's accesses of the same kind.
        let is_full = self.sharers.len() == MAX_SHARERS;
        self.sharers.retain(|earlier| {
            let is_repeat =
                earlier.epoch.actor == access.epoch.actor && earlier.kind == access.kind;
            let is_replaceable = access.writes() || !earlier.writes();
            !((is_full || is_repeat) && is_replaceable && has_ended(earlier))
        });
        if self.sharers.len() == MAX_SHARERS {
            self.sharers.swap_remove(random.usize(..MAX_SHARERS));
        }
        if self.sharers.is_empty() {
            self.sharers.reserve_exact(1); // Most bytes never have a second.
        }
        self.sharers.push(access.clone());
        Ok(())
    }
}

/// Cells of equal size that lie side by side.
struct Segment {
    cell_bytes: u64,
    cells: Vec<ShadowCell>,
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

impl Segment {
    fn of_one_cell(bytes: u64, cell: ShadowCell) -> Self {
        Self { cell_bytes: bytes, cells: vec![cell] }
    }

    fn len(&self) -> u64 {
        self.cell_bytes * self.cells.len() as u64
    }

    /// Cuts all its cells into smaller ones, so that one starts at `offset`.
    fn refine(&mut self, offset: u64) {
        let cell_bytes = greatest_common_divisor(self.cell_bytes, offset);
        if cell_bytes == self.cell_bytes {
            return;
        }
        let copies = (self.cell_bytes / cell_bytes) as usize;
        let mut cells = Vec::with_capacity(self.cells.len() * copies);
        for cell in self.cells.drain(..) {
            cells.extend(std::iter::repeat_n(cell, copies));
        }
        *self = Self { cell_bytes, cells };
    }

    /// Keeps the bytes before `offset`, and returns the rest.
    fn split_off(&mut self, offset: u64) -> Self {
        if let [cell] = &self.cells[..] {
            let rest = Self::of_one_cell(self.cell_bytes - offset, cell.clone());
            self.cell_bytes = offset;
            return rest;
        }
        self.refine(offset);
        let cells = self.cells.split_off((offset / self.cell_bytes) as usize);
        Self { cell_bytes: self.cell_bytes, cells }
    }
}

/// The shadow cells of one allocation.
pub struct ShadowCells {
    /// By first address. There are no gaps between them.
    segments: BTreeMap<u64, Segment>,
}

impl ShadowCells {
    pub fn new(addresses: Range<u64>) -> Self {
        let segment = Segment::of_one_cell(addresses.end - addresses.start, ShadowCell::default());
        Self { segments: BTreeMap::from([(addresses.start, segment)]) }
    }

    /// The segment that holds `address`, after its own first address.
    fn segment_at(&mut self, address: u64) -> (u64, &mut Segment) {
        let last = self.segments.range_mut(..=address).next_back();
        let (&start, segment) = last.expect("the segments have no gaps");
        (start, segment)
    }

    /// The last store or transfer that wrote the byte at `address`.
    pub fn last_write(&mut self, address: u64) -> Option<&Access> {
        let (start, segment) = self.segment_at(address);
        segment.cells[((address - start) / segment.cell_bytes) as usize].last_write.as_ref()
    }

    /// Makes segments start at both ends of `addresses`.
    fn split_around(&mut self, addresses: Range<u64>) {
        for address in [addresses.start, addresses.end] {
            let (start, segment) = self.segment_at(address);
            if start < address && address < start + segment.len() {
                let rest = segment.split_off(address - start);
                self.segments.insert(address, rest);
            }
        }
    }

    /// Records an access to `addresses`, which lie inside the allocation, unless it races.
    ///
    /// `has_ended` says whether an earlier access, at some of its addresses, happens before this one.
    pub fn record(
        &mut self,
        addresses: Range<u64>,
        access: &Access,
        has_ended: impl Fn(&Access, Range<u64>) -> bool,
        random: &mut fastrand::Rng,
    ) -> Result<(), Conflict> {
        let mut record_in = |cells: &mut [ShadowCell], mut address: u64, cell_bytes: u64| {
            for cell in cells {
                let addresses = address..address + cell_bytes;
                let has_ended = |earlier: &Access| has_ended(earlier, addresses.clone());
                if let Err(earlier) = cell.record(access, has_ended, random) {
                    return Err(Conflict { earlier, addresses });
                }
                address += cell_bytes;
            }
            Ok(())
        };

        let (start, segment) = self.segment_at(addresses.start);
        let first = addresses.start - start;
        let end = addresses.end - start;
        let is_element = end - first <= ELEMENT_BYTES && end <= segment.len();
        if is_element && segment.len() <= FINE_SEGMENT_BYTES {
            segment.refine(first);
            segment.refine(end);
            let cell_bytes = segment.cell_bytes;
            let indices = (first / cell_bytes) as usize..(end / cell_bytes) as usize;
            return record_in(&mut segment.cells[indices], addresses.start, cell_bytes);
        }
        if is_element && first / FINE_SEGMENT_BYTES == (end - 1) / FINE_SEGMENT_BYTES {
            // Cut a short segment out of this long one, and so come to the case above.
            let short = start + first / FINE_SEGMENT_BYTES * FINE_SEGMENT_BYTES;
            self.split_around(short..short + FINE_SEGMENT_BYTES);
            return self.record(addresses, access, has_ended, random);
        }

        self.split_around(addresses.clone());
        for (&start, segment) in self.segments.range_mut(addresses.clone()) {
            record_in(&mut segment.cells, start, segment.cell_bytes)?;
        }
        if access.is_exclusive() {
            let cell = ShadowCell { last_write: Some(access.clone()), sharers: Vec::new() };
            self.replace(addresses, cell);
        }
        Ok(())
    }

    /// Forgets the accesses to `addresses`, which lie inside the allocation.
    pub fn clear(&mut self, addresses: Range<u64>) {
        self.split_around(addresses.clone());
        self.replace(addresses, ShadowCell::default());
    }

    /// Makes `addresses` a single cell. Segments must start at both its ends.
    fn replace(&mut self, addresses: Range<u64>, cell: ShadowCell) {
        while let Some((&start, _)) = self.segments.range(addresses.clone()).next() {
            self.segments.remove(&start);
        }
        let segment = Segment::of_one_cell(addresses.end - addresses.start, cell);
        self.segments.insert(addresses.start, segment);
    }
}

#[cfg(test)]
mod tests {
    use super::super::access::AccessKind;
    use super::super::clock::{Actor, Epoch};
    use super::*;
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    /// Compares the cells with an array that has the time of each byte's last write.
    #[test]
    fn an_access_meets_exactly_the_last_writes_of_its_bytes() {
        const START: u64 = 4099;
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20 {
            let mut cells = ShadowCells::new(START..START + 5000);
            let mut last_writes = [0; 5000];
            for time in 1..300 {
                let len = [1, 2, 4, 16, 33, 1500][random.usize(..6)];
                let kind = [AccessKind::Load, AccessKind::Store][random.usize(..2)];
                let first = random.u64(..=5000 - len);
                let epoch = Epoch { actor: Actor::host(0), time };
                let access =
                    Access { kind, epoch, at: std::panic::Location::caller(), operation: None };

                let met = RefCell::new(BTreeSet::new());
                let has_ended = |earlier: &Access, addresses: Range<u64>| {
                    if earlier.writes() {
                        met.borrow_mut()
                            .extend(addresses.map(|at| (at - START, earlier.epoch.time)));
                    }
                    true
                };
                let addresses = START + first..START + first + len;
                assert!(cells.record(addresses, &access, has_ended, &mut random).is_ok());

                let expected = (first..first + len)
                    .map(|at| (at, last_writes[at as usize]))
                    .filter(|&(_, time)| time != 0);
                assert_eq!(met.take(), expected.collect());
                if kind == AccessKind::Store {
                    last_writes[first as usize..][..len as usize].fill(time);
                }
            }
        }
    }
}
