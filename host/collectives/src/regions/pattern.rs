//! A pattern: which points go to which rank, whatever they hold and whichever path they take.

/// Where a [`Region`]'s points are in an array.
#[derive(Clone, Copy, Debug, Default)]
pub struct RegionView {
    /// The index of the first point. With `is_listed`, it is where the list starts among the
    /// pattern's indices.
    pub start: usize,
    /// The distance between neighbouring points in each of the region's dimensions.
    pub strides: [usize; 3],
    /// Whether the points are listed one by one, as a mesh's are.
    pub is_listed: bool,
}

/// A box of points, or a list of them with the extent `[len, 1, 1]`.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// No dimension is zero.
    pub extent: [usize; 3],
    pub to: RegionView,
    /// Only the sender needs to know this.
    pub from: RegionView,
}

impl Region {
    pub fn points(&self) -> usize {
        self.extent.iter().product()
    }

    /// The view of the points when they are packed with no gaps, in the order that the destination
    /// has.
    pub fn packed(&self) -> RegionView {
        let mut order = [0, 1, 2];
        order.sort_by_key(|&dimension| self.to.strides[dimension]);
        let mut strides = [0; 3];
        let mut stride = 1;
        for dimension in order {
            strides[dimension] = stride;
            stride *= self.extent[dimension];
        }
        RegionView { start: 0, strides, is_listed: false }
    }

    /// Whether `view` has the points just as they are [packed](Self::packed).
    pub fn is_packed_in(&self, view: RegionView) -> bool {
        let packed = self.packed().strides;
        !view.is_listed && (0..3).all(|at| self.extent[at] == 1 || view.strides[at] == packed[at])
    }
}

/// All that one rank sends to another, or to itself. Both ranks have the regions in the same order.
#[derive(Clone, Debug)]
pub struct Transfer {
    /// The other rank's world rank.
    pub peer: usize,
    /// There is at least one.
    pub regions: Vec<Region>,
}

impl Transfer {
    /// Whether each region is contiguous in the receiver's memory.
    pub fn is_contiguous(&self) -> bool {
        self.regions.iter().all(|region| region.is_packed_in(region.to))
    }

    pub fn points(&self) -> usize {
        self.regions.iter().map(Region::points).sum()
    }
}

/// One rank's side of an exchange.
#[derive(Clone, Debug, Default)]
pub struct Pattern {
    pub sends: Vec<Transfer>,
    pub receives: Vec<Transfer>,
    pub indices: Vec<u32>,
}

impl Pattern {
    /// Adds what goes to `peer` and what comes from it. Either may be nothing.
    pub fn add_peer(&mut self, peer: usize, sent: Vec<Region>, received: Vec<Region>) {
        for (transfers, regions) in [(&mut self.sends, sent), (&mut self.receives, received)] {
            if !regions.is_empty() {
                transfers.push(Transfer { peer, regions });
            }
        }
    }

    /// A view of `points`. It is a list only if they are not consecutive.
    pub fn list(&mut self, points: &[u32]) -> RegionView {
        let is_listed = points.windows(2).any(|pair| pair[1].wrapping_sub(pair[0]) != 1);
        let mut start = points.first().map_or(0, |&first| first as usize);
        if is_listed {
            start = self.indices.len();
            self.indices.extend(points);
        }
        RegionView { start, strides: [1, 0, 0], is_listed }
    }
}
