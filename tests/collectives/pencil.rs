//! Pencil transposes.

use crate::pencil_cases::{AXES, Case, check_random};
use crate::rounds::{assert_fails, in_two_processes, unmapped_window};
use crate::support::{Paths, run, simulate, simulate_on_a_busy_gpu};
use gin_rt::collectives::{Axis, Halo, HaloOptions, PencilOptions, Pencils, Transpose};
use gin_rt::{ErrorKind, Result};
use std::ops::Range;
use std::time::Duration;

fn on_1_to_9_ranks(seeds: Range<u64>, longest: usize) {
    for seed in seeds {
        println!("seed {seed}");
        run(1 + seed as usize % 9, Paths::of_seed(seed), |comm| check_random(comm, seed, longest));
    }
}

fn in_the_simulator(seeds: Range<u64>) {
    for seed in seeds {
        let ranks = 2 + (seed / 4) as usize % 5;
        simulate(ranks, Paths::of_seed(seed), seed..seed + 1, |comm| check_random(comm, seed, 7));
    }
}

#[test]
fn small_ten_by_seven_by_five_on_two_by_three_goes_round_and_is_restored() {
    run(6, Paths::Nodes(2), |comm| {
        let pencils =
            Pencils::<u32>::new(comm, &comm.world()?, &PencilOptions::new([10, 7, 5], [2, 3]))?;
        if comm.rank() == 5 {
            let boxes =
                AXES.map(|axis| (pencils.pencil(axis).extent(), pencils.pencil(axis).origin()));
            assert_eq!(
                boxes,
                [([10, 3, 1], [0, 4, 4]), ([5, 7, 1], [5, 0, 4]), ([5, 2, 5], [5, 5, 0])]
            );
        }
        let case = Case::new([10, 7, 5], [2, 3]);
        let ids = |axis| {
            Vec::from_iter(case.points(axis, comm.rank()).iter().map(|id| id.unwrap() as u32))
        };
        let axes = [0, 1, 2, 1, 0];
        let windows =
            axes.iter().map(|&axis| comm.window(ids(axis).len())).collect::<Result<Vec<_>>>()?;
        windows[0].write(0, &ids(0))?;
        for (transpose, pair) in Transpose::ALL.into_iter().zip(windows.windows(2)) {
            pencils.transpose(comm.stream(), transpose, &pair[1], &pair[0])?;
        }
        comm.stream().synchronize()?;
        for (window, axis) in windows.iter().zip(axes) {
            assert_eq!(window.to_vec()?, ids(axis));
        }
        comm.host_barrier()
    });
}

#[test]
fn small_a_step_with_no_peers_is_skipped_and_the_report_is_right() {
    for (paths, in_place) in
        [(Paths::Proxy, false), (Paths::Direct, false), (Paths::Nodes(2), true)]
    {
        run(3, paths, |comm| {
            // With one row, X and Y pencils are the same box. Rank 2's are empty.
            let case =
                Case { in_place, report: true, replays: Some(3), ..Case::new([4, 6, 2], [1, 3]) };
            let pencils = case.check::<u64>(comm, &comm.world()?)?;
            let report = pencils.report()?;
            let sent = [[0, 16, 8, 0], [0, 16, 8, 0], [0, 0, 16, 0]][comm.rank()];
            for (operation, points) in Transpose::ALL.into_iter().zip(sent) {
                let times = report.times(operation);
                let has_peers = matches!(operation, Transpose::YToZ | Transpose::ZToY);
                assert_eq!(
                    (times.operation, times.samples, times.bytes),
                    (operation, 3, points * 8)
                );
                assert_eq!(times.exchange > Duration::ZERO, has_peers, "{report}");
                assert!(
                    times.total > Duration::ZERO && times.total == times.exchange + times.local
                );
                let bytes = times.gb_per_s() * times.exchange.as_nanos() as f64;
                assert_eq!(bytes.round() as usize, times.bytes);
            }
            let table = report.to_string();
            let csv = report.to_csv();
            let cells: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
            assert!(
                table.lines().map(|line| Vec::from_iter(line.split_whitespace())).eq(cells.clone())
            );
            assert!(
                csv.starts_with("operation,samples,total_us,exchange_us,local_us,bytes,gb_per_s\n")
            );
            let total = cells[1][2];
            assert_eq!(
                (cells.len(), &cells[1][..]),
                (5, &["X->Y", "3", total, "0.000", total, "0", "0.000"][..])
            );

            pencils.reset_report()?;
            assert!(pencils.report()?.to_csv().contains("\nY->Z,0,0.000,0.000,0.000,"));
            Ok(())
        });
    }
}

#[test]
fn small_random_pencils_match_the_reference() {
    on_1_to_9_ranks(1..4, 8);
}

#[test]
fn random_pencils_match_the_reference() {
    on_1_to_9_ranks(4..10, 20);
}

#[test]
fn a_few_cases_are_clean_in_the_simulator() {
    in_the_simulator(8..12);
}

#[test]
fn transposes_finish_with_one_block_resident_at_a_time() {
    for (seed, in_place) in (0..).zip([false, true]) {
        simulate_on_a_busy_gpu(3, Paths::Nodes(2), seed, |comm| {
            let case = Case { in_place, report: in_place, ..Case::new([6, 5, 3], [3, 1]) };
            case.axis_contiguous().check::<u64>(comm, &comm.world()?).map(drop)
        });
    }
}

#[test]
fn many_tiles_with_ragged_edges_are_transposed_in_stages() {
    let case = Case { sms: 1, ..Case::new([70, 45, 3], [3, 1]).axis_contiguous() };
    for paths in [Paths::Direct, Paths::Proxy] {
        run(3, paths, |comm| {
            case.check::<u32>(comm, &comm.world()?)?;
            case.check::<[u64; 2]>(comm, &comm.world()?).map(drop)
        });
    }
}

#[test]
fn two_nodes_of_eight_match_the_reference_in_a_graph() {
    run(16, Paths::Nodes(8), |comm| {
        let case = Case { replays: Some(2), ..Case::new([13, 10, 9], [4, 4]).axis_contiguous() };
        case.check::<u64>(comm, &comm.world()?).map(drop)
    });
}

#[test]
fn a_direct_peers_unmapped_window_is_filled() {
    in_two_processes("pencil::a_direct_peers_unmapped_window_is_filled", |comm| {
        let case = Case::new([5, 4, 2], [2, 1]).axis_contiguous();
        let world = comm.world()?;
        let pencils = case.plan::<u32>(comm, &world)?;
        let window = || unmapped_window(comm, pencils.max_len());
        case.check_in(comm, &world, &pencils, &[window()?, window()?])
    });
}

#[test]
fn a_pencil_with_margins_takes_a_halo() {
    run(2, Paths::Direct, |comm| {
        let options =
            PencilOptions::new([4, 2, 1], [2, 1]).axis_contiguous().margins(Axis::Y, [1, 0, 0]);
        let world = comm.world()?;
        let stream = comm.stream();
        let pencils = Pencils::<u32>::new(comm, &world, &options)?;
        let domain =
            pencils.pencil(Axis::Y).halo_widths([[1, 1], [0, 0], [0, 0]]).periodic([true; 3]);
        let halo = Halo::structured(comm, &world, &domain, &HaloOptions::default().field::<u32>())?;
        let x = comm.window::<u32>(4)?;
        let y = comm.window::<u32>(domain.len())?;
        x.write(0, &[[1, 2, 3, 4], [11, 12, 13, 14]][comm.rank()])?;
        pencils.transpose(stream, Transpose::XToY, &y, &x)?;
        halo.exchange(stream, &[&y])?;
        stream.synchronize()?;
        assert_eq!(
            y.to_vec()?,
            [[4, 14, 1, 11, 2, 12, 3, 13], [2, 12, 3, 13, 4, 14, 1, 11]][comm.rank()]
        );
        comm.host_barrier()
    });
}

#[test]
fn bad_plans_and_calls_fail_on_every_rank_with_their_cause() {
    use ErrorKind::{InvalidInput, Mismatch};
    run(2, Paths::Direct, |comm| {
        let world = comm.world()?;
        let good = PencilOptions::new([4; 3], [2, 1]);
        let plans = [
            (PencilOptions::new([4; 3], [2, 0]), InvalidInput, "2 by 0 does not suit a team of 2"),
            (PencilOptions::new([1 << 30; 3], [2, 1]), InvalidInput, "limit of 1 TiB"),
            (PencilOptions::new([0, usize::MAX, 1], [2, 1]), InvalidInput, "2^40 points"),
            (good.order(Axis::Z, [0, 1, 3]), InvalidInput, "does not name each dimension once"),
            (good.in_place(comm.rank() == 0), Mismatch, "the same options"),
        ];
        for (options, kind, words) in plans {
            assert_fails(Pencils::<u32>::new(comm, &world, &options), kind, words);
        }
        let pencils = Pencils::<u32>::new(comm, &world, &good)?;
        let whole = comm.window(32)?;
        let short = comm.window(32 - comm.rank())?;
        let call = |to, from| pencils.transpose(comm.stream(), Transpose::XToY, to, from);
        assert_fails(
            call(&short, &whole),
            InvalidInput,
            "output of X->Y has 31 elements on rank 1",
        );
        assert_fails(call(&whole, &whole), InvalidInput, "needs `in_place`");
        assert_fails(pencils.report(), InvalidInput, "without `report`");
        Ok(())
    });
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn many_random_cases_match_the_reference() {
    on_1_to_9_ranks(100..280, 40);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn two_hundred_seeds_are_clean_in_the_simulator() {
    in_the_simulator(0..200);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn sixty_four_ranks_are_clean_in_the_simulator() {
    simulate(64, Paths::Nodes(8), 0..1, |comm| {
        let case = Case { report: true, ..Case::new([9, 10, 8], [8, 8]).axis_contiguous() };
        case.check::<u64>(comm, &comm.world()?).map(drop)
    });
}
