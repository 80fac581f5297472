//! Finds what a communicator's host and kernels are waiting for right now.

use super::report::Wait;
use crate::runtime::Runtime;
use gin_device::abi::{PERIOD_SHIFT, WaitRecord};
use std::cmp::Reverse;
use std::time::Duration;

/// A waiting thread rewrites its record once in each period, so a record that is not rewritten within
/// two and a half periods belongs to a wait that is over. That is about 170 ms.
const SAMPLE_INTERVAL: Duration = Duration::from_nanos(5 << (PERIOD_SHIFT - 1));

/// The waits that have lasted for about a tenth of a second: the host's collective call, and up to 64
/// in kernels. While a kernel is outstanding, it takes `SAMPLE_INTERVAL`.
pub fn current_waits(runtime: &Runtime) -> Vec<Wait> {
    let records = live_records(runtime);
    let mut waits = Vec::new();
    if let Some((since, awaited)) = runtime.monitor.0.collective().clone() {
        waits.push(Wait {
            message: "a collective call on the host".into(),
            waited_ms: since.elapsed().as_millis() as u64,
            waiting_for: awaited,
        });
    }
    waits.extend(records.iter().filter_map(|record| describe(runtime, record)));
    waits
}

/// The latest record of each thread that is still waiting.
fn live_records(runtime: &Runtime) -> Vec<WaitRecord> {
    if runtime.fault_poller.is_empty() {
        return Vec::new();
    }
    let before = runtime.shared.wait_records();
    std::thread::sleep(SAMPLE_INTERVAL);
    let after = runtime.shared.wait_records();
    let again = runtime.shared.wait_records();
    let mut records = Vec::new();
    for (index, record) in after.into_iter().enumerate() {
        // A record that differs between two readings in a row was being written.
        if record.period != before[index].period && record == again[index] {
            records.push(record);
        }
    }
    records.sort_by_key(|record| (record.launch, record.place, Reverse(record.period)));
    records.dedup_by_key(|record| (record.launch, record.place));
    records
}

/// It is `None` if the record's launch has ended meanwhile.
fn describe(runtime: &Runtime, record: &WaitRecord) -> Option<Wait> {
    let kernel = runtime.fault_poller.kernel_of(record.launch)?;
    let block = record.place >> 32;
    let thread = record.place as u32;
    let wait = record.fault();
    let waiting_for = match (wait.peer(), wait.signal_wait()) {
        (Some(peer), _) => vec![peer],
        (None, Some(signal)) => runtime.signal_state(signal).map_or(Vec::new(), |it| it.silent),
        (None, None) => Vec::new(),
    };
    let line = wait.line();
    Some(Wait {
        message: format!(
            "kernel `{kernel}`, block {block}, thread {thread}, line {line}: {wait:#}"
        ),
        waited_ms: record.waited_ns / 1_000_000,
        waiting_for,
    })
}
