//! MoE plans that carry on without a rank.

use super::layer::{Layer, Shape};
use super::reference::Batch;
use super::{SMALL, both_modes};
use crate::rounds::assert_mismatch;
use crate::support::{Paths, run, simulation};
use gin_device::prelude::{Bf16, Fault, Gin, kernel};
use gin_rt::sim::Moment;
use gin_rt::{Communicator, Config, Grid, Job, Result, Transport};
use rustix::process::Signal;
use std::cell::Cell;
use std::ops::Range;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};

const SHAPE: Shape = Shape { experts: 12, topk: 4, ..SMALL };
const VICTIM: usize = 1;

/// A step in which exactly the victim's tokens and experts are missing. Returns the ids that this rank lost.
fn step_without_victim(layer: &Layer<Bf16>, shape: Shape, seed: u64) -> Result<u32> {
    let mut batches = shape.batches(layer.comm.world_size(), seed);
    batches[VICTIM] = Batch::default();
    let dispatched = layer.dispatch(&batches, false)?;
    layer.comm.stream().synchronize()?;
    layer.check_arrivals(&batches)?;
    layer.combine(&dispatched, false, false)?;
    layer.comm.stream().synchronize()?;
    layer.check_sums(&batches, |expert| layer.home(expert) == VICTIM)?;
    Ok(layer.moe.lost().to_vec()?.iter().sum())
}

#[test]
fn with_a_failed_rank_masked_the_others_finish_and_learn_what_was_lost() {
    for (shape, paths) in
        both_modes(SHAPE).into_iter().flat_map(|it| [(it, Paths::Direct), (it, Paths::Nodes(3))])
    {
        let ready = Barrier::new(6);
        let lost = run(6, paths, |comm| {
            let mut layer = Layer::new(comm, &comm.world()?, shape, shape.options())?;
            layer.step(&shape.batches(6, 0), 0)?;
            ready.wait();
            if comm.rank() == VICTIM {
                comm.monitor().abort();
                return Ok(0);
            }
            while comm.failed_ranks().is_empty() {
                std::thread::yield_now();
            }
            layer.moe.mask(&comm.failed_ranks())?;
            (3..6).map(|seed| step_without_victim(&layer, shape, seed)).sum()
        });
        assert_ne!(lost.iter().sum::<u32>(), 0);
    }
}

/// A step during which the victim may die. No call fails, every counted row is a token that was sent,
/// and each token's sum is exact for the experts that it is said to have kept.
fn step_despite_victim(
    layer: &Layer<Bf16>,
    shape: Shape,
    seed: u64,
    node_size: usize,
) -> Result<()> {
    let comm = layer.comm;
    let batches = shape.batches(comm.world_size(), seed);
    let dispatched = layer.dispatch(&batches, false)?;
    comm.stream().synchronize()?;
    // In prefill, the victim may have been the forwarder from its rail to its whole node.
    let on_rail = |rank: &usize| shape.is_prefill && rank % node_size == VICTIM % node_size;
    let rail = (0..comm.world_size()).filter(on_rail);
    layer.check_arrivals_despite(
        &batches,
        &Vec::from_iter(rail.chain([VICTIM]).map(|it| it as u32)),
    )?;

    layer.combine(&dispatched, seed.is_multiple_of(2), false)?;
    comm.stream().synchronize()?;
    let sums = layer.sums(batches[comm.rank()].tokens.len())?;
    let lost = layer.moe.lost().to_vec()?;
    for (index, got) in sums.into_iter().zip(lost).enumerate() {
        let possible = [0..0, VICTIM..VICTIM + 1, 0..if shape.is_prefill { node_size } else { 0 }];
        let without = |members: Range<usize>| {
            layer.expected(&batches, index, |it| members.contains(&layer.home(it)))
        };
        assert!(possible.map(without).contains(&got), "token {index} in step {seed}");
    }
    Ok(())
}

fn outlive_the_victim(
    comm: &Communicator,
    shape: Shape,
    node_size: usize,
    cross_once: bool,
    died_early: &Cell<bool>,
) -> Result<()> {
    let world = comm.world()?;
    let options = shape.options().mask_failures(true).cross_once(cross_once);
    let Ok(layer) = Layer::<Bf16>::new(comm, &world, shape, options) else {
        died_early.set(true);
        return Ok(());
    };
    let steps = (0..4).try_for_each(|seed| step_despite_victim(&layer, shape, seed, node_size));
    // A survivor that stays keeps its peers' last waits from ending early.
    let _ = comm.shrink();
    if died_early.get() { Ok(()) } else { steps }
}

fn kill_at_random(seeds: Range<u64>) {
    for shape in both_modes(SHAPE) {
        for seed in seeds.clone() {
            let died_early = Cell::new(false);
            let node_size = [2, 1, 4][seed as usize % 3];
            let job = simulation(4, Paths::Nodes(node_size), seed..seed + 1);
            job.kill_rank(VICTIM, Moment::Random)
                .run(|comm| outlive_the_victim(comm, shape, node_size, seed % 2 == 1, &died_early))
                .unwrap_or_else(|it| panic!("{it}"));
        }
    }
}

#[test]
fn every_survivor_finishes_when_a_process_is_killed_in_a_step_over_tcp() {
    const TEST: &str =
        "moe::masking::every_survivor_finishes_when_a_process_is_killed_in_a_step_over_tcp";
    if std::env::var_os("GIN_RANK").is_none() {
        let mut gin = std::process::Command::new(env!("CARGO_BIN_EXE_gin"));
        gin.args(["run", "-n", "3", "--min-ranks", "2", "--"]);
        let output =
            gin.arg(std::env::current_exe().unwrap()).args(["--exact", TEST]).output().unwrap();
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        return assert_eq!(text.matches("1 passed").count(), 2, "{text}");
    }
    let config = Config::default().transport(Transport::Tcp);
    let comm = Communicator::connect(&Job::from_env().unwrap(), &config).unwrap();
    let options = SHAPE.options().mask_failures(true);
    let layer = Layer::<Bf16>::new(&comm, &comm.world().unwrap(), SHAPE, options).unwrap();
    layer.step(&SHAPE.batches(3, 0), 0).unwrap();
    if comm.rank() == VICTIM {
        layer.dispatch(&SHAPE.batches(3, 1), false).unwrap();
        rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    }
    for seed in 1..4 {
        step_despite_victim(&layer, SHAPE, seed, 1).unwrap();
    }
    comm.shrink().unwrap();
}

/// The victim sends its tokens for the next step and fails, before the others have begun that step.
#[test]
fn rows_from_a_rank_that_ran_ahead_and_was_then_masked_are_not_counted() {
    run_ahead_and_get_masked(3, false);
    // Rows and their sources are then moved into the holes, before the duplicates are filled.
    run_ahead_and_get_masked(6, true);
}

fn run_ahead_and_get_masked(experts: usize, cross_once: bool) {
    let ready = Barrier::new(3);
    run(3, Paths::Direct, |comm| {
        let shape = Shape { experts, ..SHAPE };
        let options = shape.options().cross_once(cross_once);
        let mut layer = Layer::new(comm, &comm.world()?, shape, options)?;
        layer.step(&shape.batches(3, 0), 0)?;
        if comm.rank() == VICTIM {
            let last = experts as i32 - 1;
            layer.ids.write(0, &[0, 1, last - 1, last].repeat(layer.ids.len() / 4))?;
            let _sent = layer.moe.dispatch_send(comm.stream(), &layer.tokens, &layer.ids, 2)?;
            comm.stream().synchronize()?;
        }
        ready.wait();
        if comm.rank() == VICTIM {
            return Ok(0);
        }
        layer.moe.mask(&[VICTIM])?;
        (3..6).map(|seed| step_without_victim(&layer, shape, seed)).sum()
    });
}

/// Fills the victim's first tokens with a value that no other token has, and routes them to the
/// experts of ranks 0 and 2.
fn aim_at_the_survivors(layer: &Layer<Bf16>) -> Result<()> {
    layer.tokens.write(0, &vec![Bf16::MAX; layer.tokens.len()])?;
    layer.ids.write(0, &[0, 2].repeat(layer.ids.len() / 2))
}

/// A step's batches in which the victim has no tokens, and every other token goes to experts 0 and 2.
fn batches_without_victim(shape: Shape) -> Vec<Batch> {
    let batch = Batch {
        tokens: vec![vec![1.0; shape.hidden]; 2],
        ids: vec![[0, 2].repeat(shape.topk / 2); 2],
        weights: vec![vec![1.0; shape.topk]; 2],
    };
    vec![batch.clone(), Batch::default(), batch]
}

#[test]
fn a_rank_that_is_masked_while_it_runs_overwrites_no_row_and_alone_gets_an_error() {
    let turn = Barrier::new(3);
    run(3, Paths::Direct, |comm| {
        let shape = Shape { experts: 3, ..SHAPE };
        let mut layer = Layer::new(comm, &comm.world()?, shape, shape.options())?;
        layer.step(&shape.batches(3, 0), 0)?;
        if comm.rank() == VICTIM {
            aim_at_the_survivors(&layer)?;
            turn.wait();
            let _ = layer.moe.dispatch(comm.stream(), &layer.tokens, &layer.ids, 2)?;
            let outcome = comm.stream().synchronize();
            turn.wait();
            assert_mismatch(outcome, &["called MoE `dispatch` with rank 1 masked"]);
            return Ok(());
        }
        layer.moe.mask(&[VICTIM])?;
        let batches = batches_without_victim(shape);
        let dispatched = layer.dispatch(&batches, false)?;
        comm.stream().synchronize()?;
        turn.wait();
        turn.wait();
        layer.check_arrivals(&batches)?;
        layer.combine(&dispatched, false, false)?;
        comm.stream().synchronize()?;
        layer.check_sums(&batches, |_| false)
    });
}

/// The victim is masked between a dispatch and its combine, and makes that combine a step late. By then,
/// the rows that it would push to hold other experts' outputs.
#[test]
fn a_masked_rank_that_combines_late_overwrites_no_output() {
    let turn = Barrier::new(3);
    run(3, Paths::Direct, |comm| {
        let shape = Shape { experts: 3, ..SHAPE };
        let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?;
        layer.gain = |_| 1.0;
        let stream = comm.stream();
        let batches = batches_without_victim(shape);
        let mut to_victim = batches.clone();
        for batch in &mut to_victim {
            batch.ids.fill(vec![VICTIM as i32; shape.topk]);
            batch.tokens.fill(vec![5.0; shape.hidden]);
        }
        let dispatched = layer.dispatch(&to_victim, false)?;
        stream.synchronize()?;
        if comm.rank() == VICTIM {
            turn.wait();
            let Layer { moe, weights, .. } = &layer;
            let _sent = moe.combine_send(stream, moe.received(), weights, &dispatched)?;
            let outcome = stream.synchronize();
            turn.wait();
            return outcome;
        }
        layer.moe.mask(&[VICTIM])?;
        layer.combine(&dispatched, false, false)?;
        stream.synchronize()?;

        let dispatched = layer.dispatch(&batches, false)?;
        let Layer { moe, weights, sums, .. } = &layer;
        let sent = moe.combine_send(stream, moe.received(), weights, &dispatched)?;
        stream.synchronize()?;
        turn.wait();
        turn.wait();
        moe.combine_receive(stream, &sent, sums)?;
        stream.synchronize()?;
        layer.check_sums(&batches, |_| false)
    });
}

#[test]
fn across_nodes_a_running_rank_can_be_masked_only_after_the_combine() {
    run(3, Paths::Nodes(2), |comm| {
        let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, SHAPE, SHAPE.options())?;
        let batches = SHAPE.batches(3, 0);
        let dispatched = layer.dispatch(&batches, false)?;
        comm.stream().synchronize()?;
        if comm.rank() != VICTIM
            && comm.placement().paths.iter().any(|&path| path != Transport::Direct)
        {
            let error = layer.moe.mask(&[VICTIM]).unwrap_err();
            assert!(error.to_string().contains("only after this step's combine"), "{error}");
        }
        layer.combine(&dispatched, false, false)?;
        comm.stream().synchronize()?;
        layer.check_sums(&batches, |_| false)?;
        if comm.rank() != VICTIM {
            layer.moe.mask(&[VICTIM])?;
            step_without_victim(&layer, SHAPE, 1)?;
        }
        comm.host_barrier()
    });
}

/// Opens the gate that holds the victim's stream.
static SURVIVORS_HAVE_DISPATCHED: AtomicBool = AtomicBool::new(false);

/// Stands for a long kernel of the application's. It has no PTX.
#[kernel]
fn gate(_gin: Gin) -> Result<(), Fault> {
    while !SURVIVORS_HAVE_DISPATCHED.load(Ordering::Acquire) {
        std::thread::yield_now();
    }
    Ok(())
}

#[test]
fn a_dispatch_that_was_queued_before_an_abort_overwrites_no_row() {
    let turn = Barrier::new(3);
    let outcome = gin_rt::run_local(3, &Config::default().transport(Transport::Direct), |comm| {
        let shape = Shape { experts: 3, ..SHAPE };
        let layer = Layer::new(comm, &comm.world()?, shape, shape.options().mask_failures(true))?;
        layer.step(&shape.batches(3, 0), 0)?;
        comm.host_barrier()?;
        let stream = comm.stream();
        if comm.rank() == VICTIM {
            aim_at_the_survivors(&layer)?;
            stream.launch::<gate>(Grid::new(1, 1), ())?;
            let _sent = layer.moe.dispatch_send(stream, &layer.tokens, &layer.ids, 2)?;
            comm.monitor().abort();
            turn.wait();
            SURVIVORS_HAVE_DISPATCHED.store(true, Ordering::Release);
            _ = stream.synchronize();
            turn.wait();
            return Ok(());
        }
        let batches = batches_without_victim(shape);
        let _ = layer.dispatch(&batches, false)?;
        stream.synchronize()?;
        turn.wait();
        turn.wait();
        layer.check_arrivals(&batches)
    });
    outcome.unwrap();
}

#[test]
fn members_that_mask_different_ranks_get_a_mismatch() {
    let cases: [(&[usize], &str); 2] =
        [(&[], "rank 1 called MoE `dispatch`"), (&[3, 2], "with ranks 2-3 masked")];
    for (shape, is_captured) in both_modes(SHAPE).into_iter().zip([true, false]) {
        for (second_list, second_side) in cases {
            run(4, Paths::Nodes(2), |comm| {
                let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?;
                let stream = comm.stream();
                let dispatch = |layer: &Layer<Bf16>| {
                    layer.moe.dispatch(stream, &layer.tokens, &layer.ids, 1).map(drop)
                };
                // A graph from before the masking knows nothing of it.
                let graph = is_captured.then(|| stream.capture(|| dispatch(&layer))).transpose()?;
                comm.host_barrier()?;
                if comm.rank() < 2 {
                    layer.moe.mask([&[2], second_list][comm.rank()])?;
                    match &graph {
                        Some(graph) => stream.replay(graph)?,
                        None => dispatch(&layer)?,
                    }
                    let sides = ["rank 0 called MoE `dispatch` with rank 2 masked", second_side];
                    assert_mismatch(stream.synchronize(), &sides);
                }
                comm.host_barrier()
            });
        }
    }
}

#[test]
fn lists_that_differ_only_in_a_rank_that_has_failed_are_a_mismatch_too() {
    // Neither member would otherwise wait for long, since rank 1's kernel masks rank 2 by itself.
    let turn = Barrier::new(3);
    run(3, Paths::Direct, |comm| {
        let options = SHAPE.options().mask_failures(true);
        let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, SHAPE, options)?;
        turn.wait();
        if comm.rank() == 2 {
            comm.monitor().abort();
            return Ok(());
        }
        layer.moe.mask([&[2][..], &[]][comm.rank()])?;
        let _ = layer.dispatch(&SHAPE.batches(3, 0), false)?;
        assert_mismatch(comm.stream().synchronize(), &["`dispatch` with rank 2 masked"]);
        Ok(())
    });
}

#[test]
fn a_rank_that_dies_at_any_moment_is_masked_if_that_was_asked_for() {
    kill_at_random(0..6);
    // With this seed, the last block of a dispatch masks the victim while another block signals.
    kill_at_random(32..33);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn a_rank_that_dies_is_masked_under_100_seeds() {
    kill_at_random(6..106);
}

#[test]
fn by_default_a_failed_rank_is_an_error_that_names_it() {
    let ready = Barrier::new(3);
    run(3, Paths::Direct, |comm| {
        let layer = Layer::<Bf16>::new(comm, &comm.world()?, SHAPE, SHAPE.options())?;
        ready.wait();
        if comm.rank() == VICTIM {
            comm.monitor().abort();
        } else {
            layer.dispatch(&SHAPE.batches(3, 0), false)?;
            assert_eq!(comm.stream().synchronize().unwrap_err().culprit(), Some(VICTIM));
        }
        Ok(())
    });
}
