//! MoE dispatch and combine.
//!
//! | File | Holds |
//! |---|---|
//! | `typed` | [`Moe`], a thin generic wrapper |
//! | `plan` | [`UntypedMoe`]: making the plan, its memory, masking members, and moving experts |
//! | `calls`, `inputs`, `handles` | Its calls, the forms of their arguments, and the handles that keep them in order |
//! | `launches`, `halves` | The launch of each call, or of each half |
//! | `labels` | The buffers for what the experts get beside their rows |
//! | `copy_rows` | Copying the received rows to the caller's buffers |
//! | `expert_map` | Which expert is in which slot |
//! | `options`, `layout` | The settings, and the sizes that follow from them |
//! | `forwarders` | Which member takes whose tokens from the network |
//!
//! `gin-moe-kernels` explains the terms.

/// A kernel's arguments: those that `plan_kernel!` in the kernels' crate starts with, and then its `own`.
macro_rules! arguments {
    ($moe:expr, $program:expr, $($own:expr),+ $(,)?) => {(
        $moe.shape,
        $program,
        &$moe.own.peers,
        &$moe.staging,
        &$moe.state,
        $moe.calls.record(),
        &$moe.signals,
        $($own),+
    )};
}

mod calls;
mod copy_rows;
mod expert_map;
mod forwarders;
mod halves;
mod handles;
mod inputs;
mod labels;
mod launches;
mod layout;
mod options;
mod plan;
#[cfg(test)]
mod tests;
mod typed;

pub use copy_rows::RowCopies;
pub use handles::{Combining, Dispatched, Dispatching};
pub use inputs::{Tokens, TopK};
pub use options::{MoeOptions, RowLayout, ScaleFormat};
pub use plan::UntypedMoe;
pub use typed::{Moe, TokenFormat};
