//! The report of a request that failed.

use super::route::Route;
use super::status::Status;
use std::fmt;

/// The kind of operation that a request was part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RequestKind {
    /// A put, or one piece of a large one.
    Put,
    /// A put of a value that travels with the request.
    PutValue,
    /// A get, or one piece of a large one.
    Get,
    /// A signal update.
    Signal,
    /// A read that forces earlier writes into the memory that they were for.
    FlushRead,
}

impl RequestKind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Put, Self::PutValue, Self::Get, Self::Signal, Self::FlushRead];
}

impl fmt::Display for RequestKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Put => "put",
            Self::PutValue => "put_value",
            Self::Get => "get",
            Self::Signal => "signal",
            Self::FlushRead => "flush read",
        })
    }
}

/// A request that failed. Its details are those that were recorded when it was posted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompletionError {
    /// The rank that posted it.
    pub rank: usize,
    /// The rank at the other end.
    pub peer: usize,
    /// The kind of request.
    pub kind: RequestKind,
    /// Its size.
    pub bytes: u64,
    /// How it failed.
    pub status: Status,
    /// The NIC's own error code, or zero.
    pub vendor_error: u32,
    /// The device that it was posted to.
    pub route: Route,
}

impl CompletionError {
    /// The verbs opcode for its kind of request, if it went to an RDMA device. Staged requests
    /// share the RDMA writes of their stream instead.
    pub fn opcode(&self) -> Option<&'static str> {
        self.route.link_layer.map(|_| match self.kind {
            RequestKind::Put | RequestKind::PutValue => "IBV_WR_RDMA_WRITE",
            RequestKind::Get | RequestKind::FlushRead => "IBV_WR_RDMA_READ",
            RequestKind::Signal => "IBV_WR_ATOMIC_FETCH_AND_ADD",
        })
    }

    /// The likely causes and what to check, in words for the user.
    pub fn hint(&self) -> &'static str {
        self.status.hint(self.route.link_layer)
    }
}

impl fmt::Display for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, peer, kind, bytes, status, vendor_error, route } = self;
        write!(
            f,
            "rank {rank}'s {kind} of {bytes} bytes with rank {peer} failed on {route}: {status}"
        )?;
        if matches!(status, Status::Verbs(_)) {
            write!(f, ", vendor error {vendor_error:#x}")?;
        }
        write!(f, " (hint: {})", self.hint())
    }
}

impl std::error::Error for CompletionError {}
