//! Halo exchange.

use crate::halo_cases::{Boxes, Style, check_random_grid, check_random_mesh};
use crate::rounds::{assert_fails, in_two_processes, unmapped_window};
use crate::support::{Paths, run, simulate, simulate_on_a_busy_gpu, simulation};
use gin_rt::collectives::{Domain, Halo, HaloOptions, Receive};
use gin_rt::sim::Moment;
use gin_rt::{Communicator, ErrorKind, Result, Transport};
use std::ops::Range;

#[test]
fn small_two_periodic_ranks_get_each_others_ends_and_then_new_values() {
    for paths in [Paths::Direct, Paths::Proxy] {
        let rows = run(2, paths, |comm| {
            let domain = Domain::split([8], [2], comm.rank())?.halo(1).periodic([true]);
            let options = HaloOptions::default().field::<u32>().receive(Receive::InPlace);
            let mut halo = Halo::structured(comm, &comm.world()?, &domain, &options)?;
            let field = comm.window::<u32>(domain.len())?;
            let stream = comm.stream();
            let mut rows = Vec::new();
            for base in [0, 100] {
                field.write(1, &[0, 1, 2, 3].map(|x| base + x + 4 * comm.rank() as u32))?;
                halo.start(stream, &[&field])?.wait(stream)?;
                stream.synchronize()?;
                rows.push(field.to_vec()?);
            }
            comm.host_barrier().map(|()| rows)
        });
        assert_eq!(rows[0], [[7, 0, 1, 2, 3, 4], [107, 100, 101, 102, 103, 104]]);
        assert_eq!(rows[1], [[3, 4, 5, 6, 7, 0], [103, 104, 105, 106, 107, 100]]);
    }
}

#[test]
fn small_fields_of_three_types_may_change_between_start_and_wait() {
    run(4, Paths::Nodes(2), |comm| {
        let domain = Domain::split([4, 4], [2, 2], comm.rank())?.halo(1).periodic([true; 2]);
        let options = HaloOptions::default().field::<f64>().field::<u8>().field_of::<i16>(3);
        let mut halo = Halo::structured(comm, &comm.world()?, &domain, &options)?;
        let heat = comm.window::<f64>(16)?;
        let mask = comm.window::<u8>(16)?;
        let wind = comm.window::<i16>(48)?;
        let zeros = comm.window::<f64>(2)?;
        let stream = comm.stream();
        let me = comm.rank();
        heat.write(0, &[me as f64 + 0.5; 16])?;
        mask.write(0, &[me as u8; 16])?;
        wind.write(0, [[-1, me as i16, 1]; 16].as_flattened())?;

        let pending = halo.start(stream, &[&heat, &mask, &wind])?;
        stream.put(me, &heat, 5, &zeros, ..)?;
        drop(pending);
        stream.synchronize()?;

        let [x, y, xy] = [me ^ 2, me ^ 1, me ^ 3];
        let owners = [xy, y, y, xy, x, me, me, x, x, me, me, x, xy, y, y, xy];
        let mut expected = owners.map(|owner| owner as f64 + 0.5);
        expected[5..7].fill(0.0);
        assert_eq!(heat.to_vec()?, expected);
        assert_eq!(mask.to_vec()?, owners.map(|owner| owner as u8));
        assert_eq!(wind.to_vec()?, owners.map(|owner| [-1, owner as i16, 1]).as_flattened());
        comm.host_barrier()
    });
}

/// A check of a random case, from its seed and its scale.
type Case = fn(&Communicator, u64, usize) -> Result<()>;

fn on_1_to_9_ranks(case: Case, seeds: Range<u64>, scale: usize) {
    for seed in seeds {
        println!("seed {seed}");
        run(1 + seed as usize % 9, Paths::of_seed(seed), |comm| case(comm, seed, scale));
    }
}

fn in_the_simulator(case: Case, seeds: Range<u64>, scale: usize) {
    for seed in seeds {
        simulate(2 + seed as usize % 5, Paths::of_seed(seed), seed..seed + 1, |comm| {
            case(comm, seed, scale)
        });
    }
}

#[test]
fn small_random_grids_and_meshes_match_the_reference() {
    on_1_to_9_ranks(check_random_grid, 1..4, 200);
    on_1_to_9_ranks(check_random_mesh, 1..3, 20);
}

#[test]
fn random_grids_match_the_reference() {
    on_1_to_9_ranks(check_random_grid, 4..10, 3000);
}

#[test]
fn random_meshes_match_the_reference() {
    on_1_to_9_ranks(check_random_mesh, 8..12, 500);
}

#[test]
fn a_few_cases_are_clean_in_the_simulator() {
    in_the_simulator(check_random_grid, 0..4, 64);
    in_the_simulator(check_random_mesh, 1..3, 8);
}

#[test]
fn an_exchange_finishes_with_one_block_resident_at_a_time() {
    for (seed, paths) in (0..).zip([Paths::Direct, Paths::Proxy]) {
        simulate_on_a_busy_gpu(2, paths, seed, |comm| {
            let style = Style { rounds: 2, ..Style::of(&[8, 1]) };
            Boxes::even([4, 3], [2, 1], 1).check(comm, &comm.world()?, &style).map(drop)
        });
    }
}

#[test]
fn halos_that_are_cut_into_many_jobs_or_have_long_odd_rows_match_the_reference() {
    for paths in [Paths::Direct, Paths::Proxy] {
        run(2, paths, |comm| {
            let style = Style { rounds: 2, ..Style::of(&[1, 4, 16]) };
            Boxes::even([4200, 3], [1, 2], 1).check(comm, &comm.world()?, &style).map(drop)
        });
    }
}

#[test]
fn two_nodes_of_eight_match_the_reference_in_a_graph() {
    run(16, Paths::Nodes(8), |comm| {
        let style = Style { rounds: 1, replays: Some(3), ..Style::of(&[8, 1]) };
        let halo = Boxes::even([5, 4, 3], [2, 2, 4], 2).check(comm, &comm.world()?, &style)?;
        assert_eq!(halo.neighbours().len(), 11);
        Ok(())
    });
}

#[test]
fn only_what_is_not_contiguous_is_unpacked() {
    run(2, Paths::Proxy, |comm| {
        if comm.placement().paths[0] == Transport::Direct {
            return Ok(()); // GIN_TRANSPORT has asked for it.
        }
        for (parts, is_contiguous) in [([1, 2], true), ([2, 1], false)] {
            let mut boxes = Boxes::even([6, 5], parts, 2);
            boxes.halo[usize::from(!is_contiguous)] = [0; 2];
            boxes.margins = boxes.halo;
            let halo = boxes.check(comm, &comm.world()?, &Style::of(&[8]))?;
            let [neighbour] = halo.neighbours() else { panic!("{halo:?}") };
            assert_eq!((neighbour.member, neighbour.is_in_place), (1 - comm.rank(), is_contiguous));
            // An outbox, and perhaps an inbox of two halves.
            assert_eq!(
                halo.staging_bytes(),
                neighbour.points * 8 * if is_contiguous { 1 } else { 3 }
            );
        }
        Ok(())
    });
}

#[test]
fn a_direct_peers_unmapped_window_is_filled() {
    in_two_processes("halo::a_direct_peers_unmapped_window_is_filled", |comm| {
        let boxes = Boxes::even([3, 2], [2, 1], 1);
        let style = Style::of(&[4]);
        let domain = boxes.domain(comm.rank());
        let points = boxes.points(comm.rank());
        let mut halo = Halo::structured(comm, &comm.world()?, &domain, &style.options())?;
        style.check_in(comm, &mut halo, &points, &[unmapped_window(comm, 4 * domain.len())?])
    });
}

#[test]
fn a_bad_plan_fails_on_every_rank_with_its_cause() {
    use ErrorKind::{InvalidInput, Mismatch};
    run(2, Paths::Direct, |comm| {
        let world = comm.world()?;
        let me = comm.rank();
        let options = HaloOptions::default().field::<f32>();
        let good = Domain::split([4, 4], [2, 1], me)?.halo(1);
        // Only rank 1's is bad.
        let domains = [
            (Domain::new([4, 4], [1, 0], [3, 4]), InvalidInput, "overlap"),
            (Domain::new([4, 4], [usize::MAX, 0], [3, 4]), InvalidInput, "is not inside its grid"),
            (good.order([1, 1]), InvalidInput, "does not name each dimension once"),
            (good.margins([[1, 0]; 2]), InvalidInput, "does not fit in margins"),
            (good.halo(usize::MAX), InvalidInput, "limit of 1 TiB"),
            (good.periodic([true; 2]), Mismatch, "the same options"),
        ];
        for (bad, kind, words) in domains {
            assert_fails(Halo::structured(comm, &world, &[good, bad][me], &options), kind, words);
        }
        let plan = |domain: Domain<2>, options| Halo::structured(comm, &world, &domain, &options);
        assert_fails(
            plan(good, options.clone().receive(Receive::InPlace)),
            InvalidInput,
            "not contiguous",
        );
        assert_fails(plan(good, options.clone().sms(me)), InvalidInput, "at least one SM");
        assert_fails(
            plan(good.halo(999).periodic([true; 2]), options.clone()),
            InvalidInput,
            "wraps round",
        );
        assert_fails(Domain::split([4, 4], [2, 0], 0), InvalidInput, "cannot be cut");
        assert_fails(Domain::split([4, 4], [2, 1], 2), InvalidInput, "none for member 2");

        let in_place = options.clone().receive(Receive::InPlace);
        let meshes: [(&[u64], &[usize], _); 7] = [
            (&[3, 1], &vec![1; 1_900_001], "more than the limit of 1900000"),
            (&[3, 1], &[2], "names point 2, but there are 2"),
            (&[3, 1], &[1, 1], "names point 1 twice"),
            (&[3, 3], &[], "both have the id 3"),
            (&[3, 9], &[1], "no member owns the id 9"),
            (&[3, 1, 1], &[2], "ranks 0 and 1 both own the id 1"),
            (&[1, 3, 2], &[0, 2], "rank 1 gets from rank 0 is not contiguous"),
        ];
        for (ids, halo, words) in meshes {
            let (ids, halo) = if me == 0 { (&[1, 2][..], &[][..]) } else { (ids, halo) };
            assert_fails(
                Halo::unstructured(comm, &world, ids, halo, &in_place),
                InvalidInput,
                words,
            );
        }
        Ok(())
    });
}

#[test]
fn bad_fields_are_refused_on_every_rank_and_the_plan_still_works() {
    run(2, Paths::Direct, |comm| {
        let boxes = Boxes::even([4], [2], 1);
        let style = Style::of(&[1, 1]);
        let mut halo =
            Halo::structured(comm, &comm.world()?, &boxes.domain(comm.rank()), &style.options())?;
        let good = comm.window::<u8>(6)?;
        let short = comm.window::<u8>(6 - comm.rank())?;
        let wide = comm.window::<u32>(6)?;
        let calls: [(&[&dyn gin_rt::AnyWindow], _); 4] = [
            (&[&good], "has 2 fields, but 1 were given"),
            (&[&good, &wide], "field 1 has elements of 4 bytes"),
            (&[&good, &good], "are the same window"),
            (&[&good, &short], "field 1 has 5 elements on rank 1, but needs 6"),
        ];
        for (fields, words) in calls {
            assert_fails(halo.exchange(comm.stream(), fields), ErrorKind::InvalidInput, words);
        }
        style.check(comm, &mut halo, &boxes.points(comm.rank()))
    });
}

#[test]
fn a_start_with_no_wait_is_reported_by_the_next() {
    run(1, Paths::Direct, |comm| {
        let domain = Domain::new([2], [0], [2]).halo(1).periodic([true]);
        let stream = comm.stream();
        let mut halo =
            Halo::structured(comm, &comm.world()?, &domain, &HaloOptions::default().field::<u8>())?;
        let field = comm.window::<u8>(4)?;
        std::mem::forget(halo.start(stream, &[&field])?);
        halo.exchange(stream, &[&field])?;
        assert_fails(stream.synchronize(), ErrorKind::Kernel, "has not been waited for");
        Ok(())
    });
}

#[test]
fn a_rank_that_dies_is_blamed_and_nobody_hangs() {
    let failures = std::cell::Cell::new(0);
    let job = simulation(3, Paths::Nodes(2), 0..3).kill_rank(2, Moment::Random).run(|comm| {
        let exchange = || {
            let domain = Boxes::even([2, 2], [3, 1], 1).domain(comm.rank());
            let halo = Halo::structured(comm, &comm.world()?, &domain, &Style::of(&[1]).options())?;
            let field = comm.window::<u8>(domain.len())?;
            for _ in 0..8 {
                halo.exchange(comm.stream(), &[&field])?;
            }
            comm.stream().synchronize().and_then(|()| comm.host_barrier())
        };
        if let Err(error) = exchange() {
            assert_eq!(error.culprit(), Some(2), "{error}");
            failures.set(failures.get() + usize::from(error.kind() == ErrorKind::Kernel));
        }
        Ok(())
    });
    job.unwrap();
    assert_ne!(failures.get(), 0, "no seed killed it during an exchange");
}

#[test]
fn with_no_points_or_no_bytes_nothing_is_exchanged() {
    run(3, Paths::Nodes(2), |comm| {
        let world = comm.world()?;
        Boxes::even([0, 2], [3, 1], 1).check(comm, &world, &Style::of(&[4]))?;
        Boxes::even([2], [3], 0).check(comm, &world, &Style::of(&[4]))?;
        Boxes::even([2], [3], 1).check(comm, &world, &Style::of(&[0, 4]))?;
        let halo = Boxes::even([2], [3], 1).check(comm, &world, &Style::of(&[]))?;
        assert_eq!(halo.staging_bytes(), 0);
        Ok(())
    });
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn many_random_cases_match_the_reference() {
    on_1_to_9_ranks(check_random_grid, 100..280, 8000);
    on_1_to_9_ranks(check_random_mesh, 100..172, 1500);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn two_hundred_seeds_are_clean_in_the_simulator() {
    in_the_simulator(check_random_grid, 0..200, 100);
    in_the_simulator(check_random_mesh, 0..200, 10);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn sixty_four_ranks_are_clean_in_the_simulator() {
    simulate(64, Paths::Nodes(8), 0..1, |comm| {
        Boxes::even([2; 3], [4; 3], 1).check(comm, &comm.world()?, &Style::of(&[8, 1]))?;
        check_random_mesh(comm, 0, 12)
    });
}
