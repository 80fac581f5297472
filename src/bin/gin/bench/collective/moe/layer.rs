//! A MoE layer whose experts only scale their tokens.

use super::batch::Batch;
use super::settings::Settings;
use crate::bench::collective::timer::Phase;
use crate::bench::flags::MoeMode;
use crate::bench::gather::gather;
use gin_kernels::experts::apply_gains;
use gin_rt::collectives::{Dispatched, Moe, MoeOptions, TokenFormat};
use gin_rt::device::Bf16;
use gin_rt::{Buffer, Bytes, Communicator, Grid, Result, Stream};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;

/// One rank's plan and tensors. The experts get their tokens as `T`.
pub struct Layer<'a, T> {
    comm: &'a Communicator,
    settings: &'a Settings,
    pub moe: Moe<T>,
    tokens: Buffer<Bf16>,
    ids: Buffer<i32>,
    weights: Buffer<f32>,
    sums: Buffer<Bf16>,
    /// What the last dispatch returned, until its combine takes it.
    dispatched: RefCell<Option<Dispatched>>,
}

/// What proxy threads handled for a call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProxyTraffic {
    pub descriptors: u64,
    pub bytes: u64,
}

impl<'a, T: TokenFormat> Layer<'a, T> {
    /// Collective.
    pub fn new(comm: &'a Communicator, settings: &'a Settings) -> Result<Self> {
        let Settings { tokens, hidden, topk, experts, mode, sms, .. } = *settings;
        let mut options = match mode {
            MoeMode::Decode => MoeOptions::decode(),
            MoeMode::Prefill => {
                // Room for twice what the busiest rank gets on average, and a little more for small
                // shapes, which vary more.
                let all_rows = comm.world_size() * tokens * topk;
                let share = (2.0 * settings.busiest_share(comm.world_size())).min(1.0);
                MoeOptions::prefill().capacity((all_rows as f64 * share) as usize + 64)
            }
        };
        options = options.tokens(tokens).hidden(hidden).topk(topk).experts(experts);
        if let Some(sms) = sms {
            options = options.sms(sms);
        }
        Ok(Self {
            comm,
            settings,
            moe: Moe::new(comm, &comm.world()?, &options)?,
            tokens: comm.buffer(tokens * hidden)?,
            ids: comm.buffer(tokens * topk)?,
            weights: comm.buffer(tokens * topk)?,
            sums: comm.buffer(tokens * hidden)?,
            dispatched: RefCell::new(None),
        })
    }

    /// Copies a batch to the device.
    pub fn load(&self, batch: &Batch) -> Result<()> {
        self.tokens.write(0, &batch.tokens)?;
        self.ids.write(0, &batch.ids)?;
        self.weights.write(0, &batch.weights)
    }

    /// The result of the last combine.
    pub fn sums(&self) -> Result<Vec<Bf16>> {
        self.sums.to_vec()
    }

    pub fn dispatch(&self, stream: &Stream) -> Result<()> {
        let dispatched =
            self.moe.dispatch(stream, &self.tokens, &self.ids, self.settings.tokens)?;
        self.dispatched.replace(Some(dispatched));
        Ok(())
    }

    /// Queues the experts' work.
    pub fn compute(&self, stream: &Stream, outputs: &Buffer<Bf16>) -> Result<()> {
        let moe = &self.moe;
        let grid = match self.comm.sms() {
            Some(sms) => Grid::new(2 * sms, 512),
            None => Grid::new(2, 1),
        };
        let first = moe.local_experts().start;
        let rows = Bytes(moe.received());
        let args = (first, moe.pitch(), moe.counts(), moe.offsets(), rows, moe.scales(), outputs);
        stream.launch::<apply_gains>(grid.independent_blocks(), args)
    }

    pub fn combine(&self, stream: &Stream, outputs: &Buffer<Bf16>) -> Result<()> {
        let Some(dispatched) = self.dispatched.take() else { return Ok(()) };
        self.moe.combine(stream, outputs, &self.weights, &dispatched, &self.sums)
    }

    /// Collective. Runs `phases` once, and returns what all ranks' proxies handled for them. The simulator
    /// does not count that.
    pub fn run_counting_traffic(&self, phases: &[Phase]) -> Result<Option<ProxyTraffic>> {
        let comm = self.comm;
        let before = comm.proxied();
        for phase in phases {
            phase(comm.stream())?;
        }
        comm.stream().synchronize()?;
        let own = before.zip(comm.proxied()).map(|(before, after)| ProxyTraffic {
            descriptors: after[0].wrapping_sub(before[0]),
            bytes: after[1].wrapping_sub(before[1]),
        });
        let all = gather(comm, own.as_ref())?;
        Ok(own.is_some().then(|| ProxyTraffic {
            descriptors: all.iter().map(|rank| rank.descriptors).sum(),
            bytes: all.iter().map(|rank| rank.bytes).sum(),
        }))
    }
}
