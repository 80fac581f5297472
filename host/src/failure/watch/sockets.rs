//! Heartbeats and news among ranks that are processes, and what their absence means.

use super::fence::Fence;
use super::inbox::Inbox;
use super::late_links::{LateLinks, Outcome};
use super::limits::SilenceLimits;
use super::neighbour::Neighbour;
use super::news::{Frame, News};
use super::reach::Reach;
use crate::bootstrap::Wire;
use gin_proxy::{Failure, FailureKind};
use rustix::event::{PollFd, PollFlags};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long a rank that leaves waits for its neighbours' hosts to acknowledge its goodbye.
const LINGER: Duration = Duration::from_secs(2);
/// How long the news of why a rank no longer listens may take, if anybody knows why.
const AWAIT_REASON: Duration = Duration::from_millis(500);

/// One rank's end of the failure detector. It has no thread or clock of its own.
pub struct Sockets {
    neighbours: Vec<Neighbour>,
    late: LateLinks,
    /// The ranks that have refused a connection, and when.
    vanished: BTreeMap<usize, Instant>,
    fence: Fence,
    reach: Reach,
    /// By rank.
    hosts: Vec<String>,
    /// By origin, the number of its latest news.
    seen: Vec<u64>,
    /// Whether there has been news since it was last worked out who is lost.
    has_news: bool,
    limits: SilenceLimits,
    last_turn: Instant,
    last_heartbeat: Instant,
}

impl Sockets {
    pub fn new(
        wires: Vec<(usize, Wire)>,
        late: LateLinks,
        hosts: Vec<String>,
        limits: SilenceLimits,
        now: Instant,
    ) -> Self {
        let neighbours = wires.into_iter().map(|(rank, wire)| Neighbour::new(rank, wire, now));
        Self {
            neighbours: neighbours.collect(),
            late,
            vanished: BTreeMap::new(),
            fence: Fence::default(),
            reach: Reach::new(hosts.len()),
            seen: vec![0; hosts.len()],
            hosts,
            has_news: false,
            limits,
            last_turn: now,
            last_heartbeat: now,
        }
    }

    /// What to poll between turns.
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let wires = self.neighbours.iter().flat_map(Neighbour::wires);
        wires.map(|wire| PollFd::new(wire, PollFlags::IN)).chain(self.late.pending())
    }

    /// Sends the news of this rank, which is `origin`.
    pub fn flood(&mut self, origin: usize, news: News) {
        self.seen[origin] += 1;
        self.pass_on(origin, &Frame::News { origin, number: self.seen[origin], news });
    }

    fn pass_on(&mut self, origin: usize, news: &Frame) {
        self.has_news = true;
        self.late.remember(origin, news);
        for neighbour in &mut self.neighbours {
            neighbour.post(news);
        }
    }

    /// Closes the connections once the neighbours have all that was sent. Closing sooner would reset
    /// those that have input unread, and a neighbour that thus lost the goodbye would report a death.
    pub fn close(&mut self) {
        let end = Instant::now() + LINGER;
        loop {
            self.neighbours.retain_mut(|neighbour| !neighbour.finish());
            if self.neighbours.is_empty() || Instant::now() >= end {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Passes on what has arrived, also to `inbox`, and tells of the ranks that are lost.
    pub fn take_turn(&mut self, inbox: &Inbox, now: Instant) {
        for (rank, outcome) in self.late.take(now) {
            match outcome {
                Outcome::Connected(wire) => self.add_wire(rank, wire, inbox, now),
                Outcome::Refused => _ = self.vanished.entry(rank).or_insert(now),
            }
        }
        // If this rank was stopped itself, its neighbours' silence meanwhile proves nothing.
        if now - std::mem::replace(&mut self.last_turn, now) > self.limits.cut_off / 2 {
            for neighbour in &mut self.neighbours {
                neighbour.excuse(now);
            }
            self.late.excuse(now);
        }
        for index in 0..self.neighbours.len() {
            for frame in self.neighbours[index].receive(now, self.limits) {
                self.hear(&frame, inbox);
            }
        }
        for index in (0..self.neighbours.len()).rev() {
            self.check_on(index, inbox, now);
        }
        if !inbox.health.aborted() {
            if std::mem::take(&mut self.has_news) {
                self.give_up_the_lost(inbox);
            }
            self.report_vanished(inbox, now);
            self.close_the_ring(inbox, now);
        }
        for failure in self.fence.take_ended() {
            self.tell(News::Fenced { rank: failure.rank }, inbox);
            inbox.enter(failure);
        }
        self.disconnect_the_silent(inbox);
        if now - self.last_heartbeat >= self.limits.heartbeat() {
            self.last_heartbeat = now;
            for neighbour in &mut self.neighbours {
                neighbour.post(&Frame::Heartbeat);
            }
        }
        self.neighbours.iter_mut().for_each(Neighbour::flush);
    }

    /// Sends this rank's news to all ranks, itself included.
    fn tell(&mut self, news: News, inbox: &Inbox) {
        self.flood(inbox.rank, news.clone());
        self.act_on(inbox.rank, &news, inbox);
    }

    fn hear(&mut self, frame: &Frame, inbox: &Inbox) {
        let &Frame::News { origin, number, ref news } = frame else { return };
        // Only this rank counts its own news.
        if origin == inbox.rank || self.seen.get(origin).is_none_or(|&seen| number <= seen) {
            return;
        }
        self.seen[origin] = number;
        // Passed on first: once it has been heard, this rank may give up and exit.
        self.pass_on(origin, frame);
        self.act_on(origin, news, inbox);
    }

    fn act_on(&mut self, origin: usize, news: &News, inbox: &Inbox) {
        match news {
            &News::Link { neighbour, is_heard } => {
                self.reach.note_link(origin, neighbour, is_heard)
            }
            &News::NewLink { neighbour } => self.reach.add_link(origin, neighbour),
            News::Silent(ranks) => self.enter_silent(ranks, inbox),
            News::Failure(failure) if self.fence.is_waiting_for(failure.rank) => return,
            &News::Failure(Failure { kind: FailureKind::Left, rank, .. }) => {
                self.reach.note_goodbye(rank);
            }
            _ => {}
        }
        inbox.hear(news.clone());
    }

    fn add_wire(&mut self, rank: usize, wire: Wire, inbox: &Inbox, now: Instant) {
        if let Some(neighbour) = self.neighbours.iter_mut().find(|each| each.rank == rank) {
            neighbour.add(wire);
        } else if rank < inbox.world && rank != inbox.rank {
            self.neighbours.push(Neighbour::unconfirmed(rank, wire, now));
            self.tell(News::NewLink { neighbour: rank }, inbox);
            if self.reach.is_missed_by(inbox.rank, rank) {
                self.tell(News::Link { neighbour: rank, is_heard: true }, inbox);
            }
        }
    }

    fn check_on(&mut self, index: usize, inbox: &Inbox, now: Instant) {
        let neighbour = &mut self.neighbours[index];
        let rank = neighbour.rank;
        if neighbour.has_hung_up(now, self.limits) {
            let is_unexpected = neighbour.owes_goodbye
                && !self.reach.has_left(rank)
                && !self.fence.is_waiting_for(rank);
            self.neighbours.swap_remove(index);
            let host = &self.hosts[rank];
            let text = format!("rank {rank} on {host} died, or exited with its communicator open");
            let failure = Failure::of(rank, FailureKind::Died, text);
            // A rank that has been given up sees its neighbours hang up, which is not their failure.
            if is_unexpected && !inbox.health.aborted() && inbox.enter(failure.clone()) {
                self.flood(inbox.rank, News::Failure(failure));
            }
            return;
        }
        let is_heard = neighbour.is_heard(now, self.limits);
        if std::mem::replace(&mut neighbour.is_missed, !is_heard) == is_heard {
            self.tell(News::Link { neighbour: rank, is_heard }, inbox);
        }
    }

    /// Why `rank` is out of the job, if it is. A failed request says nothing of the watch's links.
    fn fate(&self, rank: usize, inbox: &Inbox) -> Option<FailureKind> {
        if self.reach.has_left(rank) || self.vanished.contains_key(&rank) {
            Some(FailureKind::Left)
        } else if self.fence.is_waiting_for(rank) {
            Some(FailureKind::Silent)
        } else {
            Some(inbox.departure(rank)?.kind)
        }
    }

    /// Every rank works this out for itself. Those next to the lost also say so, to reach them too.
    fn give_up_the_lost(&mut self, inbox: &Inbox) {
        let lost = self.reach.lost_to(inbox.rank, |rank| self.fate(rank, inbox));
        if self.neighbours.iter().any(|neighbour| lost.contains(&neighbour.rank)) {
            self.flood(inbox.rank, News::Silent(lost.clone()));
        }
        self.enter_silent(&lost, inbox);
    }

    fn enter_silent(&mut self, ranks: &[usize], inbox: &Inbox) {
        // A rank that has been given up itself has no say over the others' processes.
        let may_kill = !ranks.contains(&inbox.rank) && !inbox.health.aborted();
        for &rank in ranks {
            if rank >= inbox.world || self.fate(rank, inbox).is_some() {
                continue;
            }
            let is_missed = self.reach.is_missed(rank);
            let why = if is_missed {
                "has stopped answering"
            } else {
                "was heard only through ranks that are lost"
            };
            let text =
                format!("rank {rank} on {} {why}, so it is frozen or cut off", self.hosts[rank]);
            let failure = Failure::of(rank, FailureKind::Silent, text);
            match inbox.process_that_maps_our_memory(rank) {
                Some(process) if is_missed && may_kill => self.fence.kill(process, failure),
                _ => _ = inbox.enter(failure),
            }
        }
    }

    /// Drops the neighbours that have been given up, which have all been sent the news. One whose host
    /// still answers is kept until that host has the news, since then it aborts as soon as it wakes.
    fn disconnect_the_silent(&mut self, inbox: &Inbox) {
        for index in (0..self.neighbours.len()).rev() {
            let neighbour = &self.neighbours[index];
            let rank = neighbour.rank;
            if inbox.health.gone(rank).is_none_or(|gone| gone.kind != FailureKind::Silent) {
                continue;
            }
            if !neighbour.host_answers_within(self.limits.cut_off / 2) {
                self.neighbours.swap_remove(index);
            } else if neighbour.has_received_all() {
                self.neighbours.swap_remove(index);
                self.tell(News::Fenced { rank }, inbox);
            }
        }
    }

    /// Connects to the next rank that is still there, unless that is a neighbour already.
    fn close_the_ring(&mut self, inbox: &Inbox, now: Instant) {
        let mut later = (inbox.rank + 1..inbox.world).chain(0..inbox.rank);
        let Some(next) = later.find(|&rank| self.fate(rank, inbox).is_none()) else { return };
        if self.neighbours.iter().all(|neighbour| neighbour.rank != next)
            && self.late.reach(next, now) >= self.limits.frozen
            && !self.reach.is_missed_by(inbox.rank, next)
        {
            // It is given up only if no other route reaches it either.
            self.tell(News::NewLink { neighbour: next }, inbox);
            self.tell(News::Link { neighbour: next, is_heard: false }, inbox);
        }
    }

    /// A rank that went together with all its neighbours has left nobody to say how.
    fn report_vanished(&mut self, inbox: &Inbox, now: Instant) {
        for (rank, since) in std::mem::take(&mut self.vanished) {
            if now - since < AWAIT_REASON {
                self.vanished.insert(rank, since);
            } else if self.fate(rank, inbox).is_none() {
                let text = format!("rank {rank} has dropped its communicator or exited");
                self.tell(News::Failure(Failure::of(rank, FailureKind::Left, text)), inbox);
            }
        }
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
