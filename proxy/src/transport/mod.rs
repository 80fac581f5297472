//! The traits that a transport implements, and the requests that it carries out.
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | Channel | The part of a transport that serves one context |
//! | Lane | An ordered connection from one channel to one peer, like a queue pair |
//! | Region | Every rank's copy of one window, as a transport reaches them |
//! | Slot | A region's index, which is the same on all ranks |
//! | Flush read | A small read that forces earlier writes into the memory that they were for |
//!
//! # Adding a transport
//!
//! A network with one-sided writes, reads and 64-bit additions needs two types:
//!
//! - A [`Fabric`] for each rank, for set-up. It creates transports, connects them, and registers
//!   memory.
//! - A [`Transport`] for each proxy thread, for the data path. It carries out the six kinds of
//!   [`Work`].
//!
//! The engine checks ranges, splits long transfers, keeps within queue depths and detects stalls,
//! so a transport does none of that. [`crate::shm`] is the smallest example.
//!
//! A network that offers only a reliable byte stream needs less: implement
//! [`crate::staging::Streams`], as [`crate::tcp::TcpStreams`] does, and the staging agent does the
//! rest.
//!
//! To use either kind beside the others in a job, add a [`crate::mixed::Carrier`] for it. Then, in
//! `host/`, name it in the `Transport` setting (`base/src/config/choices.rs`), say which pairs of ranks
//! take it (`src/network/paths.rs`), and open it (`src/setup/choose_paths.rs`). To try a [`Fabric`] by
//! itself before that, pass it to `Setup::connect_over`.

mod batch;
mod data_path;
mod fabric;
pub(crate) mod host_stores;
mod work;

pub use batch::{Batch, Offsets};
pub use data_path::{Completion, LaneId, Limits, NAP, POLL_BATCH, SIGNAL_SLOT, Sleep, Transport};
pub use fabric::{Detour, Fabric, Failovers, Offer, Usage};
pub(crate) use fabric::{decode_each, encode};
pub use work::{Place, RequestId, Work};
