//! How a rank's news reaches the others: through memory among threads, and else over sockets.

use super::Settings;
use super::inbox::Inbox;
use super::late_links::LateLinks;
use super::news::News;
use super::reach::neighbours;
use super::sockets::Sockets;
use crate::bootstrap::{Rendezvous, Wire};
use gin_base::error::Result;
use gin_proxy::SetupError;
use gin_proxy::tcp::{Connector, Listener, Patience};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

pub enum Links {
    /// All ranks are threads of this process, under this key. None can die or freeze alone.
    Threads(String),
    Sockets(Box<Sockets>),
}

fn threads() -> MutexGuard<'static, BTreeMap<String, Vec<Weak<Inbox>>>> {
    static JOBS: Mutex<BTreeMap<String, Vec<Weak<Inbox>>>> = Mutex::new(BTreeMap::new());
    JOBS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn listen_on_spare((name, address): &(String, IpAddr)) -> Option<Listener> {
    let bound = Listener::bind_to_interface(name, *address, Vec::new());
    bound.inspect_err(|why| tracing::info!("the watch does without {name}: {why}")).ok()
}

impl Links {
    /// Collective.
    pub fn connect(
        rendezvous: &mut Rendezvous,
        settings: Settings,
        inbox: &Arc<Inbox>,
    ) -> Result<Self> {
        let Settings { rank, world, identity, address, timeout, limits, .. } = settings;
        let near = neighbours(rank, world);
        let wanted = (0..world).map(|peer| usize::from(near.contains(&peer))).collect();
        let listener = address
            .and_then(|address| Ok(address.map(|ip| Listener::bind(ip, wanted)).transpose()?));
        if let Ok(None) = listener {
            let mut jobs = threads();
            jobs.retain(|_, ranks| ranks.iter().any(|rank| rank.strong_count() != 0));
            jobs.entry(identity.into()).or_default().push(Arc::downgrade(inbox));
        }
        let afar = Vec::from_iter(near.iter().copied().filter(|&peer| settings.is_remote[peer]));
        let interfaces = settings.spare_interfaces.iter().filter(|_| !afar.is_empty());
        let spares = Vec::from_iter(interfaces.map(listen_on_spare));
        let (listener, addresses) = rendezvous.exchange(listener, |listener, peer| {
            let address = |listener: &Option<Listener>| listener.as_ref().map(Listener::address);
            let spare = |index| address(spares.get(index).filter(|_| afar.contains(&peer))?);
            (address(listener), [0, 1].map(spare))
        })?;
        let Some(listener) = listener else { return Ok(Self::Threads(identity.into())) };
        let (addresses, spare_addresses): (Vec<_>, Vec<_>) = addresses.into_iter().unzip();

        let patience = Patience { timeout, health: &inbox.health };
        let check = || rendezvous.check_on_others().map_err(|error| SetupError(error.to_string()));
        let connected = listener.connect_while(rank, &addresses, patience, check);
        let connected = connected.map_err(|error| rendezvous.give_up(error.into()))?;
        let mut wires = Vec::new();
        for (peer, streams) in connected.into_iter().enumerate() {
            for stream in streams {
                let wire = Wire::new(stream.into());
                wires.push((peer, wire.map_err(SetupError::during("preparing a socket"))?));
            }
        }

        // Each rank's first spare listener meets the others' first, and so on.
        let mut connectors = Vec::new();
        for (index, spare) in spares.into_iter().enumerate() {
            let Some(spare) = spare else { continue };
            let mut connector = Connector::new(spare, rank);
            for &peer in afar.iter().filter(|&&peer| peer < rank) {
                if let Some(address) = spare_addresses[peer][index] {
                    connector.dial(peer, address);
                }
            }
            connectors.push(connector);
        }
        let ring = (near.len() + 1 < world).then(|| (Connector::new(listener, rank), addresses));
        let now = Instant::now();
        let late = LateLinks::new(ring, connectors, now + limits.cut_off);
        Ok(Self::Sockets(Box::new(Sockets::new(wires, late, settings.hosts, limits, now))))
    }

    /// Returns once the others have this rank's last news, or cannot get it.
    pub fn close(self) {
        if let Self::Sockets(mut sockets) = self {
            sockets.close();
        }
    }

    /// Sends this rank's news to all the others.
    pub fn flood(&mut self, rank: usize, news: &News) {
        match self {
            Self::Threads(key) => {
                let others: Vec<_> =
                    threads().get(key).into_iter().flatten().filter_map(Weak::upgrade).collect();
                for other in others.iter().filter(|other| other.rank != rank) {
                    other.hear(news.clone());
                }
            }
            Self::Sockets(sockets) => sockets.flood(rank, news.clone()),
        }
    }

    /// Waits until a neighbour speaks, the doorbell rings or `limit` has passed.
    pub fn wait(&self, doorbell: &OwnedFd, limit: Duration) {
        let mut watched = vec![PollFd::new(doorbell, PollFlags::IN)];
        if let Self::Sockets(sockets) = self {
            watched.extend(sockets.poll_fds());
        }
        let _ = poll(&mut watched, Timespec::try_from(limit).ok().as_ref()); // Whatever ended it, all is tried.
    }

    /// Gives `inbox` what has arrived, and the ranks that are lost.
    pub fn take_turn(&mut self, inbox: &Inbox) {
        if let Self::Sockets(sockets) = self {
            sockets.take_turn(inbox, Instant::now());
        }
    }
}
