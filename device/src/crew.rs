//! The copy behind the direct path and a group's own copies. It stores 16 bytes at a time however the two sides are aligned.

use crate::arch;
use bytemuck::Pod;

/// A shorter copy may be all edges.
const LEAST_WITH_BODY: usize = 32;
/// A thread copies up to this many bytes by itself faster than its warp can divide them.
pub const SOLO_BYTES: u64 = 64;

/// The threads that share one copy, and the caller's place among them.
#[derive(Clone, Copy)]
pub struct Crew {
    pub member: u32,
    pub size: u32,
}

impl Crew {
    pub const ALONE: Self = Self { member: 0, size: 1 };

    /// Moves the caller's share of `len` bytes in units of `T`, which `load` gets from an address. It
    /// starts `N` loads before it waits for the first, and each takes registers from the kernel.
    #[inline(always)]
    fn each<T: Pod, const N: u32>(self, to: u64, from: u64, len: usize, load: impl Fn(u64) -> T) {
        let [first, step] = [self.member, self.size].map(|units| units * size_of::<T>() as u32);
        let (mut to, mut from) = (to + u64::from(first), from + u64::from(first));
        let mut left = len as i64 - i64::from(first);
        while left > 0 {
            // Spelled out, since the compiler would keep an array that a loop fills in memory.
            let near = left.min(i32::MAX.into()) as u32;
            let place =
                |turn: u32| (turn < N && turn * step < near).then_some(u64::from(turn * step));
            let fetch = |turn| place(turn).map_or(T::zeroed(), |at| load(from + at));
            // SAFETY: callers in this file pass `len` aligned, writable bytes.
            let store =
                |at: u64, value| unsafe { arch::store((to + at) as *mut T, value, size_of::<T>()) };
            let (a, b, c, d) = (load(from), fetch(1), fetch(2), fetch(3));
            store(0, a);
            let _ = (
                place(1).map(|at| store(at, b)),
                place(2).map(|at| store(at, c)),
                place(3).map(|at| store(at, d)),
            );
            let stride = u64::from(N * step);
            (to, from, left) = (to + stride, from + stride, left - stride as i64);
        }
    }

    /// # Safety
    /// As for `copy`, and both addresses and the length are multiples of `T`'s size.
    #[inline(always)]
    unsafe fn units<T: Pod, const N: u32>(self, to: u64, from: u64, len: usize) {
        // SAFETY: the caller's contract.
        self.each::<T, N>(to, from, len, |at| unsafe { arch::load_fresh(at as *const T) });
    }

    /// Copies the caller's share. It is kept out of line, since a kernel may have many puts.
    ///
    /// # Safety
    /// `len` bytes are readable at `from` and writable at `to`.
    #[inline(never)]
    pub unsafe fn copy(self, to: u64, from: u64, len: usize) {
        let (mut head, mut body) = (0, 0);
        if len >= LEAST_WITH_BODY {
            head = (to.wrapping_neg() % 16) as usize;
            // A skewed source is read in whole words, which must not reach outside it.
            let skew = (from as usize + head) % 8;
            head += if head < skew { 16 } else { 0 };
            body = (len - head - (8 - skew) % 8) / 16 * 16;
            // SAFETY: the body and the words around it lie inside, and its destination is aligned.
            unsafe { self.body(to + head as u64, from + head as u64, body) };
        }
        // SAFETY: both edges lie inside.
        unsafe {
            self.edge(to, from, head);
            self.edge(to + (head + body) as u64, from + (head + body) as u64, len - head - body);
        }
    }

    /// # Safety
    /// As for `copy`.
    #[inline(always)]
    unsafe fn edge(self, to: u64, from: u64, len: usize) {
        // SAFETY: the caller's contract, and each arm has the alignment that it needs.
        unsafe {
            match (to | from | len as u64).trailing_zeros() {
                3.. => self.units::<u64, 2>(to, from, len),
                2 => self.units::<u32, 2>(to, from, len),
                _ => self.units::<u8, 4>(to, from, len),
            }
        }
    }

    /// # Safety
    /// As for `copy`. `to` and `len` are multiples of 16, and the whole words that the source
    /// touches are readable.
    #[inline(always)]
    unsafe fn body(self, to: u64, from: u64, len: usize) {
        if from.is_multiple_of(16) {
            // SAFETY: the caller's contract.
            return unsafe { self.units::<[u64; 2], 4>(to, from, len) };
        }
        let shift = from as u32 % 8 * 8;
        let join = |low: u64, high: u64| low >> shift | (high << 1) << (63 - shift);
        let load = |words: u64| {
            // SAFETY: the caller's contract. The third word is touched only by a skewed source.
            let word = |at: usize| unsafe { arch::load_fresh((words as *const u64).add(at)) };
            let (low, middle, high) = (word(0), word(1), if shift == 0 { 0 } else { word(2) });
            [join(low, middle), join(middle, high)]
        };
        self.each::<_, 2>(to, from & !7, len, load);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        #[derive(Clone, Copy)]
        #[repr(align(16))]
        struct Memory([u8; 256]);

        let source = Memory(core::array::from_fn(|at| at as u8 | 1));
        for (to, from, size) in (0..256).map(|case| (case % 16, case / 16, [1, 3, 32][case % 3])) {
            for len in (0..100).chain([239]) {
                let (mut got, mut expected) = (Memory([0; 256]), [0; 256]);
                expected[to..to + len].copy_from_slice(&source.0[from..from + len]);
                let (there, here) = (got.0.as_mut_ptr() as u64, source.0.as_ptr() as u64);
                for member in 0..size {
                    // SAFETY: both ranges lie inside their arrays.
                    unsafe {
                        Crew { member, size }.copy(there + to as u64, here + from as u64, len)
                    };
                }
                assert_eq!(got.0, expected, "{len} bytes from {from} to {to} by {size}");
            }
        }
    }
}
