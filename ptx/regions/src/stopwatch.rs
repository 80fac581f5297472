//! The timing of an exchange. Times are taken and summed on the device, so that replays of a graph
//! count too.

use crate::tables::state::{
    EXCHANGE_NS, FIRST_CONTACT, LAP, LAP_BEFORE, SAMPLES, STARTED, TOTAL_NS,
};
use gin_device::prelude::*;

/// A stopwatch that keeps its readings in the plan's state, which costs the kernel no registers.
/// Any thread may call `note_contact`. A single thread makes all the other calls.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    pub gin: Gin,
    pub state: Buffer<u64>,
    pub is_on: bool,
}

impl Stopwatch {
    #[inline(always)]
    pub fn start(&self) -> Result<(), Fatal> {
        if self.is_on {
            self.state.store(STARTED, self.gin.now_ns())?;
        }
        Ok(())
    }

    /// The caller is about to wait for a peer, or to send to one.
    #[inline(always)]
    pub fn note_contact(&self) -> Result<(), Fatal> {
        if self.is_on {
            let first = self.state.atomic(FIRST_CONTACT, Scope::Device)?;
            first.fetch_max(!self.gin.now_ns(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Notes that a stage's data has arrived, and that every block has done the jobs before it.
    #[inline(always)]
    pub fn lap(&self) -> Result<(), Fatal> {
        if self.is_on {
            let now = self.gin.now_ns();
            self.state.store(LAP_BEFORE, self.state.load(LAP)?)?;
            self.state.store(LAP, now)?;
        }
        Ok(())
    }

    /// Adds this exchange to the sums. It is called after the empty last stage and the flush.
    #[inline(always)]
    pub fn stop(&self) -> Result<(), Fatal> {
        if !self.is_on {
            return Ok(());
        }
        let now = self.gin.now_ns();
        let state = self.state;
        let [started, arrived, unpacked] = state.load_vector(STARTED)?;
        let exchange = match !state.atomic(FIRST_CONTACT, Scope::Device)?.swap(0, Ordering::Relaxed)
        {
            u64::MAX => 0,
            contact => arrived.saturating_sub(contact.max(started)) + now.saturating_sub(unpacked),
        };
        state.store(SAMPLES, state.load(SAMPLES)? + 1)?;
        state.store(TOTAL_NS, state.load(TOTAL_NS)? + now.saturating_sub(started))?;
        Ok(state.store(EXCHANGE_NS, state.load(EXCHANGE_NS)? + exchange)?)
    }
}
