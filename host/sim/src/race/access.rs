//! The ways to touch memory, and which pairs of them need an order.

use super::clock::Epoch;
use super::proofs::{Operation, Stage};
use crate::finding::FindingKind;
use gin_device::abi::opcode;
use gin_device::observe::Line;
use std::ops::Range;
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    Load,
    Store,
    AtomicLoad,
    AtomicUpdate,
    /// A wait that has found its packet, and so must come before the next is sent.
    PacketWait,
    /// An operation reads its source.
    Source,
    /// An operation writes its destination.
    Destination,
    /// An update adds to a signal, in a window or not.
    Signal,
    Reset,
    /// A wait for more, on the account that it takes from.
    Take,
}

#[derive(Clone)]
pub struct Access {
    pub deed: AccessKind,
    pub stamp: Epoch,
    pub at: Line,
    /// For a deed that goes on after its call has returned.
    pub operation: Option<Rc<Operation>>,
}

impl Access {
    pub fn writes(&self) -> bool {
        !matches!(
            self.deed,
            AccessKind::Load | AccessKind::AtomicLoad | AccessKind::PacketWait | AccessKind::Source
        )
    }

    /// Whether every later access must be ordered after it, so that it can stand for all earlier ones.
    pub fn is_exclusive(&self) -> bool {
        matches!(self.deed, AccessKind::Store | AccessKind::Destination)
    }

    fn is_polled(&self) -> bool {
        let whole_words =
            self.operation.as_ref().is_some_and(|operation| operation.words.is_some());
        self.deed == AccessKind::Signal || self.deed == AccessKind::Destination && whole_words
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        match (self.deed, other.deed) {
            _ if !self.writes() && !other.writes() => false,
            (
                AccessKind::AtomicLoad | AccessKind::AtomicUpdate,
                AccessKind::AtomicLoad | AccessKind::AtomicUpdate,
            ) => false,
            (AccessKind::PacketWait, AccessKind::AtomicUpdate)
            | (AccessKind::AtomicUpdate, AccessKind::PacketWait) => false,
            (AccessKind::AtomicLoad, _) => !other.is_polled(),
            (_, AccessKind::AtomicLoad) => !self.is_polled(),
            (AccessKind::Signal, AccessKind::Signal) => false,
            _ => true,
        }
    }

    /// Its operation, the stage at which this deed is over, and the addresses that it touches.
    pub fn span(&self) -> Option<(&Operation, Stage, Range<u64>)> {
        let operation = self.operation.as_deref()?;
        let is_source = self.deed == AccessKind::Source;
        let stage = if is_source || operation.opcode == opcode::GET {
            Stage::Complete
        } else {
            Stage::Visible
        };
        let start = operation.starts[usize::from(!is_source)];
        Some((operation, stage, start..start + operation.len))
    }

    /// What to call a race of this access with a `later` one.
    pub fn race_with(&self, later: &Self) -> FindingKind {
        let either = |deed| self.deed == deed || later.deed == deed;
        if either(AccessKind::Take) {
            FindingKind::SharedAccount
        } else if either(AccessKind::Reset)
            || either(AccessKind::Signal)
                && (either(AccessKind::Store) || either(AccessKind::AtomicUpdate))
        {
            FindingKind::ResetRace
        } else if self.writes() && later.writes() {
            FindingKind::UnorderedWrites
        } else if self.deed == AccessKind::Source
            || later.deed == AccessKind::Source && self.operation.is_none()
        {
            FindingKind::SourceOverwritten
        } else if either(AccessKind::Destination) || either(AccessKind::Signal) {
            FindingKind::UncoveredRead
        } else {
            FindingKind::ThreadRace
        }
    }

    /// For people, after the name of a thread or host.
    pub fn describe(&self) -> String {
        let (code, peer) =
            self.operation.as_ref().map_or((0, 0), |operation| (operation.opcode, operation.peer));
        match (self.deed, code) {
            (AccessKind::Load, _) => "reads them".into(),
            (AccessKind::PacketWait, _) => "reads them as a packet".into(),
            (AccessKind::Store, _) => "writes them".into(),
            (AccessKind::AtomicLoad, _) => "polls them".into(),
            (AccessKind::AtomicUpdate, _) => "updates them atomically".into(),
            (AccessKind::Source, opcode::GET) => "gets from them".into(),
            (AccessKind::Source, _) => format!("puts from them to rank {peer}"),
            (AccessKind::Destination, opcode::GET) => format!("gets into them from rank {peer}"),
            (AccessKind::Destination, _) => "puts to them".into(),
            (AccessKind::Signal, _) => "sends an update".into(),
            (AccessKind::Reset, _) => "resets it".into(),
            (AccessKind::Take, _) => "waits for more of it".into(),
        }
    }
}
