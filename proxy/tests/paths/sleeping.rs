//! What wakes a proxy that sleeps as its transport says.

use crate::rig::{Kind, Rank, Rig, at};
use gin_proxy::mixed::Carrier;
use gin_proxy::{Transport, Work};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::sync::atomic::Ordering::Relaxed;

/// Whether the rank's sockets would end a sleep within that many seconds.
fn is_woken(rank: &mut Rank, seconds: i64) -> bool {
    let sockets = rank.transport().sleep().sockets.unwrap();
    let mut watched = [PollFd::from_borrowed_fd(sockets, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec { tv_sec: seconds, tv_nsec: 0 })).unwrap() == 1
}

#[test]
fn a_staged_request_wakes_its_target_which_then_stays_awake_for_its_copy() {
    for carrier in [Carrier::Tcp, Carrier::Shm] {
        let mut rig = Rig::uniform(2, carrier);
        rig.ranks[0].gpu.controls.refuses_imports.store(true, Relaxed);
        rig.add_window(1, Kind::Gpu, 8);
        assert_eq!(rig.ranks[1].transport().sleep().limit, None);
        assert!(!is_woken(&mut rig.ranks[1], 0));

        rig.ranks[0].post(0, 1, Work::Value { value: 7, to: at(1, 0), len: 8, is_packet: false });
        rig.ranks[0].step();
        assert!(is_woken(&mut rig.ranks[1], 60));
        rig.ranks[1].gpu.controls.paused.store(true, Relaxed);
        rig.ranks[1].step();
        assert!(rig.ranks[1].transport().sleep().limit.is_some());
        rig.ranks[1].gpu.controls.paused.store(false, Relaxed);
        rig.finish();
        assert_eq!(rig.ranks[1].word(at(1, 0)), 7);
    }
}

#[test]
fn a_neighbour_that_has_left_ends_only_one_sleep() {
    let mut rig = Rig::uniform(2, Carrier::Shm);
    rig.ranks[0].transport = None;
    let rank = &mut rig.ranks[1];
    assert!(is_woken(rank, 60));
    rank.transport().listen_to_all();
    rank.step();
    assert!(!is_woken(rank, 0));
    assert_eq!(rank.transport().sleep().limit, None);
}
