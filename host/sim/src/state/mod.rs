//! The simulated machines of one run: everything but the coroutines and the proxy engines.
//!
//! [`State`] is a set of parts. Each part has one job and a file of its own, and is handed the other parts
//! that a call needs. The methods of `State` are the few steps that involve most of them.

mod bias;
mod block;
mod communicators;
mod event_queue;
mod gpus;
mod host;
mod outcome;
mod scheduler;
mod timeline;
mod wire;

pub use block::{Block, GroupWait, IssuedOperation, Thread, Wait};
pub use communicators::{Communicators, Member, Region, Window};
pub use gpus::Submission;
pub use host::{Host, HostWait};
pub use scheduler::{Alarm, BlockId, Event, RingTicket, Task, ThreadId, WakeOn};
pub use timeline::source_suffix;
pub use wire::{DescriptorTag, Effect, Location, Request};

use crate::injection::{FaultInjector, InjectedFaultKind, StepKind};
use crate::race::RaceChecker;
use crate::settings::RunSettings;
use gin_base::error::Result;
use gin_host::internals::Gossip;
use gin_proxy::{Failure, FailureKind};
use gpus::Gpus;
use outcome::Outcome;
use scheduler::Scheduler;
use timeline::TimelineRecorder;
use wire::Wire;

/// Gossip takes longer than any request that is not being retried.
pub const GOSSIP_NS: u64 = 1_000_000;
/// A dry run ends after this many steps of a process, since a program may run until something fails.
const MAX_DRY_RUN_STEPS: u64 = 10_000;

/// All the parts of one run.
pub struct State {
    pub settings: RunSettings,
    pub scheduler: Scheduler,
    /// By process.
    pub hosts: Vec<Host>,
    pub communicators: Communicators,
    pub gpus: Gpus,
    pub wire: Wire,
    pub injector: FaultInjector,
    /// An unchecked run has none.
    pub checker: Option<RaceChecker>,
    pub timeline: TimelineRecorder,
    pub outcome: Outcome,
}

impl State {
    pub fn new(settings: RunSettings) -> Self {
        let scheduler = Scheduler::new(&settings);
        let faults = if settings.is_dry_run { Vec::new() } else { settings.faults.clone() };
        Self {
            hosts: (0..settings.ranks).map(Host::new).collect(),
            communicators: Communicators::new(settings.ranks),
            gpus: Gpus::new(&settings),
            wire: Wire::new(&settings),
            injector: FaultInjector::new(faults, settings.ranks),
            checker: settings.checks.then(|| RaceChecker::new(settings.seed)),
            timeline: TimelineRecorder::new(&settings, scheduler.clock()),
            outcome: Outcome::new(&settings),
            scheduler,
            settings,
        }
    }

    /// Adds a communicator of those processes, and returns the number of its first member. Each member then
    /// connects by itself.
    pub fn add_communicator(&mut self, processes: Vec<usize>) -> Result<usize> {
        self.communicators.add(processes, &self.settings, self.scheduler.clock())
    }

    /// Starts the kernels and blocks of a stream that can start, and ends those that have ended.
    pub fn advance_stream(&mut self, stream: usize) {
        let Self { gpus, scheduler, checker, timeline, .. } = self;
        if let Err(error) = gpus.advance(stream, scheduler, checker.as_mut(), timeline) {
            self.outcome.report_error(gpus.process_of(stream), &error);
        }
    }

    /// Takes the wire's step that an [`Event::Wire`] names.
    pub fn take_wire_step(&mut self, step: usize) {
        let Self { wire, scheduler, injector, checker, timeline, .. } = self;
        wire.take_step(step, scheduler, injector, checker.as_mut(), timeline);
    }
}

/// Injected faults.
impl State {
    /// Counts a step that `process` is about to take. Returns whether that has made a failure due, in which
    /// case the caller must give way first.
    pub fn count_step(&mut self, process: usize, kind: StepKind) -> bool {
        self.scheduler.note_progress();
        let due = self.injector.count_step(process, kind);
        if self.settings.is_dry_run && self.injector.steps()[process].all >= MAX_DRY_RUN_STEPS {
            self.outcome.has_ended = true;
        }
        for fault in &due {
            self.scheduler.after(fault.delay_ns, Event::Inject { kind: fault.kind, process });
        }
        !due.is_empty()
    }

    /// Makes a failure happen. After a kill, the driver must still unwind the process's tasks.
    pub fn inject(&mut self, kind: InjectedFaultKind, process: usize) {
        if kind == InjectedFaultKind::DropClearToSend {
            self.outcome.reports_hangs = false; // A timeout is what the test has asked for.
        } else if let Some(checker) = &mut self.checker {
            checker.ignore_process(process);
        }
        if kind == InjectedFaultKind::Kill {
            // This stands for the peers' failure detectors, which would see its sockets close.
            for member in self.communicators.members_in(process).to_vec() {
                let rank = self.communicators.member(member).rank;
                let why = format!("rank {rank} was killed by the simulator");
                self.broadcast(member, &Gossip::Failure(Failure::of(rank, FailureKind::Died, why)));
            }
            // That removes their alarms. The driver skips the turns that they get.
            self.scheduler.wake(process, |_| true);
        }
        self.injector.inject(kind, process);
    }
}

/// Gossip between the members' failure handlers, in place of the failure detector's sockets.
impl State {
    /// Whether the other members can still hear from this one.
    fn can_gossip(&self, member: usize) -> bool {
        let &Member { process, has_left, .. } = self.communicators.member(member);
        !self.outcome.has_ended && !has_left && !self.injector.is_dead(process)
    }

    /// Sends a member's gossip to the other members of its communicator.
    pub fn broadcast(&mut self, member: usize, gossip: &Gossip) {
        if !self.can_gossip(member) {
            return;
        }
        let &Member { rank: origin, process, .. } = self.communicators.member(member);
        for to in self.communicators.members_with(member).filter(|&other| other != member) {
            let gossip = Box::new(gossip.clone());
            self.scheduler.after(GOSSIP_NS, Event::Gossip { to, origin, gossip });
        }
        self.scheduler.notify(process);
    }

    /// Broadcasts what a member's failure handler has to say.
    pub fn poll_handler(&mut self, member: usize) {
        if self.can_gossip(member) {
            let handler = self.communicators.member(member).failures.clone();
            handler.poll(&mut |gossip| self.broadcast(member, gossip));
        }
    }

    /// Polls the failure handler of each of a process's communicators.
    pub fn poll_handlers(&mut self, process: usize) {
        for index in 0..self.communicators.members_in(process).len() {
            self.poll_handler(self.communicators.members_in(process)[index]);
        }
    }

    /// Gives a member the gossip of rank `origin`.
    pub fn deliver_gossip(&mut self, member: usize, origin: usize, gossip: Gossip) {
        let member = self.communicators.member(member);
        member.failures.on_gossip(origin, gossip);
        self.scheduler.note_progress();
        self.scheduler.notify(member.process);
    }
}
