//! The list of this process's communicators. While it has any, the process answers `gin status`.

use super::dump::dump;
use super::server::Server;
use super::snapshot::{ListedCommunicator, snapshot};
use crate::runtime::Placement;
use crate::runtime::Runtime;
use gin_base::logging::warn;
use gin_proxy::fork::Creator;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

/// The communicators, and the server that reports on them.
///
/// It stays locked throughout a snapshot, so no other thread is ever the last to hold a runtime.
#[derive(Default)]
struct Registry {
    /// The process whose communicators these are.
    creator: Creator,
    entries: Vec<Entry>,
    server: Option<Server>,
}

/// A communicator, and where its dumps go.
struct Entry {
    communicator: ListedCommunicator,
    dump_dir: Option<PathBuf>,
    has_dumped: bool,
}

fn lock_registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    if registry.creator.is_ancestor() {
        // A forked child has neither the server's thread nor those of the parent's communicators.
        std::mem::forget(std::mem::take(&mut *registry));
    }
    registry
}

impl Registry {
    fn index_of(&self, id: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.communicator.id() == id)
    }

    fn report(&self) -> Vec<u8> {
        snapshot(&Vec::from_iter(self.entries.iter().map(|entry| &entry.communicator))).to_json()
    }

    /// Dumps the whole process, if the communicator with this id has a folder for that.
    fn dump(&mut self, id: u64) {
        let Some(index) = self.index_of(id) else { return };
        let Some(folder) = &self.entries[index].dump_dir else { return };
        dump(folder, &self.report());
        self.entries[index].has_dumped = true;
    }
}

/// Keeps a communicator in the process's reports until it is dropped.
pub struct StatusEntry(u64);

impl StatusEntry {
    pub fn new(runtime: &Arc<Runtime>, placement: &Placement, dump_dir: Option<&Path>) -> Self {
        // The application may change its working directory.
        let dump_dir = dump_dir.and_then(|folder| std::path::absolute(folder).ok());
        let communicator =
            ListedCommunicator { runtime: runtime.clone(), placement: placement.clone() };
        let id = communicator.id();
        if dump_dir.is_some() {
            runtime.set_error_hook(move || lock_registry().dump(id));
        }
        let mut registry = lock_registry();
        registry.entries.push(Entry { communicator, dump_dir, has_dumped: false });
        if registry.server.is_none() {
            match Server::start(|| lock_registry().report()) {
                Ok(server) => registry.server = Some(server),
                Err(why) => warn(format_args!("`gin status` will not see this process: {why}")),
            }
        }
        Self(id)
    }
}

impl Drop for StatusEntry {
    fn drop(&mut self) {
        let mut registry = lock_registry();
        let Some(index) = registry.index_of(self.0) else { return };
        // A peer's failure is dumped on another thread, which the process's exit could overtake.
        let Entry { communicator, has_dumped, .. } = &registry.entries[index];
        if !has_dumped && communicator.runtime.monitor.0.first_error().is_some() {
            registry.dump(self.0);
        }
        let entry = registry.entries.remove(index);
        let server = if registry.entries.is_empty() { registry.server.take() } else { None };
        // The server's thread may be waiting for the lock.
        drop(registry);
        drop((server, entry));
    }
}
