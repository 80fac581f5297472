//! The inbox's ring, and the helper thread that launches its service kernel.
//!
//! All proxies of a process share one inbox for each GPU, so that a waiting kernel serves the other
//! communicators too.

use crate::error::SetupError;
use crate::memory::Allocation;
use gin_device::Scope;
use gin_device::abi::{INBOX_SLOTS, InboxCursor, InboxEntry, InboxRing, InboxView};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long the helper stays awake after a launch. Waking a thread takes longer than a launch does.
const HELPER_SLEEPS_AFTER: Duration = Duration::from_millis(2);

/// A GPU's inbox, and the helper thread that launches its service kernel.
pub struct Inbox {
    ring: Allocation,
    cursor: Allocation,
    /// The next ticket.
    tail: AtomicU64,
    state: Arc<HelperState>,
    helper: Option<JoinHandle<()>>,
}

/// The flags that the proxies and the helper thread share.
#[derive(Default)]
struct HelperState {
    /// Set by a proxy that needs the service kernel, and cleared once that has run.
    wanted: AtomicBool,
    stopping: AtomicBool,
    failure: OnceLock<String>,
}

impl Inbox {
    /// Starts the helper thread. `ring` is zeroed pinned memory for an `InboxRing`, and `cursor` is
    /// zeroed GPU memory for an `InboxCursor`. The helper calls `run_service_kernel`, which must
    /// return only when the kernel has ended.
    pub fn start(
        ring: Allocation,
        cursor: Allocation,
        mut run_service_kernel: impl FnMut(InboxView) -> Result<(), String> + Send + 'static,
    ) -> Result<Arc<Self>, SetupError> {
        assert!(ring.holds(0, size_of::<InboxRing>() as u64));
        assert!(cursor.holds(0, size_of::<InboxCursor>() as u64));
        let state = Arc::new(HelperState::default());
        let helper_state = state.clone();
        let addresses = [ring.kernel_address(), cursor.kernel_address()];
        let helper = thread::Builder::new()
            .name("gin-inbox".into())
            .spawn(move || run_helper(&helper_state, || run_service_kernel(view_of(addresses))))
            .map_err(SetupError::during("starting the inbox's helper thread"))?;
        Ok(Arc::new(Self { ring, cursor, tail: AtomicU64::new(0), state, helper: Some(helper) }))
    }

    /// The addresses at which kernels find the inbox.
    pub fn view(&self) -> InboxView {
        view_of([self.ring.kernel_address(), self.cursor.kernel_address()])
    }

    fn ring(&self) -> &InboxRing {
        // SAFETY: `start` checked the size of this host memory, and a ring is all atomics.
        unsafe { &*(self.ring.address() as *const InboxRing) }
    }

    /// Returns one more than the last ticket that the GPU has carried out in `ticket`'s slot.
    fn done(&self, ticket: u64) -> u64 {
        // Partner: the release fence in `InboxServer::finish`.
        self.ring().done[(ticket % INBOX_SLOTS) as usize].load_acquire(Scope::System)
    }

    /// Whether the entry has been carried out, and what it wrote is visible to kernels and the
    /// host.
    pub(crate) fn is_done(&self, ticket: u64) -> bool {
        self.done(ticket) > ticket
    }

    /// Stores an entry in the ring. Returns its ticket, or `None` if the ring is full.
    ///
    /// # Safety
    /// The entry's ranges stay reachable by this GPU's kernels until it is done or `discard` is called.
    pub(crate) unsafe fn post(&self, entry: InboxEntry) -> Option<u64> {
        let take_if_free =
            |ticket: u64| (self.done(ticket) + INBOX_SLOTS > ticket).then_some(ticket + 1);
        let ticket =
            self.tail.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_if_free).ok()?;
        // This releases the data to be copied. Partner: the acquire fence in `InboxServer::read`.
        self.ring().entries[(ticket % INBOX_SLOTS) as usize].store(entry.encode(ticket));
        Some(ticket)
    }

    /// Has the helper thread launch the service kernel, unless it is doing so. This does not block.
    pub(crate) fn request_service_kernel(&self) {
        if !self.state.wanted.load(Ordering::Relaxed) {
            self.state.wanted.store(true, Ordering::Relaxed);
            if let Some(helper) = &self.helper {
                helper.thread().unpark();
            }
        }
    }

    /// Returns why the service kernel cannot run, if it cannot. That is permanent, as the errors of
    /// a CUDA context are.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.state.failure.get().map(String::as_str)
    }

    /// Erases all entries after a failure, so that waiting kernels do not carry them out.
    pub(crate) fn discard(&self) {
        for slot in &self.ring().entries {
            slot.store([0; 2]);
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.state.stopping.store(true, Ordering::Relaxed);
        if let Some(helper) = self.helper.take() {
            helper.thread().unpark();
            // If the helper panicked, that has been printed, and there is nobody else to tell.
            let _ = helper.join();
        }
    }
}

fn view_of([ring, cursor]: [u64; 2]) -> InboxView {
    InboxView { ring: ring as _, cursor: cursor as _ }
}

/// The helper thread's loop. It alone calls the driver for the inbox, and may block there for any
/// time.
fn run_helper(state: &HelperState, mut run_service_kernel: impl FnMut() -> Result<(), String>) {
    let mut last_run: Option<Instant> = None;
    while !state.stopping.load(Ordering::Relaxed) {
        if state.wanted.load(Ordering::Relaxed) {
            if let Err(why) = run_service_kernel() {
                state.failure.get_or_init(|| why);
                return;
            }
            // A proxy that still has entries outstanding asks again.
            state.wanted.store(false, Ordering::Relaxed);
            last_run = Some(Instant::now());
        } else if last_run.is_some_and(|ended| ended.elapsed() < HELPER_SLEEPS_AFTER) {
            thread::yield_now();
        } else {
            thread::park();
        }
    }
}
