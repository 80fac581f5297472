//! The checker's entry points: one for each thing that a thread or a host can do.
//!
//! Each takes the clock of the thread that does it, and moves that clock on.

use super::access::{Access, AccessKind};
use super::cells::Conflict;
use super::clock::{Actor, Epoch, ThreadClock, VectorClock};
use super::counts::{CountId, MAX_UNOBSERVED, SignalTarget};
use super::operation::{Operation, PollableWrite, SignalUpdate};
use super::proofs::{ContextKey, ProofLog};
use super::shadow::{MemoryLabel, ShadowMemory};
use gin_device::abi::opcode;
use gin_device::observe::{Addition, Count, Flush, SourceLine, Transfer};
use gin_proxy::Allocation;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// Two accesses that conflict, of which neither happens before the other.
pub struct Race {
    pub object: RacedObject,
    /// In the order of their calls in this run.
    pub accesses: [Access; 2],
}

/// What both sides of a [`Race`] touch.
pub enum RacedObject {
    /// Memory, with the offsets from its start.
    Bytes(MemoryLabel, Range<u64>),
    Signal {
        process: usize,
        index: usize,
    },
    /// The record of how much of a count has been consumed, on the rank that made both waits.
    ConsumedCount(Count),
}

/// The outcome of a step that may race.
pub type RaceResult<T = ()> = Result<T, Box<Race>>;

/// A word of up to 8 bytes that a thread has just used, and the value that it holds now.
pub struct WordRead {
    pub address: u64,
    pub len: u64,
    pub value: u64,
    pub at: SourceLine,
}

/// An atomic load, store or read-modify-write.
pub struct AtomicAccess {
    pub word: WordRead,
    pub reads: bool,
    pub writes: bool,
    pub order: Ordering,
}

/// The call of a put, a get or a signal, with the peer's windows resolved to addresses.
pub struct OperationCall {
    pub context: ContextKey,
    /// The process at the other end.
    pub peer: usize,
    /// The data that it moves, and the address of that at the peer.
    pub transfer: Option<(Transfer, u64)>,
    /// The update that it sends, and where to.
    pub addition: Option<(Addition, SignalTarget)>,
    pub at: SourceLine,
}

/// The shadow of one rank's copy of a signal: the accesses that a later reset or update could race with.
#[derive(Default)]
struct SignalShadow {
    last_reset: Option<Access>,
    /// The latest update since that reset, by lane and sending thread.
    updates: BTreeMap<(usize, Actor), Access>,
}

/// The race checker of one run.
pub struct RaceChecker {
    /// The time of the latest event. It counts events, and has nothing to do with simulated time.
    time: u64,
    /// Chooses which reader a full shadow cell forgets.
    random: fastrand::Rng,
    memory: ShadowMemory,
    log: ProofLog,
    /// By address, what has been released to each atomic.
    released: BTreeMap<u64, VectorClock>,
    /// By member and index.
    signals: HashMap<(usize, usize), SignalShadow>,
    /// By member, the latest incremental wait for each count.
    last_consumers: HashMap<(usize, Count), Access>,
}

impl RaceChecker {
    pub fn new(seed: u64) -> Self {
        Self {
            time: 0,
            random: fastrand::Rng::with_seed(seed),
            memory: ShadowMemory::default(),
            log: ProofLog::default(),
            released: BTreeMap::new(),
            signals: HashMap::new(),
            last_consumers: HashMap::new(),
        }
    }

    /// The time of the latest event.
    pub fn time(&self) -> u64 {
        self.time
    }

    fn tick(&mut self) -> u64 {
        self.time += 1;
        self.time
    }

    /// An access that ends within its call, as `thread`'s next event.
    fn new_access(&mut self, thread: &mut ThreadClock, kind: AccessKind, at: SourceLine) -> Access {
        Access { kind, epoch: thread.new_event(self.tick()), at, operation: None }
    }

    /// Checks the accesses to `allocation`, but for its first `skipped` bytes, for as long as it lives.
    pub fn track(&mut self, allocation: &Arc<Allocation>, skipped: u64, label: MemoryLabel) {
        let addresses = allocation.address() + skipped..allocation.address() + allocation.bytes();
        if self.memory.add(addresses.clone(), Arc::downgrade(allocation), label) {
            // Freed memory may have had the same addresses.
            while let Some((&address, _)) = self.released.range(addresses.clone()).next() {
                self.released.remove(&address);
            }
            self.log.counts.forget_words(addresses);
        }
    }

    /// Forgets the accesses to a window that no operation reaches any more. It may live on as a buffer.
    pub fn forget(&mut self, window: &Allocation) {
        if window.bytes() != 0
            && let Some(region) = self.memory.region(window.address())
        {
            let end = (window.address() + window.bytes()).min(region.addresses.end);
            region.cells.clear(window.address()..end);
        }
    }

    /// Reports no more races with the accesses of a failed process, or with operations on its memory.
    pub fn ignore_process(&mut self, process: usize) {
        self.log.failed_processes.insert(process);
    }

    /// Checks `access` against shadow memory, and records it there.
    fn record(
        &mut self,
        thread: &ThreadClock,
        addresses: Range<u64>,
        access: &Access,
    ) -> RaceResult {
        if addresses.is_empty() {
            return Ok(());
        }
        let Some(region) = self.memory.region(addresses.start) else { return Ok(()) };
        let addresses = addresses.start..addresses.end.min(region.addresses.end);
        let has_ended = |earlier: &Access, part| self.log.has_ended(earlier, part, thread);
        let recorded = region.cells.record(addresses.clone(), access, has_ended, &mut self.random);
        let Err(Conflict { earlier, addresses: cell }) = recorded else { return Ok(()) };

        let theirs = earlier.addresses().unwrap_or(cell);
        let start = theirs.start.max(addresses.start) - region.addresses.start;
        let end = theirs.end.min(addresses.end) - region.addresses.start;
        let object = RacedObject::Bytes(region.label, start..end);
        Err(Box::new(Race { object, accesses: [earlier, access.clone()] }))
    }
}

/// Loads, stores and atomics.
impl RaceChecker {
    /// An access that ends within its call, such as a load or a store.
    pub fn access(
        &mut self,
        thread: &mut ThreadClock,
        addresses: Range<u64>,
        kind: AccessKind,
        at: SourceLine,
    ) -> RaceResult {
        let access = self.new_access(thread, kind, at);
        self.record(thread, addresses, &access)
    }

    /// `at_last_fence` is the thread's clock at its last fence, which even a relaxed write releases.
    pub fn atomic(
        &mut self,
        thread: &mut ThreadClock,
        at_last_fence: Option<&ThreadClock>,
        AtomicAccess { word, reads, writes, order }: AtomicAccess,
    ) -> RaceResult {
        let acquires = reads && !matches!(order, Ordering::Relaxed | Ordering::Release);
        let releases = !matches!(order, Ordering::Relaxed | Ordering::Acquire);
        if acquires {
            if let Some(released) = self.released.get(&word.address) {
                thread.acquire(released);
            }
            self.observe_word(thread, word.address, None);
        }
        let kind = if writes { AccessKind::AtomicUpdate } else { AccessKind::AtomicLoad };
        if reads {
            self.observe_polled_put(thread, &word, kind, acquires);
        }
        self.access(thread, word.address..word.address + word.len, kind, word.at)?;
        let writer = if releases { Some(&*thread) } else { at_last_fence };
        if writes && let Some(writer) = writer {
            writer.release(self.released.entry(word.address).or_default());
        }
        Ok(())
    }

    /// A wait has found the flag that it wanted in `packet`.
    pub fn observe_packet(&mut self, thread: &mut ThreadClock, packet: WordRead) -> RaceResult {
        let kind = AccessKind::PacketWait;
        self.observe_polled_put(thread, &packet, kind, true);
        self.access(thread, packet.address..packet.address + 8, kind, packet.at)
    }

    /// If `word` holds what a pollable put sent there, records that the thread has seen it arrive.
    fn observe_polled_put(
        &mut self,
        thread: &mut ThreadClock,
        word: &WordRead,
        kind: AccessKind,
        acquires: bool,
    ) {
        let time = self.tick();
        let last_write = self.memory.last_write(word.address);
        let Some(latest) = last_write.and_then(|write| write.operation.as_ref()) else { return };
        let Some(PollableWrite { superseded, .. }) = &latest.pollable else { return };
        let superseded = superseded.borrow();
        for put in std::iter::once(latest).chain(superseded.iter().rev()) {
            let Some(write) = &put.pollable else { continue };
            let has_arrived = match write.value {
                Some(value) => put.len == word.len && value == word.value,
                None => kind == AccessKind::PacketWait,
            };
            if has_arrived {
                if acquires {
                    thread.acquire_from(&write.sender);
                }
                write.observe((word.address - put.destination) / 8, thread, time);
                return;
            }
        }
    }
}

/// Puts, gets and signals, at their sender.
impl RaceChecker {
    /// Checks an operation at its call. Returns its signal's update, if it has one, which the caller must
    /// pass to [`update_arrived`](Self::update_arrived) once the network has delivered it.
    pub fn issue(
        &mut self,
        thread: &mut ThreadClock,
        call: &OperationCall,
    ) -> RaceResult<Option<Rc<SignalUpdate>>> {
        let issued = thread.new_event(self.tick());
        let lane = self.log.lane(call.context, call.peer);
        let addition = call.addition.filter(|(addition, _)| addition.amount != 0);
        let update = addition
            .map(|(addition, target)| self.new_update(thread, issued, lane, addition, target));
        let signal_alone = || Operation {
            issued,
            opcode: opcode::SIGNAL,
            peer: call.peer,
            source: 0,
            destination: 0,
            len: 8,
            lane,
            counted: None,
            update: update.clone(),
            pollable: None,
            cached_proofs: Default::default(),
        };
        if let Some((transfer, remote)) = call.transfer {
            self.record_transfer(thread, call, signal_alone(), transfer, remote)?;
        }
        if let Some((_, target)) = addition {
            self.record_update(thread, call, signal_alone(), target)?;
        }
        Ok(update)
    }

    fn new_update(
        &mut self,
        thread: &ThreadClock,
        issued: Epoch,
        lane: usize,
        addition: Addition,
        target: SignalTarget,
    ) -> Rc<SignalUpdate> {
        let (count, sum) = self.log.counts.updated_by(target, issued.actor.process());
        let update = Rc::new(SignalUpdate {
            issued: issued.time,
            amount: addition.amount,
            earlier: (!addition.is_weak).then(|| thread.within_own_rank()),
            sender: Cell::new(Some(thread.clone())),
            count,
            sum,
            numbers: Cell::default(),
        });
        self.log.log_update(lane, &update);
        update
    }

    /// Records a transfer as a read of its source and a write of its destination. `base` has the fields
    /// that it shares with its signal, and `remote` is its address at the peer.
    fn record_transfer(
        &mut self,
        thread: &ThreadClock,
        call: &OperationCall,
        base: Operation,
        transfer: Transfer,
        remote: u64,
    ) -> RaceResult {
        let Transfer { opcode, len, .. } = transfer;
        let local = transfer.local_address.unwrap_or(0);
        let (source, destination) =
            if opcode == opcode::GET { (remote, local) } else { (local, remote) };

        let is_whole_value =
            opcode == opcode::PUT_VALUE && len.is_power_of_two() && remote.is_multiple_of(len);
        let pollable = (is_whole_value || opcode == opcode::PACKETS).then(|| {
            let superseded = is_whole_value.then(|| self.take_earlier_values(remote, len));
            PollableWrite {
                sender: thread.clone(),
                value: is_whole_value.then_some(transfer.value),
                superseded: RefCell::new(superseded.unwrap_or_default()),
                observations: RefCell::default(),
            }
        });
        let counted = transfer.counter.map(|index| {
            let (member, _) = call.context;
            let counter = self.log.counts.counter(member, index);
            (counter, self.log.counts[counter].add(1, thread.clone()))
        });

        let epoch = base.issued;
        let operation =
            Rc::new(Operation { opcode, source, destination, len, counted, pollable, ..base });
        for (kind, start) in [(AccessKind::Source, source), (AccessKind::Destination, destination)]
        {
            let access = Access { kind, epoch, at: call.at, operation: Some(operation.clone()) };
            self.record(thread, start..start + len, &access)?;
        }
        Ok(())
    }

    /// The latest pollable puts to exactly these bytes, oldest first, for the put that supersedes them.
    fn take_earlier_values(&mut self, address: u64, len: u64) -> VecDeque<Rc<Operation>> {
        if let Some(Access { operation: Some(last), .. }) = self.memory.last_write(address)
            && (last.destination, last.len) == (address, len)
            && let Some(write) = &last.pollable
        {
            let mut puts = write.superseded.take();
            puts.drain(..puts.len().saturating_sub(MAX_UNOBSERVED));
            puts.push_back(last.clone());
            return puts;
        }
        VecDeque::new()
    }

    /// Records the update that `operation` is, as an access to its signal.
    fn record_update(
        &mut self,
        thread: &ThreadClock,
        call: &OperationCall,
        mut operation: Operation,
        target: SignalTarget,
    ) -> RaceResult {
        if let SignalTarget::Word(address) = target {
            operation.destination = address;
        }
        let Operation { issued: epoch, lane, .. } = operation;
        let operation = Some(Rc::new(operation));
        let access = Access { kind: AccessKind::Signal, epoch, at: call.at, operation };
        match target {
            SignalTarget::Word(address) => self.record(thread, address..address + 8, &access),
            SignalTarget::Indexed { member, index } => {
                let signal = self.signals.entry((member, index)).or_default();
                if let Some(reset) = &signal.last_reset
                    && !thread.knows(reset.epoch)
                {
                    let object = RacedObject::Signal { process: call.peer, index };
                    return Err(Box::new(Race { object, accesses: [reset.clone(), access] }));
                }
                signal.updates.insert((lane, epoch.actor), access);
                Ok(())
            }
        }
    }

    /// A flush or quiet by one of `member`'s threads has ended. The flush's `peer` is a process.
    pub fn flush(&mut self, thread: &mut ThreadClock, member: usize, flush: Flush) {
        let time = self.tick();
        self.log.log_flush(member, flush, thread, time);
    }
}

/// Signals and counters, at their receiver.
///
/// A wait gives the `target` that it has reached. A read, which sees the whole value, gives none.
impl RaceChecker {
    /// The network has delivered `update`, which has left the value `word` in memory.
    pub fn update_arrived(&mut self, update: &SignalUpdate, word: u64) {
        update.arrive(&mut self.log.counts, word);
    }

    /// A thread has looked at a signal's count from process `sender`, or with none at the sum.
    pub fn observe_signal(
        &mut self,
        thread: &mut ThreadClock,
        member: usize,
        index: usize,
        sender: Option<usize>,
        target: Option<u64>,
    ) {
        self.observe(thread, self.log.counts.signal(member, index, sender), target);
    }

    /// A thread has looked at the window signal at `address`.
    pub fn observe_word(&mut self, thread: &mut ThreadClock, address: u64, target: Option<u64>) {
        self.observe(thread, self.log.counts.word(address), target);
    }

    /// There is no `count` for a signal that nobody has sent.
    fn observe(&mut self, thread: &mut ThreadClock, count: Option<CountId>, target: Option<u64>) {
        if let Some(count) = count {
            let time = self.tick();
            self.log.counts[count].observe_signal(target, thread, time);
        }
    }

    /// A thread has found that a counter has reached `target`.
    pub fn observe_counter(
        &mut self,
        thread: &mut ThreadClock,
        member: usize,
        index: usize,
        target: u64,
    ) {
        let time = self.tick();
        let counter = self.log.counts.counter(member, index);
        self.log.counts[counter].observe_counter(target, thread, time);
    }

    /// An incremental wait for `count` begins. Two of those in no order could both consume the same update.
    pub fn consume(
        &mut self,
        thread: &mut ThreadClock,
        member: usize,
        count: Count,
        at: SourceLine,
    ) -> RaceResult {
        let wait = self.new_access(thread, AccessKind::Consume, at);
        match self.last_consumers.insert((member, count), wait.clone()) {
            Some(last) if !self.log.has_ended(&last, 0..8, thread) => Err(Box::new(Race {
                object: RacedObject::ConsumedCount(count),
                accesses: [last, wait],
            })),
            _ => Ok(()),
        }
    }

    /// A thread resets a signal. It must know that every update since the last reset has arrived.
    pub fn reset_signal(
        &mut self,
        thread: &mut ThreadClock,
        member: usize,
        index: usize,
        at: SourceLine,
    ) -> RaceResult {
        let reset = self.new_access(thread, AccessKind::Reset, at);
        let signal = self.signals.entry((member, index)).or_default();
        signal.last_reset = Some(reset.clone());
        for update in std::mem::take(&mut signal.updates).into_values() {
            if !self.log.has_ended(&update, 0..8, thread) {
                let object = RacedObject::Signal { process: thread.actor.process(), index };
                return Err(Box::new(Race { object, accesses: [update, reset] }));
            }
        }
        Ok(())
    }

    /// The processes whose updates of a signal have arrived, though no wait has needed them, in order.
    pub fn unobserved_senders(&self, member: usize, index: usize) -> Vec<usize> {
        self.log.counts.unobserved_senders(member, index)
    }
}
