//! The memory of simulated ranks. It is private to this OS process, and takes no file descriptor.

use gin_base::error::Result;
use gin_proxy::{Allocation, Memory, SetupError};
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::sync::atomic::AtomicU64;

/// From this size on, such as for a table of signals, pages are taken only when they are touched.
const SPARSE_BYTES: u64 = 64 << 10;
/// The alignment that a GPU gives. It also keeps a run from depending on where memory happens to be.
const ALIGNMENT: u64 = 256;

/// Allocates zeroed memory.
pub fn allocate(bytes: u64) -> Result<Allocation> {
    if bytes >= SPARSE_BYTES {
        let mapping = sparse_mapping(bytes as usize)
            .map_err(SetupError::during(format_args!("allocating {bytes} bytes of host memory")))?;
        let address = mapping.as_mut_ptr() as u64;
        // SAFETY: the mapping is writable for as long as it is owned.
        return Ok(unsafe { Allocation::new(address, address, bytes, Memory::Host, mapping) });
    }
    let words: Vec<_> = (0..(bytes + ALIGNMENT).div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
    let address = (words.as_ptr() as u64).next_multiple_of(ALIGNMENT);
    // SAFETY: the bytes lie within the vector's atomics, which stay where they are.
    Ok(unsafe { Allocation::new(address, address, bytes, Memory::Host, words) })
}

/// Maps zeroed memory, of which only the small pages that are touched cost anything.
pub fn sparse_mapping(bytes: usize) -> std::io::Result<MmapRaw> {
    let mapping = MmapRaw::from(MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?);
    let _ = mapping.advise(Advice::NoHugePage); // It fails on a system that has no huge pages.
    Ok(mapping)
}
