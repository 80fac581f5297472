//! What all communicators of a process share of one GPU.

use super::driver::{Context, Stream, call, check, code_of, log_failure};
use super::modules::Loaded;
use cust::sys::{self, CUdevice_P2PAttribute as Link, CUdevice_attribute as Attribute};
use gin_base::error::{Result, fail};
use gin_base::topology::choose_gpu;
use gin_proxy::Allocation;
use gin_proxy::Inbox;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// The driver versions that read PTX 8.4, for 128-bit stores, and 8.6, for one-way fences.
const PORTABLE_DRIVER: i32 = 12_040;
const SM90_DRIVER: i32 = 12_070;

pub struct Card {
    pub context: Context,
    pub name: String,
    pub uuid: String,
    pub pci_address: Option<String>,
    pub multiprocessors: usize,
    pub orders_rdma_writes: bool,
    /// For the host's own copies and frees, which must not queue behind kernels.
    pub utility: Arc<Stream>,
    /// Pinned memory from which `zero` uploads.
    pub zeros: OnceLock<Allocation>,
    pub ordinal: usize,
    pub device: sys::CUdevice,
    pub runs_sm90: bool,
    pub loaded: Mutex<Loaded>,
    pub inbox: Mutex<Option<Arc<Inbox>>>,
}

pub fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: room for the answer.
    unsafe { call!(sys::cuDeviceGetAttribute(&mut value, attribute, device)) }?;
    Ok(value)
}

fn pci_address(device: sys::CUdevice) -> Option<String> {
    let mut text = [0u8; 32];
    // SAFETY: room for as many bytes as are allowed.
    unsafe { call!(sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, device)) }.ok()?;
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.to_owned())
}

/// Which of the `count` GPUs the calling thread's context is on, if it has one.
fn current_ordinal(count: i32) -> Option<usize> {
    let mut context = ptr::null_mut();
    let mut current = 0;
    // SAFETY: room for the answers.
    unsafe {
        call!(sys::cuCtxGetCurrent(&mut context)).ok().filter(|()| !context.is_null())?;
        call!(sys::cuCtxGetDevice(&mut current)).ok()?;
    }
    (0..count).position(|ordinal| device_at(ordinal).is_ok_and(|device| device == current))
}

impl Card {
    /// The GPU that `choose_gpu` gives the calling thread.
    pub fn get(chosen: Option<usize>, local_rank: usize) -> Result<Arc<Self>> {
        static CARDS: Mutex<BTreeMap<usize, Arc<Card>>> = Mutex::new(BTreeMap::new());
        let mut count = 0;
        // SAFETY: room for the answer.
        let counted = unsafe {
            call!(sys::cuInit(0)).and_then(|()| call!(sys::cuDeviceGetCount(&mut count)))
        };
        counted.map_err(|error| error.during("no NVIDIA GPU can be used"))?;
        let ordinal = choose_gpu(chosen, current_ordinal(count), local_rank, count as usize)?;
        let mut cards = CARDS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(card) = cards.get(&ordinal) {
            return Ok(card.clone());
        }
        let card = Arc::new(Self::open(ordinal)?);
        for other in cards.values() {
            card.share_with(other);
        }
        Ok(cards.entry(ordinal).or_insert(card).clone())
    }

    fn open(ordinal: usize) -> Result<Self> {
        let device = device_at(ordinal as i32)?;
        let mut driver = 0;
        let mut context = ptr::null_mut();
        let mut name = [0u8; 256];
        // SAFETY: each call has room for its answer.
        unsafe {
            call!(sys::cuDriverGetVersion(&mut driver))?;
            call!(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let name = format!(
            "GPU {ordinal} ({})",
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy()
        );
        let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if major < 7 || driver < PORTABLE_DRIVER {
            let found = format!(
                "compute capability {major} and a driver for CUDA {}.{}",
                driver / 1000,
                driver % 1000 / 10
            );
            fail!(
                Device,
                "gin-rt needs compute capability 7 and a driver for CUDA 12.4, but {name} has {found}"
            );
        }
        // SAFETY: room for the handle.
        unsafe { call!(sys::cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        let ordering =
            attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)?;
        Ok(Self {
            context: Context(context),
            name,
            pci_address: pci_address(device),
            uuid: uuid_of(device)?,
            multiprocessors: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            orders_rdma_writes: ordering
                >= sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
                    as i32,
            utility: Arc::new(Stream::new(Context(context), true)?),
            zeros: OnceLock::new(),
            ordinal,
            device,
            runs_sm90: major >= 9 && driver >= SM90_DRIVER,
            loaded: Mutex::default(),
            inbox: Mutex::default(),
        })
    }

    /// Lets two GPUs of this process use each other's memory, if they can. Between processes,
    /// opening an IPC handle does that.
    fn share_with(&self, other: &Self) {
        for (from, to) in [(self, other), (other, self)]
            .into_iter()
            .filter(|(from, to)| from.reach(&to.uuid).is_ok())
        {
            log_failure(from.context.with(|| {
                // SAFETY: a live context.
                let code = unsafe { code_of!(sys::cuCtxEnablePeerAccess(to.context.0, 0)) };
                let was_so = code == sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32;
                if was_so { Ok(()) } else { check(code, "cuCtxEnablePeerAccess") }
            }));
        }
    }

    /// Whether kernels can use the memory of the GPU with that UUID. Signals need it to take this one's atomics.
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
            unsafe { call!(sys::cuDeviceGetP2PAttribute(&mut answer, question, self.device, peer)) }
                .map(|()| answer != 0)
        };
        if !ask(Link::CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED)? {
            fail!(Device, "{} has no peer access to the peer's GPU", self.name);
        } else if !ask(Link::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)? {
            fail!(Device, "the link from {} to the peer's GPU has no atomics", self.name);
        }
        Ok(())
    }
}

fn device_at(ordinal: i32) -> Result<sys::CUdevice> {
    let mut device = 0;
    // SAFETY: room for the answer.
    unsafe { call!(sys::cuDeviceGet(&mut device, ordinal)) }.map(|()| device)
}

fn uuid_of(device: sys::CUdevice) -> Result<String> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: room for the answer.
    unsafe { call!(sys::cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    Ok(format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes))))
}
