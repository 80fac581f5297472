//! A deterministic simulator that finds the bugs in a collective. Depend on `gin-rt`, which re-exports
//! it as `gin_rt::sim`.

mod agenda;
mod blocks;
mod connect;
mod control;
mod device;
mod driver;
mod finding;
mod gossip;
mod group;
mod link;
mod memory;
mod mishap;
mod network;
mod plan;
mod port;
mod race;
mod reports;
mod shrink;
mod simulation;
mod stacks;
mod state;
mod streams;
mod threads;
mod timeline;
mod whims;
mod wire;
mod world;

pub use finding::{Finding, FindingKind, KernelThread, Party, RacedMemory};
pub use link::LinkModel;
pub use mishap::Moment;
pub use simulation::{Simulation, simulate};
