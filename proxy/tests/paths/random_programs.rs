//! Every kind of request, between every kind of memory, on every path that needs no NIC.

use crate::model::Model;
use crate::rig::{Rig, fabric, options};
use gin_proxy::mixed::{Carrier, Options, PeerGpu};
use std::sync::atomic::Ordering::Relaxed;

/// Several frames and stripes.
const LONGEST: u64 = 700_000;

fn matches_the_model(make: impl Fn() -> Rig) {
    for seed in 0..3 {
        let mut rig = make();
        let mut model = Model::new(&mut rig, seed, LONGEST);
        let pinned = |rig: &Rig| {
            Vec::from_iter(
                rig.ranks.iter().map(|rank| rank.gpu.controls.pinned_bytes.load(Relaxed)),
            )
        };
        let before = pinned(&rig);
        for _ in 0..3 {
            model.run(&mut rig, 600);
        }
        assert_eq!(pinned(&rig), before, "a transport pinned memory by itself");
    }
}

#[test]
fn over_striped_sockets() {
    matches_the_model(|| Rig::uniform(3, Carrier::Tcp));
}

#[test]
fn over_one_socket() {
    let one = |rank| Options { sockets: 1, ..options(rank, vec![Carrier::Tcp; 2]) };
    matches_the_model(|| Rig::new(2, |rank, gpu| fabric(one(rank), gpu)));
}

#[test]
fn between_threads() {
    let thread =
        |rank| Options { same_process: vec![true; 2], ..options(rank, vec![Carrier::Shm; 2]) };
    matches_the_model(|| Rig::new(2, |rank, gpu| fabric(thread(rank), gpu)));
}

#[test]
fn between_processes_of_which_one_cannot_import_gpu_memory() {
    matches_the_model(|| {
        let rig = Rig::uniform(2, Carrier::Shm);
        rig.ranks[1].gpu.controls.refuses_imports.store(true, Relaxed);
        rig
    });
}

#[test]
fn between_threads_whose_gpus_lack_atomics_or_peer_access() {
    for maps_nothing in [false, true] {
        matches_the_model(|| {
            let rig = Rig::new(2, |rank, gpu| {
                let mut threads = options(rank, vec![Carrier::Shm; 2]);
                threads.same_process = vec![true; 2];
                threads.peer_gpus[1 - rank] = PeerGpu::WithoutAtomics;
                fabric(threads, gpu)
            });
            rig.ranks[1].gpu.controls.maps_nothing.store(maps_nothing, Relaxed);
            rig
        });
    }
}

#[test]
fn on_two_nodes_of_two_ranks() {
    let carrier =
        |rank: usize, peer: usize| if rank / 2 == peer / 2 { Carrier::Shm } else { Carrier::Tcp };
    let carriers = |rank| (0..4).map(|peer| carrier(rank, peer)).collect();
    matches_the_model(|| Rig::new(4, |rank, gpu| fabric(options(rank, carriers(rank)), gpu)));
}
