//! The host's stream-ordered operations, and graphs.

use crate::rank::{Rank, assert_error, assert_fault, assert_same};
use gin_rt::device::{FaultKind, Signal};
use gin_rt::{Buffer, ErrorKind, Grid, Result, Stream, Window};
use gin_test_kernels::faults::misuse;
use gin_test_kernels::patterns::{add_to_each, signal_oneself};

const ARRIVED: Signal = Signal::new(0);
const BARRIER: Signal = Signal::new(1);

fn numbers(rank: usize, round: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((round * 64 + rank) * 400_000 + index) as u32).collect()
}

/// A kernel, a put to the next rank and another kernel, in one stream. The kernels add 1 and 2 to the data.
pub struct Pipeline<'a> {
    rank: &'a Rank<'a>,
    input: Buffer<u32>,
    send: Window<u32>,
    recv: Window<u32>,
    output: Buffer<u32>,
}

impl<'a> Pipeline<'a> {
    pub fn new(rank: &'a Rank, len: usize) -> Result<Self> {
        Ok(Self {
            rank,
            input: rank.buffer(len)?,
            send: rank.zeros(len)?,
            recv: rank.zeros(len)?,
            output: rank.buffer(len)?,
        })
    }

    pub fn queue(&self, stream: &Stream) -> Result<()> {
        let Self { rank, input, send, recv, output } = self;
        let grid = Grid::new(2, 32);
        stream.launch::<add_to_each>(grid, (send, input, 1))?;
        stream.barrier(BARRIER)?; // The next rank has read the last round's data.
        stream.put(rank.next(), recv, 0, send, ..)?;
        stream.signal(rank.next(), ARRIVED, 3)?;
        stream.wait_more_from(rank.previous(), ARRIVED, 3)?;
        stream.launch::<add_to_each>(grid, (output, recv, 2))
    }

    /// Writes the inputs of `round`, calls `run` to run the pipeline to its end, and checks the outputs.
    pub fn check(&self, round: usize, run: impl FnOnce() -> Result<()>) -> Result<()> {
        self.input.write(0, &numbers(self.rank.rank(), round, self.input.len()))?;
        run()?;
        let expected: Vec<_> = numbers(self.rank.previous(), round, self.input.len())
            .iter()
            .map(|number| number + 3)
            .collect();
        assert_same("the output", &self.output.to_vec()?, &expected);
        Ok(())
    }
}

pub fn host_operations_keep_their_place_among_kernels(rank: &Rank) -> Result<()> {
    for (round, len) in [0, 1, 1001, 300_001].into_iter().enumerate() {
        let pipeline = Pipeline::new(rank, len)?;
        let new = rank.new_stream()?;
        let stream = if round % 2 == 0 { rank.stream() } else { &new };
        pipeline.check(round, || pipeline.queue(stream).and(stream.synchronize()))?;
    }
    Ok(())
}

pub fn a_graph_is_replayed_a_hundred_times_with_fresh_outputs(rank: &Rank) -> Result<()> {
    let pipeline = Pipeline::new(rank, 100)?;
    let stream = rank.stream();
    let graph = stream.capture(|| pipeline.queue(stream))?;
    stream.synchronize()?;
    assert_eq!(pipeline.send.to_vec()?, [0; 100], "capturing ran the work");
    rank.host_barrier()?;
    for round in 0..100 {
        pipeline.check(round, || stream.replay(&graph).and(stream.synchronize()))?;
    }
    Ok(())
}

pub fn a_fault_in_a_graph_is_reported_once_for_each_replay(rank: &Rank) -> Result<()> {
    let window = rank.zeros::<u32>(8)?;
    let stream = rank.stream();
    let graph = stream.capture(|| stream.launch::<misuse>(Grid::new(1, 1), (1, &window)))?;
    drop(window);
    for _ in 0..2 {
        stream.replay(&graph)?;
        rank.new_stream()?.synchronize()?; // It is not another stream's to report.
        assert_fault(stream.synchronize(), FaultKind::OutOfBounds, "`misuse`");
        stream.synchronize()?;
    }
    assert_error(
        stream.capture(|| stream.synchronize()),
        ErrorKind::InvalidInput,
        "inside a capture",
    );
    assert_error(
        stream.capture(|| rank.run::<signal_oneself>(Grid::new(1, 1), ())),
        ErrorKind::InvalidInput,
        "Stream::launch",
    );
    stream.synchronize()
}

/// An all-to-all in more pieces than one launch takes, and then every piece is read back.
pub fn a_group_is_submitted_whole(rank: &Rank) -> Result<()> {
    const PIECES: usize = 20;
    let me = rank.rank();
    let world = rank.world_size();
    let stream = rank.stream();
    let len = world * PIECES * 3;
    let send = rank.filled(&numbers(me, 0, len))?;
    let recv = rank.zeros(len)?;
    let back = rank.zeros(len)?;
    let pieces = || {
        (0..world).flat_map(|peer| {
            (0..PIECES)
                .map(move |piece| (peer, 3 * (peer * PIECES + piece), 3 * (me * PIECES + piece)))
        })
    };
    stream.group(|| {
        for (peer, here, there) in pieces() {
            stream.put(peer, &recv, there, &send, here..here + 3)?;
        }
        for peer in 0..world {
            stream.signal(peer, ARRIVED, 1)?;
        }
        Ok(())
    })?;
    stream.wait_total(ARRIVED, world as u64)?;
    stream.group(|| {
        for (peer, here, there) in pieces() {
            stream.get(peer, &back, here, &recv, there..=there + 2)?;
        }
        Ok(())
    })?;
    stream.synchronize()?;
    let expected: Vec<_> = (0..world)
        .flat_map(|peer| numbers(peer, 0, len)[3 * me * PIECES..][..3 * PIECES].to_vec())
        .collect();
    assert_same("what arrived", &recv.to_vec()?, &expected);
    assert_same("what came back", &back.to_vec()?, &numbers(me, 0, len));
    Ok(())
}

pub fn a_bad_group_is_refused_and_sends_nothing(rank: &Rank) -> Result<()> {
    let ones = rank.filled(&[1u32; 4])?;
    let zeros = rank.zeros(4)?;
    let stream = rank.stream();
    let next = rank.next();
    let mistakes: [(&dyn Fn() -> Result<()>, _); 9] = [
        (&|| stream.group(|| Ok(())), "another group cannot be inside a group"),
        (&|| stream.wait_from(next, ARRIVED, 1), "a wait cannot be inside a group"),
        (&|| stream.barrier(BARRIER), "a wait cannot be inside a group"),
        (&|| stream.synchronize(), "inside a group"),
        (
            &|| stream.launch::<signal_oneself>(Grid::new(1, 1), ()),
            "a launch cannot be inside a group",
        ),
        (&|| stream.put(next, &zeros, 1, &ones, ..), "4 elements from 1 are outside"),
        (&|| stream.get(next, &zeros, 0, &ones, 2..5), "3 elements from 2 are outside"),
        (&|| stream.signal(rank.world_size(), ARRIVED, 1), "there is no rank"),
        (&|| stream.signal(next, Signal::new(1024), 1), "there is no signal 1024"),
    ];
    for (mistake, words) in mistakes {
        assert_error(
            stream.group(|| stream.put(next, &zeros, 0, &ones, ..).and(mistake())),
            ErrorKind::InvalidInput,
            words,
        );
    }
    stream.barrier(BARRIER).and(stream.synchronize())?;
    assert_eq!(zeros.to_vec()?, [0; 4]);
    Ok(())
}

pub fn a_stream_takes_more_work_than_can_be_outstanding(rank: &Rank) -> Result<()> {
    let cells = rank.buffer::<u32>(1)?;
    let stream = rank.stream();
    for _ in 0..4200 {
        stream.launch::<add_to_each>(Grid::new(1, 1), (&cells, &cells, 1))?;
    }
    stream.synchronize()?;
    assert_eq!(cells.to_vec()?, [4200]);
    Ok(())
}

pub fn a_wait_is_ended_by_a_kernel_that_was_never_launched_before(rank: &Rank) -> Result<()> {
    let waiting = rank.stream();
    let other = rank.new_stream()?;
    let cells = rank.buffer::<u32>(1)?;
    waiting.wait_from(rank.rank(), ARRIVED, 1)?;
    let held = rank.launch::<add_to_each>(Grid::new(1, 1), (&cells, &cells, 1))?;
    std::thread::sleep(std::time::Duration::from_millis(50));
    assert!(!held.is_finished(), "the wait did not hold the stream");
    other.launch::<signal_oneself>(Grid::new(1, 1), ())?;
    other.synchronize().and(held.wait()).and(waiting.synchronize())?;
    assert_eq!(cells.to_vec()?, [1]);
    Ok(())
}

pub fn a_failed_host_wait_cancels_the_operations_behind_it(rank: &Rank) -> Result<()> {
    let ones = rank.filled(&[1u32; 4])?;
    let zeros = rank.zeros(4)?;
    let stream = rank.stream();
    let me = rank.rank();
    let other = rank.new_stream()?;
    let elsewhere = rank.zeros::<u32>(4)?;
    stream.wait_more(ARRIVED, 1)?;
    stream.put(me, &zeros, 0, &ones, ..)?;
    // This read waits for both. Another stream is neither cancelled, nor does it release the first.
    assert_eq!(zeros.to_vec()?, [0; 4]);
    other.put(me, &elsewhere, 0, &ones, ..).and(other.synchronize())?;
    assert_eq!(elsewhere.to_vec()?, [1; 4]);
    stream.put(me, &zeros, 0, &ones, ..)?;
    assert_fault(stream.synchronize(), FaultKind::Timeout, "signal 0");
    assert_eq!(zeros.to_vec()?, [0; 4]);
    stream.put(me, &zeros, 0, &ones, ..).and(stream.synchronize())?;
    assert_eq!(zeros.to_vec()?, [1; 4]);
    Ok(())
}
