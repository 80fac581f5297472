//! Decides who runs when: the events that are due, the tasks that sleep, and their alarms.
//!
//! A task that waits does not poll. It sleeps until its process is notified of a change, so a deadlock shows
//! as an empty event queue, with only the alarms of timeouts left.

use super::bias::SchedulingBias;
use super::event_queue::EventQueue;
use crate::injection::InjectedFaultKind;
use crate::settings::RunSettings;
use gin_device::arch::WARP;
use gin_host::internals::Gossip;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// A warp whose delay is shorter than this, as nine in ten are, goes on at once.
const NEGLIGIBLE_DELAY_NS: u64 = 90;

/// The name of a running block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockId {
    /// Its place among all running blocks, which a later block may get again.
    pub key: usize,
    pub process: usize,
    /// Its linear index in its grid.
    pub index: usize,
}

/// The name of a running kernel thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ThreadId {
    pub block: BlockId,
    /// Its linear index in its block.
    pub index: usize,
}

/// A coroutine that can be given a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// The host of that process.
    Host(usize),
    Thread(ThreadId),
}

impl Task {
    pub fn process(self) -> usize {
        match self {
            Self::Host(process) => process,
            Self::Thread(thread) => thread.block.process,
        }
    }
}

/// Something that the driver must do at a simulated time.
pub enum Event {
    Resume(Task),
    /// Step the proxy engine of one context.
    Engine {
        member: usize,
        context: u32,
    },
    /// Take the wire's pending step of that number.
    Wire(usize),
    /// Give member `to` the gossip of rank `origin`.
    Gossip {
        to: usize,
        origin: usize,
        gossip: Box<Gossip>,
    },
    Inject {
        kind: InjectedFaultKind,
        process: usize,
    },
}

/// A place in a context's ring.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RingTicket {
    pub member: usize,
    pub context: u32,
    /// How many tickets were taken there before this one.
    pub number: u64,
}

/// What ends a sleep, apart from its alarm and [`Scheduler::wake`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WakeOn {
    /// Any [`Scheduler::notify`] of the task's process.
    Change,
    /// Room in the ring for this ticket. Thousands of threads may wait for room, so each wakes only for its own.
    RingSpace(RingTicket),
    /// Nothing else.
    Request,
}

/// The time at which a sleeping task wakes if nothing else has woken it.
#[derive(Clone, Copy)]
pub struct Alarm {
    pub time: u64,
    /// Whether it is the communicator's timeout, which no working program reaches.
    pub means_hang: bool,
}

/// A task that sleeps.
#[derive(Clone, Copy)]
struct Sleeper {
    task: Task,
    wakes_on_change: bool,
    /// `u64::MAX` if it has no alarm.
    alarm_time: u64,
}

/// The sleeping tasks of one process.
#[derive(Default)]
struct Sleepers {
    for_ring_space: BTreeMap<RingTicket, Sleeper>,
    others: Vec<Sleeper>,
}

/// The scheduler of one run.
pub struct Scheduler {
    events: EventQueue<Event>,
    pub bias: SchedulingBias,
    /// Whether turns come after random delays. Under a link model they take no time.
    is_hostile: bool,
    /// By process.
    sleepers: Vec<Sleepers>,
    /// The sleepers' alarms, earliest first, each with its `means_hang`.
    alarms: BTreeMap<(u64, Task), bool>,
    /// The engines that have an event in the queue, by member and context.
    due_engines: BTreeSet<(usize, u32)>,
    /// When [`note_progress`](Self::note_progress) was last called.
    progressed_at: u64,
    /// The rounds of polling loops since then.
    idle_polls: u64,
    /// Whether every sleeper has been woken for another look since then.
    pub has_woken_all: bool,
}

impl Scheduler {
    pub fn new(settings: &RunSettings) -> Self {
        Self {
            events: EventQueue::new(),
            bias: SchedulingBias::new(settings.seed, settings.ranks, settings.timeout_ns()),
            is_hostile: settings.link_model.is_none(),
            sleepers: (0..settings.ranks).map(|_| Sleepers::default()).collect(),
            alarms: BTreeMap::new(),
            due_engines: BTreeSet::new(),
            progressed_at: 0,
            idle_polls: 0,
            has_woken_all: false,
        }
    }

    /// Simulated time, in nanoseconds.
    pub fn now(&self) -> u64 {
        self.events.now()
    }

    /// The word that always holds [`now`](Self::now).
    pub fn clock(&self) -> Arc<AtomicU64> {
        self.events.clock.clone()
    }

    pub fn at(&mut self, time: u64, event: Event) {
        self.events.push(time, event);
    }

    pub fn after(&mut self, delay_ns: u64, event: Event) {
        self.at(self.now().saturating_add(delay_ns), event);
    }

    /// Takes the next event, unless an alarm comes first.
    pub fn next_event(&mut self) -> Option<Event> {
        let limit = self.alarms.first_key_value().map_or(u64::MAX, |(&(time, _), _)| time);
        let event = self.events.pop_until(limit)?;
        if let Event::Engine { member, context } = event {
            self.due_engines.remove(&(member, context));
        }
        Some(event)
    }

    /// The earliest alarm, and whose it is.
    pub fn next_alarm(&self) -> Option<(Task, Alarm)> {
        let (&(time, task), &means_hang) = self.alarms.first_key_value()?;
        Some((task, Alarm { time, means_hang }))
    }

    /// Moves the clock on to a task's alarm, and wakes the task.
    pub fn ring_alarm(&mut self, task: Task, alarm: Alarm) {
        self.events.advance_to(alarm.time);
        self.wake(task.process(), |sleeper| sleeper == task);
    }
}

/// Turns.
impl Scheduler {
    /// The delay before a process's host or proxy acts.
    pub fn process_delay(&mut self, process: usize) -> u64 {
        if self.is_hostile { self.bias.turn_delay(self.events.now(), process, None) } else { 0 }
    }

    fn task_delay(&mut self, task: Task) -> u64 {
        match task {
            Task::Thread(ThreadId { block, index }) if self.is_hostile => {
                let warp_in_block = (index / WARP as usize) as u64;
                let warp = (block.process as u64) << 48 | (block.index as u64) << 8 | warp_in_block;
                self.bias.turn_delay(self.events.now(), block.process, Some(warp))
            }
            _ => self.process_delay(task.process()),
        }
    }

    /// Gives `task` a turn once at least `delay_ns` has passed.
    pub fn schedule(&mut self, task: Task, delay_ns: u64) {
        let delay_ns = delay_ns.saturating_add(self.task_delay(task));
        self.after(delay_ns, Event::Resume(task));
    }

    /// Gives turns to some of a block's threads, whose indices are in order. The lanes of a warp share one
    /// delay, and a random lane goes first.
    pub fn schedule_threads(&mut self, block: BlockId, indices: &mut [usize]) {
        let task = |index| Task::Thread(ThreadId { block, index });
        for warp in indices.chunk_by_mut(|a, b| a / WARP as usize == b / WARP as usize) {
            warp.rotate_left(self.bias.random.usize(..warp.len()));
            let delay_ns = self.task_delay(task(warp[0]));
            for &index in &*warp {
                if delay_ns < NEGLIGIBLE_DELAY_NS {
                    // Their stacks are still in the processor's caches.
                    self.events.push_immediate(Event::Resume(task(index)));
                } else {
                    self.after(delay_ns, Event::Resume(task(index)));
                }
            }
        }
    }

    /// Has a context's engine stepped once at least `delay_ns` has passed, unless a step is due already.
    pub fn schedule_engine(&mut self, process: usize, member: usize, context: u32, delay_ns: u64) {
        if self.due_engines.insert((member, context)) {
            let delay_ns = delay_ns + self.process_delay(process);
            self.after(delay_ns, Event::Engine { member, context });
        }
    }
}

/// Sleeping and waking.
impl Scheduler {
    pub fn sleep(&mut self, task: Task, wake_on: WakeOn, alarm: Option<Alarm>) {
        let alarm_time = alarm.map_or(u64::MAX, |alarm| alarm.time);
        let sleeper = Sleeper { task, wakes_on_change: wake_on == WakeOn::Change, alarm_time };
        let sleepers = &mut self.sleepers[task.process()];
        if let WakeOn::RingSpace(ticket) = wake_on {
            sleepers.for_ring_space.insert(ticket, sleeper);
        } else {
            sleepers.others.push(sleeper);
        }
        if let Some(alarm) = alarm {
            self.alarms.insert((alarm.time, task), alarm.means_hang);
        }
    }

    /// Something that a process can see has changed. Wakes its tasks that wait for that.
    pub fn notify(&mut self, process: usize) {
        self.wake_others(process, |sleeper| sleeper.wakes_on_change);
    }

    /// A ring has room for all tickets before `end`. Wakes the threads that hold those.
    pub fn notify_ring_space(&mut self, process: usize, end: RingTicket) {
        self.wake_ticket_holders(process, RingTicket { number: 0, ..end }..end, |_| true);
    }

    /// Wakes the chosen tasks of a process, whatever they wait for.
    pub fn wake(&mut self, process: usize, is_chosen: impl Fn(Task) -> bool) {
        self.wake_ticket_holders(process, .., &is_chosen);
        self.wake_others(process, |sleeper| is_chosen(sleeper.task));
    }

    fn wake_ticket_holders(
        &mut self,
        process: usize,
        tickets: impl RangeBounds<RingTicket>,
        is_chosen: impl Fn(Task) -> bool,
    ) {
        let mut chosen = Vec::new();
        for (&ticket, &sleeper) in self.sleepers[process].for_ring_space.range(tickets) {
            if is_chosen(sleeper.task) {
                chosen.push((ticket, sleeper));
            }
        }
        for (ticket, sleeper) in chosen {
            self.sleepers[process].for_ring_space.remove(&ticket);
            self.end_sleep(sleeper);
        }
    }

    fn wake_others(&mut self, process: usize, is_chosen: impl Fn(&Sleeper) -> bool) {
        let mut sleepers = std::mem::take(&mut self.sleepers[process].others);
        for sleeper in sleepers.extract_if(.., |sleeper| is_chosen(sleeper)) {
            self.end_sleep(sleeper);
        }
        self.sleepers[process].others = sleepers;
    }

    fn end_sleep(&mut self, sleeper: Sleeper) {
        self.alarms.remove(&(sleeper.alarm_time, sleeper.task));
        self.schedule(sleeper.task, 0);
    }
}

/// Progress, by which a polling loop that never ends is found.
impl Scheduler {
    /// Something has happened that a polling loop cannot repeat for ever by itself.
    pub fn note_progress(&mut self) {
        self.progressed_at = self.now();
        self.idle_polls = 0;
        self.has_woken_all = false;
    }

    pub fn time_without_progress(&self) -> u64 {
        self.now() - self.progressed_at
    }

    /// The time that one round of a polling loop takes. It grows while there is no progress, so that a loop
    /// which waits for the clock, or in vain, takes few rounds.
    pub fn poll_delay(&mut self) -> u64 {
        self.idle_polls += 1;
        10 + self.idle_polls / 8
    }
}
