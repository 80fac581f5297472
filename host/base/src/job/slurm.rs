//! What Slurm needs beyond a table of variables: telling an srun task from a batch script, and reading
//! its compressed lists of hosts.

use super::process::Process;
use crate::env::Variables;
use crate::error::{Result, fail};

/// Ids from here up are those of the batch, extern and interactive steps.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// Whether this process is a task of an srun step. Batch scripts and interactive shells have a
/// `SLURM_PROCID` too, but no other tasks run their commands.
pub fn is_task(variables: &Variables) -> bool {
    let number = |name| variables.text(name)?.parse::<u32>().ok();
    let step = number("SLURM_STEP_ID").or_else(|| number("SLURM_STEPID"));
    if step.is_none_or(|step| step >= FIRST_SPECIAL_STEP) || number("SLURM_PROCID").is_none() {
        return false;
    }
    let Some(task) = number("SLURM_TASK_PID").map(Process) else { return true };
    let is_interactive = number("SLURM_PTY_PORT").is_some() && is_our_shell(task);
    !is_batch_script(task) && !is_interactive
}

/// Whether `task` is a batch script. Its variables do not show that if it was submitted from an srun
/// step, because it inherits that step's.
fn is_batch_script(task: Process) -> bool {
    let daemon = task.parent().and_then(Process::command_line).unwrap_or_default();
    daemon.starts_with("slurmstepd") && daemon.contains(".batch")
}

/// Whether `task` is an interactive shell in which this process was typed as a command. The shell of
/// `srun --pty` leads a session, and gives each command a process group of its own.
fn is_our_shell(task: Process) -> bool {
    let this = Process::this();
    let task = Some(task.0.into());
    this.session() == task && this.group() != task
}

/// The host of rank 0, which is the step's first node.
pub fn root_host(variables: &Variables) -> Result<Option<String>> {
    if variables.count("SLURM_PROCID")? == Some(0)
        && variables.count("SLURM_NODEID")?.is_some_and(|node| node != 0)
    {
        fail!(
            InvalidInput,
            "srun did not put rank 0 on the step's first node, where the others look for it; \
             export GIN_ROOT=HOST:PORT with rank 0's host"
        );
    }
    variables.parse(
        "SLURM_STEP_NODELIST",
        "a list of hosts, such as node[01-04,07],gpu1",
        first_host,
    )
}

/// The first host of a compressed list. That of `rack[2-3]n[07,09],login` is `rack2n07`.
fn first_host(list: &str) -> Option<String> {
    let mut host = String::new();
    let mut rest = list;
    loop {
        let (literal, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host += literal;
        let Some(tail) = tail.strip_prefix('[') else {
            return (!host.is_empty() && !host.contains([']', ' '])).then_some(host);
        };
        let (ranges, after) = tail.split_once(']')?;
        let first = ranges.split([',', '-']).next()?;
        first.parse::<u64>().ok()?;
        host += first;
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::first_host;

    #[test]
    fn the_first_host_of_a_compressed_list_keeps_its_zeros() {
        for (list, host) in [
            ("gpu-a", "gpu-a"),
            ("a,b[1-2]", "a"),
            ("node[007-010,012]", "node007"),
            ("n-[9,11-12],m1", "n-9"),
            ("rack[2-3]n[07,09]-ib,login", "rack2n07-ib"),
            ("10.0.0.[4-5]", "10.0.0.4"),
        ] {
            assert_eq!(first_host(list).as_deref(), Some(host));
        }
        for list in [",a", "n[1-2", "n[]", "n[-1]", "n[é]", "n1]"] {
            assert_eq!(first_host(list), None, "{list}");
        }
    }
}
