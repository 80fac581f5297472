//! The set-up side of a transport.

use super::data_path::Transport;
use crate::error::{Route, SetupError};
use crate::memory::{Allocation, Memory};
use std::sync::Arc;

/// What a region is registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Data,
    /// Takes atomic updates, which must never overtake the data before them.
    Signals,
    /// Only the kernels of this node's ranks use it, through `Fabric::mapped`.
    Direct,
}

/// This rank's half of a registration.
pub struct Offer<Held> {
    /// For every rank's `attach`.
    pub key: Vec<u8>,
    /// How the memory was registered, for people.
    pub registration: String,
    /// Must live until every rank has attached.
    pub held: Held,
}

/// The set-up side of a transport. Each method's output goes to every rank's next one.
///
/// # Safety
/// Kernels trust what `mapped` returns: it is the whole of the memory that the rank offered.
pub unsafe trait Fabric: Send + Sync + 'static {
    type Transport: Transport + Send + 'static;
    type Held;

    /// The NIC that a context uses, if any.
    fn nic(&self, context: usize) -> Option<String>;
    /// How often lanes have moved between NICs, and where those are that have not come back.
    fn failovers(&self) -> Failovers {
        Failovers::default()
    }
    /// Where signals are best kept.
    fn signal_memory(&self) -> Memory;
    /// Whether a proxy thread's own stores update signals, so that its contexts can share a word.
    /// Each further pair of words in host memory costs a waiting kernel a PCIe round trip.
    fn signals_by_cpu(&self) -> bool;
    /// A transport with a channel for each of `contexts`, and an address for each peer.
    fn open(&self, contexts: &[usize]) -> Result<(Self::Transport, Vec<Vec<u8>>), SetupError>;
    fn connect(
        &self,
        transport: &mut Self::Transport,
        addresses: &[Vec<u8>],
    ) -> Result<(), SetupError>;
    fn offer(
        &self,
        allocation: &Arc<Allocation>,
        usage: Usage,
    ) -> Result<Offer<Self::Held>, SetupError>;
    fn attach(
        &self,
        held: &Self::Held,
        keys: &[Vec<u8>],
    ) -> Result<<Self::Transport as Transport>::Region, SetupError>;
    /// `rank`'s copy of a region, if it is mapped into this process.
    fn mapped(
        &self,
        _region: &<Self::Transport as Transport>::Region,
        _rank: usize,
    ) -> Option<Arc<Allocation>> {
        None
    }
    /// Why a region's data is staged on a path that usually reaches memory by itself, if it is.
    fn why_staged(&self, _region: &<Self::Transport as Transport>::Region) -> Option<String> {
        None
    }
}

/// The moves of one rank's lanes.
#[derive(Clone, Debug, Default)]
pub struct Failovers {
    /// How often a lane was given a new connection because its old one had failed.
    pub count: u64,
    /// How often a lane went back to its own NICs.
    pub returns: u64,
    /// The lanes that are away now. All others use their context's NIC.
    pub detours: Vec<Detour>,
}

/// A lane that is not on its own pair of NICs.
#[derive(Clone, Debug)]
pub struct Detour {
    /// The host's collective calls and staging have lanes of their own beside a context's.
    pub context: usize,
    pub peer: usize,
    pub route: Route,
}

/// Serialises what one rank tells another while they connect.
pub(crate) fn encode(message: &impl serde::Serialize) -> Result<Vec<u8>, SetupError> {
    postcard::to_stdvec(message).map_err(SetupError::during("encoding a set-up message"))
}

/// Reads one message from each of `world` ranks.
pub(crate) fn decode_each<T: serde::de::DeserializeOwned>(
    messages: &[Vec<u8>],
    world: usize,
) -> Result<Vec<T>, SetupError> {
    let decode = |rank: usize| {
        postcard::from_bytes(messages.get(rank).map_or(&[][..], Vec::as_slice)).map_err(
            SetupError::during(format_args!("rank {rank} sent a malformed set-up message")),
        )
    };
    (0..world).map(decode).collect()
}
