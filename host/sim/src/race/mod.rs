//! Finds accesses that nothing orders, whether or not they collided in this run.

mod access;
mod cells;
mod checker;
mod clock;
mod counts;
mod proofs;
mod shadow;

pub use access::{Access, AccessKind};
pub use checker::{Issue, Target};
pub use clock::{Actor, BarrierClock, ThreadClock, VectorClock};
pub use proofs::SignalUpdate;
pub use shadow::Label;

use checker::SignalState;
use gin_device::observe::{Count, Flush, Line, Moment};
use gin_proxy::Allocation;
use proofs::ProofLog;
use shadow::Shadow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// What two accesses raced for.
pub enum Object {
    /// With offsets from the memory's start.
    Bytes(Label, Range<u64>),
    Signal {
        process: usize,
        index: usize,
    },
    /// Of the rank that made both accesses.
    Account(Count),
}

pub struct Race {
    pub object: Object,
    /// In the order of their calls in this run.
    pub accesses: [Access; 2],
}

pub type RaceResult<T = ()> = Result<T, Box<Race>>;

/// An atomic access, or a wait for a packet.
pub struct Polled {
    pub address: u64,
    pub len: u64,
    pub value: u64,
    pub at: Line,
}

pub struct RaceChecker {
    time: u64,
    random: fastrand::Rng,
    shadow: Shadow,
    promises: ProofLog,
    /// By address, what was released there.
    atomics: BTreeMap<u64, VectorClock>,
    /// The tallies of window signals, by address.
    words: BTreeMap<u64, usize>,
    /// By member and index.
    signals: HashMap<(usize, usize), SignalState>,
    counters: HashMap<(usize, usize), usize>,
    /// By member, the latest wait for more of each count.
    takes: HashMap<(usize, Count), Access>,
    /// Nothing can order their operations any more, so those are let off.
    failed: BTreeSet<usize>,
}

impl RaceChecker {
    pub fn new(seed: u64) -> Self {
        Self {
            time: 0,
            random: fastrand::Rng::with_seed(seed),
            shadow: Shadow::default(),
            promises: ProofLog::default(),
            atomics: BTreeMap::new(),
            words: BTreeMap::new(),
            signals: HashMap::new(),
            counters: HashMap::new(),
            takes: HashMap::new(),
            failed: BTreeSet::new(),
        }
    }

    pub fn moment(&self) -> Moment {
        Moment(self.time)
    }

    fn tick(&mut self) -> u64 {
        self.time += 1;
        self.time
    }

    /// Checks the accesses to `allocation` from byte `skipped` on, for as long as it lives.
    pub fn watch(&mut self, allocation: &Arc<Allocation>, skipped: u64, label: Label) {
        let addresses = allocation.address() + skipped..allocation.address() + allocation.bytes();
        if self.shadow.add(addresses.clone(), Arc::downgrade(allocation), label) {
            let stale = self.atomics.range(addresses.clone()).map(|(&address, _)| address);
            let stale = Vec::from_iter(
                stale.chain(self.words.range(addresses).map(|(&address, _)| address)),
            );
            stale
                .iter()
                .for_each(|address| _ = (self.atomics.remove(address), self.words.remove(address)));
        }
    }

    /// Nothing reaches this memory any more, though it may live on as a buffer.
    pub fn forget(&mut self, memory: &Allocation) {
        if let Some(region) = self.shadow.region(memory.address()).filter(|_| memory.bytes() != 0) {
            region.runs.clear(
                memory.address()..(memory.address() + memory.bytes()).min(region.addresses.end),
            );
        }
    }

    pub fn let_off(&mut self, process: usize) {
        self.failed.insert(process);
    }

    pub fn access(
        &mut self,
        view: &mut ThreadClock,
        bytes: Range<u64>,
        deed: AccessKind,
        at: Line,
    ) -> RaceResult {
        let stamp = view.act(self.tick());
        self.record(view, bytes, &Access { deed, stamp, at, operation: None })
    }

    fn record(&mut self, view: &ThreadClock, bytes: Range<u64>, access: &Access) -> RaceResult {
        let Some(region) = self.shadow.region(bytes.start).filter(|_| !bytes.is_empty()) else {
            return Ok(());
        };
        let bytes = bytes.start..bytes.end.min(region.addresses.end);
        let is_over = |old: &Access, bytes| is_over(&self.promises, &self.failed, old, bytes, view);
        region.runs.record(bytes.clone(), access, is_over, &mut self.random).map_err(
            |(old, run)| {
                let theirs = old.span().map_or(run, |(.., span)| span);
                let [start, end] = [theirs.start.max(bytes.start), theirs.end.min(bytes.end)]
                    .map(|address| address - region.addresses.start);
                Box::new(Race {
                    object: Object::Bytes(region.label, start..end),
                    accesses: [old, access.clone()],
                })
            },
        )
    }

    /// `fenced` is what the thread knew at its last fence, which even a relaxed write releases.
    pub fn atomic(
        &mut self,
        (view, fenced): (&mut ThreadClock, Option<&ThreadClock>),
        word: Polled,
        (reads, writes): (bool, bool),
        order: Ordering,
    ) -> RaceResult {
        let acquires = reads && !matches!(order, Ordering::Relaxed | Ordering::Release);
        if acquires {
            self.atomics.get(&word.address).inspect(|released| view.acquire(released));
            self.see_word(view, word.address, None);
        }
        if reads {
            self.see_value(view, &word, false, acquires);
        }
        let deed = if writes { AccessKind::AtomicUpdate } else { AccessKind::AtomicLoad };
        self.access(view, word.address..word.address + word.len, deed, word.at)?;
        let releases = !matches!(order, Ordering::Relaxed | Ordering::Acquire);
        if let Some(writer) = if releases { Some(&*view) } else { fenced }.filter(|_| writes) {
            writer.release(self.atomics.entry(word.address).or_default());
        }
        Ok(())
    }

    pub fn see_packet(&mut self, view: &mut ThreadClock, packet: Polled) -> RaceResult {
        self.see_value(view, &packet, true, true);
        self.access(view, packet.address..packet.address + 8, AccessKind::PacketWait, packet.at)
    }

    /// A word that holds what an operation sent shows that it has arrived there.
    fn see_value(&mut self, view: &mut ThreadClock, word: &Polled, has_flag: bool, acquires: bool) {
        let time = self.tick();
        let write = self
            .shadow
            .region(word.address)
            .and_then(|region| region.runs.latest_write(word.address));
        let Some(latest) = write.and_then(|write| write.operation.as_ref()) else { return };
        let Some(superseded) = latest.words.as_ref().map(|words| words.superseded.borrow()) else {
            return;
        };
        let seen = [latest].into_iter().chain(superseded.iter().rev()).find_map(|operation| {
            let is_its = |value: u64| operation.len == word.len && value == word.value;
            let words =
                operation.words.as_ref().filter(|words| words.value.map_or(has_flag, is_its))?;
            Some((words, (word.address - operation.starts[1]) / 8))
        });
        let Some((words, index)) = seen else { return };
        if acquires {
            view.acquire_view(&words.sender);
        }
        let mut sightings = words.sightings.borrow_mut();
        let seen = sightings.entry(index).or_default();
        if !seen.last().is_some_and(|&stamp| view.knows(stamp)) {
            seen.push(view.act(time));
        }
    }

    /// The flush's `peer` is a process.
    pub fn flush(&mut self, view: &mut ThreadClock, member: usize, flush: Flush) {
        let time = self.tick();
        self.promises.flush(member, flush, view, time);
    }
}

/// Whether `viewer` can know that `access` has ended in those bytes.
fn is_over(
    promises: &ProofLog,
    failed: &BTreeSet<usize>,
    access: &Access,
    bytes: Range<u64>,
    viewer: &ThreadClock,
) -> bool {
    let is_over = match access.span() {
        None => viewer.knows(access.stamp),
        Some((operation, stage, span)) => {
            let within =
                bytes.start.saturating_sub(span.start)..bytes.end.saturating_sub(span.start);
            promises.is_over(operation, stage, within, viewer) || failed.contains(&operation.peer)
        }
    };
    is_over || failed.contains(&access.stamp.agent.process())
}
