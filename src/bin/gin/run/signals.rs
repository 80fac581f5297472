//! Signals, taken one at a time instead of by handlers.

use rustix::process::{Pid, Signal};
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

const FORWARDED: [Signal; 6] =
    [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

#[derive(Clone, Copy)]
pub struct Signals {
    held: libc::sigset_t,
    /// The mask that this program was started with.
    original: libc::sigset_t,
}

pub enum Event {
    /// The ranks should get this signal.
    Forward(Signal),
    /// Something happened to this child, and perhaps to others after it.
    Child(Option<Pid>),
    Nothing,
}

impl Signals {
    /// From here on, signals wait for [`next`](Self::next).
    pub fn hold() -> Self {
        let mut held = MaybeUninit::zeroed();
        let mut original = MaybeUninit::zeroed();
        // SAFETY: a set may be all zeros, the pointers are valid, and no handler is installed.
        unsafe {
            libc::sigemptyset(held.as_mut_ptr());
            for signal in FORWARDED.into_iter().chain([Signal::CHILD]) {
                libc::sigaddset(held.as_mut_ptr(), signal.as_raw());
            }
            libc::sigprocmask(libc::SIG_BLOCK, held.as_ptr(), original.as_mut_ptr());
            // If our parent ignores it, children would go without leaving a status.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Self { held: held.assume_init(), original: original.assume_init() }
        }
    }

    /// Undoes [`hold`](Self::hold) in a child. It is safe between `fork` and `exec`.
    pub fn release(&self) {
        // SAFETY: the set is valid.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.original, ptr::null_mut()) };
    }

    pub fn next(&self, limit: Option<Duration>) -> Event {
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the pointers are valid or, for no limit, null. The record is plain integers.
        let (number, code, sender) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            (libc::sigtimedwait(&self.held, &mut info, limit), info.si_code, info.si_pid())
        };
        match Signal::from_named_raw(number) {
            Some(Signal::CHILD) => Event::Child(Pid::from_raw(sender)),
            // A terminal sends these to its whole foreground group, which the ranks are in.
            Some(Signal::INT | Signal::QUIT) if code == libc::SI_KERNEL => Event::Nothing,
            Some(signal) => Event::Forward(signal),
            None => Event::Nothing,
        }
    }
}
