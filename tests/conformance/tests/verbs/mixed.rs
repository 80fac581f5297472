//! The mixed fabric driven directly, with a GPU that no NIC can reach.

use crate::batch_model::check_batches;
use crate::model::Model;
use crate::rig::{CHANNELS, DEPTH, Kind, Rig, at, fabric, options};
use crate::spy::{Log, log};
use gin_proxy::mixed::Carrier;
use gin_proxy::verbs::sys::{IBV_WR_RDMA_READ as READ, IBV_WR_RDMA_WRITE as WRITE};
use gin_proxy::verbs::{Options, Partition, Sources, Verbs};
use gin_proxy::{Fabric, LaneId, SIGNAL_SLOT, Status, Transport, Work};

fn rig(world: usize, carrier: impl Fn(usize, usize) -> Carrier) -> Rig {
    *log() = Log::default();
    Rig::new(world, |rank, gpu| {
        let carriers: Vec<_> = (0..world).map(|peer| carrier(rank, peer)).collect();
        let has_nic = carriers.contains(&Carrier::Verbs);
        let mixed = fabric(options(rank, carriers), gpu.clone());
        let options = Options {
            rank,
            world,
            local_rank: rank,
            contexts: CHANNELS as usize,
            queue_depth: DEPTH,
            devices: None,
            locality: None,
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            partition: Partition::Default,
            ack_timeout: 16,
            retries: 6,
            failover: Some(std::time::Duration::from_secs(5)),
            health: Default::default(),
            warn: |message| eprintln!("{message}"),
            sources: Sources { devices: "", gid_index: "", partition: "" },
        };
        if has_nic { mixed.with_verbs(Verbs::new(options, Some(gpu)).unwrap()) } else { mixed }
    })
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn batches_move_the_bytes_of_each_request_one_sided_or_staged() {
    for kind in [Kind::Host, Kind::Gpu] {
        check_batches(rig(2, |_, _| Carrier::Verbs), kind);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn random_programs_that_mix_staged_and_one_sided_verbs_match_the_model() {
    let mut rig = rig(2, |_, _| Carrier::Verbs);
    let mut model = Model::new(&mut rig, 1, 400_000);
    for _ in 0..2 {
        model.run(&mut rig, 400);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn random_programs_over_shm_verbs_and_tcp_at_once_match_the_model() {
    // Ranks 0 and 1 share a node, and rank 3 has no NIC.
    let mut rig = rig(4, |rank, peer| match rank.max(peer) {
        _ if rank == peer => Carrier::Shm,
        1 => Carrier::Shm,
        2 => Carrier::Verbs,
        _ => Carrier::Tcp,
    });
    Model::new(&mut rig, 2, 50_000).run(&mut rig, 1000);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_lane_reads_back_its_one_sided_write_before_it_stages() {
    let mut rig = rig(2, |_, _| Carrier::Verbs);
    rig.add_window(1, Kind::Host, 8);
    let region = rig.add_window(2, Kind::Gpu, 8).remove(0);
    let why = rig.ranks[0].fabric.why_staged(&region).unwrap();
    assert!(why.contains("has no DMA-BUF") && why.contains("peermem: "), "{why}");

    let written = rig.ranks[1].windows[&1].address();
    let rank = &mut rig.ranks[0];
    for slot in 1..=2 {
        rank.post(0, 1, Work::Value { value: 7, to: at(slot, 0), len: 8, is_packet: false })
    }
    rank.post(0, 1, Work::FlushRead { from: at(2, 0) });
    rank.post(0, 1, Work::Add { to: at(SIGNAL_SLOT, 0), amount: 1, after_reads: true });
    rank.post(0, 2, Work::FlushRead { from: at(2, 0) });
    rig.finish();
    assert!(rig.ranks[0].lanes.values().all(|lane| lane.failure.is_none()));
    assert_eq!([1, 2, SIGNAL_SLOT].map(|slot| rig.ranks[1].word(at(slot, 0))), [7, 7, 1]);

    // All else, the signal included, is the agents' traffic on queue pairs of their own.
    let posts = log().chains.concat();
    let (lane, staged) = posts.split_at(2);
    assert_eq!(
        [0, 1].map(|n| (lane[n].opcode, lane[n].remote)),
        [(WRITE, written), (READ, written)]
    );
    assert!(staged.iter().all(|post| post.opcode != READ && post.pair != lane[0].pair));
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_staged_request_to_a_rank_that_left_fails_with_the_nics_status_and_device() {
    let mut rig = rig(2, |_, _| Carrier::Verbs);
    rig.add_window(1, Kind::Gpu, 8);
    let add = Work::Add { to: at(1, 0), amount: 1, after_reads: false };
    rig.ranks[0].post(1, 1, add);
    rig.run_until(|ranks| ranks[1].word(at(1, 0)) == 1);
    rig.ranks[1].transport = None;
    rig.finish();
    rig.ranks[0].post(1, 1, add);
    rig.finish();
    assert_eq!(rig.ranks[0].lane(1, 1).failure, Some((1, Status::Verbs(12))));
    // The channel's own NIC is rxe1, but the stream has the first channel's.
    let lane = LaneId { channel: 1, peer: 1 };
    let transport = rig.ranks[0].transport();
    assert_eq!(transport.route(transport.device(lane), lane).device, "rxe0");
}
