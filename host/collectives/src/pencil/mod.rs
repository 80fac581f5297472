//! Transposes of a 3-D grid that is cut into pencils.

mod layout;
mod report;

pub use layout::{Axis, Transpose};
pub use report::{TransposeReport, TransposeTimes};

use crate::plan::check_members_agree;
use crate::regions::{
    Domain, Field, Phase, Receive, RegionExchange, RequiredLengths, Settings, Transfer, overlap,
    refuse,
};
use bytemuck::Pod;
use gin_host::TypeName;
use gin_host::{Communicator, Result, Stream, Team, Window};
use gin_region_kernels::tables::state::SAMPLES;
use layout::Layout;
use std::marker::PhantomData;

/// The grid of some [`Pencils`], and how they lie in memory. A team's members give the same, except for
/// `report` and `sms`.
#[derive(Clone, Copy, Debug)]
pub struct PencilOptions {
    layout: Layout,
    in_place: bool,
    report: bool,
    sms: Option<usize>,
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

    /// Times each transpose, for [`Pencils::report`].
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

/// A plan that turns a grid of `T`s between X, Y and Z pencils.
///
/// ```
/// use gin_rt::collectives::{Axis, PencilOptions, Pencils, Transpose};
///
/// let y_pencils = gin_rt::run_local(2, &gin_rt::Config::default(), |comm| {
///     let options = PencilOptions::new([2, 2, 1], [2, 1]);
///     let pencils = Pencils::<f32>::new(comm, &comm.world()?, &options)?;
///     let x = comm.window(pencils.pencil(Axis::X).len())?;
///     let y = comm.window(pencils.pencil(Axis::Y).len())?;
///     x.write(0, &[[1.0, 2.0], [3.0, 4.0]][comm.rank()])?;
///     pencils.transpose(comm.stream(), Transpose::XToY, &y, &x)?;
///     comm.stream().synchronize()?;
///     y.to_vec()
/// })?;
/// assert_eq!(y_pencils, [[1.0, 3.0], [2.0, 4.0]]);
/// # Ok::<(), gin_rt::Error>(())
/// ```
pub struct Pencils<T> {
    regions: RegionExchange,
    options: PencilOptions,
    member: usize,
    /// For each axis.
    lengths: [RequiredLengths; 3],
    /// For each transpose, the points that go to other ranks.
    sent: [usize; 4],
    element: PhantomData<fn(T)>,
}

impl<T: Pod> Pencils<T> {
    /// Collective.
    pub fn new(comm: &Communicator, team: &Team, options: &PencilOptions) -> Result<Self> {
        const { assert!(size_of::<T>() > 0, "elements need a size") };
        let PencilOptions { layout, in_place, report, sms } = *options;
        let checked = layout.check(team.size(), size_of::<T>());
        let size = size_of::<T>();
        let element = TypeName::<T>::default();
        check_members_agree(
            comm,
            team,
            format_args!(
                "{layout:?}, in_place: {in_place}, {size}-byte elements of type {element}"
            ),
            checked,
        )?;

        let patterns = Transpose::ALL.map(|transpose| layout.pattern(transpose, team));
        let sent = patterns.each_ref().map(|pattern| {
            pattern
                .sends
                .iter()
                .filter(|transfer| transfer.peer != comm.rank())
                .map(Transfer::points)
                .sum()
        });
        let settings = Settings {
            fields: vec![Field { point_bytes: size, launch: 0, to: 0, from: 1 }],
            receive: if in_place { Receive::Packed } else { Receive::Auto },
            is_split: false,
            is_timed: report,
            sms,
        };
        let lengths = [Axis::X, Axis::Y, Axis::Z].map(|axis| {
            RequiredLengths::new(
                team,
                (0..team.size()).map(|member| layout.pencil(axis, member).len()),
            )
        });
        let regions = RegionExchange::new(comm, team, settings, Ok(patterns.into()))?;
        Ok(Self {
            regions,
            options: *options,
            member: team.rank(),
            lengths,
            sent,
            element: PhantomData,
        })
    }

    /// This rank's pencil along `axis`. With a halo, it also describes that pencil to a [`Halo`](super::Halo).
    pub fn pencil(&self, axis: Axis) -> Domain<3> {
        self.options.layout.pencil(axis, self.member)
    }

    /// The length of a window that holds any of this rank's pencils.
    pub fn max_len(&self) -> usize {
        [Axis::X, Axis::Y, Axis::Z]
            .map(|axis| self.pencil(axis).len())
            .into_iter()
            .fold(0, usize::max)
    }

    /// Queues a transpose of the pencils in `from` into those in `to`. Every member gives the same windows.
    pub fn transpose(
        &self,
        stream: &Stream,
        transpose: Transpose,
        to: &Window<T>,
        from: &Window<T>,
    ) -> Result<()> {
        let input = transpose.input();
        let output = transpose.output();
        for (name, axis, window) in [("input", input, from), ("output", output, to)] {
            let name = format_args!("the {name} of {transpose}");
            self.lengths[axis as usize].check(name, window, size_of::<T>())?;
        }
        let is_in_place = std::ptr::eq(to, from);
        if is_in_place && !self.options.in_place {
            refuse!(
                "{transpose} was given one window as its input and its output, which needs `in_place`"
            );
        }
        let used = |axis, window: &Window<T>| {
            let start = window.as_ptr().addr();
            start..start + self.pencil(axis).len() * size_of::<T>()
        };
        if !self.options.in_place && overlap(&used(input, from), &used(output, to)) {
            refuse!("the input and the output of {transpose} overlap, which needs `in_place`");
        }
        // With equal pencils this rank has no peers, and each point is already where it belongs.
        let is_done = is_in_place && self.pencil(input) == self.pencil(output);
        let phase = if is_done { Phase::Skip } else { Phase::Both };
        let to_id = to.id();
        let from_id = from.id();
        let description =
            format_args!("`transpose` {transpose} from window {from_id} to window {to_id}");
        self.regions.queue(stream, transpose as usize, phase, &[to, from], description)
    }

    /// The times of this rank's transposes. Synchronise their stream first.
    pub fn report(&self) -> Result<TransposeReport> {
        if !self.options.report {
            refuse!("the plan was made without `report`");
        }
        let mut sums = [[0; 3]; 4];
        for (number, sums) in sums.iter_mut().enumerate() {
            self.regions.state(number).read(SAMPLES, sums)?;
        }
        Ok(TransposeReport(Transpose::ALL.map(|it| {
            TransposeTimes::new(it, self.sent[it as usize] * size_of::<T>(), sums[it as usize])
        })))
    }

    /// Forgets the samples so far, such as those of a warm-up. Synchronise their stream first.
    pub fn reset_report(&self) -> Result<()> {
        for number in 0..4 {
            self.regions.state(number).write(SAMPLES, &[0; 3])?;
        }
        Ok(())
    }

    /// The device memory that this rank keeps for packed data.
    pub fn staging_bytes(&self) -> usize {
        self.regions.staging_bytes()
    }
}

impl<T> std::fmt::Debug for Pencils<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pencils({:?})", self.options)
    }
}
