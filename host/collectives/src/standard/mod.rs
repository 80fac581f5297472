//! The standard collectives: all-to-all, allgather, broadcast, reduce-scatter and allreduce.
//!
//! A call enters in `calls`, typed or not. `plan` has its buffers checked by `checks`, has `schedule`
//! choose its algorithm and lay out its pieces, and launches one kernel of `gin-standard-kernels`.

mod calls;
mod checks;
mod description;
mod operands;
mod options;
mod plan;
mod schedule;
mod sizes;

pub use operands::{Number, Operand, ReduceOp, UntypedOperand};
pub use options::StandardOptions;
pub use plan::Standard;
