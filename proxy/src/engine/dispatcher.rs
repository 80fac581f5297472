//! The state that issuing and retiring share: lanes, windows and outstanding requests.

use super::batches::Batches;
use super::lane::{Channel, Lane};
use super::requests::RequestTable;
use super::validate::{Operation, Validator};
use crate::error::Status;
use crate::health::Health;
use crate::memory::Memory;
use crate::transport::{Completion, LaneId, Limits, POLL_BATCH, SIGNAL_SLOT, Transport};
use gin_device::abi::{SignalLayout, WindowId};
use std::sync::Arc;
use std::time::Duration;

/// The parameters of a [`Dispatcher`].
#[derive(Clone, Debug)]
pub struct Settings {
    pub rank: usize,
    /// The shape of the signal table. Its `senders` is the world size.
    pub layout: SignalLayout,
    /// The context that each channel serves. A channel updates word `context % layout.words` of a
    /// signal.
    pub contexts: Vec<usize>,
    /// Makes requests shorter than the transport needs. It is at least 8, since a value cannot be
    /// split.
    pub max_message: u32,
    /// A lane that completes nothing for this long has failed.
    pub stall_limit: Duration,
}

/// Owns a transport, and tracks its requests from issue to completion. It is the engine without the
/// rings, and the set-up allgather uses it too.
pub struct Dispatcher<T: Transport> {
    pub(super) transport: T,
    pub(super) settings: Settings,
    pub(super) limits: Limits,
    pub(super) health: Arc<Health>,
    /// Indexed by [`LaneId::index`].
    pub(super) lanes: Vec<Lane>,
    pub(super) channels: Vec<Channel>,
    pub(super) requests: RequestTable,
    /// The buffer for [`Transport::poll`].
    pub(super) completions: Vec<Completion>,
    pub(super) next_stall_check: Duration,
    /// For each lane, the oldest outstanding request that the stall check last saw, and when it
    /// first saw it.
    pub(super) stall_watch: Vec<Option<(u32, Duration)>>,
    /// The value of `Health::silent_ranks` when those ranks were last disconnected.
    pub(super) silent_ranks: usize,
    pub(super) validator: Validator,
    pub(super) batches: Batches,
}

impl<T: Transport> Dispatcher<T> {
    /// `signals` is the region of the signal tables, and `signal_memory` says where each rank keeps
    /// its table.
    pub fn new(
        mut transport: T,
        settings: Settings,
        health: Arc<Health>,
        signals: T::Region,
        signal_memory: &[Memory],
    ) -> Self {
        transport.set_region(SIGNAL_SLOT, Some(signals));
        let mut limits = transport.limits();
        limits.max_host_message = limits.max_host_message.min(settings.max_message);
        limits.max_gpu_message = limits.max_gpu_message.min(settings.max_message);
        let world = settings.layout.senders;
        let mut lanes = Vec::new();
        let mut channels = Vec::new();
        for (channel, &context) in (0..).zip(&settings.contexts) {
            // The lane after the last peer's is the flush lane.
            for peer in 0..=world {
                let mut lane = Lane::new(LaneId { channel, peer }, world as usize);
                lane.signals_on_gpu = signal_memory.get(peer as usize) == Some(&Memory::Device);
                lanes.push(lane);
            }
            let signal_word = context % settings.layout.words as usize;
            channels.push(Channel { context, signal_word, ..Channel::default() });
        }
        Self {
            transport,
            limits,
            health,
            channels,
            requests: RequestTable::new(lanes.len(), limits.queue_depth),
            stall_watch: vec![None; lanes.len()],
            lanes,
            completions: Vec::with_capacity(settings.contexts.len() * POLL_BATCH),
            next_stall_check: Duration::ZERO,
            silent_ranks: 0,
            validator: Validator::new(settings.layout, settings.rank),
            batches: Batches::new(world as usize),
            settings,
        }
    }

    pub fn contexts(&self) -> impl Iterator<Item = usize> {
        self.channels.iter().map(|channel| channel.context)
    }

    pub fn transport(&mut self) -> &mut T {
        &mut self.transport
    }

    #[inline(always)]
    pub(super) fn world(&self) -> usize {
        self.settings.layout.senders as usize
    }

    /// Lets descriptors use a window. `lens` has the length of each rank's copy.
    pub fn add_window(
        &mut self,
        id: WindowId,
        lens: Arc<[u64]>,
        memory: Memory,
        region: T::Region,
    ) {
        self.validator.insert(id, lens, memory);
        self.transport.set_region(id.slot() as u32, Some(region));
    }

    /// Removes a window, and returns its region. A lane that still has to issue work on the window
    /// fails, since the slot may be used again.
    pub fn remove_window(&mut self, id: WindowId) -> Option<T::Region> {
        let slot = id.slot() as u32;
        let uses =
            |operation: &Operation| operation.local.slot == slot || operation.remote.slot == slot;
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            // A flush read of a freed window would fail the lane. None is needed any more, since every
            // rank has synchronised since those writes.
            for write in &mut lane.unread_writes {
                write.take_if(|place| place.slot == slot);
            }
            if lane.backlog.iter().any(uses) {
                self.fail_oldest(
                    index,
                    Status::Local("its window was freed while it waited".into()),
                );
            }
        }
        self.validator.remove(id);
        self.transport.set_region(slot, None)
    }
}
