//! The table of settings. The builder methods of [`Config`], reading the environment, range checks,
//! the comparison among ranks and `gin doctor --settings` all come from it.
//!
//! To add a setting, add a row here and one in `docs/configuration.md`. A test compares the two.
//!
//! A row is `name: Type = default`, where a setting with no default is stored as an `Option`. These
//! keys follow, in this order, and all but the first are optional:
//!
//! | Key | Is |
//! |---|---|
//! | `variable` | The environment variable |
//! | `nccl` | NCCL's variable for the same thing, what that takes, and its parser |
//! | `range` | The values that are allowed |
//! | `default_aliases` | Words that stand for the default |
//! | `check` | A further check, whose error continues "NAME is VALUE, " |
//! | `same_on_all_ranks` | Makes `connect` fail if ranks differ. It is what the error calls the setting. |

use super::choices::{Backend, Transport};
use super::cpus::ProxyCpus;
use super::define::settings;
use super::partition::Partition;
use super::value::{Value, check_can_take_files, check_power_of_two, check_range, show_range};
use super::{Config, nccl};
use crate::error::{Result, fail};
use crate::kernels::Kernels;
use std::path::PathBuf;
use std::time::Duration;

const ONE_YEAR: Duration = Duration::from_secs(365 * 86_400);
// The row has the number itself, since its documentation quotes the range.
const _: () = assert!(gin_device::abi::MAX_SIGNALS == 65_536);

settings! {
    /// What runs the kernels.
    backend: Backend = Backend::Cpu,
        variable: "GIN_BACKEND",
        same_on_all_ranks: "the backend";

    /// The CUDA device. By default it is that of the connecting thread's current CUDA context, or
    /// else the rank's place on its node, modulo the number of GPUs.
    gpu: usize,
        variable: "GIN_GPU";

    /// What carries operations between ranks.
    transport: Transport = Transport::Auto,
        variable: "GIN_TRANSPORT",
        same_on_all_ranks: "the transport";

    /// Whether falling back to TCP, or to staging through host memory, is only a warning. Otherwise
    /// it is an error.
    allow_fallback: bool = true,
        variable: "GIN_ALLOW_FALLBACK";

    /// Groups each host's ranks into pretend nodes of this many, so that one machine can run the
    /// paths of a cluster.
    pretend_node_size: usize,
        variable: "GIN_PRETEND_NODE_SIZE",
        range: 1..=65_536,
        same_on_all_ranks: "the size of pretend nodes";

    /// The longest that any one wait may take, on the host or in a kernel.
    timeout: Duration = Duration::from_secs(60),
        variable: "GIN_TIMEOUT",
        range: Duration::from_millis(1)..=ONE_YEAR;

    /// How long a rank may be frozen or cut off before the others declare it failed. By default a
    /// rank that is only paused gets until just before `timeout`, but at least 10 s. One whose host
    /// does not answer gets 10 s, or three quarters of a shorter `timeout`, but at least 1 s.
    peer_timeout: Duration,
        variable: "GIN_PEER_TIMEOUT",
        range: Duration::from_millis(200)..=ONE_YEAR;

    /// The number of contexts.
    contexts: usize = 4,
        variable: "GIN_CONTEXTS",
        range: 1..=256,
        same_on_all_ranks: "the number of contexts";

    /// The number of signals, and of counters.
    signals: usize = 1024,
        variable: "GIN_SIGNALS",
        range: 1..=65_536,
        same_on_all_ranks: "the number of signals";

    /// The slots in each context's ring, a power of two.
    ring_depth: usize = 8192,
        variable: "GIN_RING_DEPTH",
        range: 2..=1 << 22,
        check: check_power_of_two;

    /// The requests that a context can have outstanding to one peer.
    queue_depth: usize = 256,
        variable: "GIN_QUEUE_DEPTH",
        range: 1..=16_384;

    /// Splits larger transfers into requests of this many bytes. They are always split at the
    /// transport's own limit.
    max_message: usize = 1 << 30,
        variable: "GIN_MAX_MESSAGE",
        range: 8..=1 << 30;

    /// The number of proxy threads, among which the contexts are spread.
    proxy_threads: usize = 1,
        variable: "GIN_PROXY_THREADS",
        range: 1..=256,
        same_on_all_ranks: "the number of proxy threads";

    /// Keeps a proxy thread spinning even while no launch is running.
    proxy_spin: bool = false,
        variable: "GIN_PROXY_SPIN";

    /// The cores that proxy threads run on.
    proxy_cpus: ProxyCpus = ProxyCpus::Near,
        variable: "GIN_PROXY_CPUS",
        check: ProxyCpus::check;

    /// The TCP sockets to each peer.
    tcp_sockets: usize = 2,
        variable: "GIN_TCP_SOCKETS",
        range: 1..=16,
        same_on_all_ranks: "the number of sockets";

    /// The folder to which this process writes its state when this communicator fails, for
    /// `gin status` to read. By default it writes none.
    dump_dir: PathBuf,
        variable: "GIN_DUMP_DIR",
        check: check_can_take_files;

    /// The file to which the proxies or the simulator write a timeline, which Perfetto opens. By
    /// default there is none.
    trace: PathBuf,
        variable: "GIN_TRACE";

    /// The one seed that the simulator runs.
    seed: u64,
        variable: "GIN_SEED";

    /// The network interfaces on which to listen for other hosts, such as `ib,eth`. Names are
    /// prefixes, unless the list starts with `=`. A leading `^` excludes.
    socket_ifname: String,
        variable: "GIN_SOCKET_IFNAME",
        nccl: ("NCCL_SOCKET_IFNAME", "a list", nccl::list);

    /// Keeps the transport `auto` from using verbs.
    ib_disable: bool = false,
        variable: "GIN_IB_DISABLE",
        nccl: ("NCCL_IB_DISABLE", "1 or 0", nccl::switch);

    /// The RDMA ports to choose from, such as `mlx5_0,mlx5_1:1`. Names are prefixes, unless the list
    /// starts with `=`. A leading `^` excludes. By default they are all the active ports.
    ib_hca: String,
        variable: "GIN_IB_HCA",
        nccl: ("NCCL_IB_HCA", "a list", nccl::list);

    /// The index of the GID to use on every port. By default, or with `auto`, it is the most routable.
    ib_gid_index: usize,
        variable: "GIN_IB_GID_INDEX",
        nccl: ("NCCL_IB_GID_INDEX", "-1 to 255", nccl::none_if_negative),
        range: 0..=255,
        default_aliases: ["auto", "-1"];

    /// The traffic class. On RoCE it is the DSCP times 4, plus the ECN bits.
    ib_tc: usize = 0,
        variable: "GIN_IB_TC",
        nccl: ("NCCL_IB_TC", "-1 to 255", nccl::zero_if_negative),
        range: 0..=255;

    /// The service level.
    ib_sl: usize = 0,
        variable: "GIN_IB_SL",
        nccl: ("NCCL_IB_SL", "-1 to 15", nccl::zero_if_negative),
        range: 0..=15;

    /// The partition key itself, such as `0x8001`, with or without its membership bit. It is not an
    /// index, as `NCCL_IB_PKEY` is. By default it is the first key in each port's table.
    ib_pkey: Partition,
        variable: "GIN_IB_PKEY",
        nccl: ("NCCL_IB_PKEY", "the index of a key", nccl::partition_index),
        check: Partition::check;

    /// A NIC retries after 4.096 µs times 2 to this power, or never if it is 0.
    ib_timeout: usize = 18,
        variable: "GIN_IB_TIMEOUT",
        nccl: ("NCCL_IB_TIMEOUT", "0 to 31", nccl::ack_timeout),
        range: 0..=31;

    /// How often a NIC retries before a request fails. Soft-RoCE takes 7 to mean for ever.
    ib_retries: usize = 6,
        variable: "GIN_IB_RETRIES",
        nccl: ("NCCL_IB_RETRY_CNT", "0 to 7", nccl::retry_count),
        range: 0..=7;

    /// Whether traffic moves to another NIC when its own fails.
    ib_failover: bool = true,
        variable: "GIN_IB_FAILOVER";
}

/// One row of the table, for code that treats all settings alike.
pub struct Setting {
    /// The name of its method on [`Config`], such as `ring_depth`.
    pub name: &'static str,
    /// Its environment variable.
    pub variable: &'static str,
    /// NCCL's variable, which counts if nothing else has given a value.
    pub nccl: Option<NcclVariable>,
    /// What it sets, in whole sentences.
    pub help: &'static str,
    /// If all ranks must have the same value: what to call the setting in the error.
    pub same_on_all_ranks: Option<&'static str>,
    default_aliases: &'static [&'static str],
    /// Describes the text that `parse` takes.
    syntax: fn() -> String,
    range: Option<fn() -> String>,
    parse: fn(&mut Values, &str) -> Option<()>,
    reset: fn(&mut Values),
    show: fn(&Values) -> Option<String>,
    check: fn(&Values) -> Result<(), String>,
}

/// A variable of NCCL's that stands in for one of ours.
pub struct NcclVariable {
    /// Such as `NCCL_IB_HCA`.
    pub name: &'static str,
    pub(super) accepts: &'static str,
    pub(super) parse: fn(&mut Values, &str) -> Option<()>,
}

impl Setting {
    /// The setting's value as text, or `None` if it has none.
    pub fn value(&self, values: &Values) -> Option<String> {
        (self.show)(values)
    }

    /// Its range, such as `1 to 256`, if it has one.
    pub fn range(&self) -> Option<String> {
        self.range.map(|range| range())
    }

    /// What it takes, for people: its range, or else the form of its text.
    pub fn accepts(&self) -> String {
        self.range().unwrap_or_else(self.syntax)
    }

    /// Stores the value that `text` spells. Empty text restores the default. The error calls the
    /// setting `label`.
    pub(super) fn read(&self, values: &mut Values, label: &str, text: &str) -> Result<()> {
        let is_alias = self.default_aliases.iter().any(|alias| alias.eq_ignore_ascii_case(text));
        if text.is_empty() || is_alias {
            (self.reset)(values);
        } else if (self.parse)(values, text).is_none() {
            let mut syntax = (self.syntax)();
            if let Some(alias) = self.default_aliases.first() {
                syntax += &format!(", or {alias}");
            }
            fail!(InvalidInput, "{label} is `{text}`, but it takes {syntax}");
        }
        Ok(())
    }

    /// Fails unless the value is allowed. The error calls the setting `label`.
    pub(super) fn check(&self, values: &Values, label: &str) -> Result<()> {
        if let Err(complaint) = (self.check)(values) {
            let value = self.value(values).unwrap_or_default();
            fail!(InvalidInput, "{label} is {value}, {complaint}");
        }
        Ok(())
    }
}
