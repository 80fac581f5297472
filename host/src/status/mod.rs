//! The data behind `gin status`.
//!
//! Each process makes a *report* of its communicators (`snapshot`), and either serves it on a socket
//! (`server`) or writes it to a *dump* after a failure (`dump`). The command collects reports (`ask`,
//! `dump`), merges them, and names the rank to look at in each job (`verdict`).

mod ask;
mod dump;
mod registry;
mod report;
mod server;
mod snapshot;
mod time;
mod verdict;
mod waits;

pub use ask::ask_this_node;
pub(crate) use dump::dump_set_up;
pub use dump::read_dumps;
pub use gin_base::error::printable;
pub(crate) use registry::StatusEntry;
pub use report::{CommunicatorState, ErrorEntry, Report};
