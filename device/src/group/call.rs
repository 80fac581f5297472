//! Checking that the members of a group make the same call with the same arguments.
//!
//! On the CPU and in the simulator, each member describes its call to the scheduler, which compares
//! it with that of the first member to arrive. A GPU does none of this.

use crate::fault::{Argument, Call, CallSite, Fault, FaultKind};
use crate::observe::{Line, Spot};

/// As many as a `put_signal` has, which is the most.
const MAX_ARGUMENTS: usize = 12;

/// One member's description of a group call: its place in the source, and the arguments that all
/// members must agree on.
#[derive(Clone, Copy, Debug)]
pub struct GroupCall {
    site: CallSite,
    of_block: bool,
    len: usize,
    arguments: [Argument; MAX_ARGUMENTS],
    values: [u64; MAX_ARGUMENTS],
}

impl GroupCall {
    #[cfg(not(target_arch = "nvptx64"))]
    pub(super) fn new(site: CallSite, of_block: bool) -> Self {
        let arguments = [Argument::Peer; MAX_ARGUMENTS];
        Self { site, of_block, len: 0, arguments, values: [0; MAX_ARGUMENTS] }
    }

    /// Adds an argument.
    pub(crate) fn with(&mut self, argument: Argument, value: u64) -> &mut Self {
        self.arguments[self.len] = argument;
        self.values[self.len] = value;
        self.len += 1;
        self
    }

    /// Adds where the destination starts.
    pub(crate) fn to(&mut self, start: Spot) -> &mut Self {
        self.with(Argument::To, start.window.0.into()).with(Argument::ToOffset, start.offset)
    }

    /// Adds where the source starts.
    pub(crate) fn from(&mut self, start: Spot) -> &mut Self {
        self.with(Argument::From, start.window.0.into()).with(Argument::FromOffset, start.offset)
    }

    /// Adds where the outbox of packets starts.
    pub(crate) fn outbox(&mut self, start: Spot) -> &mut Self {
        self.with(Argument::Outbox, start.window.0.into()).with(Argument::Outbox, start.offset)
    }

    /// Whether the group is a block, and not a warp.
    pub fn is_of_block(&self) -> bool {
        self.of_block
    }

    /// Whether it is a warp's shuffle or ballot, which orders no accesses to memory.
    pub fn is_shuffle(&self) -> bool {
        self.site.call() == Call::Shuffle
    }

    /// Its place in the kernel's source.
    pub fn line(&self) -> Line {
        self.site.line()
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
