//! Many operations and many threads at once.

use crate::rank::{Rank, assert_same};
use gin_kernels::exchange::all_to_all;
use gin_rt::{ErrorKind, Grid, Result};
use gin_test_kernels::traffic::*;

fn ids(rank: usize, count: usize) -> Vec<u32> {
    (0..count).map(|index| (1_000_000 * rank + index) as u32).collect()
}

pub fn a_thousand_threads_put_their_ids(rank: &Rank) -> Result<()> {
    let source = rank.zeros(1024)?;
    let cells = rank.zeros(1024)?;
    let seen = rank.buffer(1024)?;
    rank.run::<everyone_puts>(Grid::new(8, 128), (&source, &cells, &seen))?;
    assert_same("the cells", &seen.to_vec()?, &ids(rank.previous(), 1024));
    Ok(())
}

pub fn a_grid_larger_than_the_device_puts(rank: &Rank) -> Result<()> {
    const BLOCKS: usize = 5000;
    let source = rank.zeros(2 * BLOCKS)?;
    let cells = rank.zeros(2 * BLOCKS)?;
    let seen = rank.buffer(2 * BLOCKS)?;
    // Only block 0 waits, so the others can always make way.
    rank.run::<everyone_puts>(Grid::new(BLOCKS, 2).independent_blocks(), (&source, &cells, &seen))?;
    assert_same("the cells", &seen.to_vec()?, &ids(rank.previous(), 2 * BLOCKS));
    Ok(())
}

pub fn a_thousand_signalled_puts_pass_a_queue_of_4(rank: &Rank) -> Result<()> {
    let source = rank.filled(&ids(rank.rank(), 16_000))?;
    let cells = rank.zeros(16_000)?;
    let seen = rank.buffer(16_000)?;
    rank.run::<signalled_stream>(Grid::new(2, 16), (&source, &cells, &seen, 16))?;
    assert_same("the cells", &seen.to_vec()?, &ids(rank.previous(), 16_000));
    Ok(())
}

pub fn many_warps_flush_at_once(rank: &Rank) -> Result<()> {
    let source = rank.filled(&ids(rank.rank(), 10_007))?;
    for _ in 0..2 {
        let cells = rank.zeros(10_007)?;
        let seen = rank.buffer(10_007)?;
        rank.run::<every_warp_gets>(Grid::new(16, 100), (&source, &cells, &seen))?;
        assert_same("the cells", &seen.to_vec()?, &ids(rank.next(), 10_007));
    }
    Ok(())
}

pub fn a_signal_covers_the_puts_of_other_blocks(rank: &Rank) -> Result<()> {
    let source = rank.zeros(1200)?;
    let cells = rank.zeros(1200)?;
    let seen = rank.buffer(1200)?;
    rank.run::<one_signal_for_the_grid>(Grid::new(30, 40), (&source, &cells, &seen))?;
    assert_same("the cells", &seen.to_vec()?, &ids(rank.previous(), 1200));
    Ok(())
}

pub fn groups_work_without_members_that_returned(rank: &Rank) -> Result<()> {
    for absent in [1, 32, 37, 99] {
        let cells = rank.zeros(4)?;
        let sums = rank.buffer(100)?;
        rank.run::<without_some_members>(Grid::new(1, 100), (absent, &cells, &sums))?;
        let sum = |warp: Option<usize>| {
            (absent..100).filter(|index| warp.is_none_or(|warp| index / 32 == warp)).sum::<usize>()
                as u32
        };
        let expected: Vec<_> = (0..100)
            .map(|index| if index < absent { [0; 2] } else { [sum(None), sum(Some(index / 32))] })
            .collect();
        assert_same("the sums", &sums.to_vec()?, &expected);
        assert_eq!(
            cells.to_vec()?,
            [0, 1, 2, 3].map(|warp| if warp < absent / 32 { 0 } else { 7 })
        );
    }
    Ok(())
}

pub fn all_to_all_runs_back_to_back(rank: &Rank) -> Result<()> {
    let me = rank.rank();
    let world = rank.world_size();
    let send = rank.zeros(world * 1001)?;
    let recv = rank.zeros(world * 1001)?;
    for (round, n) in [1001, 0, 5, 1000, 333].into_iter().enumerate() {
        let chunk = move |from: usize, to: usize| {
            (0..n).map(move |index| (((round * 64 + from) * 64 + to) * 1024 + index) as f32)
        };
        send.write(0, &(0..world).flat_map(|peer| chunk(me, peer)).collect::<Vec<_>>())?;
        rank.run::<all_to_all>(Grid::new(12, 64), (&send, &recv, n))?;
        assert_same(
            "what arrived",
            &recv.to_vec()?[..world * n],
            &(0..world).flat_map(|peer| chunk(peer, me)).collect::<Vec<_>>(),
        );
    }
    Ok(())
}

pub fn puts_move_while_kernels_fill_the_device(rank: &Rank) -> Result<()> {
    let source = rank.filled(&ids(rank.rank(), 1 << 20))?;
    let cells = rank.zeros(1 << 20)?;
    let attempt =
        |blocks: usize| rank.run::<everyone_waits>(Grid::new(blocks, 128), (&source, &cells));
    // Find the largest grid that fits.
    let refused = |outcome: &Result<()>| {
        outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::LaunchRefused)
    };
    (1..=8192).rev().map(attempt).find(|outcome| !refused(outcome)).expect("one block fits")?;
    assert_same("the cells", &cells.to_vec()?, &ids(rank.previous(), 1 << 20));
    Ok(())
}
