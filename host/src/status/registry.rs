//! The process's live communicators. While there are any, it answers `gin status`.

use super::dump::dump;
use super::server::Server;
use super::snapshot::{Subject, snapshot};
use crate::runtime::Placement;
use crate::runtime::Runtime;
use gin_base::logging::warn;
use gin_proxy::fork::Creator;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

/// It is locked throughout a snapshot, so no other thread is ever the last to hold a runtime.
#[derive(Default)]
struct Registry {
    /// The process whose communicators these are.
    creator: Creator,
    entries: Vec<Entry>,
    server: Option<Server>,
}

struct Entry {
    subject: Subject,
    dump_dir: Option<PathBuf>,
    dumped: bool,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    if registry.creator.is_ancestor() {
        // A forked child has neither the server's thread nor those of the parent's communicators.
        std::mem::forget(std::mem::take(&mut *registry));
    }
    registry
}

impl Registry {
    fn place_of(&self, id: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.subject.id() == id)
    }

    fn report(&self) -> Vec<u8> {
        snapshot(&Vec::from_iter(self.entries.iter().map(|entry| &entry.subject))).to_json()
    }

    fn dump(&mut self, id: u64) {
        let Some(place) = self.place_of(id) else { return };
        let Some(folder) = &self.entries[place].dump_dir else { return };
        dump(folder, &self.report());
        self.entries[place].dumped = true;
    }
}

/// Keeps a communicator in the process's reports until it is dropped.
pub struct Listing(u64);

impl Listing {
    pub fn new(runtime: &Arc<Runtime>, placement: &Placement, dump_dir: Option<&Path>) -> Self {
        // The application may change its working directory.
        let dump_dir = dump_dir.and_then(|folder| std::path::absolute(folder).ok());
        let subject = Subject { runtime: runtime.clone(), placement: placement.clone() };
        let id = subject.id();
        if dump_dir.is_some() {
            runtime.set_error_hook(move || registry().dump(id));
        }
        let mut all = registry();
        all.entries.push(Entry { subject, dump_dir, dumped: false });
        if all.server.is_none() {
            let started = Server::start(|| registry().report());
            let unseen =
                |why: &_| warn(format_args!("`gin status` will not see this process: {why}"));
            all.server = started.inspect_err(unseen).ok();
        }
        Self(id)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut all = registry();
        let Some(place) = all.place_of(self.0) else { return };
        // A peer's failure is dumped on another thread, which the process's exit could overtake.
        let Entry { subject, dumped, .. } = &all.entries[place];
        if !dumped && subject.runtime.monitor.0.first_error().is_some() {
            all.dump(self.0);
        }
        let entry = all.entries.remove(place);
        let server = if all.entries.is_empty() { all.server.take() } else { None };
        // The server's thread may be waiting for the lock.
        drop(all);
        drop((server, entry));
    }
}
