//! The NICs and cores nearest a GPU.

use super::sysfs::{Distance, Nearness, PciDevice};
use std::path::{Path, PathBuf};

/// How many NVIDIA GPUs the PCI bus has, whether or not a driver has taken them.
pub fn gpus_on_bus() -> usize {
    PciDevice::gpus(Path::new("/sys")).len()
}

/// A GPU's place on its host's PCIe tree, from which the nearest NICs and cores follow.
#[derive(Clone, Debug)]
pub struct GpuLocality {
    sysfs: PathBuf,
    gpu: PciDevice,
}

impl GpuLocality {
    /// That of the GPU at a PCI address such as `0000:1b:00.0`, if sysfs shows it.
    pub fn of(address: &str) -> Option<Self> {
        Self::under(Path::new("/sys"), address)
    }

    /// As `of`, with another folder standing in for `/sys`.
    pub(super) fn under(sysfs: &Path, address: &str) -> Option<Self> {
        Some(Self { sysfs: sysfs.into(), gpu: PciDevice::at(sysfs, address)? })
    }

    /// The cores of the GPU's NUMA node. The list is empty if they are not known.
    pub(super) fn cpus(&self) -> Vec<usize> {
        self.gpu.local_cpus()
    }

    /// What lies between the GPU and the RDMA device of that name, if sysfs shows that.
    pub fn distance_to(&self, nic: &str) -> Option<Distance> {
        self.gpu.distance(&PciDevice::of_nic(&self.sysfs, nic)?)
    }

    /// This GPU's share of the nearest `nics`, as indices, or none if no NIC's place is known.
    ///
    /// They are shared out among all of the host's GPUs that have the same nearest ones, and not
    /// only the job's. So ranks need not exchange anything, and two jobs on one host keep apart as well.
    pub fn share_of_nics(&self, nics: &[&str]) -> Vec<usize> {
        let places: Vec<_> = nics.iter().map(|name| PciDevice::of_nic(&self.sysfs, name)).collect();
        let nearest_to = |gpu: &PciDevice| -> Vec<usize> {
            let nearness =
                |nic: usize| -> Option<Nearness> { Some(gpu.nearness(places[nic].as_ref()?)) };
            let best = (0..nics.len()).filter_map(nearness).max();
            (0..nics.len()).filter(|&nic| best.is_some() && nearness(nic) == best).collect()
        };
        let nearest = nearest_to(&self.gpu);
        let mut sharers = PciDevice::gpus(&self.sysfs);
        sharers.retain(|gpu| nearest_to(gpu) == nearest);
        match sharers.iter().position(|gpu| *gpu == self.gpu) {
            Some(place) if !nearest.is_empty() => {
                let start_of = |place: usize| place * nearest.len() / sharers.len();
                let start = start_of(place);
                nearest[start..start_of(place + 1).max(start + 1)].to_vec()
            }
            _ => nearest,
        }
    }
}
