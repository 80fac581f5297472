//! Choosing the network interface on which other hosts reach this one.

use crate::config::Config;
use crate::error::{Result, fail};
use crate::logging;
use gin_proxy::{NameList, SetupError};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// How the names start that container and virtual-machine managers give to links inside the host.
const HOST_ONLY: [&str; 12] = [
    "docker", "br-", "veth", "virbr", "vnet", "cni", "flannel", "cali", "lxc", "lxd", "podman",
    "kube-",
];

/// One address of an interface.
#[derive(Clone, Debug)]
struct Interface {
    name: String,
    address: IpAddr,
    up: bool,
}

/// The sorts of interface, from the most likely to reach other hosts quickly to the least.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    InfiniBand,
    Ordinary,
    /// An IPv4 link-local address, which is usually a link to the management controller.
    Unconfigured,
    /// A bridge or a link to a container.
    HostOnly,
    /// A routable address on `lo`. It may be the host's own, or a load balancer's that many hosts share.
    OnLoopback,
    Loopback,
}

impl Interface {
    /// Its name without the suffix of an alias: `eth0` for `eth0:1`.
    fn device(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    fn kind(&self) -> Kind {
        if self.address.is_loopback() {
            Kind::Loopback
        } else if self.device() == "lo" {
            Kind::OnLoopback
        } else if HOST_ONLY.iter().any(|prefix| self.name.starts_with(prefix)) {
            Kind::HostOnly
        } else if matches!(self.address, IpAddr::V4(address) if address.is_link_local()) {
            Kind::Unconfigured
        } else if self.name.starts_with("ib") {
            Kind::InfiniBand
        } else {
            Kind::Ordinary
        }
    }

    /// Why it can never be chosen, if it cannot.
    fn why_unusable(&self) -> Option<&'static str> {
        match self.address {
            _ if !self.up => Some("down"),
            // Its scope is a number that means nothing on another host.
            IpAddr::V6(address) if address.is_unicast_link_local() => Some("link-local"),
            _ => None,
        }
    }

    /// 0 for IPv4 and 1 for IPv6, as in the arrays of [`IpVersions`].
    fn ip_version(&self) -> usize {
        usize::from(self.address.is_ipv6())
    }

    /// `None` if it is unusable or `names` rules it out. Otherwise the index of the entry that names
    /// it, if one does.
    fn place_in(&self, names: &NameList) -> Option<Option<usize>> {
        let named = names.entries.iter().position(|entry| names.matches(entry, &self.name));
        let is_allowed = names.entries.is_empty() || named.is_some() != names.excludes;
        (is_allowed && self.why_unusable().is_none()).then_some(named)
    }

    fn describe(&self) -> String {
        let why_unusable = self.why_unusable().map(|why| format!(", {why}")).unwrap_or_default();
        format!("{} ({}{why_unusable})", self.name, self.address)
    }
}

/// Whether a host has IPv4 and IPv6 addresses that other hosts may reach. Index 0 is IPv4, and 1 IPv6.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct IpVersions {
    /// On any interface that is allowed.
    any: [bool; 2],
    /// On an IPoIB interface.
    on_infiniband: [bool; 2],
}

impl IpVersions {
    /// Those of this host. `connected` is as in [`Reachability`].
    pub fn of_this_host(config: &Config, connected: &[IpAddr]) -> Self {
        Self::of(&list_interfaces().unwrap_or_default(), config.socket_ifname.as_deref(), connected)
    }

    fn of(all: &[Interface], list: Option<&str>, connected: &[IpAddr]) -> Self {
        let names = NameList::parse(list.unwrap_or(""));
        let mut versions = Self::default();
        for interface in all {
            let Some(place) = interface.place_in(&names) else { continue };
            let is_named = place.is_some() && !interface.address.is_loopback();
            if interface.kind() <= Kind::Ordinary
                || is_named
                || connected.contains(&interface.address)
            {
                versions.any[interface.ip_version()] = true;
                versions.on_infiniband[interface.ip_version()] |=
                    interface.kind() == Kind::InfiniBand;
            }
        }
        versions
    }

    /// The versions that all `hosts` have. A host that knows of no address of its own is left out.
    pub fn common_to(hosts: impl Iterator<Item = Self>) -> Self {
        let both = |a: [bool; 2], b: [bool; 2]| [a[0] && b[0], a[1] && b[1]];
        let common = hosts.filter(|host| *host != Self::default()).reduce(|a, b| Self {
            any: both(a.any, b.any),
            on_infiniband: both(a.on_infiniband, b.on_infiniband),
        });
        common.unwrap_or_default()
    }
}

/// What is known of how the hosts of a job can reach this one. The default is nothing.
#[derive(Default)]
pub struct Reachability {
    /// The versions of IP that all the hosts have.
    pub versions: IpVersions,
    /// The addresses on which this host has connections with others.
    pub connected: Vec<IpAddr>,
}

/// The address on which this host listens for other hosts.
pub fn address(config: &Config, reachability: &Reachability) -> Result<IpAddr> {
    Ok(choose_on_this_host(config, reachability)?.address)
}

/// For `gin doctor`: describes the interface that would be chosen with nothing known of other hosts,
/// and says whether it is of a kind that they can reach.
pub fn describe_choice(config: &Config) -> Result<(String, bool)> {
    let chosen = choose_on_this_host(config, &Reachability::default())?;
    Ok((chosen.describe(), chosen.kind() <= Kind::Ordinary))
}

/// Fails if the loopback interface is down. A connection to it would then be neither made nor refused,
/// and would only time out.
pub fn check_loopback() -> Result<()> {
    if !list_interfaces()?.iter().any(|interface| interface.address.is_loopback() && interface.up) {
        fail!(
            Setup,
            "the loopback interface is down, and ranks on one host connect over it; bring it up \
             with `ip link set lo up`"
        );
    }
    Ok(())
}

/// The names and addresses of two allowed interfaces that are unlikely to fail together. It is empty if
/// there are no two. The failure detector uses them to tell a dead host from a dead link.
pub fn independent_pair(config: &Config) -> Vec<(String, IpAddr)> {
    let pair = choose_pair(&list_interfaces().unwrap_or_default(), config.socket_ifname.as_deref());
    pair.iter().flatten().map(|each| (each.device().into(), each.address)).collect()
}

/// Whether `address` belongs to an interface that is up.
pub fn is_up(address: IpAddr) -> bool {
    let interfaces = list_interfaces().unwrap_or_default();
    interfaces.iter().any(|interface| interface.address == address && interface.up)
}

/// The address of the best allowed interface other than the one that has `address`, if there is one
/// that other hosts can reach.
pub fn alternative_to(address: IpAddr, config: &Config) -> Option<IpAddr> {
    let all = list_interfaces().ok()?;
    let avoided = all.iter().find(|interface| interface.address == address).map(Interface::device);
    let others = all.iter().filter(|other| {
        Some(other.device()) != avoided
            && other.kind() <= Kind::Ordinary
            && other.address.is_ipv6() == address.is_ipv6()
    });
    let others = Vec::from_iter(others.cloned());
    let best = choose(&others, config.socket_ifname.as_deref(), "", &Reachability::default());
    Some(best.ok()?.address)
}

/// The best interface and a second one. The second is of another kind if possible, since two ports of
/// one kind may be on the same NIC.
fn choose_pair(all: &[Interface], list: Option<&str>) -> Option<[Interface; 2]> {
    let best = choose(all, list, "", &Reachability::default()).ok()?;
    let best_of = |is_wanted: &dyn Fn(&Interface) -> bool| {
        let others = all.iter().filter(|other| {
            other.device() != best.device() && other.kind() <= Kind::Ordinary && is_wanted(other)
        });
        choose(&Vec::from_iter(others.cloned()), list, "", &Reachability::default()).ok().cloned()
    };
    let second = best_of(&|other| other.kind() != best.kind()).or_else(|| best_of(&|_| true))?;
    Some([best.clone(), second])
}

fn list_interfaces() -> Result<Vec<Interface>> {
    let found =
        if_addrs::get_if_addrs().map_err(SetupError::during("listing network interfaces"))?;
    let interfaces = found.into_iter().map(|found| Interface {
        address: found.ip(),
        up: found.is_oper_up(),
        name: found.name,
    });
    Ok(interfaces.collect())
}

fn choose_on_this_host(config: &Config, reachability: &Reachability) -> Result<Interface> {
    let interfaces = list_interfaces()?;
    let variable = config.source_of("GIN_SOCKET_IFNAME");
    let chosen = choose(&interfaces, config.socket_ifname.as_deref(), variable, reachability)?;
    tracing::info!(target: logging::TARGET, "using the interface {}; {variable} chooses another", chosen.describe());
    Ok(chosen.clone())
}

/// The best interface that `list`, the value of `variable`, allows. Earlier entries win.
/// `docs/configuration.md` lists the order of preference.
fn choose<'a>(
    all: &'a [Interface],
    list: Option<&str>,
    variable: &str,
    reachability: &Reachability,
) -> Result<&'a Interface> {
    let names = NameList::parse(list.unwrap_or(""));
    if let Some(entry) = names.misplaced_mark() {
        fail!(InvalidInput, "{variable} has `{entry}`, but `^` and `=` go before the whole list");
    }
    let preference = |interface: &'a Interface| {
        let version = interface.ip_version();
        let is_on_shared_infiniband =
            interface.kind() == Kind::InfiniBand && reachability.versions.on_infiniband[version];
        // Tuples compare from left to right, and the least is the best.
        let order = (
            !reachability.versions.any[version],
            interface.place_in(&names)?,
            !is_on_shared_infiniband,
            !reachability.connected.contains(&interface.address),
            interface.kind(),
            version,
        );
        Some((order, interface))
    };
    if let Some((_, best)) = all.iter().filter_map(preference).min_by(|a, b| a.0.cmp(&b.0)) {
        return Ok(best);
    }
    let seen: Vec<_> = all.iter().map(Interface::describe).collect();
    let seen = if seen.is_empty() { "none with an address".into() } else { seen.join(", ") };
    match list {
        Some(list) => fail!(
            InvalidInput,
            "{variable} is `{list}`, which leaves no network interface that is up and has a usable \
             address; this host has {seen}"
        ),
        None => fail!(
            Setup,
            "no network interface is up and has a usable address; this host has {seen}; bring one \
             up, and name it in {variable} if there are several"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LO: &str = "lo 127.0.0.1";
    const DOCKER: &str = "docker0 172.17.0.1";
    const VETH: &str = "veth1 10.9.0.1";
    const ETH0: &str = "eth0 192.0.2.1";

    /// Each interface is `NAME ADDRESS`, with ` down` if it is.
    fn interfaces(host: &[&str]) -> Vec<Interface> {
        let parse = |text: &&str| {
            let words: Vec<_> = text.split(' ').collect();
            let address = words[1].parse().unwrap();
            Interface { name: words[0].into(), address, up: words.len() == 2 }
        };
        host.iter().map(parse).collect()
    }

    fn chosen(host: &[&str], list: Option<&str>) -> Result<String, String> {
        let all = interfaces(host);
        let best = choose(&all, list, "SOME_IFNAME", &Reachability::default())
            .map_err(|error| error.to_string())?;
        Ok(format!("{} {}", best.name, best.address))
    }

    #[test]
    fn the_interface_most_likely_to_reach_other_hosts_wins() {
        let worst_first = [
            LO,
            DOCKER,
            "usb0 169.254.3.1",
            "eth0 2001:db8::1",
            ETH0,
            "ib0 2001:db8:1::1",
            "ibp5s0 198.51.100.1",
        ];
        for count in 1..=worst_first.len() {
            assert_eq!(chosen(&worst_first[..count], None).unwrap(), worst_first[count - 1]);
        }
        assert_eq!(chosen(&[LO, DOCKER, VETH, ETH0], None).unwrap(), ETH0);
        assert_eq!(chosen(&[LO, "lo 203.0.113.1", VETH], None).unwrap(), VETH);
    }

    #[test]
    fn a_host_gives_the_address_that_reached_the_root_in_a_family_that_all_hosts_have() {
        let ib0 = "ib0 198.51.100.1";
        let eth1 = "eth1 192.0.2.2";
        let ipv6 = "eth0 2001:db8::1";
        for (host, connected, other_host, expected) in [
            (&[LO, "lo 203.0.113.1", DOCKER][..], 1, &[ETH0][..], 1),
            (&[ETH0, eth1], 1, &[ETH0], 1),
            (&[ETH0, ipv6], 1, &[ETH0, ipv6], 1),
            (&[ETH0, ipv6], 0, &[DOCKER, ipv6], 1),
            (&[ETH0, ib0], 0, &[ETH0, ib0], 1),
            (&[ETH0, ib0], 0, &[ETH0], 0),
        ] {
            let all = interfaces(host);
            let connected = vec![all[connected].address];
            let hosts = [
                IpVersions::of(&all, None, &connected),
                IpVersions::of(&interfaces(other_host), None, &[]),
            ];
            let reachability =
                Reachability { versions: IpVersions::common_to(hosts.into_iter()), connected };
            let chosen = choose(&all, None, "", &reachability).unwrap();
            assert_eq!(chosen.address, all[expected].address, "{host:?} and {other_host:?}");
        }
    }

    #[test]
    fn a_pair_is_of_two_allowed_devices_that_reach_other_hosts() {
        let ib0 = "ib0 198.51.100.1";
        let ib1 = "ib1 198.51.100.2";
        for (host, list, expected) in [
            (&[LO, ib0, ib1, ETH0][..], None, Some(["ib0", "eth0"])),
            (&[LO, ib0, ib1, ETH0], Some("ib"), Some(["ib0", "ib1"])),
            (&[LO, ib0, ib1, ETH0], Some("eth0"), None),
            (&[LO, DOCKER, ETH0, "eth0:1 192.0.2.9", "eth1 192.0.2.2 down"], None, None),
        ] {
            let names = choose_pair(&interfaces(host), list).map(|pair| pair.map(|it| it.name));
            assert_eq!(names, expected.map(|names| names.map(String::from)), "{host:?} {list:?}");
        }
    }

    #[test]
    fn down_and_link_local_interfaces_are_never_chosen() {
        let host = [LO, "ib0 198.51.100.1 down", "eth0 fe80::1"];
        assert_eq!(chosen(&host, None).unwrap(), LO);
        assert!(chosen(&host, Some("ib0,eth0")).is_err());
    }

    #[test]
    fn lists_select_by_prefix_exact_name_and_exclusion() {
        let eth10 = "eth10 192.0.2.10";
        let eth1 = "eth1 192.0.2.2";
        for (list, expected) in [
            ("eth1", eth10),
            ("=eth1", eth1),
            (" = ETH1 , eth0", eth1),
            ("absent,lo,eth", LO),
            ("^eth", DOCKER),
            ("^eth,^docker", VETH),
            ("^=eth0,eth1", eth10),
        ] {
            let host = [LO, DOCKER, VETH, ETH0, eth10, eth1];
            assert_eq!(chosen(&host, Some(list)).unwrap(), expected, "{list}");
        }
    }

    #[test]
    fn a_failure_names_the_interfaces_and_the_variable() {
        for list in [None, Some("eth"), Some("^lo")] {
            let message = chosen(&["eth0 192.0.2.1 down"], list).unwrap_err();
            assert!(message.contains("eth0 (192.0.2.1, down)"), "{message}");
            assert!(message.contains("SOME_IFNAME"), "{message}");
        }
        assert!(chosen(&[ETH0], Some("eth,^eth1")).unwrap_err().contains("before the whole list"));
    }

    #[test]
    fn a_missing_interface_is_blamed_on_the_variable_that_named_it() {
        for name in ["GIN_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"] {
            let variables = [(name, "=absent0")].into_iter().collect();
            let config = Config::default().with_variables(&variables).unwrap();
            let error = address(&config, &Reachability::default()).unwrap_err();
            assert!(error.to_string().starts_with(&format!("{name} is `=absent0`")), "{error}");
        }
    }

    #[test]
    fn the_real_loopback_interface_can_be_asked_for() {
        let found =
            address(&Config::default().socket_ifname("=lo"), &Reachability::default()).unwrap();
        assert_eq!(found.to_string(), "127.0.0.1");
    }
}
