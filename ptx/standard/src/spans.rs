//! Ranges of bytes, and their division among a block's warps.

use bytemuck::{Pod, Zeroable};
use core::ops::Range;
use gin_device::prelude::*;

/// Shares and slots are multiples of this, so that no two warps write to one line of the cache.
pub const LINE_BYTES: usize = 128;
/// What a warp copies with one batch of loads.
const COPY_GRAIN: usize = 2048;

/// A range of bytes or words within a piece. It may reach past the piece's end.
#[derive(Clone, Copy)]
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

/// How each member's bytes or words are cut into parts, of which a warp takes one at a time.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Split {
    parts: usize,
    part_len: usize,
}

impl Split {
    /// Cuts `len` units into at most `most_parts`, at multiples of `grain`.
    #[inline(always)]
    pub(crate) fn new(len: usize, grain: usize, most_parts: usize) -> Self {
        let grains = len.div_ceil(grain) as u32;
        let parts = grains.min(most_parts as u32).max(1);
        Self { parts: parts as usize, part_len: grains.div_ceil(parts) as usize * grain }
    }
}

/// The members and parts that the calling warp works on. Each rank starts with the member after
/// itself, so that the ranks do not all write to the same one at once.
#[inline(always)]
pub fn warp_parts(gin: Gin, team: Team, split: Split) -> impl Iterator<Item = (usize, Span)> {
    let warps = gin.block().size().div_ceil(32) as u32;
    let size = team.size() as u32;
    let parts = (split.parts as u32).max(1);
    let len = split.part_len;
    let mut next = gin.warp().index_in_block() as u32;
    core::iter::from_fn(move || {
        let turn = next / parts;
        let part = next % parts;
        next += warps;
        let ahead = team.rank() as u32 + 1 + turn;
        let member = if ahead < size { ahead } else { ahead - size };
        (turn < size).then_some((member as usize, Span { start: part as usize * len, len }))
    })
}

/// The block copies up to `len` bytes for each member. `ends` gives a member's destination and
/// source, and the shorter of the two sets the length. Each warp works by itself, so the block is
/// not synchronised.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn copy_each(
    gin: Gin,
    team: Team,
    len: usize,
    ends: impl Fn(usize) -> Result<[Buffer<u8>; 2], Fatal>,
) -> Result<(), Fatal> {
    let split = Split::new(len, COPY_GRAIN, gin.block().size().div_ceil(32));
    for (member, part) in warp_parts(gin, team, split) {
        let [to, from] = ends(member)?;
        let to = part.of(to);
        let from = part.of(from);
        if !from.is_empty() && to.as_ptr() != from.as_ptr() {
            let len = to.len().min(from.len());
            gin.warp().copy(to.slice(..len)?, from.slice(..len)?)?;
        }
    }
    Ok(())
}
