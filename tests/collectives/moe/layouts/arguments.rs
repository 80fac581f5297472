//! Particular tokens, ids and options, good and bad.

use super::model::Setup;
use super::rank::{Rank, Way};
use crate::moe::layer::Shape;
use crate::moe::reference::Batch;
use crate::moe::{SMALL, both_modes};
use crate::rounds::assert_fails;
use crate::support::{Paths, run};
use bytemuck::cast_slice;
use gin_device::{Bf16, F8E4M3};
use gin_rt::ErrorKind;
use gin_rt::collectives::{Moe, MoeOptions, RowLayout, ScaleFormat, Tokens, TopK};

#[test]
fn packed_scales_have_the_bits_and_the_places_that_deepgemm_reads() {
    run(1, Paths::Direct, |comm| {
        let options = MoeOptions::decode().tokens(2).hidden(1024).topk(1).experts(2);
        let options = options.scale_format(ScaleFormat::Ue8m0).scales_by_column(true).ordered(true);
        let moe = Moe::<F8E4M3>::new(comm, &comm.world()?, &options)?;
        // 448 is the most that a scale of one holds, and 450 is the next BF16 value.
        let peaks = [448.0, 450.0, -896.0, 1.0, 224.0, 0.0, 3.5, 1.0e30];
        let mut tokens = vec![Bf16::from_f32(0.0); 2 * 1024];
        for (group, peak) in peaks.into_iter().enumerate() {
            tokens[1024 + 129 * group] = Bf16::from_f32(peak);
        }
        moe.dispatch(comm.stream(), &comm.buffer_from(&tokens)?, &comm.buffer_from(&[1, 1])?, 2)?;
        comm.stream().synchronize()?;

        // Two experts, each with two columns of four rows.
        let words = moe.packed_scales().to_vec()?;
        assert_eq!((words.len(), moe.scale_stride(), moe.scales().len()), (16, 4, 0));
        assert_eq!(
            [words[9], words[13]].map(u32::to_le_bytes),
            [[127, 128, 128, 119], [126, 19, 120, 218]]
        );
        let row = &moe.received().to_vec()?[5 * 1024..];
        assert_eq!([0, 129, 258, 387].map(|at| row[at].to_f32()), [448.0, 224.0, -448.0, 256.0]);
        Ok(())
    });
}

#[test]
fn fp8_tokens_and_their_scales_arrive_bit_for_bit() {
    for shape in both_modes(Shape { tokens: 1, hidden: 256, topk: 1, experts: 3, ..SMALL }) {
        run(3, Paths::Nodes(2), |comm| {
            let moe = Moe::<F8E4M3>::new(comm, &comm.world()?, &shape.options())?;
            // Every byte is there, NaN included, and the scales are a signalling NaN and a subnormal.
            let bytes = Vec::from_iter(0..=255u8);
            let words = [0x7f80_0001u32, 5];
            let tokens = comm.buffer_from(&bytes)?;
            let scales = comm.buffer_from(&words)?;
            let ids = comm.buffer_from(&[(comm.rank() as i64 + 1) % 3])?;
            comm.host_barrier()?;
            moe.dispatch_with(comm.stream(), Tokens::fp8(&tokens, &scales), TopK::i64(&ids, 1))?;
            comm.stream().synchronize()?;
            assert_eq!(cast_slice::<_, u8>(&moe.received().to_vec()?[..256]), bytes);
            assert_eq!(cast_slice::<_, u32>(&moe.scales().to_vec()?[..2]), words);
            comm.host_barrier()
        });
    }
}

#[test]
fn an_i64_id_is_not_cut_to_32_bits() {
    let [decode, prefill] = both_modes(Shape { tokens: 1, ..SMALL });
    let plain = Setup { ordered: false, ..Setup::ordered(decode) };
    let mapped = Setup { slots: Some(9), ..plain };
    for setup in [plain, mapped, Setup::ordered(prefill), Setup::by_rank(prefill)] {
        run(3, Paths::Nodes(2), |comm| {
            let rank = Rank::new(comm, setup)?;
            let way = Way { wide_ids: true, ..Way::default() };
            // To the reference, 7 is out of range too, although a slot has that number.
            let batch = Batch {
                tokens: vec![vec![1.0; SMALL.hidden]],
                ids: vec![vec![7, 6, 0]],
                weights: vec![vec![0.5; 3]],
            };
            let batches = vec![batch; 3];
            let bad = [(1 << 32) + 6, u32::MAX.into(), 7i64][comm.rank()];
            rank.ids.write(0, cast_slice(&[bad, 6, 0]))?;
            comm.host_barrier()?;
            let dispatched = rank.dispatch_to(TopK::i64(&rank.ids, 1), &batches, way)?;
            let words = format!("id is {bad}, but there are 7 experts");
            assert_fails(rank.synchronize(), ErrorKind::Kernel, &words);
            rank.finish_step(&batches, &dispatched, way)?;
            comm.host_barrier()
        });
    }
}

#[test]
fn an_ordered_plan_that_overflows_drops_the_last_rows() {
    for shape in both_modes(Shape { topk: 1, experts: 3, ..SMALL }) {
        for setup in [Setup::ordered(shape), Setup::by_rank(shape)] {
            run(3, Paths::Nodes(2), |comm| {
                let rank = Rank::with_options(comm, setup, setup.options().capacity(5))?;
                let batch = Batch {
                    tokens: vec![vec![1.0; shape.hidden]; 3],
                    ids: vec![vec![0]; 3],
                    weights: vec![vec![1.0]; 3],
                };
                comm.host_barrier()?;
                let dispatched = rank.dispatch(&vec![batch; 3], Way::default())?;
                let outcome = rank.synchronize();
                let rows = rank.rows()?;
                if comm.rank() == 0 {
                    let is_shared = shape.is_prefill || setup.by_rank;
                    let whose = if is_shared { "this rank's experts" } else { "expert 0" };
                    assert_fails(
                        outcome,
                        ErrorKind::Kernel,
                        &format!("9 tokens were routed to {whose}"),
                    );
                    let origins = Vec::from_iter(rows.iter().flatten().map(|row| row.origin));
                    assert_eq!(origins, [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1]]);
                } else {
                    outcome?;
                }
                rank.combine(&rows, &dispatched, Way::default())?;
                rank.synchronize()?;
                assert_eq!(
                    rank.moe.lost().to_vec()?,
                    [[0, 0, 0], [0, 0, 1], [1, 1, 1]][comm.rank()]
                );
                comm.host_barrier()
            });
        }
    }
}

#[test]
fn options_that_differ_or_do_not_fit_fail_on_every_rank() {
    run(2, Paths::Direct, |comm| {
        let world = comm.world()?;
        let good = SMALL.options();
        for (other, words) in [
            (good.layout(RowLayout::ByRank), "ByRank"),
            (good.ordered(true), "ordered: true"),
            (good.send_weights(true), "send_weights: true"),
            (good.expert_slots(8), "expert_slots: Some(8)"),
            (good.scale_format(ScaleFormat::PowerOfTwo), "PowerOfTwo"),
            (good.scales_by_column(true), "scales_by_column: true"),
        ] {
            let made = Moe::<F8E4M3>::new(comm, &world, &[good, other][comm.rank()]);
            assert_fails(made, ErrorKind::Mismatch, words);
        }
        for (bad, words) in [
            (good.expert_slots(6), "`expert_slots` is 6, but must be 7 to"),
            (good.scales_by_column(true), "need a MoE plan for FP8"),
            (good.scale_format(ScaleFormat::Ue8m0), "need a MoE plan for FP8"),
        ] {
            assert_fails(Moe::<Bf16>::new(comm, &world, &bad), ErrorKind::InvalidInput, words);
        }
        Ok(())
    });
}

#[test]
fn arguments_that_do_not_fit_are_refused_and_leave_the_plan_usable() {
    run(2, Paths::Direct, |comm| {
        let shape = Shape { hidden: 256, ..SMALL };
        let plain = Rank::new(comm, Setup { ordered: false, ..Setup::ordered(shape) })?;
        let by_rank =
            Rank::new(comm, Setup { scales: Some(ScaleFormat::F32), ..Setup::by_rank(shape) })?;
        let Rank { tokens, scales, ids, weights, sums, .. } = &by_rank;
        let stream = comm.stream();
        let short = comm.buffer::<u32>(5)?;
        let bf16 = Tokens::bf16(tokens);
        let topk = TopK::i32(ids, 3);
        for (rank, tokens, topk, words) in [
            (&plain, Tokens::fp8(tokens, scales), topk, "experts get BF16"),
            (&plain, bf16, topk.weights(weights), "without `send_weights`"),
            (&plain, bf16, TopK::saved(ids, 3), "`ordered(true)`"),
            (&by_rank, Tokens::fp8(tokens, &short), topk, "`scales` has 5 elements"),
            (&by_rank, Tokens::fp8(sums, scales), topk, "`tokens` has elements of 2 bytes"),
            (&by_rank, Tokens::fp8(tokens, by_rank.moe.scales()), topk, "receives into"),
            (&by_rank, Tokens::fp8_by_column(tokens, scales, 2), topk, "cannot be 2 apart"),
            (&by_rank, Tokens::fp8_by_column(tokens, scales, usize::MAX), topk, "apart"),
            (&by_rank, Tokens::fp8_by_column(tokens, &short, 3), topk, "`scales` has 5"),
            (&by_rank, bf16, TopK::i64(weights, 3), "`topk_ids` has elements of 4 bytes"),
            (&by_rank, bf16, topk.weights(&short), "`topk_weights` has 5"),
            (&by_rank, bf16, TopK::saved(&short, 3), "`routing` has 5"),
        ] {
            let outcome = rank.moe.dispatch_with(stream, tokens, topk);
            assert_fails(outcome, ErrorKind::InvalidInput, words);
        }
        comm.host_barrier()?;
        let batches = by_rank.batches(1);
        let dispatched = by_rank.dispatch(&batches, Way::default())?;
        let weighted =
            by_rank.moe.combine(stream, by_rank.moe.outputs(), weights, &dispatched, sums);
        assert_fails(weighted, ErrorKind::InvalidInput, "`combine_unweighted`");
        by_rank.finish_step(&batches, &dispatched, Way::default())?;
        plain.step(&batches, Way::default())?;
        comm.host_barrier()
    });
}
