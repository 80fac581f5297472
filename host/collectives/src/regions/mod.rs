//! What halo exchanges and pencil transposes share: moving parts of arrays in a fixed pattern.

mod copies;
mod domain;
mod pattern;
mod routing;
mod schedule;

pub use domain::Domain;
pub(super) use domain::{Domain3, part_of};
pub(super) use pattern::{Pattern, Region, RegionView, Transfer};
pub(super) use routing::Field;
pub use routing::Receive;

use crate::{REGION_KERNELS, plan};
use gin_host::{
    AnyWindow, Buffer, Communicator, Grid, Result, Signals, Stream, Team, Transport, Window,
};
use gin_host::{CallCounter, PlanCalls};
use gin_region_kernels::tables::{
    CopyJob, FIELDS, LaunchParams, Message, ReceiveStage, TableRange, header, state,
};
use gin_region_kernels::{SHARED_BYTES_PER_WARP, exchange};
use routing::Routing;
use schedule::Schedule;
use std::ops::Range;

/// No window is this large.
pub(super) const MAX_BYTES: usize = 1 << 40;
/// The kernel's `max_threads`.
const THREADS: usize = 384;
const WARP: usize = 32;

/// Returns an error for bad input.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::plan::invalid(format_args!($($message)+)))
    };
}
pub(super) use refuse;

/// What the members of a team have agreed on, and this rank's own choices.
pub(super) struct Settings {
    pub fields: Vec<Field>,
    pub receive: Receive,
    /// Whether the caller's work may lie between the sends and the receives. There is then one pattern.
    pub is_split: bool,
    /// It needs an exchange to be one launch.
    pub is_timed: bool,
    pub sms: Option<usize>,
}

/// Which launches of an exchange to queue.
#[derive(Clone, Copy)]
pub(super) enum Phase {
    Send,
    Receive,
    Both,
    /// None, except to count the call. This rank must have no peers in the pattern.
    Skip,
}

/// Patterns that take turns, and so share their staging memory.
pub(super) struct RegionExchange {
    /// It counts each sender's messages.
    signal: Signals,
    staging: Window<u8>,
    header_bytes: usize,
    calls: PlanCalls,
    patterns_on_device: Vec<PatternTables>,
}

/// One pattern, on the device.
struct PatternTables {
    jobs: Buffer<CopyJob>,
    messages: Buffer<Message>,
    /// A kernel has no parameter to spare for the second table.
    peers_and_stages: Buffer<u8>,
    indices: Buffer<u32>,
    state: Buffer<u64>,
    /// For each [`Phase`].
    launches: [Vec<Launch>; 4],
    /// The world ranks whose data this rank has to unpack.
    packed: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Launch {
    grid: Grid,
    params: LaunchParams,
    /// Its first array among the caller's.
    first_array: usize,
    /// Its place among the launches of an exchange.
    part: u16,
}

impl RegionExchange {
    /// Collective. It fails on every rank if one has no `patterns`.
    pub fn new(
        comm: &Communicator,
        team: &Team,
        settings: Settings,
        patterns: Result<Vec<Pattern>>,
    ) -> Result<Self> {
        let Settings { fields, receive, is_split, is_timed, sms } = settings;
        let is_direct =
            comm.placement().paths.iter().map(|&path| path == Transport::Direct).collect();
        let header_bytes = header::bytes(patterns.as_ref().map_or(0, Vec::len), comm.world_size());
        let routing =
            Routing { rank: comm.rank(), is_direct, fields, receive, is_split, header_bytes };
        let checked = patterns.and_then(|patterns| {
            for pattern in patterns.iter() {
                routing.check(pattern)?;
            }
            Ok((patterns, plan::blocks(comm, sms)?))
        });
        let (patterns, blocks) = plan::share_outcome(comm, checked)?;
        let warps = plan::threads(comm, THREADS) / WARP;

        let inboxes = Vec::from_iter(patterns.iter().map(|pattern| routing.inboxes(pattern).0));
        let inboxes = plan::allgather(comm, team, &inboxes)?;
        let mut staging_bytes = 0;
        // A member that has no peer in one pattern may have some in the next, whose number must agree.
        let counts_idle_calls = is_timed || patterns.len() > 1 && team.size() > 1;
        let patterns_on_device = patterns.iter().enumerate().map(|(number, pattern)| {
            let inbox = |receiver, sender| {
                let member = team.rank_of(receiver).expect("a pattern links only members");
                let inboxes = &inboxes[member];
                inboxes[number].iter().find(|inbox| inbox.0 == sender).map_or(0, |inbox| inbox.1)
            };
            let schedule = Schedule::new(&routing, pattern, blocks * warps, inbox);
            staging_bytes = schedule.staging_bytes.max(staging_bytes);
            let params = LaunchParams {
                block_timeout_s: comm.timeout().as_secs().saturating_add(1).saturating_mul(2),
                pattern: number as u32,
                is_timed: is_timed.into(),
                ..LaunchParams::default()
            };
            PatternTables::new(
                comm,
                &routing,
                pattern,
                schedule,
                params,
                (blocks, warps),
                counts_idle_calls,
            )
        });
        let patterns_on_device = plan::share_outcome(comm, patterns_on_device.collect())?;
        comm.load_kernels(&REGION_KERNELS)?;
        let signal = comm.reserve_signals(1)?;
        // The kernel sees the whole window as words.
        let staging = comm.window(staging_bytes.next_multiple_of(8))?;
        let counter = CallCounter::history(&staging, 8 * header::HISTORY);
        let calls = plan::share_outcome(comm, comm.plan_calls(team, counter))?;
        Ok(Self { signal, staging, header_bytes, calls, patterns_on_device })
    }

    /// `description` has all that the members of the call must agree on.
    pub fn queue(
        &self,
        stream: &Stream,
        pattern: usize,
        phase: Phase,
        arrays: &[&dyn AnyWindow],
        description: std::fmt::Arguments,
    ) -> Result<()> {
        let Self { signal, staging, calls, .. } = self;
        let tables = &self.patterns_on_device[pattern];
        let call = calls.describe(description);
        for &Launch { grid, mut params, first_array, part } in &tables.launches[phase as usize] {
            let call = call.part(part);
            params.label = call.label();
            let [a, b, c, d, e, f, g]: [&dyn AnyWindow; FIELDS] =
                std::array::from_fn(|at| arrays.get(first_array + at).copied().unwrap_or(staging));
            let PatternTables { jobs, messages, peers_and_stages, indices, state, .. } = tables;
            let args = (
                signal,
                params,
                jobs,
                messages,
                peers_and_stages,
                indices,
                state,
                calls.record(),
                staging,
                a,
                b,
                c,
                d,
                e,
                f,
                g,
            );
            calls.launch::<exchange>(stream, &call, grid, args)?;
        }
        Ok(())
    }

    /// Whether this rank has to unpack what comes from the world rank `sender`.
    pub fn unpacks(&self, pattern: usize, sender: usize) -> bool {
        self.patterns_on_device[pattern].packed.contains(&sender)
    }

    /// The words that the kernel keeps between launches.
    pub fn state(&self, pattern: usize) -> &Buffer<u64> {
        &self.patterns_on_device[pattern].state
    }

    pub fn staging_bytes(&self) -> usize {
        self.staging.len() - self.header_bytes
    }
}

impl PatternTables {
    fn new(
        comm: &Communicator,
        routing: &Routing,
        pattern: &Pattern,
        mut schedule: Schedule,
        params: LaunchParams,
        (blocks, warps): (usize, usize),
        counts_idle_calls: bool,
    ) -> Result<Self> {
        if params.is_timed != 0 {
            schedule.stages.push(ReceiveStage::default());
            schedule.receives[0].end += 1;
        }
        let peers: &[u8] = bytemuck::cast_slice(&schedule.peers);
        let last = schedule.sends.len() - 1;
        let launch = |number: usize, sends: bool, receives: bool| {
            let part = if sends { number } else { last + 1 + number };
            let params = LaunchParams {
                peer_bytes: peers.len(),
                sends: if sends { schedule.sends[number] } else { TableRange::default() },
                stages: if receives { schedule.receives[number] } else { TableRange::default() },
                awaits_senders: (receives && number == 0).into(),
                is_first_launch: (sends && number == 0).into(),
                is_last_launch: (receives && number == last).into(),
                ..params
            };
            let unpacks = schedule.stages[params.stages.range()].iter().map(|stage| stage.jobs);
            let spans = unpacks.chain([params.sends]).map(|jobs| &schedule.jobs[jobs.range()]);
            // An SM has four schedulers, so up to four warps do not slow each other.
            let busy = spans.clone().map(|jobs| jobs.len().div_ceil(warps.min(4))).max();
            let transposes = spans.flatten().any(|job| job.transposes != 0);
            let grid = Grid::new(busy.unwrap_or(0).clamp(1, blocks), warps * WARP)
                .shared_bytes(if transposes { warps * SHARED_BYTES_PER_WARP } else { 0 })
                .independent_blocks();
            Launch {
                grid,
                params,
                first_array: number * FIELDS,
                part: part.try_into().unwrap_or(u16::MAX),
            }
        };
        let each = |sends: bool| Vec::from_iter((0..=last).map(|at| launch(at, sends, !sends)));
        let first_half = each(true);
        let second_half = each(false);
        let whole = launch(0, true, true);
        let both = if last == 0 { vec![whole] } else { [&first_half[..], &second_half].concat() };
        let timed_stages = usize::from(params.is_timed != 0);
        let empty_stage =
            TableRange { start: whole.params.stages.end - timed_stages, ..whole.params.stages };
        let count_only =
            LaunchParams { sends: TableRange::default(), stages: empty_stage, ..whole.params };
        let count_only =
            Launch { grid: Grid::new(1, WARP), params: count_only, first_array: 0, part: 0 };
        let launches = match counts_idle_calls {
            true => [first_half, second_half, both, vec![count_only]],
            false if schedule.jobs.is_empty() && peers.is_empty() => Default::default(),
            false => [first_half, second_half, both, Vec::new()],
        };
        let packed = pattern.receives.iter().filter(|transfer| routing.is_packed(transfer));
        Ok(Self {
            jobs: comm.buffer_from(&schedule.jobs)?,
            messages: comm.buffer_from(&schedule.messages)?,
            peers_and_stages: comm
                .buffer_from(&[peers, bytemuck::cast_slice(&schedule.stages)].concat())?,
            indices: comm.buffer_from(&pattern.indices)?,
            state: comm.buffer(state::JOBS_DONE + schedule.messages.len())?,
            launches,
            packed: packed.map(|transfer| transfer.peer).collect(),
        })
    }
}

/// Whether two ranges of addresses share a byte, as those of registered windows can.
pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The points that each member's array must have, by world rank. Every member checks them all, so that
/// they fail together.
pub(super) struct RequiredLengths(Vec<usize>);

impl RequiredLengths {
    pub fn new(team: &Team, points: impl IntoIterator<Item = usize>) -> Self {
        let mut by_rank = vec![0; team.world_ranks().iter().max().map_or(0, |last| last + 1)];
        for (&rank, points) in team.world_ranks().iter().zip(points) {
            by_rank[rank] = points;
        }
        Self(by_rank)
    }

    pub fn of(&self, rank: usize) -> usize {
        self.0[rank]
    }

    /// `name` is what the message calls the window.
    pub fn check(
        &self,
        name: impl std::fmt::Display,
        window: &dyn AnyWindow,
        point_bytes: usize,
    ) -> Result<()> {
        let needs = self.0.iter().map(|points| points * point_bytes);
        let mut copies =
            window.untyped().byte_lens().iter().map(|&bytes| bytes as usize).zip(needs).enumerate();
        match copies.find(|(_, (has, needs))| has < needs) {
            Some((rank, (has, needs))) => refuse!(
                "{name} has {} elements on rank {rank}, but needs {}",
                has / window.element_size(),
                needs / window.element_size()
            ),
            None => Ok(()),
        }
    }
}
