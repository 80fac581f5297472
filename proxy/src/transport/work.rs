//! The requests that a transport carries out.

use crate::error::RequestKind;

/// The position of a byte in one of the registered regions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub slot: u32,
    pub offset: u64,
}

/// One request on a lane. The engine has checked its ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Copies `len` bytes from this rank to the peer.
    Write { from: Place, to: Place, len: u32 },
    /// Like `Write`, in aligned 8-byte words, each of which a reader sees whole or not at all.
    Packets { from: Place, to: Place, len: u32 },
    /// Writes the first `len` bytes of `value` to the peer, with one store if they are an aligned
    /// integer.
    Value {
        value: u64,
        to: Place,
        len: u32,
        /// Whether its receiver polls the value, in which case it must not arrive twice.
        is_packet: bool,
    },
    /// Copies `len` bytes from the peer to this rank.
    Read { from: Place, to: Place, len: u32 },
    /// Adds to an aligned 64-bit word of the peer's, after the lane's earlier writes. With
    /// `after_reads`, it also comes after the lane's earlier reads.
    ///
    /// A word of the signal table has one writer: no other transport adds to it, and over verbs no
    /// other lane does. A word of a window may be shared by any number of senders.
    Add { to: Place, amount: u64, after_reads: bool },
    /// Reads one byte of the peer's and drops it, after the lane's earlier writes.
    FlushRead { from: Place },
}

impl Work {
    /// The request's kind and size, for error reports and traces.
    #[inline(always)]
    pub fn kind_and_bytes(&self) -> (RequestKind, u32) {
        match *self {
            Self::Write { len, .. } | Self::Packets { len, .. } => (RequestKind::Put, len),
            Self::Value { len, .. } => (RequestKind::PutValue, len),
            Self::Read { len, .. } => (RequestKind::Get, len),
            Self::Add { .. } => (RequestKind::Signal, 8),
            Self::FlushRead { .. } => (RequestKind::FlushRead, 1),
        }
    }
}

/// The caller's name for a request, which comes back in its completion. The engine puts the lane's
/// index in the low half, and the request's sequence number in the high half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(pub u64);
