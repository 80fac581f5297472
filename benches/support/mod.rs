//! What the `host` and `targets` benchmarks share: a ring and an engine with no kernel and no network.

pub mod discard;
pub mod load;
pub mod ring;
pub mod sink;
