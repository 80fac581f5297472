//! Random programs, checked against a model of the contract.
//!
//! The model knows only what the contract promises. A rank looks at bytes, or spoils a source, at
//! the first moment at which it may, so a path that promises less shows wrong bytes.

use crate::rank::{Rank, assert_same, noise};
use crate::script::{GROUPS, Script};
use fastrand::Rng;
use gin_rt::Result;
use gin_test_kernels::script::action::*;

const SEEDS: u64 = 6;
const MOVES: usize = 160;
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
        for _ in 0..MOVES {
            model.make_a_move();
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
    seen: Vec<u8>,
    local: Vec<u8>,
    remote: Vec<u8>,
    /// Every transfer gets bytes of its own, so that the program has no race.
    used: [usize; 2],
}

/// The offset and length of some bytes.
type Bytes = (usize, usize);

struct Transfer {
    from: usize,
    peer: usize,
    context: usize,
    /// A put's source until it may be reused, or a get's destination until it has arrived.
    local: Vec<Bytes>,
    is_get: bool,
    counter: Option<(usize, u64)>,
    /// A put's destination, until its target has looked.
    remote: Vec<Bytes>,
    /// The ranks that know it to be visible at its target.
    known_to: Vec<usize>,
}

/// An update or some packets that nobody has waited for yet.
struct News {
    from: usize,
    to: usize,
    wait: (u64, [usize; 3], usize, u64),
    /// The puts that it vouches for.
    covers: Vec<usize>,
}

struct Model {
    random: Rng,
    ranks: Vec<Program>,
    transfers: Vec<Transfer>,
    news: Vec<News>,
    /// Each update and each counted transfer has a signal or counter of its own.
    next_index: usize,
}

impl Program {
    fn take(&mut self, remote: bool, len: usize, alignment: usize) -> usize {
        let used = &mut self.used[usize::from(remote)];
        let start = (*used + 1).next_multiple_of(alignment);
        *used = start + len;
        start
    }

    fn look(&mut self, remote: bool, (start, len): Bytes) {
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
            news: Vec::new(),
            next_index,
        }
    }

    fn fresh_index(&mut self) -> usize {
        self.next_index += 1;
        self.next_index - 1
    }

    fn make_a_move(&mut self) {
        let [from, peer] = [0; 2].map(|_| self.random.usize(..self.ranks.len()));
        let context = self.random.usize(..CONTEXTS);
        self.ranks[from].script.context(context);
        match self.random.u8(..40) {
            0..16 => self.transfer(from, peer, context),
            16..20 => self.update(from, peer, context, None),
            20..22 => self.packets(from, peer),
            22..31 if !self.news.is_empty() => {
                let which = self.random.usize(..self.news.len());
                self.receive(which);
            }
            39 => self.barrier(context),
            _ => self.complete(from, peer, context),
        }
    }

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
        let [far, near] = [0; 2].map(|_| len + self.random.usize(..20));
        let alignment = if action == PUT_VALUE { len } else { 1 << self.random.u8(..5) };
        let here = self.ranks[from].take(false, rows * near, alignment);
        let there = if is_get {
            self.random.usize(..READ_ONLY - rows * far)
        } else {
            self.ranks[peer].take(true, rows * far, alignment)
        };
        let spans = |start: usize, stride: usize| {
            Vec::from_iter((0..rows).map(|row| (start + row * stride, len)))
        };
        let local = spans(here, near);
        let remote = spans(there, far);
        for (&(here, _), &(there, _)) in local.iter().zip(&remote) {
            if is_get {
                let data = self.ranks[peer].remote[there..there + len].to_vec();
                self.ranks[from].local[here..here + len].copy_from_slice(&data);
            } else {
                let data = self.ranks[from].local[here..here + len].to_vec();
                self.ranks[peer].remote[there..there + len].copy_from_slice(&data);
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
        let value = usize::from_le_bytes(*local[here..].first_chunk().unwrap());
        match action {
            PUT_SIGNAL => self.update(from, peer, context, Some([there, here, len])),
            PUT_VALUE => _ = script.data(action, peer, [there, value, len]),
            _ => _ = script.step(action, peer, [there, here, len], rows, (far << 32 | near) as u64),
        }
        self.ranks[from].script.on_signal(COUNTING, 0, 0, 0);
    }

    /// With a `put`, the update is carried by the latest transfer.
    fn update(&mut self, from: usize, to: usize, context: usize, put: Option<[usize; 3]>) {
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
            let word = self.ranks[to].take(true, 8, 8);
            self.ranks[to].remote[word..word + 8].copy_from_slice(&u64::to_le_bytes(amount));
            (signal, wait) = (word / 8, WAIT_WORD);
        }
        self.ranks[from].script.step(action, to, put.unwrap_or_default(), signal, amount);
        let vouched = |&index: &usize| {
            let put = &self.transfers[index];
            let carried = action == PUT_WEAK && index + 1 == self.transfers.len();
            let earlier = (put.from, put.peer, put.context) == (from, to, context)
                || put.known_to.contains(&from);
            carried || action != PUT_WEAK && earlier
        };
        let covers = (0..self.transfers.len()).filter(vouched).collect();
        self.news.push(News { from, to, wait: (wait, [0; 3], signal, amount), covers });
    }

    fn packets(&mut self, from: usize, to: usize) {
        let len = 4 * self.random.usize(..300);
        let flag = self.random.u32(1..);
        let [source, outbox] = [len, 2 * len].map(|len| self.ranks[from].take(false, len, 8));
        let inbox = self.ranks[to].take(true, 2 * len, 8);
        let unpacked = self.ranks[to].take(false, len, 4);
        let data = self.ranks[from].local[source..source + len].to_vec();
        let packed: Vec<_> =
            data.chunks(4).flat_map(|data| [data, &flag.to_le_bytes()].concat()).collect();
        self.ranks[to].remote[inbox..inbox + 2 * len].copy_from_slice(&packed);
        self.ranks[to].local[unpacked..unpacked + len].copy_from_slice(&data);
        // Whether the outbox was used depends on the path, so it is overwritten like any source.
        let Program { script, local, .. } = &mut self.ranks[from];
        script
            .step(PUT_PACKETS, to, [inbox, source, len], outbox, flag.into())
            .on_signal(FLUSH_PEER, to, 0, 0)
            .data(FILL, 0, [0xee, outbox, 2 * len]);
        local[outbox..outbox + 2 * len].fill(0xee);
        self.news.push(News {
            from,
            to,
            wait: (WAIT_PACKETS, [inbox, unpacked, len], 0, flag.into()),
            covers: Vec::new(),
        });
    }

    fn receive(&mut self, which: usize) {
        let News { from, to, wait: (action, span, signal, amount), covers } =
            self.news.swap_remove(which);
        self.ranks[to].script.step(action, from, span, signal, amount);
        self.ranks[to].look(false, (span[1], span[2]));
        for put in covers.into_iter().rev() {
            self.learn(to, put);
        }
    }

    fn learn(&mut self, rank: usize, put: usize) {
        let put = &mut self.transfers[put];
        put.known_to.push(rank);
        if put.peer == rank {
            for bytes in put.remote.drain(..) {
                self.ranks[rank].look(true, bytes);
            }
        }
    }

    /// Uses the local side of each of `rank`'s transfers that is `done`. Returns which those are.
    fn settle(&mut self, rank: usize, done: impl Fn(&Transfer) -> bool) -> Vec<usize> {
        let program = &mut self.ranks[rank];
        let mut settled = Vec::new();
        for (index, transfer) in self.transfers.iter_mut().enumerate().rev() {
            if transfer.from != rank || !done(transfer) {
                continue;
            }
            for (start, len) in transfer.local.drain(..) {
                if transfer.is_get {
                    program.look(false, (start, len));
                } else {
                    program.script.data(FILL, 0, [0xee, start, len]);
                    program.local[start..start + len].fill(0xee);
                }
            }
            settled.push(index);
        }
        settled
    }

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
            script.context((context + 1) % CONTEXTS).on_signal(FINISH_FLUSH, 0, 0, 0);
        }
        let settled = self.settle(rank, |transfer| match action {
            WAIT_COUNTER => counted.is_some() && transfer.counter == counted,
            FLUSH_PEER | START_FLUSH_PEER => (transfer.peer, transfer.context) == (peer, context),
            _ => action == QUIET_ALL || transfer.context == context,
        });
        if matches!(action, QUIET | START_QUIET | QUIET_ALL) {
            for put in settled {
                self.learn(rank, put);
            }
        }
    }

    fn barrier(&mut self, context: usize) {
        for rank in 0..self.ranks.len() {
            self.ranks[rank].script.context(context).on_signal(BARRIER, 0, BARRIER_SIGNAL, 0);
            for put in (0..self.transfers.len()).rev() {
                if self.transfers[put].context == context {
                    self.learn(rank, put);
                }
            }
            self.settle(rank, |transfer| transfer.context == context);
        }
    }

    fn finish(&mut self) {
        while !self.news.is_empty() {
            self.receive(0);
        }
        for context in 0..CONTEXTS {
            self.barrier(context);
        }
    }
}
