//! Turns a pattern into the kernel's tables of jobs, messages, peers and stages.

use super::copies::{CopyOperand, LOADS_PER_PASS, StridedCopy};
use super::pattern::{Pattern, Transfer};
use super::routing::{Receive, Routing, Segment};
use gin_region_kernels::tables::{CopyJob, Message, NONE, Peer, ReceiveStage, TableRange};
use std::collections::BTreeMap;

/// With more loads in a job than this, the last warps to finish would keep the others waiting.
const MOST_LOADS: usize = 32 * LOADS_PER_PASS;
/// With fewer, a busy warp would spend most of its time between jobs.
const FEWEST_LOADS_WHEN_BUSY: usize = 8 * LOADS_PER_PASS;
/// Beyond this many jobs for each warp, they grow instead, which bounds the table.
const MOST_JOBS_PER_WARP: usize = 64;

/// A copy that has not been cut into jobs yet.
struct PendingCopy {
    launch: usize,
    /// None for a message that is sent from where its data already is.
    copy: Option<StridedCopy>,
    template: CopyJob,
}

impl PendingCopy {
    fn new(segment: &Segment, to: CopyOperand, from: CopyOperand, template: CopyJob) -> Self {
        let copy = StridedCopy::new(segment.region.extent, segment.field.point_bytes, to, from);
        Self { launch: segment.field.launch, copy: Some(copy), template }
    }
}

fn loads(tasks: &[PendingCopy]) -> usize {
    tasks.iter().flat_map(|task| &task.copy).map(StridedCopy::loads).sum()
}

fn local_job() -> CopyJob {
    CopyJob { peer: NONE, message: NONE, width: 1, unit: 1, ..CopyJob::default() }
}

/// One pattern's tables, on the host.
pub struct Schedule<'a> {
    routing: &'a Routing,
    warps: usize,
    pub jobs: Vec<CopyJob>,
    pub messages: Vec<Message>,
    /// The senders, and then the ranks that only receive.
    pub peers: Vec<Peer>,
    pub stages: Vec<ReceiveStage>,
    /// Each launch's jobs that need no data from a peer.
    pub sends: Vec<TableRange>,
    /// Each launch's stages.
    pub receives: Vec<TableRange>,
    pub staging_bytes: usize,
}

impl<'a> Schedule<'a> {
    /// `inbox` gives the start of a receiver's inbox for a sender, which are world ranks.
    pub fn new(
        routing: &'a Routing,
        pattern: &Pattern,
        warps: usize,
        inbox: impl Fn(usize, usize) -> usize,
    ) -> Self {
        let mut schedule = Self {
            routing,
            warps,
            jobs: Vec::new(),
            messages: Vec::new(),
            peers: Vec::new(),
            stages: Vec::new(),
            sends: Vec::new(),
            receives: Vec::new(),
            staging_bytes: routing.inboxes(pattern).1,
        };
        let me = routing.rank;
        let world = routing.is_direct.len();
        let distance = |from: usize, to: usize| (to + world - from) % world;

        // The transfers through the proxy come first, since they take longest, and then the rank's
        // own. Each rank starts with the one after it, so that the ranks do not all send to the
        // same one at once.
        let mut sends = Vec::from_iter(&pattern.sends);
        sends.sort_by_key(|transfer| {
            (routing.is_reachable(transfer.peer), distance(me, transfer.peer))
        });
        let sends = sends
            .iter()
            .map(|transfer| schedule.send(transfer, inbox(transfer.peer, me)))
            .collect();
        schedule.add_sends(sends);

        // Senders are waited for in the order in which their data is likely to arrive, but those
        // with nothing to unpack come last.
        let mut receives = Vec::from_iter(&pattern.receives);
        receives.sort_by_key(|transfer| {
            (
                !routing.is_packed(transfer),
                transfer.peer != me,
                routing.is_reachable(transfer.peer),
                distance(transfer.peer, me),
            )
        });
        schedule.add_receives(&receives, |sender| inbox(me, sender));
        schedule.add_receivers(&pattern.sends);
        schedule
    }

    /// Notes in the table of peers who receives from this rank, once the senders are in it.
    fn add_receivers(&mut self, transfers: &[Transfer]) {
        let routing = self.routing;
        let mut receivers = BTreeMap::new();
        for transfer in transfers.iter().filter(|transfer| transfer.peer != routing.rank) {
            receivers.insert(
                transfer.peer,
                u32::from(routing.is_packed(transfer) && routing.odd_round_offset(transfer) != 0),
            );
        }
        for sender in &mut self.peers {
            sender.rounds_ahead = receivers.remove(&sender.rank).unwrap_or(NONE);
        }
        for (rank, rounds_ahead) in receivers {
            self.peers.push(Peer { rank, messages: 0, rounds_ahead });
        }
    }

    fn launches(&self) -> usize {
        self.routing.fields.last().map_or(1, |field| field.launch + 1)
    }

    /// Adds the transfer's messages, and returns the copies that they wait for.
    fn send(&mut self, transfer: &Transfer, inbox: usize) -> Vec<PendingCopy> {
        let routing = self.routing;
        let segments = routing.segments(transfer);
        let is_packed = routing.is_packed(transfer);
        let odd_round_offset = if is_packed { routing.odd_round_offset(transfer) } else { 0 };
        let target = |segment: &Segment| match is_packed {
            true => segment.staged(inbox, odd_round_offset),
            false => segment.destination(),
        };
        let signal = Message {
            peer: transfer.peer as u32,
            rounds_ahead: (odd_round_offset != 0).into(),
            ..Message::default()
        };

        if routing.is_reachable(transfer.peer) {
            let template = match transfer.peer == routing.rank {
                true => local_job(),
                false => CopyJob {
                    peer: signal.peer,
                    rounds_ahead: signal.rounds_ahead,
                    ..self.add_message(signal)
                },
            };
            return segments
                .iter()
                .map(|it| PendingCopy::new(it, target(it), it.source(), template))
                .collect();
        }

        // A plan that packs everything may overwrite its sources.
        let keeps_sources = !routing.is_split && routing.receive != Receive::Packed;
        let mut tasks = Vec::new();
        for message in segments.chunks(if is_packed { segments.len() } else { 1 }) {
            let first = &message[0];
            let last = &message[message.len() - 1];
            let bytes = last.offset + last.bytes - first.offset;
            let point_bytes = first.field.point_bytes;
            let put = Message { to: target(first).place(point_bytes, 0), bytes, ..signal };
            if keeps_sources && message.len() == 1 && first.region.is_packed_in(first.region.from) {
                let template =
                    self.add_message(Message { from: first.source().place(point_bytes, 0), ..put });
                tasks.push(PendingCopy { launch: first.field.launch, copy: None, template });
                continue;
            }
            let start = self.staging_bytes;
            let outbox = |it: &Segment| CopyOperand {
                base: start + it.offset - first.offset,
                ..it.staged(0, 0)
            };
            let template =
                self.add_message(Message { from: outbox(first).place(point_bytes, 0), ..put });
            tasks.extend(
                message.iter().map(|it| PendingCopy::new(it, outbox(it), it.source(), template)),
            );
            self.staging_bytes += bytes.next_multiple_of(16);
        }
        tasks
    }

    /// Returns a template for the jobs that the message waits for.
    fn add_message(&mut self, message: Message) -> CopyJob {
        self.messages.push(message);
        CopyJob { message: self.messages.len() as u32 - 1, ..local_job() }
    }

    fn add_sends(&mut self, transfers: Vec<Vec<PendingCopy>>) {
        self.sends = (0..self.launches()).map(|launch| self.add_jobs(&transfers, launch)).collect();
        let mut message_jobs = vec![0; self.messages.len()];
        for job in self.jobs.iter().filter(|job| job.message != NONE) {
            message_jobs[job.message as usize] += 1;
        }
        for job in self.jobs.iter_mut().filter(|job| job.message != NONE) {
            job.message_jobs = message_jobs[job.message as usize];
        }
    }

    /// A stage costs a barrier of the grid, so senders share one until they have work for every warp.
    fn add_receives(&mut self, transfers: &[&Transfer], inbox: impl Fn(usize) -> usize) {
        let routing = self.routing;
        let (mut unpacks, mut stages): (Vec<Vec<PendingCopy>>, Vec<(TableRange, TableRange)>) =
            Default::default();
        let mut senders = TableRange::default();
        let mut staged = TableRange::default();
        let mut work = 0;
        for transfer in transfers {
            if routing.is_packed(transfer) {
                if work >= self.warps * LOADS_PER_PASS {
                    stages.push((senders, staged));
                    senders.start = senders.end;
                    staged.start = staged.end;
                    work = 0;
                }
                let inbox = inbox(transfer.peer);
                let odd_round_offset = routing.odd_round_offset(transfer);
                let unpack = |it| {
                    PendingCopy::new(
                        it,
                        it.destination(),
                        it.staged(inbox, odd_round_offset),
                        local_job(),
                    )
                };
                let tasks: Vec<_> = routing.segments(transfer).iter().map(unpack).collect();
                work += loads(&tasks);
                unpacks.push(tasks);
            }
            if transfer.peer != routing.rank {
                self.peers.push(Peer {
                    rank: transfer.peer,
                    messages: routing.messages(transfer) as u32,
                    rounds_ahead: NONE,
                });
            }
            senders.end = self.peers.len();
            staged.end = unpacks.len();
        }
        stages.push((senders, staged));

        for launch in 0..self.launches() {
            let start = self.stages.len();
            for (senders, staged) in &stages {
                let jobs = self.add_jobs(&unpacks[staged.range()], launch);
                let senders = if launch == 0 { *senders } else { TableRange::default() };
                self.stages.push(ReceiveStage { senders, jobs });
            }
            self.receives.push(TableRange { start, end: self.stages.len() });
        }
    }

    /// Cuts the copies of one launch into jobs. Each transfer is spread over all the warps, so that
    /// it is done, and can be sent, before the next.
    fn add_jobs(&mut self, transfers: &[Vec<PendingCopy>], launch: usize) -> TableRange {
        let start = self.jobs.len();
        let per_warp =
            transfers.iter().map(|tasks| loads(tasks)).sum::<usize>().div_ceil(self.warps);
        let fewest = per_warp.clamp(LOADS_PER_PASS, FEWEST_LOADS_WHEN_BUSY);
        let most = (per_warp / MOST_JOBS_PER_WARP).clamp(MOST_LOADS, 1 << 20);
        for tasks in transfers {
            let quota = loads(tasks).div_ceil(self.warps).clamp(fewest, most);
            for task in tasks.iter().filter(|task| task.launch == launch) {
                match &task.copy {
                    Some(copy) => copy.cut(quota, task.template, &mut self.jobs),
                    None => self.jobs.push(task.template),
                }
            }
        }
        TableRange { start, end: self.jobs.len() }
    }
}
