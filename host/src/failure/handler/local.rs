//! What a rank tells the others about its own failures, since they may be waiting for it.

use super::state::FailureHandler;
use crate::failure::calls::Announcement;
use crate::failure::gossip::Gossip;
use gin_base::{Error, ErrorKind};
use gin_device::FaultKind;
use gin_proxy::{Cause, Failure, FailureKind, SetupError, TransferError};

impl FailureHandler {
    /// Passes to `broadcast` all that has gone wrong on this rank since the last call, and then what
    /// the host has announced.
    pub fn poll(&self, broadcast: &mut dyn FnMut(&Gossip)) {
        let faults = self.fault_source.get().map(|source| source()).unwrap_or_default();
        for error in faults {
            if let Some(failure) = self.failure_of_kernel(&error) {
                self.broadcast_and_apply(Gossip::Failure(failure), broadcast);
            }
        }
        for announcement in self.calls.review(self.health.epoch()) {
            match announcement {
                Announcement::Stall(stall) => broadcast(&Gossip::Stall(stall)),
                Announcement::Call(call) => broadcast(&Gossip::Call(call)),
                Announcement::Failure(failure) => {
                    self.broadcast_and_apply(Gossip::Failure(failure), broadcast);
                }
                Announcement::LocalFailure(failure) => {
                    self.on_gossip(self.rank, Gossip::Failure(failure))
                }
            }
        }
        self.broadcast_abort(broadcast);
        self.broadcast_lost_transfers(broadcast);
        let queue = std::mem::take(&mut self.outgoing().queue);
        for gossip in queue {
            self.broadcast_and_apply(gossip, broadcast);
        }
    }

    /// The last message of a rank that drops its communicator.
    pub fn goodbye(&self) -> Gossip {
        let text = format!("rank {} has dropped its communicator", self.rank);
        Gossip::Failure(Failure::of(self.rank, FailureKind::Left, text))
    }

    /// The broadcast comes first, since the process may exit as soon as its own waits have ended.
    fn broadcast_and_apply(&self, gossip: Gossip, broadcast: &mut dyn FnMut(&Gossip)) {
        broadcast(&gossip);
        self.on_gossip(self.rank, gossip);
    }

    fn broadcast_abort(&self, broadcast: &mut dyn FnMut(&Gossip)) {
        if !self.health.aborted()
            || std::mem::replace(&mut self.outgoing().has_reported_abort, true)
        {
            return;
        }
        let rank = self.rank;
        let cause = match self.health.first_error().as_deref() {
            Some(error @ TransferError::Internal(_)) => {
                Cause::new(rank, 0, format_args!("rank {rank} was aborted after `{error}`"))
            }
            _ => match self.health.reason_to_give_up(rank) {
                Some(reason) => reason,
                None => Cause::new(rank, 0, format_args!("rank {rank} was aborted")),
            },
        };
        broadcast(&Gossip::Failure(Failure { rank, kind: FailureKind::Aborted, cause, epoch: 0 }));
    }

    /// A peer that the proxy cannot reach may be waiting for the data that was lost.
    fn broadcast_lost_transfers(&self, broadcast: &mut dyn FnMut(&Gossip)) {
        if !self.health.anyone_gone() {
            return;
        }
        for lost in self.health.failures() {
            if lost.kind == FailureKind::Unreachable
                && self.outgoing().told_of_loss.insert(lost.rank)
            {
                let cause = Cause { culprit: self.rank, serial: u64::MAX, ..lost.cause };
                let failure = self.own_failure(FailureKind::Faulted, cause);
                broadcast(&Gossip::TransferLost { to: lost.rank, failure });
            }
        }
    }

    /// What the peers have to know of a kernel's fault, if anything.
    fn failure_of_kernel(&self, error: &Error) -> Option<Failure> {
        let fault = error.kernel_fault()?.fault;
        let (kind, cause) = match fault.kind() {
            // The abort, or the fault that cancelled this operation, is announced by itself.
            FaultKind::Aborted | FaultKind::Cancelled => return None,
            FaultKind::Reported => return None,
            FaultKind::Timeout => {
                (FailureKind::TimedOut, self.cause_of_timeout(fault.peer(), error))
            }
            FaultKind::PeerFailed => {
                let first = fault.peer().and_then(|peer| self.health.first_cause(peer, self.rank));
                (FailureKind::Faulted, first.unwrap_or_else(|| self.new_cause(error)))
            }
            _ => (FailureKind::Faulted, self.new_cause(error)),
        };
        Some(self.own_failure(kind, cause))
    }

    /// Reports the fault of an ended kernel, which no poll has seen.
    pub(crate) fn report_kernel_fault(&self, error: &Error) {
        if let Some(failure) = self.failure_of_kernel(error) {
            self.announce(Gossip::Failure(failure));
        }
    }

    /// Reports the error of a launch, and returns it with the blame on its first cause.
    pub(crate) fn report_launch_error(&self, error: Error) -> Error {
        let error = self.trace_to_first_cause(error);
        match error.kernel_fault() {
            None => self.report_error(&error),
            // The fault has been reported. That of a wait for a sum names no rank, but its hang
            // report may leave only one.
            Some(kernel) if kernel.fault.peer().is_none() => {
                if let [missing] = self.others_awaited_by(&error)[..] {
                    let cause = self.cause_of_timeout(Some(missing), &error);
                    self.announce_own(FailureKind::TimedOut, cause);
                }
            }
            Some(_) => {}
        }
        error
    }

    /// Reports the error of a collective call on the host, and returns it with the blame on its
    /// first cause.
    pub(crate) fn report_collective_error(&self, error: Error) -> Error {
        let error = self.trace_to_first_cause(error);
        if error.is_out_of_step() {
            self.health.break_off_collective();
            self.report_error(&error);
            self.announce(Gossip::Withdrawn);
        }
        error
    }

    /// Reports an error that is in no kernel's fault record.
    pub(crate) fn report_error(&self, error: &Error) {
        let text = format!("on rank {}, {error}", self.rank);
        match (error.culprit(), error.kind()) {
            (Some(culprit), _) => {
                if let Some(cause) = self.health.first_cause(culprit, self.rank) {
                    self.announce_own(FailureKind::Faulted, cause);
                }
            }
            (None, ErrorKind::Timeout) => {
                let awaited = self.others_awaited_by(error).first().copied();
                self.announce_own(FailureKind::TimedOut, self.cause_of_timeout(awaited, text));
            }
            (None, ErrorKind::Transfer | ErrorKind::Device) => {
                self.announce_own(FailureKind::Faulted, self.new_cause(text));
            }
            _ => {}
        }
    }

    /// Ends the set-up of the other ranks, which may be waiting for this one to connect to them.
    pub(crate) fn report_setup_error(&self, error: &SetupError) {
        if self.health.first_error().is_none() {
            let text = format!("rank {} failed: {error}", self.rank);
            self.announce(Gossip::Failure(Failure::of(self.rank, FailureKind::Aborted, text)));
        }
    }

    /// Reports that this rank is about to shrink. If a failure is the reason, the ranks that wait
    /// for this one can stop, and know whom to blame.
    pub(in crate::failure) fn report_giving_up(&self) {
        let health = &self.health;
        let first_cause = || health.first_cause(health.first_error()?.peer()?, self.rank);
        if let Some(cause) = health.reason_to_give_up(self.rank).or_else(first_cause) {
            self.announce_own(FailureKind::Faulted, cause);
        }
    }

    fn others_awaited_by(&self, error: &Error) -> Vec<usize> {
        let mut awaited = error.awaited();
        awaited.retain(|&rank| rank != self.rank);
        awaited
    }

    fn own_failure(&self, kind: FailureKind, cause: Cause) -> Failure {
        Failure { rank: self.rank, kind, cause, epoch: self.health.epoch() }
    }

    fn announce_own(&self, kind: FailureKind, cause: Cause) {
        self.announce(Gossip::Failure(self.own_failure(kind, cause)));
    }
}
