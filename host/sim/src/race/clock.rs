//! What a thread knows to have happened, as a sparse vector clock.
//!
//! All events share one counter, so a single entry can stand for a whole warp, block or stream. That
//! keeps a clock's size near the number of blocks that have synchronised, and not of their threads.

use gin_device::arch::WARP;
use std::sync::Arc;

/// The low bits that tell apart the members of a thread, a warp, a block and a stream.
const MEMBER_BITS: [u32; 4] = [0, 6, 12, 40];
const PROCESS_SHIFT: u32 = 48;

/// A host, a thread, or a group of threads, which sorts just before its members.
///
/// A stream's launches share their agents, since whoever knows of one knows that the last had ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Actor(u64);

impl Actor {
    pub fn host(process: usize) -> Self {
        Self((process as u64) << PROCESS_SHIFT)
    }

    /// Numbers wrap, which can only hide a race.
    pub fn stream(process: usize, stream: usize) -> Self {
        Self(Self::host(process).0 | (stream as u64 % 255 + 1) << MEMBER_BITS[3])
    }

    /// A thread of this stream.
    pub fn thread(self, block: usize, thread: usize) -> Self {
        let warp = thread as u64 / u64::from(WARP);
        let lane = thread as u64 % u64::from(WARP);
        let block = block as u64 % ((1 << 28) - 1);
        Self(self.0 | (block + 1) << MEMBER_BITS[2] | (warp + 1) << MEMBER_BITS[1] | (lane + 1))
    }

    pub fn process(self) -> usize {
        (self.0 >> PROCESS_SHIFT) as usize
    }

    pub fn its_stream(self) -> Self {
        self.group(3)
    }

    /// Nothing for a host.
    pub fn block_and_thread(self) -> Option<(usize, usize)> {
        let field = |level: usize| {
            let width = MEMBER_BITS[level + 1] - MEMBER_BITS[level];
            ((self.0 >> MEMBER_BITS[level] & ((1 << width) - 1)) as usize).checked_sub(1)
        };
        Some((field(2)?, field(1)? * WARP as usize + field(0)?))
    }

    #[inline]
    pub fn group(self, level: usize) -> Self {
        Self(self.0 >> MEMBER_BITS[level] << MEMBER_BITS[level])
    }
}

/// An event, or in a clock all of an agent's events up to a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch {
    pub agent: Actor,
    pub time: u64,
}

/// Sorted by agent, with no entry that another implies.
#[derive(Clone, Default)]
pub struct VectorClock(Arc<[Epoch]>);

impl VectorClock {
    pub fn knows(&self, Epoch { agent, time }: Epoch) -> bool {
        let time_of = |group| {
            self.0.binary_search_by_key(&group, |entry| entry.agent).map_or(0, |at| self.0[at].time)
        };
        time == 0 || (0..4).rev().any(|level| time_of(agent.group(level)) >= time)
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn join(&mut self, other: &Self, mut near: [Epoch; 3]) {
        for stamp in near.iter_mut().filter(|stamp| self.knows(**stamp)) {
            stamp.time = 0;
        }
        let is_near_known = near.iter().all(|stamp| stamp.time == 0);
        if is_near_known && (self.is(other) || other.0.is_empty()) {
            return;
        }
        near.sort_unstable_by_key(|stamp| stamp.agent);
        let mut joined = merge(&self.0, &other.0);
        if !is_near_known {
            joined = merge(&joined, &near);
        }
        // Sharing lets later joins stop at the pointers.
        if *joined == *other.0 {
            self.0 = other.0.clone();
        } else if *joined != *self.0 {
            self.0 = joined.into();
        }
    }
}

const NOTHING: Epoch = Epoch { agent: Actor(0), time: 0 };

/// Leaves out what another entry implies. Most of a large job's time is spent here.
fn merge(a: &[Epoch], b: &[Epoch]) -> Vec<Epoch> {
    let mut merged = Vec::with_capacity(a.len().max(b.len()) + 8);
    // The latest entry of each level.
    let [mut thread, mut warp, mut block, mut stream] = [NOTHING; 4];
    let mut i = 0;
    let mut j = 0;
    while i < a.len() || j < b.len() {
        let takes_a = j == b.len()
            || i < a.len()
                && (a[i].agent.0 < b[j].agent.0
                    || a[i].agent.0 == b[j].agent.0 && a[i].time >= b[j].time);
        let entry = if takes_a { a[i] } else { b[j] };
        (i, j) = (i + takes_a as usize, j + !takes_a as usize);
        macro_rules! implies {
            ($group:ident, $level:literal) => {
                ($group.agent.0 ^ entry.agent.0) >> MEMBER_BITS[$level] == 0
                    && $group.time >= entry.time
            };
        }
        if entry.time == 0
            || implies!(thread, 0)
            || implies!(warp, 1)
            || implies!(block, 2)
            || implies!(stream, 3)
        {
            continue;
        }
        match entry.agent.0.trailing_zeros() {
            zeros if zeros >= MEMBER_BITS[3] => stream = entry,
            zeros if zeros >= MEMBER_BITS[2] => block = entry,
            zeros if zeros >= MEMBER_BITS[1] => warp = entry,
            _ => thread = entry,
        }
        merged.push(entry);
    }
    merged
}

/// One thread's or host's knowledge. What changes most often is kept out of the shared clock.
#[derive(Clone)]
pub struct ThreadClock {
    pub agent: Actor,
    clock: VectorClock,
    /// The times up to which it knows its own events, its warp's and its block's.
    near: [u64; 3],
}

impl ThreadClock {
    pub fn new(agent: Actor, clock: VectorClock) -> Self {
        Self { agent, clock, near: [0; 3] }
    }

    fn near(&self) -> [Epoch; 3] {
        [0, 1, 2].map(|level| Epoch { agent: self.agent.group(level), time: self.near[level] })
    }

    pub fn knows(&self, stamp: Epoch) -> bool {
        let is_near = |level: usize| {
            stamp.time <= self.near[level] && stamp.agent.group(level) == self.agent.group(level)
        };
        (0..3).any(is_near) || self.clock.knows(stamp)
    }

    /// Whether it is a later view of the same thread, as taken at an event of its own.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        self.agent == other.agent && self.near[0] > other.near[0]
    }

    /// An event of its own, at a time that is later than all others.
    pub fn act(&mut self, time: u64) -> Epoch {
        self.near[0] = time;
        Epoch { agent: self.agent, time }
    }

    pub fn acquire(&mut self, clock: &VectorClock) {
        self.clock.join(clock, [NOTHING; 3]);
    }

    pub fn acquire_view(&mut self, other: &Self) {
        other.release(&mut self.clock);
    }

    pub fn release(&self, to: &mut VectorClock) {
        to.join(&self.clock, self.near());
    }

    /// What it knows of its own rank, which is all that "earlier" needs.
    pub fn of_own_rank(&self) -> VectorClock {
        let entries = &self.clock.0;
        let process = self.agent.process();
        let [start, end] = [process, process + 1]
            .map(|bound| entries.partition_point(|entry| entry.agent.process() < bound));
        let [thread, warp, block] = self.near();
        VectorClock(merge(&entries[start..end], &[block, warp, thread]).into())
    }
}

/// What the members of a warp or block have brought to its barriers.
#[derive(Default)]
pub struct BarrierClock {
    clock: VectorClock,
    latest: u64,
    /// Clocks that are known to add nothing. Most members bring one of them.
    absorbed: [VectorClock; 2],
}

impl BarrierClock {
    pub fn arrive(&mut self, member: &ThreadClock) {
        self.latest = member.near.into_iter().fold(self.latest, u64::max);
        if !self.absorbed.iter().any(|clock| clock.is(&member.clock)) {
            self.clock.join(&member.clock, [NOTHING; 3]);
            self.absorbed = [member.clock.clone(), std::mem::take(&mut self.absorbed[0])];
        }
    }

    /// `level` is 1 for a warp and 2 for a block.
    pub fn dismiss(&self, member: &mut ThreadClock, level: usize) {
        if !member.clock.is(&self.clock) {
            member.clock = self.clock.clone();
        }
        member.near[level] = self.latest;
    }

    /// Adds all that was brought, given that every member of `group` has arrived.
    pub fn release(&self, group: Actor, to: &mut VectorClock) {
        to.join(&self.clock, [Epoch { agent: group, time: self.latest }, NOTHING, NOTHING]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Against sets of events, under random steps, barriers and messages.
    #[test]
    fn a_view_knows_exactly_the_events_that_happened_before_it() {
        let mut random = fastrand::Rng::with_seed(1);
        // Two ranks of two blocks of two warps of two threads.
        let agent =
            |at: usize| Actor::stream(at / 8, 0).thread(at / 4 % 2, at / 2 % 2 * 32 + at % 2);
        for _ in 0..50 {
            let mut views: Vec<_> =
                (0..16).map(|at| ThreadClock::new(agent(at), VectorClock::default())).collect();
            let mut known = [0u128; 16];
            let mut events = Vec::new();
            while events.len() < 128 {
                let at = random.usize(..16);
                let other = random.usize(..16);
                match random.usize(..6) {
                    level @ (1 | 2) => {
                        let members = at >> level << level..((at >> level) + 1) << level;
                        let mut gathering = BarrierClock::default();
                        for view in views[members.clone()].iter() {
                            gathering.arrive(view);
                        }
                        for view in views[members.clone()].iter_mut() {
                            gathering.dismiss(view, level);
                        }
                        let all = known[members.clone()].iter().fold(0, |all, each| all | each);
                        known[members].fill(all);
                    }
                    3 => {
                        let sender = views[other].clone();
                        views[at].acquire_view(&sender);
                        known[at] |= known[other];
                    }
                    _ => {
                        known[at] |= 1 << events.len();
                        events.push(views[at].act(events.len() as u64 + 1));
                    }
                }
                for (index, &event) in events.iter().enumerate() {
                    let expected = known[at] >> index & 1 != 0;
                    assert_eq!(views[at].knows(event), expected);
                    let is_own = event.agent.process() == at / 8;
                    assert_eq!(views[at].of_own_rank().knows(event), expected && is_own);
                }
            }
        }
    }
}
