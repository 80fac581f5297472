//! Checking that the members of a group make the same call with the same arguments.
//!
//! On the CPU and in the simulator, each member describes its call to the scheduler, which compares
//! it with that of the first member to arrive. A GPU does none of this.

use crate::call::{Argument, GroupCall};
use crate::fault::{Fault, FaultKind};
use crate::observe::WindowOffset;

impl GroupCall {
    /// Adds where the destination starts.
    pub(crate) fn to(&mut self, start: WindowOffset) -> &mut Self {
        self.with(Argument::To, start.window.0.into()).with(Argument::ToOffset, start.offset)
    }

    /// Adds where the source starts.
    pub(crate) fn from(&mut self, start: WindowOffset) -> &mut Self {
        self.with(Argument::From, start.window.0.into()).with(Argument::FromOffset, start.offset)
    }

    /// Adds where the outbox of packets starts.
    pub(crate) fn outbox(&mut self, start: WindowOffset) -> &mut Self {
        self.with(Argument::Outbox, start.window.0.into()).with(Argument::Outbox, start.offset)
    }

    /// The fault of a member that waits in this call while others wait in another.
    pub fn divergence(&self) -> Fault {
        self.site.fault(FaultKind::Divergence, [0; 3])
    }

    /// Fails unless this is the call that the `first` member made.
    pub fn check_against(&self, first: &Self) -> Result<(), Fault> {
        if self.site != first.site {
            return Err(self.divergence());
        }
        for index in 0..self.len.min(first.len) {
            if self.values[index] != first.values[index] {
                let details =
                    [self.arguments[index] as u64, first.values[index], self.values[index]];
                return Err(self.site.fault(FaultKind::ArgumentMismatch, details));
            }
        }
        Ok(())
    }
}

/// The description of a call that has no arguments to agree on.
#[inline(always)]
pub(crate) fn no_arguments(call: &mut GroupCall) -> &mut GroupCall {
    call
}
