//! The engine's state for each connection and each context.

use super::receipt::Receipt;
use super::validate::Operation;
use crate::error::TransferError;
use crate::transport::{LaneId, Place};
use std::collections::VecDeque;
use std::sync::Arc;

/// One context's connection to one peer. All that a put touches is in the first cache line, unless
/// the transport needs flush reads.
#[repr(C, align(64))]
pub struct Lane {
    pub id: LaneId,
    /// Its place among all of the dispatcher's lanes.
    pub index: u32,
    /// The sequence number of the oldest outstanding request.
    pub head: u32,
    /// The sequence number of the next request.
    pub tail: u32,
    /// A sequence number that has the first row of the request table.
    pub first_row: u32,
    /// Those of all its requests so far.
    pub bytes: u64,
    /// Whether the channel lists this lane as having incomplete work.
    pub listed: bool,
    /// Known to be listed, and to have no backlog or failure. Whatever changes that clears this.
    pub is_open: bool,
    pub signals_on_gpu: bool,
    /// The next signal must wait for a flush read that has been queued.
    pub signal_awaits_read: bool,
    /// Outstanding gets into GPU memory.
    pub gpu_gets: u32,
    pub failure: Option<Arc<TransferError>>,
    /// A byte of the peer's host memory, and one of its GPU's, written since the last flush read there.
    pub unread_writes: [Option<Place>; 2],
    /// Oldest first.
    pub receipts: VecDeque<Receipt>,
    /// Operations that found no room, oldest first. The first may be partly issued.
    pub backlog: VecDeque<Operation>,
    /// The oldest ticket whose get has completed and awaits a local flush read.
    pub unflushed: Option<u64>,
    /// The same, once that read is outstanding.
    pub flushing: Option<u64>,
}

impl Lane {
    pub fn new(id: LaneId, world: usize) -> Self {
        Self {
            id,
            index: id.index(world) as u32,
            head: 0,
            tail: 0,
            first_row: 0,
            bytes: 0,
            listed: false,
            is_open: false,
            signals_on_gpu: false,
            signal_awaits_read: false,
            gpu_gets: 0,
            unread_writes: [None; 2],
            receipts: VecDeque::new(),
            backlog: VecDeque::new(),
            unflushed: None,
            flushing: None,
            failure: None,
        }
    }

    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        self.tail.wrapping_sub(self.head)
    }
}

/// One context's lanes, taken together. Lanes are named by their index.
#[derive(Default)]
pub struct Channel {
    pub context: usize,
    /// Which of this rank's words of a signal the channel updates.
    pub signal_word: usize,
    /// Lanes that may have incomplete work. Only these are ever scanned.
    pub listed: Vec<usize>,
    /// The peers whose lanes have a backlog, in the order of their next turn.
    pub backlogged: VecDeque<usize>,
    /// Lanes whose `unflushed` is set.
    pub unflushed: Vec<usize>,
    /// Lanes whose `flushing` is set.
    pub flushing: Vec<usize>,
    /// A byte of this rank's GPU memory that a get has written.
    pub flush_target: Place,
    /// Receipts that have come due.
    pub due_receipts: Vec<Receipt>,
    /// Whether the published completion may be out of date.
    pub changed: bool,
    /// Why work was first discarded.
    pub discarded: Option<Arc<TransferError>>,
    /// Set by a refused descriptor. A later signal would vouch for data that was never sent, so
    /// everything is discarded until the host has reported it.
    pub halted: bool,
}

impl Channel {
    #[inline(always)]
    pub fn list(&mut self, lane: &mut Lane) {
        if !lane.listed {
            (lane.listed, lane.first_row) = (true, lane.tail);
            self.listed.push(lane.index as usize);
        }
    }

    /// Lists the lane and returns true, if new requests may go straight to it.
    #[inline(always)]
    pub fn open(&mut self, lane: &mut Lane) -> bool {
        lane.is_open = lane.backlog.is_empty() && lane.failure.is_none();
        if lane.is_open {
            self.list(lane);
        }
        lane.is_open
    }

    pub fn discard(&mut self, cause: &Arc<TransferError>) {
        self.discarded.get_or_insert_with(|| cause.clone());
        self.changed = true;
    }
}
