//! A plan's way to describe its calls and to queue them.

use crate::communicator::team::Team;
use crate::failure::calls::{CallLog, PlanId, label};
use crate::launch::stream::Stream;
use crate::launch::{Args, Grid};
use crate::memory::Buffer;
use crate::runtime::Runtime;
use gin_base::backend::Running;
use gin_base::error::Result;
use gin_device::Kernel;
use gin_device::collective::{CallLabel, record};
use gin_proxy::Memory;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

/// A wait is a stall after this long for each `RANKS_PER_STEP` ranks of the job. Every stall is
/// announced to all ranks, so this bounds the news that a rank handles in a second.
const STALL_STEP: Duration = Duration::from_millis(20);
const RANKS_PER_STEP: usize = 8;

/// One plan's place in its communicator's log of collective calls.
pub struct PlanCalls {
    log: Arc<CallLog>,
    serial: u64,
    record: Buffer<u64>,
    stall_ns: u32,
    latest: Mutex<Option<Latest>>,
}

/// A plan's latest launch outside a graph.
struct Latest {
    stream: u64,
    running: Weak<dyn Running>,
}

impl PlanCalls {
    /// All ranks make theirs in the same order.
    pub(crate) fn new(runtime: &Runtime, team: &Team) -> Result<Self> {
        let log = runtime.watch.calls().clone();
        let serial = log.next_serial();
        let world = runtime.world_size();
        let record = Buffer::zeroed(&runtime.device, Memory::Host, record::AWAITED + 2 * world)?;
        let lowest_rank = team.world_ranks().iter().copied().min().unwrap_or(0);
        log.add_plan(PlanId { serial, lowest_rank }, runtime.rank(), record.storage.clone());
        let stall = (STALL_STEP * world.div_ceil(RANKS_PER_STEP) as u32).min(runtime.timeout / 4);
        let stall_ns = stall.as_nanos().try_into().unwrap_or(u32::MAX);
        Ok(Self { log, serial, record, stall_ns, latest: Mutex::default() })
    }

    /// The stall record, for the kernels.
    pub fn record(&self) -> &Buffer<u64> {
        &self.record
    }

    /// The label of a call's first launch. The description has all that the members must agree on.
    pub fn label(&self, description: fmt::Arguments) -> CallLabel {
        let text = label::encode(description);
        let signature = label::hash(&text);
        CallLabel { text, signature, stall_ns: self.stall_ns, ..CallLabel::default() }
    }

    /// [`Stream::launch`], after the plan's latest launch on any stream. A kernel that waits for
    /// other members has a `label` and the record among its arguments.
    pub fn launch<K: Kernel>(
        &self,
        stream: &Stream,
        label: Option<&CallLabel>,
        grid: Grid,
        args: impl Args<K::Params>,
    ) -> Result<()> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(latest) = &*latest
            && latest.stream != stream.number()
            && let Some(running) = latest.running.upgrade()
        {
            stream.follow(&*running)?;
        }
        let Some(running) = stream.launch_or_capture::<K>(grid, args)? else {
            self.log.note_capture(self.serial);
            return Ok(());
        };
        *latest = Some(Latest { stream: stream.number(), running });
        if let Some(label) = label {
            self.log.note_launch(self.serial, label, stream.number());
        }
        Ok(())
    }
}

impl fmt::Debug for PlanCalls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plan {}", self.serial + 1)
    }
}
