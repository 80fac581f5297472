//! Collectives, written as kernels on the public device API.
//!
//! Each has a *plan*, which all ranks of a communicator make together, each for its own [`Team`](gin_host::Team).
//! A plan's calls only queue work on a [`Stream`](gin_host::Stream), so they can be captured in a graph, and they
//! need no barrier between them.

mod halo;
mod moe;
mod pencil;
mod plan;
mod regions;
mod standard;

pub use halo::{Halo, HaloOptions, Neighbour, PendingHalo};
pub use moe::{Combining, Dispatched, Dispatching, Moe, MoeOptions, TokenFormat};
pub use pencil::{Axis, PencilOptions, Pencils, Transpose, TransposeReport, TransposeTimes};
pub use regions::{Domain, Receive};
pub use standard::{Number, Operand, ReduceOp, Standard, StandardOptions};

use gin_host::{Kernels, include_kernels};

static MOE_KERNELS: Kernels = include_kernels!("gin-moe-kernels");
static REGION_KERNELS: Kernels = include_kernels!("gin-region-kernels");
static STANDARD_KERNELS: Kernels = include_kernels!("gin-standard-kernels");

/// The collectives' PTX.
#[doc(hidden)]
pub static KERNELS: [&Kernels; 3] = [&MOE_KERNELS, &REGION_KERNELS, &STANDARD_KERNELS];
