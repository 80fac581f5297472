//! The last product of a tensor-parallel layer. Each rank has some columns of A and those rows of B,
//! and needs a band of the rows of A × B. One kernel multiplies, sends and sums.
//!
//! It runs without overlap and with it. Try `GIN_TRANSPORT=tcp`, where sending takes longest.

use gin_example_kernels::matmul_reduce_scatter::{AREA, SHARED_BYTES, TILE, matmul_reduce_scatter};
use gin_rt::{Communicator, Grid, Result};

/// A rank has `K` columns of A, and gets `BAND` rows of `N`.
const K: usize = 2 * TILE;
const BAND: usize = 2 * TILE;
const N: usize = 4 * TILE;
const BLOCKS: usize = 2;

fn main() -> Result<()> {
    gin_examples::run(4, multiply)
}

/// The whole matrices, of small whole numbers, so that every sum is exact. They differ in each run.
fn a_at(run: usize, row: usize, inner: usize) -> f32 {
    ((3 * row + 5 * inner + run) % 17) as f32 - 8.0
}

fn b_at(inner: usize, column: usize) -> f32 {
    ((7 * inner + column * column) % 13) as f32 - 6.0
}

fn matrix(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..rows * columns).map(|at| element(at / columns, at % columns)).collect()
}

fn multiply(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.world_size();
    let b = comm.buffer_from(&matrix(K, N, |inner, column| b_at(rank * K + inner, column)))?;
    let a = comm.buffer::<f32>(ranks * BAND * K)?;
    let c = comm.buffer::<f32>(BAND * N)?;
    let outbox = comm.window(ranks * BAND * N)?;
    let inbox = comm.window(ranks * BAND * N)?;
    let stats = comm.buffer::<[u64; 3]>(BLOCKS)?;
    let grid = Grid::new(BLOCKS, AREA).shared_bytes(SHARED_BYTES);

    let runs = [("to warm up", 1), ("without overlap", 0), ("with overlap", 1)];
    for (run, (name, eager)) in runs.into_iter().enumerate() {
        a.write(0, &matrix(ranks * BAND, K, |row, inner| a_at(run, row, rank * K + inner)))?;
        comm.host_barrier()?;
        let args = (&a, &b, &c, [K, N], &outbox, &inbox, eager, &stats);
        comm.run::<matmul_reduce_scatter>(grid, args)?;

        let expected = matrix(BAND, N, |row, column| {
            let term = |inner| a_at(run, rank * BAND + row, inner) * b_at(inner, column);
            (0..ranks * K).map(term).sum()
        });
        assert!(c.to_vec()? == expected, "rank {rank} has a wrong band {name}");

        if rank == 0 {
            let [multiplied, waited, early] = stats.to_vec()?[0];
            let multiplied = multiplied / 1000;
            let waited = waited / 1000;
            let due = (ranks - 1) * BAND * N / AREA / BLOCKS;
            println!(
                "{name:>15}: a block multiplied for {multiplied} µs, by when {early} of its {due} \
                 tiles had come, and then waited {waited} µs"
            );
        }
    }
    comm.host_barrier()
}
