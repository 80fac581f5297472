//! Indices, cooperation, memory and atomics, each against a sequential reference.

use crate::rank::{Rank, assert_same};
use gin_rt::{Grid, Result};
use gin_test_kernels::compute::*;
use std::time::{Duration, Instant};

pub fn threads_know_their_indices(rank: &Rank) -> Result<()> {
    let out = rank.buffer(12 * 70)?;
    rank.run::<thread_positions>(Grid::new([3, 2, 2], [5, 7, 2]), (&out,))?;
    let points = |[x, y, z]: [usize; 3]| {
        (0..z).flat_map(move |k| (0..y).flat_map(move |j| (0..x).map(move |i| [i, j, k])))
    };
    let mut expected = Vec::new();
    for (block, [bx, by, bz]) in points([3, 2, 2]).enumerate() {
        for (thread, [tx, ty, tz]) in points([5, 7, 2]).enumerate() {
            let warp = 3 * block + thread / 32;
            let size = if thread < 64 { 32 } else { 6 };
            expected.push([
                tx,
                ty,
                tz,
                bx,
                by,
                bz,
                5,
                7,
                3,
                2,
                block,
                thread,
                70,
                12,
                warp,
                thread % 32,
                size,
                36,
                840,
            ]);
        }
    }
    assert_same("the indices", &out.to_vec()?, &expected);
    Ok(())
}

pub fn warps_and_blocks_cooperate(rank: &Rank) -> Result<()> {
    for threads in [1, 7, 32, 33, 100, 512] {
        let values: Vec<i64> = (0..2 * threads as i64)
            .map(|index| ((index * 7919 % 1013) - 500) << 33 | index)
            .collect();
        let out = rank.buffer(values.len())?;
        rank.run::<cooperate>(Grid::new(2, threads), (&rank.buffer_from(&values)?, &out))?;
        let mut expected = Vec::new();
        for block in values.chunks(threads) {
            let in_order =
                block.iter().fold(0i64, |total, &value| total.wrapping_mul(3).wrapping_add(value));
            for warp in block.chunks(32) {
                let votes = warp
                    .iter()
                    .enumerate()
                    .map(|(lane, value)| i64::from(value % 3 == 0) << lane)
                    .sum();
                let least = *warp.iter().min().unwrap();
                let most = *block.iter().max().unwrap();
                let last = warp[warp.len() - 1];
                expected.extend((1..=warp.len()).map(|next| {
                    [
                        warp.iter().sum(),
                        least,
                        warp[next % warp.len()],
                        votes,
                        last,
                        block.iter().sum(),
                        most,
                        block[threads / 2],
                        in_order,
                    ]
                }));
            }
        }
        assert_same(&format!("the results of {threads} threads"), &out.to_vec()?, &expected);
    }
    Ok(())
}

pub fn blocks_have_their_own_shared_memory(rank: &Rank) -> Result<()> {
    // More than the 48 KiB that a GPU gives without being asked.
    const SHARE: usize = 15_000;
    let values: Vec<_> = (0..6 * SHARE as u32).collect();
    let data = rank.buffer_from(&values)?;
    rank.run::<reverse_shares>(
        Grid::new(6, 250).shared_bytes(4 * SHARE).independent_blocks(),
        (&data,),
    )?;
    assert_same(
        "the data",
        &data.to_vec()?,
        &values.chunks(SHARE).flat_map(|share| share.iter().rev().copied()).collect::<Vec<_>>(),
    );
    Ok(())
}

pub fn vectors_load_at_any_alignment(rank: &Rank) -> Result<()> {
    let values: Vec<u16> = (1000..1047).collect();
    let to = rank.buffer(40 * 9)?;
    rank.run::<copy_vectors>(Grid::new(1, 40), (&rank.buffer_from(&values)?, &to))?;
    assert_same(
        "the copies",
        &to.to_vec()?,
        &values.windows(8).flat_map(|vector| [vector, &[0]].concat()).collect::<Vec<_>>(),
    );
    Ok(())
}

pub fn atomics_lose_nothing(rank: &Rank) -> Result<()> {
    let unsigned = rank.buffer_from(&[0, 0, 0, 0, 0xfff, 0, 0, 0])?;
    let signed = rank.buffer_from(&[0, -1000])?;
    let single = rank.buffer(1)?;
    let double = rank.buffer(1)?;
    rank.run::<contend>(Grid::new(10, 99).shared_bytes(4), (&unsigned, &signed, &single, &double))?;
    let sum = (0..990).sum::<u64>();
    let squares = (0..990).fold(0, |bits, index| bits ^ (index * index));
    assert_eq!(
        unsigned.to_vec()?,
        [sum << 24, 989 << 40, (1 << 61) - 1, squares, 0xf80, 0, 990, 10]
    );
    assert_eq!(
        (signed.to_vec()?, single.to_vec()?, double.to_vec()?),
        (vec![-939, 50], vec![495.0], vec![sum as f64])
    );
    Ok(())
}

pub fn the_grid_barrier_orders_blocks(rank: &Rank) -> Result<()> {
    let mut values: Vec<u32> = (0..24 * 50).map(|index| index * 100).collect();
    let cells = rank.buffer_from(&values)?;
    rank.run::<rotate>(Grid::new(24, 50), (&cells, 77, 15))?;
    values.rotate_left(77 * 15);
    assert_same(
        "the cells",
        &cells.to_vec()?,
        &values.iter().map(|value| value + 15).collect::<Vec<_>>(),
    );
    Ok(())
}

pub fn the_clock_runs_and_kernels_print(rank: &Rank) -> Result<()> {
    let elapsed = rank.buffer(1)?;
    let started = Instant::now();
    rank.run::<busy_wait>(Grid::new(1, 1), (30_000_000, &elapsed))?;
    let on_device = Duration::from_nanos(elapsed.to_vec()?[0]);
    // The simulator's clock has nothing to do with the host's.
    let on_host = if rank.is_simulated() { Duration::from_millis(31) } else { started.elapsed() };
    assert!(
        Duration::from_millis(30) <= on_device && on_device <= on_host.mul_f64(1.01),
        "{on_device:?} within {on_host:?}"
    );
    Ok(())
}
