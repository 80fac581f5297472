//! Removes the rows that a masked member claimed, and may not have written.
//!
//! Direct members claim an expert's rows one after another, so a failed one leaves holes among the
//! others' rows. The expert's last rows are moved into those holes. The owners of the moved tokens
//! still look for their outputs in the old places, so a combine first copies the outputs back.

use crate::chunk::{self, Chunk};
use crate::plan::{CURSOR_STRIDE, KernelPlan};
use crate::segments::Segments;
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;

/// Marks a claim that holds a row's new place, instead of the member that wrote it.
const MOVED: u32 = 1 << 31;
/// The word beside an expert's cursor that holds the end of its rows before they were moved.
const OLD_END: usize = 1;

/// A row's claim, which says who wrote the row and in which round.
#[inline(always)]
pub fn claim(round: u32, writer: u32) -> u64 {
    u64::from(round) << 32 | u64::from(writer)
}

/// The plan's memory in which a dispatch leaves an entry for each row.
#[derive(Clone, Copy)]
pub struct Rows {
    pub tokens: Buffer<u8>,
    pub scales: Buffer<f32>,
    pub origins: Buffer<[u32; 2]>,
    /// It is empty unless the plan sends weights.
    pub weights: Buffer<f32>,
}

impl KernelPlan {
    /// The block ends a dispatch whose rows have all arrived, and leaves each expert's count.
    #[inline(always)]
    pub(crate) fn close(&self, segments: Segments, rows: Rows) -> Result<(), Fatal> {
        let mut has_masked = self.has_masked()?;
        if has_masked {
            rarely_reached();
            self.evict_masked()?;
        }
        if self.shape.is_ordered == 0 {
            self.count_rows(segments)?;
        } else {
            if self.has_network {
                self.look_for_missing_rows(segments)?;
            }
            // By rank, holes stay where they are, so that each member's rows stay together.
            has_masked = self.has_masked()? && self.shape.is_by_rank == 0;
        }
        if has_masked {
            rarely_reached();
            self.gin.block().sync()?;
            self.fill_holes(segments, rows)?;
        }
        Ok(())
    }

    /// The block leaves each expert only the rows that members which are not masked wrote in this round.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn fill_holes(&self, segments: Segments, rows: Rows) -> Result<(), Fatal> {
        let round = self.round()?;
        let warp = self.gin.warp();
        let claims = self.claims()?;
        let is_whole = |row: usize| self.is_whole(row, round);
        for expert in self.experts_of_warp(segments) {
            let start = segments.offsets.load(expert)? as usize;
            let end = start + segments.counts.load(expert)? as usize;
            let mut whole = 0;
            for row in warp.stride(end - start) {
                whole += u32::from(is_whole(start + row)?);
            }
            whole = warp.sum(whole)?;
            let mut hole = start;
            for row in start + whole as usize..end {
                if !is_whole(row)? {
                    continue;
                }
                while is_whole(hole)? {
                    hole += 1;
                }
                self.move_row(rows, hole, row)?;
                if warp.member() == 0 {
                    claims.store(row, claim(round, MOVED | hole as u32))?;
                }
                hole += 1;
            }
            if warp.member() == 0 {
                segments.counts.store(expert, whole)?;
                self.area(self.shape.cursors)?
                    .store(expert * CURSOR_STRIDE + OLD_END, end as u64)?;
            }
        }
        Ok(())
    }

    /// Whether a member that is not masked wrote `row` in `round`.
    #[inline(always)]
    pub(crate) fn is_whole(&self, row: usize, round: u32) -> Result<bool, Fatal> {
        let claim = self.claims()?.load(row)?;
        let is_fresh = (claim >> 32) as u32 == round;
        Ok(is_fresh && self.peers.load(claim as u32 as usize)?.is_masked == 0)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn move_row(&self, rows: Rows, to: usize, from: usize) -> Result<(), Fatal> {
        let warp = self.gin.warp();
        let shape = &self.shape;
        let bytes = shape.row_chunks as usize * size_of::<Chunk>();
        warp.copy(rows.tokens.chunk(to, bytes)?, rows.tokens.chunk(from, bytes)?)?;
        for word in warp.stride(shape.scales.words()) {
            let at = word * shape.scales.stride();
            let scale = shape.scales.span_of(rows.scales, from as u32)?.load(at)?;
            shape.scales.span_of(rows.scales, to as u32)?.store(at, scale)?;
        }
        if warp.member() == 0 {
            rows.origins.store(to, rows.origins.load(from)?)?;
            chunk::store(rows.weights, to, chunk::load(rows.weights, from)?)?;
            if shape.returns_per_token != 0 {
                let destinations = self.destinations(*self.staging)?;
                destinations.store(to, destinations.load(from)?)?;
            }
            if shape.crosses_once != 0 {
                let sources = self.area::<u32>(shape.row_sources)?;
                sources.store(to, sources.load(from)?)?;
            }
        }
        Ok(())
    }

    /// The block copies the outputs of the rows that were moved in this round to where their owners look.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn restore_outputs(
        &self,
        segments: Segments,
        outputs: Buffer<Bf16>,
    ) -> Result<(), Fatal> {
        let shape = &self.shape;
        let round = self.round()?;
        for expert in self.experts_of_warp(segments) {
            let end = segments.offsets.load(expert)? + segments.counts.load(expert)?;
            let old_end =
                self.area::<u64>(shape.cursors)?.load(expert * CURSOR_STRIDE + OLD_END)?;
            for row in end as usize..old_end as usize {
                let place = self.place_of(row, round)?;
                if place != row {
                    let from = outputs.chunk(place, shape.pitch)?;
                    self.gin.warp().copy(outputs.chunk(row, shape.pitch)?, from)?;
                }
            }
        }
        Ok(self.gin.block().sync()?)
    }

    /// Where the token lies that claimed this rank's `row` in `round`.
    #[inline(always)]
    pub(crate) fn place_of(&self, row: usize, round: u32) -> Result<usize, Fatal> {
        let claim = self.claims()?.load(row)?;
        let is_moved = (claim >> 32) as u32 == round && claim as u32 & MOVED != 0;
        Ok(if is_moved { (claim as u32 - MOVED) as usize } else { row })
    }

    #[inline(always)]
    pub(crate) fn claims(&self) -> Result<Window<u64>, Fatal> {
        Ok(self.area(self.shape.cursors)?.slice(self.shape.first_claim..)?)
    }

    #[inline(always)]
    fn experts_of_warp(&self, segments: Segments) -> impl Iterator<Item = usize> + use<> {
        let warps = self.gin.block().size() / 32;
        crate::indices::every(self.gin.warp().index_in_block(), warps, segments.counts.len())
    }
}
