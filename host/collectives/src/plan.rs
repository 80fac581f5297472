//! What making any plan involves.

use gin_host::name_ranks;
use gin_host::{Communicator, Error, ErrorKind, Result, Team};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fmt::{Debug, Display};

/// Two blocks of two warps show every kind of race, and cost the CPU backend little.
const BLOCKS_ON_CPU: usize = 2;
const THREADS_ON_CPU: usize = 64;

pub(super) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// Collective: every rank's `value`, in rank order.
fn share<T: Serialize + DeserializeOwned>(comm: &Communicator, value: &T) -> Result<Vec<T>> {
    let malformed = |why| {
        Error::new(ErrorKind::Mismatch, format_args!("the ranks are making different plans: {why}"))
    };
    let gathered = comm.host_allgather(&serde_json::to_vec(value).map_err(malformed)?)?;
    gathered.iter().map(|bytes| serde_json::from_slice(bytes).map_err(malformed)).collect()
}

/// Collective: the `value` of each member of `team`, in order.
pub(super) fn allgather<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    team: &Team,
    value: &T,
) -> Result<Vec<T>> {
    let mut all: Vec<_> = share(comm, value)?.into_iter().map(Some).collect();
    Ok(team.world_ranks().iter().filter_map(|&rank| all.get_mut(rank)?.take()).collect())
}

/// Collective: whether `condition` holds on any rank of the communicator.
pub(super) fn on_any_rank(comm: &Communicator, condition: bool) -> Result<bool> {
    Ok(share(comm, &condition)?.contains(&true))
}

/// Collective: passes on this rank's `outcome`, but fails on every rank if it has on any.
pub(super) fn share_outcome<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    let own = outcome.as_ref().err().map(|error| (error.kind(), error.to_string()));
    let all = share(comm, &own);
    let value = outcome?;
    match all?.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?))) {
        Some((rank, (kind, why))) => Err(Error::new(kind, format_args!("on rank {rank}, {why}"))),
        None => Ok(value),
    }
}

/// Collective: fails on every rank unless the members of each team name that same team and give the
/// same `options`, and every rank's own `checked` has succeeded.
pub(super) fn check_members_agree<T>(
    comm: &Communicator,
    team: &Team,
    options: impl Debug,
    checked: Result<T>,
) -> Result<T> {
    let own = (team.world_ranks().to_vec(), format!("{options:?}"));
    let members = allgather(comm, team, &own)?;
    let mismatch = |message: String| Err(Error::new(ErrorKind::Mismatch, message));
    let differing = team.world_ranks().iter().zip(members).find(|(_, theirs)| *theirs != own);
    let me = comm.rank();
    let (own_team, options) = own;
    let agreed = match differing {
        Some((rank, (theirs, _))) if theirs != own_team => mismatch(format!(
            "the team of rank {me} is {}, but that of rank {rank} is {}",
            name_ranks(&own_team),
            name_ranks(&theirs)
        )),
        Some((rank, (_, theirs))) => mismatch(format!(
            "a team's members must give the same options, but rank {me} gave {options} and rank {rank} gave {theirs}"
        )),
        None => Ok(()),
    };
    share_outcome(comm, checked.and_then(|value| comm.check_team(team).and(agreed).map(|()| value)))
}

/// The blocks of a launch, one to a multiprocessor: `sms`, or else this rank's share of the GPU.
pub(super) fn blocks(comm: &Communicator, sms: Option<usize>) -> Result<usize> {
    match (sms, comm.sms()) {
        (Some(0), _) => Err(invalid("a collective needs at least one SM")),
        (sms, Some(share)) => Ok(sms.map_or(share, |sms| sms.min(share))),
        (sms, None) => Ok(sms.map_or(BLOCKS_ON_CPU, |sms| sms.min(2 * BLOCKS_ON_CPU))),
    }
}

/// The threads of a block that has `on_gpu` of them on a GPU.
pub(super) fn threads(comm: &Communicator, on_gpu: usize) -> usize {
    comm.sms().map_or(on_gpu.min(THREADS_ON_CPU), |_| on_gpu)
}
