//! Reading signals and waiting for them.

use super::count::{WaitGoal, acquired, note_take};
use super::signal::Signal;
use crate::abi::{Baseline, peer_state, reached};
use crate::arch::{Scope, Word, atomic64};
use crate::call::{Argument, Call, CallSite};
use crate::fault::Fault;
use crate::gin::Gin;
use crate::group::Group;
use crate::memory::Window;
use crate::observe::{self, Count, KernelEvent};
use crate::spin::WaitStatus;
use crate::team::Team;

impl Gin {
    /// The sum of what all senders have added to this rank's `signal` since its last reset. The puts
    /// that came before those updates are visible to the calling thread.
    ///
    /// It fails after an abort or another thread's fault, so that a loop around it ends.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn read_signal(self, signal: Signal) -> Result<u64, Fault> {
        let site = Call::ReadSignal.here();
        self.check_signal(site, signal)?;
        self.check_alive(site)?;
        let seen = self.baseline(signal, self.world_size()).since_reset(self.total(signal));
        note_read(site, signal, None);
        Ok(acquired(seen))
    }

    /// As [`read_signal`](Self::read_signal), for what `sender` alone has added.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn read_signal_from(self, sender: usize, signal: Signal) -> Result<u64, Fault> {
        let site = Call::ReadSignal.here();
        self.check_rank(site, sender)?;
        self.check_signal(site, signal)?;
        self.check_alive(site)?;
        let seen = self.baseline(signal, sender).since_reset(self.sent_by(signal, sender));
        note_read(site, signal, Some(sender));
        Ok(acquired(seen))
    }

    /// Makes this rank's `signal` read as zero, with nothing consumed. An update that arrives
    /// meanwhile may or may not be counted, so senders should be known to be quiet.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn reset_signal(self, group: impl Group, signal: Signal) -> Result<(), Fault> {
        let site = Call::Reset.here();
        self.check_signal(site, signal)?;
        self.by_leader(
            group,
            site,
            |call| call.with(Argument::Signal, signal.index() as u64),
            #[inline(always)]
            || {
                observe::note(|| KernelEvent::Resets { signal: signal.index(), at: site.line() });
                let mut total = 0u64;
                for sender in self.ranks() {
                    let count = self.sent_by(signal, sender);
                    self.baseline(signal, sender).reset(count);
                    total = total.wrapping_add(count);
                }
                self.baseline(signal, self.world_size()).reset(total);
                Ok(())
            },
        )
    }

    /// Waits until the sum over all senders reaches `total`.
    ///
    /// In a sum, a fast peer's next round can stand in for a slow peer's current one. Kernels that
    /// run in rounds should wait for each sender. Any rank's failure ends a wait for a sum, until the
    /// host has reported that failure.
    #[inline(always)]
    #[track_caller]
    pub fn wait_total(self, group: impl Group, signal: Signal, total: u64) -> Result<(), Fault> {
        self.wait_for_sum(group, Call::Wait.here(), signal, WaitGoal::Reach(total))
    }

    /// An incremental wait: waits until the sum over all senders is `count` more than such waits
    /// have consumed so far, and consumes that. The waits for single senders consume their counts
    /// separately.
    #[inline(always)]
    #[track_caller]
    pub fn wait_more(self, group: impl Group, signal: Signal, count: u64) -> Result<(), Fault> {
        self.wait_for_sum(group, Call::Wait.here(), signal, WaitGoal::More(count))
    }

    /// Waits until `sender` has added `count` in all.
    #[inline(always)]
    #[track_caller]
    pub fn wait_from(
        self,
        group: impl Group,
        sender: usize,
        signal: Signal,
        count: u64,
    ) -> Result<(), Fault> {
        self.wait_for_sender(group, Call::Wait.here(), sender, signal, WaitGoal::Reach(count))
    }

    /// An incremental wait: waits until `sender` has added `count` more than such waits have
    /// consumed so far, and consumes that.
    ///
    /// The consumed count stays on the device, so the kernel can be launched again or replayed as
    /// it is. One group at a time may wait this way for a signal and sender. A failed wait consumes
    /// nothing.
    #[inline(always)]
    #[track_caller]
    pub fn wait_more_from(
        self,
        group: impl Group,
        sender: usize,
        signal: Signal,
        count: u64,
    ) -> Result<(), Fault> {
        self.wait_for_sender(group, Call::Wait.here(), sender, signal, WaitGoal::More(count))
    }

    /// [`wait_more_from`](Self::wait_more_from) for one more.
    #[inline(always)]
    #[track_caller]
    pub fn wait_next_from(
        self,
        group: impl Group,
        sender: usize,
        signal: Signal,
    ) -> Result<(), Fault> {
        self.wait_more_from(group, sender, signal, 1)
    }

    /// [`wait_next_from`](Self::wait_next_from) for every rank, this one included.
    #[inline(always)]
    #[track_caller]
    pub fn wait_next_from_each(self, group: impl Group, signal: Signal) -> Result<(), Fault> {
        self.wait_next_from_team(group, self.world(), signal)
    }

    /// [`wait_next_from`](Self::wait_next_from) for every member of `team`, this rank included. The
    /// members of the group watch different senders at the same time.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn wait_next_from_team(
        self,
        group: impl Group,
        team: Team,
        signal: Signal,
    ) -> Result<(), Fault> {
        let site = Call::Wait.here();
        self.check_signal(site, signal)?;
        let present = group.enter(site, |call| {
            team.list_arguments(call).with(Argument::Signal, signal.index() as u64)
        })?;
        let members = present.share(group, team.size());
        let next = |sender| self.baseline(signal, sender).target(WaitGoal::More(1));
        // The failure of any sender that is still missing ends every member's wait, since the other
        // senders may be waiting for that rank too.
        let find_failure = |check: WaitStatus| {
            let missing = |&rank: &usize| !reached(self.sent_by(signal, rank), next(rank));
            if !check.peer_failed {
                return None;
            }
            let failed =
                team.world_ranks().find(|rank| self.peer_state(*rank) != 0 && missing(rank))?;
            self.sender_failure(site, check, failed)
        };
        let mut arrived = Ok(());
        for sender in members.clone().map(|member| team.at(member)) {
            note_take(site, signal.index(), Some(sender));
            let zero = self.baseline(signal, sender).zero.load(Scope::Device);
            let goal = [signal.index() as u64, next(sender), zero];
            let read = || self.sent_by(signal, sender);
            arrived = self.await_count(site, Some(sender), goal, None, read, find_failure);
            if arrived.is_err() {
                break;
            }
        }
        self.share_outcome_after_waits(group, present, site, arrived)?;
        for sender in members.map(|member| team.at(member)) {
            self.baseline(signal, sender).taken.store(next(sender), Scope::Device);
        }
        group.share_outcome(site, Ok(())) // Any member may be the next to wait.
    }

    /// Waits until element `index` of this rank's `words` has reached `count`, through the updates
    /// that `sender` makes with [`Window::signal`].
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn wait_word(
        self,
        group: impl Group,
        sender: usize,
        words: Window<u64>,
        index: usize,
        count: u64,
    ) -> Result<(), Fault> {
        let site = Call::WaitWord.here();
        self.check_rank(site, sender)?;
        let word = words.part(site, index, 1)?.as_ptr();
        // SAFETY: an aligned element inside the window.
        let read = || unsafe { atomic64::load(word, Scope::System) };
        let find_failure = |check| self.sender_failure(site, check, sender);
        self.by_leader(
            group,
            site,
            |call| {
                call.with(Argument::Sender, sender as u64)
                    .with(Argument::Word, word as u64)
                    .with(Argument::Count, count)
            },
            #[inline(always)]
            || {
                let goal = [index as u64, count, 0];
                self.await_count(site, Some(sender), goal, None, read, find_failure)?;
                observe::note(|| KernelEvent::Saw {
                    count: Count::Word(word as u64),
                    target: Some(count),
                    at: site.line(),
                });
                Ok(())
            },
        )
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn wait_for_sum(
        self,
        group: impl Group,
        site: CallSite,
        signal: Signal,
        goal: WaitGoal,
    ) -> Result<(), Fault> {
        self.check_signal(site, signal)?;
        let count = goal.count();
        let goal = (signal.index(), self.baseline(signal, self.world_size()), goal);
        let find_failure = |check: WaitStatus| {
            if !check.peer_failed {
                return None;
            }
            let failed = self
                .ranks()
                .find(|&rank| self.peer_state(rank) & peer_state::UNACKNOWLEDGED != 0)?;
            self.sender_failure(site, check, failed)
        };
        self.by_leader(
            group,
            site,
            |call| call.with(Argument::Signal, signal.index() as u64).with(Argument::Count, count),
            #[inline(always)]
            || self.await_goal(site, None, goal, None, || self.total(signal), find_failure),
        )
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn wait_for_sender(
        self,
        group: impl Group,
        site: CallSite,
        sender: usize,
        signal: Signal,
        goal: WaitGoal,
    ) -> Result<(), Fault> {
        self.check_rank(site, sender)?;
        self.check_signal(site, signal)?;
        self.by_leader(
            group,
            site,
            |call| {
                call.with(Argument::Sender, sender as u64)
                    .with(Argument::Signal, signal.index() as u64)
                    .with(Argument::Count, goal.count())
            },
            #[inline(always)]
            || self.await_sender(site, sender, signal, goal),
        )
    }

    /// The calling thread's wait for one sender. The signal and the sender must be in range.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn await_sender(
        &self,
        site: CallSite,
        sender: usize,
        signal: Signal,
        goal: WaitGoal,
    ) -> Result<(), Fault> {
        let goal = (signal.index(), self.baseline(signal, sender), goal);
        let is_direct = self.reaches(sender);
        let read = || self.sent_on_path(signal, sender, is_direct);
        let find_failure = |check| self.sender_failure(site, check, sender);
        // The tight loop on one word does not serve the inbox, so it is skipped if the update may
        // come that way.
        let is_quick = is_direct || self.view.uses_inbox == 0;
        let word = self.only_word(signal, sender, is_direct).filter(|_| is_quick);
        self.await_goal(site, Some(sender), goal, word, read, find_failure)
    }

    /// The word that holds all that `sender` has added, if there is just one.
    #[inline(always)]
    fn only_word(&self, signal: Signal, sender: usize, is_direct: bool) -> Option<&Word> {
        let view = &self.view;
        let cell = self.view.layout.cell(signal.index(), sender);
        // SAFETY: the tables hold every checked signal and sender, and a pair is two words.
        unsafe {
            let word = if is_direct {
                view.direct_signals.add(cell)
            } else {
                view.signals.add(cell).cast()
            };
            (is_direct || view.layout.words == 1).then(|| &*word)
        }
    }

    /// All that `sender` has ever added to `signal`. Both must be in range.
    #[inline(always)]
    fn sent_by(&self, signal: Signal, sender: usize) -> u64 {
        self.sent_on_path(signal, sender, self.reaches(sender))
    }

    #[inline(always)]
    fn sent_on_path(&self, signal: Signal, sender: usize, is_direct: bool) -> u64 {
        let view = &self.view;
        let cell = self.view.layout.cell(signal.index(), sender);
        if is_direct {
            // SAFETY: the table holds every checked signal and sender.
            return unsafe { &*view.direct_signals.add(cell) }.load(Scope::System);
        }
        let pairs = view.layout.pairs_per_cell();
        (cell * pairs..(cell + 1) * pairs).fold(0, |sum: u64, pair| {
            // SAFETY: the table holds every checked signal and sender.
            let [first, second] = unsafe { &*view.signals.add(pair) }.load();
            sum.wrapping_add(first).wrapping_add(second)
        })
    }

    /// All that all senders have ever added to `signal`.
    #[inline(always)]
    fn total(&self, signal: Signal) -> u64 {
        self.ranks().fold(0, |sum: u64, sender| sum.wrapping_add(self.sent_by(signal, sender)))
    }

    /// The baseline of `sender`'s count, or of the sum if `sender` is the world size. Both indices
    /// must be in range.
    #[inline(always)]
    fn baseline(&self, signal: Signal, sender: usize) -> &Baseline {
        // SAFETY: the table holds every checked signal and sender.
        unsafe { &*self.view.baselines.add(self.view.layout.baseline(signal.index(), sender)) }
    }
}

#[inline(always)]
fn note_read(site: CallSite, signal: Signal, sender: Option<usize>) {
    let count = Count::Signal { index: signal.index(), sender };
    observe::note(|| KernelEvent::Saw { count, target: None, at: site.line() });
}
