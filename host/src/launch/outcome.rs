//! From kernels that have ended to their error, and back to a clean state.

use super::hang;
use crate::runtime::Runtime;
use gin_base::error::{Error, ErrorKind, KernelFault, Result, fail};
use gin_device::FaultKind;
use gin_device::abi::{FaultRecord, Text};
use gin_host_kernel::GRAPHS_WORD;
use gin_proxy::{Failure, FailureKind, TransferError};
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
        first.as_ref().ok().and_then(|first| hang::report(runtime, first.as_ref()?.1.fault()?));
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
            let error =
                reported.and_then(|(kernel, it)| describe(runtime.rank(), kernel, &it, None));
            return error.map_or(Ok(()), Err);
        }
        (None, Err(error), [(_, kernel)]) => error.during(format_args!("after kernel `{kernel}`")),
        (None, Err(error), _) => error,
    };
    let error = runtime.trace_back(error);
    match error.kernel_fault() {
        None => runtime.tell_peers_of(&error),
        Some(fault) if fault.fault.peer().is_none() => tell_who_was_missing(runtime, &error),
        Some(_) => {}
    }
    runtime.report_failure(&error);
    Err(error)
}

/// The record of an ended kernel that has faulted. The peers are told, and its slot is left ready.
pub fn take_record(runtime: &Runtime, slot: usize) -> Result<Option<FaultRecord>> {
    if runtime.lookout.has_faulted(slot) {
        runtime.watch.catch_up();
    }
    let Some((record, untold)) = runtime.lookout.take(slot) else { return Ok(None) };
    if let Some(failure) = untold {
        runtime.watch.tell(failure);
    }
    runtime.shared.slots.reset_state(&*runtime.device, slot).map(|()| Some(record))
}

/// The record of a wait for a sum names no rank, but its report may leave only one.
fn tell_who_was_missing(runtime: &Runtime, error: &Error) {
    let rank = runtime.rank();
    let epoch = runtime.monitor.0.epoch();
    if let [missing] = Vec::from_iter(error.awaited().into_iter().filter(|&it| it != rank))[..] {
        let cause = runtime.lookout.cause_of_timeout(Some(missing), error);
        runtime.watch.tell(Failure { rank, kind: FailureKind::TimedOut, cause, epoch });
    }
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
    let fault = record.fault()?;
    let health = &runtime.monitor.0;
    let lost = drained.clone().err().filter(|error| error.kind() != ErrorKind::Aborted);
    let earlier =
        || runtime.monitor.async_error().err().filter(|error| error.kind() != ErrorKind::Aborted);
    let of_peer = |failure| Error::from(&TransferError::Peer(failure));
    let cause = match (fault.kind(), fault.peer()) {
        (FaultKind::PeerFailed, Some(culprit)) => {
            // A failed request says more than the news that was made of it.
            let cut_off =
                health.gone(culprit).is_some_and(|gone| gone.kind == FailureKind::Unreachable);
            let request = lost
                .clone()
                .or_else(earlier)
                .filter(|error| cut_off && error.culprit() == Some(culprit));
            let news = health.first_cause(culprit, runtime.rank());
            // One that lies further back is added when the error is traced.
            let news = news.filter(|cause| cause.culprit == culprit).map(|cause| Failure {
                rank: culprit,
                kind: FailureKind::Faulted,
                cause,
                epoch: 0,
            });
            request.or(news.map(of_peer)).or(lost)
        }
        (FaultKind::Aborted, _) => lost.or_else(earlier),
        // That rank may have been stuck itself.
        (FaultKind::Timeout, Some(peer)) if peer != runtime.rank() => {
            lost.or(health.failure_of(peer).map(of_peer))
        }
        _ => lost,
    };
    describe(runtime.rank(), kernel, record, cause)
}

/// The error for the fault that a launch of `kernel` has left in `record`, if it has left one.
pub fn describe(
    rank: usize,
    kernel: &'static str,
    record: &FaultRecord,
    cause: Option<Error>,
) -> Option<Error> {
    let text = |text: &Text| String::from_utf8_lossy(text.bytes()).into_owned();
    let place = [record.block as usize, record.thread as usize];
    let location = (record.line != 0).then(|| (text(&record.file), record.line as u32));
    let fault = KernelFault::new(rank, kernel, place, record.fault()?, location);
    let fill = |text: String, &value: &u64| text.replacen("{}", &(value as i64).to_string(), 1);
    let values = if record.is_report() { &record.fault[1..] } else { &[] };
    Some(Error::of_kernel(fault, &values.iter().fold(text(&record.message), fill), cause))
}
