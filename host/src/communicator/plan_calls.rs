//! The way in which a collective's plan describes its calls to the call log, and queues their kernels.

use crate::communicator::Communicator;
use crate::communicator::team::Team;
use crate::failure::calls::{
    ApplicationGraph, CallLog, Description, DeviceCounter, PlanId, PlanLog, StallLimits,
};
use crate::launch::stream::{Queued, Stream, Turn};
use crate::launch::{Args, Grid, LaunchOrder};
use crate::memory::{Buffer, UntypedBuffer};
use gin_base::Backend;
use gin_base::error::{Result, fail};
use gin_device::Kernel;
use gin_device::collective::{CallLabel, HISTORY_WORDS, record};
use gin_proxy::Memory;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// A wait is a stall after this long for each `RANKS_PER_STEP` ranks of the job. Every stall is
/// announced to all ranks, so this bounds the news that a rank handles in a second.
const STALL_STEP: Duration = Duration::from_millis(20);
const RANKS_PER_STEP: usize = 8;
/// How long a stalled rank with one stream has to open another for its next call. It is also how long
/// before the deadline a cycle of calls that have not begun becomes a mismatch.
const GRACE: Duration = Duration::from_secs(1);

/// The place in device memory where a plan's kernels count its calls, so that replays of a graph count too.
pub struct CallCounter(DeviceCounter);

impl CallCounter {
    /// The 64-bit word at `byte_offset` of `buffer`, whose high half is the number of calls that have
    /// begun. It is enough for a plan in whose calls every member waits for every other.
    pub fn word(buffer: &UntypedBuffer, byte_offset: usize) -> Self {
        Self::new(buffer, byte_offset, false)
    }

    /// The `HISTORY_WORDS` words from `byte_offset` of `buffer` on, in which each call leaves its
    /// `CollectiveCall::history_entry`. With these, the host can also tell what a captured plan called
    /// on a member that waited for nobody.
    pub fn history(buffer: &UntypedBuffer, byte_offset: usize) -> Self {
        Self::new(buffer, byte_offset, true)
    }

    fn new(buffer: &UntypedBuffer, byte_offset: usize, is_history: bool) -> Self {
        Self(DeviceCounter {
            memory: Arc::downgrade(&buffer.storage.allocation),
            offset: byte_offset as u64,
            is_history,
            inbox: buffer.storage.device.inbox(),
        })
    }

    fn check(&self) -> Result<()> {
        let DeviceCounter { memory, offset, is_history, .. } = &self.0;
        let len = if *is_history { 8 * HISTORY_WORDS as u64 } else { 8 };
        if !offset.is_multiple_of(8) || !memory.upgrade().is_some_and(|it| it.holds(*offset, len)) {
            fail!(InvalidInput, "a call counter at byte {offset} is not whole words of its buffer");
        }
        Ok(())
    }
}

/// One launch of a collective call, as the call log knows it.
#[derive(Clone, Copy, Debug)]
pub struct DescribedCall {
    description: Description,
    label: CallLabel,
}

impl DescribedCall {
    /// What the kernel takes as a parameter.
    pub fn label(&self) -> CallLabel {
        self.label
    }

    /// A later launch of the same call. Each has a `part` of its own, and the first has zero.
    #[must_use]
    pub fn part(self, part: u16) -> Self {
        Self { label: CallLabel { part, ..self.label }, ..self }
    }
}

/// One plan's place in its communicator's log of collective calls. A plan queues all its kernels
/// through this, which orders them across streams and reports calls on which the members disagree.
pub struct PlanCalls {
    log: Arc<CallLog>,
    serial: u64,
    record: Buffer<u64>,
    stall_ns: u32,
    order: Arc<LaunchOrder>,
}

impl PlanCalls {
    /// Makes the place of a new plan on `team`. All ranks call this in the same order, but it involves no
    /// other rank. The plan keeps the memory of `counter`, which starts as zeros.
    pub fn new(comm: &Communicator, team: &Team, counter: CallCounter) -> Result<Self> {
        let runtime = &comm.runtime;
        let log = runtime.failures.calls().clone();
        let serial = log.next_serial();
        counter.check()?;
        let world_size = runtime.world_size();
        let record = Buffer::zeroed(&runtime.device, Memory::Host, record::len(world_size))?;

        let timeout = runtime.timeout;
        let stall = (STALL_STEP * world_size.div_ceil(RANKS_PER_STEP) as u32).min(timeout / 4);
        let grace = GRACE.min(timeout / 4);
        let limits = match comm.placement().backend {
            // A simulated host takes no time between its calls, and a run must not depend on the clock.
            Backend::Sim => {
                StallLimits { single_stream: Duration::ZERO, near_deadline: Duration::MAX }
            }
            _ => StallLimits { single_stream: grace, near_deadline: timeout - stall - grace },
        };
        let lowest_rank = team.world_ranks().iter().copied().min().unwrap_or(0);
        let id = PlanId { serial, lowest_rank };
        let memory = &record.storage.allocation;
        log.add_plan(PlanLog::new(id, runtime.rank(), world_size, memory, counter.0, limits));
        let stall_ns = stall.as_nanos().try_into().unwrap_or(u32::MAX);
        Ok(Self { log, serial, record, stall_ns, order: Arc::default() })
    }

    /// The stall record, which every kernel that waits for other members takes as an argument.
    pub fn record(&self) -> &Buffer<u64> {
        &self.record
    }

    /// The first launch of a call. `text` has everything that the members must agree on, and errors
    /// quote it.
    pub fn describe(&self, text: fmt::Arguments) -> DescribedCall {
        let description = Description::new(text);
        let signature = description.signature();
        let label = CallLabel { signature, stall_ns: self.stall_ns, ..CallLabel::default() };
        DescribedCall { description, label }
    }

    /// Says that the plan's calls leave out these world `ranks` from now on. Members must agree on
    /// that list too, and on its order.
    pub fn set_masked(&self, ranks: &[usize]) {
        self.log.set_masked(self.serial, ranks);
    }

    /// Adds `text` to the description of the plan's calls from now on, those in graphs included. It names a
    /// setting that the kernels read from memory, and on which members must agree.
    pub fn set_context(&self, text: &str) {
        self.log.set_context(self.serial, text);
    }

    /// Queues a kernel that waits for other members, after the plan's latest launch on any stream.
    /// `args` has the label of `call`, and the [`record`](Self::record).
    pub fn launch<K: Kernel>(
        &self,
        stream: &Stream,
        call: &DescribedCall,
        grid: Grid,
        args: impl Args<K::Params>,
    ) -> Result<()> {
        stream.check_not_inherited()?;
        let turn = Turn { order: &self.order, state: &mut self.order.lock() };
        self.log.note_launch(self.serial, call.description, call.label.part, stream.number());
        match stream.launch_in_turn::<K>(turn, grid, args) {
            Ok(Queued::Running) => {}
            Ok(Queued::Captured { application_replays }) => {
                let graph = application_replays
                    .map(|replays| ApplicationGraph { replays, stream: stream.number() });
                self.log.note_capture(self.serial, graph);
            }
            Err(error) => {
                self.log.forget_launch(self.serial);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Queues a kernel that waits for no member, after the plan's latest launch on any stream.
    pub fn launch_without_waits<K: Kernel>(
        &self,
        stream: &Stream,
        grid: Grid,
        args: impl Args<K::Params>,
    ) -> Result<()> {
        stream.check_not_inherited()?;
        let turn = Turn { order: &self.order, state: &mut self.order.lock() };
        stream.launch_in_turn::<K>(turn, grid, args).map(drop)
    }
}

impl fmt::Debug for PlanCalls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plan {}", self.serial + 1)
    }
}
