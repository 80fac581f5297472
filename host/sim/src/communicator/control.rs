//! The exchanges behind the hosts' collective calls.

use crate::communicator::connect::MemberHandle;
use crate::communicator::transport::SimTransport;
use crate::state::{Alarm, HostWait};
use crate::world::World;
use gin_base::error::{Error, Result, aborted};
use gin_host::internals::Control;
use gin_proxy::{Allgather, AllgatherError, Health, Pace, TransferError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// How often an allgather looks again once some rank has failed, since it then waits for a while.
const NAP_NS: u64 = 100_000_000;

pub struct SimControl {
    me: MemberHandle,
    health: Arc<Health>,
    /// The real one, unless there are too many ranks.
    allgather: Option<Mutex<Allgather<SimTransport>>>,
}

struct SimPace<'a>(&'a World, &'a SimControl);

impl Pace for SimPace<'_> {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.0.state().now())
    }

    fn idle(&self, moved: bool, waited: Duration) -> bool {
        let Self(world, control) = self;
        let now = self.now().as_nanos() as u64;
        let timeout = world.state().plan.timeout_ns();
        let alarm = match control.health.failures().is_empty() {
            true => Alarm {
                time: now + timeout.saturating_sub(waited.as_nanos() as u64),
                is_last_resort: true,
            },
            false => Alarm { time: now + NAP_NS, is_last_resort: false },
        };
        moved || world.host_sleeps(HostWait::Collective(control.me.member), Some(alarm)).is_ok()
    }
}

impl SimControl {
    pub fn new(world: &World, me: MemberHandle) -> Self {
        let mut state = world.state();
        let rank = state.members[me.member].rank;
        let health = state.members[me.member].health.clone();
        let mailboxes = state.group_of(me.member).mailboxes.clone();
        let allgather = mailboxes.get(rank).map(|own| {
            let port = SimTransport::new(me.world, state.open_socket(me.member, None), rank, 4);
            let memory = (own.clone(), mailboxes.clone());
            let place = (rank, mailboxes.len());
            Mutex::new(Allgather::new(
                port,
                memory,
                place,
                state.plan.config.timeout,
                health.clone(),
            ))
        });
        Self { me, health, allgather }
    }

    /// Waits until every rank has left its message with the group.
    fn gather_in_memory(&self, world: &World, number: u64, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let member = self.me.member;
        let (ranks, timeout) = {
            let mut state = world.state();
            let rank = state.members[member].rank;
            let fellows = state.fellows(member);
            let messages =
                &mut state.group_of(member).exchanges.entry(number).or_default().messages;
            messages.insert(rank, message.to_vec());
            if messages.len() == fellows.len() {
                for other in fellows.clone() {
                    let process = state.members[other].process;
                    state.touch(process);
                }
            }
            (fellows.len(), state.plan.config.timeout)
        };
        let gathered =
            world.host_waits(HostWait::Collective(member), timeout.as_nanos() as u64, |is_late| {
                let mut state = world.state();
                let messages =
                    &state.group_of(member).exchanges.entry(number).or_default().messages;
                if messages.len() == ranks {
                    return Some(Ok(messages.values().cloned().collect()));
                } else if self.health.aborted() {
                    return Some(Err(aborted()));
                }
                let ranks = Vec::from_iter((0..ranks).filter(|rank| !messages.contains_key(rank)));
                let failure = self
                    .health
                    .obstacle(&ranks)
                    .or_else(|| ranks.iter().find_map(|&rank| self.health.gone(rank)));
                let error = match failure {
                    Some(failure) => {
                        AllgatherError::Transfer(Arc::new(TransferError::Peer(failure)))
                    }
                    None => is_late.then_some(AllgatherError::NoClearToSend { ranks, timeout })?,
                };
                Some(Err(Error::from(error)))
            });
        gathered.inspect(|_| self.health.finish_collective())
    }
}

impl Control for SimControl {
    /// All that the hosts did before it happens before all that they do after it.
    fn allgather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let world = self.me.world.get()?;
        let member = self.me.member;
        let process = world.host()?;
        if world.state().take_step(process, true) {
            world.host_pauses(1)?;
        }
        let number = {
            let state = &mut *world.state();
            state.members[member].exchanges += 1;
            let number = state.members[member].exchanges;
            let view = state.processes[process].view.clone();
            view.release(&mut state.group_of(member).exchanges.entry(number).or_default().clock);
            number
        };
        let gathered = match &self.allgather {
            Some(allgather) => {
                let mut allgather = allgather.lock().unwrap_or_else(PoisonError::into_inner);
                allgather.run_paced(message, &SimPace(&world, self))?
            }
            None => self.gather_in_memory(&world, number, message)?,
        };
        let state = &mut *world.state();
        let exchanges = &mut state.groups[state.members[member].group].exchanges;
        let exchange = exchanges.entry(number).or_default();
        state.processes[process].view.acquire(&exchange.clock);
        exchange.finished += 1;
        if exchange.finished == gathered.len() {
            exchanges.remove(&number);
        }
        Ok(gathered)
    }
}
