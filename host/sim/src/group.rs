//! Communicators as the simulator keeps them: their members, and the news that passes between those.

use crate::memory::allocate;
use crate::mishap::Blow;
use crate::race::Clock;
use crate::state::{Event, State};
use gin_base::error::Result;
use gin_device::abi::{SignalLayout, WindowId};
use gin_host::internals::{Herald, News};
use gin_proxy::{Allocation, Board, Failure, FailureKind, Health};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// News takes longer than any request that is not being retried.
const NEWS_NS: u64 = 1_000_000;

/// Every rank's copy of some memory.
pub type Region = Arc<[Arc<Allocation>]>;

pub struct Window {
    pub id: WindowId,
    pub lens: Arc<[u64]>,
    pub region: Region,
}

/// One exchange behind a collective call on the host.
#[derive(Default)]
pub struct Exchange {
    /// By rank, if the exchange skips the network.
    pub messages: BTreeMap<usize, Vec<u8>>,
    pub clock: Clock,
    pub finished: usize,
}

/// A communicator. Its members' numbers are consecutive.
pub struct Group {
    pub first_member: usize,
    /// By rank.
    pub processes: Vec<usize>,
    pub layout: SignalLayout,
    pub signals: Region,
    pub direct_signals: Region,
    pub mailboxes: Region,
    /// The copies of the window that is being made, by rank.
    pub offers: BTreeMap<usize, Arc<Allocation>>,
    /// By number.
    pub exchanges: BTreeMap<u64, Exchange>,
    /// The ranks that are in `shrink`.
    pub volunteers: BTreeSet<usize>,
}

/// One rank of a communicator.
pub struct Member {
    pub group: usize,
    pub rank: usize,
    pub process: usize,
    pub health: Arc<Health>,
    pub herald: Herald,
    /// From when it has connected until it is dropped.
    pub board: Option<Arc<Board>>,
    pub has_left: bool,
    /// By slot.
    pub windows: BTreeMap<usize, Window>,
    /// By context, once that has an engine.
    pub sockets: BTreeMap<u32, usize>,
    /// By context, the tickets that have been taken.
    pub tickets: BTreeMap<u32, u64>,
    /// The contexts whose engines have a turn coming.
    pub woken: BTreeSet<u32>,
    /// How many it has begun.
    pub exchanges: u64,
    /// Its number in the communicator that `shrink` has made.
    pub successor: Option<usize>,
}

impl State {
    /// Returns the number of its first member. Each of them then connects by itself.
    pub fn found_group(&mut self, processes: Vec<usize>) -> Result<usize> {
        let world = processes.len();
        let first_member = self.members.len();
        // One word a sender will do, since nothing here runs at the same time.
        let layout = SignalLayout::of_communicator(self.plan.config.signals, world, 1);
        let region = |is_used: bool, bytes: u64| -> Result<Region> {
            (0..if is_used { world } else { 0 }).map(|_| allocate(bytes).map(Arc::new)).collect()
        };
        let group = Group {
            first_member,
            layout,
            signals: region(true, layout.bytes() as u64)?,
            direct_signals: region(self.plan.is_direct(0, 0), layout.cells() as u64 * 8)?,
            mailboxes: region(self.plan.wires_collectives(), gin_proxy::mailbox_bytes(world))?,
            offers: BTreeMap::new(),
            exchanges: BTreeMap::new(),
            volunteers: BTreeSet::new(),
            processes,
        };
        for (rank, &process) in group.processes.iter().enumerate() {
            let health = Arc::new(Health::on_clock(self.agenda.clock.clone()));
            self.processes[process].members.push(first_member + rank);
            self.members.push(Member {
                group: self.groups.len(),
                rank,
                process,
                herald: Herald::new(rank, world, health.clone()),
                health,
                board: None,
                has_left: false,
                windows: BTreeMap::new(),
                sockets: BTreeMap::new(),
                tickets: BTreeMap::new(),
                woken: BTreeSet::new(),
                exchanges: 0,
                successor: None,
            });
        }
        self.groups.push(group);
        Ok(first_member)
    }

    pub fn group_of(&mut self, member: usize) -> &mut Group {
        &mut self.groups[self.members[member].group]
    }

    /// The members of this one's communicator, in rank order.
    pub fn fellows(&self, member: usize) -> std::ops::Range<usize> {
        let Group { first_member, ref processes, .. } = self.groups[self.members[member].group];
        first_member..first_member + processes.len()
    }

    pub fn wake_engine(&mut self, member: usize, context: u32, delay: u64) {
        if self.members[member].woken.insert(context) {
            let delay = delay + self.turn_delay(self.members[member].process, None);
            self.agenda.after(delay, Event::Engine(member, context));
        }
    }

    fn flood(&mut self, member: usize, news: &News) {
        for other in self.fellows(member).filter(|&other| other != member) {
            self.agenda.after(NEWS_NS, Event::News(other, Box::new(news.clone())));
        }
    }

    /// Has a member's herald speak, unless it never will again.
    pub fn announce(
        &mut self,
        member: usize,
        speak: impl FnOnce(&mut Herald, &mut dyn FnMut(&News)),
    ) {
        let Member { process, has_left, ref mut herald, .. } = self.members[member];
        if self.has_ended || has_left || self.processes[process].is_dead {
            return;
        }
        let mut said = Vec::new();
        speak(herald, &mut |news| said.push(news.clone()));
        for news in said.iter() {
            self.flood(member, news);
        }
        if !said.is_empty() {
            self.touch(process);
        }
    }

    /// Tells what has gone wrong in a process since the last time.
    pub fn look_around(&mut self, process: usize) {
        for index in 0..self.processes[process].members.len() {
            self.announce(self.processes[process].members[index], Herald::look_around);
        }
    }

    pub fn hear(&mut self, member: usize, news: News) {
        self.members[member].herald.hear(news);
        self.make_progress();
        self.touch(self.members[member].process);
    }

    pub fn strike(&mut self, blow: Blow, victim: usize) {
        self.has_struck = true;
        if blow == Blow::DropClearToSend {
            (self.processes[victim].drops_clear_to_send, self.reports_hangs) = (true, false);
            return;
        }
        if let Some(checker) = &mut self.checker {
            checker.let_off(victim);
        }
        if blow == Blow::FailNic {
            self.processes[victim].has_lost_nic = true;
            return;
        }
        for member in self.processes[victim].members.clone() {
            let rank = self.members[member].rank;
            let death = Failure::of(
                rank,
                FailureKind::Died,
                format_args!("rank {rank} was killed by the simulator"),
            );
            self.announce(member, |_, flood| flood(&News::Failure(death)));
        }
        self.processes[victim].is_dead = true;
        self.wake(victim, |_| true); // Their turns are skipped, and their alarms gone.
    }
}
