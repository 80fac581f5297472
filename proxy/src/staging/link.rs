//! An agent's state for one peer, and the order in which its output is sent.

use super::delayed_ack::DelayedAck;
use super::frame::{FrameCount, HEADER, Header, Refusal, kind};
use super::lane::Lane;
use super::send_queue::{GpuStaging, SendQueue};
use super::window::Span;
use crate::error::ErrorStatus;
use std::collections::VecDeque;

/// The target's side of one of the peer's lanes.
#[derive(Default)]
pub struct TargetLane {
    /// The frames that have been received whole.
    pub accepted: FrameCount,
    /// The updates that are visible.
    pub visible: u64,
    /// The updates that the peer has been told are visible.
    acknowledged: u64,
    /// The copy queue's mark at which the accepted updates are visible.
    pub busy_until: u64,
    pub refused: Option<Refusal>,
    told_refusal: bool,
}

/// The remaining payload of a frame whose header has arrived.
pub struct Payload {
    pub kind: u8,
    pub channel: u16,
    pub left: u32,
    /// Its destination. `None` if it is to be dropped.
    pub to: Option<Span>,
    /// Whether the sender has asked for an acknowledgement.
    pub needs_ack: bool,
    /// Whether it has asked for a `CONSUMED`.
    pub needs_report: bool,
}

/// Both directions of an agent's traffic with one peer.
#[derive(Default)]
pub struct Link {
    /// This rank's lanes to the peer, by channel.
    pub lanes: Vec<Lane>,
    /// The peer's lanes to this rank, by channel.
    pub target_lanes: Vec<TargetLane>,
    /// The peer's reads that are not answered yet, with their channels.
    pub replies: VecDeque<(u16, Span)>,
    pub send_queue: SendQueue,
    pub payload: Option<Payload>,
    /// The start of a header or a packet whose end has not arrived, and how many bytes of it there
    /// are.
    pub partial: ([u8; HEADER], usize),
    /// Whether the latest payload was read straight into its window, as the next probably will be.
    pub expects_direct_payload: bool,
    /// The frames with `REPORT_CONSUMED` that have been read, and how many of them the peer knows of.
    pub consumed: u64,
    reported: u64,
    /// Whether the peer may be owed an acknowledgement, a refusal or a `CONSUMED`.
    pub owes_answers: bool,
    pub delayed_ack: DelayedAck,
    pub closed: bool,
    /// Whether the link is in the agent's `sending`.
    pub listed: bool,
    /// The channel that sends next. One past the last channel stands for the replies.
    turn: usize,
}

impl Link {
    pub fn new(channels: usize) -> Self {
        Self {
            lanes: (0..channels).map(|_| Lane::default()).collect(),
            target_lanes: (0..channels).map(|_| TargetLane::default()).collect(),
            ..Self::default()
        }
    }

    pub fn has_output(&self) -> bool {
        !self.closed
            && (self.owes_answers
                || !self.send_queue.is_empty()
                || !self.replies.is_empty()
                || self.lanes.iter().any(Lane::has_unsent))
    }

    /// Fills the send queue: acknowledgements and refusals first, and then frames from the lanes
    /// and the replies, in round-robin order.
    pub fn fill(&mut self, gpu: &mut GpuStaging) {
        if self.closed {
            return;
        }
        if self.lanes.iter().any(Lane::has_unsent) {
            self.delayed_ack.note_request();
        }
        let has_nothing_to_send = self.send_queue.is_empty()
            && self.replies.is_empty()
            && !self.lanes.iter().any(Lane::has_unsent);
        if self.owes_answers
            && self.send_queue.has_room_for_answers()
            && !(has_nothing_to_send && self.delayed_ack.holds_back())
        {
            self.answer();
        }
        let turns = self.lanes.len() + 1;
        let mut passed = 0;
        while passed < turns && self.send_queue.has_room() {
            let emitted = match self.lanes.get_mut(self.turn) {
                Some(lane) => lane.emit(&mut self.send_queue, gpu),
                None => self.reply(gpu),
            };
            passed = if emitted { 0 } else { passed + 1 };
            self.turn = if self.turn + 1 == turns { 0 } else { self.turn + 1 };
        }
    }

    /// Queues the answers that the peer is owed.
    fn answer(&mut self) {
        self.owes_answers = false;
        if self.consumed > self.reported {
            self.reported = self.consumed;
            let operand = self.consumed;
            self.send_queue.put(&Header { kind: kind::CONSUMED, operand, ..Header::default() });
        }
        for (channel, lane) in self.target_lanes.iter_mut().enumerate() {
            let header = Header { channel: channel as u16, ..Header::default() };
            if lane.visible > lane.acknowledged {
                lane.acknowledged = lane.visible;
                self.send_queue.put(&Header { kind: kind::ACK, operand: lane.visible, ..header });
            }
            if let Some(refusal) = lane.refused
                && !lane.told_refusal
            {
                lane.told_refusal = true;
                self.send_queue.put(&Header {
                    kind: kind::REFUSAL,
                    reason: refusal as u8,
                    operand: lane.accepted.updates,
                    offset: lane.accepted.reads,
                    ..header
                });
            }
        }
    }

    /// Queues the data for the peer's oldest read. Returns false if there is none, or it has to
    /// wait.
    fn reply(&mut self, gpu: &mut GpuStaging) -> bool {
        let Some((channel, data)) = self.replies.front().cloned() else { return false };
        let header = Header { kind: kind::DATA, channel, len: data.len(), ..Header::default() };
        self.send_queue.put_with(&header, data, gpu) && self.replies.pop_front().is_some()
    }

    /// Stops one of this rank's lanes, so that it touches this rank's memory no more.
    #[cold]
    pub fn stop(&mut self, channel: u16) {
        self.lanes[usize::from(channel)].stop();
        self.send_queue.detach(channel);
        if let Some(payload) = &mut self.payload
            && (payload.kind, payload.channel) == (kind::DATA, channel)
        {
            payload.to = None;
        }
    }

    #[cold]
    pub fn close(&mut self, why: &ErrorStatus, gpu: &mut GpuStaging) {
        self.closed = true;
        self.payload = None;
        self.replies.clear();
        self.send_queue.clear(gpu);
        for lane in &mut self.lanes {
            lane.cut_off(why.clone());
        }
    }
}
