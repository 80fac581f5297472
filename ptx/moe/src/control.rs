//! The control kernel, which signals and waits between the kernels that move rows. It is one block. It
//! exchanges the counts in prefill and in ordered plans, and makes all the waits of prefill across nodes.

use crate::holes::Rows;
use crate::launch::Access;
use crate::messages::message;
use crate::outputs::place;
use crate::plan::{KernelPlan, Peer, Program, Shape};
use crate::segments::Segments;
use crate::state::phase;
use gin_device::collective::opaque;
use gin_device::prelude::*;

/// The steps of [`moe_control()`].
pub mod step {
    /// Masks the members that are known to have failed.
    pub const MASK_FAILED: u8 = 1;
    /// Moves the counts of this rank's tokens to where they are sent from, and sends its table.
    pub const TAKE_COUNTS: u8 = 2;
    /// Gives each local expert its rows, by the counts.
    pub const PACK: u8 = 3;
    /// Ends a dispatch, and counts each local expert's rows. No step follows it.
    pub const CLOSE: u8 = 4;
    /// Added to a message: sends it.
    pub const SEND: u8 = 0x10;
    /// Added to a message: waits for it.
    pub const WAIT: u8 = 0x20;
}

/// Runs up to seven `steps`, one in each byte from the lowest up.
#[kernel(max_threads = 256)]
pub fn moe_control(
    gin: Gin,
    shape: Shape,
    program: Program,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Window<u64>,
    stall_record: Buffer<u64>,
    signals: Signal,
    steps: u64,
    send_counts: Buffer<u32>,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    received: Buffer<u8>,
    scales: Buffer<f32>,
    origins: Buffer<[u32; 2]>,
    outputs: Buffer<Bf16>,
) -> Result<(), Fatal> {
    let gin = KernelPlan::signalling(gin, shape.masks_failures != 0);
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
    let segments = Segments { counts, offsets };
    if !plan.enter(Access::Local)? {
        return Ok(());
    }
    // Rare work stays outside the loop of steps, or the compiler would work out its addresses in
    // every launch.
    if plan.had_masked()? && program.after == 1 << phase::RECEIVED {
        plan.restore_outputs(segments, outputs)?;
    }
    let closes = run_steps(&plan, steps, segments, send_counts)?;
    if closes {
        plan.close(segments, Rows { tokens: received, scales, origins })?;
    } else if plan.starts_round() && plan.has_masked()? {
        plan.evict_masked()?;
    }
    gin.block().sync()?;
    plan.advance()
}

/// Runs all steps but `CLOSE`, and returns whether that follows.
#[inline(always)]
fn run_steps(
    plan: &KernelPlan,
    mut steps: u64,
    segments: Segments,
    send_counts: Buffer<u32>,
) -> Result<bool, Fatal> {
    let mut amount = 1;
    if plan.masks_to_compare()? != 0 {
        amount = plan.masks_to_compare()?;
        steps = steps << 8 | u64::from(step::SEND + step::WAIT + message::MASKS);
    }
    while steps != 0 && steps != step::CLOSE.into() {
        // Otherwise the compiler works out every step's addresses before the loop, in every launch.
        let round = opaque(plan.round()?.into()) as usize;
        let step = steps as u8;
        let message = step & 0xf;
        match step {
            step::MASK_FAILED => plan.mask_failed()?,
            step::TAKE_COUNTS => plan.take_counts(send_counts, round)?,
            step::PACK => plan.pack(segments, round)?,
            _ => {
                if step & step::SEND != 0 {
                    plan.send(message, amount, place::IN_PLACE)?;
                }
                if step & step::WAIT != 0 {
                    plan.wait(message, amount)?;
                }
            }
        }
        plan.gin.block().sync()?;
        steps >>= 8;
        amount = 1;
    }
    Ok(steps != 0)
}
