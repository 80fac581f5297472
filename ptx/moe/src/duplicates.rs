//! Lets a token cross once to a direct member that has several of its experts.
//!
//! The sender claims and labels a row for each of those experts, and stores each row's scales. But it writes
//! the token only to the first, which is the others' *source*. The member fills the others from there, since
//! a GPU's own memory is several times as fast as NVLink.

use crate::chunk::{self, Chunk};
use crate::indices::every;
use crate::plan::{KernelPlan, Peer, Program, Shape};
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
}

/// Follows a dispatch, and fills each row whose source is another.
#[kernel(max_threads = 512)]
pub fn moe_fill_duplicates(
    gin: Gin,
    shape: Shape,
    program: Program,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Window<u64>,
    stall_record: Buffer<u64>,
    signals: Signal,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    rows: Buffer<u8>,
) -> Result<(), Fatal> {
    let plan = KernelPlan {
        gin,
        shape,
        program,
        peers,
        staging,
        state,
        stall_record,
        signals,
        has_network: true,
    };
    let rows = rows.cast::<Chunk>()?;
    let chunks = shape.row_chunks as usize;
    let round = plan.rounds_begun()?;
    let fill = |row: usize, _| {
        // Rows may have been moved into a masked member's holes since they were labelled.
        let source =
            plan.place_of(plan.area::<u32>(shape.row_sources)?.load(row)? as usize, round)?;
        if source != row {
            chunk::copy_row::<14>(
                gin.warp(),
                rows.chunk(row, chunks)?,
                rows.chunk(source, chunks)?,
            )?;
        }
        Ok(())
    };
    Segments { counts, offsets }.for_each_tile(gin, 1, fill)
}
