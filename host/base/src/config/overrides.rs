//! How variables override settings: ours always, and NCCL's where nothing else gave a value.

use super::env::{Variables, parse_count};
use super::{Backend, Config, ProxyCpus, Transport};
use crate::error::Result;
use std::path::PathBuf;

impl Config {
    pub(super) fn with(
        mut self,
        variables: &Variables<impl Fn(&str) -> Option<String>>,
    ) -> Result<Self> {
        self.read_ours(variables)?;
        self.read_simulation(variables)?;
        self.read_nccls(variables)?;
        self.check()?;
        Ok(self)
    }

    fn read_ours(&mut self, variables: &Variables<impl Fn(&str) -> Option<String>>) -> Result<()> {
        // Reads a variable with a method of `Variables`, and stores its value if it is set.
        macro_rules! read {
            ($field:ident = $method:ident($name:literal $(, $argument:expr)*)) => {
                if let Some(value) = variables.$method($name $(, $argument)*)? {
                    self.$field = value.into();
                    self.sources.insert($name, $name);
                }
            };
        }
        let backend = |text: &str| text.parse::<Backend>().ok();
        let transport = |text: &str| text.parse::<Transport>().ok();
        let list = |text: &str| Some(text.to_owned());
        let key = |text: &str| u16::try_from(parse_count(text)?).ok();
        let gid_index = |text: &str| match &*text.to_lowercase() {
            "auto" | "-1" => Some(None),
            _ => parse_count(text).map(Some),
        };
        read!(backend = parse("GIN_BACKEND", &Backend::choices(), backend));
        read!(gpu = count("GIN_GPU"));
        read!(transport = parse("GIN_TRANSPORT", &Transport::choices(), transport));
        read!(allow_fallback = switch("GIN_ALLOW_FALLBACK"));
        read!(pretend_node_size = count("GIN_PRETEND_NODE_SIZE"));
        read!(timeout = duration("GIN_TIMEOUT"));
        read!(peer_timeout = duration("GIN_PEER_TIMEOUT"));
        read!(contexts = count("GIN_CONTEXTS"));
        read!(signals = count("GIN_SIGNALS"));
        read!(ring_depth = count("GIN_RING_DEPTH"));
        read!(queue_depth = count("GIN_QUEUE_DEPTH"));
        read!(max_message = count("GIN_MAX_MESSAGE"));
        read!(proxy_threads = count("GIN_PROXY_THREADS"));
        read!(proxy_spin = switch("GIN_PROXY_SPIN"));
        read!(proxy_cpus = parse("GIN_PROXY_CPUS", &ProxyCpus::accepts(), ProxyCpus::parse));
        read!(dump_dir = parse("GIN_DUMP_DIR", "a folder", |text| Some(PathBuf::from(text))));
        read!(socket_ifname = parse("GIN_SOCKET_IFNAME", "a list of interfaces", list));
        read!(tcp_sockets = count("GIN_TCP_SOCKETS"));
        read!(ib_disable = switch("GIN_IB_DISABLE"));
        read!(ib_hca = parse("GIN_IB_HCA", "a list of devices", list));
        read!(ib_gid_index = parse("GIN_IB_GID_INDEX", "0 to 255, or auto", gid_index));
        read!(ib_tc = count("GIN_IB_TC"));
        read!(ib_sl = count("GIN_IB_SL"));
        read!(ib_pkey = parse("GIN_IB_PKEY", "a 16-bit partition key, such as 0x8001", key));
        read!(ib_timeout = count("GIN_IB_TIMEOUT"));
        read!(ib_retries = count("GIN_IB_RETRIES"));
        read!(ib_failover = switch("GIN_IB_FAILOVER"));
        Ok(())
    }

    pub(super) fn read_simulation(
        &mut self,
        variables: &Variables<impl Fn(&str) -> Option<String>>,
    ) -> Result<()> {
        self.seed = variables.count("GIN_SEED")?.map(|seed| seed as u64).or(self.seed);
        self.trace = variables.text("GIN_TRACE").map(PathBuf::from).or(self.trace.take());
        Ok(())
    }

    fn read_nccls(&mut self, variables: &Variables<impl Fn(&str) -> Option<String>>) -> Result<()> {
        // Stores NCCL's variable, if ours has no value and that one has.
        macro_rules! inherit {
            ($field:ident, $ours:literal, $theirs:literal, $accepts:literal, $parse:expr) => {
                if self.sources.get($ours) != Some(&$ours)
                    && let Some(value) = variables.parse($theirs, $accepts, $parse)?
                {
                    self.$field = value;
                    self.sources.insert($ours, $theirs);
                }
            };
        }
        let list = |text: &str| Some(Some(text.to_owned()));
        let number = |text: &str| usize::try_from(parse_c_integer(text)?).ok();
        let automatic = |text: &str| parse_c_integer(text).map(|value| value.try_into().ok());
        let or_zero = |text: &str| automatic(text).map(Option::unwrap_or_default);
        let switch = |text: &str| parse_c_integer(text).map(|value| value != 0);
        // NCCL documents both 0 and everything above 31 as no timeout.
        let timeout = |text: &str| number(text).map(|power| if power > 31 { 0 } else { power });
        // Cluster recipes ask for more retries than the three bits of a queue pair can hold.
        let retries = |text: &str| number(text).map(|count| count.min(7));
        let index = |text: &str| u16::try_from(number(text)?).ok().map(Some);
        inherit!(socket_ifname, "GIN_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "a list", list);
        inherit!(ib_disable, "GIN_IB_DISABLE", "NCCL_IB_DISABLE", "1 or 0", switch);
        inherit!(ib_hca, "GIN_IB_HCA", "NCCL_IB_HCA", "a list", list);
        inherit!(ib_gid_index, "GIN_IB_GID_INDEX", "NCCL_IB_GID_INDEX", "-1 to 255", automatic);
        inherit!(ib_tc, "GIN_IB_TC", "NCCL_IB_TC", "-1 to 255", or_zero);
        inherit!(ib_sl, "GIN_IB_SL", "NCCL_IB_SL", "-1 to 15", or_zero);
        inherit!(ib_pkey_index, "GIN_IB_PKEY", "NCCL_IB_PKEY", "the index of a key", index);
        inherit!(ib_timeout, "GIN_IB_TIMEOUT", "NCCL_IB_TIMEOUT", "0 to 31", timeout);
        inherit!(ib_retries, "GIN_IB_RETRIES", "NCCL_IB_RETRY_CNT", "0 to 7", retries);
        Ok(())
    }
}

/// As `strtoll` does for NCCL: a leading `0x` is hexadecimal, and a leading `0` octal.
fn parse_c_integer(text: &str) -> Option<i64> {
    match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => i64::from_str_radix(digits, 16).ok(),
        None => i64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }).ok(),
    }
}
