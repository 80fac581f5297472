//! The order between the host's accesses and launches, and the return of dropped memory.

use crate::rank::{Rank, assert_fault, assert_same, noise};
use gin_rt::device::{FaultKind, Signal};
use gin_rt::{Buffer, Grid, Result, Stream, Window};
use gin_test_kernels::compute::busy_wait;
use gin_test_kernels::patterns::add_to_each;
use gin_test_kernels::script::{action::GET, by, script};
use std::sync::Arc;

/// Keeps the stream's later work queued for long enough that a host which does not wait overtakes it.
pub fn delay(rank: &Rank, stream: &Stream) -> Result<()> {
    stream.launch::<busy_wait>(Grid::new(1, 1), (20_000_000, &rank.buffer(1)?))
}

pub fn add_one(stream: &Stream, to: &Buffer<u32>, from: &Buffer<u32>) -> Result<()> {
    stream.launch::<add_to_each>(Grid::new(1, 1), (to, from, 1))
}

pub fn the_host_reads_and_writes_after_the_launches_that_use_the_memory(rank: &Rank) -> Result<()> {
    let input = rank.filled(&[1u32; 4])?;
    let output = rank.zeros::<u32>(4)?;
    let stream = rank.new_stream()?;
    let graph = stream.capture(|| add_one(&stream, &output, &input))?;
    rank.host_barrier()?;

    delay(rank, &stream)?;
    add_one(&stream, &output, &input)?;
    assert_eq!(output.to_vec()?, [2; 4], "a read overtook a launch");

    delay(rank, &stream)?;
    add_one(&stream, &output, &input)?;
    input.write(0, &[10; 4])?;
    stream.synchronize()?;
    assert_eq!(output.to_vec()?, [2; 4], "a write overtook a launch");

    delay(rank, &stream)?;
    stream.replay(&graph)?;
    assert_eq!(output.to_vec()?, [11; 4], "a read overtook a replay");
    stream.synchronize()
}

/// The kernel ends without a flush, so its get is still under way.
pub fn the_host_reads_after_the_transfers_of_an_ended_kernel(rank: &Rank) -> Result<()> {
    const LEN: usize = 4 << 20;
    let remote = rank.filled(&noise(rank.rank(), LEN))?;
    let local = rank.zeros::<u8>(LEN)?;
    let steps = rank.buffer_from(&[[GET, rank.next() as u64, 0, 0, LEN as u64, 0, 0]])?;
    let seen = rank.buffer::<u8>(0)?;
    let arguments = (by::WARP, &steps, &local, &remote, &seen);
    let launch = rank.launch::<script>(Grid::new(1, 32), arguments)?;
    let mut tail = [0; 64];
    local.read(LEN - 64, &mut tail)?;
    assert_same("the end of the get", &tail, &noise(rank.next(), LEN)[LEN - 64..]);
    launch.wait()
}

pub fn a_graphs_replays_on_two_streams_run_one_after_the_other(rank: &Rank) -> Result<()> {
    let cells = rank.buffer::<u32>(1)?;
    let copy = rank.buffer::<u32>(1)?;
    let elapsed = rank.buffer::<u64>(1)?;
    let streams = [rank.new_stream()?, rank.new_stream()?];
    let graph = streams[0].capture(|| {
        add_one(&streams[0], &copy, &cells)?;
        streams[0].launch::<busy_wait>(Grid::new(1, 1), (20_000_000, &elapsed))?;
        add_one(&streams[0], &cells, &copy)
    })?;
    rank.host_barrier()?;
    for stream in &streams {
        stream.replay(&graph)?;
    }
    assert_eq!(cells.to_vec()?, [4]);
    streams[0].synchronize().and(streams[1].synchronize())
}

pub fn memory_is_registered_after_the_launches_that_write_it(rank: &Rank) -> Result<()> {
    let memory = Arc::new(rank.buffer_in::<u32>(rank.memory, 8)?);
    let fetched = rank.zeros::<u32>(4)?;
    let writer = rank.new_stream()?;
    rank.host_barrier()?;
    delay(rank, &writer)?;
    add_one(&writer, &memory, &memory)?;
    // SAFETY: the second half of the allocation, which the owner keeps.
    let window: Window<u32> =
        unsafe { rank.register(rank.memory, memory.as_ptr().wrapping_add(4), 4, memory.clone()) }?;
    rank.stream().get(rank.next(), &fetched, 0, &window, ..)?;
    rank.stream().synchronize()?;
    assert_eq!(fetched.to_vec()?, [1; 4]);
    writer.synchronize()
}

/// The stream is never synchronised meanwhile, as when the application waits with its own calls.
pub fn a_stream_lets_go_of_large_dropped_memory_at_its_next_launch(rank: &Rank) -> Result<()> {
    const LEN: usize = 8 << 20;
    if rank.rank() != 0 {
        return Ok(());
    }
    let memory = Arc::new(rank.buffer::<u32>(LEN)?);
    let cells = rank.buffer::<u32>(1)?;
    // SAFETY: the whole allocation, which the owner keeps.
    let lent =
        unsafe { rank.buffer_from_raw(memory.memory(), memory.as_ptr(), LEN, memory.clone()) }?;
    add_one(rank.stream(), &cells, &lent)?;
    drop(lent);
    assert_eq!(cells.to_vec()?, [1]);
    add_one(rank.stream(), &cells, &cells)?;
    assert_eq!(Arc::strong_count(&memory), 1, "the owner was not dropped");
    rank.stream().synchronize()
}

/// An inference server captures its model once for each batch size. A layer is several launches.
pub fn dozens_of_graphs_hold_thousands_of_launches(rank: &Rank) -> Result<()> {
    const GRAPHS: usize = 35;
    const LAUNCHES: u32 = 58 * 5;
    let cells = rank.buffer::<u32>(1)?;
    let stream = rank.stream();
    let mut graphs = Vec::new();
    for _ in 0..GRAPHS {
        let layers = || (0..LAUNCHES).try_for_each(|_| add_one(stream, &cells, &cells));
        graphs.push(stream.capture(layers)?);
    }
    stream.replay(&graphs[0])?;
    stream.replay(&graphs[GRAPHS - 1])?;
    stream.synchronize()?;
    assert_eq!(cells.to_vec()?, [2 * LAUNCHES]);

    // A launch beyond all of those reports its fault, and leaves its slot clean.
    rank.host_barrier()?;
    let empty = rank.buffer::<u32>(0)?;
    add_one(stream, &cells, &empty)?;
    assert_fault(stream.synchronize(), FaultKind::OutOfBounds, "`add_to_each`");
    add_one(stream, &cells, &cells).and(stream.synchronize())
}

/// Rank 0's stream has a launch behind a wait for rank 1, which signals only when `body` has returned.
pub fn while_rank_0_waits(rank: &Rank, body: impl FnOnce() -> Result<()>) -> Result<()> {
    const GO: Signal = Signal::new(0);
    let cells = rank.buffer::<u32>(1)?;
    rank.host_barrier()?;
    if rank.rank() == 0 {
        rank.stream().wait_more_from(1, GO, 1)?;
        add_one(rank.stream(), &cells, &cells)?;
    }
    rank.host_barrier()?;
    body()?;
    rank.host_barrier()?;
    if rank.rank() == 1 {
        rank.stream().signal(0, GO, 1)?;
    }
    rank.stream().synchronize()?;
    rank.host_barrier()
}

/// Run it with `CUDA_DEVICE_MAX_CONNECTIONS=1` too, where the two launches block the only compute queue.
pub fn the_host_allocates_copies_and_frees_while_a_kernel_waits(rank: &Rank) -> Result<()> {
    while_rank_0_waits(rank, || {
        for len in [2, 9, 1000, 30_001, 131_071, 3_000_001] {
            let data = noise(len, len);
            let buffer = rank.buffer::<u8>(len + 2)?;
            buffer.write(1, &data)?;
            assert_same("the buffer", &buffer.to_vec()?, &[&[0], &data[..], &[0]].concat());

            let mut window = rank.zeros::<u8>(len)?;
            assert_same("a new window", &window.to_vec()?, &vec![0; len]);
            window.write(0, &data)?;
            rank.deregister(&mut window)?;
        }
        let memory = Arc::new(rank.buffer_in::<u8>(rank.memory, 16)?);
        let idle = rank.new_stream()?;
        // SAFETY: the whole allocation, which the owner keeps.
        let mut lent =
            unsafe { rank.register_on(&idle, rank.memory, memory.as_ptr(), 16, memory.clone()) }?;
        rank.deregister(&mut lent)
    })
}

pub fn queued_launches_take_no_threads(rank: &Rank) -> Result<()> {
    const LAUNCHES: u32 = 400;
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let cells = rank.buffer::<u32>(1)?;
    while_rank_0_waits(rank, || {
        if rank.rank() == 0 {
            let before = threads();
            for _ in 0..LAUNCHES {
                add_one(rank.stream(), &cells, &cells)?;
            }
            let after = threads();
            assert!(after < before + 10, "{before} threads became {after}");
        }
        Ok(())
    })?;
    assert_eq!(cells.to_vec()?, [if rank.rank() == 0 { LAUNCHES } else { 0 }]);
    Ok(())
}
