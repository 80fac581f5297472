//! The traits that a backend implements. A backend runs kernels and owns their memory: CUDA, the CPU,
//! or the simulator.
//!
//! | Trait | In CUDA's terms |
//! |---|---|
//! | [`Device`] | A device with its context: memory, copies and modules |
//! | [`Queue`] | A stream: launches and graphs |
//! | [`Running`] | An event that was recorded after a launch |
//! | [`GraphEvent`] | An event that graphs wait for and record |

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

/// The kernel that a launch runs.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// Its name in messages.
    pub name: &'static str,
    /// The name of its entry in PTX.
    pub symbol: &'static str,
    /// The name of the PTX that has it, if that was built elsewhere.
    pub foreign: Option<&'static str>,
    /// The host's types of its parameters, if `#[kernel]` made it.
    pub param_types: Option<&'static [ParamType]>,
}

/// The dimensions of a launch, which have been checked against CUDA's limits.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The grid's blocks in x, y and z.
    pub blocks: [u32; 3],
    /// A block's threads in x, y and z.
    pub threads: [u32; 3],
    /// A block's shared memory: gin-rt's own header, and what the launch asked for.
    pub shared_bytes: usize,
    /// Whether all blocks must run at the same time, because they may wait for each other.
    pub resident: bool,
    /// Whether a GPU may start its blocks before the stream's previous kernel has ended. They then wait for it.
    pub may_start_early: bool,
}

impl Shape {
    /// The blocks in the grid.
    pub fn block_count(&self) -> usize {
        self.blocks.iter().product::<u32>() as usize
    }

    /// The shared memory that the launch asked for. On a GPU, the header is static and not part of it.
    pub fn dynamic_shared_bytes(&self) -> usize {
        self.shared_bytes - gin_device::arch::BLOCK_HEADER_BYTES
    }

    /// The threads in a block.
    pub fn block_size(&self) -> usize {
        self.threads.iter().product::<u32>() as usize
    }
}

/// One launch. It has the kernel in two forms: `addresses` for a GPU, and `body` for a CPU.
pub struct Request<'a> {
    /// The kernel.
    pub entry: Entry,
    /// Its grid.
    pub shape: Shape,
    /// What the kernel's `Gin` holds.
    pub view: LaunchView,
    /// The address of each parameter of the PTX entry.
    pub addresses: &'a [*const c_void],
    /// Makes the kernel's [`Body`], which a GPU does not need.
    pub body: &'a dyn Fn() -> Body,
}

/// Runs one of a kernel's threads on the CPU.
pub type Body = Arc<dyn Fn() + Send + Sync>;

/// A launch or a replay that has been queued.
pub trait Running: Send + Sync {
    /// Whether it has ended. This does not block.
    fn is_finished(&self) -> bool;
    /// Blocks until it has ended.
    fn wait(&self) -> Result<()>;
    /// Makes the work that `queue` gets from now on start after this has ended. By default the host
    /// waits, which suits a backend whose streams cannot wait for each other.
    fn precede(&self, _queue: &dyn Queue) -> Result<()> {
        _ = self.wait(); // Its own stream reports its error.
        Ok(())
    }
}

/// An event that also orders the replays of the application's own graphs. While the application is
/// capturing `queue`, both calls go into its graph, and take effect in each replay.
pub trait GraphEvent: Send + Sync {
    /// Makes the work that `queue` gets from now on start after the event's latest record.
    fn wait(&self, queue: &dyn Queue) -> Result<()>;
    /// Records the event behind the launch that `queue` has just got.
    fn record(&self, queue: &dyn Queue) -> Result<()>;
}

/// Any value that owns some memory, which stays alive until the value is dropped.
pub type KeepAlive = Box<dyn Any + Send + Sync>;
/// A backend's form of a graph.
pub type Recording = Arc<dyn Any + Send + Sync>;

/// A stream: its work runs in order.
pub trait Queue: Send + Sync {
    /// The `CUstream`, or null on another backend.
    fn raw(&self) -> *mut c_void {
        std::ptr::null_mut()
    }
    /// Queues a kernel.
    ///
    /// # Safety
    /// The addresses are those of the entry's parameters, and what they and the view point to lives
    /// until the launch has been waited for.
    unsafe fn launch(&self, request: Request) -> Result<Arc<dyn Running>>;
    /// Blocks until all its work has ended.
    fn synchronize(&self) -> Result<()>;
    /// Whether work goes into a graph, after `begin_capture` or the application's own call.
    fn is_capturing(&self) -> Result<bool>;
    /// Starts to record work into a graph instead of running it.
    fn begin_capture(&self) -> Result<()>;
    /// Adds a kernel to the graph that is being captured. If that is the application's own, it returns
    /// a [`Running`] that is finished whenever none of the graph's replays is queued or running.
    ///
    /// # Safety
    /// As for `launch`, but the memory lives as long as `keep_alive`, which the graph keeps.
    unsafe fn capture(
        &self,
        request: Request,
        keep_alive: KeepAlive,
    ) -> Result<Option<Arc<dyn Running>>>;
    /// Ends what `begin_capture` started, and returns the graph.
    fn end_capture(&self) -> Result<Recording>;
    /// Queues a replay of a graph.
    ///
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
    /// Its name in reports.
    fn name(&self) -> String;
    /// A name that is equal for exactly those ranks whose kernels share the device's capacity.
    fn identity(&self) -> String;
    /// Its PCI address, such as `0000:1b:00.0`, by which the nearest NICs and cores are found.
    fn pci_address(&self) -> Option<&str> {
        None
    }
    /// Whether its kernels run on the host's cores, so that an idle proxy must yield to them.
    fn uses_host_cores(&self) -> bool;
    /// What the transports use to share and register GPU memory, if this is a GPU.
    fn gpu(&self) -> Option<Arc<dyn Gpu>>;
    /// That GPU's inbox, through which the proxies reach its memory.
    fn inbox(&self) -> Option<Arc<Inbox>> {
        None
    }
    /// Allocates zeroed memory. If it is `for_peers`, other processes and NICs can be given it.
    fn allocate(&self, bytes: u64, memory: Memory, for_peers: bool) -> Result<Allocation>;
    /// Wraps memory that the application has allocated.
    ///
    /// # Safety
    /// `bytes` at `address` are in `memory`, aligned to 16, and usable for as long as `owner` lives.
    unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        memory: Memory,
        owner: KeepAlive,
    ) -> Result<Allocation>;
    /// Lets kernels use the memory of the device with that identity on this node, or says why not.
    fn reach(&self, _identity: &str) -> Result<(), String> {
        Ok(())
    }
    /// Copies from the host at once, without waiting for kernels. The range must be inside `to`.
    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()>;
    /// As `write`, but to the host.
    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()>;
    /// How many such blocks can run at the same time. Fails if not even one can. For a shape that is not
    /// `resident`, the number is not used.
    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize>;
    /// Advice for a grid that does not fit, as the end of a sentence.
    fn residency_hint(&self) -> &'static str {
        ""
    }
    /// Its index among the visible GPUs, if it is one.
    fn gpu_index(&self) -> Option<usize> {
        None
    }
    /// The number of SMs, if this is a GPU.
    fn multiprocessors(&self) -> Option<usize> {
        None
    }
    /// Loads a crate's kernels, if this backend needs that before a launch.
    fn load(&self, _kernels: &crate::kernels::Kernels) -> Result<()> {
        Ok(())
    }
    /// Gives peers a moment to unmap the memory that has been dropped, so that it can be freed.
    fn await_unmapping(&self) {}
    /// Releases the memory of dropped allocations, as far as that needs no waiting.
    fn release_dropped(&self) {}
    /// Releases the dropped memory that is held back by running launches, and waits briefly for them.
    fn reclaim(&self) {}
    /// Waits for the work that the application has queued on the device with its own calls. Returns
    /// false if it gave up, because one of gin-rt's launches has taken longer than `launch_limit`, and so
    /// seems to be waiting for later work.
    fn await_application(&self, _launch_limit: Duration, _deadline: Duration) -> Result<bool> {
        Ok(true)
    }
    /// While the result lives, the application may have gin-rt kernels running that it launched itself.
    /// The backend then avoids the calls that would wait for them.
    fn expect_application_kernels(&self) -> KeepAlive {
        Box::new(())
    }
    /// Fails if the kernels of that many ranks of one job, all threads of this process on this device,
    /// could not run at the same time.
    fn check_thread_ranks(&self, _ranks: usize, _uses_inbox: bool) -> Result<()> {
        Ok(())
    }
    /// Makes a new stream.
    fn open_queue(&self) -> Result<Arc<dyn Queue>>;
    /// Makes an event that is first recorded at the end of `after`, if the application can capture
    /// graphs on this backend.
    fn graph_event(&self, _after: Option<&dyn Running>) -> Result<Arc<dyn GraphEvent>> {
        fail!(Internal, "this backend has no graphs of the application's")
    }
    /// Tells the simulator where the application has made the call that is starting.
    fn note_call(&self, _place: &'static Location<'static>) {}
    /// Tells the simulator of a new window or buffer.
    fn note_memory(&self, _memory: &Arc<Allocation>, _what: &'static str) {}
    /// Wraps a CUDA stream of the application's.
    ///
    /// # Safety
    /// It outlives the queue.
    unsafe fn adopt_queue(&self, _stream: *mut c_void) -> Result<Arc<dyn Queue>> {
        fail!(InvalidInput, "a CUDA stream needs the cuda backend (GIN_BACKEND)")
    }
}

/// Allocates zeroed host memory that is not pinned. `for_peers` is as in [`Device::allocate`].
pub fn allocate_host(bytes: u64, for_peers: bool) -> Result<Allocation> {
    Ok(if for_peers { Allocation::host(bytes)? } else { Allocation::private(bytes)? })
}
