//! What a rank has heard of `shrink`, and which side of a split network may go on.

use crate::failure::gossip::{Objection, ShrinkMessage, ShrinkPlan};
use gin_proxy::{FailureKind, Health};
use std::collections::{BTreeMap, BTreeSet};

/// Whether `shrink` needs a quorum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quorum {
    /// It fails unless the survivors outnumber the ranks that are cut off.
    Required,
    /// It goes on however many ranks are cut off.
    Waived,
}

/// Who has joined `shrink`, the latest plan, and the votes on it.
#[derive(Default)]
pub struct Membership {
    /// The last round whose plan this rank took. A round that timed out without one is repeated.
    round: u64,
    /// The round that each rank has joined.
    joined: BTreeMap<usize, u64>,
    /// The ranks whose interface was down when they last joined.
    interfaces_down: BTreeSet<usize>,
    /// The first plan that arrived for the latest round.
    plan: Option<ShrinkPlan>,
    vote: ShrinkVote,
    /// The silent ranks that are known not to be going on by themselves.
    fenced: BTreeSet<usize>,
}

/// The votes of the latest round on whether its new communicator stands.
#[derive(Default)]
struct ShrinkVote {
    round: u64,
    /// The latest step in which each rank has voted.
    steps: BTreeMap<usize, usize>,
    /// The first outcome that arrived: `Ok` if the communicator stands.
    outcome: Option<Result<(), Objection>>,
}

/// The ranks on this side of a split network, and those that may be alive on the other.
pub struct Sides {
    pub present: Vec<usize>,
    pub cut_off: Vec<usize>,
}

impl Sides {
    /// Whether this side is the larger, or is as large and has the lowest rank. Each side counts all
    /// of the other as cut off, so at most one has a quorum.
    pub fn has_quorum(&self) -> bool {
        let Self { present, cut_off } = self;
        cut_off.is_empty()
            || present.len() > cut_off.len()
            || present.len() == cut_off.len() && present.first() < cut_off.first()
    }
}

impl Membership {
    pub(super) fn add_fenced(&mut self, rank: usize) {
        self.fenced.insert(rank);
    }

    pub(super) fn on_message(
        &mut self,
        origin: usize,
        message: ShrinkMessage,
        world_size: usize,
        health: &Health,
    ) {
        match message {
            ShrinkMessage::Join { round, needs_other_interface } => {
                self.joined.insert(origin, round);
                if needs_other_interface {
                    self.interfaces_down.insert(origin);
                } else {
                    self.interfaces_down.remove(&origin);
                }
                // Until there is a plan, it waits for the others and makes no other collective call.
                if !self.has_plan_for(round) {
                    health.withdraw(origin);
                }
            }
            ShrinkMessage::Plan(plan) => {
                let is_valid = plan.members.is_sorted_by(|a, b| a < b)
                    && plan.members.last().is_some_and(|&last| last < world_size);
                if is_valid && !self.has_plan_for(plan.round) {
                    self.plan = Some(plan);
                    health.readmit_all();
                }
            }
            // Other ranks may have closed a step without this rank, so it must not count here either.
            _ if health.gone(origin).is_some_and(|gone| gone.kind != FailureKind::Unreachable) => {}
            ShrinkMessage::Vote { round, step } => {
                if let Some(vote) = self.vote_of(round) {
                    vote.steps.insert(origin, step);
                }
            }
            ShrinkMessage::Outcome { round, objection } => {
                if let Some(vote) = self.vote_of(round) {
                    vote.outcome.get_or_insert(objection.map_or(Ok(()), Err));
                }
            }
        }
    }

    /// The vote of `round`, unless a later one has begun.
    fn vote_of(&mut self, round: u64) -> Option<&mut ShrinkVote> {
        if round > self.vote.round {
            self.vote = ShrinkVote { round, ..ShrinkVote::default() };
        }
        (round == self.vote.round).then_some(&mut self.vote)
    }

    fn has_plan_for(&self, round: u64) -> bool {
        self.plan.as_ref().is_some_and(|plan| plan.round >= round)
    }

    /// The round to join. One whose plan has failed while this rank was elsewhere is skipped.
    pub fn next_round(&mut self) -> u64 {
        if self.objection(self.round.saturating_add(1)).is_some() {
            self.round = self.round.saturating_add(1);
        }
        self.round.saturating_add(1)
    }

    pub fn has_joined(&self, rank: usize, round: u64) -> bool {
        self.joined.get(&rank) >= Some(&round)
    }

    /// Whether any of `members` cannot use the interface that the old communicator was set up on.
    pub fn needs_other_interface(&self, members: &[usize]) -> bool {
        members.iter().any(|member| self.interfaces_down.contains(member))
    }

    /// The plan for `round` or a later one, which this rank then follows.
    pub fn take_plan(&mut self, round: u64) -> Option<ShrinkPlan> {
        let plan = self.plan.as_ref().filter(|plan| plan.round >= round)?;
        self.round = plan.round;
        Some(plan.clone())
    }

    pub fn has_voted(&self, rank: usize, round: u64, step: usize) -> bool {
        round == self.vote.round && self.vote.steps.get(&rank) >= Some(&step)
    }

    /// How the vote of `round` has ended on some rank, if it has.
    pub fn outcome(&self, round: u64) -> Option<&Result<(), Objection>> {
        self.vote.outcome.as_ref().filter(|_| round == self.vote.round)
    }

    pub fn objection(&self, round: u64) -> Option<&Objection> {
        self.outcome(round)?.as_ref().err()
    }

    /// Sorts the ranks into sides. Those that are known to be out of the job are on neither, except
    /// that the `agreed` ranks stay on this side if they have only left.
    pub fn sides(&self, world_size: usize, health: &Health, agreed: &[usize]) -> Sides {
        let mut sides = Sides { present: Vec::new(), cut_off: Vec::new() };
        for rank in 0..world_size {
            match health.gone(rank).map(|gone| gone.kind) {
                None | Some(FailureKind::Unreachable) => sides.present.push(rank),
                Some(FailureKind::Left) if agreed.contains(&rank) => sides.present.push(rank),
                Some(FailureKind::Silent) if !self.fenced.contains(&rank) => {
                    sides.cut_off.push(rank);
                }
                Some(_) => {}
            }
        }
        sides
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of six ranks is on one side, on the other, or known to be dead.
    #[test]
    fn exactly_one_side_of_any_split_has_a_quorum() {
        for case in 1..3_usize.pow(6) {
            let side = |side| {
                Vec::from_iter((0..6).filter(|&rank| case / 3_usize.pow(rank as u32) % 3 == side))
            };
            let first = Sides { present: side(1), cut_off: side(2) };
            let second = Sides { present: side(2), cut_off: side(1) };
            assert_ne!(first.has_quorum(), second.has_quorum(), "{:?}", [side(1), side(2)]);
        }
    }
}
