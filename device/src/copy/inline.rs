//! The copy of a direct put or get, whose usual cases need no call.

use super::{CopyGroup, SINGLE_THREAD_BYTES};
use crate::arch::{self, WARP};

/// The 16-byte units of a lone thread's short copy.
const UNITS_ALONE: usize = SINGLE_THREAD_BYTES as usize / 16;

/// One member's part in a copy that has begun, and has stored nothing yet.
///
/// A copy is *short* if it is aligned, and has at most a unit of 16 bytes for each member, or `UNITS_ALONE` for a
/// lone thread. It may end in a word of 8 bytes. All its loads start in `begin`, and their time hides the branches
/// that follow.
pub(crate) struct InlineCopy {
    group: CopyGroup,
    /// Whether the group is known at compile time to be one thread.
    is_alone: bool,
    to: [u64; 2],
    from: u64,
    len: u64,
    /// Whether both sides and the length are multiples of 16.
    is_aligned: bool,
    is_short: bool,
    units: [Piece<[u64; 2]>; UNITS_ALONE],
    last_word: Piece<u64>,
}

/// What a member has loaded of a short copy, if it has this piece.
#[derive(Clone, Copy, Default)]
struct Piece<T> {
    exists: bool,
    /// Its offset in the copy.
    at: u32,
    value: T,
}

impl<T: bytemuck::Pod> Piece<T> {
    /// # Safety
    /// If the piece exists, it is aligned and readable.
    #[inline(always)]
    unsafe fn load(exists: bool, from: u64, at: u32) -> Self {
        // SAFETY: the caller's contract.
        Self { exists, at, value: unsafe { arch::load_if(exists, from + u64::from(at)) } }
    }

    /// # Safety
    /// If the piece exists, its place is aligned and writable.
    #[inline(always)]
    unsafe fn store(self, to: u64) {
        // SAFETY: the caller's contract.
        unsafe { arch::store_if(self.exists, to + u64::from(self.at), self.value) }
    }
}

impl InlineCopy {
    /// Each side is a start that is aligned to 16, and an offset. The destination's start may still be on its way
    /// from a table, so it is not used until the source is being loaded.
    ///
    /// # Safety
    /// `len` bytes are readable at `from` and writable at `to`, until `finish` has returned.
    #[inline(always)]
    pub unsafe fn begin(
        group: CopyGroup,
        is_alone: bool,
        to: [u64; 2],
        from: [u64; 2],
        len: u64,
    ) -> Self {
        let offsets = to[1] | from[1];
        let from = from[0] + from[1];
        let most = if is_alone { SINGLE_THREAD_BYTES } else { 16 * u64::from(group.size) };
        let fits_units = offsets.is_multiple_of(16) & len.is_multiple_of(8) & (len <= most);
        let is_one_word = is_alone & (len == 8) & offsets.is_multiple_of(8);
        let is_short = fits_units | is_one_word;
        let end = if is_short { len as u32 } else { 0 };

        let first = 16 * group.member;
        let word_at = if is_alone { end & !15 } else { first };
        // SAFETY: the caller's contract, and the pieces of a short copy are aligned and inside.
        let last_word = unsafe { Piece::load(word_at + 8 == end, from, word_at) };
        let mut units = [Piece::default(); UNITS_ALONE];
        for (index, unit) in units.iter_mut().enumerate() {
            let at = first + 16 * index as u32;
            if is_alone || index == 0 {
                // SAFETY: as above.
                *unit = unsafe { Piece::load(at + 8 < end, from, at) };
            }
            if index == 0 || index + 1 == UNITS_ALONE && is_alone {
                // The shortest copies do not wait for the other loads' set-up, and no load for a table.
                arch::keep_order();
            }
        }
        let is_aligned = (offsets | len).is_multiple_of(16);
        Self { group, is_alone, to, from, len, is_aligned, is_short, units, last_word }
    }

    #[inline(always)]
    pub fn finish(mut self) {
        let Self { group, is_alone, to: [start, offset], from, len, .. } = self;
        let has_teams = is_alone || group.size >= WARP;
        let is_as_on_gpu = cfg!(target_arch = "nvptx64") || crate::observe::is_on();
        // SAFETY: promised to `begin`, and each arm has the alignment that it needs.
        unsafe {
            if !self.is_short {
                if !(self.is_aligned & has_teams & is_as_on_gpu) {
                    group.copy(start + offset, from, len as usize);
                } else if is_alone {
                    group.tiles::<1>([start, offset], from, len as usize);
                } else {
                    group.tiles::<WARP>([start, offset], from, len as usize);
                }
                // No piece exists. Overwriting their values frees their registers for the copy above.
                self.last_word.value = 0;
                for unit in &mut self.units {
                    unit.value = [0; 2];
                }
            }
            // `opaque` keeps the sum from being made before the loads.
            let to = arch::opaque(start) + offset;
            self.last_word.store(to);
            for (index, unit) in self.units.into_iter().enumerate() {
                if is_alone || index == 0 {
                    unit.store(to);
                }
            }
        }
    }
}
