//! What a plan with any options delivers and sums, worked out one token at a time from the manual.

use crate::moe::layer::Shape;
use crate::moe::reference::{self, Batch, round};
use gin_rt::DataType;
use gin_rt::collectives::{MoeOptions, RowLayout, ScaleFormat};

/// A plan's options, in a form that the tests can read.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub shape: Shape,
    pub by_rank: bool,
    pub ordered: bool,
    pub send_weights: bool,
    pub slots: Option<usize>,
    /// The experts get BF16 if there is none.
    pub scales: Option<ScaleFormat>,
    pub by_column: bool,
    pub cross_once: bool,
}

impl Setup {
    /// BF16 rows by expert, in a fixed order.
    pub fn ordered(shape: Shape) -> Self {
        Self {
            shape,
            by_rank: false,
            ordered: true,
            send_weights: false,
            slots: None,
            scales: None,
            by_column: false,
            cross_once: false,
        }
    }

    pub fn by_rank(shape: Shape) -> Self {
        Self { by_rank: true, send_weights: true, ..Self::ordered(shape) }
    }

    pub fn options(self) -> MoeOptions {
        let mut options = self.shape.options().cross_once(self.cross_once);
        options = if self.by_rank {
            options.layout(RowLayout::ByRank)
        } else {
            options.ordered(self.ordered).send_weights(self.send_weights)
        };
        if let Some(slots) = self.slots {
            options = options.expert_slots(slots);
        }
        options.scale_format(self.scales.unwrap_or_default()).scales_by_column(self.by_column)
    }

    pub fn format(self) -> DataType {
        if self.scales.is_some() { DataType::F8E4M3 } else { DataType::Bf16 }
    }
}

/// A token's elements, and a scale for each 128 of them. BF16 has no scales.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoded {
    pub elements: Vec<f32>,
    pub scales: Vec<f32>,
}

impl Encoded {
    pub fn new(token: &[f32], format: Option<ScaleFormat>) -> Self {
        let Some(format) = format else {
            return Self { elements: token.to_vec(), scales: Vec::new() };
        };
        let mut encoded = Self { elements: Vec::new(), scales: Vec::new() };
        for group in token.chunks(128) {
            let peak = group.iter().fold(2f32.powi(-100), |peak, value| peak.max(value.abs()));
            let mut scale = peak / 448.0;
            let mut factor = 448.0 / peak;
            if format != ScaleFormat::F32 {
                scale = 2f32.powi(-120);
                while peak > 448.0 * scale {
                    scale *= 2.0;
                }
                factor = 1.0 / scale;
            }
            encoded.elements.extend(group.iter().map(|it| reference::nearest_e4m3(it * factor)));
            encoded.scales.push(scale);
        }
        encoded
    }

    /// What an expert that multiplies by `gain` makes of the token.
    pub fn output(&self, gain: f32) -> Vec<f32> {
        let scale = |channel: usize| self.scales.get(channel / 128).copied().unwrap_or(1.0);
        let channels = self.elements.iter().enumerate();
        channels.map(|(channel, element)| round(element * scale(channel) * gain)).collect()
    }
}

/// All that the experts get with a row.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub origin: [u32; 2],
    pub token: Encoded,
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
}

/// A team's plan at one moment.
#[derive(Clone)]
pub struct Model {
    pub setup: Setup,
    /// Each member's node.
    pub nodes: Vec<usize>,
    /// The member that has each slot.
    pub homes: Vec<usize>,
    /// The expert in each slot.
    pub map: Vec<i32>,
    pub masked: Vec<usize>,
}

impl Model {
    pub fn new(setup: Setup, nodes: Vec<usize>) -> Self {
        let experts = setup.shape.experts;
        let homes = reference::homes(setup.slots.unwrap_or(experts), nodes.len());
        let mut map = vec![-1; homes.len()];
        for (expert, member) in reference::homes(experts, nodes.len()).into_iter().enumerate() {
            let free = (0..map.len()).find(|&slot| homes[slot] == member && map[slot] == -1);
            map[free.unwrap()] = expert as i32;
        }
        Self { setup, nodes, homes, map, masked: Vec::new() }
    }

    pub fn slots_of(&self, member: usize) -> Vec<usize> {
        (0..self.homes.len()).filter(|&slot| self.homes[slot] == member).collect()
    }

    /// What the expert in `slot` multiplies by. Replicas differ, so that a sum shows which one was used.
    pub fn gain(&self, slot: usize) -> f32 {
        1.0 + self.map[slot] as f32 / 4.0 + slot as f32 / 16.0
    }

    /// What `member` multiplies a row by rank by: the weighted gains of its local `ids`.
    pub fn gain_of_row(&self, member: usize, ids: &[i32], weights: &[f32]) -> f32 {
        let slots = self.slots_of(member);
        let local = ids.iter().zip(weights).filter(|(id, _)| **id != -1);
        local.map(|(&id, weight)| weight * self.gain(slots[id as usize])).sum()
    }

    /// The slot that gets token `index` of `member` for the expert `id`. It may be on a masked member.
    fn slot(&self, member: usize, index: usize, id: i32) -> Option<usize> {
        let all = Vec::from_iter((0..self.map.len()).filter(|&it| id >= 0 && self.map[it] == id));
        let live = Vec::from_iter(all.iter().filter(|&&it| !self.masked.contains(&self.homes[it])));
        if live.is_empty() {
            all.first().copied()
        } else {
            Some(*live[(member + index) % live.len()])
        }
    }

    /// The row that token `index` of `source` has in the local `slots` of a member, if it names one of them.
    fn row(&self, batch: &Batch, source: usize, index: usize, slots: &[usize]) -> Option<Row> {
        let mut ids = Vec::new();
        let mut weights = Vec::new();
        for (&id, &weight) in batch.ids[index].iter().zip(&batch.weights[index]) {
            let local = slots.iter().position(|&it| Some(it) == self.slot(source, index, id));
            ids.push(local.map_or(-1, |local| local as i32));
            weights.push(if local.is_some() { weight } else { 0.0 });
        }
        if ids.iter().all(|&id| id == -1) {
            return None;
        } else if !self.setup.by_rank {
            ids.clear();
            weights = Vec::from_iter(self.setup.send_weights.then(|| weights.iter().sum()));
        }
        let token = Encoded::new(&batch.tokens[index], self.setup.scales);
        Some(Row { origin: [source as u32, index as u32], token, ids, weights })
    }

    fn rows_from(&self, batches: &[Batch], source: usize, slots: &[usize]) -> Vec<Row> {
        let batch = &batches[source];
        let count = if self.masked.contains(&source) { 0 } else { batch.tokens.len() };
        (0..count).filter_map(|index| self.row(batch, source, index, slots)).collect()
    }

    /// The rows of `member` in their fixed order: for each of its slots, or by rank for each source.
    pub fn rows(&self, batches: &[Batch], member: usize) -> Vec<Vec<Row>> {
        let slots = self.slots_of(member);
        let sources = 0..batches.len();
        if self.setup.by_rank {
            return sources.map(|source| self.rows_from(batches, source, &slots)).collect();
        }
        let of_slot = |&slot: &usize| {
            sources.clone().flat_map(|source| self.rows_from(batches, source, &[slot])).collect()
        };
        slots.iter().map(of_slot).collect()
    }

    /// The sum for token `index` of `member`, and how many of its terms are lost.
    pub fn sum(
        &self,
        batch: &Batch,
        member: usize,
        index: usize,
        is_weighted: bool,
    ) -> (Vec<f32>, u32) {
        let token = Encoded::new(&batch.tokens[index], self.setup.scales);
        let mut terms = Vec::new();
        let mut lost = 0;
        let mut seen = Vec::new();
        for (&id, &weight) in batch.ids[index].iter().zip(&batch.weights[index]) {
            let Some(slot) = self.slot(member, index, id) else {
                lost += u32::from(id != -1);
                continue;
            };
            let home = self.homes[slot];
            let segment = if self.setup.by_rank { home } else { slot };
            let is_repeat = seen.contains(&segment);
            seen.push(segment);
            if self.masked.contains(&home) {
                lost += u32::from(!(is_repeat && self.setup.by_rank));
                continue;
            } else if is_repeat && !is_weighted {
                continue;
            }
            let mut gain = self.gain(slot);
            if self.setup.by_rank {
                let row = self.row(batch, member, index, &self.slots_of(home)).unwrap();
                gain = self.gain_of_row(home, &row.ids, &row.weights);
            }
            let node = self.nodes[home];
            let node = (self.setup.shape.is_prefill && node != self.nodes[member]).then_some(node);
            terms.push((node, if is_weighted { weight } else { 1.0 }, token.output(gain)));
        }
        (reference::sum(self.setup.shape.hidden, &terms), lost)
    }
}
