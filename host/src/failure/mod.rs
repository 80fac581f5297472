//! Failure handling: which ranks have failed, who is to blame, and which waits end.
//!
//! Each communicator has one [`FailureHandler`], and everything else reports to it:
//!
//! ```text
//!  detector: sockets, heartbeats ---+                     +--> gossip to the other ranks
//!  fault poller: kernels' faults ---+                     |
//!  launches, host collectives    ---+--> FailureHandler --+--> gin_proxy::Health --> the words
//!  calls: mismatched collectives ---+                     |    that end kernels' waits
//!  shrink                        ---+                     +--> the culprit of each error
//! ```
//!
//! | Question | File |
//! |---|---|
//! | Who decides that another rank has died, frozen or left? | `handler/liveness.rs` |
//! | What does a rank tell the others of its own failures? | `handler/local.rs` |
//! | Who is to blame for an error? | `handler/blame.rs` |
//! | Which waits does a failure end? | `peer_state` in `proxy/src/failure.rs` |
//! | How do the survivors make a new communicator? | `shrink.rs` |
//!
//! Only `detector` does I/O. The simulator replaces it, and runs the rest as it is.

pub mod calls;
pub mod detector;
mod gossip;
mod handler;
mod shrink;

pub use gossip::{Gossip, GossipChannel, ShrinkPlan};
pub use handler::{FailureHandler, Quorum};
pub use shrink::{ShrinkEnvironment, shrink};
