//! Turns operations into requests for the transport: it splits long transfers, and adds the flush
//! reads that keep a signal behind its data.
//!
//! Descriptors take one of three paths, fastest first:
//!
//! - `issue_batch` takes several that differ only in their offsets. The `batches` module finds them.
//! - `drain_simple` takes any descriptor whose data fits one request and finds room.
//! - `issue` takes the rest, for `Turn::admit` and for the backlogs.

use super::lane::{Channel, Lane};
use super::receipt::Receipt;
use super::repeat::repeat_signature;
use super::requests::{Request, RequestTable};
use super::validate::{Operation, Validator};
use crate::transport::{Batch, Limits, Offsets, Place, RequestId, SIGNAL_SLOT, Transport, Work};
use gin_device::abi::{Descriptor, SignalLayout, opcode};
use gin_device::ring::Consumer;
use std::mem;

/// The work that a channel may do in one turn. An operation costs one unit, and more for its bytes,
/// so that bulk data on one context delays the others by little.
pub const TURN_BUDGET: i64 = 256;

/// The most requests that follow an operation's data: a flush read and a signal.
const REQUESTS_AFTER_DATA: u32 = 2;
/// A run starts only if this many repeats are waiting. A shorter one would not repay its set-up.
const SHORTEST_RUN: u64 = 8;

/// Issues requests on the lanes of one channel. It borrows the parts of the dispatcher that this
/// takes.
pub struct Issuer<'a, T: Transport> {
    pub transport: &'a mut T,
    pub requests: &'a mut RequestTable,
    pub channel: &'a mut Channel,
    pub limits: Limits,
    pub layout: SignalLayout,
    pub rank: usize,
}

impl<T: Transport> Issuer<'_, T> {
    /// Takes descriptors for as long as they are valid, fit one request and find room. It stops early
    /// where a run of repeats seems to begin, and then returns the last descriptor that it took.
    ///
    /// It is not inlined, so that its state stays in registers.
    #[inline(never)]
    pub fn drain_simple(
        &mut self,
        ring: &mut Consumer,
        validator: &Validator,
        lanes: &mut [Lane],
        budget: &mut i64,
    ) -> Option<[u64; 4]> {
        let mut previous_signature = 0;
        let mut repeats = 0;
        while *budget > 0
            && let Some(words) = ring.peek()
        {
            let ticket = ring.head();
            let descriptor = Descriptor::decode(words);
            // The arms are alike on purpose: each compiles to code that is specialised for its
            // opcode.
            let cost = match descriptor.opcode {
                _ if descriptor.flags & Receipt::FLAGS != 0 => None,
                opcode::PUT => self.issue_simple(ticket, &descriptor, validator, lanes),
                opcode::GET => self.issue_simple(ticket, &descriptor, validator, lanes),
                opcode::PUT_VALUE => self.issue_simple(ticket, &descriptor, validator, lanes),
                opcode::SIGNAL => self.issue_simple(ticket, &descriptor, validator, lanes),
                opcode::PACKETS => self.issue_simple(ticket, &descriptor, validator, lanes),
                _ => None,
            };
            *budget -= cost?;
            ring.advance();
            let signature = repeat_signature(words);
            let is_repeat = mem::replace(&mut previous_signature, signature) == signature;
            repeats = if is_repeat { repeats + 1 } else { 0 };
            // Looking ahead at every repeat would cost more than it saves.
            if repeats % SHORTEST_RUN == 1 && !T::TRACKS_TICKETS && run_is_waiting(ring, signature)
            {
                return Some(words);
            }
        }
        None
    }

    /// Checks a descriptor and issues all of it, and returns its cost. Returns `None`, having done
    /// nothing, if it needs the general path.
    #[inline(always)]
    fn issue_simple(
        &mut self,
        ticket: u64,
        descriptor: &Descriptor,
        validator: &Validator,
        lanes: &mut [Lane],
    ) -> Option<i64> {
        let operation = validator.check(ticket, descriptor).ok()?;
        let lane = lanes.get_mut(descriptor.peer as usize)?;
        if operation.len > self.max_message(&operation) || self.room(lane) == 0 {
            return None;
        }
        if operation.len > 0 {
            self.issue_data(lane, &operation, operation.len as u32);
        }
        if operation.amount != 0 {
            self.issue_signal(lane, &operation);
        }
        Some(1 + self.cost(&operation, operation.len))
    }

    /// Returns how many requests for data fit in a lane's queue, with a signal behind them.
    #[inline(always)]
    pub fn free_requests(&self, lane: &Lane) -> u32 {
        self.limits.queue_depth.saturating_sub(lane.outstanding() + REQUESTS_AFTER_DATA)
    }

    /// Like `free_requests`, but zero if the lane has a backlog or has failed. Otherwise it lists the
    /// lane.
    #[inline(always)]
    pub fn room(&mut self, lane: &mut Lane) -> u32 {
        let room = self.free_requests(lane);
        if room > 0 && (lane.is_open || self.channel.open(lane)) { room } else { 0 }
    }

    /// Issues operations that are `model` but for their offsets, and for which the lane has room.
    /// `ticket` is that of the first.
    ///
    /// Each gets a request for its data. Their signals become one addition behind all the data, which
    /// a receiver cannot tell from their arriving at once.
    #[inline(always)]
    pub fn issue_batch(
        &mut self,
        lane: &mut Lane,
        model: &Operation,
        ticket: u64,
        offsets: &[Offsets],
    ) {
        let Some(last) = offsets.last() else { return };
        let count = offsets.len() as u32;
        let operation = Operation {
            ticket,
            local: Place { offset: last.local, ..model.local },
            remote: Place { offset: last.remote, ..model.remote },
            amount: model.amount * u64::from(count),
            ..*model
        };
        if operation.len > 0 {
            let (first_id, work) = self.record_data(lane, &operation, operation.len as u32, count);
            self.transport.push_batch(lane.id, &Batch { first_id, work, offsets });
        }
        if operation.amount != 0 {
            self.issue_signal(lane, &operation);
        }
    }

    /// Issues as much of an operation as there is room and budget for, and leaves the rest in
    /// `operation`. Returns whether it issued all.
    pub fn issue(&mut self, lane: &mut Lane, operation: &mut Operation, budget: &mut i64) -> bool {
        while operation.len > 0 {
            if lane.outstanding() >= self.limits.queue_depth || *budget <= 0 {
                return false;
            }
            let len = operation.len.min(self.max_message(operation));
            self.issue_data(lane, operation, len as u32);
            *budget -= self.cost(operation, len);
            operation.len -= len;
            operation.remote.offset += len;
            operation.local.offset = operation.local.offset.wrapping_add(len);
        }
        if operation.opcode == opcode::QUIET {
            return self.issue_flush_read(lane, operation, false)
                && self.issue_flush_read(lane, operation, true);
        }
        operation.amount == 0 || self.issue_signal(lane, operation)
    }

    /// Returns what `len` bytes of an operation take from a turn's budget. A whole budget pays for
    /// the transport's largest message, clamped to between 16 KiB and 4 MiB. So a transport that
    /// copies during `push` gets short turns.
    #[inline(always)]
    pub fn cost(&self, operation: &Operation, len: u64) -> i64 {
        let turn_bytes = self.max_message(operation).clamp(16 << 10, 4 << 20);
        (len >> (turn_bytes.ilog2() - TURN_BUDGET.ilog2())) as i64
    }

    #[inline(always)]
    fn max_message(&self, operation: &Operation) -> u64 {
        let on_gpu = operation.local_on_gpu | operation.remote_on_gpu;
        let most = if on_gpu { self.limits.max_gpu_message } else { self.limits.max_host_message };
        u64::from(if operation.opcode == opcode::PACKETS { most & !7 } else { most })
    }

    /// Issues the operation's first `len` bytes as one request. The lane must have room.
    #[inline(always)]
    fn issue_data(&mut self, lane: &mut Lane, operation: &Operation, len: u32) {
        let (id, work) = self.record_data(lane, operation, len, 1);
        self.transport.push(lane.id, id, work);
    }

    /// Records `count` requests like the one for the operation's first `len` bytes. Returns the id of
    /// the first, and the work that the caller must push.
    #[inline(always)]
    fn record_data(
        &mut self,
        lane: &mut Lane,
        operation: &Operation,
        len: u32,
        count: u32,
    ) -> (RequestId, Work) {
        let &Operation { local, remote, is_packet, .. } = operation;
        if operation.opcode == opcode::GET {
            let lands_on_gpu = self.limits.flush_reads && operation.local_on_gpu;
            if lands_on_gpu {
                lane.gpu_gets += count;
                self.channel.flush_target = local;
            }
            let work = Work::Read { from: remote, to: local, len };
            return (self.record(lane, operation, work, lands_on_gpu, count), work);
        }
        if self.limits.flush_reads {
            lane.unread_writes[usize::from(operation.remote_on_gpu)] = Some(remote);
        }
        let work = match operation.opcode {
            opcode::PUT => Work::Write { from: local, to: remote, len },
            opcode::PACKETS => Work::Packets { from: local, to: remote, len },
            _ => Work::Value { value: local.offset, to: remote, len, is_packet },
        };
        (self.record(lane, operation, work, false, count), work)
    }

    /// Issues a flush read if the lane has written to that kind of the peer's memory since the last
    /// one. Returns false if the lane has no room for it.
    #[inline(always)]
    fn issue_flush_read(&mut self, lane: &mut Lane, operation: &Operation, on_gpu: bool) -> bool {
        let Some(from) = lane.unread_writes[usize::from(on_gpu)] else { return true };
        if lane.outstanding() >= self.limits.queue_depth {
            return false;
        }
        lane.unread_writes[usize::from(on_gpu)] = None;
        lane.signal_awaits_read = true;
        self.push(lane, operation, Work::FlushRead { from });
        true
    }

    /// Issues the operation's signal, behind any flush reads that it needs. Returns false if the
    /// lane has no room.
    #[inline(always)]
    fn issue_signal(&mut self, lane: &mut Lane, operation: &Operation) -> bool {
        let in_window = operation.opcode == opcode::ADD;
        if self.limits.flush_reads {
            let word_on_gpu = if in_window { operation.remote_on_gpu } else { lane.signals_on_gpu };
            // Host and GPU memory are different PCIe destinations, and writes to them keep no order. A
            // weak signal covers only its own data, and any other covers all the lane's writes.
            let covers_other_memory = !operation.weak || operation.remote_on_gpu != word_on_gpu;
            if covers_other_memory && !self.issue_flush_read(lane, operation, !word_on_gpu) {
                return false;
            }
            // A peer that keeps its signals in host memory may have a GPU that reorders writes.
            let gpu_may_reorder = word_on_gpu && !lane.signals_on_gpu;
            if gpu_may_reorder && !self.issue_flush_read(lane, operation, true) {
                return false;
            }
        }
        if lane.outstanding() >= self.limits.queue_depth {
            return false;
        }
        let offset =
            self.layout.byte_offset(operation.signal as usize, self.rank, self.channel.signal_word);
        let to = if in_window {
            operation.remote
        } else {
            Place { slot: SIGNAL_SLOT, offset: offset as u64 }
        };
        let after_reads = mem::take(&mut lane.signal_awaits_read);
        self.push(lane, operation, Work::Add { to, amount: operation.amount, after_reads });
        true
    }

    /// Records a request of `operation` that moves no data, and pushes it to the transport. The lane
    /// must have room.
    #[inline(always)]
    pub fn push(&mut self, lane: &mut Lane, operation: &Operation, work: Work) {
        let id = self.record(lane, operation, work, false, 1);
        self.transport.push(lane.id, id, work);
    }

    /// Adds `count` requests like `work` to the request table, and returns the id of the first.
    #[inline(always)]
    fn record(
        &mut self,
        lane: &mut Lane,
        operation: &Operation,
        work: Work,
        lands_on_gpu: bool,
        count: u32,
    ) -> RequestId {
        let (kind, bytes) = work.kind_and_bytes();
        let request = Request {
            ticket: operation.ticket,
            sequence: lane.tail,
            bytes,
            device: self.transport.device(lane.id),
            kind: kind as u8,
            lands_on_gpu,
            is_best_effort: operation.is_best_effort,
        };
        self.transport.note_ticket(operation.ticket);
        self.requests.append(lane, request, count)
    }
}

/// Whether the ring's next `SHORTEST_RUN` descriptors have arrived, and all have that signature.
fn run_is_waiting(ring: &Consumer, signature: u64) -> bool {
    (0..SHORTEST_RUN).all(|ahead| ring.peek_ahead(ahead).map(repeat_signature) == Some(signature))
}
