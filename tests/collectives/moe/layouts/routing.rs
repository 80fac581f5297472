//! Saved routings: backward passes, and routings that a dispatch cannot follow.

use super::model::Setup;
use super::rank::{Rank, Way};
use super::{gradients, random_map};
use crate::moe::{SMALL, both_modes};
use crate::rounds::assert_fails;
use crate::support::{Paths, run, simulate};
use gin_rt::collectives::{ScaleFormat, TopK};
use gin_rt::{Communicator, ErrorKind, Result};

fn setups() -> impl Iterator<Item = Setup> {
    both_modes(SMALL).into_iter().flat_map(|shape| [Setup::ordered(shape), Setup::by_rank(shape)])
}

/// Three layers share one FP8 plan on the way forward, and one BF16 plan on the way back.
fn train(comm: &Communicator, setup: Setup) -> Result<()> {
    let forward = Rank::new(comm, Setup { scales: Some(ScaleFormat::F32), ..setup })?;
    let backward = Rank::new(comm, setup)?;
    let routings = [forward.routing()?, forward.routing()?, forward.routing()?];
    comm.host_barrier()?;
    for (layer, routing) in (0..).zip(&routings) {
        forward.step_and_save(&forward.batches(layer), Way::default(), routing)?;
    }
    let way = Way { unweighted: true, ..Way::default() };
    for (layer, routing) in routings.iter().enumerate().rev() {
        let gradients = gradients(&forward.batches(layer as u64));
        backward.finish_step(&gradients, &backward.redispatch(routing, &gradients, way)?, way)?;
    }
    comm.host_barrier()
}

#[test]
fn a_backward_pass_follows_each_layers_routing_on_another_plan() {
    for (setup, seed) in setups().zip(0..) {
        run(4, Paths::of_seed(seed), |comm| train(comm, setup));
    }
}

/// Dispatches two batches, and then combines the first.
fn combine_an_earlier_dispatch(comm: &Communicator, setup: Setup) -> Result<()> {
    let rank = Rank::new(comm, setup)?;
    let routing = rank.routing()?;
    let stream = comm.stream();
    let way = Way::default();
    let [first, second] = [1, 3].map(|seed| rank.batches(seed));
    comm.host_barrier()?;
    rank.moe.save_routing(stream, &rank.dispatch(&first, way)?, &routing)?;
    rank.synchronize()?;
    let rows = rank.rows()?;
    rank.step(&second, way)?;

    let received = || -> Result<Vec<u16>> { rank.moe.received().typed()?.to_vec() };
    let before = received()?;
    let batch = &first[comm.rank()];
    let resumed = rank.moe.resume(stream, &routing, batch.tokens.len())?;
    rank.synchronize()?;
    assert_eq!(received()?, before);
    rank.weights.write(0, &batch.weights.concat())?;
    rank.combine(&rows, &resumed, way)?;
    rank.synchronize()?;
    rank.check_sums(&first, way)?;
    comm.host_barrier()
}

#[test]
fn a_resumed_dispatch_moves_no_token_and_can_be_combined() {
    for setup in setups() {
        run(4, Paths::Direct, |comm| combine_an_earlier_dispatch(comm, setup));
        simulate(4, Paths::Nodes(2), 0..1, |comm| combine_an_earlier_dispatch(comm, setup));
    }
}

#[test]
fn a_graph_saves_and_follows_a_new_routing_in_each_replay() {
    let setup = Setup::ordered(both_modes(SMALL)[1]);
    run(3, Paths::Nodes(2), |comm| {
        let rank = Rank::new(comm, setup)?;
        let Rank { moe, tokens, ids, .. } = &rank;
        let routing = rank.routing()?;
        let other_ids = comm.buffer::<i32>(SMALL.tokens * SMALL.topk)?;
        let stream = comm.stream();
        let graph = stream.capture(|| {
            moe.save_routing(stream, &moe.dispatch(stream, tokens, ids, SMALL.tokens)?, &routing)?;
            moe.dispatch(stream, tokens, &other_ids, SMALL.tokens)?;
            let tokens = gin_rt::collectives::Tokens::bf16(tokens);
            moe.dispatch_with(stream, tokens, TopK::saved(&routing, SMALL.tokens)).map(drop)
        })?;
        comm.host_barrier()?;
        for seed in 1..4 {
            let batches = rank.batches(seed);
            ids.write(0, &vec![u8::MAX; ids.len()])?;
            rank.load_ids(&batches[comm.rank()], Way::default())?;
            rank.load_tokens(&batches[comm.rank()], Way::default())?;
            stream.replay(&graph)?;
            rank.synchronize()?;
            rank.check_rows(&batches)?;
        }
        comm.host_barrier()
    });
}

#[test]
fn members_that_follow_different_routings_all_get_an_error() {
    for (setup, seed) in setups().zip(0..) {
        run(3, Paths::of_seed(seed), |comm| {
            let rank = Rank::new(comm, setup)?;
            let routings = [rank.routing()?, rank.routing()?];
            let zeros = rank.routing()?;
            let batches = rank.batches(1);
            let count = batches[comm.rank()].tokens.len();
            let way = Way::default();
            comm.host_barrier()?;
            // The routings have the same ids, so only their tags tell them apart.
            for routing in &routings {
                rank.step_and_save(&batches, way, routing)?;
            }
            for case in 0..4 {
                match (comm.rank(), case) {
                    (2, 0) => rank.redispatch(&routings[1], &batches, way)?,
                    (2, 1) => rank.dispatch(&batches, way)?,
                    (2, 2) => rank.moe.resume(comm.stream(), &routings[0], count)?,
                    (2, _) => rank.redispatch(&zeros, &batches, way)?,
                    _ => rank.redispatch(&routings[0], &batches, way)?,
                };
                let is_unsaved = (comm.rank(), case) == (2, 3);
                let words = if is_unsaved {
                    "was not saved by this rank"
                } else {
                    "disagree on a dispatch"
                };
                assert_fails(rank.synchronize(), ErrorKind::Kernel, words);
            }
            rank.finish_step(&batches, &rank.redispatch(&routings[0], &batches, way)?, way)?;
            comm.host_barrier()
        });
    }
}

#[test]
fn a_routing_that_no_longer_leads_to_the_same_rows_is_an_error() {
    let setup = Setup { slots: Some(9), ..Setup::ordered(both_modes(SMALL)[1]) };
    run(3, Paths::Direct, |comm| {
        let mut rank = Rank::new(comm, setup)?;
        let by_rank = Rank::new(comm, Setup { slots: Some(9), ..Setup::by_rank(setup.shape) })?;
        let routing = rank.routing()?;
        let mut batches = rank.batches(1);
        batches.sort_by_key(|batch| batch.tokens.len());
        batches = vec![batches[2].clone(); 3];
        for batch in &mut batches {
            batch.ids.fill(vec![0, 3, 6]);
        }
        let way = Way { dispatch_in_halves: comm.rank() == 0, ..Way::default() };
        let fails = |rank: &Rank, words| {
            rank.redispatch(&routing, &batches, way).unwrap();
            assert_fails(rank.synchronize(), ErrorKind::Kernel, words);
        };
        comm.host_barrier()?;
        rank.step_and_save(&batches, way, &routing)?;

        fails(&by_rank, "same team, experts, top-k and layout");
        rank.dispatch_to(TopK::saved(&routing, 1), &batches, way)?;
        assert_fails(rank.synchronize(), ErrorKind::Kernel, "1 tokens were given, but the routing");
        let map = rank.moe.expert_map().to_vec();
        rank.set_map(&random_map(7, 9, 0))?;
        fails(&rank, "another expert map");
        rank.set_map(&map)?;
        rank.finish_step(&batches, &rank.redispatch(&routing, &batches, way)?, way)?;

        comm.host_barrier()?;
        if comm.rank() != 1 {
            rank.mask(1)?;
            fails(&rank, "a member has been masked since");
            rank.step_and_save(&batches, way, &routing)?;
            rank.finish_step(&batches, &rank.redispatch(&routing, &batches, way)?, way)?;
        }
        comm.host_barrier()
    });
}
