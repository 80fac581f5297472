//! A GPU whose memory the CPU cannot touch, and which serves its inbox slowly and out of order.

use gin_device::abi::{InboxCursor, InboxEntry, InboxRing, InboxView};
use gin_device::copy::CopyGroup;
use gin_device::inbox::{InboxServer, execute_entry};
use gin_proxy::{Allocation, Exported, Gpu, HugePages, Inbox, Memory, SetupError};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Set in every GPU address that a transport is given, which makes it one that no CPU maps.
const ON_GPU: u64 = 1 << 62;
/// The entries that it claims together, and then carries out from last to first.
const BATCH: usize = 5;
/// A transport that is being dropped waits for its entries, while the test can call no `step`.
const UNATTENDED_AFTER: Duration = Duration::from_millis(100);

/// The switches by which a test changes a fake GPU's behaviour, and the GPU's state.
#[derive(Default)]
pub struct Controls {
    pub refuses_imports: AtomicBool,
    /// If set, the GPU has no peer access to any other.
    pub maps_nothing: AtomicBool,
    /// While set, the GPU serves no entry of its inbox.
    pub paused: AtomicBool,
    pub broken: AtomicBool,
    pub pinned_bytes: AtomicUsize,
    pub huge_pages: HugePages,
    claimed: Mutex<Vec<(u64, [u64; 2])>>,
    last_step: Mutex<Option<Instant>>,
}

impl Controls {
    fn serve_one(&self, inbox: InboxView) {
        if self.paused.load(Relaxed) || self.broken.load(Relaxed) {
            return;
        }
        // SAFETY: both callers keep the inbox.
        let server = unsafe { InboxServer::new(inbox) };
        let mut claimed = self.claimed.lock().unwrap();
        if claimed.is_empty() {
            claimed.extend(std::iter::from_fn(|| server.claim(|_| true)).take(BATCH));
        }
        if let Some((ticket, words)) = claimed.pop() {
            // SAFETY: it has been claimed.
            unsafe { execute_entry::<true>(InboxEntry::decode(words), CopyGroup::ALONE) };
            server.finish(ticket);
        }
    }

    fn run_service_kernel(&self, inbox: InboxView) -> Result<(), String> {
        if self.broken.load(Relaxed) {
            return Err("the GPU has fallen off the bus".into());
        }
        let last_step = *self.last_step.lock().unwrap();
        match last_step {
            Some(at) if at.elapsed() < UNATTENDED_AFTER => {
                std::thread::sleep(Duration::from_micros(200))
            }
            _ => self.serve_one(inbox),
        }
        Ok(())
    }
}

/// A fake GPU. Clones share its state.
#[derive(Clone)]
pub struct FakeGpu {
    pub controls: Arc<Controls>,
    pub inbox: Arc<Inbox>,
}

impl Default for FakeGpu {
    fn default() -> Self {
        let controls = Arc::new(Controls::default());
        let [ring, cursor] = [size_of::<InboxRing>(), size_of::<InboxCursor>()]
            .map(|bytes| Allocation::private(bytes as u64).unwrap());
        let served = controls.clone();
        let inbox = Inbox::start(ring, cursor, move |inbox| served.run_service_kernel(inbox));
        Self { controls, inbox: inbox.unwrap() }
    }
}

impl FakeGpu {
    /// Carries out at most one entry.
    pub fn step(&self) {
        *self.controls.last_step.lock().unwrap() = Some(Instant::now());
        self.controls.serve_one(self.inbox.view());
    }
}

/// Zeroed memory that starts `skew` bytes past a multiple of 8. No other process can map it.
pub fn application_memory(len: u64, skew: u64, memory: Memory) -> Allocation {
    let mut words = vec![0u64; len as usize / 8 + 2];
    let real = words.as_mut_ptr() as u64 + skew;
    let address = if memory == Memory::Device { real | ON_GPU } else { real };
    // SAFETY: the vector holds the range, and the fake GPU reaches it at `real`.
    unsafe { Allocation::new(address, real, len, memory, words) }
}

impl Gpu for FakeGpu {
    fn pin(&self, host: Allocation) -> Result<Allocation, SetupError> {
        self.controls.pinned_bytes.fetch_add(host.bytes() as usize, Relaxed);
        Ok(host)
    }

    fn huge_pages(&self) -> Option<HugePages> {
        Some(self.controls.huge_pages.clone())
    }

    fn export(&self, memory: &Allocation) -> Result<Exported, SetupError> {
        let handle = bytemuck::bytes_of(&[memory.kernel_address(), memory.bytes()]).into();
        Ok(Exported { handle, guard: Box::new(()) })
    }

    fn import(&self, handle: &[u8]) -> Result<Allocation, SetupError> {
        if self.controls.refuses_imports.load(Relaxed) {
            return Err(SetupError("no peer access".into()));
        }
        let [real, len]: [u64; 2] = bytemuck::pod_read_unaligned(handle);
        // SAFETY: the rig keeps every rank's memory for longer than the transports.
        Ok(unsafe { Allocation::new(real | ON_GPU, real, len, Memory::Device, ()) })
    }

    fn export_dmabuf(&self, _: &Allocation) -> Result<OwnedFd, SetupError> {
        Err(SetupError("this GPU has no DMA-BUF".into()))
    }

    fn orders_rdma_writes(&self) -> bool {
        false
    }

    fn maps(&self, _: &Allocation) -> bool {
        !self.controls.maps_nothing.load(Relaxed)
    }
}
