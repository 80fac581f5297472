//! The kernels of gin-rt's MoE dispatch and combine. They use only the public device API.
//!
//! The kernels that move rows never wait. All signals and waits are in [`control`], a single block
//! that runs between them, so a rank that waits for its peers holds no more than that.
//!
//! A member is *near* if kernels reach its memory. Its rows are written and read in place. A *far*
//! member's tokens go through a *carrier*: in decode that member itself, and in prefill one member of
//! its node. The carrier then treats them as it does its own.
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
