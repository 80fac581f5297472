//! A job's *root*: the address at which rank 0 listens for the other ranks.

use super::token::{Digest, hex};
use crate::error::{Error, Result, fail};
use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::str::FromStr;

const MAX_PORTS: usize = 16;
const MAX_NAME_BYTES: usize = 100;
/// The ports that are picked when a launcher names only rank 0's host. They lie below torchrun's usual
/// ports, Kubernetes' node ports and Linux's ephemeral ports.
const DERIVED_PORTS: Range<u16> = 20_000..29_000;
/// How many of those ports a job may try, so that it still starts if something else has the first.
const DERIVED_CHOICES: u16 = 4;

/// Where rank 0 listens. As text it is `@NAME`, `HOST:PORT` or `HOST:FIRST-LAST`.
#[derive(Clone, Debug, PartialEq)]
pub enum Root {
    /// An abstract Unix socket. It needs no port, no other host can reach it, and it disappears with
    /// its process.
    Local(String),
    /// A TCP port.
    Tcp {
        /// A name or an address.
        host: String,
        /// Rank 0 takes the first that is free.
        ports: RangeInclusive<u16>,
        /// Whether rank 0 listens on all its addresses, whatever `host` resolves to there.
        everywhere: bool,
    },
}

impl Root {
    /// The root of a job on one host. `identity` is a hash of what tells the job from others.
    pub fn on_this_host(identity: &Digest) -> Self {
        Self::Local(format!("gin-rt-{}", hex(&identity[..16])))
    }

    /// The root of a job on several hosts, with ports that follow from its `identity`. `host` is a
    /// launcher's name for rank 0's host, which other hosts may resolve differently.
    pub fn on_host(host: &str, identity: &Digest) -> Self {
        let groups = (DERIVED_PORTS.end - DERIVED_PORTS.start) / DERIVED_CHOICES;
        let group = u16::from_le_bytes([identity[0], identity[1]]) % groups;
        let first = DERIVED_PORTS.start + group * DERIVED_CHOICES;
        Self::Tcp {
            host: unbracketed(host).into(),
            ports: first..=first + DERIVED_CHOICES - 1,
            everywhere: true,
        }
    }

    fn parse_tcp(text: &str) -> Option<Self> {
        let (host, ports) = text.rsplit_once(':')?;
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let ports = first.parse().ok()?..=last.parse().ok()?;
        let host = unbracketed(host);
        let is_valid = !host.is_empty()
            && !host.contains(['/', ' '])
            && *ports.start() != 0
            && (1..=MAX_PORTS).contains(&ExactSizeIterator::len(&ports));
        is_valid.then(|| Self::Tcp { host: host.into(), ports, everywhere: false })
    }
}

/// Takes the brackets off an IPv6 address.
fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

impl FromStr for Root {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let root = match text.strip_prefix('@') {
            Some(name) => {
                (1..=MAX_NAME_BYTES).contains(&name.len()).then(|| Self::Local(name.into()))
            }
            None => Self::parse_tcp(text),
        };
        let Some(root) = root else {
            fail!(
                InvalidInput,
                "the root (GIN_ROOT) is `{text}`, but it takes HOST:PORT, such as node0:29400, or \
                 HOST:FIRST-LAST with up to {MAX_PORTS} ports, or @NAME of up to {MAX_NAME_BYTES} \
                 bytes on one host"
            )
        };
        Ok(root)
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, first, last) = match self {
            Self::Local(name) => return write!(f, "@{name}"),
            Self::Tcp { host, ports, .. } => (host, ports.start(), ports.end()),
        };
        if host.contains(':') {
            write!(f, "[{host}]:{first}")?;
        } else {
            write!(f, "{host}:{first}")?;
        }
        if first == last { Ok(()) } else { write!(f, "-{last}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_is_written_as_it_was_read() {
        for text in ["node-0:29400", "10.0.0.1:1", "[fd00::1]:65535", "n:100-115", "@job:1"] {
            assert_eq!(text.parse::<Root>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_bad_root_is_told_what_it_takes() {
        let long = format!("@{}", "n".repeat(101));
        for text in ["", "n", ":1", "n:0", "n:65536", "n:2-1", "n:1-17", "tcp://n:1", "@", &long] {
            let message = text.parse::<Root>().unwrap_err().to_string();
            assert!(message.contains("GIN_ROOT") && message.contains("HOST:PORT"), "{message}");
        }
    }

    #[test]
    fn derived_ports_stay_in_their_range() {
        for seed in 0..=u16::MAX {
            let mut identity = [0; 32];
            identity[..2].copy_from_slice(&seed.to_le_bytes());
            let Root::Tcp { mut ports, .. } = Root::on_host("n", &identity) else { panic!() };
            assert!(ports.all(|port| DERIVED_PORTS.contains(&port)));
        }
    }
}
