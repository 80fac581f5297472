//! Handles completions: retires requests, finds how far each context is complete, and fails the
//! lanes that break or stall.

use super::dispatcher::Dispatcher;
use super::receipt::{Loss, Receipt};
use crate::error::{CompletionError, ErrorStatus, Outcome, Status, TransferError, store_error};
use crate::transport::{Completion, LaneId, Transport};
use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(5);

impl<T: Transport> Dispatcher<T> {
    /// Whether any lane may have incomplete work.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.channels.iter().any(|channel| !channel.listed.is_empty())
    }

    /// The peers for which work may be incomplete.
    pub fn busy_peers(&self) -> Vec<usize> {
        let lanes = self.channels.iter().flat_map(|channel| &channel.listed);
        let peers: BTreeSet<_> = lanes.map(|&index| self.lanes[index].id.peer as usize).collect();
        peers.into_iter().filter(|&peer| peer < self.world()).collect()
    }

    /// Serves the peers, handles the transport's completions, and checks for stalls. Returns
    /// whether anything happened.
    #[inline]
    pub fn collect(&mut self, now: Duration) -> bool {
        if self.health.silent_ranks() != self.silent_ranks {
            self.disconnect_silent_ranks();
        }
        let served = self.transport.serve();
        if !self.is_busy() {
            return served;
        }
        let mut completions = mem::take(&mut self.completions);
        self.transport.poll(&mut completions);
        let any_completed = !completions.is_empty();
        if completions.iter().any(|completion| completion.failure.is_some()) {
            put_causes_first(&mut completions);
        }
        for completion in completions.drain(..) {
            self.complete(completion);
        }
        self.completions = completions;
        if any_completed && self.limits.flush_reads {
            for channel in 0..self.channels.len() {
                self.flush_gets(channel);
            }
        }
        if now >= self.next_stall_check {
            self.next_stall_check = now + STALL_CHECK_INTERVAL;
            if self.health.anyone_gone() {
                self.fail_lanes_to_failed_peers();
            }
            self.fail_stalled_lanes(now);
        }
        any_completed | served
    }

    /// Returns the channel's oldest ticket that is not complete, or `next_ticket` if there is none.
    /// It also collects the receipts that are due, and takes idle lanes off the list.
    pub fn first_incomplete(&mut self, channel: usize, next_ticket: u64) -> u64 {
        let mut furthest_behind = 0;
        let flush_lane = LaneId::flush(channel, self.world());
        // If the flush lane has failed, no get is known to be visible. That counts as losing this rank.
        let flush_has_failed = self.lanes[flush_lane.index(self.world())].failure.is_some();
        let failed_flush_rank = flush_has_failed.then_some(self.settings.rank);
        let state = &mut self.channels[channel];
        state.listed.retain(|&index| {
            let lane = &mut self.lanes[index];
            // This is all that most lanes need, and it reads only their first cache line.
            if lane.is_open && !lane.has_follow_ups && lane.outstanding() == 0 {
                lane.listed = false;
                lane.is_open = false;
                return false;
            }
            let oldest = self.requests.oldest_incomplete_ticket(lane);
            if let Some(ticket) = oldest {
                furthest_behind = furthest_behind.max(next_ticket.wrapping_sub(ticket));
            }
            while let Some(&receipt) = lane.receipts.front()
                && oldest.is_none_or(|oldest| (receipt.ticket.wrapping_sub(oldest) as i64) < 0)
            {
                let unreachable = lane.failure.as_ref().map(|_| receipt.peer).or(failed_flush_rank);
                state.due_receipts.push(Receipt {
                    loss: unreachable.map(Loss::Unreachable).or(receipt.loss),
                    ..receipt
                });
                lane.receipts.pop_front();
            }
            lane.listed = oldest.is_some();
            lane.is_open &= lane.listed;
            lane.has_follow_ups &= lane.listed;
            lane.listed
        });
        next_ticket.wrapping_sub(furthest_behind)
    }

    /// Returns the receipts that `first_incomplete` has found due.
    #[inline]
    pub fn take_receipts(&mut self, channel: usize) -> impl Iterator<Item = Receipt> {
        self.channels[channel].due_receipts.drain(..)
    }

    /// Whether `first_incomplete` or `discarded` may have changed since the last call.
    #[inline]
    pub fn take_changed(&mut self, channel: usize) -> bool {
        mem::take(&mut self.channels[channel].changed)
    }

    pub fn discarded(&self, channel: usize) -> Option<&Arc<TransferError>> {
        self.channels[channel].discarded.as_ref()
    }

    /// Lets the channels take operations again. Lanes that have failed stay failed.
    pub fn forget_discards(&mut self) {
        for channel in &mut self.channels {
            channel.discarded = None;
            channel.halted = false;
            channel.changed = true;
        }
    }

    #[inline(always)]
    fn complete(&mut self, Completion { id, failure }: Completion) {
        let (index, sequence) = id.lane_and_sequence();
        match self.lanes.get(index) {
            Some(lane) if sequence.wrapping_sub(lane.head) < lane.outstanding() => match failure {
                None => self.retire_through(index, sequence),
                Some(failure) => self.fail(index, sequence, *failure),
            },
            // A failed lane's remaining completions follow from its failure, and were counted with
            // it.
            Some(lane) if lane.failure.is_some() => {}
            _ => self.report_stray(index, sequence),
        }
    }

    /// Reports a completion for a request that is not outstanding, which is a defect in the
    /// transport.
    #[cold]
    fn report_stray(&self, index: usize, sequence: u32) {
        let lanes = self.lanes.len();
        self.health.record_error(&Arc::new(TransferError::Internal(format!(
            "a completion names request {sequence} on lane {index} of {lanes}, which is not outstanding"
        ))));
    }

    /// Retires the lane's requests up to and including `sequence`. Gets into GPU memory go on to
    /// wait for a local flush read.
    #[inline(always)]
    fn retire_through(&mut self, index: usize, sequence: u32) {
        let lane = &mut self.lanes[index];
        let end = sequence.wrapping_add(1);
        let channel = &mut self.channels[lane.id.channel as usize];
        channel.changed = true;
        while lane.gpu_gets > 0 && lane.head != end {
            let request = self.requests.get(lane, lane.head);
            if request.lands_on_gpu {
                lane.gpu_gets -= 1;
                if lane.unflushed.is_none() {
                    channel.unflushed.push(index);
                    lane.has_follow_ups = true;
                    lane.unflushed = Some(request.ticket);
                }
            }
            lane.head = lane.head.wrapping_add(1);
        }
        lane.head = end;
    }

    /// Finishes the channel's local flush read if it has completed, and starts the next if gets are
    /// waiting for one.
    ///
    /// A get's completion goes to host memory, and can overtake its data on the way to the GPU. One
    /// loopback read of GPU memory pushes out the data of all gets that completed before it.
    fn flush_gets(&mut self, channel: usize) {
        let index = LaneId::flush(channel, self.world()).index(self.world());
        if self.lanes[index].outstanding() > 0 {
            return;
        }
        let state = &mut self.channels[channel];
        for lane in state.flushing.drain(..) {
            self.lanes[lane].flushing = None;
        }
        if !state.unflushed.is_empty()
            && let Some(failure) = self.lanes[index].failure.clone()
        {
            state.discard(&failure);
            for lane in state.unflushed.drain(..) {
                self.lanes[lane].unflushed = None;
            }
        }
        mem::swap(&mut state.unflushed, &mut state.flushing);
        let mut ticket = None;
        for &lane in &state.flushing {
            self.lanes[lane].flushing = self.lanes[lane].unflushed.take();
            ticket = ticket.or(self.lanes[lane].flushing);
        }
        if let Some(ticket) = ticket {
            let mut turn = self.turn(channel);
            turn.flush_locally(ticket);
            turn.finish();
        }
    }

    /// Fails each lane whose oldest request has been outstanding for the stall limit.
    #[cold]
    fn fail_stalled_lanes(&mut self, now: Duration) {
        for channel in 0..self.channels.len() {
            for position in 0..self.channels[channel].listed.len() {
                let index = self.channels[channel].listed[position];
                let lane = &self.lanes[index];
                match self.stall_watch[index] {
                    _ if lane.outstanding() == 0 => {}
                    Some((head, since)) if head == lane.head => {
                        if now - since >= self.settings.stall_limit {
                            self.fail_oldest(index, Status::Stalled);
                        }
                    }
                    _ => self.stall_watch[index] = Some((lane.head, now)),
                }
            }
            if self.limits.flush_reads {
                self.flush_gets(channel);
            }
        }
    }

    /// Fails a lane, and blames its oldest outstanding request, or else its last one.
    ///
    /// The lane must have issued a request since it was listed, as any lane with a backlog has. The
    /// table keeps that request until the lane is listed again.
    pub(super) fn fail_oldest(&mut self, index: usize, status: Status) {
        let lane = &self.lanes[index];
        let sequence = if lane.outstanding() > 0 { lane.head } else { lane.head.wrapping_sub(1) };
        self.fail(index, sequence, status.into());
    }

    #[cold]
    fn fail(&mut self, index: usize, sequence: u32, cause: ErrorStatus) {
        let error = Arc::new(TransferError::from(self.store_failure(index, sequence, cause)));
        self.stop_lane(index, &error);
        self.health.record_error(&error);
    }

    /// Builds the error for a request that fails its lane, and adds it to the process's error
    /// records.
    pub(super) fn store_failure(
        &self,
        index: usize,
        sequence: u32,
        ErrorStatus { status, vendor_error }: ErrorStatus,
    ) -> CompletionError {
        let rank = self.settings.rank;
        let lane = &self.lanes[index];
        let request = self.requests.get(lane, sequence);
        let peer = lane.id.peer as usize;
        let error = CompletionError {
            rank,
            peer: if lane.id.is_flush(self.world()) { rank } else { peer },
            kind: request.kind(),
            bytes: request.bytes.into(),
            status,
            vendor_error,
            route: self.transport.route(request.device, lane.id),
        };
        // The requests behind it are counted now, because their flush errors may never be polled,
        // and a reader gets each record only once.
        let flushed = lane.tail.wrapping_sub(sequence).wrapping_sub(1);
        store_error(self.health.communicator, &error, flushed.into(), Outcome::Failed);
        error
    }

    /// Discards the lane's outstanding and waiting work, and marks it so that later work is
    /// discarded too.
    pub(super) fn stop_lane(&mut self, index: usize, error: &Arc<TransferError>) {
        let lane = &mut self.lanes[index];
        let mut outstanding = (0..lane.outstanding()).map(|at| lane.head.wrapping_add(at));
        let is_loss = outstanding.any(|at| !self.requests.get(lane, at).is_best_effort)
            || lane.backlog.iter().any(|operation| !operation.is_best_effort);
        self.transport.abandon(lane.id);
        lane.head = lane.tail;
        lane.gpu_gets = 0;
        lane.is_open = false;
        lane.backlog.clear();
        lane.unread_writes = [None; 2];
        lane.failure = Some(error.clone());
        let channel = &mut self.channels[lane.id.channel as usize];
        channel.changed = true;
        if is_loss {
            channel.discard(error);
        }
    }
}

/// Moves flush errors to the end of a batch. They explain nothing, so one is blamed only if its
/// lane has no other error.
#[cold]
fn put_causes_first(completions: &mut [Completion]) {
    completions
        .sort_by_key(|done| done.failure.as_ref().is_some_and(|failure| failure.status.is_flush()));
}
