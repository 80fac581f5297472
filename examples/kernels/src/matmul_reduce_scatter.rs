//! A matrix product that sends each tile while it computes the next.

use gin_device::prelude::*;

/// The side of a tile. A block has a thread for each element of one.
pub const TILE: usize = 16;
/// The elements of a tile.
pub const AREA: usize = TILE * TILE;
/// The shared memory that a block needs, for a tile of each factor.
pub const SHARED_BYTES: usize = 2 * AREA * size_of::<f32>();

/// Sums all ranks' products of `a`, which has `k` columns, and `b`, which has `n`. Each rank gets its
/// band of the sum's rows in `c`. Both boxes hold a whole product, tile after tile.
///
/// If `eager` is zero, it sends nothing until all tiles are done, as two separate kernels would.
/// Each block leaves in `stats` how long it multiplied and then waited, in nanoseconds, and how many
/// tiles had arrived in between. The ranks must meet before the next launch.
#[kernel(max_threads = 256)]
pub fn matmul_reduce_scatter(
    gin: Gin,
    a: Buffer<f32>,
    b: Buffer<f32>,
    c: Buffer<f32>,
    [k, n]: [usize; 2],
    outbox: Window<f32>,
    inbox: Window<f32>,
    eager: u32,
    stats: Buffer<[u64; 3]>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let rank = gin.rank();
    let ranks = gin.world_size();
    let gin = gin.context(block.index() % gin.contexts())?;
    let arrived = Signal::new(block.index());

    // This block has the same tiles of every band. Its own rank's band, which stays here, comes last.
    let tiles = c.len() / AREA;
    let across = n / TILE;
    let mine = (block.index()..tiles).step_by(block.count());
    let peers = (1..ranks).map(|step| (rank + step) % ranks);
    let slot = |window: Window<f32>, band, tile| window.chunk(band * tiles + tile, AREA);
    let y = block.member() / TILE;
    let x = block.member() % TILE;
    let send = |peer, tile| {
        gin.put_signal(block, peer, slot(inbox, rank, tile)?, slot(outbox, peer, tile)?, arrived)
    };

    let start = gin.now_ns();
    for band in peers.clone().chain([rank]) {
        for tile in mine.clone() {
            let row = (band * tiles + tile) / across * TILE;
            let column = tile % across * TILE;
            let element = multiply_tile(block, a, b, [k, n], [row + y, column + x])?;
            let window = if band == rank { inbox } else { outbox };
            slot(window, band, tile)?.store(block.member(), element)?;
            if band != rank && eager != 0 {
                send(band, tile)?;
            }
        }
    }

    let multiplied = gin.now_ns();
    let early = gin.read_signal(arrived)?;
    if eager == 0 {
        for peer in peers.clone() {
            for tile in mine.clone() {
                send(peer, tile)?;
            }
        }
    }
    for peer in peers {
        gin.wait_more_from(block, peer, arrived, mine.len() as u64)?;
    }
    if block.member() == 0 {
        stats.store(block.index(), [multiplied - start, gin.now_ns() - multiplied, early])?;
    }

    for tile in mine {
        let mut sum = 0.0;
        for sender in gin.ranks() {
            sum += slot(inbox, sender, tile)?.load(block.member())?;
        }
        c.store((tile / across * TILE + y) * n + tile % across * TILE + x, sum)?;
    }
    // Nothing more is on its way, so the next launch can count its early tiles from zero.
    gin.reset_signal(block, arrived)?;
    Ok(gin.flush(block)?)
}

/// The calling thread's element of `a` × `b`. The block's elements make up a tile.
fn multiply_tile(
    block: Block,
    a: Buffer<f32>,
    b: Buffer<f32>,
    [k, n]: [usize; 2],
    [row, column]: [usize; 2],
) -> Result<f32, Fatal> {
    let left = block.shared().chunk(0, AREA)?;
    let right = block.shared().chunk(1, AREA)?;
    let y = row % TILE;
    let x = column % TILE;
    let mut sum = 0.0;
    for first in (0..k).step_by(TILE) {
        left.store(y * TILE + x, a.load(row * k + first + x)?)?;
        right.store(y * TILE + x, b.load((first + y) * n + column)?)?;
        block.sync()?;
        for at in 0..TILE {
            sum += left.load(y * TILE + at)? * right.load(at * TILE + x)?;
        }
        block.sync()?;
    }
    Ok(sum)
}
