//! Ranges of bytes.

use bytemuck::Pod;
use core::ops::Range;
use gin_device::prelude::*;

/// Shares and slots are multiples of this, so that no two warps write to one line of the cache.
pub const LINE_BYTES: usize = 128;

/// A range of bytes within a piece. It may reach past the piece's end.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    /// The range of `channel`, when each channel has `share` bytes.
    #[inline(always)]
    pub fn of_channel(channel: usize, share: usize) -> Self {
        Self { start: channel * share, len: share }
    }

    /// At most `len` of these bytes, after the first `skipped`.
    #[inline(always)]
    pub fn part(self, skipped: usize, len: usize) -> Self {
        Self { start: self.start + skipped, len: len.min(self.len.saturating_sub(skipped)) }
    }

    /// The part of this range that lies within a piece of `len`.
    #[inline(always)]
    pub fn within(self, len: usize) -> Range<usize> {
        self.start.min(len)..(self.start + self.len).min(len)
    }

    /// The elements of `piece` that lie in this range.
    #[inline(always)]
    pub fn of<T: Pod>(self, piece: Buffer<T>) -> Buffer<T> {
        // In two steps, so that the compiler sees that neither can fail.
        let rest = piece.slice(self.start.min(piece.len())..).unwrap_or(piece);
        rest.slice(..self.len.min(rest.len())).unwrap_or(rest)
    }
}
