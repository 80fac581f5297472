//! Graphs that the application captures and replays with its own CUDA calls.

use super::driver::{Handle, cuda, enter_context};
use super::memory::delay;
use crate::rank::Rank;
use gin_rt::collectives::{ReduceOp, Standard, StandardOptions};
use gin_rt::{Result, Stream};
use std::ptr::null_mut;

/// An instance of such a graph.
pub struct ApplicationGraph(Handle);

impl ApplicationGraph {
    pub fn capture(
        rank: &Rank,
        stream: &Stream,
        body: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let stream = stream.as_raw();
        let mut graph = null_mut();
        let mut instance = null_mut();
        enter_context(rank);
        cuda!(c"cuStreamBeginCapture_v2"(stream => Handle, 1 => u32));
        body()?;
        cuda!(c"cuStreamEndCapture"(stream => Handle, &mut graph => *mut Handle));
        cuda!(c"cuGraphInstantiateWithFlags"(&mut instance => *mut Handle, graph => Handle, 0 => u64));
        cuda!(c"cuGraphDestroy"(graph => Handle));
        Ok(Self(instance))
    }

    pub fn replay(&self, stream: &Stream) {
        cuda!(c"cuGraphLaunch"(self.0 => Handle, stream.as_raw() => Handle));
    }
}

impl Drop for ApplicationGraph {
    fn drop(&mut self) {
        cuda!(c"cuGraphExecDestroy"(self.0 => Handle));
    }
}

/// Makes the later work of `follower` wait for the work that `leader` has so far.
fn follow(follower: &Stream, leader: &Stream) {
    let mut event = null_mut();
    cuda!(c"cuEventCreate"(&mut event => *mut Handle, 2 => u32));
    cuda!(c"cuEventRecord"(event => Handle, leader.as_raw() => Handle));
    cuda!(c"cuStreamWaitEvent"(follower.as_raw() => Handle, event => Handle, 0 => u32));
    cuda!(c"cuEventDestroy_v2"(event => Handle));
}

/// On a team of one, each call copies a value one cell further. Most calls are held back by a delay, so a
/// later call that did not wait for them would copy a zero.
pub fn a_plans_calls_keep_their_order_across_streams_and_graphs(rank: &Rank) -> Result<()> {
    let plan = Standard::new(rank, &rank.team(&[rank.rank()])?, &StandardOptions::default())?;
    if rank.rank() != 0 {
        return rank.host_barrier();
    }
    let mut cells = vec![rank.buffer_from(&[7])?];
    for _ in 0..8 {
        cells.push(rank.buffer::<i32>(1)?);
    }
    let copy = |stream, from: usize| {
        plan.all_reduce(stream, &cells[from + 1], &cells[from], 1, ReduceOp::Sum)
    };
    let delays = |stream, count| (0..count).try_for_each(|_| delay(rank, stream));
    let [a, b, c] = &[rank.new_stream()?, rank.new_stream()?, rank.new_stream()?];

    delays(a, 20)?;
    copy(a, 0)?;
    let simple = ApplicationGraph::capture(rank, a, || delays(a, 2).and(copy(a, 1)))?;
    let forked = ApplicationGraph::capture(rank, b, || {
        follow(c, b);
        delays(b, 1)?;
        copy(b, 2)?;
        copy(c, 3)?;
        follow(b, c);
        Ok(())
    })?;
    let last = ApplicationGraph::capture(rank, b, || {
        copy(b, 5)?;
        // Here the application has ordered the calls itself, as a framework does for its side streams.
        follow(c, b);
        copy(c, 6)?;
        follow(b, c);
        copy(b, 7)
    })?;
    simple.replay(b);
    forked.replay(c);
    copy(a, 4)?;
    last.replay(b);
    for stream in [a, b, c] {
        stream.synchronize()?;
    }
    for (index, cell) in cells.iter().enumerate() {
        assert_eq!(cell.to_vec()?, [7], "cell {index}");
    }
    rank.host_barrier()
}
