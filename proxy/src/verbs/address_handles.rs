//! The address handles that datagrams need, created on first use.
//!
//! On RoCE, `ibv_create_ah` resolves the peer's MAC address, and blocks for a second if nobody
//! answers. That happens just when other paths must be tried, so each handle is created on a thread
//! of its own.

use super::handle::Handle;
use super::nic::Nic;
use super::options::Options;
use super::queue_pair::Endpoint;
use super::sys;
use crate::failover::Path;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

/// The most threads that create handles at one time.
const MAX_PENDING: usize = 32;

/// An `ibv_ah`: the route from one of this rank's NICs to a remote port.
pub struct AddressHandle {
    pub handle: Handle<sys::ibv_ah>,
    /// Keeps the protection domain alive.
    _nic: Arc<Nic>,
}

/// The address handles that exist or are being created, by peer and path.
#[derive(Default)]
pub struct AddressHandleCache {
    known: BTreeMap<(usize, Path), Arc<AddressHandle>>,
    pending: BTreeMap<(usize, Path), JoinHandle<Option<AddressHandle>>>,
}

impl AddressHandleCache {
    /// Returns the handle from `from`, which is on `nic`, to `to`. The first call starts to create
    /// it and returns `None`, so the caller must try again later.
    pub fn get(
        &mut self,
        key: (usize, Path),
        nic: &Arc<Nic>,
        from: &Endpoint,
        to: &Endpoint,
        options: &Options,
    ) -> Option<&Arc<AddressHandle>> {
        let finished = self.pending.iter().filter(|(_, thread)| thread.is_finished());
        for key in Vec::from_iter(finished.map(|(&key, _)| key)) {
            if let Some(thread) = self.pending.remove(&key)
                && let Ok(Some(handle)) = thread.join()
            {
                self.known.insert(key, Arc::new(handle));
            }
        }
        let is_new = !self.known.contains_key(&key) && !self.pending.contains_key(&key);
        if is_new && self.pending.len() < MAX_PENDING {
            let mut attributes = from.address_of(to, nic, options);
            let nic = nic.clone();
            let make = move || {
                // SAFETY: a live domain, and the verbs are counterparts.
                let handle = unsafe {
                    let address = (nic.library.ibv_create_ah)(nic.domain.get(), &mut attributes);
                    Handle::new(address, nic.library.ibv_destroy_ah)
                };
                Some(AddressHandle { handle: handle.ok()?, _nic: nic })
            };
            if let Ok(thread) = Builder::new().name("gin-address".into()).spawn(make) {
                self.pending.insert(key, thread);
            }
        }
        self.known.get(&key)
    }
}
