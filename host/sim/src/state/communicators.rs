//! The simulator's side of each communicator: who is in it, and the memory that its members share.
//!
//! Real ranks learn of each other's memory by exchanging keys. Simulated ones look it up here.

use crate::memory::allocate;
use crate::race::VectorClock;
use crate::settings::RunSettings;
use gin_base::error::Result;
use gin_device::abi::{SignalLayout, WindowId};
use gin_host::internals::FailureHandler;
use gin_proxy::{Allocation, ControlBlock, Health};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// Every rank's copy of some memory, by rank.
pub type Region = Arc<[Arc<Allocation>]>;

/// A window that a member has registered.
pub struct Window {
    pub id: WindowId,
    /// By rank, the bytes of each copy.
    pub lens: Arc<[u64]>,
    pub region: Region,
}

/// One allgather behind a collective call on the host, from when its first member enters until its last leaves.
#[derive(Default)]
pub struct Exchange {
    /// By rank, if the exchange skips the wire.
    pub messages: BTreeMap<usize, Vec<u8>>,
    /// All that the hosts knew when they entered.
    pub clock: VectorClock,
    /// How many members have left.
    pub finished: usize,
}

/// What the members of one communicator have in common.
pub struct SharedState {
    /// Its members' numbers are consecutive, in rank order.
    first_member: usize,
    /// By rank.
    pub processes: Arc<[usize]>,
    pub layout: SignalLayout,
    /// The tables of signal words that the proxies add to.
    pub signals: Region,
    /// The tables that direct peers add to. It is empty if the run has no direct path.
    pub direct_signals: Region,
    /// The memory of the real allgather. It is empty if the run does not use that.
    pub mailboxes: Region,
    /// By rank, the copies of the window that is being registered.
    pub offered_copies: BTreeMap<usize, Arc<Allocation>>,
    /// Those under way, by number.
    pub exchanges: BTreeMap<u64, Exchange>,
    /// If `shrink` makes this communicator, the old ranks of the members that have come to connect.
    pub arrived: BTreeSet<usize>,
}

/// One rank of one communicator.
pub struct Member {
    communicator: usize,
    pub rank: usize,
    pub process: usize,
    pub health: Arc<Health>,
    pub failures: Arc<FailureHandler>,
    /// Its rings, from when it has connected until it is dropped.
    pub control_block: Option<Arc<ControlBlock>>,
    /// Whether it has said goodbye to the others.
    pub has_left: bool,
    /// By slot.
    pub windows: BTreeMap<usize, Window>,
    /// By context, how many ring tickets its kernels have taken.
    pub tickets_taken: BTreeMap<u32, u64>,
    /// How many exchanges it has begun.
    pub exchanges_begun: u64,
    /// While it is in `shrink`, the ranks that it waits for.
    pub awaited_in_shrink: Vec<usize>,
}

/// All the communicators of a run. The first has every process, and each `shrink` adds another.
pub struct Communicators {
    shared: Vec<SharedState>,
    members: Vec<Member>,
    /// By process, the numbers of its members.
    members_by_process: Vec<Vec<usize>>,
}

impl Communicators {
    pub fn new(processes: usize) -> Self {
        Self {
            shared: Vec::new(),
            members: Vec::new(),
            members_by_process: vec![Vec::new(); processes],
        }
    }

    /// Adds a communicator of those processes, and returns the number of its first member.
    pub fn add(
        &mut self,
        processes: Vec<usize>,
        settings: &RunSettings,
        clock: Arc<AtomicU64>,
    ) -> Result<usize> {
        let ranks = processes.len();
        let first_member = self.members.len();
        // One word for each sender will do, since nothing here runs at the same time.
        let layout = SignalLayout::of_communicator(settings.config.signals, ranks, 1);
        let region_if = |is_used: bool, bytes: u64| -> Result<Region> {
            let copies = if is_used { ranks } else { 0 };
            (0..copies).map(|_| allocate(bytes).map(Arc::new)).collect()
        };
        let shared = SharedState {
            first_member,
            processes: processes.into(),
            layout,
            signals: region_if(true, layout.bytes() as u64)?,
            direct_signals: region_if(settings.nodes().has_direct_path, layout.cells() as u64 * 8)?,
            mailboxes: region_if(settings.uses_real_allgather(), gin_proxy::mailbox_bytes(ranks))?,
            offered_copies: BTreeMap::new(),
            exchanges: BTreeMap::new(),
            arrived: BTreeSet::new(),
        };
        for (rank, &process) in shared.processes.iter().enumerate() {
            let health = Arc::new(Health::on_clock(clock.clone()));
            self.members_by_process[process].push(first_member + rank);
            self.members.push(Member {
                communicator: self.shared.len(),
                rank,
                process,
                failures: Arc::new(FailureHandler::new(rank, ranks, health.clone())),
                health,
                control_block: None,
                has_left: false,
                windows: BTreeMap::new(),
                tickets_taken: BTreeMap::new(),
                exchanges_begun: 0,
                awaited_in_shrink: Vec::new(),
            });
        }
        self.shared.push(shared);
        Ok(first_member)
    }

    pub fn member(&self, member: usize) -> &Member {
        &self.members[member]
    }

    pub fn member_mut(&mut self, member: usize) -> &mut Member {
        &mut self.members[member]
    }

    /// What `member` shares with the rest of its communicator.
    pub fn shared(&self, member: usize) -> &SharedState {
        &self.shared[self.members[member].communicator]
    }

    pub fn shared_mut(&mut self, member: usize) -> &mut SharedState {
        &mut self.shared[self.members[member].communicator]
    }

    /// The process that has `rank` in the communicator of `member`.
    pub fn process_of_rank(&self, member: usize, rank: usize) -> usize {
        self.shared(member).processes[rank]
    }

    /// All the members of the communicator of `member`, in rank order.
    pub fn members_with(&self, member: usize) -> Range<usize> {
        let SharedState { first_member, processes, .. } = self.shared(member);
        *first_member..first_member + processes.len()
    }

    /// The members that live in a process, oldest first.
    pub fn members_in(&self, process: usize) -> &[usize] {
        &self.members_by_process[process]
    }
}
