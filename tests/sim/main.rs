//! The simulator, through its public API.

mod contract;
mod gallery;
mod hostile_network;
mod injected_faults;
mod runs;
mod scale;
mod support;
mod timelines;
