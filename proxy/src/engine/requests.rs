//! The table of outstanding requests. Errors are reported from this record, because most fields of
//! a failed completion are undefined.

use super::lane::Lane;
use crate::error::RequestKind;
use crate::transport::RequestId;
use bytemuck::{Pod, Zeroable};

/// The engine's record of one outstanding request. Its peer is that of its lane.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    /// The ticket of the descriptor that this request is part of.
    pub ticket: u64,
    pub bytes: u32,
    pub device: u8,
    /// An index into `RequestKind::ALL`.
    pub kind: u8,
    /// Non-zero for a get into GPU memory.
    pub lands_on_gpu: u8,
    /// Non-zero if it is no error to lose this request when its peer fails.
    pub is_best_effort: u8,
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

/// The outstanding requests of all lanes, with a column for each lane.
///
/// A lane uses its column as a circular buffer, since its requests complete in order. A lane that
/// was idle starts again at the first row, so many lanes with few requests each share a few rows,
/// which stay in the cache.
pub struct RequestTable {
    requests: Vec<Request>,
    columns: usize,
    row_mask: u32,
}

impl RequestTable {
    /// The memory is zeroed lazily, so the pages of unused rows are never touched.
    pub fn new(lanes: usize, depth: u32) -> Self {
        let rows = depth.next_power_of_two();
        let requests = bytemuck::zeroed_vec(lanes * rows as usize);
        Self { requests, columns: lanes, row_mask: rows - 1 }
    }

    #[inline(always)]
    fn slot(&self, lane: &Lane, sequence: u32) -> usize {
        let row = sequence.wrapping_sub(lane.first_row) & self.row_mask;
        row as usize * self.columns + lane.index as usize
    }

    /// Records the lane's next request, and returns its id.
    #[inline(always)]
    pub fn append(&mut self, lane: &mut Lane, request: Request) -> RequestId {
        let slot = self.slot(lane, lane.tail);
        let id = RequestId::new(lane.index, lane.tail);
        lane.tail = lane.tail.wrapping_add(1);
        lane.bytes += u64::from(request.bytes);
        self.requests[slot] = request;
        id
    }

    #[inline]
    pub fn get(&self, lane: &Lane, sequence: u32) -> &Request {
        &self.requests[self.slot(lane, sequence)]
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
