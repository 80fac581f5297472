//! One pattern's schedule in device memory, and the launches that run it.

use super::pattern::Pattern;
use super::routing::Routing;
use super::schedule::Schedule;
use gin_host::{Buffer, Communicator, Grid, Result};
use gin_region_kernels::SHARED_BYTES_PER_WARP;
use gin_region_kernels::tables::{
    CopyJob, FIELDS, LaunchParams, Message, ReceiveStage, TableRange, state,
};

/// The threads of a warp.
pub const WARP: usize = 32;

/// The part of an exchange that a call queues.
#[derive(Clone, Copy)]
pub enum Phase {
    Send,
    Receive,
    Both,
    /// Nothing but counting the call. This rank must have no peers in the pattern.
    Skip,
}

/// One launch of the kernel. An exchange of more than [`FIELDS`] fields has several.
#[derive(Clone, Copy)]
pub struct Launch {
    pub grid: Grid,
    pub params: LaunchParams,
    /// The index of its first array among the caller's.
    pub first_array: usize,
    /// Its place among the launches of an exchange, for the call log.
    pub part: u16,
}

/// What all the launches of a pattern have in common.
#[derive(Clone, Copy)]
pub struct LaunchSettings {
    /// The fields of the parameters that do not depend on the schedule.
    pub params: LaunchParams,
    /// The most blocks that a launch may have.
    pub blocks: usize,
    /// The warps of a block.
    pub warps: usize,
    /// Whether a call needs a launch even if this rank has nothing to do in it.
    pub counts_idle_calls: bool,
}

/// One pattern's tables on the device, and the launches of each [`Phase`].
pub struct PatternTables {
    pub jobs: Buffer<CopyJob>,
    pub messages: Buffer<Message>,
    /// Two tables in one buffer, since the kernel has no parameter to spare.
    pub peers_and_stages: Buffer<u8>,
    pub indices: Buffer<u32>,
    /// The words that the kernel keeps between launches.
    pub state: Buffer<u64>,
    /// The world ranks whose data this rank has to unpack.
    pub packed_senders: Vec<usize>,
    /// By phase.
    launches: [Vec<Launch>; 4],
}

impl PatternTables {
    pub fn new(
        comm: &Communicator,
        routing: &Routing,
        pattern: &Pattern,
        mut schedule: Schedule,
        settings: LaunchSettings,
    ) -> Result<Self> {
        if settings.params.is_timed != 0 {
            // The kernel reads its clock as each stage begins, so an empty stage times the one before.
            schedule.stages.push(ReceiveStage::default());
            schedule.receives[0].end += 1;
        }
        let peers: &[u8] = bytemuck::cast_slice(&schedule.peers);
        let stages: &[u8] = bytemuck::cast_slice(&schedule.stages);
        let packed = pattern.receives.iter().filter(|transfer| routing.is_packed(transfer));
        Ok(Self {
            jobs: comm.buffer_from(&schedule.jobs)?,
            messages: comm.buffer_from(&schedule.messages)?,
            peers_and_stages: comm.buffer_from(&[peers, stages].concat())?,
            indices: comm.buffer_from(&pattern.indices)?,
            state: comm.buffer(state::JOBS_DONE + schedule.messages.len())?,
            packed_senders: packed.map(|transfer| transfer.peer).collect(),
            launches: launches_by_phase(&schedule, settings),
        })
    }

    pub fn launches(&self, phase: Phase) -> &[Launch] {
        &self.launches[phase as usize]
    }
}

fn launches_by_phase(schedule: &Schedule, settings: LaunchSettings) -> [Vec<Launch>; 4] {
    let is_idle = schedule.jobs.is_empty() && schedule.peers.is_empty();
    if is_idle && !settings.counts_idle_calls {
        return Default::default();
    }
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for group in 0..schedule.sends.len() {
        sends.push(launch(schedule, settings, group, Phase::Send));
        receives.push(launch(schedule, settings, group, Phase::Receive));
    }
    let whole = launch(schedule, settings, 0, Phase::Both);
    // With several groups of fields, all are sent before the first wait for a sender.
    let both = if sends.len() == 1 { vec![whole] } else { [&sends[..], &receives].concat() };

    let mut skip = Vec::new();
    if settings.counts_idle_calls {
        // It keeps only the empty stage of a timed exchange.
        let end = whole.params.stages.end;
        let stages = TableRange { start: end - usize::from(whole.params.is_timed != 0), end };
        let params = LaunchParams { sends: TableRange::default(), stages, ..whole.params };
        skip.push(Launch { grid: Grid::new(1, WARP), params, first_array: 0, part: 0 });
    }
    [sends, receives, both, skip]
}

/// The launch that does `phase` for one `group` of up to [`FIELDS`] fields.
fn launch(schedule: &Schedule, settings: LaunchSettings, group: usize, phase: Phase) -> Launch {
    let sends = matches!(phase, Phase::Send | Phase::Both);
    let receives = matches!(phase, Phase::Receive | Phase::Both);
    let groups = schedule.sends.len();
    let params = LaunchParams {
        peer_bytes: size_of_val(&schedule.peers[..]),
        sends: if sends { schedule.sends[group] } else { TableRange::default() },
        stages: if receives { schedule.receives[group] } else { TableRange::default() },
        awaits_senders: (receives && group == 0).into(),
        is_first_launch: (sends && group == 0).into(),
        is_last_launch: (receives && group == groups - 1).into(),
        ..settings.params
    };

    let mut most_jobs = 0;
    let mut transposes = false;
    let unpacks = schedule.stages[params.stages.range()].iter().map(|stage| stage.jobs);
    for range in unpacks.chain([params.sends]) {
        let jobs = &schedule.jobs[range.range()];
        most_jobs = most_jobs.max(jobs.len());
        transposes |= jobs.iter().any(|job| job.transposes != 0);
    }
    // An SM has four schedulers, so up to four warps do not slow each other.
    let blocks = most_jobs.div_ceil(settings.warps.min(4)).clamp(1, settings.blocks);
    let shared_bytes = if transposes { settings.warps * SHARED_BYTES_PER_WARP } else { 0 };
    let grid =
        Grid::new(blocks, settings.warps * WARP).shared_bytes(shared_bytes).independent_blocks();
    let part = if sends { group } else { groups + group };
    Launch { grid, params, first_array: group * FIELDS, part: part.try_into().unwrap_or(u16::MAX) }
}
