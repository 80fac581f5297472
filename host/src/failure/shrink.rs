//! The protocol by which the survivors of a failure make a new communicator.
//!
//! 1. Each survivor announces that it has joined.
//! 2. Once all have, the lowest announces a plan: who the members are, and where they meet.
//! 3. The members connect a new communicator.
//! 4. They vote on whether that worked, so that all keep it or none does.
//!
//! If a member fails on the way, the others start a new round without it.

use super::gossip::{Gossip, Objection, ShrinkMessage, ShrinkPlan};
use super::handler::{FailureHandler, Quorum};
use crate::monitor::Monitor;
use gin_base::error::{Error, ErrorKind, Result, aborted, fail};
use gin_base::rank_names::name_ranks;
use gin_proxy::{Failure, FailureKind};
use std::time::{Duration, Instant};

/// How long a failed round waits to hear that a member has died. The new communicator's set-up can
/// fail of a death before the old one's failure detector has noticed it.
const EXPLANATION_DELAY: Duration = Duration::from_secs(1);
/// How long the gossip may take that a silent rank has been fenced.
const FENCING_DELAY: Duration = Duration::from_secs(2);

/// The I/O that [`shrink`] needs: real sockets and sleeps, or the simulator's.
pub trait ShrinkEnvironment {
    /// What the survivors connect.
    type Communicator;

    /// Sleeps until gossip may have arrived, and for `limit` at most. If `awaited` is not empty,
    /// `shrink` times out unless those ranks speak by then.
    fn wait(&mut self, limit: Duration, awaited: &[usize]) -> Result<()>;

    /// Whether the network interface on which the old communicator was set up is down on this host.
    fn is_interface_down(&self) -> bool {
        false
    }

    /// On the plan's first member: opens the place at which the members meet, and returns its
    /// address, which becomes the plan's root.
    fn listen(&mut self, plan: &ShrinkPlan) -> Result<String>;

    /// Collective among the plan's members: connects the new communicator, with this one as `rank`.
    /// It must fail soon after [`FailureHandler::shrink_obstacle`] has found one.
    fn connect(&mut self, plan: &ShrinkPlan, rank: usize) -> Result<Self::Communicator>;
}

/// Collective among the ranks that have not failed or left. Returns their new communicator.
/// Each step may take `timeout`.
pub fn shrink<E: ShrinkEnvironment>(
    handler: &FailureHandler,
    environment: &mut E,
    quorum: Quorum,
    timeout: Duration,
) -> Result<E::Communicator> {
    let monitor = Monitor(handler.health().clone());
    let mut call = Shrink { handler, environment, monitor, quorum, timeout };
    handler.report_giving_up();
    // Each round but the last has lost a rank, so their number is bounded.
    loop {
        let present_before = handler.present_ranks();
        let plan = call.agree_on_plan()?;
        let old_rank = handler.rank();
        let Some(rank) = plan.members.iter().position(|&member| member == old_rank) else {
            fail!(
                PeerFailed,
                "the other ranks have given rank {old_rank} up, and go on without it"
            );
        };
        let connected = call.environment.connect(&plan, rank);
        let error = match call.vote(&plan, connected) {
            Ok(communicator) => {
                // The network may have split since the plan was made. Members that were quicker than
                // this one may have dropped the old communicator already, and still count.
                call.await_quorum(&plan.members)?;
                return Ok(communicator);
            }
            Err(error) => error,
        };
        let deadline = call.now() + EXPLANATION_DELAY;
        loop {
            call.monitor.check_alive()?;
            if handler.present_ranks() != present_before || call.has_lost_a_member(&plan) {
                break;
            }
            let left = deadline.duration_since(call.now());
            if left.is_zero() {
                return Err(error);
            }
            call.environment.wait(left, &[])?;
        }
    }
}

impl FailureHandler {
    /// Why connecting by `plan` cannot succeed, if that is known. The failure has the rank's new number.
    ///
    /// Until the new communicator has a failure detector, only the old one's can tell a dead rank
    /// from a late one.
    pub fn shrink_obstacle(&self, plan: &ShrinkPlan) -> Option<Failure> {
        let objection = self.membership().objection(plan.round).cloned();
        for (new_rank, &member) in plan.members.iter().enumerate() {
            let text = match (self.departure(member), &objection) {
                (Some(departure), _) => departure.to_string(),
                (None, Some(objection)) if objection.rank == member => objection.message.clone(),
                (None, _) => continue,
            };
            return Some(Failure::of(new_rank, FailureKind::Aborted, text));
        }
        None
    }
}

/// One rank's call of [`shrink`].
struct Shrink<'a, E> {
    handler: &'a FailureHandler,
    environment: &'a mut E,
    monitor: Monitor,
    quorum: Quorum,
    timeout: Duration,
}

impl<E: ShrinkEnvironment> Shrink<'_, E> {
    fn now(&self) -> Instant {
        self.handler.health().now()
    }

    fn announce(&self, message: ShrinkMessage) {
        self.handler.announce(Gossip::Shrink(message));
    }

    fn has_lost_a_member(&self, plan: &ShrinkPlan) -> bool {
        plan.members.iter().any(|&member| self.handler.departure(member).is_some())
    }

    /// Sleeps briefly, or fails if the deadline for the `awaited` ranks has passed.
    fn wait_for(&mut self, awaited: &[usize], deadline: Instant) -> Result<()> {
        self.monitor.check_alive()?;
        let now = self.now();
        if now >= deadline {
            let message = format!("gave up after {:?} (GIN_TIMEOUT)", self.timeout);
            return Err(Error::new(ErrorKind::Timeout, message).awaiting(awaited.to_vec()));
        }
        self.environment.wait(deadline - now, awaited)
    }

    /// Steps 1 and 2.
    fn agree_on_plan(&mut self) -> Result<ShrinkPlan> {
        let deadline = self.now() + self.timeout;
        let round = self.handler.membership().next_round();
        let needs_other_interface = self.environment.is_interface_down();
        self.announce(ShrinkMessage::Join { round, needs_other_interface });
        let mut has_planned = false;
        loop {
            let members = self.await_quorum(&[])?;
            let mut awaited = members.clone();
            {
                let mut membership = self.handler.membership();
                if let Some(plan) = membership.take_plan(round) {
                    return Ok(plan);
                }
                awaited.retain(|&rank| !membership.has_joined(rank, round));
            }
            if awaited.is_empty() {
                if members.first() == Some(&self.handler.rank()) && !has_planned {
                    has_planned = true;
                    self.announce_plan(round, members)?;
                    continue;
                }
                awaited.extend(members.first());
            }
            self.wait_for(&awaited, deadline).map_err(|error| {
                error.during(format_args!("waiting for {} to shrink", name_ranks(&awaited)))
            })?;
        }
    }

    fn announce_plan(&mut self, round: u64, members: Vec<usize>) -> Result<()> {
        let uses_other_interface = self.handler.membership().needs_other_interface(&members);
        let mut plan = ShrinkPlan { round, members, root: String::new(), uses_other_interface };
        plan.root = self.environment.listen(&plan)?;
        self.announce(ShrinkMessage::Plan(plan));
        Ok(())
    }

    /// Step 4. It has the same outcome on all members that do not fail.
    fn vote<T>(&mut self, plan: &ShrinkPlan, connected: Result<T>) -> Result<T> {
        let round = plan.round;
        let voted =
            connected.and_then(|communicator| Ok((communicator, self.collect_votes(plan)?)));
        let (objection, outcome) = match voted {
            Ok((communicator, Ok(()))) => (None, Ok(communicator)),
            Ok((_, Err(objection))) => {
                let message = format!("rank {} failed: {}", objection.rank, objection.message);
                let error = Error::new(objection.kind, message);
                (Some(objection), Err(error))
            }
            Err(error) => {
                let rank = self.handler.rank();
                let objection = Objection { rank, kind: error.kind(), message: error.to_string() };
                (Some(objection), Err(error))
            }
        };
        // Every rank repeats the outcome, since the one that it came from may have died half way.
        self.announce(ShrinkMessage::Outcome { round, objection });
        outcome
    }

    /// Votes for the new communicator, and waits for the outcome.
    ///
    /// This is flooding consensus. A member that dies before it has voted may have sent an objection
    /// to only some ranks, which then repeat it in place of their next vote. So the vote goes on in
    /// steps, until one in which no member has gone missing. Without failures that is the first.
    fn collect_votes(&mut self, plan: &ShrinkPlan) -> Result<Result<(), Objection>> {
        let round = plan.round;
        let deadline = self.now() + self.timeout;
        let mut step = 0;
        let mut expected_votes = plan.members.len();
        self.announce(ShrinkMessage::Vote { round, step });
        loop {
            // Departures are read first, so that the last words of a rank that has gone are seen.
            let mut awaited = plan.members.clone();
            awaited.retain(|&member| self.handler.departure(member).is_none());
            let votes = {
                let membership = self.handler.membership();
                if let Some(outcome) = membership.outcome(round) {
                    return Ok(outcome.clone());
                }
                let has_voted = |member: &&usize| membership.has_voted(**member, round, step);
                awaited.retain(|member| !has_voted(&member));
                plan.members.iter().filter(has_voted).count()
            };
            if !awaited.is_empty() {
                self.wait_for(&awaited, deadline).map_err(|error| {
                    error.during(format_args!("waiting for {}", name_ranks(&awaited)))
                })?;
            } else if votes >= expected_votes {
                return Ok(Ok(()));
            } else {
                step += 1;
                expected_votes = votes;
                self.announce(ShrinkMessage::Vote { round, step });
            }
        }
    }

    /// The ranks that are present, with those of `agreed` that have left, once they have a quorum.
    fn await_quorum(&mut self, agreed: &[usize]) -> Result<Vec<usize>> {
        let deadline = self.now() + FENCING_DELAY;
        loop {
            let sides = self.handler.sides(agreed);
            if self.quorum == Quorum::Waived || sides.has_quorum() {
                return Ok(sides.present);
            }
            if self.handler.health().aborted() {
                return Err(aborted());
            }
            let left = deadline.duration_since(self.now());
            if left.is_zero() {
                let message = format!(
                    "{} cannot be reached and may be going on, so there is no quorum for {}; \
                     `shrink_without_quorum` goes on all the same",
                    name_ranks(&sides.cut_off),
                    name_ranks(&sides.present)
                );
                return Err(Error::new(ErrorKind::PeerFailed, message).blaming(sides.cut_off[0]));
            }
            self.environment.wait(left, &[])?;
        }
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
