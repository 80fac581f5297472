//! Combines that read a window of the application's in place.

use super::layer::Layer;
use super::reference::Batch;
use super::{SMALL, both_modes};
use crate::rounds::assert_mismatch;
use crate::support::{Paths, run};
use gin_device::Bf16;
use gin_rt::{ErrorKind, Result, Window};

#[test]
fn a_window_that_was_swapped_in_is_read_in_place() {
    for shape in both_modes(SMALL) {
        for paths in [Paths::Direct, Paths::Nodes(2)] {
            run(3, paths, |comm| {
                let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?;
                // Its copies differ in length.
                let mut window = comm.window(layer.moe.outputs().len() + comm.rank())?;
                for seed in 0..4 {
                    let address = window.as_ptr();
                    layer.moe.swap_outputs(&mut window)?;
                    assert_eq!(layer.moe.outputs().as_ptr(), address);
                    let batches = shape.batches(3, seed);
                    let dispatched = layer.dispatch(&batches, false)?;
                    comm.stream().synchronize()?;
                    window.write(0, &vec![Bf16::MAX; window.len()])?;
                    layer.combine(&dispatched, true, seed >= 2)?;
                    comm.stream().synchronize()?;
                    layer.check_sums(&batches, |_| false)?;
                }
                comm.host_barrier()
            });
        }
    }
}

#[test]
fn members_whose_windows_differ_all_get_a_mismatch() {
    for shape in both_modes(SMALL) {
        run(3, Paths::Direct, |comm| {
            let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?;
            let mut window = comm.window(layer.moe.outputs().len())?;
            if comm.rank() == 1 {
                layer.moe.swap_outputs(&mut window)?;
            }
            let dispatched = layer.dispatch(&shape.batches(3, 0), false)?;
            comm.stream().synchronize()?;
            layer.combine(&dispatched, true, false)?;
            assert_mismatch(comm.stream().synchronize(), &["MoE `combine` from window"]);
            Ok(())
        });
    }
}

#[test]
fn a_window_that_is_short_on_any_member_is_refused_on_all() {
    run(2, Paths::Direct, |comm| {
        let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, SMALL, SMALL.options())?;
        let len = layer.moe.outputs().len();
        let error = layer.moe.swap_outputs(&mut comm.window(len - comm.rank())?).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(&format!("{} elements on rank 1", len - 1)), "{error}");
        layer.step(&SMALL.batches(2, 0), 0)
    });
}

/// A step whose experts write to `window`, which `Layer` cannot do.
fn step_in(layer: &Layer<Bf16>, window: &Window<Bf16>, batches: &[Batch]) -> Result<()> {
    let Layer { moe, weights, sums, comm, .. } = layer;
    let dispatched = layer.dispatch(batches, false)?;
    comm.stream().synchronize()?;
    window.write(0, &moe.received().to_vec()?)?;
    moe.combine_in_place(comm.stream(), window, Some(weights), &dispatched, sums)?;
    comm.stream().synchronize()
}

#[test]
fn each_combine_may_read_another_window_in_place() {
    for shape in both_modes(SMALL) {
        for paths in [Paths::Direct, Paths::Nodes(2)] {
            run(3, paths, |comm| {
                let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?;
                layer.gain = |_| 1.0;
                let len = layer.moe.outputs().len();
                let windows = [comm.window(len)?, comm.window(len + comm.rank())?];
                for seed in 0..3 {
                    let batches = shape.batches(3, seed);
                    step_in(&layer, &windows[seed as usize % 2], &batches)?;
                    layer.check_sums(&batches, |_| false)?;
                }
                assert!(layer.moe.outputs().to_vec()?.iter().all(|it| it.to_bits() == 0));
                layer.step(&shape.batches(3, 3), 2)?;

                if paths == Paths::Direct {
                    let outcome = step_in(&layer, &windows[comm.rank() % 2], &shape.batches(3, 4));
                    assert_mismatch(outcome, &["MoE `combine` from window"]);
                    return Ok(());
                }
                comm.host_barrier()
            });
        }
    }
}
