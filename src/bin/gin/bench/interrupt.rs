//! Ctrl-C: the ranks are aborted first, since a process that dies in mid-kernel can take a GPU's
//! other MPS clients with it.

use gin_rt::{Error, ErrorKind, Monitor, Result};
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
/// peer that heard of an abort before then would report it as a failure.
const WAIT_FOR_PEERS: Duration = Duration::from_millis(100);

/// Set by the handler itself, so before this process hears that a peer was interrupted too.
static IS_CAUGHT: AtomicBool = AtomicBool::new(false);

pub struct Interrupt {
    ranks: Mutex<Vec<Monitor>>,
    last_words: Box<dyn Fn() + Send + Sync>,
    ending: Once,
}

impl Interrupt {
    /// From here on, Ctrl-C stops the ranks, calls `last_words` and ends the process.
    pub fn catch(last_words: impl Fn() + Send + Sync + 'static) -> Result<Arc<Self>> {
        let failed = |why| Error::new(ErrorKind::Setup, format_args!("catching Ctrl-C: {why}"));
        let interrupt = Arc::new(Self {
            ranks: Mutex::default(),
            last_words: Box::new(last_words),
            ending: Once::new(),
        });
        let handler = || {
            IS_CAUGHT.store(true, SeqCst);
            // Each rank would log that the others were aborted.
            gin_host::mute_logging();
        };
        // SAFETY: the handler only stores to atomics.
        unsafe { low_level::register(SIGINT, handler) }.map_err(failed)?;
        let mut signals = Signals::new([SIGINT]).map_err(failed)?;
        let shared = interrupt.clone();
        let stop = move || {
            signals.forever().next();
            thread::sleep(WAIT_FOR_PEERS);
            let ranks = shared.ranks().clone();
            ranks.iter().for_each(Monitor::abort);
            if !ranks.is_empty() {
                thread::sleep(GRACE);
            }
            shared.end_if_caught();
        };
        thread::Builder::new().name("interrupt".into()).spawn(stop).map_err(failed)?;
        Ok(interrupt)
    }

    /// Has Ctrl-C abort this rank.
    pub fn add(&self, rank: Monitor) {
        self.ranks().push(rank);
    }

    /// Dies of the signal, which tells a shell to stop its script too.
    pub fn end_if_caught(&self) {
        if IS_CAUGHT.load(SeqCst) {
            self.ending.call_once(|| {
                (self.last_words)();
                let _ = low_level::emulate_default_handler(SIGINT);
            });
        }
    }

    fn ranks(&self) -> MutexGuard<'_, Vec<Monitor>> {
        self.ranks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
