//! Makes the failure detector's connections during set-up.

use super::dialer::Dialer;
use super::fence::{Fence, Mappers};
use super::in_process::InProcess;
use super::limits::SilenceLimits;
use super::sockets::SocketLinks;
use super::thread::Links;
use crate::bootstrap::{MessageSocket, Rendezvous};
use crate::failure::handler::{FailureHandler, initial_neighbours};
use gin_base::Result;
use gin_proxy::SetupError;
use gin_proxy::tcp::{Address, ConnectLimits, Connector, Listener};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What the failure detector has to know of the job.
pub struct DetectorSettings<'a> {
    pub rank: usize,
    pub world: usize,
    /// The same on all ranks of this communicator, and on no others.
    pub identity: &'a str,
    /// Where to listen. It is `None` if all ranks are threads of this process.
    pub address: Result<Option<IpAddr>>,
    /// The deadline for connecting.
    pub timeout: Duration,
    pub limits: SilenceLimits,
    /// The name of each rank's host.
    pub hosts: Vec<String>,
    /// By rank, whether it is on another host.
    pub is_remote: Vec<bool>,
    /// The names and addresses of two interfaces, or of none. Each gets a spare connection to every
    /// neighbour on another host, so that the detector outlives a NIC.
    pub spare_interfaces: Vec<(String, IpAddr)>,
}

/// Collective: connects every rank to its neighbours.
pub fn connect(
    rendezvous: &mut Rendezvous,
    settings: DetectorSettings,
    handler: &Arc<FailureHandler>,
    mappers: &Arc<Mappers>,
) -> Result<Box<dyn Links>> {
    let DetectorSettings { rank, world, identity, address, timeout, limits, .. } = settings;
    let neighbours = initial_neighbours(rank, world);
    let sockets_by_peer = (0..world).map(|peer| usize::from(neighbours.contains(&peer))).collect();
    let listener = match address {
        Ok(Some(ip)) => Listener::bind(ip, sockets_by_peer).map(Some).map_err(Into::into),
        Ok(None) => Ok(None),
        Err(error) => Err(error),
    };
    // This comes before the exchange, so that no rank can gossip before all are listed.
    if let Ok(None) = listener {
        InProcess::list(identity, handler);
    }
    let remote: Vec<_> =
        neighbours.iter().copied().filter(|&peer| settings.is_remote[peer]).collect();
    let mut spares = [None, None];
    if !remote.is_empty() {
        for (spare, (name, address)) in spares.iter_mut().zip(&settings.spare_interfaces) {
            match Listener::bind_to_interface(name, *address, Vec::new()) {
                Ok(listener) => *spare = Some(listener),
                Err(why) => tracing::info!("the failure detector does without {name}: {why}"),
            }
        }
    }
    let (listener, addresses) = rendezvous.exchange(listener, |listener, peer| {
        let spare_address = |spare: &Option<Listener>| {
            spare.as_ref().filter(|_| remote.contains(&peer)).map(Listener::address)
        };
        (listener.as_ref().map(Listener::address), spares.each_ref().map(spare_address))
    })?;
    let Some(listener) = listener else { return Ok(Box::new(InProcess::new(identity, rank))) };
    let (addresses, spare_addresses): (Vec<_>, Vec<_>) = addresses.into_iter().unzip();

    let connect_limits = ConnectLimits { timeout, health: handler.health() };
    let check = || rendezvous.check_on_others().map_err(|error| SetupError(error.to_string()));
    let connected = listener.connect_while(rank, &addresses, connect_limits, check);
    let connected = connected.map_err(|error| rendezvous.give_up(error.into()))?;
    let mut sockets = Vec::new();
    for (peer, streams) in connected.into_iter().enumerate() {
        for stream in streams {
            let socket = MessageSocket::new(stream.into());
            sockets.push((peer, socket.map_err(SetupError::during("preparing a socket"))?));
        }
    }

    let now = Instant::now();
    let mut dialer = Dialer::default();
    dialer.await_spares(dial_spares(spares, rank, &spare_addresses), now + limits.cut_off);
    if neighbours.len() + 1 < world {
        dialer.keep_listening(Connector::new(listener, rank), addresses);
    }
    let fence = Fence::new(mappers.clone());
    Ok(Box::new(SocketLinks::new(handler, settings.hosts, sockets, dialer, fence, limits, now)))
}

/// Dials the lower ranks. Each rank's first spare listener meets the others' first, and so on.
fn dial_spares(
    spares: [Option<Listener>; 2],
    rank: usize,
    addresses_by_peer: &[[Option<Address>; 2]],
) -> Vec<Connector> {
    let mut connectors = Vec::new();
    for (index, spare) in spares.into_iter().enumerate() {
        let Some(spare) = spare else { continue };
        let mut connector = Connector::new(spare, rank);
        for (peer, addresses) in addresses_by_peer.iter().enumerate().take(rank) {
            if let Some(address) = addresses[index] {
                connector.dial(peer, address);
            }
        }
        connectors.push(connector);
    }
    connectors
}
