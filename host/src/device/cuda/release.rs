//! Freeing memory waits for every kernel on the GPU, and a kernel may be waiting for the thread
//! that frees. So memory is freed only while none of this process's launches can be running,
//! and once no other process has a lease on it.

use super::driver::{Context, log_failure};
use super::lease::is_leased;
use crate::device::Running;
use crate::error::Result;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Ranks end at about the same time, so their leases do.
const LEASE_GRACE: Duration = Duration::from_millis(200);

struct Release {
    /// The addresses that it frees, if another process could map them.
    range: Range<u64>,
    context: Context,
    run: Box<dyn FnOnce() -> Result<()> + Send + Sync>,
}

/// Tells apart the ranks of this process.
pub type Owner = usize;

/// What may have a kernel running.
enum Cover {
    Starting,
    Until(Arc<dyn Running>),
    /// A graph that the application replays when it likes, with the rank that it was captured for.
    Graph(Owner),
}

struct Backlog {
    covers: BTreeMap<u64, Cover>,
    next_cover: u64,
    /// A thread is running releases, so no launch may start.
    releasing: bool,
    waiting: Vec<Release>,
    /// With the times of their drops. They are apart from the rest, so that the end of a launch does not ask about them.
    leased: Vec<(Instant, Release)>,
}

static RELEASED: Condvar = Condvar::new();

fn backlog() -> MutexGuard<'static, Backlog> {
    static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog {
        covers: BTreeMap::new(),
        next_cover: 0,
        releasing: false,
        waiting: Vec::new(),
        leased: Vec::new(),
    });
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Backlog {
    /// Lets the memory whose leases have ended wait like any other. Returns whether there was any.
    fn end_leases(&mut self) -> bool {
        let before = self.leased.len();
        let ended = self.leased.extract_if(.., |(_, release)| !is_leased(&release.range));
        self.waiting.extend(ended.map(|(_, release)| release));
        self.leased.len() < before
    }

    /// The latest launch is the likeliest to be running, so it is asked first.
    fn is_idle(&self, at_rest: Option<Owner>) -> bool {
        self.covers.values().rev().all(|cover| match cover {
            Cover::Starting => false,
            Cover::Until(launch) => launch.is_finished(),
            Cover::Graph(owner) => at_rest == Some(*owner),
        })
    }
}

/// Releases run outside the lock, since an application's owner may drop more of our memory.
fn release_if_idle(mut state: MutexGuard<'static, Backlog>, at_rest: Option<Owner>) {
    struct Releasing;
    impl Drop for Releasing {
        fn drop(&mut self) {
            backlog().releasing = false;
            RELEASED.notify_all();
        }
    }
    while !state.releasing && !state.waiting.is_empty() && state.is_idle(at_rest) {
        let (due, releasing) = (std::mem::take(&mut state.waiting), Releasing);
        state.releasing = true;
        drop(state);
        due.into_iter().for_each(|release| log_failure(release.context.with(release.run)));
        drop(releasing);
        state = backlog();
    }
}

/// The application has synchronised, which it may do only while that rank's graphs are not running.
/// Another rank's may be, and may be waiting for this one.
pub fn release_after_synchronising(owner: Owner) {
    let mut state = backlog();
    state.end_leases();
    release_if_idle(state, Some(owner));
}

/// Releases the memory whose leases have ended.
pub fn release_returned() {
    let mut state = backlog();
    if state.end_leases() {
        release_if_idle(state, None);
    }
}

/// For the end of a rank, after which nothing may ask again. It does not wait during a release, which
/// may be its own caller and holds up every launch.
pub fn await_leases() {
    let (started, is_recent) = (Instant::now(), |since: Instant| since.elapsed() < LEASE_GRACE);
    let may_end = |state: MutexGuard<Backlog>| {
        !state.releasing && state.leased.last().is_some_and(|&(dropped, _)| is_recent(dropped))
    };
    release_returned();
    while is_recent(started) && may_end(backlog()) {
        std::thread::sleep(Duration::from_millis(1));
        release_returned();
    }
}

/// Runs its release at the first safe moment after it is dropped.
pub struct Deferred(Option<Release>);

impl Deferred {
    pub fn new(
        context: Context,
        release: impl FnOnce() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::of(0..0, context, release)
    }

    /// For memory that may be exported.
    pub fn of(
        range: Range<u64>,
        context: Context,
        release: impl FnOnce() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self(Some(Release { range, context, run: Box::new(release) }))
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        let mut backlog = backlog();
        match self.0.take() {
            Some(release) if is_leased(&release.range) => {
                backlog.leased.push((Instant::now(), release))
            }
            release => backlog.waiting.extend(release),
        }
        release_if_idle(backlog, None);
    }
}

/// Holds back releases for as long as it lives, or until its launch has ended.
pub struct Outstanding(u64);

impl Outstanding {
    pub fn of_launch() -> Self {
        Self::new(Cover::Starting)
    }

    pub fn of_graph(owner: Owner) -> Self {
        Self::new(Cover::Graph(owner))
    }

    fn new(cover: Cover) -> Self {
        let mut state = RELEASED
            .wait_while(backlog(), |state| state.releasing)
            .unwrap_or_else(PoisonError::into_inner);
        let id = state.next_cover;
        state.next_cover += 1;
        state.covers.insert(id, cover);
        Self(id)
    }

    pub fn until(&self, launch: Arc<dyn Running>) {
        backlog().covers.insert(self.0, Cover::Until(launch));
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        let mut backlog = backlog();
        backlog.covers.remove(&self.0);
        release_if_idle(backlog, None);
    }
}
