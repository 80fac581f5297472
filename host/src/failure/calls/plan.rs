//! What the host knows of one plan's calls: those that it has queued, and the one that is stalled.

use super::label::{self, Text};
use super::mismatch::{Call, PlanId};
use crate::memory::Storage;
use gin_device::collective::{CallLabel, TEXT_WORDS, record};
use std::collections::VecDeque;
use std::sync::Arc;

/// More launches than a stream keeps outstanding.
const RECENT_LAUNCHES: usize = 1024;

/// Where a launch was queued.
#[derive(Clone, Copy)]
pub struct Position {
    pub stream: u64,
    /// How many launches the communicator's plans queued before it.
    pub order: u64,
}

/// What the host is doing about a stream.
#[derive(Clone, Copy)]
pub struct Host {
    /// A thread is inside the stream's `synchronize`.
    pub waits: bool,
    pub has_one_stream: bool,
}

/// One queued launch of a plan's call.
struct Launch {
    number: u32,
    part: u16,
    position: Position,
    text: Text,
}

/// The contents of a stall record.
pub struct StalledLaunch {
    pub call: Call,
    pub awaited: Vec<(usize, u32)>,
    /// Unknown if the plan has been captured.
    pub position: Option<Position>,
}

/// One plan's entry in the log.
pub struct PlanLog {
    pub id: PlanId,
    rank: usize,
    /// The stall record, which the plan and its launches hold too.
    record: Arc<Storage>,
    /// The number of the next call.
    next_number: u32,
    /// Oldest first.
    recent: VecDeque<Launch>,
    /// The host does not see a graph's replays, and so cannot number such a plan's calls.
    is_captured: bool,
}

impl PlanLog {
    pub fn new(id: PlanId, rank: usize, record: Arc<Storage>) -> Self {
        Self { id, rank, record, next_number: 0, recent: VecDeque::new(), is_captured: false }
    }

    /// Whether the plan, a launch or a graph still has the record.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.record) > 1
    }

    pub fn note_capture(&mut self) {
        self.is_captured = true;
        self.recent = VecDeque::new();
    }

    pub fn note_launch(&mut self, label: &CallLabel, position: Position) {
        if self.is_captured {
            return;
        }
        if label.part == 0 {
            self.next_number = self.next_number.wrapping_add(1);
        }
        if self.recent.len() == RECENT_LAUNCHES {
            self.recent.pop_front();
        }
        let number = self.next_number.wrapping_sub(1);
        self.recent.push_back(Launch { number, part: label.part, position, text: label.text });
    }

    /// This rank's call `number`, if it was queued lately.
    pub fn queued_call(&self, number: u32) -> Option<Call> {
        let launch = self.recent.iter().rfind(|launch| launch.number == number)?;
        Some(self.call(number, &launch.text))
    }

    fn call(&self, number: u32, text: &Text) -> Call {
        Call { rank: self.rank, plan: self.id, number, description: label::decode(text) }
    }

    /// The first call that cannot begin before the launch at `stalled` has ended.
    ///
    /// A call that is yet to be made could go to any stream, so it counts only while the host waits
    /// for the stalled one. The waiting thread is taken for the plan's caller if the plan's last call
    /// went to that stream, or if there is no other.
    pub fn first_call_behind(&self, stalled: Position, host: Host) -> Option<u32> {
        if self.is_captured {
            return None;
        }
        for Launch { number, part, position, .. } in &self.recent {
            if *part == 0 && position.stream == stalled.stream && position.order > stalled.order {
                return Some(*number);
            }
        }
        let follows = match self.recent.back() {
            Some(last) => last.position.stream == stalled.stream,
            None => host.has_one_stream,
        };
        (host.waits && follows).then_some(self.next_number)
    }

    /// The launch that is stalled now, if one is.
    pub fn stalled_launch(&self) -> Option<StalledLaunch> {
        let memory = &self.record.allocation;
        let mut first_word = [0; 8];
        memory.read_host(8 * record::LAUNCH as u64, &mut first_word);
        if first_word == [0; 8] {
            return None;
        }
        let mut words = vec![0u64; memory.bytes() as usize / 8];
        memory.read_host(0, bytemuck::cast_slice_mut(&mut words));
        let launch = words[record::LAUNCH];
        let text: Text = *words[record::TEXT..].first_chunk::<TEXT_WORDS>()?;
        if words[record::CHECKSUM] != launch ^ label::hash(&text) {
            return None; // The kernel is still writing it.
        }
        let number = (launch >> 32) as u32;
        let mut awaited = Vec::new();
        for (index, &word) in words[record::AWAITED..].iter().enumerate() {
            if word == launch {
                awaited.push((index / 2, number.wrapping_sub(index as u32 % 2)));
            }
        }
        if awaited.is_empty() {
            return None;
        }
        let is_it = |it: &&Launch| gin_device::collective::launch_id(it.number, it.part) == launch;
        let position = self.recent.iter().rfind(is_it).map(|it| it.position);
        Some(StalledLaunch { call: self.call(number, &text), awaited, position })
    }
}
