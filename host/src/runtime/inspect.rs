//! A look at a communicator from outside, which works while it is stuck.

use crate::runtime::{LastError, Runtime};
use gin_base::report::RingState;
use gin_device::Fault;
use gin_device::abi::{BEAT_SHIFT, WaitRecord};
use gin_proxy::Failure;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Inspection {
    /// The same on all ranks of the communicator, and on no others.
    pub job: String,
    pub rank: usize,
    pub world_size: usize,
    /// By context, the host's last. Empty if the device does not answer.
    pub rings: Vec<RingState>,
    /// Up to 64 of the kernels' waits that have lasted for about a tenth of a second.
    pub waits: Vec<Wait>,
    pub collective: Option<Collective>,
    /// What is known against any rank, this one included.
    pub failures: Vec<Failure>,
    pub last_error: Option<LastError>,
}

#[derive(Clone, Debug)]
pub struct Wait {
    pub kernel: String,
    pub block: usize,
    pub thread: usize,
    /// The source line of the call, modulo 65,536.
    pub line: u32,
    /// For people.
    pub what: String,
    /// The ranks that it is waiting for, as far as that is known.
    pub waits_for: Vec<usize>,
    pub waited: Duration,
}

/// A collective call on the host that has lasted for a tenth of a second.
#[derive(Clone, Debug)]
pub struct Collective {
    pub waits_for: Vec<usize>,
    pub waited: Duration,
}

impl Runtime {
    /// With a kernel outstanding it takes about 170 ms, since a current wait is one that keeps
    /// showing itself.
    pub fn inspect(&self) -> Inspection {
        let waits = self.current_waits();
        let collective = self.monitor.0.collective().clone();
        Inspection {
            job: self.identity.clone(),
            rank: self.rank(),
            world_size: self.world_size(),
            rings: self.shared.rings(&*self.device).unwrap_or_default(),
            waits,
            collective: collective
                .map(|(since, waits_for)| Collective { waits_for, waited: since.elapsed() }),
            failures: self.monitor.0.failures(),
            last_error: self.last_error(),
        }
    }

    fn current_waits(&self) -> Vec<Wait> {
        if self.fault_poller.is_empty() {
            return Vec::new();
        }
        let before = self.shared.wait_records();
        std::thread::sleep(Duration::from_nanos(5 << (BEAT_SHIFT - 1)));
        let after = self.shared.wait_records();
        let again = self.shared.wait_records();
        // One that differs between two readings in a row was being written.
        let renewed = (0..after.len()).filter(|&index| {
            after[index].beat != before[index].beat && after[index] == again[index]
        });
        let mut records: Vec<_> = renewed.map(|index| after[index]).collect();
        records.sort_by_key(|record| (record.launch, record.place, std::cmp::Reverse(record.beat)));
        records.dedup_by_key(|record| (record.launch, record.place));
        records.iter().filter_map(|record| self.describe_wait(record)).collect()
    }

    fn describe_wait(&self, record: &WaitRecord) -> Option<Wait> {
        let fault: Fault = record.fault();
        let silent = || Some(self.signal_state(fault.signal_wait()?).ok()?.silent);
        Some(Wait {
            kernel: self.fault_poller.kernel_of(record.launch)?.into(),
            block: (record.place >> 32) as usize,
            thread: record.place as u32 as usize,
            line: fault.line(),
            what: format!("{fault:#}"),
            waits_for: fault.peer().map(|peer| vec![peer]).or_else(silent).unwrap_or_default(),
            waited: Duration::from_nanos(record.waited_ns),
        })
    }
}
