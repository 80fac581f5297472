//! Builds a list of steps for the `script` kernel.

use crate::rank::Rank;
use gin_rt::{Grid, Result, Window};
use gin_test_kernels::script::{Step, action, by, script};

pub const GROUPS: [u32; 3] = [by::THREAD, by::WARP, by::BLOCK];

/// A transfer's offset in the peer's `remote` window, its offset in `local`, and its length.
pub type Span = [usize; 3];

#[derive(Default)]
pub struct Script {
    steps: Vec<Step>,
    seen_bytes: usize,
}

impl Script {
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

    /// A step that has no signal.
    pub fn data(&mut self, action: u64, peer: usize, span: Span) -> &mut Self {
        self.step(action, peer, span, 0, 0)
    }

    /// A step that has no data.
    pub fn on_signal(&mut self, action: u64, peer: usize, signal: usize, amount: u64) -> &mut Self {
        self.step(action, peer, [0; 3], signal, amount)
    }

    pub fn context(&mut self, context: usize) -> &mut Self {
        self.data(action::CONTEXT, 0, [context, 0, 0])
    }

    pub fn flush(&mut self) -> &mut Self {
        self.data(action::FLUSH, 0, [0; 3])
    }

    /// Returns what the kernel saw.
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

/// What `LOOK_SIGNAL` sees.
pub fn counts(from_peer: u64, total: u64) -> Vec<u8> {
    [from_peer.to_le_bytes(), total.to_le_bytes()].concat()
}
