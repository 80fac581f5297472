//! Losing NICs. Rank 0's first is rxe0 and rank 1's is rxe1, so either loss hits both.

use crate::cable::{Cut, Outage};
use crate::spy::{Method, log};
use crate::{ORDERED, UNORDERED, exchange_a_value, run_script, verbs, wait_until};
use gin_conformance::stand_in::StandIn;
use gin_proxy::verbs::sys::{
    IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_QP_FATAL,
};
use gin_rt::{
    Communicator, Config, ErrorReader, Grid, Memory, RequestKind, Result, Status, Window,
};
use gin_test_kernels::reuse::{WINDOW, reusing_stream};
use gin_test_kernels::script::{Step, action::*};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const FLUSH_ALL: Step = [FLUSH, 0, 0, 0, 0, 0, 0];
const PUT_AND_FLUSH: [Step; 2] = [[PUT, 1, 0, 0, 777, 0, 0], FLUSH_ALL];
const ROUNDS_A_LAUNCH: u64 = 4;

/// One context, so that each rank's second NIC is a standby.
fn config(broken: &[Method]) -> Config {
    verbs(broken).contexts(1)
}

/// Settings under which a request times out in under a second. On a busy machine it may do so even
/// with no fault.
fn short_ack_timeout() -> Config {
    config(&[]).ib_timeout(15)
}

fn connect<T: bytemuck::Pod + Send>(
    gpu: StandIn,
    config: &Config,
    (memory, len): (Memory, usize),
) -> Vec<(Window<T>, Communicator)> {
    let connected = gin_host::run_setups(gpu.pair(config), |_, setup| {
        let comm = setup.connect()?;
        Ok::<_, gin_rt::Error>((comm.window_in(memory, len)?, comm))
    });
    connected.unwrap()
}

fn on_both<T: Sync>(ranks: &[T], body: impl Fn(&T) -> Result<()> + Sync) {
    std::thread::scope(|scope| {
        for rank in ranks {
            scope.spawn(|| body(rank).unwrap());
        }
    });
}

/// Runs the verified stream, with a collective call between launches, while cables are cut and mended.
fn stream_through(gpu: StandIn, config: &Config, memory: Memory, cuts: &[Cut], seed: u64) {
    let ranks = connect::<u32>(gpu, config, (memory, WINDOW));
    let launches = AtomicU64::new(0);
    let stop = AtomicBool::new(false);
    let stream = |(window, comm): &(Window<u32>, Communicator)| {
        let wrong = comm.buffer::<u32>(4)?;
        for first in (0..).step_by(ROUNDS_A_LAUNCH as usize) {
            let args = (window, first, first + ROUNDS_A_LAUNCH, &wrong);
            comm.run::<reusing_stream>(Grid::new(1, 1), args)?;
            assert_eq!(wrong.to_vec()?, [0; 4], "arrived, overwritten, got, counted");
            launches.fetch_add(1, Relaxed);
            if comm.host_allgather(&[stop.load(Relaxed).into()])?.contains(&vec![1]) {
                break;
            }
        }
        Ok(())
    };
    let moves = || ranks.iter().map(|(_, comm)| comm.failovers());
    let cut_and_repair = |has_ended: &dyn Fn() -> bool| {
        let wait =
            |what, condition: &dyn Fn() -> bool| wait_until(what, || condition() || has_ended());
        let progress = || {
            let goal = launches.load(Relaxed) + 4;
            wait("the stream goes on", &|| launches.load(Relaxed) >= goal);
        };
        let mut random = fastrand::Rng::with_seed(seed);
        for &cut in cuts.iter().take_while(|_| !has_ended()) {
            progress();
            std::thread::sleep(Duration::from_micros(random.u64(..100_000)));
            let nic = random.usize(..2);
            let before = Vec::from_iter(moves());
            let outage = Outage::new(nic, cut);
            progress();
            for (now, before) in moves().zip(&before).filter(|_| !has_ended()) {
                assert!(now.count > before.count && !now.detours.is_empty(), "{now:?}");
                // A NIC that is cut off silently still reaches itself, and so the other rank.
                let avoids_it =
                    now.detours.iter().all(|lane| lane.route.device != format!("rxe{nic}"));
                assert!(avoids_it || matches!(cut, Cut::Silent), "{now:?}");
            }
            drop(outage);
            wait("all lanes are back", &|| moves().all(|now| now.detours.is_empty()));
        }
        progress();
    };
    std::thread::scope(|scope| {
        let streaming = scope.spawn(|| on_both(&ranks, stream));
        let cutting = std::panic::AssertUnwindSafe(|| cut_and_repair(&|| streaming.is_finished()));
        let outcome = std::panic::catch_unwind(cutting);
        stop.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
    assert!(moves().all(|now| now.returns >= cuts.len() as u64));
    let rounds = launches.into_inner() / 2 * ROUNDS_A_LAUNCH;
    println!("{} cuts in {rounds} rounds: {:?}", cuts.len(), Vec::from_iter(moves()));
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_stream_in_host_memory_is_exact_through_pulled_cables() {
    let pulls = std::env::var("CABLE_PULLS").map_or(6, |count| count.parse().unwrap());
    stream_through(UNORDERED, &config(&[]), Memory::Host, &vec![Cut::Pulled; pulls], 1);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_stream_in_gpu_memory_is_exact_through_pulled_cables() {
    stream_through(ORDERED, &config(&[]).contexts(2), Memory::Device, &[Cut::Pulled; 2], 2);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_staged_stream_is_exact_through_pulled_cables() {
    let config = config(&[Method::DmaBuf, Method::Peermem]);
    stream_through(UNORDERED, &config, Memory::Device, &[Cut::Pulled; 2], 3);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn lanes_return_to_a_port_whose_address_has_moved_in_its_table() {
    stream_through(UNORDERED, &config(&[]), Memory::Host, &[Cut::Readdressed], 5);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_silent_loss_is_survived_and_its_timeout_is_recorded() {
    let mut reader = ErrorReader::new();
    reader.read();
    stream_through(UNORDERED, &short_ack_timeout(), Memory::Host, &[Cut::Silent], 4);
    let records = reader.read();
    assert!(records.iter().all(|record| record.survived), "{records:?}");
    assert!(records.iter().any(|record| record.error.status == Status::Verbs(12)), "{records:?}");
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_lane_moves_while_its_peer_makes_no_call() {
    let ranks = connect::<u8>(UNORDERED, &short_ack_timeout(), (Memory::Host, 4096));
    let _outage = Outage::new(1, Cut::Silent);
    // Rank 0's clear-to-send can only arrive if rank 1 answers from outside any collective call.
    std::thread::scope(|scope| {
        scope.spawn(|| ranks[0].1.host_barrier().unwrap());
        wait_until("rank 0's lane has moved", || {
            ranks[0].1.failovers().detours.iter().any(|lane| lane.peer == 1)
        });
        ranks[1].1.host_barrier().unwrap();
    });
    let report = gin_host::status::ask_this_node(&[std::process::id()]).unwrap();
    let moves = report.communicators[0].failovers.as_ref().unwrap();
    assert!(moves.count > 0 && moves.detours.iter().any(|lane| lane.peer == 1), "{moves:?}");
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_get_into_gpu_memory_is_flushed_through_the_nic_that_its_lane_has_moved_to() {
    let ranks = connect::<u8>(ORDERED, &short_ack_timeout(), (Memory::Device, 4096));
    let (window, comm) = &ranks[0];
    let get = [[GET, 1, 0, 64, 100, 0, 0], FLUSH_ALL];
    // As where rails do not meet: rxe0 still serves the flush lane, and reaches no port of the peer's.
    log().muted = Some(0);
    let _outage = Outage::new(0, Cut::Silent);
    run_script(comm, &get, window).unwrap();
    for _ in 0..2 {
        log().chains.clear();
        run_script(comm, &get, window).unwrap();
        let mut reads = log().chains.concat();
        reads.retain(|post| post.opcode == gin_proxy::verbs::sys::IBV_WR_RDMA_READ);
        let mut flushes = reads.iter().filter(|read| read.remote == reads[0].local);
        assert!(reads[0].nic == 1 && flushes.any(|flush| flush.nic == 1), "{reads:?}");
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn with_every_cable_pulled_the_error_names_the_event_the_device_and_both_gids() {
    let config = config(&[]).timeout(Duration::from_secs(8));
    let ranks = connect::<u8>(UNORDERED, &config, (Memory::Host, 4096));
    let _first = Outage::new(1, Cut::Pulled);
    wait_until("the kernels' lane and the host's have moved", || {
        ranks[0].1.failovers().detours.len() >= 2
    });
    let _second = Outage::new(0, Cut::Pulled);
    let mut outcome = Ok(());
    wait_until("a put fails", || {
        outcome = run_script(&ranks[0].1, &PUT_AND_FLUSH, &ranks[0].0);
        outcome.is_err()
    });
    let error = outcome.unwrap_err();
    let failed = error.completion().unwrap();
    assert_eq!(failed.status, Status::Local("rxe0 reported IBV_EVENT_PORT_ERR".into()), "{error}");
    let route = &failed.route;
    let gid = "::ffff:192.0.2.1".parse().ok();
    assert_eq!((&*route.device, route.local_gid, route.remote_gid), ("rxe0", gid, gid));
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_window_signal_in_flight_is_counted_once() {
    let ranks = connect::<u8>(UNORDERED, &short_ack_timeout(), (Memory::Host, 4096));
    let _outage = Outage::new(1, Cut::Silent);
    run_script(&ranks[0].1, &[[SIGNAL_WORD, 1, 0, 0, 0, 3, 1], FLUSH_ALL], &ranks[0].0).unwrap();
    assert_eq!(ranks[1].0.to_vec().unwrap()[24..32], 1u64.to_le_bytes());
    assert!(ranks[0].1.failovers().count > 0);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_bad_remote_key_is_recorded_and_moves_nothing() {
    let ranks = connect::<u8>(UNORDERED, &config(&[]), (Memory::Host, 4096));
    let (window, comm) = &ranks[0];
    let mut reader = ErrorReader::new();
    reader.read();
    log().corrupts_keys = true;
    let error = run_script(comm, &PUT_AND_FLUSH, window).unwrap_err();
    let [record] = &reader.read()[..] else { panic!("not one record for {error}") };
    let failed = &record.error;
    assert_eq!(
        (&failed.status, failed.kind, failed.bytes, failed.peer, &*failed.route.device),
        (&Status::Verbs(10), RequestKind::Put, 777, 1, "rxe0")
    );
    assert_eq!((record.survived, record.communicator), (false, comm.id()));
    assert_eq!(error.completion(), Some(failed));
    assert!(ranks.iter().all(|(_, comm)| comm.failovers().count == 0));
}

/// Two ranks, of which the first is being told of `event` for the lane that it has just used.
fn after_event(config: &Config, event: u32) -> Vec<(Window<u8>, Communicator)> {
    let ranks = connect::<u8>(UNORDERED, config, (Memory::Host, 4096));
    run_script(&ranks[0].1, &PUT_AND_FLUSH, &ranks[0].0).unwrap();
    log().replace_port_errors_with(event);
    let _outage = Outage::new(0, Cut::Pulled);
    wait_until("the event is out", || log().replaced_events > 0);
    ranks
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_fatal_event_moves_the_lanes_that_it_hits() {
    for event in [IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL] {
        let ranks = after_event(&config(&[]), event);
        wait_until("a lane has moved", || ranks[0].1.failovers().count > 0);
        on_both(&ranks, |(window, comm)| exchange_a_value(comm, window));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn an_event_that_cannot_be_survived_is_named_in_the_error() {
    for (failover, event, name) in [
        (false, IBV_EVENT_DEVICE_FATAL, "rxe0 reported IBV_EVENT_DEVICE_FATAL"),
        (true, IBV_EVENT_QP_ACCESS_ERR, "rxe0 reported IBV_EVENT_QP_ACCESS_ERR"),
    ] {
        let ranks = after_event(&config(&[]).ib_failover(failover), event);
        let mut outcome = Ok(());
        wait_until("a put fails", || {
            outcome = run_script(&ranks[0].1, &PUT_AND_FLUSH, &ranks[0].0);
            outcome.is_err()
        });
        assert_eq!(outcome.unwrap_err().completion().unwrap().status, Status::Local(name.into()));
    }
}
