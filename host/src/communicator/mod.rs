//! One rank's connection to its job.

mod launches;
mod memory;
mod plan_calls;
mod shutdown;
pub mod signals;
pub mod team;
mod teams;
mod untyped;

pub use plan_calls::{CallCounter, DescribedCall, PlanCalls};

use crate::communicator::signals::{Reservations, Signals};
use crate::failure::Quorum;
use crate::launch::stream::{Stream, StreamList};
use crate::memory::windows::WindowTable;
use crate::monitor::Monitor;
use crate::network::Step;
use crate::runtime::{ExplicitDrop, Placement, Runtime};
use crate::status::StatusEntry;
use gin_base::backend::Queue;
use gin_base::error::{Result, fail};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Builds a new communicator from the ranks that survive a failure. Set-up and the simulator each have one.
pub trait Shrinker: Send + Sync {
    /// Agrees on the survivors with them, and connects to them.
    fn shrink(&self, runtime: &Runtime, quorum: Quorum) -> Result<Communicator>;
}

/// One rank's connection to its job. It allocates windows and launches kernels.
///
/// Every rank must make the calls marked *collective* in the same order. Dropping a communicator is
/// not one of them, but peers must not address this rank afterwards. It is `Send` and `Sync`, and a process
/// may have several. A forked child cannot use it, and dropping it there does nothing.
pub struct Communicator {
    stream: ExplicitDrop<Stream>,
    streams: StreamList,
    status_entry: ExplicitDrop<Option<StatusEntry>>,
    /// It is locked for the whole of each collective call.
    windows: ExplicitDrop<Mutex<WindowTable>>,
    runtime: ExplicitDrop<Arc<Runtime>>,
    placement: Placement,
    shrinker: Box<dyn Shrinker>,
    signals: Mutex<Reservations>,
}

impl Communicator {
    pub(crate) fn new(
        runtime: Runtime,
        queue: Arc<dyn Queue>,
        placement: Placement,
        shrinker: Box<dyn Shrinker>,
    ) -> Result<Self> {
        let runtime = Arc::new(runtime);
        let stream = Stream::new(runtime.clone(), queue)?;
        let streams = StreamList::default();
        streams.add(&stream);
        Ok(Self {
            stream: ExplicitDrop::new(stream),
            streams,
            status_entry: ExplicitDrop::new(None),
            runtime: ExplicitDrop::new(runtime),
            placement,
            shrinker,
            windows: ExplicitDrop::new(Mutex::default()),
            signals: Mutex::default(),
        })
    }

    /// Makes the communicator appear in `gin status` and in dumps.
    pub(crate) fn listed(mut self, dump_dir: Option<&Path>) -> Self {
        *self.status_entry = Some(StatusEntry::new(&self.runtime, &self.placement, dump_dir));
        self
    }

    #[cfg(test)]
    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    pub(crate) fn with_former_ranks(mut self, former_ranks: Vec<usize>) -> Self {
        self.placement.former_ranks = former_ranks;
        self
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.runtime.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.runtime.world_size()
    }

    /// A number that tells this process's communicators apart, in an [`ErrorRecord`](crate::ErrorRecord) and in
    /// `gin status`.
    pub fn id(&self) -> u64 {
        self.runtime.monitor.0.communicator.get()
    }

    /// How often this rank's lanes have moved between NICs, and where they are now.
    #[doc(hidden)]
    pub fn failovers(&self) -> gin_proxy::failover::Failovers {
        self.runtime.network.failovers()
    }

    /// The descriptors that this rank's proxies have read, and the bytes that they have moved to and from
    /// all ranks. The simulator counts neither.
    #[doc(hidden)]
    pub fn proxied(&self) -> Option<[u64; 2]> {
        let Runtime { network, shared, timeout, .. } = &**self.runtime;
        let bytes = network.traffic(*timeout)?.iter().map(|peer| peer.bytes).sum();
        let read = (0..shared.control_block.layout().contexts)
            .map(|context| shared.control_block.progress(context)[0]);
        Some([read.fold(0, u64::wrapping_add), bytes])
    }

    /// What this rank runs on.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// A handle with which any thread can ask for errors or abort.
    pub fn monitor(&self) -> Monitor {
        self.runtime.monitor.clone()
    }

    /// The ranks that are known to have died, frozen, aborted or been cut off. Operations with the
    /// others still work. After this call, these failures no longer end
    /// waits for a sum, nor waits for the ranks that gave up a launch because of them.
    #[track_caller]
    pub fn failed_ranks(&self) -> Vec<usize> {
        self.runtime.note_call();
        self.runtime.failures.failed_ranks()
    }

    /// Collective among the ranks that have not failed, aborted or left: a new communicator of just
    /// those, in their old order, on the same devices and with the same settings.
    /// [`Placement::former_ranks`] says who they were.
    ///
    /// It starts with no windows and with fresh signals. Buffers work with either communicator, and so
    /// do old windows when passed as buffers. A rank that fails meanwhile is left out too. It succeeds
    /// on all the others or on none, and after an error all may call it again.
    ///
    /// Ranks that are cut off may be alive and shrinking too. So it fails with
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) unless the survivors outnumber those, or are as many
    /// and include the lowest rank. At most one side of a split network thus goes on. Ranks that have
    /// died, frozen, aborted or left do not count.
    #[track_caller]
    pub fn shrink(&self) -> Result<Self> {
        self.shrink_with(Quorum::Required)
    }

    /// As [`shrink`](Self::shrink), however many ranks are cut off. If they are alive and call this
    /// too, two jobs go on. Use it when you know that their hosts are down.
    #[track_caller]
    pub fn shrink_without_quorum(&self) -> Result<Self> {
        self.shrink_with(Quorum::Waived)
    }

    #[track_caller]
    fn shrink_with(&self, quorum: Quorum) -> Result<Self> {
        let _collective = self.begin_collective()?;
        let shrunk =
            self.shrinker.shrink(&self.runtime, quorum).map_err(|error| error.during("shrink"));
        shrunk.inspect_err(|error| self.runtime.record_error(error))
    }

    /// Takes the lock that keeps one rank's collective calls from overlapping.
    #[track_caller]
    fn begin_collective(&self) -> Result<MutexGuard<'_, WindowTable>> {
        self.runtime.note_call();
        self.runtime.monitor.check_alive()?;
        Ok(self.windows.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Runs a collective call under that lock, and reports its error to the failure handler.
    #[track_caller]
    fn collectively<T>(&self, call: impl FnOnce(&mut WindowTable) -> Result<T>) -> Result<T> {
        call(&mut *self.begin_collective()?).map_err(|error| self.runtime.collective_failed(error))
    }

    /// Collective: `count` signals that read as zero, and that no other such call gives out while they
    /// are in use. They lie apart from the signals that `Signal::new` names. It waits for the
    /// communicator's own stream.
    #[track_caller]
    pub fn reserve_signals(&self, count: usize) -> Result<Signals> {
        self.collectively(|_| {
            let mut reservations = self.signals.lock().unwrap_or_else(PoisonError::into_inner);
            reservations.reserve(&self.runtime, &self.stream, count)
        })
    }

    /// The deadline of each wait, which `GIN_TIMEOUT` sets.
    pub fn timeout(&self) -> Duration {
        self.runtime.timeout
    }

    /// Sets the deadline of each wait in this rank's later kernels, from 1 ms up to
    /// [`timeout`](Self::timeout). Captured kernels, host calls and the network keep theirs.
    pub fn set_kernel_timeout(&self, timeout: Duration) -> Result<()> {
        let most = self.timeout();
        if !(Duration::from_millis(1)..=most).contains(&timeout) {
            fail!(
                InvalidInput,
                "the timeout must be from 1ms to the original {most:?}, not {timeout:?}"
            );
        }
        self.runtime.shared.timeout_ns.store(timeout.as_nanos() as u64, Relaxed);
        Ok(())
    }

    /// Collective: returns once every rank's host has called it. It does not wait for launches.
    #[track_caller]
    pub fn host_barrier(&self) -> Result<()> {
        self.collectively(|_| self.runtime.network.control().confirm(Step::Barrier, Ok(())))
    }

    /// Collective: every rank's `bytes`, in rank order. It is meant for set-up data and results, and
    /// takes just under 64 MiB from each rank.
    #[track_caller]
    pub fn host_allgather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let control = self.runtime.network.control();
        let ((), messages) =
            self.collectively(|_| control.share(Step::Allgather, Ok(()), |()| bytes.to_vec()))?;
        Ok(messages)
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Communicator(rank {} of {}, {:?})",
            self.rank(),
            self.world_size(),
            self.placement
        )
    }
}
