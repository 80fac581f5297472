//! Turns operations into requests for the transport: it splits long transfers, and adds the flush
//! reads that keep a signal behind its data.
//!
//! Descriptors take one of three paths, fastest first:
//!
//! - `drain_repeats` takes a run of descriptors that differ only in their peers and offsets.
//! - `drain_simple` takes any descriptor whose data fits one request and finds room.
//! - `issue` takes the rest, for `Turn::admit` and for the backlogs.
//!
//! All three end in `issue_data` and `issue_signal`, which call [`Transport::push`].

use super::lane::{Channel, Lane};
use super::receipt::Receipt;
use super::repeat::{RepeatTemplate, repeat_signature, shared_bits};
use super::requests::{Request, RequestTable};
use super::validate::{Operation, Validator};
use crate::transport::{Limits, Place, SIGNAL_SLOT, Transport, Work};
use gin_device::abi::{Descriptor, SignalLayout, opcode};
use gin_device::ring::Consumer;
use std::mem;

/// The work that a channel may do in one turn. An operation costs one unit, and more for its bytes,
/// so that bulk data on one context delays the others by little.
pub const TURN_BUDGET: i64 = 256;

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
    /// Takes descriptors for as long as they are valid, fit one request and find room. Returns what
    /// is left of the budget. It is not inlined, so that its state stays in registers.
    #[inline(never)]
    pub fn drain_simple(
        &mut self,
        ring: &mut Consumer,
        validator: &Validator,
        lanes: &mut [Lane],
        mut budget: i64,
    ) -> i64 {
        let mut previous_signature = 0;
        while budget > 0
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
            let Some(cost) = cost else { break };
            budget -= cost;
            ring.advance();
            let signature = repeat_signature(words);
            if mem::replace(&mut previous_signature, signature) == signature {
                let drain_repeats = match descriptor.opcode {
                    opcode::PUT => Self::drain_repeats::<{ opcode::PUT }>,
                    opcode::GET => Self::drain_repeats::<{ opcode::GET }>,
                    opcode::PUT_VALUE => Self::drain_repeats::<{ opcode::PUT_VALUE }>,
                    _ => continue,
                };
                budget -= drain_repeats(self, ring, words, validator, lanes, budget);
            }
        }
        budget
    }

    /// Takes the repeats of a descriptor that `issue_simple` has just taken, and returns their
    /// cost. This is the hot loop.
    #[inline(never)]
    fn drain_repeats<const OPCODE: u8>(
        &mut self,
        ring: &mut Consumer,
        words: [u64; 4],
        validator: &Validator,
        lanes: &mut [Lane],
        budget: i64,
    ) -> i64 {
        let descriptor = Descriptor { opcode: OPCODE, ..Descriptor::decode(words) };
        let Some(template) = RepeatTemplate::new(validator, &descriptor) else { return 0 };
        // The last lane is the flush lane, which no descriptor may name.
        let Some((_, peers)) = lanes.split_last_mut() else { return 0 };
        let cost = 1 + self.cost(&template.operation, template.operation.len);
        let most = (budget.max(0) as u32 / cost as u32) as usize;
        let taken = ring.take_like(words, shared_bits(), most, |ticket, words| {
            let repeat = Descriptor::decode(words);
            match (template.check(ticket, &repeat), peers.get_mut(repeat.peer as usize)) {
                (Some(operation), Some(lane)) => self.issue_whole(lane, &operation),
                _ => false,
            }
        });
        cost * taken as i64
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
        (operation.len <= self.max_message(&operation) && self.issue_whole(lane, &operation))
            .then(|| 1 + self.cost(&operation, operation.len))
    }

    /// Issues an operation whose data fits one request, or returns false and does nothing.
    #[inline(always)]
    fn issue_whole(&mut self, lane: &mut Lane, operation: &Operation) -> bool {
        // An operation needs up to three requests: the data, a flush read and a signal.
        let has_room = lane.outstanding() + 3 <= self.limits.queue_depth;
        if !has_room || (!lane.is_open && !self.channel.open(lane)) {
            return false;
        }
        if operation.len > 0 {
            self.issue_data(lane, operation, operation.len as u32);
        }
        if operation.amount != 0 {
            self.issue_signal(lane, operation);
        }
        true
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
    fn cost(&self, operation: &Operation, len: u64) -> i64 {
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
        let &Operation { local, remote, .. } = operation;
        if operation.opcode == opcode::GET {
            let lands_on_gpu = self.limits.flush_reads && operation.local_on_gpu;
            if lands_on_gpu {
                lane.gpu_gets += 1;
                self.channel.flush_target = local;
            }
            return self.push(
                lane,
                operation,
                Work::Read { from: remote, to: local, len },
                lands_on_gpu,
            );
        }
        if self.limits.flush_reads {
            lane.unread_writes[usize::from(operation.remote_on_gpu)] = Some(remote);
        }
        let work = match operation.opcode {
            opcode::PUT => Work::Write { from: local, to: remote, len },
            opcode::PACKETS => Work::Packets { from: local, to: remote, len },
            _ => {
                Work::Value { value: local.offset, to: remote, len, is_packet: operation.is_packet }
            }
        };
        self.push(lane, operation, work, false);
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
        self.push(lane, operation, Work::FlushRead { from }, false);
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
        self.push(lane, operation, Work::Add { to, amount: operation.amount, after_reads }, false);
        true
    }

    /// Records a request of `operation` in the request table, and pushes it to the transport. The
    /// lane must have room.
    #[inline(always)]
    pub fn push(&mut self, lane: &mut Lane, operation: &Operation, work: Work, lands_on_gpu: bool) {
        let (kind, bytes) = work.kind_and_bytes();
        let id = lane.id;
        let device = self.transport.device(lane.id);
        let ticket = operation.ticket;
        let request = Request {
            ticket,
            bytes,
            device,
            kind: kind as u8,
            lands_on_gpu: lands_on_gpu.into(),
            is_best_effort: operation.is_best_effort.into(),
        };
        self.transport.note_ticket(ticket);
        self.transport.push(id, self.requests.append(lane, request), work);
    }
}
