//! What `gin status` shows: each process's report, served live or dumped, and what they add up to.

mod ask;
mod dump;
mod registry;
mod report;
mod server;
mod snapshot;
mod time;
mod verdict;

pub use ask::ask_this_node;
pub(crate) use dump::dump_set_up;
pub use dump::read_dumps;
pub use gin_base::error::printable;
pub(crate) use registry::Listing;
pub use report::{CommunicatorState, ErrorEntry, Report};
