//! Every rank's copy of one window, and which of them need staging.

use super::verbs;
use crate::shm;
use crate::staging::{Buffers, Window};
use std::sync::{Arc, Mutex, PoisonError};

/// One rank's copy, as seen from this rank.
#[derive(Clone, Copy)]
pub(super) struct CopyAccess {
    /// Whether that rank's carrier reaches it with no agent.
    pub one_sided: bool,
    /// Whether that carrier also adds to it atomically.
    pub takes_atomics: bool,
    pub on_gpu: bool,
}

pub struct Region {
    /// By rank.
    pub(super) copies: Box<[CopyAccess]>,
    /// Whether this rank's NICs reach its own copy.
    pub(super) registered: bool,
    pub(super) shm: shm::Region,
    pub(super) verbs: Option<Arc<verbs::Region>>,
    pub(super) window: Window,
    /// There if a carrier that is usually one-sided needs the agent.
    pub(super) why_staged: Option<String>,
    pub(super) staged_over_verbs: bool,
    /// There if an agent may have to copy this region's data to or from a GPU.
    pub(super) spare_buffers: Option<Arc<SpareBuffers>>,
}

impl Region {
    /// Whether a carrier that is usually one-sided leaves some of this region's requests to the agent.
    pub(super) fn needs_agent(&self) -> bool {
        self.why_staged.is_some() || self.copies.iter().any(|copy| !copy.takes_atomics)
    }
}

/// Staging buffers on their way from the thread that pinned them to the proxy threads.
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
