//! A rank's box of a structured grid, and how it lies in memory.

use super::pattern::RegionView;
use gin_base::fail;
use gin_host::Result;
use std::array::from_fn;

/// No window is this large.
pub const MAX_BYTES: usize = 1 << 40;

/// The box of a grid of `D` dimensions, 1 to 3, that one rank owns, and the array that holds it.
///
/// The array has the box and a margin around it, with dimension 0 fastest. An empty box has an empty array.
///
/// ```
/// # use gin_rt::collectives::Domain;
/// let domain = Domain::split([10, 7], [2, 3], 5)?.halo(1).periodic([true, false]);
/// assert_eq!((domain.origin(), domain.extent()), ([5, 5], [5, 2]));
/// assert_eq!((domain.len(), domain.index([5, 5])), (7 * 4, Some(8)));
/// # Ok::<(), gin_rt::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Domain<const D: usize>(pub(crate) Domain3);

/// A [`Domain`] of any number of dimensions. Each of the three that it lacks has one point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Domain3 {
    pub grid: [usize; 3],
    pub origin: [usize; 3],
    pub extent: [usize; 3],
    pub periodic: [bool; 3],
    pub halo: [[usize; 2]; 3],
    pub margins: Option<[[usize; 2]; 3]>,
    pub order: [usize; 3],
}

fn widen<T: Copy, const D: usize>(given: [T; D], rest: impl Fn(usize) -> T) -> [T; 3] {
    const { assert!(D >= 1 && D <= 3, "a grid has 1 to 3 dimensions") };
    from_fn(|at| given.get(at).copied().unwrap_or_else(|| rest(at)))
}

/// The start and the length of part `index` of `len` points over `parts`.
pub fn part_of(len: usize, parts: usize, index: usize) -> (usize, usize) {
    let each = len / parts;
    let extra = len % parts;
    (index * each + index.min(extra), each + usize::from(index < extra))
}

impl<const D: usize> Domain<D> {
    /// The `extent` points from `origin` on, in a grid of `grid` points. It has no halo yet.
    pub fn new(grid: [usize; D], origin: [usize; D], extent: [usize; D]) -> Self {
        Self(Domain3 {
            grid: widen(grid, |_| 1),
            origin: widen(origin, |_| 0),
            extent: widen(extent, |_| 1),
            periodic: [false; 3],
            halo: [[0; 2]; 3],
            margins: None,
            order: [0, 1, 2],
        })
    }

    /// The domain of `member` when each dimension is cut into `parts`. Part i of N over P has N div P
    /// points, plus one if i < N mod P. Members count through the last dimension first, as in MPI.
    pub fn split(grid: [usize; D], parts: [usize; D], member: usize) -> Result<Self> {
        let mut origin = [0; D];
        let mut extent = [0; D];
        let mut rest = member;
        if parts.contains(&0) {
            fail!(InvalidInput, "a grid cannot be cut into {parts:?} parts");
        }
        for at in (0..D).rev() {
            (origin[at], extent[at]) = part_of(grid[at], parts[at], rest % parts[at]);
            rest /= parts[at];
        }
        if rest != 0 {
            fail!(InvalidInput, "a grid in {parts:?} parts has none for member {member}");
        }
        Ok(Self::new(grid, origin, extent))
    }

    /// A halo of `width` points on every side.
    #[must_use]
    pub fn halo(self, width: usize) -> Self {
        self.halo_widths([[width; 2]; D])
    }

    /// A halo with these widths below and above the box, for each dimension.
    #[must_use]
    pub fn halo_widths(self, widths: [[usize; 2]; D]) -> Self {
        Self(Domain3 { halo: widen(widths, |_| [0; 2]), ..self.0 })
    }

    /// Which dimensions wrap round. By default none does, and halo points outside the grid are left alone.
    #[must_use]
    pub fn periodic(self, periodic: [bool; D]) -> Self {
        Self(Domain3 { periodic: widen(periodic, |_| false), ..self.0 })
    }

    /// How many points the array has below and above the box, for each dimension, if that is more
    /// than the halo.
    #[must_use]
    pub fn margins(self, margins: [[usize; 2]; D]) -> Self {
        Self(Domain3 { margins: Some(widen(margins, |_| [0; 2])), ..self.0 })
    }

    /// The array's dimensions, from the fastest to the slowest.
    #[must_use]
    pub fn order(self, order: [usize; D]) -> Self {
        Self(Domain3 { order: widen(order, |at| at), ..self.0 })
    }

    /// The box's first point in the grid.
    pub fn origin(&self) -> [usize; D] {
        from_fn(|at| self.0.origin[at])
    }

    /// The box's size, without its halo.
    pub fn extent(&self) -> [usize; D] {
        from_fn(|at| self.0.extent[at])
    }

    /// The distance in the array between neighbouring points, for each dimension.
    pub fn strides(&self) -> [usize; D] {
        let strides = self.0.strides();
        from_fn(|at| strides[at])
    }

    /// The number of points in the array, margins included.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the box has no points.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where the array has the grid's `point`, if it does. Coordinates do not wrap: the halo below 0 is at -1.
    pub fn index(&self, point: [isize; D]) -> Option<usize> {
        self.0.index(widen(point, |_| 0))
    }
}

impl Domain3 {
    pub fn is_empty(&self) -> bool {
        self.extent.contains(&0)
    }

    fn margins(&self) -> [[usize; 2]; 3] {
        self.margins.unwrap_or(self.halo)
    }

    /// The array's extent.
    fn shape(&self) -> [usize; 3] {
        let margins = self.margins();
        from_fn(|at| margins[at].into_iter().fold(self.extent[at], usize::saturating_add))
    }

    pub fn len(&self) -> usize {
        if self.is_empty() { 0 } else { self.shape().into_iter().fold(1, usize::saturating_mul) }
    }

    fn strides(&self) -> [usize; 3] {
        let shape = self.shape();
        let mut strides = [0; 3];
        let mut stride = 1usize;
        for dimension in self.order.into_iter().filter(|&dimension| dimension < 3) {
            strides[dimension] = stride;
            stride = stride.saturating_mul(shape[dimension]);
        }
        strides
    }

    fn index(&self, point: [isize; 3]) -> Option<usize> {
        let shape = self.shape();
        let strides = self.strides();
        let margins = self.margins();
        (0..3).try_fold(0usize, |index, at| {
            let along = point[at] as i128 - self.origin[at] as i128 + margins[at][0] as i128;
            let inside = !self.is_empty() && (0..shape[at] as i128).contains(&along);
            inside.then(|| index.checked_add(strides[at].checked_mul(along as usize)?))?
        })
    }

    /// The view of the array from `corner` on. The domain has been checked, and has that point.
    pub fn view(&self, corner: [isize; 3]) -> RegionView {
        let start = self.index(corner).unwrap_or_default();
        RegionView { start, strides: self.strides(), is_listed: false }
    }

    /// The corner and the extent of the points that both boxes have, if any. Both have been checked.
    pub fn shared_with(&self, other: &Self) -> Option<([isize; 3], [usize; 3])> {
        let corner: [usize; 3] = from_fn(|at| self.origin[at].max(other.origin[at]));
        let end = |at: usize| {
            (self.origin[at] + self.extent[at]).min(other.origin[at] + other.extent[at])
        };
        let extent = from_fn(|at| end(at).saturating_sub(corner[at]));
        (!extent.contains(&0)).then_some((corner.map(|at| at as isize), extent))
    }

    /// Checks the domain, after which no sum of its coordinates overflows. Errors show the first
    /// `dimensions`.
    pub fn check(&self, dimensions: usize, point_bytes: usize) -> Result<()> {
        let shown = |values: [usize; 3]| values[..dimensions].to_vec();
        let [grid, origin, extent, order] =
            [self.grid, self.origin, self.extent, self.order].map(shown);
        if grid.iter().any(|&len| len > MAX_BYTES) {
            fail!(InvalidInput, "a grid of {grid:?} has more than 2^40 points in a dimension");
        }
        if (0..dimensions).any(|at| origin[at].saturating_add(extent[at]) > grid[at]) {
            fail!(
                InvalidInput,
                "a domain of {extent:?} at {origin:?} is not inside its grid of {grid:?}"
            );
        }
        if !(0..dimensions).all(|dimension| order.contains(&dimension)) {
            fail!(InvalidInput, "the order {order:?} does not name each dimension once");
        }
        let halo = &self.halo[..dimensions];
        let margins = &self.margins()[..dimensions];
        if halo.as_flattened().iter().zip(margins.as_flattened()).any(|(halo, room)| halo > room) {
            fail!(InvalidInput, "a halo of {halo:?} does not fit in margins of {margins:?}");
        }
        if self.len().saturating_mul(point_bytes.max(1)) >= MAX_BYTES {
            fail!(
                InvalidInput,
                "a domain of {extent:?} with margins of {margins:?}, at {point_bytes} bytes a point, is not below the limit of 1 TiB"
            );
        }
        Ok(())
    }
}
