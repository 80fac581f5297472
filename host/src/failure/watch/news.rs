//! What ranks tell each other.

use super::ballot::Objection;
use crate::failure::calls::{Call, Stall};
use gin_proxy::Failure;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum News {
    Failure(Failure),
    /// Work for rank `to` was lost, which concerns no other rank.
    Lost {
        to: usize,
        failure: Failure,
    },
    /// Its origin has not heard `neighbour` for the timeout, or hears it again.
    Link {
        neighbour: usize,
        is_heard: bool,
    },
    /// Its origin has connected to a rank that was not its neighbour.
    NewLink {
        neighbour: usize,
    },
    /// Its origin hears these ranks by no route.
    Silent(Vec<usize>),
    /// This silent rank cannot go on by itself: it has been killed, or will read that it was given up.
    Fenced {
        rank: usize,
    },
    /// A collective call on the host has failed on `rank`, which can make no other.
    Withdrawn {
        rank: usize,
    },
    /// `rank` has called `shrink`.
    Volunteer {
        rank: usize,
        round: u64,
    },
    /// Who goes on, and where they meet.
    Plan {
        round: u64,
        members: Vec<usize>,
        root: String,
    },
    /// How connecting by that plan went on `rank`.
    Vote {
        rank: usize,
        round: u64,
        objection: Option<Objection>,
    },
    /// A collective's kernel has waited for a while.
    Stall(Stall),
    /// Its origin's own call, which conflicts with another rank's stalled one.
    Call(Call),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Frame {
    Heartbeat,
    /// Links keep their order, so the highest number seen from an origin marks all repeats.
    News {
        origin: usize,
        number: u64,
        news: News,
    },
}
