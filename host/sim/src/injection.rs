//! Failures that a test asks for.

use crate::state::{Event, State};

/// When a failure strikes. A rank's *steps* are its kernels' puts, gets and signals, and the
/// exchanges behind its collective calls on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moment {
    /// Just before that rank's step of this number, counted from 0.
    Step(u64),
    /// Soon after a step that the seed picks. Each seed first runs without failures, to count them.
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedFaultKind {
    Kill,
    FailNic,
    DropClearToSend,
}

#[derive(Clone, Copy, Debug)]
pub struct InjectedFault {
    pub blow: InjectedFaultKind,
    pub process: usize,
    pub moment: Moment,
    /// From the step to the blow.
    pub delay_ns: u64,
}

/// A rehearsal ends here, since a program may run until something fails.
pub const MAX_REHEARSED_STEPS: u64 = 10_000;

/// How many steps a rank has taken.
#[derive(Clone, Copy, Default)]
pub struct Steps {
    all: u64,
    /// Up to and with its last exchange, after which there is no CTS to drop.
    to_last_exchange: u64,
}

impl InjectedFault {
    /// With a chosen moment, given the `steps` of a rehearsal.
    pub fn settled(self, steps: &[Steps], random: &mut fastrand::Rng) -> Self {
        if self.moment != Moment::Random {
            return self;
        }
        let Steps { all, to_last_exchange } = steps[self.process];
        let (count, delay_ns) = match self.blow {
            InjectedFaultKind::DropClearToSend => (to_last_exchange, 0),
            _ => (all, random.u64(..10_000)),
        };
        Self { moment: Moment::Step(random.u64(..count.max(1))), delay_ns, ..self }
    }
}

impl State {
    /// Counts a step that is about to be taken. Returns whether a blow must come first.
    pub fn take_step(&mut self, process: usize, is_exchange: bool) -> bool {
        self.make_progress();
        let steps = &mut self.processes[process].steps;
        let moment = Moment::Step(steps.all);
        steps.all += 1;
        steps.to_last_exchange = if is_exchange { steps.all } else { steps.to_last_exchange };
        self.has_ended |= self.plan.is_rehearsal && steps.all >= MAX_REHEARSED_STEPS;
        let mut is_struck = false;
        for mishap in
            self.plan.mishaps.iter().filter(|it| (it.process, it.moment) == (process, moment))
        {
            self.agenda.after(mishap.delay_ns, Event::Strike(mishap.blow, process));
            is_struck = true;
        }
        is_struck
    }
}
