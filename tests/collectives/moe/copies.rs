//! `copy_rows`, and combines from buffers that are shorter than the plan's.

use super::layer::Shape;
use super::{SMALL, both_modes};
use crate::support::{Paths, run};
use gin_device::{Bf16, F8E4M3};
use gin_rt::collectives::{Moe, RowCopies, RowLayout, Tokens, TopK};
use gin_rt::{Communicator, Result};

/// What the caller's buffers hold before a copy.
const STALE: u8 = 0x55;

/// Compares each copy with the plan's own buffers.
fn copy_and_compare(comm: &Communicator, shape: Shape, layout: RowLayout, seed: u64) -> Result<()> {
    let options =
        shape.options().layout(layout).send_weights(true).scales_by_column(seed.is_multiple_of(2));
    let mut moe = Moe::<F8E4M3>::new(comm, &comm.world()?, &options)?;
    moe.set_sms(1 + seed as usize % 3)?;
    let stream = comm.stream();
    let batch = &shape.batches(comm.world_size(), seed)[comm.rank()];
    let tokens = Vec::from_iter(batch.tokens.concat().into_iter().map(Bf16::from_f32));
    let tokens = comm.buffer_from(&tokens)?;
    let ids = comm.buffer_from(&batch.ids.concat())?;
    let weights = comm.buffer_from(&batch.weights.concat())?;
    let topk = TopK::i32(&ids, batch.tokens.len()).weights(&weights);
    moe.dispatch_with(stream, Tokens::bf16(&tokens), topk)?;
    stream.synchronize()?;

    let mut used = Vec::new();
    let mut ends = Vec::new();
    for (offset, count) in moe.offsets().to_vec()?.into_iter().zip(moe.counts().to_vec()?) {
        used.extend(offset as usize..(offset + count) as usize);
        ends.push(offset + count);
    }
    let rows = used.last().map_or(0, |last| last + 1) + 2;
    let is_by_rank = layout == RowLayout::ByRank;
    let labels = if is_by_rank { shape.topk } else { 1 };
    let words = shape.hidden.div_ceil(128);
    let zeroes = seed.is_multiple_of(3);
    let to_tokens = comm.buffer_from(&vec![STALE; rows * shape.hidden])?;
    let to_scales = comm.buffer::<f32>((rows + 1) * words)?;
    let to_ids = comm.buffer::<i64>(rows * labels)?;
    let to_weights = comm.buffer_from(&vec![9f32; rows * labels])?;
    let to_origins = comm.buffer::<[u32; 2]>(rows)?;
    let to_ends = comm.buffer::<u32>(ends.len())?;
    let to = RowCopies::new(&to_tokens, rows).scales_by_column(&to_scales, rows + 1);
    let to = to.weights(&to_weights).origins(&to_origins).ends(&to_ends).zero_unused(zeroes);
    moe.copy_rows(stream, if is_by_rank { to.ids(&to_ids) } else { to })?;
    stream.synchronize()?;

    let received = moe.received().to_vec()?;
    let scales = moe.scales().to_vec()?;
    let stride = moe.scale_stride();
    let mut tokens = vec![if zeroes { 0 } else { STALE }; rows * shape.hidden];
    let mut columns = vec![0.0; (rows + 1) * words];
    let mut ids = vec![if is_by_rank { -1 } else { 0 }; rows * labels];
    let mut weights = vec![0.0; rows * labels];
    let mut origins = vec![[u32::MAX; 2]; rows];
    for &row in &used {
        for channel in 0..shape.hidden {
            tokens[row * shape.hidden + channel] = received[row * moe.pitch() + channel].to_bits();
        }
        for word in 0..words {
            columns[word * (rows + 1) + row] =
                scales[row / stride * stride * words + word * stride + row % stride];
        }
        for at in row * labels..(row + 1) * labels {
            ids[at] = moe.row_ids().to_vec()?.get(at).map_or(0, |&id| id.into());
            weights[at] = moe.row_weights().to_vec()?[at];
        }
        origins[row] = moe.origins().to_vec()?[row];
    }
    assert_eq!(to_tokens.to_vec()?, tokens);
    assert_eq!(to_scales.to_vec()?, columns);
    assert_eq!(to_ids.to_vec()?, ids);
    assert_eq!(to_weights.to_vec()?, weights);
    assert_eq!(to_origins.to_vec()?, origins);
    assert_eq!(to_ends.to_vec()?, ends);
    comm.host_barrier()
}

#[test]
fn a_copy_has_the_used_rows_and_labels_the_others_as_empty() {
    let mut seed = 0;
    for shape in both_modes(SMALL) {
        for layout in [RowLayout::ByExpert, RowLayout::ByRank] {
            for hidden in [21, 400, 4224] {
                seed += 1;
                let shape = Shape { hidden, ..shape };
                run(3, Paths::of_seed(seed), |comm| copy_and_compare(comm, shape, layout, seed));
            }
        }
    }
}

#[test]
fn buffers_need_room_for_only_the_used_rows() {
    run(2, Paths::Direct, |comm| {
        let shape = Shape { is_prefill: true, hidden: 16, topk: 1, experts: 2, ..SMALL };
        let moe = Moe::<Bf16>::new(comm, &comm.world()?, &shape.options())?;
        let stream = comm.stream();
        let values = [Bf16::from_f32(comm.rank() as f32 + 1.0); 2 * 16];
        let tokens = comm.buffer_from(&values)?;
        let ids = comm.buffer_from(&[0, 1])?;
        let weights = comm.buffer_from(&[1.0; 2])?;
        let rows = comm.buffer::<Bf16>(2 * 16)?;
        let sums = comm.buffer::<Bf16>(2 * 16)?;
        let dispatched = moe.dispatch(stream, &tokens, &ids, 2)?;

        moe.copy_rows(stream, RowCopies::new(&rows, 1))?;
        let error = stream.synchronize().unwrap_err().to_string();
        assert!(error.contains("reach row 2, but their copy has room for 1"), "{error}");
        let none = comm.buffer::<Bf16>(0)?;
        assert!(moe.combine(stream, &none, &weights, &dispatched, &sums).is_err());

        moe.copy_rows(stream, RowCopies::new(&rows, 2))?;
        moe.combine(stream, &rows, &weights, &dispatched, &sums)?;
        stream.synchronize()?;
        assert!(moe.rows() > 2);
        assert_eq!(sums.to_vec()?, values);
        comm.host_barrier()
    });
}
