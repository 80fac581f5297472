//! Each promise of the ordering contract, at its edge: what it covers is not reported, and the nearest
//! thing that it does not cover is.

use gin_device::prelude::*;
use gin_rt::sim::FindingKind::{self, *};
use gin_rt::sim::Simulation;
use gin_rt::{Communicator, Grid, Result, simulate};

const DONE: Signal = Signal::new(0);

/// The kind of bug that 20 seeds find, if they find one.
fn finding_kind(ranks: usize, body: impl Fn(&Communicator) -> Result<()>) -> Option<FindingKind> {
    let found = Simulation::new(ranks).seeds(0..20).run(body).err();
    found.inspect(|finding| println!("{finding}")).map(|finding| finding.kind)
}

/// Runs `K` on three ranks with 0, which is right, and with 1, which is wrong.
fn edge<K: gin_device::Kernel<Params = (Window<u32>, Window<u32>, u32)>>(
    grid: Grid,
    kind: FindingKind,
) {
    let findings = [0, 1].map(|is_wrong| {
        finding_kind(3, |comm| comm.run::<K>(grid, (&comm.window(8)?, &comm.window(8)?, is_wrong)))
    });
    assert_eq!(findings, [None, Some(kind)], "{}", K::NAME);
}

/// Makes a test of each case, which is written `name: kind on grid |gin, thread, window, window, wrong| body`.
/// The body is a kernel that is right, unless `wrong` is set. Then it must give a finding of that kind.
macro_rules! edges {
    ($($name:ident: $kind:ident on $grid:tt |$gin:ident, $me:ident, $a:ident, $b:ident, $wrong:ident| $body:block)+) => {$(
        #[test]
        fn $name() {
            #[kernel]
            #[allow(unused_variables)]
            fn $name($gin: Gin, $a: Window<u32>, $b: Window<u32>, wrong: u32) -> Result<(), Fault> {
                let $me = $gin.thread();
                let $wrong = wrong != 0;
                let () = $body;
                Ok(())
            }
            edge::<$name>(Grid::new $grid.shared_bytes(8), $kind);
        }
    )+};
}

edges! {
    senders_that_share_a_window_signal_are_all_needed_to_cover_their_puts: UncoveredRead on (1, 1) |gin, me, a, b, wrong| {
        let rank = gin.rank();
        let words = b.slice(4..)?.cast::<u64>()?;
        if rank == 0 {
            gin.wait_word(me, 1, words, 0, if wrong { 1 } else { 2 })?;
            b.load_vector::<2>(1)?;
        } else {
            gin.put_signal(me, 0, b.chunk(rank, 1)?, a.chunk(0, 1)?, words.signal(0)?)?;
        }
    }

    a_signal_covers_only_its_own_context: UncoveredRead on (1, 1) |gin, me, a, b, wrong| {
        if gin.rank() == 0 {
            gin.context(1)?.put(me, 1, b, a)?;
            gin.context(if wrong { 0 } else { 1 })?.signal(me, 1, DONE)?;
        } else if gin.rank() == 1 {
            gin.wait_next_from(me, 0, DONE)?;
            b.load(7)?;
        }
    }

    only_a_quiet_lets_a_third_ranks_signal_cover_a_put: UncoveredRead on (1, 1) |gin, me, a, b, wrong| {
        if gin.rank() == 0 {
            gin.put(me, 1, b, a)?;
            let pending = if wrong { gin.start_flush(me) } else { gin.start_quiet(me) }?;
            gin.finish_flush(me, pending)?;
            gin.signal(me, 2, DONE)?;
        } else if gin.rank() == 2 {
            gin.wait_next_from(me, 0, DONE)?;
            gin.get(me, 1, a, b)?;
        }
    }

    a_flush_of_one_peer_frees_only_its_sources: SourceOverwritten on (1, 1) |gin, me, a, b, wrong| {
        if gin.rank() == 0 {
            for peer in 1..3 {
                gin.put(me, peer, b.chunk(0, 1)?, a.chunk(peer, 1)?)?;
            }
            gin.flush_peer(me, 1)?;
            a.store(if wrong { 2 } else { 1 }, 0)?;
        }
    }

    a_flush_in_halves_covers_what_came_before_the_first: SourceOverwritten on (1, 1) |gin, me, a, b, wrong| {
        if gin.rank() == 0 {
            gin.put(me, 1, b.chunk(0, 1)?, a.chunk(0, 1)?)?;
            let pending = gin.start_flush(me)?;
            gin.put(me, 1, b.chunk(1, 1)?, a.chunk(1, 1)?)?;
            gin.finish_flush(me, pending)?;
            a.store(wrong.into(), 0)?;
        }
    }

    a_flush_covers_another_threads_put_only_after_a_sync: SourceOverwritten on (1, 2) |gin, me, a, b, wrong| {
        if gin.rank() == 0 && me.index() == 1 {
            gin.put(me, 1, b, a)?;
        }
        if !wrong {
            gin.warp().sync()?;
        }
        if me.index() == 0 {
            gin.flush(me)?;
            a.store(0, 0)?;
        }
    }

    an_answer_frees_the_source_only_if_it_follows_the_data: SourceOverwritten on (1, 1) |gin, me, a, b, wrong| {
        if gin.rank() == 0 {
            gin.put_signal(me, 1, b, a, DONE)?;
            gin.wait_next_from(me, 1, DONE)?;
            a.store(0, 0)?;
        } else if gin.rank() == 1 {
            gin.wait_from(me, 0, DONE, (!wrong).into())?;
            gin.signal(me, 0, DONE)?;
        }
    }

    a_wait_covers_only_the_signals_that_it_needs: UncoveredRead on (1, 1) |gin, me, a, b, wrong| {
        if gin.rank() == 0 {
            for at in 0..2 {
                gin.put_signal(me, 1, b.chunk(at, 1)?, a.chunk(at, 1)?, DONE)?;
            }
        } else if gin.rank() == 1 {
            // Both have long arrived.
            while gin.now_ns() < 20_000_000 {}
            gin.wait_next_from(me, 0, DONE)?;
            b.load(wrong.into())?;
        }
    }

    in_a_sum_a_fast_rank_stands_in_for_a_slow_one: UncoveredRead on (1, 1) |gin, me, a, b, wrong| {
        let rank = gin.rank();
        if rank != 0 {
            for at in 0..2 {
                gin.put_signal(me, 0, b.chunk(2 * rank + at, 1)?, a.chunk(0, 1)?, DONE)?;
            }
        } else {
            gin.wait_total(me, DONE, if wrong { 2 } else { 4 })?;
            b.load(2)?;
            b.load(4)?;
        }
    }

    a_packet_covers_no_put: UncoveredRead on (1, 1) |gin, me, a, b, wrong| {
        let packets = a.cast::<Packet>()?;
        if gin.rank() == 0 {
            gin.put(me, 1, b, b)?;
            if !wrong {
                gin.quiet(me)?;
            }
            gin.put_value(me, 1, packets, 0, Packet::new(0, 1))?;
        } else if gin.rank() == 1 {
            gin.wait_packet(0, packets, 0, 1)?;
            b.load(0)?;
        }
    }

    a_value_that_counts_rounds_covers_each_round_that_ended_in_a_quiet: UncoveredRead on (1, 1) |gin, me, a, b, wrong| {
        for round in 0..4 {
            if gin.rank() == 0 {
                gin.put(me, 1, b.chunk(round, 1)?, b.chunk(round, 1)?)?;
                gin.quiet(me)?;
                gin.put_value(me, 1, a, 0, round as u32 + 1)?;
            } else if gin.rank() == 1 {
                while a.atomic(0, Scope::System)?.load(Ordering::Acquire) <= round as u32 {}
                b.load(round + usize::from(wrong))?;
            }
        }
    }

    a_value_that_was_seen_may_be_cleared: UnorderedWrites on (1, 1) |gin, me, a, b, wrong| {
        let flag = a.atomic(0, Scope::System)?;
        if gin.rank() == 0 {
            gin.put_value(me, 1, a, 0, 1)?;
        } else if gin.rank() == 1 {
            while !wrong && flag.load(Ordering::Relaxed) == 0 {}
            flag.store(0, Ordering::Relaxed);
        }
    }

    a_packet_that_has_arrived_may_still_be_unread: UncoveredRead on (1, 1) |gin, me, a, b, wrong| {
        let packets = a.cast::<Packet>()?;
        for round in 1..3 {
            if gin.rank() == 0 {
                while gin.now_ns() < 2_000_000 * u64::from(round) {} // So that none is lost.
                gin.put_value(me, 1, packets, 0, Packet::new(0, round))?;
            }
            gin.barrier(me, gin.world(), DONE)?;
            if gin.rank() == 1 {
                gin.wait_packet(0, packets, 0, round)?;
            }
            if !wrong {
                gin.sync_team(me, gin.world(), DONE)?;
            }
        }
    }

    a_loop_on_a_plain_load_ends: Deadlock on (1, 1) |gin, me, a, b, wrong| {
        while gin.rank() == 0 && wrong && a.load(0)? == 0 {}
    }

    a_strided_put_leaves_its_gaps_alone: UnorderedWrites on (1, 4) |gin, me, a, b, wrong| {
        let rank = gin.rank();
        let rows = Strided::new(3, 1).destination_stride(2);
        if rank != 0 {
            gin.put_strided(gin.warp(), 0, b.slice(if wrong { 2 * (rank - 1) } else { rank }..)?, a, rows)?;
        }
    }

    a_flag_orders_blocks_only_with_release_and_acquire: ThreadRace on (2, 1) |gin, me, a, b, wrong| {
        let flag = b.atomic(0, Scope::Device)?;
        if me.index() == 0 {
            a.store(0, 1)?;
            flag.store(1, if wrong { Ordering::Relaxed } else { Ordering::Release });
        } else {
            while flag.load(Ordering::Acquire) == 0 {}
            a.load(0)?;
        }
    }

    shared_memory_needs_a_sync_of_the_whole_block: ThreadRace on (2, 33) |gin, me, a, b, wrong| {
        let block = gin.block();
        let shared = block.shared::<u32>();
        if block.member() == 32 {
            shared.store(1, 5)?;
        }
        if wrong { gin.warp().sync() } else { block.sync() }?;
        shared.load(1)?;
    }
}

#[kernel]
fn send_on(gin: Gin, from: Window<u32>, to: Window<u32>, quiet: u32) -> Result<(), Fault> {
    gin.put(gin.thread(), (gin.rank() + 1) % gin.world_size(), to, from)?;
    if quiet != 0 { gin.quiet(gin.thread()) } else { Ok(()) }
}

#[test]
fn a_host_barrier_does_not_deliver_puts() {
    let findings = [1, 0].map(|quiet| {
        finding_kind(2, |comm| {
            let from = comm.window(8)?;
            let to = comm.window(8)?;
            comm.run::<send_on>(Grid::new(1, 1), (&from, &to, quiet))?;
            from.write(0, &[1])?; // The wait for a launch is a flush.
            comm.host_barrier()?;
            to.to_vec().map(drop)
        })
    });
    assert_eq!(findings, [None, Some(UncoveredRead)]);
}

#[test]
fn a_report_names_the_hosts_own_lines() {
    let line = line!();
    let finding = simulate(2, |comm| {
        let from = comm.window::<u32>(8)?;
        let to = comm.window::<u32>(8)?;
        to.write(6, &[1, 2])?;
        comm.stream().put(1 - comm.rank(), &to, 0, &from, ..7)?;
        comm.stream().synchronize()
    });
    let finding = finding.unwrap_err();
    let mut lines =
        Vec::from_iter(finding.parties.iter().map(|party| party.location.unwrap().line() - line));
    lines.sort();
    assert_eq!(
        (finding.kind, lines, finding.memory.clone().unwrap().bytes),
        (UnorderedWrites, vec![4, 5], 24..28)
    );
    assert!(finding.to_string().contains(&format!(
        "window, which was made at {}:{}",
        file!(),
        line + 3
    )));
}

#[test]
fn a_collective_call_that_one_host_skips_is_a_deadlock() {
    for ranks in [3, 20] {
        let skips =
            |comm: &Communicator| if comm.rank() == 1 { Ok(()) } else { comm.host_barrier() };
        let finding = simulate(ranks, skips).unwrap_err();
        let report = finding.to_string();
        assert_eq!(finding.kind, Deadlock);
        assert!(
            report.contains("rank 0's host is waiting in a collective call for rank 1, at"),
            "{report}"
        );
    }
}

#[test]
fn deregistered_memory_has_all_its_puts() {
    let found = finding_kind(2, |comm| {
        let from = comm.window(8)?;
        let memory = comm.buffer::<u32>(8)?;
        // SAFETY: the buffer outlives the window.
        let mut to = unsafe { comm.register(gin_rt::Memory::Device, memory.as_ptr(), 8, ()) }?;
        from.write(0, &[5; 8])?;
        comm.run::<send_on>(Grid::new(1, 1), (&from, &to, 0))?;
        comm.deregister(&mut to)?;
        assert_eq!(memory.to_vec()?, [5; 8]);
        Ok(())
    });
    assert_eq!(found, None);
}

#[kernel]
fn rank_1_skips_its_rows_barrier(gin: Gin) -> Result<(), Fault> {
    if gin.rank() == 1 { Ok(()) } else { gin.barrier(gin.thread(), gin.world().row(2)?, DONE) }
}

#[test]
fn ranks_outside_a_team_are_not_blamed_for_its_barrier() {
    let finding =
        simulate(4, |comm| comm.run::<rank_1_skips_its_rows_barrier>(Grid::new(1, 1), ()));
    let report = finding.unwrap_err().to_string();
    assert!(report.contains("  rank 1 did not come"), "{report}");
}

#[test]
fn a_random_failure_hides_no_race() {
    let simulation = Simulation::new(2).kill_rank(1, gin_rt::sim::Moment::Random);
    for seed in 0..10 {
        let finding = simulation.clone().seeds(seed..seed + 1).run(|comm| {
            let race = || {
                let cells = comm.window(8)?;
                comm.run::<send_on>(Grid::new(1, 1), (&cells, &cells, 0))
            };
            race().or(Ok(()))
        });
        assert!(finding.is_err_and(|finding| finding.memory.is_some()));
    }
}
