//! The kernels of gin-rt's MoE dispatch and combine. They are written on the device API, and are safe code
//! but for `row_address`.
//!
//! Where all members are direct, a decode dispatch is one launch, and so is a combine from the plan's
//! own outputs. Those kernels signal and wait by themselves. Across the network, and for prefill's
//! counts, the [`control`] kernel does that between the kernels that move rows.
//!
//! No kernel needs all its blocks to be resident. [`launch`] and `leader` explain how.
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
//! | Segment | The rows of one local expert. In the layout by rank, a member has one segment. See [`choose`]. |
//! | Share | The part of a launch's work that belongs to one block |
//!
//! This crate is internal and changes between releases. Copy from it freely.
#![no_std]
#![deny(unsafe_code)]
#![allow(missing_docs)]

pub mod choose;
mod chunk;
pub mod combine;
pub mod control;
pub mod dispatch;
pub mod divisor;
mod encode;
mod eviction;
mod fresh;
mod holes;
mod ids;
pub mod launch;
mod leader;
pub mod messages;
pub mod order;
pub mod outputs;
pub mod partition;
pub mod plan;
mod prefetch;
pub mod returns;
pub mod route;
mod row_address;
pub mod saved;
pub mod scales;
mod segments;
pub mod state;
pub mod tables;
pub mod weights;
