//! Epochs and sparse vector clocks, which say what happens before what.
//!
//! A textbook vector clock has an entry for every thread, which is too much for a GPU's thousands. Here
//! one counter numbers the events of all threads, so a single entry can stand for a whole warp, block or
//! stream: "everything that block 3 did up to time 70". A clock then grows with the number of blocks
//! that have synchronised, and not with the number of their threads.

use gin_device::arch::WARP;
use std::sync::Arc;

/// The sizes of group that one entry of a vector clock can stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Thread,
    Warp,
    Block,
    Stream,
}

impl Level {
    /// How many low bits of an [`Actor`] tell apart the members of a group of this size.
    #[inline(always)]
    const fn member_bits(self) -> u32 {
        match self {
            Self::Thread => 0,
            Self::Warp => 6,
            Self::Block => 12,
            Self::Stream => 40,
        }
    }
}

/// The groups that a thread synchronises with most often.
const LOCAL_LEVELS: [Level; 3] = [Level::Thread, Level::Warp, Level::Block];
const PROCESS_SHIFT: u32 = 48;

/// Whoever makes events: a host, a kernel's thread, or a warp, block or stream of threads.
///
/// From the high bits down, the number holds the process, stream, block, warp and lane. All but the
/// process count from 1, and 0 means "all of them", so a group sorts just before its members.
///
/// The launches of a stream share their actors, since whoever knows an event of one launch also knows
/// that the launch before it had ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Actor(u64);

impl Actor {
    pub fn host(process: usize) -> Self {
        Self((process as u64) << PROCESS_SHIFT)
    }

    /// The process's stream of that number. Numbers wrap after 255, which can only hide a race.
    pub fn stream(process: usize, stream: usize) -> Self {
        let stream = stream as u64 % 255 + 1;
        Self(Self::host(process).0 | stream << Level::Stream.member_bits())
    }

    /// A thread of this stream, by its block's index in the grid and its own index in the block.
    pub fn thread(self, block: usize, thread: usize) -> Self {
        let block = block as u64 % ((1 << 28) - 1) + 1;
        let warp = thread as u64 / u64::from(WARP) + 1;
        let lane = thread as u64 % u64::from(WARP) + 1;
        Self(
            self.0 | block << Level::Block.member_bits() | warp << Level::Warp.member_bits() | lane,
        )
    }

    pub fn process(self) -> usize {
        (self.0 >> PROCESS_SHIFT) as usize
    }

    /// The arguments that [`thread`](Self::thread) was given, or `None` if this is not a thread.
    pub fn block_and_thread(self) -> Option<(usize, usize)> {
        let index = |member: Level, group: Level| {
            let field = (self.0 & ((1 << group.member_bits()) - 1)) >> member.member_bits();
            (field as usize).checked_sub(1)
        };
        let block = index(Level::Block, Level::Stream)?;
        let warp = index(Level::Warp, Level::Block)?;
        let lane = index(Level::Thread, Level::Warp)?;
        Some((block, warp * WARP as usize + lane))
    }

    /// The group of that size that this actor belongs to.
    #[inline(always)]
    pub fn group(self, level: Level) -> Self {
        Self(self.0 >> level.member_bits() << level.member_bits())
    }
}

/// One event: who made it, and its number among all events.
///
/// As an entry of a vector clock, it stands for all the actor's events up to that time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch {
    pub actor: Actor,
    pub time: u64,
}

impl Epoch {
    /// Stands for no event, since times start at 1. Every clock knows it.
    const NONE: Self = Self { actor: Actor(0), time: 0 };

    /// Whether this entry, which is of a group of that size, stands for `other` too.
    #[inline(always)]
    fn implies(self, level: Level, other: Self) -> bool {
        (self.actor.0 ^ other.actor.0) >> level.member_bits() == 0 && self.time >= other.time
    }
}

/// A set of events that is closed under happens-before. Clones share their entries.
///
/// The entries are sorted by actor, and none implies another.
#[derive(Clone, Default)]
pub struct VectorClock(Arc<[Epoch]>);

impl VectorClock {
    /// Whether `event` is in the set.
    pub fn knows(&self, event: Epoch) -> bool {
        let has_entry = |level| {
            let found = self.0.binary_search_by_key(&event.actor.group(level), |entry| entry.actor);
            found.is_ok_and(|index| self.0[index].time >= event.time)
        };
        event.time == 0
            || has_entry(Level::Stream)
            || has_entry(Level::Block)
            || has_entry(Level::Warp)
            || has_entry(Level::Thread)
    }

    /// A quick test for equality, which misses equal clocks that were made apart.
    fn shares_entries_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Adds the events of `other`.
    fn join(&mut self, other: &Self) {
        self.join_with_extra(other, [Epoch::NONE; 3]);
    }

    /// Adds the events of `other`, and those that the entries in `extra` stand for.
    fn join_with_extra(&mut self, other: &Self, mut extra: [Epoch; 3]) {
        let mut extra_is_new = false;
        for entry in &mut extra {
            if self.knows(*entry) {
                entry.time = 0;
            } else {
                extra_is_new = true;
            }
        }
        if !extra_is_new && (self.shares_entries_with(other) || other.0.is_empty()) {
            return;
        }
        let mut joined = merge(&self.0, &other.0);
        if extra_is_new {
            extra.sort_unstable_by_key(|entry| entry.actor);
            joined = merge(&joined, &extra);
        }
        // Share the entries where possible, so that later joins only have to compare pointers.
        if *joined == *other.0 {
            self.0 = other.0.clone();
        } else if *joined != *self.0 {
            self.0 = joined.into();
        }
    }
}

/// Merges two sorted lists of entries, and leaves out each entry that another implies.
///
/// A large job spends most of its time here.
fn merge(a: &[Epoch], b: &[Epoch]) -> Vec<Epoch> {
    let mut merged = Vec::with_capacity(a.len().max(b.len()) + 8);
    // The last entry that was kept, of each level. A group sorts just before its members, so only these
    // can imply the next entry.
    let [mut thread, mut warp, mut block, mut stream] = [Epoch::NONE; 4];
    let mut i = 0;
    let mut j = 0;
    while i < a.len() || j < b.len() {
        // Of two entries for one actor, the later goes first, and then implies the other.
        let takes_a = j == b.len()
            || i < a.len()
                && (a[i].actor.0 < b[j].actor.0
                    || a[i].actor.0 == b[j].actor.0 && a[i].time >= b[j].time);
        let entry = if takes_a { a[i] } else { b[j] };
        i += takes_a as usize;
        j += !takes_a as usize;
        if entry.time == 0
            || thread.implies(Level::Thread, entry)
            || warp.implies(Level::Warp, entry)
            || block.implies(Level::Block, entry)
            || stream.implies(Level::Stream, entry)
        {
            continue;
        }
        match entry.actor.0.trailing_zeros() {
            zeros if zeros >= Level::Stream.member_bits() => stream = entry,
            zeros if zeros >= Level::Block.member_bits() => block = entry,
            zeros if zeros >= Level::Warp.member_bits() => warp = entry,
            _ => thread = entry,
        }
        merged.push(entry);
    }
    merged
}

/// The vector clock of one thread or host: all that happens before its next event.
///
/// The three entries that change most often are kept apart from the rest. The threads of a block can then
/// share one [`VectorClock`], and an access or a barrier allocates nothing.
#[derive(Clone)]
pub struct ThreadClock {
    pub actor: Actor,
    shared: VectorClock,
    /// By level, the times up to which it knows its own events, its warp's and its block's.
    local: [u64; 3],
}

impl ThreadClock {
    /// The clock of an actor that starts after the events in `before`.
    pub fn new(actor: Actor, before: VectorClock) -> Self {
        Self { actor, shared: before, local: [0; 3] }
    }

    #[inline(always)]
    fn local_entry(&self, level: Level) -> Epoch {
        Epoch { actor: self.actor.group(level), time: self.local[level as usize] }
    }

    /// Whether `event` happens before this thread's next event.
    pub fn knows(&self, event: Epoch) -> bool {
        let is_local = |level| self.local_entry(level).implies(level, event);
        is_local(Level::Thread)
            || is_local(Level::Warp)
            || is_local(Level::Block)
            || self.shared.knows(event)
    }

    /// Whether this is a later copy of the same thread's clock. Both were copied at events of its own.
    pub fn is_later_copy_of(&self, other: &Self) -> bool {
        let own = Level::Thread as usize;
        self.actor == other.actor && self.local[own] > other.local[own]
    }

    /// Makes an event of this thread's. `time` must be later than that of any other event so far.
    pub fn new_event(&mut self, time: u64) -> Epoch {
        self.local[Level::Thread as usize] = time;
        Epoch { actor: self.actor, time }
    }

    /// Learns the events in `released`.
    pub fn acquire(&mut self, released: &VectorClock) {
        self.shared.join(released);
    }

    /// Learns all that `other` knows.
    pub fn acquire_from(&mut self, other: &Self) {
        other.release(&mut self.shared);
    }

    /// Adds all that this thread knows to `to`, for others to acquire.
    pub fn release(&self, to: &mut VectorClock) {
        to.join_with_extra(&self.shared, LOCAL_LEVELS.map(|level| self.local_entry(level)));
    }

    /// The events of its own rank that it knows. The ordering contract calls those "earlier".
    pub fn within_own_rank(&self) -> VectorClock {
        let entries = &self.shared.0;
        let process = self.actor.process();
        let start = entries.partition_point(|entry| entry.actor.process() < process);
        let end = entries.partition_point(|entry| entry.actor.process() <= process);
        let sorted_local =
            [Level::Block, Level::Warp, Level::Thread].map(|level| self.local_entry(level));
        VectorClock(merge(&entries[start..end], &sorted_local).into())
    }
}

/// The vector clock of a warp's or a block's barrier: all that its members knew when they arrived.
#[derive(Default)]
pub struct BarrierClock {
    shared: VectorClock,
    /// The time of the latest event of any member that has arrived.
    latest: u64,
    /// The last two clocks that were joined. Most members arrive with one of them, and add nothing.
    recently_joined: [VectorClock; 2],
}

impl BarrierClock {
    pub fn arrive(&mut self, member: &ThreadClock) {
        self.latest = member.local.into_iter().fold(self.latest, u64::max);
        if !self.recently_joined.iter().any(|clock| clock.shares_entries_with(&member.shared)) {
            self.shared.join(&member.shared);
            self.recently_joined.swap(0, 1);
            self.recently_joined[0] = member.shared.clone();
        }
    }

    /// Tells `member` all that its group knew. Every member of the group, whose size is `level`, must
    /// have arrived.
    pub fn leave(&self, member: &mut ThreadClock, level: Level) {
        if !member.shared.shares_entries_with(&self.shared) {
            member.shared = self.shared.clone();
        }
        member.local[level as usize] = self.latest;
    }

    /// Adds all that the members knew to `to`, with one entry for the whole of `group`. No one may acquire
    /// `to` before every thread of `group` has arrived at a barrier that is released there.
    pub fn release(&self, group: Actor, to: &mut VectorClock) {
        let entry = Epoch { actor: group, time: self.latest };
        to.join_with_extra(&self.shared, [entry, Epoch::NONE, Epoch::NONE]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Compares clocks with plain sets of events, under random events, barriers and messages.
    #[test]
    fn a_clock_knows_exactly_the_events_that_happened_before_it() {
        let mut random = fastrand::Rng::with_seed(1);
        // Two ranks of two blocks of two warps of two threads.
        let actor =
            |at: usize| Actor::stream(at / 8, 0).thread(at / 4 % 2, at / 2 % 2 * 32 + at % 2);
        for _ in 0..50 {
            let mut clocks: Vec<_> =
                (0..16).map(|at| ThreadClock::new(actor(at), VectorClock::default())).collect();
            // By thread, a bit for each event that it knows.
            let mut known = [0u128; 16];
            let mut events = Vec::new();
            while events.len() < 128 {
                let thread = random.usize(..16);
                match random.usize(..6) {
                    choice @ (0 | 1) => {
                        let (level, size) = [(Level::Warp, 2), (Level::Block, 4)][choice];
                        let members = thread / size * size..(thread / size + 1) * size;
                        let mut barrier = BarrierClock::default();
                        let mut known_to_any = 0;
                        for member in members.clone() {
                            barrier.arrive(&clocks[member]);
                            known_to_any |= known[member];
                        }
                        for member in members {
                            barrier.leave(&mut clocks[member], level);
                            known[member] = known_to_any;
                        }
                    }
                    2 => {
                        let sender = random.usize(..16);
                        let message = clocks[sender].clone();
                        clocks[thread].acquire_from(&message);
                        known[thread] |= known[sender];
                    }
                    _ => {
                        known[thread] |= 1 << events.len();
                        events.push(clocks[thread].new_event(events.len() as u64 + 1));
                    }
                }
                for (index, &event) in events.iter().enumerate() {
                    let expected = known[thread] >> index & 1 != 0;
                    assert_eq!(clocks[thread].knows(event), expected);
                    let is_own = event.actor.process() == thread / 8;
                    assert_eq!(clocks[thread].within_own_rank().knows(event), expected && is_own);
                }
            }
        }
    }
}
