//! The job: this process's rank, the number of ranks, and how to find rank 0.
//!
//! A [`Job`] comes from a launcher's environment variables (`environment`), from the application's
//! allgather (`application`), or is made up for ranks on this host.

mod application;
mod environment;
mod launchers;
mod process;
mod root;
mod slurm;
mod token;

pub use environment::local_rank_in_env;
pub use process::{ProcessHandle, ProcessId};
pub use root::Root;
pub use token::{Digest, Token, digest, hex, random_bytes};

use crate::env::{self, Variables};
use crate::error::{Result, fail};
use gin_device::abi::MAX_RANKS;
use gin_proxy::SetupError;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::sync::Arc;

/// One rank's membership of a job. It can connect any number of communicators, one after another.
#[derive(Clone)]
pub struct Job {
    #[doc(hidden)]
    pub rank: usize,
    #[doc(hidden)]
    pub world: usize,
    /// This rank's place on its node, if its launcher or `GIN_LOCAL_RANK` says.
    #[doc(hidden)]
    pub local_rank: Option<usize>,
    /// Where rank 0 listens.
    #[doc(hidden)]
    pub root: Root,
    #[doc(hidden)]
    pub token: Token,
    /// A random number. With it rank 0 tells a rank that connects again from another process that
    /// claims the same rank.
    #[doc(hidden)]
    pub instance: [u8; 16],
    /// Rank 0's socket, if that was bound in advance in order to get a free port.
    #[doc(hidden)]
    pub listener: Option<Arc<TcpListener>>,
}

impl Job {
    /// Rank `rank` of `world_size`. Rank 0 listens at `root` and admits the ranks that know `token`.
    ///
    /// `root` is `HOST:PORT`, or `HOST:FIRST-LAST` for the first free port of up to 16, or `@NAME`
    /// for an abstract Unix socket if all ranks are on one host.
    pub fn new(rank: usize, world_size: usize, root: &str, token: &str) -> Result<Self> {
        check_rank(("the rank", rank), ("the world size", world_size))?;
        Self::assemble(rank, world_size, root.parse()?, Token::given(token)?)
    }

    /// The job that this process was started in by `gin run`, torchrun, mpirun or srun.
    /// `GIN_RANK`, `GIN_WORLD_SIZE`, `GIN_ROOT`, `GIN_TOKEN` and `GIN_LOCAL_RANK` override what the
    /// launcher says, and describe a job where there is no launcher.
    pub fn from_env() -> Result<Self> {
        environment::job(&Variables::of_process())
    }

    /// Whether the environment says that this process is a rank of a job.
    pub fn is_in_env() -> bool {
        environment::has_job(&Variables::of_process())
    }

    /// All the ranks of a new job on this host, which bootstrap over a free loopback port. Rank 0 must run
    /// in this process. The others may be threads, or processes that are given their [`env`](Self::env).
    pub fn local(world_size: usize) -> Result<Vec<Self>> {
        let (root, listener) = listen_on_free_port(Ipv4Addr::LOCALHOST.into())?;
        let mut jobs = Self::all_local(world_size, &root)?;
        jobs[0].listener = Some(listener);
        Ok(jobs)
    }

    /// As [`local`](Self::local), but rank 0 may be another process too.
    #[doc(hidden)]
    pub fn local_processes(world_size: usize) -> Result<Vec<Self>> {
        Self::all_local(world_size, &Root::on_this_host(&digest([random_bytes()?])))
    }

    fn all_local(world: usize, root: &Root) -> Result<Vec<Self>> {
        check_rank(("the rank", 0), ("the number of ranks", world))?;
        let template = Self::assemble(0, world, root.clone(), Token::random()?)?;
        Ok((0..world)
            .map(|rank| Self { rank, local_rank: Some(rank), ..template.clone() })
            .collect())
    }

    /// As [`new`](Self::new), from parts that have been checked.
    #[doc(hidden)]
    pub fn assemble(rank: usize, world: usize, root: Root, token: Token) -> Result<Self> {
        let instance = random_bytes()?;
        Ok(Self { rank, world, local_rank: None, root, token, instance, listener: None })
    }

    /// The variables with which [`from_env`](Self::from_env) gives this job.
    pub fn env(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let always = [
            (env::RANK, self.rank.to_string()),
            (env::WORLD_SIZE, self.world.to_string()),
            (env::ROOT, self.root.to_string()),
            (env::TOKEN, self.token.text().to_owned()),
        ];
        let local_rank = self.local_rank.map(|rank| (env::LOCAL_RANK, rank.to_string()));
        always.into_iter().chain(local_rank)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.world
    }
}

/// Leaves out the token.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {} at {})", self.rank, self.world, self.root)
    }
}

/// Fails unless the world size is allowed and the rank is below it. Each number comes with its name
/// for the error, such as the variable that gave it.
pub fn check_rank(
    (rank_name, rank): (&str, usize),
    (world_name, world): (&str, usize),
) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&world) {
        fail!(InvalidInput, "{world_name} is {world}, but it takes 1 to {MAX_RANKS}");
    } else if rank >= world {
        fail!(
            InvalidInput,
            "{rank_name} is {rank}, but {world_name} is {world}, so ranks count from 0 to {}",
            world - 1
        );
    }
    Ok(())
}

/// Binds rank 0's socket to a free port of `address`. Returns the root that leads there, and the socket.
pub fn listen_on_free_port(address: IpAddr) -> Result<(Root, Arc<TcpListener>)> {
    if address.is_loopback() {
        crate::interface::check_loopback()?;
    }
    let bind = || {
        let listener = TcpListener::bind((address, 0))?;
        std::io::Result::Ok((listener.local_addr()?, listener))
    };
    let (bound_to, listener) =
        bind().map_err(SetupError::during(format_args!("listening on {address}")))?;
    Ok((bound_to.to_string().parse()?, Arc::new(listener)))
}
