//! The memory that a communicator's kernels share with each other, the proxy and the host.

use crate::runtime::released_handles::ReleasedHandles;
use crate::runtime::slots::SlotMemory;
use bytemuck::Pod;
use gin_base::backend::Device;
use gin_base::config::Config;
use gin_base::error::{Result, fail};
use gin_base::report::RingState;
use gin_device::abi::{
    Baseline, CounterState, InboxView, LaunchView, Mirror, RingCursor, SignalLayout, TeamView,
    WAIT_RECORDS, WaitRecord,
};
use gin_proxy::{Allocation, ControlBlock, ControlBlockLayout, Memory};
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The number of *halt words*, by which a failed host operation cancels the later ones. One is for
/// graphs, and each stream has one of the rest.
pub const HALT_WORDS: usize = 1 << 14;

/// The inputs of a `SharedMemory` that set-up has agreed with the other ranks.
pub struct Wiring {
    /// This rank.
    pub rank: usize,
    /// The shape of every rank's signal tables.
    pub layout: SignalLayout,
    /// The table of the signals that arrive through a proxy.
    pub signals: Arc<Allocation>,
    /// By rank, the table of direct signals of each direct peer. This rank is one if any is.
    pub direct_signals: Vec<Option<Arc<Allocation>>>,
    /// The ranks of this rank's node, and of its rail.
    pub teams: [Vec<u32>; 2],
}

/// The allocations that a communicator's [`LaunchView`]s point to.
pub struct SharedMemory {
    /// The rings and the other words in host memory that kernels share with the proxy.
    pub control_block: Arc<ControlBlock>,
    /// What set-up has agreed with the other ranks.
    pub wiring: Wiring,
    /// `HALT_WORDS` words, one of which a failed host operation sets.
    pub halted: Allocation,
    /// The view of launch slot 0, from which the others are made.
    view: ViewTemplate,
    /// The deadline of the waits of kernels that are launched from now on.
    pub timeout_ns: AtomicU64,
    cursors: Allocation,
    /// The launch states and fault records of all launch slots.
    pub slots: Arc<SlotMemory>,
    released_handles: Mutex<ReleasedHandles>,
    waits: Allocation,
    baselines: Allocation,
    /// Only kernels use these.
    _tables: [Allocation; 6],
}

/// A `LaunchView` that can be sent between threads.
struct ViewTemplate(LaunchView);

// SAFETY: the host never follows its pointers.
unsafe impl Send for ViewTemplate {}
// SAFETY: the host never follows its pointers.
unsafe impl Sync for ViewTemplate {}

/// Allocates device memory that holds `values`.
pub fn table<T: Pod>(device: &dyn Device, values: &[T]) -> Result<Allocation> {
    let table = device.allocate(size_of_val(values) as u64, Memory::Device, false)?;
    device.write(&table, 0, bytemuck::cast_slice(values))?;
    Ok(table)
}

impl SharedMemory {
    /// Allocates and initialises all of it on `device`.
    pub fn new(device: &dyn Device, config: &Config, wiring: Wiring) -> Result<Self> {
        let Wiring { rank, layout, .. } = wiring;
        let block_layout = ControlBlockLayout {
            world: layout.senders as usize,
            contexts: config.contexts + 1, // The last is the host's.
            counters: layout.signals as usize,
            ring_shift: config.ring_depth.ilog2(),
        };
        let private = |bytes: usize, memory| device.allocate(bytes as u64, memory, false);
        let control_block = ControlBlock::new(
            Arc::new(private(block_layout.bytes() as usize, Memory::Host)?),
            block_layout,
        );
        let cursors = private(block_layout.contexts * size_of::<RingCursor>(), Memory::Device)?;
        let launch_slots = SlotMemory::new(device)?;
        let waits = private(WAIT_RECORDS * size_of::<WaitRecord>(), Memory::Host)?;
        let baselines = private(
            layout.baseline(layout.signals as usize, 0) * size_of::<Baseline>(),
            Memory::Device,
        )?;
        let address = |table: &Option<Arc<Allocation>>| {
            table.as_ref().map_or(0, |table| table.kernel_address())
        };
        let direct: Vec<_> = wiring.direct_signals.iter().map(address).collect();
        let tables = [
            private(size_of::<Mirror>(), Memory::Device)?,
            private(8, Memory::Device)?,
            private(block_layout.counters * size_of::<CounterState>(), Memory::Device)?,
            table(device, &direct)?,
            table(device, &wiring.teams[0])?,
            table(device, &wiring.teams[1])?,
        ];
        let [alarm_mirror, wait_turn, counters, peer_signals, node, rail] =
            tables.each_ref().map(Allocation::kernel_address);
        let team = |address: u64, ranks: &[u32]| TeamView {
            ranks: address as _,
            size: ranks.len() as u32,
            rank: ranks.partition_point(|&member| (member as usize) < rank) as u32,
        };
        let start = control_block.kernel_address();
        let view = LaunchView {
            alarm: (start + block_layout.alarm()) as _,
            alarm_mirror: alarm_mirror as _,
            peer_states: (start + block_layout.peer_state(0)) as _,
            waits: waits.kernel_address() as _,
            wait_turn: wait_turn as _,
            slots: start as _,
            ports: (start + block_layout.port(0)) as _,
            cursors: cursors.kernel_address() as _,
            peer_completed: (start + block_layout.peer_completed(0, 0)) as _,
            signals: wiring.signals.kernel_address() as _,
            direct_signals: direct[rank] as _,
            peer_signals: peer_signals as _,
            baselines: baselines.kernel_address() as _,
            counter_ports: (start + block_layout.counter(0)) as _,
            counters: counters as _,
            inbox: device.inbox().map_or(InboxView::NONE, |inbox| inbox.view()),
            node: team(node, &wiring.teams[0]),
            rail: team(rail, &wiring.teams[1]),
            state: launch_slots.state_address(0) as _,
            record: launch_slots.record_address(0) as _,
            release_word: std::ptr::null(),
            timeout_ns: config.timeout.as_nanos() as u64,
            layout,
            rank: rank as u32,
            contexts: config.contexts as u32,
            direct_peers: wiring.direct_signals.iter().flatten().count() as u32,
            ring_shift: block_layout.ring_shift,
            resident: 0,
            uses_inbox: 0,
        };
        let shared = Self {
            control_block: Arc::new(control_block),
            wiring,
            halted: private(4 * HALT_WORDS, Memory::Device)?,
            timeout_ns: AtomicU64::new(view.timeout_ns),
            view: ViewTemplate(view),
            cursors,
            slots: Arc::new(launch_slots),
            released_handles: Mutex::default(),
            waits,
            baselines,
            _tables: tables,
        };
        for context in 0..block_layout.contexts {
            shared.restart_cursor(device, context, config.first_ticket)?;
        }
        Ok(shared)
    }

    /// The view for a kernel in `slot`. `resident` says whether all its blocks run together.
    pub fn view(&self, slot: usize, resident: bool, uses_inbox: bool) -> LaunchView {
        LaunchView {
            state: self.slots.state_address(slot) as _,
            record: self.slots.record_address(slot) as _,
            timeout_ns: self.timeout_ns.load(Relaxed),
            resident: resident.into(),
            uses_inbox: uses_inbox.into(),
            ..self.view.0
        }
    }

    /// What remains of the device handles that have been released.
    pub fn released_handles(&self) -> MutexGuard<'_, ReleasedHandles> {
        self.released_handles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Clears a halt word, so that the host operations which check it run again.
    pub fn clear_halt(&self, device: &dyn Device, word: usize) -> Result<()> {
        device.write(&self.halted, 4 * word as u64, &[0; 4])
    }

    /// Whether this rank's kernels reach `peer` with their own loads and stores.
    pub fn is_direct(&self, peer: usize) -> bool {
        self.wiring.direct_signals[peer].is_some()
    }

    /// Whether every rank is a direct peer.
    pub fn all_direct(&self) -> bool {
        self.view.0.direct_peers == self.wiring.layout.senders
    }

    /// Sets a ring's cursor to that of an empty ring whose next ticket is `ticket`.
    fn restart_cursor(&self, device: &dyn Device, context: usize, ticket: u64) -> Result<()> {
        let mut cursor = [0u64; size_of::<RingCursor>() / 8];
        cursor[offset_of!(RingCursor, tail) / 8] = ticket;
        cursor[offset_of!(RingCursor, credit.copy) / 8] = ticket;
        cursor[offset_of!(RingCursor, completed.copy) / 8] = ticket << 1;
        device.write(
            &self.cursors,
            (context * size_of::<RingCursor>()) as u64,
            bytemuck::bytes_of(&cursor),
        )
    }

    /// Clears a poisoned ring's cursor, and returns the ticket from which it carries on.
    pub fn recover_cursor(&self, device: &dyn Device, context: usize) -> Result<u64> {
        let tail = self.tail(device, context)?;
        self.restart_cursor(device, context, tail)?;
        Ok(tail)
    }

    /// The next ticket that a producer will take from a context's ring.
    fn tail(&self, device: &dyn Device, context: usize) -> Result<u64> {
        let offset = context * size_of::<RingCursor>() + offset_of!(RingCursor, tail);
        Ok(words(device, &self.cursors, offset, 1)?[0])
    }

    /// A copy of the records in which kernels describe their long waits.
    pub fn wait_records(&self) -> Vec<WaitRecord> {
        let mut records = bytemuck::zeroed_vec(WAIT_RECORDS);
        self.waits.read_host(0, bytemuck::cast_slice_mut(&mut records));
        records
    }

    /// How full each context's ring is, for a hang report.
    pub fn rings(&self, device: &dyn Device) -> Result<Vec<RingState>> {
        let block_layout = self.control_block.layout();
        let mut rings = Vec::new();
        for context in 0..block_layout.contexts {
            let [consumed, completed] = self.control_block.progress(context);
            let queued = self.tail(device, context)?.wrapping_sub(consumed);
            // The completion word holds twice a ticket. It may be newer than `consumed`.
            let in_flight = (consumed << 1).wrapping_sub(completed & !1) as i64 >> 1;
            rings.push(RingState::new(
                queued,
                in_flight.max(0) as u64,
                1 << block_layout.ring_shift,
            ));
        }
        Ok(rings)
    }

    /// A signal's counts since its last reset, for a hang report: how much each sender has added
    /// and how much of that has been consumed, and how much of their sum has been consumed.
    pub fn signal_counts(
        &self,
        device: &dyn Device,
        signal: usize,
    ) -> Result<(Vec<(u64, u64)>, u64)> {
        let Wiring { rank, layout, signals, direct_signals, .. } = &self.wiring;
        let world = layout.senders as usize;
        let words_per_cell = 2 * layout.pairs_per_cell();
        if signal >= layout.signals as usize {
            fail!(Internal, "a kernel's report names signal {signal}");
        }
        let proxied =
            words(device, signals, layout.byte_offset(signal, 0, 0), world * words_per_cell)?;
        let direct = match &direct_signals[*rank] {
            Some(own) => words(device, own, 8 * layout.cell(signal, 0), world)?,
            None => Vec::new(),
        };
        // A baseline is two words. Each sender has one, and the last is for their sum.
        let offset = size_of::<Baseline>() * layout.baseline(signal, 0);
        let baselines = words(device, &self.baselines, offset, 2 * (world + 1))?;
        let since_reset = |sender: usize, count: u64| count.wrapping_sub(baselines[2 * sender + 1]);
        let consumed = |sender: usize| since_reset(sender, baselines[2 * sender]);

        let mut counts = Vec::new();
        for sender in 0..world {
            let cell = if self.is_direct(sender) {
                &direct[sender..=sender]
            } else {
                &proxied[sender * words_per_cell..][..words_per_cell]
            };
            let added = cell.iter().fold(0, |sum: u64, &word| sum.wrapping_add(word));
            counts.push((since_reset(sender, added), consumed(sender)));
        }
        Ok((counts, consumed(world)))
    }
}

/// Reads `count` words from the byte at `offset` on.
fn words(device: &dyn Device, from: &Allocation, offset: usize, count: usize) -> Result<Vec<u64>> {
    let mut words = vec![0; count];
    device.read(from, offset as u64, bytemuck::cast_slice_mut(&mut words))?;
    Ok(words)
}
