//! From a member to its `Communicator`, with no sockets and no threads.

use crate::communicator::control::SimControl;
use crate::communicator::device::SimDevice;
use crate::communicator::network::SimNetwork;
use crate::state::communicators::{Group, Member};
use crate::world::{World, WorldId};
use gin_base::backend::Device;
use gin_base::config::Transport;
use gin_base::error::Result;
use gin_host::Communicator;
use gin_host::internals::{self, Nodes, Parts, Runtime, SharedMemory, Wiring};
use std::sync::Arc;

/// A member, as the parts of its communicator hold it.
#[derive(Clone, Copy)]
pub struct MemberHandle {
    pub world: WorldId,
    pub member: usize,
}

pub fn connect(world: &World, member: usize, former_ranks: Vec<usize>) -> Result<Communicator> {
    let me = MemberHandle { world: world.id(), member };
    let (wiring, placement, config, failures, device) = {
        let state = world.state();
        let &Member { rank, process, group, ref failures, .. } = &state.members[member];
        let plan = &state.plan;
        let Group { processes, layout, signals, direct_signals, .. } = &state.groups[group];
        let is_direct = |peer: usize| plan.is_direct(process, processes[peer]);
        let nodes =
            Nodes::of_keys(processes.iter().map(|&process| plan.node_of(process).start), None);
        let device = Arc::new(SimDevice { me, process });
        let wiring = Wiring {
            rank,
            layout: *layout,
            signals: signals[rank].clone(),
            direct_signals: (0..processes.len())
                .map(|peer| is_direct(peer).then(|| direct_signals[peer].clone()))
                .collect(),
            teams: nodes.teams(rank),
        };
        let paths = (0..processes.len())
            .map(|peer| if is_direct(peer) { Transport::Direct } else { Transport::Sim })
            .collect();
        let placement =
            internals::simulated_placement(rank, &nodes, device.name(), paths, former_ranks);
        (wiring, placement, plan.config.clone(), failures.clone(), device)
    };
    let shared = SharedMemory::new(&*device, &config, wiring)?;
    failures.health().attach(&shared.board);
    world.state().members[member].board = Some(shared.board.clone());
    // Only a ring that starts at zero can do without its engine until it is used.
    if config.first_ticket != 0 {
        for context in 0..=config.contexts as u32 {
            world.start_engine(member, context);
        }
    }
    failures.set_channel(Box::new(me));
    let queue = device.open_queue()?;
    let runtime = Runtime::new(Parts {
        network: Box::new(SimNetwork { me, control: SimControl::new(world, me) }),
        failures,
        identity: String::new(),
        shared,
        device,
        timeout: config.timeout,
        sharers: 1,
    });
    Ok(internals::communicator(runtime, queue, placement, Box::new(me)))
}
