//! The latest accesses to each byte of some memory.
//!
//! A transfer of any length takes one entry. Where threads touch single elements, a stretch is cut into
//! equal cells instead, which need no search.

use super::access::Access;
use std::collections::BTreeMap;
use std::ops::Range;

/// Beyond this many unordered readers of the same bytes, a random one is forgotten.
const MAX_SHARERS: usize = 16;
/// An access of up to this many bytes has the stretch around it cut into cells.
const ELEMENT_BYTES: u64 = 32;
const STRETCH_BYTES: u64 = 1024;

/// An earlier access that is not known to be over, and the bytes in which it is not.
pub type Conflict = (Access, Range<u64>);

#[derive(Clone, Default)]
struct Cell {
    exclusive: Option<Access>,
    /// The reads and atomics since.
    sharers: Vec<Access>,
}

impl Cell {
    fn enter(
        &mut self,
        access: &Access,
        is_over: impl Fn(&Access) -> bool,
        random: &mut fastrand::Rng,
    ) -> Result<(), Access> {
        let races = |old: &&Access| old.conflicts_with(access) && !is_over(old);
        if let Some(old) = self.exclusive.iter().chain(&self.sharers).find(races) {
            return Err(old.clone());
        } else if access.is_exclusive() {
            self.exclusive = Some(access.clone());
            self.sharers.clear();
            return Ok(());
        }
        let is_own =
            |old: &Access| old.stamp.agent == access.stamp.agent && old.deed == access.deed;
        let is_full = self.sharers.len() == MAX_SHARERS;
        self.sharers.retain(|old| {
            !((is_full || is_own(old)) && access.writes() >= old.writes() && is_over(old))
        });
        if self.sharers.len() == MAX_SHARERS {
            self.sharers.swap_remove(random.usize(..MAX_SHARERS));
        }
        // Most bytes never have a second.
        self.sharers.reserve_exact(usize::from(self.sharers.is_empty()));
        self.sharers.push(access.clone());
        Ok(())
    }
}

/// Cells of `unit` bytes each.
struct Run {
    unit: u64,
    cells: Vec<Cell>,
}

fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

impl Run {
    fn len(&self) -> u64 {
        self.unit * self.cells.len() as u64
    }

    /// Cuts its cells until one starts at `offset`.
    fn refine(&mut self, offset: u64) {
        let unit = common_divisor(self.unit, offset);
        if unit != self.unit {
            let copies = |cell| std::iter::repeat_n(cell, (self.unit / unit) as usize);
            *self = Self {
                unit,
                cells: std::mem::take(&mut self.cells).into_iter().flat_map(copies).collect(),
            };
        }
    }

    fn split_off(&mut self, offset: u64) -> Self {
        if self.cells.len() == 1 {
            return Self {
                unit: std::mem::replace(&mut self.unit, offset) - offset,
                cells: self.cells.clone(),
            };
        }
        self.refine(offset);
        Self { unit: self.unit, cells: self.cells.split_off((offset / self.unit) as usize) }
    }
}

/// By first address, with no gaps.
pub struct ShadowCells(BTreeMap<u64, Run>);

impl ShadowCells {
    pub fn new(addresses: Range<u64>) -> Self {
        let run = Run { unit: addresses.end - addresses.start, cells: vec![Cell::default()] };
        Self([(addresses.start, run)].into())
    }

    /// The run with that byte, and its first address.
    fn around(&mut self, address: u64) -> (u64, &mut Run) {
        let (&start, run) =
            self.0.range_mut(..=address).next_back().expect("the runs have no gaps");
        (start, run)
    }

    pub fn latest_write(&mut self, address: u64) -> Option<&Access> {
        let (start, run) = self.around(address);
        run.cells[((address - start) / run.unit) as usize].exclusive.as_ref()
    }

    fn split(&mut self, address: u64) {
        let (start, run) = self.around(address);
        if start < address && address < start + run.len() {
            let rest = run.split_off(address - start);
            self.0.insert(address, rest);
        }
    }

    /// Records an access to `bytes`, which lie inside, unless one that conflicts with it is not over.
    pub fn record(
        &mut self,
        bytes: Range<u64>,
        access: &Access,
        is_over: impl Fn(&Access, Range<u64>) -> bool,
        random: &mut fastrand::Rng,
    ) -> Result<(), Conflict> {
        let mut enter = |start: u64, unit: u64, cells: &mut [Cell]| {
            cells.iter_mut().zip(0..).try_for_each(|(cell, index)| {
                let bytes = start + index * unit..start + (index + 1) * unit;
                cell.enter(access, |old| is_over(old, bytes.clone()), random)
                    .map_err(|old| (old, bytes))
            })
        };
        let (start, run) = self.around(bytes.start);
        let [first, end] = [bytes.start, bytes.end].map(|address| address - start);
        if end - first <= ELEMENT_BYTES && end <= run.len() && run.len() <= STRETCH_BYTES {
            for offset in [first, end] {
                run.refine(offset);
            }
            return enter(
                bytes.start,
                run.unit,
                &mut run.cells[(first / run.unit) as usize..(end / run.unit) as usize],
            );
        } else if end - first <= ELEMENT_BYTES
            && first / STRETCH_BYTES == (end - 1) / STRETCH_BYTES
            && end <= run.len()
        {
            let stretch = start + first / STRETCH_BYTES * STRETCH_BYTES;
            for address in [stretch, stretch + STRETCH_BYTES] {
                self.split(address);
            }
            return self.record(bytes, access, is_over, random);
        }
        for address in [bytes.start, bytes.end] {
            self.split(address);
        }
        for (&start, run) in self.0.range_mut(bytes.clone()) {
            enter(start, run.unit, &mut run.cells)?;
        }
        if access.is_exclusive() {
            self.replace(bytes, Cell { exclusive: Some(access.clone()), sharers: Vec::new() });
        }
        Ok(())
    }

    /// Forgets the accesses to `bytes`, which lie inside.
    pub fn clear(&mut self, bytes: Range<u64>) {
        for address in [bytes.start, bytes.end] {
            self.split(address);
        }
        self.replace(bytes, Cell::default());
    }

    /// Runs start at both ends of `bytes`.
    fn replace(&mut self, bytes: Range<u64>, cell: Cell) {
        for start in Vec::from_iter(self.0.range(bytes.clone()).map(|run| *run.0)) {
            self.0.remove(&start);
        }
        self.0.insert(bytes.start, Run { unit: bytes.end - bytes.start, cells: vec![cell] });
    }
}

#[cfg(test)]
mod tests {
    use super::super::access::AccessKind;
    use super::super::clock::{Actor, Epoch};
    use super::*;
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    /// Against an array with each byte's last write.
    #[test]
    fn an_access_meets_exactly_the_last_writes_of_its_bytes() {
        const START: u64 = 4099;
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20 {
            let mut runs = ShadowCells::new(START..START + 5000);
            let mut writes = [0; 5000];
            for time in 1..300 {
                let len = [1, 2, 4, 16, 33, 1500][random.usize(..6)];
                let deed = [AccessKind::Load, AccessKind::Store][random.usize(..2)];
                let first = random.u64(..=5000 - len);
                let stamp = Epoch { agent: Actor::host(0), time };
                let at = std::panic::Location::caller();
                let met = RefCell::new(BTreeSet::new());
                let is_over = |old: &Access, bytes: Range<u64>| {
                    met.borrow_mut().extend(
                        bytes.filter(|_| old.writes()).map(|at| (at - START, old.stamp.time)),
                    );
                    true
                };
                let access = Access { deed, stamp, at, operation: None };
                assert!(
                    runs.record(START + first..START + first + len, &access, is_over, &mut random)
                        .is_ok()
                );
                let expected = (first..first + len)
                    .map(|at| (at, writes[at as usize]))
                    .filter(|write| write.1 != 0);
                assert_eq!(met.take(), expected.collect());
                if deed == AccessKind::Store {
                    writes[first as usize..][..len as usize].fill(time);
                }
            }
        }
    }
}
