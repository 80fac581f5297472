//! A deterministic simulator that finds the bugs in a collective. Depend on `gin-rt`, which re-exports
//! it as `gin_rt::sim`.

mod communicator;
mod driver;
mod finding;
mod injection;
mod kernel;
mod link_model;
mod memory;
mod race;
mod report;
mod settings;
mod simulation;
mod state;
mod world;

pub use finding::{Finding, FindingKind, KernelThread, Party, RacedMemory};
pub use injection::Moment;
pub use link_model::LinkModel;
pub use simulation::{Simulation, simulate};
