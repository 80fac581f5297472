//! MoE dispatch and combine.
//!
//! | File | Holds |
//! |---|---|
//! | `typed` | [`Moe`], a thin generic wrapper |
//! | `plan` | [`UntypedMoe`]: making the plan, its memory, masking members, and moving experts |
//! | `calls`, `inputs`, `handles` | Its calls, the forms of their arguments, and the handles that keep them in order |
//! | `launches` | The kernels and control steps that make up each call |
//! | `routing` | The launches before and after those, which work out and record where tokens go |
//! | `copy_rows` | Copying the received rows to the caller's buffers |
//! | `expert_map` | Which expert is in which slot |
//! | `options`, `layout` | The settings, and the sizes that follow from them |
//! | `forwarders` | Which member takes whose tokens from the network |
//!
//! `gin-moe-kernels` explains the terms.

/// A kernel's arguments: those that all the plan's kernels start with, and then its `own`.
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
mod handles;
mod inputs;
mod launches;
mod layout;
mod options;
mod plan;
mod routing;
mod routing_buffers;
mod typed;

pub use copy_rows::RowCopies;
pub use handles::{Combining, Dispatched, Dispatching};
pub use inputs::{Tokens, TopK};
pub use options::{MoeOptions, RowLayout, ScaleFormat};
pub use plan::UntypedMoe;
pub use typed::{Moe, TokenFormat};
