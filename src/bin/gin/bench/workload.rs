//! Each benchmark's memory, its kernels, and the data that it must leave behind.

use super::{Bench, Plan};
use gin_kernels::latency::{get_and_flush, ping_pong, put_and_barrier};
use gin_kernels::stamp::pattern;
use gin_kernels::stream::{BLOCK_COPY_BYTES, receive_rounds, send_rounds};
use gin_rt::{Backend, Buffer, Communicator, Grid, Result, Transport, Window};

/// A round of puts moves about this much, if the limit on their number allows.
const ROUND_BYTES: usize = 16 << 20;

pub struct Workload<'a> {
    comm: &'a Communicator,
    bench: Bench,
    /// Whether this rank starts the rounds, and its peer. Ranks outside the pair have none, but in
    /// a barrier, where the peer is the rank whose puts arrive here.
    role: Option<(bool, usize)>,
    bytes: usize,
    /// In each round.
    messages: usize,
    contexts: usize,
    send: Window<u8>,
    recv: Window<u8>,
    wrong: Buffer<u64>,
}

/// A message as its sender makes it in `round`, from `offset` in its pattern.
fn message(sender: usize, offset: usize, bytes: usize, round: u64) -> Vec<u8> {
    let mut message: Vec<_> =
        (offset..offset + bytes).map(|index| pattern(sender, index)).collect();
    if let Some(last) = message.last_mut() {
        *last = round as u8;
    }
    if let Some(head) = message.first_chunk_mut() {
        *head = round.to_le_bytes();
    }
    message
}

impl<'a> Workload<'a> {
    /// Collective.
    pub fn new(comm: &'a Communicator, plan: &Plan, bytes: usize) -> Result<Self> {
        let [a, b] = plan.pair;
        let rank = comm.rank();
        let messages = match plan.bench {
            Bench::PutLatency | Bench::GetLatency | Bench::Barrier => 1,
            Bench::Bandwidth => (ROUND_BYTES / bytes.max(1)).clamp(2, 256),
            Bench::Rate => {
                (ROUND_BYTES / bytes.max(1)).clamp(2, if on_gpu(comm) { 65_536 } else { 4096 })
            }
        };
        let sources = if plan.bench == Bench::GetLatency { 2 } else { messages };
        let everyone = plan.bench == Bench::Barrier;
        let world = comm.world_size();
        let send = comm.window_in(plan.memory, sources * bytes)?;
        let recv = comm.window_in(plan.memory, if everyone { 2 } else { messages } * bytes)?;
        let role = [(true, a, b), (false, b, a)]
            .into_iter()
            .find(|role| role.1 == rank)
            .map(|(starts, _, peer)| (starts, peer));
        let role = if everyone { Some((rank == a, (rank + world - 1) % world)) } else { role };
        if role.is_some() {
            // The stamps are those that gets expect. Puts replace them in every round.
            let data: Vec<_> = (0..sources)
                .flat_map(|index| message(rank, index * bytes, bytes, index as u64))
                .collect();
            send.write(0, &data)?;
        }
        comm.host_barrier()?;
        Ok(Self {
            comm,
            bench: plan.bench,
            role,
            bytes,
            messages,
            contexts: plan.contexts,
            send,
            recv,
            wrong: comm.buffer(1)?,
        })
    }

    pub fn registration(&self) -> &str {
        self.recv.registration()
    }

    /// The puts, gets or barriers in one round.
    pub fn operations(&self) -> usize {
        if self.bench == Bench::PutLatency { 2 } else { self.messages }
    }

    /// Runs `count` rounds. Returns the nanoseconds of each, on the rank that starts them.
    pub fn run(&self, first_round: u64, count: usize) -> Result<Vec<u64>> {
        let Some((starts, peer)) = self.role else { return Ok(Vec::new()) };
        let Self { comm, send, recv, wrong, .. } = self;
        let times = comm.buffer(count)?;
        let shape = [self.messages, self.bytes, self.contexts];
        let target =
            if self.bench == Bench::Barrier { (comm.rank() + 1) % comm.world_size() } else { peer };
        // A direct copy is as fast as the threads that share it.
        let copies = on_gpu(comm)
            && comm.placement().paths[target] == Transport::Direct
            && self.bytes >= BLOCK_COPY_BYTES;
        let grid = match self.bench {
            Bench::PutLatency | Bench::GetLatency | Bench::Barrier if copies => Grid::new(1, 256),
            Bench::PutLatency | Bench::GetLatency => Grid::new(1, 1),
            Bench::Bandwidth if copies => Grid::new(16, 256),
            Bench::Rate if on_gpu(comm) => Grid::new(16, 256),
            Bench::Rate => Grid::new(2, 64),
            _ => Grid::new(1, 32),
        };
        match (self.bench, starts) {
            (Bench::PutLatency, _) => comm.run::<ping_pong>(
                grid,
                (peer, u32::from(starts), send, recv, first_round, &times, wrong),
            )?,
            (Bench::GetLatency, true) => {
                comm.run::<get_and_flush>(grid, (peer, send, recv, first_round, &times, wrong))?
            }
            (Bench::GetLatency, false) => {}
            (Bench::Barrier, _) => {
                comm.run::<put_and_barrier>(grid, (send, recv, first_round, &times, wrong))?
            }
            (_, true) => {
                comm.run::<send_rounds>(grid, (peer, send, recv, shape, first_round, &times))?
            }
            (_, false) => {
                comm.run::<receive_rounds>(grid, (peer, recv, shape, first_round, count, wrong))?
            }
        }
        if starts { times.to_vec() } else { Ok(Vec::new()) }
    }

    /// The wrong bytes that the kernels saw, and those in all that `last_round` left on this rank.
    pub fn wrong_bytes(&self, last_round: u64) -> Result<u64> {
        let expected: Vec<_> = match (self.bench, self.role) {
            (Bench::GetLatency, Some((true, peer))) => {
                message(peer, last_round as usize % 2 * self.bytes, self.bytes, last_round % 2)
            }
            (Bench::PutLatency, Some((_, peer)))
            | (Bench::Bandwidth | Bench::Rate, Some((false, peer))) => (0..self.messages)
                .flat_map(|index| message(peer, index * self.bytes, self.bytes, last_round))
                .collect(),
            (Bench::Barrier, Some((_, peer))) => {
                let rounds = [last_round - last_round % 2, last_round - (last_round + 1) % 2];
                rounds.map(|round| message(peer, 0, self.bytes, round)).concat()
            }
            _ => vec![0; self.recv.len()],
        };
        let differing = self
            .recv
            .to_vec()?
            .into_iter()
            .zip(expected)
            .filter(|(got, expected)| got != expected)
            .count();
        Ok(self.wrong.to_vec()?[0] + differing as u64)
    }
}

fn on_gpu(comm: &Communicator) -> bool {
    comm.placement().backend == Backend::Cuda
}

#[cfg(test)]
mod tests {
    use super::*;
    use gin_rt::{Config, Memory};

    /// Each rank's count of wrong bytes, after `spoil` has had rank 0's and rank 1's source.
    fn wrong_after(bench: Bench, spoil: impl Fn(&Workload) -> Result<u64> + Sync) -> Vec<u64> {
        let plan = Plan {
            bench,
            memory: Memory::Host,
            sizes: vec![],
            iters: 1,
            warmup: 0,
            pair: [0, 1],
            contexts: 1,
            simulated: None,
        };
        let rank = |comm: &Communicator| {
            let workload = Workload::new(comm, &plan, 100)?;
            let round = spoil(&workload)?;
            comm.host_barrier()?;
            workload.run(round, 1)?;
            comm.host_barrier()?;
            workload.wrong_bytes(2)
        };
        gin_rt::run_local(2, &Config::default(), rank).unwrap()
    }

    #[test]
    fn a_wrong_byte_in_a_message_is_counted_where_it_arrives() {
        let flip = |workload: &Workload| {
            workload.send.write(50, &[!workload.send.to_vec()?[50]]).map(|()| 2)
        };
        assert_eq!(wrong_after(Bench::PutLatency, flip), [1, 1]);
        assert_eq!(wrong_after(Bench::GetLatency, flip), [1, 0]);
        assert_eq!(wrong_after(Bench::Bandwidth, flip), [0, 1]);
    }

    #[test]
    fn a_wrong_byte_before_a_barrier_is_counted_at_the_next_rank() {
        let flip = |workload: &Workload| {
            if workload.comm.rank() == 0 {
                workload.send.write(50, &[!workload.send.to_vec()?[50]])?;
            }
            workload.run(1, 1).map(|_| 2)
        };
        assert_eq!(wrong_after(Bench::Barrier, flip), [0, 2]);
    }

    #[test]
    fn a_message_of_another_round_is_counted_by_the_kernel() {
        // Rank 0 gets round 2, as the host expects, but its kernel is in round 3.
        let skew = |workload: &Workload| Ok(3 - workload.comm.rank() as u64);
        assert_eq!(wrong_after(Bench::PutLatency, skew)[0], 2);
    }
}
