//! The kernels of gin-rt's halo exchange and pencil transposes. They use only the public device API.
//!
//! This crate is internal and changes between releases. Copy from it freely.
#![no_std]
#![forbid(unsafe_code)]
