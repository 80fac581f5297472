//! The options that change a dispatch's arguments or its rows, in random combinations and one by one.

mod arguments;
mod expert_map;
mod failures;
mod model;
mod rank;
mod routing;

use super::layer::Shape;
use super::reference::Batch;
use super::{SMALL, both_modes};
use crate::support::{Paths, run, simulate, simulate_on_a_busy_gpu};
use gin_rt::collectives::ScaleFormat;
use gin_rt::{Communicator, Config, Result, Transport};
use model::Setup;
use rank::{Rank, Way};
use std::ops::Range;

/// Any combination of the options.
fn random_setup(shape: Shape, seed: u64) -> Setup {
    let mut random = fastrand::Rng::with_seed(!seed);
    let formats = [ScaleFormat::F32, ScaleFormat::PowerOfTwo, ScaleFormat::Ue8m0];
    let scales = formats.get(random.usize(..4)).copied();
    let layout = random.usize(..4);
    Setup {
        shape,
        by_rank: layout == 3,
        send_weights: layout >= 2,
        ordered: layout >= 1,
        slots: random.bool().then(|| shape.experts + random.usize(..12)),
        scales,
        by_column: scales.is_some() && random.bool(),
        cross_once: random.bool(),
    }
}

/// Every expert in a random slot, and replicas in most of the others.
fn random_map(experts: usize, slots: usize, seed: u64) -> Vec<i32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut map = Vec::from_iter(0..experts as i32);
    map.resize_with(slots, || random.i32(-2..experts as i32).max(-1));
    random.shuffle(&mut map);
    map
}

/// Other tokens and weights for the same ids, as a backward pass has.
fn gradients(batches: &[Batch]) -> Vec<Batch> {
    let mut gradients = batches.to_vec();
    for batch in &mut gradients {
        for value in batch.tokens.iter_mut().chain(&mut batch.weights).flatten() {
            *value *= -2.0;
        }
    }
    gradients
}

/// Steps with no barrier between them, in which each rank makes its calls in its own ways.
fn steps(comm: &Communicator, setup: Setup, seed: u64) -> Result<()> {
    let mut ranks = Vec::from_iter(0..comm.world_size());
    fastrand::Rng::with_seed(seed).shuffle(&mut ranks);
    let options = setup.options().cross_once(seed % 3 == 1);
    let mut rank = Rank::on_team(comm, comm.team(&ranks)?, setup, options)?;
    let routing = rank.routing()?;
    comm.host_barrier()?;
    let mut random = fastrand::Rng::with_seed(seed << 8 | comm.rank() as u64);
    let mut way = || Way::random(&mut random);
    let batches = [0, 1, 2, 3].map(|step| rank.batches(4 * seed + step));

    rank.step(&batches[0], way())?;
    if let Some(slots) = setup.slots {
        rank.set_map(&random_map(setup.shape.experts, slots, seed))?;
    }
    if setup.ordered {
        rank.step_and_save(&batches[1], way(), &routing)?;
    }
    rank.step(&batches[2], way())?;
    rank.dispatch(&batches[3], way())?;
    rank.synchronize()?;
    rank.check_rows(&batches[3])?;
    if setup.ordered {
        let gradients = gradients(&batches[1]);
        let way = way();
        rank.finish_step(&gradients, &rank.redispatch(&routing, &gradients, way)?, way)?;
    }
    comm.host_barrier()
}

fn random_plans(seeds: Range<u64>) {
    for seed in seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let hidden = [1, 16, 77, 128, 200, 640, 1157][random.usize(..7)];
        let shape = Shape {
            is_prefill: seed / 4 % 2 == 1,
            tokens: [1, 4, 9, 40][random.usize(..4)].min(4000 / hidden),
            hidden,
            topk: [1, 2, 3, 5, 8, 9][random.usize(..6)],
            experts: random.usize(1..20),
            alignment: [1, 1, 4, 6, 7][random.usize(..5)],
        };
        let setup = random_setup(shape, seed);
        run(1 + seed as usize % 5, Paths::of_seed(seed), |comm| steps(comm, setup, seed));
    }
}

#[test]
fn random_options_match_the_reference() {
    random_plans(0..24);
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn many_random_options_match_the_reference() {
    random_plans(24..200);
}

/// Every option at once, in each layout and mode.
fn full_setups(shape: Shape) -> Vec<Setup> {
    let mut setups = Vec::new();
    for shape in both_modes(shape) {
        for layout in [Setup::ordered(shape), Setup::by_rank(shape)] {
            let scales = Some(ScaleFormat::Ue8m0);
            let slots = Some(shape.experts + 5);
            setups.push(Setup { scales, slots, by_column: true, send_weights: true, ..layout });
        }
    }
    setups
}

#[test]
fn small_plans_with_every_option_match_the_reference_on_three_nodes_over_tcp() {
    let config = Config::default().pretend_node_size(2).transport(Transport::Tcp);
    for setup in full_setups(Shape { hidden: 640, ..SMALL }) {
        run(5, Paths::Nodes(2), |comm| steps(comm, setup, 1));
        if !crate::support::on_gpu() {
            gin_rt::run_local(3, &config, |comm| steps(comm, setup, 2)).unwrap();
        }
    }
}

/// Places are counted in words of 32 tokens and in groups of 512.
#[test]
fn rows_of_many_tokens_are_in_order() {
    let shape =
        Shape { is_prefill: true, tokens: 1100, hidden: 1, topk: 2, experts: 5, alignment: 1 };
    for setup in [Setup::ordered(shape), Setup::by_rank(shape)] {
        run(3, Paths::Nodes(2), |comm| {
            // By expert, the options do not ask for an order.
            let options = if setup.by_rank { setup.options() } else { shape.options() };
            let rank = Rank::with_options(comm, setup, options)?;
            let batches = rank.batches(3);
            assert!(batches.iter().any(|batch| batch.tokens.len() == shape.tokens));
            rank.dispatch(&batches, Way::default())?;
            rank.synchronize()?;
            rank.check_rows(&batches)?;
            comm.host_barrier()
        });
    }
}

fn in_the_simulator(seeds: Range<u64>) {
    for seed in seeds {
        let setup = random_setup(both_modes(SMALL)[seed as usize / 4 % 2], seed);
        let ranks = 3 + seed as usize % 3;
        simulate(ranks, Paths::of_seed(seed), seed..seed + 1, |comm| steps(comm, setup, seed));
    }
}

/// These have too many choices for one block to find their slots.
#[test]
fn rows_that_several_blocks_order_are_clean_in_the_simulator() {
    let shape = Shape { is_prefill: true, tokens: 50, hidden: 1, experts: 4, ..SMALL };
    let step = |comm: &Communicator| {
        let rank = Rank::new(comm, Setup::by_rank(shape))?;
        let batches = rank.batches(3);
        assert!(batches.iter().any(|batch| batch.tokens.len() == shape.tokens));
        rank.step(&batches, Way::default())?;
        comm.host_barrier()
    };
    simulate(2, Paths::Direct, 0..1, step);
    simulate_on_a_busy_gpu(2, Paths::Direct, 0, step);
}

#[test]
fn all_options_are_clean_in_the_simulator() {
    in_the_simulator(0..8);
    for setup in full_setups(SMALL) {
        simulate_on_a_busy_gpu(4, Paths::Nodes(2), 0, |comm| steps(comm, setup, 1));
    }
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn random_options_are_clean_in_the_simulator_under_100_seeds() {
    in_the_simulator(8..108);
}
