//! Builds a member's `Communicator`, with no sockets and no threads.

use super::control::SimControl;
use super::device::SimDevice;
use super::engines::Engines;
use super::gossip::SimGossipChannel;
use super::handle::MemberHandle;
use super::network::SimNetwork;
use crate::state::{Member, State};
use crate::world::World;
use gin_base::backend::Device;
use gin_base::config::Transport;
use gin_base::error::Result;
use gin_host::internals::{self, Nodes, Parts, Runtime, SharedMemory, Wiring};
use gin_host::{Communicator, Placement};
use std::sync::Arc;

/// Makes the communicator of `member`. `former_ranks` has each of its ranks' number before the last `shrink`.
pub fn connect(
    world: &World,
    engines: &Engines,
    member: usize,
    former_ranks: Vec<usize>,
) -> Result<Communicator> {
    let state = world.state();
    let &Member { process, ref failures, .. } = state.communicators.member(member);
    let failures = failures.clone();
    let config = state.settings.config.clone();
    let device = Arc::new(SimDevice { world: world.id(), member, process });
    let (wiring, placement) = describe_peers(&state, member, device.name(), former_ranks);
    drop(state);

    let shared = SharedMemory::new(&*device, &config, wiring)?;
    failures.health().attach(&shared.control_block);
    world.state().communicators.member_mut(member).control_block =
        Some(shared.control_block.clone());
    // Only a ring whose tickets start at zero can do without its engine until it is used.
    if config.first_ticket != 0 {
        for context in 0..=config.contexts as u32 {
            engines.start(world, member, context);
        }
    }
    let handle = MemberHandle { world: world.id(), member, engines: engines.clone() };
    failures.set_channel(Box::new(SimGossipChannel { world: world.id(), member }));
    let queue = device.open_queue()?;
    let network = SimNetwork { handle: handle.clone(), control: SimControl::new(world, member) };
    let runtime = Runtime::new(Parts {
        network: Box::new(network),
        failures,
        identity: String::new(),
        shared,
        device,
        timeout: config.timeout,
        sharers: 1,
    });
    internals::communicator(runtime, queue, placement, Box::new(handle))
}

/// What a real rank would learn of its peers in the bootstrap: their nodes, paths and signal tables.
fn describe_peers(
    state: &State,
    member: usize,
    device_name: String,
    former_ranks: Vec<usize>,
) -> (Wiring, Placement) {
    let &Member { rank, process, .. } = state.communicators.member(member);
    let shared = state.communicators.shared(member);
    let layout = state.settings.nodes();
    let nodes =
        Nodes::of_keys(shared.processes.iter().map(|&peer| layout.node_of(peer).start), None);
    let mut paths = Vec::new();
    let mut direct_signals = Vec::new();
    for (peer_rank, &peer) in shared.processes.iter().enumerate() {
        let is_direct = layout.is_direct(process, peer);
        paths.push(if is_direct { Transport::Direct } else { Transport::Sim });
        direct_signals.push(is_direct.then(|| shared.direct_signals[peer_rank].clone()));
    }
    let wiring = Wiring {
        rank,
        layout: shared.layout,
        signals: shared.signals[rank].clone(),
        direct_signals,
        teams: nodes.teams(rank),
    };
    (wiring, internals::simulated_placement(rank, &nodes, device_name, paths, former_ranks))
}
