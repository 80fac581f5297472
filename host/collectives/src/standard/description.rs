//! A standard call in words. The members compare a hash of them, and errors quote them.

use super::schedule::Collective;
use crate::element::ElementType;
use gin_host::UntypedWindow;
use std::fmt;

/// Everything that the members of a call must agree on.
pub struct Description<'a> {
    pub collective: Collective,
    pub count: usize,
    pub element: ElementType,
    /// The destination and the source, if the call works on the other members' copies of them.
    pub windows: Option<[&'a UntypedWindow; 2]>,
    /// Their offsets.
    pub offsets: [usize; 2],
}

impl fmt::Display for Description<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, count, element, windows, offsets: [to_offset, from_offset] } = *self;
        write!(f, "`{}`", collective.name())?;
        match collective.operator() {
            Some(op) => write!(f, " of {count} {element} by {op:?}")?,
            None if collective == Collective::Barrier => {}
            // Two of the application's own types may have one name and different sizes.
            None => write!(f, " of {count} {element} ({} bytes)", count * element.size())?,
        }
        if let Some(root) = collective.root() {
            write!(f, " with root {root}")?;
        }
        if let Some([to, from]) = windows {
            // Only the member itself uses the side that has its single piece, which may lie anywhere.
            write!(f, " from window {}", from.id())?;
            if from_offset != 0 && collective != Collective::AllGather {
                write!(f, " at byte {from_offset}")?;
            }
            write!(f, " to window {}", to.id())?;
            if to_offset != 0 && !matches!(collective, Collective::ReduceScatter(_)) {
                write!(f, " at byte {to_offset}")?;
            }
        }
        Ok(())
    }
}
