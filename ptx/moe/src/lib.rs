//! The kernels of gin-rt's MoE dispatch and combine. They are safe code on the device API.
//!
//! The kernels that move rows never wait. All signals and waits are in [`control`], a kernel of one
//! block that runs between them. So a rank that waits for its peers holds a single SM.
//!
//! | Term | Means |
//! |---|---|
//! | Choice | One of a token's `topk` expert ids |
//! | Direct member | One whose memory this rank's kernels reach. Tokens are written straight into its rows, and its outputs are read where they lie. |
//! | Remote member | Any other. Tokens for it go to a forwarder. |
//! | Forwarder | The member that takes a remote rank's tokens from the network, and delivers them as it does its own. In decode that is the expert's own rank. In prefill it is one member of the expert's node. |
//! | Link, inbox | A sender numbers its forwarders by link. A forwarder has an inbox for each of its senders. |
//! | Masked member | One that is left out, since it has failed or the host said so |
//!
//! This crate is internal and changes between releases. Copy from it freely.
#![no_std]
#![forbid(unsafe_code)]
#![allow(missing_docs)]

mod chunk;
pub mod combine;
pub mod control;
pub mod dispatch;
mod encode;
mod eviction;
mod holes;
pub mod plan;
pub mod returns;
pub mod route;
mod segments;
pub mod stage;
pub mod state;
