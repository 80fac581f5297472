//! The sender's side of a lane: from requests to frames, and from answers to completions.

use super::frame::{ACK_MAY_WAIT, ACK_NOT_NEEDED, CHUNK, CREDIT, FrameCount, Header, kind};
use super::send_queue::{GpuStaging, SendQueue};
use super::window::{Span, Windows};
use crate::error::ErrorStatus;
use crate::transport::{Completion, LaneId, Place, RequestId, Work};
use std::collections::VecDeque;

/// At least one in this many updates asks for an acknowledgement, so that the lane keeps its credit.
const UPDATES_PER_ACK: u64 = CREDIT / 16;

/// The part of a request that has not been put into frames yet.
struct Unsent {
    header: Header,
    /// A write's source or a read's target.
    local: Option<Span>,
    after_reads: bool,
}

/// The sender's state for one channel's requests to one peer.
#[derive(Default)]
pub struct Lane {
    /// Each outstanding request, with the frames that must be done for it to be complete.
    requests: VecDeque<(RequestId, FrameCount)>,
    unsent: VecDeque<Unsent>,
    /// The destination of each unanswered read.
    awaited: VecDeque<Span>,
    /// The frames that the requests so far need.
    pushed: FrameCount,
    /// The frames that are in the send queue, or past it.
    sent: FrameCount,
    /// The bytes that have been written since the last update that asked for an acknowledgement.
    bytes_without_ack: u64,
    /// The updates that are visible at the peer, and the reads that are visible here.
    done: FrameCount,
    /// The reads whose data has all arrived, though it may still be on its way to the GPU.
    arrived: u64,
    /// The copy queue's mark at which the data that has arrived is visible.
    pub busy_until: u64,
    /// Set once the lane is bound to fail: the frames that can still succeed, and why no later one
    /// will.
    failure: Option<Box<(FrameCount, ErrorStatus)>>,
    stopped: bool,
    /// Whether the lane is in the agent's `waiting`.
    pub listed: bool,
}

impl Lane {
    pub fn outstanding(&self) -> usize {
        self.requests.len()
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn push(
        &mut self,
        lane: LaneId,
        id: RequestId,
        work: Work,
        windows: &Windows,
        allows_delayed_ack: bool,
    ) {
        match frame(lane, work, windows) {
            Ok(None) => {}
            Ok(Some(mut unsent)) => {
                if unsent.header.kind == kind::ADD && allows_delayed_ack {
                    unsent.header.reason = ACK_MAY_WAIT;
                }
                let frames = unsent.local.as_ref().map_or(1, |local| local.len().div_ceil(CHUNK));
                match unsent.header.kind {
                    kind::READ => self.pushed.reads += u64::from(frames),
                    _ => self.pushed.updates += u64::from(frames),
                }
                if frames > 0 && self.failure.is_none() {
                    self.unsent.push_back(unsent);
                }
            }
            Err(why) => {
                self.failure
                    .get_or_insert_with(|| Box::new((self.pushed, ErrorStatus::local(why))));
                self.pushed.updates += 1;
            }
        }
        self.requests.push_back((id, self.pushed));
    }

    /// Whether the next frame is a write that can share the acknowledgement of a later one.
    ///
    /// An acknowledgement costs each side a system call. Nothing waits for one in mid-request, and a
    /// short request may wait for others that fit into one frame's worth of bytes with it.
    fn next_can_share_ack(&self) -> bool {
        let write_len = |position: usize| {
            let unsent =
                self.unsent.get(position).filter(|next| next.header.kind == kind::WRITE)?;
            unsent.local.as_ref().map(|local| u64::from(local.len()))
        };
        let Some(len) = write_len(0) else { return false };
        let chunk = u64::from(CHUNK);
        let fits = |next_len| self.bytes_without_ack + len + next_len <= chunk;
        (len > chunk || write_len(1).is_some_and(fits))
            && !(self.sent.updates + 1).is_multiple_of(UPDATES_PER_ACK)
    }

    /// Puts the next frame into the send queue. Returns false if there is none, or it has to wait.
    pub fn emit(&mut self, send_queue: &mut SendQueue, gpu: &mut GpuStaging) -> bool {
        let shares_ack = self.next_can_share_ack();
        let Some(Unsent { header, local, after_reads }) = self.unsent.front_mut() else {
            return false;
        };
        let sent = &mut self.sent;
        let done = self.done;
        let is_read = header.kind == kind::READ;
        let unanswered =
            if is_read { sent.reads - done.reads } else { sent.updates - done.updates };
        if unanswered >= CREDIT || (*after_reads && done.reads < sent.reads) {
            return false;
        }
        if let Some(local) = local {
            let chunk = local.first(CHUNK);
            header.len = chunk.len();
            header.operand = local.len().into();
            header.reason = if shares_ack { ACK_NOT_NEEDED } else { 0 };
            if is_read {
                send_queue.put(header);
                self.awaited.push_back(chunk);
            } else if !send_queue.put_with(header, chunk, gpu) {
                return false;
            }
            local.skip(header.len);
            header.offset = header.offset.wrapping_add(header.len.into());
        } else {
            send_queue.put(header);
        }
        if is_read {
            sent.reads += 1;
        } else {
            sent.updates += 1;
            self.bytes_without_ack =
                if shares_ack { self.bytes_without_ack + u64::from(header.len) } else { 0 };
        }
        if local.as_ref().is_none_or(|local| local.len() == 0) {
            self.unsent.pop_front();
        }
        true
    }

    /// Handles an `ACK` of the first `updates`. Returns false if that number is impossible.
    pub fn acknowledge(&mut self, updates: u64) -> bool {
        let possible = (self.done.updates..=self.sent.updates).contains(&updates);
        if possible {
            self.done.updates = updates;
        }
        possible
    }

    /// Returns the destination of the oldest unanswered read, if that read was for `len` bytes.
    pub fn take_awaited(&mut self, len: u32) -> Option<Span> {
        self.awaited.pop_front().filter(|span| span.len() == len)
    }

    pub fn read_arrived(&mut self) {
        self.arrived += 1;
    }

    pub fn read_visible(&mut self) {
        self.done.reads += 1;
    }

    /// Fails the first request that needs more than `good` frames, once those before it are done.
    #[cold]
    pub fn fail_after(&mut self, good: FrameCount, why: ErrorStatus) {
        self.unsent.clear();
        if self.failure.as_ref().is_none_or(|earlier| !good.covers(earlier.0)) {
            self.failure = Some(Box::new((good, why)));
        }
    }

    /// Fails whatever has not been answered, because the stream has ended.
    #[cold]
    pub fn cut_off(&mut self, why: ErrorStatus) {
        self.awaited.clear();
        self.fail_after(FrameCount { updates: self.done.updates, reads: self.arrived }, why);
    }

    /// Like `cut_off`, and also fails the reads whose data was on its way to the GPU.
    #[cold]
    pub fn lose_copies(&mut self, why: ErrorStatus) {
        self.arrived = self.done.reads;
        self.cut_off(why);
    }

    pub fn stop(&mut self) {
        self.stopped = true;
        self.requests.clear();
        self.unsent.clear();
        self.awaited.clear();
    }

    /// Appends a completion for the last request that is done, and one for the first that has
    /// failed.
    pub fn report(&mut self, completions: &mut Vec<Completion>) {
        let mut last = None;
        while let Some(&(id, _)) = self.requests.front().filter(|next| self.done.covers(next.1)) {
            self.requests.pop_front();
            last = Some(id);
        }
        if let Some(id) = last {
            completions.push(Completion::success(id));
        }
        if let Some(&(id, needed)) = self.requests.front()
            && let Some((good, why)) = self.failure.as_deref()
            && !good.covers(needed)
        {
            completions.push(Completion::failure(id, why.status.clone(), why.vendor_error));
            self.stop();
        }
    }
}

/// Builds a request's first frame. A flush read needs none, since a completion here already means
/// that the data is visible.
fn frame(lane: LaneId, work: Work, windows: &Windows) -> Result<Option<Unsent>, &'static str> {
    let span = |place: Place, len| {
        windows.span(place, len).map(Some).ok_or("the local range is outside its window")
    };
    let (kind, remote, len, operand, local) = match work {
        Work::Write { from, to, len } => (kind::WRITE, to, len, 0, span(from, len)?),
        Work::Packets { from, to, len } => (kind::PACKETS, to, len, 0, span(from, len)?),
        Work::Read { from, to, len } => (kind::READ, from, len, 0, span(to, len)?),
        Work::Value { value, to, len, .. } => (kind::VALUE, to, len, value, None),
        Work::Add { to, amount, .. } => (kind::ADD, to, 8, amount, None),
        Work::FlushRead { .. } => return Ok(None),
    };
    let Place { slot, offset } = remote;
    let epoch = windows.get(slot).and_then(|window| window.epochs.get(lane.peer as usize));
    let epoch = *epoch.ok_or("its window is not registered")?;
    let channel = lane.channel as u16;
    let header = Header { kind, reason: 0, channel, slot, epoch, len, offset, operand };
    Ok(Some(Unsent {
        header,
        local,
        after_reads: matches!(work, Work::Add { after_reads: true, .. }),
    }))
}
