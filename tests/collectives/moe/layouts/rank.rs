//! One rank of a plan with any options, whose experts run on the host.

use super::model::{Encoded, Model, Row, Setup};
use crate::moe::reference::{self, Batch};
use bytemuck::cast_slice;
use gin_rt::collectives::{Dispatched, MoeOptions, ScaleFormat, Tokens, TopK, UntypedMoe};
use gin_rt::{Buffer, Communicator, Result, Team, Transport};
use half::bf16;

/// The forms of one rank's calls, in which members may differ.
#[derive(Clone, Copy, Debug, Default)]
pub struct Way {
    pub fp8_tokens: bool,
    pub fp8_by_column: bool,
    pub wide_ids: bool,
    pub dispatch_in_halves: bool,
    pub combine_in_halves: bool,
    pub in_place: bool,
    pub unweighted: bool,
}

impl Way {
    pub fn random(random: &mut fastrand::Rng) -> Self {
        Self {
            fp8_tokens: random.bool(),
            fp8_by_column: random.bool(),
            wide_ids: random.bool(),
            dispatch_in_halves: random.bool(),
            combine_in_halves: random.bool(),
            in_place: random.bool(),
            unweighted: random.bool(),
        }
    }
}

fn bf16_bits(values: &[f32]) -> Vec<u16> {
    values.iter().map(|&value| bf16::from_f32(value).to_bits()).collect()
}

fn widen(bits: &[u16]) -> Vec<f32> {
    bits.iter().map(|&bits| bf16::from_bits(bits).to_f32()).collect()
}

/// A token's scales as words in `format`.
fn scale_words(scales: &[f32], format: ScaleFormat) -> Vec<u32> {
    if format != ScaleFormat::Ue8m0 {
        return cast_slice(scales).to_vec();
    }
    let byte = |scale: &f32| (scale.log2().round() + 127.0) as u32;
    scales.chunks(4).map(|four| four.iter().rfold(0, |word, it| word << 8 | byte(it))).collect()
}

/// One rank's plan, with the buffers of its arguments.
pub struct Rank<'a> {
    pub comm: &'a Communicator,
    team: Team,
    pub moe: UntypedMoe,
    pub model: Model,
    pub tokens: Buffer<u8>,
    pub scales: Buffer<u32>,
    pub ids: Buffer<u8>,
    pub weights: Buffer<f32>,
    pub sums: Buffer<u16>,
    outputs: Buffer<u16>,
}

impl<'a> Rank<'a> {
    pub fn new(comm: &'a Communicator, setup: Setup) -> Result<Self> {
        Self::with_options(comm, setup, setup.options())
    }

    pub fn with_options(comm: &'a Communicator, setup: Setup, options: MoeOptions) -> Result<Self> {
        Self::on_team(comm, comm.world()?, setup, options)
    }

    pub fn on_team(
        comm: &'a Communicator,
        team: Team,
        setup: Setup,
        options: MoeOptions,
    ) -> Result<Self> {
        let shape = setup.shape;
        let node = comm.placement().paths.iter().position(|&path| path == Transport::Direct);
        let nodes = comm.host_allgather(&[node.unwrap_or(comm.rank()) as u8])?;
        let moe = UntypedMoe::new(comm, &team, &options, setup.format())?;
        Ok(Self {
            comm,
            model: Model::new(
                setup,
                team.world_ranks().iter().map(|&rank| nodes[rank][0].into()).collect(),
            ),
            tokens: comm.buffer(2 * shape.tokens * shape.hidden)?,
            scales: comm.buffer((shape.tokens + 3) * shape.hidden.div_ceil(128))?,
            ids: comm.buffer(8 * shape.tokens * shape.topk)?,
            weights: comm.buffer(shape.tokens * shape.topk)?,
            sums: comm.buffer(shape.tokens * shape.hidden)?,
            outputs: comm.buffer(moe.outputs().len())?,
            moe,
            team,
        })
    }

    pub fn batches(&self, seed: u64) -> Vec<Batch> {
        self.model.setup.shape.batches(self.team.size(), seed)
    }

    pub fn set_map(&mut self, map: &[i32]) -> Result<()> {
        self.model.map = map.to_vec();
        self.moe.set_expert_map(map)
    }

    pub fn mask(&mut self, rank: usize) -> Result<()> {
        self.model.masked.push(rank);
        self.moe.mask(&[rank])
    }

    pub fn synchronize(&self) -> Result<()> {
        self.comm.stream().synchronize()
    }

    pub fn load_tokens(&self, batch: &Batch, way: Way) -> Result<Tokens<'_>> {
        let Some(format) = self.model.setup.scales.filter(|_| way.fp8_tokens) else {
            self.tokens.write(0, cast_slice(&bf16_bits(&batch.tokens.concat())))?;
            return Ok(Tokens::bf16(&self.tokens));
        };
        let stride = batch.tokens.len() + 3;
        let mut bytes = Vec::new();
        let mut words = vec![0; self.scales.len()];
        for (index, token) in batch.tokens.iter().enumerate() {
            let encoded = Encoded::new(token, Some(format));
            for element in encoded.elements {
                bytes.push((0..=255).find(|&bits| reference::e4m3(bits) == element).unwrap());
            }
            let own = scale_words(&encoded.scales, format);
            for (at, &word) in own.iter().enumerate() {
                words[if way.fp8_by_column {
                    at * stride + index
                } else {
                    index * own.len() + at
                }] = word;
            }
        }
        self.tokens.write(0, &bytes)?;
        self.scales.write(0, &words)?;
        Ok(match way.fp8_by_column {
            true => Tokens::fp8_by_column(&self.tokens, &self.scales, stride),
            false => Tokens::fp8(&self.tokens, &self.scales),
        })
    }

    pub fn load_ids(&self, batch: &Batch, way: Way) -> Result<TopK<'_>> {
        let ids = batch.ids.concat();
        if !way.wide_ids {
            self.ids.write(0, cast_slice(&ids))?;
            return Ok(TopK::i32(&self.ids, batch.tokens.len()));
        }
        self.ids.write(0, cast_slice(&Vec::from_iter(ids.into_iter().map(i64::from))))?;
        Ok(TopK::i64(&self.ids, batch.tokens.len()))
    }

    pub fn dispatch(&self, batches: &[Batch], way: Way) -> Result<Dispatched> {
        self.dispatch_to(self.load_ids(&batches[self.team.rank()], way)?, batches, way)
    }

    /// Dispatches the tokens and the weights of `batches`, but not their ids.
    pub fn dispatch_to(&self, topk: TopK, batches: &[Batch], way: Way) -> Result<Dispatched> {
        let batch = &batches[self.team.rank()];
        let stream = self.comm.stream();
        let tokens = self.load_tokens(batch, way)?;
        self.weights.write(0, &batch.weights.concat())?;
        let topk = if self.model.setup.send_weights { topk.weights(&self.weights) } else { topk };
        if !way.dispatch_in_halves {
            return self.moe.dispatch_with(stream, tokens, topk);
        }
        let sent = self.moe.dispatch_send_with(stream, tokens, topk)?;
        self.moe.dispatch_receive(stream, &sent)
    }

    /// The rows that `counts` and `offsets` describe.
    pub fn rows(&self) -> Result<Vec<Vec<Row>>> {
        let moe = &self.moe;
        let setup = self.model.setup;
        let mut bytes = vec![0; moe.received().byte_len()];
        moe.received().read_bytes(0, &mut bytes)?;
        let elements: Vec<f32> = match setup.scales {
            Some(_) => bytes.iter().map(|&bits| reference::e4m3(bits)).collect(),
            None => {
                bytes.chunks(2).map(|it| bf16::from_le_bytes([it[0], it[1]]).to_f32()).collect()
            }
        };
        let scales = self.received_scales()?;
        let origins = moe.origins().to_vec()?;
        let ids = moe.row_ids().to_vec()?;
        let weights = moe.row_weights().to_vec()?;
        let id_width = if setup.by_rank { setup.shape.topk } else { 0 };
        let weight_width = if setup.by_rank { id_width } else { setup.send_weights.into() };
        assert_eq!([ids.len(), weights.len()], [id_width, weight_width].map(|it| it * moe.rows()));
        let row = |row: usize| Row {
            origin: origins[row],
            token: Encoded {
                elements: elements[row * moe.pitch()..][..setup.shape.hidden].to_vec(),
                scales: scales[row].clone(),
            },
            ids: ids[row * id_width..][..id_width].to_vec(),
            weights: weights[row * weight_width..][..weight_width].to_vec(),
        };

        let mut segments = Vec::new();
        let mut end = 0;
        for (offset, count) in moe.offsets().to_vec()?.into_iter().zip(moe.counts().to_vec()?) {
            let offset = offset as usize;
            let is_aligned = offset >= end && offset.is_multiple_of(setup.shape.alignment);
            assert!(if setup.by_rank { offset == end } else { is_aligned }, "{offset} after {end}");
            end = offset + count as usize;
            segments.push((offset..end).map(row).collect());
        }
        assert!(ids[end * id_width..].iter().all(|&id| id == -1));
        Ok(segments)
    }

    /// Each row's scales. By column they are DeepGEMM's `[matrices, words, rows]`, where in decode each
    /// expert has a matrix, and a matrix has a multiple of four rows.
    fn received_scales(&self) -> Result<Vec<Vec<f32>>> {
        let moe = &self.moe;
        let setup = self.model.setup;
        let groups = if setup.scales.is_some() { setup.shape.hidden.div_ceil(128) } else { 0 };
        let is_packed = setup.scales == Some(ScaleFormat::Ue8m0);
        let width = if is_packed { groups.div_ceil(4) } else { groups };
        let floats = moe.scales().to_vec()?;
        let packed = moe.packed_scales().to_vec()?;
        assert_eq!(floats.len() + packed.len(), moe.rows() * width);

        let mut height = 1;
        if setup.by_column {
            let slots = self.model.homes.len().div_ceil(self.team.size());
            height = moe.rows() / if setup.shape.is_prefill || setup.by_rank { 1 } else { slots };
            assert!(height.is_multiple_of(4));
        }
        assert_eq!(moe.scale_stride(), height);
        let scale = |row: usize, group: usize| {
            let at = |word| (row / height * width + word) * height + row % height;
            match is_packed {
                true => 2f32.powi(i32::from(packed[at(group / 4)].to_le_bytes()[group % 4]) - 127),
                false => floats[at(group)],
            }
        };
        Ok((0..moe.rows()).map(|row| (0..groups).map(|it| scale(row, it)).collect()).collect())
    }

    pub fn check_rows(&self, batches: &[Batch]) -> Result<()> {
        let setup = self.model.setup;
        let member = self.team.rank();
        let mut rows = self.rows()?;
        if !setup.ordered {
            for segment in &mut rows {
                segment.sort_by_key(|row| row.origin);
            }
        }
        let expected = self.model.rows(batches, member);
        assert_eq!(rows, expected, "rank {member} of {setup:?}");

        let slots = self.model.slots_of(member);
        let count = |local: usize| match setup.by_rank {
            true => rows
                .iter()
                .flatten()
                .flat_map(|row| &row.ids)
                .filter(|&&id| id == local as i32)
                .count(),
            false => rows[local].len(),
        } as u32;
        assert_eq!(self.moe.expert_counts().to_vec()?, Vec::from_iter((0..slots.len()).map(count)));
        assert_eq!(Vec::from_iter(self.moe.local_experts()), slots);
        Ok(())
    }

    /// Runs the experts on `rows`, and queues the combine.
    pub fn combine(&self, rows: &[Vec<Row>], dispatched: &Dispatched, way: Way) -> Result<()> {
        let Self { moe, model, weights, sums, .. } = self;
        let stream = self.comm.stream();
        let outputs = if way.in_place { moe.outputs().untyped() } else { self.outputs.untyped() };
        let mut bits = vec![0; self.outputs.len()];
        for (segment, offset) in moe.offsets().to_vec()?.into_iter().enumerate() {
            for (index, row) in (offset as usize..).zip(&rows[segment]) {
                let gain = match model.setup.by_rank {
                    true => model.gain_of_row(self.team.rank(), &row.ids, &row.weights),
                    false => model.gain(moe.local_experts().start + segment),
                };
                let output = bf16_bits(&row.token.output(gain));
                bits[index * moe.pitch()..][..output.len()].copy_from_slice(&output);
            }
        }
        outputs.write_bytes(0, cast_slice(&bits))?;
        sums.write(0, &vec![u16::MAX; sums.len()])?;
        let sent = match (self.is_weighted(way), way.combine_in_halves) {
            (true, false) => return moe.combine(stream, outputs, weights, dispatched, sums),
            (false, false) => return moe.combine_unweighted(stream, outputs, dispatched, sums),
            (true, true) => moe.combine_send(stream, outputs, weights, dispatched)?,
            (false, true) => moe.combine_send_unweighted(stream, outputs, dispatched)?,
        };
        moe.combine_receive(stream, &sent, sums)
    }

    fn is_weighted(&self, way: Way) -> bool {
        !way.unweighted && !self.model.setup.by_rank
    }

    pub fn check_sums(&self, batches: &[Batch], way: Way) -> Result<()> {
        let member = self.team.rank();
        let setup = self.model.setup;
        let batch = &batches[member];
        let sums = self.sums.to_vec()?;
        let lost = self.moe.lost().to_vec()?;
        for (index, sum) in sums.chunks(setup.shape.hidden).take(batch.tokens.len()).enumerate() {
            let expected = self.model.sum(batch, member, index, self.is_weighted(way));
            assert_eq!((widen(sum), lost[index]), expected, "token {index} of {setup:?}, {way:?}");
        }
        Ok(())
    }

    /// Checks a dispatch of `batches` that has been queued, and then its combine.
    pub fn finish_step(&self, batches: &[Batch], dispatched: &Dispatched, way: Way) -> Result<()> {
        self.synchronize()?;
        self.check_rows(batches)?;
        self.combine(&self.rows()?, dispatched, way)?;
        self.synchronize()?;
        self.check_sums(batches, way)
    }

    pub fn step(&self, batches: &[Batch], way: Way) -> Result<()> {
        self.finish_step(batches, &self.dispatch(batches, way)?, way)
    }

    /// A checked step, whose routing is saved in `routing`.
    pub fn step_and_save(&self, batches: &[Batch], way: Way, routing: &Buffer<u32>) -> Result<()> {
        let dispatched = self.dispatch(batches, way)?;
        self.moe.save_routing(self.comm.stream(), &dispatched, routing)?;
        self.finish_step(batches, &dispatched, way)
    }

    /// Room for any routing of the plan.
    pub fn routing(&self) -> Result<Buffer<u32>> {
        self.comm.buffer(self.moe.routing_len(self.model.setup.shape.tokens))
    }

    /// Dispatches the tokens of `batches` along `routing`.
    pub fn redispatch(
        &self,
        routing: &Buffer<u32>,
        batches: &[Batch],
        way: Way,
    ) -> Result<Dispatched> {
        self.dispatch_to(TopK::saved(routing, batches[self.team.rank()].tokens.len()), batches, way)
    }
}
