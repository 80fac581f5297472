//! Finding the error of kernels that have ended, and leaving their slots and the rings ready for
//! the next.

use crate::runtime::released_handles::ReleasedHandles;
use crate::runtime::{Runtime, error_of_record};
use gin_base::error::{Error, Result, fail};
use gin_device::abi::FaultRecord;
use gin_host_kernel::GRAPHS_WORD;
use std::time::Duration;

/// How long the operations that are under way may take after a fault. It is short, so that the
/// error is not held up.
const DRAIN_AFTER_FAULT: Duration = Duration::from_millis(500);

/// A kernel's name, and the record of its fault.
type KernelRecord = (&'static str, FaultRecord);

/// What the caller of [`collect`] knows to have no kernel running.
#[derive(Clone, Copy)]
pub struct Ended {
    /// This many of the outstanding launches, which no longer count afterwards.
    pub launches: usize,
    /// This many of the device handles.
    pub handles: usize,
}

/// Waits for the operations of the ended kernels in `slots`, and returns the first one's error.
pub fn collect(runtime: &Runtime, slots: &[(usize, &'static str)], ended: Ended) -> Result<()> {
    let (mut first_fault, first_report) = take_records(runtime, slots);
    let mut hang_report = None;
    if let Ok(Some((_, record))) = &first_fault {
        // This precedes the drain, which would hide how far the rings had got.
        hang_report = record.fault().and_then(|fault| runtime.hang_report(fault));
        first_fault = runtime.shared.clear_halt(&*runtime.device, GRAPHS_WORD).and(first_fault);
    }
    let drained = match first_fault {
        Ok(None) if runtime.shared.all_direct() => Ok(()), // Their operations ended with their calls.
        Ok(None) => runtime.network.drain(runtime.timeout),
        _ => runtime.network.drain(runtime.timeout.min(DRAIN_AFTER_FAULT)),
    };
    let recovered = recover_rings(runtime, ended, drained.is_err());

    let fault =
        first_fault?.and_then(|(kernel, record)| fault_in(runtime, kernel, &record, &drained));
    let error = match (fault, drained.and(recovered), slots) {
        (Some(fault), ..) => fault.with_report(hang_report),
        (None, Err(error), [(_, kernel)]) => error.during(format_args!("after kernel `{kernel}`")),
        (None, Err(error), _) => error,
        // An error from `Gin::report` is returned only if nothing has failed, and peers are not told.
        (None, Ok(()), _) => {
            let Some((kernel, record)) = first_report else { return Ok(()) };
            return error_of_record(runtime.rank(), kernel, &record, None).map_or(Ok(()), Err);
        }
    };
    let error = runtime.failures.report_launch_error(error);
    runtime.record_error(&error);
    Err(error)
}

/// Takes the records of all `slots`, which leaves each ready for its next launch. Returns the first
/// fault or error of the device, and the first error from `Gin::report`.
fn take_records(
    runtime: &Runtime,
    slots: &[(usize, &'static str)],
) -> (Result<Option<KernelRecord>>, Option<KernelRecord>) {
    let mut first_fault = Ok(None);
    let mut first_report = None;
    for &(slot, kernel) in slots {
        let is_first = matches!(first_fault, Ok(None));
        match take_record(runtime, slot) {
            Ok(Some(record)) if record.is_report() => {
                _ = first_report.get_or_insert((kernel, record))
            }
            Ok(Some(record)) if is_first => first_fault = Ok(Some((kernel, record))),
            Err(error) if is_first => first_fault = Err(error),
            _ => {}
        }
    }
    (first_fault, first_report)
}

/// Takes the record of an ended kernel, if it has faulted. That tells the peers, and resets the
/// slot.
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

/// The slot and name for `collect` of a kernel that was launched with a released device handle, if one was.
pub fn kernel_with_released_handle(runtime: &Runtime) -> Option<(usize, &'static str)> {
    let slot = runtime.shared.released_handles().fault_slot?;
    runtime.fault_poller.has_faulted(slot).then_some((slot, ReleasedHandles::KERNEL_NAME))
}

/// Counts the `ended` launches as finished. Then, if no kernel is running, it restarts the poisoned
/// rings and has the proxies forget what they `discarded`. It fails if a ring was poisoned.
fn recover_rings(runtime: &Runtime, ended: Ended, discarded: bool) -> Result<()> {
    let Runtime { shared, device, network, .. } = runtime;
    let poisoned_contexts = || -> Vec<usize> {
        let contexts = 0..shared.control_block.layout().contexts;
        contexts.filter(|&context| shared.control_block.poisoned(context)).collect()
    };
    let mut slots = runtime.launches();
    slots.outstanding -= ended.launches;
    let mut poisoned = poisoned_contexts();
    let mut may_recover = (discarded || !poisoned.is_empty()) && slots.is_idle();
    if may_recover && slots.handles > ended.handles {
        // Only the device knows whether a handle has kernels running. If one has, a later call recovers.
        drop(slots);
        let has_ended =
            matches!(device.await_application(DRAIN_AFTER_FAULT, DRAIN_AFTER_FAULT), Ok(true));
        slots = runtime.launches();
        poisoned = poisoned_contexts();
        may_recover = has_ended && slots.is_idle();
    }
    if may_recover {
        let mut restarts = Vec::new();
        for &context in &poisoned {
            restarts.push((context, shared.recover_cursor(&**device, context)?));
        }
        network.recover(restarts)?;
        shared.control_block.forget_lost_counts();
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
