//! What the engine needs of a network.

mod data_path;
mod fabric;
pub(crate) mod host_stores;

pub use data_path::{
    Completion, LaneId, Limits, POLL_BATCH, Place, RequestId, SIGNAL_SLOT, Transport, Work,
};
pub use fabric::{Detour, Fabric, Failovers, Offer, Usage};
pub(crate) use fabric::{decode_each, encode};
