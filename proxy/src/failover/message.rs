//! What brokers tell each other and their lanes.

use crate::error::Status;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Names a lane among all of one rank's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneKey(pub u32);

/// One of this rank's NICs and one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    pub local: u8,
    pub remote: u8,
}

/// Which of one rank's NICs are down.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DownPorts {
    /// Counts the changes, so that a late datagram cannot bring back an outage.
    revision: u32,
    /// NICs past the 64th are never known to be down.
    bits: u64,
}

impl DownPorts {
    pub(super) fn has(self, nic: u8) -> bool {
        self.bits & bit(nic) != 0
    }

    pub(super) fn set(&mut self, nic: u8, is_down: bool) {
        self.bits = if is_down { self.bits | bit(nic) } else { self.bits & !bit(nic) };
        self.revision = self.revision.saturating_add(1);
    }

    /// Takes in `news` unless it is old, and returns the NICs that have gone down if any have.
    pub(super) fn update(&mut self, news: Self) -> Option<Self> {
        let old = (news.revision > self.revision).then(|| std::mem::replace(self, news))?;
        Some(Self { bits: news.bits & !old.bits, ..news }).filter(|fresh| fresh.bits != 0)
    }
}

fn bit(nic: u8) -> u64 {
    1_u64.checked_shl(nic.into()).unwrap_or(0)
}

/// A datagram, which may be lost, late or repeated. Its answer goes back by the same path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message<Endpoint> {
    /// The sender's, so that nobody has to time out on them.
    pub down: DownPorts,
    pub body: Body<Endpoint>,
}

/// An epoch numbers the connections that carry one lane's requests. The first is 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body<Endpoint> {
    Probe {
        sent: Duration,
    },
    Echo {
        sent: Duration,
    },
    /// Close what carries `lane`'s requests, and connect to `endpoint` instead. `twin` is the
    /// receiver's lane in the other direction.
    Move {
        lane: LaneKey,
        twin: LaneKey,
        epoch: u32,
        endpoint: Endpoint,
    },
    /// No request of an earlier epoch can take effect any more.
    Moved {
        lane: LaneKey,
        epoch: u32,
        endpoint: Endpoint,
    },
    /// The receiver has given up on this pair of lanes.
    Refused {
        lane: LaneKey,
    },
}

/// From a broker to one of its lanes, in order and without loss.
#[derive(Debug)]
pub enum Notice<Connection> {
    /// That connection is lost, and another may work.
    Broken { epoch: u32, status: Status },
    /// That connection is lost, and another would fare no better.
    Fatal { epoch: u32, status: Status },
    /// That connection is a detour which is no longer needed.
    HomeIsBack { epoch: u32 },
    /// One answer to a request to move. The peer has closed all earlier connections.
    Connected { epoch: u32, connection: Connection },
    /// The other answer.
    NoPath,
}
