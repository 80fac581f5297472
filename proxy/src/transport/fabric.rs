//! The set-up side of a transport: connecting ranks, and registering memory.

use super::data_path::Transport;
use crate::error::{Route, SetupError};
use crate::memory::{Allocation, Memory};
use std::sync::Arc;

/// What a region is registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// A window's data.
    Data,
    /// Words that take atomic updates, which must never overtake the data before them.
    Signals,
    /// Memory that only the kernels of this node's ranks use, through [`Fabric::mapped`].
    Direct,
}

/// The result of registering this rank's copy of a region.
pub struct Offer<Held> {
    /// What every rank passes to its `attach`.
    pub key: Vec<u8>,
    /// How the memory was registered, in words for the user.
    pub registration: String,
    /// Keeps the registration alive. It must live until every rank has attached.
    pub held: Held,
}

/// The set-up side of a transport. Each rank has one.
///
/// The host exchanges opaque messages between the ranks for it, in two collective sequences:
///
/// - For each proxy thread: `open`, an exchange of addresses, and `connect`.
/// - For each window: `offer`, an exchange of keys, and `attach`.
///
/// # Safety
/// Kernels trust what `mapped` returns: it must be the whole of the memory that the rank offered.
pub unsafe trait Fabric: Send + Sync + 'static {
    type Transport: Transport + Send + 'static;
    /// What keeps this rank's memory registered between `offer` and `attach`.
    type Held;

    /// The name of the NIC that a context uses, if any.
    fn nic(&self, context: usize) -> Option<String>;
    /// How often lanes have moved between NICs, and which of them are on a detour now.
    fn failovers(&self) -> Failovers {
        Failovers::default()
    }
    /// The kind of memory in which signals are best kept.
    fn signal_memory(&self) -> Memory;
    /// Whether signals are updated by a proxy thread's own stores, so that the thread's contexts
    /// can share one word. Fewer words are better: each further pair of words in host memory costs
    /// a waiting kernel a PCIe round trip.
    fn signals_by_cpu(&self) -> bool;
    /// Creates a transport with a channel for each of `contexts`. Also returns an address to send
    /// to each rank.
    fn open(&self, contexts: &[usize]) -> Result<(Self::Transport, Vec<Vec<u8>>), SetupError>;
    /// Connects a transport. `addresses` has what each rank's `open` made for this rank.
    fn connect(
        &self,
        transport: &mut Self::Transport,
        addresses: &[Vec<u8>],
    ) -> Result<(), SetupError>;
    /// Registers this rank's copy of a region.
    fn offer(
        &self,
        allocation: &Arc<Allocation>,
        usage: Usage,
    ) -> Result<Offer<Self::Held>, SetupError>;
    /// Builds the region from every rank's key, for [`Transport::set_region`].
    fn attach(
        &self,
        held: &Self::Held,
        keys: &[Vec<u8>],
    ) -> Result<<Self::Transport as Transport>::Region, SetupError>;
    /// Returns `rank`'s copy of a region, if that is mapped into this process.
    fn mapped(
        &self,
        _region: &<Self::Transport as Transport>::Region,
        _rank: usize,
    ) -> Option<Arc<Allocation>> {
        None
    }
    /// Returns why a region's data is staged on a path that is usually one-sided, if it is.
    fn why_staged(&self, _region: &<Self::Transport as Transport>::Region) -> Option<String> {
        None
    }
}

/// A report of the failovers of one rank's lanes.
#[derive(Clone, Debug, Default)]
pub struct Failovers {
    /// How often a lane was given a new connection because its old one had failed.
    pub count: u64,
    /// How often a lane went back to its own NICs.
    pub returns: u64,
    /// The lanes that are on a detour now. All others use their context's NIC.
    pub detours: Vec<Detour>,
}

/// A lane that is not on the pair of NICs that it was set up on.
#[derive(Clone, Debug)]
pub struct Detour {
    /// The context whose NIC the lane started on. The host's collective calls and staging have
    /// further lanes beside a context's own.
    pub context: usize,
    pub peer: usize,
    pub route: Route,
}

/// Serialises a set-up message.
pub(crate) fn encode(message: &impl serde::Serialize) -> Result<Vec<u8>, SetupError> {
    postcard::to_stdvec(message).map_err(SetupError::during("encoding a set-up message"))
}

/// Deserialises one set-up message from each of `world` ranks.
pub(crate) fn decode_each<T: serde::de::DeserializeOwned>(
    messages: &[Vec<u8>],
    world: usize,
) -> Result<Vec<T>, SetupError> {
    let mut decoded = Vec::with_capacity(world);
    for rank in 0..world {
        let bytes = messages.get(rank).map_or(&[][..], Vec::as_slice);
        let message = postcard::from_bytes(bytes).map_err(SetupError::during(format_args!(
            "rank {rank} sent a malformed set-up message"
        )))?;
        decoded.push(message);
    }
    Ok(decoded)
}
