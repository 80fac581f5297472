//! Tells a proxy when its sockets are worth a system call.
//!
//! Ranks on one node stage only what one of them could not map, and the other does not know of that.
//! So each raises a word in shared memory while it has staged requests for its neighbours.

use crate::error::SetupError;
use crate::memory::Allocation;
use crate::shm::{Held, Shm};
use crate::transport::{Fabric, Usage};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub struct StagingFlags {
    own: Option<Arc<Allocation>>,
    /// Lets the neighbours map it.
    offer: Option<Held>,
    raised: bool,
    watched: Vec<Arc<Allocation>>,
    /// Whether some peer may send at any time, with no beacon to say so.
    always: bool,
}

/// Nothing is published through a beacon, so its accesses are relaxed.
fn word(staging_flag: &Allocation) -> &AtomicU64 {
    // SAFETY: the start of a mapped page, which is only ever accessed atomically.
    unsafe { AtomicU64::from_ptr(staging_flag.address() as _) }
}

/// A beacon needs no GPU, and the rest does not matter to an offer.
const SHM: Shm = Shm { rank: 0, world: 0, queue_depth: 0, gpu: None, inbox: None };

impl StagingFlags {
    /// Makes this transport's own, and returns the key for the neighbours' `watch`.
    pub fn offer(&mut self) -> Result<Vec<u8>, SetupError> {
        let offer =
            SHM.offer(self.own.insert(Arc::new(Allocation::host(8, None)?)), Usage::Direct)?;
        self.offer = Some(offer.held);
        Ok(offer.key)
    }

    /// All neighbours have called `watch`.
    pub fn withdraw_offer(&mut self) {
        self.offer = None;
    }

    pub fn watch(&mut self, key: &[u8]) {
        match SHM.map(key, false) {
            Ok(staging_flag) => self.watched.push(staging_flag),
            Err(_) => self.always_listen(),
        }
    }

    pub fn always_listen(&mut self) {
        self.always = true;
    }

    #[inline]
    pub fn set_own(&mut self, raised: bool) {
        if std::mem::replace(&mut self.raised, raised) != raised {
            for own in self.own.iter() {
                word(own).store(raised.into(), Ordering::Relaxed);
            }
        }
    }

    #[inline]
    pub fn any_raised(&self) -> bool {
        self.always
            || self.raised
            || self
                .watched
                .iter()
                .any(|staging_flag| word(staging_flag).load(Ordering::Relaxed) != 0)
    }
}
