//! What remains of a device handle after its release, so that a kernel which still has it does no harm.
//!
//! Each handle has a *release word* in device memory, which its kernels read as they start:
//!
//! | The word holds | When | The kernel |
//! |---|---|---|
//! | Zero | While the handle lives | Runs |
//! | The address of a fault record | After its release | Records a fault there, and does not run |
//! | An unmapped address | After the communicator's end | Is stopped by the device |

use gin_base::backend::Device;
use gin_base::error::Result;
use gin_proxy::{Allocation, Memory};
use std::sync::{Arc, Mutex, PoisonError};

/// An aligned address in the first page, which no process maps.
const UNMAPPED_ADDRESS: u64 = 8;

/// Every release word of the process. Owning them here tells a leak checker that they are kept on purpose.
static ALL_WORDS: Mutex<Vec<Arc<Allocation>>> = Mutex::new(Vec::new());

/// One handle's release word. Its memory is never freed, since a graph may keep its address for ever.
pub struct ReleaseWord {
    memory: Arc<Allocation>,
    device: Arc<dyn Device>,
}

impl ReleaseWord {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let memory = Arc::new(device.allocate(8, Memory::Device, false)?);
        ALL_WORDS.lock().unwrap_or_else(PoisonError::into_inner).push(memory.clone());
        Ok(Self { memory, device: device.clone() })
    }

    /// Where kernels find the word.
    pub fn address(&self) -> u64 {
        self.memory.kernel_address()
    }

    /// Makes the kernels that start from now on store their fault at `address`, and do nothing else.
    pub fn redirect_to(&self, address: u64) -> Result<()> {
        self.device.write(&self.memory, 0, &address.to_ne_bytes())
    }
}

impl Drop for ReleaseWord {
    fn drop(&mut self) {
        // If the device has failed, it starts no more kernels.
        _ = self.redirect_to(UNMAPPED_ADDRESS);
    }
}

/// A communicator's record of the handles that it has released.
#[derive(Default)]
pub struct ReleasedHandles {
    /// The launch slot in which their kernels record faults. The first handle takes it, for good.
    pub fault_slot: Option<usize>,
    /// Their words point to that slot's record, and so are dropped with the communicator.
    pub words: Vec<ReleaseWord>,
}

impl ReleasedHandles {
    /// What errors call a kernel with a released handle, whose real name is unknown.
    pub const KERNEL_NAME: &str = "(unknown)";
}
