//! Lets a token cross once to a direct member that has several of its experts.
//!
//! The sender claims and labels a row for each of those experts, and stores each row's scales. But it writes
//! the token only to the first, which is the others' *source*. The member fills the others from there, since
//! a GPU's own memory is several times as fast as NVLink.

use crate::chunk::{self, Chunk};
use crate::indices::{Share, every};
use crate::plan::KernelPlan;
use crate::route::{Route, kind};
use crate::segments::Segments;
use gin_device::prelude::*;

impl KernelPlan {
    /// The source of the row that choice `index` of some whole tokens' `routes` has claimed.
    #[inline(always)]
    pub(crate) fn source_row(&self, routes: Buffer<Route>, index: usize) -> Result<u32, Fatal> {
        let own = routes.load(index)?;
        if own.member as usize != self.shape.member {
            for earlier in every(index - self.shape.by_topk.divide(index).1, 1, index) {
                let route = routes.load(earlier)?;
                if route.kind == kind::ROW && route.member == own.member {
                    return Ok(route.row);
                }
            }
        }
        Ok(own.row)
    }

    /// Tells the member of a `route` the `source` of its row.
    #[inline(always)]
    pub(crate) fn note_source(&self, route: Route, source: u32) -> Result<(), Fatal> {
        let sources = self.shape.row_sources.of(self.view(route.rank, self.staging)?)?;
        Ok(sources.store(route.row as usize, source)?)
    }

    /// The block fills each of its `share` of the `rows` whose source is another.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn fill_duplicates(
        &self,
        share: Share,
        segments: Segments,
        rows: Buffer<Chunk>,
    ) -> Result<(), Fatal> {
        let warp = self.gin.warp();
        segments.for_each_tile(
            warp,
            share.of_warp(self.gin),
            1,
            #[inline(always)]
            |row, _| {
                let chunks = self.shape.row_chunks as usize;
                let source = self.area::<u32>(self.shape.row_sources)?.load(row)?;
                // Rows may have been moved into a masked member's holes since they were labelled.
                let source = self.place_of(source as usize, self.round()?)?;
                if source != row {
                    let from = rows.chunk(source, chunks)?;
                    chunk::copy_row::<14>(warp, rows.chunk(row, chunks)?, from)?;
                }
                Ok(())
            },
        )
    }
}
