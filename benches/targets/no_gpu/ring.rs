//! A ring that this thread writes as a kernel would, and an engine that discards what it reads there.

use crate::sample::Stop;
use crate::support::Discard;
use gin_device::abi::{Descriptor, Mirror, RingCursor, SignalLayout, WindowId, opcode};
use gin_device::arch::{Position, Scheduler, WarpCall, Word, with_scheduler};
use gin_device::ring::{Producer, Slots, WaitLimits};
use gin_proxy::{Allocation, Board, BoardShape, Dispatcher, Engine, Memory, Settings};
use std::sync::Arc;
use std::time::Duration;

const RING_SHIFT: u32 = 13;
pub const SLOTS: u64 = 1 << RING_SHIFT;
const WINDOW: WindowId = WindowId::new(1, 0);

/// A kernel of one thread.
struct Alone;

// SAFETY: its one thread only posts to a ring, which uses no shared memory.
unsafe impl Scheduler for Alone {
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

pub struct Ring {
    board: Arc<Board>,
    cursor: RingCursor,
    alarm: (Word, Mirror),
    /// The number of puts so far, and the sum of their offsets.
    posted: (u64, u64),
}

impl Ring {
    /// It is the first of a communicator's usual contexts, which the engine all serves.
    pub fn with_engine(world: usize) -> Result<(Self, Engine<Discard>), Stop> {
        const CONTEXTS: usize = 5;
        let shape = BoardShape { world, contexts: CONTEXTS, counters: 1, ring_shift: RING_SHIFT };
        let board = Arc::new(Board::new(Arc::new(Allocation::host(shape.bytes(), None)?), shape));
        let settings = Settings {
            rank: 0,
            layout: SignalLayout { signals: 1, senders: world as u32, words: 1 },
            contexts: (0..CONTEXTS).collect(),
            max_message: u32::MAX,
            stall_limit: Duration::MAX,
        };
        let transport = Discard::new(CONTEXTS, world);
        let mut dispatcher = Dispatcher::new(transport, settings, Arc::default(), (), &[]);
        dispatcher.add_window(WINDOW, vec![8 * SLOTS; world].into(), Memory::Host, ());
        let engine = Engine::new(dispatcher, board.clone(), 0);
        let (cursor, alarm, posted) = Default::default();
        Ok((Self { board, cursor, alarm, posted }, engine))
    }

    fn producer(&self) -> Producer<'_> {
        let start = self.board.kernel_address();
        let port = self.board.shape().port(0);
        // SAFETY: the board holds the slots and then the port, and outlives the producer.
        let (slots, port) =
            unsafe { (Slots::new(start as _, RING_SHIFT), &*((start + port) as *const _)) };
        let limits = WaitLimits {
            alarm: &self.alarm.0,
            alarm_mirror: &self.alarm.1,
            timeout_ns: u64::MAX,
            inbox: gin_device::abi::InboxView::NONE,
            expects_inbox: false,
        };
        Producer { context: 0, slots, port, cursor: &self.cursor, limits }
    }

    /// Posts an 8-byte put to each of `peers`, which add the `amounts` to a signal in turn. There is room.
    pub fn post(&mut self, peers: &[u32], amounts: &[u32]) -> Result<(), Stop> {
        let put = Descriptor {
            opcode: opcode::PUT,
            remote_window: WINDOW,
            local_window: WINDOW,
            len: 8,
            ..Default::default()
        };
        with_scheduler(&Alone, || {
            for (&peer, &amount) in peers.iter().zip(amounts.iter().cycle()) {
                let remote_offset = 8 * (self.posted.0 % SLOTS);
                let words = Descriptor { peer, remote_offset, amount, ..put }.encode();
                let posted = self.producer().post(words, true);
                posted.map_err(|why| Stop::Failed(format!("a post failed: {why:?}")))?;
                self.posted = (self.posted.0 + 1, self.posted.1 + remote_offset);
            }
            Ok(())
        })
    }

    /// Whether a flush would return.
    pub fn is_complete(&self) -> bool {
        self.board.progress(0)[1] >> 1 == self.posted.0
    }

    /// `seen` is the engine's transport's.
    pub fn verify(&self, seen: (u64, u64)) -> Result<(), Stop> {
        if !self.is_complete() || seen != self.posted {
            return Err(Stop::Failed("the count of puts or the sum of offsets is wrong".into()));
        }
        Ok(())
    }
}
