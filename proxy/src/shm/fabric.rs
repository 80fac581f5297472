//! The set-up side of the shm transport: mapping the other ranks' memory.
//!
//! A rank in the same process shares the allocation itself. A rank in another process maps host
//! memory through its memfd, and GPU memory through [`Gpu::import`].

use super::file::SharedFile;
use super::region::Region;
use super::transport::ShmTransport;
use crate::error::SetupError;
use crate::inbox::Inbox;
use crate::memory::{Allocation, Exported, Gpu, Memory};
use crate::transport::{Fabric, Offer, Usage, decode_each, encode};
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

/// Returns a number that tells this process from every other, even from one with the same id in
/// another PID namespace.
pub fn process_identity() -> u64 {
    static IDENTITY: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
    *IDENTITY ^ u64::from(std::process::id()) // A forked child inherits the first part.
}

/// The allocations that this process's ranks are offering to each other, by serial number.
fn on_offer() -> MutexGuard<'static, BTreeMap<u64, Arc<Allocation>>> {
    static OFFERS: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());
    OFFERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What another rank needs in order to map one allocation.
#[derive(Serialize, Deserialize)]
struct Key {
    process: u64,
    /// The allocation's number in `on_offer`, for ranks in the same process.
    serial: u64,
    /// For ranks in other processes. There may be none of those, so a missing handle is not yet an
    /// error.
    handle: Result<Handle, String>,
}

/// How another process gets at an allocation.
#[derive(Serialize, Deserialize)]
enum Handle {
    File(SharedFile),
    Gpu(Vec<u8>),
}

/// Keeps an allocation on offer until it is dropped.
pub struct Held {
    serial: u64,
    /// What other processes map it through: its file, or the guard of the GPU's offer.
    _source: Option<Box<dyn Any + Send + Sync>>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let offered = on_offer().remove(&self.serial);
        drop(offered); // Outside the lock.
    }
}

/// One rank's fabric for the shm transport.
pub struct Shm {
    pub rank: usize,
    pub world: usize,
    pub queue_depth: u32,
    pub gpu: Option<Arc<dyn Gpu>>,
    /// The GPU's inbox, which makes the copies that involve GPU memory.
    pub inbox: Option<Arc<Inbox>>,
}

impl Shm {
    /// Returns the handle for other processes, and what keeps it valid.
    fn handle(
        &self,
        allocation: &Allocation,
    ) -> Result<(Handle, Box<dyn Any + Send + Sync>), SetupError> {
        match (allocation.take_file(), &self.gpu) {
            (Some(file), _) => Ok((Handle::File(SharedFile::new(&file)?), Box::new(file))),
            (None, Some(gpu)) if gpu.manages(allocation) => {
                let Exported { handle, guard } = gpu.export(allocation)?;
                Ok((Handle::Gpu(handle), guard))
            }
            (None, _) => Err(SetupError(
                "it is the application's own, which another process cannot map".into(),
            )),
        }
    }

    /// Maps the memory behind an offer's `key`. With `as_thread`, memory of this process is shared
    /// directly.
    pub(crate) fn map(&self, key: &[u8], as_thread: bool) -> Result<Arc<Allocation>, SetupError> {
        self.map_key(postcard::from_bytes(key).map_err(SetupError::during("its key"))?, as_thread)
    }

    fn map_key(&self, key: Key, as_thread: bool) -> Result<Arc<Allocation>, SetupError> {
        if as_thread && key.process == process_identity() {
            let offered = on_offer().get(&key.serial).cloned();
            let offered = offered.ok_or(SetupError("it has given up".into()))?;
            let is_reachable = match &self.gpu {
                Some(gpu) => !gpu.manages(&offered) || gpu.maps(&offered),
                None => offered.memory() == Memory::Host,
            };
            if !is_reachable {
                return Err(SetupError("it is on a GPU that peer access does not reach".into()));
            }
            return Ok(offered);
        }
        let allocation = match (key.handle.map_err(SetupError)?, &self.gpu) {
            (Handle::File(file), gpu) => Allocation::map(&file.open()?, gpu.as_deref())?,
            (Handle::Gpu(handle), Some(gpu)) => gpu.import(&handle)?,
            (Handle::Gpu(_), None) => {
                return Err(SetupError("it is on a GPU, and this rank has none".into()));
            }
        };
        Ok(Arc::new(allocation))
    }
}

// SAFETY: it maps all of what each rank offered.
unsafe impl Fabric for Shm {
    type Transport = ShmTransport;
    type Held = Held;

    fn signals_by_cpu(&self) -> bool {
        true
    }

    fn nic(&self, _context: usize) -> Option<String> {
        None
    }

    /// The CPU updates a word in host memory in a fraction of the time that one in GPU memory
    /// takes.
    fn signal_memory(&self) -> Memory {
        Memory::Host
    }

    fn open(&self, contexts: &[usize]) -> Result<(ShmTransport, Vec<Vec<u8>>), SetupError> {
        let inbox = self.inbox.clone();
        let transport =
            ShmTransport::new(self.rank, self.world, contexts.len(), self.queue_depth, inbox);
        Ok((transport, vec![Vec::new(); self.world]))
    }

    fn connect(&self, _: &mut ShmTransport, _addresses: &[Vec<u8>]) -> Result<(), SetupError> {
        Ok(())
    }

    fn offer(&self, allocation: &Arc<Allocation>, _: Usage) -> Result<Offer<Held>, SetupError> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let (handle, source) = match self.handle(allocation) {
            Ok((handle, source)) => (Ok(handle), Some(source)),
            Err(why) => (Err(why.0), None),
        };
        let key = encode(&Key { process: process_identity(), serial, handle })?;
        on_offer().insert(serial, allocation.clone());
        let registration = match (allocation.memory(), &self.gpu) {
            (Memory::Device, _) => "GPU memory that the node's ranks map",
            (Memory::Host, Some(_)) => "pinned shared memory",
            (Memory::Host, None) => "shared memory",
        };
        Ok(Offer { key, registration: registration.into(), held: Held { serial, _source: source } })
    }

    fn attach(&self, _: &Held, keys: &[Vec<u8>]) -> Result<Region, SetupError> {
        let mut ranks = Vec::new();
        for (rank, key) in decode_each(keys, self.world)?.into_iter().enumerate() {
            let mapped = self
                .map_key(key, true)
                .map_err(SetupError::during(format_args!("mapping rank {rank}'s memory")))?;
            ranks.push(Some(mapped));
        }
        Ok(Region::new(ranks))
    }

    fn mapped(&self, region: &Region, rank: usize) -> Option<Arc<Allocation>> {
        region.of(rank).cloned()
    }
}
