//! Windows and buffers whose element type is chosen at run time.

use crate::rank::{Rank, assert_error, assert_same, noise};
use gin_kernels::experts::copy_bytes;
use gin_rt::device::Signal;
use gin_rt::{DataType, ErrorKind, Grid, Result};
use std::alloc::Layout;

const LEN: usize = 40;

/// Each rank puts elements 3..10 to element 20 of the next rank, and gets two of those back.
pub fn untyped_windows_move_elements_of_every_data_type(rank: &Rank) -> Result<()> {
    let stream = rank.stream();
    for data_type in DataType::ALL {
        let size = data_type.size();
        let own = noise(rank.rank(), LEN * size);
        let mut window = rank.window_untyped(rank.memory, data_type.layout(), LEN)?;
        window.write_bytes(0, &own)?;
        rank.host_barrier()?;
        stream.put_untyped(rank.next(), &window, 20, &window, 3..10)?;
        stream.barrier(Signal::new(0))?;
        stream.get_untyped(rank.next(), &window, 38, &window, 21..23)?;
        stream.synchronize()?;

        let mut expected = own.clone();
        let previous = noise(rank.previous(), LEN * size);
        expected[20 * size..27 * size].copy_from_slice(&previous[3 * size..10 * size]);
        expected[38 * size..].copy_from_slice(&own[4 * size..6 * size]);
        let mut seen = vec![0; (LEN - 1) * size];
        window.read_bytes(1, &mut seen)?;
        assert_same(data_type.name(), &seen, &expected[size..]);
        rank.deregister_untyped(&mut window)?;
    }
    Ok(())
}

pub fn an_untyped_handle_is_bytes_to_a_kernel_and_refuses_other_types(rank: &Rank) -> Result<()> {
    let from = rank.buffer_from(&[1.5f32, -2.0, 3.25, 4.0])?;
    let floats = rank.window_untyped(rank.memory, DataType::F32.layout(), 4)?;
    rank.run::<copy_bytes>(Grid::new(1, 32), (&floats, from.untyped(), 16))?;
    assert_eq!(floats.typed::<f32>()?.to_vec()?, [1.5, -2.0, 3.25, 4.0]);

    let invalid = ErrorKind::InvalidInput;
    let halves = rank.window_untyped(rank.memory, DataType::Bf16.layout(), 4)?;
    assert_error(floats.typed::<f64>(), invalid, "cannot be used as `f64`");
    assert_error(floats.write_bytes(0, &[0; 6]), invalid, "not a whole number of 4-byte elements");
    assert_error(floats.write_bytes(3, &[0; 8]), invalid, "2 elements from 3 are outside");
    let put = rank.stream().put_untyped(rank.next(), &floats, 0, &halves, ..);
    assert_error(put, invalid, "elements of 2 bytes cannot be copied to elements of 4");
    for (size, alignment) in [(0, 1), (6, 4), (512, 512)] {
        let element = Layout::from_size_align(size, alignment).unwrap();
        assert_error(rank.window_untyped(rank.memory, element, 1), invalid, "elements cannot have");
    }
    Ok(())
}
