//! The shapes and the data of the grid benchmarks.

use crate::Result;
use crate::collectives::Domain;
use crate::command::bench::benchmark::Request;
use crate::command::bench::flags::Dtype;
use std::array;

/// The settings that both grid benchmarks have.
///
/// These collectives only move elements, so an element of any type is represented as 16-bit words.
#[derive(Debug)]
pub struct Cubes {
    /// The bytes of one rank's part of a field.
    pub sizes: Vec<usize>,
    /// The 16-bit words in an element.
    pub words: usize,
    pub sms: Option<usize>,
}

impl Cubes {
    pub fn new(request: &Request, default_sizes: &[usize]) -> Result<Self> {
        let flags = &request.flags.collective;
        let words = match flags.element_type()? {
            Dtype::F16 | Dtype::Bf16 => 1,
            Dtype::F32 | Dtype::I32 => 2,
            Dtype::F64 | Dtype::I64 => 4,
        };
        let default_sizes = if request.is_simulated { &[256] } else { default_sizes };
        let sizes = request.sizes().unwrap_or(default_sizes).to_vec();
        Ok(Self { sizes, words, sms: flags.sms })
    }

    pub fn element_bytes(&self) -> usize {
        self.words * size_of::<u16>()
    }

    /// The sides of a cube of about `bytes`. If its points are a power of two, it is instead the most
    /// cube-like box whose sides are powers of two.
    pub fn sides(&self, bytes: usize) -> [usize; 3] {
        let points = bytes / self.element_bytes();
        if points.is_power_of_two() {
            [2, 1, 0].map(|extra| 1 << ((points.ilog2() + extra) / 3))
        } else {
            [(points as f64).cbrt().round() as usize; 3]
        }
    }

    /// The local array of `domain`, which is part of a periodic grid with the sides `grid`.
    ///
    /// Each point in the domain's box, or up to `reach` points outside it, has a non-zero value that depends
    /// on its global position and on `field`. The rest are zero.
    pub fn array(
        &self,
        domain: &Domain<3>,
        grid: [usize; 3],
        reach: usize,
        field: usize,
    ) -> Vec<u16> {
        let mut array = vec![0; domain.len() * self.words];
        let [xs, ys, zs] = array::from_fn(|axis| {
            let first = domain.origin()[axis] as isize - reach as isize;
            first..first + (domain.extent()[axis] + 2 * reach) as isize
        });
        let wrap = |position: isize, axis: usize| position.rem_euclid(grid[axis] as isize) as usize;
        let x_stride = domain.strides()[0];
        for z in zs {
            for y in ys.clone() {
                let Some(start) = domain.index([xs.start, y, z]) else { continue };
                let global_row = (field * grid[2] + wrap(z, 2)) * grid[1] + wrap(y, 1);
                for (x, index) in xs.clone().zip((start..).step_by(x_stride)) {
                    let global_index = (global_row * grid[0] + wrap(x, 0)) as u64;
                    let hash = global_index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
                    for word in 0..self.words {
                        let value = (hash >> (48 - 16 * word)) as u16;
                        array[index * self.words + word] = value.max(1);
                    }
                }
            }
        }
        array
    }

    /// The number of elements in which two arrays differ.
    pub fn count_wrong(&self, got: &[u16], expected: &[u16]) -> u64 {
        let elements = got.chunks(self.words).zip(expected.chunks(self.words));
        elements.filter(|(got, expected)| got != expected).count() as u64
    }
}

/// A process grid of `ranks` whose sides are close to each other, with the shortest first.
pub fn balanced_grid<const D: usize>(ranks: usize) -> [usize; D] {
    let mut sides = [1; D];
    let mut remaining = ranks;
    for (axis, side) in sides.iter_mut().enumerate() {
        let axes_left = (D - axis) as u32;
        let candidates = (1..).take_while(|side: &usize| side.pow(axes_left) <= remaining);
        *side = candidates.filter(|&side| remaining.is_multiple_of(side)).last().unwrap_or(1);
        remaining /= *side;
    }
    sides
}

/// Writes sides as in `2x4`.
pub fn format_sides(sides: &[usize]) -> String {
    let sides: Vec<_> = sides.iter().map(usize::to_string).collect();
    sides.join("x")
}

#[cfg(test)]
mod tests {
    use super::balanced_grid;

    #[test]
    fn process_grids_are_balanced() {
        assert_eq!([1, 7, 8, 16].map(balanced_grid), [[1, 1, 1], [1, 1, 7], [2, 2, 2], [2, 2, 4]]);
        assert_eq!([2, 6, 16].map(balanced_grid), [[1, 2], [2, 3], [4, 4]]);
    }
}
