//! The shape of a launch.

use gin_base::backend::Shape;
use gin_base::error::{Result, fail};
use gin_device::abi::SharedHeader;

/// An extent in up to three dimensions, from a number or an array of two or three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dims([usize; 3]);

impl From<usize> for Dims {
    fn from(x: usize) -> Self {
        Self([x, 1, 1])
    }
}

impl From<[usize; 2]> for Dims {
    fn from([x, y]: [usize; 2]) -> Self {
        Self([x, y, 1])
    }
}

impl From<[usize; 3]> for Dims {
    fn from(extent: [usize; 3]) -> Self {
        Self(extent)
    }
}

impl Dims {
    /// The extent, if no dimension is zero or exceeds its limit in `each`, and their product is at
    /// most `total`.
    fn within(self, each: [usize; 3], total: usize) -> Option<[u32; 3]> {
        let fits = self.0.iter().zip(each).all(|(&extent, most)| (1..=most).contains(&extent));
        (fits && self.0.iter().product::<usize>() <= total)
            .then(|| self.0.map(|extent| extent as u32))
    }
}

/// How many blocks and threads a launch has.
///
/// Blocks that communicate can deadlock unless they all run at the same time, so a launch is refused
/// if they cannot. Kernels that do not need that say so with [`independent_blocks`](Self::independent_blocks).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    blocks: Dims,
    threads: Dims,
    shared_bytes: usize,
    resident: bool,
    may_start_early: bool,
}

impl Grid {
    /// `blocks` blocks of `threads` threads each, at most 1,024.
    pub fn new(blocks: impl Into<Dims>, threads: impl Into<Dims>) -> Self {
        Self {
            blocks: blocks.into(),
            threads: threads.into(),
            shared_bytes: 0,
            resident: true,
            may_start_early: true,
        }
    }

    /// Gives each block `bytes` of shared memory.
    #[must_use]
    pub fn shared_bytes(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes, ..self }
    }

    /// Allows more blocks than the device can run at once. No block may then wait for one that may
    /// not have started, of this launch or of a peer's, and a grid barrier is a fault.
    #[must_use]
    pub fn independent_blocks(self) -> Self {
        Self { resident: false, ..self }
    }

    /// Makes it no programmatic dependent launch, so that it starts when another library's kernel would.
    #[doc(hidden)]
    #[must_use]
    pub fn plain_launch(self) -> Self {
        Self { may_start_early: false, ..self }
    }

    /// Applies CUDA's limits on every backend, so that a launch that works on the CPU suits a GPU.
    pub(crate) fn check(self) -> Result<Shape> {
        const MAX_BLOCKS: usize = i32::MAX as usize;
        const MAX_SHARED: usize = 227 * 1024 - size_of::<SharedHeader>();
        let Some(threads) = self.threads.within([1024, 1024, 64], 1024) else {
            fail!(
                LaunchRefused,
                "a block of {:?} threads is not 1 to 1024 in all, with at most 64 in z",
                self.threads.0
            );
        };
        let Some(blocks) = self.blocks.within([MAX_BLOCKS, 65_535, 65_535], MAX_BLOCKS) else {
            fail!(
                LaunchRefused,
                "a grid of {:?} blocks is not 1 to {MAX_BLOCKS} in all, with at most 65535 in y and z",
                self.blocks.0
            );
        };
        if self.shared_bytes > MAX_SHARED {
            fail!(
                LaunchRefused,
                "{} bytes of shared memory are more than the limit of {MAX_SHARED}",
                self.shared_bytes
            );
        }
        Ok(Shape {
            blocks,
            threads,
            shared_bytes: size_of::<SharedHeader>() + self.shared_bytes,
            resident: self.resident,
            may_start_early: self.may_start_early,
        })
    }
}
