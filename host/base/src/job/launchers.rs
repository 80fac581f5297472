//! The table of launchers: how to recognise each, and which environment variables it gives its ranks.

use super::slurm;
use crate::env::Variables;
use crate::error::{Result, fail};

/// A program that starts ranks, such as torchrun. Most fields are names of its variables.
pub struct Launcher {
    /// What messages call it.
    pub name: &'static str,
    detection: Detection,
    pub rank: &'static str,
    /// The first that is set counts.
    pub world_size: &'static [&'static str],
    pub local_rank: Option<&'static str>,
    node_count: NodeCount,
    root_host: RootHost,
    /// The variables that tell one job from another, and are the same on all ranks of a job.
    identity: &'static [&'static str],
    /// More such variables, which are the same only within a node.
    node_identity: &'static [&'static str],
    /// The variable of `identity` that may hold a random value, which then serves as a secret.
    secret: Option<&'static str>,
    /// For advice on giving all ranks a variable: what goes before `NAME=VALUE`, and where to put that.
    how_to_export: (&'static str, &'static str),
}

/// What shows that a launcher started this process.
enum Detection {
    /// All these variables are set.
    AllOf(&'static [&'static str]),
    /// See [`slurm::is_task`].
    SlurmTask,
}

/// How to find out whether a job is on one node.
enum NodeCount {
    /// This variable has the number of ranks on this node.
    RanksOnThisNode(&'static str),
    /// The first of these variables that is set has the number of nodes.
    Nodes(&'static [&'static str]),
    Unknown,
}

/// Where a launcher gives the name of rank 0's host.
enum RootHost {
    MasterAddr,
    SlurmStep,
    Unknown,
}

const EXPORT: (&str, &str) = ("export ", "before starting the ranks");

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    detection: Detection::AllOf(&["RANK", "LOCAL_WORLD_SIZE"]),
    rank: "RANK",
    world_size: &["WORLD_SIZE"],
    local_rank: Some("LOCAL_RANK"),
    node_count: NodeCount::RanksOnThisNode("LOCAL_WORLD_SIZE"),
    root_host: RootHost::MasterAddr,
    // Not MASTER_ADDR, which each node may be given in its own spelling.
    identity: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    // Each node counts only the restarts that its own workers caused.
    node_identity: &["TORCHELASTIC_RESTART_COUNT"],
    secret: Some("TORCHELASTIC_RUN_ID"),
    how_to_export: ("export ", "on every node"),
};

const LIKE_TORCHRUN: Launcher = Launcher {
    name: "the launcher",
    detection: Detection::AllOf(&["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]),
    how_to_export: EXPORT,
    ..TORCHRUN
};

const HYDRA: Launcher = Launcher {
    name: "mpiexec",
    detection: Detection::AllOf(&["PMI_RANK", "MPI_LOCALNRANKS"]),
    rank: "PMI_RANK",
    world_size: &["PMI_SIZE"],
    local_rank: Some("MPI_LOCALRANKID"),
    node_count: NodeCount::RanksOnThisNode("MPI_LOCALNRANKS"),
    root_host: RootHost::Unknown,
    identity: &[],
    node_identity: &[],
    secret: None,
    how_to_export: ("-genv ", "on mpiexec's command line"),
};

/// The first that matches counts. A rank inherits the variables of every launcher above it, so the inner
/// ones come first: srun starts mpirun's daemons, and either may start torchrun.
const LAUNCHERS: [Launcher; 9] = [
    TORCHRUN,
    Launcher {
        name: "mpirun",
        detection: Detection::AllOf(&["OMPI_COMM_WORLD_RANK"]),
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        node_count: NodeCount::RanksOnThisNode("OMPI_COMM_WORLD_LOCAL_SIZE"),
        root_host: RootHost::Unknown,
        // Only Open MPI 4 sets the second.
        identity: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
        node_identity: &["PMIX_SERVER_URI2"],
        secret: Some("OMPI_MCA_orte_precondition_transports"),
        how_to_export: ("-x ", "on mpirun's command line"),
    },
    HYDRA,
    // With `-pmi-port`, which does not say how many ranks there are.
    Launcher {
        detection: Detection::AllOf(&["PMI_ID", "MPI_LOCALNRANKS"]),
        rank: "PMI_ID",
        ..HYDRA
    },
    Launcher {
        name: "srun",
        detection: Detection::SlurmTask,
        rank: "SLURM_PROCID",
        // With `--preserve-env`, the second of each pair describes the allocation.
        world_size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        node_count: NodeCount::Nodes(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"]),
        local_rank: Some("SLURM_LOCALID"),
        root_host: RootHost::SlurmStep,
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
        node_identity: &[],
        secret: None,
        how_to_export: ("export ", "before srun"),
    },
    // The rest imitate the above. Scripts export these names too, so they count last.
    LIKE_TORCHRUN,
    Launcher {
        name: "the launcher",
        detection: Detection::AllOf(&["PMI_RANK", "PMI_SIZE"]),
        node_count: NodeCount::Unknown,
        how_to_export: EXPORT,
        ..HYDRA
    },
    // These lack a variable. They count as jobs all the same, so that the error names that variable.
    Launcher { detection: Detection::AllOf(&["RANK", "WORLD_SIZE"]), ..LIKE_TORCHRUN },
    Launcher { detection: Detection::AllOf(&["RANK", "MASTER_ADDR"]), ..LIKE_TORCHRUN },
];

/// The first of `names` that is set, with its value.
pub fn first_count(
    variables: &Variables,
    names: impl IntoIterator<Item = &'static str>,
) -> Result<Option<(&'static str, usize)>> {
    for name in names {
        if let Some(count) = variables.count(name)? {
            return Ok(Some((name, count)));
        }
    }
    Ok(None)
}

impl Launcher {
    /// The innermost launcher of this process.
    pub fn find(variables: &Variables) -> Option<&'static Self> {
        LAUNCHERS.iter().find(|launcher| match launcher.detection {
            Detection::AllOf(names) => names.iter().all(|name| variables.text(name).is_some()),
            Detection::SlurmTask => slurm::is_task(variables),
        })
    }

    /// Whether all `world` ranks are known to be on one node.
    pub fn has_one_node(&self, variables: &Variables, world: usize) -> Result<bool> {
        let says_so = match self.node_count {
            // A `MASTER_ADDR` on loopback would prove nothing: other hosts may know it by another name.
            NodeCount::RanksOnThisNode(name) => variables.count(name)? == Some(world),
            NodeCount::Nodes(names) => {
                first_count(variables, names.iter().copied())?.is_some_and(|(_, nodes)| nodes == 1)
            }
            NodeCount::Unknown => false,
        };
        Ok(says_so || world == 1)
    }

    /// The name of rank 0's host, if this launcher gives one.
    pub fn root_host(&self, variables: &Variables) -> Result<Option<String>> {
        match self.root_host {
            RootHost::MasterAddr => match variables.text("MASTER_ADDR") {
                Some(host) => Ok(Some(host.into())),
                None => fail!(
                    InvalidInput,
                    "RANK and WORLD_SIZE describe a job, but MASTER_ADDR is not set; set it to the \
                     host of rank 0, or set GIN_ROOT=HOST:PORT"
                ),
            },
            RootHost::SlurmStep => slurm::root_host(variables),
            RootHost::Unknown => Ok(None),
        }
    }

    /// The assignments that tell this job from others. The list is empty if the launcher gives nothing of the kind.
    pub fn identity(&self, variables: &Variables, one_node: bool) -> Vec<String> {
        let names = self.identity.iter().chain(if one_node { self.node_identity } else { &[] });
        names.filter_map(|name| Some(format!("{name}={}", variables.text(name)?))).collect()
    }

    /// Whether the identity holds a UUID or the like, and not a name that someone chose.
    pub fn has_secret(&self, variables: &Variables) -> bool {
        let secret = self.secret.and_then(|name| variables.text(name)).unwrap_or_default();
        secret.len() >= 32 && secret.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
    }

    /// Tells the user how to give every rank the variable in `assignment`.
    pub fn advice(&self, assignment: &str) -> String {
        format!("add `{}{assignment}` {}", self.how_to_export.0, self.how_to_export.1)
    }
}
