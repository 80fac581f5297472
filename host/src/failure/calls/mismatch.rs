//! What ranks say of their calls, and the two ways in which those can disagree.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::fmt;

/// Names one team's plan on all its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PlanId {
    /// How many plans the communicator made before this one.
    pub serial: u64,
    /// Tells apart the teams that made their plans together.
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
}

/// A call whose kernel has waited for a while.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    pub call: Call,
    /// The ranks that it waits for, each with the number of the call that that rank has to begin.
    pub awaited: Vec<(usize, u32)>,
    /// For some of this rank's plans, the first call that cannot begin until the stall is over.
    pub blocked: Vec<(PlanId, u32)>,
}

/// Calls that disagree.
pub struct Mismatch<'a> {
    /// The call that all ranks name this mismatch by, whichever of them finds it.
    pub first: &'a Call,
    /// The ranks that made them.
    pub ranks: Vec<usize>,
    pub text: String,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} called {}", self.rank, self.description)
    }
}

impl Call {
    /// Where the call is in the program, counted from one.
    fn place(&self) -> String {
        format!("call {} of plan {}", u64::from(self.number) + 1, self.plan.serial.wrapping_add(1))
    }

    /// Whether `other` takes the same place among the plan's calls, but is another call.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.plan, self.number) == (other.plan, other.number)
            && self.description != other.description
    }
}

impl Stall {
    /// The same call, which no longer waits for anything or holds anything up.
    pub fn ended(self) -> Self {
        Self { call: self.call, awaited: Vec::new(), blocked: Vec::new() }
    }

    /// Whether this stall cannot end before `other` has.
    fn waits_behind(&self, other: &Self) -> bool {
        let blocked = other.blocked.iter().find(|(plan, _)| *plan == self.call.plan);
        blocked.is_some_and(|&(_, first_blocked)| {
            let is_blocked = |number: u32| number.wrapping_sub(first_blocked) as i32 >= 0;
            self.awaited.iter().any(|&(rank, number)| rank == other.call.rank && is_blocked(number))
        })
    }
}

/// Looks among `others` for a call that conflicts with this rank's `own`.
pub fn different_call<'a>(
    own: &'a Call,
    mut others: impl Iterator<Item = &'a Call>,
) -> Option<Mismatch<'a>> {
    let other = others.find(|other| own.conflicts_with(other))?;
    let [a, b] = if own.rank < other.rank { [own, other] } else { [other, own] };
    let text = format!("the ranks made different collective calls: as {}, {a}, but {b}", a.place());
    Some(Mismatch { first: own, ranks: vec![a.rank, b.rank], text })
}

/// Looks for the shortest cycle of stalls that leads from this rank's `own` back to it.
pub fn different_order<'a>(own: &'a Stall, others: &[&'a Stall]) -> Option<Mismatch<'a>> {
    // A breadth-first search, backwards: from each stall to those that wait behind it.
    let mut paths = VecDeque::from([vec![own]]);
    let mut unvisited = BTreeMap::from_iter(others.iter().copied().enumerate());
    while let Some(path) = paths.pop_front() {
        let last = path[path.len() - 1];
        if path.len() > 1 && own.waits_behind(last) {
            return Some(describe_cycle(path));
        }
        unvisited.retain(|_, &mut stall| {
            let is_next = stall.waits_behind(last);
            if is_next {
                paths.push_back([&path[..], &[stall]].concat());
            }
            !is_next
        });
    }
    None
}

fn describe_cycle(mut cycle: Vec<&Stall>) -> Mismatch<'_> {
    cycle.sort_by_key(|stall| stall.call.rank);
    let ranks = cycle.iter().map(|stall| stall.call.rank).collect();
    let mut first = &cycle[0].call;
    let mut sides = Vec::new();
    for Stall { call, .. } in cycle {
        sides.push(format!("{call} as {}", call.place()));
        if call.plan < first.plan {
            first = call;
        }
    }
    let text = format!(
        "the ranks made their collective calls in different orders, and wait for each other: {}",
        sides.join(", while ")
    );
    Mismatch { first, ranks, text }
}
