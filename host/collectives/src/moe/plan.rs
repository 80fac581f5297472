//! The MoE plan: making it, its memory, masking members, and moving experts.

use super::expert_map::ExpertMap;
use super::forwarders::Forwarders;
use super::halves::FirstHalf;
use super::handles::{CallOrder, Half};
use super::labels::LabelBuffers;
use super::layout::Layout;
use super::options::{MoeOptions, ScaleFormat};
use crate::kernels::MOE_KERNELS;
use crate::plan::{self, InPlace};
use gin_base::fail;
use gin_device::Bf16;
use gin_device::Kernel;
use gin_host::{
    Buffer, CallCounter, Communicator, DataType, DescribedCall, Memory, Monitor, PlanCalls, Result,
    Signals, Team, Transport, UntypedBuffer, UntypedWindow, Window,
};
use gin_moe_kernels::combine::{moe_combine, moe_combine_direct};
use gin_moe_kernels::messages::message;
use gin_moe_kernels::plan::{Area, CURSOR_STRIDE, Peer, Shape};
use gin_moe_kernels::route::Route;
use gin_moe_kernels::state::phase;
use gin_moe_kernels::{saved, state, unfenced};
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

/// The words that the host writes at a time where it fills the plan's memory.
const FILL_WORDS: usize = 1 << 18;

/// A [`Moe`](crate::Moe) whose token format is known only at run time, as in a binding to another language.
///
/// Its calls take the same data: BF16 tokens, outputs and sums, `i32` ids and `f32` weights. Each buffer
/// has been made with elements of that size, or with bytes.
pub struct UntypedMoe {
    pub(super) shape: Shape,
    pub(super) is_fp8: bool,
    has_packed_scales: bool,
    pub(super) rows: usize,
    /// The most blocks of a launch, which `set_sms` can lower from `most_blocks`.
    pub(super) blocks: usize,
    most_blocks: usize,
    pub(super) threads: usize,
    /// The communicator's.
    pub(super) timeout: Duration,
    team: Team,
    monitor: Monitor,
    forwarders: Forwarders,
    in_place: InPlace,
    /// The world ranks that `mask` has left out, in that order.
    masked: Vec<usize>,
    expert_map: ExpertMap,
    pub(super) order: CallOrder,
    pub(super) first_half: FirstHalf,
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
    pub(super) labels: LabelBuffers,
}

/// The plan's memory that no peer reaches.
pub(super) struct LocalBuffers {
    /// By member.
    pub peers: Buffer<Peer>,
    pub counts: Buffer<u32>,
    pub offsets: Buffer<u32>,
    pub lost: Buffer<u32>,
    /// Where each choice of this rank's tokens went, and then each choice in its inboxes.
    pub routes: Buffer<Route>,
    /// An empty argument, for the launches that need no ids, weights or outputs from the caller.
    pub nothing: Buffer<u8>,
    /// Empty too. It stands for the scales in the form that the plan does not have.
    no_scales: Buffer<f32>,
}

impl LocalBuffers {
    /// It also sets the experts' cursors, and empties the rows for unfenced outputs. In prefill the experts have no room
    /// until a dispatch packs them.
    fn new(comm: &Communicator, shape: &Shape, staging: &Window<u8>) -> Result<Self> {
        let experts = shape.partition.count(shape.member);
        let room = if shape.is_prefill != 0 { 0 } else { shape.capacity };
        let mut offsets = Vec::new();
        let mut cursors = vec![0; experts * CURSOR_STRIDE];
        for expert in 0..experts {
            let offset = expert * room.next_multiple_of(shape.alignment);
            offsets.push(offset as u32);
            cursors[expert * CURSOR_STRIDE] = ((offset + room) << 32 | offset) as u64;
        }
        staging.write(shape.cursors.start, bytemuck::cast_slice(&cursors))?;
        let Area { start, len } = shape.unfenced_returns;
        let empty = vec![unfenced::EMPTY; FILL_WORDS.min(len / 4)];
        let empty: &[u8] = bytemuck::cast_slice(&empty);
        for done in (0..len).step_by(4 * FILL_WORDS) {
            staging.write(start + done, &empty[..empty.len().min(len - done)])?;
        }
        Ok(Self {
            peers: comm.buffer(shape.members)?,
            counts: comm.buffer(experts)?,
            offsets: comm.buffer_from(&offsets)?,
            lost: comm.buffer(shape.tokens)?,
            routes: comm.buffer((1 + shape.inboxes) * shape.choices())?,
            nothing: comm.buffer(0)?,
            no_scales: comm.buffer(0)?,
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
    options.check(format == DataType::F8E4M3)?;
    Ok(plan::blocks(comm, options.sms)?.min(state::MAX_BLOCKS))
}

/// A hash of `text` that is the same in every process. It is not zero, and has 31 bits.
fn hash(calls: &PlanCalls, text: std::fmt::Arguments) -> u32 {
    (calls.describe(text).label().signature as u32 >> 1).max(1)
}

impl UntypedMoe {
    /// As [`Moe::new`](crate::Moe::new). Experts get their tokens as `format`, which is `Bf16` or `F8E4M3`.
    pub fn new(
        comm: &Communicator,
        team: &Team,
        options: &MoeOptions,
        format: DataType,
    ) -> Result<Self> {
        let options = &options.with_implied();
        let checked = check_arguments(comm, options, format);
        let common = format!("{:?} for {format}", MoeOptions { sms: None, ..*options });
        let mut blocks = plan::check_members_agree(comm, team, "`Moe`", common, checked)?;
        let is_fp8 = format == DataType::F8E4M3;

        let mut direct_members = Vec::new();
        for (member, &rank) in team.world_ranks().iter().enumerate() {
            if comm.placement().paths[rank] == Transport::Direct {
                direct_members.push(member);
            }
        }
        let on_other_gpus = match comm.sms() {
            Some(_) => direct_members.len().saturating_sub(comm.ranks_on_device()),
            None => 0,
        };
        let (direct_members, on_other_gpus): (Vec<_>, Vec<_>) =
            plan::allgather(comm, team, (direct_members, on_other_gpus))?.into_iter().unzip();
        let on_other_gpus = on_other_gpus.into_iter().min().unwrap_or(0);
        let forwarders = Forwarders::new(&direct_members, options.is_prefill);
        if let Some(sms) = comm.sms()
            && forwarders.most_inboxes() != 0
        {
            // Many blocks wait for the network, and must leave room for the kernel that copies staged data.
            blocks = blocks.min(sms - sms.div_ceil(8)).max(1);
        }
        let threads = match forwarders.most_inboxes() {
            0 => plan::threads(comm, moe_combine_direct::MAX_THREADS),
            _ => plan::threads(comm, moe_combine::MAX_THREADS),
        };
        let layout =
            Layout::new(options, team, &forwarders, is_fp8, threads, on_other_gpus, comm.timeout());
        let layout = plan::share_outcome(comm, layout)?;
        let Layout { mut shape, rows, staging_bytes, .. } = layout;

        comm.load_kernels(&MOE_KERNELS)?;
        let signals = comm.reserve_signals(message::ALL)?;
        let staging = comm.window(staging_bytes)?;
        let state = comm.window::<u64>(state::words(shape.members))?;
        let counter = CallCounter::word(&state, 8 * state::CALLS);
        let calls = plan::share_outcome(comm, PlanCalls::new(comm, team, counter))?;
        let slots = &mut shape.slots;
        let kind = (team.world_ranks(), team.rank(), slots.count, shape.topk, shape.is_by_rank);
        slots.routing_kind = hash(&calls, format_args!("{kind:?} {}", slots.experts));
        slots.plan_id = hash(&calls, format_args!("{calls:?}"));
        let expert_map = match options.expert_slots {
            Some(slots) => ExpertMap::even(options.experts, slots, shape.members),
            None => ExpertMap::default(),
        };
        let moe = Self {
            received: comm.window_untyped(Memory::Device, format.layout(), rows * shape.pitch)?,
            scales: comm.window(rows * shape.scales.words())?,
            origins: comm.window(rows)?,
            outputs: comm.window(rows * shape.pitch)?,
            own: plan::share_outcome(comm, LocalBuffers::new(comm, &shape, &staging))?,
            labels: LabelBuffers::new(comm, &layout)?,
            has_packed_scales: options.scale_format == ScaleFormat::Ue8m0,
            expert_map,
            threads,
            timeout: comm.timeout(),
            first_half: FirstHalf::default(),
            team: team.clone(),
            monitor: comm.monitor(),
            order: CallOrder::default(),
            masked: Vec::new(),
            described: ["dispatch", "combine"]
                .map(|name| calls.describe(format_args!("MoE `{name}`"))),
            calls,
            shape,
            is_fp8,
            rows,
            blocks,
            most_blocks: blocks,
            forwarders,
            in_place: InPlace::new(comm),
            signals,
            staging,
            state,
        };
        moe.write_tables()?;
        if options.expert_slots.is_some() {
            moe.write_expert_map(moe.expert_map())?;
        }
        Ok(moe)
    }

    /// As [`Moe::mask`](crate::Moe::mask).
    pub fn mask(&mut self, ranks: &[usize]) -> Result<()> {
        let members = self.team.world_ranks();
        let me = self.team.rank();
        if ranks.contains(&members[me]) {
            fail!(InvalidInput, "rank {} cannot mask itself", members[me]);
        }
        self.check_none_can_return(ranks)?;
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
        self.compare_in_next_call()?;
        self.state.write(state::HAS_MASKED, &[1])?;
        self.write_tables()
    }

    /// Fails if one of `ranks` could still put this round's outputs here after it was masked, where they might replace
    /// a later round's. A direct member is evicted, but nothing stops the puts of a remote one that is running.
    /// The members of its own node refuse it too, so that all agree.
    fn check_none_can_return(&self, ranks: &[usize]) -> Result<()> {
        // Only this word is read, since faster members may be storing their notices in the others.
        let mut tickets = [0];
        self.state.read(state::TICKETS, &mut tickets)?;
        let is_due = match state::phase_of(tickets[0]) {
            phase::IDLE => false,
            // In prefill, a forwarder first needs this rank's weights.
            phase => self.shape.is_prefill == 0 || phase == phase::OUTPUTS_READY,
        };
        for peer in self.own.peers.to_vec()? {
            let rank = peer.rank as usize;
            let is_running = peer.is_masked == 0 && !self.monitor.has_failed(rank);
            if is_due && is_running && self.shape.inboxes != 0 && ranks.contains(&rank) {
                fail!(
                    InvalidInput,
                    "rank {rank} is still running, so across nodes it can be masked only after this step's combine"
                );
            }
        }
        Ok(())
    }

    /// As [`Moe::swap_outputs`](crate::Moe::swap_outputs).
    pub fn swap_outputs(&mut self, window: &mut Window<Bf16>) -> Result<()> {
        self.check_window(window.untyped())?;
        if matches!(self.order.due(), Some(Half::CombineReceive)) {
            fail!(InvalidInput, "the outputs cannot be swapped between the halves of a combine");
        }
        std::mem::swap(&mut self.outputs, window);
        self.described[1] = self.describe_combine(self.outputs.untyped());
        Ok(())
    }

    /// Fails unless the members can read their outputs from `window` in place.
    pub(super) fn check_window(&self, window: &UntypedWindow) -> Result<()> {
        let needed = self.rows * self.shape.pitch;
        let bytes = window.byte_lens();
        for &rank in self.team.world_ranks() {
            let len = bytes.get(rank).map_or(0, |&bytes| bytes as usize / size_of::<Bf16>());
            if len < needed {
                fail!(
                    InvalidInput,
                    "the window has {len} elements on rank {rank}, but the outputs need {needed}"
                );
            }
        }
        if !self.in_place.allows(window) {
            fail!(
                InvalidInput,
                "peers cannot read the window in place; pass it to `combine` as a buffer"
            );
        }
        Ok(())
    }

    /// A combine that reads another `window` than the one that the plan was made with.
    pub(super) fn describe_combine(&self, window: &UntypedWindow) -> DescribedCall {
        self.calls.describe(format_args!("MoE `combine` from window {}", window.id()))
    }

    /// As [`Moe::set_sms`](crate::Moe::set_sms).
    pub fn set_sms(&mut self, sms: usize) -> Result<()> {
        if sms == 0 {
            fail!(InvalidInput, "a collective needs at least one SM");
        }
        self.blocks = sms.min(self.most_blocks);
        Ok(())
    }

    /// Where work on the stream can read which members are masked. The result is `(table, first, stride)`, and the
    /// `u32` number `first + member * stride` of `table` is non-zero once that member is.
    pub fn mask_table(&self) -> (&UntypedBuffer, usize, usize) {
        let word = size_of::<u32>();
        (&self.own.peers, std::mem::offset_of!(Peer, is_masked) / word, size_of::<Peer>() / word)
    }

    /// As [`Moe::crosses_once`](crate::Moe::crosses_once).
    pub fn crosses_once(&self) -> bool {
        self.shape.crosses_once != 0
    }

    /// As [`Moe::set_expert_map`](crate::Moe::set_expert_map).
    pub fn set_expert_map(&mut self, experts: &[i32]) -> Result<()> {
        let slots = self.expert_map().len();
        if slots == 0 {
            fail!(InvalidInput, "an expert map needs a MoE plan that was made with `expert_slots`");
        } else if experts.len() != slots {
            let len = experts.len();
            fail!(InvalidInput, "the expert map has {len} slots, but the plan has {slots}");
        } else if experts == self.expert_map() {
            return Ok(());
        }
        let hash = self.write_expert_map(experts)?;
        let changes = self.expert_map.changes + 1;
        self.expert_map = ExpertMap { by_slot: experts.to_vec(), changes };
        self.calls.set_context(&format!("under expert map {changes} (hash {hash:08x})"));
        self.compare_in_next_call()
    }

    /// Checks a map, gives it to the kernels, and returns its hash.
    fn write_expert_map(&self, experts: &[i32]) -> Result<u32> {
        let hash = hash(&self.calls, format_args!("{experts:?}"));
        let table = ExpertMap::table(experts, self.shape.slots.experts as usize, hash)?;
        self.staging.write(self.shape.expert_map.start, bytemuck::cast_slice(&table))?;
        Ok(hash)
    }

    /// Has the members' next call compare their masked ranks and their expert maps.
    fn compare_in_next_call(&self) -> Result<()> {
        let hash = hash(&self.calls, format_args!("{:?} {:?}", self.masked, self.expert_map()));
        self.state.write(state::MASKS_TO_COMPARE, &[hash.into()])
    }

    /// Gives the kernels the forwarders and the masked members. Those that kernels have masked stay so.
    fn write_tables(&self) -> Result<()> {
        let me = self.team.rank();
        let mut peers = self.forwarders.peers(me, self.team.world_ranks());
        for (peer, on_device) in peers.iter_mut().zip(self.own.peers.to_vec()?) {
            peer.is_masked |= on_device.is_masked;
        }
        self.own.peers.write(0, &peers)?;
        self.staging
            .write(self.shape.senders.start, bytemuck::cast_slice(&self.forwarders.senders(me)))
    }

    /// As [`Moe::local_experts`](crate::Moe::local_experts).
    pub fn local_experts(&self) -> Range<usize> {
        let slots = &self.shape.slots.partition;
        slots.first(self.shape.member)..slots.first(self.shape.member + 1)
    }

    /// As [`Moe::expert_map`](crate::Moe::expert_map).
    pub fn expert_map(&self) -> &[i32] {
        &self.expert_map.by_slot
    }

    /// As [`Moe::routing_len`](crate::Moe::routing_len).
    pub fn routing_len(&self, count: usize) -> usize {
        count.saturating_mul(self.shape.topk).saturating_add(saved::HEADER_WORDS)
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
        if self.has_packed_scales { &self.own.no_scales } else { self.scale_words() }
    }

    /// As [`Moe::packed_scales`](crate::Moe::packed_scales).
    pub fn packed_scales(&self) -> &Buffer<u32> {
        let words = if self.has_packed_scales { self.scale_words() } else { &self.own.no_scales };
        words.typed().expect("`u32` has the size and the alignment of `f32`")
    }

    /// As [`Moe::scale_stride`](crate::Moe::scale_stride).
    pub fn scale_stride(&self) -> usize {
        self.labels.scale_stride
    }

    /// The scales that the experts get, in whichever format.
    fn scale_words(&self) -> &Buffer<f32> {
        if self.labels.scale_columns.is_empty() { &self.scales } else { &self.labels.scale_columns }
    }

    /// As [`Moe::origins`](crate::Moe::origins).
    pub fn origins(&self) -> &Buffer<[u32; 2]> {
        &self.origins
    }

    /// As [`Moe::counts`](crate::Moe::counts).
    pub fn counts(&self) -> &Buffer<u32> {
        if self.shape.is_by_rank != 0 { &self.labels.source_counts } else { &self.own.counts }
    }

    /// As [`Moe::offsets`](crate::Moe::offsets).
    pub fn offsets(&self) -> &Buffer<u32> {
        if self.shape.is_by_rank != 0 { &self.labels.source_offsets } else { &self.own.offsets }
    }

    /// As [`Moe::expert_counts`](crate::Moe::expert_counts).
    pub fn expert_counts(&self) -> &Buffer<u32> {
        if self.shape.is_by_rank != 0 { &self.labels.expert_counts } else { &self.own.counts }
    }

    /// As [`Moe::row_ids`](crate::Moe::row_ids).
    pub fn row_ids(&self) -> &Buffer<i32> {
        &self.labels.row_ids
    }

    /// As [`Moe::row_weights`](crate::Moe::row_weights).
    pub fn row_weights(&self) -> &Buffer<f32> {
        &self.labels.row_weights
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
        let routes = self.own.routes.len();
        let row = self.shape.pitch * (self.received.element().size() + 2)
            + 4 * self.shape.scales.words()
            + 8;
        self.rows * row + self.staging.len() + routes * size_of::<Route>() + self.labels.bytes()
    }
}

impl std::fmt::Debug for UntypedMoe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Moe({} experts on {:?})", self.shape.slots.experts, self.team)
    }
}
