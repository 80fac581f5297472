//! A run's operations for one peer are issued as a batch, with one record and one signal.

use crate::fake::{FakeTransport, Pushed};
use crate::repeats::{MIDDLE, kinds, run};
use crate::rig::*;
use crate::ring::Ring;
use gin_device::abi::{Descriptor, flag};
use gin_proxy::{Completion, Engine, Limits, Memory, Place, RequestKind, TransferError, Work};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// An engine on a real ring.
struct RingRig {
    ring: Ring,
    engine: Engine<FakeTransport>,
    tail: u64,
}

impl RingRig {
    fn new(rig: Rig) -> Self {
        let ring = Ring::new(10);
        let engine = Engine::new(rig.dispatcher, ring.control_block.clone(), 0);
        Self { ring, engine, tail: 0 }
    }

    fn post(&mut self, descriptors: &[Descriptor]) {
        for descriptor in descriptors {
            self.ring.post(self.tail, descriptor.encode());
            self.tail += 1;
        }
    }

    /// Takes one step, in which `completions` arrive. Returns what was submitted.
    fn step(&mut self, completions: impl IntoIterator<Item = Completion>) -> Vec<Pushed> {
        self.engine.dispatcher().transport().script.extend(completions);
        self.engine.progress(Duration::ZERO);
        std::mem::take(&mut self.engine.dispatcher().transport().sent)
    }

    fn first_incomplete(&self) -> u64 {
        self.ring.progress()[1] >> 1
    }
}

/// What a peer can rely on once it has seen one addition.
#[derive(Clone, Debug, Default, PartialEq)]
struct Guarantee {
    /// How many transfers were before it.
    transfers: usize,
    /// The totals of the words, by slot and offset.
    totals: BTreeMap<(u32, u64), u64>,
    /// The windows that have been written since their last flush read.
    unread_slots: BTreeSet<u32>,
}

/// Returns the transfers to `peer`, and the guarantee of each addition.
fn effects(sent: &[Pushed], peer: u32) -> (Vec<Work>, Vec<Guarantee>) {
    let mut transfers = Vec::new();
    let mut guarantees = Vec::new();
    let mut state = Guarantee::default();
    let mut follows_flush_read = false;
    for pushed in sent.iter().filter(|pushed| pushed.lane.peer == peer) {
        match pushed.work {
            Work::Add { to: Place { slot, offset }, amount, after_reads } => {
                assert_eq!(after_reads, std::mem::take(&mut follows_flush_read));
                *state.totals.entry((slot, offset)).or_default() += amount;
                guarantees.push(Guarantee { transfers: transfers.len(), ..state.clone() });
            }
            Work::FlushRead { from } => {
                follows_flush_read = true;
                state.unread_slots.remove(&from.slot);
            }
            Work::Write { to, .. } | Work::Packets { to, .. } | Work::Value { to, .. } => {
                state.unread_slots.insert(to.slot);
                transfers.push(pushed.work);
            }
            Work::Read { .. } => transfers.push(pushed.work),
        }
    }
    (transfers, guarantees)
}

/// Compares the engine with a reference that gives each descriptor a turn of its own. The transfers
/// must be the same. The engine may leave additions out, but not change one that it makes, or the last.
#[track_caller]
fn assert_same_effects(setup: impl Fn() -> Setup, descriptors: &[Descriptor]) {
    let mut reference = setup().build();
    let mut expected = Vec::new();
    for &descriptor in descriptors {
        let mut sent = reference.post(0, [descriptor]);
        while !sent.is_empty() {
            reference.complete(sent.iter().map(Pushed::succeeds));
            expected.append(&mut sent);
            sent = reference.turn(0);
        }
    }

    let mut rig = RingRig::new(setup().build());
    rig.post(descriptors);
    let mut all: Vec<Pushed> = Vec::new();
    let mut completed = 0;
    for _ in 0..10 * descriptors.len() {
        let sent = rig.step(all[completed..].iter().map(Pushed::succeeds));
        completed = all.len();
        for peer in 0..WORLD {
            let requests = sent.iter().filter(|pushed| pushed.lane.peer == peer).count();
            assert!(requests <= setup().limits.queue_depth as usize);
        }
        all.extend(sent);
        if rig.first_incomplete() == rig.tail {
            break;
        }
    }
    assert_eq!((rig.first_incomplete(), completed), (rig.tail, all.len()));

    for peer in 0..WORLD {
        let (transfers, guarantees) = effects(&all, peer);
        let (expected_transfers, allowed) = effects(&expected, peer);
        assert_eq!(transfers, expected_transfers);
        assert_eq!(guarantees.last(), allowed.last());
        let mut allowed = allowed.iter();
        for guarantee in &guarantees {
            assert!(allowed.any(|allowed| allowed == guarantee), "{guarantee:?}");
        }
    }
}

#[test]
fn any_bit_that_differs_among_repeats_has_its_effect() {
    let setup = || Setup { limits: Limits { flush_reads: true, ..LIMITS }, ..Setup::default() };
    for base in kinds().map(|base| Descriptor { amount: 1, ..base }) {
        for bit in 0..256 {
            let mut descriptors = run(base, 2 * MIDDLE);
            let mut words = descriptors[MIDDLE].encode();
            words[bit / 64] ^= 1 << (bit % 64);
            descriptors[MIDDLE] = Descriptor::decode(words);
            assert_same_effects(setup, &descriptors);
        }
    }
}

#[test]
fn random_runs_with_signals_promise_what_single_descriptors_do() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let queue_depth = random.choice([1, 3, 4, 16, 256]).unwrap();
        let limits = Limits { queue_depth, flush_reads: random.bool(), ..LIMITS };
        let signal_memory = [Memory::Host, Memory::Device, Memory::Device, Memory::Host];
        let mut descriptors = Vec::new();
        for _ in 0..8 {
            let base =
                random.choice([put(0, 8), put(0, 0), put(0, 9000), put_value(0, 3)]).unwrap();
            let base = Descriptor {
                remote_window: random.choice([HOST, GPU]).unwrap(),
                flags: random.choice([0, flag::WEAK]).unwrap(),
                amount: random.u32(..3),
                signal: random.u32(..2),
                ..base
            };
            let mut repeats = run(base, random.usize(..120));
            random.shuffle(&mut repeats);
            descriptors.append(&mut repeats);
        }
        assert_same_effects(|| Setup { limits, signal_memory, ..Setup::default() }, &descriptors);
    }
}

#[test]
fn small_puts_share_a_signal_and_large_ones_keep_their_own() {
    for (len, expected) in [(8, vec![1, 1, 18]), (20_000, vec![1; 20])] {
        let mut rig = RingRig::new(Rig::new());
        rig.post(&[Descriptor { amount: 1, ..put(1, len) }; 20]);
        let mut amounts = Vec::new();
        for pushed in rig.step([]) {
            if let Work::Add { amount, .. } = pushed.work {
                amounts.push(amount);
            }
        }
        assert_eq!(amounts, expected);
    }
}

#[test]
fn no_put_of_a_batch_is_complete_before_the_shared_signal() {
    let mut rig = RingRig::new(Rig::new());
    rig.post(&[Descriptor { amount: 1, ..put(1, 8) }; 20]);
    let sent = rig.step([]);
    let [.., last_put, signal] = sent[..] else { panic!("too few requests") };
    rig.step([last_put.succeeds()]);
    // The first two had signals of their own.
    assert_eq!(rig.first_incomplete(), 2);
    rig.step([signal.succeeds()]);
    assert_eq!(rig.first_incomplete(), 20);
}

#[test]
fn an_error_names_the_failed_request_wherever_it_is_among_batches() {
    let descriptors = [
        vec![put(1, 8); 15],
        vec![get(1, 24); 12],
        vec![put(1, 100)],
        vec![Descriptor { amount: 1, ..put_value(1, 4) }; 14],
    ];
    let mut rig = RingRig::new(Rig::new());
    rig.post(&descriptors.concat());
    for failed in 0..rig.step([]).len() {
        let mut rig = RingRig::new(Rig::new());
        rig.post(&descriptors.concat());
        let request = rig.step([])[failed];
        rig.step([request.fails(REM_ACCESS_ERR, 0)]);
        let error = rig.engine.discarded().expect("no error");
        let TransferError::Completion(error) = &*error else { panic!("{error}") };
        let expected = match request.work {
            Work::Write { len, .. } => (RequestKind::Put, len),
            Work::Read { len, .. } => (RequestKind::Get, len),
            Work::Value { len, .. } => (RequestKind::PutValue, len),
            _ => (RequestKind::Signal, 8),
        };
        assert_eq!((error.peer, error.kind, error.bytes as u32), (1, expected.0, expected.1));
    }
}

#[test]
fn a_lane_that_fills_gets_a_step_to_complete_before_it_gets_a_backlog() {
    let mut rig = RingRig::new(Rig::new());
    rig.post(&[put(1, 8); 200]);
    let backlog = |rig: &mut RingRig| rig.engine.dispatcher().traffic()[1].backlog;
    let sent = rig.step([]).len() as u64;
    assert_eq!((rig.ring.progress()[0], backlog(&mut rig)), (sent, 0));
    // Nothing has completed, and the ring must not wait for this peer any longer.
    rig.step([]);
    assert_eq!(rig.ring.progress()[0], 200);
    assert_eq!(backlog(&mut rig), 200 - u64::from(LIMITS.queue_depth));
}
