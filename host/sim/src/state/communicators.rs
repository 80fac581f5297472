//! Communicators as the simulator keeps them: their members, and the gossip that passes between those.

use crate::injection::InjectedFaultKind;
use crate::memory::allocate;
use crate::race::VectorClock;
use crate::state::{Event, State};
use gin_base::error::Result;
use gin_device::abi::{SignalLayout, WindowId};
use gin_host::internals::{FailureHandler, Gossip};
use gin_proxy::{Allocation, Board, Failure, FailureKind, Health};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Gossip takes longer than any request that is not being retried.
pub const GOSSIP_NS: u64 = 1_000_000;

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
    pub clock: VectorClock,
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
    /// If `shrink` makes it: the old ranks of the members that have come to connect.
    pub arrived: BTreeSet<usize>,
}

/// One rank of a communicator.
pub struct Member {
    pub group: usize,
    pub rank: usize,
    pub process: usize,
    pub health: Arc<Health>,
    pub failures: Arc<FailureHandler>,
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
    /// While it is in `shrink`, the ranks that it waits for.
    pub awaited_in_shrink: Vec<usize>,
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
            arrived: BTreeSet::new(),
            processes,
        };
        for (rank, &process) in group.processes.iter().enumerate() {
            let health = Arc::new(Health::on_clock(self.agenda.clock.clone()));
            self.processes[process].members.push(first_member + rank);
            self.members.push(Member {
                group: self.groups.len(),
                rank,
                process,
                failures: Arc::new(FailureHandler::new(rank, world, health.clone())),
                health,
                board: None,
                has_left: false,
                windows: BTreeMap::new(),
                sockets: BTreeMap::new(),
                tickets: BTreeMap::new(),
                woken: BTreeSet::new(),
                exchanges: 0,
                awaited_in_shrink: Vec::new(),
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

    /// Whether the others can still hear from a member.
    fn can_speak(&self, member: usize) -> bool {
        let Member { process, has_left, .. } = self.members[member];
        !self.has_ended && !has_left && !self.processes[process].is_dead
    }

    /// Sends a member's gossip to the other members of its communicator.
    pub fn broadcast(&mut self, member: usize, gossip: &Gossip) {
        if !self.can_speak(member) {
            return;
        }
        let origin = self.members[member].rank;
        for to in self.fellows(member).filter(|&other| other != member) {
            self.agenda.after(GOSSIP_NS, Event::Gossip(to, Box::new((origin, gossip.clone()))));
        }
        self.touch(self.members[member].process);
    }

    /// Broadcasts what a member's failure handler has to say.
    pub fn poll_handler(&mut self, member: usize) {
        if self.can_speak(member) {
            let handler = self.members[member].failures.clone();
            handler.poll(&mut |gossip| self.broadcast(member, gossip));
        }
    }

    /// Polls the failure handler of each of a process's communicators.
    pub fn poll_handlers(&mut self, process: usize) {
        for index in 0..self.processes[process].members.len() {
            self.poll_handler(self.processes[process].members[index]);
        }
    }

    /// Gives a member the gossip of rank `origin`.
    pub fn deliver_gossip(&mut self, member: usize, origin: usize, gossip: Gossip) {
        self.members[member].failures.on_gossip(origin, gossip);
        self.make_progress();
        self.touch(self.members[member].process);
    }

    pub fn strike(&mut self, blow: InjectedFaultKind, victim: usize) {
        self.has_struck = true;
        if blow == InjectedFaultKind::DropClearToSend {
            (self.processes[victim].drops_clear_to_send, self.reports_hangs) = (true, false);
            return;
        }
        if let Some(checker) = &mut self.checker {
            checker.let_off(victim);
        }
        if blow == InjectedFaultKind::FailNic {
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
            self.broadcast(member, &Gossip::Failure(death));
        }
        self.processes[victim].is_dead = true;
        self.wake(victim, |_| true); // Their turns are skipped, and their alarms gone.
    }
}
