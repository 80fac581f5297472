//! A matrix product that sends each tile while it computes the next.

use gin_device::prelude::*;

/// The side of a tile. A block has a thread for each element of one.
pub const TILE: usize = 16;
/// The elements of a tile.
pub const AREA: usize = TILE * TILE;
/// The shared memory that a block needs, for a tile of each factor.
pub const SHARED_BYTES: usize = 2 * AREA * size_of::<f32>();

/// Sums all ranks' products of `a`, which has `k` columns, and `b`, which has `n`. Each rank gets its
/// band of the sum's rows in `c`. `outbox` and `inbox` each have room for a whole product, stored tile
/// by tile.
///
/// If `overlap` is zero, it sends nothing until all tiles are done, as two separate kernels would.
///
/// Each block leaves three numbers in `stats`: the nanoseconds for which it multiplied, those for which
/// it then waited, and how many tiles had arrived before that wait. A barrier must separate two
/// launches.
#[kernel(max_threads = 256)]
pub fn matmul_reduce_scatter(
    gin: Gin,
    a: Buffer<f32>,
    b: Buffer<f32>,
    c: Buffer<f32>,
    [k, n]: [usize; 2],
    outbox: Window<f32>,
    inbox: Window<f32>,
    overlap: u32,
    stats: Buffer<[u64; 3]>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let rank = gin.rank();
    let ranks = gin.world_size();
    let gin = gin.context(block.index() % gin.contexts())?;
    let arrived = Signal::new(block.index());

    // A band has `tiles` tiles, and this block handles the same ones in every band.
    let tiles = c.len() / AREA;
    let tiles_per_row = n / TILE;
    let own_tiles = (block.index()..tiles).step_by(block.count());
    let peers = (1..ranks).map(|step| (rank + step) % ranks);
    // Where a window stores one tile of one band.
    let slot = |window: Window<f32>, band, tile| window.chunk(band * tiles + tile, AREA);
    let y = block.member() / TILE;
    let x = block.member() % TILE;
    let send = |peer, tile| {
        gin.put_signal(block, peer, slot(inbox, rank, tile)?, slot(outbox, peer, tile)?, arrived)
    };

    // This rank's own band is not sent anywhere, so it is computed last.
    let start = gin.now_ns();
    for band in peers.clone().chain([rank]) {
        for tile in own_tiles.clone() {
            let row = (band * tiles + tile) / tiles_per_row * TILE;
            let column = tile % tiles_per_row * TILE;
            let element = multiply_tile(block, a, b, [k, n], [row + y, column + x])?;
            let window = if band == rank { inbox } else { outbox };
            slot(window, band, tile)?.store(block.member(), element)?;
            if band != rank && overlap != 0 {
                send(band, tile)?;
            }
        }
    }

    let multiplied_at = gin.now_ns();
    let early = gin.read_signal(arrived)?;
    if overlap == 0 {
        for peer in peers.clone() {
            for tile in own_tiles.clone() {
                send(peer, tile)?;
            }
        }
    }
    for peer in peers {
        gin.wait_more_from(block, peer, arrived, own_tiles.len() as u64)?;
    }
    if block.member() == 0 {
        stats.store(block.index(), [multiplied_at - start, gin.now_ns() - multiplied_at, early])?;
    }

    // The inbox now has every rank's contribution to this rank's band.
    for tile in own_tiles {
        let mut sum = 0.0;
        for sender in gin.ranks() {
            sum += slot(inbox, sender, tile)?.load(block.member())?;
        }
        c.store((tile / tiles_per_row * TILE + y) * n + tile % tiles_per_row * TILE + x, sum)?;
    }
    // Nothing more is on its way, so the next launch can count its early tiles from zero.
    gin.reset_signal(block, arrived)?;
    Ok(gin.flush(block)?)
}

/// Computes one element of `a` × `b`. The block's threads call it together, for the elements of one
/// tile.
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
    for first_inner in (0..k).step_by(TILE) {
        left.store(y * TILE + x, a.load(row * k + first_inner + x)?)?;
        right.store(y * TILE + x, b.load((first_inner + y) * n + column)?)?;
        block.sync()?;
        for inner in 0..TILE {
            sum += left.load(y * TILE + inner)? * right.load(inner * TILE + x)?;
        }
        block.sync()?;
    }
    Ok(sum)
}
