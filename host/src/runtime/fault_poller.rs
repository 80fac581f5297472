//! Reads kernels' fault records, also while the kernels run and their host is busy elsewhere.

use super::slots::SlotMemory;
use gin_base::{Error, KernelFault};
use gin_device::abi::{FaultRecord, Text, hold};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

/// Gets the name and the record of the first kernel that has an error, while that kernel waits.
pub type Hook = Box<dyn FnOnce(&'static str, &FaultRecord) + Send>;

/// How far polling has got with the fault in one slot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PolledFault {
    NotSeen,
    /// One poll has seen it. The kernel may still have been writing the rest of the record.
    SeenOnce,
    /// A poll has returned it.
    Returned,
}

/// A launch slot that a kernel has taken.
struct PolledSlot {
    kernel: &'static str,
    fault: PolledFault,
}

/// Finds the faults of a communicator's kernels, so that each is reported to the failure handler once.
///
/// The failure detector's thread shares it, so it must hold nothing that stops that thread when dropped.
pub struct FaultPoller {
    rank: usize,
    memory: Arc<SlotMemory>,
    /// By slot. A slot that no kernel has is `None`.
    slots: Mutex<Vec<Option<PolledSlot>>>,
    /// The hook, until it starts.
    hook: Mutex<Option<Hook>>,
    /// Whether a hook has been set, and has neither ended nor overrun. Kernels with an error wait meanwhile.
    is_armed: Arc<AtomicBool>,
    /// Whether a poll has seen a record that has not been taken since.
    has_seen_record: AtomicBool,
}

impl FaultPoller {
    pub fn new(rank: usize, memory: Arc<SlotMemory>) -> Self {
        Self {
            rank,
            memory,
            slots: Mutex::default(),
            hook: Mutex::default(),
            is_armed: Arc::default(),
            has_seen_record: AtomicBool::new(false),
        }
    }

    /// Sets the hook for the kernels that take their slots from now on. Returns false if there is one.
    pub fn set_hook(&self, hook: Hook) -> bool {
        let mut current = self.hook.lock().unwrap_or_else(PoisonError::into_inner);
        let is_free = !self.is_armed.swap(true, Ordering::Relaxed);
        if is_free {
            *current = Some(hook);
        }
        is_free
    }

    fn slots(&self) -> MutexGuard<'_, Vec<Option<PolledSlot>>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts polling `slot`, which `kernel` has taken.
    pub fn add(&self, slot: usize, kernel: &'static str) {
        let mut slots = self.slots();
        if slots.len() <= slot {
            slots.resize_with(slot + 1, || None);
        }
        slots[slot] = Some(PolledSlot { kernel, fault: PolledFault::NotSeen });
        let is_armed = self.is_armed.load(Ordering::Relaxed);
        self.memory.set_hold(slot, if is_armed { hold::ARMED } else { hold::OFF });
    }

    /// Stops polling `slot`.
    pub fn remove(&self, slot: usize) {
        self.slots()[slot] = None;
    }

    /// Whether no kernel has a slot.
    pub fn is_empty(&self) -> bool {
        self.slots().iter().all(Option::is_none)
    }

    /// The name of the kernel whose fault record is at `address`.
    pub fn kernel_of(&self, address: u64) -> Option<&'static str> {
        let slot = self.memory.slot_of_record(address)?;
        Some(self.slots().get(slot)?.as_ref()?.kernel)
    }

    /// Whether the record of `slot` holds a fault.
    pub fn has_faulted(&self, slot: usize) -> bool {
        let mut head = [0; 8];
        self.memory.read_record(slot, &mut head);
        head != [0; 8]
    }

    /// Whether some slot may hold a fault or a report. It is quick, and up to one poll late.
    pub fn has_seen_record(&self) -> bool {
        self.has_seen_record.load(Ordering::Relaxed)
    }

    fn record(&self, slot: usize) -> FaultRecord {
        let mut record: FaultRecord = bytemuck::Zeroable::zeroed();
        self.memory.read_record(slot, bytemuck::bytes_of_mut(&mut record));
        record
    }

    /// The faults that it sees for the second time. A kernel's own report is no fault here.
    pub fn poll(&self) -> Vec<Error> {
        let mut errors = Vec::new();
        // Partner: the store in `start_hook`.
        let is_armed = self.is_armed.load(Ordering::Acquire);
        for (slot, polled) in self.slots().iter_mut().enumerate() {
            let Some(polled) = polled else { continue };
            match self.memory.hold(slot) {
                hold::WAITING if is_armed => self.start_hook(slot, polled.kernel),
                hold::WAITING | hold::ARMED if !is_armed => self.memory.set_hold(slot, hold::OFF),
                _ => {}
            }
            if polled.fault == PolledFault::Returned || !self.has_faulted(slot) {
                continue;
            }
            self.has_seen_record.store(true, Ordering::Relaxed);
            let record = self.record(slot);
            if record.is_report() {
                continue;
            }
            if polled.fault == PolledFault::NotSeen {
                polled.fault = PolledFault::SeenOnce;
            } else {
                polled.fault = PolledFault::Returned;
                errors.extend(error_of_record(self.rank, polled.kernel, &record, None));
            }
        }
        errors
    }

    /// Starts the hook for a kernel that waits for it, unless it has started. It gets a thread of its
    /// own, since the failure detector's must not wait. The first poll after its end releases all kernels.
    fn start_hook(&self, slot: usize, kernel: &'static str) {
        let Some(hook) = self.hook.lock().unwrap_or_else(PoisonError::into_inner).take() else {
            return;
        };
        // Partner: the release fence in the kernel's `FaultRecord::await_hook`.
        fence(Ordering::Acquire);
        let record = self.record(slot);
        let is_armed = self.is_armed.clone();
        let supervise = move || {
            let (running, ended) = mpsc::channel::<()>();
            let run = move || {
                let _running = running;
                hook(kernel, &record);
            };
            spawn_for_hook(kernel, run);
            // A hook that is stuck, or has panicked, must not cost every later kernel the limit too.
            let _ = ended.recv_timeout(Duration::from_nanos(hold::LIMIT_NS));
            is_armed.store(false, Ordering::Release);
        };
        if !spawn_for_hook(kernel, supervise) {
            self.is_armed.store(false, Ordering::Release);
        }
    }

    /// Takes and clears the record of an ended kernel, if it has faulted. The fault also comes as an
    /// error, unless a poll has returned it.
    pub fn take(&self, slot: usize) -> Option<(FaultRecord, Option<Error>)> {
        if !self.has_faulted(slot) {
            return None;
        }
        let mut slots = self.slots();
        let record = self.record(slot);
        self.memory.clear_record(slot);
        self.has_seen_record.store(false, Ordering::Relaxed); // The next poll sees any other.
        let polled = slots.get_mut(slot)?.as_mut()?;
        let unreported = match std::mem::replace(&mut polled.fault, PolledFault::NotSeen) {
            PolledFault::Returned => None,
            _ => error_of_record(self.rank, polled.kernel, &record, None),
        };
        Some((record, unreported))
    }
}

/// Runs `body` on a new thread, and returns whether one could be started.
fn spawn_for_hook(kernel: &str, body: impl FnOnce() + Send + 'static) -> bool {
    let started = thread::Builder::new().name("gin-error-hook".into()).spawn(body);
    if let Err(error) = &started {
        tracing::error!("no thread could run the hook for the error of `{kernel}`: {error}");
    }
    started.is_ok()
}

/// The fault in `record` as an error, if there is one. `cause` is what led to it.
pub fn error_of_record(
    rank: usize,
    kernel: &'static str,
    record: &FaultRecord,
    cause: Option<Error>,
) -> Option<Error> {
    let text = |text: &Text| String::from_utf8_lossy(text.bytes()).into_owned();
    let place = [record.block as usize, record.thread as usize];
    let location = (record.line != 0).then(|| (text(&record.file), record.line as u32));
    let fault = KernelFault::new(rank, kernel, place, record.fault()?, location);
    let mut message = text(&record.message);
    if record.is_report() {
        // A report's message is a format string, and the fault's other words are its arguments.
        for &value in &record.fault[1..] {
            message = message.replacen("{}", &(value as i64).to_string(), 1);
        }
    }
    Some(Error::of_kernel(fault, &message, cause))
}
