//! Bad arguments, bad counts on the device, and special numbers.

use super::trial::Trial;
use crate::rounds::{assert_fails, assert_mismatch};
use crate::support::{Paths, run, simulate, simulation};
use gin_rt::collectives::{Operand, ReduceOp, Standard, StandardOptions};
use gin_rt::sim::Moment;
use gin_rt::{Communicator, ErrorKind, Result};

fn plan(comm: &Communicator) -> Result<Standard> {
    Standard::new(comm, &comm.world()?, &Trial::cramped())
}

/// Three calls, so that both sets of mailboxes are used again.
fn assert_still_works(comm: &Communicator, plan: &Standard) -> Result<()> {
    let values = comm.buffer_from(&[1; 25])?;
    for _ in 0..3 {
        plan.all_reduce(comm.stream(), &values, &values, 25, ReduceOp::Sum)?;
    }
    comm.stream().synchronize()?;
    assert_eq!(values.to_vec()?, [(comm.world_size() as i32).pow(3); 25]);
    comm.host_barrier()
}

#[test]
fn bad_arguments_are_refused_at_once() {
    run(2, Paths::Direct, |comm| {
        let plan = plan(comm)?;
        let stream = comm.stream();
        let long = comm.buffer::<f32>(8)?;
        let short = comm.buffer::<f32>(4)?;
        let [counts, others, few] = [comm.buffer(2)?, comm.buffer(2)?, comm.buffer(1)?];
        let sum = ReduceOp::Sum;
        for (outcome, words) in [
            (
                plan.all_to_all(stream, &long, &short, 4),
                "source of `all_to_all` needs 8 elements, but has 4",
            ),
            (plan.all_gather(stream, &short, &long, 3), "destination of `all_gather` needs 6"),
            (plan.all_gather(stream, &short, &short, 4), "needs 8"),
            (
                plan.reduce_scatter(stream, &short, &long, usize::MAX, sum),
                "needs 36893488147419103230",
            ),
            (
                plan.all_reduce(stream, &short, &long, 4, ReduceOp::PreMulSum(1e39)),
                "PreMulSum(1e39) is not a finite f32",
            ),
            (plan.all_reduce(stream, &short, &long, 5, sum), "destination of `all_reduce` needs 5"),
            (plan.all_reduce(stream, &short.at(1), &long, 4, sum), "needs 4 elements, but has 3"),
            (plan.broadcast(stream, &short.at(5), 0, 0), "starts at byte 20 of only 16"),
            (plan.all_reduce(stream, &long.at(1), &long, 2, sum), "do not start together"),
            (
                plan.all_gather(stream, &long, &long.at(4 - 4 * comm.rank()), 4),
                "the shorter is not piece",
            ),
            (plan.gather(stream, &short, &long, 4, comm.rank()), "destination of `gather` needs 8"),
            (plan.reduce(stream, &long, &long, 1, sum, 2), "root of a reduce is member 2"),
            (plan.all_to_all_uneven(stream, &long, &[1], &short, &[1, 1]), "has 1 counts"),
            (
                plan.all_to_all_uneven(stream, &long, &[1, 1], &short, &[usize::MAX, 2]),
                "`from` of `all_to_all_uneven` needs 18446744073709551617",
            ),
            (plan.all_to_all_uneven(stream, &long, &[1, 1], &long.at(1), &[1, 1]), "overlap"),
            (plan.broadcast(stream, &long, 0, 2), "member 2, but the team has 2"),
            (
                plan.all_to_all_v(stream, &long, &counts, &short, &few),
                "`from_counts` of `all_to_all_v` needs 2",
            ),
            (plan.all_to_all_v(stream, &long, &counts, &long, &others), "`to` and `from` overlap"),
            (
                plan.all_to_all_v(stream, &long, &counts, &short, &counts),
                "`to_counts` and `from_counts` overlap",
            ),
        ] {
            assert_fails(outcome, ErrorKind::InvalidInput, words);
        }
        assert_still_works(comm, &plan)
    });
}

#[test]
fn bad_options_fail_on_every_rank() {
    run(2, Paths::Direct, |comm| {
        let world = comm.world()?;
        let usual = StandardOptions::default;
        let new = |options| Standard::new(comm, &world, &options);
        assert_fails(new(usual().sms(0)), ErrorKind::InvalidInput, "at least one SM");
        assert_fails(new(usual().scratch_bytes(2047)), ErrorKind::InvalidInput, "needs 2048");
        let too_much = usual().sms(1).scratch_bytes(usize::MAX);
        assert_fails(new(too_much), ErrorKind::InvalidInput, "limit");
        assert_fails(
            new(usual().scratch_bytes(4096 << comm.rank())),
            ErrorKind::Mismatch,
            "same options",
        );
        new(usual().sms(1 + comm.rank()))?;
        let extreme = usual().sms(usize::MAX).scratch_bytes(2048).low_latency_limit(usize::MAX);
        assert_still_works(comm, &new(extreme)?)
    });
}

/// Every rank sends 50 elements to each, but rank 1 gives `counts` and has `room`.
fn exchange(
    comm: &Communicator,
    plan: &Standard,
    counts: [u64; 3],
    room: usize,
) -> Result<(Result<()>, Vec<i32>, Vec<u64>)> {
    let (counts, room) = if comm.rank() == 1 { (counts, room) } else { ([50; 3], 150) };
    let to = comm.buffer_from(&vec![-1; room])?;
    let to_counts = comm.buffer_from(&[7; 3])?;
    let from = comm.buffer_from(&[comm.rank() as i32; 150])?;
    let from_counts = comm.buffer_from(&counts)?;
    plan.all_to_all_v(comm.stream(), &to, &to_counts, &from, &from_counts)?;
    Ok((comm.stream().synchronize(), to.to_vec()?, to_counts.to_vec()?))
}

/// Pieces of up to `packet_limit` bytes go by packets on the direct path.
fn bad_counts(comm: &Communicator, packet_limit: usize) -> Result<()> {
    let plan =
        Standard::new(comm, &comm.world()?, &Trial::cramped().low_latency_limit(packet_limit))?;
    for counts in [[50, 51, 50], [1, u64::MAX, 1]] {
        let (outcome, to, to_counts) = exchange(comm, &plan, counts, 150)?;
        let words =
            if comm.rank() == 1 { "its source has 150 elements" } else { "on rank 1 add up" };
        assert_fails(outcome, ErrorKind::Kernel, words);
        assert_eq!((to, to_counts), (vec![-1; 150], vec![7; 3]));
    }
    let (outcome, to, to_counts) = exchange(comm, &plan, [50; 3], 149)?;
    assert_eq!(to_counts, [50; 3]);
    if comm.rank() == 1 {
        assert_fails(
            outcome,
            ErrorKind::Kernel,
            "sends 150 elements to this rank, but its destination has 149",
        );
        assert_eq!(to, [-1; 149]);
    } else {
        outcome?;
        assert_eq!(to, [[0; 50], [1; 50], [2; 50]].concat());
    }
    assert_still_works(comm, &plan)
}

#[test]
fn small_bad_counts_are_reported_store_nothing_and_leave_the_plan_usable() {
    for (paths, packet_limit) in [(Paths::Nodes(2), 32), (Paths::Direct, 32), (Paths::Direct, 256)]
    {
        run(3, paths, |comm| bad_counts(comm, packet_limit));
    }
}

#[test]
fn bad_counts_are_clean_in_the_simulator() {
    for paths in [Paths::Nodes(2), Paths::Direct] {
        simulate(3, paths, 0..1, |comm| bad_counts(comm, 256));
    }
}

#[test]
fn host_counts_that_disagree_fail_on_every_member_and_store_nothing() {
    for (paths, packet_limit) in [(Paths::Nodes(2), 32), (Paths::Direct, 32), (Paths::Direct, 256)]
    {
        run(3, paths, |comm| {
            let plan = Standard::new(
                comm,
                &comm.world()?,
                &Trial::cramped().low_latency_limit(packet_limit),
            )?;
            let to = comm.buffer_from(&[-1; 200])?;
            let from = comm.buffer_from(&[1; 150])?;
            // The second has the right total.
            for expected in [[50, 50, 0], [49, 50, 51]] {
                let to_counts = if comm.rank() == 1 { expected } else { [50; 3] };
                plan.all_to_all_uneven(comm.stream(), &to, &to_counts, &from, &[50; 3])?;
                let words = match comm.rank() {
                    1 => format!(
                        "rank 2 sends 50 elements to this rank, which expects {}",
                        expected[2]
                    ),
                    _ => "expects another count than it is sent".into(),
                };
                assert_fails(comm.stream().synchronize(), ErrorKind::Mismatch, &words);
                assert_eq!(to.to_vec()?, [-1; 200]);
            }
            assert_still_works(comm, &plan)
        });
    }
}

#[test]
fn offsets_into_windows_and_factors_must_agree() {
    run(2, Paths::Direct, |comm| {
        let plan = plan(comm)?;
        let values = comm.window::<f32>(200)?;
        let part = values.at(4 + 4 * comm.rank());
        plan.all_reduce(comm.stream(), &part, &part, 160, ReduceOp::Sum)?;
        assert_mismatch(comm.stream().synchronize(), &["at byte 16", "at byte 32"]);
        comm.host_barrier()
    });
    run(2, Paths::Direct, |comm| {
        let plan = plan(comm)?;
        let values = comm.buffer::<f32>(1)?;
        plan.all_reduce(
            comm.stream(),
            &values,
            &values,
            1,
            ReduceOp::PreMulSum(comm.rank() as f64),
        )?;
        assert_mismatch(comm.stream().synchronize(), &["PreMulSum(0.0)", "PreMulSum(1.0)"]);
        comm.host_barrier()
    });
}

#[test]
fn a_nan_wins_a_minimum_and_a_maximum() {
    run(3, Paths::Direct, |comm| {
        let plan = plan(comm)?;
        let mut values = [comm.rank() as f32; 4];
        values[comm.rank()] = f32::NAN;
        let to = comm.buffer(4)?;
        let from = comm.buffer_from(&values)?;
        for (op, last) in [(ReduceOp::Min, 0.0), (ReduceOp::Max, 2.0)] {
            plan.all_reduce(comm.stream(), &to, &from, 4, op)?;
            comm.stream().synchronize()?;
            let got = to.to_vec()?;
            assert!(got[..3].iter().all(|it| it.is_nan()) && got[3] == last, "{op:?}: {got:?}");
        }
        comm.host_barrier()
    });
}

#[test]
fn a_member_that_dies_in_a_call_is_blamed() {
    let blamed_in_calls = std::cell::Cell::new(0);
    let dying = simulation(3, Paths::Nodes(2), 0..8).kill_rank(1, Moment::Random);
    let outcome = dying.run(|comm| {
        let (Ok(plan), values) = (plan(comm), comm.buffer::<f32>(100)?) else { return Ok(()) };
        for count in [1, 100].repeat(5) {
            plan.all_reduce(comm.stream(), &values, &values, count, ReduceOp::Sum)?;
        }
        if let Err(error) = comm.stream().synchronize() {
            assert_eq!(error.culprit(), Some(1), "{error}");
            blamed_in_calls.set(blamed_in_calls.get() + 1);
        }
        // It fails if the rank has died.
        _ = comm.host_barrier();
        Ok(())
    });
    assert!(outcome.is_ok() && blamed_in_calls.get() > 0, "{outcome:?}");
}
