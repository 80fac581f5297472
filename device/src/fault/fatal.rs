//! An error type that ends the GPU thread where the fault occurs.

use super::Fault;

/// An error for functions that never recover from a fault: at their `?`, the fault becomes the
/// launch's error, as if the kernel had returned it.
///
/// On a GPU the thread ends there and then. So a `Result<T, Fatal>` costs no more than a `T`, while
/// each `Result<T, Fault>` that passes through a loop occupies registers all the way round it. On the CPU
/// it is returned as usual, so always pass it on.
///
/// ```
/// # use gin_device::prelude::*;
/// fn scale_row(rows: Buffer<f32>, row: usize, warp: Warp) -> Result<(), Fatal> {
///     let row = rows.chunk(row, 1024)?;
///     for at in warp.stride(row.len()) {
///         row.store(at, 2.0 * row.load(at)?)?;
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct Fatal(
    #[cfg(not(target_arch = "nvptx64"))] Fault,
    #[cfg(target_arch = "nvptx64")] core::convert::Infallible,
);

impl From<Fault> for Fatal {
    #[inline(always)]
    fn from(fault: Fault) -> Self {
        #[cfg(not(target_arch = "nvptx64"))]
        return Self(fault);
        #[cfg(target_arch = "nvptx64")]
        {
            raise(fault);
            crate::arch::exit()
        }
    }
}

/// Makes `fault` the error of the calling thread's launch.
#[cfg(target_arch = "nvptx64")]
#[cfg_attr(feature = "compact-faults", cold, inline(never))]
#[cfg_attr(not(feature = "compact-faults"), inline(always))]
fn raise(fault: Fault) {
    use crate::abi::{FaultRecord, SharedHeader};
    // SAFETY: this thread's `enter` stored the pointers of the running launch.
    unsafe {
        let launch = &raw const (*SharedHeader::of_block()).launch;
        let [record, state] = crate::arch::load(launch, 16);
        FaultRecord::raise_returned(record as _, state as _, fault);
    }
}

impl From<Fatal> for Fault {
    #[inline(always)]
    fn from(Fatal(fault): Fatal) -> Self {
        #[cfg(not(target_arch = "nvptx64"))]
        return fault;
        #[cfg(target_arch = "nvptx64")]
        match fault {}
    }
}
