//! `gin bench moe`: dispatch and combine, each beside the time in which a plain copy moves as many bytes.

mod batch;
mod layer;
mod settings;

use super::rows::{self, Measurement};
use super::timer::Timer;
use crate::collectives::TokenFormat;
use crate::command::bench::benchmark::{Benchmark, Rounds, Suite};
use crate::command::bench::flags::value_name;
use crate::command::bench::report::Report;
use crate::device::{Bf16, F8E4M3};
use crate::report::Timing;
use crate::{Backend, Buffer, Communicator, Grid, Result, Stream};
use batch::Batch;
use gin_kernels::experts::copy_bytes;
use layer::{Layer, ProxyTraffic};
use settings::{Settings, Sweep};

pub const MOE: Benchmark = Benchmark {
    names: &["moe"],
    about: "MoE dispatch and combine, beside a copy of as many bytes",
    flags: &["tokens", "hidden", "skew", "topk", "experts", "mode", "variant", "dtype", "sms"],
    iters: 100,
    checked_unit: "elements",
    prepare: |request| Ok(Box::new(Sweep::new(request)?)),
};

impl Suite for Sweep {
    fn run(&self, comm: &Communicator, rounds: Rounds, report: &mut Report) -> Result<()> {
        let timer = rows::begin(comm, rounds, report)?;
        let copy_rate = copy_rate(comm, &timer)?;
        if let Some(rate) = copy_rate {
            report.note(&format!("The floor is a rank's reads and writes at the {rate:.0} GB/s of its plain copy, while all ranks copy."))?;
        }
        for settings in &self.0 {
            if settings.is_fp8 {
                measure::<F8E4M3>(comm, settings, &timer, copy_rate, report)?;
            } else {
                measure::<Bf16>(comm, settings, &timer, copy_rate, report)?;
            }
        }
        Ok(())
    }
}

/// What was measured of one dispatch or combine.
#[derive(Clone, Copy)]
struct Call {
    timing: Timing,
    traffic: Option<ProxyTraffic>,
    wrong: u64,
}

fn measure<T: TokenFormat>(
    comm: &Communicator,
    settings: &Settings,
    timer: &Timer,
    copy_rate: Option<f64>,
    report: &mut Report,
) -> Result<()> {
    let Settings { tokens, hidden, topk, experts, skew, is_fp8, .. } = *settings;
    let layer = Layer::<T>::new(comm, settings)?;
    let batches = [0, 1].map(|index| Batch::new(settings, 2 * comm.rank() as u64 + index));
    let own_outputs = comm.buffer(layer.moe.outputs().len())?;

    let mode = value_name(settings.mode);
    let variant = value_name(settings.variant);
    let dtype = if is_fp8 { "fp8" } else { "bf16" };
    report.note(&format!(
        "{mode}, {variant}, {dtype}, {tokens} tokens a rank, hidden {hidden}, top-{topk} of {experts} experts, skew {skew}. The plan takes {} MiB a rank.",
        layer.moe.bytes() >> 20
    ))?;

    // `floor_bytes` is what a rank must read and write for the call.
    let ranks = comm.world_size() as f64;
    let mut add_row = |phase: &str, call: Call, bytes: usize, floor_bytes: usize| {
        let Call { timing, traffic, wrong } = call;
        let mut row = report.new_row();
        row.column("phase", phase);
        row.column("mode", &mode);
        row.column("dtype", dtype);
        row.field("variant", &variant);
        row.field("tokens", tokens);
        row.field("hidden", hidden);
        row.field("topk", topk);
        row.field("experts", experts);
        row.field("skew", skew);
        row.column("floor_us", copy_rate.map(|rate| floor_bytes as f64 / 1e3 / rate));
        let descriptors = traffic.map(|traffic| traffic.descriptors as f64);
        row.column("descriptors_per_token", descriptors.map(|all| all / ranks / tokens as f64));
        row.column("network_bytes", traffic.map(|traffic| traffic.bytes));
        let bus_factor = (ranks - 1.0) / ranks;
        Measurement { bytes, timing, calls: 1, bus_factor, wrong }.report(row, report)
    };

    let [dispatch, combine] = measure_calls(&layer, settings, &batches, &own_outputs, timer)?;
    // A rank has its own tokens, and as many outputs as it receives rows.
    let rows = layer.average_rows()?;
    let token_bytes = tokens * hidden * size_of::<Bf16>();
    let row_bytes = hidden * size_of::<T>() + 4 * layer.scale_words();
    let received_bytes = rows * row_bytes;
    let output_bytes = rows * hidden * size_of::<Bf16>();

    add_row("dispatch", dispatch, received_bytes, token_bytes + received_bytes)?;
    // This combine first pushes or copies the outputs, so it reads them twice and writes them once.
    add_row("combine", combine, output_bytes, token_bytes + 3 * output_bytes)?;

    let [_, in_place] = measure_calls(&layer, settings, &batches, layer.moe.outputs(), timer)?;
    add_row("in-place", in_place, output_bytes, token_bytes + output_bytes)
}

/// Collective. Measures a dispatch and a combine, between which the experts write to `outputs`.
fn measure_calls<T: TokenFormat>(
    layer: &Layer<T>,
    settings: &Settings,
    batches: &[Batch; 2],
    outputs: &Buffer<Bf16>,
    timer: &Timer,
) -> Result<[Call; 2]> {
    let dispatch = |stream: &Stream| layer.dispatch(stream);
    let compute = |stream: &Stream| layer.compute(stream, outputs);
    let combine = |stream: &Stream| layer.combine(stream, outputs);

    // All timed rounds have the same data. One step on other data comes first, so that a stale result shows.
    layer.load(&batches[0])?;
    let dispatch_traffic = layer.run_counting_traffic(&[&dispatch])?;
    let combine_traffic = layer.run_counting_traffic(&[&compute, &combine])?;
    let mut wrong = batches[0].count_wrong(settings, &layer.sums()?);

    layer.load(&batches[1])?;
    let [dispatch_timing, _, combine_timing] = timer.time([&dispatch, &compute, &combine])?;
    wrong += batches[1].count_wrong(settings, &layer.sums()?);
    Ok([
        // Only the final sums are checked, so a dispatch's errors show in its combine's count.
        Call { timing: dispatch_timing, traffic: dispatch_traffic, wrong: 0 },
        Call { timing: combine_timing, traffic: combine_traffic, wrong },
    ])
}

/// Collective. The GB/s, read plus written, at which a rank makes a plain copy that is far larger than
/// the caches. There is none in the simulator, where copies take no time.
fn copy_rate(comm: &Communicator, timer: &Timer) -> Result<Option<f64>> {
    let (bytes, bytes_per_block, threads) = match comm.placement().backend {
        Backend::Sim => return Ok(None),
        Backend::Cuda => (256 << 20, 16 << 10, 256),
        _ => (16 << 20, 8 << 20, 1),
    };
    let to = comm.buffer::<u8>(bytes)?;
    let from = comm.buffer::<u8>(bytes)?;
    let grid = Grid::new(bytes / bytes_per_block, threads).independent_blocks();
    let copy = |stream: &Stream| stream.launch::<copy_bytes>(grid, (&to, &from, bytes_per_block));
    let [timing] = timer.time([&copy])?;
    Ok(Some(2.0 * bytes as f64 / 1e3 / timing.p50_us))
}
