//! A stand-in GPU. Its kernels run on the CPU, but the address that transports are given for its
//! memory is not mapped, so a proxy that touched it would crash. Its service kernel never runs beside
//! another kernel, as when the application has blocked the driver.

use crate::{CASES, Needs};
use gin_base::backend::{
    Body, Device, Entry, KeepAlive, Queue, Recording, Request, Running, Shape,
};
use gin_cpu::Cpu;
use gin_device::abi::{InboxCursor, InboxEntry, InboxRing, InboxView};
use gin_device::copy::CopyGroup;
use gin_device::inbox::{InboxServer, execute_entry};
use gin_proxy::{Allocation, Exported, Gpu, Inbox, SetupError};
use gin_rt::{Config, Job, Memory, Result, Setup};
use memmap2::MmapOptions;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// For each live allocation, by the address that transports are given: its length and its real address.
static REAL_ADDRESSES: Mutex<BTreeMap<u64, (u64, u64)>> = Mutex::new(BTreeMap::new());

/// The real address behind an address in stand-in GPU memory, which only a GPU's driver would know.
pub fn behind(address: u64) -> Option<u64> {
    let table = REAL_ADDRESSES.lock().unwrap();
    let (start, &(len, real)) = table.range(..=address).next_back()?;
    (address - start < len).then_some(real + (address - start))
}

/// Removes an allocation from `REAL_ADDRESSES` when it is dropped.
struct TableEntry(u64);

impl Drop for TableEntry {
    fn drop(&mut self) {
        REAL_ADDRESSES.lock().unwrap().remove(&self.0);
    }
}

/// The properties of a stand-in GPU.
#[derive(Clone, Copy)]
pub struct StandIn {
    /// Whether its kernels see a NIC's writes in order.
    pub orders_rdma_writes: bool,
}

impl StandIn {
    /// The set-ups of two ranks that share such a GPU.
    pub fn pair(self, config: &Config) -> Vec<Setup> {
        let device = Arc::new(StandInDevice::new(self));
        let setup = |job: &Job| Setup::new(job, config).on_device(device.clone());
        Job::local(2).unwrap().iter().map(setup).collect()
    }

    /// Runs the cases whose names `wanted` accepts, with windows in this GPU's memory.
    pub fn conform(self, config: &Config, wanted: impl Fn(&str) -> bool) {
        for case in CASES.iter().filter(|case| {
            matches!(case.needs, Needs::Nothing | Needs::Proxy | Needs::Overlap)
                && wanted(case.name)
        }) {
            let setups = self.pair(&(case.configure)(config.clone()));
            let outcome = gin_host::run_setups(setups, |_, setup| {
                case.run(&setup.connect()?, Memory::Device, false)
            });
            outcome.unwrap_or_else(|error| panic!("{}: {error}", case.name));
        }
    }
}

/// A device on which kernels run as on the CPU backend, with a `StandIn`'s memory and inbox.
struct StandInDevice {
    gpu: StandIn,
    inbox: Arc<Inbox>,
    /// The kernel threads that have started and not ended.
    running: Arc<AtomicUsize>,
}

impl StandInDevice {
    fn new(gpu: StandIn) -> Self {
        let [ring, cursor] = [size_of::<InboxRing>(), size_of::<InboxCursor>()]
            .map(|bytes| Allocation::private(bytes as u64).unwrap());
        let running = Arc::new(AtomicUsize::new(0));
        let blockers = running.clone();
        let inbox = Inbox::start(ring, cursor, move |inbox| {
            run_service_kernel(inbox, &blockers);
            Ok(())
        });
        Self { gpu, inbox: inbox.unwrap(), running }
    }
}

/// Serves the inbox, as a GPU's service kernel would, but only while no other kernel's thread is
/// running.
fn run_service_kernel(inbox: InboxView, running: &AtomicUsize) {
    // SAFETY: the inbox's own helper thread calls this.
    let server = unsafe { InboxServer::new(inbox) };
    while running.load(Ordering::Relaxed) == 0
        && let Some((ticket, words)) = server.claim(|_| true)
    {
        // SAFETY: it has been claimed.
        unsafe { execute_entry::<false>(InboxEntry::decode(words), CopyGroup::ALONE) };
        server.finish(ticket);
    }
    std::thread::sleep(Duration::from_micros(200));
}

/// A CPU queue that counts its kernels' running threads.
struct CountingQueue {
    inner: Arc<dyn Queue>,
    running: Arc<AtomicUsize>,
}

/// Counts a kernel thread as ended when it is dropped, which also happens if the thread panics.
struct ThreadEnd<'a>(&'a AtomicUsize);

impl Drop for ThreadEnd<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl CountingQueue {
    /// The request's body, which also counts the thread while it runs.
    fn counted(&self, request: &Request) -> Body {
        let body = (request.body)();
        let running = self.running.clone();
        Arc::new(move || {
            running.fetch_add(1, Ordering::Relaxed);
            let _end = ThreadEnd(&running);
            body();
        })
    }
}

impl Queue for CountingQueue {
    unsafe fn launch(&self, request: Request) -> Result<Arc<dyn Running>> {
        // SAFETY: the caller's contract.
        unsafe { self.inner.launch(Request { body: &|| self.counted(&request), ..request }) }
    }

    fn synchronize(&self) -> Result<()> {
        self.inner.synchronize()
    }

    fn is_capturing(&self) -> Result<bool> {
        self.inner.is_capturing()
    }

    fn begin_capture(&self) -> Result<()> {
        self.inner.begin_capture()
    }

    unsafe fn capture(
        &self,
        request: Request,
        keep_alive: KeepAlive,
    ) -> Result<Option<Arc<dyn Running>>> {
        let body = || self.counted(&request);
        // SAFETY: the caller's contract.
        unsafe { self.inner.capture(Request { body: &body, ..request }, keep_alive) }
    }

    fn end_capture(&self) -> Result<Recording> {
        self.inner.end_capture()
    }

    unsafe fn replay(&self, recording: &Recording) -> Result<Arc<dyn Running>> {
        // SAFETY: the caller's contract.
        unsafe { self.inner.replay(recording) }
    }
}

// SAFETY: the CPU backend runs its kernels, which reach all of its memory.
unsafe impl Device for StandInDevice {
    fn name(&self) -> String {
        "stand-in GPU".into()
    }

    fn identity(&self) -> String {
        self.name()
    }

    fn uses_host_cores(&self) -> bool {
        true
    }

    fn gpu(&self) -> Option<Arc<dyn Gpu>> {
        Some(Arc::new(self.gpu))
    }

    fn inbox(&self) -> Option<Arc<Inbox>> {
        Some(self.inbox.clone())
    }

    fn allocate(&self, bytes: u64, memory: Memory, for_peers: bool) -> Result<Allocation> {
        let real = Cpu.allocate(bytes, memory, for_peers && memory == Memory::Host)?;
        if memory == Memory::Host {
            return Ok(real);
        }
        let kernel_address = real.address();
        let len = real.bytes();
        let inaccessible = MmapOptions::new().len(len as usize).map_anon().unwrap();
        let address = inaccessible.as_ptr() as u64;
        // SAFETY: nothing refers to the new mapping.
        assert_eq!(unsafe { libc::mprotect(address as _, len as usize, libc::PROT_NONE) }, 0);
        REAL_ADDRESSES.lock().unwrap().insert(address, (len, kernel_address));
        // SAFETY: kernels get the real memory, and NICs reach it through `behind`.
        Ok(unsafe {
            Allocation::new(
                address,
                kernel_address,
                len,
                Memory::Device,
                (TableEntry(address), inaccessible, real),
            )
        })
    }

    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()> {
        assert!(to.holds(offset, from.len() as u64));
        // SAFETY: inside the real memory.
        unsafe { from.as_ptr().copy_to((to.kernel_address() + offset) as _, from.len()) };
        Ok(())
    }

    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()> {
        assert!(from.holds(offset, to.len() as u64));
        // SAFETY: inside the real memory.
        unsafe { to.as_mut_ptr().copy_from((from.kernel_address() + offset) as _, to.len()) };
        Ok(())
    }

    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize> {
        Cpu.resident_blocks(entry, shape)
    }

    unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        memory: Memory,
        owner: KeepAlive,
    ) -> Result<Allocation> {
        // SAFETY: the caller's contract, and kernels get the real memory.
        Ok(unsafe {
            Allocation::new(address, behind(address).unwrap_or(address), bytes, memory, owner)
        })
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(CountingQueue { inner: Cpu.open_queue()?, running: self.running.clone() }))
    }
}

impl Gpu for StandIn {
    fn pin(&self, host: Allocation) -> Result<Allocation, SetupError> {
        Ok(host)
    }

    fn export(&self, _: &Allocation) -> Result<Exported, SetupError> {
        Err(SetupError("a stand-in GPU serves one process".into()))
    }

    fn import(&self, _: &[u8]) -> Result<Allocation, SetupError> {
        Err(SetupError("a stand-in GPU serves one process".into()))
    }

    /// Only a test that stands in for `ibv_reg_dmabuf_mr` too can register this.
    fn export_dmabuf(&self, _: &Allocation) -> Result<OwnedFd, SetupError> {
        Ok(std::fs::File::open("/dev/null")
            .map_err(SetupError::during("opening /dev/null"))?
            .into())
    }

    fn orders_rdma_writes(&self) -> bool {
        self.orders_rdma_writes
    }
}
