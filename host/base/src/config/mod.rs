//! A communicator's settings.

mod check;
mod choices;
mod cpus;
pub mod env;
mod known;
mod overrides;
#[cfg(test)]
mod tests;

pub use choices::{Backend, Transport};
pub use cpus::ProxyCpus;
pub use cpus::parse_cpu_list;
pub use known::warn_of_unknown_variables;

use crate::error::Result;
use crate::kernels::Kernels;
use env::Variables;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// A communicator's settings. They are checked when it connects.
///
/// ```
/// # use std::time::Duration;
/// # fn main() -> gin_host::Result<()> {
/// // The program's choices, which `GIN_*` variables then override.
/// let config = gin_host::Config::default().timeout(Duration::from_secs(5)).with_env()?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    #[doc(hidden)]
    pub kernels: Vec<Kernels>,
    #[doc(hidden)]
    pub backend: Backend,
    #[doc(hidden)]
    pub gpu: Option<usize>,
    #[doc(hidden)]
    pub transport: Transport,
    #[doc(hidden)]
    pub allow_fallback: bool,
    #[doc(hidden)]
    pub pretend_node_size: Option<usize>,
    #[doc(hidden)]
    pub timeout: Duration,
    peer_timeout: Option<Duration>,
    #[doc(hidden)]
    pub contexts: usize,
    #[doc(hidden)]
    pub signals: usize,
    #[doc(hidden)]
    pub ring_depth: usize,
    #[doc(hidden)]
    pub queue_depth: usize,
    #[doc(hidden)]
    pub max_message: usize,
    #[doc(hidden)]
    pub proxy_threads: usize,
    #[doc(hidden)]
    pub proxy_spin: bool,
    #[doc(hidden)]
    pub proxy_cpus: ProxyCpus,
    #[doc(hidden)]
    pub socket_ifname: Option<String>,
    #[doc(hidden)]
    pub tcp_sockets: usize,
    #[doc(hidden)]
    pub ib_disable: bool,
    #[doc(hidden)]
    pub ib_hca: Option<String>,
    #[doc(hidden)]
    pub ib_gid_index: Option<usize>,
    #[doc(hidden)]
    pub ib_tc: usize,
    #[doc(hidden)]
    pub ib_sl: usize,
    #[doc(hidden)]
    pub ib_pkey: Option<u16>,
    /// NCCL names a partition by its place in the port's table. `ib_pkey` goes before this.
    #[doc(hidden)]
    pub ib_pkey_index: Option<u16>,
    #[doc(hidden)]
    pub ib_timeout: usize,
    #[doc(hidden)]
    pub ib_retries: usize,
    #[doc(hidden)]
    pub dump_dir: Option<PathBuf>,
    #[doc(hidden)]
    pub ib_failover: bool,
    #[doc(hidden)]
    pub seed: Option<u64>,
    #[doc(hidden)]
    pub trace: Option<PathBuf>,
    #[doc(hidden)]
    pub first_ticket: u64,
    /// For each setting that was given, by our name for it: that name, or NCCL's if it came from there.
    sources: BTreeMap<&'static str, &'static str>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            kernels: Vec::new(),
            backend: Backend::Cpu,
            gpu: None,
            transport: Transport::Auto,
            allow_fallback: true,
            pretend_node_size: None,
            timeout: Duration::from_secs(60),
            peer_timeout: None,
            contexts: 4,
            signals: 1024,
            ring_depth: 8192,
            queue_depth: 256,
            max_message: 1 << 30,
            proxy_threads: 1,
            proxy_spin: false,
            proxy_cpus: ProxyCpus::Near,
            socket_ifname: None,
            tcp_sockets: 2,
            ib_disable: false,
            ib_hca: None,
            ib_gid_index: None,
            ib_tc: 0,
            ib_sl: 0,
            ib_pkey: None,
            ib_pkey_index: None,
            ib_timeout: 18,
            // Soft-RoCE takes 7 to mean for ever.
            ib_retries: 6,
            dump_dir: None,
            ib_failover: true,
            seed: None,
            trace: None,
            first_ticket: 0,
            sources: BTreeMap::new(),
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $variable:literal;)+) => {$(
        $(#[$doc])*
        #[doc = concat!("\n\nIts variable is `", $variable, "`.")]
        #[must_use]
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name.into();
            self.sources.insert($variable, $variable);
            self
        }
    )+};
}

impl Config {
    /// The defaults, overridden as by [`with_env`](Self::with_env).
    pub fn from_env() -> Result<Self> {
        Self::default().with_env()
    }

    /// These settings, overridden by the `GIN_*` variables that are set. `NCCL_SOCKET_IFNAME` and
    /// the `NCCL_IB_*` variables fill in what neither those nor a method of this type has set.
    pub fn with_env(self) -> Result<Self> {
        warn_of_unknown_variables();
        self.with(&Variables::of_process())
    }

    /// Adds a crate's kernels to those that can be launched. They are all loaded when the
    /// communicator connects, because loading one later can block behind a kernel that is waiting.
    #[must_use]
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.kernels.push(kernels);
        self
    }

    /// The RDMA ports to choose from, such as `mlx5_0,mlx5_1:1`. Names are prefixes, unless the list
    /// starts with `=`. A leading `^` excludes. The default is every active port.
    ///
    /// Its variable is `GIN_IB_HCA`.
    #[must_use]
    pub fn ib_hca(mut self, list: impl Into<String>) -> Self {
        self.ib_hca = Some(list.into());
        self.sources.insert("GIN_IB_HCA", "GIN_IB_HCA");
        self
    }

    /// The network interfaces on which to listen for other hosts, such as `ib,eth`. Names are
    /// prefixes, unless the list starts with `=`. A leading `^` excludes.
    ///
    /// Its variable is `GIN_SOCKET_IFNAME`.
    #[must_use]
    pub fn socket_ifname(mut self, list: impl Into<String>) -> Self {
        self.socket_ifname = Some(list.into());
        self.sources.insert("GIN_SOCKET_IFNAME", "GIN_SOCKET_IFNAME");
        self
    }

    /// The folder to which this process writes its state when this communicator fails, for
    /// `gin status` to read. By default it writes none.
    ///
    /// Its variable is `GIN_DUMP_DIR`.
    #[must_use]
    pub fn dump_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { dump_dir: Some(folder.into()), ..self }
    }

    /// The file to which the proxies or the simulator write a timeline, which Perfetto opens. By
    /// default there is none.
    ///
    /// Its variable is `GIN_TRACE`.
    #[must_use]
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        Self { trace: Some(file.into()), ..self }
    }

    setters! {
        /// What runs the kernels. The default is the CPU.
        backend: Backend = "GIN_BACKEND";
        /// The CUDA device. The default is that of the connecting thread's current CUDA context, or
        /// else the rank's place on its node, modulo the number of GPUs.
        gpu: usize = "GIN_GPU";
        /// What carries operations between ranks. The default is [`Transport::Auto`].
        transport: Transport = "GIN_TRANSPORT";
        /// Whether falling back to TCP, or to staging through host memory, is only a warning, as it
        /// is by default. Otherwise it is an error.
        allow_fallback: bool = "GIN_ALLOW_FALLBACK";
        /// Groups each host's ranks into pretend nodes of this many, so that one machine can run the
        /// paths of a cluster.
        pretend_node_size: usize = "GIN_PRETEND_NODE_SIZE";
        /// The longest that any one wait may take, on the host or in a kernel. The default is 60 s.
        timeout: Duration = "GIN_TIMEOUT";
        /// How long a rank may be frozen or cut off before the others give it up. By default a rank
        /// that is only paused gets until just before the [`timeout`](Self::timeout). One whose host
        /// does not answer gets 10 s, or three quarters of a shorter timeout, but at least 1 s.
        peer_timeout: Duration = "GIN_PEER_TIMEOUT";
        /// The number of contexts, up to 256. The default is 4.
        contexts: usize = "GIN_CONTEXTS";
        /// The number of signals, up to 65,536. The default is 1,024.
        signals: usize = "GIN_SIGNALS";
        /// The slots in each context's ring, a power of two. The default is 8,192.
        ring_depth: usize = "GIN_RING_DEPTH";
        /// The requests that a context can have outstanding to one peer. The default is 256.
        queue_depth: usize = "GIN_QUEUE_DEPTH";
        /// Splits larger transfers into requests of this many bytes. They are always split at the
        /// transport's own limit.
        max_message: usize = "GIN_MAX_MESSAGE";
        /// The number of proxy threads, among which the contexts are spread. The default is 1.
        proxy_threads: usize = "GIN_PROXY_THREADS";
        /// Keeps an idle proxy spinning, instead of sleeping in short naps.
        proxy_spin: bool = "GIN_PROXY_SPIN";
        /// The cores that proxy threads run on. The default is [`ProxyCpus::Near`].
        proxy_cpus: ProxyCpus = "GIN_PROXY_CPUS";
        /// The TCP sockets to each peer, up to 16. The default is 2.
        tcp_sockets: usize = "GIN_TCP_SOCKETS";
        /// Keeps [`Transport::Auto`] from using verbs.
        ib_disable: bool = "GIN_IB_DISABLE";
        /// The GID to use on every port. The default is the most routable.
        ib_gid_index: usize = "GIN_IB_GID_INDEX";
        /// The traffic class, up to 255. On RoCE it is the DSCP times 4, plus the ECN bits. The
        /// default is 0.
        ib_tc: usize = "GIN_IB_TC";
        /// The service level, up to 15. The default is 0.
        ib_sl: usize = "GIN_IB_SL";
        /// The partition key itself, such as `0x8001`, with or without its membership bit. It is not
        /// an index, as `NCCL_IB_PKEY` is. The default is the first key in each port's table.
        ib_pkey: u16 = "GIN_IB_PKEY";
        /// A NIC retries after 4.096 µs times 2 to this power, or never if it is 0. The default is 18.
        ib_timeout: usize = "GIN_IB_TIMEOUT";
        /// How often a NIC retries before a request fails. The default is 6.
        ib_retries: usize = "GIN_IB_RETRIES";
        /// Whether traffic moves to another NIC when its own fails. The default is on.
        ib_failover: bool = "GIN_IB_FAILOVER";
        /// The one seed that the simulator runs.
        seed: u64 = "GIN_SEED";
    }

    /// Where the rings start counting, which nothing observable depends on.
    #[doc(hidden)]
    #[must_use]
    pub fn first_ticket(self, first_ticket: u64) -> Self {
        Self { first_ticket, ..self }
    }

    #[doc(hidden)]
    pub fn is_simulated(&self) -> bool {
        self.backend == Backend::Sim
    }

    #[doc(hidden)]
    pub fn chosen_seed(&self) -> Option<u64> {
        self.seed
    }

    /// How long a rank may be silent if its host does not answer either.
    #[doc(hidden)]
    pub fn silence_limit(&self) -> Duration {
        self.peer_timeout.unwrap_or(
            (self.timeout * 3 / 4).clamp(Duration::from_secs(1), Duration::from_secs(10)),
        )
    }

    /// How long a rank may be silent while its host still answers.
    #[doc(hidden)]
    pub fn pause_limit(&self) -> Duration {
        self.peer_timeout.unwrap_or(self.stall_limit().max(self.silence_limit()))
    }

    /// Just before the kernels' own deadline, so that their fault has a cause.
    #[doc(hidden)]
    pub fn stall_limit(&self) -> Duration {
        self.timeout - (self.timeout / 10).min(Duration::from_secs(1))
    }

    /// These settings, overridden by the variables that a test may take from its user.
    #[doc(hidden)]
    pub fn with_simulation_env(mut self) -> Result<Self> {
        warn_of_unknown_variables();
        self.read_simulation(&Variables::of_process()).map(|()| self)
    }

    #[doc(hidden)]
    pub fn is_set(&self, variable: &str) -> bool {
        self.sources.contains_key(variable)
    }

    /// The name that messages give the setting that we call `ours`: NCCL's, if that was read.
    #[doc(hidden)]
    pub fn source_of(&self, ours: &'static str) -> &'static str {
        self.sources.get(ours).copied().unwrap_or(ours)
    }
}
