//! Saved routings, along which a later dispatch sends other tokens to the same rows.
//!
//! A routing is a [`Header`] and then the slot of each choice. In an ordered plan, the same slots on all
//! members lead to the same rows. The members compare their routings' tags when they exchange counts, and
//! each then checks that its rows have the origins that they had.

use crate::entry::plan_kernel;
use crate::indices::every;
use crate::partition::Slots;
use crate::plan::{KernelPlan, code};
use crate::segments::Segments;
use crate::tables::note;
use gin_device::prelude::*;

/// The words of a routing before its slots.
pub const HEADER_WORDS: usize = 8;

/// The words of a routing's header.
mod word {
    pub const KIND: usize = 0;
    pub const TOKENS: usize = 1;
    pub const TAG: usize = 2;
    pub const MAP: usize = 3;
    pub const ROWS: usize = 4;
}

/// The tag of a dispatch along a routing that it cannot follow.
pub(crate) const INVALID_TAG: u32 = 3;

/// What a routing says of the dispatch that it was saved from.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    /// The plan's [`Slots::routing_kind`].
    kind: u32,
    tokens: u32,
    /// A hash of the plan and the round, which is the same on all members.
    tag: u32,
    /// The hash of the expert map.
    map: u32,
    /// A hash of which token was in which row.
    pub rows: u32,
}

impl Header {
    #[inline(always)]
    pub fn load(routing: Buffer<u32>) -> Result<Self, Fatal> {
        Ok(Self {
            kind: routing.load(word::KIND)?,
            tokens: routing.load(word::TOKENS)?,
            tag: routing.load(word::TAG)?,
            map: routing.load(word::MAP)?,
            rows: routing.load(word::ROWS)?,
        })
    }

    /// Whether this plan can dispatch that many `tokens` along the routing. If not, it reports why.
    #[inline(always)]
    pub fn check(&self, gin: Gin, slots: &Slots, map: u32, tokens: u32) -> bool {
        if self.kind != slots.routing_kind {
            let text = "the routing was not saved by this rank from a MoE plan with the same team, experts, top-k and layout";
            gin.report(code::BAD_ROUTING, text, []);
        } else if self.tokens != tokens {
            let text = "{} tokens were given, but the routing was saved for {}";
            gin.report(code::BAD_ROUTING, text, [tokens as usize, self.tokens as usize]);
        } else if self.map != map {
            gin.report(code::BAD_ROUTING, "the routing was saved with another expert map", []);
        } else {
            return true;
        }
        false
    }

    /// What the members of a dispatch along the routing compare. A dispatch from ids has zero.
    #[inline(always)]
    pub fn tag(&self, sends_no_tokens: bool) -> u32 {
        self.tag << 2 | 1 << u32::from(sends_no_tokens)
    }
}

/// Spreads the bits of `value` over all 32, as the finaliser of SplitMix64 does.
#[inline(always)]
fn mix(value: u64) -> u32 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (value >> 32) as u32
}

/// A hash of which token is in which row, which the whole block works out.
#[inline(always)]
fn hash_rows(
    block: Block,
    Segments { counts, offsets }: Segments,
    origins: Buffer<[u32; 2]>,
) -> Result<u32, Fatal> {
    let mut hash = 0u32;
    for segment in every(0, 1, counts.len()) {
        let start = offsets.load(segment)? as usize;
        for place in block.stride(counts.load(segment)? as usize) {
            let [member, token] = origins.load(start + place)?;
            let row = mix(((start + place) as u64) << 32 | u64::from(member + 1));
            hash = hash.wrapping_add(mix(u64::from(row) << 32 | u64::from(token)));
        }
    }
    Ok(block.reduce(hash, u32::wrapping_add)?)
}

plan_kernel! {
    /// Saves the routing of the dispatch which has just ended, and had the program's number of tokens.
    moe_save_routing(network: false, threads: 512)
    |plan, counts: Buffer<u32>, offsets: Buffer<u32>, origins: Buffer<[u32; 2]>, routing: Buffer<u32>| {
        plan.save_routing(Segments { counts, offsets }, origins, routing)
    }
}

impl KernelPlan {
    #[inline(always)]
    fn save_routing(
        &self,
        segments: Segments,
        origins: Buffer<[u32; 2]>,
        routing: Buffer<u32>,
    ) -> Result<(), Fatal> {
        let Self { gin, shape, program, .. } = self;
        let chosen = self.area::<u32>(shape.chosen)?;
        for index in gin.thread().grid_stride(program.count as usize * shape.topk) {
            routing.store(HEADER_WORDS + index, chosen.load(index)?)?;
        }
        let block = gin.block();
        if block.index() != 0 {
            return Ok(());
        }
        let rows = hash_rows(block, segments, origins)?;
        if block.member() == 0 {
            let tag = mix(shape.slots.plan_id.into()).wrapping_add(self.rounds_begun()?);
            routing.store(word::KIND, shape.slots.routing_kind)?;
            routing.store(word::TOKENS, program.count)?;
            routing.store(word::TAG, tag)?;
            routing.store(word::MAP, self.notes()?.load(note::MAP)?)?;
            routing.store(word::ROWS, rows)?;
        }
        Ok(())
    }

    /// At the end of a dispatch along a routing, the block checks that each row has the token that it had then.
    #[inline(always)]
    pub(crate) fn check_saved_rows(
        &self,
        segments: Segments,
        origins: Buffer<[u32; 2]>,
    ) -> Result<(), Fatal> {
        let saved = self.notes()?.load(note::SAVED_ROWS)?;
        if hash_rows(self.gin.block(), segments, origins)? != saved {
            let text = "the rows are not those of the saved routing: a member has been masked since, or the plans differ in capacity or alignment";
            self.gin.report(code::BAD_ROUTING, text, []);
        }
        Ok(())
    }
}
