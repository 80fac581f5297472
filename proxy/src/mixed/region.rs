//! A window as the mixed transport reaches it: through shm, verbs or staging, depending on the
//! rank.

use super::verbs;
use crate::shm;
use crate::staging::{Buffers, Window};
use std::sync::{Arc, Mutex, PoisonError};

/// How this rank can access one rank's copy of a window.
#[derive(Clone, Copy)]
pub(super) struct CopyAccess {
    /// Whether that rank's carrier reaches the copy without the staging agent.
    pub one_sided: bool,
    /// Whether the carrier can also add to it atomically.
    pub takes_atomics: bool,
    pub on_gpu: bool,
}

/// Every rank's copy of one window, with each sub-transport's part of it.
pub struct Region {
    /// Indexed by rank.
    pub(super) copies: Box<[CopyAccess]>,
    /// Whether this rank's NICs reach its own copy.
    pub(super) registered: bool,
    pub(super) shm: shm::Region,
    pub(super) verbs: Option<Arc<verbs::Region>>,
    pub(super) window: Window,
    /// Set if a carrier that is usually one-sided needs the agent for this region.
    pub(super) why_staged: Option<String>,
    pub(super) staged_over_verbs: bool,
    /// Set if an agent may have to copy this region's data to or from a GPU.
    pub(super) spare_buffers: Option<Arc<SpareBuffers>>,
}

impl Region {
    /// Whether a carrier that is usually one-sided leaves some of this region's requests to the agent.
    pub(super) fn needs_agent(&self) -> bool {
        self.why_staged.is_some() || self.copies.iter().any(|copy| !copy.takes_atomics)
    }
}

/// Staging buffers that no agent has taken yet. The thread that registers a window pins them, since
/// a proxy thread must not call the driver.
#[derive(Default)]
pub(super) struct SpareBuffers(Mutex<Vec<Buffers>>);

impl SpareBuffers {
    pub fn put(&self, buffers: Buffers) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(buffers);
    }

    pub fn take(&self) -> Option<Buffers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).pop()
    }
}
