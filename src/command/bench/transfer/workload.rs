//! Each transfer benchmark's memory, its kernels, and the data that it must leave behind.

use super::settings::{Kind, Settings};
use crate::{Backend, Buffer, Communicator, Grid, Result, Transport, Window};
use gin_kernels::latency::{get_and_flush, ping_pong, put_and_barrier};
use gin_kernels::stamp::pattern;
use gin_kernels::stream::{BLOCK_COPY_BYTES, receive_rounds, send_rounds};

/// A round of puts moves about this much, if the limit on their number allows.
const ROUND_BYTES: usize = 16 << 20;

/// One rank's part in a transfer benchmark, at one message size.
pub struct Workload<'a> {
    comm: &'a Communicator,
    kind: Kind,
    /// All ranks have a role in a barrier. In the other benchmarks, only the pair does.
    role: Option<Role>,
    bytes: usize,
    /// The messages in each round.
    messages: usize,
    contexts: usize,
    send: Window<u8>,
    recv: Window<u8>,
    /// The kernels' count of wrong bytes.
    wrong: Buffer<u64>,
}

/// What a rank does in each round.
#[derive(Clone, Copy)]
struct Role {
    /// Whether this rank starts and times the rounds.
    is_initiator: bool,
    /// The other rank of the pair. In a barrier, the rank whose puts arrive here.
    peer: usize,
}

impl Role {
    fn of(comm: &Communicator, settings: &Settings) -> Option<Self> {
        let [initiator, responder] = settings.pair;
        let rank = comm.rank();
        let peer = if settings.kind == Kind::Barrier {
            (rank + comm.world_size() - 1) % comm.world_size()
        } else if rank == initiator {
            responder
        } else if rank == responder {
            initiator
        } else {
            return None;
        };
        Some(Self { is_initiator: rank == initiator, peer })
    }
}

/// The message that `sender` makes in `round`: its fixed pattern from `offset` on, with the round's number
/// stamped on the first eight bytes and on the last one.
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
    pub fn new(comm: &'a Communicator, settings: &Settings, bytes: usize) -> Result<Self> {
        let kind = settings.kind;
        let fitting = ROUND_BYTES / bytes.max(1);
        let messages = match kind {
            Kind::PutLatency | Kind::GetLatency | Kind::Barrier => 1,
            Kind::Bandwidth => fitting.clamp(2, 256),
            Kind::Rate => fitting.clamp(2, if on_gpu(comm) { 65_536 } else { 4096 }),
        };
        // Gets alternate between two sources, and a barrier's puts between two destinations.
        let sources = if kind == Kind::GetLatency { 2 } else { messages };
        let destinations = if kind == Kind::Barrier { 2 } else { messages };
        let send = comm.window_in(settings.memory, sources * bytes)?;
        let recv = comm.window_in(settings.memory, destinations * bytes)?;
        let role = Role::of(comm, settings);
        if role.is_some() {
            // These stamps are the ones that gets expect. Puts replace them in every round.
            let data: Vec<_> = (0..sources)
                .flat_map(|index| message(comm.rank(), index * bytes, bytes, index as u64))
                .collect();
            send.write(0, &data)?;
        }
        comm.host_barrier()?;
        let wrong = comm.buffer(1)?;
        let contexts = settings.contexts;
        Ok(Self { comm, kind, role, bytes, messages, contexts, send, recv, wrong })
    }

    /// How the windows are registered, in words.
    pub fn registration(&self) -> &str {
        self.recv.registration()
    }

    /// The puts, gets or barriers in one round.
    pub fn operations(&self) -> usize {
        if self.kind == Kind::PutLatency { 2 } else { self.messages }
    }

    /// Runs `count` rounds in one launch. On the initiator, returns the nanoseconds of each.
    pub fn run(&self, first_round: u64, count: usize) -> Result<Vec<u64>> {
        let Some(Role { is_initiator, peer }) = self.role else { return Ok(Vec::new()) };
        let Self { comm, send, recv, wrong, .. } = self;
        let times = comm.buffer(count)?;
        let shape = [self.messages, self.bytes, self.contexts];
        let grid = self.grid(peer);
        match self.kind {
            Kind::PutLatency => {
                let args = (peer, u32::from(is_initiator), send, recv, first_round, &times, wrong);
                comm.run::<ping_pong>(grid, args)?;
            }
            Kind::GetLatency if is_initiator => {
                comm.run::<get_and_flush>(grid, (peer, send, recv, first_round, &times, wrong))?;
            }
            Kind::GetLatency => {}
            Kind::Barrier => {
                comm.run::<put_and_barrier>(grid, (send, recv, first_round, &times, wrong))?;
            }
            Kind::Bandwidth | Kind::Rate if is_initiator => {
                comm.run::<send_rounds>(grid, (peer, send, recv, shape, first_round, &times))?;
            }
            Kind::Bandwidth | Kind::Rate => {
                comm.run::<receive_rounds>(grid, (peer, recv, shape, first_round, count, wrong))?;
            }
        }
        if is_initiator { times.to_vec() } else { Ok(Vec::new()) }
    }

    fn grid(&self, peer: usize) -> Grid {
        let comm = self.comm;
        let next = (comm.rank() + 1) % comm.world_size();
        let target = if self.kind == Kind::Barrier { next } else { peer };
        // On the direct path the kernel makes the copy, which is as fast as the threads that share it.
        let blocks_copy = on_gpu(comm)
            && comm.placement().paths[target] == Transport::Direct
            && self.bytes >= BLOCK_COPY_BYTES;
        match self.kind {
            Kind::PutLatency | Kind::GetLatency | Kind::Barrier if blocks_copy => Grid::new(1, 256),
            Kind::PutLatency | Kind::GetLatency => Grid::new(1, 1),
            Kind::Bandwidth if blocks_copy => Grid::new(16, 256),
            Kind::Bandwidth | Kind::Barrier => Grid::new(1, 32),
            Kind::Rate if on_gpu(comm) => Grid::new(16, 256),
            Kind::Rate => Grid::new(2, 64),
        }
    }

    /// The wrong bytes that the kernels saw in any round, plus those in this rank's window after
    /// `last_round`.
    pub fn wrong_bytes(&self, last_round: u64) -> Result<u64> {
        let expected = self.expected_after(last_round);
        let received = self.recv.to_vec()?;
        let differing = received.iter().zip(&expected).filter(|(got, due)| got != due).count();
        Ok(self.wrong.to_vec()?[0] + differing as u64)
    }

    /// What `recv` should hold after `last_round`.
    fn expected_after(&self, last_round: u64) -> Vec<u8> {
        let bytes = self.bytes;
        let untouched = || vec![0; self.recv.len()];
        let Some(Role { is_initiator, peer }) = self.role else { return untouched() };
        match self.kind {
            Kind::GetLatency if is_initiator => {
                let source = last_round % 2;
                message(peer, source as usize * bytes, bytes, source)
            }
            Kind::GetLatency => untouched(),
            Kind::Bandwidth | Kind::Rate if is_initiator => untouched(),
            Kind::PutLatency | Kind::Bandwidth | Kind::Rate => (0..self.messages)
                .flat_map(|index| message(peer, index * bytes, bytes, last_round))
                .collect(),
            Kind::Barrier => {
                let last_even = last_round - last_round % 2;
                let last_odd = last_round - (last_round + 1) % 2;
                [message(peer, 0, bytes, last_even), message(peer, 0, bytes, last_odd)].concat()
            }
        }
    }
}

fn on_gpu(comm: &Communicator) -> bool {
    comm.placement().backend == Backend::Cuda
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, Memory};

    /// Runs one round on two ranks, and returns each rank's count of wrong bytes against round 2. Each rank
    /// first calls `corrupt`, which returns the number of the round to run.
    fn wrong_after(kind: Kind, corrupt: impl Fn(&Workload) -> Result<u64> + Sync) -> Vec<u64> {
        let settings = Settings {
            kind,
            memory: Memory::Host,
            sizes: vec![],
            pair: [0, 1],
            contexts: 1,
            is_simulated: false,
        };
        let rank = |comm: &Communicator| {
            let workload = Workload::new(comm, &settings, 100)?;
            let round = corrupt(&workload)?;
            comm.host_barrier()?;
            workload.run(round, 1)?;
            comm.host_barrier()?;
            workload.wrong_bytes(2)
        };
        crate::run_local(2, &Config::default(), rank).unwrap()
    }

    fn flip_a_source_byte(workload: &Workload) -> Result<()> {
        workload.send.write(50, &[!workload.send.to_vec()?[50]])
    }

    #[test]
    fn a_wrong_byte_in_a_message_is_counted_where_it_arrives() {
        let corrupt = |workload: &Workload| {
            flip_a_source_byte(workload)?;
            Ok(2)
        };
        assert_eq!(wrong_after(Kind::PutLatency, corrupt), [1, 1]);
        assert_eq!(wrong_after(Kind::GetLatency, corrupt), [1, 0]);
        assert_eq!(wrong_after(Kind::Bandwidth, corrupt), [0, 1]);
    }

    #[test]
    fn a_wrong_byte_before_a_barrier_is_counted_at_the_next_rank() {
        let corrupt = |workload: &Workload| {
            if workload.comm.rank() == 0 {
                flip_a_source_byte(workload)?;
            }
            workload.run(1, 1)?;
            Ok(2)
        };
        assert_eq!(wrong_after(Kind::Barrier, corrupt), [0, 2]);
    }

    #[test]
    fn a_message_of_another_round_is_counted_by_the_kernel() {
        // Rank 0 gets round 2, as the host expects, but its kernel is in round 3.
        let skew = |workload: &Workload| Ok(3 - workload.comm.rank() as u64);
        assert_eq!(wrong_after(Kind::PutLatency, skew)[0], 2);
    }
}
