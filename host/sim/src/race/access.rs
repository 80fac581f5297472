//! The ways to touch memory, and which pairs of them need an order.

use super::clock::Stamp;
use super::proofs::{Operation, Stage};
use crate::finding::FindingKind;
use gin_device::abi::opcode;
use gin_device::observe::Line;
use std::ops::Range;
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deed {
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
    pub deed: Deed,
    pub stamp: Stamp,
    pub at: Line,
    /// For a deed that goes on after its call has returned.
    pub operation: Option<Rc<Operation>>,
}

impl Access {
    pub fn writes(&self) -> bool {
        !matches!(self.deed, Deed::Load | Deed::AtomicLoad | Deed::PacketWait | Deed::Source)
    }

    /// Whether every later access must be ordered after it, so that it can stand for all earlier ones.
    pub fn is_exclusive(&self) -> bool {
        matches!(self.deed, Deed::Store | Deed::Destination)
    }

    fn is_polled(&self) -> bool {
        let whole_words =
            self.operation.as_ref().is_some_and(|operation| operation.words.is_some());
        self.deed == Deed::Signal || self.deed == Deed::Destination && whole_words
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        match (self.deed, other.deed) {
            _ if !self.writes() && !other.writes() => false,
            (Deed::AtomicLoad | Deed::AtomicUpdate, Deed::AtomicLoad | Deed::AtomicUpdate) => false,
            (Deed::PacketWait, Deed::AtomicUpdate) | (Deed::AtomicUpdate, Deed::PacketWait) => {
                false
            }
            (Deed::AtomicLoad, _) => !other.is_polled(),
            (_, Deed::AtomicLoad) => !self.is_polled(),
            (Deed::Signal, Deed::Signal) => false,
            _ => true,
        }
    }

    /// Its operation, the stage at which this deed is over, and the addresses that it touches.
    pub fn span(&self) -> Option<(&Operation, Stage, Range<u64>)> {
        let operation = self.operation.as_deref()?;
        let is_source = self.deed == Deed::Source;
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
        if either(Deed::Take) {
            FindingKind::SharedAccount
        } else if either(Deed::Reset)
            || either(Deed::Signal) && (either(Deed::Store) || either(Deed::AtomicUpdate))
        {
            FindingKind::ResetRace
        } else if self.writes() && later.writes() {
            FindingKind::UnorderedWrites
        } else if self.deed == Deed::Source
            || later.deed == Deed::Source && self.operation.is_none()
        {
            FindingKind::SourceOverwritten
        } else if either(Deed::Destination) || either(Deed::Signal) {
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
            (Deed::Load, _) => "reads them".into(),
            (Deed::PacketWait, _) => "reads them as a packet".into(),
            (Deed::Store, _) => "writes them".into(),
            (Deed::AtomicLoad, _) => "polls them".into(),
            (Deed::AtomicUpdate, _) => "updates them atomically".into(),
            (Deed::Source, opcode::GET) => "gets from them".into(),
            (Deed::Source, _) => format!("puts from them to rank {peer}"),
            (Deed::Destination, opcode::GET) => format!("gets into them from rank {peer}"),
            (Deed::Destination, _) => "puts to them".into(),
            (Deed::Signal, _) => "sends an update".into(),
            (Deed::Reset, _) => "resets it".into(),
            (Deed::Take, _) => "waits for more of it".into(),
        }
    }
}
