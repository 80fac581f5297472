//! Synchronous signal handling: signals are blocked, and then taken one at a time with `sigtimedwait`.

use rustix::process::{Pid, Signal};
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

/// The signals that `gin run` passes on to the ranks.
const FORWARDED: [Signal; 6] =
    [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

/// The signals that this process has blocked in order to wait for them.
#[derive(Clone, Copy)]
pub struct Signals {
    blocked: libc::sigset_t,
    /// The mask that this program was started with.
    original: libc::sigset_t,
}

/// What a wait for a signal ended with.
pub enum Event {
    /// The ranks should get this signal.
    Forward(Signal),
    /// This child has changed state. Others may have too, since signals of one kind are merged.
    Child(Option<Pid>),
    /// The wait timed out, or the signal needs no action.
    Nothing,
}

impl Signals {
    /// Blocks the signals, so that from here on they stay pending until [`next`](Self::next) takes them.
    pub fn block() -> Self {
        let mut blocked = MaybeUninit::zeroed();
        let mut original = MaybeUninit::zeroed();
        // SAFETY: a set may be all zeros, the pointers are valid, and no handler is installed.
        unsafe {
            libc::sigemptyset(blocked.as_mut_ptr());
            for signal in FORWARDED.into_iter().chain([Signal::CHILD]) {
                libc::sigaddset(blocked.as_mut_ptr(), signal.as_raw());
            }
            libc::sigprocmask(libc::SIG_BLOCK, blocked.as_ptr(), original.as_mut_ptr());
            // If our parent ignores SIGCHLD, we inherit that, and our children would leave no exit status.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Self { blocked: blocked.assume_init(), original: original.assume_init() }
        }
    }

    /// Undoes [`block`](Self::block) in a child. It is safe between `fork` and `exec`.
    pub fn unblock(&self) {
        // SAFETY: the set is valid.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.original, ptr::null_mut()) };
    }

    /// Waits for a signal, for at most `limit`.
    pub fn next(&self, limit: Option<Duration>) -> Event {
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the pointers are valid or, for no limit, null. The record is plain integers.
        let (number, code, sender) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            (libc::sigtimedwait(&self.blocked, &mut info, limit), info.si_code, info.si_pid())
        };
        match Signal::from_named_raw(number) {
            Some(Signal::CHILD) => Event::Child(Pid::from_raw(sender)),
            // A terminal sends these to its whole foreground group, so the ranks already have them.
            Some(Signal::INT | Signal::QUIT) if code == libc::SI_KERNEL => Event::Nothing,
            Some(signal) => Event::Forward(signal),
            None => Event::Nothing,
        }
    }
}
