//! MoE dispatch and combine: the plan and its memory.

mod calls;
mod forwarders;
mod launches;
mod layout;
mod options;

pub use calls::{Combining, Dispatched, Dispatching};
pub use options::MoeOptions;

use crate::MOE_KERNELS;
use crate::plan::{self, invalid};
use forwarders::Forwarders;
use gin_device::{Bf16, F8E4M3, Pod};
use gin_host::{Buffer, Communicator, Result, Signals, Team, Transport, Window};
use gin_host::{CallCounter, DescribedCall, PlanCalls};
use gin_moe_kernels::control::message;
use gin_moe_kernels::plan::{CURSOR_STRIDE, Peer, Shape};
use gin_moe_kernels::route::Route;
use gin_moe_kernels::state;
use layout::Layout;
use std::collections::BTreeSet;
use std::ops::Range;

mod sealed {
    pub trait Format {
        const IS_FP8: bool;
    }
}

/// The form in which experts get their tokens: [`Bf16`], or [`F8E4M3`] with a scale for each 128 channels.
pub trait TokenFormat: Pod + sealed::Format {}

impl TokenFormat for Bf16 {}
impl TokenFormat for F8E4M3 {}

impl sealed::Format for Bf16 {
    const IS_FP8: bool = false;
}

impl sealed::Format for F8E4M3 {
    const IS_FP8: bool = true;
}

/// The all-to-all of a mixture of experts. [`dispatch`](Self::dispatch) takes BF16 tokens to their
/// experts as `T`, and [`combine`](Self::combine) brings back the weighted sums of the experts' outputs.
///
/// Every member makes the same calls in the same order, and they run one after another.
/// Each local expert `e` then has `counts()[e]` rows, from row `offsets()[e]` on. To have two batches
/// under way, make two plans.
pub struct Moe<T> {
    shape: Shape,
    rows: usize,
    blocks: usize,
    threads: usize,
    team: Team,
    forwarders: Forwarders,
    latest: calls::CallOrder,
    calls: PlanCalls,
    /// Those of a dispatch and of a combine.
    described: [DescribedCall; 2],
    /// The world ranks that `mask` has left out, in that order.
    masked: Vec<usize>,
    signals: Signals,
    received: Window<T>,
    scales: Window<f32>,
    origins: Window<[u32; 2]>,
    outputs: Window<Bf16>,
    staging: Window<u8>,
    state: Window<u32>,
    own: LocalBuffers,
}

/// The memory that no peer reaches.
struct LocalBuffers {
    peers: Buffer<Peer>,
    senders: Buffer<u32>,
    send_counts: Buffer<u32>,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    lost: Buffer<u32>,
    routes: Buffer<Route>,
    forwarded_routes: Buffer<Route>,
    /// Empty, for the kernels that have these in `staging`.
    no_ids: Buffer<i32>,
    no_weights: Buffer<f32>,
}

impl LocalBuffers {
    /// It also gives each expert its rows, which in prefill every dispatch does anew.
    fn new(comm: &Communicator, shape: &Shape, staging: &Window<u8>) -> Result<Self> {
        let experts = shape.experts_of(shape.member);
        let room = shape.capacity * (1 - shape.is_prefill);
        let offsets = (0..experts).map(|expert| expert * room.next_multiple_of(shape.alignment));
        let mut cursors = vec![0; experts * CURSOR_STRIDE];
        for (cursor, offset) in cursors.iter_mut().step_by(CURSOR_STRIDE).zip(offsets.clone()) {
            *cursor = ((offset + room) << 32 | offset) as u64;
        }
        staging.write(shape.cursors.start, bytemuck::cast_slice(&cursors))?;
        Ok(Self {
            peers: comm.buffer(shape.members)?,
            senders: comm.buffer(shape.inboxes)?,
            send_counts: comm.buffer(shape.is_prefill * shape.experts)?,
            counts: comm.buffer(experts)?,
            offsets: comm.buffer_from(&Vec::from_iter(offsets.map(|offset| offset as u32)))?,
            lost: comm.buffer(shape.tokens)?,
            routes: comm.buffer(shape.choices())?,
            forwarded_routes: comm.buffer(shape.inboxes * shape.choices())?,
            no_ids: comm.buffer(0)?,
            no_weights: comm.buffer(0)?,
        })
    }
}

impl<T: TokenFormat> Moe<T> {
    /// Collective among all ranks of `comm`, each of which gives its own team. The members have the
    /// experts in order, and if these do not divide evenly, the first members have one more.
    pub fn new(comm: &Communicator, team: &Team, options: &MoeOptions) -> Result<Self> {
        let mut common = *options;
        common.sms = None;
        let format = if T::IS_FP8 { "FP8" } else { "BF16" };
        let checked = options.check().and_then(|()| plan::blocks(comm, options.sms));
        let blocks = plan::check_members_agree(comm, team, (common, format), checked)?;

        let is_direct = |&member: &usize| {
            comm.placement().paths[team.world_ranks()[member]] == Transport::Direct
        };
        let direct: Vec<_> = (0..team.size()).filter(is_direct).collect();
        let forwarders =
            Forwarders::new(&plan::allgather(comm, team, &direct)?, options.is_prefill);
        let layout = options.lay_out(
            [team.size(), team.rank()],
            forwarders.extent(),
            T::IS_FP8,
            comm.timeout(),
        );
        let Layout { shape, rows, staging } = plan::share_outcome(comm, layout)?;

        comm.load_kernels(&MOE_KERNELS)?;
        let signals = comm.reserve_signals(message::ALL)?;
        let staging = comm.window(staging)?;
        let state = comm.window(state::WORDS)?;
        // The count of calls is the high half of a 64-bit word.
        let counter = CallCounter::word(&state, 4 * (state::CALLS - 1));
        let calls = plan::share_outcome(comm, comm.plan_calls(team, counter))?;
        let moe = Self {
            received: comm.window(rows * shape.pitch)?,
            scales: comm.window(rows * shape.scales)?,
            origins: comm.window(rows)?,
            outputs: comm.window(rows * shape.pitch)?,
            own: plan::share_outcome(comm, LocalBuffers::new(comm, &shape, &staging))?,
            threads: plan::threads(comm, launches::THREADS),
            team: team.clone(),
            latest: Default::default(),
            masked: Vec::new(),
            state,
            described: ["dispatch", "combine"]
                .map(|name| calls.describe(format_args!("MoE `{name}`"))),
            calls,
            shape,
            rows,
            blocks,
            forwarders,
            signals,
            staging,
        };
        moe.write_tables()?;
        Ok(moe)
    }

    /// Leaves the members with those world `ranks` out from now on, such as those of
    /// [`failed_ranks`](Communicator::failed_ranks). Tokens lose their experts, as [`lost`](Self::lost) shows.
    ///
    /// Every other member calls this with the same ranks between the same two steps, once its stream
    /// has been synchronised. It needs no word from any rank. Ranks outside the team are ignored.
    /// If the members' lists differ, their next call fails with [`Mismatch`](gin_host::ErrorKind::Mismatch).
    pub fn mask(&mut self, ranks: &[usize]) -> Result<()> {
        let members = self.team.world_ranks();
        let me = self.team.rank();
        if ranks.contains(&members[me]) {
            return Err(invalid(format_args!("rank {} cannot mask itself", members[me])));
        }
        let masked_before = self.masked.len();
        for &rank in BTreeSet::from_iter(ranks) {
            if let Some(member) = self.team.rank_of(rank)
                && !self.masked.contains(&rank)
            {
                self.masked.push(rank);
                self.forwarders.mask(member);
            }
        }
        if self.masked.len() == masked_before {
            return Ok(());
        }
        self.calls.set_masked(&self.masked);
        // The hash becomes a signal's amount, which is not zero and has at most 32 bits.
        let hash = self.calls.describe(format_args!("{:?}", self.masked)).label().signature;
        self.state.write(state::MASKS_TO_COMPARE, &[(hash as u32 >> 1).max(1)])?;
        self.state.write(state::HAS_MASKED, &[1])?;
        self.write_tables()
    }

    /// Gives the kernels the carriers and the masked members. Those that kernels have masked stay so.
    fn write_tables(&self) -> Result<()> {
        let me = self.team.rank();
        let mut peers = self.forwarders.peers(me, self.team.world_ranks());
        for (peer, on_device) in peers.iter_mut().zip(self.own.peers.to_vec()?) {
            peer.is_masked |= on_device.is_masked;
            peer.is_evicted = on_device.is_evicted;
        }
        self.own.peers.write(0, &peers)?;
        self.own.senders.write(0, &self.forwarders.senders(me))
    }

    /// The experts that this rank has.
    pub fn local_experts(&self) -> Range<usize> {
        self.shape.first_expert(self.shape.member)..self.shape.first_expert(self.shape.member + 1)
    }

    /// The rows of [`received`](Self::received) and [`outputs`](Self::outputs).
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The elements of such a row: the hidden size, rounded up to a multiple of 16. Tokens are padded with zeros.
    pub fn pitch(&self) -> usize {
        self.shape.pitch
    }

    /// The tokens for this rank's experts, in no particular order within an expert. An expert gets a
    /// token once, however often the token names it. They last until this rank starts its next call.
    pub fn received(&self) -> &Buffer<T> {
        &self.received
    }

    /// With FP8, each row's scales, one for each 128 channels or part of that. A channel's value is its
    /// element times its scale.
    pub fn scales(&self) -> &Buffer<f32> {
        &self.scales
    }

    /// For each row, the member that sent it and the token's index there.
    pub fn origins(&self) -> &Buffer<[u32; 2]> {
        &self.origins
    }

    /// How many rows each local expert has.
    pub fn counts(&self) -> &Buffer<u32> {
        &self.own.counts
    }

    /// Each local expert's first row. In decode they never change.
    pub fn offsets(&self) -> &Buffer<u32> {
        &self.own.offsets
    }

    /// Room for the experts' outputs, row for row. Giving this to [`combine`](Self::combine) saves a
    /// copy. Peers read it, so write it only between a dispatch and its combine.
    pub fn outputs(&self) -> &Buffer<Bf16> {
        &self.outputs
    }

    /// After a combine, how many of each token's ids are missing from its sum: because their expert was
    /// masked, was full, or does not exist.
    pub fn lost(&self) -> &Buffer<u32> {
        &self.own.lost
    }

    /// The device memory that the plan takes on this rank, less its small tables.
    pub fn bytes(&self) -> usize {
        let routes = self.own.routes.len() + self.own.forwarded_routes.len();
        let row = self.shape.pitch * (size_of::<T>() + 2) + 4 * self.shape.scales + 8;
        self.rows * row + self.staging.len() + routes * size_of::<Route>()
    }
}

impl<T> std::fmt::Debug for Moe<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Moe({} experts on {:?})", self.shape.experts, self.team)
    }
}
