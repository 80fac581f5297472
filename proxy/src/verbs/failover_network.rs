//! Gives the failover protocol its [`Network`]: datagrams between ranks, new queue pairs, and
//! channels to this rank's transports.

use super::address_handles::AddressHandleCache;
use super::connection::{CompletionResources, Connection};
use super::datagrams::{self, DatagramSocket};
use super::nic::Nic;
use super::options::Options;
use super::queue_pair::Endpoint;
use crate::error::SetupError;
use crate::failover::{LaneKey, Message, Network, Notice, Path};
use crate::failure::FailureKind;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::mpsc::Sender;

/// A notice from the failover thread, and the lane that it is for.
pub type LaneNotice = (LaneKey, Notice<Arc<Connection>>);

/// Where one rank's failover thread receives datagrams.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ControlAddress {
    /// A random number that every datagram to this rank carries. It keeps out those of other jobs,
    /// such as an earlier one that had the same queue pair number.
    token: u64,
    /// The UD queue pair on each NIC. It is empty if the rank takes no part in failover.
    pub endpoints: Vec<Endpoint>,
}

/// The payload of a datagram between failover threads.
#[derive(Serialize, Deserialize)]
struct Datagram {
    /// The receiver's token.
    token: u64,
    /// The sender's rank.
    rank: usize,
    /// The sender's NIC.
    nic: u8,
    message: Message<Endpoint>,
}

/// A rank's NICs and lanes, as its failover thread reaches them.
pub struct VerbsNetwork {
    options: Options,
    pub nics: Vec<Arc<Nic>>,
    /// For each NIC, whether its device has failed for good.
    pub lost: Vec<bool>,
    /// A socket on each NIC, or none at all if failover is off.
    pub datagrams: Vec<DatagramSocket>,
    pub addresses: AddressHandleCache,
    pub own: ControlAddress,
    pub peer_addresses: BTreeMap<usize, ControlAddress>,
    /// For each lane, the channel to the transport that owns it.
    pub notice_senders: BTreeMap<LaneKey, Sender<LaneNotice>>,
}

impl VerbsNetwork {
    pub fn new(nics: &[Arc<Nic>], options: &Options) -> Self {
        let mut datagrams = Vec::new();
        if options.failover.is_some() {
            match nics.iter().map(DatagramSocket::new).collect() {
                Ok(sockets) => datagrams = sockets,
                Err(error) => {
                    let rank = options.rank;
                    (options.warn)(format_args!("rank {rank} does without failover: {error}"));
                }
            }
        }
        let endpoints = datagrams.iter().map(DatagramSocket::endpoint).collect();
        Self {
            options: options.clone(),
            nics: nics.to_vec(),
            lost: vec![false; nics.len()],
            datagrams,
            addresses: AddressHandleCache::default(),
            own: ControlAddress { token: RandomState::new().hash_one(options.rank), endpoints },
            peer_addresses: BTreeMap::new(),
            notice_senders: BTreeMap::new(),
        }
    }

    /// Returns the messages that have come from this job's ranks, each with its rank and path.
    pub fn receive(&mut self) -> Vec<(usize, Path, Message<Endpoint>)> {
        let mut messages = Vec::new();
        for (datagrams, local) in self.datagrams.iter_mut().zip(0..) {
            if self.lost[usize::from(local)] {
                continue;
            }
            for bytes in datagrams.receive() {
                if let Ok(Datagram { token, rank, nic, message }) = postcard::from_bytes(&bytes)
                    && token == self.own.token
                    && self.peer_addresses.contains_key(&rank)
                {
                    messages.push((rank, Path { local, remote: nic }, message));
                }
            }
        }
        messages
    }

    fn try_send(&mut self, peer: usize, path: Path, message: Message<Endpoint>) -> Option<()> {
        let control_address = self.peer_addresses.get(&peer)?;
        let local = usize::from(path.local);
        let datagrams = self.datagrams.get_mut(local)?;
        let to = control_address.endpoints.get(usize::from(path.remote))?;
        let from = datagrams.endpoint();
        let address =
            self.addresses.get((peer, path), &self.nics[local], &from, to, &self.options)?;
        let datagram = Datagram {
            token: control_address.token,
            rank: self.options.rank,
            nic: path.local,
            message,
        };
        let mut buffer = [0; datagrams::MAX_BYTES];
        datagrams.send(address, to, postcard::to_slice(&datagram, &mut buffer).ok()?);
        Some(())
    }
}

/// Logs an error at debug level only, since the protocol tries again.
fn log_failure<T>(outcome: Result<T, SetupError>) -> Option<T> {
    outcome.inspect_err(|error| tracing::debug!("while moving a lane: {error}")).ok()
}

impl Network for VerbsNetwork {
    type Connection = Arc<Connection>;
    type Endpoint = Endpoint;

    fn send(&mut self, peer: usize, path: Path, message: Message<Endpoint>) {
        self.try_send(peer, path, message);
    }

    fn open(&mut self, nic: u8, depth: u32) -> Option<(Arc<Connection>, Endpoint)> {
        let resources =
            log_failure(CompletionResources::new(self.nics.get(usize::from(nic))?, depth))?;
        let connection = log_failure(Connection::new(&resources, depth))?;
        let endpoint = connection.pair.local;
        Some((connection, endpoint))
    }

    fn connect(&mut self, connection: &Arc<Connection>, to: Endpoint) -> bool {
        log_failure(connection.pair.connect(&connection.resources.nic, to, &self.options, 1))
            .is_some()
    }

    fn close(&mut self, connection: &Arc<Connection>) -> bool {
        log_failure(connection.pair.stop()).is_some()
            || self.lost[usize::from(connection.pair.local.nic)]
    }

    /// A peer that is only `Unreachable` does not count: one lane's failure says nothing about the
    /// paths that another lane could take.
    fn is_gone(&self, peer: usize) -> bool {
        self.options.health.gone(peer).is_some_and(|gone| gone.kind != FailureKind::Unreachable)
    }

    fn notify(&mut self, lane: LaneKey, notice: Notice<Arc<Connection>>) {
        if let Some(sender) = self.notice_senders.get(&lane) {
            let _ = sender.send((lane, notice)); // It fails only if the transport is gone.
        }
    }
}
