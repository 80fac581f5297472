//! The flags of `gin bench`. Their doc comments are its help text.

use super::output::OutputFlags;
use super::simulated::SimFlags;
use crate::command::parse::{
    List, parse_count, parse_count_up_to, parse_counts, parse_pair, parse_process_grid, parse_size,
    parse_sizes, parse_skews, usage_error,
};
use crate::{Backend, Memory, Result, Transport};
use clap::{Args, ValueEnum};

/// All the flags. One that some benchmark lists in `Benchmark::flags` is refused for the others.
#[derive(Args)]
pub struct Flags {
    /// How many ranks to start [default: 2]
    #[arg(long, value_name = "N")]
    pub ranks: Option<usize>,
    /// Start the ranks as processes instead of threads
    #[arg(long)]
    pub processes: bool,
    /// What runs the kernels: cpu, cuda or sim [default: GIN_BACKEND, or cuda if there is a GPU]
    #[arg(long, value_name = "NAME")]
    pub backend: Option<Backend>,
    /// What carries the data: auto, direct, shm, verbs or tcp [default: GIN_TRANSPORT, or auto]
    #[arg(long, value_name = "NAME")]
    pub transport: Option<Transport>,
    /// Where the windows live
    #[arg(long, default_value = "device", ignore_case = true)]
    pub memory: MemoryFlag,
    /// Message sizes in bytes, such as 8,4K,1M (K is 1,024)
    #[arg(long, value_name = "LIST", value_parser = parse_sizes, num_args = 1)]
    pub sizes: Option<List<usize>>,
    /// Timed rounds for each size [default: 1000 for latencies and barriers, otherwise 20; 5 if simulated]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub iters: Option<usize>,
    /// Rounds before those [default: a tenth as many]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub warmup: Option<usize>,
    /// The rank that starts and times each round, and its peer
    #[arg(long, value_name = "A,B", default_value = "0,1", value_parser = parse_pair)]
    pub pair: [usize; 2],
    /// Spread the puts of bandwidth and rate over this many contexts, each with a proxy thread
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub contexts: Option<usize>,
    /// Group the ranks into pretend nodes of this many [default: GIN_PRETEND_NODE_SIZE]
    #[arg(long, value_name = "N", value_parser = parse_count_up_to::<65_536>)]
    pub ranks_per_node: Option<usize>,
    #[command(flatten)]
    pub output: OutputFlags,
    #[command(flatten)]
    pub collective: CollectiveFlags,
    #[command(flatten)]
    pub sim: SimFlags,
}

/// The flags that only the collectives' benchmarks take.
#[derive(Args)]
#[command(next_help_heading = "For collectives")]
pub struct CollectiveFlags {
    /// The elements' type: f32, f64, f16, bf16, i32 or i64 [default: f32]; for moe, bf16 or fp8 [default: fp8]
    #[arg(long, value_name = "TYPE")]
    pub dtype: Option<String>,
    /// How many SMs each rank may use [default: the plan's own choice]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub sms: Option<usize>,

    /// The reduction [default: sum]
    #[arg(long, ignore_case = true)]
    pub op: Option<Op>,
    /// Calls in a row in each round [default: 20 on a GPU, otherwise 2]
    #[arg(long, value_name = "N", value_parser = parse_count_up_to::<1024>)]
    pub calls: Option<usize>,
    /// Keep the data in windows instead of buffers
    #[arg(long)]
    pub windows: bool,
    /// The plan's scratch memory [default: 32M]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub scratch: Option<usize>,
    /// The longest piece that goes by packets [default: the plan's own choice]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub low_latency_limit: Option<usize>,

    /// For moe: each rank's tokens, such as 1,16,128 [default: 128]
    #[arg(long, value_name = "LIST", value_parser = parse_counts)]
    pub tokens: Option<List<usize>>,
    /// For moe: a token's channels [default: 7168]
    #[arg(long, value_name = "LIST", value_parser = parse_counts)]
    pub hidden: Option<List<usize>>,
    /// For moe: expert number n is chosen in proportion to 1 / (n + 1)^SKEW [default: 0, which is even]
    #[arg(long, value_name = "LIST", value_parser = parse_skews)]
    pub skew: Option<List<f64>>,
    /// For moe: the experts that each token goes to [default: 8]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub topk: Option<usize>,
    /// For moe: the experts of all ranks [default: 256]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub experts: Option<usize>,
    /// For moe: the algorithm [default: prefill above 512 tokens]
    #[arg(long, ignore_case = true)]
    pub mode: Option<MoeMode>,
    /// For moe: options whose cost to measure, each on its own [default: plain]
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    pub variant: Option<Vec<MoeVariant>>,

    /// The halo's width, in points [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_count_up_to::<256>)]
    pub width: Option<usize>,
    /// The fields in one halo exchange [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_count_up_to::<256>)]
    pub fields: Option<usize>,
    /// The rows and columns of ranks in a transpose [default: as square as possible]
    #[arg(long, value_name = "RxC", value_parser = parse_process_grid)]
    pub process_grid: Option<[usize; 2]>,
    /// Make each pencil's own axis its fastest dimension
    #[arg(long)]
    pub axis_contiguous: bool,
}

impl CollectiveFlags {
    /// The type that `--dtype` names, for any benchmark but `moe`.
    pub fn element_type(&self) -> Result<Dtype> {
        let Some(name) = &self.dtype else { return Ok(Dtype::F32) };
        Dtype::from_str(name.trim(), true).map_err(|_| {
            usage_error(format_args!(
                "--dtype is `{name}`, which is not f32, f64, f16, bf16, i32 or i64"
            ))
        })
    }
}

/// The values of `--memory`.
#[derive(Clone, Copy, ValueEnum)]
pub enum MemoryFlag {
    Device,
    Host,
}

impl From<MemoryFlag> for Memory {
    fn from(flag: MemoryFlag) -> Self {
        match flag {
            MemoryFlag::Device => Self::Device,
            MemoryFlag::Host => Self::Host,
        }
    }
}

/// The values of `--dtype`, for any benchmark but `moe`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Dtype {
    F32,
    F64,
    F16,
    Bf16,
    I32,
    I64,
}

/// The values of `--op`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Op {
    Sum,
    Min,
    Max,
}

/// The values of `--mode`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum MoeMode {
    Decode,
    Prefill,
}

/// The values of `--variant`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum MoeVariant {
    Plain,
    Ordered,
    Replicas,
    ByRank,
    CrossOnce,
    Columns,
    Ue8m0,
    Halves,
}

/// A flag's value as it is typed.
pub fn value_name(value: impl ValueEnum) -> String {
    value.to_possible_value().unwrap_or_default().get_name().into()
}
