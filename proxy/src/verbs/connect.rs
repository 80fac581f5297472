//! Connects a verbs transport's lanes to those of its peers, and registers them for failover.

use super::connection::Connection;
use super::failover_network::ControlAddress;
use super::queue_pair::{Endpoint, INLINE_BYTES};
use super::transport::{Lane, VerbsTransport};
use crate::error::SetupError;
use crate::failover::{self, LaneKey, LaneRegistration};
use crate::transport::{LaneId, encode};
use serde::{Deserialize, Serialize};

/// How often a connection is tried. When a large job starts, some answer to an ARP request is late.
const CONNECT_TRIES: u32 = 10;

/// The set-up message that one transport sends to the matching transport of one peer.
#[derive(Default, Serialize, Deserialize)]
struct Address {
    /// The sender's end of its lane to that peer, for each channel.
    lanes: Vec<(LaneKey, Endpoint)>,
    /// Where the sender's failover thread receives datagrams.
    control: ControlAddress,
}

impl VerbsTransport {
    /// Returns the message that `peer` passes to its `connect`.
    pub(super) fn address_for(&self, peer: usize) -> Result<Vec<u8>, SetupError> {
        let mut address = Address::default();
        for channel in self.lanes.chunks(self.world + 1) {
            if let Some(Lane { link, .. }) = &channel[peer] {
                address.lanes.push((link.key, link.connection.pair.local));
            }
        }
        if !address.lanes.is_empty() {
            address.control = self.failover_thread.control_address.clone();
        }
        encode(&address)
    }

    /// Makes every queue pair ready to send. `addresses` has each rank's message for this one.
    pub(super) fn connect(&mut self, addresses: &[Vec<u8>]) -> Result<(), SetupError> {
        let options = &self.failover_thread.options;
        let own_control = &self.failover_thread.control_address;
        let mut peers: Vec<Address> = Vec::new();
        for rank in 0..self.world {
            // A rank that reaches nobody by verbs sends an empty message.
            let decoded = addresses.get(rank).and_then(|bytes| postcard::from_bytes(bytes).ok());
            peers.push(decoded.unwrap_or_default());
        }

        let depth = self.limits.queue_depth;
        let mut registrations = Vec::new();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let Some(Lane { link, state, .. }) = lane else { continue };
            let id = LaneId::from_index(index, self.world);
            let peer = link.peer;
            let Connection { pair, resources } = &*link.connection;
            let (other_end, peer_control) = match peers.get(id.peer as usize) {
                Some(address) => {
                    (address.lanes.get(id.channel as usize).copied(), &address.control)
                }
                // The flush lane is connected to itself.
                None => (Some((link.key, pair.local)), own_control),
            };
            let Some((twin, remote)) = other_end else {
                return Err(SetupError(format!(
                    "rank {peer} has fewer contexts, or has chosen another path"
                )));
            };
            pair.connect(&resources.nic, remote, options, CONNECT_TRIES)
                .map_err(SetupError::during(format_args!("connecting to rank {peer}")))?;
            let max_message = remote.max_message.clamp(INLINE_BYTES, self.limits.max_host_message);
            self.limits.max_host_message = max_message;
            self.limits.max_gpu_message = max_message;

            // A lane can fail over if the two ranks have more than one pair of NICs between them.
            let can_move = own_control.endpoints.len() * peer_control.endpoints.len() > 1;
            link.home = link.path();
            *state = failover::Lane::new(depth, can_move);
            registrations.push(LaneRegistration {
                lane: link.key,
                peer,
                twin,
                peer_nics: if can_move { peer_control.endpoints.len() as u8 } else { 0 },
                home: link.home,
                depth,
                connection: link.connection.clone(),
            });
        }

        let mut control_addresses = Vec::new();
        for (rank, address) in peers.into_iter().enumerate() {
            if !address.control.endpoints.is_empty() {
                control_addresses.push((rank, address.control));
            }
        }
        control_addresses.push((options.rank, own_control.clone()));
        self.failover_thread.register(registrations, control_addresses, self.notice_sender.clone());
        Ok(())
    }
}
