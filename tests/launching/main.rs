//! Tests of whole jobs, started as users start them. Those that are ignored need root, and `tests/run
//! netns` runs them.

mod bootstrap;
mod chaos;
mod doctor;
mod gin_run;
mod hosts;
mod lifetimes;
mod one_node;
mod privacy;
mod real_launchers;
mod status;
mod support;
mod two_nodes;
