//! A ring that a host thread posts to as a kernel would, with the engine that consumes it.

use super::discard::{Checksum, Discard};
use gin_device::abi::{Descriptor, Mirror, RingCursor, SignalLayout, WindowId, opcode};
use gin_device::arch::{Position, Scheduler, WarpCall, Word, with_scheduler};
use gin_device::ring::{Producer, Slots, WaitLimits};
use gin_proxy::{
    Allocation, ControlBlock, ControlBlockLayout, Dispatcher, Engine, Memory, Settings, Transport,
};
use gin_rt::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;

const RING_SHIFT: u32 = 13;
pub const SLOTS: u64 = 1 << RING_SHIFT;
const WINDOW: WindowId = WindowId::new(1, 0);
/// The window has a word for each slot to put to, and then the word that all puts read.
pub const SOURCE_OFFSET: u64 = 8 * SLOTS;
pub const WINDOW_BYTES: u64 = SOURCE_OFFSET + 8;
/// The engine also polls the rings of a communicator's other default contexts, which stay empty.
pub const CONTEXTS: usize = 5;

/// The scheduler of a kernel that has one thread, which lets device code run on the calling thread.
struct OneThread;

// SAFETY: its one thread only posts to a ring, which uses no shared memory.
unsafe impl Scheduler for OneThread {
    fn position(&self) -> Position {
        Position { block_dims: [1; 3], grid_dims: [1; 3], ..Position::default() }
    }

    fn shared_memory(&self) -> (*mut u8, usize) {
        (std::ptr::null_mut(), 0)
    }

    fn now_ns(&self) -> u64 {
        1
    }

    fn pause(&self) {}

    fn preempt(&self) {}

    fn lanes_together(&self, _: u32) -> u32 {
        1
    }

    fn meet_warp(&self, _: u32, call: WarpCall) -> u32 {
        match call {
            WarpCall::Shuffle { value, .. } => value,
            call => u32::from(call == WarpCall::Ballot(true)),
        }
    }

    fn block_count(&self, vote: bool) -> u32 {
        vote.into()
    }
}

/// The producer's side of one context's ring.
pub struct Ring {
    control_block: Arc<ControlBlock>,
    cursor: RingCursor,
    /// The word that would end a wait for room, which is never raised here.
    alarm: Word,
    alarm_mirror: Mirror,
    /// All the puts so far.
    pub posted: Checksum,
    /// The sum of what they add to the signal.
    pub signalled: u64,
}

impl Ring {
    /// A ring of rank 0 of `world`, and an engine that discards its puts.
    pub fn with_engine(world: usize) -> Result<(Self, Engine<Discard>)> {
        Self::with_transport(world, Discard::new(CONTEXTS, world), (), ())
    }

    /// Like `with_engine`, for any transport. `signals` and `window` are its regions.
    pub fn with_transport<T: Transport>(
        world: usize,
        transport: T,
        signals: T::Region,
        window: T::Region,
    ) -> Result<(Self, Engine<T>)> {
        let layout =
            ControlBlockLayout { world, contexts: CONTEXTS, counters: 1, ring_shift: RING_SHIFT };
        let control_block =
            Arc::new(ControlBlock::new(Arc::new(Allocation::host(layout.bytes())?), layout));
        let settings = Settings {
            rank: 0,
            layout: SignalLayout { signals: 1, senders: world as u32, words: 1 },
            contexts: (0..CONTEXTS).collect(),
            max_message: u32::MAX,
            stall_limit: Duration::MAX,
        };
        let mut dispatcher = Dispatcher::new(transport, settings, Arc::default(), signals, &[]);
        dispatcher.add_window(WINDOW, vec![WINDOW_BYTES; world].into(), Memory::Host, window);
        let engine = Engine::new(dispatcher, control_block.clone(), 0);
        let ring = Self {
            control_block,
            cursor: RingCursor::default(),
            alarm: Word::default(),
            alarm_mirror: Mirror::default(),
            posted: Checksum::default(),
            signalled: 0,
        };
        Ok((ring, engine))
    }

    fn producer(&self) -> Producer<'_> {
        let start = self.control_block.kernel_address();
        let port = self.control_block.layout().port(0);
        // SAFETY: the control block starts with context 0's slots, and outlives the producer.
        let slots = unsafe { Slots::new(start as _, RING_SHIFT) };
        // SAFETY: the same block holds context 0's port at that offset.
        let port = unsafe { &*((start + port) as *const _) };
        let limits = WaitLimits {
            alarm: &self.alarm,
            alarm_mirror: &self.alarm_mirror,
            timeout_ns: u64::MAX,
            inbox: gin_device::abi::InboxView::NONE,
            expects_inbox: false,
        };
        Producer { context: 0, slots, port, cursor: &self.cursor, limits }
    }

    /// Posts an 8-byte put to each of `peers`. The puts take turns at the `amounts` to add to a signal,
    /// where 0 means no signal. The ring must have room for all.
    pub fn post(&mut self, peers: &[u32], amounts: &[u32]) -> Result<()> {
        let put = Descriptor {
            opcode: opcode::PUT,
            remote_window: WINDOW,
            local_window: WINDOW,
            operand: SOURCE_OFFSET,
            len: 8,
            ..Default::default()
        };
        with_scheduler(&OneThread, || {
            for (&peer, &amount) in peers.iter().zip(amounts.iter().cycle()) {
                let remote_offset = 8 * (self.posted.puts % SLOTS);
                let words = Descriptor { peer, remote_offset, amount, ..put }.encode();
                let posted = self.producer().post(words, true);
                posted.map_err(|why| {
                    Error::new(ErrorKind::Transfer, format_args!("a post failed: {why:?}"))
                })?;
                self.posted.add(1, remote_offset);
                self.signalled += u64::from(amount);
            }
            Ok(())
        })
    }

    /// Whether a flush would return.
    pub fn is_complete(&self) -> bool {
        self.control_block.progress(0)[1] >> 1 == self.posted.puts
    }

    pub fn verify_complete(&self) -> Result<()> {
        if !self.is_complete() {
            return Err(Error::new(ErrorKind::Transfer, "the engine left some puts incomplete"));
        }
        Ok(())
    }

    /// Fails unless every put is complete, and `seen`, which is the transport's checksum, matches them.
    pub fn verify(&self, seen: Checksum) -> Result<()> {
        self.verify_complete()?;
        seen.verify(self.posted)
    }
}
