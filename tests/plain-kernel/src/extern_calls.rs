//! A kernel that reaches gin-rt only through `extern "C"` functions, as one in CUDA C++ or Triton does.
//! The functions are not inlined, and return zero or a `FaultKind`.

use gin_device::entry::extern_calls::{begin, record};
use gin_device::{Fault, Gin, Group, Signal, Window};

fn status(gin: &Gin, outcome: Result<(), Fault>) -> u32 {
    match record(gin, outcome) {
        Ok(()) => 0,
        Err(kind) => kind as u32,
    }
}

#[inline(never)]
extern "C" fn gin_begin(gin: &Gin) {
    begin(gin);
}

#[inline(never)]
extern "C" fn gin_block_put_signal(
    gin: &Gin,
    peer: usize,
    to: &Window<u8>,
    from: &Window<u8>,
    signal: usize,
) -> u32 {
    status(gin, gin.put_signal(gin.block(), peer, *to, *from, Signal::new(signal)))
}

#[inline(never)]
extern "C" fn gin_block_wait_next_from(gin: &Gin, sender: usize, signal: usize) -> u32 {
    status(gin, gin.wait_next_from(gin.block(), sender, Signal::new(signal)))
}

/// One block puts `send` into the next rank's `recv` with signal 0, and waits for signal `awaited` from
/// the previous rank. It stores the two calls' statuses.
///
/// # Safety
/// `statuses` has room for two words.
#[unsafe(no_mangle)]
#[allow(improper_ctypes_definitions)] // Kernel parameters have the same layout on the host.
unsafe extern "ptx-kernel" fn extern_shift(
    gin: Gin,
    send: Window<u8>,
    recv: Window<u8>,
    awaited: usize,
    statuses: *mut [u32; 2],
) {
    gin_begin(&gin);
    let next = (gin.rank() + 1) % gin.world_size();
    let previous = (gin.rank() + gin.world_size() - 1) % gin.world_size();
    let put = gin_block_put_signal(&gin, next, &recv, &send, 0);
    let wait = gin_block_wait_next_from(&gin, previous, awaited);
    if gin.block().member() == 0 {
        // SAFETY: the caller's contract.
        unsafe { statuses.write([put, wait]) };
    }
}
