//! How ranks first find each other, through rank 0, and how they share the outcome of a step.

mod admission;
pub mod credentials;
#[cfg(test)]
mod fuzz;
mod handshake;
mod join;
mod message_list;
mod message_socket;
mod rendezvous;
mod root_listener;
mod sockets;

pub(crate) use message_list::MessageList;
pub(crate) use message_socket::{Deadline, MessageSocket as Wire};
pub(crate) use rendezvous::Rendezvous;
