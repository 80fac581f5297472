//! Floating-point instructions that `core` does not offer.

use core::arch::asm;

macro_rules! instructions {
    ($($name:ident($($argument:ident),+): $float:ty, $reg:ident = $text:literal;)+) => {$(
        #[inline(always)]
        pub fn $name($($argument: $float),+) -> $float {
            let bits;
            // SAFETY: arithmetic on registers.
            unsafe {
                asm!($text, out($reg) bits, $(in($reg) $argument.to_bits(),)+
                    options(pure, nomem, nostack));
            }
            <$float>::from_bits(bits)
        }
    )+};
}

instructions! {
    sqrt_f32(x): f32, reg32 = "sqrt.rn.f32 {}, {};";
    floor_f32(x): f32, reg32 = "cvt.rmi.f32.f32 {}, {};";
    ceil_f32(x): f32, reg32 = "cvt.rpi.f32.f32 {}, {};";
    trunc_f32(x): f32, reg32 = "cvt.rzi.f32.f32 {}, {};";
    round_f32(x): f32, reg32 = "cvt.rni.f32.f32 {}, {};";
    mul_add_f32(x, y, z): f32, reg32 = "fma.rn.f32 {}, {}, {}, {};";
    sqrt_f64(x): f64, reg64 = "sqrt.rn.f64 {}, {};";
    floor_f64(x): f64, reg64 = "cvt.rmi.f64.f64 {}, {};";
    ceil_f64(x): f64, reg64 = "cvt.rpi.f64.f64 {}, {};";
    trunc_f64(x): f64, reg64 = "cvt.rzi.f64.f64 {}, {};";
    round_f64(x): f64, reg64 = "cvt.rni.f64.f64 {}, {};";
    mul_add_f64(x, y, z): f64, reg64 = "fma.rn.f64 {}, {}, {}, {};";
    rsqrt(x): f32, reg32 = "rsqrt.approx.f32 {}, {};";
    exp2(x): f32, reg32 = "ex2.approx.f32 {}, {};";
    log2(x): f32, reg32 = "lg2.approx.f32 {}, {};";
    sin(x): f32, reg32 = "sin.approx.f32 {}, {};";
    cos(x): f32, reg32 = "cos.approx.f32 {}, {};";
}

/// Conversions that this GPU has an instruction for. `None` sends the caller to software.
macro_rules! conversions {
    ($($name:ident($from:ty, $from_reg:ident) -> $to:ty, $to_reg:ident if $has:meta => $text:literal;)+) => {$(
        #[inline(always)]
        pub fn $name(bits: $from) -> Option<$to> {
            if !cfg!($has) {
                return None;
            }
            let result;
            // SAFETY: arithmetic on registers.
            unsafe {
                asm!($text, out($to_reg) result, in($from_reg) bits, options(pure, nomem, nostack));
            }
            Some(result)
        }
    )+};
}

/// Conversions of two values in one instruction. The first value goes to the low half.
macro_rules! pair_conversions {
    ($($name:ident -> $to:ty, $to_reg:ident => $text:literal;)+) => {$(
        #[inline(always)]
        pub fn $name([low, high]: [u32; 2]) -> Option<$to> {
            if !cfg!(gin_sm90) {
                return None;
            }
            let result;
            // SAFETY: arithmetic on registers.
            unsafe {
                asm!($text, out($to_reg) result, in(reg32) high, in(reg32) low,
                    options(pure, nomem, nostack));
            }
            Some(result)
        }
    )+};
}

pair_conversions! {
    narrow_bf16_pair -> u32, reg32 => "cvt.rn.bf16x2.f32 {}, {}, {};";
    narrow_e4m3_pair -> u16, reg16 => "cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};";
}

conversions! {
    narrow_f16(u32, reg32) -> u16, reg16 if all() => "cvt.rn.f16.f32 {}, {};";
    narrow_bf16(u32, reg32) -> u16, reg16 if gin_sm90 => "cvt.rn.bf16.f32 {}, {};";
    narrow_e4m3(u32, reg32) -> u16, reg16 if gin_sm90 => "cvt.rn.satfinite.e4m3x2.f32 {}, 0f00000000, {};";
    narrow_e5m2(u32, reg32) -> u16, reg16 if gin_sm90 => "cvt.rn.satfinite.e5m2x2.f32 {}, 0f00000000, {};";
    widen_f16(u16, reg16) -> u32, reg32 if all() => "cvt.f32.f16 {}, {};";
    e4m3_to_f16(u16, reg16) -> u32, reg32 if gin_sm90 => "cvt.rn.f16x2.e4m3x2 {}, {};";
}
