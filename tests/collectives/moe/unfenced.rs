//! Small decode combines from a buffer, whose outputs are pushed with no fence and polled where they land.

use super::SMALL;
use super::layer::{Layer, Shape};
use crate::support::{Paths, run, simulate, simulation};
use gin_device::Bf16;
use gin_rt::collectives::{Moe, MoeOptions};
use gin_rt::sim::Moment;
use gin_rt::{Communicator, Result};

/// The bits of a `Layer`'s way for a combine from a buffer, in halves.
const IN_HALVES: u64 = 4;

#[test]
fn an_output_whose_bits_are_all_set_arrives_as_a_nan() {
    run(2, Paths::Direct, |comm| {
        let options = MoeOptions::decode().tokens(1).hidden(16).topk(1).experts(2);
        let moe = Moe::<Bf16>::new(comm, &comm.world()?, &options)?;
        let stream = comm.stream();
        let ids = comm.buffer_from(&[1 - comm.rank() as i32])?;
        let sums = comm.buffer::<Bf16>(16)?;
        let mut row = [Bf16::from_bits(u16::MAX); 16];
        row[12..].fill(Bf16::from_f32(2.0));
        let outputs = comm.buffer_from(&row.repeat(moe.rows()))?;
        let dispatched = moe.dispatch(stream, &sums, &ids, 1)?;
        moe.combine_unweighted(stream, &outputs, &dispatched, &sums)?;
        stream.synchronize()?;
        let sums = Vec::from_iter(sums.to_vec()?.into_iter().map(Bf16::to_f32));
        assert!(sums[..12].iter().all(|sum| sum.is_nan()) && sums[12..] == [2.0; 4], "{sums:?}");
        comm.host_barrier()
    });
}

/// Each step follows one with the same routes, whose combine had only its first half.
fn steps_after_a_dropped_half(comm: &Communicator) -> Result<()> {
    let layer = Layer::<Bf16>::new(comm, &comm.world()?, SMALL, SMALL.options())?;
    let Layer { moe, weights, .. } = &layer;
    for seed in 0..4 {
        let batches = SMALL.batches(comm.world_size(), seed);
        let stale = comm.buffer_from(&vec![Bf16::from_f32(99.0); moe.outputs().len()])?;
        let dispatched = layer.dispatch(&batches, false)?;
        drop(moe.combine_send(comm.stream(), &stale, weights, &dispatched)?);
        comm.stream().synchronize()?;
        layer.step(&batches, seed % 2 * IN_HALVES)?;
    }
    comm.host_barrier()
}

#[test]
fn the_outputs_of_a_dropped_combine_are_not_taken_for_the_next() {
    run(3, Paths::Direct, steps_after_a_dropped_half);
    simulate(3, Paths::Direct, 0..4, steps_after_a_dropped_half);
}

#[test]
fn a_rank_that_dies_while_it_pushes_is_named() {
    let shape = Shape { hidden: 2048, experts: 2, ..SMALL };
    for seed in 0..6 {
        let steps = |comm: &Communicator| {
            let layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?;
            (0..4).try_for_each(|step| layer.step(&shape.batches(2, step), 0))?;
            comm.host_barrier()
        };
        simulation(2, Paths::Direct, seed..seed + 1)
            .kill_rank(1, Moment::Random)
            .run(|comm| {
                if let Err(error) = steps(comm)
                    && comm.rank() == 0
                {
                    assert_eq!(error.culprit(), Some(1), "{error}");
                }
                Ok(())
            })
            .unwrap_or_else(|finding| panic!("{finding}"));
    }
}
