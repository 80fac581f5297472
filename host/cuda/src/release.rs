//! When dropped memory is released.
//!
//! Memory that gin-rt allocated is freed at once, by calls that wait for no kernel.
//! CUDA has no such call to unpin registered host memory or to close an IPC mapping, and the
//! application's destructor may call `cudaFree`. These *blocking releases* wait for every kernel on the
//! GPU. Meanwhile they block the other threads' launches, and a kernel may be waiting for one of those.
//!
//! So blocking releases collect in a backlog. They run only while none of our launches is running, and no
//! new launch starts until they are done. `reclaim` creates such a pause in a program whose launches
//! always overlap.
//!
//! Either kind of release first waits until no other process has a lease on the memory.

use crate::driver::{Context, log_failure};
use crate::lease::{LeaseId, LeaseTicket};
use gin_base::backend::Running;
use gin_base::error::{Result, fail};
use gin_proxy::Allocation;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

/// How long a rank that is ending waits for its peers' leases. Ranks usually end at about the same time.
const LEASE_GRACE: Duration = Duration::from_millis(200);
/// With this much waiting to be released, `limit_backlog` waits for the running launches.
const MAX_BACKLOG_BYTES: u64 = 1 << 30;
/// A release counts as at least this much, which also bounds their number.
const LEAST_RELEASE_BYTES: u64 = 1 << 20;
/// How long `reclaim` first waits for launches. The limit doubles each time that they outlast it.
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// A launch that runs for longer than this is taken to be waiting for something that has yet to be queued.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_micros(50);

type ReleaseCall = Box<dyn FnOnce() -> Result<()> + Send + Sync>;

/// A range of dropped memory, and the call that frees it.
struct Release {
    bytes: u64,
    /// Set once other processes have been given a ticket to lease it.
    lease_id: OnceLock<LeaseId>,
    waits_for_kernels: bool,
    context: Context,
    run: ReleaseCall,
}

impl Release {
    /// What it adds to the backlog's bytes.
    fn weight(&self) -> u64 {
        self.bytes.max(LEAST_RELEASE_BYTES)
    }

    fn is_leased(&self) -> bool {
        self.lease_id.get().is_some_and(|id| id.is_leased())
    }

    fn run(self) {
        log_failure(self.context.with(self.run));
    }
}

/// Something of this process, other than a launch, that holds back blocking releases.
enum Work {
    /// A capture that is under way, which those would invalidate.
    Capture(Context),
    /// A graph that the application replays when it likes, and the thread that captured it.
    Graph(Context, Arc<dyn Running>, ThreadId),
    /// A device handle. Nothing shows when its kernels run, so no wait can include them.
    DeviceHandle,
}

impl Work {
    fn is_finished(&self) -> bool {
        match self {
            Self::Capture(_) => false,
            Self::DeviceHandle => true,
            Self::Graph(_, replays, _) => replays.is_finished(),
        }
    }

    fn is_on(&self, gpu: Context) -> bool {
        matches!(self, Self::Capture(context) | Self::Graph(context, ..) if *context == gpu)
    }
}

/// The process's outstanding work, and the releases that wait for it or for leases.
struct Backlog {
    /// The launches and replays, oldest first, each with its GPU. One is dropped only after it has ended.
    launches: Vec<(Context, Weak<dyn Running>)>,
    work: BTreeMap<u64, Work>,
    next_work: u64,
    /// A thread is running releases or is about to, so no launch may start.
    releasing: bool,
    /// The blocking releases that wait for the running launches, and their total weight.
    waiting: VecDeque<Release>,
    waiting_bytes: u64,
    /// The releases that wait for a lease, each with the time of its drop. They are kept apart, so that the
    /// end of a launch makes no system call for them.
    leased: Vec<(Instant, Release)>,
    /// How long `reclaim` waits next time, and the backlog below which it does not wait again.
    next_wait: Duration,
    next_wait_bytes: u64,
}

/// Notified when `Backlog::releasing` is cleared.
static RELEASED: Condvar = Condvar::new();

fn backlog() -> MutexGuard<'static, Backlog> {
    static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog {
        launches: Vec::new(),
        work: BTreeMap::new(),
        next_work: 0,
        releasing: false,
        waiting: VecDeque::new(),
        waiting_bytes: 0,
        leased: Vec::new(),
        next_wait: FIRST_WAIT,
        next_wait_bytes: 0,
    });
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

fn has_ended(launch: &Weak<dyn Running>) -> bool {
    launch.upgrade().is_none_or(|launch| launch.is_finished())
}

impl Backlog {
    /// The latest launch is the likeliest to be running, so it is asked first.
    fn is_idle(&self) -> bool {
        self.launches.iter().rev().all(|(_, launch)| has_ended(launch))
            && self.work.values().all(Work::is_finished)
    }

    /// Whether a kernel may be running although all work looks finished. That is so with a device handle,
    /// and with another thread's graph, which that thread could replay at any moment.
    fn may_have_unseen_kernels(&self) -> bool {
        let this_thread = thread::current().id();
        self.work.values().any(|work| match work {
            Work::DeviceHandle => true,
            Work::Graph(.., captured_by) => *captured_by != this_thread,
            Work::Capture(_) => false,
        })
    }
}

/// A guard that holds back new launches while blocking releases run.
struct Releasing;

impl Releasing {
    fn begin(mut state: MutexGuard<'static, Backlog>) -> Self {
        state.releasing = true;
        Self
    }

    /// Runs the releases outside the lock, since an application's owner may drop more of our memory.
    fn release_all(self) {
        loop {
            let mut state = backlog();
            // A launch whose wait in `between_releases` has timed out may have started.
            let release = if state.is_idle() { state.waiting.pop_front() } else { None };
            let Some(release) = release else {
                state.next_wait = FIRST_WAIT;
                state.next_wait_bytes = 0;
                // Under the same lock, so that no release is added and then overlooked.
                state.releasing = false;
                RELEASED.notify_all();
                return std::mem::forget(self);
            };
            state.waiting_bytes -= release.weight();
            drop(state);
            release.run();
        }
    }
}

impl Drop for Releasing {
    fn drop(&mut self) {
        backlog().releasing = false;
        RELEASED.notify_all();
    }
}

fn release_if_idle(state: MutexGuard<'static, Backlog>) {
    if !state.releasing
        && !state.waiting.is_empty()
        && state.is_idle()
        && !state.may_have_unseen_kernels()
    {
        Releasing::begin(state).release_all();
    }
}

/// The releases that `release_dropped` has yet to sort. This lock is never held during a driver call.
fn dropped() -> MutexGuard<'static, Vec<Release>> {
    static DROPPED: Mutex<Vec<Release>> = Mutex::new(Vec::new());
    DROPPED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a release on which no process has a lease, or puts it in the backlog.
fn submit(release: Release) {
    if release.waits_for_kernels {
        let mut state = backlog();
        state.waiting_bytes += release.weight();
        state.waiting.push_back(release);
    } else {
        release.run();
    }
}

/// Releases what has been dropped, as far as that needs no waiting.
pub fn release_dropped() {
    let releases = std::mem::take(&mut *dropped());
    for release in releases {
        if release.is_leased() {
            backlog().leased.push((Instant::now(), release));
        } else {
            submit(release);
        }
    }
    release_if_idle(backlog());
}

/// As `release_dropped`, and also asks whether the leases on older memory have ended.
pub fn release_due() {
    let returned =
        Vec::from_iter(backlog().leased.extract_if(.., |(_, release)| !release.is_leased()));
    for (_, release) in returned {
        submit(release);
    }
    release_dropped();
}

/// Whether none of the process's launches and replays is queued or running.
fn is_idle() -> bool {
    backlog().is_idle()
}

/// Whether no gin-rt kernel of the process can be queued or running, even with a device handle.
pub fn has_no_kernels() -> bool {
    let state = backlog();
    state.is_idle() && !state.work.values().any(|work| matches!(work, Work::DeviceHandle))
}

/// Whether `is_done` becomes true within `limit`.
fn happens_within(limit: Duration, is_done: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while !is_done() {
        if started.elapsed() >= limit {
            return false;
        }
        thread::sleep(POLL_INTERVAL);
    }
    true
}

/// Releases the backlog, and for that holds back new launches until the running ones have ended.
///
/// One of those may be waiting for a later launch, so the wait is short. After it has failed, it is
/// tried again only once the backlog has doubled.
pub fn reclaim() {
    reclaim_from(0);
}

/// As `reclaim`, if the backlog has become large. Whatever makes memory whose release can wait calls this.
pub fn limit_backlog() {
    reclaim_from(MAX_BACKLOG_BYTES);
}

fn reclaim_from(least_bytes: u64) {
    release_due();
    let state = backlog();
    let bytes = state.waiting_bytes;
    if state.releasing || state.waiting.is_empty() || bytes < least_bytes {
        return;
    }
    let limit = if bytes >= state.next_wait_bytes { state.next_wait } else { Duration::ZERO };
    let releasing = Releasing::begin(state);
    if happens_within(limit, is_idle) {
        releasing.release_all();
    } else if !limit.is_zero() {
        let mut state = backlog();
        state.next_wait = LONGEST_WAIT.min(2 * limit);
        state.next_wait_bytes = 2 * bytes;
    }
}

/// Waits for the launches and replays that the process has queued on `gpu` so far. Returns false if one of
/// them takes longer than `limit`.
pub fn await_launches(gpu: Context, limit: Duration) -> bool {
    let state = backlog();
    let launches = Vec::from_iter(state.launches.iter().filter(|(on, _)| *on == gpu).cloned());
    let others =
        Vec::from_iter(state.work.iter().filter(|(_, work)| work.is_on(gpu)).map(|(&id, _)| id));
    drop(state);
    let is_finished = |id| backlog().work.get(id).is_none_or(Work::is_finished);
    launches.iter().all(|(_, launch)| happens_within(limit, || has_ended(launch)))
        && others.iter().all(|id| happens_within(limit, || is_finished(id)))
}

/// Waits briefly for the peers' leases to end. A rank calls this as it ends, since no later call may come
/// to free the memory. It does not wait during a release, which may be its caller and holds up every launch.
pub fn await_leases() {
    let started = Instant::now();
    let is_recent = |since: Instant| since.elapsed() < LEASE_GRACE;
    let may_end = |state: MutexGuard<Backlog>| {
        !state.releasing && state.leased.last().is_some_and(|&(dropped, _)| is_recent(dropped))
    };
    release_due();
    while is_recent(started) && may_end(backlog()) {
        thread::sleep(Duration::from_millis(1));
        release_due();
    }
}

/// The owner of a range of memory. Dropping it only lists the memory for `release_dropped`, since a proxy thread may
/// do that, and must never call the driver.
pub struct Deferred(Option<Release>);

impl Deferred {
    /// For a release that may wait for the GPU's kernels.
    pub fn blocking(
        bytes: u64,
        context: Context,
        release: impl FnOnce() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::new(bytes, true, context, Box::new(release))
    }

    /// For a release that never does, and so is held back only by leases.
    pub fn non_blocking(
        bytes: u64,
        context: Context,
        release: impl FnOnce() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::new(bytes, false, context, Box::new(release))
    }

    fn new(bytes: u64, waits_for_kernels: bool, context: Context, run: ReleaseCall) -> Self {
        Self(Some(Release { bytes, lease_id: OnceLock::new(), waits_for_kernels, context, run }))
    }

    /// A ticket with which other processes hold back the release of `memory`, whose owner is a `Deferred`.
    pub fn lease_ticket(memory: &Allocation) -> Result<LeaseTicket> {
        let Some(Self(Some(release))) = memory.owner() else {
            fail!(Internal, "the memory is not the CUDA backend's");
        };
        Ok(LeaseTicket::new(*release.lease_id.get_or_init(LeaseId::unique))?)
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        dropped().extend(self.0.take());
    }
}

/// Locks the backlog for new work, once no blocking release is running.
fn between_releases() -> MutexGuard<'static, Backlog> {
    // The wait is limited, since an owner's destructor may launch, or need a lock that the caller holds.
    let (state, _) = RELEASED
        .wait_timeout_while(backlog(), 2 * LONGEST_WAIT, |state| state.releasing)
        .unwrap_or_else(PoisonError::into_inner);
    state
}

/// Holds back blocking releases until `launch`, which is about to be queued, has ended.
pub fn note_launch(gpu: Context, launch: Weak<dyn Running>) {
    let launches = &mut between_releases().launches;
    if launches.len() == launches.capacity() {
        launches.retain(|(_, launch)| launch.strong_count() != 0);
        launches.reserve(launches.len()); // So that the next search is as far away as it is long.
    }
    launches.push((gpu, launch));
}

/// A guard that holds back blocking releases while its graph or handle may have a kernel running.
pub struct Outstanding(u64);

impl Outstanding {
    pub fn of_capture(gpu: Context) -> Self {
        Self::new(Work::Capture(gpu))
    }

    pub fn of_graph(gpu: Context, replays: Arc<dyn Running>) -> Self {
        Self::new(Work::Graph(gpu, replays, thread::current().id()))
    }

    pub fn of_device_handle() -> Self {
        Self::new(Work::DeviceHandle)
    }

    fn new(work: Work) -> Self {
        let mut state = between_releases();
        let id = state.next_work;
        state.next_work += 1;
        state.work.insert(id, work);
        Self(id)
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        backlog().work.remove(&self.0);
        release_dropped();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stand_in;

    /// A kernel that waits for something which has yet to be queued.
    struct Waiting;

    impl Running for Waiting {
        fn is_finished(&self) -> bool {
            false
        }

        fn wait(&self) -> Result<()> {
            unreachable!("it would never return")
        }
    }

    #[test]
    fn work_on_one_gpu_is_not_awaited_for_another() {
        let [busy, idle] = [1, 2].map(stand_in::context);
        let ended = || [busy, idle].map(|gpu| await_launches(gpu, Duration::ZERO));
        let launch: Arc<dyn Running> = Arc::new(Waiting);
        note_launch(busy, Arc::downgrade(&launch));
        assert_eq!(ended(), [false, true]);
        drop(launch);
        assert_eq!(ended(), [true, true]);

        // Dropping these would run other tests' releases on this thread.
        std::mem::forget(Outstanding::of_graph(busy, Arc::new(Waiting)));
        std::mem::forget(Outstanding::of_capture(busy));
        assert_eq!(ended(), [false, true]);
    }
}
