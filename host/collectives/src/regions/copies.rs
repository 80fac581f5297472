//! Cuts the copy of one region into jobs for the kernel's warps.

use super::pattern::RegionView;
use gin_region_kernels::tables::{CopyJob, NONE, RowLayout};
use gin_region_kernels::{LONG_ROW, tile_side};

/// The loads that a warp makes in one pass of its copy loop.
pub const LOADS_PER_PASS: usize = 128;

/// The source or the destination of a copy: a region's points in one of a launch's arrays.
#[derive(Clone, Copy)]
pub struct CopyOperand {
    pub array: u32,
    /// The byte at which the view's point 0 is.
    pub base: usize,
    /// As [`RowLayout::odd_round_offset`], in bytes.
    pub odd_round_offset: usize,
    pub view: RegionView,
}

impl CopyOperand {
    /// The layout of its rows, counted in bytes.
    pub fn place(self, point_bytes: usize, stride: usize) -> RowLayout {
        let RegionView { start, is_listed, .. } = self.view;
        let (start, list) = if is_listed { (0, start as u32) } else { (start, NONE) };
        RowLayout {
            start: self.base + start * point_bytes,
            stride,
            odd_round_offset: self.odd_round_offset,
            array: self.array,
            list,
        }
    }
}

/// A dimension of a copy, with its strides in bytes.
#[derive(Clone, Copy)]
struct Dimension {
    len: usize,
    to: usize,
    from: usize,
}

const FLAT: Dimension = Dimension { len: 1, to: 0, from: 0 };

/// A copy of rows, which may be repeated over planes in two more dimensions. All is counted in
/// bytes.
pub struct StridedCopy {
    to: RowLayout,
    from: RowLayout,
    rows: usize,
    width: usize,
    planes: [Dimension; 2],
    unit: usize,
    transposes: bool,
}

impl StridedCopy {
    /// Makes the rows as long as both ends allow, and the accesses as wide.
    pub fn new(extent: [usize; 3], point_bytes: usize, to: CopyOperand, from: CopyOperand) -> Self {
        let is_listed = to.view.is_listed || from.view.is_listed;
        let stride = |end: CopyOperand, at: usize| end.view.strides[at] * point_bytes;
        let mut dimensions: Vec<_> = (0..3)
            .filter(|&at| extent[at] > 1)
            .map(|at| Dimension { len: extent[at], to: stride(to, at), from: stride(from, at) })
            .collect();
        dimensions.sort_by_key(|dimension| dimension.to);
        // A point's bytes are the innermost dimension.
        dimensions.insert(0, Dimension { len: point_bytes, to: 1, from: 1 });
        dimensions.dedup_by(|outer, inner| {
            let continues =
                (outer.to, outer.from) == (inner.to * inner.len, inner.from * inner.len);
            inner.len *= if continues && !is_listed { outer.len } else { 1 };
            continues && !is_listed
        });
        let mut width = dimensions.remove(0).len;

        let down = dimensions.first().copied().unwrap_or(FLAT);
        let across = dimensions.iter().skip(1).position(|dimension| dimension.from == point_bytes);
        let across = across.filter(|_| down.to == point_bytes && [4, 8, 16].contains(&point_bytes));
        let (rows, to_stride) = if let Some(across) = across {
            let across = dimensions.remove(across + 1);
            width *= across.len;
            (dimensions.remove(0), across.to)
        } else {
            // Each plane takes at least one job. So if planes are thin, the longest dimension
            // becomes the rows.
            if down.len * width < LONG_ROW {
                dimensions.sort_by_key(|dimension| std::cmp::Reverse(dimension.len));
            }
            let rows = if dimensions.is_empty() { FLAT } else { dimensions.remove(0) };
            (rows, rows.to)
        };

        let to = to.place(point_bytes, to_stride);
        let from = from.place(point_bytes, rows.from);
        let planes = [0, 1].map(|at| dimensions.get(at).copied().unwrap_or(FLAT));
        let steps = planes.iter().fold(width | 16, |bits, plane| bits | plane.to | plane.from);
        let bits = [to, from]
            .iter()
            .fold(steps, |bits, at| bits | at.start | at.stride | at.odd_round_offset);
        let unit = if across.is_some() { point_bytes } else { 1 << bits.trailing_zeros() };
        Self { to, from, rows: rows.len, width, planes, unit, transposes: across.is_some() }
    }

    fn bytes_per_load(&self) -> usize {
        if self.width >= LONG_ROW && !self.transposes { 16 } else { self.unit }
    }

    /// The number of loads that it takes, which is the measure of its work.
    pub fn loads(&self) -> usize {
        self.width.div_ceil(self.bytes_per_load())
            * self.rows
            * self.planes[0].len
            * self.planes[1].len
    }

    /// Adds jobs of about `quota` loads each. Their other fields are those of `template`.
    pub fn cut(&self, quota: usize, template: CopyJob, jobs: &mut Vec<CopyJob>) {
        let unit = self.unit;
        let side = tile_side(self.unit);
        let (least_rows, least_width) =
            if self.transposes { (side, side) } else { (1, LOADS_PER_PASS) };
        let quota = quota * self.bytes_per_load() / unit;
        let width = self.width / unit;
        let even_cut = |len: usize, most: usize, multiple: usize| {
            len.div_ceil(len.div_ceil(most.max(multiple))).next_multiple_of(multiple).min(len)
        };
        let job_width = even_cut(width, quota / least_rows.min(self.rows), least_width);
        let job_rows = even_cut(self.rows, quota / job_width, least_rows);

        let corner = |place: RowLayout, plane: usize, row: usize, column: usize| {
            let (skipped, list) = match place.list {
                NONE => (row * place.stride, NONE),
                list => (0, list + row as u32),
            };
            let start = (place.start + plane + skipped) / unit + column;
            RowLayout {
                start,
                stride: place.stride / unit,
                odd_round_offset: place.odd_round_offset / unit,
                list,
                ..place
            }
        };
        let [inner, outer] = self.planes;
        for plane in 0..inner.len * outer.len {
            let near = plane % inner.len;
            let far = plane / inner.len;
            for row in (0..self.rows).step_by(job_rows) {
                for column in (0..width).step_by(job_width) {
                    let there = if self.transposes { (column, row) } else { (row, column) };
                    jobs.push(CopyJob {
                        to: corner(self.to, near * inner.to + far * outer.to, there.0, there.1),
                        from: corner(self.from, near * inner.from + far * outer.from, row, column),
                        rows: job_rows.min(self.rows - row) as u32,
                        width: job_width.min(width - column) as u32,
                        unit: unit as u32,
                        transposes: self.transposes.into(),
                        ..template
                    });
                }
            }
        }
    }
}
