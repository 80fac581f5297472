//! What the simulator reports.

use std::fmt;
use std::ops::Range;
use std::panic::Location;

/// The kinds of [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FindingKind {
    /// A transfer's source is written while the transfer may be reading it.
    SourceOverwritten,
    /// A transfer's destination is read while the transfer may be writing it.
    UncoveredRead,
    /// Two writes to the same bytes have no order.
    UnorderedWrites,
    /// A signal is reset while an update may be on its way.
    ResetRace,
    /// Two groups make incremental waits on one signal or counter at once, so one update can end both waits.
    SharedAccount,
    /// No wait can end.
    Deadlock,
    /// Only some members reach a barrier of their warp, block, grid or team.
    PartialBarrier,
    /// A load and a store, by threads or the host, have no order.
    ThreadRace,
    /// A rank's closure returned an error or panicked, or the simulation could not be set up.
    Failed,
}

impl FindingKind {
    /// What was found, and what usually mends it.
    fn summary_and_help(self) -> (&'static str, &'static str) {
        match self {
            Self::SourceOverwritten => (
                "a source is written while a transfer may be reading it",
                "write it before the transfer's call, or after a flush, its counter or the peer's answer",
            ),
            Self::UncoveredRead => (
                "a destination is read while a transfer may be writing it",
                "read it after a signal, barrier or flush that covers the transfer, and tell the sender when it may send more",
            ),
            Self::UnorderedWrites => (
                "two writes to the same bytes have no order",
                "before the next round, wait for the receiver's signal that it is ready, or alternate between two buffers",
            ),
            Self::ResetRace => (
                "a signal is reset while an update may be on its way",
                "use incremental waits such as `wait_next_from`, which need no reset, or have senders wait until after it",
            ),
            Self::SharedAccount => (
                "two groups make incremental waits on the same count at once",
                "give each group a signal or counter of its own, as in `Signal::new(block.index())`",
            ),
            Self::Deadlock => (
                "a deadlock",
                "follow the waits round a circle, or to a sender that signals elsewhere or not at all",
            ),
            Self::PartialBarrier => (
                "a barrier that only some members reach",
                "every member must make the same calls, in the same order",
            ),
            Self::ThreadRace => (
                "a load and a store have no order",
                "put a `sync`, a `grid_sync`, a signal or a wait for the launch between them",
            ),
            Self::Failed => ("an error", ""),
        }
    }
}

/// The thread of a [`Party`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct KernelThread {
    /// The kernel's name.
    pub kernel: &'static str,
    /// The block's index in the grid.
    pub block: usize,
    /// The thread's index in the block.
    pub thread: usize,
}

/// The memory that both sides of a race touch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RacedMemory {
    /// The rank that has it.
    pub rank: usize,
    /// From the start of the window or buffer.
    pub bytes: Range<usize>,
}

/// A thread or a host that takes part in a [`Finding`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Party {
    /// Its rank in the communicator that the closure was given.
    pub rank: usize,
    /// A host has none.
    pub thread: Option<KernelThread>,
    /// The place of its call in the source.
    pub location: Option<&'static Location<'static>>,
    /// Which launch of the kernel it is in, from 1, if its stream has launched that more than once.
    pub(crate) launch: Option<usize>,
    /// The rest of its sentence in the report, such as "reads them".
    pub(crate) activity: String,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.thread {
            Some(KernelThread { kernel, block, thread }) => {
                let launch = self.launch.map_or(String::new(), |it| format!("launch {it} of "));
                write!(f, "rank {}, {launch}`{kernel}`, block {block}, thread {thread}", self.rank)?
            }
            None => write!(f, "rank {}'s host", self.rank)?,
        }
        write!(f, " {}", self.activity)?;
        if let Some(place) = self.location {
            write!(f, ", at {}:{}", place.file(), place.line())?;
        }
        Ok(())
    }
}

/// The first bug that a simulation found. Both `{}` and `{:?}` print the whole report.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What kind of bug it is.
    pub kind: FindingKind,
    /// `GIN_SEED` with this value runs it again.
    pub seed: u64,
    /// The two sides of a race in the order of their calls, or all who wait or are waited for.
    pub parties: Vec<Party>,
    /// For a race on memory.
    pub memory: Option<RacedMemory>,
    /// The line that says what was raced for, or what has gone wrong. It may be empty.
    pub(crate) subject: String,
    /// Advice that replaces the usual advice for its kind.
    pub(crate) help: Option<String>,
}

impl Finding {
    /// A finding of the kind [`FindingKind::Failed`].
    pub(crate) fn failed(seed: u64, why: impl fmt::Display) -> Self {
        let subject = why.to_string();
        Self {
            kind: FindingKind::Failed,
            seed,
            parties: Vec::new(),
            memory: None,
            subject,
            help: None,
        }
    }
}

/// A report lists no more than this many parties.
const MAX_LISTED: usize = 24;

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, help) = self.kind.summary_and_help();
        let help = self.help.as_deref().unwrap_or(help);
        writeln!(f, "simulation failed with seed {}: {what}", self.seed)?;
        if !self.subject.is_empty() {
            writeln!(f, "  {}", self.subject)?;
        }
        for party in self.parties.iter().take(MAX_LISTED) {
            writeln!(f, "  - {party}")?;
        }
        if self.parties.len() > MAX_LISTED {
            writeln!(f, "  - and {} more", self.parties.len() - MAX_LISTED)?;
        }
        if !help.is_empty() {
            writeln!(f, "  help: {help}")?;
        }
        write!(
            f,
            "  GIN_SEED={} replays it, and GIN_TRACE=trace.json writes its timeline",
            self.seed
        )
    }
}

impl fmt::Debug for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Finding {}
