//! Maps from slots to experts: replicas, changes between steps, and maps that are wrong.

use super::model::Setup;
use super::random_map;
use super::rank::{Rank, Way};
use crate::moe::layer::Shape;
use crate::moe::reference::Batch;
use crate::moe::{SMALL, both_modes};
use crate::rounds::{assert_fails, assert_mismatch};
use crate::support::{Paths, run, simulate};
use gin_rt::{Communicator, ErrorKind, Result};

/// Four experts in three slots on each of four members, with each mode's own order.
fn setups() -> [Setup; 2] {
    both_modes(Shape { experts: 4, ..SMALL }).map(|shape| Setup {
        ordered: shape.is_prefill,
        slots: Some(12),
        ..Setup::ordered(shape)
    })
}

/// Every member has all its tokens, each of which names three of the four experts.
fn full_batches(shape: Shape) -> Vec<Batch> {
    let batch = |member: i32| Batch {
        tokens: (0..3).map(|index| vec![(4 * member + index) as f32; shape.hidden]).collect(),
        ids: (0..3).map(|index| (0..3).map(|it| (member + index + it) % 4).collect()).collect(),
        weights: vec![vec![0.5, 0.25, 2.0]; 3],
    };
    (0..4).map(batch).collect()
}

#[test]
fn a_member_may_have_tokens_but_no_experts_or_experts_but_no_tokens() {
    for setup in setups() {
        run(4, Paths::Nodes(2), |comm| {
            let mut rank = Rank::new(comm, setup)?;
            assert_eq!(rank.moe.expert_map(), [0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1]);
            rank.set_map(&[-1, -1, -1, 3, 0, -1, -1, -1, -1, 2, 1, 0])?;
            let mut batches = full_batches(setup.shape);
            batches[1] = Batch::default();
            batches[3] = Batch::default();
            comm.host_barrier()?;
            rank.step(&batches, Way::default())?;
            let counts = rank.moe.counts().to_vec()?;
            assert_eq!(counts, [[0, 0, 0], [4, 4, 0], [0, 0, 0], [5, 4, 1]][comm.rank()]);
            comm.host_barrier()
        });
    }
}

#[test]
fn after_a_rank_is_masked_its_experts_tokens_go_to_their_replicas() {
    let by_rank = setups().map(|setup| Setup { slots: setup.slots, ..Setup::by_rank(setup.shape) });
    for setup in setups().into_iter().chain(by_rank) {
        for paths in [Paths::Direct, Paths::Nodes(2)] {
            run(4, paths, |comm| {
                let mut rank = Rank::new(comm, setup)?;
                let batches = full_batches(setup.shape);
                // Expert 3 is on rank 1 alone.
                rank.set_map(&[0, 1, -1, 1, 2, 3, 2, 0, 1, -1, -1, -1])?;
                comm.host_barrier()?;
                rank.step(&batches, Way::default())?;
                comm.host_barrier()?;
                if comm.rank() != 1 {
                    rank.mask(1)?;
                    rank.step(&batches, Way::default())?;
                    let ids = &batches[comm.rank()].ids;
                    let lost = Vec::from_iter(ids.iter().map(|ids| u32::from(ids.contains(&3))));
                    assert_eq!(rank.moe.lost().to_vec()?, lost);

                    // The survivors move it without a word from the masked rank.
                    rank.set_map(&[0, 1, -1, 1, 2, 3, 2, 0, 1, 3, -1, -1])?;
                    rank.step(&batches, Way::default())?;
                    assert_eq!(rank.moe.lost().to_vec()?, [0; 3]);
                }
                comm.host_barrier()
            });
        }
    }
}

fn replay_under_new_maps(comm: &Communicator, setup: Setup) -> Result<()> {
    let mut rank = Rank::new(comm, setup)?;
    let batches = full_batches(setup.shape);
    let stream = comm.stream();
    let way = Way::default();
    let tokens = rank.load_tokens(&batches[comm.rank()], way)?;
    let topk = rank.load_ids(&batches[comm.rank()], way)?;
    let graph = stream.capture(|| rank.moe.dispatch_with(stream, tokens, topk).map(drop))?;
    comm.host_barrier()?;
    for seed in 0..3 {
        stream.replay(&graph)?;
        rank.synchronize()?;
        rank.check_rows(&batches)?;
        rank.set_map(&random_map(4, 12, seed))?;
    }
    comm.host_barrier()
}

#[test]
fn a_graph_follows_maps_that_are_set_after_its_capture() {
    for setup in setups() {
        run(4, Paths::Direct, |comm| replay_under_new_maps(comm, setup));
        simulate(4, Paths::Nodes(2), 0..1, |comm| replay_under_new_maps(comm, setup));
    }
}

#[test]
fn members_whose_maps_differ_all_get_a_mismatch() {
    let [decode, prefill] = setups();
    // The last member sets another map, or none.
    for (setup, paths, is_captured, last_seed) in [
        (decode, Paths::Direct, false, Some(1)),
        (decode, Paths::Direct, true, None),
        (decode, Paths::Nodes(2), true, Some(1)),
        (prefill, Paths::Direct, true, Some(1)),
        (prefill, Paths::Nodes(2), false, None),
    ] {
        run(4, paths, |comm| {
            let mut rank = Rank::new(comm, setup)?;
            let batches = full_batches(setup.shape);
            let stream = comm.stream();
            comm.host_barrier()?;
            rank.step(&batches, Way::default())?;
            let dispatch =
                |rank: &Rank| rank.moe.dispatch(stream, &rank.tokens, &rank.ids, 3).map(drop);
            let graph = is_captured.then(|| stream.capture(|| dispatch(&rank))).transpose()?;
            comm.host_barrier()?;
            if let Some(seed) = if comm.rank() == 3 { last_seed } else { Some(0) } {
                rank.set_map(&random_map(4, 12, seed))?;
            }
            match &graph {
                Some(graph) => stream.replay(graph)?,
                None => dispatch(&rank)?,
            }
            assert_mismatch(
                rank.synchronize(),
                &["`dispatch` under expert map 1", "rank 3 called"],
            );
            Ok(())
        });
    }
}

#[test]
fn maps_that_differ_between_a_dispatch_and_its_combine_are_a_mismatch_too() {
    run(4, Paths::Direct, |comm| {
        let mut rank = Rank::new(comm, setups()[0])?;
        comm.host_barrier()?;
        let dispatched = rank.dispatch(&full_batches(rank.model.setup.shape), Way::default())?;
        rank.synchronize()?;
        rank.moe.set_expert_map(&random_map(4, 12, comm.rank() as u64 / 3))?;
        rank.combine(&rank.rows()?, &dispatched, Way { in_place: true, ..Way::default() })?;
        assert_mismatch(rank.synchronize(), &["`combine` under expert map 1"]);
        Ok(())
    });
}

#[test]
fn a_bad_map_is_refused_and_the_old_one_stays() {
    run(2, Paths::Direct, |comm| {
        let shape = Shape { experts: 2, ..SMALL };
        let mut without = Rank::new(comm, Setup::ordered(shape))?;
        let refused =
            |outcome: Result<()>, words| assert_fails(outcome, ErrorKind::InvalidInput, words);
        refused(without.moe.set_expert_map(&[0, 1]), "`expert_slots`");
        let mut rank = Rank::new(comm, Setup { slots: Some(3), ..Setup::ordered(shape) })?;
        refused(rank.moe.set_expert_map(&[0, 1]), "has 2 slots, but the plan has 3");
        refused(rank.moe.set_expert_map(&[0, 1, 2]), "slot 2 of the expert map is 2");
        refused(rank.moe.set_expert_map(&[0, -2, 1]), "slot 1 of the expert map is -2");
        refused(rank.moe.set_expert_map(&[1, -1, 1]), "expert 0 has no slot");
        comm.host_barrier()?;
        rank.step(&rank.batches(1), Way::default())?;
        comm.host_barrier()
    });
}
