//! The target checks every request, whatever its sender has.

use crate::rig::{Kind, Rig, at};
use gin_proxy::mixed::Carrier;
use gin_proxy::{LaneId, SIGNAL_SLOT, Transport, Usage, Work};
use std::sync::atomic::Ordering::Relaxed;

const LEN: u32 = 1 << 20;

/// Slot 1 is the target. Slot 2 is a source, full of ones.
fn pair(kind: Kind) -> Rig {
    let mut rig = Rig::uniform(2, Carrier::Tcp);
    rig.add_window(1, kind, LEN.into());
    rig.add_window(2, Kind::Host, LEN.into());
    rig.ranks[0].write(at(2, 0), &vec![1; LEN as usize]);
    rig
}

fn assert_refused(mut rig: Rig, bad: Work, reason: &str) {
    let add = |offset| Work::Add { to: at(SIGNAL_SLOT, offset), amount: 1, after_reads: false };
    for work in [add(0), bad, add(0)] {
        rig.ranks[0].post(0, 1, work);
    }
    rig.finish();
    assert_eq!(rig.ranks[0].failure(0, 1), (1, format!("rank 1 refused it: {reason}")), "{bad:?}");
    assert_eq!(rig.ranks[0].transport().route(0, LaneId { channel: 0, peer: 1 }).device, "tcp");

    rig.ranks[0].post(1, 1, add(8));
    rig.finish();
    let target = &rig.ranks[1];
    assert_eq!([0, 8].map(|offset| target.word(at(SIGNAL_SLOT, offset))), [1, 1]);
    assert!(target.read(at(1, 0), LEN as usize).iter().all(|&byte| byte == 0), "{bad:?}");
}

#[test]
fn a_bad_range_or_alignment_writes_nothing_and_stops_only_its_lane() {
    let outside = "the range is outside its window";
    let misaligned = "the target is not aligned 8-byte words";
    let from = at(2, 0);
    let end = at(1, LEN.into());
    for kind in [Kind::Host, Kind::Gpu] {
        for (bad, reason) in [
            (Work::Write { from, to: at(1, 1), len: LEN }, outside),
            (Work::Write { from, to: at(1, u64::MAX), len: 2 }, outside),
            (Work::Read { from: at(1, 1), to: from, len: LEN }, outside),
            (Work::Value { value: 1, to: end, len: 1, is_packet: false }, outside),
            (
                Work::Value { value: 1, to: at(1, 0), len: 9, is_packet: false },
                "a value is at most 8 bytes long",
            ),
            (Work::Add { to: end, amount: 1, after_reads: false }, outside),
            (Work::Add { to: at(1, 4), amount: 1, after_reads: false }, misaligned),
            (Work::Packets { from, to: at(1, 4), len: 8 }, misaligned),
            (Work::Packets { from, to: at(1, 0), len: LEN - 4 }, misaligned),
        ] {
            assert_refused(pair(kind), bad, reason);
        }
    }
}

#[test]
fn a_late_frame_lands_neither_in_an_empty_slot_nor_in_its_next_window() {
    let put = Work::Write { from: at(2, 0), to: at(1, 0), len: 100 };
    let mut rig = pair(Kind::Host);
    rig.ranks[1].transport().set_region(1, None);
    assert_refused(rig, put, "it has no such window");

    let mut rig = pair(Kind::Host);
    let (memory, region) = rig.register(Kind::Host, LEN.into(), Usage::Data).remove(1);
    rig.ranks[1].windows.insert(1, memory);
    rig.ranks[1].transport().set_region(1, Some(region));
    assert_refused(rig, put, "the window has been freed, and its slot holds another");
}

#[test]
fn a_slot_works_after_a_window_that_only_one_rank_installed() {
    let mut rig = pair(Kind::Host);
    let (_, region) = rig.register(Kind::Host, 8, Usage::Data).remove(0);
    rig.ranks[0].transport().set_region(3, Some(region));
    for rank in rig.ranks.iter_mut() {
        drop(rank.transport().set_region(3, None));
    }
    rig.add_window(3, Kind::Host, 8);
    rig.ranks[0].post(0, 1, Work::Value { value: 6, to: at(3, 0), len: 8, is_packet: false });
    rig.finish();
    assert_eq!(rig.ranks[1].word(at(3, 0)), 6);
}

#[test]
fn a_gpu_that_stops_working_fails_the_request_with_its_cause() {
    for carrier in [Carrier::Tcp, Carrier::Shm] {
        let mut rig = Rig::uniform(2, carrier);
        rig.add_window(1, Kind::Gpu, 8);
        rig.ranks[0].gpu.controls.broken.store(true, Relaxed);
        rig.ranks[0].post(0, 1, Work::Write { from: at(1, 0), to: at(1, 0), len: 8 });
        rig.finish();
        assert!(rig.ranks[0].failure(0, 1).1.contains("fallen off the bus"));
    }
}
