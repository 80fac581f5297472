//! All of one run but its coroutines and engines, and who runs when.

pub mod bias;
pub mod block;
pub mod communicators;
pub mod event_queue;
pub mod gpus;
pub mod timeline;
pub mod wire;

use crate::finding::Finding;
use crate::injection::{InjectedFaultKind, Steps};
use crate::link_model::Links;
use crate::race::{Actor, RaceChecker, ThreadClock, VectorClock};
use crate::settings::RunSettings;
use crate::state::bias::SchedulingBias;
use crate::state::block::Block;
use crate::state::communicators::{Group, Member};
use crate::state::event_queue::EventQueue;
use crate::state::gpus::Stream;
use crate::state::timeline::Recorder;
use crate::state::wire::{Endpoint, Step};
use gin_base::error::Error;
use gin_device::arch::WARP;
use gin_device::observe::Line;
use gin_host::internals::Gossip;
use slab::Slab;
use std::collections::BTreeMap;
use std::ops::Range;

/// A warp's shorter delay, as nine in ten are, counts as none.
const PROMPT_NS: u64 = 90;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Host(usize),
    /// The block's key, and the thread's index there.
    Thread(usize, usize),
}

pub enum Event {
    Resume(Task),
    /// A member's engine for one context has work.
    Engine(usize, u32),
    Wire(Box<Step>),
    /// Gossip arrives at a member, with the rank of its origin.
    Gossip(usize, Box<(usize, Gossip)>),
    Strike(InjectedFaultKind, usize),
}

/// A member, one of its contexts, and how many tickets were taken there before.
pub type Post = (usize, u32, u64);

/// What a host is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostWait {
    Launch,
    Operations,
    /// The other members of this member's communicator.
    Collective(usize),
    Shrink(usize),
}

/// When a sleeper wakes if nothing happens.
#[derive(Clone, Copy)]
pub struct Alarm {
    pub time: u64,
    /// It is the communicator's timeout, which no working program reaches.
    pub is_last_resort: bool,
}

/// A rank of the job, whatever communicators it has.
pub struct Process {
    /// The host's.
    pub view: ThreadClock,
    pub called_from: Option<Line>,
    pub host_wait: Option<HostWait>,
    pub has_returned: bool,
    pub is_dead: bool,
    pub has_lost_nic: bool,
    pub drops_clear_to_send: bool,
    pub members: Vec<usize>,
    pub streams: usize,
    pub steps: Steps,
    /// With the times of their alarms.
    sleepers: Vec<(Task, u64)>,
    /// Likewise those that wait for room in a ring. Thousands may, so each wakes only for its own slot.
    posters: BTreeMap<Post, (Task, u64)>,
}

pub struct State {
    pub plan: RunSettings,
    pub agenda: EventQueue<Event>,
    pub whims: SchedulingBias,
    /// With them, nothing is left to the whims.
    pub links: Option<Links>,
    pub checker: Option<RaceChecker>,
    pub recorder: Option<Recorder>,
    pub processes: Vec<Process>,
    pub groups: Vec<Group>,
    pub members: Vec<Member>,
    pub streams: Vec<Stream>,
    pub blocks: Slab<Block>,
    pub sockets: Vec<Endpoint>,
    /// Whether each is a last resort.
    alarms: BTreeMap<(u64, Task), bool>,
    pub progressed_at: u64,
    /// Polls by kernels' and hosts' own loops since then.
    idle_polls: u64,
    /// Whether every sleeper has had another look since then.
    pub is_swept: bool,
    /// Off once a timeout is what the test asked for.
    pub reports_hangs: bool,
    pub has_struck: bool,
    pub first_fault: Option<Error>,
    pub finding: Option<Finding>,
    /// Nothing runs or moves any more, and no call waits.
    pub has_ended: bool,
}

impl State {
    pub fn new(plan: RunSettings) -> Self {
        let process = |process| Process {
            view: ThreadClock::new(Actor::host(process), VectorClock::default()),
            called_from: None,
            host_wait: None,
            has_returned: false,
            is_dead: false,
            has_lost_nic: false,
            drops_clear_to_send: false,
            members: Vec::new(),
            streams: 0,
            steps: Steps::default(),
            sleepers: Vec::new(),
            posters: BTreeMap::new(),
        };
        Self {
            agenda: EventQueue::new(),
            whims: SchedulingBias::new(plan.seed, plan.ranks, plan.timeout_ns()),
            links: plan.link_model.map(|model| Links::new(model, plan.ranks)),
            checker: plan.checks.then(|| RaceChecker::new(plan.seed)),
            recorder: plan.config.trace.as_ref().map(|_| Recorder::new(plan.ranks)),
            processes: (0..plan.ranks).map(process).collect(),
            groups: Vec::new(),
            members: Vec::new(),
            streams: Vec::new(),
            blocks: Slab::new(),
            sockets: Vec::new(),
            alarms: BTreeMap::new(),
            progressed_at: 0,
            idle_polls: 0,
            is_swept: false,
            reports_hangs: plan.checks,
            has_struck: false,
            first_fault: None,
            finding: None,
            has_ended: false,
            plan,
        }
    }

    pub fn now(&self) -> u64 {
        self.agenda.now()
    }

    pub fn process_of(&self, task: Task) -> usize {
        match task {
            Task::Host(process) => process,
            Task::Thread(block, _) => self.blocks[block].process,
        }
    }

    /// The time that passes before a turn of this process, or of one of its warps.
    pub fn turn_delay(&mut self, process: usize, warp: Option<u64>) -> u64 {
        if self.links.is_some() { 0 } else { self.whims.turn(self.agenda.now(), process, warp) }
    }

    /// Gives `task` a turn once at least `delay` has passed.
    pub fn schedule(&mut self, task: Task, delay: u64) {
        let delay = delay.saturating_add(self.task_delay(task));
        self.agenda.after(delay, Event::Resume(task));
    }

    fn task_delay(&mut self, task: Task) -> u64 {
        let process = self.process_of(task);
        let warp = match task {
            Task::Host(_) => None,
            Task::Thread(block, thread) => Some(
                (process as u64) << 48
                    | (self.blocks[block].index as u64) << 8
                    | (thread / WARP as usize) as u64,
            ),
        };
        self.turn_delay(process, warp)
    }

    /// Gives turns to some of a block's threads, which are in order. Most warps go on at once, while
    /// their stacks are in the processor's caches.
    pub fn schedule_threads(&mut self, block: usize, threads: &mut [usize]) {
        for warp in threads.chunk_by_mut(|a, b| a / WARP as usize == b / WARP as usize) {
            warp.rotate_left(self.whims.random.usize(..warp.len()));
            let delay = self.task_delay(Task::Thread(block, warp[0]));
            for event in warp.iter().map(|&thread| Event::Resume(Task::Thread(block, thread))) {
                if delay < PROMPT_NS {
                    self.agenda.at_once(event)
                } else {
                    self.agenda.after(delay, event)
                }
            }
        }
    }

    /// Something has happened that a loop cannot repeat for ever by itself.
    pub fn make_progress(&mut self) {
        (self.progressed_at, self.idle_polls, self.is_swept) = (self.now(), 0, false);
    }

    /// The time that one turn of a polling loop takes. It grows while nothing else happens, so that a
    /// loop which waits for the clock, or in vain, takes few turns.
    pub fn poll_delay(&mut self) -> u64 {
        self.idle_polls += 1;
        10 + self.idle_polls / 8
    }

    pub fn put_to_sleep(&mut self, task: Task, alarm: Option<Alarm>) {
        let process = self.process_of(task);
        let time = alarm.map_or(u64::MAX, |alarm| alarm.time);
        let post = match task {
            Task::Thread(block, thread) => self.blocks[block].threads[thread].post,
            Task::Host(_) => None,
        };
        match post {
            Some(post) => _ = self.processes[process].posters.insert(post, (task, time)),
            None => self.processes[process].sleepers.push((task, time)),
        }
        self.alarms.extend(alarm.map(|alarm| ((time, task), alarm.is_last_resort)));
    }

    pub fn wake(&mut self, process: usize, chosen: impl Fn(Task) -> bool) {
        self.wake_posters(process, (0, 0, 0)..(usize::MAX, 0, 0), &chosen);
        self.wake_sleepers(process, chosen);
    }

    pub fn wake_posters(
        &mut self,
        process: usize,
        posts: Range<Post>,
        chosen: impl Fn(Task) -> bool,
    ) {
        let posters =
            self.processes[process].posters.range(posts).filter(|(_, poster)| chosen(poster.0));
        for (post, (task, time)) in Vec::from_iter(posters.map(|(&post, &poster)| (post, poster))) {
            self.processes[process].posters.remove(&post);
            self.alarms.remove(&(time, task));
            self.schedule(task, 0);
        }
    }

    fn wake_sleepers(&mut self, process: usize, chosen: impl Fn(Task) -> bool) {
        let mut sleepers = std::mem::take(&mut self.processes[process].sleepers);
        for (task, time) in sleepers.extract_if(.., |sleeper| chosen(sleeper.0)) {
            self.alarms.remove(&(time, task));
            self.schedule(task, 0);
        }
        self.processes[process].sleepers = sleepers;
    }

    /// Something that the process can see has changed.
    pub fn touch(&mut self, process: usize) {
        let host_cares = self.processes[process].host_wait != Some(HostWait::Launch);
        self.wake_sleepers(process, |task| host_cares || task != Task::Host(process));
    }

    pub fn next_alarm(&self) -> Option<(Task, Alarm)> {
        let (&(time, task), &is_last_resort) = self.alarms.first_key_value()?;
        Some((task, Alarm { time, is_last_resort }))
    }

    /// Ends the run with the first finding.
    pub fn report(&mut self, finding: Finding) {
        self.finding.get_or_insert(finding);
        self.has_ended = true;
    }
}
