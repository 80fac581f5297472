//! From a member to its `Communicator`, with no sockets and no threads.

use crate::control::SimControl;
use crate::device::SimDevice;
use crate::group::{Group, Member};
use crate::network::SimNetwork;
use crate::state::{HostWait, State};
use crate::world::{World, WorldId};
use gin_base::backend::Device;
use gin_base::config::Transport;
use gin_base::error::{Error, ErrorKind, Result};
use gin_host::Communicator;
use gin_host::internals::{
    self, Courier, News, Nodes, Parts, Quorum, Runtime, SharedMemory, Shrinker, Watch, Wiring,
};
use std::sync::Arc;

/// A member, as the parts of its communicator hold it.
#[derive(Clone, Copy)]
pub struct Membership {
    pub world: WorldId,
    pub member: usize,
}

pub fn connect(world: &World, member: usize, former_ranks: Vec<usize>) -> Result<Communicator> {
    let me = Membership { world: world.id(), member };
    let (wiring, placement, config, health, device) = {
        let state = world.state();
        let &Member { rank, process, group, ref health, .. } = &state.members[member];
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
        (wiring, placement, plan.config.clone(), health.clone(), device)
    };
    let shared = SharedMemory::new(&*device, &config, wiring)?;
    health.attach(&shared.board);
    world.state().members[member].board = Some(shared.board.clone());
    // Only a ring that starts at zero can do without its engine until it is used.
    if config.first_ticket != 0 {
        for context in 0..=config.contexts as u32 {
            world.start_engine(member, context);
        }
    }
    let watch = Watch::carried_by(&world.state().members[member].herald, Box::new(SimCourier(me)));
    let queue = device.open_queue()?;
    let runtime = Runtime::new(Parts {
        network: Box::new(SimNetwork { me, control: SimControl::new(world, me) }),
        watch,
        identity: String::new(),
        shared,
        device,
        monitor: internals::monitor(health),
        timeout: config.timeout,
    });
    Ok(internals::communicator(runtime, queue, placement, Box::new(me)))
}

/// Carries a watch's news.
struct SimCourier(Membership);

impl Courier for SimCourier {
    fn order(&self, news: Option<News>) {
        let Ok(world) = self.0.world.get() else { return };
        world.state().announce(self.0.member, |herald, flood| {
            herald.look_around(flood);
            if let Some(news) = news {
                herald.tell(news, flood);
            }
        });
    }
}

impl Drop for SimCourier {
    fn drop(&mut self) {
        self.order(None);
        if let Ok(world) = self.0.world.get() {
            world.state().announce(self.0.member, |herald, flood| flood(&herald.goodbye()));
            world.state().members[self.0.member].has_left = true;
        }
    }
}

/// The survivors agree at once, where real ones take a vote. No rank is ever cut off, so they have a quorum.
impl Shrinker for Membership {
    fn shrink(&self, runtime: &Runtime, _: Quorum) -> Result<Communicator> {
        let world = self.world.get()?;
        let member = self.member;
        runtime.watch.give_up();
        world.state().volunteer(member);
        let limit = world.state().plan.timeout_ns();
        let successor = world.host_waits(HostWait::Shrink(member), limit, |is_late| {
            let outcome = internals::check_alive(&runtime.monitor)
                .and_then(|()| world.state().successor_of(member));
            let late = || Error::new(ErrorKind::Timeout, "some ranks have not called `shrink`");
            outcome.transpose().or_else(|| is_late.then(|| Err(late())))
        })?;
        let former_ranks = {
            let state = world.state();
            let [old, new] = [member, successor]
                .map(|member| &state.groups[state.members[member].group].processes);
            new.iter().filter_map(|process| old.binary_search(process).ok()).collect()
        };
        let comm = connect(&world, successor, former_ranks)?;
        comm.host_barrier().or_else(|error| error.culprit().map(drop).ok_or(error)).map(|()| comm)
    }
}

impl State {
    fn volunteer(&mut self, member: usize) {
        let rank = self.members[member].rank;
        self.group_of(member).volunteers.insert(rank);
        self.make_progress();
        for other in self.fellows(member) {
            self.members[other].health.withdraw(rank);
            self.touch(self.members[other].process);
        }
    }

    /// The members of `member`'s communicator that have not failed or left.
    pub fn survivors(&self, member: usize) -> Vec<usize> {
        let is_there = |&other: &usize| {
            let Member { process, has_left, ref health, .. } = self.members[other];
            !has_left && !health.aborted() && !self.processes[process].is_dead
        };
        self.fellows(member).filter(is_there).collect()
    }

    fn successor_of(&mut self, member: usize) -> Result<Option<usize>> {
        let survivors = self.survivors(member);
        let volunteers = &self.groups[self.members[member].group].volunteers;
        if survivors.iter().all(|&other| volunteers.contains(&self.members[other].rank)) {
            self.group_of(member).volunteers.clear();
            let first = self.found_group(
                survivors.iter().map(|&other| self.members[other].process).collect(),
            )?;
            for (successor, other) in (first..).zip(survivors) {
                self.members[other].successor = Some(successor);
                self.members[other].health.readmit_all();
                self.touch(self.members[other].process);
            }
        }
        Ok(self.members[member].successor.take())
    }
}
