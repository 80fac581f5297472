//! Serves the calls that kernel code makes.

pub mod record;
