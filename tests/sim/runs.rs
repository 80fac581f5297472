//! Seeds, errors and the link model.

use gin_device::prelude::*;
use gin_rt::sim::{FindingKind, LinkModel, Simulation};
use gin_rt::{Backend, Communicator, Config, ErrorKind, Grid, Job, Result, run_local, simulate};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

const SENT: Signal = Signal::new(0);

/// Every thread signals every rank, and notes when it had seen its own number of signals.
#[kernel]
fn note_times(gin: Gin, times: Buffer<u64>) -> Result<(), Fault> {
    let me = gin.thread();
    for peer in gin.ranks() {
        gin.signal(me, peer, SENT)?;
    }
    gin.wait_total(me, SENT, me.index() as u64 + 1)?;
    times.store(me.index(), gin.now_ns())
}

fn times(seed: u64) -> Vec<Vec<u64>> {
    let rank = |comm: &Communicator| {
        let times = comm.buffer(80)?;
        comm.run::<note_times>(Grid::new(2, 40), (&times,))?;
        times.to_vec()
    };
    run_local(3, &Config::default().backend(Backend::Sim).seed(seed), rank).unwrap()
}

#[test]
fn the_same_seed_gives_the_same_run_and_another_gives_another() {
    let runs = Vec::from_iter((0..8).map(times));
    let again = std::thread::spawn(|| Vec::from_iter((0..8).rev().map(times)));
    assert!(again.join().unwrap().iter().rev().eq(&runs));
    assert_eq!(BTreeSet::from_iter(runs).len(), 8);
}

/// Fails only on seeds under which rank 1's host is the first to run.
#[test]
#[ignore = "`gin_seed_replays_a_failure` runs it"]
fn fails_on_some_seeds() {
    let calls = RefCell::new(0);
    let outcome = Simulation::new(2).seeds(3..100).run(|comm| {
        let is_first = calls.replace_with(|calls| *calls + 1) % 2 == 0;
        assert!(!is_first || comm.rank() == 0, "rank 1 came first");
        Ok(())
    });
    println!("after {} calls: {outcome:?}", calls.take());
}

#[test]
fn gin_seed_replays_a_failure() {
    let run = |seed: &str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["fails_on_some_seeds", "--ignored", "--nocapture"]).env("GIN_SEED", seed);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    let report = run("");
    let (_, rest) = report.split_once("GIN_SEED=").unwrap();
    let seed = rest.split(' ').next().unwrap();
    assert!(report.contains("rank 1 panicked: rank 1 came first"), "{report}");
    assert!(run(seed).contains(&format!("after 1 calls: Err(simulation failed with seed {seed}:")));
    let passing =
        (0..20).map(|seed| run(&seed.to_string())).find(|report| report.contains("Ok(())"));
    assert!(passing.unwrap().contains("after 2 calls"));
    assert!(run("seven").contains("GIN_SEED is `seven`, but it takes a whole number"));
}

#[kernel]
fn fail_on_rank_1(gin: Gin, cells: Buffer<u32>) -> Result<(), Fault> {
    match gin.rank() {
        1 => cells.store(9, 0),
        _ => gin.wait_next_from(gin.block(), 1, SENT),
    }
}

#[test]
fn a_kernels_fault_is_reported_and_not_the_deadlock_behind_it() {
    let finding =
        simulate(3, |comm| comm.run::<fail_on_rank_1>(Grid::new(1, 8), (&comm.buffer(1)?,)))
            .unwrap_err();
    assert_eq!(finding.kind, FindingKind::Failed);
    assert!(finding.to_string().contains("on rank 1: kernel `fail_on_rank_1` failed"), "{finding}");
}

#[test]
fn a_panic_unwinds_every_rank_while_their_kernels_wait() {
    let owner = std::rc::Rc::new(());
    let finding = simulate(3, |comm| {
        let _held = owner.clone();
        let launch = comm.launch::<note_times>(Grid::new(1, 8), (&comm.buffer(8)?,))?;
        assert_ne!(comm.rank(), 2, "on purpose");
        launch.wait()
    });
    assert!(finding.unwrap_err().to_string().contains("rank 2 panicked"));
    assert_eq!(std::rc::Rc::strong_count(&owner), 1);
}

/// A launch that is dropped during a panic cannot wait for its kernel, so the run cannot go on.
#[test]
fn a_run_that_a_caught_panic_has_cut_short_does_not_pass() {
    let rank = |comm: &Communicator| {
        let times = comm.buffer(8)?;
        _ = catch_unwind(AssertUnwindSafe(|| {
            let _launch = comm.launch::<note_times>(Grid::new(1, 8), (&times,));
            panic!("on purpose");
        }));
        comm.host_barrier()
    };
    let finding = simulate(1, rank).unwrap_err();
    assert_eq!(finding.kind, FindingKind::Failed);
    assert!(finding.to_string().contains("rank 0 caught a panic"), "{finding}");
    let error = run_local(1, &Config::default().backend(Backend::Sim), rank).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Simulation);
}

#[test]
fn bad_settings_and_misuse_get_an_error_that_says_why() {
    let nothing = |_: &Communicator| Ok(());
    for (simulation, words) in [
        (Simulation::new(0), "1 to 4096 ranks, not 0"),
        (Simulation::new(2).seeds(5..5), "no seed in 5..5"),
        (Simulation::new(2).kill_rank(2, gin_rt::sim::Moment::Random), "rank 2 is to fail"),
        (Simulation::new(2).config(&Config::default().contexts(0)), "GIN_CONTEXTS is 0"),
        (Simulation::new(2).link_model(LinkModel::default().bandwidth(f64::NAN)), "at least 1"),
    ] {
        let report = simulation.run(nothing).unwrap_err().to_string();
        assert!(report.contains(words), "{report}");
    }
    let from_a_thread = |comm: &Communicator| {
        std::thread::scope(|scope| scope.spawn(|| comm.host_barrier()).join().unwrap())
    };
    assert!(simulate(2, from_a_thread).unwrap_err().to_string().contains("on no other thread"));
    let refused =
        Communicator::connect(&Job::local(1).unwrap()[0], &Config::default().backend(Backend::Sim));
    assert!(
        refused.is_err_and(|error| error.kind() == ErrorKind::InvalidInput
            && error.to_string().contains("run_local"))
    );
}

/// Each rank but 0 puts `count` messages of `len` to rank 0 and signals. Rank 0 notes how long that took.
#[kernel]
fn incast(
    gin: Gin,
    cells: Window<u8>,
    [count, len]: [usize; 2],
    took: Buffer<u64>,
) -> Result<(), Fault> {
    let me = gin.thread();
    // Longer than set-up takes, so that all start together.
    gin.with_timeout(Duration::from_nanos(1_000_000 - gin.now_ns())).wait_total(me, SENT, 1).ok();
    if gin.rank() == 0 {
        gin.wait_total(me, SENT, gin.world_size() as u64 - 1)?;
        return took.store(0, gin.now_ns() - 1_000_000);
    }
    let own = cells.chunk(gin.rank(), len)?;
    for _ in 0..count {
        gin.put(me, 0, own, own)?;
    }
    gin.signal(me, 0, SENT)
}

#[test]
fn a_link_model_gives_the_times_that_follow_from_its_costs() {
    let model =
        LinkModel::default().latency(Duration::from_micros(10)).bandwidth(1e9).message_rate(1e6);
    let model = model.node_latency(Duration::from_micros(2)).node_bandwidth(1e10);
    // In microseconds. The signal is one more message.
    for (ranks, node, shape, expected) in [
        (2, 1, [0, 0], 10.0 + 1.0),
        (2, 1, [100, 8], 10.0 + 101.0),
        (2, 1, [4, 50_000], 10.0 + 200.0 + 1.0),
        (4, 1, [4, 50_000], 10.0 + 3.0 * 201.0),
        (2, 2, [4, 50_000], 2.0 + 20.0),
    ] {
        let simulation = Simulation::new(ranks).config(&Config::default().pretend_node_size(node));
        let ran = simulation.link_model(model).unchecked().seeds(0..1).run(|comm| -> Result<()> {
            let cells = comm.window(200_000)?;
            let took = comm.buffer(1)?;
            comm.run::<incast>(Grid::new(1, 1), (&cells, shape, &took))?;
            let took = took.to_vec()?[0] as f64 / 1e3;
            assert!(comm.rank() != 0 || (took - expected).abs() < 0.1, "{took} and not {expected}");
            Ok(())
        });
        ran.unwrap();
    }
}
