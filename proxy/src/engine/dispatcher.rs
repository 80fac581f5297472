//! The state that issuing and retiring share: lanes, windows and outstanding requests.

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

#[derive(Clone, Debug)]
pub struct Settings {
    pub rank: usize,
    pub layout: SignalLayout,
    /// The context that each channel serves. It updates signal word `context % layout.words`.
    pub contexts: Vec<usize>,
    /// Splits requests further than the transport needs. At least 8, since a value cannot be split.
    pub max_message: u32,
    /// A lane that completes nothing for this long has failed.
    pub stall_limit: Duration,
}

/// Tracks a transport's requests, for an engine or for the set-up allgather.
pub struct Dispatcher<T: Transport> {
    pub(super) transport: T,
    pub(super) settings: Settings,
    pub(super) limits: Limits,
    pub(super) health: Arc<Health>,
    pub(super) lanes: Vec<Lane>,
    pub(super) channels: Vec<Channel>,
    pub(super) requests: RequestTable,
    pub(super) completions: Vec<Completion>,
    pub(super) next_stall_check: Duration,
    /// By lane, the `head` that the stall check last saw outstanding, and since when.
    pub(super) stall_watch: Vec<Option<(u32, Duration)>>,
    /// What `Health::silent_ranks` was when those ranks were last disconnected.
    pub(super) silent_ranks: usize,
    pub(super) validator: Validator,
}

impl<T: Transport> Dispatcher<T> {
    /// `signals` is every rank's signal table, and `signal_memory` says where each keeps it.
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
        let lane = |id: LaneId| Lane {
            signals_on_gpu: signal_memory.get(id.peer as usize) == Some(&Memory::Device),
            ..Lane::new(id, settings.layout.senders as usize)
        };
        let lanes: Vec<_> = (0..settings.contexts.len() as u32)
            .flat_map(|channel| {
                (0..=settings.layout.senders).map(move |peer| LaneId { channel, peer })
            })
            .map(lane)
            .collect();
        Self {
            transport,
            limits,
            health,
            channels: settings
                .contexts
                .iter()
                .map(|&context| Channel {
                    context,
                    signal_word: context % settings.layout.words as usize,
                    ..Channel::default()
                })
                .collect(),
            requests: RequestTable::new(lanes.len(), limits.queue_depth),
            stall_watch: vec![None; lanes.len()],
            lanes,
            completions: Vec::with_capacity(settings.contexts.len() * POLL_BATCH),
            next_stall_check: Duration::ZERO,
            silent_ranks: 0,
            validator: Validator::new(settings.layout, settings.rank),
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

    /// `lens` has each rank's length.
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

    /// A lane that still has to issue work on the window fails, since the slot may be used again.
    pub fn remove_window(&mut self, id: WindowId) -> Option<T::Region> {
        let slot = id.slot() as u32;
        let uses =
            |operation: &Operation| operation.local.slot == slot || operation.remote.slot == slot;
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            // Reading a freed window would fail the lane, and every rank has since synchronised.
            lane.unread_writes =
                lane.unread_writes.map(|write| write.filter(|place| place.slot != slot));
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
