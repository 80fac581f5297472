//! The host's view of the network: which path leads to each peer, the exchanges among hosts,
//! registering memory, and the proxy threads.

mod control;
mod interface;
pub mod paths;
mod proxies;
pub mod registration;
#[cfg(feature = "verbs")]
pub mod verbs_options;

pub use control::{Control, Step};
pub use interface::{AddedWindow, Network, Prepare, drain_verdict};
pub use proxies::ProxyNetwork;
