//! The ways to touch memory, and which pairs of them conflict.

use super::clock::Epoch;
use super::operation::{Operation, Stage};
use crate::finding::FindingKind;
use gin_device::abi::opcode;
use gin_device::observe::SourceLine;
use std::ops::Range;
use std::rc::Rc;

/// What an [`Access`] does to memory, or to a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    Load,
    Store,
    AtomicLoad,
    AtomicUpdate,
    /// A wait has found its packet. That must happen before the next packet is sent to the same place.
    PacketWait,
    /// A transfer reads its source.
    Source,
    /// A transfer writes its destination.
    Destination,
    /// An update adds to a signal, in a window or not.
    Signal,
    /// A signal is reset.
    Reset,
    /// An incremental wait, such as `wait_next`, consumes some of a count.
    Consume,
}

/// One access, as shadow memory keeps it and a report shows it.
#[derive(Clone)]
pub struct Access {
    pub kind: AccessKind,
    /// Its call.
    pub epoch: Epoch,
    pub at: SourceLine,
    /// The operation that makes it, if it goes on after its call has returned.
    pub operation: Option<Rc<Operation>>,
}

impl Access {
    pub fn writes(&self) -> bool {
        use AccessKind::*;
        !matches!(self.kind, Load | AtomicLoad | PacketWait | Source)
    }

    /// Whether it conflicts with later accesses of every kind but polls, so that shadow memory can forget
    /// all earlier ones.
    pub fn is_exclusive(&self) -> bool {
        matches!(self.kind, AccessKind::Store | AccessKind::Destination)
    }

    /// Whether it writes whole words at once, so that an atomic load may poll for it.
    fn may_be_polled(&self) -> bool {
        match (self.kind, &self.operation) {
            (AccessKind::Signal, _) => true,
            (AccessKind::Destination, Some(operation)) => operation.pollable.is_some(),
            _ => false,
        }
    }

    /// Whether the two race unless one happens before the other.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        use AccessKind::*;
        match (self.kind, other.kind) {
            _ if !self.writes() && !other.writes() => false,
            (AtomicLoad | AtomicUpdate, AtomicLoad | AtomicUpdate) => false,
            (PacketWait, AtomicUpdate) | (AtomicUpdate, PacketWait) => false,
            (AtomicLoad, _) => !other.may_be_polled(),
            (_, AtomicLoad) => !self.may_be_polled(),
            (Signal, Signal) => false,
            _ => true,
        }
    }

    /// All the addresses that it touches, if an operation makes it.
    pub fn addresses(&self) -> Option<Range<u64>> {
        let operation = self.operation.as_deref()?;
        let is_source = self.kind == AccessKind::Source;
        let start = if is_source { operation.source } else { operation.destination };
        Some(start..start + operation.len)
    }

    /// The stage of its operation at which this access has ended.
    pub fn ends_at(&self) -> Stage {
        let is_get = self.operation.as_ref().is_some_and(|it| it.opcode == opcode::GET);
        if is_get || self.kind == AccessKind::Source { Stage::Complete } else { Stage::Visible }
    }

    /// What to call a race between this access and a `later` one.
    pub fn race_kind(&self, later: &Self) -> FindingKind {
        use AccessKind::*;
        let either = |kind| self.kind == kind || later.kind == kind;
        if either(Consume) {
            FindingKind::SharedAccount
        } else if either(Reset) || either(Signal) && (either(Store) || either(AtomicUpdate)) {
            FindingKind::ResetRace
        } else if self.writes() && later.writes() {
            FindingKind::UnorderedWrites
        } else if self.kind == Source || later.kind == Source && self.operation.is_none() {
            FindingKind::SourceOverwritten
        } else if either(Destination) || either(Signal) {
            FindingKind::UncoveredRead
        } else {
            FindingKind::ThreadRace
        }
    }

    /// The words for it in a report, which follow the name of a thread or host.
    pub fn describe(&self) -> String {
        use AccessKind::*;
        let is_get = self.operation.as_ref().is_some_and(|it| it.opcode == opcode::GET);
        let peer = self.operation.as_ref().map_or(0, |it| it.peer);
        match self.kind {
            Load => "reads them".into(),
            PacketWait => "reads them as a packet".into(),
            Store => "writes them".into(),
            AtomicLoad => "polls them".into(),
            AtomicUpdate => "updates them atomically".into(),
            Source if is_get => "gets from them".into(),
            Source => format!("puts from them to rank {peer}"),
            Destination if is_get => format!("gets into them from rank {peer}"),
            Destination => "puts to them".into(),
            Signal => "sends an update".into(),
            Reset => "resets it".into(),
            Consume => "makes an incremental wait on it".into(),
        }
    }
}
