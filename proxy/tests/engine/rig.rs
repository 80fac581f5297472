//! A dispatcher over the fake transport, and the descriptors that the scenarios feed it.

use crate::fake::{FakeTransport, Pushed};
use gin_device::abi::{Descriptor, SignalLayout, WindowId, opcode};
use gin_proxy::{
    Completion, CompletionError, Dispatcher, Health, LaneId, Limits, LinkLayer, Memory, Place,
    SIGNAL_SLOT, Settings, TransferError, Work,
};
use std::sync::Arc;
use std::time::Duration;

pub const WORLD: u32 = 4;
/// Not zero, so that a defaulted field cannot pass for it.
pub const RANK: usize = 3;
pub const LAYOUT: SignalLayout = SignalLayout { signals: 4, senders: WORLD, words: 2 };
pub const SIGNAL: u32 = 2;
/// The context of each channel. They differ from the channels' numbers, so that a mix-up shows.
pub const CONTEXTS: [usize; 2] = [4, 7];
pub const STALL_LIMIT: Duration = Duration::from_secs(2);

pub const HOST: WindowId = WindowId::new(1, 1);
pub const GPU: WindowId = WindowId::new(2, 1);
pub const HOST_BYTES: u64 = 1 << 16;
pub const GPU_BYTES: u64 = 1 << 15;

pub const WR_FLUSH_ERR: u32 = 5;
pub const REM_ACCESS_ERR: u32 = 10;
pub const RETRY_EXC_ERR: u32 = 12;

pub const LIMITS: Limits = Limits {
    queue_depth: 64,
    max_host_message: u32::MAX,
    max_gpu_message: u32::MAX,
    flush_reads: false,
};

/// The parameters of a [`Rig`].
pub struct Setup {
    pub limits: Limits,
    /// The link layer of each channel's device. Its length is the number of channels.
    pub links: Vec<LinkLayer>,
    /// Where each rank keeps its signals.
    pub signal_memory: [Memory; WORLD as usize],
    pub max_message: u32,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            limits: LIMITS,
            links: vec![LinkLayer::Roce],
            signal_memory: [Memory::Host; WORLD as usize],
            max_message: u32::MAX,
        }
    }
}

impl Setup {
    pub fn build(self) -> Rig {
        let channels = self.links.len();
        let settings = Settings {
            rank: RANK,
            layout: LAYOUT,
            contexts: CONTEXTS[..channels].to_vec(),
            max_message: self.max_message,
            stall_limit: STALL_LIMIT,
        };
        let fake = FakeTransport::new(self.limits, self.links);
        let health = Arc::new(Health::default());
        let mut dispatcher =
            Dispatcher::new(fake, settings, health.clone(), (), &self.signal_memory);
        dispatcher.add_window(HOST, [HOST_BYTES; WORLD as usize].into(), Memory::Host, ());
        dispatcher.add_window(GPU, [GPU_BYTES; WORLD as usize].into(), Memory::Device, ());
        Rig { dispatcher, health, tickets: vec![0; channels], now: Duration::ZERO }
    }
}

/// A dispatcher with one host window and one GPU window, and a clock that the test advances.
pub struct Rig {
    pub dispatcher: Dispatcher<FakeTransport>,
    pub health: Arc<Health>,
    /// Each channel's next ticket.
    tickets: Vec<u64>,
    now: Duration,
}

impl Rig {
    pub fn new() -> Self {
        Setup::default().build()
    }

    pub fn with_limits(limits: Limits) -> Self {
        Setup { limits, ..Setup::default() }.build()
    }

    pub fn with_two_channels() -> Self {
        Setup { links: vec![LinkLayer::Roce; 2], ..Setup::default() }.build()
    }

    pub fn fake(&mut self) -> &mut FakeTransport {
        self.dispatcher.transport()
    }

    /// What was submitted since the last call.
    pub fn sent(&mut self) -> Vec<Pushed> {
        std::mem::take(&mut self.fake().sent)
    }

    /// Gives a descriptor a turn of its own. Returns whether it was taken.
    pub fn offer(&mut self, channel: usize, descriptor: Descriptor) -> bool {
        let mut turn = self.dispatcher.begin_turn(channel);
        let taken = turn.admit(self.tickets[channel], &descriptor);
        turn.finish();
        self.tickets[channel] += u64::from(taken);
        taken
    }

    /// Gives each descriptor a turn, and returns the requests that were submitted.
    #[track_caller]
    pub fn post(
        &mut self,
        channel: usize,
        descriptors: impl IntoIterator<Item = Descriptor>,
    ) -> Vec<Pushed> {
        for descriptor in descriptors {
            assert!(self.offer(channel, descriptor), "{descriptor:?} was not taken");
        }
        self.sent()
    }

    /// A turn with no new descriptors. Returns what was submitted.
    pub fn turn(&mut self, channel: usize) -> Vec<Pushed> {
        self.dispatcher.begin_turn(channel).finish();
        self.sent()
    }

    /// Delivers the completions in one poll.
    #[track_caller]
    pub fn complete(&mut self, batch: impl IntoIterator<Item = Completion>) {
        self.fake().script.extend(batch);
        self.dispatcher.collect(self.now);
        assert!(self.fake().script.is_empty(), "the transport was not polled");
    }

    pub fn advance(&mut self, by: Duration) {
        self.now += by;
        self.dispatcher.collect(self.now);
    }

    pub fn first_incomplete(&mut self, channel: usize) -> u64 {
        self.dispatcher.first_incomplete(channel, self.tickets[channel])
    }

    /// The communicator's first error, which must be that of a request.
    #[track_caller]
    pub fn failure(&self) -> CompletionError {
        completion_error(self.health.first_error().as_ref())
    }

    /// Why the channel discarded work, which must be a failed request.
    #[track_caller]
    pub fn discard_cause(&self, channel: usize) -> CompletionError {
        completion_error(self.dispatcher.discarded(channel))
    }
}

#[track_caller]
fn completion_error(error: Option<&Arc<TransferError>>) -> CompletionError {
    match error.map(Arc::as_ref) {
        Some(TransferError::Completion(error)) => error.clone(),
        other => panic!("expected a failed request, found {other:?}"),
    }
}

pub fn put(peer: u32, len: u64) -> Descriptor {
    Descriptor {
        opcode: opcode::PUT,
        peer,
        len,
        local_window: HOST,
        remote_window: HOST,
        signal: SIGNAL,
        ..Descriptor::default()
    }
}

pub fn put_value(peer: u32, len: u64) -> Descriptor {
    Descriptor { opcode: opcode::PUT_VALUE, ..put(peer, len) }
}

pub fn get(peer: u32, len: u64) -> Descriptor {
    Descriptor { opcode: opcode::GET, ..put(peer, len) }
}

pub fn signal(peer: u32) -> Descriptor {
    Descriptor { opcode: opcode::SIGNAL, peer, signal: SIGNAL, operand: 1, ..Descriptor::default() }
}

pub fn lane(channel: u32, peer: u32) -> LaneId {
    LaneId { channel, peer }
}

pub const fn at(window: WindowId, offset: u64) -> Place {
    Place { slot: window.slot() as u32, offset }
}

/// The request by which channel 0 adds one to `SIGNAL`.
pub fn add(after_reads: bool) -> Work {
    let offset = LAYOUT.byte_offset(SIGNAL as usize, RANK, 0) as u64;
    Work::Add { to: Place { slot: SIGNAL_SLOT, offset }, amount: 1, after_reads }
}

pub fn works(sent: &[Pushed]) -> Vec<Work> {
    sent.iter().map(|pushed| pushed.work).collect()
}
