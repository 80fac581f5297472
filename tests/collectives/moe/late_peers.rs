//! Blocks that wait for a late peer give up their SMs, and their launch's last block does their work.

use super::layer::{Layer, Shape};
use super::reference::Batch;
use super::{SMALL, both_modes};
use crate::support::{Paths, run, simulate, simulate_on_a_busy_gpu};
use gin_device::Bf16;
use gin_rt::collectives::MoeOptions;
use gin_rt::{Communicator, Result};
use std::time::Duration;

/// Two blocks share the sum of the second token.
const SHAPE: Shape = Shape { hidden: 264, topk: 2, experts: 2, ..SMALL };

/// Every rank has all its tokens, and each goes to both ranks.
fn full_batches(shape: Shape, first: f32) -> Vec<Batch> {
    let batch = |member: usize| {
        let value = |token: usize| first + ((shape.tokens * member + token) % 100) as f32;
        Batch {
            tokens: (0..shape.tokens).map(|token| vec![value(token); shape.hidden]).collect(),
            ids: vec![vec![0, 1]; shape.tokens],
            weights: vec![vec![0.5, 0.25]; shape.tokens],
        }
    };
    vec![batch(0), batch(1)]
}

/// Rank 1 calls `be_late` before each call in which rank 0's blocks wait for it.
fn steps(comm: &Communicator, masks_failures: bool, be_late: impl Fn()) -> Result<()> {
    for shape in both_modes(SHAPE) {
        // In prefill, crossing once gives a dispatch all its stages.
        let options = shape.options().mask_failures(masks_failures).cross_once(shape.is_prefill);
        steps_of(comm, shape, options.sms(4), &be_late)?;
    }
    Ok(())
}

fn steps_of(
    comm: &Communicator,
    shape: Shape,
    options: MoeOptions,
    be_late: impl Fn(),
) -> Result<()> {
    let layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, options)?;
    for (first, in_place) in [(1.0, true), (20.0, false)] {
        let batches = full_batches(SHAPE, first);
        // With no combine after this one, the next dispatch has to wait before it writes.
        layer.dispatch(&full_batches(SHAPE, 100.0), false)?;
        comm.stream().synchronize()?;
        be_late();
        let dispatched = layer.dispatch(&batches, false)?;
        comm.stream().synchronize()?;
        layer.check_arrivals(&batches)?;
        be_late();
        layer.combine(&dispatched, in_place, false)?;
        comm.stream().synchronize()?;
        layer.check_sums(&batches, |_| false)?;
    }
    comm.host_barrier()
}

#[test]
fn nothing_is_left_undone_when_a_peer_is_late() {
    for (masks_failures, paths) in
        [(false, Paths::Direct), (true, Paths::Direct), (false, Paths::Nodes(1))]
    {
        run(2, paths, |comm| {
            let delay = Duration::from_millis(40) * comm.rank() as u32;
            steps(comm, masks_failures, || std::thread::sleep(delay))
        });
        simulate(2, paths, 0..2, |comm| steps(comm, masks_failures, || ()));
    }
}

/// Blocks that would keep later ones from starting leave their shares at once.
#[test]
fn nothing_is_left_undone_when_blocks_start_one_at_a_time() {
    for paths in [Paths::Direct, Paths::Nodes(1)] {
        simulate_on_a_busy_gpu(2, paths, 0, |comm| steps(comm, false, || ()));
    }
}

/// On a GPU, the ranks' first combines fill all SMs. Each waits for the one that the other rank queues second.
#[test]
fn two_plans_on_two_streams_do_not_keep_each_other_off_the_gpu() {
    let shape = Shape { tokens: 200, ..SHAPE };
    run(2, Paths::Direct, |comm| {
        let batches = full_batches(shape, 1.0);
        let mut plans = Vec::new();
        for _ in 0..2 {
            let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?;
            layer.gain = |_| 1.0;
            let dispatched = layer.dispatch(&batches, false)?;
            comm.stream().synchronize()?;
            layer.moe.outputs().write(0, &layer.moe.received().to_vec()?)?;
            plans.push((layer, dispatched, comm.new_stream()?));
        }
        comm.host_barrier()?;
        plans.rotate_left(comm.rank());
        for (Layer { moe, weights, sums, .. }, dispatched, stream) in &plans {
            moe.combine(stream, moe.outputs(), weights, dispatched, sums)?;
            comm.host_barrier()?;
        }
        for (layer, _, stream) in &plans {
            stream.synchronize()?;
            layer.check_sums(&batches, |_| false)?;
        }
        comm.host_barrier()
    });
}
