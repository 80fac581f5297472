//! Capturing a stream's work as a graph, and replaying it.

use super::{Stream, retirable};
use crate::launch::{CapturedGraph, Launch, Work};
use crate::memory::Storage;
use gin_base::backend::{Queue, Running};
use gin_base::error::{Result, fail};
use gin_proxy::fork::LeakOnFork;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The kernels that a capture has recorded so far: their slots and names, and their memory.
#[derive(Default)]
pub(super) struct Capture {
    pub kernels: Vec<(usize, &'static str)>,
    pub arguments: Vec<Arc<Storage>>,
}

/// Work that was captured from a [`Stream`]. It keeps that work's memory alive.
pub struct Graph {
    work: LeakOnFork<Arc<CapturedGraph>>,
    communicator: u64,
    latest: Mutex<Option<Replay>>,
}

/// A graph's latest replay, and the stream that it was queued on.
struct Replay {
    queue: Weak<dyn Queue>,
    running: Weak<dyn Running>,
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
        let Capture { kernels, mut arguments } = state.captured.take().unwrap_or_default();
        arguments.sort_unstable_by_key(Arc::as_ptr);
        arguments.dedup_by_key(|storage| Arc::as_ptr(storage));
        let recording = self.queue.end_capture()?;
        Ok(Graph {
            work: LeakOnFork::new(Arc::new(CapturedGraph { recording, kernels, arguments })),
            communicator: self.runtime.serial,
            latest: Mutex::default(),
        })
    }

    /// Queues all the work of `graph` again. If its last replay was on another stream, this call first
    /// waits for that to end.
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.runtime.note_call();
        self.runtime.monitor.check_alive()?;
        let mut state = self.outside_capture("a replay")?;
        if graph.communicator != self.runtime.serial {
            fail!(InvalidInput, "a graph was replayed on a stream of another communicator");
        }
        if let Some(count) = retirable(&state.pending) {
            self.retire(&mut state, count);
        }
        // All replays of a graph use the same launch slots, so they must not overlap.
        let queue = Arc::downgrade(&self.queue);
        let mut latest = graph.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(replay) = &*latest
            && !replay.queue.ptr_eq(&queue)
            && let Some(running) = replay.running.upgrade()
        {
            _ = running.wait(); // Its own stream reports its error.
        }
        let arguments = &graph.work.arguments;
        self.runtime.failures.calls().note_replay(self.number(), |memory| {
            arguments.iter().any(|storage| Arc::as_ptr(&storage.allocation) == memory)
        });
        let mut launch = Launch::pending(&self.runtime, Work::Replay(graph.work.clone()));
        // SAFETY: the launch keeps the recording until the replay has ended.
        let replay = || unsafe { self.queue.replay(&graph.work.recording) };
        let running = self.runtime.launch_tracker.track(replay)?;
        *latest = Some(Replay { queue, running: Arc::downgrade(&running) });
        launch.started(running);
        state.pending.push(launch);
        Ok(())
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Graph")
    }
}
