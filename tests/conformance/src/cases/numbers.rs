//! Small floats against the `half` crate and the formats' definitions, and functions against `f64`.

use crate::rank::{Rank, assert_same};
use gin_rt::{Grid, Result};
use gin_test_kernels::numbers::*;
use half::{bf16, f16};

/// The value of a finite 8-bit encoding, from its definition.
fn value_of(bits: u8, mantissa_bits: i32) -> f32 {
    let exponent = i32::from(bits & 0x7f) >> mantissa_bits;
    let mantissa = i32::from(bits) & ((1 << mantissa_bits) - 1);
    let bias = (1 << (6 - mantissa_bits)) - 1;
    let fraction = mantissa as f32 / (1 << mantissa_bits) as f32;
    let magnitude = if exponent == 0 {
        fraction * 2f32.powi(1 - bias)
    } else {
        (1.0 + fraction) * 2f32.powi(exponent - bias)
    };
    if bits < 0x80 { magnitude } else { -magnitude }
}

/// The encoding of the nearest of `finite`, and the even one of two.
fn nearest(x: f32, finite: &[f32]) -> u16 {
    let above = finite.partition_point(|&value| value < x.abs()).clamp(1, finite.len() - 1);
    let middle = (finite[above - 1] + finite[above]) / 2.0;
    let up = x.abs() > middle || (x.abs() == middle && above % 2 == 0);
    (above - usize::from(!up)) as u16 | u16::from(x.is_sign_negative()) << 7
}

pub fn small_floats_round_to_nearest_even(rank: &Rank) -> Result<()> {
    // Every sign, exponent and top 4 bits of mantissa, with endings on and beside each format's ties.
    let endings =
        [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0x1_8000, 0x7_f000, 0x7_ffff];
    let values: Vec<_> = (0..1 << 13)
        .flat_map(|top| endings.map(|ending| f32::from_bits(top << 19 | ending)))
        .collect();
    let out = rank.buffer::<[u16; 4]>(values.len())?;
    rank.run::<narrow>(Grid::new(4, 64), (&rank.buffer_from(&values)?, &out))?;
    let [e4m3, e5m2] = [(0x7e, 3), (0x7b, 2)].map(|(largest, mantissa)| {
        (0..=largest).map(|bits| value_of(bits, mantissa)).collect::<Vec<_>>()
    });
    for (&x, got) in values.iter().zip(out.to_vec()?) {
        if x.is_nan() {
            assert!(
                f16::from_bits(got[0]).is_nan()
                    && bf16::from_bits(got[1]).is_nan()
                    && got[2] & 0x7f == 0x7f
                    && got[3] & 0x7f > 0x7c,
                "{got:x?}"
            );
        } else {
            assert_eq!(
                got,
                [
                    f16::from_f32(x).to_bits(),
                    bf16::from_f32(x).to_bits(),
                    nearest(x, &e4m3),
                    nearest(x, &e5m2)
                ],
                "{x:e}"
            );
        }
    }
    Ok(())
}

pub fn small_floats_widen_exactly(rank: &Rank) -> Result<()> {
    let out = rank.buffer::<[f32; 6]>(1 << 16)?;
    rank.run::<widen>(Grid::new(4, 64), (&out,))?;
    let reference = |bits: u16| {
        let half = f16::from_bits(bits);
        let brain = bf16::from_bits(bits);
        let byte = bits as u8;
        let e4m3 = if byte & 0x7f == 0x7f { f32::NAN } else { value_of(byte, 3) };
        let e5m2 = match byte & 0x7f {
            ..0x7c => value_of(byte, 2),
            0x7c => f32::INFINITY.copysign(value_of(byte, 2)),
            _ => f32::NAN,
        };
        [
            half.into(),
            brain.into(),
            e4m3,
            e5m2,
            (half + f16::from_f32(1.5)).into(),
            (-brain * bf16::from_f32(3.0)).into(),
        ]
    };
    let comparable =
        |values: [f32; 6]| values.map(|value| (!value.is_nan()).then_some(value.to_bits()));
    let got: Vec<_> = out.to_vec()?.into_iter().map(comparable).collect();
    assert_same(
        "the values",
        &got,
        &(0..=u16::MAX).map(reference).map(comparable).collect::<Vec<_>>(),
    );
    Ok(())
}

pub fn float_functions_keep_their_bounds(rank: &Rank) -> Result<()> {
    let values: Vec<_> = (-2000..=2000)
        .map(|step| if step % 2 == 0 { step as f32 / 25.0 } else { step as f32 / 1013.0 })
        .chain([0.5, 1.5, -2.5])
        .collect();
    let close = rank.buffer(values.len())?;
    let single = rank.buffer(values.len())?;
    let double = rank.buffer(values.len())?;
    rank.run::<functions>(
        Grid::new(2, 64),
        (&rank.buffer_from(&values)?, &close, &single, &double),
    )?;
    let close = close.to_vec()?;
    let single = single.to_vec()?;
    let double = double.to_vec()?;
    for (index, &narrow) in values.iter().enumerate() {
        let x = f64::from(narrow);
        let positive = f64::from(narrow.abs() + 1e-3);
        let far = f64::from(narrow * 12_000.0);
        let wanted = [
            x.exp(),
            x.exp2(),
            1.0 / positive.sqrt(),
            positive.powf(3.7f32.into()),
            positive.ln(),
            positive.log2(),
            (x / 16.0).tanh(),
            far.sin(),
            far.cos(),
        ];
        for (function, (got, wanted)) in close[index].into_iter().zip(wanted).enumerate() {
            let scale = if function < 4 { wanted } else { wanted.abs().max(1.0) };
            assert!(
                (f64::from(got) - wanted).abs() < 1e-5 * scale,
                "function {function} of {x} is {got} and should be {wanted}"
            );
        }
        let exact = [
            positive.sqrt(),
            x.floor(),
            x.ceil(),
            x.trunc(),
            x.round_ties_even(),
            x.mul_add(x, positive),
        ];
        assert_eq!((single[index], double[index]), (exact.map(|value| value as f32), exact), "{x}");
    }
    Ok(())
}
