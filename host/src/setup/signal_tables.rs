//! The fourth stage of set-up: the memory in which a rank receives signals.
//!
//! A rank has up to two tables. Proxies and NICs add to one, and the kernels of direct peers add to
//! the other, because their atomics are not atomic with respect to each other.

use super::bootstrapped::Bootstrapped;
use crate::network::paths::PathChoice;
use crate::network::registration::{OfferedMemory, Region, share_keys};
use crate::network::{Control, Step};
use gin_base::config::Transport;
use gin_base::error::{Result, fail};
use gin_base::logging::warn;
use gin_device::abi::SignalLayout;
use gin_proxy::{Allocation, Fabric, Memory, Usage};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// By rank: its table for direct senders, if it is a direct peer.
type DirectTables = Vec<Option<Arc<Allocation>>>;

/// The direct peers whose tables a rank could not map, and why not.
#[derive(Clone, Serialize, Deserialize)]
struct UnmappedPeers {
    peers: Vec<usize>,
    why: String,
}

impl Bootstrapped {
    /// Allocates the table that proxies and NICs add to, in the memory that the fabric prefers. If
    /// that fails, it takes host memory.
    pub fn offer_signal_table<F: Fabric>(
        &self,
        fabric: &F,
        layout: SignalLayout,
    ) -> Result<OfferedMemory<F>> {
        let offer_in = |memory| {
            let table = self.device.allocate(layout.bytes() as u64, memory, true)?;
            OfferedMemory::new(fabric, Arc::new(table), Usage::Signals)
        };
        let preferred = fabric.signal_memory();
        match offer_in(preferred) {
            Err(error) if preferred != Memory::Host => {
                warn(format_args!("keeping signals in host memory: {error}"));
                offer_in(Memory::Host)
            }
            offered => offered,
        }
    }

    /// Collective: allocates the table for direct senders, and maps those of all direct peers. If one
    /// rank of a pair cannot map the other's, the pair's entry in `paths` becomes shm.
    pub fn map_direct_signal_tables<F: Fabric>(
        &self,
        control: &dyn Control,
        fabric: &F,
        layout: SignalLayout,
        paths: &mut [PathChoice],
    ) -> Result<DirectTables> {
        let rank = self.rank();
        // If any rank has a direct peer, every rank is direct to itself. So all decide this alike.
        if paths[rank].path != Transport::Direct {
            return Ok(vec![None; self.world()]);
        }
        let table = self.device.allocate(layout.cells() as u64 * 8, Memory::Device, true);
        let own =
            table.and_then(|table| OfferedMemory::new(fabric, Arc::new(table), Usage::Direct));
        let (registration, _) = share_keys(control, Step::Connect, own, |_| ())?;
        let mapped = registration.attach(fabric).map(|region| map_tables(fabric, &region, paths));
        let ((mut tables, _), ranks) =
            control.share(Step::Connect, mapped, |(_, unmapped)| unmapped.clone())?;

        for (mapper, unmapped) in ranks.iter().enumerate() {
            for &owner in &unmapped.peers {
                let why = format!(
                    "rank {mapper} cannot map the memory of rank {owner}: {}",
                    unmapped.why
                );
                if self.setup.config.transport == Transport::Direct {
                    fail!(Setup, "the direct path cannot be used: {why}");
                }
                if owner < paths.len() && (mapper == rank || owner == rank) {
                    let peer = if mapper == rank { owner } else { mapper };
                    tables[peer] = None;
                    paths[peer] = PathChoice { path: Transport::Shm, why };
                }
            }
        }
        Ok(tables)
    }
}

fn map_tables<F: Fabric>(
    fabric: &F,
    region: &Region<F>,
    paths: &[PathChoice],
) -> (DirectTables, UnmappedPeers) {
    let mut tables = vec![None; paths.len()];
    let mut peers = Vec::new();
    for (peer, choice) in paths.iter().enumerate() {
        if choice.path == Transport::Direct {
            tables[peer] = fabric.mapped(region, peer);
            if tables[peer].is_none() {
                peers.push(peer);
            }
        }
    }
    (tables, UnmappedPeers { peers, why: fabric.why_staged(region).unwrap_or_default() })
}
