//! Kernels that convert and compute with floats.

use gin_device::prelude::*;

/// Stores each value's encoding in the four small formats.
#[kernel]
pub fn narrow(gin: Gin, values: Buffer<f32>, out: Buffer<[u16; 4]>) -> Result<(), Fault> {
    for at in gin.thread().grid_stride(values.len()) {
        let x = values.load(at)?;
        let eight = [F8E4M3::from_f32(x).to_bits(), F8E5M2::from_f32(x).to_bits()].map(u16::from);
        out.store(
            at,
            [F16::from_f32(x).to_bits(), Bf16::from_f32(x).to_bits(), eight[0], eight[1]],
        )?;
    }
    Ok(())
}

/// Stores the value of each encoding in the four small formats, and a sum and a product.
#[kernel]
pub fn widen(gin: Gin, out: Buffer<[f32; 6]>) -> Result<(), Fault> {
    for at in gin.thread().grid_stride(out.len()) {
        let half = F16::from_bits(at as u16);
        let brain = Bf16::from_bits(at as u16);
        let eight = [F8E4M3::from_bits(at as u8).to_f32(), F8E5M2::from_bits(at as u8).to_f32()];
        let sum = half + F16::from_f32(1.5);
        let product = -brain * Bf16::from_f32(3.0);
        out.store(at, [half.into(), brain.into(), eight[0], eight[1], sum.into(), product.into()])?;
    }
    Ok(())
}

/// Stores the approximate functions of each value, and the exact ones in both precisions.
#[kernel]
pub fn functions(
    gin: Gin,
    values: Buffer<f32>,
    close: Buffer<[f32; 9]>,
    single: Buffer<[f32; 6]>,
    double: Buffer<[f64; 6]>,
) -> Result<(), Fault> {
    fn exact<F: math::Float>(x: F, positive: F) -> [F; 6] {
        [
            math::sqrt(positive),
            math::floor(x),
            math::ceil(x),
            math::trunc(x),
            math::round_ties_even(x),
            math::mul_add(x, x, positive),
        ]
    }
    for at in gin.thread().grid_stride(values.len()) {
        let x = values.load(at)?;
        let positive = x.abs() + 1e-3;
        let far = x * 12_000.0;
        let relative =
            [math::exp(x), math::exp2(x), math::rsqrt(positive), math::powf(positive, 3.7)];
        let [a, b, c, d] = relative;
        close.store(
            at,
            [
                a,
                b,
                c,
                d,
                math::ln(positive),
                math::log2(positive),
                math::tanh(x / 16.0),
                math::sin(far),
                math::cos(far),
            ],
        )?;
        single.store(at, exact(x, positive))?;
        double.store(at, exact(f64::from(x), f64::from(positive)))?;
    }
    Ok(())
}
