//! Serves the calls that host code makes.
//!
//! A simulated rank has a real `Communicator`. These modules implement the traits beneath it:
//!
//! | Module | Implements | In place of |
//! |---|---|---|
//! | `device`, `runner` | `Device`, `Runner` | CUDA's memory and streams |
//! | `network`, `engines` | `Network` | The proxy threads, and the registration of windows |
//! | `control` | `Control` | The allgather behind collective calls, which mostly is the real one |
//! | `transport` | `Transport` | Verbs |
//! | `gossip` | `GossipChannel` | The failure detector's sockets |
//! | `connect`, `shrink` | `Shrinker` | The bootstrap |

mod connect;
mod control;
mod device;
mod engines;
mod gossip;
mod handle;
mod network;
mod runner;
mod shrink;
mod transport;

pub use connect::connect;
pub use engines::Engines;
