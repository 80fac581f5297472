//! Chooses the ports, GIDs and partitions to use. These are pure functions of the settings and the
//! host's tables.

use super::options::{Locality, Partition};
use crate::error::{LinkLayer, SetupError};
use crate::name_list::NameList;
use std::net::Ipv6Addr;

/// A port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub active: bool,
    pub link_layer: LinkLayer,
}

/// Returns the active ports that `list` selects, all of one link layer.
///
/// `list` has comma-separated `NAME[:PORT]` prefixes. A leading `=` makes them exact names, and a
/// leading `^` makes them exclusions. `variable` is the setting that it came from, for errors.
pub fn ports<'a>(
    list: Option<&str>,
    variable: &str,
    all: &'a [Port],
) -> Result<Vec<&'a Port>, SetupError> {
    let names = NameList::parse(list.unwrap_or(""));
    let refuse = |why: String| {
        let state = |port: &Port| {
            format!(
                "{}:{} ({})",
                port.device,
                port.number,
                if port.active { "active" } else { "down" }
            )
        };
        let choices: Vec<_> = all.iter().map(state).collect();
        SetupError(format!("{why}; this host has {}", choices.join(", ")))
    };

    if let Some(entry) = names.misplaced_mark() {
        let why = "`^` and `=` go before the whole list";
        return Err(refuse(format!("{variable} has `{entry}`, but {why}")));
    }

    // NCCL skips entries that match nothing, so one list often serves hosts of several kinds.
    let must_match = !names.excludes && !variable.starts_with("NCCL_");
    let mut named = Vec::new();
    for &entry in &names.entries {
        let (name, number) = match entry.split_once(':') {
            None => (entry, None),
            Some((name, number)) => match number.parse::<u8>() {
                Ok(number) => (name, Some(number)),
                Err(_) => {
                    return Err(refuse(format!("{variable}: `{entry}` is not NAME or NAME:PORT")));
                }
            },
        };
        let matches = |port: &&Port| {
            names.matches(name, &port.device) && number.is_none_or(|n| n == port.number)
        };
        if must_match && !all.iter().any(|port| matches(&port)) {
            return Err(refuse(format!("{variable}: no RDMA device matches `{entry}`")));
        }
        named.extend(all.iter().filter(matches));
    }

    let wanted = |port: &&Port| {
        port.active && (names.entries.is_empty() || named.contains(port) != names.excludes)
    };
    let mut chosen: Vec<_> = all.iter().filter(wanted).collect();
    // Beside InfiniBand, an Ethernet port is nearly always for storage or management.
    if chosen.iter().any(|port| port.link_layer == LinkLayer::InfiniBand) {
        chosen.retain(|port| port.link_layer == LinkLayer::InfiniBand);
    }
    if chosen.is_empty() {
        return Err(refuse(match list {
            Some(list) => {
                format!("{variable} is `{list}`, which leaves no RDMA port that is active")
            }
            None => "no RDMA port is active".into(),
        }));
    }
    Ok(chosen)
}

/// Returns this rank's share of the `usable` ports, in the order in which its contexts take them.
/// Ranks that have the same ports start at different ones.
pub fn share<'a>(
    usable: Vec<&'a Port>,
    locality: Option<&dyn Locality>,
    local_rank: usize,
) -> Vec<&'a Port> {
    let devices: Vec<_> = usable.iter().map(|port| port.device.as_str()).collect();
    let preferred = locality.map(|locality| locality.preferred(&devices)).unwrap_or_default();
    let near: Vec<_> = preferred.iter().filter_map(|&index| usable.get(index).copied()).collect();
    let mut share = if near.is_empty() { usable } else { near };
    let first = local_rank % share.len().max(1);
    share.rotate_left(first);
    share
}

/// Returns the ports that could stand in for the first of a rank's `share`, best first. Ports of
/// another device come first, since a device can fail as a whole, and among those the near ones.
pub fn standbys<'a>(share: &[&'a Port], usable: &[&'a Port]) -> Vec<&'a Port> {
    let Some(&first) = share.first() else { return Vec::new() };
    // Each rank starts after its own port, so that a node's ranks do not all fall back on one.
    let (before, after) =
        usable.split_at(usable.iter().position(|&port| port == first).unwrap_or(0));
    let far = after.iter().chain(before).filter(|port| !share.contains(port));
    let mut ports: Vec<_> = share[1..].iter().chain(far).copied().collect();
    ports.sort_by_key(|port| port.device == first.device);
    ports
}

/// The bit that is set in the key of a partition's full member. Two limited members cannot talk to
/// each other.
const FULL_MEMBER: u16 = 0x8000;

/// Returns the index of `wanted` in a port's table of keys. The error lists what the port has.
pub fn partition(wanted: Partition, table: &[u16]) -> Result<u16, String> {
    let in_use = || (0..=u16::MAX).zip(table).filter(|(_, key)| *key & !FULL_MEMBER != 0);
    let (found, missing) = match wanted {
        Partition::Default => return Ok(0),
        Partition::Index(wanted) => {
            (in_use().find(|&(index, _)| index == wanted), format!("at index {wanted}"))
        }
        Partition::Key(wanted) => {
            let same = in_use().filter(|(_, key)| (*key ^ wanted) & !FULL_MEMBER == 0);
            (same.max_by_key(|&(_, key)| key), format!("{wanted:#06x}"))
        }
    };
    found.map(|(index, _)| index).ok_or_else(|| {
        let keys: Vec<_> =
            in_use().map(|(index, key)| format!("{key:#06x} (index {index})")).collect();
        let keys = if keys.is_empty() { "none".into() } else { keys.join(", ") };
        format!("no partition key {missing}; it has {keys}")
    })
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub roce_v2: bool,
}

/// Returns the GID most likely to reach other hosts: RoCE v2 before v1, routable before link-local,
/// IPv4 before IPv6, and then the lowest index.
pub fn gid(table: &[Gid]) -> Option<Gid> {
    let rank = |gid: &Gid| {
        let ipv4 = gid.address.to_ipv4_mapped();
        let link_local = ipv4.map_or(gid.address.is_unicast_link_local(), |ip| ip.is_link_local());
        (!gid.roce_v2, link_local, ipv4.is_none(), gid.index)
    };
    table.iter().copied().filter(|gid| !gid.address.is_unspecified()).min_by_key(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen_gid(table: &[(u8, &str, bool)]) -> Option<u8> {
        let entry = |&(index, address, roce_v2): &(u8, &str, bool)| Gid {
            index,
            address: address.parse().unwrap(),
            roce_v2,
        };
        gid(&table.iter().map(entry).collect::<Vec<_>>()).map(|gid| gid.index)
    }

    #[test]
    fn a_routable_roce_v2_gid_wins() {
        let link_local = [(0, "fe80::1", false), (1, "fe80::1", true)];
        assert_eq!(chosen_gid(&link_local), Some(1));
        assert_eq!(chosen_gid(&[link_local[0], link_local[1], (3, "2001:db8::1", true)]), Some(3));
        let both = [
            (2, "::ffff:192.0.2.1", false),
            (3, "2001:db8::1", true),
            (5, "::ffff:192.0.2.1", true),
        ];
        assert_eq!(chosen_gid(&both), Some(5));
        assert_eq!(
            chosen_gid(&[(1, "::ffff:169.254.0.1", true), (3, "2001:db8::1", true)]),
            Some(3)
        );
        assert_eq!(chosen_gid(&[(0, "::", true)]), None);
    }

    fn chosen_ports(list: Option<&str>) -> Result<String, String> {
        shared_ports(list, "GIN_IB_HCA", None, 0)
    }

    fn shared_ports(
        list: Option<&str>,
        variable: &str,
        locality: Option<&dyn Locality>,
        local_rank: usize,
    ) -> Result<String, String> {
        let port = |device: &str, number, active, link_layer| Port {
            device: device.into(),
            number,
            active,
            link_layer,
        };
        let all = [
            port("mlx5_1", 1, true, LinkLayer::InfiniBand),
            port("mlx5_1", 2, true, LinkLayer::InfiniBand),
            port("mlx5_11", 1, true, LinkLayer::InfiniBand),
            port("mlx5_2", 1, false, LinkLayer::InfiniBand),
            port("roce0", 1, true, LinkLayer::Roce),
        ];
        let chosen = ports(list, variable, &all).map_err(|error| error.0)?;
        Ok(share(chosen, locality, local_rank)
            .iter()
            .map(|port| format!("{}:{}", port.device, port.number))
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn device_lists_select_by_prefix_exact_name_port_and_exclusion() {
        for (list, expected) in [
            (None, "mlx5_1:1 mlx5_1:2 mlx5_11:1"),
            (Some("mlx5_1"), "mlx5_1:1 mlx5_1:2 mlx5_11:1"),
            (Some("=mlx5_1"), "mlx5_1:1 mlx5_1:2"),
            (Some(" =MLX5_1:2, mlx5_11 "), "mlx5_1:2 mlx5_11:1"),
            (Some("^=mlx5_1"), "mlx5_11:1"),
            (Some("^mlx5"), "roce0:1"),
            (Some("^absent"), "mlx5_1:1 mlx5_1:2 mlx5_11:1"),
        ] {
            assert_eq!(chosen_ports(list).as_deref(), Ok(expected), "{list:?}");
        }
    }

    #[test]
    fn a_bad_device_list_shows_the_choices() {
        for (list, why) in
            [("mlx4", "matches `mlx4`"), ("mlx5_2", "is active"), ("mlx5_1:x", "NAME:PORT")]
        {
            let message = chosen_ports(Some(list)).unwrap_err();
            assert!(
                message.contains(why) && message.contains("mlx5_2:1 (down), roce0:1 (active)"),
                "{message}"
            );
        }
    }

    #[test]
    fn nccls_list_may_name_absent_devices_and_is_blamed_if_none_is_left() {
        let chosen = |list| shared_ports(Some(list), "NCCL_IB_HCA", None, 0);
        assert_eq!(chosen("mlx4,roce").unwrap(), "roce0:1");
        assert!(chosen("mlx4").unwrap_err().starts_with("NCCL_IB_HCA is `mlx4`"));
        assert!(chosen_ports(Some("mlx4,roce")).unwrap_err().starts_with("GIN_IB_HCA"));
    }

    /// Prefers the first of its devices that is offered.
    #[derive(Debug)]
    struct NearestFirst(&'static [&'static str]);

    impl Locality for NearestFirst {
        fn preferred(&self, devices: &[&str]) -> Vec<usize> {
            let nearest = self.0.iter().find(|name| devices.contains(name));
            (0..devices.len()).filter(|&index| Some(&devices[index]) == nearest).collect()
        }
    }

    #[test]
    fn nearness_decides_among_the_ports_that_are_active_and_listed() {
        let near = NearestFirst(&["mlx5_2", "mlx5_11", "mlx5_1"]);
        let chosen = |list| shared_ports(list, "GIN_IB_HCA", Some(&near), 0).unwrap();
        assert_eq!(chosen(None), "mlx5_11:1");
        assert_eq!(chosen(Some("^mlx5_11")), "mlx5_1:1 mlx5_1:2");
    }

    #[test]
    fn ranks_rotate_over_the_ports_where_nearness_is_unknown() {
        for locality in [None, Some(&NearestFirst(&[]) as &dyn Locality)] {
            let chosen = shared_ports(None, "GIN_IB_HCA", locality, 4).unwrap();
            assert_eq!(chosen, "mlx5_1:2 mlx5_11:1 mlx5_1:1");
        }
    }

    #[test]
    fn a_standby_is_on_another_device_and_near_if_it_can_be() {
        let all = [("a", 1), ("b", 1), ("b", 2), ("c", 1), ("d", 1)].map(|(device, number)| Port {
            device: device.into(),
            number,
            active: true,
            link_layer: LinkLayer::Roce,
        });
        let pick = |indices: &[usize]| Vec::from_iter(indices.iter().map(|&index| &all[index]));
        let usable = pick(&[0, 1, 2, 3, 4]);
        assert_eq!(standbys(&pick(&[1]), &usable), pick(&[3, 4, 0, 2]));
        assert_eq!(standbys(&pick(&[1, 2, 4]), &usable), pick(&[4, 3, 0, 2]));
        assert_eq!(standbys(&pick(&[0]), &pick(&[0])), pick(&[]));
    }

    #[test]
    fn a_partition_is_found_by_key_or_index_and_full_membership_wins() {
        let table = [0x7fff, 0, 0x8012, 0x0012, 0x8000];
        assert_eq!(partition(Partition::Key(0xffff), &table), Ok(0));
        assert_eq!(partition(Partition::Key(0x12), &table), Ok(2));
        assert_eq!(partition(Partition::Index(3), &table), Ok(3));
        for absent in
            [Partition::Key(1), Partition::Index(1), Partition::Index(4), Partition::Index(9)]
        {
            let message = partition(absent, &table).unwrap_err();
            assert!(
                message.ends_with("0x7fff (index 0), 0x8012 (index 2), 0x0012 (index 3)"),
                "{message}"
            );
        }
    }
}
