//! MoE dispatch and combine on random shapes.

mod cases;
mod copies;
mod late_peers;
mod layer;
mod layouts;
mod masking;
mod outputs;
mod queued;
mod reference;
mod traffic;
mod unfenced;
mod untyped;
mod windows;

use crate::support::{Paths, run, simulate, simulate_on_a_busy_gpu};
use gin_device::{Bf16, F8E4M3};
use gin_rt::{Communicator, Result};
use layer::{Format, Layer, Shape};
use std::ops::Range;

const SMALL: Shape =
    Shape { is_prefill: false, tokens: 3, hidden: 24, topk: 3, experts: 7, alignment: 2 };

fn both_modes(shape: Shape) -> [Shape; 2] {
    [false, true].map(|is_prefill| Shape { is_prefill, ..shape })
}

/// Steps with no barrier between them, on each column of the ranks in rows of `teams`. One has no combine.
fn steps<T: Format>(comm: &Communicator, shape: Shape, teams: usize, seed: u64) -> Result<()> {
    let mut ranks = Vec::from_iter(0..comm.world_size());
    if seed % 2 == 1 {
        fastrand::Rng::with_seed(seed).shuffle(&mut ranks);
    }
    let team = comm.team(&ranks)?.column(teams)?;
    let layer = Layer::<T>::new(comm, &team, shape, shape.options().cross_once(seed % 3 == 2))?;
    let batches = |step: u64| shape.batches(team.size(), seed * 4 + step);
    let mut random = fastrand::Rng::with_seed(seed << 8 | comm.rank() as u64);
    layer.step(&batches(0), random.u64(..))?;
    layer.dispatch(&batches(1), random.bool())?;
    comm.stream().synchronize()?;
    layer.check_arrivals(&batches(1))?;
    layer.step(&batches(2), random.u64(..))?;
    layer.step(&batches(3), random.u64(..))?;
    comm.host_barrier()
}

fn random_shapes(seeds: Range<u64>) {
    for seed in seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let shape = Shape {
            is_prefill: seed / 4 % 2 == 1,
            tokens: [1, 4, 9, 70][random.usize(..4)],
            hidden: [1, 8, 77, 128, 200, 1032, 1157][random.usize(..7)],
            topk: [1, 2, 3, 5, 8, 9][random.usize(..6)],
            experts: random.usize(1..30),
            alignment: [1, 1, 4, 7][random.usize(..4)],
        };
        let shape = Shape { tokens: shape.tokens.min(6000 / shape.hidden), ..shape };
        let ranks = 9 - seed as usize % 9;
        let teams = if seed % 5 == 4 { 2 } else { 1 };
        let steps = if random.bool() { steps::<F8E4M3> } else { steps::<Bf16> };
        run(ranks, Paths::of_seed(seed), |comm| steps(comm, shape, teams, seed));
    }
}

#[test]
fn random_shapes_match_the_reference_on_1_to_9_ranks() {
    random_shapes(0..9);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn many_random_shapes_match_the_reference() {
    random_shapes(9..153);
}

#[test]
fn small_layers_match_the_reference() {
    for shape in both_modes(SMALL) {
        run(3, Paths::Nodes(2), |comm| steps::<F8E4M3>(comm, shape, 1, 1));
    }
}

#[test]
fn two_nodes_of_eight_match_the_reference() {
    for shape in both_modes(Shape { hidden: 136, topk: 8, experts: 64, ..SMALL }) {
        run(16, Paths::Nodes(8), |comm| {
            let layer = Layer::<F8E4M3>::new(comm, &comm.world()?, shape, shape.options())?;
            layer.step(&shape.batches(16, 5), 0)
        });
    }
}

#[test]
fn a_token_may_have_more_ids_than_a_block_has_threads() {
    for shape in both_modes(Shape { topk: 600, experts: 700, hidden: 8, tokens: 2, ..SMALL }) {
        run(2, Paths::Nodes(1), |comm| {
            Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?
                .step(&shape.batches(2, 3), 0)
        });
    }
}

/// The first size has a batch of one token, and the second is staged in the plan's memory.
#[test]
fn a_token_may_be_larger_than_a_blocks_shared_memory() {
    for hidden in [13_000, 25_001] {
        let shape = Shape { hidden, topk: 2, experts: 3, ..SMALL };
        run(2, Paths::Direct, |comm| {
            Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?
                .step(&shape.batches(2, 3), 0)
        });
    }
}

fn in_the_simulator(seeds: Range<u64>) {
    for seed in seeds {
        let shape = both_modes(SMALL)[seed as usize / 4 % 2];
        let ranks = 3 + seed as usize % 3;
        let steps = if seed % 5 < 3 { steps::<F8E4M3> } else { steps::<Bf16> };
        simulate(ranks, Paths::of_seed(seed), seed..seed + 1, |comm| steps(comm, shape, 1, seed));
    }
}

#[test]
fn steps_finish_with_one_block_resident_at_a_time() {
    for shape in both_modes(SMALL) {
        for paths in [Paths::Direct, Paths::Nodes(2)] {
            simulate_on_a_busy_gpu(3, paths, 0, |comm| steps::<Bf16>(comm, shape, 1, 0));
        }
    }
}

#[test]
fn it_is_clean_in_the_simulator() {
    in_the_simulator(0..8);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn it_is_clean_in_the_simulator_under_200_seeds_and_on_64_ranks() {
    in_the_simulator(8..208);
    for shape in both_modes(Shape { experts: 100, ..SMALL }) {
        simulate(64, Paths::Nodes(8), 0..1, |comm| steps::<F8E4M3>(comm, shape, 1, 1));
    }
}
