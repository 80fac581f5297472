//! The mutations that corrupt a valid message.

use crate::Case;

impl Case {
    /// A number at which checks tend to be wrong: a small one, or one next to a power of two.
    pub fn boundary(&mut self) -> u64 {
        let power = match self.random.u8(..4) {
            0 => return self.random.u64(..10),
            1 => 0,
            2 => 1 << self.pick(&[7, 8, 16, 31, 32, 63]),
            _ => 1u64 << self.random.u32(..64),
        };
        power.wrapping_add_signed(self.pick(&[-8, -1, -1, 0, 1]))
    }

    /// Random bytes.
    pub fn noise(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.random.fill(&mut bytes);
        bytes
    }

    /// `valid` after one to four mutations.
    pub fn mutate(&mut self, valid: &[u8]) -> Vec<u8> {
        let mut bytes = valid.to_vec();
        if self.donor.is_empty() {
            self.donor = bytes.clone();
        }
        for _ in 0..self.pick(&[1, 1, 1, 2, 4]) {
            self.mutate_once(&mut bytes);
        }
        self.donor = valid.to_vec();
        bytes
    }

    /// `valid`, mutated once in `times`.
    pub fn mutate_one_in(&mut self, times: u32, valid: &[u8]) -> Vec<u8> {
        if self.one_in(times) { self.mutate(valid) } else { valid.to_vec() }
    }

    /// `body`, mutated and [`framed`]. The length is mostly right, or little would reach the decoder.
    pub fn mutate_framed(&mut self, body: &[u8]) -> Vec<u8> {
        if self.one_in(4) { self.mutate(&framed(body)) } else { framed(&self.mutate(body)) }
    }

    fn mutate_once(&mut self, bytes: &mut Vec<u8>) {
        let len = bytes.len();
        let at = self.random.usize(..bytes.len().max(1));
        match self.random.u8(..16) {
            // Flip a bit.
            0..5 if len > 0 => bytes[at] ^= 1 << self.random.u8(..8),
            // Overwrite an aligned field with a boundary value.
            5..9 => {
                let width = self.pick(&[1, 2, 4, 8]);
                let field = bytes[at / width * width..].iter_mut().take(width);
                for (byte, new) in field.zip(self.boundary().to_le_bytes()) {
                    *byte = new;
                }
            }
            // Replace a varint with a boundary value.
            9..12 => {
                // Postcard's numbers and lengths end at the first byte whose top bit is clear.
                let last = bytes[at..].iter().position(|byte| byte & 0x80 == 0);
                bytes.splice(at..last.map_or(len, |last| at + last + 1), varint(self.boundary()));
            }
            12 => bytes.truncate(at),
            // Splice in a part of the previous valid message.
            13 | 14 => {
                let from = self.random.usize(..=self.donor.len());
                let part = &self.donor[from..self.random.usize(from..=self.donor.len())];
                bytes.splice(at..self.random.usize(at..=len), part.iter().copied());
            }
            _ => {
                let len = self.random.usize(..2 * len + 8);
                *bytes = self.noise(len);
            }
        }
    }
}

/// `body` with its length in front, as four little-endian bytes.
pub fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}
