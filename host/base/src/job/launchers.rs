//! The variables that each launcher gives its ranks.

use super::slurm;
use crate::env::Variables;
use crate::error::{Result, fail};

pub struct Launcher {
    pub name: &'static str,
    sign: Sign,
    pub rank: &'static str,
    /// The first that is set counts.
    pub world_size: &'static [&'static str],
    pub local_rank: Option<&'static str>,
    spread: Spread,
    root_host: RootHost,
    /// These tell jobs apart, and are the same for all the ranks of one.
    identity: &'static [&'static str],
    /// These are the same only within a node.
    node_identity: &'static [&'static str],
    /// One of `identity`, which cannot be guessed if it is random.
    secret: Option<&'static str>,
    /// What goes before `NAME=VALUE` to give all ranks a variable, and where.
    pass: (&'static str, &'static str),
}

/// What shows that a launcher started this process.
enum Sign {
    AllOf(&'static [&'static str]),
    SlurmTask,
}

/// What says whether a job is on one node.
enum Spread {
    RanksOnThisNode(&'static str),
    Nodes(&'static [&'static str]),
    Unknown,
}

enum RootHost {
    MasterAddr,
    SlurmStep,
    Unknown,
}

const EXPORT: (&str, &str) = ("export ", "before starting the ranks");

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    sign: Sign::AllOf(&["RANK", "LOCAL_WORLD_SIZE"]),
    rank: "RANK",
    world_size: &["WORLD_SIZE"],
    local_rank: Some("LOCAL_RANK"),
    spread: Spread::RanksOnThisNode("LOCAL_WORLD_SIZE"),
    root_host: RootHost::MasterAddr,
    // Not MASTER_ADDR, which each node may be given in its own spelling.
    identity: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    // Each node counts only the restarts that its own workers caused.
    node_identity: &["TORCHELASTIC_RESTART_COUNT"],
    secret: Some("TORCHELASTIC_RUN_ID"),
    pass: ("export ", "on every node"),
};

const LIKE_TORCHRUN: Launcher = Launcher {
    name: "the launcher",
    sign: Sign::AllOf(&["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]),
    pass: EXPORT,
    ..TORCHRUN
};

const HYDRA: Launcher = Launcher {
    name: "mpiexec",
    sign: Sign::AllOf(&["PMI_RANK", "MPI_LOCALNRANKS"]),
    rank: "PMI_RANK",
    world_size: &["PMI_SIZE"],
    local_rank: Some("MPI_LOCALRANKID"),
    spread: Spread::RanksOnThisNode("MPI_LOCALNRANKS"),
    root_host: RootHost::Unknown,
    identity: &[],
    node_identity: &[],
    secret: None,
    pass: ("-genv ", "on mpiexec's command line"),
};

/// A rank inherits the variables of every launcher above it, so the inner ones come first: srun
/// starts mpirun's daemons, and either may start torchrun.
const LAUNCHERS: [Launcher; 9] = [
    TORCHRUN,
    Launcher {
        name: "mpirun",
        sign: Sign::AllOf(&["OMPI_COMM_WORLD_RANK"]),
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        spread: Spread::RanksOnThisNode("OMPI_COMM_WORLD_LOCAL_SIZE"),
        root_host: RootHost::Unknown,
        // Only Open MPI 4 sets the second.
        identity: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
        node_identity: &["PMIX_SERVER_URI2"],
        secret: Some("OMPI_MCA_orte_precondition_transports"),
        pass: ("-x ", "on mpirun's command line"),
    },
    HYDRA,
    // With `-pmi-port`, which does not say how many ranks there are.
    Launcher { sign: Sign::AllOf(&["PMI_ID", "MPI_LOCALNRANKS"]), rank: "PMI_ID", ..HYDRA },
    Launcher {
        name: "srun",
        sign: Sign::SlurmTask,
        rank: "SLURM_PROCID",
        // With `--preserve-env`, the second of each pair describes the allocation.
        world_size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        spread: Spread::Nodes(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"]),
        local_rank: Some("SLURM_LOCALID"),
        root_host: RootHost::SlurmStep,
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
        node_identity: &[],
        secret: None,
        pass: ("export ", "before srun"),
    },
    // The rest imitate the above. Scripts export these names too, so they count last.
    LIKE_TORCHRUN,
    Launcher {
        name: "the launcher",
        sign: Sign::AllOf(&["PMI_RANK", "PMI_SIZE"]),
        spread: Spread::Unknown,
        pass: EXPORT,
        ..HYDRA
    },
    // These lack a variable. They are jobs all the same, so that the error can name it.
    Launcher { sign: Sign::AllOf(&["RANK", "WORLD_SIZE"]), ..LIKE_TORCHRUN },
    Launcher { sign: Sign::AllOf(&["RANK", "MASTER_ADDR"]), ..LIKE_TORCHRUN },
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
        LAUNCHERS.iter().find(|launcher| match launcher.sign {
            Sign::AllOf(names) => names.iter().all(|name| variables.text(name).is_some()),
            Sign::SlurmTask => slurm::is_task(variables),
        })
    }

    pub fn has_one_node(&self, variables: &Variables, world: usize) -> Result<bool> {
        let says_so = match self.spread {
            // A master on loopback proves nothing, since other hosts may know it by another name.
            Spread::RanksOnThisNode(name) => variables.count(name)? == Some(world),
            Spread::Nodes(names) => {
                first_count(variables, names.iter().copied())?.is_some_and(|(_, nodes)| nodes == 1)
            }
            Spread::Unknown => false,
        };
        Ok(says_so || world == 1)
    }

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

    /// What names the job. It is empty if the launcher gives nothing of the kind.
    pub fn identity(&self, variables: &Variables, one_node: bool) -> Vec<String> {
        let names = self.identity.iter().chain(if one_node { self.node_identity } else { &[] });
        names.filter_map(|name| Some(format!("{name}={}", variables.text(name)?))).collect()
    }

    /// Whether the identity holds a UUID or the like, and not a name that someone chose.
    pub fn has_secret(&self, variables: &Variables) -> bool {
        let secret = self.secret.and_then(|name| variables.text(name)).unwrap_or_default();
        secret.len() >= 32 && secret.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
    }

    /// How to give every rank `assignment`.
    pub fn advice(&self, assignment: &str) -> String {
        format!("add `{}{assignment}` {}", self.pass.0, self.pass.1)
    }
}
