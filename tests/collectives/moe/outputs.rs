//! Combines whose outputs share memory with something else, have moved, or are not finite.

use crate::support::{Paths, run, simulate};
use gin_device::Bf16;
use gin_rt::collectives::{Moe, MoeOptions};
use gin_rt::{Buffer, Communicator, ErrorKind, Result};

fn values(buffer: &Buffer<Bf16>) -> Result<Vec<f32>> {
    Ok(buffer.to_vec()?.iter().map(|it| it.to_f32()).collect())
}

/// Both ranks send all their tokens to rank 0's expert, which works in place. No rank waits between its calls.
fn identity_steps(comm: &Communicator, count: usize, hidden: usize) -> Result<()> {
    let options = MoeOptions::decode().tokens(count).hidden(hidden).topk(1).experts(2);
    let moe = Moe::<Bf16>::new(comm, &comm.world()?, &options)?;
    let stream = comm.stream();
    let ids = comm.buffer_from(&vec![0; count])?;
    let weights = comm.buffer_from(&vec![1.0; count])?;
    let mut steps = Vec::new();
    for step in 0..8 {
        let value = (1 + 2 * step + comm.rank()) as f32;
        let tokens = comm.buffer_from(&vec![Bf16::from_f32(value); count * hidden])?;
        steps.push((value, tokens, comm.buffer::<Bf16>(count * hidden)?));
    }
    for (step, (_, tokens, sums)) in steps.iter().enumerate() {
        let count = if step % 2 == comm.rank() { count } else { 0 };
        let dispatched = moe.dispatch(stream, tokens, &ids, count)?;
        moe.combine(stream, moe.received(), &weights, &dispatched, sums)?;
    }
    stream.synchronize()?;
    for (value, _, sums) in steps.iter().skip(comm.rank()).step_by(2) {
        assert_eq!(values(sums)?.into_iter().find(|it| it != value), None, "wanted {value}");
    }
    comm.host_barrier()
}

#[test]
fn the_received_rows_may_be_the_outputs_in_the_simulator() {
    simulate(2, Paths::Direct, 0..4, |comm| identity_steps(comm, 4, 16));
}

#[test]
fn the_received_rows_may_be_the_outputs() {
    run(2, Paths::Direct, |comm| identity_steps(comm, 128, 2048));
}

#[test]
fn the_sums_may_replace_the_outputs() {
    run(1, Paths::Direct, |comm| {
        let options = MoeOptions::decode().tokens(8).hidden(16).topk(1).experts(2);
        let moe = Moe::<Bf16>::new(comm, &comm.world()?, &options.ordered(true))?;
        let stream = comm.stream();
        let tokens = Vec::from_iter((0..8 * 16).map(|at| Bf16::from_f32((1 + at / 16) as f32)));
        let tokens = comm.buffer_from(&tokens)?;
        let ids = comm.buffer_from(&[1, 0, 0, 0, 0, 0, 0, 0])?;
        let weights = comm.buffer_from(&[1.0; 8])?;
        let dispatched = moe.dispatch(stream, &tokens, &ids, 8)?;
        stream.synchronize()?;
        let both = comm.buffer_from(&moe.received().to_vec()?)?;
        moe.combine(stream, &both, &weights, &dispatched, &both)?;
        stream.synchronize()?;
        let firsts = Vec::from_iter(values(&both)?.into_iter().step_by(16).take(8));
        assert_eq!(firsts, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
        Ok(())
    });
}

/// Rank 2 runs ahead and is masked, so rank 0's own rows are moved into its holes. Rank 1 has no tokens in that step.
#[test]
fn moved_rows_are_found_although_a_peer_has_begun_the_next_step() {
    simulate(3, Paths::Direct, 0..6, |comm| {
        let options = MoeOptions::decode().tokens(4).hidden(16).topk(1).experts(3);
        let mut moe = Moe::<Bf16>::new(comm, &comm.world()?, &options)?;
        let stream = comm.stream();
        let tokens = Vec::from_iter((0..4 * 16).map(|at| Bf16::from_f32((1 + at / 16) as f32)));
        let tokens = comm.buffer_from(&tokens)?;
        let ids = comm.buffer_from(&[0; 4])?;
        let weights = comm.buffer_from(&[1.0; 4])?;
        let sums = comm.buffer::<Bf16>(4 * 16)?;
        let mut sent = None;
        if comm.rank() == 2 {
            sent = Some(moe.dispatch_send(stream, &tokens, &ids, 2)?);
            stream.synchronize()?;
        }
        comm.host_barrier()?;
        let outputs = comm.buffer::<Bf16>(moe.outputs().len())?;
        if sent.is_none() {
            moe.mask(&[2])?;
            let dispatched = moe.dispatch(stream, &tokens, &ids, [2, 0][comm.rank()])?;
            stream.synchronize()?;
            let rows = moe.counts().to_vec()?[0] as usize;
            outputs.write(0, &moe.received().to_vec()?[..16 * rows])?;
            moe.combine(stream, &outputs, &weights, &dispatched, &sums)?;
            moe.dispatch(stream, &tokens, &ids, [0, 4][comm.rank()])?;
            stream.synchronize()?;
            if comm.rank() == 0 {
                assert_eq!(values(&sums)?[..32], values(&tokens)?[..32]);
            }
        }
        comm.host_barrier()
    });
}

#[test]
fn an_infinite_row_that_is_named_twice_is_added_once() {
    run(1, Paths::Direct, |comm| {
        let options = MoeOptions::decode().tokens(1).hidden(16).topk(2).experts(1);
        let moe = Moe::<Bf16>::new(comm, &comm.world()?, &options)?;
        let stream = comm.stream();
        let tokens = comm.buffer::<Bf16>(16)?;
        let sums = comm.buffer::<Bf16>(16)?;
        let dispatched = moe.dispatch(stream, &tokens, &comm.buffer_from(&[0, 0])?, 1)?;
        stream.synchronize()?;
        moe.outputs().write(0, &[Bf16::from_f32(f32::INFINITY); 16])?;
        moe.combine_unweighted(stream, moe.outputs(), &dispatched, &sums)?;
        stream.synchronize()?;
        assert_eq!(values(&sums)?[0], f32::INFINITY);
        Ok(())
    });
}

/// A framework's view of the plan's memory may start at any row.
#[test]
fn later_rows_of_the_plans_own_memory_are_refused_like_its_first() {
    run(1, Paths::Direct, |comm| {
        let options = MoeOptions::prefill().tokens(2).hidden(16).topk(1).experts(1);
        let moe = Moe::<Bf16>::new(comm, &comm.world()?, &options)?;
        let stream = comm.stream();
        // SAFETY: the plan has two rows, and outlives these buffers.
        let second_row = |rows: &Buffer<Bf16>| unsafe {
            comm.buffer_from_raw(rows.memory(), rows.as_ptr().add(16), 16, ())
        };
        let received = second_row(moe.received())?;
        let outputs = second_row(moe.outputs())?;
        let row = comm.buffer::<Bf16>(16)?;
        let ids = comm.buffer_from(&[0])?;
        for (case, tokens, outputs, sums) in [
            ("`tokens`", &received, moe.outputs(), &row),
            ("`sums`", &row, moe.outputs(), &received),
            ("`sums`", &row, moe.outputs(), &outputs),
            ("`outputs`", &row, &outputs, &row),
        ] {
            let error = moe
                .dispatch(stream, tokens, &ids, 1)
                .and_then(|dispatched| moe.combine_unweighted(stream, outputs, &dispatched, sums))
                .expect_err(case);
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(case), "{error}");
        }
        stream.synchronize()
    });
}
