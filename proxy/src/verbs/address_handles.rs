//! The addresses that datagrams need, made when first used.
//!
//! On RoCE that asks for the peer's MAC address, and blocks for a second if nobody answers, which is
//! just when other paths must be tried. So each is made on a thread of its own.

use super::datagrams::AddressHandle;
use super::handle::Handle;
use super::nic::Nic;
use super::options::Options;
use super::queue_pair::Endpoint;
use crate::failover::Path;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

/// Threads at once.
const MAX_PENDING: usize = 32;

#[derive(Default)]
pub struct AddressHandleCache {
    known: BTreeMap<(usize, Path), Arc<AddressHandle>>,
    pending: BTreeMap<(usize, Path), JoinHandle<Option<AddressHandle>>>,
}

impl AddressHandleCache {
    /// Nothing at first, so the caller must come again.
    pub fn get(
        &mut self,
        key: (usize, Path),
        nic: &Arc<Nic>,
        [from, to]: [&Endpoint; 2],
        options: &Options,
    ) -> Option<&Arc<AddressHandle>> {
        let finished = self.pending.iter().filter(|(_, thread)| thread.is_finished());
        for key in Vec::from_iter(finished.map(|(&key, _)| key)) {
            let made = self.pending.remove(&key).and_then(|thread| thread.join().ok()?);
            self.known.extend(made.map(|made| (key, Arc::new(made))));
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
            let thread = Builder::new().name("gin-address".into()).spawn(make);
            self.pending.extend(thread.ok().map(|thread| (key, thread)));
        }
        self.known.get(&key)
    }
}
