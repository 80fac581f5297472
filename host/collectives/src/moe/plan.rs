//! The MoE plan: making it, its memory, and masking members.

use super::forwarders::Forwarders;
use super::handles::CallOrder;
use super::layout::Layout;
use super::options::MoeOptions;
use crate::kernels::MOE_KERNELS;
use crate::plan;
use gin_base::fail;
use gin_device::Bf16;
use gin_host::{
    Buffer, CallCounter, Communicator, DataType, DescribedCall, Memory, PlanCalls, Result, Signals,
    Team, Transport, UntypedBuffer, UntypedWindow, Window,
};
use gin_moe_kernels::messages::message;
use gin_moe_kernels::plan::{CURSOR_STRIDE, Peer, Shape};
use gin_moe_kernels::route::Route;
use gin_moe_kernels::state;
use std::collections::BTreeSet;
use std::ops::Range;

/// The threads of a block that moves rows, on a GPU.
const THREADS: usize = 512;

/// A [`Moe`](crate::Moe) whose token format is known only at run time, as in a binding to another language.
///
/// Its calls take the same data: BF16 tokens, outputs and sums, `i32` ids and `f32` weights. Each buffer
/// has been made with elements of that size, or with bytes.
pub struct UntypedMoe {
    pub(super) shape: Shape,
    pub(super) is_fp8: bool,
    pub(super) rows: usize,
    pub(super) blocks: usize,
    pub(super) threads: usize,
    team: Team,
    forwarders: Forwarders,
    /// The world ranks that `mask` has left out, in that order.
    masked: Vec<usize>,
    pub(super) order: CallOrder,
    pub(super) calls: PlanCalls,
    /// The first launch of a dispatch, and that of a combine.
    pub(super) described: [DescribedCall; 2],
    /// One for each of the kernels' messages.
    pub(super) signals: Signals,
    pub(super) received: UntypedWindow,
    pub(super) scales: Window<f32>,
    pub(super) origins: Window<[u32; 2]>,
    pub(super) outputs: Window<Bf16>,
    /// The areas of `shape`: the experts' cursors, pushed outputs, and all that crosses the network.
    pub(super) staging: Window<u8>,
    /// The words of `gin_moe_kernels::state`.
    pub(super) state: Window<u64>,
    pub(super) own: LocalBuffers,
}

/// The plan's memory that no peer reaches.
pub(super) struct LocalBuffers {
    /// By member.
    pub peers: Buffer<Peer>,
    /// The member whose tokens each inbox takes.
    pub senders: Buffer<u32>,
    /// In prefill, how many of this rank's tokens go to each expert of the team.
    pub send_counts: Buffer<u32>,
    pub counts: Buffer<u32>,
    pub offsets: Buffer<u32>,
    pub lost: Buffer<u32>,
    /// Where each choice of this rank's tokens went.
    pub routes: Buffer<Route>,
    /// The same for the tokens in its inboxes.
    pub forwarded_routes: Buffer<Route>,
    /// An empty argument, for the launches that need no ids, weights or outputs from the caller.
    pub nothing: Buffer<u8>,
}

impl LocalBuffers {
    /// It also sets the experts' cursors. In prefill they have no room until a dispatch packs them.
    fn new(comm: &Communicator, shape: &Shape, staging: &Window<u8>) -> Result<Self> {
        let experts = shape.experts_of(shape.member);
        let room = if shape.is_prefill != 0 { 0 } else { shape.capacity };
        let mut offsets = Vec::new();
        let mut cursors = vec![0; experts * CURSOR_STRIDE];
        for expert in 0..experts {
            let offset = expert * room.next_multiple_of(shape.alignment);
            offsets.push(offset as u32);
            cursors[expert * CURSOR_STRIDE] = ((offset + room) << 32 | offset) as u64;
        }
        staging.write(shape.cursors.start, bytemuck::cast_slice(&cursors))?;
        Ok(Self {
            peers: comm.buffer(shape.members)?,
            senders: comm.buffer(shape.inboxes)?,
            send_counts: comm.buffer(shape.is_prefill * shape.experts)?,
            counts: comm.buffer(experts)?,
            offsets: comm.buffer_from(&offsets)?,
            lost: comm.buffer(shape.tokens)?,
            routes: comm.buffer(shape.choices())?,
            forwarded_routes: comm.buffer(shape.inboxes * shape.choices())?,
            nothing: comm.buffer(0)?,
        })
    }
}

/// Checks this rank's arguments, and returns the number of blocks that it uses.
fn check_arguments(comm: &Communicator, options: &MoeOptions, format: DataType) -> Result<usize> {
    if !matches!(format, DataType::Bf16 | DataType::F8E4M3) {
        fail!(
            InvalidInput,
            "experts cannot get their tokens as {format}, but only as Bf16 or F8E4M3"
        );
    }
    options.check()?;
    Ok(plan::blocks(comm, options.sms)?.min(state::MAX_BLOCKS))
}

impl UntypedMoe {
    /// As [`Moe::new`](crate::Moe::new). Experts get their tokens as `format`, which is `Bf16` or `F8E4M3`.
    pub fn new(
        comm: &Communicator,
        team: &Team,
        options: &MoeOptions,
        format: DataType,
    ) -> Result<Self> {
        let checked = check_arguments(comm, options, format);
        let common = format!("{:?} for {format}", MoeOptions { sms: None, ..*options });
        let blocks = plan::check_members_agree(comm, team, "`Moe`", common, checked)?;
        let is_fp8 = format == DataType::F8E4M3;

        let mut direct_members = Vec::new();
        for (member, &rank) in team.world_ranks().iter().enumerate() {
            if comm.placement().paths[rank] == Transport::Direct {
                direct_members.push(member);
            }
        }
        let direct_members = plan::allgather(comm, team, direct_members)?;
        let forwarders = Forwarders::new(&direct_members, options.is_prefill);
        let threads = plan::threads(comm, THREADS);
        let layout = Layout::new(options, team, &forwarders, is_fp8, threads, comm.timeout());
        let Layout { shape, rows, staging_bytes } = plan::share_outcome(comm, layout)?;

        comm.load_kernels(&MOE_KERNELS)?;
        let signals = comm.reserve_signals(message::ALL)?;
        let staging = comm.window(staging_bytes)?;
        let state = comm.window::<u64>(state::WORDS)?;
        let counter = CallCounter::word(&state, 8 * state::CALLS);
        let calls = plan::share_outcome(comm, PlanCalls::new(comm, team, counter))?;
        let moe = Self {
            received: comm.window_untyped(Memory::Device, format.layout(), rows * shape.pitch)?,
            scales: comm.window(rows * shape.scales)?,
            origins: comm.window(rows)?,
            outputs: comm.window(rows * shape.pitch)?,
            own: plan::share_outcome(comm, LocalBuffers::new(comm, &shape, &staging))?,
            threads,
            team: team.clone(),
            order: CallOrder::default(),
            masked: Vec::new(),
            described: ["dispatch", "combine"]
                .map(|name| calls.describe(format_args!("MoE `{name}`"))),
            calls,
            shape,
            is_fp8,
            rows,
            blocks,
            forwarders,
            signals,
            staging,
            state,
        };
        moe.write_tables()?;
        Ok(moe)
    }

    /// As [`Moe::mask`](crate::Moe::mask).
    pub fn mask(&mut self, ranks: &[usize]) -> Result<()> {
        let members = self.team.world_ranks();
        let me = self.team.rank();
        if ranks.contains(&members[me]) {
            fail!(InvalidInput, "rank {} cannot mask itself", members[me]);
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
        self.state.write(state::MASKS_TO_COMPARE, &[(hash as u32 >> 1).max(1).into()])?;
        self.state.write(state::HAS_MASKED, &[1])?;
        self.write_tables()
    }

    /// Gives the kernels the forwarders and the masked members. Those that kernels have masked stay so.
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

    /// As [`Moe::local_experts`](crate::Moe::local_experts).
    pub fn local_experts(&self) -> Range<usize> {
        self.shape.first_expert(self.shape.member)..self.shape.first_expert(self.shape.member + 1)
    }

    /// As [`Moe::rows`](crate::Moe::rows).
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// As [`Moe::pitch`](crate::Moe::pitch).
    pub fn pitch(&self) -> usize {
        self.shape.pitch
    }

    /// As [`Moe::received`](crate::Moe::received).
    pub fn received(&self) -> &UntypedBuffer {
        &self.received
    }

    /// As [`Moe::scales`](crate::Moe::scales).
    pub fn scales(&self) -> &Buffer<f32> {
        &self.scales
    }

    /// As [`Moe::origins`](crate::Moe::origins).
    pub fn origins(&self) -> &Buffer<[u32; 2]> {
        &self.origins
    }

    /// As [`Moe::counts`](crate::Moe::counts).
    pub fn counts(&self) -> &Buffer<u32> {
        &self.own.counts
    }

    /// As [`Moe::offsets`](crate::Moe::offsets).
    pub fn offsets(&self) -> &Buffer<u32> {
        &self.own.offsets
    }

    /// As [`Moe::outputs`](crate::Moe::outputs).
    pub fn outputs(&self) -> &Buffer<Bf16> {
        &self.outputs
    }

    /// As [`Moe::lost`](crate::Moe::lost).
    pub fn lost(&self) -> &Buffer<u32> {
        &self.own.lost
    }

    /// As [`Moe::bytes`](crate::Moe::bytes).
    pub fn bytes(&self) -> usize {
        let routes = self.own.routes.len() + self.own.forwarded_routes.len();
        let row =
            self.shape.pitch * (self.received.element().size() + 2) + 4 * self.shape.scales + 8;
        self.rows * row + self.staging.len() + routes * size_of::<Route>()
    }
}

impl std::fmt::Debug for UntypedMoe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Moe({} experts on {:?})", self.shape.experts, self.team)
    }
}
