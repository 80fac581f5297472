//! MoE dispatch and combine.
//!
//! | File | Holds |
//! |---|---|
//! | `typed` | [`Moe`], a thin generic wrapper |
//! | `plan` | [`UntypedMoe`]: making the plan, its memory, and masking members |
//! | `calls`, `handles` | Its calls with their checks, and the handles that keep them in order |
//! | `launches` | The kernels and control steps that make up each call |
//! | `options`, `layout` | The settings, and the sizes that follow from them |
//! | `forwarders` | Which member takes whose tokens from the network |
//!
//! `gin-moe-kernels` explains the terms.

mod calls;
mod forwarders;
mod handles;
mod launches;
mod layout;
mod options;
mod plan;
mod typed;

pub use handles::{Combining, Dispatched, Dispatching};
pub use options::MoeOptions;
pub use plan::UntypedMoe;
pub use typed::{Moe, TokenFormat};
