//! Each block's count of rounds, which lasts from one launch to the next.
//!
//! A block takes its count out while it works. If it fails, it is out of step with the other members
//! and the count stays missing, so that no later call mistakes old data for its own.

use crate::error;
use gin_device::prelude::*;

/// Counts wrap before they get here.
const TAKEN: u32 = 1 << 31;

/// The number of the block's next round. If that is missing, it reports an error.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn take(gin: Gin, rounds: Buffer<u32>) -> Result<Option<u32>, Fatal> {
    let block = gin.block();
    let round = rounds.load(block.index())?;
    block.sync()?;
    if round == TAKEN {
        let text = "an earlier call of this plan has failed or is still running; make a new plan";
        gin.report(error::BROKEN_PLAN, text, []);
        return Ok(None);
    } else if block.member() == 0 {
        rounds.store(block.index(), TAKEN)?;
    }
    Ok(Some(round))
}

/// For a block that has been synchronised since its last wait, which shows that none failed.
#[inline(always)]
pub fn put_back(gin: Gin, rounds: Buffer<u32>, next: u32) -> Result<(), Fatal> {
    let block = gin.block();
    if block.member() == 0 {
        rounds.store(block.index(), next % TAKEN)?;
    }
    Ok(())
}
