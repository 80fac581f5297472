//! Kernels that the application launches itself, with a device handle.

use crate::application::{self, KernelCall};
use crate::rank::{Rank, assert_error, assert_fault, assert_same, noise};
use gin_handle_kernels::*;
use gin_rt::device::FaultKind;
use gin_rt::{Buffer, DeviceHandle, ErrorKind, Grid, Memory, Result};

/// Rounds of `pass_round` among all ranks, with memory and signals that only the handle keeps alive.
struct Rounds {
    call: KernelCall,
    progress: Buffer<[u64; 2]>,
    /// The elements that each block sends.
    share: usize,
}

impl Rounds {
    /// Collective.
    fn new(
        rank: &Rank,
        handle: &DeviceHandle,
        blocks: usize,
        threads: [u32; 3],
        share: usize,
    ) -> Result<Self> {
        let signals = rank.reserve_signals(2 * blocks)?;
        let send = rank.zeros::<u64>(blocks * share)?;
        let recv = rank.zeros::<u64>(blocks * share)?;
        let progress = rank.buffer(blocks)?;
        let args = (&rank.world()?, &signals, &send, &recv, &progress);
        let call = KernelCall::new::<pass_round>(handle, args)?.on(blocks as u32, threads);
        Ok(Self { call, progress, share })
    }

    /// Every block has run exactly `rounds`, and has received what the previous rank sent in them.
    fn check(&self, rank: &Rank, rounds: u64) -> Result<()> {
        let mut total = 0;
        for round in 0..rounds {
            for index in 0..self.share {
                total += value(rank.previous(), round, index);
            }
        }
        let expected = vec![[rounds, total]; self.progress.len()];
        assert_same("each block's rounds and sum", &self.progress.to_vec()?, &expected);
        Ok(())
    }
}

pub fn a_handle_serves_launches_of_any_shape_on_two_streams_at_once(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("rounds")?;
    let wide = Rounds::new(rank, &handle, 3, [7, 5, 2], 5001)?;
    let narrow = Rounds::new(rank, &handle, 1, [1, 1, 1], 1)?;
    let app = application::start(rank)?;
    for _ in 0..10 {
        app.launch(0, &wide.call);
        app.launch(1, &narrow.call);
    }
    app.finish(&handle)?;
    wide.check(rank, 10)?;
    narrow.check(rank, 10)?;
    rank.host_barrier()
}

pub fn a_handle_serves_the_replays_of_the_applications_graph(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("rounds")?;
    let rounds = Rounds::new(rank, &handle, 2, [64, 1, 1], 300)?;
    let mut app = application::start(rank)?;
    app.capture(&[&rounds.call, &rounds.call]);
    rounds.check(rank, 0)?;
    rank.host_barrier()?;
    for (batch, stream) in [(1, 0), (2, 1), (3, 0)] {
        for _ in 0..10 {
            app.replay(stream);
        }
        app.finish(&handle)?;
        rounds.check(rank, 20 * batch)?;
    }
    rank.host_barrier()
}

/// Rank 0 waits for all ranks, in a plain launch and then in a graph, and the last rank is silent.
pub fn a_handles_wait_ends_at_the_deadline_and_the_handle_works_again(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("gather")?;
    let last = rank.world_size() - 1;
    let send = KernelCall::new::<send_signal>(&handle, (0, 5))?;
    let wait = KernelCall::new::<wait_for_total>(&handle, (5, rank.world_size() as u64, 200))?;
    let wait = wait.on(1, [40, 1, 1]);
    let mut app = application::start(rank)?;
    app.capture(&[&wait]);
    rank.host_barrier()?;
    if rank.rank() != last {
        app.launch(0, &send);
        app.finish(&handle)?;
    }
    for in_graph in [false, true] {
        rank.host_barrier()?;
        if rank.rank() != 0 {
            continue;
        }
        if in_graph {
            app.replay(0);
        } else {
            app.launch(0, &wait);
        }
        let words = format!("had signalled and rank {last} had not");
        let error = assert_fault(app.finish(&handle), FaultKind::Timeout, &words);
        let fault = error.kernel_fault().unwrap();
        assert_eq!(fault.kernel, "gather");
        assert!(
            fault.location.as_ref().unwrap().0.ends_with("handle-kernels/src/lib.rs"),
            "{error}"
        );
        let signal = fault.report.clone().unwrap().signal.unwrap();
        assert_eq!((signal.index, signal.seen, signal.silent), (5, last as u64, vec![last]));
        handle.check()?; // Each error is returned once.
    }
    rank.host_barrier()?;
    if rank.rank() == last {
        app.launch(0, &send);
        app.finish(&handle)?;
    }
    rank.host_barrier()?;
    if rank.rank() == 0 {
        app.replay(0);
        app.finish(&handle)?;
    }
    rank.host_barrier()
}

/// Rank 0's kernel faults, and its host looks only after the others have heard of that.
pub fn a_handles_fault_ends_the_peers_waits_before_it_is_checked(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("mine")?;
    let unrelated = rank.device_handle("unrelated")?;
    let cells = rank.buffer::<u32>(2)?;
    let store_outside = KernelCall::new::<store_later>(&handle, (0, &cells, 2, 1))?;
    let wait = KernelCall::new::<wait_for_sender>(&handle, (0, 0))?.on(1, [33, 1, 1]);
    let app = application::start(rank)?;
    if rank.rank() == 0 {
        app.launch(0, &store_outside);
        rank.host_barrier()?;
        app.synchronize()?;
        unrelated.check()?;
        assert_fault(handle.check(), FaultKind::OutOfBounds, "2..3 is outside a length of 2");
    } else {
        app.launch(0, &wait);
        let cause = "`mine` failed on rank 0, block 0, thread 0";
        let error = assert_fault(app.finish(&handle), FaultKind::PeerFailed, cause);
        assert_eq!(error.culprit(), Some(0));
        rank.host_barrier()?;
    }
    rank.host_barrier()
}

pub fn abort_ends_a_handles_waits(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("waiting")?;
    let wait = KernelCall::new::<wait_for_sender>(&handle, (1, 0))?;
    let app = application::start(rank)?;
    app.launch(0, &wait);
    rank.host_barrier()?;
    if rank.rank() == 1 {
        rank.monitor().abort();
        assert_fault(app.finish(&handle), FaultKind::Aborted, "aborted");
        assert_eq!(rank.device_handle("late").unwrap_err().kind(), ErrorKind::Aborted);
    } else {
        let error = assert_fault(app.finish(&handle), FaultKind::PeerFailed, "rank 1 was aborted");
        assert_eq!(error.culprit(), Some(1));
    }
    Ok(())
}

pub fn a_handles_grid_barrier_needs_a_cooperative_launch(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("rotate")?;
    let cells = rank.buffer::<[u32; 2]>(3)?;
    let cooperative = KernelCall::cooperative::<rotate_blocks>(&handle, (&cells,))?;
    let plain = KernelCall::new::<rotate_blocks>(&handle, (&cells,))?;
    let app = application::start(rank)?;
    app.launch(0, &cooperative.on(3, [64, 1, 1]));
    app.finish(&handle)?;
    assert_eq!(cells.to_vec()?, [[1, 2], [2, 3], [3, 1]]);
    rank.host_barrier()?;
    app.launch(0, &plain.on(3, [64, 1, 1]));
    assert_fault(app.finish(&handle), FaultKind::NotResident, "`cooperative_gin`");
    rank.host_barrier()
}

/// A refused put fails its context's flushes until the host has recovered the ring, for which it must
/// know that no handle has a kernel running.
pub fn a_handles_context_recovers_from_a_refused_put(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("put")?;
    let _idle = rank.device_handle("idle")?;
    let window = rank.zeros::<u32>(1)?;
    let stale = KernelCall::new::<put_and_quiet>(&handle, (&window, 1))?;
    let good = KernelCall::new::<put_and_quiet>(&handle, (&window, 0))?;
    let app = application::start(rank)?;
    app.launch(0, &stale);
    assert_fault(app.finish(&handle), FaultKind::Rejected, "refused");
    assert_eq!(window.to_vec()?, [0]);
    rank.host_barrier()?;
    app.launch(0, &good);
    app.finish(&handle)?;
    assert_eq!(window.to_vec()?, [7]);
    rank.host_barrier()
}

pub fn a_released_handle_frees_its_memory_and_its_kernels_do_not_run(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("store")?;
    let mut window = rank.zeros::<u32>(1)?;
    let cells = rank.buffer::<u32>(1)?;
    KernelCall::new::<put_and_quiet>(&handle, (&window, 0))?;
    let store = KernelCall::new::<store_later>(&handle, (0, &cells, 0, 9))?.on(2, [64, 1, 1]);
    let mut app = application::start(rank)?;
    app.capture(&[&store]);
    assert_error(rank.deregister(&mut window), ErrorKind::InvalidInput, "a device handle");
    drop(handle);
    rank.deregister(&mut window)?;

    // The new handle may get the old one's slot.
    let successor = rank.device_handle("successor")?;
    app.replay(0);
    assert_fault(app.finish(&successor), FaultKind::HandleReleased, "had been released");
    rank.host_barrier()?;
    app.launch(1, &store);
    let reported = app.synchronize().and(rank.stream().synchronize());
    assert_fault(reported, FaultKind::HandleReleased, "did not run");
    successor.check()?;
    assert_eq!(cells.to_vec()?, [0]);
    rank.host_barrier()
}

pub fn releasing_a_handle_waits_for_its_queued_kernels(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("store")?;
    let cells = rank.buffer::<u32>(2)?;
    let slow = KernelCall::new::<store_later>(&handle, (200_000_000, &cells, 0, 8))?;
    let queued = KernelCall::new::<store_later>(&handle, (0, &cells, 1, 9))?;
    let app = application::start(rank)?;
    app.launch(0, &slow);
    app.launch(0, &queued);
    rank.host_barrier()?;
    drop(handle);
    assert_eq!(cells.to_vec()?, [8, 9]);
    rank.host_barrier()
}

/// Unpinning memory waits for every kernel, and this kernel waits for the launch that follows the drop.
pub fn memory_is_dropped_and_allocated_while_a_handles_kernel_waits(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("waiting")?;
    let wait = KernelCall::new::<wait_for_sender>(&handle, (rank.rank(), 0))?;
    let send = KernelCall::new::<send_signal>(&handle, (rank.rank(), 0))?;
    let mut values = vec![0u128; 1 << 16];
    // SAFETY: the buffer owns the vector, and no reference to its elements remains.
    let pinned =
        unsafe { rank.buffer_from_raw(Memory::Host, values.as_mut_ptr(), values.len(), values) }?;
    let app = application::start(rank)?;
    app.launch(0, &wait);
    drop(pinned);
    assert_eq!(rank.buffer::<u32>(1000)?.to_vec()?, [0; 1000]);
    app.launch(1, &send);
    app.finish(&handle)?;
    rank.host_barrier()
}

/// Rank 0's kernel is the application's, and the others' are launched by gin-rt.
pub fn a_handles_kernel_exchanges_signals_with_an_ordinary_launch(rank: &Rank) -> Result<()> {
    rank.load_kernels(&crate::HANDLE_KERNELS)?;
    let handle = rank.device_handle("exchange")?;
    let wait = KernelCall::new::<wait_for_sender>(&handle, (1, 3))?;
    let answer = KernelCall::new::<send_signal>(&handle, (1, 4))?;
    let app = application::start(rank)?;
    if rank.rank() == 0 {
        app.launch(0, &wait);
        app.launch(0, &answer);
        app.finish(&handle)?;
    } else if rank.rank() == 1 {
        rank.run::<send_signal>(Grid::new(1, 32), (0, 3))?;
        rank.run::<wait_for_sender>(Grid::new(1, 32), (0, 4))?;
    }
    rank.host_barrier()
}

pub fn a_handle_works_through_extern_c_functions(rank: &Rank) -> Result<()> {
    let handle = rank.device_handle("extern_shift")?;
    let send = rank.filled(&noise(rank.rank(), 100_001))?;
    let recv = rank.zeros::<u8>(100_001)?;
    let statuses = rank.buffer_from(&[9, 9])?;
    let good = KernelCall::extern_shift(&handle, [&send, &recv], 0, &statuses)?;
    let bad = KernelCall::extern_shift(&handle, [&send, &recv], 1 << 20, &statuses)?;
    let app = application::start(rank)?;
    app.launch(0, &good);
    app.finish(&handle)?;
    assert_eq!(statuses.to_vec()?, [0, 0]);
    assert_same("what arrived", &recv.to_vec()?, &noise(rank.previous(), 100_001));
    rank.host_barrier()?;

    app.launch(0, &bad);
    let words = "signal wait names signal 1048576";
    let error = assert_fault(app.finish(&handle), FaultKind::BadSignal, words);
    assert!(error.to_string().contains("extern_calls.rs"), "{error}");
    assert_eq!(statuses.to_vec()?, [0, FaultKind::BadSignal as u32]);
    rank.host_barrier()
}
