//! The facts about a machine, as `gather` finds them and `checks` assesses them.

use gin_base::topology::Distance;
use std::net::Ipv6Addr;

/// The outcome of opening CUDA or verbs. It is `None` if that feature was not compiled in.
pub type Attempt<T> = Option<Result<T, String>>;

/// All facts about one machine.
#[derive(Clone, Debug)]
pub struct Machine {
    pub requirements: Requirements,
    /// NVIDIA GPUs on the PCI bus, whether or not a driver has them.
    pub gpus_on_bus: usize,
    pub cuda: Attempt<Cuda>,
    pub peermem_loaded: bool,
    /// Every port that the kernel lists.
    pub ports: Vec<Port>,
    /// Whether `/dev/infiniband` is there, which containers often lack.
    pub has_device_files: bool,
    /// Why libibverbs cannot be loaded, if this build has verbs and it cannot.
    pub libibverbs_error: Option<String>,
    pub rdma: Attempt<Rdma>,
    /// In bytes. `None` means unlimited.
    pub locked_memory_limit: Option<u64>,
    pub interface: Result<Interface, String>,
}

/// What the settings require of the machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct Requirements {
    pub cuda: bool,
    pub verbs: bool,
    pub no_fallback: bool,
    /// The variable that switches RDMA off, if one does.
    pub rdma_disabled_by: Option<&'static str>,
}

/// The CUDA driver, and the GPUs that were examined.
#[derive(Clone, Debug)]
pub struct Cuda {
    /// The CUDA version that the driver supports, such as 12040.
    pub driver: i32,
    pub gpus: Vec<Result<Gpu, String>>,
}

/// A GPU that could be opened.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// The ports that a rank on it would use, each with its PCIe distance.
    pub nics: Vec<(String, Option<Distance>)>,
    /// How its memory was registered with those ports, if there are any.
    pub registration: Option<Result<String, String>>,
}

/// An RDMA port, as sysfs describes it.
#[derive(Clone, Debug)]
pub struct Port {
    /// Such as `mlx5_0:1`.
    pub name: String,
    /// These three are in the kernel's words, such as `ACTIVE`, `LinkUp` and `InfiniBand`.
    pub state: String,
    pub physical_state: String,
    pub link_layer: String,
    pub rate: String,
}

/// The RDMA ports that the settings choose, once they are open.
#[derive(Clone, Debug)]
pub struct Rdma {
    pub gids: Vec<Gid>,
    /// Whether `TEST_REGISTRATION_BYTES` of host memory could be registered.
    pub registration: Result<(), String>,
}

/// How much host memory is registered as a test. It is more than the usual default limits on locked
/// memory, which are 64 KiB and 8 MiB.
pub const TEST_REGISTRATION_BYTES: u64 = 32 << 20;

/// The GID that an open port uses.
#[derive(Clone, Debug)]
pub struct Gid {
    pub port: String,
    pub index: u8,
    pub address: Ipv6Addr,
    /// `None` on InfiniBand.
    pub roce_version: Option<u8>,
}

/// The network interface on which other hosts would reach this one.
#[derive(Clone, Debug)]
pub struct Interface {
    pub description: String,
    pub leaves_host: bool,
}
