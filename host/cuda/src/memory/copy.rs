//! The host's copies to and from GPU memory, which must not get stuck behind a waiting kernel.
//!
//! Streams share a few compute queues: just one with `CUDA_DEVICE_MAX_CONNECTIONS=1`. Once a launch is
//! queued behind a waiting kernel, nothing else passes through that queue. The driver sends memsets and
//! small uploads that way. It gives downloads, large uploads and uploads of several rows to the copy
//! engines, whose queues hold no kernels.

use crate::driver::call;
use crate::gpu::CudaGpu;
use crate::release;
use crate::sys::{self, CUstream};
use gin_base::error::Result;

/// A plain upload of up to 64 KiB goes through a compute queue. This leaves a margin.
const LARGE_UPLOAD: usize = 128 << 10;
/// The size of the pinned block of zeros.
const ZEROS: u64 = 2 << 20;

/// Queues a copy of `len` bytes from host memory on a copy engine. A single byte has no such way.
///
/// # Safety
/// Both ranges are live until the stream has been synchronised, and its context is current.
unsafe fn enqueue_upload(stream: CUstream, to: u64, from: *const u8, len: usize) -> Result<()> {
    if !(2..LARGE_UPLOAD).contains(&len) {
        // SAFETY: the caller's contract.
        return unsafe { call!(cuMemcpyAsync(to, from as u64, len, stream)) };
    }
    let two_rows = |offset: usize, width: usize| {
        let copy = sys::CUDA_MEMCPY2D {
            srcMemoryType: sys::CU_MEMORYTYPE_HOST,
            srcHost: from as usize + offset,
            srcPitch: width,
            dstMemoryType: sys::CU_MEMORYTYPE_DEVICE,
            dstDevice: to + offset as u64,
            dstPitch: width,
            WidthInBytes: width,
            Height: 2,
            ..Default::default()
        };
        // SAFETY: the caller's contract, and both calls below stay inside the ranges.
        unsafe { call!(cuMemcpy2DAsync_v2(&copy, stream)) }
    };
    two_rows(0, len / 2)?;
    if len % 2 == 1 {
        two_rows(len - 2, 1)?;
    }
    Ok(())
}

impl CudaGpu {
    /// # Safety
    /// `from.len()` bytes at `to` are live GPU memory.
    pub unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's contract, and the copy has ended when this returns.
        self.utility
            .finish(|stream| unsafe { enqueue_upload(stream, to, from.as_ptr(), from.len()) })
    }

    /// # Safety
    /// `to.len()` bytes at `from` are live GPU memory.
    pub unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        let len = to.len();
        let to = to.as_mut_ptr() as u64;
        // SAFETY: the caller's contract, and the copy has ended when this returns.
        self.utility.finish(|stream| unsafe { call!(cuMemcpyAsync(to, from, len, stream)) })
    }

    /// A memset is far quicker than an upload, so it is used while none of our kernels can be waiting.
    ///
    /// # Safety
    /// `len` bytes at `to` are live GPU memory.
    pub unsafe fn zero(&self, to: u64, len: u64) -> Result<()> {
        if release::has_no_kernels() {
            // SAFETY: the caller's contract.
            let memset = |stream| unsafe { call!(cuMemsetD8Async(to, 0, len as usize, stream)) };
            return self.utility.finish(memset);
        }
        let zeros = match self.zeros.get() {
            Some(zeros) => zeros,
            None => {
                let zeros = self.allocate_pinned(ZEROS)?;
                self.zeros.get_or_init(|| zeros)
            }
        };
        self.utility.finish(|stream| {
            for offset in (0..len).step_by(ZEROS as usize) {
                let bytes = ZEROS.min(len - offset) as usize;
                // SAFETY: the caller's contract, and the gpu keeps the zeros for good.
                unsafe { enqueue_upload(stream, to + offset, zeros.address() as _, bytes) }?;
            }
            Ok(())
        })
    }
}
