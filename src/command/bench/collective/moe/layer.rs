//! A MoE layer whose experts only scale their tokens.

use super::batch::Batch;
use super::settings::Settings;
use crate::collectives::{
    Dispatched, Moe, MoeOptions, RowLayout, ScaleFormat, TokenFormat, Tokens, TopK,
};
use crate::command::bench::collective::timer::Phase;
use crate::command::bench::flags::{MoeMode, MoeVariant};
use crate::command::bench::gather::gather;
use crate::device::Bf16;
use crate::{Buffer, Bytes, Communicator, Grid, Result, Stream};
use gin_kernels::experts::{RowFormat, apply_gains, gain};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;

/// One rank's plan and tensors. The experts get their tokens as `T`.
pub struct Layer<'a, T> {
    comm: &'a Communicator,
    settings: &'a Settings,
    pub moe: Moe<T>,
    tokens: Buffer<Bf16>,
    ids: Buffer<i32>,
    /// The same ids.
    wide_ids: Buffer<i64>,
    /// What each local expert multiplies by.
    gains: Buffer<f32>,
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

/// Collective. Makes a plan with the `options` of its shape, and those of its variant.
fn plan<T: TokenFormat>(
    comm: &Communicator,
    settings: &Settings,
    options: MoeOptions,
) -> Result<Moe<T>> {
    let options = match settings.variant {
        MoeVariant::Plain | MoeVariant::Halves => options,
        MoeVariant::Ordered => options.ordered(true),
        MoeVariant::Replicas => options.expert_slots(settings.experts + comm.world_size()),
        MoeVariant::ByRank => options.layout(RowLayout::ByRank),
        MoeVariant::CrossOnce => options.cross_once(true),
        MoeVariant::Columns => options.scales_by_column(true),
        MoeVariant::Ue8m0 => options.scales_by_column(true).scale_format(ScaleFormat::Ue8m0),
    };
    let mut moe = Moe::new(comm, &comm.world()?, &options)?;
    if settings.variant == MoeVariant::Replicas {
        // Each rank's spare slot gets one of the most popular experts.
        let mut map = moe.expert_map().to_vec();
        for (spare, slot) in map.iter_mut().filter(|slot| **slot == -1).enumerate() {
            *slot = (spare % settings.experts) as i32;
        }
        moe.set_expert_map(&map)?;
    }
    Ok(moe)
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
        let moe = plan(comm, settings, options)?;
        let expert_in = |slot: usize| moe.expert_map().get(slot).map_or(slot, |&it| it as usize);
        let gains = Vec::from_iter(moe.local_experts().map(|slot| gain(expert_in(slot))));
        Ok(Self {
            comm,
            settings,
            moe,
            wide_ids: comm.buffer(tokens * topk)?,
            gains: comm.buffer_from(&gains)?,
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
        self.wide_ids.write(0, &Vec::from_iter(batch.ids.iter().map(|&id| i64::from(id))))?;
        self.weights.write(0, &batch.weights)
    }

    /// The result of the last combine.
    pub fn sums(&self) -> Result<Vec<Bf16>> {
        self.sums.to_vec()
    }

    /// Collective. The rows that a rank got in the last dispatch, on average.
    pub fn average_rows(&self) -> Result<usize> {
        let own: u64 = self.moe.counts().to_vec()?.into_iter().map(u64::from).sum();
        let all: u64 = gather(self.comm, Some(&own))?.into_iter().sum();
        Ok(all as usize / self.comm.world_size())
    }

    /// The words of a row's scales.
    pub fn scale_words(&self) -> usize {
        (self.moe.scales().len() + self.moe.packed_scales().len()) / self.moe.rows().max(1)
    }

    pub fn dispatch(&self, stream: &Stream) -> Result<()> {
        let Settings { tokens, variant, .. } = *self.settings;
        let mut topk = TopK::i32(&self.ids, tokens);
        if variant.has_column_scales() {
            topk = TopK::i64(&self.wide_ids, tokens);
        } else if variant == MoeVariant::ByRank {
            topk = topk.weights(&self.weights);
        }
        let tokens = Tokens::bf16(&self.tokens);
        let dispatched = if variant == MoeVariant::Halves {
            let sent = self.moe.dispatch_send_with(stream, tokens, topk)?;
            self.moe.dispatch_receive(stream, &sent)?
        } else {
            self.moe.dispatch_with(stream, tokens, topk)?
        };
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
        let is_packed = self.settings.variant == MoeVariant::Ue8m0;
        let scales = if is_packed { moe.packed_scales().untyped() } else { moe.scales().untyped() };
        let format = RowFormat {
            pitch: moe.pitch(),
            topk: self.settings.topk,
            scale_words: self.scale_words(),
            scale_stride: moe.scale_stride(),
            is_packed: is_packed.into(),
        };
        let rows = Bytes(moe.received());
        let args = (
            format,
            &self.gains,
            moe.counts(),
            moe.offsets(),
            rows,
            scales,
            moe.row_ids(),
            moe.row_weights(),
            outputs,
        );
        stream.launch::<apply_gains>(grid.independent_blocks(), args)
    }

    pub fn combine(&self, stream: &Stream, outputs: &Buffer<Bf16>) -> Result<()> {
        let Some(dispatched) = self.dispatched.take() else { return Ok(()) };
        if self.settings.variant == MoeVariant::ByRank {
            return self.moe.combine_unweighted(stream, outputs, &dispatched, &self.sums);
        } else if self.settings.variant == MoeVariant::Halves {
            let sent = self.moe.combine_send(stream, outputs, &self.weights, &dispatched)?;
            return self.moe.combine_receive(stream, &sent, &self.sums);
        }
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
