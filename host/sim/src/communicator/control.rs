//! The allgather behind the hosts' collective calls.

use super::transport::SimTransport;
use crate::injection::StepKind;
use crate::state::{Alarm, HostWait, Member};
use crate::world::{World, WorldId};
use gin_base::error::{Error, Result, aborted};
use gin_host::internals::Control;
use gin_proxy::{Allgather, AllgatherError, Health, Pace, TransferError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// How often an allgather looks again once some rank has failed. It then gives up after a while of its own,
/// before the timeout.
const RECHECK_NS: u64 = 100_000_000;
const QUEUE_DEPTH: usize = 4;

/// One member's end of its communicator's allgathers.
pub struct SimControl {
    world: WorldId,
    member: usize,
    health: Arc<Health>,
    /// The real allgather, unless the run has too many ranks for it.
    allgather: Option<Mutex<Allgather<SimTransport>>>,
}

/// Lets the real allgather read simulated time, and sleep where it would poll.
struct SimPace<'a> {
    world: &'a World,
    control: &'a SimControl,
}

impl Pace for SimPace<'_> {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.world.now())
    }

    fn idle(&self, moved: bool, waited: Duration) -> bool {
        if moved {
            return true;
        }
        let now = self.world.now();
        let alarm = if self.control.health.failures().is_empty() {
            let timeout_ns = self.world.state().settings.timeout_ns();
            Alarm {
                time: now + timeout_ns.saturating_sub(waited.as_nanos() as u64),
                means_hang: true,
            }
        } else {
            Alarm { time: now + RECHECK_NS, means_hang: false }
        };
        self.world.sleep_host(HostWait::Collective(self.control.member), Some(alarm)).is_ok()
    }
}

impl SimControl {
    pub fn new(world: &World, member: usize) -> Self {
        let state = world.state();
        let rank = state.communicators.member(member).rank;
        let health = state.communicators.member(member).health.clone();
        let mailboxes = state.communicators.shared(member).mailboxes.clone();
        let timeout = state.settings.config.timeout;
        drop(state);
        let allgather = mailboxes.get(rank).map(|own| {
            let transport = SimTransport::attach(world, member, None, QUEUE_DEPTH);
            let memory = (own.clone(), mailboxes.clone());
            let place = (rank, mailboxes.len());
            Mutex::new(Allgather::new(transport, memory, place, timeout, health.clone()))
        });
        Self { world: world.id(), member, health, allgather }
    }

    /// An allgather that skips the wire: each rank leaves its message in exchange `number`, and waits until
    /// all have.
    fn gather_in_memory(&self, world: &World, number: u64, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut guard = world.state();
        let state = &mut *guard;
        let timeout = state.settings.config.timeout;
        let rank = state.communicators.member(self.member).rank;
        let shared = state.communicators.shared_mut(self.member);
        let ranks = shared.processes.len();
        let messages = &mut shared.exchanges.entry(number).or_default().messages;
        messages.insert(rank, message.to_vec());
        if messages.len() == ranks {
            for &process in shared.processes.iter() {
                state.scheduler.notify(process);
            }
        }
        drop(guard);

        let wait = HostWait::Collective(self.member);
        let gathered = world.block_host(wait, timeout.as_nanos() as u64, |is_late| {
            let state = world.state();
            let messages = &state.communicators.shared(self.member).exchanges[&number].messages;
            if messages.len() == ranks {
                return Some(Ok(messages.values().cloned().collect()));
            }
            let missing = (0..ranks).filter(|rank| !messages.contains_key(rank)).collect();
            self.reason_to_give_up(missing, is_late.then_some(timeout)).map(Err)
        })?;
        self.health.finish_collective();
        Ok(gathered)
    }

    /// The error with which the real allgather would stop waiting for the `missing` ranks, if it would.
    /// `expired` is the timeout, once that has passed.
    fn reason_to_give_up(&self, missing: Vec<usize>, expired: Option<Duration>) -> Option<Error> {
        if self.health.aborted() {
            return Some(aborted());
        }
        let first_gone = || missing.iter().find_map(|&rank| self.health.gone(rank));
        let error = match self.health.obstacle(&missing).or_else(first_gone) {
            Some(failure) => AllgatherError::Transfer(Arc::new(TransferError::Peer(failure))),
            None => AllgatherError::NoClearToSend { ranks: missing, timeout: expired? },
        };
        Some(error.into())
    }

    /// Begins the member's next exchange, releases its host's clock to that, and returns its number.
    fn enter_exchange(&self, world: &World, process: usize) -> u64 {
        let state = &mut *world.state();
        let Member { exchanges_begun, .. } = state.communicators.member_mut(self.member);
        *exchanges_begun += 1;
        let number = *exchanges_begun;
        let exchanges = &mut state.communicators.shared_mut(self.member).exchanges;
        state.hosts[process].clock.release(&mut exchanges.entry(number).or_default().clock);
        number
    }

    /// Has the member's host acquire the clocks of all hosts that entered the exchange.
    fn leave_exchange(&self, world: &World, process: usize, number: u64) {
        let state = &mut *world.state();
        let shared = state.communicators.shared_mut(self.member);
        let exchange = shared.exchanges.entry(number).or_default();
        state.hosts[process].clock.acquire(&exchange.clock);
        exchange.finished += 1;
        if exchange.finished == shared.processes.len() {
            shared.exchanges.remove(&number);
        }
    }
}

impl Control for SimControl {
    /// All that the hosts did before it happens before all that they do after it.
    fn allgather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let world = self.world.get()?;
        let process = world.running_host()?;
        let fault_is_due = world.state().count_step(process, StepKind::Exchange);
        if fault_is_due {
            world.pause_host(1)?;
        }
        let number = self.enter_exchange(&world, process);
        let gathered = match &self.allgather {
            Some(allgather) => {
                let mut allgather = allgather.lock().unwrap_or_else(PoisonError::into_inner);
                allgather.run_paced(message, &SimPace { world: &world, control: self })?
            }
            None => self.gather_in_memory(&world, number, message)?,
        };
        self.leave_exchange(&world, process, number);
        Ok(gathered)
    }
}
