//! Simulated hosts, each with its own network, mount and UTS namespaces. The namespaces have no names in
//! the file system and no link to the real network, and they disappear with the test's process however
//! that ends.

use crate::support::{Finished, GIN, Running, Scratch, command, eventually, run};
use std::fs::OpenOptions;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

const NAMES: [&str; 2] = ["node09", "node10"];
pub const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];

/// One simulated host.
pub struct Host {
    /// The id of the process that keeps the namespaces alive, until its input closes.
    pub holder: String,
    /// Holds the file that is mounted as its `/etc/hosts`.
    scratch: Scratch,
    _running: Running,
}

impl Host {
    fn new(index: usize) -> Self {
        // As on Debian, a host's own name resolves to a loopback address.
        let scratch = Scratch::new();
        let other = 1 - index;
        let name = NAMES[index];
        let hosts = scratch.path("hosts");
        let lines = format!(
            "127.0.0.1 localhost\n127.0.1.1 {name}\n{} {}\n",
            ADDRESSES[other], NAMES[other]
        );
        std::fs::write(&hosts, lines).unwrap();
        let script =
            r#"hostname $1; mount --bind "$2" /etc/hosts; ip link set lo up; echo ready; exec cat"#;
        let mut holder = command(&["unshare", "-mnu", "sh", "-ec", script, "sh", name, &hosts], "");
        holder.current_dir(Path::new(GIN).parent().unwrap());
        let mut running = Running::start(holder.stdin(Stdio::piped()).stderr(Stdio::inherit()));
        let mut lines = running.lines();
        assert_eq!(lines.take(1), ["ready"], "namespaces need root");
        Self { holder: running.child().id().to_string(), scratch, _running: running }
    }

    /// Two hosts, joined by a veth pair.
    pub fn pair() -> [Self; 2] {
        let hosts = [0, 1].map(Self::new);
        Self::join(&hosts, 0, ADDRESSES);
        hosts
    }

    /// Joins the hosts by a veth pair named `eth<index>`. Routes prefer the pair with the lowest index.
    /// As with several RoCE ports in one subnet, each end answers ARP only for its own address.
    pub fn join(hosts: &[Self; 2], index: usize, addresses: [&str; 2]) {
        let name = format!("eth{index}");
        let other = &hosts[1].holder;
        hosts[0].shell(&format!("ip link add {name} type veth peer name {name} netns {other}"));
        for (host, address) in hosts.iter().zip(addresses) {
            host.shell(&format!(
                "cd /proc/sys/net/ipv4/conf; echo 1 >{name}/arp_ignore; echo 2 >{name}/rp_filter
                 ip address add {address}/24 dev {name} metric {index}; ip link set {name} up"
            ));
        }
        for host in hosts {
            eventually(|| host.shell(&format!("ip link show {name}")).contains("state UP"));
        }
    }

    /// From now on, `name` resolves to `address` on this host.
    pub fn add_name(&self, name: &str, address: &str) {
        let mut file = OpenOptions::new().append(true).open(self.scratch.path("hosts")).unwrap();
        file.write_all(format!("{address} {name}\n").as_bytes()).unwrap();
    }

    /// A command on this host, in the directory of `gin`.
    pub fn command(&self, words: &[&str], variables: &str) -> Command {
        command(
            &[&["nsenter", "-m", "-n", "-u", "-w", "-t", &self.holder], words].concat(),
            variables,
        )
    }

    /// Runs `script` on this host, and returns its output.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        run(&mut self.command(&["sh", "-ec", script], "")).succeeded().stdout
    }
}

/// Starts `words` as four ranks, two on each host. Each gets its `variables`.
pub fn start_four(
    hosts: &[Host; 2],
    words: &[&str],
    variables: impl Fn(usize) -> String,
) -> Vec<Running> {
    // Rank 0 comes last, so that the others have to wait for it.
    let start = |rank: usize| Running::start(&mut hosts[rank / 2].command(words, &variables(rank)));
    (0..4).rev().map(start).collect()
}

/// The variables of `rank` of four, in a job that is started without a launcher.
pub fn by_hand(rank: usize, root: &str, token: &str) -> String {
    format!("GIN_RANK={rank} GIN_WORLD_SIZE=4 GIN_ROOT={root} GIN_TOKEN={token}")
}

/// Checks that the benchmark's two ranks were on different hosts, and used tcp.
#[track_caller]
pub fn assert_crossed_hosts(finished: &Finished) {
    let row = finished.row();
    for (side, name) in row["sides"].as_array().unwrap().iter().zip(NAMES) {
        assert_eq!([&side["host"], &side["path"]], [name, "tcp"]);
    }
}
