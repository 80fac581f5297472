//! The device and the addresses that a request used.

use std::fmt;
use std::net::Ipv6Addr;

/// The kind of network behind an RDMA port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// RDMA over Ethernet.
    Roce,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
        })
    }
}

/// The device, port and GIDs by which a request left this rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The local RDMA device, or the transport's name if it uses none.
    pub device: String,
    /// The device's port.
    pub port: Option<u8>,
    /// The port's kind of network.
    pub link_layer: Option<LinkLayer>,
    /// This end's GID.
    pub local_gid: Option<Ipv6Addr>,
    /// The peer's GID.
    pub remote_gid: Option<Ipv6Addr>,
}

impl Route {
    #[doc(hidden)]
    pub fn named(device: &str) -> Self {
        Self {
            device: device.into(),
            port: None,
            link_layer: None,
            local_gid: None,
            remote_gid: None,
        }
    }

    #[doc(hidden)]
    pub fn rdma(
        device: &str,
        port: u8,
        link_layer: LinkLayer,
        [local, remote]: [Ipv6Addr; 2],
    ) -> Self {
        Self {
            device: device.into(),
            port: Some(port),
            link_layer: Some(link_layer),
            local_gid: Some(local),
            remote_gid: Some(remote),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device)?;
        if let (Some(port), Some(link), Some(local), Some(remote)) =
            (self.port, self.link_layer, self.local_gid, self.remote_gid)
        {
            write!(f, " port {port} ({link}, GID {local} to {remote})")?;
        }
        Ok(())
    }
}
