//! All that an agent keeps for one peer, and the order in which that is sent.

use super::delayed_ack::DelayedAck;
use super::frame::{FrameCount, HEADER, Header, Refusal, kind};
use super::lane::Lane;
use super::send_queue::{GpuStaging, SendQueue};
use super::streams::StreamError;
use super::window::Span;
use std::collections::VecDeque;

/// The target's side of one of the peer's lanes.
#[derive(Default)]
pub struct TargetLane {
    /// The frames that have been taken in whole.
    pub accepted: FrameCount,
    /// The updates that are visible, and those that the peer has been told of.
    pub visible: u64,
    acknowledged: u64,
    /// The mark after which the accepted updates are visible.
    pub busy_until: u64,
    pub refused: Option<Refusal>,
    told_refusal: bool,
}

/// The rest of a frame whose header has arrived.
pub struct Payload {
    pub kind: u8,
    pub channel: u16,
    pub left: u32,
    /// Where the rest goes, unless it is to be dropped.
    pub to: Option<Span>,
}

#[derive(Default)]
pub struct Link {
    /// Both by channel.
    pub lanes: Vec<Lane>,
    pub target_lanes: Vec<TargetLane>,
    /// The peer's reads that are not answered yet, with their channels.
    pub replies: VecDeque<(u16, Span)>,
    pub send_queue: SendQueue,
    pub payload: Option<Payload>,
    /// The start of a header or a packet whose end has not arrived.
    pub partial: ([u8; HEADER], usize),
    /// Whether some lane may be owed an acknowledgement or a refusal.
    pub owes_answers: bool,
    pub delayed_ack: DelayedAck,
    pub closed: bool,
    /// Whether the agent lists it as having something to send.
    pub listed: bool,
    /// The channel that sends next. One past the last stands for the replies.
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

    /// Fills the outbox: answers first, then a frame from each lane and a reply, in turns.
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

    fn answer(&mut self) {
        self.owes_answers = false;
        for (channel, target_lanes) in self.target_lanes.iter_mut().enumerate() {
            let header = Header { channel: channel as u16, ..Header::default() };
            if target_lanes.visible > target_lanes.acknowledged {
                target_lanes.acknowledged = target_lanes.visible;
                self.send_queue.put(&Header {
                    kind: kind::ACK,
                    operand: target_lanes.visible,
                    ..header
                });
            }
            if let Some(refusal) = target_lanes.refused
                && !std::mem::replace(&mut target_lanes.told_refusal, true)
            {
                let reason = refusal as u8;
                let FrameCount { updates: operand, reads: offset } = target_lanes.accepted;
                self.send_queue.put(&Header {
                    kind: kind::REFUSAL,
                    reason,
                    operand,
                    offset,
                    ..header
                });
            }
        }
    }

    fn reply(&mut self, gpu: &mut GpuStaging) -> bool {
        let Some((channel, data)) = self.replies.front().cloned() else { return false };
        let header = Header { kind: kind::DATA, channel, len: data.len(), ..Header::default() };
        self.send_queue.put_with(&header, data, gpu) && self.replies.pop_front().is_some()
    }

    /// From now on the lane leaves this rank's memory alone.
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
    pub fn close(&mut self, why: &StreamError, gpu: &mut GpuStaging) {
        (self.closed, self.payload) = (true, None);
        self.replies.clear();
        self.send_queue.clear(gpu);
        for lane in &mut self.lanes {
            lane.cut_off(why.clone());
        }
    }
}
