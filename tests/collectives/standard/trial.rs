//! A list of calls that every rank queues back to back on one plan, and then checks.

use super::numbers::Type;
use super::reference::{Call, Contents, Kind};
use super::untyped::Untyped;
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use fastrand::Rng;
use gin_rt::collectives::{Number, Operand, Standard, StandardOptions};
use gin_rt::device::{Bf16, F16};
use gin_rt::{Buffer, Communicator, Result, Stream, Team, Window};

/// How a trial divides the ranks into teams.
#[derive(Clone, Debug)]
pub enum Teams {
    World,
    /// Ranks of one colour make a team.
    Coloured(Vec<usize>),
}

/// A plan's options, and the calls that are made on it.
#[derive(Debug)]
pub struct Trial {
    pub seed: u64,
    pub teams: Teams,
    pub options: StandardOptions,
    pub calls: Vec<Call>,
    /// With none, the calls are queued directly.
    pub replays: u64,
}

impl Trial {
    /// Options with which a few hundred bytes take several blocks and rounds, and every algorithm.
    pub fn cramped() -> StandardOptions {
        StandardOptions::default().sms(2).scratch_bytes(9 << 10).low_latency_limit(32)
    }

    /// Each kind with each count, apart and in place.
    pub fn of_every_kind(options: StandardOptions, counts: &[usize]) -> Self {
        let mut calls = Vec::new();
        for (&count, kind) in counts.iter().flat_map(|count| Kind::ALL.map(|kind| (count, kind))) {
            let call = Call::new(kind, Type::F32, count);
            calls.push(call);
            if !kind.is_uneven() && kind != Kind::Broadcast {
                calls.push(Call { in_place: true, ..call });
            }
        }
        Self { seed: 0, teams: Teams::World, options, calls, replays: 0 }
    }

    pub fn random(seed: u64, ranks: usize, calls: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let teams = match rng.usize(..3) {
            0 => Teams::Coloured((0..ranks).map(|_| rng.usize(..2)).collect()),
            _ => Teams::World,
        };
        // Without `sms`, a CPU runs the kernels on one thread.
        let options = match rng.usize(..=3) {
            0 => StandardOptions::default(),
            sms => StandardOptions::default().sms(sms),
        };
        let options = options
            .scratch_bytes(ranks * rng.usize(1024..8192))
            .low_latency_limit([0, 20, 64, 600][rng.usize(..4)]);
        let call = |_| {
            let kind = Kind::ALL[rng.usize(..Kind::ALL.len())];
            let element = match rng.usize(..4) {
                0 => Type::RARE_NUMBERS[rng.usize(..9)],
                1 if !kind.reduces() => Type::Triple,
                _ => Type::NUMBERS[rng.usize(..6)],
            };
            let count = match rng.usize(..4) {
                0 => rng.usize(..5),
                1 => 8 * rng.usize(..25),
                2 => rng.usize(..20),
                _ => rng.usize(..200),
            };
            let op = rng.choice(element.operators()).unwrap();
            let shift = [0, 0, 8, rng.usize(..16)][rng.usize(..4)];
            let root = rng.usize(..ranks);
            Call {
                kind,
                element,
                count,
                op,
                root,
                in_place: rng.bool(),
                in_windows: rng.bool(),
                shift,
            }
        };
        let calls = (0..calls).map(call).collect();
        Self { seed, teams, options, calls, replays: if rng.usize(..4) == 0 { 2 } else { 0 } }
    }

    fn team(&self, comm: &Communicator) -> Result<Team> {
        let Teams::Coloured(colours) = &self.teams else { return comm.world() };
        let alike = (0..comm.world_size()).filter(|&rank| colours[rank] == colours[comm.rank()]);
        let mut ranks = Vec::from_iter(alike);
        Rng::with_seed(self.seed).shuffle(&mut ranks);
        comm.team(&ranks)
    }

    pub fn run(&self, comm: &Communicator) -> Result<()> {
        let team = self.team(comm)?;
        let stream = comm.stream();
        let plan = Standard::new(comm, &team, &self.options)?;
        let contents = |index: usize, turn: u64| {
            let seed =
                self.seed << 32 | turn << 24 | (index as u64) << 8 | team.world_ranks()[0] as u64;
            self.calls[index].contents(seed, team.size(), team.rank())
        };
        let mut queued = Vec::new();
        for &call in &self.calls {
            queued.push(prepare(comm, call, &team, call.buffer_bytes(team.size()))?);
        }
        let queue_all = || queued.iter().try_for_each(|call| call.queue(&plan, stream));
        let graph = (self.replays > 0).then(|| stream.capture(queue_all)).transpose()?;
        comm.host_barrier()?; // On a GPU, making a graph can wait for another rank's running kernel.
        for turn in 0..self.replays.max(1) {
            let expected: Vec<_> = (0..queued.len()).map(|index| contents(index, turn)).collect();
            for (call, contents) in queued.iter().zip(&expected) {
                call.fill(contents)?;
            }
            graph.as_ref().map_or_else(queue_all, |graph| stream.replay(graph))?;
            stream.synchronize()?;
            for (index, (call, contents)) in queued.iter().zip(&expected).enumerate() {
                if let Some(wrong) = call.fault(contents)? {
                    let Self { seed, teams, options, calls, .. } = self;
                    let rank = comm.rank();
                    let call = calls[index];
                    panic!(
                        "rank {rank}, seed {seed}, turn {turn}, call {index}: {wrong}\n{call:?}\n{teams:?}, {options:?}"
                    );
                }
            }
        }
        comm.host_barrier()
    }
}

/// A call with its memory, whatever its type.
pub trait Prepared {
    fn fill(&self, contents: &Contents) -> Result<()>;
    fn queue(&self, plan: &Standard, stream: &Stream) -> Result<()>;
    fn fault(&self, contents: &Contents) -> Result<Option<String>>;
}

/// The rare numbers go through the untyped methods.
pub fn prepare(
    comm: &Communicator,
    call: Call,
    team: &Team,
    bytes: usize,
) -> Result<Box<dyn Prepared>> {
    match call.element {
        Type::F32 => Typed::<f32>::boxed(comm, call, team, bytes),
        Type::F64 => Typed::<f64>::boxed(comm, call, team, bytes),
        Type::F16 => Typed::<F16>::boxed(comm, call, team, bytes),
        Type::Bf16 => Typed::<Bf16>::boxed(comm, call, team, bytes),
        Type::I32 => Typed::<i32>::boxed(comm, call, team, bytes),
        Type::I64 => Typed::<i64>::boxed(comm, call, team, bytes),
        Type::Triple => Typed::<Triple>::boxed(comm, call, team, bytes),
        _ => Ok(Box::new(Untyped::new(comm, call, team, bytes)?)),
    }
}

#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Triple([u8; 3]);

/// An element type, with its way to call the reductions if it is a number.
trait Element: Pod {
    fn reduce<M: Operand<Self>>(_: &Standard, _: &Stream, _: &Call, _: [&M; 2]) -> Result<()> {
        unreachable!("only numbers are reduced")
    }
}

impl Element for Triple {}

impl<T: Number> Element for T {
    fn reduce<M: Operand<T>>(
        plan: &Standard,
        stream: &Stream,
        call: &Call,
        [to, from]: [&M; 2],
    ) -> Result<()> {
        match call.kind {
            Kind::AllReduce => plan.all_reduce(stream, to, from, call.count, call.op),
            Kind::Reduce => plan.reduce(stream, to, from, call.count, call.op, call.root),
            _ => plan.reduce_scatter(stream, to, from, call.count, call.op),
        }
    }
}

/// The destination and the source.
enum Memory<T> {
    Buffers([Buffer<T>; 2]),
    Windows([Window<T>; 2]),
}

/// A call through the generic methods, with its memory.
struct Typed<T> {
    call: Call,
    size: usize,
    me: usize,
    memory: Memory<T>,
    counts: [Buffer<u64>; 2],
}

impl<T: Element> Typed<T> {
    fn boxed(
        comm: &Communicator,
        call: Call,
        team: &Team,
        bytes: usize,
    ) -> Result<Box<dyn Prepared>> {
        let size = team.size();
        let call = Call { root: call.root % size, ..call };
        let len = bytes / size_of::<T>();
        let memory = match call.in_windows {
            true => Memory::<T>::Windows([comm.window(len)?, comm.window(len)?]),
            false => Memory::Buffers([comm.buffer(len)?, comm.buffer(len)?]),
        };
        Ok(Box::new(Self {
            call,
            size,
            me: team.rank(),
            memory,
            counts: [comm.buffer(size)?, comm.buffer(size)?],
        }))
    }

    fn buffers(&self) -> [&Buffer<T>; 2] {
        match &self.memory {
            Memory::Buffers([to, from]) => [to, from],
            Memory::Windows([to, from]) => [to, from],
        }
    }

    fn queue_on(
        &self,
        plan: &Standard,
        stream: &Stream,
        [to, from]: &[impl Operand<T>; 2],
    ) -> Result<()> {
        let from = if self.call.has_one_buffer() { to } else { from };
        match self.call.offsets(self.size, self.me) {
            Some([to_index, from_index]) => {
                self.call_on(plan, stream, [&to.at(to_index), &from.at(from_index)])
            }
            None => self.call_on(plan, stream, [to, from]),
        }
    }

    fn call_on(
        &self,
        plan: &Standard,
        stream: &Stream,
        [to, from]: [&impl Operand<T>; 2],
    ) -> Result<()> {
        let Call { kind, count, root, .. } = self.call;
        match kind {
            Kind::AllToAll => plan.all_to_all(stream, to, from, count),
            Kind::AllToAllV => {
                let [to, from] = self.buffers();
                let [to_counts, from_counts] = &self.counts;
                plan.all_to_all_v(stream, to, to_counts, from, from_counts)
            }
            Kind::AllGather => plan.all_gather(stream, to, from, count),
            Kind::AllToAllUneven => {
                let [to_counts, from_counts] = self.call.host_counts(self.size, self.me);
                plan.all_to_all_uneven(stream, to, &to_counts, from, &from_counts)
            }
            Kind::Broadcast => plan.broadcast(stream, to, count, root),
            Kind::Gather => plan.gather(stream, to, from, count, root),
            Kind::Scatter => plan.scatter(stream, to, from, count, root),
            Kind::ReduceScatter | Kind::AllReduce | Kind::Reduce => {
                T::reduce(plan, stream, &self.call, [to, from])
            }
        }
    }
}

impl<T: Element> Prepared for Typed<T> {
    fn fill(&self, contents: &Contents) -> Result<()> {
        let [to, from] = self.buffers();
        to.write(0, &pod_collect_to_vec(&contents.to_before))?;
        from.write(0, &pod_collect_to_vec(&contents.from))?;
        self.counts[1].write(0, &contents.from_counts)
    }

    fn queue(&self, plan: &Standard, stream: &Stream) -> Result<()> {
        match &self.memory {
            Memory::Buffers(buffers) => self.queue_on(plan, stream, buffers),
            Memory::Windows(windows) => self.queue_on(plan, stream, windows),
        }
    }

    fn fault(&self, contents: &Contents) -> Result<Option<String>> {
        let [to, from] = self.buffers();
        let counts = self.counts[0].to_vec()?;
        let to = to.to_vec()?;
        let from = from.to_vec()?;
        let differs = |(got, expected): (&u8, &u8)| got != expected;
        Ok(match cast_slice(&to).iter().zip(&contents.to_after).position(differs) {
            Some(byte) => Some(format!("byte {byte} of the destination is wrong")),
            None if cast_slice::<T, u8>(&from) != contents.from => {
                Some("the source changed".into())
            }
            None if self.call.kind == Kind::AllToAllV && counts != contents.to_counts => {
                Some(format!("the counts are {counts:?}, not {:?}", contents.to_counts))
            }
            None => None,
        })
    }
}
