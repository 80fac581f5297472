//! The host's side of a GPU's inbox, through which proxies have that GPU move data for them.
//!
//! Posting an entry is a store to pinned memory, so a proxy never calls the driver. The device code in
//! `gin_device::inbox` carries entries out. All proxies of a process share a GPU's inbox, so that a
//! waiting kernel serves the other communicators too.

use crate::error::SetupError;
use crate::memory::Allocation;
use gin_device::Scope;
use gin_device::abi::{INBOX_SLOTS, InboxCursor, InboxEntry, InboxRing, InboxView};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Waking a thread takes longer than a launch, so the helper stays awake this long after one.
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

/// What the proxies and the helper thread tell each other.
#[derive(Default)]
struct HelperState {
    /// Set by a proxy, and cleared once the service kernel has run.
    wanted: AtomicBool,
    stopping: AtomicBool,
    failure: OnceLock<String>,
}

impl Inbox {
    /// `ring` is zeroed pinned memory for an `InboxRing`, and `cursor` zeroed GPU memory for an
    /// `InboxCursor`. The helper thread calls `run_service_kernel`, which returns when that has ended.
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

    /// For kernels.
    pub fn view(&self) -> InboxView {
        view_of([self.ring.kernel_address(), self.cursor.kernel_address()])
    }

    fn ring(&self) -> &InboxRing {
        // SAFETY: `start` checked the size of this host memory, and a ring is all atomics.
        unsafe { &*(self.ring.address() as *const InboxRing) }
    }

    /// The ticket after the last of this slot's that the GPU has carried out.
    fn done(&self, ticket: u64) -> u64 {
        // Partner: the release fence in `Server::finish`.
        self.ring().done[(ticket % INBOX_SLOTS) as usize].load_acquire(Scope::System)
    }

    /// Whether what `ticket`'s entry wrote is visible to kernels and the host.
    pub(crate) fn is_done(&self, ticket: u64) -> bool {
        self.done(ticket) > ticket
    }

    /// Returns the entry's ticket, or nothing if the ring is full.
    ///
    /// # Safety
    /// The entry's ranges stay reachable by this GPU's kernels until it is done or `discard` is called.
    pub(crate) unsafe fn post(&self, entry: InboxEntry) -> Option<u64> {
        let take_if_free =
            |ticket: u64| (self.done(ticket) + INBOX_SLOTS > ticket).then_some(ticket + 1);
        let ticket =
            self.tail.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_if_free).ok()?;
        // This releases the data to be copied. Partner: the acquire fence in `Server::read`.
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

    /// Why the service kernel cannot run. That is final, as are the errors of a CUDA context.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.state.failure.get().map(String::as_str)
    }

    /// After a failure, keeps waiting kernels from carrying out what is left.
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
            // A panic of the helper's has been printed, and there is nobody else to tell.
            let _ = helper.join();
        }
    }
}

fn view_of([ring, cursor]: [u64; 2]) -> InboxView {
    InboxView { ring: ring as _, cursor: cursor as _ }
}

/// Only this thread calls the driver for the inbox. It may block there for as long as it likes.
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
