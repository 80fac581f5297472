//! What the mixed fabric maps, stages and reports.

use crate::rig::{Kind, Rig, at, fabric, options};
use gin_proxy::mixed::{Carrier, Mixed, Options};
use gin_proxy::{Allgather, Allocation, Fabric, Memory, Transport, Usage, Work};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

#[test]
fn memory_that_cannot_be_mapped_is_staged_and_says_why() {
    let mut rig = Rig::uniform(2, Carrier::Shm);
    rig.ranks[1].gpu.controls.refuses_imports.store(true, Relaxed);
    for (kind, reasons) in [
        (Kind::Host, [None, None]),
        (Kind::Gpu, [None, Some("no peer access")]),
        (Kind::Owned, [Some("application's own"); 2]),
    ] {
        for usage in [Usage::Data, Usage::Direct] {
            let registered = rig.register(kind, 100, usage);
            for (rank, ((_, region), reason)) in registered.iter().zip(reasons).enumerate() {
                let fabric = &rig.ranks[rank].fabric;
                let why = fabric.why_staged(region);
                assert_eq!(why.is_some(), reason.is_some());
                assert!(why.zip(reason).is_none_or(|(why, reason)| why.contains(reason)));
                assert_eq!(fabric.mapped(region, 1 - rank).is_some(), reason.is_none());
                assert!(fabric.mapped(region, rank).is_some());
            }
        }
    }
}

#[test]
fn threads_share_the_applications_memory_and_make_no_socket_or_buffer() {
    let thread =
        |rank| Options { same_process: vec![true; 2], ..options(rank, vec![Carrier::Shm; 2]) };
    let mut rig = Rig::new(2, |rank, gpu| fabric(thread(rank), gpu));
    let region = rig.add_window(1, Kind::Owned, 5).remove(0);
    rig.add_window(2, Kind::Gpu, 5);
    let fabric = &rig.ranks[0].fabric;
    assert!(Arc::ptr_eq(&fabric.mapped(&region, 1).unwrap(), &rig.ranks[1].windows[&1]));
    assert_eq!(fabric.why_staged(&region), None);
    let tcp_part = |address: &Vec<u8>| postcard::from_bytes::<Option<()>>(address).unwrap();
    assert!(fabric.open(&[0]).unwrap().1.iter().all(|address| tcp_part(address).is_none()));
    assert_eq!(rig.ranks[0].gpu.controls.pinned_bytes.load(Relaxed), 0);
}

#[test]
fn tcp_maps_nothing_needs_no_flush_reads_and_keeps_signals_on_the_host() {
    let mut rig = Rig::uniform(2, Carrier::Tcp);
    let region = rig.add_window(1, Kind::Host, 8).remove(0);
    let rank = &mut rig.ranks[0];
    assert!((0..2).all(|peer| rank.fabric.mapped(&region, peer).is_none()));
    assert_eq!((rank.fabric.signal_memory(), rank.fabric.signals_by_cpu()), (Memory::Host, true));
    assert_eq!((rank.fabric.why_staged(&region), rank.fabric.nic(0)), (None, None));
    assert!(!rank.transport().limits().flush_reads);
    assert_eq!(rank.gpu.controls.pinned_bytes.load(Relaxed), 0);
}

#[test]
fn a_lane_goes_back_to_shm_when_the_staged_window_is_gone() {
    let mut rig = Rig::uniform(2, Carrier::Shm);
    rig.add_window(1, Kind::Owned, 8);
    rig.ranks[0].post(0, 1, Work::Value { value: 1, to: at(1, 0), len: 8, is_packet: false });
    rig.finish();
    for rank in rig.ranks.iter_mut() {
        drop(rank.transport().set_region(1, None));
    }
    rig.ranks[0].post(0, 1, Work::Add { to: at(0, 0), amount: 4, after_reads: false });
    rig.ranks[0].step();
    assert_eq!((rig.ranks[0].lane(0, 1).done, rig.ranks[1].word(at(0, 0))), (2, 4));
}

#[test]
fn the_allgather_works_over_tcp_and_ranks_may_leave_right_after_it() {
    const WORLD: usize = 3;
    let message = |rank: usize, round: usize| vec![rank as u8; 3000 * rank + round];
    let ranks = [0, 1, 2].map(|rank| {
        let fabric = Mixed::new(options(rank, vec![Carrier::Tcp; WORLD]), None);
        let bytes = gin_proxy::mailbox_bytes(WORLD);
        let mailbox = Arc::new(Allocation::host(bytes).unwrap());
        (
            fabric.open(&[0]).unwrap(),
            fabric.offer(&mailbox, Usage::Signals).unwrap(),
            mailbox,
            fabric,
        )
    });
    let keys = &ranks.each_ref().map(|rank| rank.1.key.clone());
    let addresses = &ranks.each_ref().map(|rank| rank.0.1.clone());
    std::thread::scope(|scope| {
        for (rank, ((mut transport, _), offer, mailbox, fabric)) in ranks.into_iter().enumerate() {
            scope.spawn(move || {
                fabric
                    .connect(&mut transport, &addresses.each_ref().map(|each| each[rank].clone()))
                    .unwrap();
                let memory = (mailbox, fabric.attach(&offer.held, keys).unwrap());
                let timeout = Duration::from_secs(60);
                let mut allgather =
                    Allgather::new(transport, memory, (rank, WORLD), timeout, Arc::default());
                for round in 0..20 {
                    let gathered = allgather.run(&message(rank, round)).unwrap();
                    assert_eq!(gathered, [0, 1, 2].map(|rank| message(rank, round)));
                }
            });
        }
    });
}
