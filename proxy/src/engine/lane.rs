//! The engine's state for each lane and each channel.

use super::receipt::Receipt;
use super::validate::Operation;
use crate::error::TransferError;
use crate::transport::{LaneId, Place};
use std::collections::VecDeque;
use std::sync::Arc;

/// The engine's state for one context's connection to one peer.
///
/// Everything that a put touches is in the first cache line, unless the transport needs flush
/// reads.
#[repr(C, align(64))]
pub struct Lane {
    pub id: LaneId,
    /// The lane's index among all of the dispatcher's lanes.
    pub index: u32,
    /// The sequence number of the oldest outstanding request.
    pub head: u32,
    /// The sequence number of the next request.
    pub tail: u32,
    /// How many records the lane has put into the request table since it was listed.
    pub records: u64,
    /// The bytes of all its requests so far.
    pub bytes: u64,
    /// Whether the lane is in its channel's `listed`.
    pub listed: bool,
    /// A cached "yes" to: the lane is listed, has no backlog and has not failed. Whatever changes
    /// one of those clears this.
    pub is_open: bool,
    /// Whether the peer keeps its signal table in GPU memory.
    pub signals_on_gpu: bool,
    /// Whether the next signal must be fenced behind a flush read that has been issued.
    pub signal_awaits_read: bool,
    /// Whether it has had a receipt or an unflushed get since it was listed.
    pub has_follow_ups: bool,
    /// How many gets into GPU memory are outstanding.
    pub gpu_gets: u32,
    pub failure: Option<Arc<TransferError>>,
    /// A byte of the peer's host memory (index 0) and one of its GPU memory (index 1) that the lane
    /// has written since its last flush read of that memory.
    pub unread_writes: [Option<Place>; 2],
    /// The receipts that are not due yet, oldest first.
    pub receipts: VecDeque<Receipt>,
    /// The operations that found no room, oldest first. The first may be partly issued.
    pub backlog: VecDeque<Operation>,
    /// The oldest ticket whose get has completed, but still needs a local flush read.
    pub unflushed: Option<u64>,
    /// The oldest ticket whose get is waiting for the local flush read that is outstanding.
    pub flushing: Option<u64>,
}

impl Lane {
    pub fn new(id: LaneId, world: usize) -> Self {
        Self {
            id,
            index: id.index(world) as u32,
            head: 0,
            tail: 0,
            records: 0,
            bytes: 0,
            listed: false,
            is_open: false,
            signals_on_gpu: false,
            signal_awaits_read: false,
            has_follow_ups: false,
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

/// The engine's state for one context, across all its lanes. Lanes are named by their index.
#[derive(Default)]
pub struct Channel {
    pub context: usize,
    /// Which of this rank's words of a signal the channel updates.
    pub signal_word: usize,
    /// The lanes that may have incomplete work. Only these are ever scanned.
    pub listed: Vec<usize>,
    /// The peers whose lanes have a backlog, in the order of their next turn.
    pub backlogged: VecDeque<usize>,
    /// Lanes whose `unflushed` is set.
    pub unflushed: Vec<usize>,
    /// Lanes whose `flushing` is set.
    pub flushing: Vec<usize>,
    /// A byte of this rank's GPU memory that a get has written, for the local flush read.
    pub flush_target: Place,
    /// The receipts that are ready to be published.
    pub due_receipts: Vec<Receipt>,
    /// Whether the published completion may be out of date.
    pub changed: bool,
    /// The first reason why work was discarded.
    pub discarded: Option<Arc<TransferError>>,
    /// Set when a descriptor is refused. A later signal would announce data that was never sent, so
    /// every operation is discarded until the host has reported the error.
    pub halted: bool,
}

impl Channel {
    /// Adds the lane to `listed`. An idle lane starts again at the first row of the request table.
    #[inline(always)]
    pub fn list(&mut self, lane: &mut Lane) {
        if !lane.listed {
            lane.listed = true;
            lane.records = 0;
            self.listed.push(lane.index as usize);
        }
    }

    /// Returns whether new requests may go straight to the lane, and lists it if so.
    #[inline(always)]
    pub fn open(&mut self, lane: &mut Lane) -> bool {
        // Only a listed lane has a backlog, which lies in another cache line.
        lane.is_open = (!lane.listed || lane.backlog.is_empty()) && lane.failure.is_none();
        if lane.is_open {
            self.list(lane);
        }
        lane.is_open
    }

    /// Notes that work was lost, which makes the context's flushes fail.
    pub fn discard(&mut self, cause: &Arc<TransferError>) {
        self.discarded.get_or_insert_with(|| cause.clone());
        self.changed = true;
    }
}
