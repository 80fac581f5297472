//! The launch of a dispatch or a combine, or of one of their halves: its grid, its program and its arguments.

use super::halves::Halves;
use super::inputs::{DispatchInput, overlap};
use super::layout::BATCH_BYTES;
use super::plan::UntypedMoe;
use gin_host::{DescribedCall, Grid, Result, Stream, UntypedBuffer, UntypedWindow};
use gin_moe_kernels::combine::{moe_combine, moe_combine_direct, moe_combine_unfenced};
use gin_moe_kernels::dispatch::{moe_dispatch, moe_dispatch_direct};
use gin_moe_kernels::divisor::Divisor;
use gin_moe_kernels::launch::HEADER_BYTES;
use gin_moe_kernels::outputs::place;
use gin_moe_kernels::plan::input::{
    CHOSEN_IDS, FP8_TOKENS, KEEPS_OWN_OUTPUTS, SAVED_ROUTING, UNWEIGHTED,
};
use gin_moe_kernels::plan::work::{COMPLETES_ROWS, FIRST_STAGE, QUICK};
use gin_moe_kernels::plan::{Program, Runs, Split};
use gin_moe_kernels::route::Route;
use gin_moe_kernels::saved::moe_save_routing;
use gin_moe_kernels::shares::PATIENCE;
use gin_moe_kernels::state::phase;
use std::time::Duration;

/// The channels of a batch of tokens. With more, the blocks read and write in bursts that the L2 cache cannot absorb.
const BATCH_CHANNELS: usize = 22 << 10;
/// The runs for which a combine takes another block. A few tokens are spread thinly, since one SM would take
/// long to read all of a token's rows.
const RUNS_PER_BLOCK: usize = 4;
const RUNS_PER_WARP: usize = 6;
/// A rank pushes its outputs with no fence if those for its own tokens have at most this many bytes. More would
/// leave a GPU's L2 cache, and emptying their rows again would then cost more than the fence.
const UNFENCED_BYTES: usize = 8 << 20;
/// A block waits for its leader 1 ns longer for each this many bytes of the launch's rows. A lone block moves them
/// about ten times as fast, so giving up adds at most a tenth to the wait.
const BYTES_PER_NS_OF_PATIENCE: usize = 4;
const MOST_PATIENCE: Duration = Duration::from_secs(1);

/// The arguments of a combine.
#[derive(Clone, Copy)]
pub(super) struct CombineInput<'a> {
    /// The window that is read in place, unless it is the plan's own.
    pub window: Option<&'a UntypedWindow>,
    /// The caller's outputs. It is empty if they are in place, and in a second half.
    pub private: &'a UntypedBuffer,
    /// An unweighted combine has none. They are empty in a second half, which uses those that the first has kept.
    pub weights: Option<&'a UntypedBuffer>,
    /// It is empty in a first half.
    pub sums: &'a UntypedBuffer,
    pub count: usize,
}

/// Queues the launch of a call.
#[derive(Clone, Copy)]
pub(super) struct Launcher<'a> {
    pub moe: &'a UntypedMoe,
    pub stream: &'a Stream,
}

impl UntypedMoe {
    /// Whether any two members need the network.
    fn uses_network(&self) -> bool {
        self.shape.inboxes != 0
    }

    /// Whether launches may try the short way. There, no leader can mask a member before the blocks go on.
    fn may_be_quick(&self) -> bool {
        !self.uses_network()
            && self.shape.masks_failures == 0
            && self.shape.members.max(self.shape.topk) <= 32
            && self.shape.rank_stride != 0
    }

    /// The number of tokens that the inboxes have room for.
    fn inbox_places(&self) -> usize {
        self.shape.inboxes * self.shape.tokens
    }

    /// As many of the `wanted` blocks as the plan may use, and at least one.
    pub(super) fn blocks_for(&self, wanted: usize) -> usize {
        self.blocks.min(wanted).max(1)
    }

    /// The size of batch that divides `tokens` most evenly among the plan's blocks. It is one, or at most `most`.
    fn batch_for(&self, tokens: usize, most: usize) -> usize {
        let per_block = tokens.div_ceil(self.blocks).max(1);
        per_block.div_ceil(per_block.div_ceil(most.max(1)))
    }

    /// How to divide the sums of that many `tokens` among that many `warps`. Its split has yet to be filled in.
    fn runs_for(&self, tokens: usize, warps: usize) -> Runs {
        let shape = &self.shape;
        // Each warp gets one run if that is enough. Otherwise it gets several, so that all end at about the same time.
        let wanted_runs = if tokens <= warps { warps } else { RUNS_PER_WARP * warps };
        let pieces = match shape.topk {
            ..=32 => shape.sum_pieces.div_ceil((wanted_runs / tokens.max(1)).max(1)),
            _ => 1,
        };
        let per_token = Divisor::new(shape.sum_pieces.div_ceil(pieces));
        Runs { per_token, pieces: pieces as u32, ..Runs::default() }
    }

    /// The grid of a kernel that needs that many bytes of shared memory after its header.
    fn grid(&self, blocks: usize, shared_bytes: usize) -> Grid {
        Grid::new(blocks, self.threads)
            .shared_bytes(HEADER_BYTES + shared_bytes)
            .independent_blocks()
    }

    /// The label and the program of a launch of those `halves` of a `call`. The call leads from the first of the
    /// `phases`, through the second, to the third. Its rows have `row_bytes`.
    fn program(
        &self,
        call: DescribedCall,
        halves: Halves,
        [before, between, after]: [u32; 3],
        row_bytes: usize,
    ) -> (DescribedCall, Program) {
        // Members may differ in whether they split a call into halves, so its description does not say.
        let is_second = halves == Halves::Second;
        let call = call.part(is_second.into());
        let bytes = self.shape.choices() * row_bytes;
        let for_rows = Duration::from_nanos((bytes / BYTES_PER_NS_OF_PATIENCE) as u64);
        let patience = PATIENCE + for_rows.min(MOST_PATIENCE).min(self.timeout / 8);
        let program = Program {
            label: call.label(),
            after: 1 << if is_second { between } else { before },
            next: if halves == Halves::First { between } else { after },
            work: halves.work(),
            patience_ns: patience.as_nanos() as u32,
            ..Program::default()
        };
        (call, program)
    }
}

impl Launcher<'_> {
    /// Queues those `halves` of a dispatch. A second half has no `input`.
    pub fn dispatch(self, halves: Halves, input: DispatchInput) -> Result<()> {
        let Self { moe, stream } = self;
        let shape = &moe.shape;
        let phases = [phase::IDLE, phase::SENT, phase::RECEIVED];
        let (call, mut program) = moe.program(moe.described[0], halves, phases, shape.record);
        let sends = halves != Halves::Second;
        let receives = halves != Halves::First;
        program.input = moe.first_half.form(halves, input.form, input.count);
        if sends {
            // The last dispatch may have had no combine.
            program.after |= 1 << phase::RECEIVED;
            program.input |= if shape.chosen.len != 0 { CHOSEN_IDS } else { 0 };
        } else {
            program.input &= SAVED_ROUTING;
        }

        let count = if sends { input.count } else { 0 };
        let places = if receives { moe.inbox_places() } else { 0 };
        let route_bytes = shape.topk * size_of::<Route>();
        // A batch has at most a thread for each choice, or in a quick launch a lane.
        let most_routed = moe.threads / shape.topk;
        let most_staged = BATCH_BYTES / (shape.record + route_bytes);
        let quick_batch = moe.batch_for(count, most_staged.min(32 / shape.topk));
        let completes_rows = receives && (shape.crosses_once != 0 || shape.column_stride != 0);
        let may_send_quickly = (shape.expert_map.len == 0 || count <= quick_batch * moe.blocks)
            && input.form & FP8_TOKENS == 0
            && shape.hidden == shape.pitch
            && shape.records_out.len == 0;
        let is_quick = moe.may_be_quick()
            && shape.is_ordered == 0
            && moe.own.counts.len() <= moe.threads
            && if sends { may_send_quickly } else { !completes_rows };
        let most_sent = most_staged.min(most_routed).min(BATCH_CHANNELS / shape.pitch);
        let batch = if is_quick { quick_batch } else { moe.batch_for(count, most_sent) };
        let forwarded_batch = moe.batch_for(places, most_routed);
        let mut blocks =
            moe.blocks_for(count.div_ceil(batch).max(places.div_ceil(forwarded_batch)));
        if completes_rows {
            program.work |= COMPLETES_ROWS;
            blocks = moe.blocks;
        }
        let records = if shape.records_out.len == 0 { batch * shape.record } else { 0 };
        let grid = moe.grid(blocks, batch.max(forwarded_batch) * route_bytes + records);

        program.work |= if is_quick { QUICK } else { 0 };
        program.count = count as u32;
        program.step_tokens = input.count as u32;
        program.batch = batch as u32;
        program.forwarded_batch = forwarded_batch as u32;
        program.scale_stride = input.scale_stride;
        let args = arguments!(
            moe,
            program,
            input.tokens,
            input.scales,
            input.ids,
            input.weights,
            &moe.own.routes,
            &moe.own.counts,
            &moe.own.offsets,
            &moe.received,
            &moe.scales,
            &moe.origins,
            &moe.labels.scale_columns,
            &moe.labels.row_weights,
            &moe.labels.row_ids,
            &moe.labels.expert_counts,
            &moe.labels.source_counts,
            &moe.labels.source_offsets,
        );
        match moe.uses_network() {
            true => moe.calls.launch::<moe_dispatch>(stream, &call, grid, args),
            false => moe.calls.launch::<moe_dispatch_direct>(stream, &call, grid, args),
        }
    }

    /// Queues those `halves` of a combine.
    pub fn combine(self, halves: Halves, input: CombineInput) -> Result<()> {
        let Self { moe, stream } = self;
        let shape = &moe.shape;
        let row_bytes = 2 * shape.pitch;
        let call = input.window.map_or(moe.described[1], |window| moe.describe_combine(window));
        let phases = [phase::RECEIVED, phase::OUTPUTS_READY, phase::IDLE];
        let (call, mut program) = moe.program(call, halves, phases, row_bytes);
        let sends = halves != Halves::Second;
        let forwards = sends && moe.uses_network() && shape.is_prefill != 0;
        let tokens = if halves == Halves::First { 0 } else { input.count };
        // Forwarders and a second half need the weights after the caller may have changed them.
        let kept = if halves == Halves::First || forwards { input.count } else { 0 };
        let moves_rows = !input.private.is_empty() || sends && moe.uses_network();
        if halves == Halves::Both && !moves_rows {
            program.work &= !FIRST_STAGE;
        }

        // Peers may write the next step's rows as soon as they have this rank's notice.
        let reads_own_rows = overlap(input.private, &moe.received);
        let pushing_warps = moe.blocks * (shape.warps.get() - 1);
        let is_unfenced = !input.private.is_empty()
            && shape.unfenced_returns.len != 0
            && moe.may_be_quick()
            && !reads_own_rows
            && !overlap(input.private, input.sums)
            && input.count * shape.returns_per_token * row_bytes <= UNFENCED_BYTES
            && tokens <= pushing_warps;
        let own_place = match input.private.is_empty() || shape.returns_per_token == 0 {
            true => place::IN_PLACE,
            false if is_unfenced => place::UNFENCED,
            false => place::PUSHED,
        };
        program.place = moe.first_half.form(halves, own_place, input.count);

        let warps = if is_unfenced { pushing_warps } else { moe.blocks * shape.warps.get() };
        program.own_runs = moe.runs_for(tokens, warps);
        let runs = tokens * program.own_runs.per_token.get();
        let mut blocks = moe.blocks_for(
            runs.div_ceil(RUNS_PER_BLOCK.min(shape.warps.get()))
                .max((kept * shape.topk).div_ceil(moe.threads)),
        );
        if is_unfenced && halves == Halves::Both {
            // Other members may have more tokens than this rank.
            blocks = blocks.max(moe.blocks / 4);
        } else if moves_rows {
            blocks = moe.blocks;
        }
        program.own_runs.split = Split::new(runs, blocks);
        if forwards {
            let split = Split::new(moe.inbox_places(), blocks);
            program.forwarded_runs = Runs { split, ..moe.runs_for(moe.inbox_places(), warps) };
        }

        if is_unfenced || moe.may_be_quick() && halves != Halves::First && runs <= warps {
            program.work |= QUICK;
        }
        if halves == Halves::Both && !reads_own_rows && !overlap(input.private, input.sums) {
            program.input |= if input.private.is_empty() { 0 } else { KEEPS_OWN_OUTPUTS };
        }
        program.input |= if input.weights.is_none() { UNWEIGHTED } else { 0 };
        program.count = kept as u32;
        program.step_tokens = input.count as u32;
        let args = arguments!(
            moe,
            program,
            input.weights.unwrap_or(&moe.own.nothing),
            &moe.own.routes,
            input.window.unwrap_or(moe.outputs.untyped()),
            input.sums,
            &moe.own.lost,
            input.private,
            &moe.own.counts,
            &moe.own.offsets,
        );
        let grid = moe.grid(blocks, 0);
        if moe.uses_network() {
            moe.calls.launch::<moe_combine>(stream, &call, grid, args)
        } else if shape.unfenced_returns.len == 0 {
            moe.calls.launch::<moe_combine_direct>(stream, &call, grid, args)
        } else {
            moe.calls.launch::<moe_combine_unfenced>(stream, &call, grid, args)
        }
    }

    /// Queues the saving of the latest dispatch, which had `count` tokens.
    pub fn save_routing(self, count: usize, routing: &UntypedBuffer) -> Result<()> {
        let moe = self.moe;
        let program = Program { count: count as u32, ..Program::default() };
        let args =
            arguments!(moe, program, &moe.own.counts, &moe.own.offsets, &moe.origins, routing);
        let grid = moe.grid(moe.blocks_for((count * moe.shape.topk).div_ceil(moe.threads)), 0);
        moe.calls.launch_without_waits::<moe_save_routing>(self.stream, grid, args)
    }
}
