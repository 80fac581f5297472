//! A channel's turn: it takes some descriptors from the ring, and decides for each whether it
//! is issued, waits in a backlog or is discarded.

use super::batches::Batches;
use super::dispatcher::Dispatcher;
use super::issue::{Issuer, TURN_BUDGET};
use super::lane::Lane;
use super::receipt::{Loss, Receipt};
use super::validate::{Operation, Refusal, Validator};
use crate::error::TransferError;
use crate::transport::{LaneId, Transport, Work};
use gin_device::abi::{Descriptor, opcode};
use gin_device::ring::Consumer;
use std::sync::Arc;

/// Each lane in a turn costs a doorbell and a completion. So a turn of small operations gets
/// further budgets until it has taken this many operations for each lane, or has gone once round
/// the ring.
const OPERATIONS_PER_LANE: u64 = 16;
/// How many operations can wait for one slow peer before the whole ring has to wait.
const BACKLOG: usize = 256;
/// How many receipts can wait for one slow peer before the whole ring has to wait.
const RECEIPTS: usize = 1024;

/// The operations that a channel takes in one step. `finish` submits them with one doorbell for each lane.
pub struct Turn<'a, T: Transport> {
    issuer: Issuer<'a, T>,
    validator: &'a Validator,
    batches: &'a mut Batches,
    /// The channel's lanes, indexed by peer, and then its flush lane.
    lanes: &'a mut [Lane],
    budget: i64,
    /// Whether the turn has done anything.
    moved: bool,
}

impl<T: Transport> Dispatcher<T> {
    /// Starts a channel's turn, and issues what is waiting in its lanes' backlogs.
    #[inline]
    pub fn begin_turn(&mut self, channel: usize) -> Turn<'_, T> {
        let mut turn = self.turn(channel);
        if !turn.issuer.channel.backlogged.is_empty() {
            turn.issue_backlogs();
            // New operations have a budget of their own, or a long put would starve other peers.
            turn.budget = TURN_BUDGET;
        }
        turn
    }

    #[inline(always)]
    pub(super) fn turn(&mut self, channel: usize) -> Turn<'_, T> {
        let first = LaneId { channel: channel as u32, peer: 0 }.index(self.world());
        let lanes = first..=first + self.world();
        let issuer = Issuer {
            transport: &mut self.transport,
            requests: &mut self.requests,
            channel: &mut self.channels[channel],
            limits: self.limits,
            layout: self.settings.layout,
            rank: self.settings.rank,
        };
        let validator = &self.validator;
        let lanes = &mut self.lanes[lanes];
        let batches = &mut self.batches;
        Turn { issuer, validator, batches, lanes, budget: TURN_BUDGET, moved: false }
    }
}

impl<T: Transport> Turn<'_, T> {
    /// Takes descriptors until the ring is empty, the budget is spent or a backlog is full.
    #[inline]
    pub fn drain(&mut self, ring: &mut Consumer) {
        let first = ring.head();
        for budgets in 1.. {
            self.spend_budget(ring);
            let taken = ring.head().wrapping_sub(first);
            if taken < budgets * TURN_BUDGET as u64
                || taken >= OPERATIONS_PER_LANE * self.issuer.channel.listed.len() as u64
                || taken >= ring.capacity()
            {
                break;
            }
            ring.publish_credit();
            self.budget = TURN_BUDGET;
        }
        self.batches.end_run(&mut self.issuer, self.lanes);
    }

    /// Gives each descriptor to the fastest path that takes it. A run that the budget cuts short stays
    /// open for the turn's next budget.
    #[inline(always)]
    fn spend_budget(&mut self, ring: &mut Consumer) {
        while self.budget > 0 && ring.peek().is_some() {
            let head = ring.head();
            if self.batches.is_in_run() {
                self.budget -=
                    self.batches.take_repeats(&mut self.issuer, self.lanes, ring, self.budget);
                if self.budget <= 0 {
                    break;
                }
                self.batches.end_run(&mut self.issuer, self.lanes);
            }
            if !self.issuer.channel.halted {
                let repeated =
                    self.issuer.drain_simple(ring, self.validator, self.lanes, &mut self.budget);
                self.moved |= ring.head() != head;
                if let Some(words) = repeated {
                    self.batches.start_run(self.validator, words);
                    continue;
                }
            }
            let Some(words) = ring.peek() else { break };
            let descriptor = Descriptor::decode(words);
            // If the fast paths have just filled a lane, the next completions may make room. That is
            // worth one step, since a backlog is slow and under a steady stream never empties.
            let may_get_room = ring.head() != head && self.is_full(descriptor.peer as usize);
            if self.budget <= 0 || may_get_room || !self.admit(ring.head(), &descriptor) {
                break;
            }
            ring.advance();
        }
    }

    /// Whether only a lack of room keeps the fast paths from using a peer's lane.
    fn is_full(&self, peer: usize) -> bool {
        let lane = self.lanes.get(peer);
        lane.is_some_and(|lane| lane.is_open && self.issuer.free_requests(lane) == 0)
    }

    /// Takes any descriptor: issues it, queues it or refuses it. Returns false, having done
    /// nothing, if its peer has too much waiting.
    pub fn admit(&mut self, ticket: u64, descriptor: &Descriptor) -> bool {
        let (descriptor, mut receipt) = Receipt::detach(ticket, descriptor);
        // The last lane is the flush lane, which no descriptor may name.
        let peer = Some(descriptor.peer as usize).filter(|&peer| peer + 1 < self.lanes.len());
        if receipt.is_some() && peer.is_some_and(|peer| self.lanes[peer].receipts.len() >= RECEIPTS)
        {
            return false;
        }
        let counter = receipt.and_then(|receipt| receipt.counter);
        let counter_exists =
            counter.map_or(Ok(()), |counter| self.validator.check_counter(counter));
        match counter_exists.and_then(|()| self.validator.check(ticket, &descriptor)) {
            _ if self.issuer.channel.halted => {}
            Err(refusal) => self.refuse(refusal),
            Ok(quiet) if quiet.opcode == opcode::QUIET => {
                if !self.admit_quiet(quiet) {
                    return false;
                }
            }
            Ok(_) if self.lanes[descriptor.peer as usize].backlog.len() >= BACKLOG => return false,
            Ok(operation) => self.start(descriptor.peer as usize, operation),
        }
        // A refused descriptor keeps its receipt, so that a kernel which waits for it learns of the
        // loss.
        if let (Some(receipt), Some(peer)) = (&mut receipt, peer) {
            receipt.counter = counter.filter(|_| counter_exists.is_ok());
            receipt.loss = self.issuer.channel.halted.then_some(Loss::Refused);
            self.issuer.channel.list(&mut self.lanes[peer]);
            self.lanes[peer].has_follow_ups = true;
            self.lanes[peer].receipts.push_back(*receipt);
        }
        self.budget -= 1;
        self.moved = true;
        true
    }

    /// Reports an invalid descriptor, and halts the channel.
    #[cold]
    fn refuse(&mut self, refusal: Refusal) {
        let channel = &mut *self.issuer.channel;
        let error =
            TransferError::Rejected { context: channel.context, reason: refusal.to_string() };
        tracing::error!("{error}");
        channel.discard(&Arc::new(error));
        channel.halted = true;
    }

    /// Issues as much of an operation as fits, and leaves the rest in the lane's backlog, which
    /// must have room.
    fn start(&mut self, peer: usize, mut operation: Operation) {
        let lane = &mut self.lanes[peer];
        if let Some(failure) = &lane.failure {
            if !operation.is_best_effort {
                self.issuer.channel.discard(failure);
            }
        } else if !lane.backlog.is_empty() {
            lane.backlog.push_back(operation);
        } else {
            self.issuer.channel.list(lane);
            if !self.issuer.issue(lane, &mut operation, &mut self.budget) {
                lane.is_open = false;
                lane.backlog.reserve_exact(BACKLOG); // Allocates the first time only.
                lane.backlog.push_back(operation);
                self.issuer.channel.backlogged.push_back(peer);
            }
        }
    }

    /// Starts a flush read on each lane that has written, because a NIC's acknowledgement does not
    /// prove that its write is visible. Returns false, having done nothing, if a backlog is full.
    fn admit_quiet(&mut self, quiet: Operation) -> bool {
        if !self.issuer.limits.flush_reads {
            return true;
        } else if self.lanes.iter().any(|lane| lane.backlog.len() >= BACKLOG) {
            return false;
        }
        for peer in 0..self.lanes.len() {
            let lane = &self.lanes[peer];
            if lane.unread_writes != [None; 2] || !lane.backlog.is_empty() {
                self.start(peer, quiet);
            }
        }
        true
    }

    /// Reads a byte of this rank's own GPU memory, on the flush lane.
    pub(super) fn flush_locally(&mut self, ticket: u64) {
        if let Some(lane) = self.lanes.last_mut() {
            let from = self.issuer.channel.flush_target;
            self.issuer.channel.list(lane);
            self.issuer.push(
                lane,
                &Operation { ticket, ..Operation::default() },
                Work::FlushRead { from },
            );
            self.moved = true;
        }
    }

    /// Rings the doorbells. Returns whether the turn did anything.
    #[inline]
    pub fn finish(self) -> bool {
        if self.moved {
            self.issuer.channel.changed = true;
            self.issuer.transport.submit();
        }
        self.moved
    }

    /// Issues waiting operations, taking the peers in round-robin order.
    fn issue_backlogs(&mut self) {
        for _ in 0..self.issuer.channel.backlogged.len() {
            let Some(peer) = self.issuer.channel.backlogged.pop_front() else { break };
            let lane = &mut self.lanes[peer];
            let before = (lane.tail, lane.backlog.len());
            while let Some(mut operation) = lane.backlog.pop_front() {
                if !self.issuer.issue(lane, &mut operation, &mut self.budget) {
                    lane.backlog.push_front(operation);
                    self.issuer.channel.backlogged.push_back(peer);
                    break;
                }
                self.budget -= 1;
            }
            self.moved |= (lane.tail, lane.backlog.len()) != before;
            if self.budget <= 0 {
                break;
            }
        }
    }
}
