//! What crosses the network, by the proxies' own count.

use super::layer::{Layer, Shape};
use super::reference::Batch;
use super::{SMALL, both_modes};
use crate::support::{Paths, run};
use gin_device::{Bf16, F8E4M3};
use gin_rt::collectives::Moe;
use gin_rt::{Result, Transport};
use std::collections::BTreeSet;

#[test]
fn a_token_crosses_once_to_a_rank_in_decode_and_once_to_a_node_in_prefill() {
    for shape in both_modes(Shape { tokens: 6, hidden: 2048, topk: 6, experts: 12, ..SMALL }) {
        run(6, Paths::Nodes(2), |comm| {
            let layer = Layer::<F8E4M3>::new(comm, &comm.world()?, shape, shape.options())?;
            let batches = shape.batches(6, 7);
            let me = comm.rank();
            // GIN_TRANSPORT can make every rank a node of its own.
            let node = |rank: usize| {
                rank / (1 + usize::from(comm.placement().paths[me] == Transport::Direct))
            };
            let bytes_of = |work: &mut dyn FnMut() -> Result<()>| -> Result<usize> {
                let before = comm.proxied().unwrap()[1];
                work().and_then(|()| comm.stream().synchronize())?;
                let all =
                    comm.host_allgather(&(comm.proxied().unwrap()[1] - before).to_le_bytes())?;
                Ok(all.into_iter().map(|it| usize::from_le_bytes(it.try_into().unwrap())).sum())
            };
            let crossings = |place: &dyn Fn(usize) -> usize| {
                let tokens = batches
                    .iter()
                    .enumerate()
                    .flat_map(|(from, it)| it.ids.iter().map(move |ids| (from, ids)));
                let of_token = |(from, ids): (usize, &Vec<i32>)| {
                    let experts = ids.iter().filter_map(|&id| usize::try_from(id).ok());
                    BTreeSet::from_iter(experts.filter(|it| node(it / 2) != node(from)).map(place))
                        .len()
                };
                tokens.map(of_token).sum::<usize>()
            };
            let experts = crossings(&|it| it);
            let ranks = crossings(&|it| it / 2);
            let nodes = crossings(&|it| node(it / 2));
            assert!(experts > ranks && ranks >= nodes && nodes > 10);
            let [out, back] = if shape.is_prefill { [nodes; 2] } else { [ranks, experts] };

            let mut dispatched = None;
            let sent =
                bytes_of(&mut || layer.dispatch(&batches, false).map(|it| dispatched = Some(it)))?;
            let returned =
                bytes_of(&mut || layer.combine(dispatched.as_ref().unwrap(), true, false))?;
            // Each pair of ranks also exchanges a table of the choices, a few counts and some signals.
            let tables = 6 * 5 * (4 * 6 * 6 + 64);
            for (bytes, rows) in [(sent, out * (2048 + 4 * 16)), (returned, back * 2 * 2048)] {
                assert!(
                    (rows..=rows + tables).contains(&bytes),
                    "{bytes} bytes for {rows} of rows"
                );
            }
            layer.check_sums(&batches, |_| false)
        });
    }
}

/// After the first halves, a rank has only what its peers have written.
#[test]
fn within_a_node_a_token_crosses_once_to_a_rank_if_that_was_asked_for() {
    let shape = Shape { tokens: 4, hidden: 16, topk: 4, experts: 6, ..SMALL };
    let batch = Batch {
        tokens: vec![vec![1.0; 16]; 4],
        ids: vec![vec![0, 3, 1, 2]; 4],
        weights: vec![vec![1.0; 4]; 4],
    };
    let batches = [Batch::default(), batch];
    for (shape, cross_once) in
        both_modes(shape).into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        run(2, Paths::Direct, |comm| {
            let options = shape.options().cross_once(cross_once);
            let layer = Layer::<Bf16>::new(comm, &comm.world()?, shape, options)?;
            let Layer { moe, tokens, ids, .. } = &layer;
            assert_eq!(moe.crosses_once(), cross_once);
            let stream = comm.stream();
            let sent = moe.dispatch_send(stream, tokens, ids, layer.load(&batches)?)?;
            stream.synchronize()?;
            comm.host_barrier()?;
            if comm.rank() == 0 && comm.placement().paths[1] == Transport::Direct {
                let rows = moe.received().to_vec()?;
                let written = rows.chunks(16).filter(|row| row[0].to_bits() != 0).count();
                assert_eq!(written, if cross_once { 4 } else { 12 });
            }
            let _dispatched = moe.dispatch_receive(stream, &sent)?;
            stream.synchronize()?;
            layer.check_arrivals(&batches)?;
            comm.host_barrier()
        });
    }
}

#[test]
fn within_a_node_outputs_are_pushed_with_no_copy_to_the_plans_own() {
    for shape in both_modes(SMALL) {
        run(3, Paths::Direct, |comm| {
            let layer = Layer::<F8E4M3>::new(comm, &comm.world()?, shape, shape.options())?;
            layer.step(&shape.batches(3, 3), 0)?;
            let is_direct = comm.placement().paths.iter().all(|&path| path == Transport::Direct);
            let is_untouched = layer.moe.outputs().to_vec()?.iter().all(|it| it.to_bits() == 0);
            assert!(is_untouched || !is_direct);
            Ok(())
        });
    }
}

/// The formula of docs/moe.md, which leaves out a few KiB.
#[test]
fn memory_is_as_the_manual_says() {
    let tokens = 16;
    let hidden = 1024;
    let topk = 4;
    let local = 2;
    for shape in both_modes(Shape {
        tokens,
        hidden,
        topk,
        experts: 6 * local,
        alignment: 1,
        is_prefill: false,
    }) {
        for paths in [Paths::Nodes(3), Paths::Direct] {
            run(6, paths, |comm| {
                let moe = Moe::<F8E4M3>::new(comm, &comm.world()?, &shape.options().capacity(20))?;
                let node = comm
                    .placement()
                    .paths
                    .iter()
                    .filter(|&&path| path == Transport::Direct)
                    .count()
                    .max(1);
                let token = hidden + hidden / 32;
                let output = 2 * hidden;
                let far = 6 - node;
                let expected = if far == 0 {
                    let (rows, copies) = if shape.is_prefill { (20, 1) } else { (local * 20, 2) };
                    rows * (token + output) + copies * tokens * topk * output
                } else if shape.is_prefill {
                    let inboxes = far.div_ceil((node - 1).max(1));
                    20 * (token + output)
                        + tokens
                            * ((1 + inboxes) * (token + 33 * topk)
                                + (inboxes + far / node) * output)
                } else {
                    local * 20 * (token + output)
                        + tokens * ((1 + far) * (token + 22 * topk) + topk * output)
                };
                let expected = expected + output;
                assert!(moe.bytes().abs_diff(expected) < 6000, "{} for {expected}", moe.bytes());
                Ok(())
            });
        }
    }
}
