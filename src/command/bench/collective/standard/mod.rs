//! The benchmarks of the standard collectives. Sizes and bandwidths are defined as in nccl-tests.

mod case;
mod data;

use super::rows::{self, Measurement};
use super::timer::Timer;
use crate::collectives::{Standard, StandardOptions};
use crate::command::bench::benchmark::{Benchmark, Request, Rounds, Suite};
use crate::command::bench::flags::{Dtype, Op, value_name};
use crate::command::bench::report::Report;
use crate::device::{Bf16, F16};
use crate::{Backend, Communicator, Result, Stream};
use case::{Case, Kind};
use data::{Data, Element};

const COPY_FLAGS: &[&str] =
    &["sizes", "dtype", "sms", "scratch", "calls", "windows", "low-latency-limit"];
const REDUCTION_FLAGS: &[&str] =
    &["sizes", "dtype", "sms", "scratch", "calls", "windows", "low-latency-limit", "op"];

pub const ALL_TO_ALL: Benchmark = Benchmark {
    names: &["alltoall", "all-to-all", "all_to_all"],
    about: "Every rank sends a piece to each",
    flags: COPY_FLAGS,
    iters: 20,
    checked_unit: "elements",
    prepare: |request| Settings::prepare(Kind::AllToAll, request),
};
pub const ALL_TO_ALL_V: Benchmark = Benchmark {
    names: &["alltoallv", "all-to-all-v", "all_to_all_v"],
    about: "The same with uneven pieces, whose counts are on the device",
    flags: &["sizes", "dtype", "sms", "scratch", "calls", "low-latency-limit"],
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
    flags: REDUCTION_FLAGS,
    prepare: |request| Settings::prepare(Kind::ReduceScatter, request),
    ..ALL_TO_ALL
};
pub const ALL_REDUCE: Benchmark = Benchmark {
    names: &["allreduce", "all-reduce", "all_reduce"],
    about: "Each rank gets all of that reduction",
    prepare: |request| Settings::prepare(Kind::AllReduce, request),
    ..REDUCE_SCATTER
};

/// The flags of one of these benchmarks. The defaults of `sizes` and `calls` depend on the backend, so they
/// are filled in later.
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
        let flags = &request.flags.collective;
        let mut options = StandardOptions::default();
        if let Some(sms) = flags.sms {
            options = options.sms(sms);
        }
        if let Some(bytes) = flags.scratch {
            options = options.scratch_bytes(bytes);
        }
        if let Some(bytes) = flags.low_latency_limit {
            options = options.low_latency_limit(bytes);
        }
        Ok(Box::new(Self {
            kind,
            dtype: flags.element_type()?,
            op: flags.op.unwrap_or(Op::Sum),
            sizes: request.sizes().map(Vec::from),
            calls: flags.calls,
            windows: flags.windows,
            options,
        }))
    }

    fn measure<T: Element>(
        &self,
        comm: &Communicator,
        timer: &Timer,
        report: &mut Report,
    ) -> Result<()> {
        let plan = Standard::new(comm, &comm.world()?, &self.options)?;
        let backend = comm.placement().backend;
        let calls = self.calls.unwrap_or(if backend == Backend::Cuda { 20 } else { 2 });
        let sizes = self.sizes.clone().unwrap_or_else(|| default_sizes(backend));
        report.note(&format!("Calls in a row in each round: {calls}. Times are for one."))?;
        for bytes in report.progress().sizes(&sizes) {
            let case = Case::new(self.kind, self.op, comm, bytes / size_of::<T>());
            let data = Data::<T>::new(comm, &case, self.windows)?;
            let call = |stream: &Stream| data.queue(&plan, stream);
            data.fill(0)?;
            let [timing] = timer.time_calls(calls, [&call])?;
            let mut wrong = data.count_wrong(0)?;

            // All rounds had the same data, which would hide a call that gave an earlier call's result.
            data.fill(1)?;
            comm.host_barrier()?;
            call(comm.stream())?;
            comm.stream().synchronize()?;
            wrong += data.count_wrong(1)?;

            let is_reduction = matches!(self.kind, Kind::ReduceScatter | Kind::AllReduce);
            let mut row = report.new_row();
            row.column("dtype", value_name(self.dtype));
            row.column("op", is_reduction.then(|| value_name(self.op)));
            row.column("memory", if self.windows { "windows" } else { "buffers" });
            let bytes = case.longer_len() * size_of::<T>();
            let bus_factor = case.bus_factor();
            Measurement { bytes, timing, calls, bus_factor, wrong }.report(row, report)?;
        }
        Ok(())
    }
}

impl Suite for Settings {
    fn run(&self, comm: &Communicator, rounds: Rounds, report: &mut Report) -> Result<()> {
        let timer = rows::begin(comm, rounds, report)?;
        match self.dtype {
            Dtype::F32 => self.measure::<f32>(comm, &timer, report),
            Dtype::F64 => self.measure::<f64>(comm, &timer, report),
            Dtype::F16 => self.measure::<F16>(comm, &timer, report),
            Dtype::Bf16 => self.measure::<Bf16>(comm, &timer, report),
            Dtype::I32 => self.measure::<i32>(comm, &timer, report),
            Dtype::I64 => self.measure::<i64>(comm, &timer, report),
        }
    }
}

fn default_sizes(backend: Backend) -> Vec<usize> {
    let from_1k_up_to = |last: usize| (10..=last).step_by(2).map(|power| 1 << power).collect();
    match backend {
        Backend::Sim => vec![256, 16 << 10],
        Backend::Cuda => from_1k_up_to(26),
        _ => from_1k_up_to(20),
    }
}
