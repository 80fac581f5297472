//! The cooperative memory copy that the direct path, the inbox and `Group::copy` use.
//!
//! It copies an unaligned head, then a body in 16-byte stores, and then a tail, however the two
//! sides are aligned. On the CPU backend a group's threads share one core, so one of them copies it all.

mod inline;

pub(crate) use inline::InlineCopy;

use crate::arch::{self, Scope, TILE_UNITS, WARP, atomic32, atomic64};
use bytemuck::Pod;

/// The shortest copy that has a body. A shorter one is all tail.
const LEAST_WITH_BODY: usize = 32;
/// A thread copies up to this many bytes by itself faster than its warp can divide them.
pub const SINGLE_THREAD_BYTES: u64 = 64;

/// The threads that share one copy, and the caller's place among them.
#[derive(Clone, Copy)]
pub struct CopyGroup {
    pub member: u32,
    pub size: u32,
}

impl CopyGroup {
    pub const ALONE: Self = Self { member: 0, size: 1 };

    /// Copies the caller's share of `len` bytes in units of `T`, which `load` reads from an
    /// address. It starts two loads before it waits for the first.
    #[inline(always)]
    fn each<T: Pod>(self, to: u64, from: u64, len: usize, load: impl Fn(u64) -> T) {
        let [first, step] = [self.member, self.size].map(|units| units * size_of::<T>() as u32);
        let mut to = to + u64::from(first);
        let mut from = from + u64::from(first);
        let mut left = len as i64 - i64::from(first);
        while left > 0 {
            let has_second = i64::from(step) < left;
            let a = load(from);
            let b = if has_second { load(from + u64::from(step)) } else { T::zeroed() };
            // SAFETY: callers in this file pass `len` aligned, writable bytes.
            let store =
                |at: u64, value| unsafe { arch::store(at as *mut T, value, size_of::<T>()) };
            store(to, a);
            if has_second {
                store(to + u64::from(step), b);
            }
            let stride = u64::from(2 * step);
            (to, from, left) = (to + stride, from + stride, left - stride as i64);
        }
    }

    /// Copies the caller's share in units of `T`.
    ///
    /// # Safety
    /// As for `copy`, and both addresses and the length are multiples of `T`'s size.
    #[inline(always)]
    unsafe fn units<T: Pod>(self, to: u64, from: u64, len: usize) {
        // SAFETY: the caller's contract.
        self.each::<T>(to, from, len, |at| unsafe { arch::load_fresh(at as *const T) });
    }

    /// Copies the caller's share of an aligned body. Each team of `LANES` members takes tiles of
    /// `TILE_UNITS` rows, and a row has 16 bytes for each of them.
    ///
    /// # Safety
    /// As for `units`, and the group has at least `LANES` members.
    #[inline(always)]
    unsafe fn tiles<const LANES: u32>(self, [start, offset]: [u64; 2], from: u64, len: usize) {
        let row = 16 * LANES;
        let team = self.member / LANES;
        let teams = self.size / LANES;
        let first = team * TILE_UNITS * row + self.member % LANES * 16;
        let step = teams * TILE_UNITS * row;
        let mut at = if team < teams { u64::from(first) } else { len as u64 };
        while at < len as u64 {
            arch::keep_rolled();
            let end = (len as u64 - at).min(1 << 16) as u32;
            // SAFETY: the caller's contract, and `end` is inside.
            unsafe { arch::copy_tile([start, offset + at], from + at, row, end) };
            at += u64::from(step);
        }
    }

    /// Copies the caller's share. It is kept out of line, since a kernel may have many puts.
    ///
    /// # Safety
    /// `len` bytes are readable at `from` and writable at `to`.
    #[inline(never)]
    pub unsafe fn copy(self, to: u64, from: u64, len: usize) {
        // The simulator runs the code that a GPU runs.
        #[cfg(not(target_arch = "nvptx64"))]
        if len >= LEAST_WITH_BODY && !crate::observe::is_on() {
            if self.member == 0 {
                // SAFETY: the caller's contract.
                unsafe { arch::copy_bytes(to as _, from as _, len) };
            }
            return;
        }
        // SAFETY: the caller's contract.
        unsafe { self.copy_share(to, from, len) }
    }

    /// `copy` as a GPU does it, with a share for each member. It stores each byte once.
    ///
    /// # Safety
    /// As for `copy`.
    #[inline(always)]
    pub(crate) unsafe fn copy_share(self, to: u64, from: u64, len: usize) {
        let mut head = 0;
        let mut body = len;
        if !(to | from | len as u64).is_multiple_of(16) {
            body = 0;
            if len >= LEAST_WITH_BODY {
                head = (to.wrapping_neg() % 16) as usize;
                // A source that is misaligned by `skew` is read in whole words, which must not reach
                // outside it.
                let skew = (from as usize + head) % 8;
                head += if head < skew { 16 } else { 0 };
                body = (len - head - (8 - skew) % 8) / 16 * 16;
            }
            let tail = head + body;
            // The edges go to the last members, who have the least of a short body to copy.
            let from_last = Self { member: self.size - 1 - self.member, ..self };
            // SAFETY: both lie inside.
            unsafe {
                if head != 0 {
                    from_last.edge(to, from, head);
                }
                from_last.edge(to + tail as u64, from + tail as u64, len - tail);
            }
        }
        // The body needs the most registers, so it comes last, when nothing else is live.
        // SAFETY: it lies inside, as do the words around it, and its destination is aligned.
        unsafe { self.body(to + head as u64, from + head as u64, body) };
    }

    /// A slower `copy` that takes a third of the registers. It moves one unit at a time: the widest to
    /// which both addresses and the length are aligned. It reads through the L1 cache, so the caller must
    /// have acquired the source.
    ///
    /// # Safety
    /// As for `copy`.
    #[inline(always)]
    pub unsafe fn copy_in_few_registers(self, to: u64, from: u64, len: u32) {
        // SAFETY: the caller's contract, and each arm has the alignment that it needs.
        unsafe {
            match (to as u32 | from as u32 | len).trailing_zeros() {
                4.. => self.one_by_one::<[u64; 2]>(to, from, len),
                3 => self.one_by_one::<u64>(to, from, len),
                2 => self.one_by_one::<u32>(to, from, len),
                _ => self.one_by_one::<u8>(to, from, len),
            }
        }
    }

    /// Copies the caller's share with one load in flight.
    ///
    /// # Safety
    /// As for `units`.
    #[inline(always)]
    unsafe fn one_by_one<T: Pod>(self, to: u64, from: u64, len: u32) {
        let first = self.member * size_of::<T>() as u32;
        let step = self.size * size_of::<T>() as u32;
        let mut to = to + u64::from(first);
        let mut from = from + u64::from(first);
        let mut left = len as i32 - first as i32;
        while left > 0 {
            arch::keep_rolled();
            // SAFETY: the caller's contract.
            unsafe {
                arch::store(
                    to as *mut T,
                    arch::load(from as *const T, size_of::<T>()),
                    size_of::<T>(),
                )
            };
            to += u64::from(step);
            from += u64::from(step);
            left -= step as i32;
        }
    }

    /// Copies the caller's share of a head or a tail, in the widest units that its alignment
    /// allows.
    ///
    /// # Safety
    /// As for `copy`.
    #[inline(always)]
    unsafe fn edge(self, to: u64, from: u64, len: usize) {
        // SAFETY: the caller's contract, and each arm has the alignment that it needs.
        unsafe {
            match (to | from | len as u64).trailing_zeros() {
                3.. => self.units::<u64>(to, from, len),
                2 => self.units::<u32>(to, from, len),
                _ => self.units::<u8>(to, from, len),
            }
        }
    }

    /// Copies the caller's share of the body. A misaligned source is loaded in words and shifted.
    ///
    /// # Safety
    /// As for `copy`. `to` and `len` are multiples of 16, and the whole words that the source
    /// touches are readable.
    #[inline(always)]
    unsafe fn body(self, to: u64, from: u64, len: usize) {
        if from.is_multiple_of(16) {
            // SAFETY: the caller's contract.
            return unsafe {
                match self.size {
                    WARP.. => self.tiles::<WARP>([to, 0], from, len),
                    _ => self.tiles::<1>([to, 0], from, len),
                }
            };
        }
        let shift = from as u32 % 8 * 8;
        let join = |low: u64, high: u64| low >> shift | (high << 1) << (63 - shift);
        let load = |words: u64| {
            // SAFETY: the caller's contract. The third word is touched only by a skewed source.
            let word = |at: usize| unsafe { arch::load_fresh((words as *const u64).add(at)) };
            let low = word(0);
            let middle = word(1);
            let high = if shift == 0 { 0 } else { word(2) };
            [join(low, middle), join(middle, high)]
        };
        self.each(to, from & !7, len, load);
    }
}

/// Writes the first `len` bytes of `value`, with one store if they are an aligned integer.
///
/// # Safety
/// `len` bytes at `to` are writable, and `len` is at most 8.
#[inline(always)]
pub(crate) unsafe fn store_value(to: u64, value: u64, len: u64) {
    // SAFETY: the caller's contract, and each guard checks the alignment.
    unsafe {
        match len {
            8 if to.is_multiple_of(8) => atomic64::store(to as _, value, Scope::System),
            4 if to.is_multiple_of(4) => atomic32::store(to as _, value as u32, Scope::System),
            2 if to.is_multiple_of(2) => arch::store(to as _, value as u16, 2),
            _ => {
                for at in 0..len {
                    arch::keep_rolled();
                    arch::store((to + at) as _, (value >> (8 * at)) as u8, 1);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        unsafe fn in_two_halves(group: CopyGroup, to: u64, from: u64, len: usize) {
            let split = |address: u64| [address - address % 16, address % 16];
            // SAFETY: the caller's contract.
            unsafe {
                InlineCopy::begin(group, group.size == 1, split(to), split(from), len as u64)
                    .finish()
            }
        }
        check_every_alignment_and_length(CopyGroup::copy);
        check_every_alignment_and_length(CopyGroup::copy_share);
        check_every_alignment_and_length(in_two_halves);
    }

    fn check_every_alignment_and_length(copy: unsafe fn(CopyGroup, u64, u64, usize)) {
        #[derive(Clone, Copy)]
        #[repr(align(16))]
        struct Memory([u8; 9024]);

        let source = Memory(core::array::from_fn(|at| (at % 251) as u8 + 1));
        const SIZES: [u32; 5] = [1, 3, 32, 40, 64];
        let skewed = (0..256).map(|case| (case % 16, case / 16, SIZES[case % 5]));
        let aligned = SIZES.into_iter().flat_map(|size| [(0, 0, size), (8, 8, size), (0, 8, size)]);
        for (to, from, size) in skewed.chain(aligned) {
            for len in (0..100).chain([239, 504, 512, 520, 1024, 4200, 8992, 9000]) {
                let mut got = Memory([0; 9024]);
                let mut expected = [0; 9024];
                expected[to..to + len].copy_from_slice(&source.0[from..from + len]);
                let remote_address = got.0.as_mut_ptr() as u64;
                let here = source.0.as_ptr() as u64;
                for member in 0..size {
                    // SAFETY: both ranges lie inside their arrays.
                    unsafe {
                        copy(
                            CopyGroup { member, size },
                            remote_address + to as u64,
                            here + from as u64,
                            len,
                        )
                    };
                }
                assert_eq!(got.0, expected, "{len} bytes from {from} to {to} by {size}");
            }
        }
    }
}
