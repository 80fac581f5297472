//! The settings of a plan for transposes.

use super::layout::{Axis, Layout};

/// The grid of some [`Pencils`](crate::Pencils), and how they lie in memory. A team's members give the same, except for
/// `report` and `sms`.
#[derive(Clone, Copy, Debug)]
pub struct PencilOptions {
    pub(super) layout: Layout,
    pub(super) in_place: bool,
    pub(super) report: bool,
    pub(super) sms: Option<usize>,
}

impl PencilOptions {
    /// A grid of `[x, y, z]` points on `[rows, columns]` members. Member `m` is in row `m / columns`.
    /// In every pencil, X is the fastest dimension and Z the slowest.
    pub fn new(grid: [usize; 3], process_grid: [usize; 2]) -> Self {
        let layout = Layout { grid, process_grid, orders: [[0, 1, 2]; 3], margins: [[0; 3]; 3] };
        Self { layout, in_place: false, report: false, sms: None }
    }

    /// Makes each pencil's own axis its fastest, as FFTs like it. The orders are XYZ, YZX and ZXY.
    #[must_use]
    pub fn axis_contiguous(self) -> Self {
        self.order(Axis::X, [0, 1, 2]).order(Axis::Y, [1, 2, 0]).order(Axis::Z, [2, 0, 1])
    }

    /// The dimensions of the `axis` pencils, from the fastest to the slowest.
    #[must_use]
    pub fn order(mut self, axis: Axis, order: [usize; 3]) -> Self {
        self.layout.orders[axis as usize] = order;
        self
    }

    /// Leaves room for a halo of these widths in X, Y and Z around the `axis` pencils. Transposes do
    /// not touch it.
    #[must_use]
    pub fn margins(mut self, axis: Axis, widths: [usize; 3]) -> Self {
        self.layout.margins[axis as usize] = widths;
        self
    }

    /// Lets a transpose have one window for its input and its output, or two that overlap. All data is then packed and unpacked.
    #[must_use]
    pub fn in_place(self, in_place: bool) -> Self {
        Self { in_place, ..self }
    }

    /// Times each transpose, for [`Pencils::report`](crate::Pencils::report).
    #[must_use]
    pub fn report(self, report: bool) -> Self {
        Self { report, ..self }
    }

    /// The most SMs that a launch takes. By default it is this rank's share of the GPU.
    #[must_use]
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }
}
