//! The host's copies to and from windows and buffers in host memory.
//!
//! Peers and other threads may use the same bytes meanwhile. So every access is atomic, as a CPU
//! kernel's are, and a race gives unspecified values and no undefined behaviour.

use gin_proxy::{Allocation, Memory};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

/// Splits `len` bytes at `offset` into the bytes before the first aligned word, the words, and the rest.
fn cells(memory: &Allocation, offset: u64, len: usize) -> (&[AtomicU8], &[AtomicU64], &[AtomicU8]) {
    assert!(memory.memory() == Memory::Host && memory.holds(offset, len as u64));
    let start = (memory.address() + offset) as *const AtomicU8;
    // SAFETY: the range is inside host memory that `memory` keeps, and any bits are valid atomics.
    unsafe { std::slice::from_raw_parts(start, len).align_to() }
}

/// Copies the bytes at `offset` in `from`. It panics unless they are inside host memory.
pub fn read(from: &Allocation, offset: u64, to: &mut [u8]) {
    let (head, words, tail) = cells(from, offset, to.len());
    let (to_head, rest) = to.split_at_mut(head.len());
    let (to_words, to_tail) = rest.split_at_mut(size_of_val(words));
    for (to, from) in bytemuck::cast_slice_mut::<_, [u8; 8]>(to_words).iter_mut().zip(words) {
        *to = from.load(Relaxed).to_ne_bytes();
    }
    for (to, from) in to_head.iter_mut().chain(to_tail).zip(head.iter().chain(tail)) {
        *to = from.load(Relaxed);
    }
}

/// Copies `from` to `offset` in `to`. It panics unless that range is inside host memory.
pub fn write(to: &Allocation, offset: u64, from: &[u8]) {
    let (head, words, tail) = cells(to, offset, from.len());
    let (from_head, rest) = from.split_at(head.len());
    let (from_words, from_tail) = rest.split_at(size_of_val(words));
    for (to, &from) in words.iter().zip(bytemuck::cast_slice::<_, [u8; 8]>(from_words)) {
        to.store(u64::from_ne_bytes(from), Relaxed);
    }
    for (to, &from) in head.iter().chain(tail).zip(from_head.iter().chain(from_tail)) {
        to.store(from, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_of_any_offset_and_length_touch_only_their_bytes() {
        let memory = Allocation::private(64).unwrap();
        for offset in 0..16 {
            for len in 0..32 {
                let data = Vec::from_iter(1..=len as u8);
                let mut expected = [0; 64];
                expected[offset..][..len].copy_from_slice(&data);
                memory.write_host(0, &[0; 64]);
                write(&memory, offset as u64, &data);
                let mut whole = [0; 64];
                memory.read_host(0, &mut whole);
                assert_eq!(whole, expected);

                let mut part = vec![0; len];
                read(&memory, offset as u64, &mut part);
                assert_eq!(part, data);
            }
        }
    }
}
