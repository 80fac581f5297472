//! What runs kernels and owns their memory.

pub mod host_memory;

use crate::error::{Result, fail};
use gin_device::abi::LaunchView;
use gin_device::entry::ParamType;
use gin_proxy::{Allocation, Gpu, Inbox, Memory};
use std::any::Any;
use std::ffi::c_void;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

/// A kernel's name for people, and its name in PTX.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub name: &'static str,
    pub symbol: &'static str,
    /// The name of the PTX that has it, if that was built elsewhere.
    pub foreign: Option<&'static str>,
    /// The host's types of its parameters, if `#[kernel]` made it.
    pub param_types: Option<&'static [ParamType]>,
}

/// A grid that is within CUDA's limits.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    /// With the runtime's header.
    pub shared_bytes: usize,
    pub resident: bool,
}

impl Shape {
    pub fn block_count(&self) -> usize {
        self.blocks.iter().product::<u32>() as usize
    }

    pub fn block_size(&self) -> usize {
        self.threads.iter().product::<u32>() as usize
    }
}

/// A launch in both forms. Each backend takes the one that it can run.
pub struct Request<'a> {
    pub entry: Entry,
    pub shape: Shape,
    pub view: LaunchView,
    /// The address of each parameter of the PTX entry.
    pub addresses: &'a [*const c_void],
    /// Runs one thread on the CPU.
    pub body: Arc<dyn Fn() + Send + Sync>,
}

pub trait Running: Send + Sync {
    fn is_finished(&self) -> bool;
    fn wait(&self) -> Result<()>;
    /// Makes the work that `queue` gets from now on start after this. Where streams cannot wait for
    /// each other, the host does.
    fn precede(&self, _queue: &dyn Queue) -> Result<()> {
        _ = self.wait(); // Its own stream reports its error.
        Ok(())
    }
}

/// What keeps some memory alive for as long as it is not dropped.
pub type Keepsake = Box<dyn Any + Send + Sync>;
/// A backend's form of a graph.
pub type Recording = Arc<dyn Any + Send + Sync>;

/// A stream: its work runs in order.
pub trait Queue: Send + Sync {
    fn raw(&self) -> *mut c_void {
        std::ptr::null_mut()
    }
    /// # Safety
    /// The addresses are those of the entry's parameters, and what they and the view point to lives
    /// until the launch has been waited for.
    unsafe fn launch(&self, request: Request) -> Result<Arc<dyn Running>>;
    fn synchronize(&self) -> Result<()>;
    /// Whether work goes into a graph, after `begin_capture` or the application's own call.
    fn is_capturing(&self) -> Result<bool>;
    fn begin_capture(&self) -> Result<()>;
    /// If the graph is the application's own, returns what is finished whenever none of its replays is
    /// queued or running.
    ///
    /// # Safety
    /// As for `launch`, but the memory lives as long as `keepsake`, which the graph keeps.
    unsafe fn capture(
        &self,
        request: Request,
        keepsake: Keepsake,
    ) -> Result<Option<Arc<dyn Running>>>;
    fn end_capture(&self) -> Result<Recording>;
    /// # Safety
    /// The recording is kept until the replay has been waited for.
    unsafe fn replay(&self, recording: &Recording) -> Result<Arc<dyn Running>>;
}

/// One communicator's use of a CPU or GPU.
///
/// # Safety
/// Safe code trusts its answers. Memory has the size that was asked for, is aligned to 16 bytes or
/// more, and is reachable by its kernels. `read` and `write` copy the bytes that they are given. Its
/// queues run a request in the request's shape, and call it finished only once it has ended.
pub unsafe trait Device: Send + Sync {
    /// For people.
    fn name(&self) -> String;
    /// The same for exactly those ranks whose kernels compete for room.
    fn identity(&self) -> String;
    /// Such as `0000:1b:00.0`, by which the nearest NICs and cores are found.
    fn pci_address(&self) -> Option<&str> {
        None
    }
    fn uses_host_cores(&self) -> bool;
    fn gpu(&self) -> Option<Arc<dyn Gpu>>;
    /// That GPU's, through which the proxies reach its memory.
    fn inbox(&self) -> Option<Arc<Inbox>> {
        None
    }
    /// Zeroed memory. If it is `for_peers`, other processes and NICs can be given it.
    fn allocate(&self, bytes: u64, memory: Memory, for_peers: bool) -> Result<Allocation>;
    /// The application's own memory.
    ///
    /// # Safety
    /// `bytes` at `address` are in `memory`, aligned to 16, and usable for as long as `owner` lives.
    unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        memory: Memory,
        owner: Keepsake,
    ) -> Result<Allocation>;
    /// Lets kernels use the memory of the device with that identity on this node, or says why not.
    fn reach(&self, _identity: &str) -> Result<(), String> {
        Ok(())
    }
    /// Copies at once, without waiting for kernels. The range must be inside.
    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()>;
    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()>;
    /// How many such blocks can run at the same time. Fails if not even one can.
    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize>;
    /// Another way to make room, as the end of a sentence.
    fn residency_hint(&self) -> &'static str {
        ""
    }
    fn multiprocessors(&self) -> Option<usize> {
        None
    }
    fn load(&self, _kernels: &crate::kernels::Kernels) -> Result<()> {
        Ok(())
    }
    /// Gives peers a moment to unmap the memory that has been dropped, so that it can be freed.
    fn await_unmapping(&self) {}
    /// Releases the memory of dropped allocations, as far as that needs no waiting.
    fn release_dropped(&self) {}
    /// Releases the dropped memory that is held back by running launches, and waits briefly for them.
    fn reclaim(&self) {}
    /// Waits for the work that the application has queued on the device with its own calls.
    fn await_application(&self, _deadline: Duration) -> Result<()> {
        Ok(())
    }
    /// Fails if the kernels of that many ranks of one job, all threads of this process on this device,
    /// could not run at the same time.
    fn check_thread_ranks(&self, _ranks: usize, _uses_inbox: bool) -> Result<()> {
        Ok(())
    }
    fn open_queue(&self) -> Result<Arc<dyn Queue>>;
    /// Tells the simulator where the application has made the call that is starting.
    fn note_call(&self, _place: &'static Location<'static>) {}
    /// Tells the simulator of a new window or buffer.
    fn note_memory(&self, _memory: &Arc<Allocation>, _what: &'static str) {}
    /// The application's own stream.
    ///
    /// # Safety
    /// It outlives the queue.
    unsafe fn adopt_queue(&self, _stream: *mut c_void) -> Result<Arc<dyn Queue>> {
        fail!(InvalidInput, "a CUDA stream needs the cuda backend (GIN_BACKEND)")
    }
}

/// Zeroed host memory, pinned for `gpu` if there is one.
pub fn allocate_host(bytes: u64, gpu: Option<&dyn Gpu>, for_peers: bool) -> Result<Allocation> {
    Ok(if for_peers { Allocation::host(bytes, gpu)? } else { Allocation::private(bytes, gpu)? })
}
