//! Launches, windows and collective calls on the host.

use crate::rank::{Rank, assert_error, assert_same, noise};
use crate::script::Script;
use gin_rt::{ErrorKind, Grid, Memory, Result};
use gin_test_kernels::compute::rotate;
use gin_test_kernels::script::{action::*, by, script};

pub fn launches_that_do_not_fit_are_refused(rank: &Rank) -> Result<()> {
    let cells = rank.buffer::<u32>(1)?;
    for (grid, why) in [
        (Grid::new(100_000_000, 256), "must run at the same time"),
        (Grid::new(0, 32), "a grid of [0, 1, 1]"),
        (Grid::new(1, [32, 33]), "a block of [32, 33, 1]"),
        (Grid::new([usize::MAX; 3], 1), "a grid of"),
        (Grid::new(1, 1).shared_bytes(1 << 20), "shared memory"),
    ] {
        assert_error(rank.run::<rotate>(grid, (&cells, 0, 1)), ErrorKind::LaunchRefused, why);
    }
    assert_eq!(cells.to_vec()?, [0]);
    Ok(())
}

pub fn launches_run_in_order(rank: &Rank) -> Result<()> {
    let cells = rank.buffer::<u32>(64)?;
    let launches: Vec<_> = (0..20)
        .map(|_| rank.launch::<rotate>(Grid::new(2, 32), (&cells, 33, 5)))
        .collect::<Result<_>>()?;
    for launch in launches.into_iter().rev() {
        launch.wait()?;
    }
    assert_eq!(cells.to_vec()?, [100; 64]);
    Ok(())
}

/// Each rank drops a window that its kernel is waiting on, and one that it has never used.
pub fn a_dropped_window_still_takes_puts(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 100))?;
    let remote = rank.zeros(100)?;
    let unused = rank.zeros::<u8>(1)?;
    let next = rank.next() as u64;
    let previous = rank.previous() as u64;
    let seen = rank.buffer(100)?;
    let steps = [
        [PUT_SIGNAL, next, 0, 0, 100, 0, 1],
        [WAIT_NEXT, previous, 0, 0, 0, 0, 0],
        [LOOK_REMOTE, 0, 0, 0, 100, 0, 0],
    ];
    let launch = move || {
        rank.launch::<script>(
            Grid::new(1, 1),
            (by::THREAD, &rank.buffer_from(&steps)?, &local, &remote, &seen),
        )
        .map(|launch| (launch, seen))
    };
    drop(unused);
    // Rank 0's kernel starts only after the others' have waited through a call that frees windows.
    let (launch, seen) = if rank.rank() == 0 {
        rank.zeros::<u8>(1)?;
        launch()?
    } else {
        let started = launch()?;
        rank.zeros::<u8>(1)?;
        started
    };
    launch.wait()?;
    assert_eq!(seen.to_vec()?, noise(rank.previous(), 100));
    Ok(())
}

pub fn windows_are_freed_and_start_zeroed(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(rank.rank(), 5000))?;
    for round in 1..=20 {
        let remote = rank.zeros(5000)?;
        let len = 200 * round;
        let mut script = Script::default();
        script.put_signal(rank.next(), [5000 - len, 0, len], 0, 1);
        script.wait_next_from(rank.previous(), 0);
        script.record_remote(0, 5000);
        let expected = [vec![0; 5000 - len], noise(rank.previous(), len)].concat();
        assert_same("the window", &script.run(rank, by::WARP, &local, &remote)?, &expected);
    }
    assert_error(local.write(4999, &[0; 2]), ErrorKind::InvalidInput, "outside a length of 5000");
    assert_error(local.read(usize::MAX, &mut [0]), ErrorKind::InvalidInput, "outside");
    Ok(())
}

pub fn ranks_that_disagree_all_get_an_error(rank: &Rank) -> Result<()> {
    let odd = rank.rank() == 1;
    assert_error(
        if odd { rank.zeros::<u64>(5).map(drop) } else { rank.zeros::<u32>(10).map(drop) },
        ErrorKind::Mismatch,
        "elements: rank 0 has 4 and rank 1 has 8",
    );
    let memory = if odd { Memory::Host } else { Memory::Device };
    assert_error(
        rank.window_in::<u8>(memory, 1),
        ErrorKind::Mismatch,
        "rank 0 has device and rank 1 has host",
    );
    let call = if odd { rank.host_barrier() } else { rank.zeros::<u8>(1).map(drop) };
    assert_error(call, ErrorKind::Mismatch, "rank 0 has window and rank 1 has host_barrier");
    assert_error(
        rank.zeros::<u64>(if odd { usize::MAX } else { 1 }),
        ErrorKind::InvalidInput,
        "more than the limit",
    );
    assert_eq!(rank.zeros::<u8>(3)?.to_vec()?, [0; 3]);
    Ok(())
}

pub fn allgather_carries_messages_of_any_length(rank: &Rank) -> Result<()> {
    for base in [0, 4080, 4084, 20_000] {
        let message =
            |rank: usize| noise(rank + base, if rank == 1 { base + 1 } else { base / (rank + 1) });
        assert!(
            rank.host_allgather(&message(rank.rank()))?
                == (0..rank.world_size()).map(message).collect::<Vec<_>>()
        );
    }
    Ok(())
}
