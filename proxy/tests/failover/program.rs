//! Random requests, and a receiver that reuses its buffers whenever a signal lets it.

use fastrand::Rng;
use gin_proxy::{Place, SIGNAL_SLOT, Work};
use std::collections::BTreeSet;

const WINDOW: u32 = 1;
const CELLS: usize = 4;
const WORDS: usize = 3;

/// What a receiver can see happen.
#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// A signal, with the cells as the receiver found them. It then clears them.
    Signal {
        at: Place,
        amount: u64,
        cells: [u64; CELLS],
    },
    Packet(u64),
}

/// A receiver's memory, and the record of what has happened to it.
#[derive(Default)]
pub struct Target {
    pub cells: [u64; CELLS],
    words: [u64; WORDS],
    pub observations: Vec<Observation>,
    /// The stamps of the writes that have arrived, and of this rank's own gets that have.
    pub written: BTreeSet<u64>,
    pub got: BTreeSet<u64>,
    /// Every request that it has carried out, in that order.
    pub log: Vec<Work>,
}

impl Target {
    /// Applies a request. The data of a write is the offset of its source.
    pub fn carry_out(&mut self, work: Work) {
        self.log.push(work);
        match work {
            Work::Value { value, is_packet: true, .. } => {
                self.observations.push(Observation::Packet(value))
            }
            Work::Write { from: Place { offset: value, .. }, to, .. }
            | Work::Value { value, to, .. } => {
                self.cells[to.offset as usize] = value;
                self.written.insert(value);
            }
            Work::Packets { from, .. } => self.observations.push(Observation::Packet(from.offset)),
            Work::Add { to, amount: amount @ 1.., .. } => {
                if to.slot == SIGNAL_SLOT {
                    self.words[to.offset as usize / 8] = self.word(to).wrapping_add(amount);
                }
                let cells = std::mem::take(&mut self.cells);
                self.observations.push(Observation::Signal { at: to, amount, cells });
            }
            Work::Add { .. } | Work::Read { .. } | Work::FlushRead { .. } => {}
        }
    }

    pub fn word(&self, at: Place) -> u64 {
        self.words[at.offset as usize / 8]
    }

    /// The reference: each request once and in order.
    pub fn after(program: &[Work]) -> Self {
        let mut target = Self::default();
        for &work in program.iter() {
            target.carry_out(work);
        }
        target
    }
}

/// Returns the *stamp* of a request that writes data: its position in its program, from one.
pub fn write_stamp(work: Work) -> Option<u64> {
    match work {
        Work::Write { from, .. } | Work::Packets { from, .. } => Some(from.offset),
        Work::Value { value, .. } => Some(value),
        _ => None,
    }
}

/// Returns a random program. With `ambiguous`, it includes requests whose outcome cannot always be
/// determined: packets, window signals and amounts that cancel.
pub fn random(random: &mut Rng, len: u64, ambiguous: bool) -> Vec<Work> {
    let work = |stamp| {
        let here = Place { slot: WINDOW, offset: stamp };
        let cell = Place { slot: WINDOW, offset: random.u64(..CELLS as u64) };
        let word = Place { slot: SIGNAL_SLOT, offset: 8 * random.u64(..WORDS as u64) };
        let add = |to, amount| Work::Add { to, amount, after_reads: false };
        match random.u8(..if ambiguous { 16 } else { 12 }) {
            0..4 => Work::Write { from: here, to: cell, len: 8 },
            4 => Work::Value { value: stamp, to: cell, len: 8, is_packet: false },
            5 | 6 => Work::Read { from: cell, to: here, len: 8 },
            7 => Work::FlushRead { from: cell },
            8 => add(word, 0),
            // Large enough for the words to wrap.
            9 => add(word, random.u64(1 << 62..)),
            10 | 11 => add(word, 1),
            12 if stamp % 2 == 0 => Work::Value { value: stamp, to: cell, len: 8, is_packet: true },
            12 => Work::Packets { from: here, to: cell, len: 8 },
            13 => add(cell, 1),
            _ => add(word, u64::MAX),
        }
    };
    (1..=len).map(work).collect()
}
