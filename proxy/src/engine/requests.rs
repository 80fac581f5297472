//! The table of outstanding requests. Errors are reported from this record, because most fields of
//! a failed completion are undefined.

use super::lane::Lane;
use crate::error::RequestKind;
use crate::transport::RequestId;
use bytemuck::Zeroable;

/// The engine's record of one outstanding request, or of all the requests of a batch. Its peer is
/// that of its lane.
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Request {
    /// The ticket of the descriptor that this request is part of. A batch has the ticket of its first
    /// descriptor, so none of its descriptors counts as complete before the rest.
    pub ticket: u64,
    /// The sequence number of the first request that this records.
    pub sequence: u32,
    /// The length of one request.
    pub bytes: u32,
    pub device: u8,
    /// An index into `RequestKind::ALL`.
    pub kind: u8,
    /// Whether it is a get into GPU memory.
    pub lands_on_gpu: bool,
    /// Whether it is no error to lose this request when its peer fails.
    pub is_best_effort: bool,
}

impl Request {
    pub fn kind(&self) -> RequestKind {
        RequestKind::ALL[usize::from(self.kind)]
    }
}

impl RequestId {
    #[inline(always)]
    pub(super) fn new(lane: u32, sequence: u32) -> Self {
        Self(u64::from(sequence) << 32 | u64::from(lane))
    }

    #[inline(always)]
    pub(super) fn lane_and_sequence(self) -> (usize, u32) {
        (self.0 as u32 as usize, (self.0 >> 32) as u32)
    }
}

/// The records of all lanes' outstanding requests, with a column for each lane.
///
/// A lane uses its column as a circular buffer, since its requests complete in order. A lane that
/// was idle starts again at the first row, so many lanes with few requests each share a few rows,
/// which stay in the cache.
pub struct RequestTable {
    requests: Vec<Request>,
    columns: usize,
    row_mask: usize,
}

impl RequestTable {
    /// The memory is zeroed lazily, so the pages of unused rows are never touched.
    pub fn new(lanes: usize, depth: u32) -> Self {
        let rows = depth.next_power_of_two() as usize;
        let requests = bytemuck::zeroed_vec(lanes * rows);
        Self { requests, columns: lanes, row_mask: rows - 1 }
    }

    #[inline(always)]
    fn slot(&self, lane: &Lane, record: u64) -> usize {
        (record as usize & self.row_mask) * self.columns + lane.index as usize
    }

    /// Makes one record of the lane's next `count` requests, and returns the id of the first.
    #[inline(always)]
    pub fn append(&mut self, lane: &mut Lane, request: Request, count: u32) -> RequestId {
        let slot = self.slot(lane, lane.records);
        lane.records += 1;
        lane.tail = lane.tail.wrapping_add(count);
        lane.bytes += u64::from(request.bytes) * u64::from(count);
        self.requests[slot] = request;
        RequestId::new(lane.index, request.sequence)
    }

    /// Returns the record of one of the lane's latest requests.
    #[inline]
    pub fn get(&self, lane: &Lane, sequence: u32) -> &Request {
        // Both count back from the lane's next request, so the latest has an age of 1.
        let age = |sequence: u32| u64::from(lane.tail.wrapping_sub(sequence));
        let record = |age: u64| &self.requests[self.slot(lane, lane.records - age)];
        let wanted = age(sequence);
        // A record has at least one request, so the one that is wanted is no older than this. It is
        // this one unless there are batches.
        let mut oldest = wanted.min(lane.records);
        if record(oldest).sequence == sequence {
            return record(oldest);
        }
        // Search for the newest record that starts at or before the request.
        let mut newest = 1;
        while newest < oldest {
            let middle = newest.midpoint(oldest);
            if age(record(middle).sequence) >= wanted {
                oldest = middle;
            } else {
                newest = middle + 1;
            }
        }
        record(oldest)
    }

    /// Returns the lane's oldest ticket that is not complete, if it has any work.
    #[inline]
    pub fn oldest_incomplete_ticket(&self, lane: &Lane) -> Option<u64> {
        if let Some(get) = lane.flushing.or(lane.unflushed) {
            Some(get)
        } else if lane.outstanding() > 0 {
            Some(self.get(lane, lane.head).ticket)
        } else {
            lane.backlog.front().map(|operation| operation.ticket)
        }
    }
}
