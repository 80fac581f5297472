//! What a failure tells the other ranks, and how they go on.

use crate::rank::{Rank, assert_fault, noise};
use crate::script::Script;
use gin_rt::device::FaultKind;
use gin_rt::{Grid, Result};
use gin_test_kernels::faults::{misuse, note_failed_ranks};
use gin_test_kernels::script::by;

/// Every rank of `ring` puts to the next, and checks what came from the previous.
fn check_ring_exchange(
    rank: &Rank,
    ring: &[usize],
    windows: &[gin_rt::Window<u8>; 2],
) -> Result<()> {
    let position = ring.iter().position(|&member| member == rank.rank()).unwrap();
    let next = ring[(position + 1) % ring.len()];
    let previous = ring[(position + ring.len() - 1) % ring.len()];
    let mut script = Script::default();
    windows[0].write(0, &noise(rank.rank(), 100))?;
    script.put_signal(next, [0, 0, 100], 1, 1);
    script.wait_total(1, 1);
    script.wait_next_from(previous, 1);
    script.record_remote(0, 100);
    script.flush();
    assert_eq!(script.run(rank, by::WARP, &windows[0], &windows[1])?, noise(previous, 100));
    Ok(())
}

/// All but the last rank signal rank 0, which waits for all.
pub fn a_timeout_says_who_had_signalled_and_the_next_launch_works(rank: &Rank) -> Result<()> {
    let windows = [rank.zeros(100)?, rank.zeros(100)?];
    let last = rank.world_size() - 1;
    let mut script = Script::default();
    if rank.rank() != last {
        Script::default().signal(0, 5, 2).run(rank, by::THREAD, &windows[0], &windows[1])?;
    }
    rank.host_barrier()?;
    if rank.rank() == 0 {
        script.timeout_us(200_000);
        script.wait_total(5, 2 * rank.world_size() as u64);
        let outcome = script.run(rank, by::BLOCK, &windows[0], &windows[1]).map(drop);
        let error = assert_fault(
            outcome,
            FaultKind::Timeout,
            &format!(
                "had signalled and rank {last} had not; all of this rank's own operations are complete"
            ),
        );
        let signal = error.kernel_fault().unwrap().report.clone().unwrap().signal.unwrap();
        assert_eq!(
            (signal.index, signal.seen, signal.expected - signal.seen),
            (5, 2 * last as u64, 2)
        );
        assert_eq!(
            (signal.signalled, signal.silent, signal.added[0]),
            (Vec::from_iter(0..last), vec![last], 2)
        );
    }
    check_ring_exchange(rank, &Vec::from_iter(0..=last), &windows)
}

/// Each rank waits for the one before it, and rank 0's kernel faults. Its host first waits for the other hosts.
pub fn a_fault_ends_the_peers_waits_while_its_own_host_is_busy(rank: &Rank) -> Result<()> {
    let windows = [rank.zeros(100)?, rank.zeros(100)?];
    let words = rank.zeros::<u32>(8)?;
    if rank.rank() == 0 {
        let launch = rank.launch::<misuse>(Grid::new(1, 1), (1, &words))?;
        rank.host_barrier()?;
        assert_fault(launch.wait(), FaultKind::OutOfBounds, "put_value");
    } else {
        let outcome = Script::default().wait_next_from(rank.previous(), 0).run(
            rank,
            by::WARP,
            &windows[0],
            &windows[1],
        );
        let error = assert_fault(
            outcome.map(drop),
            FaultKind::PeerFailed,
            "`misuse` failed on rank 0, block 0, thread 0, at tests/kernels/src/faults.rs",
        );
        assert_eq!(
            (error.culprit(), error.kernel_fault().unwrap().fault.peer()),
            (Some(0), Some(0))
        );
        rank.host_barrier()?;
    }
    assert!(rank.monitor().async_error().is_ok() && rank.failed_ranks().is_empty());
    check_ring_exchange(rank, &Vec::from_iter(0..rank.world_size()), &windows)
}

/// Rank 0, the root of the bootstrap, is aborted while each rank waits for the one before it.
pub fn survivors_carry_on_and_shrink(rank: &Rank) -> Result<()> {
    let windows = [rank.zeros(100)?, rank.zeros(100)?];
    let failed = rank.buffer(rank.world_size())?;
    if rank.rank() == 0 {
        std::thread::sleep(std::time::Duration::from_millis(50));
        rank.monitor().abort();
        return Ok(());
    }
    let outcome = Script::default().wait_next_from(rank.previous(), 0).run(
        rank,
        by::WARP,
        &windows[0],
        &windows[1],
    );
    assert_eq!(
        assert_fault(outcome.map(drop), FaultKind::PeerFailed, "rank 0 was aborted").culprit(),
        Some(0)
    );
    let survivors = Vec::from_iter(1..rank.world_size());
    check_ring_exchange(rank, &survivors, &windows)?;

    let comm = rank.shrink()?;
    assert_eq!((comm.rank() + 1, &comm.placement().former_ranks), (rank.rank(), &survivors));
    rank.run::<note_failed_ranks>(Grid::new(1, 1), (&failed,))?;
    assert!(
        failed.to_vec()?.into_iter().eq((0..rank.world_size()).map(|rank| u32::from(rank == 0)))
    );
    let shrunk = Rank { comm: &comm, memory: rank.memory };
    check_ring_exchange(
        &shrunk,
        &Vec::from_iter(0..survivors.len()),
        &[shrunk.zeros(100)?, shrunk.zeros(100)?],
    )?;
    comm.host_barrier()
}
