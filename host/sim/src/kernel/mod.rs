//! Serves the calls that kernel code makes.
//!
//! `gin-device` has two hooks for code that runs on a CPU. Its [`Scheduler`](gin_device::arch::Scheduler)
//! stands for the GPU's hardware: positions, barriers and the clock. Its
//! [`Observer`](gin_device::observe::Observer) is told of each access, operation and wait.

mod delays;
mod hooks;
mod record;

pub use hooks::KernelHooks;
