//! The terms of a token's sum, and how a warp loads and adds a group of them.

use crate::chunk::{Chunk, VALUES};
use crate::indices::every;
use crate::unfenced;
use gin_device::collective::{LaneBuffers, keep_order, opaque};
use gin_device::prelude::*;

/// The terms whose loads are under way together.
pub const GROUP: usize = 8;
/// How often a GPU's warp polls for unfenced outputs before it starts a wait with a deadline.
const POLLS: usize = if cfg!(target_arch = "nvptx64") { 64 } else { 1 };

/// What has become of a choice.
pub(crate) mod status {
    /// It names no expert, or another term has its output.
    pub const NOTHING: u32 = 0;
    pub const SERVED: u32 = 1;
    pub const LOST: u32 = 2;
}

/// What one choice adds to its token's sum. Each lane of a warp holds that of one choice.
#[derive(Clone, Copy)]
pub(crate) struct Term {
    /// In a direct member's outputs, or among the rows that were pushed or sent back. If the choice adds nothing,
    /// it is a row of zeros.
    pub row: Buffer<Chunk>,
    pub weight: f32,
    /// One of the values in `status`.
    pub status: u32,
    /// The rank that pushes the row with no fence, or `NONE`.
    pub pusher: u32,
}

/// Consecutive terms of a token, of which each lane has a copy.
#[derive(Clone, Copy)]
pub(crate) struct TermGroup {
    rows: LaneBuffers<Chunk, GROUP>,
    weights: [f32; GROUP],
}

impl TermGroup {
    /// The whole warp calls this, and gets the terms of its lanes from `first_lane` on, modulo 32.
    #[inline(always)]
    pub fn of(warp: Warp, own: Term, first_lane: usize) -> Result<Self, Fatal> {
        let (rows, weights) = warp.gather_buffers(own.row, own.weight, first_lane)?;
        Ok(Self { rows, weights })
    }

    /// Adds chunk `at` of each row to `sum`, in order.
    #[inline(always)]
    pub fn add_to(&self, mut sum: [f32; VALUES], at: usize) -> Result<[f32; VALUES], Fatal> {
        if at >= self.rows.get(0).len() {
            return Ok(sum);
        }
        // All the loads are under way before the first is used.
        macro_rules! add {
            ($($term:literal)+) => {{
                let chunks: [Chunk; GROUP] = [$(self.rows.get($term).load(at)?),+];
                keep_order();
                $(sum = add(sum, self.weights[$term], chunks[$term]);)+
            }};
        }
        add!(0 1 2 3 4 5 6 7);
        Ok(sum)
    }

    /// The sum of chunk `at` of each row, of which those with a bit in `unfenced` may have yet to come. The whole
    /// `warp` calls this, and gets nothing if they take long.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn take_unfenced(
        &self,
        warp: Warp,
        unfenced: u32,
        at: usize,
    ) -> Result<Option<[f32; VALUES]>, Fatal> {
        // A lane beyond the row's end repeats the last one that is not.
        let at = at.min(self.rows.get(0).len() - 1);
        for _ in every(0, 1, POLLS) {
            // Otherwise the compiler keeps each row's address in registers of its own.
            let at = opaque(at as u64) as usize;
            let mut chunks = [Chunk::default(); GROUP];
            for (term, chunk) in chunks.iter_mut().enumerate() {
                *chunk = self.rows.get(term).load_atomic_pair(at)?;
            }
            keep_order();
            let mut is_missing = false;
            let mut sum = [0.0; VALUES];
            for (term, chunk) in chunks.into_iter().enumerate() {
                is_missing |= (unfenced >> term & 1 != 0) & unfenced::is_missing(chunk);
                sum = add(sum, self.weights[term], chunk);
            }
            if warp.ballot(is_missing) == 0 {
                for term in 0..GROUP {
                    if unfenced >> term & 1 != 0 {
                        unfenced::clear(self.rows.get(term), opaque(at as u64) as usize)?;
                    }
                }
                return Ok(Some(sum));
            }
        }
        Ok(None)
    }
}

#[inline(always)]
fn add(mut sum: [f32; VALUES], weight: f32, chunk: Chunk) -> [f32; VALUES] {
    let values = chunk.widen();
    for at in 0..VALUES {
        sum[at] = math::mul_add(weight, values[at], sum[at]);
    }
    sum
}
