//! The last matrix product of a tensor-parallel layer. Each rank has some columns of A and the matching
//! rows of B, and needs one band of the rows of A × B. One kernel multiplies, sends and sums.
//!
//! The program times that kernel without and with overlap of sending and multiplying. Try
//! `GIN_TRANSPORT=tcp`, where sending takes longest.

use gin_example_kernels::matmul_reduce_scatter::{AREA, SHARED_BYTES, TILE, matmul_reduce_scatter};
use gin_rt::{Communicator, Grid, Result};

/// The columns of A, and the rows of B, that each rank has.
const K: usize = 2 * TILE;
/// The rows of the product that each rank gets.
const BAND: usize = 2 * TILE;
/// The columns of B and of the product.
const N: usize = 4 * TILE;
const BLOCKS: usize = 2;

fn main() -> Result<()> {
    gin_examples::run(4, rank_main)
}

/// An element of the whole of A, which differs in each run. Elements are small whole numbers, so every
/// sum is exact.
fn a_element(run: usize, row: usize, inner: usize) -> f32 {
    ((3 * row + 5 * inner + run) % 17) as f32 - 8.0
}

/// An element of the whole of B.
fn b_element(inner: usize, column: usize) -> f32 {
    ((7 * inner + column * column) % 13) as f32 - 6.0
}

/// A matrix in row-major order.
fn matrix(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..rows * columns).map(|index| element(index / columns, index % columns)).collect()
}

fn rank_main(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.world_size();
    let b = comm.buffer_from(&matrix(K, N, |inner, column| b_element(rank * K + inner, column)))?;
    let a = comm.buffer::<f32>(ranks * BAND * K)?;
    let c = comm.buffer::<f32>(BAND * N)?;
    let outbox = comm.window(ranks * BAND * N)?;
    let inbox = comm.window(ranks * BAND * N)?;
    let stats = comm.buffer::<[u64; 3]>(BLOCKS)?;
    let grid = Grid::new(BLOCKS, AREA).shared_bytes(SHARED_BYTES);

    let runs = [("to warm up", 1), ("without overlap", 0), ("with overlap", 1)];
    for (run, (name, overlap)) in runs.into_iter().enumerate() {
        a.write(0, &matrix(ranks * BAND, K, |row, inner| a_element(run, row, rank * K + inner)))?;
        // Every rank must be done with its inbox before any peer starts to overwrite it.
        comm.host_barrier()?;
        let args = (&a, &b, &c, [K, N], &outbox, &inbox, overlap, &stats);
        comm.run::<matmul_reduce_scatter>(grid, args)?;

        let expected = matrix(BAND, N, |row, column| {
            let term = |inner| a_element(run, rank * BAND + row, inner) * b_element(inner, column);
            (0..ranks * K).map(term).sum()
        });
        assert!(c.to_vec()? == expected, "rank {rank} has a wrong band {name}");

        if rank == 0 {
            let [multiply_ns, wait_ns, early] = stats.to_vec()?[0];
            let multiply_us = multiply_ns / 1000;
            let wait_us = wait_ns / 1000;
            let incoming = (ranks - 1) * BAND * N / AREA / BLOCKS;
            println!(
                "{name:>15}: a block multiplied for {multiply_us} µs, by when {early} of its {incoming} \
                 tiles had come, and then waited {wait_us} µs"
            );
        }
    }
    comm.host_barrier()
}
