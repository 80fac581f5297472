//! The messages between the ranks' failover protocols, and the notices from a protocol to its
//! lanes.

use crate::error::Status;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Identifies a lane among all of one rank's lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneKey(pub u32);

/// A pair of NICs, by their indices: one of this rank's and one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    pub local: u8,
    pub remote: u8,
}

/// The set of one rank's NICs that are down.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DownPorts {
    /// Counts the changes, so that a late datagram cannot bring back an outage.
    revision: u32,
    /// One bit for each NIC. NICs past the 64th are never known to be down.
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

    /// Replaces the set with `received`, unless that is older. Returns the NICs that have newly
    /// gone down, if there are any.
    pub(super) fn update(&mut self, received: Self) -> Option<Self> {
        if received.revision <= self.revision {
            return None;
        }
        let newly_down = received.bits & !self.bits;
        *self = received;
        (newly_down != 0).then_some(Self { bits: newly_down, ..received })
    }
}

fn bit(nic: u8) -> u64 {
    1_u64.checked_shl(nic.into()).unwrap_or(0)
}

/// A datagram between two ranks, which may be lost, late or repeated. Its answer goes back by the
/// same path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message<Endpoint> {
    /// The sender's ports that are down, so that no peer has to wait for a timeout on them.
    pub down: DownPorts,
    pub body: Body<Endpoint>,
}

/// What a message asks or answers. An epoch numbers the successive connections that carry one
/// lane's requests, from 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body<Endpoint> {
    /// Asks for an `Echo`, to test a path. `sent` is by the prober's clock.
    Probe {
        sent: Duration,
    },
    Echo {
        sent: Duration,
    },
    /// Asks the receiver to close the connection that carries `lane`'s requests, and to connect to
    /// `endpoint` instead. `twin` is the receiver's lane in the other direction.
    Move {
        lane: LaneKey,
        twin: LaneKey,
        epoch: u32,
        endpoint: Endpoint,
    },
    /// Accepts a `Move`. No request of an earlier epoch can take effect any more.
    Moved {
        lane: LaneKey,
        epoch: u32,
        endpoint: Endpoint,
    },
    /// Refuses a `Move`, because the receiver has given up on this pair of lanes.
    Refused {
        lane: LaneKey,
    },
}

/// What a protocol tells one of its own rank's lanes. Notices arrive in order and are never lost.
#[derive(Debug)]
pub enum Notice<Connection> {
    /// The connection of that epoch is lost, and another may work.
    Broken { epoch: u32, status: Status },
    /// The connection of that epoch is lost, and another would do no better.
    Fatal { epoch: u32, status: Status },
    /// The connection of that epoch is a detour, and the home path works again.
    HomeIsBack { epoch: u32 },
    /// The lane has a new connection, and the peer has closed all earlier ones.
    Connected { epoch: u32, connection: Connection },
    /// No new connection could be made.
    NoPath,
}
