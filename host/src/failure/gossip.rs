//! The messages that ranks broadcast about failures, and the trait of what carries them.

use super::calls::{Call, Stall};
use gin_base::ErrorKind;
use gin_proxy::Failure;
use serde::{Deserialize, Serialize};

/// Carries a rank's gossip to all other ranks: a thread of the failure detector, or the simulator.
///
/// It gets that gossip from `FailureHandler::poll`, and gives what arrives to
/// `FailureHandler::on_gossip`. The messages of one origin must stay in order.
pub trait GossipChannel: Send + Sync {
    /// Returns once the handler has been given what has arrived, and has been polled.
    fn flush(&self);

    /// Flushes, sends the handler's goodbye, and stops. It is called once.
    fn close(&self);
}

/// A message from one rank, its *origin*, to all the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Gossip {
    /// A rank has failed or left. That may be the origin itself.
    Failure(Failure),
    /// The origin's transfers to rank `to` were lost. Only that rank acts on it.
    TransferLost {
        /// The rank that they were for.
        to: usize,
        /// What that rank records of the origin.
        failure: Failure,
    },
    /// The state of the origin's link to `neighbour` has changed.
    Link {
        /// The rank at the other end.
        neighbour: usize,
        /// The new state.
        state: LinkState,
    },
    /// No chain of working links leads from the origin to these ranks.
    Silent(Vec<usize>),
    /// This silent rank cannot go on by itself: it was killed, or will read that it was declared failed.
    Fenced {
        /// The silent rank.
        rank: usize,
    },
    /// A collective call on the host has failed on the origin, which can make no other.
    Withdrawn,
    /// A step of `shrink`.
    Shrink(ShrinkMessage),
    /// A collective's kernel on the origin has waited for a while.
    Stall(Stall),
    /// The origin's own collective call, which conflicts with another rank's stalled one.
    Call(Call),
}

/// The state of the failure detector's link between two ranks, as one of them sees it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum LinkState {
    /// The link was made after set-up.
    Opened,
    /// Such a link has ended before the other rank had noticed it.
    Closed,
    /// The other rank has been silent for too long.
    Silent,
    /// The other rank is heard again.
    Heard,
}

/// The messages of `shrink`, in the order in which they are sent. Each attempt is a new *round*.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ShrinkMessage {
    /// The origin has called `shrink`. It `needs_other_interface` if the one that the old communicator
    /// was set up on is down.
    Join { round: u64, needs_other_interface: bool },
    /// From the lowest survivor, once all have joined.
    Plan(ShrinkPlan),
    /// The origin has connected the new communicator, and has heard of no objection by this step of
    /// the vote.
    Vote { round: u64, step: usize },
    /// The origin keeps the new communicator, unless there is an objection. This is its last word.
    Outcome { round: u64, objection: Option<Objection> },
}

/// Who is in the communicator that `shrink` makes, and where they meet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShrinkPlan {
    /// The attempt that it belongs to.
    pub round: u64,
    /// The survivors' old ranks, in ascending order.
    pub members: Vec<usize>,
    /// Where the first member listens.
    pub root: String,
    /// Whether all members avoid the interface of the old communicator, since it is down on one.
    pub uses_other_interface: bool,
}

/// The error that kept a survivor from connecting the new communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Objection {
    pub rank: usize,
    pub kind: ErrorKind,
    pub message: String,
}
