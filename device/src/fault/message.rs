//! The text of each fault's message.

use super::{Fault, FaultKind, UNKNOWN};
use crate::call::{Argument, Call};
use core::fmt;

impl Call {
    fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Put | Self::PutRowTo | Self::PutRowFrom => "put",
            Self::PutValue => "put_value",
            Self::Get | Self::GetRowTo | Self::GetRowFrom => "get",
            Self::Signal => "signal",
            Self::Wait => "signal wait",
            Self::ReadSignal => "signal read",
            Self::Flush => "flush",
            Self::Sync => "group sync",
            Self::GridSync => "grid barrier",
            Self::Access => "element access",
            Self::Slice => "slice",
            Self::Context => "context",
            Self::Quiet => "quiet",
            Self::Barrier => "barrier",
            Self::WaitCounter => "counter wait",
            Self::WaitWord => "window signal wait",
            Self::WaitPacket => "packet wait",
            Self::Counter => "counter",
            Self::Reset => "reset",
            Self::Team => "team",
            Self::View => "peer view",
            Self::Copy => "copy",
            Self::Shuffle => "shuffle or ballot",
        }
    }
}

impl Argument {
    fn name(self) -> &'static str {
        match self {
            Self::Peer => "`peer`",
            Self::Sender => "`sender`",
            Self::To => "`to`",
            Self::ToOffset => "the byte at which `to` starts",
            Self::ToLen => "the length of `to`",
            Self::ToStride => "the destination's stride",
            Self::From => "`from`",
            Self::FromOffset => "the byte at which `from` starts",
            Self::FromStride => "the source's stride",
            Self::Outbox => "`outbox`",
            Self::Bytes => "the length in bytes",
            Self::Value => "`value`",
            Self::Signal => "`signal`",
            Self::SignalWindow => "the window of `signal`",
            Self::Amount => "the amount of `signal`",
            Self::Weak => "the strength of `signal`",
            Self::Count => "`count`",
            Self::Context => "the context",
            Self::Counter => "the counter",
            Self::Flag => "`flag`",
            Self::Rows => "`rows`",
            Self::RowLen => "`row_len`",
            Self::Team => "`team`",
            Self::Word => "the element of `words`",
            Self::Pending => "`pending`",
            Self::Root => "the member to broadcast `from`",
        }
    }

    /// Whether its value is an address or an id, which would tell the reader nothing.
    fn is_opaque(self) -> bool {
        use Argument::*;
        matches!(self, To | From | Outbox | SignalWindow | Weak | Team | Word | Pending)
    }
}

impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({self})", self.kind())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let which = Call::from_byte((self.head.get() >> 8) as u8);
        let call = which.name();
        let [head, a, b, c] = self.to_words();
        // The alternate form is for a wait that is still going on.
        let (waited, ended) = if f.alternate() {
            ("waiting", "is waiting")
        } else {
            ("timed out waiting", "timed out")
        };
        match (self.kind(), which) {
            (FaultKind::Reported, _) => write!(f, "the kernel reported error {}", head >> 32),
            (kind, _) if [a, b, c] == UNKNOWN => write!(f, "{call} failed ({kind:?})"),
            (
                FaultKind::Timeout,
                Call::Wait | Call::WaitCounter | Call::WaitWord | Call::WaitPacket,
            ) => {
                let what = match which {
                    Call::WaitCounter => "counter",
                    Call::WaitWord => "the window signal at element",
                    Call::WaitPacket => "the flag of packet",
                    _ => "signal",
                };
                write!(f, "{waited} for {what} {a}")?;
                if let Some(peer) = self.peer() {
                    write!(f, " from rank {peer}")?;
                }
                write!(f, ": expected {b}, saw {c}")
            }
            (FaultKind::Timeout, Call::GridSync) => {
                write!(f, "grid barrier {ended}: {a} of {b} blocks arrived")
            }
            (FaultKind::Timeout, _) if b == 0 && c == 0 => {
                write!(f, "{call} {waited} for room in the ring of context {a}")
            }
            (FaultKind::Timeout, Call::Barrier) => {
                write!(f, "barrier on signal {a} {waited} for rank {}", head >> 32)
            }
            (FaultKind::Timeout, _) => match self.peer() {
                Some(peer) => write!(f, "{call} on context {a} {waited} for rank {peer}"),
                None => write!(f, "{call} of context {a} {ended} with {b} operations incomplete"),
            },
            (FaultKind::Aborted, _) => write!(f, "{call} ended: the communicator was aborted"),
            (FaultKind::PeerFailed, _) => {
                write!(f, "{call} ended because of rank {}", head >> 32)
            }
            (FaultKind::Cancelled, _) => write!(f, "{call} ended: another thread faulted"),
            (FaultKind::BadRank, _) => write!(f, "{call} names rank {a}, but there are {b} ranks"),
            (FaultKind::BadSignal, _) if c != 0 => {
                write!(f, "{call} names signal {a}, but its reservation ends before signal {b}")
            }
            (FaultKind::BadSignal, _) => {
                write!(f, "{call} names signal {a}, but there are {b} signals (GIN_SIGNALS)")
            }
            (FaultKind::BadContext, _) => {
                write!(f, "context {a} was asked for, but there are {b} contexts (GIN_CONTEXTS)")
            }
            (FaultKind::BadCounter, _) => {
                write!(f, "counter {a} was asked for, but there are {b} counters (GIN_SIGNALS)")
            }
            (FaultKind::BadTeam, _) => {
                write!(f, "a split of {b} ranks at a stride of {a} does not fit a team of {c}")
            }
            (FaultKind::ZeroFlag, _) => write!(f, "{call} has a flag of 0, which marks no packet"),
            (
                FaultKind::OutOfBounds,
                Call::PutRowTo | Call::PutRowFrom | Call::GetRowTo | Call::GetRowFrom,
            ) => {
                let (direction, side) = match which {
                    Call::PutRowTo => ("to", "the destination, `to`, at that rank"),
                    Call::PutRowFrom => ("to", "the source, `from`, at this rank"),
                    Call::GetRowTo => ("from", "the destination, `to`, at this rank"),
                    _ => ("from", "the source, `from`, at that rank"),
                };
                write!(f, "{call} of row {a} {direction} rank {} is outside {side}: ", head >> 32)?;
                write!(f, "the row starts at element {b}, and there are {c}")
            }
            (FaultKind::OutOfBounds, _) if self.peer().is_some() => {
                write!(f, "{call} of bytes {a}..{b} is outside rank {}'s window of {c}", head >> 32)
            }
            (FaultKind::OutOfBounds, _) => {
                write!(f, "{call} of elements {a}..{b} is outside a length of {c}")
            }
            (FaultKind::LengthMismatch, _) => {
                write!(f, "{call} has a destination of {a} elements and a source of {b}")
            }
            (FaultKind::BadCast, _) => {
                write!(f, "{a} bytes at address {b:#x} cannot be cast to elements of {c} bytes")
            }
            (FaultKind::Rejected, _) if a != 0 => {
                write!(f, "{call} needs the proxy, but its handle is `direct_only`")
            }
            (FaultKind::Rejected, _) => write!(f, "{call} ended: the proxy refused an operation"),
            (FaultKind::Poisoned, _) => {
                write!(f, "{call} ended: an earlier operation gave up its place in context {a}")
            }
            (FaultKind::NotResident, _) => f.write_str(
                "a grid barrier needs all blocks to run together, but they are independent. \
                 A device handle has `cooperative_gin` for this",
            ),
            (FaultKind::Divergence, _) => {
                f.write_str("threads of one warp or block wait for each other in different calls")
            }
            (FaultKind::ArgumentMismatch, _) => {
                let argument = Argument::from_byte(a as u8);
                let name = argument.name();
                write!(f, "{call} is one call by a whole group, but its members differ in {name}")?;
                if argument.is_opaque() {
                    return Ok(());
                }
                write!(f, ": this thread gives {c}, and another {b}")
            }
            (FaultKind::HandleReleased, _) => f.write_str(
                "it was launched with a device handle that had been released, and did not run",
            ),
            (FaultKind::Panic, _) => f.write_str("the kernel panicked"),
            (FaultKind::Custom, _) => write!(f, "the kernel returned fault code {}", head >> 32),
        }
    }
}

impl core::error::Error for Fault {}
