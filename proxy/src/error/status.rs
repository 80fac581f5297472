//! The ways in which a request fails, with their names and likely causes.

use super::route::LinkLayer;
use std::fmt;

/// How a request failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The NIC completed it with this `ibv_wc_status`, which is not an errno.
    Verbs(u32),
    /// It could not be handed to the NIC or the copy engine, or they stopped working.
    Local(String),
    /// It got no completion within the communicator's timeout.
    Stalled,
    /// It was given up because its peer is known to have failed, in this way.
    PeerFailed(String),
}

/// How a request or a stream failed: a status, and the NIC's own code for it.
#[derive(Clone, Debug)]
pub struct ErrorStatus {
    pub status: Status,
    /// Zero unless a NIC gave one.
    pub vendor_error: u32,
}

impl ErrorStatus {
    /// A failure that was found on this rank, and not by a NIC.
    #[cold]
    pub fn local(why: impl Into<String>) -> Self {
        Status::Local(why.into()).into()
    }
}

impl From<Status> for ErrorStatus {
    fn from(status: Status) -> Self {
        Self { status, vendor_error: 0 }
    }
}

/// `IBV_WC_WR_FLUSH_ERR`.
pub(crate) const FLUSHED: u32 = 5;
/// The `ibv_wc_status` of a request that the peer never acknowledged.
pub const RETRIES_EXCEEDED: u32 = 12;
/// `IBV_WC_FATAL_ERR`.
pub(crate) const DEVICE_FAILED: u32 = 19;
/// `IBV_WC_RESP_TIMEOUT_ERR`.
pub(crate) const RESPONSE_TIMED_OUT: u32 = 20;

const UNUSED_FEATURE: &str = "gin-rt uses nothing that gives this status, so suspect the NIC's driver or firmware; see dmesg";

/// For each `ibv_wc_status`: the constant's name, its meaning and its likely causes.
const VERBS_STATUSES: [(&str, &str, &str); 24] = [
    (
        "IBV_WC_SUCCESS",
        "success",
        "a success was reported as a failure, which is a defect in gin-rt",
    ),
    (
        "IBV_WC_LOC_LEN_ERR",
        "message too long for the local port",
        "the port takes less than it reported; compare with max_msg_sz in `ibv_devinfo -v`",
    ),
    (
        "IBV_WC_LOC_QP_OP_ERR",
        "local queue pair operation error",
        "the NIC found the request inconsistent with its queue pair; see dmesg, and check that driver and firmware match",
    ),
    ("IBV_WC_LOC_EEC_OP_ERR", "local end-to-end context operation error", UNUSED_FEATURE),
    (
        "IBV_WC_LOC_PROT_ERR",
        "local memory protection error",
        "the NIC could not reach this rank's memory: it was freed while in use, or PCIe ACS or the IOMMU blocks the way to the GPU",
    ),
    (
        "IBV_WC_WR_FLUSH_ERR",
        "flushed from a queue pair that had failed",
        "the connection broke before this request ran; the cause is an earlier error here or on the peer, or a port that went down",
    ),
    ("IBV_WC_MW_BIND_ERR", "memory window bind error", UNUSED_FEATURE),
    (
        "IBV_WC_BAD_RESP_ERR",
        "bad response",
        "the peer's NIC answered with the wrong opcode; compare both ends' firmware",
    ),
    (
        "IBV_WC_LOC_ACCESS_ERR",
        "local access error",
        "a peer wrote to memory here that is no longer registered",
    ),
    (
        "IBV_WC_REM_INV_REQ_ERR",
        "the peer found the request invalid",
        "the peer's NIC does not allow this operation or so many reads and atomics at once, or the two ends' MTUs differ",
    ),
    (
        "IBV_WC_REM_ACCESS_ERR",
        "the peer refused access to its memory",
        "the key is not valid there: the peer dropped the window or is exiting; synchronise before dropping, or use `deregister`",
    ),
    (
        "IBV_WC_REM_OP_ERR",
        "the peer could not complete the operation",
        "the peer's NIC could not reach its memory; on that host see dmesg, and check PCIe ACS and the IOMMU",
    ),
    (
        "IBV_WC_RETRY_EXC_ERR",
        "retries exceeded",
        "the peer exited or a link is down; if nothing ever arrived, check the subnet manager and GIN_IB_PKEY; under load, raise GIN_IB_TIMEOUT",
    ),
    (
        "IBV_WC_RNR_RETRY_EXC_ERR",
        "receiver-not-ready retries exceeded",
        "the peer kept answering that it was not ready; see whether it is stopped or short of memory",
    ),
    ("IBV_WC_LOC_RDD_VIOL_ERR", "local datagram domain violation", UNUSED_FEATURE),
    ("IBV_WC_REM_INV_RD_REQ_ERR", "the peer found the datagram request invalid", UNUSED_FEATURE),
    (
        "IBV_WC_REM_ABORT_ERR",
        "the peer aborted the operation",
        "the peer's NIC gave up on it; see dmesg on that host",
    ),
    ("IBV_WC_INV_EECN_ERR", "invalid end-to-end context number", UNUSED_FEATURE),
    ("IBV_WC_INV_EEC_STATE_ERR", "invalid end-to-end context state", UNUSED_FEATURE),
    (
        "IBV_WC_FATAL_ERR",
        "fatal device error",
        "the NIC failed or was reset; see dmesg, and leave it out with GIN_IB_HCA until it is repaired",
    ),
    (
        "IBV_WC_RESP_TIMEOUT_ERR",
        "response timed out",
        "the peer exited or a link is down; run `gin doctor` on both hosts",
    ),
    (
        "IBV_WC_GENERAL_ERR",
        "general error",
        "the driver gave no reason; see dmesg, and give the vendor error to the NIC's maker",
    ),
    ("IBV_WC_TM_ERR", "tag matching error", UNUSED_FEATURE),
    ("IBV_WC_TM_RNDV_INCOMPLETE", "tag matching rendezvous incomplete", UNUSED_FEATURE),
];

impl Status {
    /// The `ibv_wc_status` constant's name, or else `UNKNOWN`, `LOCAL`, `STALLED` or `PEER_FAILED`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Verbs(code) => VERBS_STATUSES.get(*code as usize).map_or("UNKNOWN", |row| row.0),
            Self::Local(_) => "LOCAL",
            Self::Stalled => "STALLED",
            Self::PeerFailed(_) => "PEER_FAILED",
        }
    }

    /// Whether this is a flush error, which says only that the connection had already failed.
    pub(crate) fn is_flush(&self) -> bool {
        matches!(self, Self::Verbs(FLUSHED))
    }

    pub(super) fn hint(&self, link_layer: Option<LinkLayer>) -> &'static str {
        match self {
            Self::Verbs(RETRIES_EXCEEDED) if link_layer == Some(LinkLayer::Roce) => {
                "the peer exited or a link is down; if nothing ever arrived, check GIN_IB_GID_INDEX, routes and MTUs; under load, check flow control for GIN_IB_TC or raise GIN_IB_TIMEOUT"
            }
            Self::Verbs(code) => VERBS_STATUSES
                .get(*code as usize)
                .map_or("look the number up in the NIC driver's verbs.h", |row| row.2),
            Self::Local(_) => "look for an earlier error on this rank or on the peer",
            Self::PeerFailed(_) => "the cause is on the rank that is named; read its output",
            Self::Stalled => {
                "the peer is stopped, overloaded or cut off; run `gin status` on its host"
            }
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Verbs(code) => match VERBS_STATUSES.get(*code as usize) {
                Some((name, meaning, _)) => write!(f, "{meaning} (status {code}, {name})"),
                None => write!(f, "a status unknown to this release (status {code})"),
            },
            Self::Local(why) | Self::PeerFailed(why) => f.write_str(why),
            Self::Stalled => f.write_str("no completion within the timeout"),
        }
    }
}
