//! The checks, on made-up machines.

use super::finding::Level::{self, Note, Problem, Warning};
use super::machine::*;
use super::{checks::check_machine, gather};
use gin_base::topology::Distance;

/// An H100 beside a RoCE NIC, with nothing wrong.
fn healthy() -> Machine {
    let gpu = Gpu {
        name: "GPU 0 (H100)".into(),
        nics: vec![("mlx5_0:1".into(), Some(Distance::Switch))],
        registration: Some(Ok("DMA-BUF".into())),
    };
    let address = "::ffff:192.0.2.1".parse().unwrap();
    let gid = Gid { port: "mlx5_0:1".into(), index: 3, address, roce_version: Some(2) };
    Machine {
        requirements: Requirements::default(),
        gpus_on_bus: 1,
        cuda: Some(Ok(Cuda { driver: 12_080, gpus: vec![Ok(gpu)] })),
        peermem_loaded: false,
        ports: vec![Port {
            name: "mlx5_0:1".into(),
            state: "ACTIVE".into(),
            physical_state: "LinkUp".into(),
            link_layer: "Ethernet".into(),
            rate: "400 Gb/sec (4X NDR)".into(),
        }],
        has_device_files: true,
        libibverbs_error: None,
        rdma: Some(Ok(Rdma { gids: vec![gid], registration: Ok(()) })),
        locked_memory_limit: None,
        interface: Ok(Interface { description: "eth0 (192.0.2.1)".into(), leaves_host: true }),
    }
}

fn rdma(machine: &mut Machine) -> &mut Rdma {
    machine.rdma.as_mut().unwrap().as_mut().unwrap()
}

fn gpu(machine: &mut Machine) -> &mut Gpu {
    machine.cuda.as_mut().unwrap().as_mut().unwrap().gpus[0].as_mut().unwrap()
}

/// Asserts that `change` leaves one finding that is not ok, and that its remedy has those words.
#[track_caller]
fn assert_finds(check: &str, level: Level, remedy: &str, change: impl FnOnce(&mut Machine)) {
    let mut machine = healthy();
    change(&mut machine);
    let mut findings = check_machine(&machine);
    findings.retain(|finding| finding.level != Level::Ok);
    let [finding] = &findings[..] else { panic!("{findings:#?}") };
    assert_eq!((&*finding.check, finding.level), (check, level), "{finding:?}");
    assert!(finding.remedy.as_ref().unwrap().contains(remedy), "{finding:?}");
}

#[test]
fn a_healthy_machine_passes_every_check() {
    let findings = check_machine(&healthy());
    assert!(findings.iter().all(|finding| finding.level == Level::Ok), "{findings:#?}");
    assert_eq!(
        Vec::from_iter(findings.iter().map(|finding| &*finding.check)),
        ["driver", "gpu", "port", "gid", "memlock", "gpudirect", "distance", "interface"]
    );
}

#[test]
fn a_missing_feature_matters_more_with_the_hardware_and_most_if_it_is_asked_for() {
    assert_finds("gpu", Note, "--features cuda", |m| (m.cuda, m.gpus_on_bus) = (None, 0));
    assert_finds("gpu", Warning, "--features cuda", |m| m.cuda = None);
    assert_finds("gpu", Problem, "--features cuda", |m| {
        (m.cuda, m.requirements.cuda) = (None, true)
    });
    assert_finds("rdma", Note, "--features verbs", |m| (m.rdma, m.ports) = (None, vec![]));
    assert_finds("rdma", Warning, "--features verbs", |m| m.rdma = None);
    assert_finds("rdma", Problem, "--features verbs", |m| {
        (m.rdma, m.requirements.verbs) = (None, true)
    });
}

#[test]
fn hardware_that_cannot_be_opened_is_a_problem_and_absent_hardware_is_not() {
    fn failed<T>() -> Attempt<T> {
        Some(Err("it failed".into()))
    }
    assert_finds("gpu", Problem, "nvidia-smi", |m| m.cuda = failed());
    assert_finds("gpu", Note, "cpu", |m| (m.cuda, m.gpus_on_bus) = (failed(), 0));
    assert_finds("gpu", Problem, "update the driver", |m| {
        m.cuda = Some(Ok(Cuda { driver: 12_020, gpus: vec![Err("too old".into())] }));
    });
    assert_finds("rdma", Problem, "GIN_IB_HCA", |m| m.rdma = failed());
    assert_finds("rdma", Problem, "--device", |m| (m.rdma, m.has_device_files) = (failed(), false));
    assert_finds("rdma", Note, "driver", |m| (m.rdma, m.ports) = (failed(), vec![]));
    assert_finds("rdma", Note, "unset", |m| {
        (m.rdma, m.requirements.rdma_disabled_by) = (failed(), Some("NCCL_IB_DISABLE"));
    });
}

#[test]
fn a_missing_libibverbs_is_a_problem_if_there_are_ports_or_verbs_was_asked_for() {
    for (has_ports, needs_verbs, level) in
        [(true, false, Problem), (false, true, Problem), (false, false, Note)]
    {
        assert_finds("rdma", level, "libibverbs1", |machine| {
            machine.libibverbs_error = Some("it cannot be loaded".into());
            machine.rdma = Some(Err("it cannot be loaded".into()));
            machine.requirements.verbs = needs_verbs;
            if !has_ports {
                machine.ports.clear();
            }
        });
    }
}

#[test]
fn a_ports_remedy_depends_on_how_far_it_came_up() {
    for (state, physical_state, remedy) in [
        ("INIT", "LinkUp", "subnet manager"),
        ("DOWN", "Polling", "switch"),
        ("DOWN", "Disabled", "ip link"),
    ] {
        assert_finds("port", Warning, remedy, |m| {
            (m.ports[0].state, m.ports[0].physical_state) = (state.into(), physical_state.into());
        });
    }
}

#[test]
fn a_gid_that_crosses_no_router_is_a_warning_except_on_infiniband() {
    let link_local = "fe80::1".parse().unwrap();
    assert_finds("gid", Warning, "RoCE v2", |m| rdma(m).gids[0].roce_version = Some(1));
    assert_finds("gid", Warning, "routable", |m| rdma(m).gids[0].address = link_local);
    let mut machine = healthy();
    let gid = &mut rdma(&mut machine).gids[0];
    (gid.address, gid.roce_version) = (link_local, None);
    assert!(check_machine(&machine).iter().all(|finding| finding.level == Level::Ok));
}

#[test]
fn a_limit_on_locked_memory_is_judged_by_whether_it_binds() {
    assert_finds("memlock", Problem, "ulimit -l", |m| {
        m.locked_memory_limit = Some(64 << 10);
        rdma(m).registration = Err("no memory".into());
    });
    assert_finds("memlock", Warning, "ulimit -l", |m| m.locked_memory_limit = Some(1 << 30));
    let exempt = Machine { locked_memory_limit: Some(64 << 10), ..healthy() };
    assert!(check_machine(&exempt).iter().all(|finding| finding.level == Level::Ok));
}

#[test]
fn staging_is_a_warning_unless_fallbacks_are_forbidden() {
    let stage = |machine: &mut Machine| gpu(machine).registration = Some(Err("refused".into()));
    assert_finds("gpudirect", Warning, "modprobe", stage);
    assert_finds("gpudirect", Problem, "is loaded", |m| {
        stage(m);
        (m.peermem_loaded, m.requirements.no_fallback) = (true, true);
    });
}

#[test]
fn a_far_nic_and_a_local_interface_are_pointed_out() {
    assert_finds("distance", Warning, "nearer", |m| gpu(m).nics[0].1 = Some(Distance::Sockets));
    assert_finds("distance", Note, "GIN_IB_HCA", |m| gpu(m).nics[0].1 = None);
    assert_finds("interface", Problem, "GIN_SOCKET_IFNAME", |m| m.interface = Err("none".into()));
    assert_finds("interface", Warning, "GIN_SOCKET_IFNAME", |m| {
        m.interface.as_mut().unwrap().leaves_host = false;
    });
}

#[test]
fn ports_are_read_from_sysfs_in_numerical_order() {
    let sysfs = tempfile::tempdir().unwrap();
    for (device, state) in [("mlx5_10", "1: DOWN\n"), ("mlx5_2", "4: ACTIVE\n")] {
        let port = sysfs.path().join(device).join("ports/1");
        std::fs::create_dir_all(&port).unwrap();
        std::fs::write(port.join("state"), state).unwrap();
    }
    let ports = gather::ports(sysfs.path());
    assert_eq!(
        Vec::from_iter(ports.iter().map(|port| [&*port.name, &*port.state, &*port.rate])),
        [["mlx5_2:1", "ACTIVE", "unknown"], ["mlx5_10:1", "DOWN", "unknown"]]
    );
}
