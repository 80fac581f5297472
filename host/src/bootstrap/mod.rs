//! How ranks first find each other, through rank 0, and how they share the outcome of a step.

mod admission;
pub mod credentials;
#[cfg(test)]
mod fuzz;
mod handshake;
mod join;
mod lobby;
mod parts;
mod rendezvous;
mod sockets;
mod wire;

pub(crate) use parts::Parts;
pub(crate) use rendezvous::Rendezvous;
pub(crate) use wire::{Deadline, Wire};
