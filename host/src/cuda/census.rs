//! What the driver has, before any GPU is opened.

use super::driver::call;
use cust::sys;
use gin_base::error::Result;

/// The CUDA version that the driver supports, such as 12040, and the number of visible GPUs.
pub fn census() -> Result<(i32, usize)> {
    let mut version = 0;
    let mut count = 0;
    // SAFETY: room for the answers.
    let asked = unsafe {
        call!(sys::cuInit(0))
            .and_then(|()| call!(sys::cuDriverGetVersion(&mut version)))
            .and_then(|()| call!(sys::cuDeviceGetCount(&mut count)))
    };
    asked.map_err(|error| error.during("no NVIDIA GPU can be used"))?;
    Ok((version, count as usize))
}
