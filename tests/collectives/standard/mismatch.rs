//! Members that make different calls of the standard collectives.
//!
//! A deadline gives an error of another kind, so a `Mismatch` also shows that nobody waited for
//! one.

use super::numbers::{OPS, Type};
use super::reference::{Call, Kind};
use super::trial::{Trial, prepare};
use crate::rounds::assert_mismatch;
use crate::support::{Paths, run, simulate};
use fastrand::Rng;
use gin_rt::collectives::{ReduceOp, Standard};
use gin_rt::{Communicator, ErrorKind, Result};
use std::ops::Range;

fn plan(comm: &Communicator) -> Result<Standard> {
    Standard::new(comm, &comm.world()?, &Trial::cramped())
}

#[test]
fn small_a_count_of_zero_on_one_rank_is_a_mismatch_and_no_later_sum_is_given() {
    run(3, Paths::Nodes(2), |comm| {
        let plan = plan(comm)?;
        let stream = comm.stream();
        let first = comm.buffer_from(&[1; 4])?;
        let second = comm.buffer_from(&[10; 4])?;
        let count = if comm.rank() == 1 { 0 } else { 4 };
        plan.all_reduce(stream, &first, &first, count, ReduceOp::Sum)?;
        plan.all_reduce(stream, &second, &second, 4, ReduceOp::Sum)?;
        let sides = ["rank 1 called `all_reduce` of 0 i32 by Sum", "`all_reduce` of 4 i32 by Sum"];
        assert_mismatch(stream.synchronize(), &sides);
        assert_eq!((first.to_vec()?, second.to_vec()?), (vec![1; 4], vec![10; 4]));

        let plan = self::plan(comm)?;
        plan.all_reduce(stream, &second, &second, 4, ReduceOp::Sum)?;
        stream.synchronize()?;
        assert_eq!(second.to_vec()?, [30; 4]);
        comm.host_barrier()
    });
}

#[test]
fn every_argument_that_differs_is_named_on_every_rank() {
    let sum = |count| Call::new(Kind::AllReduce, Type::F32, count);
    let broadcast = |element| Call::new(Kind::Broadcast, element, 4);
    let varying = |element| Call::new(Kind::AllToAllV, element, 4);
    let cases = [
        (sum(4), sum(5), ["of 4 f32 by Sum", "of 5 f32 by Sum"]),
        // Packets against slots, and one block against two.
        (sum(4), sum(400), ["of 4 f32", "of 400 f32"]),
        (sum(20), sum(400), ["of 20 f32", "of 400 f32"]),
        (sum(4), Call { op: ReduceOp::Min, ..sum(4) }, ["by Sum", "by Min"]),
        (sum(400), Call { op: ReduceOp::Max, ..sum(400) }, ["by Sum", "by Max"]),
        (sum(4), Call { kind: Kind::AllGather, ..sum(4) }, ["`all_reduce`", "`all_gather`"]),
        (sum(4), varying(Type::F32), ["`all_reduce`", "`all_to_all_v`"]),
        (varying(Type::F32), varying(Type::I32), ["of f32", "of i32"]),
        (broadcast(Type::F32), broadcast(Type::I32), ["4 f32 (16 bytes)", "4 i32 (16 bytes)"]),
        (broadcast(Type::F32), Call { root: 2, ..broadcast(Type::F32) }, ["root 1", "root 2"]),
    ];
    run(3, Paths::Nodes(2), |comm| {
        for (odd, usual, sides) in cases {
            let call = if comm.rank() == 1 { odd } else { usual };
            let prepared = prepare(comm, call, &comm.world()?, call.contents(0, 3, 0).from.len())?;
            prepared.queue(&plan(comm)?, comm.stream())?;
            assert_mismatch(comm.stream().synchronize(), &sides);
        }
        comm.host_barrier()
    });
}

#[test]
fn long_calls_between_different_windows_are_a_mismatch() {
    simulate(3, Paths::Direct, 0..1, |comm| {
        let a = comm.window::<i32>(400)?;
        let b = comm.window::<i32>(400)?;
        let (to, from) = if comm.rank() == 2 { (&a, &b) } else { (&b, &a) };
        plan(comm)?.all_gather(comm.stream(), to, from, 100)?;
        assert_mismatch(comm.stream().synchronize(), &["rank 2 called", "from window"]);
        comm.host_barrier()
    });
}

#[test]
fn a_count_that_another_members_window_is_too_short_for_is_a_mismatch() {
    simulate(2, Paths::Direct, 0..1, |comm| {
        let count = [100, 400][comm.rank()];
        let to = comm.window::<i32>(2 * count)?;
        let from = comm.window::<i32>(2 * count)?;
        plan(comm)?.all_to_all(comm.stream(), &to, &from, count)?;
        assert_mismatch(comm.stream().synchronize(), &["of 100 i32", "of 400 i32"]);
        plan(comm)?.all_reduce(comm.stream(), &to, &from, count, ReduceOp::Sum)?;
        assert_mismatch(comm.stream().synchronize(), &["of 100 i32", "of 400 i32"]);
        comm.host_barrier()
    });
}

#[test]
fn graphs_that_are_replayed_in_different_orders_are_a_mismatch() {
    run(2, Paths::Direct, |comm| {
        let plan = plan(comm)?;
        let stream = comm.stream();
        let values = comm.buffer::<f32>(4)?;
        let capture = |op| stream.capture(|| plan.all_reduce(stream, &values, &values, 4, op));
        let graphs = [capture(ReduceOp::Min)?, capture(ReduceOp::Max)?];
        comm.host_barrier()?;
        stream.replay(&graphs[0])?;
        stream.replay(&graphs[comm.rank()])?;
        assert_mismatch(stream.synchronize(), &["call 2 of plan 1", "by Min", "by Max"]);
        comm.host_barrier()
    });
}

#[test]
fn a_mismatch_is_still_explained_after_a_host_barrier() {
    run(2, Paths::Direct, |comm| {
        let plan = plan(comm)?;
        let values = comm.buffer::<f32>(4)?;
        plan.all_reduce(comm.stream(), &values, &values, 1 + comm.rank(), ReduceOp::Sum)?;
        values.to_vec()?; // It waits for the kernel, and leaves the error to the stream.
        comm.host_barrier()?;
        assert_mismatch(comm.stream().synchronize(), &["of 1 f32", "of 2 f32"]);
        comm.host_barrier()
    });
}

/// Changes one argument of call `index`, or swaps it with the next, so that it is another call.
fn perturb(calls: &mut [Call], index: usize, rng: &mut Rng, ranks: usize) {
    let call = calls[index];
    let arguments = |call: &Call| {
        let count = (!call.kind.is_uneven()).then_some(call.count);
        let has_root =
            matches!(call.kind, Kind::Broadcast | Kind::Gather | Kind::Scatter | Kind::Reduce);
        let root = has_root.then_some(call.root % ranks);
        (call.kind, call.element, count, call.kind.reduces().then_some(call.op), root)
    };
    loop {
        let other = match rng.usize(..7) {
            0 => Call { kind: Kind::ALL[rng.usize(..Kind::ALL.len())], ..call },
            1 => Call { count: 0, ..call },
            2 => Call { count: [call.count + 1, rng.usize(..200)][rng.usize(..2)], ..call },
            // A rare number has other memory, which all ranks must make alike.
            3 if !Type::RARE_NUMBERS.contains(&call.element) => {
                Call { element: Type::NUMBERS[rng.usize(..6)], ..call }
            }
            4 => Call { op: OPS[rng.usize(..3)], ..call },
            5 => Call { root: call.root + 1, ..call },
            _ if arguments(&calls[index + 1]) != arguments(&call) => {
                return calls.swap(index, index + 1);
            }
            _ => call,
        };
        let can_reduce =
            other.element != Type::Triple && other.element.operators().contains(&other.op);
        let is_valid = !other.kind.reduces() || can_reduce;
        if is_valid && arguments(&other) != arguments(&call) {
            calls[index] = other;
            return;
        }
    }
}

/// Every call gives the right answer or an error. From the perturbed one on, all give errors.
fn run_perturbed(comm: &Communicator, seed: u64) -> Result<()> {
    let ranks = comm.world_size();
    let stream = comm.stream();
    let Trial { options, mut calls, .. } = Trial::random(seed, ranks, 5);
    let mut rng = Rng::with_seed(!seed);
    let odd_rank = rng.usize(..ranks);
    let odd_call = rng.usize(..calls.len() - 1);
    let mut perturbed = calls.clone();
    perturb(&mut perturbed, odd_call, &mut rng, ranks);
    // All ranks make a call's windows together, and those must agree.
    for (usual, odd) in calls.iter_mut().zip(&mut perturbed) {
        usual.in_windows &= usual.element.bytes() == odd.element.bytes();
        odd.in_windows = usual.in_windows;
    }
    let calls = if comm.rank() == odd_rank { perturbed } else { calls };
    let calls_per_wait = rng.usize(1..=2);

    let plan = Standard::new(comm, &comm.world()?, &options)?;
    let mut prepared = Vec::new();
    for (index, &call) in calls.iter().enumerate() {
        let contents = call.contents(seed << 8 | index as u64, ranks, comm.rank());
        let memory = prepare(comm, call, &comm.world()?, contents.from.len())?;
        memory.fill(&contents)?;
        prepared.push((index, memory, contents));
    }
    let mut has_failed = false;
    for batch in prepared.chunks(calls_per_wait) {
        for (_, memory, _) in batch {
            memory.queue(&plan, stream)?;
        }
        if let Err(error) = stream.synchronize() {
            assert!(has_failed || error.kind() == ErrorKind::Mismatch, "seed {seed}: {error}");
            has_failed = true;
            continue;
        }
        for (index, memory, contents) in batch {
            assert!(*index < odd_call, "seed {seed}: call {index} succeeded: {calls:?}");
            assert_eq!(memory.fault(contents)?, None, "seed {seed}, call {index}");
        }
    }
    comm.host_barrier()
}

fn perturb_in_the_simulator(seeds: Range<u64>) {
    for seed in seeds {
        let ranks = 2 + seed as usize / 4 % 3;
        simulate(ranks, Paths::of_seed(seed), seed..seed + 1, |comm| run_perturbed(comm, seed));
    }
}

#[test]
fn with_one_argument_of_one_rank_perturbed_every_call_is_right_or_fails() {
    perturb_in_the_simulator(0..16);
    for seed in 16..24 {
        run(2 + seed as usize % 3, Paths::of_seed(seed), |comm| run_perturbed(comm, seed));
    }
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn perturbed_calls_are_right_or_fail_under_300_seeds() {
    perturb_in_the_simulator(24..324);
}
