//! Writing faults and long waits to the records in host memory, and reading them back.

use super::{Fault, FaultKind};
use crate::abi::{FaultRecord, LaunchState, PERIOD_SHIFT, Text, WAIT_RECORDS, WaitRecord, hold};
use crate::arch::{self, Scope, Update, Word, atomic64};
use crate::call::Call;

/// The bit of `LaunchState::record_claims` that says that a report has been written.
const REPORTED: u64 = 1 << 32;

impl Text {
    /// # Safety
    /// `to` is writable.
    #[inline(always)]
    unsafe fn write(to: *mut Self, text: &[u8]) {
        for (at, &byte) in text.iter().enumerate().take(200) {
            // SAFETY: `at` is inside the array.
            unsafe { arch::store((&raw mut (*to).bytes).cast::<u8>().add(at), byte, 1) };
        }
        // SAFETY: the caller's contract.
        unsafe { arch::store(&raw mut (*to).len, text.len() as u64, 8) };
    }
}

impl FaultRecord {
    /// Makes `fault` the launch's fault, unless there is one already.
    ///
    /// # Safety
    /// Both pointers belong to the running launch.
    #[inline(always)]
    pub unsafe fn raise(
        record: *mut Self,
        state: *const LaunchState,
        fault: Fault,
        place: (&str, u32),
        message: &str,
    ) {
        // SAFETY: the caller's contract.
        let state = unsafe { &*state };
        let first = state.faulted.swap(1, Scope::Device) == 0;
        // Partner: the barrier at which the rest of this thread's group notices that it has exited.
        arch::fence_release(Scope::Device);
        if !first {
            return;
        }
        // A fault replaces a report, but must first let the report's writer finish. That thread
        // waits for nothing without a limit, so this loop ends.
        if state.record_claims.fetch_add(1, Scope::Device) != 0 {
            // Partner: the release fence in `report`.
            while state.record_claims.load_acquire(Scope::Device) < REPORTED {}
        }
        // SAFETY: the caller's contract. Only the first thread to fault gets here.
        unsafe { Self::write(record, fault, place, message) }
    }

    /// Makes `fault` the launch's error unless it has one, and leaves its waits alone.
    ///
    /// # Safety
    /// As for `raise`.
    #[cold]
    #[inline(never)]
    pub unsafe fn report(record: *mut Self, state: *const LaunchState, fault: Fault, text: &str) {
        // SAFETY: the caller's contract.
        let claims = &unsafe { &*state }.record_claims;
        if claims.load(Scope::Device) != 0 || claims.fetch_add(1, Scope::Device) != 0 {
            return;
        }
        // SAFETY: the caller's contract. Only the first thread to claim the record gets here.
        unsafe { Self::write(record, fault, place_of(fault), text) };
        // Partner: the acquiring load in `raise`.
        arch::fence_release(Scope::Device);
        claims.fetch_add(REPORTED, Scope::Device);
    }

    /// # Safety
    /// `record` is writable, and no other thread writes it.
    #[inline(always)]
    unsafe fn write(record: *mut Self, fault: Fault, (file, line): (&str, u32), message: &str) {
        let position = arch::position();
        // SAFETY: the caller's contract.
        unsafe {
            arch::store(&raw mut (*record).fault, fault.to_words(), 8);
            arch::store(&raw mut (*record).block, position.block_in_grid().into(), 8);
            arch::store(&raw mut (*record).thread, position.thread_in_block().into(), 8);
            arch::store(&raw mut (*record).line, line.into(), 8);
            Text::write(
                &raw mut (*record).file,
                &file.as_bytes()[file.len().saturating_sub(200)..],
            );
            Text::write(&raw mut (*record).message, message.as_bytes());
            Self::await_hook(&raw mut (*record).hold);
        }
    }

    /// If the host has a hook for the first kernel error, waits until that has run. The stream's
    /// later work, which would use this kernel's results, cannot start meanwhile.
    ///
    /// # Safety
    /// `word` is the `hold` of the running launch's record.
    #[inline(always)]
    unsafe fn await_hook(word: *mut u64) {
        // SAFETY: the caller's contract.
        unsafe {
            if atomic64::load(word, Scope::System) != hold::ARMED {
                return;
            }
            // Partner: the acquire fence in the host's `FaultPoller::start_hook`.
            arch::fence_release(Scope::System);
            atomic64::store(word, hold::WAITING, Scope::System);
            let started = arch::now_ns();
            while atomic64::load(word, Scope::System) != hold::OFF
                && arch::now_ns().wrapping_sub(started) < hold::LIMIT_NS
            {
                core::hint::spin_loop();
            }
        }
    }

    /// Calls `raise` with the source location at which the fault was made.
    ///
    /// # Safety
    /// As for `raise`.
    #[cold]
    #[inline(never)]
    pub unsafe fn raise_returned(record: *mut Self, state: *const LaunchState, fault: Fault) {
        // SAFETY: the caller's contract.
        unsafe { Self::raise(record, state, fault, place_of(fault), "") }
    }

    /// The recorded fault, if any.
    pub fn fault(&self) -> Option<Fault> {
        (self.fault[0] != 0).then(|| Call::Kernel.here().receive(self.fault))
    }

    /// Whether it holds an error that the kernel reported and carried on from.
    pub fn is_report(&self) -> bool {
        self.fault().is_some_and(|fault| fault.kind() == FaultKind::Reported)
    }
}

#[inline(always)]
fn place_of(fault: Fault) -> (&'static str, u32) {
    fault.location().map_or(("", 0), |place| (place.file(), place.line()))
}

impl WaitRecord {
    /// Records the calling thread's long wait, unless this period's records are all taken. `head`,
    /// `a`, `b` and `c` are the words of the fault that a timeout would give.
    ///
    /// # Safety
    /// The pointers are those of the running launch's view.
    #[cold]
    #[inline(never)]
    #[allow(clippy::too_many_arguments)] // An array would be passed through the stack.
    pub(crate) unsafe fn publish(
        records: *mut Self,
        turn: *const Word,
        launch: u64,
        head: u64,
        a: u64,
        b: u64,
        c: u64,
        started: u64,
    ) {
        let now = arch::now_ns();
        let period = now >> PERIOD_SHIFT;
        let turn = turn.cast_mut().cast();
        // SAFETY: the caller's contract, and the index is checked.
        unsafe {
            // The period is in the counter's high bits, so a new period resets the count in the low
            // bits.
            atomic64::update(turn, Update::Max, period << PERIOD_SHIFT, Scope::Device);
            let index = atomic64::update(turn, Update::Add, 1, Scope::Device) as usize
                % (1 << PERIOD_SHIFT);
            if index < WAIT_RECORDS {
                let at = arch::position();
                let place = u64::from(at.block_in_grid()) << 32 | u64::from(at.thread_in_block());
                let record = Self {
                    fault: [head, a, b, c],
                    place,
                    launch,
                    waited_ns: now.saturating_sub(started),
                    period,
                };
                arch::store(records.add(index), record, 16);
            }
        }
    }

    /// The fault that a timeout would give. Formatted with `{:#}`, it says what is being waited
    /// for.
    pub fn fault(&self) -> Fault {
        Call::Kernel.here().receive(self.fault)
    }
}
