//! Transposes of a 3-D grid that is cut into pencils, as for a distributed FFT.
//!
//! `layout` works out which points each transpose moves. `plan` makes a region exchange of the four
//! patterns, and `typed` wraps it for an element type.

mod layout;
mod options;
mod plan;
mod report;
mod typed;

pub use layout::{Axis, Transpose};
pub use options::PencilOptions;
pub use plan::UntypedPencils;
pub use report::{TransposeReport, TransposeTimes};
pub use typed::Pencils;
