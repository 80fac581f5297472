//! Checks and applies the frames that arrive from one peer. Nothing in a frame is trusted.

use super::buffers::ReceiveBuffer;
use super::frame::{
    ACK_MAY_WAIT, ACK_NOT_NEEDED, CHUNK, CREDIT, FrameCount, HEADER, Header, REPORT_CONSUMED,
    Refusal, kind,
};
use super::link::{Link, Payload};
use super::send_queue::GpuStaging;
use super::streams::Streams;
use super::window::{Span, Windows};
use crate::error::ErrorStatus;
use crate::transport::host_stores;
use std::collections::VecDeque;
use std::io::IoSliceMut;

/// Host payloads of this length are read straight into their window. For a shorter one, a system call
/// of its own costs more than a second copy.
const DIRECT_PAYLOAD: u32 = 16 << 10;
/// How far a read goes past the current payload.
const READ_AHEAD: usize = 128 << 10;
/// The same among direct payloads. Whatever a read finds of the next is copied twice.
const READ_AHEAD_OF_DIRECT: usize = 512;

/// What is left to do for a frame once the GPU copies before it are done.
pub enum FrameEffect {
    /// Count an update as visible.
    Update { needs_ack: bool },
    /// Add to a word of host memory, and count that as a visible update.
    Add { slot: u32, word: Span, amount: u64, ack_may_wait: bool },
    /// Count one of this rank's reads as visible.
    Read,
}

/// A frame's effect that waits for the copy queue to reach `mark`.
pub struct Deferred {
    pub mark: u64,
    pub peer: usize,
    pub channel: usize,
    pub effect: FrameEffect,
}

impl FrameEffect {
    pub fn run(self, link: &mut Link, channel: usize) {
        let ack_may_wait = matches!(self, Self::Add { ack_may_wait: true, .. });
        let needs_ack = !matches!(self, Self::Update { needs_ack: false });
        match self {
            Self::Read => return link.lanes[channel].read_visible(),
            // SAFETY: `check` found an aligned word, which the span keeps.
            Self::Add { slot, word, amount, .. } => unsafe {
                host_stores::add(slot, word.address(), amount)
            },
            Self::Update { .. } => {}
        }
        let lane = &mut link.target_lanes[channel];
        lane.visible += 1;
        // After a refusal, no later update will be acknowledged in this one's place.
        link.owes_answers |= needs_ack || lane.refused.is_some();
        link.delayed_ack.note_update(ack_may_wait);
    }
}

/// The parts of an agent that it takes to read from one peer.
pub struct Receiver<'a> {
    pub rank: usize,
    pub peer: usize,
    pub link: &'a mut Link,
    pub windows: &'a Windows,
    pub gpu: &'a mut GpuStaging,
    /// In the order of their marks.
    pub deferred: &'a mut VecDeque<Deferred>,
    /// The mark of the last GPU copy out of the bytes that are being parsed.
    pub last_copy: Option<u64>,
}

impl Receiver<'_> {
    /// Makes one read of the stream, and applies what it brings. Returns whether there was
    /// anything.
    pub fn read(
        &mut self,
        streams: &mut impl Streams,
        receive_buffer: &mut ReceiveBuffer,
    ) -> Result<bool, ErrorStatus> {
        let kernel_offset = receive_buffer.kernel_offset();
        let Some(room) = receive_buffer.room(self.gpu.copies.reached()) else { return Ok(false) };
        // The GPU copies fastest, and never splits a packet, if both sides have the same alignment.
        let skew = match &self.link.payload {
            Some(Payload { to: Some(to), .. }) if to.on_gpu() => to.kernel_address() as usize % 16,
            _ => 0,
        };
        let room = &mut room[skew..];
        // The incomplete end of the last read goes in front of the new bytes.
        let (partial, kept) = self.link.partial;
        room[..kept].copy_from_slice(&partial[..kept]);
        // The read fills `direct`, which is the rest of a long host payload's window, and then up
        // to `wanted` bytes of the receive buffer.
        let expects_direct = self.link.expects_direct_payload;
        let read_ahead = if expects_direct { READ_AHEAD_OF_DIRECT } else { READ_AHEAD };
        let (direct, wanted): (&mut [u8], _) = match &self.link.payload {
            Some(Payload { to: Some(to), .. }) if expects_direct => {
                let address = to.address() as *mut u8;
                let len = to.len() as usize;
                // SAFETY: `start_payload` found it in live host memory, which is only copied into.
                (unsafe { std::slice::from_raw_parts_mut(address, len) }, read_ahead)
            }
            Some(payload) => (&mut [], payload.left as usize + read_ahead),
            None => (&mut [], read_ahead),
        };
        let direct_len = direct.len();
        let end = room.len().min(kept + wanted);
        let mut slices = [IoSliceMut::new(direct), IoSliceMut::new(&mut room[kept..end])];
        let slices = if direct_len > 0 { &mut slices[..] } else { &mut slices[1..] };
        let count = streams.read(self.peer, slices)?;
        if count == 0 {
            return Ok(false);
        } else if direct_len > 0 {
            self.advance_payload(count.min(direct_len) as u32);
        }
        let filled = kept + count.saturating_sub(direct_len);
        let outcome = self.parse(&mut room[..filled], kernel_offset);
        if let Some(mark) = self.last_copy.take() {
            receive_buffer.keep(skew + filled, mark);
        }
        outcome.map(|()| true).map_err(|what| {
            ErrorStatus::local(format!("rank {} broke the staging protocol: {what}", self.peer))
        })
    }

    /// Applies the headers and payloads in `bytes`, and keeps an incomplete end for the next read.
    /// `kernel_offset` turns an address in `bytes` into the one that kernels use.
    fn parse(&mut self, bytes: &mut [u8], kernel_offset: u64) -> Result<(), &'static str> {
        let mut at = 0;
        loop {
            if self.link.payload.is_some() {
                at += self.take_payload(bytes, at, kernel_offset);
            }
            match bytes.get(at..at + HEADER).filter(|_| self.link.payload.is_none()) {
                Some(header) => self.take_header(&bytemuck::pod_read_unaligned(header))?,
                None => break,
            }
            at += HEADER;
        }
        let rest = &bytes[at..];
        let (partial, kept) = &mut self.link.partial;
        partial[..rest.len()].copy_from_slice(rest);
        *kept = rest.len();
        Ok(())
    }

    /// Notes that the header's payload comes next, and where it goes.
    fn start_payload(&mut self, header: &Header, to: Option<Span>) {
        let &Header { kind, channel, len, reason, .. } = header;
        // Packets must be stored as whole words, which a read of a stream does not promise.
        self.link.expects_direct_payload = kind != kind::PACKETS
            && len >= DIRECT_PAYLOAD
            && to.as_ref().is_some_and(|to| !to.on_gpu());
        let needs_ack = reason & ACK_NOT_NEEDED == 0;
        let needs_report = reason & REPORT_CONSUMED != 0;
        self.link.payload = Some(Payload { kind, channel, left: len, to, needs_ack, needs_report });
    }

    /// Copies what `bytes[at..]` has of the current payload to its destination, and returns how
    /// much that was.
    fn take_payload(&mut self, bytes: &mut [u8], mut at: usize, kernel_offset: u64) -> usize {
        let Some(payload) = &self.link.payload else { return 0 };
        let packets = payload.kind == kind::PACKETS && payload.to.is_some();
        let available = (bytes.len() - at).min(payload.left as usize);
        // A packet is never split, so an incomplete one waits for the next read.
        let len = if packets { available & !7 } else { available };
        match &payload.to {
            Some(to) if len > 0 && to.on_gpu() => {
                // Align the source like the target. A payload that continues from an earlier read
                // is aligned already. Any other follows its own header, which has been parsed and
                // may be overwritten.
                let shift =
                    (bytes[at..].as_ptr() as u64).wrapping_sub(to.kernel_address()) as usize % 16;
                if shift != 0 {
                    bytes.copy_within(at..at + len, at - shift);
                    at -= shift;
                }
                let from = (bytes[at..].as_ptr() as u64).wrapping_add(kernel_offset);
                // SAFETY: the receive buffer keeps the source until the mark, and `in_use` the target.
                let mark = unsafe { self.gpu.copies.copy(to.kernel_address(), from, len as u64) };
                self.gpu.in_use.push_back((mark, to.clone()));
                self.last_copy = Some(mark);
                let channel = usize::from(payload.channel);
                match payload.kind {
                    kind::DATA => self.link.lanes[channel].busy_until = mark,
                    _ => self.link.target_lanes[channel].busy_until = mark,
                }
            }
            // SAFETY: the span is live host memory with `len` bytes left, in aligned words.
            Some(to) if packets => unsafe {
                host_stores::store_packets(to.address(), bytes[at..].as_ptr() as u64, len as u64)
            },
            // SAFETY: the span is live host memory with `len` bytes left.
            Some(to) if len > 0 => unsafe { bytes[at..].as_ptr().copy_to(to.address() as _, len) },
            _ => {}
        }
        self.advance_payload(len as u32);
        len
    }

    /// Counts `len` bytes of the current payload as received, and finishes its frame after the
    /// last.
    fn advance_payload(&mut self, len: u32) {
        let Some(payload) = &mut self.link.payload else { return };
        payload.left -= len;
        for to in payload.to.iter_mut() {
            to.skip(len);
        }
        if payload.left == 0 && payload.needs_report {
            self.link.consumed += 1;
            self.link.owes_answers = true;
        }
        match self.link.payload.take_if(|payload| payload.left == 0) {
            Some(Payload { kind: kind::DATA, channel, to: Some(_), .. }) => {
                self.finish(channel.into(), FrameEffect::Read)
            }
            Some(Payload { channel, to: Some(_), needs_ack, .. }) => {
                self.finish(channel.into(), FrameEffect::Update { needs_ack })
            }
            _ => {}
        }
    }

    /// Counts a frame as received, and applies its effect once the lane's GPU copies are done.
    fn finish(&mut self, channel: usize, effect: FrameEffect) {
        let busy_until = if matches!(effect, FrameEffect::Read) {
            self.link.lanes[channel].read_arrived();
            &mut self.link.lanes[channel].busy_until
        } else {
            self.link.target_lanes[channel].accepted.updates += 1;
            &mut self.link.target_lanes[channel].busy_until
        };
        if *busy_until <= self.gpu.copies.reached() {
            return effect.run(self.link, channel);
        }
        *busy_until = self.deferred.back().map_or(0, |last| last.mark).max(*busy_until);
        self.deferred.push_back(Deferred { mark: *busy_until, peer: self.peer, channel, effect });
    }

    /// Handles a header. An error says how the peer broke the protocol.
    fn take_header(&mut self, header: &Header) -> Result<(), &'static str> {
        let &Header { kind, channel, len, offset, operand, .. } = header;
        let lane = self.link.lanes.get_mut(usize::from(channel)).ok_or("an unknown channel")?;
        match kind {
            _ if len > CHUNK && kind != kind::VALUE => return Err("an overlong frame"),
            kind::WRITE..=kind::READ => return self.take_request(header),
            kind::DATA => {
                let to = lane.take_awaited(len);
                if to.is_none() && !lane.is_stopped() {
                    return Err("data that was not asked for");
                }
                self.start_payload(header, to);
            }
            kind::ACK if lane.acknowledge(operand) => {}
            kind::ACK => return Err("an acknowledgement of what was not sent"),
            kind::CONSUMED if self.link.send_queue.note_consumed(operand, &mut self.gpu.pool) => {}
            kind::CONSUMED => return Err("a report that was not asked for"),
            kind::REFUSAL => {
                let why =
                    format!("rank {} refused it: {}", self.peer, Refusal::explain(header.reason));
                lane.fail_after(
                    FrameCount { updates: operand, reads: offset },
                    ErrorStatus::local(why),
                );
            }
            _ => return Err("an unknown kind of frame"),
        }
        Ok(())
    }

    /// Handles the header of an update or a read.
    fn take_request(&mut self, header: &Header) -> Result<(), &'static str> {
        let &Header { kind, len, operand, .. } = header;
        let channel = usize::from(header.channel);
        let checked = self.check(header);
        let most_replies = CREDIT as usize * self.link.target_lanes.len();
        let lane = &mut self.link.target_lanes[channel];
        if lane.accepted.updates - lane.visible > CREDIT || self.link.replies.len() > most_replies {
            return Err("more requests than it has credit for");
        }
        // After a refusal nothing more is applied, or a signal would announce data that is missing.
        let span = match checked {
            _ if lane.refused.is_some() => None,
            Ok(span) => Some(span),
            Err(refusal) => {
                lane.refused = Some(refusal);
                None
            }
        };
        self.link.owes_answers |= lane.refused.is_some();
        if matches!(kind, kind::WRITE | kind::PACKETS) {
            self.start_payload(header, span);
            return Ok(());
        }
        let Some(span) = span else { return Ok(()) };
        match kind {
            kind::READ => {
                lane.accepted.reads += 1;
                self.link.replies.push_back((header.channel, span));
            }
            _ if span.on_gpu() => {
                // SAFETY: `check` found the range, and `in_use` keeps it.
                lane.busy_until = unsafe {
                    match kind {
                        kind::ADD => self.gpu.copies.add(span.kernel_address(), operand),
                        _ => self.gpu.copies.write(span.kernel_address(), operand, len as usize),
                    }
                };
                self.gpu.in_use.push_back((lane.busy_until, span));
                self.finish(channel, FrameEffect::Update { needs_ack: true });
            }
            kind::ADD => {
                let ack_may_wait = header.reason == ACK_MAY_WAIT;
                self.finish(
                    channel,
                    FrameEffect::Add {
                        slot: header.slot,
                        word: span,
                        amount: operand,
                        ack_may_wait,
                    },
                )
            }
            _ => {
                // SAFETY: `check` found at most 8 bytes, of live host memory.
                unsafe { host_stores::store_whole(span.address(), operand, len as usize) };
                self.finish(channel, FrameEffect::Update { needs_ack: true });
            }
        }
        Ok(())
    }

    /// Returns the range that a request names, if it is valid.
    fn check(&self, header: &Header) -> Result<Span, Refusal> {
        let window = self.windows.get(header.slot).ok_or(Refusal::NoWindow)?;
        if window.epochs.get(self.rank) != Some(&header.epoch) {
            return Err(Refusal::StaleWindow);
        }
        let (len, whole) = match header.kind {
            kind::VALUE if header.len > 8 => return Err(Refusal::TooLong),
            kind::VALUE => (header.len, 0),
            kind::ADD => (8, 0),
            _ => (header.len, header.operand),
        };
        let span = Span::within(&window.memory, header.offset, len)
            .filter(|_| window.memory.holds(header.offset, whole))
            .ok_or(Refusal::OutOfRange)?;
        let has_payload = !matches!(header.kind, kind::VALUE | kind::ADD);
        if has_payload && span.on_gpu() && !self.gpu.has_buffers {
            return Err(Refusal::NotStaged);
        }
        let in_words = matches!(header.kind, kind::ADD | kind::PACKETS);
        if in_words && !(span.address() | u64::from(len) | whole).is_multiple_of(8) {
            return Err(Refusal::Misaligned);
        }
        Ok(span)
    }
}
