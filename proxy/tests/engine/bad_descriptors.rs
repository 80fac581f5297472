//! A descriptor may hold any bits, and must never reach memory that is not registered.

use crate::fake::Pushed;
use crate::rig::*;
use gin_device::abi::{Descriptor, WindowId, opcode};
use gin_proxy::{Limits, Memory, Place, SIGNAL_SLOT, TransferError, Work};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[track_caller]
fn assert_halts(mut rig: Rig, bad: Descriptor, why: &str) {
    assert_eq!(works(&rig.post(0, [bad, put(1, 8), signal(2)])), [], "{bad:?}");
    assert_eq!(rig.fake().pushes(), 0);
    match rig.dispatcher.discarded(0).map(|error| &**error) {
        Some(TransferError::Rejected { context, reason }) => {
            assert_eq!(*context, CONTEXTS[0]);
            assert!(reason.contains(why), "{reason}");
        }
        other => panic!("{bad:?} gave {other:?}"),
    }
    assert_eq!(rig.first_incomplete(0), 3, "a flush would wait for discarded work");
    assert_eq!(rig.post(1, [put(1, 8)]).len(), 1, "another channel halted too");

    rig.dispatcher.forget_discards();
    assert_eq!(rig.post(0, [put(1, 8)]).len(), 1);
    assert!(rig.dispatcher.discarded(0).is_none() && rig.health.first_error().is_none());
}

#[track_caller]
fn assert_refused(bad: Descriptor, why: &str) {
    assert_halts(Rig::with_two_channels(), bad, why);
}

/// Each way in which a descriptor names a range.
fn uses_of(window: WindowId, offset: u64, len: u64) -> Vec<Descriptor> {
    let remote = |base| Descriptor { remote_window: window, remote_offset: offset, ..base };
    let local = |base| Descriptor { local_window: window, operand: offset, ..base };
    let value = (len <= 8).then(|| remote(put_value(1, len)));
    let copies = [put(1, len), get(1, len)].into_iter();
    copies.flat_map(|base| [remote(base), local(base)]).chain(value).collect()
}

#[test]
fn an_unknown_opcode_halts_the_channel() {
    for opcode in [0, opcode::PACKETS + 1, 15] {
        assert_refused(Descriptor { opcode, ..put(1, 8) }, &format!("opcode {opcode}"));
    }
}

#[test]
fn an_unknown_rank_halts_the_channel() {
    // The world size is the number of the lane that loops back.
    for bad in [put(WORLD, 8), signal(WORLD), get(WORLD + 1, 8)] {
        assert_refused(bad, &format!("no rank {}", bad.peer));
    }
}

#[test]
fn an_unknown_signal_halts_the_channel() {
    for base in [signal(1), Descriptor { amount: 1, ..put(1, 8) }] {
        assert_refused(Descriptor { signal: LAYOUT.signals, ..base }, "no signal 4");
    }
}

#[test]
fn a_stale_window_halts_the_channel() {
    for bad in uses_of(GPU, 0, 8) {
        for successor in [None, Some(WindowId::new(GPU.slot(), 2))] {
            let mut rig = Rig::with_two_channels();
            rig.dispatcher.remove_window(GPU);
            if let Some(id) = successor {
                rig.dispatcher.add_window(
                    id,
                    [GPU_BYTES; WORLD as usize].into(),
                    Memory::Device,
                    (),
                );
            }
            assert_halts(rig, bad, "stale");
        }
    }
}

#[test]
fn a_window_in_the_signal_slot_halts_the_channel() {
    for bad in uses_of(WindowId::new(SIGNAL_SLOT as usize, 0), 0, 8) {
        assert_refused(bad, "never registered");
    }
}

#[test]
fn a_range_outside_its_window_halts_the_channel() {
    let ranges = [(GPU_BYTES - 7, 8), (GPU_BYTES + 1, 0), (0, GPU_BYTES + 1), (u64::MAX - 3, 8)];
    for bad in ranges.into_iter().flat_map(|(offset, len)| uses_of(GPU, offset, len)) {
        assert_refused(bad, "outside a window");
    }
}

#[test]
fn a_range_may_end_where_its_window_does() {
    for descriptor in uses_of(GPU, GPU_BYTES - 8, 8) {
        assert_eq!(Rig::new().post(0, [descriptor]).len(), 1, "{descriptor:?}");
    }
}

#[test]
fn a_value_longer_than_a_word_halts_the_channel() {
    assert_refused(put_value(1, 9), "value of 9 bytes");
}

fn in_a_window(place: Place, len: u32) -> bool {
    [(HOST, HOST_BYTES), (GPU, GPU_BYTES)].into_iter().any(|(window, bytes)| {
        place.slot as usize == window.slot()
            && place.offset.checked_add(len.into()).is_some_and(|end| end <= bytes)
    })
}

pub fn is_in_bounds(&Pushed { lane, work, .. }: &Pushed) -> bool {
    let to_a_rank = lane.peer < WORLD;
    match work {
        Work::Write { from, to, len }
        | Work::Packets { from, to, len }
        | Work::Read { from, to, len } => {
            to_a_rank && in_a_window(from, len) && in_a_window(to, len)
        }
        Work::Value { to, len, .. } => to_a_rank && len <= 8 && in_a_window(to, len),
        Work::FlushRead { from } => lane.peer <= WORLD && in_a_window(from, 1),
        Work::Add { to, .. } => {
            let own_word = |signal| LAYOUT.byte_offset(signal, RANK, 0) as u64 == to.offset;
            let is_signal = to.slot == SIGNAL_SLOT && (0..LAYOUT.signals as usize).any(own_word);
            to_a_rank && (is_signal || in_a_window(to, 8) && to.offset % 8 == 0)
        }
    }
}

/// Arbitrary words almost never name a window, so these sit at the edges of what is valid, and
/// half of them have one bit flipped.
fn nearly_valid_words() -> impl Strategy<Value = [u64; 4]> {
    let window = || prop::sample::select(vec![(HOST, HOST_BYTES), (GPU, GPU_BYTES)]);
    let place = || (window(), prop_oneof![1 => Just(-1i64), 4 => Just(0), 4 => 1..20_000i64]);
    let head = (opcode::PUT..=opcode::PACKETS, 0..WORLD, 0..LAYOUT.signals, 0..3u32);
    let len = prop_oneof![0..=9u64, 0..10_000u64];
    (head, len, place(), place(), prop::option::of(0..256usize)).prop_map(
        |((opcode, peer, signal, amount), len, local, remote, flip)| {
            let [(local_window, operand), (remote_window, remote_offset)] = [local, remote]
                .map(|((id, bytes), spare)| (id, (bytes - len).saturating_add_signed(-spare)));
            let mut words = Descriptor {
                opcode,
                flags: 0,
                peer,
                remote_window,
                remote_offset,
                local_window,
                operand,
                len,
                signal,
                amount,
            }
            .encode();
            if let Some(bit) = flip {
                words[bit / 64] ^= 1 << (bit % 64);
            }
            words
        },
    )
}

/// Carries each descriptor through to completion, and returns every request that was made.
fn requests_for(descriptors: Vec<[u64; 4]>, queue_depth: u32, flush_reads: bool) -> Vec<Pushed> {
    let limits = Limits { queue_depth, flush_reads, max_host_message: 4096, max_gpu_message: 1000 };
    let mut rig = Rig::with_limits(limits);
    let count = descriptors.len() as u64;
    let mut requests = Vec::new();
    for words in descriptors {
        let mut sent = rig.post(0, [Descriptor::decode(words)]);
        while !sent.is_empty() {
            rig.complete(sent.iter().map(Pushed::succeeds));
            requests.append(&mut sent);
            sent = rig.turn(0);
        }
        // Otherwise the first refusal would hide all the rest.
        rig.dispatcher.forget_discards();
    }
    assert_eq!(rig.first_incomplete(0), count);
    assert!(rig.health.first_error().is_none());
    requests
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_words_produce_work_outside_a_registered_range(
        descriptors in prop::collection::vec(
            prop_oneof![1 => any::<[u64; 4]>(), 3 => nearly_valid_words()],
            64,
        ),
        queue_depth in 1..8u32,
        flush_reads: bool,
    ) {
        let requests = requests_for(descriptors, queue_depth, flush_reads);
        prop_assert!(!requests.is_empty(), "every descriptor was refused, which shows nothing");
        for pushed in &requests {
            prop_assert!(is_in_bounds(pushed), "{pushed:?}");
        }
    }
}

#[test]
fn packets_and_window_signals_must_be_aligned() {
    for opcode in [opcode::PACKETS, opcode::ADD] {
        assert_refused(Descriptor { opcode, remote_offset: 4, ..put(1, 8) }, "aligned words");
    }
}

#[test]
fn each_side_of_a_transfer_is_checked_against_its_own_ranks_length() {
    let accepts = |peer, remote_offset, operand| {
        let mut rig = Rig::new();
        rig.dispatcher.add_window(HOST, [0, 100, 200, 50].into(), Memory::Host, ());
        !rig.post(0, [Descriptor { remote_offset, operand, ..put(peer, 10) }]).is_empty()
    };
    let outcomes = [(1, 90, 40), (2, 190, 0), (1, 91, 0), (0, 0, 0), (2, 0, 41)]
        .map(|(peer, there, here)| accepts(peer, there, here));
    assert_eq!(outcomes, [true, true, false, false, false]);
}
