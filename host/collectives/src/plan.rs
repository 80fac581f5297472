//! The steps that making any plan involves.
//!
//! Every rank of the communicator makes its plan at the same time, each for its own team. The functions
//! that are marked *collective* exchange messages among all those ranks, so every rank must call them in
//! the same order. A step that can fail on one rank goes through [`share_outcome`], so that no rank goes
//! on alone and waits for the others.

use gin_base::rank_names::name_ranks;
use gin_base::{fail, outcome};
use gin_host::{Backend, Communicator, Memory, Result, Team, UntypedWindow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt::Display;

/// Two blocks of two warps show every kind of race, and cost the CPU backend little.
const BLOCKS_ON_CPU: usize = 2;
const THREADS_ON_CPU: usize = 64;

/// Collective: the `value` of every rank of the communicator, in rank order.
fn allgather_world<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    value: T,
) -> Result<Vec<T>> {
    let ((), values) = outcome::share(Ok(()), |()| value, |bytes| comm.host_allgather(&bytes))?;
    Ok(values)
}

/// Collective: the `value` of each member of `team`, in the team's order.
pub fn allgather<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    team: &Team,
    value: T,
) -> Result<Vec<T>> {
    let mut by_rank = Vec::from_iter(allgather_world(comm, value)?.into_iter().map(Some));
    Ok(team.world_ranks().iter().filter_map(|&rank| by_rank.get_mut(rank)?.take()).collect())
}

/// Collective: whether `condition` holds on any rank of the communicator.
pub fn on_any_rank(comm: &Communicator, condition: bool) -> Result<bool> {
    Ok(allgather_world(comm, condition)?.contains(&true))
}

/// Collective: returns this rank's `outcome`, but fails on every rank if it has failed on any.
pub fn share_outcome<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    let (value, _) = outcome::share(outcome, |_| (), |bytes| comm.host_allgather(&bytes))?;
    Ok(value)
}

/// What one rank has asked for.
#[derive(Serialize, Deserialize)]
struct PlanRequest {
    kind: String,
    team: Vec<usize>,
    options: String,
}

/// Collective, and the first step of every plan. It fails on every rank unless:
///
/// - all ranks are making the same `kind` of plan, since they go through its steps together;
/// - each team's members name that same team, and give the same `options`;
/// - every rank's own check of its arguments, `checked`, has succeeded.
pub fn check_members_agree<T>(
    comm: &Communicator,
    team: &Team,
    kind: &str,
    options: impl Display,
    checked: Result<T>,
) -> Result<T> {
    let own = PlanRequest {
        kind: kind.to_owned(),
        team: team.world_ranks().to_vec(),
        options: options.to_string(),
    };
    let requests = allgather_world(comm, own)?;
    let agreed = checked.and_then(|value| {
        comm.check_team(team)?;
        compare_requests(comm.rank(), &requests)?;
        Ok(value)
    });
    share_outcome(comm, agreed)
}

/// Compares the request of rank `me` with the others. `requests` is by world rank.
fn compare_requests(me: usize, requests: &[PlanRequest]) -> Result<()> {
    let own = &requests[me];
    for (rank, theirs) in requests.iter().enumerate() {
        if theirs.kind != own.kind {
            fail!(
                Mismatch,
                "the ranks are making different plans: rank {me} {}, but rank {rank} {}",
                own.kind,
                theirs.kind
            );
        }
    }
    for &rank in &own.team {
        let theirs = &requests[rank];
        if theirs.team != own.team {
            fail!(
                Mismatch,
                "the team of rank {me} is {}, but that of rank {rank} is {}",
                name_ranks(&own.team),
                name_ranks(&theirs.team)
            );
        }
        if theirs.options != own.options {
            fail!(
                Mismatch,
                "a team's members must give the same options, but rank {me} gave {} and rank {rank} gave {}",
                own.options,
                theirs.options
            );
        }
    }
    Ok(())
}

/// The number of blocks for a launch, one for each SM: `sms`, or else this rank's share of its GPU.
pub fn blocks(comm: &Communicator, sms: Option<usize>) -> Result<usize> {
    match (sms, comm.sms()) {
        (Some(0), _) => fail!(InvalidInput, "a collective needs at least one SM"),
        (Some(sms), Some(share)) => Ok(sms.min(share)),
        (None, Some(share)) => Ok(share),
        (Some(sms), None) => Ok(sms.min(2 * BLOCKS_ON_CPU)),
        (None, None) => Ok(BLOCKS_ON_CPU),
    }
}

/// The number of threads for a block that has `on_gpu` of them on a GPU.
pub fn threads(comm: &Communicator, on_gpu: usize) -> usize {
    if comm.sms().is_some() { on_gpu } else { on_gpu.min(THREADS_ON_CPU) }
}

/// Decides which windows the members of a collective may read and write where they lie.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InPlace {
    is_on_gpu: bool,
}

impl InPlace {
    pub fn new(comm: &Communicator) -> Self {
        Self { is_on_gpu: comm.placement().backend == Backend::Cuda }
    }

    /// All ranks get the same answer. A call tells its peers with no fence that a window is ready, and so
    /// relies on the end of the previous kernel. That orders a GPU's writes to its own memory, through
    /// whose cache peers read it, but is not promised to order its writes to host memory.
    pub fn allows(self, window: &UntypedWindow) -> bool {
        window.is_mapped_by_direct_peers() && !(self.is_on_gpu && window.memory() == Memory::Host)
    }
}
