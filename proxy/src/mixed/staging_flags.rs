//! Flags in shared memory that tell a proxy when its loopback sockets are worth a system call.
//!
//! A rank stages requests to a neighbour only for a window that it could not map, and the neighbour
//! does not know of that. So each transport raises a flag while it has staged requests for its
//! neighbours, and they poll their sockets only then.

use crate::error::SetupError;
use crate::memory::Allocation;
use crate::shm::{Held, Shm};
use crate::transport::{Fabric, Usage};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// One transport's own flag, and its mappings of its neighbours' flags.
#[derive(Default)]
pub struct StagingFlags {
    own: Option<Arc<Allocation>>,
    /// Lets the neighbours map `own`.
    offer: Option<Held>,
    raised: bool,
    watched: Vec<Arc<Allocation>>,
    /// Whether some peer may send at any time, with no flag to say so.
    always: bool,
}

/// Returns a flag's word. A flag publishes no other data, so all accesses are relaxed.
fn word(flag: &Allocation) -> &AtomicU64 {
    // SAFETY: the start of a mapped page, which is only ever accessed atomically.
    unsafe { AtomicU64::from_ptr(flag.address() as _) }
}

/// The fabric that shares the flags. They need no GPU, and the other fields do not matter to an
/// offer.
const SHM: Shm = Shm { rank: 0, world: 0, queue_depth: 0, gpu: None, inbox: None };

impl StagingFlags {
    /// Creates this transport's flag, and returns the key for the neighbours' `watch`.
    pub fn offer(&mut self) -> Result<Vec<u8>, SetupError> {
        let own = self.own.insert(Arc::new(Allocation::host(8)?));
        let offer = SHM.offer(own, Usage::Direct)?;
        self.offer = Some(offer.held);
        Ok(offer.key)
    }

    /// Closes the flag's file. Call it once all neighbours have called `watch`.
    pub fn withdraw_offer(&mut self) {
        self.offer = None;
    }

    /// Maps a neighbour's flag. If that fails, the sockets are polled all the time.
    pub fn watch(&mut self, key: &[u8]) {
        match SHM.map(key, false) {
            Ok(flag) => self.watched.push(flag),
            Err(_) => self.always_listen(),
        }
    }

    pub fn always_listen(&mut self) {
        self.always = true;
    }

    #[inline]
    pub fn set_own(&mut self, raised: bool) {
        if std::mem::replace(&mut self.raised, raised) != raised
            && let Some(own) = &self.own
        {
            word(own).store(raised.into(), Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn any_raised(&self) -> bool {
        self.always
            || self.raised
            || self.watched.iter().any(|flag| word(flag).load(Ordering::Relaxed) != 0)
    }
}
