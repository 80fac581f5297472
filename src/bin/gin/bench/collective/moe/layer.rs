//! Timing a layer with stand-in experts.

use super::super::report::{Report, Row};
use super::super::timer::Timer;
use super::batch::Batch;
use super::{Mode, Settings};
use crate::bench::gather;
use gin_kernels::experts::{apply_gains, copy_bytes};
use gin_rt::collectives::{Dispatched, Moe, MoeOptions, TokenFormat};
use gin_rt::device::Bf16;
use gin_rt::{Backend, Buffer, Bytes, Communicator, Grid, Result, Stream};
use std::cell::RefCell;

/// What each block of the plain copy moves.
const COPIED_BY_BLOCK: usize = 16 << 10;

struct Layer<'a, T> {
    comm: &'a Communicator,
    settings: &'a Settings,
    moe: Moe<T>,
    tokens: Buffer<Bf16>,
    ids: Buffer<i32>,
    weights: Buffer<f32>,
    sums: Buffer<Bf16>,
    dispatched: RefCell<Option<Dispatched>>,
}

pub fn measure<T: TokenFormat>(
    comm: &Communicator,
    settings: &Settings,
    timer: &Timer,
    report: &mut Report,
) -> Result<()> {
    let Settings { tokens, hidden, topk, experts, mode, is_fp8, .. } = *settings;
    let layer = Layer::<T>::new(comm, settings)?;
    let batches = [0, 1].map(|round| Batch::new(settings, 2 * comm.rank() as u64 + round));
    let copy_rate = copy_rate(comm, timer)?;
    let own_outputs = comm.buffer(layer.moe.outputs().len())?;
    let mode = format!("{mode:?}").to_lowercase();
    let dtype = if is_fp8 { "fp8" } else { "bf16" };
    report.note(&format!(
        "{mode}, {dtype}, {tokens} tokens a rank, hidden {hidden}, top-{topk} of {experts} experts. The plan takes {} MiB a rank.",
        layer.moe.bytes() >> 20
    ))?;
    if let Some(rate) = copy_rate {
        report.note(&format!("The floor is a rank's reads and writes at the {rate:.0} GB/s of its plain copy, while all ranks copy."))?;
    }

    // A rank's own tokens, as many rows as it sends or gets on average, and those as outputs.
    let own = 2 * tokens * hidden;
    let rows = tokens * topk * if is_fp8 { hidden + 4 * hidden.div_ceil(128) } else { 2 * hidden };
    let outputs = topk * own;
    let ranks = comm.world_size() as f64;
    for (in_place, to) in [(false, &own_outputs), (true, layer.moe.outputs())] {
        let dispatch = |stream: &Stream| layer.dispatch(stream);
        let compute = |stream: &Stream| layer.compute(stream, to);
        let combine = |stream: &Stream| layer.combine(stream, to);
        // Rounds repeat their data, so a step with other data shows that none is stale.
        layer.load(&batches[0])?;
        let crossed = [
            layer.crossed(&dispatch)?,
            layer.crossed(&|stream| compute(stream).and_then(|()| combine(stream)))?,
        ];
        let wrong = batches[0].wrong(settings, &layer.sums.to_vec()?);
        layer.load(&batches[1])?;
        let [sent, _, returned] = timer.time([&dispatch, &compute, &combine])?;
        let wrong = wrong + batches[1].wrong(settings, &layer.sums.to_vec()?);
        let phases = match in_place {
            false => vec![
                ("dispatch", sent, rows, own + rows, crossed[0], 0),
                ("combine", returned, outputs, own + 3 * outputs, crossed[1], wrong),
            ],
            true => vec![("in-place", returned, outputs, own + outputs, crossed[1], wrong)],
        };
        for (phase, timing, bytes, moved, crossed, wrong) in phases {
            let row = Row::new(bytes, timing, (ranks - 1.0) / ranks, wrong)
                .with("phase", phase)
                .with("mode", &*mode)
                .with("dtype", dtype);
            let row = row.with("floor_us", copy_rate.map(|rate| moved as f64 / 1e3 / rate));
            let row = row.with(
                "descriptors_per_token",
                crossed.map(|it| it[0] as f64 / ranks / tokens as f64),
            );
            report.row(row.with("network_bytes", crossed.map(|it| it[1])))?;
        }
    }
    Ok(())
}

/// The GB/s, read and written, of a rank's copy that is far larger than the caches. Simulated copies take no time.
fn copy_rate(comm: &Communicator, timer: &Timer) -> Result<Option<f64>> {
    let (len, threads) = match comm.placement().backend {
        Backend::Sim => return Ok(None),
        Backend::Cuda => (256 << 20, 256),
        _ => (16 << 20, 1),
    };
    let to = comm.buffer::<u8>(len)?;
    let from = comm.buffer::<u8>(len)?;
    let each = if threads == 1 { len / 2 } else { COPIED_BY_BLOCK };
    let grid = Grid::new(len / each, threads).independent_blocks();
    let [copy] = timer.time([&|stream| stream.launch::<copy_bytes>(grid, (&to, &from, each))])?;
    Ok(Some(2.0 * len as f64 / 1e3 / copy.p50_us))
}

impl<'a, T: TokenFormat> Layer<'a, T> {
    fn new(comm: &'a Communicator, settings: &'a Settings) -> Result<Self> {
        let Settings { tokens, hidden, topk, experts, mode, sms, .. } = *settings;
        let options = match mode {
            Mode::Decode => MoeOptions::decode(),
            // Twice the busiest rank's even share, and more for small shapes, which vary more.
            Mode::Prefill => {
                let share = comm.world_size() * tokens * topk * experts.div_ceil(comm.world_size());
                MoeOptions::prefill().capacity(2 * share / experts.max(1) + 64)
            }
        };
        let options = options.tokens(tokens).hidden(hidden).topk(topk).experts(experts);
        Ok(Self {
            moe: Moe::new(comm, &comm.world()?, &sms.into_iter().fold(options, MoeOptions::sms))?,
            tokens: comm.buffer(tokens * hidden)?,
            ids: comm.buffer(tokens * topk)?,
            weights: comm.buffer(tokens * topk)?,
            sums: comm.buffer(tokens * hidden)?,
            dispatched: RefCell::new(None),
            comm,
            settings,
        })
    }

    fn load(&self, batch: &Batch) -> Result<()> {
        self.tokens.write(0, &batch.tokens)?;
        self.ids.write(0, &batch.ids)?;
        self.weights.write(0, &batch.weights)
    }

    fn dispatch(&self, stream: &Stream) -> Result<()> {
        let dispatched =
            self.moe.dispatch(stream, &self.tokens, &self.ids, self.settings.tokens)?;
        self.dispatched.replace(Some(dispatched));
        Ok(())
    }

    fn compute(&self, stream: &Stream, outputs: &Buffer<Bf16>) -> Result<()> {
        let moe = &self.moe;
        let grid = self.comm.sms().map_or(Grid::new(2, 1), |sms| Grid::new(2 * sms, 512));
        let first = moe.local_experts().start;
        let rows = Bytes(moe.received());
        let args = (first, moe.pitch(), moe.counts(), moe.offsets(), rows, moe.scales(), outputs);
        stream.launch::<apply_gains>(grid.independent_blocks(), args)
    }

    fn combine(&self, stream: &Stream, outputs: &Buffer<Bf16>) -> Result<()> {
        let combine =
            |it: Dispatched| self.moe.combine(stream, outputs, &self.weights, &it, &self.sums);
        self.dispatched.take().map_or(Ok(()), combine)
    }

    /// Collective. Runs `work`, and gives the descriptors and bytes that all ranks' proxies handled for it.
    fn crossed(&self, work: &dyn Fn(&Stream) -> Result<()>) -> Result<Option<[u64; 2]>> {
        let comm = self.comm;
        let before = self.comm.proxied();
        work(comm.stream()).and_then(|()| comm.stream().synchronize())?;
        let own = before
            .zip(comm.proxied())
            .map(|(before, after)| [0, 1].map(|at| after[at].wrapping_sub(before[at])));
        Ok(gather(comm, own.as_ref())?.into_iter().reduce(|a, b| [a[0] + b[0], a[1] + b[1]]))
    }
}
