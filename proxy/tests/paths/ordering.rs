//! What may not overtake what, and what may not hold up what.

use crate::model::Random;
use crate::rig::{CHANNELS, Kind, Rig, at, fabric, options};
use gin_proxy::mixed::{Carrier, PeerGpu};
use gin_proxy::{LaneId, Place, SIGNAL_SLOT, Transport, Work};
use std::sync::atomic::Ordering::Relaxed;

const SIGNAL: Place = Place { slot: SIGNAL_SLOT, offset: 0 };
const MIB: u32 = 1 << 20;

fn add(to: Place) -> Work {
    Work::Add { to, amount: 1, after_reads: false }
}

fn step_a_while(rig: &mut Rig) {
    for _ in 0..200 {
        for rank in &mut rig.ranks {
            rank.step();
        }
    }
}

#[test]
fn a_signal_waits_for_gpu_copies_and_other_lanes_do_not() {
    for (carrier, copying_rank) in [(Carrier::Tcp, 1), (Carrier::Shm, 0)] {
        let mut rig = Rig::uniform(2, carrier);
        rig.add_window(1, Kind::Gpu, 100);
        rig.ranks[copying_rank].gpu.controls.paused.store(true, Relaxed);
        rig.ranks[0].post(0, 1, Work::Value { value: 7, to: at(1, 0), len: 8, is_packet: false });
        rig.ranks[0].post(0, 1, add(SIGNAL));
        rig.ranks[0].post(1, 1, add(at(SIGNAL_SLOT, 8)));
        rig.run_until(|ranks| ranks[0].lane(1, 1).done == 1);
        step_a_while(&mut rig);
        assert_eq!((rig.ranks[1].word(SIGNAL), rig.ranks[0].lane(0, 1).done), (0, 0));
        rig.ranks[copying_rank].gpu.controls.paused.store(false, Relaxed);
        rig.run_until(|ranks| ranks[1].word(SIGNAL) == 1);
        assert_eq!(rig.ranks[1].word(at(1, 0)), 7);
    }
}

#[test]
fn additions_to_a_gpu_word_all_count_and_wrap_around() {
    for carrier in [Carrier::Tcp, Carrier::Shm] {
        let mut rig = Rig::uniform(2, carrier);
        rig.add_window(1, Kind::Gpu, 8);
        rig.ranks[1].write(at(1, 0), &(u64::MAX - 3).to_le_bytes());
        for _ in 0..100 {
            rig.ranks[0].post(0, 1, add(at(1, 0)));
        }
        rig.finish();
        assert_eq!(rig.ranks[1].word(at(1, 0)), 96);
    }
}

#[test]
fn a_gpu_word_is_added_to_by_its_own_gpu_if_the_link_has_no_atomics() {
    let mut rig = Rig::new(2, |rank, gpu| {
        let mut options = options(rank, vec![Carrier::Shm; 2]);
        options.peer_gpus[1 - rank] = PeerGpu::WithoutAtomics;
        fabric(options, gpu)
    });
    rig.add_window(1, Kind::Gpu, 8);
    rig.ranks[1].gpu.controls.paused.store(true, Relaxed);
    rig.ranks[0].post(0, 1, add(at(1, 0)));
    step_a_while(&mut rig);
    assert_eq!(rig.ranks[1].word(at(1, 0)), 0);
    rig.ranks[1].gpu.controls.paused.store(false, Relaxed);
    rig.finish();
    assert_eq!(rig.ranks[1].word(at(1, 0)), 1);
}

#[test]
fn a_signal_that_gets_no_reply_is_acknowledged_after_many_that_did() {
    let mut rig = Rig::uniform(2, Carrier::Tcp);
    for round in 1..=200 {
        for (rank, peer) in [(0, 1), (1, 0)] {
            rig.ranks[rank].post(0, peer, add(SIGNAL));
            rig.ranks[rank].step();
            rig.run_some(&[peer], |ranks| ranks[peer].word(SIGNAL) == round);
        }
    }
    rig.finish();
    assert_eq!((rig.ranks[0].lane(0, 1).done, rig.ranks[1].lane(0, 0).done), (200, 200));
}

#[test]
fn a_lane_changes_route_only_when_the_old_one_is_done() {
    let mut rig = Rig::uniform(2, Carrier::Shm);
    rig.add_window(1, Kind::Gpu, 8);
    rig.add_window(2, Kind::Owned, 8);
    rig.ranks[0].gpu.controls.paused.store(true, Relaxed);
    for slot in [1, 2] {
        rig.ranks[0].post(
            0,
            1,
            Work::Value { value: 7, to: at(slot, 0), len: 8, is_packet: false },
        );
    }
    rig.ranks[0].post(0, 1, add(SIGNAL));
    step_a_while(&mut rig);
    assert_eq!(rig.ranks[1].word(at(2, 0)), 0);

    // The signal goes by shm, and so needs nothing of rank 1 but that it has served the value.
    rig.ranks[0].gpu.controls.paused.store(false, Relaxed);
    for _ in 0..200 {
        rig.ranks[0].step();
    }
    assert_eq!((rig.ranks[0].lane(0, 1).done, rig.ranks[1].word(SIGNAL)), (1, 0));
    rig.run_until(|ranks| ranks[1].word(SIGNAL) == 1);
    assert_eq!(rig.ranks[1].word(at(2, 0)), 7);
}

#[test]
fn an_addition_after_reads_does_not_release_their_source_early() {
    let mut rig = Rig::uniform(2, Carrier::Tcp);
    rig.add_window(1, Kind::Host, (8 * MIB).into());
    let data = Random(1).bytes(8 * MIB as usize);
    rig.ranks[1].write(at(1, 0), &data);
    rig.ranks[0].post(0, 1, Work::Read { from: at(1, 0), to: at(1, 0), len: 8 * MIB });
    rig.ranks[0].post(0, 1, Work::Add { to: SIGNAL, amount: 1, after_reads: true });
    rig.run_until(|ranks| ranks[1].word(SIGNAL) == 1);
    assert!(rig.ranks[0].read(at(1, 0), data.len()) == data);
}

#[test]
fn packets_are_never_seen_torn() {
    for kind in [Kind::Host, Kind::Gpu] {
        let mut rig = Rig::uniform(2, Carrier::Tcp);
        rig.add_window(1, kind, MIB.into());
        rig.ranks[0].write(at(1, 0), &vec![0xff; MIB as usize]);
        // Three odd bytes first, so that reads and stripes end inside words.
        rig.ranks[0].post(0, 1, Work::Write { from: at(1, 0), to: at(1, 0), len: 3 });
        rig.ranks[0].post(0, 1, Work::Packets { from: at(1, 1), to: at(1, 8), len: MIB - 8 });
        rig.run_until(|ranks| {
            let seen = ranks[1].read(at(1, 8), MIB as usize - 8);
            assert!(seen.chunks(8).all(|word| word == [0; 8] || word == [0xff; 8]));
            !seen.contains(&0)
        });
    }
}

#[test]
fn more_ranks_than_buffers_read_and_write_each_others_gpus_at_once() {
    const WORLD: usize = 18;
    const LEN: u32 = 300_000;
    let mut rig = Rig::uniform(WORLD, Carrier::Tcp);
    rig.add_window(1, Kind::Gpu, 3 * u64::from(LEN));
    let [source, written, read] = [0, 1, 2].map(|part| at(1, part * u64::from(LEN)));
    let data = Random(2).bytes(LEN as usize);
    for rank in &mut rig.ranks {
        rank.write(source, &data);
        for peer in 0..WORLD {
            rank.post(0, peer, Work::Read { from: source, to: read, len: LEN });
            rank.post(1, peer, Work::Write { from: source, to: written, len: LEN });
        }
    }
    rig.finish();
    for rank in &rig.ranks {
        assert!(rank.lanes.values().all(|lane| lane.done == 1));
        assert!([written, read].iter().all(|&place| rank.read(place, data.len()) == data));
        assert!(rank.gpu.controls.pinned_bytes.load(Relaxed) <= 8 << 20);
    }
}

#[test]
fn a_peer_that_does_not_read_holds_up_no_other() {
    let mut rig = Rig::uniform(3, Carrier::Tcp);
    rig.add_window(1, Kind::Gpu, (8 * MIB).into());
    let put = Work::Write { from: at(1, 0), to: at(1, 0), len: 8 * MIB };
    for turn in 0..8 {
        rig.ranks[0].post(turn % CHANNELS, 1, put);
    }
    for _ in 0..1000 {
        rig.ranks[0].step();
    }
    rig.ranks[0].post(0, 2, put);
    rig.run_some(&[0, 2], |ranks| ranks[0].lane(0, 2).done == 1);
}

#[test]
fn an_abandoned_lane_leaves_local_memory_alone_and_its_neighbour_goes_on() {
    const LEN: u32 = 32 * MIB; // More than the sockets hold.
    let mut rig = Rig::uniform(2, Carrier::Tcp);
    rig.add_window(1, Kind::Host, LEN.into());
    rig.add_window(2, Kind::Host, MIB.into());
    rig.ranks[1].write(at(2, 0), &vec![9; MIB as usize]);
    rig.ranks[0].post(0, 1, Work::Read { from: at(2, 0), to: at(2, 0), len: MIB });
    rig.ranks[0].post(0, 1, Work::Write { from: at(1, 0), to: at(1, 0), len: LEN });
    for _ in 0..100 {
        rig.ranks[0].step();
    }
    rig.ranks[0].transport().abandon(LaneId { channel: 0, peer: 1 });
    rig.ranks[0].lanes.clear();
    rig.ranks[0].write(at(1, 0), &vec![5; LEN as usize]);

    rig.ranks[0].post(1, 1, Work::Read { from: at(2, 0), to: SIGNAL, len: 1 });
    rig.finish();
    assert_eq!(rig.ranks[0].word(SIGNAL), 9);
    assert!(!rig.ranks[0].read(at(2, 0), MIB as usize).contains(&9));
    assert!(!rig.ranks[1].read(at(1, 0), LEN as usize).contains(&5));
}

#[test]
fn an_abandoned_shm_lanes_gets_do_not_land_when_another_lane_next_copies() {
    const GETS: u32 = 20;
    let mut rig = Rig::uniform(2, Carrier::Shm);
    rig.add_window(1, Kind::Gpu, MIB.into());
    rig.add_window(2, Kind::Gpu, 8);
    // Far more entries than the inbox takes from one queue at a time.
    rig.ranks[0].gpu.controls.paused.store(true, Relaxed);
    for _ in 0..GETS {
        rig.ranks[0].post(0, 1, Work::Read { from: at(1, 0), to: at(1, 0), len: MIB });
    }
    rig.ranks[0].step();
    rig.ranks[0].transport().abandon(LaneId { channel: 0, peer: 1 });
    rig.ranks[0].lanes.clear();
    rig.ranks[0].gpu.controls.paused.store(false, Relaxed);
    for _ in 0..10 {
        step_a_while(&mut rig);
    }

    rig.ranks[0].write(at(1, 0), &vec![5; MIB as usize]);
    rig.ranks[0].post(1, 1, Work::Value { value: 7, to: at(2, 0), len: 8, is_packet: false });
    rig.finish();
    assert!(!rig.ranks[0].read(at(1, 0), MIB as usize).contains(&0));
}

#[test]
fn a_removed_window_lives_until_its_requests_are_done() {
    let mut rig = Rig::uniform(2, Carrier::Tcp);
    rig.add_window(1, Kind::Owned, (16 * MIB).into());
    rig.ranks[0].write(at(1, 0), &vec![3; 16 * MIB as usize]);
    rig.ranks[0].post(0, 1, Work::Write { from: at(1, 0), to: at(1, 0), len: 16 * MIB });
    rig.ranks[0].step();
    let memory = std::sync::Arc::downgrade(&rig.ranks[0].windows.remove(&1).unwrap());
    rig.ranks[0].transport().set_region(1, None);
    assert_ne!(memory.strong_count(), 0);
    rig.finish();
    assert!(!rig.ranks[1].read(at(1, 0), 16 * MIB as usize).contains(&0));
    assert_eq!(memory.strong_count(), 0);
}
