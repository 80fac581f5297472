//! Simulated ranks' memory, which is private to the process and takes no file descriptor.

use crate::driver::stacks::sparse_mapping;
use gin_base::error::Result;
use gin_proxy::{Allocation, Memory, SetupError};
use std::sync::atomic::AtomicU64;

/// From this size on, such as for a table of signals, pages are taken only when touched.
const SPARSE_BYTES: u64 = 64 << 10;
/// As on a GPU. It also keeps a run from depending on where memory happens to be.
const ALIGNMENT: u64 = 256;

/// Zeroed.
pub fn allocate(bytes: u64) -> Result<Allocation> {
    if bytes >= SPARSE_BYTES {
        let mapping = sparse_mapping(bytes as usize)
            .map_err(SetupError::during(format_args!("allocating {bytes} bytes of host memory")))?;
        let address = mapping.as_mut_ptr() as u64;
        // SAFETY: the mapping is writable for as long as it is owned.
        return Ok(unsafe { Allocation::new(address, address, bytes, Memory::Host, mapping) });
    }
    let words = Vec::from_iter((0..(bytes + ALIGNMENT).div_ceil(8)).map(|_| AtomicU64::new(0)));
    let address = (words.as_ptr() as u64).next_multiple_of(ALIGNMENT);
    // SAFETY: the bytes lie within the vector's atomics, which stay where they are.
    Ok(unsafe { Allocation::new(address, address, bytes, Memory::Host, words) })
}
