//! MoE calls with particular inputs, good and bad.

use super::layer::{Layer, Shape};
use super::reference::Batch;
use super::{SMALL, both_modes};
use crate::support::{Paths, run, simulate};
use gin_device::Bf16;
use gin_rt::collectives::{Moe, MoeOptions};
use gin_rt::{Communicator, ErrorKind, Result};
use std::fmt::Debug;

const PAIRS: Shape =
    Shape { tokens: 5, hidden: 8, topk: 2, experts: 3, alignment: 1, is_prefill: false };

/// Token `i` has the value `first + i` in every channel.
fn batch(first: f32, ids: &[[i32; 2]], weights: [f32; 2]) -> Batch {
    Batch {
        tokens: (0..ids.len()).map(|index| vec![first + index as f32; 8]).collect(),
        ids: ids.iter().map(Vec::from).collect(),
        weights: vec![weights.into(); ids.len()],
    }
}

/// Runs `body` on three ranks with an identity expert each, in both modes and on each kind of path.
fn with_identity_experts(capacity: usize, body: impl Fn(&Layer<Bf16>) -> Result<()> + Sync) {
    for paths in [Paths::Direct, Paths::Nodes(2), Paths::Proxy] {
        run(3, paths, |comm| {
            for shape in both_modes(PAIRS) {
                let mut layer =
                    Layer::new(comm, &comm.world()?, shape, shape.options().capacity(capacity))?;
                layer.gain = |_| 1.0;
                body(&layer)?;
            }
            Ok(())
        });
    }
}

#[track_caller]
fn assert_says<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn empty_ranks_missing_ids_and_repeated_ids() {
    with_identity_experts(8, |layer| {
        let to_rank_0 = |first| batch(first, &[[0, -1]; 4], [1.0; 2]);
        layer.step(&[Batch::default(), to_rank_0(10.0), to_rank_0(20.0)], 0)?;
        let rank = layer.comm.rank();
        assert_eq!(layer.moe.counts().to_vec()?, [[8, 0, 0][rank]]);
        assert_eq!(layer.sums([0, 4, 4][rank])?.len(), [0, 4, 4][rank]);

        layer.step(&vec![batch(3.0, &[[0, -1], [-1, -1]], [1.0; 2]); 3], 0)?;
        assert_eq!(layer.sums(2)?, [[3.0; 8], [0.0; 8]]);

        layer.step(&vec![batch(3.0, &[[2, 2]], [0.25, 0.75]); 3], 0)?;
        assert_eq!(layer.sums(1)?, [[3.0; 8]]);
        Ok(())
    });
}

#[test]
fn three_ranks_have_86_85_and_85_of_256_experts() {
    let experts = run(3, Paths::Direct, |comm| {
        Ok(Moe::<Bf16>::new(comm, &comm.world()?, &SMALL.options().experts(256))?.local_experts())
    });
    assert_eq!(experts, [0..86, 86..171, 171..256]);
}

#[test]
fn nine_tokens_for_a_capacity_of_eight_are_an_error_that_overwrites_nothing() {
    for paths in [Paths::Direct, Paths::Nodes(2), Paths::Proxy] {
        for shape in both_modes(Shape { experts: 6, ..PAIRS }) {
            let lost = run(3, paths, |comm| overflow(comm, shape));
            assert_eq!(lost.iter().sum::<u32>(), 1, "{paths:?}, {shape:?}");
        }
    }
}

/// Returns how many of this rank's tokens were turned away.
fn overflow(comm: &Communicator, shape: Shape) -> Result<u32> {
    let layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options().capacity(8))?;
    let batches = [10.0, 20.0, 30.0].map(|first| batch(first, &[[0, 0]; 3], [0.5; 2]));
    let dispatched = layer.dispatch(&batches, false)?;
    match (comm.rank(), comm.stream().synchronize()) {
        (0, outcome) => {
            assert_says(outcome.clone(), ErrorKind::Kernel, "9 tokens were routed to");
            assert_says(outcome, ErrorKind::Kernel, "its receive capacity is 8");
            assert_eq!(layer.moe.counts().to_vec()?, [8, 0]);
            for ([member, index], values) in &layer.arrivals()?[0] {
                assert_eq!(*values, batches[*member as usize].tokens[*index as usize]);
            }
            assert!(layer.moe.received().to_vec()?[8 * 16..].iter().all(|it| it.to_bits() == 0));
        }
        (_, outcome) => outcome?,
    }
    layer.combine(&dispatched, true, false)?;
    comm.stream().synchronize()?;
    let lost = layer.moe.lost().to_vec()?;
    for (index, sum) in layer.sums(3)?.into_iter().enumerate() {
        assert_eq!((sum, lost[index]), layer.expected(&batches, index, |_| lost[index] != 0));
    }
    layer.step(&vec![batch(1.0, &[[0, 3]; 2], [0.5; 2]); 3], 0)?;
    Ok(lost[..3].iter().sum::<u32>() / 2)
}

#[test]
fn a_bad_id_is_an_error_on_its_own_rank_and_the_rest_is_delivered() {
    with_identity_experts(15, |layer| {
        let batches = [[3, 1], [0, 2], [1, -7]].map(|ids| batch(1.0, &[ids], [1.0; 2]));
        let dispatched = layer.dispatch(&batches, false)?;
        match (layer.comm.rank(), layer.comm.stream().synchronize()) {
            (0, outcome) => {
                assert_says(outcome, ErrorKind::Kernel, "id is 3, but there are 3 experts")
            }
            (1, outcome) => outcome?,
            (_, outcome) => assert_says(outcome, ErrorKind::Kernel, "id is -7"),
        }
        layer.check_arrivals(&batches)?;
        layer.combine(&dispatched, false, false)?;
        layer.comm.stream().synchronize()?;
        layer.check_sums(&batches, |_| false)
    });
}

#[test]
fn bad_settings_fail_on_every_rank() {
    run(2, Paths::Direct, |comm| {
        let world = comm.world()?;
        let good = SMALL.options();
        let new = |options: [MoeOptions; 2]| Moe::<Bf16>::new(comm, &world, &options[comm.rank()]);
        assert_says(new([MoeOptions::decode(); 2]), ErrorKind::InvalidInput, "`tokens` is 0");
        assert_says(new([good.topk(usize::MAX); 2]), ErrorKind::InvalidInput, "must be 1 to 2048");
        assert_says(new([good.tokens(1 << 30); 2]), ErrorKind::InvalidInput, "the limit is");
        assert_says(new([good, good.sms(0)]), ErrorKind::InvalidInput, "at least one SM");
        assert_says(new([good, good.hidden(5)]), ErrorKind::Mismatch, "hidden: 5");
        let alone = comm.team(&[0, comm.rank()][..=comm.rank()])?;
        assert_says(
            Moe::<Bf16>::new(comm, &alone, &good),
            ErrorKind::Mismatch,
            "that of rank 0 is rank 0",
        );
        new([good.sms(1), good.sms(3)]).map(drop)
    });
}

#[test]
fn bad_calls_are_refused_and_leave_the_plan_usable() {
    run(2, Paths::Direct, |comm| {
        let layer = Layer::<Bf16>::new(comm, &comm.world()?, SMALL, SMALL.options())?;
        let Layer { moe, tokens, ids, weights, sums, .. } = &layer;
        let stream = comm.stream();
        let refused =
            |outcome: Result<()>, words| assert_says(outcome, ErrorKind::InvalidInput, words);
        let short = comm.buffer(5)?;
        refused(moe.dispatch(stream, tokens, ids, 4).map(drop), "the plan was made for 3");
        refused(moe.dispatch(stream, &short, ids, 1).map(drop), "`tokens` has 5 elements");
        let stale = moe.dispatch(stream, tokens, ids, 3)?;
        let sent = moe.dispatch_send(stream, tokens, ids, 2)?;
        refused(moe.dispatch(stream, tokens, ids, 1).map(drop), "before `dispatch_receive`");
        let fresh = moe.dispatch_receive(stream, &sent)?;
        refused(moe.combine(stream, moe.outputs(), weights, &stale, sums), "latest dispatch");
        refused(moe.combine(stream, &short, weights, &fresh, sums), "`outputs` has 5");
        refused(moe.combine(stream, moe.outputs(), weights, &fresh, &short), "`sums` has 5");
        moe.combine(stream, moe.outputs(), weights, &fresh, sums)?;
        refused(moe.combine(stream, moe.outputs(), weights, &fresh, sums), "has been used");
        refused(moe.dispatch(stream, moe.received(), ids, 1).map(drop), "receives into");
        // Halves whose handles are dropped are finished by the next dispatch.
        drop(moe.dispatch_send(stream, tokens, ids, 3)?);
        let last = moe.dispatch(stream, tokens, ids, 3)?;
        refused(moe.combine(stream, moe.outputs(), weights, &last, moe.outputs()), "own rows");
        drop(moe.combine_send(stream, moe.outputs(), weights, &last)?);
        stream.synchronize()?;
        layer.step(&SMALL.batches(2, 1), 0)
    });
}

/// Identity experts need no kernel, so whole steps can follow each other with no host between them.
fn replay_steps(comm: &Communicator, shape: Shape) -> Result<()> {
    let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, shape.options())?;
    layer.gain = |_| 1.0;
    let Layer { moe, tokens, ids, weights, sums, .. } = &layer;
    let stream = comm.stream();
    let dispatch = || moe.dispatch(stream, tokens, ids, shape.tokens);
    let alone = stream.capture(|| dispatch().map(drop))?;
    let whole =
        stream.capture(|| moe.combine(stream, moe.received(), weights, &dispatch()?, sums))?;
    comm.host_barrier()?; // On a GPU, making a graph can wait for another rank's running kernel.
    for seed in 0..2 {
        let mut batches = shape.batches(comm.world_size(), seed);
        for batch in &mut batches {
            batch.tokens.resize(shape.tokens, vec![0.0; shape.hidden]);
            batch.ids.resize(shape.tokens, vec![-1; shape.topk]);
            batch.weights.resize(shape.tokens, vec![1.0; shape.topk]);
        }
        layer.load(&batches)?;
        for graph in [&alone, &alone, &whole, &whole] {
            stream.replay(graph)?;
        }
        stream.synchronize()?;
        layer.check_sums(&batches, |_| false)?;
    }
    comm.host_barrier()
}

#[test]
fn graphs_replay_back_to_back() {
    for shape in both_modes(SMALL) {
        run(4, Paths::Nodes(2), |comm| replay_steps(comm, shape));
        simulate(4, Paths::Nodes(2), 0..1, |comm| replay_steps(comm, shape));
    }
}

#[test]
fn graphs_that_are_replayed_out_of_order_are_an_error() {
    run(2, Paths::Direct, |comm| {
        let layer = Layer::<Bf16>::new(comm, &comm.world()?, SMALL, SMALL.options())?;
        let Layer { moe, weights, sums, .. } = &layer;
        let stream = comm.stream();
        let dispatched = layer.dispatch(&SMALL.batches(2, 1), false)?;
        comm.host_barrier()?;
        let combine =
            stream.capture(|| moe.combine(stream, moe.outputs(), weights, &dispatched, sums))?;
        comm.host_barrier()?;
        stream.replay(&combine).and_then(|()| stream.synchronize())?;
        assert_says(
            stream.replay(&combine).and_then(|()| stream.synchronize()),
            ErrorKind::Kernel,
            "out of step",
        );
        Ok(())
    });
}

#[test]
fn a_combine_that_is_replayed_after_a_larger_dispatch_is_an_error() {
    run(1, Paths::Direct, |comm| {
        let layer = Layer::<Bf16>::new(comm, &comm.world()?, SMALL, SMALL.options())?;
        let Layer { moe, tokens, ids, weights, sums, .. } = &layer;
        let stream = comm.stream();
        let outputs = comm.buffer::<Bf16>(moe.outputs().len())?;
        let dispatched = moe.dispatch(stream, tokens, ids, 1)?;
        let combine =
            stream.capture(|| moe.combine(stream, &outputs, weights, &dispatched, sums))?;
        stream.replay(&combine).and_then(|()| stream.synchronize())?;
        moe.dispatch(stream, tokens, ids, 2)?;
        let replayed = stream.replay(&combine).and_then(|()| stream.synchronize());
        assert_says(replayed, ErrorKind::Kernel, "a dispatch of another size");
        Ok(())
    });
}

#[test]
fn in_decode_the_first_halves_finish_before_any_peer_has_started() {
    run(3, Paths::Nodes(2), |comm| {
        let mut layer = Layer::<Bf16>::new(comm, &comm.world()?, SMALL, SMALL.options())?;
        layer.gain = |_| 1.0;
        let Layer { moe, tokens, ids, weights, sums, .. } = &layer;
        let stream = comm.stream();
        let batches = SMALL.batches(3, 3);
        let count = layer.load(&batches)?;
        let sent = in_turn(comm, || moe.dispatch_send(stream, tokens, ids, count))?;
        tokens.write(0, &vec![Bf16::MAX; tokens.len()])?;
        let dispatched = moe.dispatch_receive(stream, &sent)?;
        let sent =
            in_turn(comm, || moe.combine_send(stream, moe.received(), weights, &dispatched))?;
        weights.write(0, &vec![0.0; weights.len()])?;
        moe.combine_receive(stream, &sent, sums).and_then(|()| stream.synchronize())?;
        layer.check_sums(&batches, |_| false)
    });
}

/// Each rank's work has ended before the next rank queues its own.
fn in_turn<T>(comm: &Communicator, work: impl FnOnce() -> Result<T>) -> Result<T> {
    for _ in 0..comm.rank() {
        comm.host_barrier()?;
    }
    let result = work()?;
    comm.stream().synchronize()?;
    (comm.rank()..comm.world_size()).try_for_each(|_| comm.host_barrier()).map(|()| result)
}
