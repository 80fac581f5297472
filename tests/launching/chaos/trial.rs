//! The description of a trial: which faults are injected into which ranks, and when.

use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// What happens to a victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FaultKind {
    /// Its process gets `SIGKILL`.
    Kill,
    /// Its process gets `SIGSTOP`.
    Stop,
    /// It is alone on its host, whose only link goes down.
    Partition,
    /// It is alone on its host, and one of that host's two links goes down. No rank may fail.
    LinkDown,
    /// It drops its communicator.
    Leave,
}

/// The part of a rank's program in which a fault is injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    SetUp,
    Traffic,
    /// The victim pauses in mid-traffic, so that the others do nothing but wait for its signal.
    Waiting,
    Teardown,
    /// The recovery from another rank's failure.
    Shrink,
}

/// One injected fault.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub victim: usize,
    pub kind: FaultKind,
    pub phase: Phase,
    /// The time from the start of the phase to the fault.
    pub delay: Duration,
}

/// One job, with one or two faults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// The value of `GIN_TRANSPORT`.
    pub path: String,
    pub ranks: usize,
    pub first: Fault,
    pub second: Option<Fault>,
}

impl Trial {
    /// Consecutive seeds go through every combination of path, kind of fault and phase.
    pub fn from_seed(seed: usize, paths: &[&str], kinds: &[FaultKind]) -> Self {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let phases = [Phase::SetUp, Phase::Traffic, Phase::Teardown];
        let path = paths[seed % paths.len()];
        let kind = kinds[seed / paths.len() % kinds.len()];
        let phase = phases[seed / (paths.len() * kinds.len()) % phases.len()];
        // Among twelve ranks, not all are neighbours in the failure detector. So many are too slow for the
        // Soft-RoCE guest, and for the first seeds, which CI runs.
        let is_large = random.usize(..6) == 0 && path != "verbs" && seed >= 18;
        let ranks = if is_large { 12 } else { random.usize(3..=4) };

        let victim = random.usize(..ranks);
        let mut first = Fault { victim, kind, phase, delay: Duration::ZERO };
        let mut second = (random.usize(..3) == 0).then(|| Fault {
            kind: if random.bool() { FaultKind::Kill } else { FaultKind::Stop },
            phase: if random.bool() { phase } else { Phase::Shrink },
            victim: (victim + random.usize(1..ranks)) % ranks,
            delay: Duration::ZERO,
        });
        for fault in [&mut first].into_iter().chain(&mut second) {
            fault.delay = random_delay(fault.phase, &mut random);
        }
        Self { path: path.into(), ranks, first, second }
    }

    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        [self.first].into_iter().chain(self.second)
    }

    pub fn fault_of(&self, rank: usize) -> Option<Fault> {
        self.faults().find(|fault| fault.victim == rank)
    }

    /// Whether ranks of one host map each other's windows.
    pub fn shares_memory(&self) -> bool {
        ["auto", "direct", "shm"].contains(&&*self.path)
    }

    /// Whether `rank` must get through the trial.
    pub fn survives(&self, rank: usize) -> bool {
        self.fault_of(rank).is_none_or(|fault| fault.kind == FaultKind::LinkDown)
    }
}

/// Delays are log-uniform over two decades, since a phase's length depends on the path and the machine.
fn random_delay(phase: Phase, random: &mut fastrand::Rng) -> Duration {
    let longest_us = match phase {
        Phase::Traffic => 50e3,
        Phase::Teardown => 5e3,
        _ => 100e3,
    };
    Duration::from_micros((longest_us / 100_f64.powf(random.f64())) as u64)
}

/// What a rank reports to the runner, as one line of JSON. Ranks are numbered as they were at the start.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// This rank's fault is being injected.
    Injected {
        at: SystemTime,
        phase: Phase,
    },
    /// A call failed. `connected` is whether the rank had a communicator.
    Failed {
        at: SystemTime,
        connected: bool,
        culprit: Option<usize>,
        text: String,
    },
    Shrunk {
        members: Vec<usize>,
    },
    Finished,
}
