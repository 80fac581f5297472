//! The cables between the guest's NICs and its switch.

use std::path::Path;
use std::process::Command;

/// A way in which a NIC loses its link.
#[derive(Clone, Copy, Debug)]
pub enum Cut {
    /// The NIC sees its port go down.
    Pulled,
    /// The switch drops its packets, and only timeouts tell.
    Silent,
    /// As `Pulled`, and a network manager then restores its address at another index of the GID table.
    Readdressed,
}

/// A cut cable, which is repaired when this is dropped.
pub struct Outage(usize);

impl Outage {
    pub fn new(nic: usize, cut: Cut) -> Self {
        let is_guest = Path::new(&format!("/sys/class/net/switch/brif/port{nic}")).exists();
        assert!(is_guest, "this is not the guest of tests/softroce-run");
        set(
            nic,
            match cut {
                Cut::Pulled | Cut::Readdressed => &["down"],
                Cut::Silent => &["nomaster"],
            },
        );
        if let Cut::Readdressed = cut {
            let own = &*format!("192.0.2.{}/24", nic + 1);
            let other = "198.51.100.1/24";
            for (verb, address) in [("del", own), ("add", other), ("add", own), ("del", other)] {
                ip(&["address", verb, address, "dev", &format!("eth{nic}")]);
            }
        }
        Self(nic)
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        set(self.0, &["master", "switch", "up"]);
        let state = format!("/sys/class/net/eth{}/operstate", self.0);
        crate::wait_until("the port is up", || std::fs::read_to_string(&state).unwrap() == "up\n");
    }
}

fn set(nic: usize, settings: &[&str]) {
    ip(&[&["link", "set", &format!("port{nic}")], settings].concat());
}

fn ip(arguments: &[&str]) {
    assert!(Command::new("ip").args(arguments).status().unwrap().success());
}
