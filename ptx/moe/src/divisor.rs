//! Division by a number that the host knows. A GPU has no instruction for it, and takes over a
//! hundred cycles. The host keeps all counts below 2^31.

use bytemuck::{Pod, Zeroable};

/// A number with its reciprocal, so that dividing by it is a multiplication and a shift.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Divisor {
    pub(crate) value: u32,
    /// 2^`shift` divided by `value`, rounded up.
    pub(crate) reciprocal: u32,
    pub(crate) shift: u32,
    pub(crate) padding: u32,
}

impl Divisor {
    /// `value` is below 2^31. Zero is allowed, but dividing by it gives nothing of use.
    pub fn new(value: usize) -> Self {
        let nonzero = value.max(1) as u64;
        let shift = 31 + nonzero.next_power_of_two().ilog2();
        let reciprocal = (1u64 << shift).div_ceil(nonzero) as u32;
        Self { value: value as u32, reciprocal, shift, padding: 0 }
    }

    #[inline(always)]
    pub fn get(self) -> usize {
        self.value as usize
    }

    /// The quotient and the remainder of `dividend`, which is below 2^31.
    #[inline(always)]
    pub fn divide(self, dividend: usize) -> (usize, usize) {
        let dividend = dividend as u32;
        let quotient = ((u64::from(dividend) * u64::from(self.reciprocal)) >> self.shift) as u32;
        (quotient as usize, (dividend - quotient * self.value) as usize)
    }
}

/// The quotient and the remainder by any other number, in 32 bits, since 64 are far slower still.
#[inline(always)]
pub(crate) fn divide(value: usize, by: usize) -> (usize, usize) {
    let value = value as u32;
    let by = (by as u32).max(1);
    ((value / by) as usize, (value % by) as usize)
}
