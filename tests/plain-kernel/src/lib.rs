//! A kernel as a user of another compiler would write it, without `#[kernel]`. The suite treats its
//! PTX as built elsewhere.
#![no_std]

#[cfg(all(target_arch = "nvptx64", feature = "extern-calls"))]
mod extern_calls;

#[cfg(target_arch = "nvptx64")]
use gin_device::{Gin, Group, Signal, Window};

/// Puts `send` into the next rank's `recv`, and waits for the previous rank's.
#[cfg(target_arch = "nvptx64")]
#[unsafe(no_mangle)]
#[allow(improper_ctypes_definitions)] // Kernel parameters have the same layout on the host.
extern "ptx-kernel" fn plain_shift(gin: Gin, send: Window<u8>, recv: Window<u8>, first: usize) {
    gin_device::enter(gin, |gin| {
        let block = gin.block();
        let rank = gin.rank();
        let ranks = gin.world_size();
        let next = (rank + 1) % ranks;
        let previous = (rank + ranks - 1) % ranks;
        let arrived = Signal::new(first + block.index());
        gin.put_signal(block, next, recv.share_of(block), send.share_of(block), arrived)?;
        gin.wait_next_from(block, previous, arrived)?;
        gin.flush(block)
    });
}

/// Under another compiler the kernel's crate has its own, as `cuda_std` gives it.
#[cfg(all(target_arch = "nvptx64", not(gin_panic_handler)))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
