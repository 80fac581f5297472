//! The allgather that carries the host's set-up data over the transport itself.
//!
//! In each round, a rank signals clear-to-send (CTS) to every peer, to say that its receive slots
//! are free. It writes its own piece to a peer once it has that peer's CTS. One loop posts
//! requests, polls completions and checks the deadline, so no failure can leave it waiting.

use crate::engine::{Dispatcher, Settings};
use crate::error::TransferError;
use crate::health::Health;
use crate::memory::{Allocation, Memory};
use crate::rank_names::name_ranks;
use crate::transport::Transport;
use gin_device::abi::{Descriptor, SignalLayout, WindowId, opcode};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// The signal by which a rank says that it is ready for the next piece.
const CLEAR_TO_SEND: u32 = 0;
/// The signal that follows a piece.
const ARRIVED: u32 = 1;
const MAILBOX: WindowId = WindowId::new(1, 0);
/// The bytes that a rank sends in one round: the message's whole length in eight bytes, and then
/// the next part of the message.
const PIECE: usize = 4096;
const PAYLOAD: usize = PIECE - 8;
/// The longest message.
const MAX_BYTES: u64 = 1 << 26;
/// How often a waiting rank probes its peers, and publishes whom it is waiting for.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// How long a round may go on after a rank that it no longer needs has failed.
const GRACE: Duration = Duration::from_millis(300);

/// Why an allgather failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AllgatherError {
    #[error("{0}")]
    Transfer(Arc<TransferError>),
    #[error("no clear-to-send came from {} within {timeout:?}: it has not made this call, or cannot be reached", name_ranks(.ranks))]
    NoClearToSend { ranks: Vec<usize>, timeout: Duration },
    #[error("the exchange with {} did not finish within {timeout:?}", name_ranks(.ranks))]
    Unfinished { ranks: Vec<usize>, timeout: Duration },
    #[error("rank {rank} has {bytes} bytes to share, and the limit is {MAX_BYTES}")]
    TooLong { rank: usize, bytes: u64 },
    #[error("the communicator was aborted")]
    Aborted,
}

/// The layout of a rank's mailbox: two signals, one piece to send, and one piece from each rank.
#[derive(Clone, Copy)]
struct Mailbox(SignalLayout);

impl Mailbox {
    /// A one-byte get that tests a connection. One that breaks while it is only receiving completes
    /// nothing, so a waiting rank must keep using it. The get reads the padding after the peer's
    /// first signal word into the same place here.
    const PROBE: Descriptor = Descriptor {
        opcode: opcode::GET,
        flags: 0,
        peer: 0,
        remote_window: MAILBOX,
        remote_offset: 8,
        local_window: MAILBOX,
        operand: 8,
        len: 1,
        signal: 0,
        amount: 0,
    };

    fn of(world: usize) -> Self {
        Self(SignalLayout { signals: 2, senders: world as u32, words: 1 })
    }

    fn outgoing(self) -> u64 {
        self.0.bytes() as u64
    }

    fn incoming(self, rank: usize) -> u64 {
        self.outgoing() + ((rank + 1) * PIECE) as u64
    }
}

/// The size of each rank's mailbox.
pub fn mailbox_bytes(world: usize) -> u64 {
    Mailbox::of(world).incoming(world)
}

/// Whether the word at `offset` in a mailbox counts clear-to-sends.
pub fn is_clear_to_send(world: usize, offset: u64) -> bool {
    offset < Mailbox::of(world).0.byte_offset(CLEAR_TO_SEND as usize + 1, 0, 0) as u64
}

/// The allgather's clock and its way to wait, which the simulator replaces.
pub trait Pace {
    fn now(&self) -> Duration;
    /// Waits between two steps. `moved` says whether the last step did anything. Returns false to
    /// abort.
    fn idle(&self, moved: bool, waited: Duration) -> bool;
}

/// Real time, measured from this instant.
impl Pace for Instant {
    fn now(&self) -> Duration {
        self.elapsed()
    }

    fn idle(&self, moved: bool, waited: Duration) -> bool {
        if moved || waited < Duration::from_micros(200) {
            std::thread::yield_now();
        } else {
            std::thread::sleep((waited / 8).min(Duration::from_millis(1)));
        }
        true
    }
}

/// One rank's end of the allgather, on a transport of its own.
pub struct Allgather<T: Transport> {
    dispatcher: Dispatcher<T>,
    memory: Arc<Allocation>,
    mailbox: Mailbox,
    health: Arc<Health>,
    rank: usize,
    timeout: Duration,
    epoch: Instant,
    round: u64,
    /// The error of a failed round. The ranks are then out of step for good, so later calls return
    /// it too.
    broken: Option<AllgatherError>,
}

impl<T: Transport> Allgather<T> {
    /// `transport` has one channel. `memory` is fresh host memory of `mailbox_bytes`, registered
    /// for signals as this rank's part of `region`.
    pub fn new(
        transport: T,
        (memory, region): (Arc<Allocation>, T::Region),
        (rank, world): (usize, usize),
        timeout: Duration,
        health: Arc<Health>,
    ) -> Self {
        let mailbox = Mailbox::of(world);
        let bytes = mailbox_bytes(world);
        assert!(memory.memory() == Memory::Host && memory.holds(0, bytes));
        let settings = Settings {
            rank,
            layout: mailbox.0,
            contexts: vec![0],
            max_message: u32::MAX,
            stall_limit: Duration::MAX, // Each round has its own deadline.
        };
        let mut dispatcher =
            Dispatcher::new(transport, settings, health.clone(), region.clone(), &[]);
        dispatcher.add_window(MAILBOX, vec![bytes; world].into(), Memory::Host, region);
        Self {
            dispatcher,
            memory,
            mailbox,
            health,
            rank,
            timeout,
            epoch: Instant::now(),
            round: 0,
            broken: None,
        }
    }

    /// Returns every rank's message, on every rank. Messages may differ in length.
    pub fn run(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>, AllgatherError> {
        self.run_paced(message, &{ self.epoch })
    }

    /// Like `run`, on the caller's clock.
    pub fn run_paced(
        &mut self,
        message: &[u8],
        pace: &dyn Pace,
    ) -> Result<Vec<Vec<u8>>, AllgatherError> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let mut gathered = vec![Vec::new(); self.mailbox.0.senders as usize];
        for sent in (0..).step_by(PAYLOAD) {
            let part = &message[sent.min(message.len())..(sent + PAYLOAD).min(message.len())];
            self.memory.write_host(self.mailbox.outgoing(), &(message.len() as u64).to_le_bytes());
            self.memory.write_host(self.mailbox.outgoing() + 8, part);
            let exchanged = self.exchange(8 + part.len() as u64, pace);
            *self.health.collective() = None;
            exchanged.inspect_err(|error| self.broken = Some(error.clone()))?;
            if self.unpack(sent, &mut gathered)? {
                break;
            }
        }
        self.health.finish_collective();
        Ok(gathered)
    }

    /// Appends each rank's piece to its message. Returns whether all messages are complete, which
    /// every rank finds in the same round.
    fn unpack(&self, sent: usize, gathered: &mut [Vec<u8>]) -> Result<bool, AllgatherError> {
        let mut whole = true;
        for (rank, message) in gathered.iter_mut().enumerate() {
            let mut header = [0; 8];
            self.memory.read_host(self.mailbox.incoming(rank), &mut header);
            let bytes = u64::from_le_bytes(header);
            if bytes > MAX_BYTES {
                return Err(AllgatherError::TooLong { rank, bytes });
            }
            let start = message.len();
            let left = (bytes as usize).saturating_sub(sent);
            message.resize(start + left.min(PAYLOAD), 0);
            self.memory.read_host(self.mailbox.incoming(rank) + 8, &mut message[start..]);
            whole &= left <= PAYLOAD;
        }
        Ok(whole)
    }

    /// Returns the failure that keeps a call which still needs the `awaited` ranks from succeeding.
    fn lost_rank(&self, awaited: &[usize]) -> Option<Arc<TransferError>> {
        self.health.obstacle(awaited).map(|failure| Arc::new(TransferError::Peer(failure)))
    }

    /// Blames a rank that is known to have failed, if there is one, and else `latest`.
    fn first_cause(&self, latest: Arc<TransferError>) -> AllgatherError {
        AllgatherError::Transfer(self.lost_rank(&[]).unwrap_or(latest))
    }

    /// Whether this round's `signal` has come from rank `from`.
    fn has_signal(&self, signal: u32, from: usize) -> bool {
        let offset = self.mailbox.0.byte_offset(signal as usize, from, 0) as u64;
        // SAFETY: an aligned word inside the mailbox, which is only ever accessed atomically.
        let word = unsafe { AtomicU64::from_ptr((self.memory.address() + offset) as *mut u64) };
        word.load(Ordering::Acquire) >= self.round // Partner: the transport's signal update.
    }

    /// Runs one round, in which this rank sends the first `len` bytes of its outgoing piece.
    fn exchange(&mut self, len: u64, pace: &dyn Pace) -> Result<(), AllgatherError> {
        self.round += 1;
        let started = pace.now();
        let world = self.mailbox.0.senders as usize;
        let clear_to_send = Descriptor {
            opcode: opcode::SIGNAL,
            signal: CLEAR_TO_SEND,
            operand: 1,
            ..Default::default()
        };
        let piece = Descriptor {
            opcode: opcode::PUT,
            remote_window: MAILBOX,
            remote_offset: self.mailbox.incoming(self.rank),
            local_window: MAILBOX,
            operand: self.mailbox.outgoing(),
            len,
            signal: ARRIVED,
            amount: 1,
            ..Default::default()
        };
        // The descriptors that the dispatcher has yet to take, and the peers whose CTS, and whose
        // piece, have yet to come.
        let mut to_post: Vec<_> = (0..world).map(|peer| (peer, clear_to_send)).collect();
        let mut not_clear: Vec<usize> = (0..world).collect();
        let mut not_arrived = not_clear.clone();
        let mut next_probe = PROBE_INTERVAL;
        let mut next_status_update = PROBE_INTERVAL;
        let mut peer_failed_at = None;
        loop {
            // This is read before the signals, so that whatever a peer sent before it went still
            // counts.
            let gone = not_arrived.iter().find_map(|&peer| self.health.gone(peer));
            for peer in not_clear.extract_if(.., |peer| self.has_signal(CLEAR_TO_SEND, *peer)) {
                to_post.push((peer, piece));
            }
            let mut turn = self.dispatcher.begin_turn(0);
            to_post.retain(|&(peer, descriptor)| {
                !turn.admit(0, &Descriptor { peer: peer as u32, ..descriptor })
            });
            let mut moved = turn.finish();
            moved |= self.dispatcher.collect(pace.now());
            if let Some(error) = self.dispatcher.discarded(0) {
                return Err(self.first_cause(error.clone()));
            }
            not_arrived.retain(|&peer| !self.has_signal(ARRIVED, peer));
            // Every descriptor here has ticket 0, so all are complete once ticket 1 is the first
            // incomplete one.
            let all_sent = self.dispatcher.first_incomplete(0, 1) == 1
                && to_post.is_empty()
                && not_clear.is_empty();
            if all_sent && not_arrived.is_empty() {
                return Ok(());
            }
            let waited = pace.now() - started;
            let timeout = self.timeout;
            if waited >= next_probe && to_post.is_empty() && !self.dispatcher.is_busy() {
                next_probe = waited + PROBE_INTERVAL;
                to_post.extend(not_clear.iter().map(|&peer| (peer, Mailbox::PROBE)));
            }
            if waited >= next_status_update {
                next_status_update = waited + PROBE_INTERVAL;
                *self.health.collective() = Some((self.epoch + started, not_arrived.clone()));
            }
            if let Some(failure) = gone.filter(|failure| not_arrived.contains(&failure.rank)) {
                return Err(self.first_cause(Arc::new(TransferError::Peer(failure))));
            }
            // Another failure can doom this round too. A rank that died after doing its part may
            // have made others leave the call before doing theirs, and a rank that has given up
            // will not come.
            if let Some(error) = self.lost_rank(&not_arrived)
                && waited - *peer_failed_at.get_or_insert(waited) >= GRACE
            {
                return Err(AllgatherError::Transfer(error));
            }
            if self.health.aborted() {
                return Err(AllgatherError::Aborted);
            } else if waited >= timeout && !not_clear.is_empty() {
                return Err(AllgatherError::NoClearToSend { ranks: not_clear, timeout });
            } else if waited >= timeout {
                let ranks =
                    if not_arrived.is_empty() { self.dispatcher.busy_peers() } else { not_arrived };
                return Err(AllgatherError::Unfinished { ranks, timeout });
            } else if !pace.idle(moved, waited) {
                return Err(AllgatherError::Aborted);
            }
        }
    }
}
