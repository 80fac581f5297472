//! The standard collectives: all-to-all, the gathers, scatter, broadcast, the reductions and a barrier.
//!
//! A call enters in `calls`, typed or not. `plan` has its buffers checked by `checks`, has `schedule`
//! choose its algorithm and lay out its pieces, and launches one kernel of `gin-standard-kernels`.
//! `variable_counts` does that for the uneven all-to-alls. Sends and receives have their own plan, in `point_to_point`.

mod calls;
mod checks;
mod description;
mod limits;
mod operands;
mod operators;
mod options;
mod plan;
mod point_to_point;
mod schedule;
mod sizes;
mod transfers;
mod variable_counts;

pub use operands::{Operand, OperandAt, UntypedOperand};
pub use operators::{Number, ReduceOp};
pub use options::StandardOptions;
pub use plan::Standard;
pub use point_to_point::{PointToPoint, PointToPointOptions};
pub use transfers::Transfer;
