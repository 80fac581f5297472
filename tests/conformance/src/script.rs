//! Scripts: lists of device calls that the `script` kernel interprets, so that a case needs no kernel of
//! its own.
//!
//! The kernel has two byte windows. `local` is the source of puts and the destination of gets, and
//! `remote` is the other side of both. Some steps *record* what the kernel sees, and [`Script::run`]
//! returns those bytes.

use crate::rank::Rank;
use gin_rt::{Grid, Result, Window};
use gin_test_kernels::script::{Step, action, by, script};

/// The groups that can make a script's calls: one thread, a warp and a block.
pub const GROUPS: [u32; 3] = [by::THREAD, by::WARP, by::BLOCK];

/// A transfer's offset in the peer's `remote` window, its offset in `local`, and its length.
pub type Span = [usize; 3];

/// The steps of one launch. A method with the name of a device call adds that call.
#[derive(Default)]
pub struct Script {
    steps: Vec<Step>,
    /// The bytes that the steps will record.
    seen_bytes: usize,
}

impl Script {
    /// Adds any step. `action` says what it does, and which of the other arguments it uses.
    pub fn step(
        &mut self,
        action: u64,
        peer: usize,
        [remote, local, len]: Span,
        signal: usize,
        amount: u64,
    ) -> &mut Self {
        self.steps.push([
            action,
            peer as u64,
            remote as u64,
            local as u64,
            len as u64,
            signal as u64,
            amount,
        ]);
        self.seen_bytes += match action {
            action::LOOK_LOCAL | action::LOOK_REMOTE => len,
            action::LOOK_SIGNAL => 16,
            action::LOOK_COUNTER => 8,
            action::TEST => 1,
            _ => 0,
        };
        self
    }

    /// Adds a step that has no signal.
    pub fn data(&mut self, action: u64, peer: usize, span: Span) -> &mut Self {
        self.step(action, peer, span, 0, 0)
    }

    /// Adds a step that has no data.
    pub fn on_signal(&mut self, action: u64, peer: usize, signal: usize, amount: u64) -> &mut Self {
        self.step(action, peer, [0; 3], signal, amount)
    }

    /// Chooses the context of the steps that follow.
    pub fn context(&mut self, context: usize) -> &mut Self {
        self.data(action::CONTEXT, 0, [context, 0, 0])
    }

    pub fn flush(&mut self) -> &mut Self {
        self.data(action::FLUSH, 0, [0; 3])
    }

    /// Puts from `local` to the peer's `remote`.
    pub fn put(&mut self, peer: usize, span: Span) -> &mut Self {
        self.data(action::PUT, peer, span)
    }

    /// A put that then adds `amount` to a signal.
    pub fn put_signal(&mut self, peer: usize, span: Span, signal: usize, amount: u64) -> &mut Self {
        self.step(action::PUT_SIGNAL, peer, span, signal, amount)
    }

    /// Gets from the peer's `remote` into `local`.
    pub fn get(&mut self, peer: usize, span: Span) -> &mut Self {
        self.data(action::GET, peer, span)
    }

    pub fn signal(&mut self, peer: usize, signal: usize, amount: u64) -> &mut Self {
        self.on_signal(action::SIGNAL, peer, signal, amount)
    }

    /// Adds to a 64-bit word of the peer's `remote`.
    pub fn signal_word(&mut self, peer: usize, word: usize, amount: u64) -> &mut Self {
        self.on_signal(action::SIGNAL_WORD, peer, word, amount)
    }

    pub fn wait_from(&mut self, peer: usize, signal: usize, count: u64) -> &mut Self {
        self.on_signal(action::WAIT_FROM, peer, signal, count)
    }

    pub fn wait_total(&mut self, signal: usize, total: u64) -> &mut Self {
        self.on_signal(action::WAIT_TOTAL, 0, signal, total)
    }

    pub fn wait_next_from(&mut self, peer: usize, signal: usize) -> &mut Self {
        self.on_signal(action::WAIT_NEXT, peer, signal, 0)
    }

    pub fn wait_more_from(&mut self, peer: usize, signal: usize, count: u64) -> &mut Self {
        self.on_signal(action::WAIT_MORE_FROM, peer, signal, count)
    }

    pub fn wait_more(&mut self, signal: usize, count: u64) -> &mut Self {
        self.on_signal(action::WAIT_MORE, 0, signal, count)
    }

    /// Waits for a 64-bit word of this rank's `remote` to reach `count`.
    pub fn wait_word(&mut self, peer: usize, word: usize, count: u64) -> &mut Self {
        self.on_signal(action::WAIT_WORD, peer, word, count)
    }

    /// Tries `wait_more_from` without waiting, and records a byte: 1 if it succeeded, or else 0.
    pub fn test_more_from(&mut self, peer: usize, signal: usize, count: u64) -> &mut Self {
        self.on_signal(action::TEST, peer, signal, count)
    }

    pub fn reset_signal(&mut self, signal: usize) -> &mut Self {
        self.on_signal(action::RESET, 0, signal, 0)
    }

    /// A barrier of all ranks.
    pub fn barrier(&mut self, signal: usize) -> &mut Self {
        self.on_signal(action::BARRIER, 0, signal, 0)
    }

    /// Makes `counter` count the transfers that follow.
    pub fn start_counting(&mut self, counter: usize) -> &mut Self {
        self.on_signal(action::COUNTING, 0, counter, 1)
    }

    pub fn stop_counting(&mut self) -> &mut Self {
        self.on_signal(action::COUNTING, 0, 0, 0)
    }

    pub fn wait_counter(&mut self, counter: usize, count: u64) -> &mut Self {
        self.on_signal(action::WAIT_COUNTER, 0, counter, count)
    }

    pub fn reset_counter(&mut self, counter: usize) -> &mut Self {
        self.on_signal(action::RESET_COUNTER, 0, counter, 0)
    }

    /// Overwrites a part of `local` with `byte`.
    pub fn fill_local(&mut self, byte: usize, offset: usize, len: usize) -> &mut Self {
        self.data(action::FILL, 0, [byte, offset, len])
    }

    /// Sets the timeout of the steps that follow.
    pub fn timeout_us(&mut self, microseconds: usize) -> &mut Self {
        self.data(action::TIMEOUT, 0, [microseconds, 0, 0])
    }

    /// Records a part of this rank's `remote`, as the kernel sees it now.
    pub fn record_remote(&mut self, offset: usize, len: usize) -> &mut Self {
        self.data(action::LOOK_REMOTE, 0, [offset, 0, len])
    }

    /// Records a part of `local`, as the kernel sees it now.
    pub fn record_local(&mut self, offset: usize, len: usize) -> &mut Self {
        self.data(action::LOOK_LOCAL, 0, [0, offset, len])
    }

    /// Records the peer's count and the total of a signal, as [`counts`] has them.
    pub fn record_signal(&mut self, peer: usize, signal: usize) -> &mut Self {
        self.on_signal(action::LOOK_SIGNAL, peer, signal, 0)
    }

    /// Records a counter, as eight bytes.
    pub fn record_counter(&mut self, counter: usize) -> &mut Self {
        self.on_signal(action::LOOK_COUNTER, 0, counter, 0)
    }

    /// Runs the script on one of `GROUPS`, and returns what it recorded.
    pub fn run(
        &self,
        rank: &Rank,
        group: u32,
        local: &Window<u8>,
        remote: &Window<u8>,
    ) -> Result<Vec<u8>> {
        let steps = rank.buffer_from(&self.steps)?;
        let seen = rank.buffer(self.seen_bytes)?;
        let grid = Grid::new(1, [1, 32, 100][group as usize]);
        rank.run::<script>(grid, (group, &steps, local, remote, &seen))?;
        seen.to_vec()
    }
}

/// The bytes that `record_signal` records.
pub fn counts(from_peer: u64, total: u64) -> Vec<u8> {
    [from_peer.to_le_bytes(), total.to_le_bytes()].concat()
}
