//! A communicator's log of collective calls, and what it has heard of the other ranks' calls.

use super::counters::CounterReader;
use super::description::{self, Description};
use super::mismatch::{self, Call, Evidence, Mismatch, Stall};
use super::plan::{ApplicationGraph, HostState, OwnCall, PlanLog, Position, StalledLaunch};
use gin_proxy::{Allocation, Cause, Failure, FailureKind};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The number of the communicator's own stream, which is opened first.
const OWN_STREAM: u64 = 0;

/// Something that this rank has to tell all others, or to act on itself.
pub enum Announcement {
    /// One of its calls has stalled, or that stall has changed or ended.
    Stall(Stall),
    /// Its own call, which conflicts with another rank's stalled one.
    Call(Call),
    /// It has found a mismatch, and this is the failure of one of the ranks in it.
    Failure(Failure),
    /// A failure that is applied on this rank alone, to end its waits for a rank that has masked it.
    LocalFailure(Failure),
}

/// A stream's number in the log. The log counts the tickets to know how many streams there are.
pub struct StreamTicket {
    pub number: u64,
    _counted: Arc<AtomicU64>,
}

/// The log of a communicator's collective calls. The application's threads add calls to it, and the
/// failure detector's thread reviews them.
#[derive(Default)]
pub struct CallLog {
    /// The next stream's number.
    streams: Arc<AtomicU64>,
    state: Mutex<State>,
}

/// A stalled launch's plan serial and launch id.
type StallKey = (u64, u64);

/// Everything that the log's lock guards.
#[derive(Default)]
struct State {
    /// By serial.
    plans: BTreeMap<u64, Plan>,
    plans_made: u64,
    /// How many launches and replays the plans have queued.
    queued: u64,
    has_used_own_stream: bool,
    /// For each thread that waits for a stream, that stream.
    awaited_streams: Vec<u64>,
    /// Each other rank's latest stall in each plan, by rank and serial.
    stalls: BTreeMap<(usize, u64), Stall>,
    /// Each other rank's latest call that conflicts with a stall, by rank and serial.
    conflicts: BTreeMap<(usize, u64), Call>,
    reader: CounterReader,
    /// While snapshots of the counters are under way, the stalls that began before they did.
    pending_snapshots: Option<Vec<StallKey>>,
    /// The same for the snapshots that the plans have now.
    snapshot_stalls: Vec<StallKey>,
}

/// A plan's own log, and what this rank has told and heard of the plan's stalls.
struct Plan {
    log: PlanLog,
    /// This rank's latest stall, as the others know it.
    announced: Option<Stall>,
    /// The id of the stalled launch, and when its stall was first seen.
    stalled_since: Option<(u64, Instant)>,
    /// The other members' stalled calls, by rank, until this rank has its own call to compare.
    uncompared: BTreeMap<usize, Call>,
    /// The epoch in which a mismatch was last announced.
    failed_in: Option<u64>,
}

impl CallLog {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open_stream(&self) -> StreamTicket {
        let number = self.streams.fetch_add(1, Ordering::Relaxed);
        StreamTicket { number, _counted: self.streams.clone() }
    }

    /// Runs `wait`, which waits for all the work on `stream`.
    pub fn while_awaiting<T>(&self, stream: u64, wait: impl FnOnce() -> T) -> T {
        self.state().awaited_streams.push(stream);
        let outcome = wait();
        let awaited = &mut self.state().awaited_streams;
        if let Some(index) = awaited.iter().position(|&it| it == stream) {
            awaited.swap_remove(index);
        }
        outcome
    }

    /// Gives the next plan its serial, and forgets the plans that are gone.
    pub fn next_serial(&self) -> u64 {
        let state = &mut *self.state();
        state.plans.retain(|_, plan| plan.log.is_in_use());
        state.stalls.retain(|(_, serial), _| state.plans.contains_key(serial));
        state.conflicts.retain(|(_, serial), _| state.plans.contains_key(serial));
        state.plans_made += 1;
        state.plans_made - 1
    }

    pub fn add_plan(&self, log: PlanLog) {
        let plan = Plan {
            log,
            announced: None,
            stalled_since: None,
            uncompared: BTreeMap::new(),
            failed_in: None,
        };
        self.state().plans.insert(plan.log.id.serial, plan);
    }

    fn with_plan(&self, serial: u64, change: impl FnOnce(&mut PlanLog)) {
        if let Some(plan) = self.state().plans.get_mut(&serial) {
            change(&mut plan.log);
        }
    }

    /// Notes a launch that is about to be queued. It has to be in the log first, since with
    /// `CUDA_LAUNCH_BLOCKING` the launch returns only when the kernel has ended.
    pub fn note_launch(&self, serial: u64, description: Description, part: u16, stream: u64) {
        let state = &mut *self.state();
        let position = state.next_position(stream);
        if let Some(plan) = state.plans.get_mut(&serial) {
            plan.log.note_launch(description, part, position);
        }
    }

    /// The launch that the plan noted last was refused.
    pub fn forget_launch(&self, serial: u64) {
        self.with_plan(serial, |log| _ = log.forget_launch());
    }

    /// The launch that the plan noted last went into a graph, which is ours unless `graph` is given.
    pub fn note_capture(&self, serial: u64, graph: Option<ApplicationGraph>) {
        self.with_plan(serial, |log| log.note_capture(graph));
    }

    /// Notes a replay on `stream`. `has_memory` says whether the graph's kernels use an allocation.
    pub fn note_replay(&self, stream: u64, has_memory: impl Fn(*const Allocation) -> bool) {
        let state = &mut *self.state();
        let position = state.next_position(stream);
        for plan in state.plans.values_mut() {
            plan.log.note_replay(position, &has_memory);
        }
    }

    /// The plan's calls leave out these world `ranks` from now on.
    pub fn set_masked(&self, serial: u64, ranks: &[usize]) {
        self.with_plan(serial, |log| log.set_masked(ranks));
    }

    pub fn set_context(&self, serial: u64, text: &str) {
        self.with_plan(serial, |log| log.set_context(text));
    }

    /// Takes another rank's stall.
    pub fn hear_stall(&self, stall: Stall) {
        let state = &mut *self.state();
        let Call { rank, plan: id, .. } = stall.call;
        if let Some(plan) = state.plans.get_mut(&id.serial).filter(|plan| plan.log.id == id) {
            if stall.has_ended() {
                plan.uncompared.remove(&rank);
            } else {
                plan.uncompared.insert(rank, stall.call.clone());
            }
        }
        state.stalls.insert((rank, id.serial), stall);
    }

    /// Takes another rank's call that conflicts with a stall.
    pub fn hear_call(&self, call: Call) {
        self.state().conflicts.insert((call.rank, call.plan.serial), call);
    }

    /// Reads the stall records, and returns what is new. `epoch` dates this rank's failures.
    pub fn review(&self, epoch: u64) -> Vec<Announcement> {
        let state = &mut *self.state();
        let mut news = Vec::new();
        let mut stalled = Vec::new();
        for plan in state.plans.values_mut() {
            if let Some(launch) = plan.log.stalled_launch() {
                stalled.push(launch);
            } else if let Some(stall) = plan.announced.take() {
                // Otherwise the others would go on counting the calls that it held up.
                news.push(Announcement::Stall(Stall::ended(stall.call)));
            }
        }
        state.update_snapshots(&stalled);
        for plan in state.plans.values_mut() {
            news.extend(plan.conflicting_calls().into_iter().map(Announcement::Call));
        }

        // The communicator's own stream counts only once a plan has used it.
        let open_streams = Arc::strong_count(&self.streams) - 1;
        let has_one_stream = open_streams <= 1 + usize::from(!state.has_used_own_stream);
        for launch in &stalled {
            state.review_stall(launch, &stalled, has_one_stream, epoch, &mut news);
        }
        news
    }
}

impl Plan {
    /// This rank's calls that conflict with other ranks' stalls. They need not be stalled
    /// themselves: a rank that only sends, or has no peer in a call, runs on.
    fn conflicting_calls(&mut self) -> Vec<Call> {
        let mut conflicts = Vec::new();
        self.uncompared.retain(|_, theirs| match self.log.own_call(theirs.number) {
            OwnCall::NotYetMade => true,
            OwnCall::Unknown => false,
            OwnCall::Known(own) => {
                if own.conflicts_with(theirs) && !conflicts.contains(&own) {
                    conflicts.push(own);
                }
                false
            }
        });
        conflicts
    }

    /// How long the launch with that `id` has been seen to stall.
    fn stall_age(&mut self, id: u64) -> Duration {
        self.stalled_since.take_if(|(stalled, _)| *stalled != id);
        let (_, since) = self.stalled_since.get_or_insert_with(|| (id, Instant::now()));
        since.elapsed()
    }
}

fn key_of(launch: &StalledLaunch) -> StallKey {
    (launch.stall.call.plan.serial, launch.id)
}

impl State {
    fn next_position(&mut self, stream: u64) -> Position {
        self.has_used_own_stream |= stream == OWN_STREAM;
        self.queued += 1;
        Position { stream, order: self.queued - 1 }
    }

    /// Has the device's counts of calls read, if plans are captured and something depends on them.
    /// On a GPU, the counts arrive by a later review.
    fn update_snapshots(&mut self, stalled: &[StalledLaunch]) {
        let has_new_stall = stalled.iter().any(|it| !self.snapshot_stalls.contains(&key_of(it)));
        let needs_counts = |plan: &Plan| {
            let has_calls_to_compare = plan.log.has_history() && !plan.uncompared.is_empty();
            plan.log.is_captured() && (has_new_stall || has_calls_to_compare)
        };
        if self.pending_snapshots.is_none() && self.plans.values().any(needs_counts) {
            for plan in self.plans.values() {
                plan.log.start_snapshot(&mut self.reader);
            }
            self.pending_snapshots = Some(stalled.iter().map(key_of).collect());
        }
        if let Some(stalls) = self.pending_snapshots.take_if(|_| self.reader.is_done()) {
            self.snapshot_stalls = stalls;
            for plan in self.plans.values_mut() {
                plan.log.finish_snapshot();
            }
        }
    }

    /// Announces the stall of `launch` if that is news, and any mismatch that it is part of.
    fn review_stall(
        &mut self,
        launch: &StalledLaunch,
        all_stalled: &[StalledLaunch],
        has_one_stream: bool,
        epoch: u64,
        news: &mut Vec<Announcement>,
    ) {
        let serial = launch.stall.call.plan.serial;
        let Some(plan) = self.plans.get_mut(&serial) else { return };
        let age = plan.stall_age(launch.id);
        let limits = plan.log.limits;
        let host = HostState {
            awaits_stream: launch
                .position
                .is_some_and(|it| self.awaited_streams.contains(&it.stream)),
            has_one_stream,
            is_stall_old: age >= limits.single_stream,
            has_snapshots: self.snapshot_stalls.contains(&key_of(launch)),
        };
        let stall = self.with_calls_held_up(launch, all_stalled, host);
        let evidence =
            if age < limits.near_deadline { Evidence::Blocked } else { Evidence::NotBegun };
        let failures = self.find_mismatch(&stall, evidence).map(|it| failures(&it, epoch));

        let Some(plan) = self.plans.get_mut(&serial) else { return };
        // A collective call on the host clears failures, perhaps before the kernel has seen them.
        // So a mismatch is announced again in each epoch.
        if let Some(failures) = failures
            && plan.failed_in.replace(epoch) != Some(epoch)
        {
            news.extend(failures);
        }
        if plan.announced.as_ref() != Some(&stall) {
            plan.announced = Some(stall.clone());
            news.push(Announcement::Stall(stall));
        }
    }

    /// The stall of `launch`, with the next call of each of this rank's plans.
    fn with_calls_held_up(
        &self,
        launch: &StalledLaunch,
        all_stalled: &[StalledLaunch],
        host: HostState,
    ) -> Stall {
        let mut stall = launch.stall.clone();
        // A plan's calls run one after another.
        stall.blocked.push((stall.call.plan, stall.call.number.wrapping_add(1)));
        for Plan { log, .. } in self.plans.values().filter(|it| it.log.id != stall.call.plan) {
            let Some(next) = log.next_call(launch, host) else { continue };
            // A kernel may count its call only when it ends, but a call that is stalled has begun.
            let is_it = |other: &StalledLaunch| {
                other.stall.call.plan == log.id && other.stall.call.number == next.number
            };
            if all_stalled.iter().any(is_it) {
                continue;
            }
            let calls = if next.is_blocked { &mut stall.blocked } else { &mut stall.not_begun };
            calls.push((log.id, next.number));
        }
        stall
    }

    fn find_mismatch<'a>(&'a self, own: &'a Stall, evidence: Evidence) -> Option<Mismatch<'a>> {
        let calls = self.stalls.values().map(|stall| &stall.call).chain(self.conflicts.values());
        mismatch::different_call(&own.call, calls)
            .or_else(|| mismatch::different_order(own, self.stalls.values(), evidence))
    }
}

/// The failures of the ranks that disagree, which end all waits for those ranks.
fn failures(mismatch: &Mismatch, epoch: u64) -> Vec<Announcement> {
    let Call { plan, number, .. } = *mismatch.named_by;
    let name = description::hash(&[plan.serial, number.into()]);
    let cause = Cause::of_mismatch(plan.lowest_rank, name, &mismatch.text);
    let failure = |rank| Failure { rank, kind: FailureKind::Faulted, cause: cause.clone(), epoch };
    let mut failures = Vec::new();
    for &rank in &mismatch.ranks {
        failures.push(Announcement::Failure(failure(rank)));
    }
    if let Some(rank) = mismatch.masked_by {
        failures.push(Announcement::LocalFailure(failure(rank)));
    }
    failures
}
