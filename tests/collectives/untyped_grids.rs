//! Halos and transposes whose element type is a run-time value.

use crate::halo_cases::{Boxes, Style};
use crate::pencil_cases::Case;
use crate::rounds::assert_fails;
use crate::support::{Paths, run};
use gin_rt::collectives::{
    Halo, HaloOptions, PencilOptions, Pencils, Standard, StandardOptions, Transpose, UntypedPencils,
};
use gin_rt::{DataType, ErrorKind};

#[test]
fn untyped_fields_are_exchanged_in_windows_of_bytes() {
    run(4, Paths::Nodes(2), |comm| {
        let boxes = Boxes::even([3, 2], [2, 2], 1);
        let options =
            HaloOptions::default().field_untyped(DataType::F64, 3).field_untyped(DataType::F16, 1);
        let mut halo =
            Halo::structured(comm, &comm.world()?, &boxes.domain(comm.rank()), &options)?;
        Style::of(&[24, 2]).check(comm, &mut halo, &boxes.points(comm.rank()))
    });
}

#[test]
fn untyped_pencils_transpose_complex_numbers_together_with_typed_ones() {
    run(4, Paths::Nodes(2), |comm| {
        let case = Case::new([3, 4, 5], [2, 2]).axis_contiguous();
        let options = PencilOptions::new(case.grid, case.process_grid).axis_contiguous();
        let world = comm.world()?;
        let mut typed = None;
        let mut untyped = None;
        if comm.rank() == 0 {
            typed = Some(Pencils::<[f32; 2]>::new(comm, &world, &options)?);
        } else {
            untyped = Some(UntypedPencils::new(comm, &world, &options, DataType::F32, 2)?);
        }
        let from = comm.window::<[f32; 2]>(60)?;
        let to = comm.window::<[f32; 2]>(60)?;
        let pencil = |axis| {
            let ids = case.points(axis, comm.rank()).into_iter().flatten();
            Vec::from_iter(ids.map(|id| [id as f32, -(id as f32)]))
        };
        for transpose in Transpose::ALL {
            from.write(0, &pencil(transpose.input() as usize))?;
            if let Some(pencils) = &typed {
                pencils.transpose(comm.stream(), transpose, &to, &from)?;
            }
            if let Some(pencils) = &untyped {
                pencils.transpose(comm.stream(), transpose, to.untyped(), from.untyped())?;
            }
            comm.stream().synchronize()?;
            let expected = pencil(transpose.output() as usize);
            assert_eq!(to.to_vec()?[..expected.len()], expected, "{transpose}");
        }
        comm.host_barrier()
    });
}

#[test]
fn bad_elements_are_refused() {
    run(1, Paths::Direct, |comm| {
        let options = PencilOptions::new([2; 3], [1, 1]);
        let plan = |components| {
            UntypedPencils::new(comm, &comm.world()?, &options, DataType::F64, components)
        };
        assert_fails(plan(0), ErrorKind::InvalidInput, "at least one component");
        assert_fails(plan(usize::MAX), ErrorKind::InvalidInput, "1 TiB");
        let floats = comm.window::<f32>(16)?;
        let bytes = comm.window::<u8>(64)?;
        let refused =
            plan(1)?.transpose(comm.stream(), Transpose::XToY, floats.untyped(), bytes.untyped());
        assert_fails(
            refused,
            ErrorKind::InvalidInput,
            "the output of X->Y has elements of 4 bytes",
        );
        Ok(())
    });
}

#[test]
fn teams_that_make_different_kinds_of_plan_together_get_a_mismatch() {
    run(2, Paths::Direct, |comm| {
        let alone = comm.team(&[comm.rank()])?;
        let outcome = match comm.rank() {
            0 => Standard::new(comm, &alone, &StandardOptions::default()).map(drop),
            _ => Pencils::<f32>::new(comm, &alone, &PencilOptions::new([2; 3], [1, 1])).map(drop),
        };
        assert_fails(outcome, ErrorKind::Mismatch, "the ranks are making different plans");
        Ok(())
    });
}
