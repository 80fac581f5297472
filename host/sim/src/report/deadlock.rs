//! The reports of waits that can never end, which say who waits for whom.

use super::party::current_party;
use crate::finding::{FindingKind, Party};
use crate::race::Actor;
use crate::state::{Block, BlockId, GroupWait, HostWait, State, Thread, Wait};
use gin_base::rank_names::name_ranks;
use std::collections::{BTreeMap, BTreeSet};

/// Ends the run because two threads of a block wait for each other in different calls.
pub fn report_divergence(state: &mut State, block: BlockId, threads: [usize; 2]) {
    let mut parties = Vec::new();
    for index in threads {
        let thread = &state.gpus.block(block).threads[index];
        let kind = thread.group_wait.unwrap_or(GroupWait::Shuffle);
        let activity = match kind {
            GroupWait::Shuffle => "is in a shuffle or vote of its warp",
            GroupWait::WarpBarrier => "is in a call of its warp",
            GroupWait::BlockBarrier => "is in a call of its block",
        };
        let at = thread.group_calls[kind as usize];
        parties.push(current_party(state, thread.clock.actor, at, activity.into()));
    }
    let subject = "these threads wait for each other in different calls".into();
    let finding = state.outcome.new_finding(FindingKind::PartialBarrier, subject, parties);
    state.outcome.report(finding);
}

/// Ends the run because no task can go on.
pub fn report_deadlock(state: &mut State) {
    let waits = KernelWaits::of(state);
    let absent: Vec<_> =
        waits.awaited_in_barriers.difference(&waits.in_barriers).copied().collect();
    let (kind, subject) = if waits.all_lead_to_barriers() {
        let subject = match absent[..] {
            [] => String::new(),
            _ => format!("{} did not come to one", name_ranks(&absent)),
        };
        (FindingKind::PartialBarrier, subject)
    } else if waits.some_thread_polls {
        let timeout = state.settings.config.timeout;
        (FindingKind::Deadlock, format!("nothing has moved for {timeout:?} of simulated time"))
    } else {
        (FindingKind::Deadlock, "nothing is in the network, and no thread can go on".into())
    };

    let mut parties = Vec::new();
    let mut have_threads = BTreeSet::new();
    for (mut party, threads) in waits.lines.into_values() {
        if threads > 1 {
            party.activity += &format!(" (with {} more threads at that line)", threads - 1);
        }
        have_threads.insert(party.rank);
        parties.push(party);
    }
    for process in 0..state.hosts.len() {
        parties.extend(host_party(state, process, have_threads.contains(&process)));
    }
    // A long list is cut short, so it starts with those who are missed and ends with those who are idle.
    parties.sort_by_key(|&Party { rank, thread, .. }| {
        (!absent.contains(&rank), thread.is_none(), waits.in_barriers.contains(&rank), rank)
    });
    let finding = state.outcome.new_finding(kind, subject, parties);
    state.outcome.report(finding);
}

/// What threads must have in common to share a line of the report.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LineKey {
    process: usize,
    /// The file and line of their call.
    place: Option<(&'static str, u32)>,
    /// `None` for a polling loop, and otherwise the rank that they wait for, if there is one.
    peer: Option<Option<usize>>,
}

/// What all the kernel threads are waiting for, but for those that only wait for their own warp or block.
#[derive(Default)]
struct KernelWaits {
    /// For each line of the report, its first thread and the number of its threads.
    lines: BTreeMap<LineKey, (Party, usize)>,
    /// The processes with a thread in a barrier between blocks or ranks.
    in_barriers: BTreeSet<usize>,
    /// The processes that those barriers wait for.
    awaited_in_barriers: BTreeSet<usize>,
    /// The processes that the other waits are for. `None` stands for waits that name no peer.
    awaited_elsewhere: BTreeSet<Option<usize>>,
    /// Whether a thread is in a polling loop of its own.
    some_thread_polls: bool,
}

impl KernelWaits {
    fn of(state: &State) -> Self {
        let mut waits = Self::default();
        for block in state.gpus.blocks().filter(|block| !state.injector.is_dead(block.id.process)) {
            for thread in &block.threads {
                if !thread.has_exited && thread.group_wait.is_none() {
                    waits.add(state, block, thread);
                }
            }
        }
        waits
    }

    fn add(&mut self, state: &State, block: &Block, thread: &Thread) {
        let process = block.id.process;
        let member = block.launch.member;
        let (at, activity) = if let Some(wait) = thread.wait {
            let processes = &state.communicators.shared(member).processes;
            let awaited = wait.fault.peer().and_then(|rank| processes.get(rank).copied());
            if wait.is_barrier {
                self.in_barriers.insert(process);
                self.awaited_in_barriers.extend(awaited);
            } else {
                self.awaited_elsewhere.insert(awaited);
            }
            (Some(wait.at), describe_wait(state, member, wait, awaited))
        } else {
            self.some_thread_polls = true;
            (thread.polled_at, "is polling in a loop of its own".into())
        };

        let party = current_party(state, thread.clock.actor, at, activity);
        let key = LineKey {
            process,
            place: at.map(|at| (at.file(), at.line())),
            peer: thread.wait.map(|wait| wait.fault.peer()),
        };
        let (first, threads) = self.lines.entry(key).or_insert_with(|| (party.clone(), 0));
        *threads += 1;
        if party.thread < first.thread {
            *first = party;
        }
    }

    /// Whether some threads are in a barrier, and all the rest wait for ranks that are.
    fn all_lead_to_barriers(&self) -> bool {
        let is_in_barrier = |process: usize| self.in_barriers.contains(&process);
        !self.in_barriers.is_empty()
            && !self.some_thread_polls
            && self.awaited_elsewhere.iter().all(|process| process.is_some_and(is_in_barrier))
    }
}

/// The words for a wait of one of `member`'s threads. If it wants a signal from process `awaited`, they
/// also say who has sent that signal instead.
fn describe_wait(state: &State, member: usize, wait: Wait, awaited: Option<usize>) -> String {
    let mut text = format!("{:#}", wait.fault);
    if !wait.is_barrier
        && wait.fault.peer().is_some()
        && let Some([signal, ..]) = wait.fault.signal_wait()
        && let Some(checker) = &state.checker
    {
        let mut senders = checker.unobserved_senders(member, signal as usize);
        senders.retain(|&sender| Some(sender) != awaited);
        if !senders.is_empty() {
            text += &format!("; it has come from {} instead", name_ranks(&senders));
        }
    }
    if text.starts_with("waiting") { format!("is {text}") } else { format!("is stuck: {text}") }
}

/// What a host is doing, unless the lines of its kernel's threads already say it.
fn host_party(state: &State, process: usize, has_threads: bool) -> Option<Party> {
    let host = &state.hosts[process];
    let party = |at, activity| Some(current_party(state, Actor::host(process), at, activity));
    if state.injector.is_dead(process) {
        return party(None, "was killed".into());
    }
    if host.has_returned {
        return if has_threads {
            None
        } else {
            party(None, "has returned from its closure".into())
        };
    }
    let communicators = &state.communicators;
    let activity = match host.wait {
        None => "is polling in a loop of its own".into(),
        Some(HostWait::Launch) => return None,
        Some(HostWait::Operations) => "is waiting for its operations".into(),
        Some(HostWait::Collective(member)) => {
            let mut behind = Vec::new();
            for other in communicators.members_with(member) {
                let other = communicators.member(other);
                if other.exchanges_begun < communicators.member(member).exchanges_begun {
                    behind.push(other.process);
                }
            }
            format!("is waiting in a collective call for {}", name_ranks(&behind))
        }
        Some(HostWait::Shrink(member)) => {
            let ranks = communicators.member(member).awaited_in_shrink.iter();
            let awaited: Vec<_> =
                ranks.map(|&rank| communicators.process_of_rank(member, rank)).collect();
            format!("is waiting in `shrink` for {}", name_ranks(&awaited))
        }
    };
    party(host.called_from, activity)
}
