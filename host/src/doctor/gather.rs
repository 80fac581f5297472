//! Finds out the facts about this machine, by the same calls that a communicator makes wherever it can.

use super::machine::{Attempt, Cuda, Gpu, Interface, Machine, Port, Rdma, Requirements};
use crate::backends;
use gin_base::backend::Device;
use gin_base::config::{Backend, Config, Transport};
use gin_base::interface;
use gin_base::job::Job;
use gin_base::topology::{choose_gpu, gpus_on_bus};
use rustix::process::{Resource, getrlimit};
use std::fs;
use std::path::{Path, PathBuf};

/// Examines this machine, as the rank of `job` would see it if there is one.
pub fn gather(config: &Config, job: Option<&Job>) -> Machine {
    let local_rank = job.map(|job| job.local_rank.unwrap_or(job.rank));
    let requirements = Requirements {
        cuda: config.backend == Backend::Cuda,
        verbs: config.transport == Transport::Verbs,
        no_fallback: !config.allow_fallback,
        rdma_disabled_by: (config.ib_disable && config.transport != Transport::Verbs)
            .then(|| config.source_of("GIN_IB_DISABLE")),
    };
    let interface = interface::describe_choice(config)
        .map(|(description, leaves_host)| Interface { description, leaves_host });
    Machine {
        requirements,
        gpus_on_bus: gpus_on_bus(),
        cuda: cuda(config, local_rank),
        peermem_loaded: ["nvidia_peermem", "nv_peer_mem"]
            .iter()
            .any(|module| Path::new("/sys/module").join(module).exists()),
        ports: ports(Path::new("/sys/class/infiniband")),
        has_device_files: Path::new("/dev/infiniband").exists(),
        libibverbs_error: rdma::library_error(),
        rdma: rdma::open(config, local_rank.unwrap_or(0)),
        locked_memory_limit: getrlimit(Resource::Memlock).current,
        interface: interface.map_err(|error| error.to_string()),
    }
}

/// Opens the GPUs. A rank opens only its own, since a context on each of the others takes their memory.
fn cuda(config: &Config, local_rank: Option<usize>) -> Attempt<Cuda> {
    let examine = |ordinal: usize| {
        let config = config.clone().backend(Backend::Cuda).gpu(ordinal);
        let opened = backends::open(&config, 0, &Default::default())
            .map_err(|error| format!("GPU {ordinal}: {error}"))?;
        Ok(rdma::examine_gpu(&*opened, &config, local_rank.unwrap_or(ordinal)))
    };
    let found = backends::gpu_census()?.and_then(|(driver, count)| {
        let own = choose_gpu(config.gpu, None, local_rank.unwrap_or(0), count)?;
        let ordinals = if local_rank.or(config.gpu).is_some() { own..own + 1 } else { 0..count };
        Ok(Cuda { driver, gpus: ordinals.map(examine).collect() })
    });
    Some(found.map_err(|error| error.to_string()))
}

/// Reads the RDMA ports from sysfs, which also knows those that this process cannot open.
pub fn ports(devices: &Path) -> Vec<Port> {
    let entries = |folder: &Path| {
        let found = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut paths: Vec<PathBuf> = found.map(|entry| entry.path()).collect();
        paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
        paths
    };
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let port = |device: &Path, port: &Path| {
        // States come after their numbers, as in `4: ACTIVE`.
        let read = |attribute| {
            let text = fs::read_to_string(port.join(attribute)).unwrap_or("unknown".into());
            text.rsplit(": ").next().unwrap_or_default().trim().to_owned()
        };
        Port {
            name: format!("{}:{}", name(device), name(port)),
            state: read("state"),
            physical_state: read("phys_state"),
            link_layer: read("link_layer"),
            rate: read("rate"),
        }
    };
    let of_device = |device: &PathBuf| {
        Vec::from_iter(entries(&device.join("ports")).iter().map(|path| port(device, path)))
    };
    entries(devices).iter().flat_map(of_device).collect()
}

#[cfg(feature = "verbs")]
mod rdma {
    use super::*;
    use crate::doctor::machine::{Gid, TEST_REGISTRATION_BYTES};
    use crate::network::verbs_options::verbs_options;
    use gin_base::error::Result;
    use gin_base::topology::GpuLocality;
    use gin_proxy::verbs::{Library, Verbs};
    use gin_proxy::{Allocation, Fabric, Memory, Usage};
    use std::sync::Arc;

    fn register(verbs: &Verbs, allocation: Result<Allocation>) -> Result<String, String> {
        let offer = allocation.and_then(|memory| Ok(verbs.offer(&Arc::new(memory), Usage::Data)?));
        offer.map(|offer| offer.registration).map_err(|error| error.to_string())
    }

    pub fn library_error() -> Option<String> {
        Library::get().err().map(|error| error.0)
    }

    /// Opens the ports that the settings allow, and registers some host memory.
    pub fn open(config: &Config, local_rank: usize) -> Attempt<Rdma> {
        // With no GPU to be near, and a context for each, it opens every port that a rank might take.
        let config = config.clone().contexts(256).ib_failover(false);
        let options = verbs_options(&config, (0, 1), local_rank, None, Arc::default());
        let examine = |verbs: Verbs| {
            let gids = verbs.open_ports().into_iter().map(|port| Gid {
                port: format!("{}:{}", port.device, port.number),
                index: port.gid_index,
                address: port.gid,
                roce_version: port.roce_version,
            });
            let trial = Allocation::host(TEST_REGISTRATION_BYTES).map_err(Into::into);
            Rdma { gids: gids.collect(), registration: register(&verbs, trial).map(drop) }
        };
        Some(Verbs::new(options, None).map(examine).map_err(|error| error.0))
    }

    /// Finds the ports that a rank on `gpu` would use, and registers some of its memory with them.
    pub fn examine_gpu(gpu: &dyn Device, config: &Config, local_rank: usize) -> Gpu {
        let place = gpu.pci_address().and_then(GpuLocality::of);
        let config = config.clone().ib_failover(false); // A standby need not be near.
        let options = verbs_options(&config, (0, 1), local_rank, place.as_ref(), Arc::default());
        let verbs = Verbs::new(options, gpu.gpu()).ok();
        let nics = verbs.iter().flat_map(Verbs::open_ports).map(|port| {
            let distance = place.as_ref().and_then(|place| place.distance_to(&port.device));
            (format!("{}:{}", port.device, port.number), distance)
        });
        Gpu {
            name: gpu.name(),
            nics: nics.collect(),
            registration: verbs
                .map(|verbs| register(&verbs, gpu.allocate(2 << 20, Memory::Device, true))),
        }
    }
}

#[cfg(not(feature = "verbs"))]
mod rdma {
    use super::*;

    pub fn library_error() -> Option<String> {
        None
    }

    pub fn open(_: &Config, _: usize) -> Attempt<Rdma> {
        None
    }

    pub fn examine_gpu(gpu: &dyn Device, _: &Config, _: usize) -> Gpu {
        Gpu { name: gpu.name(), nics: Vec::new(), registration: None }
    }
}
