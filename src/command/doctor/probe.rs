//! The test traffic of `gin doctor`.

use crate::{Communicator, Error, ErrorKind, Grid, Result};
use gin_kernels::exchange::all_to_all;

/// Each block uses its own context, and so another NIC if the rank has several.
const BLOCKS: usize = 4;
/// The elements sent to each peer. A block's share fills two of the largest packets, so the probe fails
/// if a link on the way has too small an MTU.
const ELEMENTS: usize = BLOCKS * 2048;

fn element(sender: usize, receiver: usize, index: usize) -> f32 {
    ((sender * 7919 + receiver * 104_729 + index) % 0xff_ffff + 1) as f32
}

/// Collective. Runs an all-to-all, and checks what arrives.
pub fn probe(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let len = comm.world_size() * ELEMENTS;
    let send = comm.window::<f32>(len)?;
    let receive = comm.window::<f32>(len)?;
    let sent: Vec<_> =
        (0..len).map(|index| element(rank, index / ELEMENTS, index % ELEMENTS)).collect();
    send.write(0, &sent)?;
    let grid = Grid::new(BLOCKS, 32).independent_blocks();
    comm.run::<all_to_all>(grid, (&send, &receive, ELEMENTS))?;
    for (index, value) in receive.to_vec()?.into_iter().enumerate() {
        let sender = index / ELEMENTS;
        if value != element(sender, rank, index % ELEMENTS) {
            return Err(Error::new(
                ErrorKind::Transfer,
                format_args!("the signal of rank {sender} arrived with wrong data"),
            ));
        }
    }
    Ok(())
}
