//! The standard collectives.

mod errors;
mod mismatch;
mod numbers;
mod point_to_point;
mod reference;
mod registered;
mod trial;
mod untyped;

use crate::support::{Paths, on_gpu, run, simulate, simulate_on_a_busy_gpu};
use gin_rt::Communicator;
use gin_rt::collectives::{ReduceOp, Standard, StandardOptions};
use numbers::Type;
use reference::{Call, Kind};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use trial::Trial;

fn check(ranks: usize, paths: Paths, trial: &Trial) {
    run(ranks, paths, |comm| trial.run(comm));
}

fn check_random_trials(seeds: Range<u64>) {
    for seed in seeds {
        let ranks = 1 + seed as usize % 9;
        check(ranks, Paths::of_seed(seed), &Trial::random(seed, ranks, 12));
    }
}

fn every_reduction() -> impl Iterator<Item = (Type, ReduceOp)> {
    let types = Type::NUMBERS.into_iter().chain(Type::RARE_NUMBERS);
    types.flat_map(|element| element.operators().into_iter().map(move |op| (element, op)))
}

#[test]
fn random_calls_match_the_reference_on_1_to_9_ranks() {
    check_random_trials(0..if on_gpu() { 72 } else { 12 });
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn many_random_calls_match_the_reference() {
    check_random_trials(100..316);
}

#[test]
fn small_calls_of_every_kind_and_algorithm() {
    check(3, Paths::Proxy, &Trial::of_every_kind(Trial::cramped(), &[0, 2, 7, 100]));
}

#[test]
fn calls_between_windows_match_the_reference() {
    // Ten members take more batches than a reduction keeps in registers.
    for ranks in [1, 2, 4, 10] {
        let mut trial = Trial::of_every_kind(Trial::cramped().scratch_bytes(20 << 10), &[104]);
        for call in trial.calls.iter_mut() {
            call.in_windows = true;
        }
        check(ranks, Paths::Direct, &trial);
    }
}

#[test]
fn operands_at_offsets_match_the_reference_by_every_algorithm() {
    let long = if on_gpu() { 196_608 } else { 24_000 };
    for (options, counts, paths) in [
        (Trial::cramped(), &[7, 104][..], Paths::Direct),
        (Trial::cramped(), &[7, 104], Paths::Nodes(2)),
        (StandardOptions::default(), &[2000, long], Paths::Direct),
    ] {
        let mut trial = Trial::of_every_kind(options, counts);
        for call in std::mem::take(&mut trial.calls) {
            let is_whole = matches!(call.kind, Kind::AllReduce | Kind::Broadcast);
            let call = Call {
                count: if call.count == long && !is_whole { long / 3 } else { call.count },
                ..call
            };
            // The second starts on a vector, and so uses windows directly.
            for (element, shift, in_windows) in
                [(Type::Bf16, 7, false), (Type::F32, 4, true), (Type::F32, 1, true)]
            {
                trial.calls.push(Call { element, shift, in_windows, ..call });
            }
        }
        check(3, paths, &trial);
    }
}

/// Calls of one, two and many chunks follow each other, so each starts in mailboxes that another has just used.
fn trial_of_pipelines() -> Trial {
    let mut trial = Trial::of_every_kind(Trial::cramped().sms(1).scratch_bytes(3 << 10), &[]);
    for (kind, count) in [
        (Kind::AllReduce, 290),
        (Kind::AllToAll, 128),
        (Kind::AllGather, 160),
        (Kind::AllGather, 30),
        (Kind::Broadcast, 330),
        (Kind::AllToAllV, 70),
        (Kind::ReduceScatter, 99),
        (Kind::AllReduce, 190),
        (Kind::AllReduce, 480),
        (Kind::Reduce, 130),
    ] {
        trial.calls.push(Call { in_place: count % 20 == 0, ..Call::new(kind, Type::F32, count) });
    }
    trial.calls.push(Call { op: ReduceOp::BitXor, ..Call::new(Kind::AllReduce, Type::U16, 401) });
    trial.calls.push(Call::new(Kind::AllGather, Type::F32, 100));
    trial
}

#[test]
fn pipelines_of_any_length_follow_each_other() {
    check(3, Paths::Direct, &Trial { replays: 3, ..trial_of_pipelines() });
}

#[test]
fn pipelines_are_clean_in_the_simulator() {
    simulate(3, Paths::Direct, 0..3, |comm| trial_of_pipelines().run(comm));
}

/// The others read a member's last slot from its own memory, perhaps after it has left.
#[test]
fn a_member_may_leave_as_soon_as_its_last_call_has_ended() {
    let gather_and_leave = |comm: &Communicator| {
        let plan = Standard::new(comm, &comm.world()?, &Trial::cramped())?;
        let all = comm.buffer_from(&[comm.rank() as u8; 3 * 500])?;
        plan.all_gather(comm.stream(), &all, &all, 500)?;
        comm.stream().synchronize()?;
        assert_eq!(all.to_vec()?, [[0; 500], [1; 500], [2; 500]].concat());
        Ok(())
    };
    run(3, Paths::Direct, gather_and_leave);
    simulate(3, Paths::Direct, 0..8, gather_and_leave);
}

#[test]
fn work_after_a_barrier_sees_every_members_work_before_it() {
    for paths in [Paths::Direct, Paths::Nodes(2)] {
        let arrived = AtomicUsize::new(0);
        run(3, paths, |comm| {
            let plan = Standard::new(comm, &comm.world()?, &Trial::cramped())?;
            for round in 0..3 {
                if comm.rank() == round {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                }
                arrived.fetch_add(1, Ordering::SeqCst);
                plan.barrier(comm.stream())?;
                comm.stream().synchronize()?;
                assert!(arrived.load(Ordering::SeqCst) >= 3 * (round + 1));
            }
            comm.host_barrier()
        });
    }
}

/// Such lengths give every warp and block a part, and on a GPU take several rounds.
#[test]
fn long_calls_match_the_reference_with_the_default_options() {
    let counts: &[usize] = if on_gpu() { &[2000, 8192, 30_001, 1 << 19] } else { &[170, 5004] };
    let mut trial = Trial::of_every_kind(StandardOptions::default(), counts);
    for call in trial.calls.iter_mut().step_by(3) {
        call.in_windows = true;
    }
    check(3, Paths::Direct, &trial);
}

#[test]
fn every_type_and_operator_gives_the_references_bits_by_every_algorithm() {
    let mut trial = Trial::of_every_kind(Trial::cramped(), &[]);
    for (element, op) in every_reduction() {
        // By packets, in one round, in two, and between windows.
        for (bytes, in_windows) in [(32, false), (104, false), (328, false), (320, true)] {
            let call = Call::new(Kind::AllReduce, element, bytes / element.bytes());
            trial.calls.push(Call { op, in_windows, ..call });
        }
    }
    check(3, Paths::Direct, &trial);
}

/// On a CPU, these are the reductions of one thread, which work in tiles.
#[test]
fn every_type_and_operator_gives_the_references_bits_with_the_default_options() {
    let mut trial = Trial::of_every_kind(StandardOptions::default(), &[]);
    for (element, op) in every_reduction() {
        // In one round with a ragged end, in two, and between windows.
        let long = 32_832 / element.bytes();
        for (count, in_windows) in [(1031, false), (long + 3, false), (long, true)] {
            trial.calls.push(Call { op, in_windows, ..Call::new(Kind::AllReduce, element, count) });
        }
    }
    trial.calls.push(Call { in_place: true, ..Call::new(Kind::AllReduce, Type::F32, 300_001) });
    for ranks in [2, 3] {
        check(ranks, Paths::Direct, &trial);
    }
}

/// Pieces of up to 512 bytes go by packets, so the longer of these calls scatter and gather that way.
fn trial_of_packets() -> Trial {
    let mut trial = Trial::of_every_kind(Trial::cramped().low_latency_limit(512), &[]);
    for (element, count) in
        [(Type::Bf16, 255), (Type::Bf16, 259), (Type::F32, 250), (Type::F64, 192)]
    {
        for kind in [Kind::AllReduce, Kind::Broadcast, Kind::AllToAllV] {
            trial.calls.push(Call {
                in_place: kind.reduces() && count % 2 == 1,
                ..Call::new(kind, element, count)
            });
        }
    }
    trial.calls.push(Call::new(Kind::AllToAll, Type::Triple, 167));
    trial
}

#[test]
fn packets_carry_ragged_pieces_and_calls_of_two_hops() {
    for ranks in [2, 3, 5] {
        check(ranks, Paths::Direct, &trial_of_packets());
    }
}

#[test]
fn packets_of_two_hops_are_clean_in_the_simulator() {
    simulate(3, Paths::Direct, 0..1, |comm| trial_of_packets().run(comm));
}

#[test]
fn a_graph_of_every_kind_is_replayed_on_new_data() {
    // An odd number of rounds, so that replays start in either set of mailboxes.
    let mut trial = Trial { replays: 3, ..Trial::of_every_kind(Trial::cramped(), &[4, 50]) };
    trial.calls.push(Call::new(Kind::AllReduce, Type::F32, 1));
    check(3, Paths::Nodes(2), &trial);
}

#[test]
fn two_nodes_of_8_ranks_match_the_reference() {
    let (options, counts): (_, &[usize]) = match on_gpu() {
        true => (StandardOptions::default(), &[4, 1001, 40_000]),
        false => (Trial::cramped().scratch_bytes(64 << 10), &[4, 70]),
    };
    let mut trial = Trial::of_every_kind(options, counts);
    trial.calls.retain(|call| on_gpu() || !call.in_place);
    check(16, Paths::Nodes(8), &trial);
}

/// One launch stores the counts of 32 members.
#[test]
fn uneven_calls_are_clean_in_the_simulator_on_34_ranks() {
    let mut trial = Trial::of_every_kind(Trial::cramped().sms(1).scratch_bytes(64 << 10), &[]);
    trial.calls.push(Call::new(Kind::AllToAllUneven, Type::F32, 12));
    simulate(34, Paths::Direct, 0..1, |comm| trial.run(comm));
}

#[test]
fn plans_for_rows_and_columns_take_turns() {
    let sums = run(6, Paths::Nodes(3), |comm| {
        let world = comm.world()?;
        let options = Trial::cramped();
        let rows = Standard::new(comm, &world.row(3)?, &options)?;
        let columns = Standard::new(comm, &world.column(3)?, &options)?;
        let values = comm.buffer_from(&[1i64 << comm.rank(); 50])?;
        for plan in [&rows, &columns] {
            plan.all_reduce(comm.stream(), &values, &values, 50, ReduceOp::Sum)?;
        }
        comm.stream().synchronize()?;
        comm.host_barrier()?;
        values.to_vec()
    });
    assert_eq!(sums, vec![vec![63; 50]; 6]);
}

#[test]
fn a_plans_graphs_on_different_streams_run_in_the_order_in_which_they_were_replayed() {
    run(2, Paths::Direct, |comm| {
        let plan = Standard::new(comm, &comm.world()?, &Trial::cramped())?;
        let streams = [comm.new_stream()?, comm.new_stream()?, comm.new_stream()?];
        let values = comm.buffer_from(&[1; 50])?;
        let double = |stream| plan.all_reduce(stream, &values, &values, 50, ReduceOp::Sum);
        let first = streams[0].capture(|| double(&streams[0]))?;
        let second = streams[1].capture(|| double(&streams[1]))?;
        comm.host_barrier()?;
        for _ in 0..8 {
            streams[0].replay(&first)?;
            streams[1].replay(&second)?;
            double(&streams[2])?;
        }
        for stream in &streams {
            stream.synchronize()?;
        }
        assert_eq!(values.to_vec()?, [1 << 24; 50]);
        comm.host_barrier()
    });
}

#[test]
fn a_plans_calls_on_different_streams_run_in_the_order_in_which_they_were_made() {
    run(2, Paths::Direct, |comm| {
        let plan = Standard::new(comm, &comm.world()?, &Trial::cramped())?;
        let streams = [comm.new_stream()?, comm.new_stream()?];
        let values = comm.buffer_from(&[1; 50])?;
        comm.host_barrier()?;
        for turn in 0..20 {
            plan.all_reduce(&streams[turn % 2], &values, &values, 50, ReduceOp::Sum)?;
        }
        for stream in &streams {
            stream.synchronize()?;
        }
        assert_eq!(values.to_vec()?, [1 << 20; 50]);
        comm.host_barrier()
    });
}

#[test]
fn windows_go_through_scratch_if_the_team_needs_the_proxy() {
    for paths in [Paths::Proxy, Paths::Nodes(2)] {
        let mut trial = Trial::of_every_kind(Trial::cramped(), &[104]);
        for call in trial.calls.iter_mut() {
            call.in_windows = true;
        }
        check(3, paths, &trial);
    }
}

#[test]
fn every_kind_is_clean_in_the_simulator() {
    let mut trial = Trial::of_every_kind(Trial::cramped(), &[2, 72]);
    for call in trial.calls.iter_mut().step_by(3) {
        call.in_windows = true;
    }
    for (seed, paths) in (0..).zip([Paths::Direct, Paths::Nodes(2)]) {
        simulate(3, paths, seed..seed + 1, |comm| trial.run(comm));
    }
}

#[test]
fn every_algorithm_finishes_with_one_block_resident_at_a_time() {
    let options = Trial::cramped().sms(4).scratch_bytes(12 << 10).low_latency_limit(1500);
    let mut trial = Trial::of_every_kind(options, &[]);
    for (kind, count, in_windows) in [
        (Kind::AllGather, 370, false),
        (Kind::AllToAllV, 100, false),
        (Kind::Broadcast, 380, false),
        (Kind::AllReduce, 1504, true),
    ] {
        trial.calls.push(Call { in_windows, ..Call::new(kind, Type::F32, count) });
    }
    for (seed, paths) in (0..).zip([Paths::Direct, Paths::Nodes(2)]) {
        simulate_on_a_busy_gpu(3, paths, seed, |comm| trial.run(comm));
    }
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn random_calls_are_clean_in_the_simulator_under_200_seeds() {
    for seed in 0..200 {
        let ranks = 2 + seed as usize / 4 % 4;
        let trial = Trial::random(seed, ranks, 10);
        simulate(ranks, Paths::of_seed(seed), seed..seed + 1, |comm| trial.run(comm));
    }
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn every_kind_is_clean_in_the_simulator_on_64_ranks() {
    let options = Trial::cramped().sms(1).scratch_bytes(64 << 10);
    let mut trial = Trial::of_every_kind(options, &[1, 40]);
    trial.calls.retain(|call| !call.in_place);
    simulate(64, Paths::Nodes(8), 0..1, |comm| trial.run(comm));
}
