//! Capturing a stream's work as a graph, and replaying it.

use super::Stream;
use crate::launch::{CapturedGraph, Launch, LaunchOrder, Work};
use crate::memory::Storage;
use gin_base::error::{Result, fail};
use gin_proxy::fork::LeakOnFork;
use std::sync::Arc;

/// The kernels that a capture has recorded so far: their slots and names, their memory, and the
/// orders of their plans.
#[derive(Default)]
pub(super) struct Capture {
    pub kernels: Vec<(usize, &'static str)>,
    pub arguments: Vec<Arc<Storage>>,
    pub orders: Vec<Arc<LaunchOrder>>,
}

/// Work that was captured from a [`Stream`]. It keeps that work's memory alive.
pub struct Graph {
    work: LeakOnFork<Arc<CapturedGraph>>,
    communicator: u64,
    /// The orders of its plans, and one of its own, since all its replays use the same launch slots.
    /// They are sorted by address, which is the order in which a replay locks them.
    orders: Vec<Arc<LaunchOrder>>,
}

impl Stream {
    /// Runs `body`, and returns all that was queued on this stream meanwhile as a graph, without
    /// running it. Windows and buffers must be made beforehand.
    pub fn capture(&self, body: impl FnOnce() -> Result<()>) -> Result<Graph> {
        /// A guard that leaves the stream usable if `body` fails or panics.
        struct EndCaptureOnDrop<'a>(&'a Stream);
        impl Drop for EndCaptureOnDrop<'_> {
            fn drop(&mut self) {
                drop(self.0.end_capture());
            }
        }
        {
            let mut state = self.outside_capture("a capture")?;
            self.queue.begin_capture()?;
            state.captured = Some(Capture::default());
        }
        let unfinished = EndCaptureOnDrop(self);
        body()?;
        std::mem::forget(unfinished);
        self.end_capture()
    }

    fn end_capture(&self) -> Result<Graph> {
        let mut state = self.state();
        let Capture { kernels, mut arguments, mut orders } =
            state.captured.take().unwrap_or_default();
        orders.push(Arc::default());
        sort_and_dedup(&mut orders);
        sort_and_dedup(&mut arguments);
        let recording = self.queue.end_capture()?;
        Ok(Graph {
            work: LeakOnFork::new(Arc::new(CapturedGraph { recording, kernels, arguments })),
            communicator: self.runtime.serial,
            orders,
        })
    }

    /// Queues all the work of `graph` again. It runs after the graph's earlier replays, and after the
    /// earlier calls of the plans in it, on whichever streams those were queued.
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.runtime.note_call();
        self.runtime.monitor.check_alive()?;
        let mut orders = Vec::from_iter(graph.orders.iter().map(|order| order.lock()));
        let mut state = self.outside_capture("a replay")?;
        if graph.communicator != self.runtime.serial {
            fail!(InvalidInput, "a graph was replayed on a stream of another communicator");
        }
        self.retire_ended(&mut state);
        for order in &orders {
            order.before_launch(&*self.queue, self.number())?;
        }
        let arguments = &graph.work.arguments;
        self.runtime.failures.calls().note_replay(self.number(), |memory| {
            arguments.iter().any(|storage| Arc::as_ptr(&storage.allocation) == memory)
        });
        let mut launch = Launch::pending(&self.runtime, Work::Replay(graph.work.clone()));
        // SAFETY: the launch keeps the recording until the replay has ended.
        let replay = || unsafe { self.queue.replay(&graph.work.recording) };
        let running = self.runtime.launch_tracker.track(replay)?;
        launch.started(running.clone());
        state.pending.push(launch);
        for order in &mut orders {
            order.after_launch(&*self.queue, self.number(), Arc::downgrade(&running))?;
        }
        Ok(())
    }
}

fn sort_and_dedup<T>(list: &mut Vec<Arc<T>>) {
    list.sort_unstable_by_key(Arc::as_ptr);
    list.dedup_by_key(|item| Arc::as_ptr(item));
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Graph")
    }
}
