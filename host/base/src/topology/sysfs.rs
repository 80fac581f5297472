//! Where devices sit on the PCIe tree and among the NUMA nodes, as sysfs tells it.

use crate::config::parse_cpu_list;
use std::fs;
use std::path::{Path, PathBuf};

/// Its PCI vendor id.
const NVIDIA: &str = "0x10de";
/// The PCI class of VGA and 3D controllers. NVSwitches have the same vendor and another class.
const DISPLAY_CLASS: &str = "0x03";

/// A GPU or a NIC on the PCIe tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciDevice {
    /// The host bridge, each bridge below it, and the device.
    route: Vec<String>,
    numa_node: Option<u32>,
    directory: PathBuf,
}

/// How near two devices are, for sorting. Greater is nearer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nearness {
    /// How many bridges are above both: 1 for a host bridge, and more for each switch below it.
    shared_bridges: usize,
    /// It breaks ties also below one host bridge, since a virtual machine may have only one of those.
    same_numa_node: bool,
}

/// What the traffic between two devices passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distance {
    /// Only PCIe switches.
    Switch,
    /// One processor's root complex.
    Processor,
    /// The link between NUMA nodes.
    Sockets,
}

fn read(directory: &Path, attribute: &str) -> Option<String> {
    Some(fs::read_to_string(directory.join(attribute)).ok()?.trim().to_owned())
}

/// Whether each NUMA node that has CPUs also has memory. It is true if sysfs does not say.
pub fn all_cpus_have_local_memory(sysfs: &Path) -> bool {
    let nodes = |that| parse_cpu_list(&read(&sysfs.join("devices/system/node"), that)?);
    match (nodes("has_cpu"), nodes("has_memory")) {
        (Some(with_cpus), Some(with_memory)) => {
            with_cpus.iter().all(|node| with_memory.contains(node))
        }
        _ => true,
    }
}

impl PciDevice {
    /// The device at an address such as `0000:1b:00.0`.
    pub fn at(sysfs: &Path, address: &str) -> Option<Self> {
        Self::behind(&sysfs.join("bus/pci/devices").join(address.to_lowercase()))
    }

    /// The PCI device behind an RDMA device. One that is made in software, as by Soft-RoCE, has none.
    pub fn of_nic(sysfs: &Path, name: &str) -> Option<Self> {
        Self::behind(&sysfs.join("class/infiniband").join(name).join("device"))
    }

    /// Every GPU of the host in the order of their addresses, also those that this process may not use.
    pub fn gpus(sysfs: &Path) -> Vec<Self> {
        let is_gpu = |link: &PathBuf| {
            read(link, "vendor").is_some_and(|vendor| vendor == NVIDIA)
                && read(link, "class").is_some_and(|class| class.starts_with(DISPLAY_CLASS))
        };
        let entries = fs::read_dir(sysfs.join("bus/pci/devices")).into_iter().flatten().flatten();
        let mut links: Vec<_> = entries.map(|entry| entry.path()).filter(is_gpu).collect();
        links.sort();
        links.iter().filter_map(|link| Self::behind(link)).collect()
    }

    /// The device that a symbolic link in sysfs leads to.
    fn behind(link: &Path) -> Option<Self> {
        let directory = link.canonicalize().ok()?;
        let is_host_bridge = |name: &str| name.starts_with("pci") && name.contains(':');
        let names = directory.iter().map(|name| name.to_string_lossy().into_owned());
        let route: Vec<_> = names.skip_while(|name| !is_host_bridge(name)).collect();
        // The kernel writes -1 where it does not know.
        let numa_node = read(&directory, "numa_node").and_then(|text| text.parse().ok());
        (!route.is_empty()).then_some(Self { route, numa_node, directory })
    }

    pub fn nearness(&self, other: &Self) -> Nearness {
        Nearness {
            shared_bridges: self.route.iter().zip(&other.route).take_while(|(a, b)| a == b).count(),
            same_numa_node: self.numa_node.is_some() && self.numa_node == other.numa_node,
        }
    }

    pub fn distance(&self, other: &Self) -> Option<Distance> {
        match (self.nearness(other).shared_bridges, self.numa_node.zip(other.numa_node)) {
            (2.., _) => Some(Distance::Switch),
            (_, Some((ours, theirs))) if ours != theirs => Some(Distance::Sockets),
            (0, None) => None,
            _ => Some(Distance::Processor),
        }
    }

    /// The cores of the device's NUMA node. The list is empty if they are not known.
    pub fn local_cpus(&self) -> Vec<usize> {
        let list = self.numa_node.and_then(|_| read(&self.directory, "local_cpulist"));
        list.and_then(|list| parse_cpu_list(&list)).unwrap_or_default()
    }
}
