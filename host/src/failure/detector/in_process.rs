//! Gossip among ranks that are all threads of one process. None of them can die or freeze alone, so
//! they need no sockets.

use super::thread::Links;
use crate::failure::gossip::Gossip;
use crate::failure::handler::FailureHandler;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// The handlers of each such communicator, by its identity.
type Directory = BTreeMap<String, Vec<Weak<FailureHandler>>>;

fn directory() -> MutexGuard<'static, Directory> {
    static DIRECTORY: Mutex<Directory> = Mutex::new(BTreeMap::new());
    DIRECTORY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Links that deliver gossip by calling the other ranks' handlers.
pub struct InProcess {
    identity: String,
    rank: usize,
}

impl InProcess {
    /// Has `handler` receive the gossip of the communicator with that identity.
    pub fn list(identity: &str, handler: &Arc<FailureHandler>) {
        let mut directory = directory();
        directory.retain(|_, handlers| handlers.iter().any(|handler| handler.strong_count() != 0));
        directory.entry(identity.into()).or_default().push(Arc::downgrade(handler));
    }

    pub fn new(identity: &str, rank: usize) -> Self {
        Self { identity: identity.into(), rank }
    }
}

impl Links for InProcess {
    fn broadcast(&mut self, gossip: &Gossip) {
        let handlers = directory().get(&self.identity).cloned().unwrap_or_default();
        for handler in handlers.iter().filter_map(Weak::upgrade) {
            if handler.rank() != self.rank {
                handler.on_gossip(self.rank, gossip.clone());
            }
        }
    }
}
