//! Which part of the grid each member has, for each direction of the pencils.

use crate::regions::{Domain, Domain3, Pattern, Region, part_of};
use gin_base::fail;
use gin_host::{Result, Team};
use std::fmt;

/// The direction in which a pencil spans the whole grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// Y is cut over the rows of the process grid, and Z over its columns.
    X,
    /// X is cut over the rows, and Z over the columns.
    Y,
    /// X is cut over the rows, and Y over the columns.
    Z,
}

/// A change from one direction of pencils to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transpose {
    /// Among the members of a column.
    XToY,
    /// Among the members of a row.
    YToZ,
    /// Among the members of a row.
    ZToY,
    /// Among the members of a column.
    YToX,
}

impl Transpose {
    /// A round trip, from X pencils to Z and back.
    pub const ALL: [Self; 4] = [Self::XToY, Self::YToZ, Self::ZToY, Self::YToX];

    /// The direction of the pencils that it reads.
    pub fn input(self) -> Axis {
        [Axis::X, Axis::Y, Axis::Z, Axis::Y][self as usize]
    }

    /// The direction of the pencils that it writes.
    pub fn output(self) -> Axis {
        [Axis::Y, Axis::Z, Axis::Y, Axis::X][self as usize]
    }
}

impl fmt::Display for Transpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["X->Y", "Y->Z", "Z->Y", "Y->X"][*self as usize])
    }
}

/// The grid, its division among the members, and the shape of each pencil's array.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub grid: [usize; 3],
    /// Rows and columns.
    pub process_grid: [usize; 2],
    /// For the pencils of each axis, their dimensions from the fastest to the slowest.
    pub orders: [[usize; 3]; 3],
    pub margins: [[usize; 3]; 3],
}

impl Layout {
    pub fn check(&self, members: usize, element_size: usize) -> Result<()> {
        if element_size == 0 {
            fail!(InvalidInput, "an element needs at least one component");
        }
        let [rows, columns] = self.process_grid;
        if rows.checked_mul(columns) != Some(members) {
            fail!(
                InvalidInput,
                "a process grid of {rows} by {columns} does not suit a team of {members}"
            );
        }
        // The first member's pencils are the largest.
        let axes = [Axis::X, Axis::Y, Axis::Z];
        for axis in axes {
            self.pencil(axis, 0).0.check(3, element_size)?;
        }
        Ok(())
    }

    pub fn pencil(&self, axis: Axis, member: usize) -> Domain<3> {
        let [rows, columns] = self.process_grid;
        let cut = [[1, 2], [0, 2], [0, 1]][axis as usize];
        let mut origin = [0; 3];
        let mut extent = self.grid;
        (origin[cut[0]], extent[cut[0]]) = part_of(self.grid[cut[0]], rows, member / columns);
        (origin[cut[1]], extent[cut[1]]) = part_of(self.grid[cut[1]], columns, member % columns);
        Domain::new(self.grid, origin, extent)
            .order(self.orders[axis as usize])
            .margins(self.margins[axis as usize].map(|width| [width; 2]))
    }

    /// This rank's pattern in `transpose`. Members whose pencils have no point in common exchange
    /// nothing.
    pub fn pattern(&self, transpose: Transpose, team: &Team) -> Pattern {
        let regions = |receiver: usize, sender: usize| {
            let to: Domain3 = self.pencil(transpose.output(), receiver).0;
            let from: Domain3 = self.pencil(transpose.input(), sender).0;
            let region =
                |(corner, extent)| Region { extent, to: to.view(corner), from: from.view(corner) };
            Vec::from_iter(to.shared_with(&from).map(region))
        };
        let mut pattern = Pattern::default();
        for (member, &peer) in team.world_ranks().iter().enumerate() {
            pattern.add_peer(peer, regions(member, team.rank()), regions(team.rank(), member));
        }
        pattern
    }
}
