//! A deterministic simulator that finds the bugs in a collective. Depend on `gin-rt`, which re-exports
//! it as `gin_rt::sim`.
//!
//! Each rank's host code and each kernel thread is a coroutine on the calling OS thread. They use the real
//! communicator, rings, proxy engine and failure handling. The simulator supplies what lies beneath those:
//! a GPU, a network and a clock. All its choices come from one seed.
//!
//! # Words
//!
//! - A *run* is the whole job under one seed.
//! - A *process* is a rank of the job as it started. It keeps that number for the whole run.
//! - A *member* is one rank of one communicator. Members are numbered across all communicators, so a process
//!   gets a further member number with each `shrink`.
//! - A *task* is a host or a kernel thread. It has a *turn* from when it is resumed until it suspends.
//!
//! # The modules
//!
//! Each uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `simulation` | The public entry points, and the loop over seeds |
//! | `driver` | The event loop of one run, which owns the coroutines |
//! | `kernel` | Serves the calls that kernel code makes |
//! | `communicator` | Serves the calls that host code makes, through the traits under a `Communicator` |
//! | `world` | Lets a running task reach the state, and wait |
//! | `report` | Puts a race or a deadlock into words |
//! | `state` | The simulated machines: scheduler, GPUs, wire and communicators |
//! | `race` | The race checker |
//! | `settings`, `injection`, `link_model`, `finding`, `memory` | Plain types and helpers |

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
