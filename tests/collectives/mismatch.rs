//! Ranks that disagree in halos, transposes and MoE, or in the order of different plans' calls.
//!
//! A deadline gives an error of another kind, so a `Mismatch` also shows that nobody waited for one.

use crate::pencil_cases::Case;
use crate::rounds::{assert_fails, assert_mismatch};
use crate::support::{Paths, run, simulate};
use fastrand::Rng;
use gin_rt::collectives::{
    Domain, Halo, HaloOptions, Moe, MoeOptions, PencilOptions, Pencils, Receive, ReduceOp,
    Standard, StandardOptions, Transpose,
};
use gin_rt::device::Bf16;
use gin_rt::{Buffer, Communicator, Config, ErrorKind, Result, Team, Window};
use std::ops::Range;
use std::time::{Duration, Instant};

fn standard(comm: &Communicator, team: &Team) -> Result<Standard> {
    Standard::new(comm, team, &StandardOptions::default().sms(2).scratch_bytes(16 << 10))
}

/// A ring in which each rank has one point, and a halo of these widths below and above it.
fn ring(comm: &Communicator, widths: [usize; 2], receive: Receive) -> Result<Halo> {
    let ranks = comm.world_size();
    let domain = Domain::split([ranks], [ranks], comm.rank())?.halo_widths([widths]);
    let options = HaloOptions::default().field::<u32>().receive(receive);
    Halo::structured(comm, &comm.world()?, &domain.periodic([true]), &options)
}

#[test]
fn halos_of_different_windows_are_a_mismatch_and_write_to_neither() {
    for (paths, widths, receive) in [
        (Paths::Direct, [1, 1], Receive::InPlace),
        (Paths::Proxy, [1, 1], Receive::Packed),
        (Paths::Proxy, [1, 0], Receive::InPlace),
    ] {
        run(2, paths, |comm| {
            let mut halo = ring(comm, widths, receive)?;
            let windows = [comm.window::<u32>(3)?, comm.window::<u32>(3)?];
            let own = &windows[comm.rank()];
            let before = [0, 1 + comm.rank() as u32, 0];
            for window in &windows {
                window.write(0, &before)?;
            }
            halo.start(comm.stream(), &[own])?.wait(comm.stream())?;
            let sides = ["rank 0 called a halo exchange of windows [", "rank 1 called a halo"];
            assert_mismatch(comm.stream().synchronize(), &sides);
            comm.host_barrier()?;
            assert_eq!([windows[0].to_vec()?, windows[1].to_vec()?], [before; 2]);
            Ok(())
        });
    }
}

#[test]
fn different_transposes_are_a_mismatch_even_if_one_needs_no_peer() {
    // With one row, X to Y stays within each rank.
    for (odd, in_place) in [(Transpose::ZToY, false), (Transpose::XToY, true)] {
        run(2, Paths::Direct, |comm| {
            let options = PencilOptions::new([2, 2, 2], [1, 2]).in_place(in_place);
            let pencils = Pencils::<u32>::new(comm, &comm.world()?, &options)?;
            let from = comm.window(4)?;
            let other = comm.window(4)?;
            let to = if in_place { &from } else { &other };
            for transpose in [[odd, Transpose::YToZ][comm.rank()], Transpose::YToZ] {
                pencils.transpose(comm.stream(), transpose, to, &from)?;
            }
            let own = format!("rank 0 called `transpose` {odd}");
            assert_mismatch(comm.stream().synchronize(), &[&own, "rank 1 called `transpose` Y->Z"]);
            comm.host_barrier()
        });
    }
}

#[test]
fn grid_plans_for_different_types_of_one_size_are_a_mismatch() {
    run(2, Paths::Direct, |comm| {
        let world = comm.world()?;
        let domain = Domain::split([4], [2], comm.rank())?;
        let fields = HaloOptions::default();
        let grid = PencilOptions::new([2; 3], [1, 2]);
        let (fields, pencils) = match comm.rank() {
            0 => (fields.field::<f32>(), Pencils::<f32>::new(comm, &world, &grid).map(drop)),
            _ => (fields.field::<i32>(), Pencils::<i32>::new(comm, &world, &grid).map(drop)),
        };
        assert_fails(pencils, ErrorKind::Mismatch, "i32");
        assert_fails(Halo::structured(comm, &world, &domain, &fields), ErrorKind::Mismatch, "i32");
        Ok(())
    });
}

#[test]
fn a_dispatch_against_a_combine_is_a_mismatch() {
    for options in [MoeOptions::decode(), MoeOptions::prefill().mask_failures(true)] {
        run(3, Paths::Nodes(2), |comm| {
            let options = options.tokens(1).hidden(8).topk(1).experts(3);
            let moe = Moe::<Bf16>::new(comm, &comm.world()?, &options)?;
            let stream = comm.stream();
            let tokens = comm.buffer(8)?;
            let ids = comm.buffer(1)?;
            let weights = comm.buffer(1)?;
            let dispatched = moe.dispatch(stream, &tokens, &ids, 1)?;
            match comm.rank() {
                1 => drop(moe.dispatch(stream, &tokens, &ids, 1)?),
                _ => moe.combine(stream, moe.outputs(), &weights, &dispatched, &tokens)?,
            }
            let sides = ["rank 1 called MoE `dispatch`", "called MoE `combine`"];
            assert_mismatch(stream.synchronize(), &sides);
            comm.host_barrier()
        });
    }
}

#[test]
fn rows_and_columns_that_wait_for_each_other_in_a_cycle_are_a_mismatch() {
    simulate(4, Paths::Nodes(2), 0..2, |comm| {
        let world = comm.world()?;
        let values = comm.buffer::<i32>(2)?;
        let mut plans =
            [(standard(comm, &world.row(2)?)?, 1), (standard(comm, &world.column(2)?)?, 2)];
        if [1, 2].contains(&comm.rank()) {
            plans.reverse();
        }
        for (plan, count) in &plans {
            plan.all_reduce(comm.stream(), &values, &values, *count, ReduceOp::Sum)?;
        }
        let sides = [
            "different orders",
            "rank 0 called `all_reduce` of 1 i32 by Sum as call 1 of plan 1",
            "rank 2 called `all_reduce` of 2 i32 by Sum as call 1 of plan 2",
        ];
        assert_mismatch(comm.stream().synchronize(), &sides);
        comm.host_barrier()
    });
}

#[test]
fn plans_on_different_streams_may_be_called_in_any_order_however_late() {
    run(2, Paths::Direct, |comm| {
        let mut calls = Vec::new();
        for value in [1, 10] {
            let plan = standard(comm, &comm.world()?)?;
            calls.push((plan, comm.new_stream()?, comm.buffer_from(&[value])?, value));
        }
        calls.rotate_left(comm.rank());
        comm.host_barrier()?;
        for (plan, stream, sum, _) in &calls {
            plan.all_reduce(stream, sum, sum, 1, ReduceOp::Sum)?;
            // Long enough for both ranks to announce their stalls.
            std::thread::sleep(Duration::from_millis(150));
        }
        for (_, stream, sum, value) in &calls {
            stream.synchronize()?;
            assert_eq!(sum.to_vec()?, [2 * value]);
        }
        comm.host_barrier()
    });
}

#[test]
fn plans_that_have_shared_a_stream_may_move_to_others_in_any_order() {
    run(2, Paths::Direct, |comm| {
        let mut calls = Vec::new();
        for value in [1, 10] {
            let plan = standard(comm, &comm.world()?)?;
            let sum = comm.buffer_from(&[value])?;
            plan.all_reduce(comm.stream(), &sum, &sum, 1, ReduceOp::Sum)?;
            calls.push((plan, sum, value));
        }
        comm.stream().synchronize()?;
        calls.rotate_left(comm.rank());
        let other = comm.new_stream()?;
        for ((plan, sum, _), stream) in calls.iter().zip([comm.stream(), &other]) {
            plan.all_reduce(stream, sum, sum, 1, ReduceOp::Sum)?;
            // Long enough for both ranks to announce their stalls.
            std::thread::sleep(Duration::from_millis(150));
        }
        other.synchronize()?;
        comm.stream().synchronize()?;
        for (_, sum, value) in &calls {
            assert_eq!(sum.to_vec()?, [4 * value]);
        }
        comm.host_barrier()
    });
}

#[test]
fn a_cycle_through_a_halo_that_waits_only_for_data_is_a_mismatch() {
    // Rank 0's one neighbour has started the exchange, but holds its data back until rank 2 has too.
    let program = |comm: &Communicator| {
        let domain = Domain::split([3], [3], comm.rank())?.halo(1);
        let options = HaloOptions::default().field::<u32>();
        let halo = Halo::structured(comm, &comm.world()?, &domain, &options)?;
        let ends = standard(comm, &comm.world()?.column(2)?)?;
        let field = comm.window::<u32>(3)?;
        let values = comm.buffer::<i32>(1)?;
        let stream = comm.stream();
        if comm.rank() != 2 {
            halo.exchange(stream, &[&field])?;
        }
        ends.all_reduce(stream, &values, &values, 1, ReduceOp::Sum)?;
        if comm.rank() == 2 {
            halo.exchange(stream, &[&field])?;
        }
        let sides =
            ["different orders", "rank 0 called a halo exchange", "rank 2 called `all_reduce`"];
        let outcome = stream.synchronize();
        // Rank 2's exchange still runs once its allreduce has failed, which may be in time for rank 1.
        if comm.rank() != 1 || outcome.is_err() {
            assert_mismatch(outcome, &sides);
        }
        comm.host_barrier()
    };
    simulate(3, Paths::Direct, 0..2, program);
}

/// Two plans for all ranks, each with a buffer. Rank 0 has the plans in one order, and rank 1 in the other.
fn plans_in_opposite_orders(comm: &Communicator) -> Result<Vec<(Standard, Buffer<i32>)>> {
    let mut plans = Vec::new();
    for value in [1, 10] {
        plans.push((standard(comm, &comm.world()?)?, comm.buffer_from(&[value])?));
    }
    plans.rotate_left(comm.rank());
    Ok(plans)
}

const OPPOSITE_ORDERS: [&str; 3] = ["different orders", "call 1 of plan 1", "call 1 of plan 2"];

#[test]
fn different_orders_are_a_mismatch_while_the_host_waits_outside_synchronize() {
    let program = |comm: &Communicator| {
        let plans = plans_in_opposite_orders(comm)?;
        let (plan, sum) = &plans[0];
        plan.all_reduce(comm.stream(), sum, sum, 1, ReduceOp::Sum)?;
        let started = Instant::now();
        sum.to_vec()?; // Like `cudaStreamSynchronize`, it waits with the second call still unmade.
        assert_mismatch(comm.stream().synchronize(), &OPPOSITE_ORDERS);
        assert!(started.elapsed() < comm.timeout() / 2);
        comm.host_barrier()
    };
    run(2, Paths::Direct, program);
    simulate(2, Paths::Proxy, 0..2, program);
}

#[test]
fn with_several_streams_different_orders_are_a_mismatch_in_place_of_the_timeout() {
    let config = Config::default().timeout(Duration::from_secs(4));
    let outcome = gin_rt::run_local(2, &config, |comm| {
        let plans = plans_in_opposite_orders(comm)?;
        let _other_stream = comm.new_stream()?;
        let (plan, sum) = &plans[0];
        plan.all_reduce(comm.stream(), sum, sum, 1, ReduceOp::Sum)?;
        sum.to_vec()?;
        assert_mismatch(comm.stream().synchronize(), &OPPOSITE_ORDERS);
        comm.host_barrier()
    });
    outcome.unwrap();
}

#[test]
fn captured_plans_in_different_orders_are_a_mismatch() {
    for plans_per_graph in [1, 2] {
        let program = |comm: &Communicator| {
            let plans = plans_in_opposite_orders(comm)?;
            let stream = comm.stream();
            let _other_stream = comm.new_stream()?;
            let mut graphs = Vec::new();
            for plans in plans.chunks(plans_per_graph) {
                graphs.push(stream.capture(|| {
                    for (plan, sum) in plans {
                        plan.all_reduce(stream, sum, sum, 1, ReduceOp::Sum)?;
                    }
                    Ok(())
                })?);
            }
            comm.host_barrier()?;
            let started = Instant::now();
            for graph in &graphs {
                stream.replay(graph)?;
            }
            plans[0].1.to_vec()?;
            assert_mismatch(stream.synchronize(), &OPPOSITE_ORDERS);
            assert!(started.elapsed() < comm.timeout() / 2);
            comm.host_barrier()
        };
        run(2, Paths::Direct, program);
        simulate(2, Paths::Proxy, 0..2, program);
    }
}

#[test]
fn graphs_on_different_streams_may_be_replayed_in_any_order_however_late() {
    run(2, Paths::Direct, |comm| {
        let plans = plans_in_opposite_orders(comm)?;
        let streams = [comm.new_stream()?, comm.new_stream()?];
        let mut graphs = Vec::new();
        for (plan, sum) in &plans {
            let stream = comm.stream();
            graphs.push(stream.capture(|| plan.all_reduce(stream, sum, sum, 1, ReduceOp::Sum))?);
        }
        comm.host_barrier()?;
        for (stream, graph) in streams.iter().zip(&graphs) {
            stream.replay(graph)?;
            // Long enough for both ranks to announce their stalls.
            std::thread::sleep(Duration::from_millis(150));
        }
        for stream in &streams {
            stream.synchronize()?;
        }
        assert_eq!(plans[comm.rank()].1.to_vec()?, [2]);
        assert_eq!(plans[1 - comm.rank()].1.to_vec()?, [20]);
        comm.host_barrier()
    });
}

#[test]
fn a_captured_transpose_that_needs_no_peer_is_compared_too() {
    run(2, Paths::Direct, |comm| {
        let options = PencilOptions::new([2, 2, 2], [1, 2]);
        let pencils = Pencils::<u32>::new(comm, &comm.world()?, &options)?;
        let from = comm.window(4)?;
        let to = comm.window(4)?;
        let stream = comm.stream();
        // With one row, X to Y stays within each rank.
        let transposes = [[Transpose::XToY, Transpose::YToZ][comm.rank()], Transpose::YToZ];
        let graph = stream.capture(|| {
            for transpose in transposes {
                pencils.transpose(stream, transpose, &to, &from)?;
            }
            Ok(())
        })?;
        comm.host_barrier()?;
        stream.replay(&graph)?;
        let sides = ["rank 0 called `transpose` X->Y", "rank 1 called `transpose` Y->Z"];
        assert_mismatch(stream.synchronize(), &sides);
        comm.host_barrier()
    });
}

/// A call of one of the plans of [`Program`]. Each has an argument that is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Family {
    Sum,
    OtherSum,
    Halo,
    Transpose,
    Moe,
}

const FAMILIES: [Family; 5] =
    [Family::Sum, Family::OtherSum, Family::Halo, Family::Transpose, Family::Moe];

/// A plan of each family, on four ranks.
struct Program<'a> {
    comm: &'a Communicator,
    sums: [Standard; 2],
    halo: Halo,
    case: Case,
    pencils: Pencils<u32>,
    moe: Moe<Bf16>,
    windows: [Window<u32>; 2],
}

impl<'a> Program<'a> {
    fn new(comm: &'a Communicator, rng: &mut Rng) -> Result<Self> {
        let world = comm.world()?;
        let case = Case { in_place: rng.bool(), ..Case::new([2, 2, 2], [2, 2]) };
        let mode = if rng.bool() { MoeOptions::decode() } else { MoeOptions::prefill() };
        Ok(Self {
            comm,
            sums: [standard(comm, &world)?, standard(comm, &world)?],
            halo: ring(
                comm,
                [1, rng.usize(..2)],
                [Receive::Auto, Receive::Packed][rng.usize(..2)],
            )?,
            pencils: case.plan(comm, &world)?,
            moe: Moe::new(comm, &world, &mode.tokens(1).hidden(1).topk(1).experts(4))?,
            windows: [comm.window(3)?, comm.window(3)?],
            case,
        })
    }

    /// Makes a call on data that only this `step` has, and checks the result unless it fails.
    fn call(&self, step: usize, family: Family, argument: usize) -> Result<()> {
        let comm = self.comm;
        let stream = self.comm.stream();
        let me = self.comm.rank();
        let value = |place: usize| (10 * step + place) as u32;
        let [window, other] = [&self.windows[argument], &self.windows[1 - argument]];
        match family {
            Family::Sum | Family::OtherSum => {
                let sums = comm.buffer_from(&[value(me) as i32; 2])?;
                let plan = &self.sums[usize::from(family == Family::OtherSum)];
                plan.all_reduce(stream, &sums, &sums, 1 + argument, ReduceOp::Sum)?;
                stream.synchronize()?;
                assert_eq!(sums.to_vec()?[argument] as u32, (0..4).map(value).sum::<u32>());
            }
            Family::Halo => {
                window.write(1, &[value(me)])?;
                self.halo.exchange(stream, &[window])?;
                stream.synchronize()?;
                assert_eq!(window.to_vec()?[0], value((me + 3) % 4));
            }
            Family::Transpose => {
                let pencil = |axis| {
                    Vec::from_iter(self.case.points(axis, me).into_iter().flatten().map(value))
                };
                window.write(0, &pencil(argument))?;
                self.pencils.transpose(stream, Transpose::ALL[argument], other, window)?;
                stream.synchronize()?;
                assert_eq!(other.to_vec()?[..2], pencil(argument + 1));
            }
            Family::Moe => {
                let token = |rank| Bf16::from_f32(value(rank) as f32);
                let tokens = comm.buffer_from(&[token(me)])?;
                let ids = comm.buffer_from(&[(me as i32 + 1) % 4])?;
                let dispatched = self.moe.dispatch(stream, &tokens, &ids, 1)?;
                stream.synchronize()?;
                assert_eq!(self.moe.received().to_vec()?[0], token((me + 3) % 4));
                if argument == 1 {
                    let weights = comm.buffer_from(&[1.0])?;
                    let sums = comm.buffer(1)?;
                    self.moe.combine(stream, self.moe.received(), &weights, &dispatched, &sums)?;
                    stream.synchronize()?;
                    assert_eq!(sums.to_vec()?, [token(me)]);
                }
            }
        }
        Ok(())
    }
}

/// One rank changes an argument, or swaps two calls of different plans. Every call then gives the
/// right answer or a mismatch, and a changed argument gives every rank one in the end.
fn run_perturbed(comm: &Communicator, seed: u64) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let program = Program::new(comm, &mut rng)?;
    let mut steps =
        Vec::from_iter((0..4).map(|step| (step, FAMILIES[rng.usize(..5)], rng.usize(..2))));
    // Each plan is used again, and in the end all ranks need each other.
    steps.extend((4..).zip(FAMILIES.into_iter().rev()).map(|(step, family)| (step, family, 1)));
    let odd_rank = rng.usize(..4);
    let odd_step = rng.usize(..4);
    let swaps = rng.bool() && steps[odd_step].1 != steps[odd_step + 1].1;
    if comm.rank() == odd_rank && swaps {
        steps.swap(odd_step, odd_step + 1);
    } else if comm.rank() == odd_rank {
        steps[odd_step].2 ^= 1;
    }
    let outcome =
        steps.iter().try_for_each(|&(step, family, argument)| program.call(step, family, argument));
    // Plans that need different peers can be swapped with no harm.
    if !(swaps && outcome.is_ok()) {
        assert_mismatch(outcome, &[&format!("rank {odd_rank} called")]);
    }
    comm.host_barrier()
}

fn perturb_in_the_simulator(seeds: Range<u64>) {
    for seed in seeds {
        simulate(4, Paths::of_seed(seed), seed..seed + 1, |comm| run_perturbed(comm, seed));
    }
}

#[test]
fn with_one_call_of_one_rank_perturbed_every_plan_is_right_or_fails() {
    perturb_in_the_simulator(0..12);
    for seed in 12..18 {
        run(4, Paths::of_seed(seed), |comm| run_perturbed(comm, seed));
    }
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn perturbed_programs_are_right_or_fail_under_200_seeds() {
    perturb_in_the_simulator(18..218);
}
