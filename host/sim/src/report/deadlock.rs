//! From a race or a standstill to a finding.

use crate::finding::{Finding, FindingKind, KernelThread, Party, RacedMemory};
use crate::race::{AccessKind, Actor, Label, Object, Race, RaceResult};
use crate::state::block::Wait;
use crate::state::{HostWait, State};
use gin_base::rank_names::name_ranks;
use gin_device::Fault;
use gin_device::observe::{Count, Line};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

const FLUSH_THEN_INVITE: &str =
    "have the receiver flush and then signal that it is ready, and wait for that before the put";

impl State {
    pub fn finding(&self, kind: FindingKind, subject: String, parties: Vec<Party>) -> Finding {
        // A kernel that faults skips its flushes and signals, which then seem to be missing.
        let fault = self.first_fault.as_ref().filter(|_| kind != FindingKind::Failed);
        let help =
            fault.map(|fault| format!("this may only follow from an earlier fault: {fault}"));
        Finding { kind, seed: self.plan.seed, parties, memory: None, subject, help }
    }

    /// `agent` as it was at the checker's `time`.
    pub fn party(&self, agent: Actor, time: u64, location: Option<Line>, deed: String) -> Party {
        let party = Party { rank: agent.process(), thread: None, location, launch: None, deed };
        let Some((block, thread)) = agent.block_and_thread() else { return party };
        let stream = self.streams.iter().find(|stream| stream.agent == agent.its_stream());
        let history = stream.map_or(&[][..], |stream| &stream.history);
        let begun = &history[..history.partition_point(|launch| launch.0 < time)];
        let kernel = begun.last().map_or("", |launch| launch.1);
        let count = |launches: &[(u64, &str)]| launches.iter().filter(|it| it.1 == kernel).count();
        let launch = (count(history) > 1).then(|| count(begun));
        Party { thread: Some(KernelThread { kernel, block, thread }), launch, ..party }
    }

    pub fn report_error(&mut self, process: usize, error: &dyn Display) {
        self.report(self.finding(
            FindingKind::Failed,
            format!("on rank {process}: {error}"),
            Vec::new(),
        ));
    }

    /// Ends the run if there was a race.
    pub fn judge(&mut self, verdict: RaceResult) {
        let Err(race) = verdict else { return };
        let Race { object, accesses } = *race;
        let ranks = accesses.each_ref().map(|access| access.stamp.agent.process());
        let (subject, memory) = match object {
            Object::Account(count) => {
                let what = match count {
                    Count::Signal { index, sender: Some(sender) } => {
                        format!("signal {index} from rank {sender}")
                    }
                    Count::Signal { index, sender: None } => format!("the sum of signal {index}"),
                    Count::Counter(index) => format!("counter {index}"),
                    Count::Word(_) => "a window signal".into(),
                };
                (format!("{what}, on rank {}", ranks[0]), None)
            }
            Object::Signal { process, index } => {
                (format!("signal {index} of rank {process}"), None)
            }
            Object::Bytes(Label { what, process, made_at }, bytes) => {
                let origin =
                    made_at.map(|at| format!(", which was made at {}:{}", at.file(), at.line()));
                let subject = format!(
                    "bytes {bytes:?} of rank {process}'s {what}{}",
                    origin.unwrap_or_default()
                );
                let bytes = bytes.start as usize..bytes.end as usize;
                (subject, Some(RacedMemory { rank: process, bytes }))
            }
        };
        let parties = accesses
            .iter()
            .map(|it| self.party(it.stamp.agent, it.stamp.time, Some(it.at), it.describe()));
        let finding = self.finding(accesses[0].race_with(&accesses[1]), subject, parties.collect());
        let is_peers_put = finding.kind == FindingKind::SourceOverwritten
            && ranks[0] != ranks[1]
            && accesses.iter().any(|access| access.deed == AccessKind::Destination);
        let help = finding.help.or(is_peers_put.then(|| FLUSH_THEN_INVITE.into()));
        self.report(Finding { memory, help, ..finding });
    }

    /// Says who waits for whom.
    pub fn report_standstill(&mut self) {
        // The threads of a rank that wait alike get one line, which names the first.
        let mut waits = BTreeMap::<_, (Party, usize)>::new();
        // By process, those that wait in a barrier, and whom the other waits are for.
        let mut in_barriers = BTreeSet::new();
        let mut awaited = Vec::new();
        let mut is_polling = false;
        let mut absent = BTreeSet::<usize>::new();
        for (_, block) in
            self.blocks.iter().filter(|(_, block)| !self.processes[block.process].is_dead)
        {
            let member = self.streams[block.stream].member;
            let processes = &self.groups[self.members[member].group].processes;
            for thread in
                block.threads.iter().filter(|thread| !thread.has_exited && thread.joins.is_none())
            {
                let (at, deed) = match thread.wait {
                    Some(Wait { fault, is_barrier, at, .. }) => {
                        match is_barrier {
                            true => {
                                in_barriers.insert(block.process);
                                absent.extend(fault.peer().and_then(|rank| processes.get(rank)));
                            }
                            false => {
                                awaited.push(fault.peer().and_then(|rank| processes.get(rank)))
                            }
                        }
                        let text = format!("{fault:#}{}", self.strays(member, fault, is_barrier));
                        (
                            Some(at),
                            if text.starts_with("waiting") {
                                format!("is {text}")
                            } else {
                                format!("is stuck: {text}")
                            },
                        )
                    }
                    None => {
                        is_polling = true;
                        (thread.polled_at, "is polling in a loop of its own".into())
                    }
                };
                let party = self.party(thread.view.agent, u64::MAX, at, deed);
                let key = (
                    block.process,
                    at.map(|at| (at.file(), at.line())),
                    thread.wait.map(|wait| wait.fault.peer()),
                );
                let (first, count) = waits.entry(key).or_insert((party.clone(), 0));
                (*first, *count) =
                    (std::cmp::min_by_key(first.clone(), party, |party| party.thread), *count + 1);
            }
        }
        let busy = BTreeSet::from_iter(waits.keys().map(|key| key.0));
        let mut parties = Vec::from_iter(waits.into_values().map(|(mut party, count)| {
            party.deed += &if count > 1 {
                format!(" (with {} more threads at that line)", count - 1)
            } else {
                String::new()
            };
            party
        }));
        parties.extend(
            (0..self.processes.len())
                .filter_map(|process| self.standing_host(process, busy.contains(&process))),
        );
        let is_barrier = !in_barriers.is_empty()
            && !is_polling
            && awaited.iter().all(|rank| rank.is_some_and(|rank| in_barriers.contains(rank)));
        let absent = Vec::from_iter(absent.difference(&in_barriers).copied());
        // A long list is cut short, so it starts with those who are missed and ends with those who are idle.
        parties.sort_by_key(|&Party { rank, thread, .. }| {
            (!absent.contains(&rank), thread.is_none(), in_barriers.contains(&rank), rank)
        });
        let (kind, subject) = match is_barrier {
            true if absent.is_empty() => (FindingKind::PartialBarrier, String::new()),
            true => (
                FindingKind::PartialBarrier,
                format!("{} did not come to one", name_ranks(&absent)),
            ),
            false if is_polling => (
                FindingKind::Deadlock,
                format!("nothing has moved for {:?} of simulated time", self.plan.config.timeout),
            ),
            false => {
                (FindingKind::Deadlock, "nothing is in the network, and no thread can go on".into())
            }
        };
        self.report(self.finding(kind, subject, parties));
    }

    /// Who has sent the signal that a wait wants from someone else.
    fn strays(&self, member: usize, wait: Fault, is_barrier: bool) -> String {
        let senders = match (&self.checker, wait.signal_wait(), wait.peer()) {
            (Some(checker), Some([index, ..]), Some(peer)) if !is_barrier => {
                let awaited = self.groups[self.members[member].group].processes.get(peer);
                let mut senders = checker.unheard_senders(member, index as usize);
                senders.retain(|sender| Some(sender) != awaited);
                senders
            }
            _ => Vec::new(),
        };
        match senders[..] {
            [] => String::new(),
            _ => format!("; it has come from {} instead", name_ranks(&senders)),
        }
    }

    /// What a host is doing, unless it only waits for a kernel whose threads are listed.
    fn standing_host(&self, process: usize, has_threads: bool) -> Option<Party> {
        let host = &self.processes[process];
        let ranks = |members: Vec<usize>| {
            name_ranks(&Vec::from_iter(members.iter().map(|&it| self.members[it].process)))
        };
        let (at, deed) = match host.host_wait {
            _ if host.is_dead => (None, "was killed".into()),
            _ if host.has_returned && has_threads => return None,
            _ if host.has_returned => (None, "has returned from its closure".into()),
            Some(HostWait::Launch) => return None,
            Some(HostWait::Operations) => {
                (host.called_from, "is waiting for its operations".into())
            }
            Some(HostWait::Collective(member)) => {
                let is_behind =
                    |&other: &usize| self.members[other].exchanges < self.members[member].exchanges;
                (
                    host.called_from,
                    format!(
                        "is waiting in a collective call for {}",
                        ranks(self.fellows(member).filter(is_behind).collect())
                    ),
                )
            }
            Some(HostWait::Shrink(member)) => {
                let first = self.fellows(member).start;
                let awaited = &self.members[member].awaited_in_shrink;
                let absent = awaited.iter().map(|rank| first + rank).collect();
                (host.called_from, format!("is waiting in `shrink` for {}", ranks(absent)))
            }
            None => (host.called_from, "is polling in a loop of its own".into()),
        };
        Some(self.party(Actor::host(process), u64::MAX, at, deed))
    }
}
