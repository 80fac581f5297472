//! What ranks tell each other about their collective calls, and the two ways in which those can disagree.

use gin_base::rank_names::name_ranks;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::fmt;

/// The name of one team's plan, which is the same on all its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PlanId {
    /// How many plans the communicator made before this one.
    pub serial: u64,
    /// The team's lowest world rank, which tells apart the teams that made their plans together.
    pub lowest_rank: usize,
}

/// One rank's call of a plan.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub rank: usize,
    pub plan: PlanId,
    /// How many calls the plan made before this one. It wraps.
    pub number: u32,
    pub description: String,
    /// The members that this rank leaves out of the call, in the order in which it masked them.
    pub masked: Vec<usize>,
}

/// A call whose kernel has waited for a while: whom it waits for, and which calls wait for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    pub call: Call,
    /// The ranks that it waits for, each with the number of the call that that rank has to begin.
    pub awaited: Vec<(usize, u32)>,
    /// The ranks that have begun this call too, and whose data it waits for.
    pub awaited_data: Vec<usize>,
    /// Whether the stalled kernel is the call's first, which may not have sent its own data yet.
    pub is_first_launch: bool,
    /// For some of this rank's plans, the first call that cannot begin until the stall has ended.
    pub blocked: Vec<(PlanId, u32)>,
    /// For its other plans, the first call that has not begun. That may yet run on another stream.
    pub not_begun: Vec<(PlanId, u32)>,
}

/// Calls of different ranks that disagree.
pub struct Mismatch<'a> {
    /// The call by which all ranks name this mismatch, whichever of them finds it.
    pub named_by: &'a Call,
    /// The ranks whose calls fail.
    pub ranks: Vec<usize>,
    /// A rank that has masked this one. It goes on undisturbed, but this rank's waits for it must end.
    pub masked_by: Option<usize>,
    pub text: String,
}

/// How sure it must be that a stall holds up a call, for the search for a cycle to count that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    /// Only [`Stall::blocked`] counts.
    Blocked,
    /// [`Stall::not_begun`] counts too. This is for a wait that is about to fail anyway.
    NotBegun,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} called {}", self.rank, self.description)?;
        if !self.masked.is_empty() {
            write!(f, " with {} masked", name_ranks(&self.masked))?;
        }
        Ok(())
    }
}

impl Call {
    /// Where the call is in the program, counted from one.
    fn place(&self) -> String {
        format!("call {} of plan {}", u64::from(self.number) + 1, self.plan.serial.wrapping_add(1))
    }

    fn has_same_place(&self, other: &Self) -> bool {
        self.plan == other.plan && self.number == other.number
    }

    /// Whether `other` takes the same place among the plan's calls, but is another call.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.has_same_place(other)
            && (self.description != other.description || self.masked != other.masked)
    }
}

impl Stall {
    /// The news that `call` no longer waits for anything or holds anything up.
    pub fn ended(call: Call) -> Self {
        Self {
            call,
            awaited: Vec::new(),
            awaited_data: Vec::new(),
            is_first_launch: false,
            blocked: Vec::new(),
            not_begun: Vec::new(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.awaited.is_empty() && self.awaited_data.is_empty()
    }

    /// The first call of `plan` that this stall holds up.
    fn first_held_up(&self, plan: PlanId, evidence: Evidence) -> Option<u32> {
        let not_begun = if evidence == Evidence::NotBegun { &self.not_begun[..] } else { &[] };
        let (_, number) = self.blocked.iter().chain(not_begun).find(|(id, _)| *id == plan)?;
        Some(*number)
    }
}

/// Looks among the `others` for a call that conflicts with this rank's `own`.
pub fn different_call<'a>(
    own: &'a Call,
    mut others: impl Iterator<Item = &'a Call>,
) -> Option<Mismatch<'a>> {
    // A rank is not disturbed by the calls of a member that it has masked.
    let other = others.find(|it| own.conflicts_with(it) && !own.masked.contains(&it.rank))?;
    let [a, b] = if own.rank < other.rank { [own, other] } else { [other, own] };
    let text = format!("the ranks made different collective calls: as {}, {a}, but {b}", a.place());
    if other.masked.contains(&own.rank) {
        let masked_by = Some(other.rank);
        return Some(Mismatch { named_by: own, ranks: vec![own.rank], masked_by, text });
    }
    Some(Mismatch { named_by: own, ranks: vec![a.rank, b.rank], masked_by: None, text })
}

/// A node of the wait-for graph: a stall, with every call that has to begin before it can end.
struct Waiter<'a> {
    stall: &'a Stall,
    /// Ranks and call numbers, as in [`Stall::awaited`].
    awaited: Vec<(usize, u32)>,
}

impl<'a> Waiter<'a> {
    /// A sender that is stalled itself holds its data back, so a wait for that data also waits for
    /// all that the sender waits for. `stalls` is by rank and plan.
    fn new(stall: &'a Stall, stalls: &BTreeMap<(usize, PlanId), &Stall>) -> Self {
        let mut awaited = stall.awaited.clone();
        for &rank in &stall.awaited_data {
            if let Some(sender) = stalls.get(&(rank, stall.call.plan))
                && sender.is_first_launch
                && sender.call.has_same_place(&stall.call)
            {
                awaited.extend(&sender.awaited);
            }
        }
        Self { stall, awaited }
    }

    /// Whether this stall cannot end before `other` has.
    fn waits_behind(&self, other: &Stall, evidence: Evidence) -> bool {
        let Some(first) = other.first_held_up(self.stall.call.plan, evidence) else { return false };
        let is_held_up = |number: u32| number.wrapping_sub(first) as i32 >= 0;
        self.awaited.iter().any(|&(rank, number)| rank == other.call.rank && is_held_up(number))
    }
}

/// Looks for the shortest cycle of stalls that leads from this rank's `own` back to it.
pub fn different_order<'a>(
    own: &'a Stall,
    others: impl Iterator<Item = &'a Stall>,
    evidence: Evidence,
) -> Option<Mismatch<'a>> {
    let mut stalls = BTreeMap::new();
    for stall in others.chain([own]) {
        stalls.insert((stall.call.rank, stall.call.plan), stall);
    }
    let own_waiter = Waiter::new(own, &stalls);
    let mut unvisited = Vec::new();
    for stall in stalls.values().filter(|stall| stall.call.rank != own.call.rank) {
        unvisited.push(Waiter::new(stall, &stalls));
    }
    // A breadth-first search, backwards: from each stall to those that wait behind it.
    let mut paths = VecDeque::from([vec![own]]);
    while let Some(path) = paths.pop_front() {
        let last = path[path.len() - 1];
        if path.len() > 1 && own_waiter.waits_behind(last, evidence) {
            return Some(describe_cycle(path));
        }
        for next in unvisited.extract_if(.., |waiter| waiter.waits_behind(last, evidence)) {
            paths.push_back([&path[..], &[next.stall]].concat());
        }
    }
    None
}

fn describe_cycle(mut cycle: Vec<&Stall>) -> Mismatch<'_> {
    cycle.sort_by_key(|stall| stall.call.rank);
    let ranks = cycle.iter().map(|stall| stall.call.rank).collect();
    let mut named_by = &cycle[0].call;
    let mut sides = Vec::new();
    for Stall { call, .. } in cycle {
        sides.push(format!("{call} as {}", call.place()));
        if call.plan < named_by.plan {
            named_by = call;
        }
    }
    let text = format!(
        "the ranks made their collective calls in different orders, and wait for each other: {}",
        sides.join(", while ")
    );
    Mismatch { named_by, ranks, masked_by: None, text }
}
