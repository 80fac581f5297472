//! Finding and opening a GPU, and what all of a process's communicators share of it.

use crate::driver::{Context, call, check, code_of, log_failure};
use crate::modules::Modules;
use crate::pinned_pool::PinnedPool;
use crate::stream::{Stream, StreamPool, hardware_queues};
use crate::sys::{self, CUcontext, CUdevice};
use crate::vmm::Vmm;
use gin_base::error::{Result, fail};
use gin_base::topology::{all_cpus_have_local_memory, choose_gpu};
use gin_proxy::{Allocation, HugePages, Inbox};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_uint};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// The driver versions that read PTX 8.4, for 128-bit stores, and 8.6, for one-way fences.
const PORTABLE_DRIVER: i32 = 12_040;
const SM90_DRIVER: i32 = 12_070;
/// The first driver with which NCCL, too, shares VMM host memory between processes.
const SHARED_HOST_MEMORY_DRIVER: i32 = 12_060;

/// One GPU, as this process uses it. It is opened once, and stays open until the process ends.
pub struct CudaGpu {
    pub context: Context,
    pub ordinal: usize,
    pub device: CUdevice,
    /// Such as `GPU 0 (NVIDIA H100)`, for messages.
    pub name: String,
    pub uuid: String,
    pub pci_address: Option<String>,
    pub multiprocessors: usize,
    /// Whether a running kernel sees a NIC's writes in the order in which they were made.
    pub orders_rdma_writes: bool,
    /// Whether it has the stream-ordered allocator, which some virtual GPUs lack.
    pub frees_in_stream_order: bool,
    pub modules: Modules,
    /// The allocator of VMM memory, if the GPU can share that with other processes.
    pub vmm: Option<Vmm>,
    pub pinned_pool: PinnedPool,
    pub huge_pages: HugePages,
    pub streams: StreamPool,
    /// The stream for the host's own copies and frees, which must not queue behind kernels.
    pub utility: Arc<Stream>,
    /// Pinned memory from which `zero` uploads.
    pub zeros: OnceLock<Allocation>,
    pub inbox: Mutex<Option<Arc<Inbox>>>,
}

/// The CUDA version that the driver supports, such as 12040, and the number of visible GPUs.
pub fn driver_version_and_gpu_count() -> Result<(i32, usize)> {
    let mut version = 0;
    let mut count = 0;
    // SAFETY: room for the answers.
    let mut ask = || unsafe {
        call!(cuInit(0))?;
        call!(cuDriverGetVersion(&mut version))?;
        call!(cuDeviceGetCount(&mut count))
    };
    ask().map_err(|error| error.during("no NVIDIA GPU can be used"))?;
    Ok((version, count as usize))
}

pub fn attribute(device: CUdevice, attribute: c_uint) -> Result<i32> {
    let mut value = 0;
    // SAFETY: room for the answer.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }?;
    Ok(value)
}

fn pci_address(device: CUdevice) -> Option<String> {
    let mut text = [0u8; 32];
    // SAFETY: room for as many bytes as are allowed.
    unsafe { call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, device)) }.ok()?;
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.to_owned())
}

/// Which of the `count` GPUs the calling thread's context is on, if it has one.
fn current_ordinal(count: usize) -> Option<usize> {
    let mut context = CUcontext::default();
    let mut current = 0;
    // SAFETY: room for the answer.
    unsafe { call!(cuCtxGetCurrent(&mut context)) }.ok()?;
    if context.0.is_null() {
        return None;
    }
    // SAFETY: room for the answer.
    unsafe { call!(cuCtxGetDevice(&mut current)) }.ok()?;
    (0..count).find(|&ordinal| device_at(ordinal).is_ok_and(|device| device == current))
}

impl CudaGpu {
    /// The GPU that `choose_gpu` gives the calling thread.
    pub fn get(chosen: Option<usize>, local_rank: usize) -> Result<Arc<Self>> {
        static GPUS: Mutex<BTreeMap<usize, Arc<CudaGpu>>> = Mutex::new(BTreeMap::new());
        let (driver_version, count) = driver_version_and_gpu_count()?;
        let ordinal = choose_gpu(chosen, current_ordinal(count), local_rank, count)?;
        let mut gpus = GPUS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(Self::open(ordinal, driver_version)?);
        for other in gpus.values() {
            gpu.enable_peer_access(other);
            other.enable_peer_access(&gpu);
        }
        Ok(gpus.entry(ordinal).or_insert(gpu).clone())
    }

    fn open(ordinal: usize, driver_version: i32) -> Result<Self> {
        let device = device_at(ordinal)?;
        let mut model = [0u8; 256];
        // SAFETY: room for as many bytes as are allowed.
        unsafe { call!(cuDeviceGetName(model.as_mut_ptr().cast(), 255, device)) }?;
        let model = CStr::from_bytes_until_nul(&model).unwrap_or_default().to_string_lossy();
        let name = format!("GPU {ordinal} ({model})");
        let major = attribute(device, sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if major < 7 || driver_version < PORTABLE_DRIVER {
            fail!(
                Device,
                "gin-rt needs compute capability 7 and a driver for CUDA 12.4, but {name} has compute \
                 capability {major} and a driver for CUDA {}.{}",
                driver_version / 1000,
                driver_version % 1000 / 10
            );
        }
        let mut context = Context(CUcontext::default());
        // SAFETY: room for the handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context.0, device)) }?;
        let ask = |what| attribute(device, what);
        let rdma_ordering =
            ask(sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)? as c_uint;
        let shared_bytes = ask(sys::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let is_mps_client = ask(sys::CU_DEVICE_ATTRIBUTE_MPS_ENABLED)? != 0;
        let vmm = Vmm {
            context,
            device,
            numa_node: ask(sys::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)?.max(0),
            supports_rdma: ask(sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?
                != 0,
            // On other hosts some drivers crash in `cuMemCreate`, or serve only some of the ranks.
            has_host_memory: all_cpus_have_local_memory(Path::new("/sys")),
            shares_host_memory: driver_version >= SHARED_HOST_MEMORY_DRIVER,
        };
        let shares_vmm = ask(sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? != 0
            && ask(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)? != 0;
        let runs_sm90 = major >= 9 && driver_version >= SM90_DRIVER;
        Ok(Self {
            context,
            ordinal,
            device,
            name,
            uuid: uuid_of(device)?,
            pci_address: pci_address(device),
            multiprocessors: ask(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            orders_rdma_writes: rdma_ordering >= sys::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER,
            frees_in_stream_order: ask(sys::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            modules: Modules::new(context, driver_version, runs_sm90, shared_bytes),
            vmm: shares_vmm.then_some(vmm),
            pinned_pool: PinnedPool::default(),
            huge_pages: HugePages::default(),
            streams: StreamPool::new(context, hardware_queues(is_mps_client))?,
            utility: Arc::new(Stream::high_priority(context)?),
            zeros: OnceLock::new(),
            inbox: Mutex::default(),
        })
    }

    /// Lets this GPU use the memory of another GPU of this process, if it can. Between processes,
    /// opening an IPC handle does that.
    fn enable_peer_access(&self, peer: &Self) {
        if self.reach(&peer.uuid).is_err() {
            return;
        }
        log_failure(self.context.with(|| {
            // SAFETY: a live context.
            match unsafe { code_of!(cuCtxEnablePeerAccess(peer.context.0, 0)) }? {
                sys::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
                code => check(code, "cuCtxEnablePeerAccess"),
            }
        }));
    }

    /// Fails unless kernels can use the memory of the GPU with that UUID, with atomics too, which signals need.
    pub fn reach(&self, uuid: &str) -> Result<()> {
        if uuid == self.uuid {
            return Ok(());
        }
        let mut visible = (0..).map_while(|ordinal| device_at(ordinal).ok());
        let Some(peer) = visible.find(|&device| uuid_of(device).is_ok_and(|found| found == uuid))
        else {
            fail!(Device, "the peer's GPU is not among CUDA_VISIBLE_DEVICES");
        };
        let ask = |question| {
            let mut answer = 0;
            // SAFETY: two devices, and room for the answer.
            unsafe { call!(cuDeviceGetP2PAttribute(&mut answer, question, self.device, peer)) }
                .map(|()| answer != 0)
        };
        if !ask(sys::CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED)? {
            fail!(Device, "{} has no peer access to the peer's GPU", self.name);
        } else if !ask(sys::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)? {
            fail!(Device, "the link from {} to the peer's GPU has no atomics", self.name);
        }
        Ok(())
    }
}

fn device_at(ordinal: usize) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: room for the answer.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as i32)) }.map(|()| device)
}

fn uuid_of(device: CUdevice) -> Result<String> {
    let mut uuid = sys::CUuuid([0; 16]);
    // SAFETY: room for the answer.
    unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    Ok(format!("{:032x}", u128::from_be_bytes(uuid.0)))
}
