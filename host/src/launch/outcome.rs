//! From kernels that have ended to their error, and back to a clean state.

use crate::runtime::{Runtime, error_of_record};
use gin_base::error::{Error, Result, fail};
use gin_device::abi::FaultRecord;
use gin_host_kernel::GRAPHS_WORD;
use std::time::Duration;

/// After a fault, the operations still under way get this long, so that the report is not held up.
const DRAIN_AFTER_FAULT: Duration = Duration::from_millis(500);

/// Waits for the operations of the ended kernels in `slots`, and returns the first one's error.
/// They belong to `launches` of the outstanding launches, which no longer count afterwards.
pub fn collect(runtime: &Runtime, slots: &[(usize, &'static str)], launches: usize) -> Result<()> {
    let mut first = Ok(None);
    let mut reported = None;
    for &(slot, kernel) in slots {
        // Taking a record makes its slot ready for the next launch, so every one is taken.
        let record = take_record(runtime, slot);
        match record {
            Ok(Some(record)) if record.is_report() => {
                reported = reported.or(Some((kernel, record)))
            }
            _ if matches!(first, Ok(None)) => first = record.map(|record| Some((kernel, record?))),
            _ => {}
        }
    }
    // Before the drain, which would hide how far the rings had got.
    let report =
        first.as_ref().ok().and_then(|first| runtime.hang_report(first.as_ref()?.1.fault()?));
    if let Ok(Some(_)) = first {
        first = runtime.shared.clear_halt(&*runtime.device, GRAPHS_WORD).and(first);
    }
    let drained = match first {
        Ok(None) if runtime.shared.all_direct() => Ok(()), // Their operations ended with their calls.
        Ok(None) => runtime.network.drain(runtime.timeout),
        _ => runtime.network.drain(runtime.timeout.min(DRAIN_AFTER_FAULT)),
    };
    let mended = mend_rings(runtime, launches, drained.is_err());
    let fault = first?.and_then(|(kernel, record)| fault_in(runtime, kernel, &record, &drained));
    let error = match (fault, drained.and(mended), slots) {
        (Some(fault), ..) => fault.with_report(report),
        // A report is this rank's own affair, and gives way to any failure.
        (None, Ok(()), _) => {
            let error = reported
                .and_then(|(kernel, it)| error_of_record(runtime.rank(), kernel, &it, None));
            return error.map_or(Ok(()), Err);
        }
        (None, Err(error), [(_, kernel)]) => error.during(format_args!("after kernel `{kernel}`")),
        (None, Err(error), _) => error,
    };
    let error = runtime.failures.report_launch_error(error);
    runtime.record_error(&error);
    Err(error)
}

/// The record of an ended kernel that has faulted. The peers are told, and its slot is left ready.
pub fn take_record(runtime: &Runtime, slot: usize) -> Result<Option<FaultRecord>> {
    if runtime.fault_poller.has_faulted(slot) {
        runtime.failures.catch_up();
    }
    let Some((record, unreported)) = runtime.fault_poller.take(slot) else { return Ok(None) };
    if let Some(error) = unreported {
        runtime.failures.report_kernel_fault(&error);
    }
    runtime.shared.slots.reset_state(&*runtime.device, slot).map(|()| Some(record))
}

/// Once no kernel is left running, the rings are put back in order. Fails if one was poisoned.
fn mend_rings(runtime: &Runtime, ended: usize, discarded: bool) -> Result<()> {
    let Runtime { shared, device, network, .. } = runtime;
    let mut slots = runtime.launches();
    slots.outstanding -= ended;
    let poisoned: Vec<_> = (0..shared.board.shape().contexts)
        .filter(|&context| shared.board.poisoned(context))
        .collect();
    if (discarded || !poisoned.is_empty()) && slots.is_idle() {
        let mend = |&context: &usize| Ok((context, shared.mend_cursor(&**device, context)?));
        network.recover(poisoned.iter().map(mend).collect::<Result<_>>()?)?;
        shared.board.forget_lost_counts();
    }
    match poisoned.first() {
        Some(context) => fail!(
            Transfer,
            "operations on context {context} were lost, because one gave up waiting for room in its ring"
        ),
        None => Ok(()),
    }
}

/// A record's fault as an error, with all that is known of what led to it.
pub fn fault_in(
    runtime: &Runtime,
    kernel: &'static str,
    record: &FaultRecord,
    drained: &Result<()>,
) -> Option<Error> {
    let cause = runtime.failures.cause_of_fault(record.fault()?, drained);
    error_of_record(runtime.rank(), kernel, record, cause)
}
