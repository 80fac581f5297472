//! The generic form of the plan for transposes, whose windows' type the compiler checks.

use super::layout::{Axis, Transpose};
use super::options::PencilOptions;
use super::plan::UntypedPencils;
use super::report::TransposeReport;
use crate::element::ElementType;
use crate::regions::Domain;
use bytemuck::Pod;
use gin_host::{Communicator, Result, Stream, Team, Window};
use std::marker::PhantomData;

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
    untyped: UntypedPencils,
    element: PhantomData<fn(T)>,
}

impl<T: Pod> Pencils<T> {
    /// Collective among all ranks of `comm`, each of which gives its own `team`.
    pub fn new(comm: &Communicator, team: &Team, options: &PencilOptions) -> Result<Self> {
        const { assert!(size_of::<T>() > 0, "elements need a size") };
        let untyped = UntypedPencils::for_element(comm, team, options, ElementType::of::<T>())?;
        Ok(Self { untyped, element: PhantomData })
    }

    /// This rank's pencil along `axis`. With a halo, it also describes that pencil to a [`Halo`](crate::Halo).
    pub fn pencil(&self, axis: Axis) -> Domain<3> {
        self.untyped.pencil(axis)
    }

    /// The length of a window that holds any of this rank's pencils.
    pub fn max_len(&self) -> usize {
        self.untyped.max_len()
    }

    /// Queues a transpose of the pencils in `from` into those in `to`. Every member gives the same windows.
    pub fn transpose(
        &self,
        stream: &Stream,
        transpose: Transpose,
        to: &Window<T>,
        from: &Window<T>,
    ) -> Result<()> {
        self.untyped.transpose(stream, transpose, to.untyped(), from.untyped())
    }

    /// The times of this rank's transposes. Synchronise their stream first.
    pub fn report(&self) -> Result<TransposeReport> {
        self.untyped.report()
    }

    /// Forgets the samples so far, such as those of a warm-up. Synchronise their stream first.
    pub fn reset_report(&self) -> Result<()> {
        self.untyped.reset_report()
    }

    /// The device memory that this rank keeps for packed data.
    pub fn staging_bytes(&self) -> usize {
        self.untyped.staging_bytes()
    }
}

impl<T> std::fmt::Debug for Pencils<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.untyped.fmt(f)
    }
}
