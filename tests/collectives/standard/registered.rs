//! Windows on the application's own memory, which is the host's, so these run only on the CPU.

use super::trial::Trial;
use gin_rt::collectives::{
    Domain, Halo, HaloOptions, PencilOptions, Pencils, ReduceOp, Standard, Transpose,
};
use gin_rt::{Communicator, Config, Job, Memory, Result, Window};
use std::process::{Command, Stdio};

/// A window on each range of `values`, which are never freed.
fn windows<const N: usize>(
    comm: &Communicator,
    values: Vec<i32>,
    ranges: [std::ops::Range<usize>; N],
) -> Result<[Window<i32>; N]> {
    let memory: &mut [i32] = bytemuck::cast_slice_mut(vec![0u128; values.len() / 4].leak());
    memory.copy_from_slice(&values);
    let start = memory.as_mut_ptr();
    // SAFETY: the ranges lie within the leaked memory, and no reference to it is used again.
    let register = |range: std::ops::Range<usize>| unsafe {
        comm.register(Memory::Host, start.add(range.start), range.len(), ())
    };
    Ok(ranges.into_iter().map(register).collect::<Result<Vec<_>>>()?.try_into().unwrap())
}

#[test]
fn windows_that_overlap_are_refused_unless_the_call_stops_short() {
    gin_rt::run_local(1, &Config::default(), |comm| -> Result<()> {
        let plan = Standard::new(comm, &comm.world()?, &Trial::cramped())?;
        let [from, to] = windows(comm, Vec::from_iter(0..12), [0..8, 4..12])?;
        let error = plan.all_gather(comm.stream(), &to, &from, 5).unwrap_err();
        assert!(error.to_string().contains("overlap, but do not start together"), "{error}");
        plan.all_gather(comm.stream(), &to, &from, 4)?;
        comm.stream().synchronize()?;
        assert_eq!(to.to_vec()?, [0, 1, 2, 3, 8, 9, 10, 11]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn in_place_a_handle_that_lacks_the_members_piece_is_refused() {
    gin_rt::run_local(2, &Config::default(), |comm| -> Result<()> {
        let plan = Standard::new(comm, &comm.world()?, &Default::default())?;
        let stream = comm.stream();
        let [all, first] = windows(comm, Vec::from_iter(0..200), [0..200, 0..100])?;
        if comm.rank() == 1 {
            for outcome in [
                plan.all_gather(stream, &all, &first, 100),
                plan.reduce_scatter(stream, &first, &all, 100, ReduceOp::Sum),
            ] {
                let error = outcome.unwrap_err().to_string();
                assert!(error.contains("in place on member 1"), "{error}");
                assert!(error.contains("needs 200 elements, but has 100"), "{error}");
            }
        }
        let own = if comm.rank() == 0 { &first } else { &all };
        plan.all_gather(stream, &all, own, 100)?;
        stream.synchronize()?;
        assert_eq!(all.to_vec()?, Vec::from_iter(0..200));
        comm.host_barrier()
    })
    .unwrap();
}

#[test]
fn a_transpose_between_windows_that_overlap_needs_in_place() {
    gin_rt::run_local(1, &Config::default(), |comm| -> Result<()> {
        let options = PencilOptions::new([2, 4, 1], [1, 1]).axis_contiguous();
        let [from, to] = windows(comm, Vec::from_iter(0..12), [0..8, 4..12])?;
        let transpose = |options| {
            Pencils::new(comm, &comm.world()?, &options)?.transpose(
                comm.stream(),
                Transpose::XToY,
                &to,
                &from,
            )
        };
        let error = transpose(options).unwrap_err();
        assert!(error.to_string().contains("overlap, which needs `in_place`"), "{error}");
        transpose(options.in_place(true))?;
        comm.stream().synchronize()?;
        assert_eq!(to.to_vec()?, [0, 2, 4, 6, 1, 3, 5, 7]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_halos_fields_that_overlap_are_refused() {
    gin_rt::run_local(1, &Config::default(), |comm| -> Result<()> {
        let [a, b] = windows(comm, Vec::from_iter(0..12), [0..8, 4..12])?;
        let options = HaloOptions::default().field::<i32>().field::<i32>();
        let exchange = |points| {
            let domain = Domain::split([points], [1], 0)?.halo(1).periodic([true]);
            Halo::structured(comm, &comm.world()?, &domain, &options)?
                .exchange(comm.stream(), &[&a, &b])
        };
        let error = exchange(3).unwrap_err();
        assert!(error.to_string().contains("fields 0 and 1 overlap"), "{error}");
        exchange(2)?;
        comm.stream().synchronize()?;
        assert_eq!(a.to_vec()?, [2, 1, 2, 1, 6, 5, 6, 5]);
        Ok(())
    })
    .unwrap();
}

/// Rank 0 sees rank 1's window, but another process cannot map rank 0's. The test starts itself as rank 1.
#[test]
fn a_window_that_one_member_cannot_see_goes_through_scratch() -> Result<()> {
    const NAME: &str = "a_window_that_one_member_cannot_see_goes_through_scratch";
    let (job, mut other) = match std::env::var_os(NAME) {
        Some(_) => (Job::from_env()?, None),
        None => {
            let jobs = Job::local(2)?;
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.arg(NAME).env(NAME, "1").envs(jobs[1].env()).stdout(Stdio::null());
            (jobs.into_iter().next().unwrap(), Some(command.spawn().unwrap()))
        }
    };
    let comm = Communicator::connect(&job, &Config::default())?;
    let plan = Standard::new(&comm, &comm.world()?, &Trial::cramped())?;
    let [values] = match comm.rank() {
        0 => windows(&comm, vec![0; 400], [0..400; 1])?,
        _ => [comm.window_in(Memory::Host, 400)?],
    };
    assert!(
        comm.rank() == 0 || values.registration().contains("staged"),
        "{}",
        values.registration()
    );
    values.write(0, &Vec::from_iter((0..400).map(|it| it << comm.rank())))?;
    plan.all_reduce(comm.stream(), &values, &values, 400, ReduceOp::Sum)?;
    comm.stream().synchronize()?;
    assert_eq!(values.to_vec()?, Vec::from_iter((0..400).map(|it| 3 * it)));
    comm.host_barrier()?;
    assert!(other.as_mut().is_none_or(|other| other.wait().unwrap().success()));
    Ok(())
}
