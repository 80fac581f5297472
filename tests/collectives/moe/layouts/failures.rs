//! Ordered plans in which a rank dies at any moment.

use super::model::{Row, Setup};
use super::rank::{Rank, Way};
use crate::moe::layer::Shape;
use crate::moe::{SMALL, both_modes};
use crate::support::{Paths, simulation};
use gin_rt::collectives::ScaleFormat;
use gin_rt::sim::Moment;
use gin_rt::{Communicator, Result};
use std::ops::Range;

const VICTIM: usize = 1;

/// Only tokens that came from the victim or through it are missing, and every row is a token that was sent.
fn step_despite_victim(rank: &Rank, seed: u64, node_size: usize) -> Result<()> {
    let setup = rank.model.setup;
    let batches = rank.batches(seed);
    let way = Way { in_place: seed.is_multiple_of(2), ..Way::default() };
    let dispatched = rank.dispatch(&batches, way)?;
    rank.synchronize()?;

    let rows = rank.rows()?;
    let is_unsure = |source: usize| {
        source == VICTIM || setup.shape.is_prefill && source % node_size == VICTIM % node_size
    };
    for (got, mut expected) in rows.iter().zip(rank.model.rows(&batches, rank.comm.rank())) {
        let has_token = |row: &&Row| !setup.by_rank || row.ids.iter().any(|&id| id != -1);
        let mut got = Vec::from_iter(got.iter().filter(has_token).cloned());
        if !setup.by_rank {
            got.sort_by_key(|row| row.origin);
        }
        expected.retain(|row| !is_unsure(row.origin[0] as usize) || got.contains(row));
        assert_eq!(got, expected, "step {seed} of {setup:?}");
    }

    rank.combine(&rows, &dispatched, way)?;
    rank.synchronize()?;
    let member = rank.comm.rank();
    let sums = rank.sums.to_vec()?;
    let lost = rank.moe.lost().to_vec()?;
    let victims_node = 0..if setup.shape.is_prefill { node_size } else { 0 };
    for index in 0..batches[member].tokens.len() {
        let sum = &sums[index * setup.shape.hidden..][..setup.shape.hidden];
        let sum = Vec::from_iter(sum.iter().map(|&bits| half::bf16::from_bits(bits).to_f32()));
        let possible = [0..0, VICTIM..VICTIM + 1, victims_node.clone()].map(|missing| {
            let mut model = rank.model.clone();
            model.masked = missing.collect();
            model.sum(&batches[member], member, index, !setup.by_rank)
        });
        assert!(possible.contains(&(sum, lost[index])), "token {index} in step {seed}");
    }
    Ok(())
}

fn outlive_the_victim(
    comm: &Communicator,
    setup: Setup,
    node_size: usize,
    died_early: &std::cell::Cell<bool>,
) -> Result<()> {
    let Ok(rank) = Rank::with_options(comm, setup, setup.options().mask_failures(true)) else {
        died_early.set(true);
        return Ok(());
    };
    let steps = (1..5).try_for_each(|seed| step_despite_victim(&rank, seed, node_size));
    // A survivor that stays keeps its peers' last waits from ending early.
    let _ = comm.shrink();
    if died_early.get() { Ok(()) } else { steps }
}

fn kill_at_random(seeds: Range<u64>) {
    for seed in seeds {
        let shape =
            both_modes(Shape { hidden: 136, experts: 12, topk: 4, ..SMALL })[seed as usize % 2];
        let layout = [Setup::ordered(shape), Setup::by_rank(shape)][seed as usize / 2 % 2];
        let setup =
            Setup { scales: Some(ScaleFormat::F32), by_column: true, send_weights: true, ..layout };
        let node_size = [2, 1, 4][seed as usize % 3];
        let died_early = std::cell::Cell::new(false);
        simulation(4, Paths::Nodes(node_size), seed..seed + 1)
            .kill_rank(VICTIM, Moment::Random)
            .run(|comm| outlive_the_victim(comm, setup, node_size, &died_early))
            .unwrap_or_else(|finding| panic!("{finding}"));
    }
}

#[test]
fn a_rank_that_dies_at_any_moment_leaves_only_whole_rows() {
    kill_at_random(0..12);
    // With this seed, rows that have weights are moved into holes.
    kill_at_random(28..29);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn a_rank_that_dies_leaves_only_whole_rows_under_200_seeds() {
    kill_at_random(12..212);
}
