//! Turns the facts about a machine into findings, each with its remedy.

use super::finding::{Check, Finding, Level};
use super::machine::{Gid, Gpu, Machine, Port, Rdma, TEST_REGISTRATION_BYTES};
use gin_base::topology::Distance;

const RAISE_LIMIT: &str = "run `ulimit -l unlimited`, after allowing it in /etc/security/limits.conf; Docker takes `--ulimit memlock=-1`, and systemd units such as slurmd `LimitMEMLOCK=infinity`";

/// Runs every check that needs only one machine.
pub fn check_machine(machine: &Machine) -> Vec<Finding> {
    let mut findings = gpus(machine);
    match machine.requirements.rdma_disabled_by {
        Some(variable) => findings.push(Check("rdma").note(
            format!("{variable} switches RDMA off, so nodes talk over TCP"),
            "unset it to use RDMA",
        )),
        None => findings.extend(rdma(machine)),
    }
    findings.push(interface(machine));
    findings
}

/// Something missing is a problem if the settings require it, and a warning if hardware lies idle.
fn level_if_missing(needed: bool, hardware_is_there: bool) -> Level {
    match (needed, hardware_is_there) {
        (true, _) => Level::Problem,
        (false, true) => Level::Warning,
        (false, false) => Level::Note,
    }
}

fn gpus(machine: &Machine) -> Vec<Finding> {
    let check = Check("gpu");
    let on_bus = machine.gpus_on_bus;
    let cuda = match &machine.cuda {
        Some(Ok(cuda)) => cuda,
        None => {
            return vec![check.at(
                level_if_missing(machine.requirements.cuda, on_bus > 0),
                format!(
                    "this build runs kernels only on the CPU; NVIDIA GPUs on the bus: {on_bus}"
                ),
                "to use a GPU, build with `--features cuda`",
            )];
        }
        Some(Err(why)) if on_bus == 0 && !machine.requirements.cuda => {
            return vec![check.note(why, "without a GPU, keep to GIN_BACKEND=cpu")];
        }
        Some(Err(why)) => {
            let remedy = "see that `nvidia-smi` works, check CUDA_VISIBLE_DEVICES and GIN_GPU, and start containers with `--gpus all`";
            return vec![check.problem(why, remedy)];
        }
    };
    let major = cuda.driver / 1000;
    let minor = cuda.driver % 1000 / 10;
    let driver = Check("driver").ok(format!("the NVIDIA driver supports CUDA {major}.{minor}"));
    let mut findings = vec![driver];
    for gpu in &cuda.gpus {
        let remedy = "update the driver, see in `nvidia-smi` whether the GPU is full or exclusive, or hide it with CUDA_VISIBLE_DEVICES";
        findings.push(match gpu {
            Ok(gpu) => check.ok(format!("{} opens and loads kernels", gpu.name)),
            Err(why) => check.problem(why, remedy),
        });
    }
    findings
}

fn rdma(machine: &Machine) -> Vec<Finding> {
    let check = Check("rdma");
    let Machine { requirements, ports, .. } = machine;
    let mut findings: Vec<_> = ports.iter().map(port).collect();
    if let Some(why) = &machine.libibverbs_error {
        // As with any RDMA port that is there and cannot be opened, that is a problem.
        let level =
            if requirements.verbs || !ports.is_empty() { Level::Problem } else { Level::Note };
        findings.push(check.at(
        level,
        format!("{why}, so nodes talk over TCP; RDMA ports: {}", ports.len()),
        "to use InfiniBand or RoCE, install rdma-core (on Debian, libibverbs1 and ibverbs-providers); GIN_IB_DISABLE=1 settles for TCP",
    ));
        return findings;
    }
    match &machine.rdma {
        Some(Ok(rdma)) => {
            findings.extend(rdma.gids.iter().map(gid));
            findings.push(locked_memory(machine.locked_memory_limit, rdma));
            let gpus = machine.cuda.iter().flatten().flat_map(|cuda| cuda.gpus.iter().flatten());
            for gpu in gpus {
                findings.extend(gpudirect(machine, gpu));
                findings.extend(gpu.nics.iter().map(|(nic, how_far)| distance(gpu, nic, *how_far)));
            }
        }
        None => findings.push(check.at(
            level_if_missing(requirements.verbs, !ports.is_empty()),
            format!("this build has no verbs, so nodes talk over TCP; RDMA ports: {}", ports.len()),
            "to use InfiniBand or RoCE, build with `--features verbs`",
        )),
        Some(Err(why)) if ports.is_empty() => findings.push(check.at(
            level_if_missing(requirements.verbs, false),
            format!("{why}, so nodes talk over TCP"),
            "if it has an RDMA NIC, load its driver (such as mlx5_ib) and ib_uverbs",
        )),
        Some(Err(why)) if !machine.has_device_files => findings.push(check.problem(
            format!("{why}; the kernel has RDMA ports, but /dev/infiniband is missing"),
            "load ib_uverbs, and start containers with `--device /dev/infiniband`; GIN_IB_DISABLE=1 settles for TCP",
        )),
        Some(Err(why)) => findings.push(check.problem(
            why,
            "bring a port up, check GIN_IB_HCA, GIN_IB_GID_INDEX and GIN_IB_PKEY, and see that `ibv_devinfo` works (it needs ibverbs-providers); GIN_IB_DISABLE=1 settles for TCP",
        )),
    }
    findings
}

fn port(Port { name, state, physical_state, link_layer, rate }: &Port) -> Finding {
    let remedy = match (&**state, &**physical_state) {
        ("ACTIVE", _) => {
            return Check("port").ok(format!("{name} is active: {link_layer}, {rate}"));
        }
        ("INIT" | "ARMED", _) => "no subnet manager has set it up; start one, such as opensm",
        (_, "Disabled") if link_layer == "Ethernet" => {
            "bring its interface up with `ip link set NAME up`, and check the cable; ignore this if the port is spare"
        }
        _ => "check the cable and the switch's port; ignore this if the port is spare",
    };
    Check("port").warning(format!("{name} is {state} ({physical_state})"), remedy)
}

fn gid(Gid { port, index, address, roce_version }: &Gid) -> Finding {
    let check = Check("gid");
    let summary = format!("{port} uses GID {index}, {address}");
    let link_local =
        address.to_ipv4_mapped().map_or(address.is_unicast_link_local(), |ip| ip.is_link_local());
    let remedy = "give the port's interface a routable address, and unset GIN_IB_GID_INDEX and NCCL_IB_GID_INDEX or name a RoCE v2 entry";
    match roce_version {
        None => check.ok(summary),
        Some(1) => check.warning(format!("{summary}: RoCE v1 crosses no router"), remedy),
        Some(_) if link_local => {
            check.warning(format!("{summary}: a link-local address crosses no router"), remedy)
        }
        Some(version) => check.ok(format!("{summary} (RoCE v{version})")),
    }
}

fn locked_memory(limit: Option<u64>, rdma: &Rdma) -> Finding {
    let check = Check("memlock");
    match (limit, &rdma.registration) {
        (None, Ok(())) => check.ok("locked memory is unlimited"),
        (None, Err(why)) => check.problem(why, "see dmesg, and any cgroup limit on memory or RDMA"),
        (Some(_), Err(why)) => check.problem(why, RAISE_LIMIT),
        (Some(limit), Ok(())) if limit < TEST_REGISTRATION_BYTES => {
            check.ok(format!("this process is exempt from its limit of {limit} locked bytes"))
        }
        (Some(limit), Ok(())) => check.warning(
            format!(
                "locked memory, and so all windows in host memory, is limited to {limit} bytes"
            ),
            RAISE_LIMIT,
        ),
    }
}

fn gpudirect(machine: &Machine, Gpu { name, registration, .. }: &Gpu) -> Option<Finding> {
    let check = Check("gpudirect");
    let level = if machine.requirements.no_fallback { Level::Problem } else { Level::Warning };
    let remedy = if machine.peermem_loaded {
        "nvidia-peermem is loaded, so check that it was built for this RDMA driver, and that GPU and NIC support GPUDirect RDMA"
    } else {
        "use NVIDIA's open kernel driver on Linux 5.12 or later for DMA-BUF, or run `modprobe nvidia-peermem`"
    };
    Some(match registration.as_ref()? {
        Ok(route) => check.ok(format!("the memory of {name} registers by {route}")),
        Err(why) => check.at(
            level,
            format!("windows on {name} are staged through host memory: {why}"),
            remedy,
        ),
    })
}

fn distance(Gpu { name, .. }: &Gpu, nic: &str, distance: Option<Distance>) -> Finding {
    let check = Check("distance");
    let both = format!("{name} and {nic}");
    let nearer = "let GIN_IB_HCA allow a nearer port, or use another GPU; `nvidia-smi topo -m` shows the choices";
    match distance {
        Some(Distance::Switch) => check.ok(format!("{both} share a PCIe switch")),
        Some(Distance::Processor) => {
            check.note(format!("{both} talk through a CPU, which can limit bandwidth"), nearer)
        }
        Some(Distance::Sockets) => {
            check.warning(format!("{both} are on different NUMA nodes, which is slow"), nearer)
        }
        None => check.note(
            format!("sysfs does not say how far apart {both} are"),
            "if the host has several NICs, give each rank its nearest in GIN_IB_HCA",
        ),
    }
}

fn interface(machine: &Machine) -> Finding {
    let check = Check("interface");
    let remedy = "for jobs on several hosts, bring up an interface that they share and name it in GIN_SOCKET_IFNAME";
    match &machine.interface {
        Ok(chosen) if chosen.leaves_host => {
            check.ok(format!("other hosts are to reach this one on {}", chosen.description))
        }
        Ok(chosen) => check.warning(
            format!("the interface is {}, which other hosts cannot reach", chosen.description),
            remedy,
        ),
        Err(why) => check.problem(why, remedy),
    }
}
