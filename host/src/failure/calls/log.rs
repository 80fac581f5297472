//! A communicator's log of collective calls, and what it has heard of the other ranks'.

use super::label;
use super::mismatch::{self, Call, Mismatch, PlanId, Stall};
use super::plan::{Host, PlanLog, Position, StalledLaunch};
use crate::memory::Storage;
use gin_device::collective::CallLabel;
use gin_proxy::{Cause, Failure, FailureKind};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The number of the communicator's own stream, which is opened first.
const OWN_STREAM: u64 = 0;

/// What a rank has to tell all others.
pub enum Announcement {
    Stall(Stall),
    /// Its own call, which conflicts with another rank's stalled one.
    Call(Call),
    Failure(Failure),
}

/// A stream's number in the log. The log counts the tickets to know how many streams there are.
pub struct StreamTicket {
    pub number: u64,
    _counted: Arc<AtomicU64>,
}

/// The application's threads add calls, and the watch's thread reviews them.
#[derive(Default)]
pub struct CallLog {
    /// The next stream's number.
    streams: Arc<AtomicU64>,
    state: Mutex<State>,
}

/// All that the log's lock guards.
#[derive(Default)]
struct State {
    /// By serial.
    plans: BTreeMap<u64, Plan>,
    plans_made: u64,
    launches_queued: u64,
    has_used_own_stream: bool,
    /// For each thread that waits for a stream, that stream.
    awaited_streams: Vec<u64>,
    /// Each other rank's latest stall in each plan, by rank and serial.
    stalls: BTreeMap<(usize, u64), Stall>,
    /// Their latest calls that conflict with a stall, likewise.
    conflicts: BTreeMap<(usize, u64), Call>,
}

/// A plan's own log, and what this rank has told and heard of its stalls.
struct Plan {
    log: PlanLog,
    /// This rank's latest stall, as the others know it.
    announced: Option<Stall>,
    /// The other members' stalled calls, by rank, until this rank has queued its own to compare.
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

    pub fn add_plan(&self, id: PlanId, rank: usize, record: Arc<Storage>) {
        let log = PlanLog::new(id, rank, record);
        let plan = Plan { log, announced: None, uncompared: BTreeMap::new(), failed_in: None };
        self.state().plans.insert(id.serial, plan);
    }

    pub fn note_capture(&self, serial: u64) {
        if let Some(plan) = self.state().plans.get_mut(&serial) {
            plan.log.note_capture();
        }
    }

    pub fn note_launch(&self, serial: u64, label: &CallLabel, stream: u64) {
        let state = &mut *self.state();
        let position = Position { stream, order: state.launches_queued };
        state.launches_queued += 1;
        state.has_used_own_stream |= stream == OWN_STREAM;
        if let Some(plan) = state.plans.get_mut(&serial) {
            plan.log.note_launch(label, position);
        }
    }

    /// Takes another rank's stall.
    pub fn hear_stall(&self, stall: Stall) {
        let state = &mut *self.state();
        let Call { rank, plan: id, .. } = stall.call;
        if let Some(plan) = state.plans.get_mut(&id.serial).filter(|plan| plan.log.id == id) {
            plan.uncompared.insert(rank, stall.call.clone());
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
            news.extend(plan.conflicting_calls().into_iter().map(Announcement::Call));
            match plan.log.stalled_launch() {
                Some(launch) => stalled.push(launch),
                // Numbers wrap, so an old stall would in time seem to wait for later calls.
                None => {
                    news.extend(plan.announced.take().map(|it| Announcement::Stall(it.ended())))
                }
            }
        }
        let open_streams = Arc::strong_count(&self.streams) - 1;
        let has_one_stream = open_streams <= 1 + usize::from(!state.has_used_own_stream);
        for launch in stalled {
            let stall = state.describe(launch, has_one_stream);
            let failures = state.find_mismatch(&stall).map(|it| failures(&it, epoch));
            let Some(plan) = state.plans.get_mut(&stall.call.plan.serial) else { continue };
            // A collective call on the host clears failures, perhaps before the kernel has seen them.
            if let Some(failures) = failures
                && plan.failed_in.replace(epoch) != Some(epoch)
            {
                news.extend(failures.into_iter().map(Announcement::Failure));
            }
            if plan.announced.as_ref() != Some(&stall) {
                plan.announced = Some(stall.clone());
                news.push(Announcement::Stall(stall));
            }
        }
        news
    }
}

impl Plan {
    /// This rank's queued calls that conflict with others' stalls. They need not be stalled
    /// themselves: a rank that only sends, or has no peer in a call, runs on.
    fn conflicting_calls(&mut self) -> Vec<Call> {
        let mut conflicts = Vec::new();
        self.uncompared.retain(|_, theirs| {
            let Some(own) = self.log.queued_call(theirs.number) else { return true };
            if own.conflicts_with(theirs) && !conflicts.contains(&own) {
                conflicts.push(own);
            }
            false
        });
        conflicts
    }
}

impl State {
    fn describe(&self, launch: StalledLaunch, has_one_stream: bool) -> Stall {
        let StalledLaunch { call, awaited, position } = launch;
        let waits = position.is_some_and(|it| self.awaited_streams.contains(&it.stream));
        let host = Host { waits, has_one_stream };
        let mut blocked = Vec::new();
        for Plan { log, .. } in self.plans.values() {
            let first = position.and_then(|it| log.first_call_behind(it, host));
            blocked.extend(first.map(|number| (log.id, number)));
        }
        Stall { call, awaited, blocked }
    }

    fn find_mismatch<'a>(&'a self, own: &'a Stall) -> Option<Mismatch<'a>> {
        let stalls = Vec::from_iter(self.stalls.values());
        let calls = self.stalls.values().map(|stall| &stall.call).chain(self.conflicts.values());
        mismatch::different_call(&own.call, calls)
            .or_else(|| mismatch::different_order(own, &stalls))
    }
}

/// Failures of the ranks that disagree, which end all waits for them.
fn failures(mismatch: &Mismatch, epoch: u64) -> Vec<Failure> {
    let Call { plan, number, .. } = *mismatch.first;
    let name = label::hash(&[plan.serial, number.into()]);
    let cause = Cause::of_mismatch(plan.lowest_rank, name, &mismatch.text);
    let failure = |&rank| Failure { rank, kind: FailureKind::Faulted, cause: cause.clone(), epoch };
    mismatch.ranks.iter().map(failure).collect()
}
