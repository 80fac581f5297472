//! Barriers among ranks.

use super::count::WaitGoal;
use super::operation::Operation;
use super::signal::Signal;
use crate::arch::{self, Scope};
use crate::call::{Argument, Call, CallSite};
use crate::fault::Fault;
use crate::gin::Gin;
use crate::group::{Group, Stride};
use crate::observe;
use crate::team::Team;

/// The radix of the dissemination barrier: each round multiplies the ranks that a member has heard
/// from by this. A node of eight takes one round.
const RADIX: usize = 8;

impl Gin {
    /// Waits for the group that makes this call on each member of `team`. Afterwards, every put that
    /// a member made before it on this context is visible at its target.
    ///
    /// It is a [`quiet`](Self::quiet) and then a [`sync_team`](Self::sync_team).
    #[inline(always)]
    #[track_caller]
    pub fn barrier(self, group: impl Group, team: Team, signal: Signal) -> Result<(), Fault> {
        // For direct puts the first round's fence is enough. The simulator's checker needs to see
        // the quiet.
        if !self.all_direct() || observe::is_on() {
            self.quiet(group)?;
        }
        self.sync_team(group, team, signal)
    }

    /// Waits for the group that makes this call on each member of `team`, in log8 of its size rounds.
    /// It promises nothing about puts.
    ///
    /// It takes updates from `signal`, which must serve only barriers. Those that are under way at the
    /// same time, such as one for each block, need different signals. One after another may use the
    /// same, even on different teams. After a failed barrier, every member must reset its signal.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn sync_team(self, group: impl Group, team: Team, signal: Signal) -> Result<(), Fault> {
        let site = Call::Barrier.here();
        let gin = self.blocking();
        let size = team.size();
        gin.check_signal(site, signal)?;
        let present = group.enter(site, |call| {
            team.list_arguments(call)
                .with(Argument::Signal, signal.index() as u64)
                .with(Argument::Context, gin.context.into())
        })?;
        let mut distance = 1;
        while distance < size {
            let steps = ((size - 1) as u32 / distance as u32).min(RADIX as u32 - 1) as usize;
            let outcome =
                gin.barrier_round(site, team, signal, distance, present.share(group, steps));
            gin.share_outcome_after_waits(group, present, site, outcome)?;
            distance *= RADIX;
        }
        Ok(())
    }

    /// The calling thread's part of one round. For each of its `steps`, it signals the member that is
    /// `(step + 1) * distance` places ahead, and then waits for the one as far behind.
    ///
    /// As a closure this was not inlined for a GPU, and read the whole `Gin` from the stack.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn barrier_round(
        &self,
        site: CallSite,
        team: Team,
        signal: Signal,
        distance: usize,
        steps: Stride,
    ) -> Result<(), Fault> {
        let rank = team.rank();
        let size = team.size();
        let member_at = |place: usize| team.at(if place < size { place } else { place - size });
        if steps.clone().next().is_some() {
            // Partner: the acquire fence that ends each peer's wait.
            arch::fence_release(Scope::System);
        }
        for step in steps.clone() {
            let peer = member_at(rank + (step + 1) * distance);
            self.note_issue(site, &Operation::signal(peer, signal.weak()));
            self.send_update(site, peer, signal.into(), false, true)?;
        }
        for step in steps {
            let sender = member_at(rank + size - (step + 1) * distance);
            self.await_sender(site, sender, signal, WaitGoal::More(1))?;
        }
        Ok(())
    }
}
