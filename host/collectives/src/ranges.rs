//! Ranges of addresses. Buffers on the application's own memory can overlap without being the same one.

use gin_host::UntypedBuffer;
use std::ops::Range;

/// The addresses of the first `bytes` of `buffer`.
pub fn addresses(buffer: &UntypedBuffer, bytes: usize) -> Range<usize> {
    let start = buffer.as_ptr().addr();
    start..start + bytes
}

/// Whether two ranges share a byte.
pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
