//! Handling Ctrl-C. The ranks are aborted before the process exits, since a process that dies while its
//! kernel runs can take the GPU's other MPS clients with it.

use crate::{Error, ErrorKind, Monitor, Result};
use signal_hook::consts::SIGINT;
use signal_hook::iterator::Signals;
use signal_hook::low_level;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::thread;
use std::time::Duration;

/// How long aborted ranks get to return.
const GRACE: Duration = Duration::from_secs(3);

/// A terminal signals all ranks at once, but a handler runs only when its thread is scheduled. A
/// peer that heard of an abort before its handler had run would report it as a failure, so the abort waits.
const WAIT_FOR_PEERS: Duration = Duration::from_millis(100);

/// Whether Ctrl-C was pressed. The signal handler itself sets it, so it is set before this process can hear
/// that a peer was interrupted too.
static IS_CAUGHT: AtomicBool = AtomicBool::new(false);

/// The handler of Ctrl-C.
pub struct Interrupt {
    /// The ranks to abort.
    ranks: Mutex<Vec<Monitor>>,
    before_exit: Box<dyn Fn() + Send + Sync>,
    /// The main thread and the handler's thread may both try to exit.
    exit: Once,
}

impl Interrupt {
    /// From here on, Ctrl-C stops the ranks, calls `before_exit` and ends the process.
    pub fn catch(before_exit: impl Fn() + Send + Sync + 'static) -> Result<Arc<Self>> {
        let failed = |why| Error::new(ErrorKind::Setup, format_args!("catching Ctrl-C: {why}"));
        let interrupt = Arc::new(Self {
            ranks: Mutex::default(),
            before_exit: Box::new(before_exit),
            exit: Once::new(),
        });
        let handler = || {
            IS_CAUGHT.store(true, SeqCst);
            // Otherwise each rank would log that the others were aborted.
            gin_host::mute_logging();
        };
        // SAFETY: the handler only stores to atomics.
        unsafe { low_level::register(SIGINT, handler) }.map_err(failed)?;
        let mut signals = Signals::new([SIGINT]).map_err(failed)?;
        let for_thread = interrupt.clone();
        let stop = move || {
            signals.forever().next();
            thread::sleep(WAIT_FOR_PEERS);
            let ranks = for_thread.ranks().clone();
            for rank in &ranks {
                rank.abort();
            }
            if !ranks.is_empty() {
                thread::sleep(GRACE);
            }
            for_thread.exit_if_caught();
        };
        thread::Builder::new().name("interrupt".into()).spawn(stop).map_err(failed)?;
        Ok(interrupt)
    }

    /// Makes Ctrl-C abort this rank.
    pub fn add_rank(&self, rank: Monitor) {
        self.ranks().push(rank);
    }

    /// If Ctrl-C was pressed, ends the process by that signal, which tells a shell to stop its script too.
    pub fn exit_if_caught(&self) {
        if IS_CAUGHT.load(SeqCst) {
            self.exit.call_once(|| {
                (self.before_exit)();
                let _ = low_level::emulate_default_handler(SIGINT);
            });
        }
    }

    fn ranks(&self) -> MutexGuard<'_, Vec<Monitor>> {
        self.ranks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
