//! The plan under a halo or a set of transposes: making it from patterns, and queueing its launches.

use super::pattern::Pattern;
use super::routing::{Field, Receive, Routing};
use super::schedule::Schedule;
use super::tables::{Launch, LaunchSettings, PatternTables, Phase, WARP};
use crate::kernels::REGION_KERNELS;
use crate::plan;
use gin_device::Kernel;
use gin_host::{
    AnyWindow, Buffer, CallCounter, Communicator, PlanCalls, Result, Signals, Stream, Team,
    Transport, Window,
};
use gin_region_kernels::exchange;
use gin_region_kernels::tables::{FIELDS, LaunchParams, header};

/// The settings of a region exchange. All but `is_timed` and `sms` are the same on a team's members.
pub struct Settings {
    pub fields: Vec<Field>,
    pub receive: Receive,
    /// Whether the caller's work may lie between the sends and the receives. There is then one pattern.
    pub is_split: bool,
    /// Whether the kernel times each exchange, which must then be a single launch.
    pub is_timed: bool,
    pub sms: Option<usize>,
}

/// A plan that exchanges regions in one or more fixed patterns. Its calls run one after another, so the
/// patterns share their staging memory.
pub struct RegionExchange {
    /// The signal that counts each sender's messages.
    signal: Signals,
    /// The kernel's header, followed by the inboxes and the outboxes.
    staging: Window<u8>,
    header_bytes: usize,
    calls: PlanCalls,
    patterns: Vec<PatternTables>,
}

impl RegionExchange {
    /// Collective. If one rank has failed to work out its `patterns`, it fails on every rank.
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
            for pattern in &patterns {
                routing.check(pattern)?;
            }
            Ok((patterns, plan::blocks(comm, sms)?))
        });
        let (patterns, blocks) = plan::share_outcome(comm, checked)?;
        let warps = plan::threads(comm, exchange::MAX_THREADS) / WARP;

        // A sender must know where its inbox is on each receiver.
        let own_inboxes = Vec::from_iter(patterns.iter().map(|pattern| routing.inboxes(pattern).0));
        let inboxes_by_member = plan::allgather(comm, team, own_inboxes)?;
        // A member that has no peer in one pattern may have some in the next call, whose number must agree.
        let counts_idle_calls = is_timed || patterns.len() > 1 && team.size() > 1;
        let mut staging_bytes = 0;
        let mut tables = Vec::new();
        for (number, pattern) in patterns.iter().enumerate() {
            let inbox_start = |receiver, sender| {
                let member = team.rank_of(receiver).expect("a pattern has only members");
                inboxes_by_member[member][number].get(&sender).copied().unwrap_or(0)
            };
            let schedule = Schedule::new(&routing, pattern, blocks * warps, inbox_start);
            staging_bytes = staging_bytes.max(schedule.staging_bytes);
            let params = LaunchParams {
                block_timeout_s: comm.timeout().as_secs().saturating_add(1).saturating_mul(2),
                pattern: number as u32,
                is_timed: is_timed.into(),
                ..LaunchParams::default()
            };
            let settings = LaunchSettings { params, blocks, warps, counts_idle_calls };
            tables.push(PatternTables::new(comm, &routing, pattern, schedule, settings));
        }
        let patterns = plan::share_outcome(comm, tables.into_iter().collect())?;

        comm.load_kernels(&REGION_KERNELS)?;
        let signal = comm.reserve_signals(1)?;
        // The kernel sees the whole window as 64-bit words.
        let staging = comm.window::<u8>(staging_bytes.next_multiple_of(8))?;
        let counter = CallCounter::history(&staging, 8 * header::HISTORY);
        let calls = plan::share_outcome(comm, PlanCalls::new(comm, team, counter))?;
        Ok(Self { signal, staging, header_bytes, calls, patterns })
    }

    /// Queues `phase` of an exchange of `arrays` in the pattern with that number. `description` has
    /// everything that the members of the call must agree on.
    pub fn queue(
        &self,
        stream: &Stream,
        pattern: usize,
        phase: Phase,
        arrays: &[&dyn AnyWindow],
        description: std::fmt::Arguments,
    ) -> Result<()> {
        let Self { signal, staging, calls, .. } = self;
        let tables = &self.patterns[pattern];
        let call = calls.describe(description);
        for &Launch { grid, mut params, first_array, part } in tables.launches(phase) {
            let call = call.part(part);
            params.label = call.label();
            // The kernel touches no array that no job names, so any window can fill the spare places.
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
        self.patterns[pattern].packed_senders.contains(&sender)
    }

    /// The words that the kernel keeps between launches.
    pub fn state(&self, pattern: usize) -> &Buffer<u64> {
        &self.patterns[pattern].state
    }

    /// The bytes of the inboxes and the outboxes.
    pub fn staging_bytes(&self) -> usize {
        self.staging.len() - self.header_bytes
    }
}
