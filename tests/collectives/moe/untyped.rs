//! `UntypedMoe`, on buffers that were made of bytes.

use super::layer::Shape;
use super::{SMALL, both_modes, reference};
use crate::rounds::assert_fails;
use crate::support::{Paths, run};
use bytemuck::cast_slice;
use gin_rt::collectives::UntypedMoe;
use gin_rt::{Communicator, DataType, ErrorKind, Result};
use half::bf16;

fn to_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect()
}

fn from_bytes(bytes: &[u8]) -> Vec<f32> {
    bytes.chunks(2).map(|it| bf16::from_le_bytes([it[0], it[1]]).to_f32()).collect()
}

/// The values of the rows that this rank has received, with their scales applied.
fn received_values(moe: &UntypedMoe, format: DataType) -> Result<Vec<f32>> {
    let mut bytes = vec![0; moe.received().byte_len()];
    moe.received().read_bytes(0, &mut bytes)?;
    if format == DataType::Bf16 {
        return Ok(from_bytes(&bytes));
    }
    // The rows are short enough to have one scale each.
    let scales = moe.scales().to_vec()?;
    let value = |(index, &bits)| reference::e4m3(bits) * scales[index / moe.pitch()];
    Ok(bytes.iter().enumerate().map(value).collect())
}

/// One step of experts that return their tokens unchanged.
fn step(comm: &Communicator, shape: Shape, format: DataType) -> Result<()> {
    let moe = UntypedMoe::new(comm, &comm.world()?, &shape.options(), format)?;
    let stream = comm.stream();
    let batches = shape.batches(comm.world_size(), 3);
    assert!(batches.iter().any(|batch| !batch.tokens.is_empty()));
    let batch = &batches[comm.rank()];
    let tokens = comm.buffer_from(&to_bytes(&batch.tokens.concat()))?;
    let ids = comm.buffer_from::<u8>(cast_slice(&batch.ids.concat()))?;
    let weights = comm.buffer_from::<u8>(cast_slice(&batch.weights.concat()))?;
    let sums = comm.buffer::<u8>(tokens.len())?;

    let sent = moe.dispatch_send(stream, &tokens, &ids, batch.tokens.len())?;
    let dispatched = moe.dispatch_receive(stream, &sent)?;
    stream.synchronize()?;
    let outputs = comm.buffer_from(&to_bytes(&received_values(&moe, format)?))?;
    moe.combine(stream, &outputs, &weights, &dispatched, &sums)?;
    stream.synchronize()?;

    let mut expected = Vec::new();
    for (index, token) in batch.tokens.iter().enumerate() {
        let as_received = reference::as_received(token, format == DataType::F8E4M3);
        let output = Vec::from_iter(as_received.into_iter().map(reference::round));
        let mut terms = Vec::new();
        for (&id, &weight) in batch.ids[index].iter().zip(&batch.weights[index]) {
            if id != -1 {
                terms.push((None, weight, output.clone()));
            }
        }
        expected.extend(reference::sum(shape.hidden, &terms));
    }
    assert_eq!(from_bytes(&sums.to_vec()?), expected);
    comm.host_barrier()
}

#[test]
fn a_step_is_right_in_both_formats_and_modes() {
    for shape in both_modes(SMALL) {
        for format in [DataType::Bf16, DataType::F8E4M3] {
            run(3, Paths::Direct, |comm| step(comm, shape, format));
        }
    }
}

#[test]
fn a_format_or_a_buffer_of_the_wrong_type_is_refused() {
    run(2, Paths::Direct, |comm| {
        let plan = |format| UntypedMoe::new(comm, &comm.world()?, &SMALL.options(), format);
        assert_fails(plan(DataType::F32), ErrorKind::InvalidInput, "tokens as f32");
        let formats = [DataType::Bf16, DataType::F8E4M3];
        assert_fails(plan(formats[comm.rank()]), ErrorKind::Mismatch, "F8E4M3");

        let moe = plan(DataType::Bf16)?;
        let tokens = comm.buffer::<u16>(SMALL.hidden)?;
        let long_ids = comm.buffer::<i64>(SMALL.topk)?;
        let refused = moe.dispatch(comm.stream(), &tokens, &long_ids, 1);
        assert_fails(refused, ErrorKind::InvalidInput, "`topk_ids` has elements of 8 bytes");
        Ok(())
    });
}
