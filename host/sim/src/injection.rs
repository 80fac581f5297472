//! Fault injection: the failures that a test asks for, and what they have done to each process.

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

/// What an [`InjectedFault`] does to its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedFaultKind {
    Kill,
    FailNic,
    DropClearToSend,
}

/// One failure that a test has asked for.
#[derive(Clone, Copy, Debug)]
pub struct InjectedFault {
    pub kind: InjectedFaultKind,
    pub process: usize,
    pub moment: Moment,
    /// The time from the step to the failure.
    pub delay_ns: u64,
}

/// How many steps a process has taken.
#[derive(Clone, Copy, Default)]
pub struct StepCounts {
    pub all: u64,
    /// Those up to and including its last exchange, after which there is no clear-to-send to drop.
    to_last_exchange: u64,
}

impl InjectedFault {
    /// Replaces a random moment with a step, given each process's `steps` in a dry run.
    pub fn choose_moment(&mut self, steps: &[StepCounts], random: &mut fastrand::Rng) {
        if self.moment != Moment::Random {
            return;
        }
        let steps = steps[self.process];
        let candidates = if self.kind == InjectedFaultKind::DropClearToSend {
            steps.to_last_exchange
        } else {
            self.delay_ns = random.u64(..10_000);
            steps.all
        };
        self.moment = Moment::Step(random.u64(..candidates.max(1)));
    }
}

/// What a process is about to do in a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepKind {
    /// A kernel's put, get or signal.
    Operation,
    /// An exchange behind a collective call on the host.
    Exchange,
}

/// What has been done to one process.
#[derive(Clone, Copy, Default)]
struct Damage {
    is_dead: bool,
    has_lost_nic: bool,
    /// Its next clear-to-send is to be lost.
    drops_clear_to_send: bool,
}

/// Counts each process's steps, says when a failure is due, and remembers those that have struck.
pub struct FaultInjector {
    planned: Vec<InjectedFault>,
    /// By process.
    steps: Vec<StepCounts>,
    /// By process.
    damage: Vec<Damage>,
    has_injected: bool,
}

impl FaultInjector {
    pub fn new(planned: Vec<InjectedFault>, processes: usize) -> Self {
        Self {
            planned,
            steps: vec![StepCounts::default(); processes],
            damage: vec![Damage::default(); processes],
            has_injected: false,
        }
    }

    /// Counts a step that `process` is about to take, and returns the failures that are due before it.
    pub fn count_step(&mut self, process: usize, kind: StepKind) -> Vec<InjectedFault> {
        let steps = &mut self.steps[process];
        let moment = Moment::Step(steps.all);
        steps.all += 1;
        if kind == StepKind::Exchange {
            steps.to_last_exchange = steps.all;
        }
        let is_due = |fault: &InjectedFault| fault.process == process && fault.moment == moment;
        self.planned.iter().copied().filter(is_due).collect()
    }

    /// By process, the steps so far.
    pub fn steps(&self) -> &[StepCounts] {
        &self.steps
    }

    pub fn inject(&mut self, kind: InjectedFaultKind, process: usize) {
        self.has_injected = true;
        let damage = &mut self.damage[process];
        match kind {
            InjectedFaultKind::Kill => damage.is_dead = true,
            InjectedFaultKind::FailNic => damage.has_lost_nic = true,
            InjectedFaultKind::DropClearToSend => damage.drops_clear_to_send = true,
        }
    }

    /// Whether any failure has struck.
    pub fn has_injected(&self) -> bool {
        self.has_injected
    }

    pub fn is_dead(&self, process: usize) -> bool {
        self.damage[process].is_dead
    }

    pub fn has_lost_nic(&self, process: usize) -> bool {
        self.damage[process].has_lost_nic
    }

    /// Whether the clear-to-send that `process` is sending now is to be lost.
    pub fn drops_clear_to_send(&mut self, process: usize) -> bool {
        std::mem::take(&mut self.damage[process].drops_clear_to_send)
    }
}
