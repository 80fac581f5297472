//! Windows of uneven sizes and in the application's memory, and how windows are released.

use crate::rank::{Rank, assert_error, assert_fault, assert_same, noise};
use crate::script::Script;
use gin_kernels::experts::copy_bytes;
use gin_rt::device::{FaultKind, Signal};
use gin_rt::{Buffer, ErrorKind, Grid, Memory, Result, Transport, Window};
use gin_test_kernels::compute::busy_wait;
use gin_test_kernels::script::{action::*, by};
use std::sync::Arc;
use std::time::Duration;

/// Rank 0's copy is empty, and each later one is longer.
pub fn copies_may_differ_in_length(rank: &Rank) -> Result<()> {
    let me = rank.rank();
    let last = rank.world_size() - 1;
    let local = rank.filled(&noise(me, 2000))?;
    let remote = rank.zeros(1000 * me)?;
    assert!(remote.lens().eq((0..=last).map(|rank| 1000 * rank)));
    let mut script = Script::default();
    if me < last {
        script.data(PUT_FAR, me + 1, [1000 * me, 0, 1000]);
    }
    script.put(0, [1000 * me, 0, 0]);
    script.barrier(0);
    script.data(GET_FAR, last, [1000 * (last - 1), 1000, 1000]);
    script.flush();
    script.record_local(1000, 1000);
    assert_same("the data", &script.run(rank, by::WARP, &local, &remote)?, &noise(last - 1, 1000));
    rank.host_barrier()?; // The faults below would end the waits of a rank that is still above.
    if me > 0 {
        assert_same(
            "the copy",
            &remote.to_vec()?,
            &[vec![0; 1000 * (me - 1)], noise(me - 1, 1000)].concat(),
        );
        for (action, signal) in [(PUT, 0), (GET, 0), (PUT_VALUE, 0), (PUT_STRIDED, 1)] {
            let outcome = Script::default()
                .step(action, me - 1, [1000 * me - 8, 0, 8], signal, 0)
                .run(rank, by::BLOCK, &local, &remote);
            let words = match action {
                PUT_STRIDED => format!("row 0 to rank {} is outside the destination", me - 1),
                _ => format!("is outside rank {}'s window of {}", me - 1, 1000 * (me - 1)),
            };
            assert_fault(outcome.map(drop), FaultKind::OutOfBounds, &words);
        }
    }
    Ok(())
}

pub const LEN: usize = 100_000;
/// Where the registered part of the application's allocation starts.
const START: usize = 48;

/// Collective. Registers the middle of an allocation that gin-rt has not prepared for peers.
fn register_part(rank: &Rank, memory: &Arc<Buffer<u8>>) -> Result<Window<u8>> {
    // SAFETY: inside the allocation, which the owner keeps.
    unsafe { rank.register(rank.memory, memory.as_ptr().wrapping_add(START), LEN, memory.clone()) }
}

/// Sends noise to the next rank's `remote` in several ways, and reads it back.
pub fn exchange(rank: &Rank, local: &Window<u8>, remote: &Window<u8>) -> Result<()> {
    let next = rank.next();
    let previous = rank.previous();
    let mut script = Script::default();
    local.write(0, &noise(rank.rank(), LEN / 2))?;
    script.reset_counter(0);
    script.start_counting(0);
    script.put(next, [8, 8, 1000]);
    script.put_signal(next, [1008, 1008, LEN / 2 - 1008], 1, 1);
    script.signal_word(next, 0, 5);
    script.wait_next_from(previous, 1);
    script.record_remote(8, LEN / 2 - 8);
    script.wait_word(previous, 0, 5);
    script.barrier(0);
    script.get(next, [8, LEN / 2, LEN / 2 - 8]);
    script.wait_counter(0, 3);
    script.record_local(LEN / 2, LEN / 2 - 8);
    let expected = [&noise(previous, LEN / 2)[8..], &noise(rank.rank(), LEN / 2)[8..]].concat();
    assert_same("what was seen", &script.run(rank, by::BLOCK, local, remote)?, &expected);
    Ok(())
}

pub fn the_applications_own_memory_can_be_a_window(rank: &Rank) -> Result<()> {
    let memory = Arc::new(rank.buffer_in(rank.memory, START + LEN + 1)?);
    let mut registered = register_part(rank, &memory)?;
    let allocated = rank.zeros(LEN)?;
    exchange(rank, &allocated, &registered)?;
    let expected = [
        &[0; START][..],
        &5u64.to_le_bytes(),
        &noise(rank.previous(), LEN / 2)[8..],
        &[0; LEN / 2 + 1],
    ]
    .concat();
    assert_same("the application's memory", &memory.to_vec()?, &expected);

    let fresh = rank.zeros(LEN)?;
    exchange(rank, &registered, &fresh)?;
    // SAFETY: it is refused.
    let misaligned =
        unsafe { rank.register(rank.memory, memory.as_ptr().wrapping_add(rank.rank()), 8, ()) };
    assert_error(misaligned, ErrorKind::InvalidInput, "aligned to 16");
    rank.deregister(&mut registered)
}

/// Only rank 0 takes part, and its launch outlives the handle.
pub fn the_applications_own_memory_can_be_a_buffer(rank: &Rank) -> Result<()> {
    if rank.rank() == 0 {
        let memory = Arc::new(rank.buffer_in::<u8>(rank.memory, START + 200)?);
        // SAFETY: inside the allocation, which the owner keeps.
        let part = |start| unsafe {
            rank.buffer_from_raw(
                rank.memory,
                memory.as_ptr().wrapping_add(start),
                100,
                memory.clone(),
            )
        };
        assert_error(part(1), ErrorKind::InvalidInput, "aligned to 16");
        assert_eq!(Arc::strong_count(&memory), 1);

        let from = rank.buffer_from(&noise(1, 100))?;
        let launch = rank.launch::<copy_bytes>(Grid::new(2, 32), (&part(START)?, &from, 50))?;
        assert_eq!(Arc::strong_count(&memory), 2);
        launch.wait()?;
        let expected = [&[0; START][..], &noise(1, 100), &[0; 100]].concat();
        assert_same("the application's memory", &memory.to_vec()?, &expected);
    }
    rank.host_barrier()
}

/// Only the odd ranks register memory of their own, and it is not pinned.
pub fn a_plain_vector_can_be_one_ranks_copy(rank: &Rank) -> Result<()> {
    let mut vector = vec![0u128; LEN / 16];
    let remote = match rank.rank() % 2 {
        0 => rank.window_in(Memory::Host, LEN)?,
        // SAFETY: moving a vector leaves its elements where they are.
        _ => unsafe { rank.register(Memory::Host, vector.as_mut_ptr().cast(), LEN, vector) }?,
    };
    exchange(rank, &rank.zeros(LEN)?, &remote)
}

/// Rank 0 deregisters at once, while the others' puts into its memory have not even been issued.
pub fn deregistering_waits_for_what_is_in_flight(rank: &Rank) -> Result<()> {
    let memory = Arc::new(rank.buffer_in(rank.memory, START + LEN)?);
    let local = rank.filled(&noise(1, LEN))?;
    let mut window = register_part(rank, &memory)?;
    let me = rank.rank();
    let stream = rank.stream();
    let other = rank.new_stream()?;
    let graph = stream.capture(|| stream.put(0, &window, 0, &local, ..0))?;
    assert_error(rank.deregister(&mut window), ErrorKind::InvalidInput, "still uses");
    drop(graph);
    let in_group = stream.group(|| {
        stream.put(0, &window, 0, &local, ..0).and_then(|()| rank.deregister(&mut window))
    });
    assert_error(in_group, ErrorKind::InvalidInput, "still uses");

    if me == 1 {
        stream.wait_from(me, Signal::new(0), 1)?;
        stream.put(0, &window, 0, &local, ..)?;
    }
    let release = || other.signal(me, Signal::new(0), 1);
    std::thread::scope(|scope| {
        // A simulated rank has no second thread, so a kernel holds the signal back.
        let releaser = if rank.is_simulated() {
            other.launch::<busy_wait>(Grid::new(1, 1), (100_000_000, &rank.buffer(1)?))?;
            release().map(|()| None)?
        } else {
            Some(scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                release().and(other.synchronize())
            }))
        };
        rank.deregister(&mut window).and_then(|()| {
            let expected = if me == 0 { noise(1, LEN) } else { vec![0; LEN] };
            assert_same("the application's memory", &memory.to_vec()?[START..], &expected);
            releaser.map_or_else(|| other.synchronize(), |thread| thread.join().unwrap())
        })
    })?;
    stream.synchronize()?;
    assert_error(
        stream.put(0, &window, 0, &local, ..0),
        ErrorKind::InvalidInput,
        "has been deregistered",
    );
    // New windows reuse its slot.
    exchange(rank, &rank.zeros(LEN)?, &rank.zeros(LEN)?)
}

/// Rank 0 drops a second communicator, and its window there, before the others do.
pub fn gpu_memory_lasts_as_long_as_a_peer_maps_it(rank: &Rank) -> Result<()> {
    let second = rank.shrink()?;
    let memory = Arc::new(rank.buffer(START + LEN)?);
    let window = register_part(&Rank { comm: &second, memory: Memory::Device }, &memory)?;
    rank.host_barrier()?;
    let held = (rank.rank() != 0).then_some((window, second));
    if held.is_none() && matches!(rank.placement().paths[1], Transport::Direct | Transport::Shm) {
        assert_eq!(Arc::strong_count(&memory), 2, "the owner was dropped too soon");
    }
    rank.host_barrier()?;
    drop(held);
    // Ranks that are threads take turns, since only one at a time can be freeing.
    for turn in 0..rank.world_size() {
        rank.host_barrier()?;
        if turn == rank.rank() {
            rank.stream().synchronize()?;
            assert_eq!(Arc::strong_count(&memory), 1, "the owner was not dropped");
        }
    }
    Ok(())
}

/// The others drop their handles while their kernels wait for rank 0's put.
pub fn a_put_that_is_due_in_a_second_lands_in_a_dropped_window(rank: &Rank) -> Result<()> {
    let local = rank.filled(&noise(0, 100))?;
    let remote = rank.zeros::<u8>(100)?;
    let copy = rank.zeros(100)?;
    let stream = rank.stream();
    let me = rank.rank();
    if me == 0 {
        std::thread::sleep(Duration::from_secs(1));
        for peer in 0..rank.world_size() {
            stream.put(peer, &remote, 0, &local, ..)?;
            stream.signal(peer, Signal::new(0), 1)?;
        }
    }
    stream.wait_from(0, Signal::new(0), 1)?;
    stream.get(me, &copy, 0, &remote, ..)?;
    drop((local, remote));
    stream.synchronize()?;
    assert_eq!(copy.to_vec()?, noise(0, 100));
    Ok(())
}
