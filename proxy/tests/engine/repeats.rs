//! The engine checks a run of similar descriptors only once. The result must be the same as when
//! each descriptor is checked in full, in a turn of its own. `batches` tests runs with signals.

use crate::fake::{FakeTransport, Pushed};
use crate::rig::*;
use crate::ring::Ring;
use gin_device::abi::{Descriptor, MAX_WINDOW_BYTES, WindowId, flag};
use gin_proxy::{Completion, Engine, Limits, Memory, Work};
use std::collections::VecDeque;
use std::time::Duration;

const UNEVEN: WindowId = WindowId::new(3, 1);
const UNEVEN_BYTES: [u64; WORLD as usize] = [4096, 256, 1024, 512];
const VAST: WindowId = WindowId::new(4, 1);
const VAST_BYTES: u64 = 2 << 20;
/// A position in a run that is past the descriptors that the engine looks at before it starts one.
pub const MIDDLE: usize = 16;

/// An engine on a real ring, and a reference that checks every descriptor in full. Both get the
/// same input, and are compared whenever they are idle.
struct EngineAndReference {
    ring: Ring,
    engine: Engine<FakeTransport>,
    reference: Rig,
    /// The ring's next ticket.
    tail: u64,
    /// The descriptors that the ring, and the reference, have had no room for.
    waiting: [VecDeque<Descriptor>; 2],
}

impl EngineAndReference {
    fn new() -> Self {
        Self::with(LIMITS, 10)
    }

    fn with(limits: Limits, ring_shift: u32) -> Self {
        let [Rig { dispatcher, .. }, reference] = [(); 2].map(|()| {
            let mut rig = Rig::with_limits(limits);
            rig.dispatcher.add_window(UNEVEN, UNEVEN_BYTES.into(), Memory::Host, ());
            rig.dispatcher.add_window(VAST, [VAST_BYTES; WORLD as usize].into(), Memory::Host, ());
            rig
        });
        let ring = Ring::new(ring_shift);
        let engine = Engine::new(dispatcher, ring.control_block.clone(), 0);
        Self { ring, engine, reference, tail: 0, waiting: Default::default() }
    }

    #[track_caller]
    fn post(&mut self, descriptors: &[Descriptor]) -> Vec<Pushed> {
        for waiting in self.waiting.iter_mut() {
            waiting.extend(descriptors);
        }
        self.settle()
    }

    #[track_caller]
    fn complete(&mut self, batch: impl IntoIterator<Item = Completion>) -> Vec<Pushed> {
        let batch = Vec::from_iter(batch);
        self.engine.dispatcher().transport().script.extend(batch.clone());
        self.engine.dispatcher().collect(Duration::ZERO);
        self.reference.complete(batch);
        self.settle()
    }

    /// Steps both until they are idle, and compares them. Returns what was submitted, sorted by
    /// peer.
    #[track_caller]
    fn settle(&mut self) -> Vec<Pushed> {
        let [for_ring, for_reference] = &mut self.waiting;
        loop {
            while self.tail - self.ring.progress()[0] < self.ring.slots
                && let Some(descriptor) = for_ring.pop_front()
            {
                self.ring.post(self.tail, descriptor.encode());
                self.tail += 1;
            }
            if !self.engine.progress(Duration::ZERO) {
                break;
            }
        }
        loop {
            if for_reference.front().is_some_and(|&next| self.reference.offer(0, next)) {
                for_reference.pop_front();
            } else if !self.reference.dispatcher.begin_turn(0).finish() {
                break;
            }
        }
        let mut submitted =
            [std::mem::take(&mut self.engine.dispatcher().transport().sent), self.reference.sent()];
        for sent in submitted.iter_mut() {
            sent.sort_by_key(|pushed| pushed.lane.peer);
        }
        let [sent, expected] = submitted;
        assert_eq!(sent, expected);

        let [consumed, completed] = self.ring.progress();
        assert_eq!((self.tail - consumed) as usize + for_ring.len(), for_reference.len());
        // The descriptors of a batch count as complete only together.
        let lag = self.reference.first_incomplete(0).checked_sub(completed >> 1);
        assert!(lag.is_some_and(|lag| lag < self.ring.slots));
        assert_eq!(self.engine.dispatcher().traffic(), self.reference.dispatcher.traffic());
        let cause = self.reference.dispatcher.discarded(0).map(ToString::to_string);
        assert_eq!(self.discarded(), cause);
        sent
    }

    fn discarded(&self) -> Option<String> {
        self.engine.discarded().map(|cause| cause.to_string())
    }

    /// Completes everything, and returns how many requests that was.
    #[track_caller]
    fn finish(&mut self, mut sent: Vec<Pushed>) -> usize {
        let mut requests = 0;
        while !sent.is_empty() {
            requests += sent.len();
            sent = self.complete(sent.iter().map(Pushed::succeeds));
        }
        assert_eq!(self.ring.progress()[1] >> 1, self.tail);
        requests
    }
}

/// Repeats of `base` for one peer after another, each with offsets of its own.
pub fn run(base: Descriptor, count: usize) -> Vec<Descriptor> {
    let repeat = |n: u64| Descriptor {
        peer: n as u32 % WORLD,
        remote_offset: 8 * (n % 29),
        operand: 8 * (n % 23),
        ..base
    };
    (0..count as u64).map(repeat).collect()
}

pub fn kinds() -> [Descriptor; 3] {
    [put(0, 8), get(0, 8), put_value(0, 8)]
}

/// Changes the middle descriptor of a run. All before it must be issued, and so must the rest
/// unless it is refused.
#[track_caller]
fn assert_middle(base: Descriptor, change: impl Fn(&mut Descriptor), refusal: Option<&str>) {
    let mut both = EngineAndReference::new();
    let mut descriptors = run(base, 2 * MIDDLE);
    change(&mut descriptors[MIDDLE]);
    let sent = both.post(&descriptors);
    assert_eq!(both.finish(sent), if refusal.is_some() { MIDDLE } else { 2 * MIDDLE });
    match (both.discarded(), refusal) {
        (Some(cause), Some(why)) => assert!(cause.contains(why), "{cause}"),
        (cause, why) => assert_eq!(cause.as_deref(), why),
    }
}

#[test]
fn each_repeat_keeps_its_own_peer_offsets_and_value() {
    for base in kinds() {
        let descriptors = run(base, 40);
        let sent = EngineAndReference::new().post(&descriptors);
        let expected = (0..WORLD).flat_map(|peer| {
            descriptors.iter().filter(move |each| each.peer == peer).map(|each| {
                let local = at(HOST, each.operand);
                let remote = at(HOST, each.remote_offset);
                match base {
                    _ if base == put(0, 8) => Work::Write { from: local, to: remote, len: 8 },
                    _ if base == get(0, 8) => Work::Read { from: remote, to: local, len: 8 },
                    _ => Work::Value { value: each.operand, to: remote, len: 8, is_packet: false },
                }
            })
        });
        assert_eq!(works(&sent), Vec::from_iter(expected));
    }
}

#[test]
fn a_bad_peer_among_repeats_is_refused() {
    // The world size is the number of the lane that loops back.
    for (base, peer) in kinds().into_iter().flat_map(|base| [(base, WORLD), (base, 0xffff)]) {
        assert_middle(base, |it| it.peer = peer, Some(&format!("no rank {peer}")));
    }
}

#[test]
fn a_repeat_may_reach_its_windows_end_and_no_further() {
    for base in kinds() {
        assert_middle(base, |it| it.remote_offset = HOST_BYTES - 8, None);
        for offset in [HOST_BYTES - 7, MAX_WINDOW_BYTES] {
            assert_middle(base, |it| it.remote_offset = offset, Some("outside a window"));
        }
    }
    for base in [put(0, 8), get(0, 8)].map(|base| Descriptor { local_window: GPU, ..base }) {
        assert_middle(base, |it| it.operand = GPU_BYTES - 8, None);
        for offset in [GPU_BYTES - 7, u64::MAX - 3] {
            assert_middle(base, |it| it.operand = offset, Some("outside a window"));
        }
    }
    assert_middle(put_value(0, 8), |it| it.operand = u64::MAX, None);
}

#[test]
fn a_bad_window_among_repeats_is_refused() {
    for window in [WindowId::new(HOST.slot(), 2), WindowId::new(9, 1)] {
        for base in kinds() {
            assert_middle(base, |it| it.remote_window = window, Some("stale"));
        }
        assert_middle(put(0, 8), |it| it.local_window = window, Some("stale"));
    }
}

#[test]
fn a_repeat_is_held_to_its_own_ranks_copy_of_an_uneven_window() {
    let remote = Descriptor { remote_window: UNEVEN, ..put(0, 8) };
    for (peer, bytes) in (0..).zip(UNEVEN_BYTES) {
        let aim = |offset| move |it: &mut Descriptor| (it.peer, it.remote_offset) = (peer, offset);
        assert_middle(remote, aim(bytes - 8), None);
        assert_middle(remote, aim(bytes - 7), Some(&format!("a window of {bytes} bytes")));
    }
    let local = Descriptor { local_window: UNEVEN, ..put(0, 8) };
    assert_middle(local, |it| it.operand = UNEVEN_BYTES[RANK] - 8, None);
    assert_middle(local, |it| it.operand = UNEVEN_BYTES[RANK] - 7, Some("outside a window"));

    // These are longer than rank 1's whole copy.
    let mut descriptors = [Descriptor { remote_window: UNEVEN, ..put(0, 300) }; 2 * MIDDLE];
    descriptors[MIDDLE].peer = 1;
    assert_eq!(EngineAndReference::new().post(&descriptors).len(), MIDDLE);
}

#[test]
fn repeats_cross_laps_and_the_last_laps_are_not_taken_again() {
    // Every count of slots is left before the ring's end, and the lap's two bits go round.
    for count in 1..=40 {
        let mut both = EngineAndReference::with(LIMITS, 4);
        for _ in 0..20 {
            let sent = both.post(&run(put(0, 8), count));
            assert_eq!(both.finish(sent), count);
        }
    }
}

#[test]
fn a_repeat_waits_for_both_its_halves() {
    for half in 0..2 {
        let EngineAndReference { ring, mut engine, .. } = EngineAndReference::with(LIMITS, 5);
        let words = |ticket: u64| put(ticket as u32 % WORLD, 8).encode();
        let torn = 32 + MIDDLE as u64;
        for ticket in 0..32 {
            ring.post(ticket, words(ticket));
        }
        engine.progress(Duration::ZERO);
        for ticket in (32..64).filter(|&ticket| ticket != torn) {
            ring.post(ticket, words(ticket));
        }
        for (half, consumed) in [(half, torn), (1 - half, 64)] {
            ring.post_half(torn, words(torn), half);
            engine.progress(Duration::ZERO);
            assert_eq!(ring.progress()[0], consumed);
        }
    }
}

#[test]
fn repeats_wait_behind_a_full_queue_and_keep_their_order() {
    // More than the queues and the backlogs hold together.
    const PUTS: usize = 1500;
    for queue_depth in [1, 3, 8, 64] {
        let mut both = EngineAndReference::with(Limits { queue_depth, ..LIMITS }, 10);
        let sent = both.post(&run(put(0, 8), PUTS));
        assert_eq!(sent.len() as u32, WORLD * queue_depth);
        assert_eq!(both.finish(sent), PUTS);
    }
}

#[test]
fn repeats_do_not_overtake_a_long_put_that_waits_for_its_next_turn() {
    let mut both = EngineAndReference::with(Limits { max_host_message: 1 << 16, ..LIMITS }, 10);
    // It takes several turns' budgets, and never fills its queue.
    let long = Descriptor { local_window: VAST, remote_window: VAST, ..put(1, VAST_BYTES) };
    let sent = both.post(&[run(put(0, 8), 20), vec![long], run(put(0, 8), 20)].concat());
    assert_eq!(both.finish(sent), 40 + (VAST_BYTES >> 16) as usize);
}

#[test]
fn repeats_for_a_failed_lane_are_discarded_and_the_others_go_out() {
    let mut both = EngineAndReference::new();
    let mut sent = both.post(&run(put(0, 8), 40));
    let lost = Vec::from_iter(sent.extract_if(.., |pushed| pushed.lane.peer == 2));
    // These come in the very next turn, while the lane is still listed.
    for waiting in both.waiting.iter_mut() {
        waiting.extend(run(put(0, 8), 40));
    }
    sent.extend(both.complete([lost[3].fails(RETRY_EXC_ERR, 0)]));
    sent.extend(both.post(&run(put(0, 8), 40)));
    assert!(sent.iter().all(|pushed| pushed.lane.peer != 2));
    assert_eq!(both.finish(sent), 90);
    assert_eq!(both.reference.discard_cause(0).peer, 2);
}

#[test]
fn random_runs_and_completions_agree_with_the_reference() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let queue_depth = random.choice([2, 5, 16, 64]).unwrap();
        let limits = Limits { queue_depth, flush_reads: random.bool(), ..LIMITS };
        let mut both =
            EngineAndReference::with(Limits { max_host_message: 100, ..limits }, random.u32(3..9));
        let mut outstanding: Vec<Pushed> = Vec::new();
        for _ in 0..30 {
            let [local_window, remote_window] =
                [(); 2].map(|()| random.choice([HOST, GPU]).unwrap());
            let base = random.choice([put(0, 8), put(0, 0), put(0, 150), put_value(0, 3)]).unwrap();
            let flags = random.choice([0, 0, flag::WEAK, flag::PUBLISHED]).unwrap();
            let base = Descriptor { local_window, remote_window, flags, ..base };
            let mut descriptors = run(base, random.usize(..100));
            random.shuffle(&mut descriptors);
            let mut sent = both.post(&descriptors);

            let done = Vec::from_iter(outstanding.drain(..random.usize(..=outstanding.len())));
            sent.extend(both.complete(done.iter().map(Pushed::succeeds)));
            outstanding.extend(sent);
        }
        assert_eq!(both.discarded(), None, "seed {seed}");
    }
}
