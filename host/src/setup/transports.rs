//! The third stage of set-up: opening a fabric's transports and connecting them to the peers. These
//! are the last exchanges that go through rank 0.

use super::Setup;
use super::bootstrapped::Bootstrapped;
use super::choose_paths::PathPlan;
use crate::bootstrap::MessageList;
use crate::network::registration::{OfferedMemory, Registration};
use gin_base::error::{Error, Result};
use gin_device::abi::SignalLayout;
use gin_proxy::{Allgather, Allocation, Fabric, SetupError, Usage, mailbox_bytes};
use serde::{Deserialize, Serialize};
use std::sync::{Arc, Mutex};

/// A fabric whose transports are connected.
pub(super) struct Connected<F: Fabric> {
    pub plan: PathPlan<F>,
    /// The host's allgather, which carries all later exchanges.
    pub allgather: Mutex<Allgather<F::Transport>>,
    /// One for each proxy thread.
    pub transports: Vec<F::Transport>,
    pub layout: SignalLayout,
}

/// A fabric whose transports are open and not connected yet.
struct Opened<F: Fabric> {
    plan: PathPlan<F>,
    /// The allgather's, and then one for each proxy thread.
    transports: Vec<F::Transport>,
    /// By transport and peer: what that peer needs in order to connect.
    addresses: Vec<Vec<Vec<u8>>>,
    /// The memory into which peers write their parts of an allgather.
    mailbox: OfferedMemory<F>,
}

/// What a rank tells one peer so that the two can connect.
#[derive(Serialize, Deserialize)]
struct ConnectionInfo {
    /// By transport.
    addresses: MessageList,
    mailbox_key: Vec<u8>,
    /// See [`Fabric::signals_by_cpu`].
    signals_by_cpu: bool,
}

impl Bootstrapped {
    /// Collective. If `plan` is an error on any rank, all get that.
    pub fn connect_transports<F: Fabric>(
        &mut self,
        plan: Result<PathPlan<F>>,
    ) -> Result<Connected<F>> {
        let opened = plan.and_then(|plan| self.open_transports(plan));
        let (opened, peers) = self.rendezvous.exchange(opened, Opened::info_for)?;
        let Opened { plan, mut transports, mailbox, .. } = opened;

        let connected = connect_each(&plan.fabric, &mut transports, &peers);
        if let Err(error) = &connected {
            // Peers may be waiting for this rank's connections, and so not be in the exchange yet.
            self.detector.handler().report_setup_error(error);
        }
        let keys = peers.iter().map(|peer| peer.mailbox_key.clone()).collect();
        let mailboxes = Registration { own: mailbox, keys };
        let attached = connected.map_err(Error::from).and_then(|()| mailboxes.attach(&plan.fabric));
        let (region, _) = self.rendezvous.exchange(attached, |_, _| ())?;

        let Setup { config, monitor, .. } = &self.setup;
        let allgather = Allgather::new(
            transports.remove(0),
            (mailboxes.own.allocation, region),
            (self.rank(), self.world()),
            config.timeout,
            monitor.0.clone(),
        );
        // In a signal, each sender has a word for each proxy thread if CPUs do all the additions. If
        // NICs do some, it has one for each context, the host's included.
        let by_cpu = peers.iter().all(|peer| peer.signals_by_cpu);
        let words_per_sender = if by_cpu { transports.len() } else { config.contexts + 1 };
        let layout = SignalLayout::of_communicator(config.signals, self.world(), words_per_sender);
        Ok(Connected { plan, allgather: Mutex::new(allgather), transports, layout })
    }

    /// The contexts of each proxy thread. They include the host's own, which has the last number.
    pub fn contexts_by_thread(&self) -> Vec<Vec<usize>> {
        let contexts = self.setup.config.contexts;
        let threads = self.setup.config.proxy_threads.min(contexts);
        (0..threads).map(|thread| (thread..=contexts).step_by(threads).collect()).collect()
    }

    fn open_transports<F: Fabric>(&self, plan: PathPlan<F>) -> Result<Opened<F>> {
        let mut transports = Vec::new();
        let mut addresses = Vec::new();
        let of_allgather = vec![0];
        for contexts in [of_allgather].into_iter().chain(self.contexts_by_thread()) {
            let (transport, by_peer) = plan.fabric.open(&contexts)?;
            transports.push(transport);
            addresses.push(by_peer);
        }
        let mailbox = Arc::new(Allocation::host(mailbox_bytes(self.world()))?);
        let mailbox = OfferedMemory::new(&plan.fabric, mailbox, Usage::Signals)?;
        Ok(Opened { plan, transports, addresses, mailbox })
    }
}

impl<F: Fabric> Opened<F> {
    fn info_for(&self, peer: usize) -> ConnectionInfo {
        let addresses = self.addresses.iter().map(|by_peer| by_peer[peer].clone()).collect();
        ConnectionInfo {
            addresses: MessageList(addresses),
            mailbox_key: self.mailbox.offer.key.clone(),
            signals_by_cpu: self.plan.fabric.signals_by_cpu(),
        }
    }
}

/// Connects each transport to the one with the same index on every peer.
fn connect_each<F: Fabric>(
    fabric: &F,
    transports: &mut [F::Transport],
    peers: &[ConnectionInfo],
) -> Result<(), SetupError> {
    for (index, transport) in transports.iter_mut().enumerate() {
        // An address that a peer has left out is empty, which the fabric reports as malformed.
        let address_of =
            |peer: &ConnectionInfo| peer.addresses.0.get(index).cloned().unwrap_or_default();
        fabric.connect(transport, &Vec::from_iter(peers.iter().map(address_of)))?;
    }
    Ok(())
}
