//! Works out each job's verdict from its ranks' reports: the first cause, or whom the waits lead to.

use super::report::{CommunicatorState, ErrorEntry, Report, Verdict};
use super::time::Time;
use gin_base::rank_names::name_ranks;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Merges the reports, and gives each job its verdict.
pub fn conclude(reports: impl IntoIterator<Item = Report>) -> Report {
    let mut report = Report::merge(reports);
    let jobs = report.communicators.chunk_by(|a, b| a.job == b.job);
    report.verdicts = jobs.map(|states| Job { states, errors: &report.errors }.verdict()).collect();
    report
}

/// The reports of one communicator.
struct Job<'a> {
    /// There is at least one, and they are in the order of their ranks.
    states: &'a [CommunicatorState],
    /// The errors of all jobs, not only of this one.
    errors: &'a [ErrorEntry],
}

/// Something that went wrong, which may be the first cause.
struct Event<'a> {
    time: Time,
    culprit: usize,
    message: &'a str,
    /// Whether it is a timeout. That is only a symptom, and the cause is whoever was waited for.
    timed_out: bool,
    /// Whether the rank can carry on after it, as after a failed launch.
    recoverable: bool,
}

/// For each rank that waits, the ranks that it waits for.
type WaitGraph = BTreeMap<usize, BTreeSet<usize>>;

impl Job<'_> {
    fn verdict(&self) -> Verdict {
        let since = self.oldest_wait();
        let first = self.events().filter(|event| !event.recoverable || Some(event.time) >= since);
        let first = first.min_by_key(|event| event.time);
        let graph = self.wait_graph(since);
        if let Some(event) = first.filter(|event| !event.timed_out || graph.is_empty()) {
            let message = format!("the earliest cause, at {}: {}", event.time, event.message);
            return self.make_verdict("cause", vec![event.culprit], message);
        }
        if graph.is_empty() {
            let message = "nothing has failed or waited long".into();
            return self.make_verdict("healthy", Vec::new(), message);
        }
        if let Some(verdict) = self.awaited(&graph).or_else(|| self.cycle(&graph)) {
            return verdict;
        }
        let ranks = Vec::from_iter(graph.into_keys());
        let message = format!("the long waits of {} name no other rank", name_ranks(&ranks));
        self.make_verdict("waiting", ranks, message)
    }

    fn make_verdict(&self, kind: &'static str, ranks: Vec<usize>, message: String) -> Verdict {
        Verdict { job: self.states[0].job.clone(), kind, ranks, message }
    }

    /// When the oldest wait that is still going on began. Launches that failed before are history.
    fn oldest_wait(&self) -> Option<Time> {
        let starts = self.states.iter().flat_map(|state| {
            state
                .waits
                .iter()
                .map(|wait| state.time.earlier_by(Duration::from_millis(wait.waited_ms)))
        });
        starts.min()
    }

    /// The failed requests, failed launches and failures that the ranks report.
    fn events(&self) -> impl Iterator<Item = Event<'_>> {
        let errors = self.errors.iter();
        let errors = errors
            .filter(|error| !error.survived && error.job.as_ref() == Some(&self.states[0].job));
        let errors = errors.map(|error| Event {
            time: error.time,
            culprit: error.peer,
            message: &error.message,
            timed_out: false,
            recoverable: false,
        });
        let faults = self.states.iter().flat_map(|state| &state.last_fault).map(|fault| Event {
            time: fault.time,
            culprit: fault.culprit,
            message: &fault.message,
            timed_out: fault.timed_out,
            recoverable: true,
        });
        // Leaving is no failure. If somebody waits for that rank, the waits show it.
        let failures = self.states.iter().flat_map(|state| &state.failures);
        let failures = failures.filter(|failure| failure.kind != "left").map(|failure| Event {
            time: failure.time,
            culprit: failure.culprit,
            message: &failure.message,
            timed_out: failure.kind == "timed_out",
            recoverable: matches!(&*failure.kind, "timed_out" | "faulted"),
        });
        // Of several events with the same time, the first is chosen. So a rank's own account comes first.
        errors.chain(faults).chain(failures)
    }

    /// Who waits for whom. A wait that has timed out after `since` counts as still going on.
    fn wait_graph(&self, since: Option<Time>) -> WaitGraph {
        let mut graph = WaitGraph::new();
        for state in self.states {
            let timeout = state
                .last_fault
                .iter()
                .filter(|fault| fault.timed_out && Some(fault.time) >= since);
            let waits = state.waits.iter().map(|wait| &wait.waiting_for);
            for awaited in waits.chain(timeout.map(|fault| &fault.waiting_for)) {
                let others = awaited.iter().filter(|&&rank| rank != state.rank);
                graph.entry(state.rank).or_default().extend(others);
            }
        }
        graph
    }

    /// Follows the waits to their ends: of the ranks that wait for no other, those that the most ranks
    /// wait for.
    fn awaited(&self, graph: &WaitGraph) -> Option<Verdict> {
        let mut waiters = BTreeMap::<usize, Vec<usize>>::new();
        for (&rank, awaited) in graph {
            for &other in awaited {
                waiters.entry(other).or_default().push(rank);
            }
        }
        let ends =
            waiters.iter().filter(|(rank, _)| graph.get(rank).is_none_or(BTreeSet::is_empty));
        let most = ends.clone().map(|(_, waiters)| waiters.len()).max()?;
        let ends = Vec::from_iter(ends.filter(|end| end.1.len() == most).map(|end| *end.0));

        let mut held_up = BTreeSet::new();
        let mut unvisited = ends.clone();
        while let Some(rank) = unvisited.pop() {
            for &waiter in waiters.get(&rank).into_iter().flatten() {
                if held_up.insert(waiter) {
                    unvisited.push(waiter);
                }
            }
        }
        let mut ranks_by_state = BTreeMap::<_, Vec<_>>::new();
        for &rank in &ends {
            let reported = self.states.binary_search_by_key(&rank, |state| state.rank).is_ok();
            let what = match (reported, graph.contains_key(&rank)) {
                (false, _) => "no report (dead, stopped, gone or on another node)",
                (true, false) => "no wait (busy, stuck in its own code, or never sent it)",
                (true, true) => "a wait that names no other rank",
            };
            ranks_by_state.entry(what).or_default().push(rank);
        }
        let mut message = format!(
            "the waits of {} lead to {}",
            name_ranks(&Vec::from_iter(held_up)),
            name_ranks(&ends)
        );
        for (what, ranks) in &ranks_by_state {
            let verb = if ranks.len() == 1 { "has" } else { "have" };
            message += &format!("; {} {verb} {what}", name_ranks(ranks));
        }
        Some(self.make_verdict("awaited", ends, message))
    }

    /// Finds ranks that wait for each other in a cycle.
    fn cycle(&self, graph: &WaitGraph) -> Option<Verdict> {
        let mut rank = *graph.iter().find(|(_, awaited)| !awaited.is_empty())?.0;
        let mut path = Vec::new();
        let mut seen = BTreeSet::new();
        while seen.insert(rank) {
            path.push(rank);
            rank = *graph.get(&rank)?.first()?;
        }
        let cycle = Vec::from_iter(path.into_iter().skip_while(|&earlier| earlier != rank));
        let others = cycle[1..].iter().chain([&rank]).map(|rank| format!("rank {rank}"));
        let others = Vec::from_iter(others).join(", which waits for ");
        let message = format!(
            "rank {rank} waits for {others}: a deadlock, unless a link between them has just failed"
        );
        Some(self.make_verdict("cycle", cycle, message))
    }
}

#[cfg(test)]
mod tests;
