//! The tables and parameters that the host works out for the kernel, and the layout of the state
//! that the kernel keeps.

use bytemuck::{Pod, Zeroable};
use core::ops::Range;
use gin_device::collective::CallLabel;

/// How many of the caller's arrays fit in a launch's parameters. They are arrays 0 and up.
pub const FIELDS: usize = 7;
/// The array that holds the plan's inboxes and outboxes.
pub const STAGING: u32 = FIELDS as u32;
/// In place of a rank, a message or a list.
pub const NONE: u32 = u32::MAX;

/// The words at the start of the staging window, which all of a plan's patterns share.
pub mod header {
    /// The counter that hands out a launch's tasks.
    pub const TASK_COUNTER: usize = 0;
    /// The number of the plan's calls that have ended.
    pub const CALLS: usize = 1;
    /// From here on, the history of the calls that have begun, which the host reads if a call stalls.
    pub const HISTORY: usize = 8;
    /// From here on, the packets with which ranks say that they are ready: by pattern, world rank
    /// and round. They start on another cache line than the counter.
    pub const READY: usize = HISTORY + gin_device::collective::HISTORY_WORDS;
    /// A rank is at most two rounds ahead of one that reads its packets, so with this many places
    /// for them none is overwritten too soon.
    pub const READY_DEPTH: usize = 4;

    /// The header's size, after which inboxes may start.
    pub fn bytes(patterns: usize, world_size: usize) -> usize {
        (8 * (READY + patterns * world_size * READY_DEPTH)).next_multiple_of(128)
    }
}

/// The words that a plan keeps for each pattern between launches.
pub mod state {
    /// The number of exchanges that have ended.
    pub const ROUND: usize = 0;
    /// Non-zero between an exchange's first launch and its last.
    pub const UNDER_WAY: usize = 1;
    /// The complement of the time at which this exchange first needed a peer, or zero.
    pub const FIRST_CONTACT: usize = 2;
    /// When this exchange started.
    pub const STARTED: usize = 3;
    /// When its last stage but one began to unpack.
    pub const LAP_BEFORE: usize = 4;
    /// When its last stage did.
    pub const LAP: usize = 5;
    /// The number of timed exchanges.
    pub const SAMPLES: usize = 6;
    /// The sum of their times.
    pub const TOTAL_NS: usize = 7;
    /// The part of that sum in which they were exchanging with peers.
    pub const EXCHANGE_NS: usize = 8;
    /// The flag of the last round's packets, or zero before the first.
    pub const LAST_FLAG: usize = 9;
    /// From here on, each message's count of finished jobs, over all rounds.
    pub const JOBS_DONE: usize = 10;
}

/// Consecutive entries of a table.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct TableRange {
    /// The first.
    pub start: usize,
    /// The one after the last.
    pub end: usize,
}

impl TableRange {
    /// Every `step`th entry, from the `first` on.
    #[inline(always)]
    pub(crate) fn every(self, first: usize, step: usize) -> impl Iterator<Item = usize> {
        let mut next = self.start + first;
        core::iter::from_fn(move || {
            let entry = next;
            next += step;
            (entry < self.end).then_some(entry)
        })
    }

    /// The entries' numbers.
    #[inline(always)]
    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }
}

/// Where some rows lie in one of a launch's arrays.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RowLayout {
    /// Where row 0 starts.
    pub start: usize,
    /// The distance between rows.
    pub stride: usize,
    /// Added to `start` in odd rounds, for an inbox that has two halves.
    pub odd_round_offset: usize,
    /// A field's number, or [`STAGING`].
    pub array: u32,
    /// Where the rows' numbers start in the table of indices. With [`NONE`], they are 0, 1, 2 and so on.
    pub list: u32,
}

impl RowLayout {
    #[inline(always)]
    pub(crate) fn start_in(self, round: u64) -> usize {
        self.start + if round & 1 == 0 { 0 } else { self.odd_round_offset }
    }
}

/// A copy that one warp makes. Its layouts and its width are counted in `unit`s.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct CopyJob {
    /// The destination.
    pub to: RowLayout,
    /// The source, which is this rank's.
    pub from: RowLayout,
    /// The number of the source's rows.
    pub rows: u32,
    /// The length of each, which is not zero.
    pub width: u32,
    /// The bytes of each load and store: 1, 2, 4, 8 or 16.
    pub unit: u32,
    /// Non-zero if the source's rows are the destination's columns. The unit is then 4 or more.
    pub transposes: u32,
    /// The direct peer that has the destination, or [`NONE`] for this rank.
    pub peer: u32,
    /// As [`Message::rounds_ahead`], for that peer.
    pub rounds_ahead: u32,
    /// The message that waits for this job, or [`NONE`].
    pub message: u32,
    /// How many jobs that message waits for.
    pub message_jobs: u32,
}

/// What a peer is sent once some jobs are done: a put with a signal, or only the signal. Its
/// layouts are counted in bytes.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Message {
    /// The destination, at the peer.
    pub to: RowLayout,
    /// The source.
    pub from: RowLayout,
    /// Zero if the jobs have written to the peer by themselves.
    pub bytes: usize,
    /// The receiver.
    pub peer: u32,
    /// How many rounds the sender may be ahead of the receiver: 1 for an inbox with two halves, and
    /// otherwise 0.
    pub rounds_ahead: u32,
}

/// A rank that sends to this one, or else receives from it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Peer {
    /// Its world rank.
    pub rank: usize,
    /// How many messages it sends to this one in a round.
    pub messages: u32,
    /// As [`Message::rounds_ahead`] for what this rank sends to it, or [`NONE`] if that is nothing.
    pub rounds_ahead: u32,
}

/// Some senders to wait for, and the jobs that then unpack what they sent.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ReceiveStage {
    /// Entries of the table of peers.
    pub senders: TableRange,
    /// Entries of the table of jobs.
    pub jobs: TableRange,
}

/// The parameters of one launch, which does part or all of an exchange.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct LaunchParams {
    /// The jobs that need no data from a peer.
    pub sends: TableRange,
    /// The stages that follow them.
    pub stages: TableRange,
    /// The call that this launch is part of.
    pub label: CallLabel,
    /// The bytes of the table of peers, which the table of stages follows in one buffer.
    pub peer_bytes: usize,
    /// The deadline of the blocks that wait for another, which may be waiting for a peer.
    pub block_timeout_s: u64,
    /// Which of the plan's patterns this is.
    pub pattern: u32,
    /// Non-zero in an exchange's first launch.
    pub is_first_launch: u32,
    /// Non-zero in the launch whose stages wait for the senders.
    pub awaits_senders: u64,
    /// Non-zero in an exchange's last launch.
    pub is_last_launch: u32,
    /// Non-zero to add the exchange's times to the state. The exchange is then a single launch,
    /// whose last stage is empty.
    pub is_timed: u32,
}
