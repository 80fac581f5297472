//! The kernels of gin-rt's MoE dispatch and combine. They are safe code, written on the device API.
//!
//! A dispatch is one launch and so is a combine. Such a launch writes rows for other members, tells them so, waits
//! for theirs, and works on what has come. [`dispatch`] and [`combine`] list the steps.
//!
//! No kernel needs all its blocks to be resident. [`launch`] and [`shares`] explain how.
//!
//! | Term | Means |
//! |---|---|
//! | Choice | One of a token's `topk` expert ids |
//! | Direct member | One whose memory this rank's kernels reach. Tokens are written straight into its rows. |
//! | Remote member | Any other. Tokens for it go to a forwarder. |
//! | Forwarder | The member that takes a remote rank's tokens from the network, and delivers them as it does its own. In decode that is the expert's own rank. In prefill it is one member of the expert's node. |
//! | Link, inbox | A sender numbers its forwarders by link. A forwarder has an inbox for each of its senders. |
//! | Masked member | One that is left out, since it has failed or the host said so |
//! | Round | A dispatch and its combine, if it has one |
//! | Segment | The rows of one local expert. In the layout by rank, a member has one segment. See [`slots`]. |
//! | Share | The part of a launch's work that belongs to one block |
//!
//! This crate is internal and changes between releases. Copy from it freely.
#![no_std]
#![forbid(unsafe_code)]
#![allow(missing_docs)]

mod choose;
mod chunk;
pub mod combine;
pub mod copy_rows;
pub mod counts;
pub mod dispatch;
pub mod divisor;
mod duplicates;
mod encode;
mod entry;
mod eviction;
mod fresh;
mod holes;
mod ids;
mod indices;
mod labels;
pub mod launch;
pub mod messages;
pub mod order;
pub mod outputs;
pub mod partition;
pub mod plan;
pub mod route;
pub mod saved;
pub mod scales;
mod segments;
pub mod shares;
pub mod slots;
pub mod state;
mod sums;
pub mod tables;
pub mod terms;
pub mod unfenced;
