//! Tests of choosing GPUs, NICs and cores, on made-up sysfs trees.

use super::*;
use crate::config::{Config, ProxyCpus};
use rustix::thread::CpuSet;
use std::fs;
use std::os::unix::fs::symlink;
use tempfile::TempDir;

/// A made-up sysfs tree.
struct Host(TempDir);

/// Neither in the order of the GPUs nor of the buses, so that going by name cannot pass.
const NICS: [&str; 8] =
    ["mlx5_6", "mlx5_7", "mlx5_2", "mlx5_3", "mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5"];

fn gpu_address(gpu: usize) -> String {
    format!("0000:{gpu}a:00.0")
}

impl Host {
    fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Two sockets, each with two host bridges. Below each is a switch with two GPUs and two NICs.
    fn eight_by_eight() -> Self {
        let host = Self::empty();
        for (index, nic) in NICS.iter().enumerate() {
            let bus = index / 2 * 2;
            let socket = index as i32 / 4;
            let switch = format!("pci0000:{bus}0/0000:{bus}0:01.0/0000:{bus}1:00.0");
            host.gpu(&format!("{switch}/0000:{bus}2:0{index}.0"), index, socket);
            host.nic(&format!("{switch}/0000:{bus}2:1{index}.0/0000:{index}b:00.0"), nic, socket);
            let nvswitch = format!("{switch}/0000:{bus}2:08.0/0000:{index}9:00.0");
            host.device(&nvswitch, ("0x10de", "0x068000"), socket);
        }
        host
    }

    fn device(&self, route: &str, (vendor, class): (&str, &str), socket: i32) {
        let directory = self.0.path().join("devices").join(route);
        let cpus = ["0-31", "0-7,16-23", "8-15,24-31"][(socket + 1) as usize];
        fs::create_dir_all(&directory).unwrap();
        let node = socket.to_string();
        for (name, value) in
            [("vendor", vendor), ("class", class), ("numa_node", &node), ("local_cpulist", cpus)]
        {
            fs::write(directory.join(name), format!("{value}\n")).unwrap();
        }
        self.link("bus/pci/devices", route.rsplit('/').next().unwrap(), route);
    }

    fn link(&self, directory: &str, name: &str, route: &str) {
        let directory = self.0.path().join(directory);
        fs::create_dir_all(&directory).unwrap();
        symlink(format!("../../../devices/{route}"), directory.join(name)).unwrap();
    }

    fn gpu(&self, bridge: &str, gpu: usize, socket: i32) {
        self.device(&format!("{bridge}/{}", gpu_address(gpu)), ("0x10de", "0x030200"), socket);
    }

    fn nic(&self, route: &str, name: &str, socket: i32) {
        self.device(route, ("0x15b3", "0x020700"), socket);
        self.link(&format!("class/infiniband/{name}"), "device", route);
    }

    /// CUDA spells addresses in upper case.
    fn near(&self, gpu: usize) -> GpuLocality {
        GpuLocality::under(self.0.path(), &gpu_address(gpu).to_uppercase()).unwrap()
    }

    /// The names of the GPU's share of the `usable` NICs, joined by `+`.
    fn share(&self, gpu: usize, usable: &[&str]) -> String {
        let share = self.near(gpu).share_of_nics(usable);
        share.iter().map(|&nic| usable[nic]).collect::<Vec<_>>().join("+")
    }

    /// The numbers of each GPU's NICs, when those in `missing` are down or excluded.
    fn shares_without(&self, missing: &[&str]) -> String {
        let mut usable: Vec<_> = NICS.into_iter().filter(|nic| !missing.contains(nic)).collect();
        usable.sort();
        let shares: Vec<_> = (0..8).map(|gpu| self.share(gpu, &usable)).collect();
        shares.join(" ").replace("mlx5_", "")
    }

    fn cpus(&self, rank: usize, ranks: usize, config: &Config, mask: &[usize]) -> Vec<Vec<usize>> {
        Pinning::within(&set_of(mask), config, Some(&self.near(rank)), rank, ranks).cpus
    }
}

fn set_of(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    for &cpu in cpus.iter() {
        set.set(cpu);
    }
    set
}

fn all_cpus() -> Vec<usize> {
    (0..32).collect()
}

#[test]
fn each_of_eight_gpus_gets_its_own_nic_on_its_switch() {
    assert_eq!(Host::eight_by_eight().shares_without(&[]), "6 7 2 3 0 1 4 5");
}

#[test]
fn a_gpu_whose_nic_is_missing_takes_the_next_nearest() {
    let host = Host::eight_by_eight();
    assert_eq!(host.shares_without(&["mlx5_2"]), "6 7 3 3 0 1 4 5");
    assert_eq!(host.shares_without(&["mlx5_0", "mlx5_1"]), "6 7 2 3 4 4 5 5");
    assert_eq!(host.shares_without(&NICS[..4]), "0 1 4 5 0 1 4 5");
    assert_eq!(host.shares_without(&NICS[1..]), "6 6 6 6 6 6 6 6");
}

#[test]
fn a_switch_goes_before_a_host_bridge_and_that_before_a_numa_node() {
    let host = Host::empty();
    host.gpu("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0", 0, 0);
    host.nic("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:03:00.0", "switch", 0);
    host.nic("pci0000:00/0000:00:02.0/0000:04:00.0", "bridge", 0);
    host.nic("pci0000:40/0000:40:01.0/0000:41:00.0", "node", 0);
    host.nic("pci0000:80/0000:80:01.0/0000:81:00.0", "far", 1);
    let worst_first = ["rxe0", "far", "node", "bridge", "switch"];
    for count in 2..=worst_first.len() {
        assert_eq!(host.share(0, &worst_first[..count]), worst_first[count - 1]);
    }
}

#[test]
fn gpus_on_a_flat_bus_divide_the_nics_of_their_numa_node() {
    let host = Host::empty();
    for (gpu, socket) in [0, 0, 1].into_iter().enumerate() {
        host.gpu("pci0000:00", gpu, socket);
    }
    let nics = ["a", "b", "c", "d", "e"];
    for (index, socket) in [1, 0, 0, 0, 0].into_iter().enumerate() {
        host.nic(&format!("pci0000:00/0000:00:1{index}.0"), nics[index], socket);
    }
    assert_eq!([0, 1, 2].map(|gpu| host.share(gpu, &nics)), ["b+c", "d+e", "a"]);
}

#[test]
fn nothing_is_chosen_without_information() {
    let host = Host::empty();
    let config = Config::default();
    assert!(GpuLocality::under(host.0.path(), &gpu_address(0)).is_none());
    assert!(Pinning::within(&set_of(&all_cpus()), &config, None, 0, 1).cpus.is_empty());
    host.gpu("pci0000:00", 0, -1);
    assert_eq!(host.share(0, &["rxe0", "rxe1"]), "");
    assert!(host.cpus(0, 1, &config, &all_cpus()).is_empty());
}

#[test]
fn proxies_get_the_cores_of_their_gpus_socket() {
    let host = Host::eight_by_eight();
    let config = Config::default().proxy_threads(2);
    let sockets: [Vec<_>; 2] = [(0..8).chain(16..24).collect(), (8..16).chain(24..32).collect()];
    for rank in 0..8 {
        assert_eq!(host.cpus(rank, 8, &config, &all_cpus()), vec![sockets[rank / 4].clone(); 2]);
    }
    assert!(host.cpus(0, 8, &config.proxy_cpus(ProxyCpus::Unpinned), &all_cpus()).is_empty());
}

#[test]
fn pinning_stays_inside_the_mask_and_never_crowds_proxies() {
    let host = Host::eight_by_eight();
    let config = Config::default();
    assert_eq!(host.cpus(0, 2, &config, &[5, 6, 7, 8, 9]), [[5, 6, 7]]);
    assert!(host.cpus(0, 4, &config, &[5, 6, 7, 8, 9]).is_empty(), "four proxies on three cores");
    assert!(host.cpus(0, 1, &config, &[7, 8, 9]).is_empty(), "a single near core");
    assert!(host.cpus(0, 1, &config, &[8, 9]).is_empty(), "only the other socket");
}

#[test]
fn listed_cores_go_one_to_a_thread_if_there_are_enough() {
    let host = Host::eight_by_eight();
    let config = Config::default().proxy_threads(2).proxy_cpus(ProxyCpus::List(vec![2, 4, 5, 6]));
    assert_eq!(host.cpus(0, 2, &config, &[0]), [[2], [4]]);
    assert_eq!(host.cpus(1, 2, &config, &[0]), [[5], [6]]);
    assert_eq!(host.cpus(2, 3, &config, &[0]), [[2, 4, 5, 6]; 2]);
}

#[test]
fn the_gpu_is_the_configured_one_else_the_current_one_else_the_local_ranks() {
    assert_eq!(choose_gpu(Some(1), Some(2), 3, 8).unwrap(), 1);
    assert_eq!(choose_gpu(None, Some(0), 3, 8).unwrap(), 0);
    assert_eq!(choose_gpu(None, None, 3, 8).unwrap(), 3);
    assert_eq!(choose_gpu(None, None, 5, 4).unwrap(), 1);
    assert!(choose_gpu(Some(8), Some(0), 0, 8).unwrap_err().to_string().contains("GIN_GPU"));
    assert!(choose_gpu(None, None, 0, 0).unwrap_err().to_string().contains("no GPU"));
}

#[test]
fn the_distance_to_a_nic_is_that_of_the_furthest_hop() {
    let host = Host::eight_by_eight();
    let distances = [NICS[1], NICS[2], NICS[4], "rxe0"].map(|nic| host.near(0).distance_to(nic));
    let expected = [Distance::Switch, Distance::Processor, Distance::Sockets].map(Some);
    assert_eq!((&distances[..3], distances[3]), (&expected[..], None));
}

#[test]
fn a_numa_node_with_cpus_and_no_memory_is_noticed() {
    let host = Host::empty();
    assert!(all_cpus_have_local_memory(host.0.path()));
    let nodes = host.0.path().join("devices/system/node");
    fs::create_dir_all(&nodes).unwrap();
    fs::write(nodes.join("has_cpu"), "0-3\n").unwrap();
    for (with_memory, expected) in [("0-3\n", true), ("0-4,12\n", true), ("1-2\n", false)] {
        fs::write(nodes.join("has_memory"), with_memory).unwrap();
        assert_eq!(all_cpus_have_local_memory(host.0.path()), expected, "{with_memory}");
    }
}
