//! A rank's NICs and lanes, as its broker reaches them.

use super::addresses::Addresses;
use super::connection::{Connection, Landing};
use super::datagrams::{self, Datagrams};
use super::nic::Nic;
use super::options::Options;
use super::queue::Endpoint;
use crate::error::SetupError;
use crate::failover::{LaneKey, Message, Network, Notice, Path};
use crate::failure::FailureKind;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::mpsc::Sender;

pub type Mail = (LaneKey, Notice<Arc<Connection>>);

/// How to reach one rank's broker.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Contact {
    /// Keeps out the datagrams of other jobs, such as one that had the same queue pair number.
    token: u64,
    /// By NIC. There are none if the rank takes no part in failover.
    pub endpoints: Vec<Endpoint>,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    /// The receiver's.
    token: u64,
    rank: usize,
    nic: u8,
    message: Message<Endpoint>,
}

pub struct Switchboard {
    options: Options,
    pub nics: Vec<Arc<Nic>>,
    /// By NIC, whether its device has failed for good.
    pub lost: Vec<bool>,
    /// By NIC, or none.
    pub datagrams: Vec<Datagrams>,
    pub addresses: Addresses,
    pub own: Contact,
    pub contacts: BTreeMap<usize, Contact>,
    /// The transport of each lane.
    pub inboxes: BTreeMap<LaneKey, Sender<Mail>>,
}

impl Switchboard {
    pub fn new(nics: &[Arc<Nic>], options: &Options) -> Self {
        let wanted = nics.iter().filter(|_| options.failover.is_some());
        let datagrams: Vec<_> =
            wanted.map(Datagrams::new).collect::<Result<_, _>>().unwrap_or_else(|error| {
                (options.warn)(format_args!(
                    "rank {} does without failover: {error}",
                    options.rank
                ));
                Vec::new()
            });
        let endpoints = datagrams.iter().map(Datagrams::endpoint).collect();
        Self {
            options: options.clone(),
            nics: nics.to_vec(),
            lost: vec![false; nics.len()],
            datagrams,
            addresses: Addresses::default(),
            own: Contact { token: RandomState::new().hash_one(options.rank), endpoints },
            contacts: BTreeMap::new(),
            inboxes: BTreeMap::new(),
        }
    }

    /// What has come from this job's ranks, with the rank and path of each.
    pub fn receive(&mut self) -> Vec<((usize, Path), Message<Endpoint>)> {
        let mut messages = Vec::new();
        for (datagrams, local) in self.datagrams.iter_mut().zip(0..) {
            let open = |bytes: Vec<u8>| {
                let Envelope { token, rank, nic, message } = postcard::from_bytes(&bytes).ok()?;
                let is_ours = token == self.own.token && self.contacts.contains_key(&rank);
                is_ours.then_some(((rank, Path { local, remote: nic }), message))
            };
            if !self.lost[usize::from(local)] {
                messages.extend(datagrams.receive().into_iter().filter_map(open));
            }
        }
        messages
    }

    fn try_send(&mut self, peer: usize, path: Path, message: Message<Endpoint>) -> Option<()> {
        let contact = self.contacts.get(&peer)?;
        let local = usize::from(path.local);
        let datagrams = self.datagrams.get_mut(local)?;
        let to = contact.endpoints.get(usize::from(path.remote))?;
        let ends = [&datagrams.endpoint(), to];
        let address = self.addresses.get((peer, path), &self.nics[local], ends, &self.options)?;
        let envelope =
            Envelope { token: contact.token, rank: self.options.rank, nic: path.local, message };
        let mut room = [0; datagrams::MAX_BYTES];
        datagrams.send(address, to, postcard::to_slice(&envelope, &mut room).ok()?);
        Some(())
    }
}

/// The broker tries again, so a failure here is only of interest to someone who is debugging.
fn noted<T>(outcome: Result<T, SetupError>) -> Option<T> {
    outcome.inspect_err(|error| tracing::debug!("while moving a lane: {error}")).ok()
}

impl Network for Switchboard {
    type Connection = Arc<Connection>;
    type Endpoint = Endpoint;

    fn send(&mut self, peer: usize, path: Path, message: Message<Endpoint>) {
        self.try_send(peer, path, message);
    }

    fn open(&mut self, nic: u8, depth: u32) -> Option<(Arc<Connection>, Endpoint)> {
        let landing = noted(Landing::new(self.nics.get(usize::from(nic))?, depth))?;
        let connection = noted(Connection::new(&landing, depth))?;
        let endpoint = connection.pair.local;
        Some((connection, endpoint))
    }

    fn connect(&mut self, connection: &Arc<Connection>, to: Endpoint) -> bool {
        noted(connection.pair.connect(&connection.landing.nic, to, &self.options, 1)).is_some()
    }

    fn close(&mut self, connection: &Arc<Connection>) -> bool {
        noted(connection.pair.stop()).is_some() || self.lost[usize::from(connection.pair.local.nic)]
    }

    /// One lane's failure says nothing of the paths that another could take.
    fn is_gone(&self, peer: usize) -> bool {
        self.options.health.gone(peer).is_some_and(|gone| gone.kind != FailureKind::Unreachable)
    }

    fn notify(&mut self, lane: LaneKey, notice: Notice<Arc<Connection>>) {
        if let Some(inbox) = self.inboxes.get(&lane) {
            let _ = inbox.send((lane, notice)); // A transport that is gone needs no news.
        }
    }
}
