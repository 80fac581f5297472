//! The bootstrap network: sockets from every rank to rank 0, which carry the set-up's exchanges until
//! the transport is connected. [`Rendezvous`] is its interface.
//!
//! Rank 0 listens (`root_listener`) and admits the ranks (`admission`). Every other rank connects to
//! it (`join`). Both sides prove that they know the job's token (`handshake`).

mod admission;
mod deadline;
#[cfg(test)]
mod fuzz;
mod handshake;
mod join;
mod message_list;
mod message_socket;
mod rendezvous;
mod reply;
mod root_listener;
mod sockets;

pub(crate) use message_list::MessageList;
pub(crate) use message_socket::MessageSocket;
pub(crate) use rendezvous::Rendezvous;
