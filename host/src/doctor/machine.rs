//! The facts about a machine, with no opinion on them.

use gin_base::topology::Distance;
use std::net::Ipv6Addr;

/// Nothing if its feature was not compiled in.
pub type Tried<T> = Option<Result<T, String>>;

#[derive(Clone, Debug)]
pub struct Machine {
    pub needs: Needs,
    /// NVIDIA GPUs on the PCI bus, whether or not a driver has them.
    pub gpus_on_bus: usize,
    pub cuda: Tried<Cuda>,
    pub peermem_loaded: bool,
    /// Every port that the kernel lists.
    pub ports: Vec<Port>,
    /// Whether `/dev/infiniband` is there, which containers often lack.
    pub has_device_files: bool,
    /// Why libibverbs cannot be loaded, if this build has verbs and it cannot.
    pub libibverbs_error: Option<String>,
    pub rdma: Tried<Rdma>,
    /// In bytes. Nothing is no limit.
    pub locked_memory_limit: Option<u64>,
    pub interface: Result<Interface, String>,
}

/// What the settings insist on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    pub cuda: bool,
    pub verbs: bool,
    pub no_fallback: bool,
    /// The variable that switches RDMA off, if one does.
    pub rdma_disabled_by: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Cuda {
    /// The CUDA version that the driver supports, such as 12040.
    pub driver: i32,
    pub gpus: Vec<Result<Gpu, String>>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// The ports that a rank on it would take.
    pub nics: Vec<(String, Option<Distance>)>,
    /// How its memory was registered with those, if there are any.
    pub registration: Option<Result<String, String>>,
}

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

/// The ports that the settings choose, once they are open.
#[derive(Clone, Debug)]
pub struct Rdma {
    pub gids: Vec<Gid>,
    /// Of `TRIAL_BYTES` of host memory.
    pub registration: Result<(), String>,
}

/// More than the usual default limits on locked memory, which are 64 KiB and 8 MiB.
pub const TRIAL_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug)]
pub struct Gid {
    pub port: String,
    pub index: u8,
    pub address: Ipv6Addr,
    /// Nothing on InfiniBand.
    pub roce_version: Option<u8>,
}

#[derive(Clone, Debug)]
pub struct Interface {
    pub description: String,
    pub leaves_host: bool,
}
