//! Floating-point functions, from `std`.

macro_rules! from_std {
    ($($name:ident($($argument:ident),+): $float:ty = $method:ident;)+) => {$(
        #[inline]
        pub fn $name($($argument: $float),+) -> $float {
            <$float>::$method($($argument),+)
        }
    )+};
}

from_std! {
    sqrt_f32(x): f32 = sqrt;
    floor_f32(x): f32 = floor;
    ceil_f32(x): f32 = ceil;
    trunc_f32(x): f32 = trunc;
    round_f32(x): f32 = round_ties_even;
    mul_add_f32(x, y, z): f32 = mul_add;
    sqrt_f64(x): f64 = sqrt;
    floor_f64(x): f64 = floor;
    ceil_f64(x): f64 = ceil;
    trunc_f64(x): f64 = trunc;
    round_f64(x): f64 = round_ties_even;
    mul_add_f64(x, y, z): f64 = mul_add;
    exp2(x): f32 = exp2;
    log2(x): f32 = log2;
    sin(x): f32 = sin;
    cos(x): f32 = cos;
}

#[inline]
pub fn rsqrt(x: f32) -> f32 {
    x.sqrt().recip()
}

/// There are no conversion instructions here, so every caller goes to software.
#[inline]
pub fn no_instruction<From, To>(_bits: From) -> Option<To> {
    None
}

pub use {
    no_instruction as e4m3_to_f16, no_instruction as narrow_bf16,
    no_instruction as narrow_bf16_pair, no_instruction as narrow_e4m3_pair,
    no_instruction as narrow_e4m3, no_instruction as narrow_e5m2, no_instruction as narrow_f16,
    no_instruction as widen_f16,
};
