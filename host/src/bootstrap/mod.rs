//! How ranks first find each other, through rank 0, and how they share the outcome of a step.

mod admission;
pub mod credentials;
#[cfg(test)]
mod fuzz;
mod handshake;
mod join;
mod root_listener;
mod message_list;
mod rendezvous;
mod sockets;
mod message_socket;

pub(crate) use message_list::MessageList;
pub(crate) use rendezvous::Rendezvous;
pub(crate) use message_socket::{Deadline, MessageSocket, MessageSocket as Wire};
