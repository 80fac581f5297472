//! The collectives, against sequential references.
//!
//! `GIN_BACKEND` and `GIN_TRANSPORT` choose what they run on. The tests named `small_*` are quick
//! enough for Soft-RoCE.

mod foundation;
mod grid_benchmarks;
mod guards;
mod halo;
mod halo_cases;
mod mismatch;
mod moe;
mod pencil;
mod pencil_cases;
mod rounds;
mod standard;
mod support;
mod untyped_grids;
