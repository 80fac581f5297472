//! A rank's NICs and lanes, as its broker reaches them.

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

pub type LaneNotice = (LaneKey, Notice<Arc<Connection>>);

/// How to reach one rank's broker.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ControlAddress {
    /// Keeps out the datagrams of other jobs, such as one that had the same queue pair number.
    token: u64,
    /// By NIC. There are none if the rank takes no part in failover.
    pub endpoints: Vec<Endpoint>,
}

#[derive(Serialize, Deserialize)]
struct Datagram {
    /// The receiver's.
    token: u64,
    rank: usize,
    nic: u8,
    message: Message<Endpoint>,
}

pub struct VerbsNetwork {
    options: Options,
    pub nics: Vec<Arc<Nic>>,
    /// By NIC, whether its device has failed for good.
    pub lost: Vec<bool>,
    /// By NIC, or none.
    pub datagrams: Vec<DatagramSocket>,
    pub addresses: AddressHandleCache,
    pub own: ControlAddress,
    pub peer_addresses: BTreeMap<usize, ControlAddress>,
    /// The transport of each lane.
    pub notice_senders: BTreeMap<LaneKey, Sender<LaneNotice>>,
}

impl VerbsNetwork {
    pub fn new(nics: &[Arc<Nic>], options: &Options) -> Self {
        let wanted = nics.iter().filter(|_| options.failover.is_some());
        let datagrams: Vec<_> =
            wanted.map(DatagramSocket::new).collect::<Result<_, _>>().unwrap_or_else(|error| {
                (options.warn)(format_args!(
                    "rank {} does without failover: {error}",
                    options.rank
                ));
                Vec::new()
            });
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

    /// What has come from this job's ranks, with the rank and path of each.
    pub fn receive(&mut self) -> Vec<((usize, Path), Message<Endpoint>)> {
        let mut messages = Vec::new();
        for (datagrams, local) in self.datagrams.iter_mut().zip(0..) {
            let open = |bytes: Vec<u8>| {
                let Datagram { token, rank, nic, message } = postcard::from_bytes(&bytes).ok()?;
                let is_ours = token == self.own.token && self.peer_addresses.contains_key(&rank);
                is_ours.then_some(((rank, Path { local, remote: nic }), message))
            };
            if !self.lost[usize::from(local)] {
                messages.extend(datagrams.receive().into_iter().filter_map(open));
            }
        }
        messages
    }

    fn try_send(&mut self, peer: usize, path: Path, message: Message<Endpoint>) -> Option<()> {
        let control_address = self.peer_addresses.get(&peer)?;
        let local = usize::from(path.local);
        let datagrams = self.datagrams.get_mut(local)?;
        let to = control_address.endpoints.get(usize::from(path.remote))?;
        let ends = [&datagrams.endpoint(), to];
        let address = self.addresses.get((peer, path), &self.nics[local], ends, &self.options)?;
        let datagram = Datagram {
            token: control_address.token,
            rank: self.options.rank,
            nic: path.local,
            message,
        };
        let mut room = [0; datagrams::MAX_BYTES];
        datagrams.send(address, to, postcard::to_slice(&datagram, &mut room).ok()?);
        Some(())
    }
}

/// The broker tries again, so a failure here is only of interest to someone who is debugging.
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

    /// One lane's failure says nothing of the paths that another could take.
    fn is_gone(&self, peer: usize) -> bool {
        self.options.health.gone(peer).is_some_and(|gone| gone.kind != FailureKind::Unreachable)
    }

    fn notify(&mut self, lane: LaneKey, notice: Notice<Arc<Connection>>) {
        if let Some(inbox) = self.notice_senders.get(&lane) {
            let _ = inbox.send((lane, notice)); // A transport that is gone needs no news.
        }
    }
}
