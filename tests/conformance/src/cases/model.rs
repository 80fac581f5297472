//! Random programs, checked against a model of the ordering contract.
//!
//! The model knows only what the contract promises. Each rank reads its data, or overwrites a source, at
//! the first moment at which the contract allows it. So a path that guarantees less shows wrong bytes.

use crate::rank::{Rank, assert_same, noise};
use crate::script::{GROUPS, Script};
use fastrand::Rng;
use gin_rt::Result;
use gin_test_kernels::script::action::*;

const SEEDS: u64 = 6;
const OPERATIONS: usize = 160;
const CONTEXTS: usize = 3;
const WINDOW: usize = 1 << 20;
/// The start of each `remote` window is never written, and is what gets read.
const READ_ONLY: usize = 1 << 16;
const BARRIER_SIGNAL: usize = 0;

pub fn random_programs_keep_the_contract(rank: &Rank) -> Result<()> {
    let mut next_index = 1;
    for seed in 0..SEEDS {
        let mut model = Model::new(seed, rank.world_size(), next_index);
        let start = &model.ranks[rank.rank()];
        let local = rank.filled(&start.local)?;
        let remote = rank.filled(&start.remote)?;
        for _ in 0..OPERATIONS {
            model.add_operation();
        }
        model.finish();
        let end = &model.ranks[rank.rank()];
        let seen =
            end.script.run(rank, GROUPS[(seed as usize + rank.rank()) % 3], &local, &remote)?;
        assert_same(&format!("what was seen with seed {seed}"), &seen, &end.seen);
        assert_same(&format!("`remote` after seed {seed}"), &remote.to_vec()?, &end.remote);
        assert_same(&format!("`local` after seed {seed}"), &local.to_vec()?, &end.local);
        next_index = model.next_index;
    }
    Ok(())
}

/// One rank's program, and what it must see and leave behind.
struct Program {
    script: Script,
    /// What the script must record.
    seen: Vec<u8>,
    local: Vec<u8>,
    remote: Vec<u8>,
    /// How much of `local` and of `remote` is allocated. Every transfer gets bytes of its own, so that
    /// the program has no race.
    used: [usize; 2],
}

/// The offset and length of some bytes.
type Bytes = (usize, usize);

/// A put or a get, and which of its effects the programs have yet to check.
struct Transfer {
    from: usize,
    peer: usize,
    context: usize,
    /// A put's source until it may be reused, or a get's destination until it has arrived.
    local: Vec<Bytes>,
    is_get: bool,
    counter: Option<(usize, u64)>,
    /// A put's destination, until its target has recorded it.
    remote: Vec<Bytes>,
    /// The ranks that know it to be visible at its target.
    known_to: Vec<usize>,
}

/// A signal or some packets that the receiver has not waited for yet.
struct Notification {
    from: usize,
    to: usize,
    /// The step that waits for it: its action, span, signal and amount.
    wait: (u64, [usize; 3], usize, u64),
    /// The puts that are visible once it has arrived, as indices into `Model::transfers`.
    covers: Vec<usize>,
}

/// Generates all ranks' programs together, and computes what each must see. Every rank builds the same
/// model from the seed, and runs its own program.
struct Model {
    random: Rng,
    ranks: Vec<Program>,
    transfers: Vec<Transfer>,
    notifications: Vec<Notification>,
    /// The next unused index. Each signal operation and each counted transfer has a signal or counter of
    /// its own.
    next_index: usize,
}

impl Program {
    /// Allocates bytes of the `remote` or the `local` window, and returns their offset.
    fn allocate(&mut self, remote: bool, len: usize, alignment: usize) -> usize {
        let used = &mut self.used[usize::from(remote)];
        let start = (*used + 1).next_multiple_of(alignment);
        *used = start + len;
        start
    }

    /// Makes the script record some bytes, and notes what they must be.
    fn record(&mut self, remote: bool, (start, len): Bytes) {
        self.script.data(if remote { LOOK_REMOTE } else { LOOK_LOCAL }, 0, [start, start, len]);
        self.seen.extend(&if remote { &self.remote } else { &self.local }[start..start + len]);
    }
}

impl Model {
    fn new(seed: u64, world: usize, next_index: usize) -> Self {
        let program = |rank| Program {
            script: Script::default(),
            seen: Vec::new(),
            local: noise(2 * rank, WINDOW),
            remote: [noise(2 * rank + 1, READ_ONLY), vec![0; WINDOW - READ_ONLY]].concat(),
            used: [0, READ_ONLY],
        };
        Self {
            random: Rng::with_seed(seed),
            ranks: (0..world).map(program).collect(),
            transfers: Vec::new(),
            notifications: Vec::new(),
            next_index,
        }
    }

    fn fresh_index(&mut self) -> usize {
        self.next_index += 1;
        self.next_index - 1
    }

    fn add_operation(&mut self) {
        let [from, peer] = [0; 2].map(|_| self.random.usize(..self.ranks.len()));
        let context = self.random.usize(..CONTEXTS);
        self.ranks[from].script.context(context);
        match self.random.u8(..40) {
            0..16 => self.transfer(from, peer, context),
            16..20 => self.signal(from, peer, context, None),
            20..22 => self.packets(from, peer),
            22..31 if !self.notifications.is_empty() => {
                let which = self.random.usize(..self.notifications.len());
                self.receive(which);
            }
            39 => self.barrier(context),
            _ => self.complete(from, peer, context),
        }
    }

    /// Adds a random put or get.
    fn transfer(&mut self, from: usize, peer: usize, context: usize) {
        let action = self
            .random
            .choice([PUT, PUT, PUT_SIGNAL, PUT_SIGNAL, PUT_VALUE, PUT_STRIDED, GET, GET_STRIDED])
            .unwrap();
        let is_get = matches!(action, GET | GET_STRIDED);
        let strided = matches!(action, PUT_STRIDED | GET_STRIDED);
        let longest =
            if strided { 200 } else { self.random.choice([20, 300, 5000, 60_000]).unwrap() };
        let len = if action == PUT_VALUE {
            1 << self.random.u8(..4)
        } else {
            self.random.usize(..longest)
        };
        let rows = if strided { self.random.usize(..12) } else { 1 };
        let [remote_stride, local_stride] = [0; 2].map(|_| len + self.random.usize(..20));
        let alignment = if action == PUT_VALUE { len } else { 1 << self.random.u8(..5) };
        let local_start = self.ranks[from].allocate(false, rows * local_stride, alignment);
        let remote_start = if is_get {
            self.random.usize(..READ_ONLY - rows * remote_stride)
        } else {
            self.ranks[peer].allocate(true, rows * remote_stride, alignment)
        };
        let spans = |start: usize, stride: usize| {
            Vec::from_iter((0..rows).map(|row| (start + row * stride, len)))
        };
        let local = spans(local_start, local_stride);
        let remote = spans(remote_start, remote_stride);
        for (&(local_start, _), &(remote_start, _)) in local.iter().zip(&remote) {
            if is_get {
                let data = self.ranks[peer].remote[remote_start..remote_start + len].to_vec();
                self.ranks[from].local[local_start..local_start + len].copy_from_slice(&data);
            } else {
                let data = self.ranks[from].local[local_start..local_start + len].to_vec();
                self.ranks[peer].remote[remote_start..remote_start + len].copy_from_slice(&data);
            }
        }
        let counter = (self.random.u8(..4) == 0).then(|| (self.fresh_index(), rows as u64));
        let remote = if is_get { Vec::new() } else { remote };
        self.transfers.push(Transfer {
            from,
            peer,
            context,
            local,
            is_get,
            counter,
            remote,
            known_to: Vec::new(),
        });

        let Program { script, local, .. } = &mut self.ranks[from];
        script.on_signal(
            COUNTING,
            0,
            counter.map_or(0, |counter| counter.0),
            counter.is_some().into(),
        );
        let value = usize::from_le_bytes(*local[local_start..].first_chunk().unwrap());
        match action {
            PUT_SIGNAL => self.signal(from, peer, context, Some([remote_start, local_start, len])),
            PUT_VALUE => _ = script.data(action, peer, [remote_start, value, len]),
            _ => {
                _ = script.step(
                    action,
                    peer,
                    [remote_start, local_start, len],
                    rows,
                    (remote_stride << 32 | local_stride) as u64,
                )
            }
        }
        self.ranks[from].script.stop_counting();
    }

    /// Adds a random kind of signal. With a `put`, the signal is attached to the latest transfer, whose
    /// span that is.
    fn signal(&mut self, from: usize, to: usize, context: usize, put: Option<[usize; 3]>) {
        let index = self.fresh_index();
        let amount = self.random.choice([1, 5, 1 << 30]).unwrap();
        let action = self
            .random
            .choice(if put.is_some() {
                [PUT_SIGNAL, PUT_WEAK, PUT_WORD]
            } else {
                [SIGNAL, SIGNAL, SIGNAL_WORD]
            })
            .unwrap();
        let mut signal = index;
        let mut wait =
            self.random.choice([WAIT_FROM, WAIT_TOTAL, WAIT_MORE, WAIT_MORE_FROM, POLL]).unwrap();
        if matches!(action, PUT_WORD | SIGNAL_WORD) {
            let word = self.ranks[to].allocate(true, 8, 8);
            self.ranks[to].remote[word..word + 8].copy_from_slice(&u64::to_le_bytes(amount));
            signal = word / 8;
            wait = WAIT_WORD;
        }
        self.ranks[from].script.step(action, to, put.unwrap_or_default(), signal, amount);
        let is_covered = |&index: &usize| {
            let put = &self.transfers[index];
            let carried = action == PUT_WEAK && index + 1 == self.transfers.len();
            let earlier = (put.from, put.peer, put.context) == (from, to, context)
                || put.known_to.contains(&from);
            carried || action != PUT_WEAK && earlier
        };
        let covers = (0..self.transfers.len()).filter(is_covered).collect();
        self.notifications.push(Notification {
            from,
            to,
            wait: (wait, [0; 3], signal, amount),
            covers,
        });
    }

    /// Adds a put of packets.
    fn packets(&mut self, from: usize, to: usize) {
        let len = 4 * self.random.usize(..300);
        let flag = self.random.u32(1..);
        let [source, outbox] = [len, 2 * len].map(|len| self.ranks[from].allocate(false, len, 8));
        let inbox = self.ranks[to].allocate(true, 2 * len, 8);
        let unpacked = self.ranks[to].allocate(false, len, 4);
        let data = self.ranks[from].local[source..source + len].to_vec();
        let packed: Vec<_> =
            data.chunks(4).flat_map(|data| [data, &flag.to_le_bytes()].concat()).collect();
        self.ranks[to].remote[inbox..inbox + 2 * len].copy_from_slice(&packed);
        self.ranks[to].local[unpacked..unpacked + len].copy_from_slice(&data);
        // Whether the outbox was used depends on the path, so it is overwritten like any source.
        let Program { script, local, .. } = &mut self.ranks[from];
        script.step(PUT_PACKETS, to, [inbox, source, len], outbox, flag.into());
        script.on_signal(FLUSH_PEER, to, 0, 0);
        script.fill_local(0xee, outbox, 2 * len);
        local[outbox..outbox + 2 * len].fill(0xee);
        self.notifications.push(Notification {
            from,
            to,
            wait: (WAIT_PACKETS, [inbox, unpacked, len], 0, flag.into()),
            covers: Vec::new(),
        });
    }

    /// Makes the receiver of a notification wait for it, and check the puts that it covers.
    fn receive(&mut self, which: usize) {
        let Notification { from, to, wait: (action, span, signal, amount), covers } =
            self.notifications.swap_remove(which);
        self.ranks[to].script.step(action, from, span, signal, amount);
        self.ranks[to].record(false, (span[1], span[2]));
        for put in covers.into_iter().rev() {
            self.mark_visible(to, put);
        }
    }

    /// Notes that `rank` knows a put to be visible at its target. If `rank` is that target, it checks
    /// the data.
    fn mark_visible(&mut self, rank: usize, put: usize) {
        let put = &mut self.transfers[put];
        put.known_to.push(rank);
        if put.peer == rank {
            for bytes in put.remote.drain(..) {
                self.ranks[rank].record(true, bytes);
            }
        }
    }

    /// For each of `rank`'s transfers that is `done`, overwrites a put's source or checks a get's
    /// destination. Returns their indices.
    fn reuse_local_side(&mut self, rank: usize, done: impl Fn(&Transfer) -> bool) -> Vec<usize> {
        let program = &mut self.ranks[rank];
        let mut completed = Vec::new();
        for (index, transfer) in self.transfers.iter_mut().enumerate().rev() {
            if transfer.from != rank || !done(transfer) {
                continue;
            }
            for (start, len) in transfer.local.drain(..) {
                if transfer.is_get {
                    program.record(false, (start, len));
                } else {
                    program.script.fill_local(0xee, start, len);
                    program.local[start..start + len].fill(0xee);
                }
            }
            completed.push(index);
        }
        completed
    }

    /// Adds a random flush, quiet or wait for a counter.
    fn complete(&mut self, rank: usize, peer: usize, context: usize) {
        let action = self
            .random
            .choice([
                FLUSH,
                START_FLUSH,
                FLUSH_PEER,
                START_FLUSH_PEER,
                QUIET,
                START_QUIET,
                QUIET_ALL,
                WAIT_COUNTER,
                WAIT_COUNTER,
            ])
            .unwrap();
        let counted = self
            .transfers
            .iter()
            .rev()
            .filter(|transfer| transfer.from == rank)
            .find_map(|transfer| transfer.counter);
        let (counter, count) = counted.unwrap_or_default();
        let script = self.ranks[rank].script.on_signal(action, peer, counter, count);
        if matches!(action, START_FLUSH | START_FLUSH_PEER | START_QUIET) {
            script.context((context + 1) % CONTEXTS);
            script.on_signal(FINISH_FLUSH, 0, 0, 0);
        }
        let completed = self.reuse_local_side(rank, |transfer| match action {
            WAIT_COUNTER => counted.is_some() && transfer.counter == counted,
            FLUSH_PEER | START_FLUSH_PEER => (transfer.peer, transfer.context) == (peer, context),
            _ => action == QUIET_ALL || transfer.context == context,
        });
        if matches!(action, QUIET | START_QUIET | QUIET_ALL) {
            for put in completed {
                self.mark_visible(rank, put);
            }
        }
    }

    fn barrier(&mut self, context: usize) {
        for rank in 0..self.ranks.len() {
            self.ranks[rank].script.context(context).barrier(BARRIER_SIGNAL);
            for put in (0..self.transfers.len()).rev() {
                if self.transfers[put].context == context {
                    self.mark_visible(rank, put);
                }
            }
            self.reuse_local_side(rank, |transfer| transfer.context == context);
        }
    }

    /// Ends the programs, so that every transfer is complete and checked.
    fn finish(&mut self) {
        while !self.notifications.is_empty() {
            self.receive(0);
        }
        for context in 0..CONTEXTS {
            self.barrier(context);
        }
    }
}
