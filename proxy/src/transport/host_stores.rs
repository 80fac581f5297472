//! The CPU's stores to host memory that a kernel may be reading at the same time. The shm transport
//! and the staging agent apply requests with these.

use super::data_path::SIGNAL_SLOT;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

/// Adds to a word of the region in `slot`. Each word of the signal table has one writer, so it needs no
/// atomic addition. Any number of senders may share a word of a window.
///
/// # Safety
/// `word` is the address of a live, aligned word.
#[inline(always)]
pub unsafe fn add(slot: u32, word: u64, amount: u64) {
    // SAFETY: the caller's contract.
    let word = unsafe { AtomicU64::from_ptr(word as *mut u64) };
    // Partner of both releases: the acquire fence that ends a kernel's signal wait.
    if slot == SIGNAL_SLOT {
        word.store(word.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Release);
    } else {
        word.fetch_add(amount, Ordering::Release);
    }
}

/// Writes the first `len` bytes of `value`, with one store if they are an aligned integer.
///
/// # Safety
/// `len` bytes at `to` are writable, and `len` is at most 8.
#[inline(always)]
pub unsafe fn store_whole(to: u64, value: u64, len: usize) {
    // SAFETY: the caller's contract, and each guard checks the alignment.
    unsafe {
        match len {
            1 => AtomicU8::from_ptr(to as _).store(value as u8, Ordering::Relaxed),
            2 if to.is_multiple_of(2) => {
                AtomicU16::from_ptr(to as _).store(value as u16, Ordering::Relaxed)
            }
            4 if to.is_multiple_of(4) => {
                AtomicU32::from_ptr(to as _).store(value as u32, Ordering::Relaxed)
            }
            8 if to.is_multiple_of(8) => {
                AtomicU64::from_ptr(to as _).store(value, Ordering::Relaxed)
            }
            _ => (to as *mut u8).copy_from((&raw const value).cast(), len),
        }
    }
}

/// Stores each word whole and once. A `memcpy` may store some twice, and so bring back a packet that
/// its reader has already taken and cleared.
///
/// # Safety
/// Both ranges are live host memory, and `to` and `len` are multiples of 8.
#[inline]
pub unsafe fn store_packets(to: u64, from: u64, len: u64) {
    for at in (0..len).step_by(8) {
        // SAFETY: the caller's contract.
        unsafe {
            let packet = ((from + at) as *const u64).read_unaligned();
            AtomicU64::from_ptr((to + at) as _).store(packet, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, Instant};

    /// The senders add for long enough to be interrupted in mid-addition, even if they share one
    /// core.
    #[test]
    fn senders_that_share_a_word_of_a_window_lose_no_addition() {
        let word = AtomicU64::new(0);
        let end = Instant::now() + Duration::from_millis(300);
        let send = || {
            let mut sent = 0;
            while Instant::now() < end {
                for _ in 0..1000 {
                    // SAFETY: the word outlives the threads.
                    unsafe { add(SIGNAL_SLOT + 1, word.as_ptr() as u64, 1) };
                }
                sent += 1000;
            }
            sent
        };
        let sent: u64 = std::thread::scope(|scope| {
            let senders = [(); 3].map(|()| scope.spawn(send));
            senders.into_iter().map(|sender| sender.join().unwrap()).sum()
        });
        assert_eq!(word.into_inner(), sent);
    }
}
