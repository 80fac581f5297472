//! Many steps that are queued at once, so that any member may run ahead of the others. The experts are a kernel.

use super::reference::homes;
use crate::support::{Paths, on_gpu, run, simulate, simulate_on_a_busy_gpu};
use fastrand::Rng;
use gin_device::prelude::{Bf16, Buffer as DeviceBuffer, Fault, Gin, kernel};
use gin_rt::collectives::{Moe, MoeOptions, RowLayout, Tokens, TopK};
use gin_rt::{Buffer, Communicator, Grid, Result};
use std::collections::BTreeSet;
use std::ops::Range;

const STEPS: u64 = 5;

/// A token's member, its index there, and the expert that got it. By rank, the last is a member.
type Delivery = [u32; 3];

/// What an expert multiplies by. All values are small integers, so that sums are exact in any order.
fn gain(expert: usize) -> f32 {
    (1 + expert % 3) as f32
}

/// The experts, which have no PTX. They keep a copy of each row, and list its delivery with one added to each number.
#[kernel]
fn experts(
    _gin: Gin,
    first_expert: usize,
    expert_step: usize,
    pitch: usize,
    counts: DeviceBuffer<u32>,
    offsets: DeviceBuffer<u32>,
    origins: DeviceBuffer<[u32; 2]>,
    received: DeviceBuffer<Bf16>,
    outputs: DeviceBuffer<Bf16>,
    copies: DeviceBuffer<Bf16>,
    deliveries: DeviceBuffer<[u32; 3]>,
) -> Result<(), Fault> {
    for segment in 0..counts.len() {
        let expert = first_expert + expert_step * segment;
        let start = offsets.load(segment)? as usize;
        for row in start..start + counts.load(segment)? as usize {
            let [member, token] = origins.load(row)?;
            deliveries.store(row, [member, token, expert as u32].map(|it| it.wrapping_add(1)))?;
            for at in row * pitch..(row + 1) * pitch {
                let value = received.load(at)?;
                copies.store(at, value)?;
                outputs.store(at, Bf16::from_f32(value.to_f32() * gain(expert)))?;
            }
        }
    }
    Ok(())
}

/// A plan and its steps, which all follow from a seed.
#[derive(Clone, Copy, Debug)]
struct Case {
    seed: u64,
    members: usize,
    is_prefill: bool,
    is_by_rank: bool,
    tokens: usize,
    hidden: usize,
    topk: usize,
    experts: usize,
    capacity: Option<usize>,
}

/// One member's buffers for one step.
struct Step {
    number: u64,
    tokens: Buffer<Bf16>,
    ids: Buffer<i64>,
    weights: Buffer<f32>,
    sums: Buffer<Bf16>,
    copies: Buffer<Bf16>,
    deliveries: Buffer<Delivery>,
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        Self {
            seed,
            members: random.usize(2..6),
            is_prefill: random.u8(..3) == 0,
            is_by_rank: random.u8(..4) == 0,
            tokens: [1, 3, 11][random.usize(..3)],
            hidden: [7, 16, 32, 272][random.usize(..4)],
            topk: [1, 2, 5, 32, 33][random.usize(..5)],
            experts: [1, 3, 8, 140][random.usize(..4)],
            capacity: (random.u8(..4) == 0).then(|| random.usize(..6)),
        }
    }

    fn options(self, member: usize) -> MoeOptions {
        let mut random = self.random([0, 0, 0]);
        let mode = if self.is_prefill { MoeOptions::prefill() } else { MoeOptions::decode() };
        mode.tokens(self.tokens)
            .hidden(self.hidden)
            .topk(self.topk)
            .experts(self.experts)
            .capacity(self.capacity.unwrap_or(usize::MAX))
            .layout(if self.is_by_rank { RowLayout::ByRank } else { RowLayout::ByExpert })
            .alignment([1, 1, 3][random.usize(..3)])
            .ordered(random.u8(..3) == 0)
            .cross_once(random.u8(..3) == 0)
            .mask_failures(random.u8(..5) == 0)
            .sms(1 + (member + random.usize(..4)) % 4)
    }

    fn random(self, [a, b, c]: [u64; 3]) -> Rng {
        Rng::with_seed(self.seed << 40 | a << 32 | b << 16 | c)
    }

    fn token(self, step: u64, member: usize, index: usize) -> Vec<f32> {
        let mut random = self.random([1 + step, member as u64, 1 + index as u64]);
        (0..self.hidden).map(|_| f32::from(random.u8(1..3))).collect()
    }

    /// The ids and the weights of each of a member's tokens.
    fn choices(self, step: u64, member: usize) -> Vec<Vec<(i64, f32)>> {
        let mut random = self.random([1 + step, member as u64, 0]);
        let count = [0, self.tokens, random.usize(..=self.tokens)][random.usize(..3)];
        let mut choice = || (random.i64(-1..self.experts as i64), [1.0, -1.0][random.usize(..2)]);
        (0..count).map(|_| (0..self.topk).map(|_| choice()).collect()).collect()
    }

    /// The step before the masking always has one.
    fn has_combine(self, step: u64) -> bool {
        step == STEPS - 1 || self.random([1 + step, u16::MAX.into(), 0]).u8(..4) != 0
    }

    /// Where a choice's row is: with that expert, or by rank on that member.
    fn target(self, id: i64) -> Option<usize> {
        let id = usize::try_from(id).ok()?;
        Some(if self.is_by_rank { homes(self.experts, self.members)[id] } else { id })
    }

    fn home(self, target: usize) -> usize {
        if self.is_by_rank { target } else { homes(self.experts, self.members)[target] }
    }

    fn step(self, comm: &Communicator, moe: &Moe<Bf16>, number: u64) -> Result<Step> {
        let choices = self.choices(number, comm.rank());
        let tokens = (0..choices.len()).flat_map(|index| self.token(number, comm.rank(), index));
        let (ids, weights): (Vec<_>, Vec<_>) = choices.concat().into_iter().unzip();
        Ok(Step {
            number,
            tokens: comm.buffer_from(&Vec::from_iter(tokens.map(Bf16::from_f32)))?,
            ids: comm.buffer_from(&ids)?,
            weights: comm.buffer_from(&weights)?,
            sums: comm.buffer(choices.len() * self.hidden)?,
            copies: comm.buffer(moe.received().len())?,
            deliveries: comm.buffer(moe.rows())?,
        })
    }

    /// Each member chooses for itself whether to split its calls, and where its outputs are.
    fn queue(
        self,
        comm: &Communicator,
        moe: &Moe<Bf16>,
        step: &Step,
        own_outputs: &Buffer<Bf16>,
    ) -> Result<()> {
        let stream = comm.stream();
        let mut random = self.random([1 + step.number, comm.rank() as u64, u16::MAX.into()]);
        let tokens = Tokens::bf16(&step.tokens);
        let topk = TopK::i64(&step.ids, step.ids.len() / self.topk);
        let dispatched = match random.bool() {
            true => moe.dispatch_with(stream, tokens, topk)?,
            false => {
                moe.dispatch_receive(stream, &moe.dispatch_send_with(stream, tokens, topk)?)?
            }
        };
        let outputs = [moe.outputs(), own_outputs, moe.received()][random.usize(..3)];
        let args = (
            if self.is_by_rank { comm.rank() } else { moe.local_experts().start },
            usize::from(!self.is_by_rank),
            moe.pitch(),
            moe.counts(),
            moe.offsets(),
            moe.origins(),
            moe.received(),
            outputs,
            &step.copies,
            &step.deliveries,
        );
        stream.launch::<experts>(Grid::new(1, 1), args)?;
        if !self.has_combine(step.number) {
            return Ok(());
        }
        let Step { weights, sums, .. } = step;
        let sent = match (self.is_by_rank, random.bool()) {
            (false, false) => return moe.combine(stream, outputs, weights, &dispatched, sums),
            (true, false) => return moe.combine_unweighted(stream, outputs, &dispatched, sums),
            (false, true) => moe.combine_send(stream, outputs, weights, &dispatched)?,
            (true, true) => moe.combine_send_unweighted(stream, outputs, &dispatched)?,
        };
        moe.combine_receive(stream, &sent, sums)
    }

    /// Checks this member's rows in a step without the `masked` members, and returns their deliveries.
    fn check_rows(self, me: usize, step: &Step, masked: &[usize]) -> Result<Vec<Delivery>> {
        let copies = step.copies.to_vec()?;
        let pitch = self.hidden.next_multiple_of(16);
        let mut due = BTreeSet::new();
        for member in (0..self.members).filter(|it| !masked.contains(it)) {
            for (index, choices) in self.choices(step.number, member).into_iter().enumerate() {
                let targets = choices.into_iter().filter_map(|(id, _)| self.target(id));
                for target in targets.filter(|&it| self.home(it) == me) {
                    due.insert([member, index, target].map(|it| it as u32));
                }
            }
        }
        // A prefill plan has room to reroute after only one failure in a node.
        let is_exact = !self.is_prefill || masked.len() < 2;
        let group = |it: &Delivery| if self.is_prefill { 0 } else { it[2] };
        let mut wanted = 0;
        for one in BTreeSet::from_iter(due.iter().map(group)) {
            let rows = due.iter().filter(|it| group(it) == one).count();
            wanted += rows.min(self.capacity.unwrap_or(rows));
        }

        let mut got = Vec::new();
        for (row, delivery) in step.deliveries.to_vec()?.into_iter().enumerate() {
            // By rank, a row that never came has no token.
            if delivery[0] == 0 || delivery[1] == 0 {
                continue;
            }
            let delivery = delivery.map(|it| it - 1);
            assert!(due.remove(&delivery), "{delivery:?} in step {} of {self:?}", step.number);
            let values = copies[row * pitch..][..self.hidden].iter().map(|it| it.to_f32());
            let token = self.token(step.number, delivery[0] as usize, delivery[1] as usize);
            assert_eq!(Vec::from_iter(values), token, "step {} of {self:?}", step.number);
            got.push(delivery);
        }
        assert!(!is_exact || got.len() == wanted, "step {} of {self:?}", step.number);
        Ok(got)
    }

    /// Each sum has exactly the terms that were `delivered`.
    fn check_sums(self, me: usize, step: &Step, delivered: &[Delivery]) -> Result<()> {
        let sums = step.sums.to_vec()?;
        for (index, choices) in self.choices(step.number, me).into_iter().enumerate() {
            let mut seen = BTreeSet::new();
            let mut factor = 0.0;
            for (id, weight) in choices {
                let Some(target) = self.target(id) else { continue };
                let is_first = seen.insert(target);
                if delivered.contains(&[me, index, target].map(|it| it as u32)) {
                    let weight = if self.is_by_rank { f32::from(is_first) } else { weight };
                    factor += weight * gain(target);
                }
            }
            let sum = sums[index * self.hidden..][..self.hidden].iter().map(|it| it.to_f32());
            let wanted = self.token(step.number, me, index).into_iter().map(|it| it * factor);
            assert!(sum.eq(wanted), "token {index} of {me} in step {} of {self:?}", step.number);
        }
        Ok(())
    }

    /// Queues some steps, masks up to two members, and queues more.
    fn run(self, comm: &Communicator) -> Result<()> {
        let me = comm.rank();
        let stream = comm.stream();
        let mut moe = Moe::<Bf16>::new(comm, &comm.world()?, &self.options(me))?;
        let own_outputs = comm.buffer(moe.outputs().len())?;
        let mut random = self.random([0, 0, 1]);
        let victims = [0, 1].map(|_| random.usize(..self.members));
        for (turn, masked) in [&[], &victims[..random.usize(..3)]].into_iter().enumerate() {
            let mut steps = Vec::new();
            if !masked.contains(&me) {
                moe.mask(masked)?;
                for number in 0..STEPS {
                    steps.push(self.step(comm, &moe, STEPS * turn as u64 + number)?);
                }
                let queue =
                    || steps.iter().try_for_each(|it| self.queue(comm, &moe, it, &own_outputs));
                match (self.seed as usize + me) % 3 {
                    0 => stream.replay(&stream.capture(queue)?)?,
                    _ => queue()?,
                }
                if let Err(error) = stream.synchronize() {
                    let is_overflow = error.to_string().contains("receive capacity");
                    assert!(is_overflow && self.capacity.is_some(), "{error} in {self:?}");
                }
            }
            for number in 0..STEPS as usize {
                let step = steps.get(number);
                let own = step.map_or(Ok(Vec::new()), |it| self.check_rows(me, it, masked))?;
                let all = comm.host_allgather(bytemuck::cast_slice(&own))?.concat();
                if let Some(step) = step.filter(|it| self.has_combine(it.number)) {
                    self.check_sums(me, step, &bytemuck::pod_collect_to_vec(&all))?;
                }
            }
        }
        Ok(())
    }
}

fn on_threads(seeds: Range<u64>) {
    for case in seeds.map(Case::new).filter(|_| !on_gpu()) {
        run(case.members, Paths::of_seed(case.seed), |comm| case.run(comm));
    }
}

fn in_the_simulator(seeds: Range<u64>) {
    for seed in seeds {
        let case = Case::new(seed);
        let case = Case { hidden: case.hidden.min(32), tokens: case.tokens.min(5), ..case };
        let paths = Paths::of_seed(seed);
        match seed % 5 {
            0 => simulate_on_a_busy_gpu(case.members, paths, seed, |comm| case.run(comm)),
            _ => simulate(case.members, paths, seed..seed + 1, |comm| case.run(comm)),
        }
    }
}

#[test]
fn queued_steps_match_the_reference() {
    on_threads(0..8);
}

#[test]
fn queued_steps_are_clean_in_the_simulator() {
    in_the_simulator(12..15);
    // With this seed, a dispatch with weights follows another while the first one's table is still being sent.
    in_the_simulator(302..303);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn many_queued_steps_match_the_reference_and_are_clean_in_the_simulator() {
    on_threads(100..260);
    in_the_simulator(300..360);
}
