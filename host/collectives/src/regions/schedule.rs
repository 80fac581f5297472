//! From a pattern to the kernel's tables.

use super::copies::{Copy, End, TURN};
use super::pattern::{Link, Pattern};
use super::routes::{Receive, Rules, Segment};
use gin_region_kernels::tables::{Job, Message, NONE, Peer, Span, Stage};
use std::collections::BTreeMap;

/// With more loads in a job than this, the last warps to finish would keep the others waiting.
const MOST_LOADS: usize = 32 * TURN;
/// With fewer, a busy warp would spend most of its time between jobs.
const FEWEST_LOADS_WHEN_BUSY: usize = 8 * TURN;
/// Beyond this many jobs for each warp, they grow instead, which bounds the table.
const MOST_JOBS_PER_WARP: usize = 64;

/// A copy that is yet to be cut into jobs.
struct Task {
    launch: usize,
    /// None for a message that is sent from where its data already is.
    copy: Option<Copy>,
    like: Job,
}

impl Task {
    fn new(segment: &Segment, to: End, from: End, like: Job) -> Self {
        let copy = Copy::new(segment.part.extent, segment.field.point_bytes, to, from);
        Self { launch: segment.field.launch, copy: Some(copy), like }
    }
}

fn loads(tasks: &[Task]) -> usize {
    tasks.iter().flat_map(|task| &task.copy).map(Copy::loads).sum()
}

fn local_job() -> Job {
    Job { peer: NONE, message: NONE, width: 1, unit: 1, ..Job::default() }
}

pub struct Schedule<'a> {
    rules: &'a Rules,
    warps: usize,
    pub jobs: Vec<Job>,
    pub messages: Vec<Message>,
    /// The senders, and then the ranks that only receive.
    pub peers: Vec<Peer>,
    pub stages: Vec<Stage>,
    /// Each launch's jobs that need no data from a peer.
    pub sends: Vec<Span>,
    /// Each launch's stages.
    pub receives: Vec<Span>,
    pub staging_bytes: usize,
}

impl<'a> Schedule<'a> {
    /// `inbox` gives the start of a receiver's inbox for a sender, which are world ranks.
    pub fn new(
        rules: &'a Rules,
        pattern: &Pattern,
        warps: usize,
        inbox: impl Fn(usize, usize) -> usize,
    ) -> Self {
        let mut schedule = Self {
            rules,
            warps,
            jobs: Vec::new(),
            messages: Vec::new(),
            peers: Vec::new(),
            stages: Vec::new(),
            sends: Vec::new(),
            receives: Vec::new(),
            staging_bytes: rules.inboxes(pattern).1,
        };
        let me = rules.rank;
        let world = rules.is_direct.len();
        let distance = |from: usize, to: usize| (to + world - from) % world;

        // The network gets its work first, and then comes the rank's own part.
        // Each rank begins with the next one, so that they do not all send to the same.
        let mut sends = Vec::from_iter(&pattern.sends);
        sends.sort_by_key(|link| (rules.reaches(link.peer), distance(me, link.peer)));
        let sends = sends.iter().map(|link| schedule.send(link, inbox(link.peer, me))).collect();
        schedule.add_sends(sends);

        // In the order in which they are likely to come, but those with nothing to unpack last.
        let mut receives = Vec::from_iter(&pattern.receives);
        receives.sort_by_key(|link| {
            (
                !rules.is_packed(link),
                link.peer != me,
                rules.reaches(link.peer),
                distance(link.peer, me),
            )
        });
        schedule.add_receives(&receives, |sender| inbox(me, sender));
        schedule.add_receivers(&pattern.sends);
        schedule
    }

    /// Notes in the table of peers who receives from this rank, once the senders are in it.
    fn add_receivers(&mut self, links: &[Link]) {
        let rules = self.rules;
        let mut slacks = BTreeMap::new();
        for link in links.iter().filter(|link| link.peer != rules.rank) {
            slacks.insert(link.peer, u32::from(rules.is_packed(link) && rules.flip(link) != 0));
        }
        for sender in &mut self.peers {
            sender.slack = slacks.remove(&sender.rank).unwrap_or(NONE);
        }
        for (rank, slack) in slacks {
            self.peers.push(Peer { rank, messages: 0, slack });
        }
    }

    fn launches(&self) -> usize {
        self.rules.fields.last().map_or(1, |field| field.launch + 1)
    }

    /// Adds the link's messages, and gives the work that leads to them.
    fn send(&mut self, link: &Link, inbox: usize) -> Vec<Task> {
        let rules = self.rules;
        let segments = rules.segments(link);
        let is_packed = rules.is_packed(link);
        let flip = if is_packed { rules.flip(link) } else { 0 };
        let target = |segment: &Segment| match is_packed {
            true => segment.staged(inbox, flip),
            false => segment.destination(),
        };
        let signal =
            Message { peer: link.peer as u32, slack: (flip != 0).into(), ..Message::default() };

        if rules.reaches(link.peer) {
            let like = match link.peer == rules.rank {
                true => local_job(),
                false => Job { peer: signal.peer, slack: signal.slack, ..self.add_message(signal) },
            };
            return segments
                .iter()
                .map(|it| Task::new(it, target(it), it.source(), like))
                .collect();
        }

        // A plan that packs everything may overwrite its sources.
        let keeps_sources = !rules.is_split && rules.receive != Receive::Packed;
        let mut tasks = Vec::new();
        for message in segments.chunks(if is_packed { segments.len() } else { 1 }) {
            let first = &message[0];
            let last = &message[message.len() - 1];
            let bytes = last.offset + last.bytes - first.offset;
            let point_bytes = first.field.point_bytes;
            let put = Message { to: target(first).place(point_bytes, 0), bytes, ..signal };
            if keeps_sources && message.len() == 1 && first.part.is_packed_in(first.part.from) {
                let like =
                    self.add_message(Message { from: first.source().place(point_bytes, 0), ..put });
                tasks.push(Task { launch: first.field.launch, copy: None, like });
                continue;
            }
            let start = self.staging_bytes;
            let outbox =
                |it: &Segment| End { base: start + it.offset - first.offset, ..it.staged(0, 0) };
            let like =
                self.add_message(Message { from: outbox(first).place(point_bytes, 0), ..put });
            tasks.extend(message.iter().map(|it| Task::new(it, outbox(it), it.source(), like)));
            self.staging_bytes += bytes.next_multiple_of(16);
        }
        tasks
    }

    /// Gives a job that it waits for.
    fn add_message(&mut self, message: Message) -> Job {
        self.messages.push(message);
        Job { message: self.messages.len() as u32 - 1, ..local_job() }
    }

    fn add_sends(&mut self, links: Vec<Vec<Task>>) {
        self.sends = (0..self.launches()).map(|launch| self.add_jobs(&links, launch)).collect();
        let mut siblings = vec![0; self.messages.len()];
        for job in self.jobs.iter().filter(|job| job.message != NONE) {
            siblings[job.message as usize] += 1;
        }
        for job in self.jobs.iter_mut().filter(|job| job.message != NONE) {
            job.siblings = siblings[job.message as usize];
        }
    }

    /// A stage costs a barrier of the grid, so senders share one until they have work for every warp.
    fn add_receives(&mut self, links: &[&Link], inbox: impl Fn(usize) -> usize) {
        let rules = self.rules;
        let (mut unpacks, mut stages): (Vec<Vec<Task>>, Vec<(Span, Span)>) = Default::default();
        let mut senders = Span::default();
        let mut staged = Span::default();
        let mut work = 0;
        for link in links {
            if rules.is_packed(link) {
                if work >= self.warps * TURN {
                    stages.push((senders, staged));
                    (senders.start, staged.start, work) = (senders.end, staged.end, 0);
                }
                let inbox = inbox(link.peer);
                let flip = rules.flip(link);
                let unpack =
                    |it| Task::new(it, it.destination(), it.staged(inbox, flip), local_job());
                let tasks: Vec<_> = rules.segments(link).iter().map(unpack).collect();
                work += loads(&tasks);
                unpacks.push(tasks);
            }
            if link.peer != rules.rank {
                self.peers.push(Peer {
                    rank: link.peer,
                    messages: rules.messages(link) as u32,
                    slack: NONE,
                });
            }
            (senders.end, staged.end) = (self.peers.len(), unpacks.len());
        }
        stages.push((senders, staged));

        for launch in 0..self.launches() {
            let start = self.stages.len();
            for (senders, staged) in &stages {
                let jobs = self.add_jobs(&unpacks[staged.range()], launch);
                let senders = if launch == 0 { *senders } else { Span::default() };
                self.stages.push(Stage { senders, jobs });
            }
            self.receives.push(Span { start, end: self.stages.len() });
        }
    }

    /// Each link is spread over all the warps, so that it is done, and can be sent, before the next.
    fn add_jobs(&mut self, links: &[Vec<Task>], launch: usize) -> Span {
        let start = self.jobs.len();
        let per_warp = links.iter().map(|tasks| loads(tasks)).sum::<usize>().div_ceil(self.warps);
        let fewest = per_warp.clamp(TURN, FEWEST_LOADS_WHEN_BUSY);
        let most = (per_warp / MOST_JOBS_PER_WARP).clamp(MOST_LOADS, 1 << 20);
        for tasks in links {
            let quota = loads(tasks).div_ceil(self.warps).clamp(fewest, most);
            for task in tasks.iter().filter(|task| task.launch == launch) {
                match &task.copy {
                    Some(copy) => copy.cut(quota, task.like, &mut self.jobs),
                    None => self.jobs.push(task.like),
                }
            }
        }
        Span { start, end: self.jobs.len() }
    }
}
