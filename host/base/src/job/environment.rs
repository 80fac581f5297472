//! Reading a job from the `GIN_*` variables and those of the launcher. Ours override the launcher's.

use super::launchers::{Launcher, first_count};
use super::process::Process;
use super::{Job, Root, Token, check_rank, digest};
use crate::env::{LOCAL_RANK, RANK, ROOT, TOKEN, Variables, WORLD_SIZE};
use crate::error::{Result, fail};

/// Whether the variables say that this process is a rank. The root and the token do not count, since a
/// script exports those for the ranks that it will start.
pub fn has_job(variables: &Variables) -> bool {
    variables.text(RANK).or(variables.text(WORLD_SIZE)).is_some()
        || Launcher::find(variables).is_some()
}

/// The job that the variables describe.
pub fn job(variables: &Variables) -> Result<Job> {
    let unset: Vec<_> = [RANK, WORLD_SIZE, ROOT]
        .into_iter()
        .filter(|name| variables.text(name).is_none())
        .collect();
    let job = match Launcher::find(variables) {
        // If ours are complete, ignore the launcher. It may have started only some of the ranks.
        _ if unset.is_empty() => described_by_hand(variables)?,
        Some(launcher) => launched(launcher, variables)?,
        None => fail!(
            InvalidInput,
            "joining a job needs a launcher (gin run, torchrun, mpirun or srun), or else {RANK}, \
             {WORLD_SIZE} and {ROOT}; not set: {}",
            unset.join(", ")
        ),
    };
    Ok(Job { local_rank: local_rank(variables)?, ..job })
}

/// This process's place on its node, if `GIN_LOCAL_RANK` or its launcher gives one.
pub fn local_rank_in_env() -> Result<Option<usize>> {
    local_rank(&Variables::of_process())
}

fn local_rank(variables: &Variables) -> Result<Option<usize>> {
    if let Some(local_rank) = variables.count(LOCAL_RANK)? {
        return Ok(Some(local_rank));
    }
    let Some(launcher) = Launcher::find(variables) else { return Ok(None) };
    // The launcher may have started a script that in turn starts several ranks. They all inherit the
    // script's local rank, which is then wrong. The world sizes differ in that case.
    let size = first_count(variables, launcher.world_size.iter().copied())?.map(|(_, size)| size);
    let same_job = variables.count(WORLD_SIZE)?.is_none_or(|ours| Some(ours) == size);
    match launcher.local_rank {
        Some(name) if same_job => variables.count(name),
        _ => Ok(None),
    }
}

fn given_token(variables: &Variables) -> Result<Token> {
    Token::given(variables.text(TOKEN).unwrap_or_default())
}

/// The job that our own variables describe in full.
fn described_by_hand(variables: &Variables) -> Result<Job> {
    let rank = variables.count(RANK)?.unwrap_or_default();
    let world = variables.count(WORLD_SIZE)?.unwrap_or_default();
    check_rank((RANK, rank), (WORLD_SIZE, world))?;
    let root = variables.text(ROOT).unwrap_or_default().parse()?;
    Job::assemble(rank, world, root, given_token(variables)?)
}

/// The job that `launcher` has started. If no root is given, all ranks derive the same one from the
/// launcher's name for the job.
fn launched(launcher: &Launcher, variables: &Variables) -> Result<Job> {
    let size_variables = [WORLD_SIZE].iter().chain(launcher.world_size).copied();
    let named_rank = first_count(variables, [RANK, launcher.rank])?;
    let named_world = first_count(variables, size_variables)?;
    let (Some(named_rank), Some(named_world)) = (named_rank, named_world) else {
        fail!(
            InvalidInput,
            "{} does not say how many ranks there are ({} is not set); {}",
            launcher.name,
            launcher.world_size[0],
            launcher.advice("GIN_WORLD_SIZE=N")
        )
    };
    check_rank(named_rank, named_world)?;
    let (_, rank) = named_rank;
    let (_, world) = named_world;

    let one_node = launcher.has_one_node(variables, world)?;
    let mut identity = launcher.identity(variables, one_node);
    let mut token = given_token(variables)?;
    let given_root = variables.text(ROOT);
    let root: Root = match &given_root {
        Some(root) => root.parse()?,
        None if one_node => {
            if identity.is_empty() && world > 1 {
                identity.push(name_of_process(launcher)?);
            }
            let user = rustix::process::geteuid().as_raw().to_string();
            Root::on_this_host(&digest(identity.iter().chain([&user])))
        }
        None => match launcher.root_host(variables)? {
            Some(host) => Root::on_host(&host, &digest(&identity)),
            None => return no_root(launcher, "does not say where rank 0 is"),
        },
    };
    // One GIN_TOKEN may serve many jobs, and those must not mix if they can reach the same port.
    let shares_ports = matches!(&root, Root::Tcp { ports, .. } if ports.start() != ports.end());
    if given_root.is_none() || shares_ports || token.is_guessable() {
        token = token.narrowed_to(&digest(&identity), launcher.has_secret(variables));
    }
    Job::assemble(rank, world, root, token)
}

/// A name for a job on one node whose launcher gives it none: that of the launcher's own process.
fn name_of_process(launcher: &Launcher) -> Result<String> {
    match Process::this().name_setter_of(launcher.rank) {
        Some(name) => Ok(name),
        None => no_root(launcher, "is not visible from this rank's container"),
    }
}

fn no_root<T>(launcher: &Launcher, why: &str) -> Result<T> {
    fail!(
        InvalidInput,
        "{} {why}; {}, with the host of rank 0 and a port that is free there",
        launcher.name,
        launcher.advice("GIN_ROOT=HOST:PORT")
    )
}

#[cfg(test)]
mod tests;
