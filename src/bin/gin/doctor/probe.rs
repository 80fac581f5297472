//! The traffic by which the doctor tries a communicator.

use gin_kernels::exchange::all_to_all;
use gin_rt::{Communicator, Error, ErrorKind, Grid, Result};

/// Each block uses another context, and so another NIC if the rank has several.
const BLOCKS: usize = 4;
/// For each peer. A block's share is two of the largest packets, so that a small MTU on the way shows.
const ELEMENTS: usize = BLOCKS * 2048;

fn element(sender: usize, receiver: usize, index: usize) -> f32 {
    ((sender * 7919 + receiver * 104_729 + index) % 0xff_ffff + 1) as f32
}

pub fn probe(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let len = comm.world_size() * ELEMENTS;
    let send = comm.window::<f32>(len)?;
    let receive = comm.window::<f32>(len)?;
    send.write(0, &Vec::from_iter((0..len).map(|at| element(rank, at / ELEMENTS, at % ELEMENTS))))?;
    let grid = Grid::new(BLOCKS, 32).independent_blocks();
    comm.run::<all_to_all>(grid, (&send, &receive, ELEMENTS))?;
    let received = receive.to_vec()?;
    match (0..len).find(|&at| received[at] != element(at / ELEMENTS, rank, at % ELEMENTS)) {
        Some(at) => Err(Error::new(
            ErrorKind::Transfer,
            format_args!("the signal of rank {} arrived with wrong data", at / ELEMENTS),
        )),
        None => Ok(()),
    }
}
