//! The pacing of spin waits: back-off, the deadline, the host's alarm word, and serving the inbox.

use crate::abi::{InboxView, Mirror, PERIOD_SHIFT, alarm};
use crate::arch::{self, Word};
use crate::fault::FaultKind;
use crate::{inbox, observe};

/// The clock is read on one poll in this many, so a short wait never pays for it.
const POLLS_PER_CLOCK: u32 = if cfg!(loom) { 1 } else { 16 };
/// The time between reads of the alarm word. It is across PCIe, so a read can delay the end of a
/// wait.
const ALARM_INTERVAL_NS: u64 = 250_000;
const POLLS_BEFORE_BACKOFF: u32 = 256;
/// A wait that expects nothing from the inbox still serves it after this many polls, which take a
/// few hundred µs.
const POLLS_PER_INBOX_TURN: u32 = 512;
/// The most entries that such a wait executes each time.
const ENTRIES_PER_RARE_TURN: u32 = 16;

/// The things that a spin wait consults besides its own condition.
#[derive(Clone, Copy)]
pub struct WaitLimits<'a> {
    /// The host's alarm word.
    pub alarm: &'a Word,
    /// Its copy in device memory.
    pub alarm_mirror: &'a Mirror,
    /// The deadline of each wait.
    pub timeout_ns: u64,
    /// Every long wait serves the GPU's inbox, since the wait may be what keeps the service kernel away.
    pub inbox: InboxView,
    /// Whether what is waited for may come through the inbox, which is then served between all polls.
    pub expects_inbox: bool,
}

impl WaitLimits<'_> {
    /// The status for a call that does not wait, but that the kernel may be calling in a loop.
    /// There is no poll count to pace it, so the clock picks the few calls that read the alarm
    /// across PCIe.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn status_without_waiting(&self) -> WaitStatus {
        let is_due = observe::is_on() || (arch::now_ns() >> 10).is_multiple_of(64);
        if is_due {
            self.alarm_mirror.refresh(self.alarm);
        }
        if is_due || self.expects_inbox {
            self.serve_inbox();
        }
        self.check(false)
    }

    #[inline(always)]
    fn serve_inbox(&self) {
        let InboxView { ring, cursor } = self.inbox;
        let entries = if self.expects_inbox { 1 } else { ENTRIES_PER_RARE_TURN };
        if cfg!(target_arch = "nvptx64") || !ring.is_null() {
            // SAFETY: the inbox of a running launch. A GPU always has one.
            unsafe { inbox::serve_while_waiting(ring, cursor, entries) };
        }
    }

    /// The status according to the alarm's mirror.
    #[inline(always)]
    fn check(&self, expired: bool) -> WaitStatus {
        let raised = self.alarm_mirror.load_acquire();
        let stop = if raised & alarm::ABORTED != 0 {
            Some(FaultKind::Aborted)
        } else {
            expired.then_some(FaultKind::Timeout)
        };
        WaitStatus { stop, peer_failed: raised & alarm::PEER_FAILED != 0, is_new_period: false }
    }
}

/// The state of one spin wait. It paces the polls, and says when the wait must stop.
pub(crate) struct SpinWait<'a> {
    limits: WaitLimits<'a>,
    polls: u32,
    /// When the deadline started, by `arch::now_ns`.
    pub started: u64,
    /// When the alarm was last read, or zero before the first reading of the clock.
    checked: u64,
}

/// The result of a wait's periodic look at the alarm and the deadline.
#[derive(Clone, Copy)]
pub(crate) struct WaitStatus {
    /// Set on abort or after the deadline, which end every kind of wait.
    pub stop: Option<FaultKind>,
    /// Some peer has failed. The wait must find out whether that concerns it.
    pub peer_failed: bool,
    /// The wait is long and a new period has begun, so it should write a `WaitRecord`.
    pub is_new_period: bool,
}

impl<'a> SpinWait<'a> {
    #[inline(always)]
    pub fn new(limits: WaitLimits<'a>) -> Self {
        Self { limits, polls: 0, started: 0, checked: 0 }
    }

    /// Starts the deadline again.
    #[inline(always)]
    pub fn restart_deadline(&mut self) {
        self.started = self.checked;
    }

    /// Whether to poll again at once, in place of a `pause`. That keeps the loop of a short wait on a
    /// GPU to a few instructions.
    #[inline(always)]
    pub fn polls_again_at_once(&mut self) -> bool {
        let polls_again_at_once = cfg!(target_arch = "nvptx64")
            && !self.limits.expects_inbox
            && self.polls < POLLS_BEFORE_BACKOFF
            && !(self.polls + 1).is_multiple_of(POLLS_PER_CLOCK);
        self.polls += u32::from(polls_again_at_once);
        polls_again_at_once
    }

    /// Serves the inbox if that is due. Call it after each `pause`, where few registers are live.
    #[inline(always)]
    pub fn serve_inbox(&self) {
        if self.limits.expects_inbox
            || self.polls % POLLS_PER_INBOX_TURN == POLLS_PER_INBOX_TURN - 1
        {
            self.limits.serve_inbox();
        }
    }

    /// Call after each unsuccessful poll. Now and then it checks the alarm and the deadline.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn pause(&mut self) -> Option<WaitStatus> {
        if observe::is_on() {
            return Some(self.sleep());
        }
        arch::pause(self.polls >= POLLS_BEFORE_BACKOFF);
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(POLLS_PER_CLOCK) {
            return None;
        }
        let now = arch::now_ns();
        if self.checked == 0 {
            (self.started, self.checked) = (now, now);
        }
        // A clock that was set back must not look like a long wait.
        self.started = self.started.min(now);
        let expired = now - self.started >= self.limits.timeout_ns;
        if !expired && now.wrapping_sub(self.checked) < ALARM_INTERVAL_NS {
            return None;
        }
        let is_new_period =
            (now ^ self.checked) >> PERIOD_SHIFT != 0 && (now - self.started) >> PERIOD_SHIFT != 0;
        self.checked = now;
        self.limits.alarm_mirror.refresh(self.limits.alarm);
        Some(WaitStatus { is_new_period, ..self.limits.check(expired) })
    }

    /// `pause` in the simulator, which wakes a thread only when something has changed. So each poll
    /// is followed by a check. The first call does not sleep, since the reason to stop may be older
    /// than the wait.
    fn sleep(&mut self) -> WaitStatus {
        match self.checked {
            0 => self.started = arch::now_ns(),
            _ => observe::sleep(self.started, self.limits.timeout_ns),
        }
        self.checked = arch::now_ns();
        self.limits.alarm_mirror.refresh(self.limits.alarm);
        self.limits.check(self.checked - self.started >= self.limits.timeout_ns)
    }
}
