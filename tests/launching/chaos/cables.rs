//! The two hosts of a trial that takes a link down. The first victim is alone on the second host.

use super::trial::{FaultKind, Trial};
use crate::hosts::Host;
use crate::support::{command, eventually, run};
use std::fs;

/// In the Soft-RoCE guest, the switch's end of `rxe1`'s cable, which is pulled along with `eth0`.
const RDMA_CABLE: &str = "port1";

/// The hosts of a trial. Dropping it plugs the guest's RDMA cable back in.
pub struct Network {
    pub hosts: [Host; 2],
    uses_rdma: bool,
}

impl Network {
    /// Nothing if the trial takes no link down.
    pub fn for_trial(trial: &Trial) -> Option<Self> {
        let hosts = matches!(trial.first.kind, FaultKind::Partition | FaultKind::LinkDown)
            .then(Host::pair)?;
        if trial.first.kind == FaultKind::LinkDown {
            Host::join(&hosts, 1, ["10.77.0.3", "10.77.0.4"]);
        }
        let uses_rdma = trial.path == "verbs";
        let is_guest = fs::exists(format!("/sys/class/net/switch/brif/{RDMA_CABLE}")).unwrap();
        assert!(is_guest || !uses_rdma, "this is not the guest of tests/softroce-run");
        Some(Self { hosts, uses_rdma })
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if self.uses_rdma {
            run(&mut command(&["ip", "link", "set", RDMA_CABLE, "up"], "")).succeeded();
            eventually(|| fs::read_to_string("/sys/class/net/eth1/operstate").unwrap() == "up\n");
        }
    }
}

/// Sets the victim's link `up` or `down`. The victim's own process calls it.
pub fn set(trial: &Trial, state: &str) {
    run(&mut command(&["ip", "link", "set", "eth0", state], "")).succeeded();
    if trial.path == "verbs" {
        // The switch is in the runner's network namespace.
        let runner = std::os::unix::process::parent_id().to_string();
        let words = ["nsenter", "-n", "-t", &runner, "ip", "link", "set", RDMA_CABLE, state];
        run(&mut command(&words, "")).succeeded();
    }
}
