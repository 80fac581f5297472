//! One rank of a MoE layer whose experts run on the host, checked against the reference.

use super::reference::{self, Batch, round};
use gin_device::{Bf16, F8E4M3};
use gin_rt::collectives::{Dispatched, Moe, MoeOptions, TokenFormat};
use gin_rt::{Buffer, Communicator, Result, Team, Transport};

/// The sizes and the mode of a MoE layer.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub is_prefill: bool,
    pub tokens: usize,
    pub hidden: usize,
    pub topk: usize,
    pub experts: usize,
    pub alignment: usize,
}

impl Shape {
    pub fn options(self) -> MoeOptions {
        let options = if self.is_prefill { MoeOptions::prefill() } else { MoeOptions::decode() };
        let options = options.tokens(self.tokens).hidden(self.hidden).topk(self.topk);
        options.experts(self.experts).alignment(self.alignment)
    }

    /// Some members have no tokens, and some steps crowd a few experts. Ids repeat, and some are -1.
    pub fn batches(self, members: usize, seed: u64) -> Vec<Batch> {
        let mut random = fastrand::Rng::with_seed(seed);
        let popular = if random.u8(..3) == 0 { self.experts.min(2) } else { self.experts } as i32;
        let batch = |_| {
            let mut batch = Batch::default();
            for _ in
                0..[0, self.tokens, random.usize(..=self.tokens), self.tokens][random.usize(..4)]
            {
                let size = 2f32.powi(random.i32(-20..20));
                batch
                    .tokens
                    .push((0..self.hidden).map(|_| round((random.f32() - 0.5) * size)).collect());
                batch.ids.push(
                    (0..self.topk).map(|_| random.i32(-1 - popular / 8..popular).max(-1)).collect(),
                );
                batch.weights.push((0..self.topk).map(|_| random.f32()).collect());
            }
            batch
        };
        (0..members).map(batch).collect()
    }
}

/// A token format whose values the reference can read.
pub trait Format: TokenFormat {
    const IS_QUANTISED: bool;
    fn value(self) -> f32;
}

impl Format for Bf16 {
    const IS_QUANTISED: bool = false;
    fn value(self) -> f32 {
        half::bf16::from_bits(self.to_bits()).to_f32()
    }
}

impl Format for F8E4M3 {
    const IS_QUANTISED: bool = true;
    fn value(self) -> f32 {
        reference::e4m3(self.to_bits())
    }
}

fn narrow<'a>(values: impl IntoIterator<Item = &'a f32>) -> Vec<Bf16> {
    values
        .into_iter()
        .map(|&value| Bf16::from_bits(half::bf16::from_f32(value).to_bits()))
        .collect()
}

/// A token's origin, and its values.
pub type Arrival = ([u32; 2], Vec<f32>);

/// One rank's MoE plan, with the buffers of its arguments.
pub struct Layer<'a, T> {
    pub comm: &'a Communicator,
    pub moe: Moe<T>,
    pub tokens: Buffer<Bf16>,
    pub ids: Buffer<i32>,
    pub weights: Buffer<f32>,
    pub sums: Buffer<Bf16>,
    /// What each expert multiplies by.
    pub gain: fn(usize) -> f32,
    shape: Shape,
    member: usize,
    homes: Vec<usize>,
    /// For each member, the lowest rank that it reaches directly.
    nodes: Vec<u8>,
}

impl<'a, T: Format> Layer<'a, T> {
    pub fn new(
        comm: &'a Communicator,
        team: &Team,
        shape: Shape,
        options: MoeOptions,
    ) -> Result<Self> {
        let node = comm.placement().paths.iter().position(|&path| path == Transport::Direct);
        let nodes = comm.host_allgather(&[node.unwrap_or(comm.rank()) as u8])?;
        Ok(Self {
            comm,
            moe: Moe::new(comm, team, &options)?,
            tokens: comm.buffer(shape.tokens * shape.hidden)?,
            ids: comm.buffer(shape.tokens * shape.topk)?,
            weights: comm.buffer(shape.tokens * shape.topk)?,
            sums: comm.buffer(shape.tokens * shape.hidden)?,
            gain: |expert| 1.0 + expert as f32 / 4.0,
            shape,
            member: team.rank(),
            homes: reference::homes(shape.experts, team.size()),
            nodes: team.world_ranks().iter().map(|&rank| nodes[rank][0]).collect(),
        })
    }

    /// Returns the number of this rank's tokens.
    pub fn load(&self, batches: &[Batch]) -> Result<usize> {
        let Batch { tokens, ids, weights } = &batches[self.member];
        self.tokens.write(0, &narrow(tokens.iter().flatten()))?;
        self.ids.write(0, &ids.concat())?;
        self.weights.write(0, &weights.concat())?;
        self.sums.write(0, &vec![Bf16::MAX; self.sums.len()])?;
        Ok(tokens.len())
    }

    pub fn dispatch(&self, batches: &[Batch], in_halves: bool) -> Result<Dispatched> {
        let count = self.load(batches)?;
        let stream = self.comm.stream();
        if !in_halves {
            return self.moe.dispatch(stream, &self.tokens, &self.ids, count);
        }
        let sent = self.moe.dispatch_send(stream, &self.tokens, &self.ids, count)?;
        self.moe.dispatch_receive(stream, &sent)
    }

    /// Each local expert's rows, in the order in which they lie.
    pub fn arrivals(&self) -> Result<Vec<Vec<Arrival>>> {
        let moe = &self.moe;
        let groups = self.shape.hidden.div_ceil(128);
        let rows = moe.received().to_vec()?;
        let scales = moe.scales().to_vec()?;
        let origins = moe.origins().to_vec()?;
        let row = |row: usize| {
            let scale =
                |at: usize| if T::IS_QUANTISED { scales[row * groups + at / 128] } else { 1.0 };
            let (values, padding) =
                rows[row * moe.pitch()..][..moe.pitch()].split_at(self.shape.hidden);
            assert!(padding.iter().all(|value| value.value() == 0.0));
            (
                origins[row],
                values.iter().enumerate().map(|(at, value)| value.value() * scale(at)).collect(),
            )
        };
        let mut end = 0;
        let expert = |(offset, count): (u32, u32)| {
            let offset = offset as usize;
            let alignment = self.shape.alignment;
            assert!(offset >= end && offset.is_multiple_of(alignment), "{offset} after {end}");
            end = offset + count as usize;
            (offset..end).map(row).collect()
        };
        Ok(moe.offsets().to_vec()?.into_iter().zip(moe.counts().to_vec()?).map(expert).collect())
    }

    pub fn check_arrivals(&self, batches: &[Batch]) -> Result<()> {
        self.check_arrivals_despite(batches, &[])
    }

    /// Any of the tokens of the `unsure` members may be missing. Every counted row is still a right one.
    pub fn check_arrivals_despite(&self, batches: &[Batch], unsure: &[u32]) -> Result<()> {
        let experts = (0..self.shape.experts).filter(|&expert| self.homes[expert] == self.member);
        let arrivals = self.arrivals()?;
        assert_eq!(Vec::from_iter(self.moe.local_experts()), Vec::from_iter(experts.clone()));
        assert_eq!(arrivals.len(), experts.clone().count());
        for (expert, mut arrived) in experts.zip(arrivals) {
            let mut expected = Vec::new();
            for (member, batch) in (0..).zip(batches) {
                for ((index, token), ids) in (0..).zip(&batch.tokens).zip(&batch.ids) {
                    let chosen = ids.contains(&(expert as i32));
                    expected.extend(chosen.then(|| {
                        ([member, index], reference::as_received(token, T::IS_QUANTISED))
                    }));
                }
            }
            arrived.sort_by_key(|arrival| arrival.0);
            expected.retain(|token| !unsure.contains(&token.0[0]) || arrived.contains(token));
            assert_eq!(arrived, expected, "expert {expert} of {:?}", self.shape);
        }
        Ok(())
    }

    /// Runs the experts, and queues the combine.
    pub fn combine(&self, dispatched: &Dispatched, in_place: bool, in_halves: bool) -> Result<()> {
        let moe = &self.moe;
        let stream = self.comm.stream();
        let own = self.comm.buffer(if in_place { 0 } else { moe.outputs().len() })?;
        let outputs = if in_place { moe.outputs() } else { &own };
        let experts = moe.local_experts().zip(moe.offsets().to_vec()?).zip(self.arrivals()?);
        for ((expert, offset), arrivals) in experts {
            for (row, (_, values)) in (offset as usize..).zip(arrivals) {
                outputs.write(row * moe.pitch(), &narrow(&self.output(expert, &values)))?;
            }
        }
        if !in_halves {
            return moe.combine(stream, outputs, &self.weights, dispatched, &self.sums);
        }
        let sent = moe.combine_send(stream, outputs, &self.weights, dispatched)?;
        moe.combine_receive(stream, &sent, &self.sums)
    }

    fn output(&self, expert: usize, token: &[f32]) -> Vec<f32> {
        token.iter().map(|value| round(value * (self.gain)(expert))).collect()
    }

    pub fn home(&self, expert: usize) -> usize {
        self.homes[expert]
    }

    /// This rank's first `count` sums, after which nothing has been written.
    pub fn sums(&self, count: usize) -> Result<Vec<Vec<f32>>> {
        let sums = self.sums.to_vec()?;
        let (used, rest) = sums.split_at(count * self.shape.hidden);
        assert!(rest.iter().all(|&value| value == Bf16::MAX));
        Ok(used
            .chunks(self.shape.hidden)
            .map(|sum| sum.iter().map(|it| it.value()).collect())
            .collect())
    }

    /// The sum for this rank's token `index` without the experts that `is_lost`, and how many ids name those.
    pub fn expected(
        &self,
        batches: &[Batch],
        index: usize,
        is_lost: impl Fn(usize) -> bool,
    ) -> (Vec<f32>, u32) {
        let Batch { tokens, ids, weights } = &batches[self.member];
        let token = reference::as_received(&tokens[index], T::IS_QUANTISED);
        let mut terms = Vec::new();
        let mut lost = 0;
        for (&id, &weight) in ids[index].iter().zip(&weights[index]).filter(|it| *it.0 != -1) {
            let expert = id as usize;
            if expert >= self.shape.experts || is_lost(expert) {
                lost += 1;
                continue;
            }
            let node = self.nodes[self.homes[expert]];
            let node =
                (self.shape.is_prefill && node != self.nodes[self.member]).then_some(node.into());
            terms.push((node, weight, self.output(expert, &token)));
        }
        (reference::sum(self.shape.hidden, &terms), lost)
    }

    pub fn check_sums(&self, batches: &[Batch], is_lost: impl Fn(usize) -> bool) -> Result<()> {
        let sums = self.sums(batches[self.member].tokens.len())?;
        for (index, got) in sums.into_iter().zip(self.moe.lost().to_vec()?).enumerate() {
            assert_eq!(
                got,
                self.expected(batches, index, &is_lost),
                "token {index} of {:?}",
                self.shape
            );
        }
        Ok(())
    }

    /// A dispatch and a combine, both checked. The bits of `way` choose among the forms of the calls.
    pub fn step(&self, batches: &[Batch], way: u64) -> Result<()> {
        let dispatched = self.dispatch(batches, way & 1 != 0)?;
        self.comm.stream().synchronize()?;
        self.check_arrivals(batches)?;
        self.combine(&dispatched, way & 2 != 0, way & 4 != 0)?;
        self.comm.stream().synchronize()?;
        self.check_sums(batches, |_| false)
    }
}
