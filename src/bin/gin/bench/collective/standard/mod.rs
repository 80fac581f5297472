//! The benchmarks of the standard set, with sizes and bandwidths as nccl-tests has them.

mod case;
mod data;

use super::report::{Report, Row};
use super::timer::Timer;
use super::{Benchmark, Request, Suite};
use crate::bench::usage;
use crate::sizes::{parse_count, parse_size};
use case::{Case, Kind, Op};
use clap::{Args, ValueEnum};
use data::{Data, Element};
use gin_rt::collectives::{Standard, StandardOptions};
use gin_rt::device::{Bf16, F16};
use gin_rt::{Backend, Communicator, Result, Stream};

const COPYING: &[&str] =
    &["sizes", "dtype", "sms", "scratch", "calls", "windows", "low-latency-limit"];
const REDUCING: &[&str] =
    &["sizes", "dtype", "sms", "scratch", "calls", "windows", "low-latency-limit", "op"];

pub const ALL_TO_ALL: Benchmark = Benchmark {
    names: &["alltoall", "all-to-all", "all_to_all"],
    about: "Every rank sends a piece to each",
    flags: COPYING,
    iters: 20,
    prepare: |request| Settings::prepare(Kind::AllToAll, request),
};
pub const ALL_TO_ALL_V: Benchmark = Benchmark {
    names: &["alltoallv", "all-to-all-v", "all_to_all_v"],
    about: "The same with uneven pieces, whose counts are on the device",
    flags: &["sizes", "dtype", "sms", "scratch", "calls"],
    prepare: |request| Settings::prepare(Kind::AllToAllV, request),
    ..ALL_TO_ALL
};
pub const ALL_GATHER: Benchmark = Benchmark {
    names: &["allgather", "all-gather", "all_gather"],
    about: "Every rank sends one piece to all",
    prepare: |request| Settings::prepare(Kind::AllGather, request),
    ..ALL_TO_ALL
};
pub const BROADCAST: Benchmark = Benchmark {
    names: &["broadcast"],
    about: "Rank 0 sends its data to all",
    prepare: |request| Settings::prepare(Kind::Broadcast, request),
    ..ALL_TO_ALL
};
pub const REDUCE_SCATTER: Benchmark = Benchmark {
    names: &["reduce-scatter", "reducescatter", "reduce_scatter"],
    about: "Each rank gets a piece of the reduction of all ranks' data",
    flags: REDUCING,
    prepare: |request| Settings::prepare(Kind::ReduceScatter, request),
    ..ALL_TO_ALL
};
pub const ALL_REDUCE: Benchmark = Benchmark {
    names: &["allreduce", "all-reduce", "all_reduce"],
    about: "Each rank gets all of that reduction",
    prepare: |request| Settings::prepare(Kind::AllReduce, request),
    ..REDUCE_SCATTER
};

#[derive(Args)]
#[group(id = "standard")]
pub struct Flags {
    /// The reduction [default: sum]
    #[arg(long, ignore_case = true)]
    op: Option<Op>,
    /// Calls in a row in each round [default: 20 on a GPU, otherwise 2]
    #[arg(long, value_name = "N", value_parser = parse_calls)]
    calls: Option<usize>,
    /// Keep the data in windows instead of buffers
    #[arg(long)]
    windows: bool,
    /// The plan's scratch memory [default: 32M]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    scratch: Option<usize>,
    /// The longest piece that goes by packets [default: the plan's own choice]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    low_latency_limit: Option<usize>,
}

fn parse_calls(text: &str) -> Result<usize, String> {
    let calls = parse_count(text).ok().filter(|calls| (1..=1024).contains(calls));
    calls.ok_or(format!("`{text}` is not a count from 1 to 1024"))
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Dtype {
    F32,
    F64,
    F16,
    Bf16,
    I32,
    I64,
}

#[derive(Debug)]
struct Settings {
    kind: Kind,
    dtype: Dtype,
    op: Op,
    sizes: Option<Vec<usize>>,
    calls: Option<usize>,
    windows: bool,
    options: StandardOptions,
}

impl Settings {
    fn prepare(kind: Kind, request: &Request) -> Result<Box<dyn Suite>> {
        let shared = request.flags;
        let own = &request.flags.standard;
        let name = shared.dtype.as_deref().unwrap_or("f32");
        let dtype = Dtype::from_str(name.trim(), true).map_err(|_| {
            usage(format!("--dtype is `{name}`, which is not f32, f64, f16, bf16, i32 or i64"))
        })?;
        let mut options = StandardOptions::default();
        options = shared.sms.into_iter().fold(options, StandardOptions::sms);
        options = own.scratch.into_iter().fold(options, StandardOptions::scratch_bytes);
        options =
            own.low_latency_limit.into_iter().fold(options, StandardOptions::low_latency_limit);
        let sizes = request.sizes.or(request.is_simulated.then_some(&[256, 16 << 10]));
        let sizes = sizes.map(Vec::from);
        let op = own.op.unwrap_or(Op::Sum);
        Ok(Box::new(Self {
            kind,
            dtype,
            op,
            sizes,
            calls: own.calls,
            windows: own.windows,
            options,
        }))
    }

    fn run_as<T: Element>(
        &self,
        comm: &Communicator,
        timer: &Timer,
        report: &mut Report,
    ) -> Result<()> {
        let plan = Standard::new(comm, &comm.world()?, &self.options)?;
        let on_gpu = comm.placement().backend == Backend::Cuda;
        let calls = self.calls.unwrap_or(if on_gpu { 20 } else { 2 });
        let usual = (10..=if on_gpu { 26 } else { 20 }).step_by(2).map(|power| 1 << power);
        let memory = if self.windows { "windows" } else { "buffers" };
        report.note(&format!("Calls in a row in each round: {calls}. Times are for one."))?;
        let sizes = self.sizes.clone().unwrap_or_else(|| usual.collect());
        for bytes in timer.progress.sizes(&sizes) {
            let case = Case::new(self.kind, self.op, comm, bytes / size_of::<T>());
            let data = Data::<T>::new(comm, &case, self.windows)?;
            let call = |stream: &Stream| data.queue(&plan, stream);
            data.fill(0)?;
            let [timing] = timer.time_calls(calls, [&call])?;
            let mut wrong = data.wrong(0)?;
            // The rounds all had the same data, which would hide a call that gave an earlier one's.
            data.fill(1)?;
            comm.host_barrier()?;
            call(comm.stream())?;
            comm.stream().synchronize()?;
            wrong += data.wrong(1)?;
            let op = matches!(self.kind, Kind::ReduceScatter | Kind::AllReduce)
                .then(|| name_of(self.op));
            let row = Row::new(case.total() * size_of::<T>(), timing, case.bus_factor(), wrong);
            report.row(
                row.with("dtype", name_of(self.dtype)).with("op", op).with("memory", memory),
            )?;
        }
        Ok(())
    }
}

impl Suite for Settings {
    fn run(&self, comm: &Communicator, timer: &Timer, report: &mut Report) -> Result<()> {
        match self.dtype {
            Dtype::F32 => self.run_as::<f32>(comm, timer, report),
            Dtype::F64 => self.run_as::<f64>(comm, timer, report),
            Dtype::F16 => self.run_as::<F16>(comm, timer, report),
            Dtype::Bf16 => self.run_as::<Bf16>(comm, timer, report),
            Dtype::I32 => self.run_as::<i32>(comm, timer, report),
            Dtype::I64 => self.run_as::<i64>(comm, timer, report),
        }
    }
}

fn name_of(value: impl ValueEnum) -> Option<String> {
    value.to_possible_value().map(|it| it.get_name().into())
}
