//! The launches that make up each half of a dispatch and of a combine.
//!
//! In decode, each call is one launch, and so is each half. Prefill and ordered plans start a dispatch by
//! exchanging counts, and `routing` has the launches before and after it. Prefill waits in launches of one
//! block, since after a long wait a launch's last block may have to do the work of all the others.

use super::inputs::DispatchInput;
use super::layout::BATCH_BYTES;
use super::plan::UntypedMoe;
use gin_device::Kernel;
use gin_host::{Args, DescribedCall, Grid, Result, Stream, UntypedBuffer};
use gin_moe_kernels::combine::{moe_combine, moe_combine_direct};
use gin_moe_kernels::control::moe_control;
use gin_moe_kernels::control::step::{CLOSE, MASK_FAILED, PACK, SEND, TAKE_COUNTS, WAIT};
use gin_moe_kernels::dispatch::{
    moe_dispatch_bf16, moe_dispatch_bf16_direct, moe_dispatch_fp8, moe_dispatch_fp8_direct,
};
use gin_moe_kernels::divisor::Divisor;
use gin_moe_kernels::duplicates::moe_fill_duplicates;
use gin_moe_kernels::launch::HEADER_BYTES;
use gin_moe_kernels::messages::message::{
    COUNTS, FORWARDING_DONE, OUTPUTS_READY, READY, RETURNED, SENT,
};
use gin_moe_kernels::plan::input::{FP8_TOKENS, KEEPS_OWN_OUTPUTS, NO_TOKENS};
use gin_moe_kernels::plan::work::{FIRST_STAGE, QUICK, RECEIVES, SECOND_STAGE, SENDS};
use gin_moe_kernels::plan::{Program, Split};
use gin_moe_kernels::returns::moe_return;
use gin_moe_kernels::route::Route;
use gin_moe_kernels::state::phase;

/// The phases that a dispatch may start from.
const BETWEEN_ROUNDS: &[u32] = &[phase::IDLE, phase::RECEIVED];
/// The channels of a batch of tokens. With more, the blocks read and write in bursts that the L2 cache cannot absorb.
const BATCH_CHANNELS: usize = 22 << 10;
/// The runs for which a combine takes another block. A few tokens are spread thinly, since one SM would take
/// long to read all of a token's rows.
const RUNS_PER_BLOCK: usize = 4;
const RUNS_PER_WARP: usize = 6;

/// The halves of a call that are being queued.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Halves {
    First,
    Second,
    Both,
}

/// The place of one launch in its call.
#[derive(Clone, Copy)]
struct Launch {
    /// The phases that it may start from.
    after: &'static [u32],
    /// The phase that it leads to.
    next: u32,
    /// Bits of `gin_moe_kernels::plan::work`.
    work: u32,
}

/// The arguments of a combine.
#[derive(Clone, Copy)]
pub(super) struct CombineInput<'a> {
    /// The caller's outputs. It is empty if they are in place, and in a second half.
    pub private: &'a UntypedBuffer,
    /// It is empty in a second half, which uses those that the first has kept.
    pub weights: &'a UntypedBuffer,
    /// It is empty in a first half.
    pub sums: &'a UntypedBuffer,
    pub count: usize,
}

/// Queues the launches of a call.
#[derive(Clone, Copy)]
pub(super) struct Launcher<'a> {
    pub moe: &'a UntypedMoe,
    pub stream: &'a Stream,
}

impl Launch {
    /// A kernel that only does one `stage`, and leaves the rank in the `phase` that it found.
    fn within(phase: &'static [u32; 1], stage: u32) -> Self {
        Self { after: phase, next: phase[0], work: stage }
    }

    fn does(&self, work: u32) -> bool {
        self.work & work != 0
    }
}

impl UntypedMoe {
    /// Whether any two members need the network.
    fn uses_network(&self) -> bool {
        self.shape.inboxes != 0
    }

    fn is_prefill(&self) -> bool {
        self.shape.is_prefill != 0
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

    /// The grid of a kernel that needs that many bytes of shared memory after its header.
    fn grid(&self, blocks: usize, shared_bytes: usize) -> Grid {
        Grid::new(blocks, self.threads)
            .shared_bytes(HEADER_BYTES + shared_bytes)
            .independent_blocks()
    }

    /// The call that a launch belongs to. The phase that it starts from tells a call's launches apart.
    /// Members may differ in whether they split a call into halves, so its description does not say.
    fn call_of(&self, launch: Launch) -> DescribedCall {
        let [dispatch, combine] = &self.described;
        match launch.after[0] {
            _ if !launch.does(SENDS | RECEIVES) => dispatch.part(u16::MAX), // It begins no call.
            phase::IDLE => *dispatch,
            phase::RECEIVED => *combine,
            first @ (phase::REDUCING | phase::OUTPUTS_READY) => combine.part(first as u16),
            first => dispatch.part(first as u16),
        }
    }
}

/// Whether two buffers share any byte. Those on the application's memory can do so at an offset.
fn overlap(a: &UntypedBuffer, b: &UntypedBuffer) -> bool {
    let [a_start, b_start] = [a, b].map(|buffer| buffer.as_ptr().addr());
    a_start < b_start + b.byte_len() && b_start < a_start + a.byte_len()
}

/// The program of a `launch` of that `call`, for `count` tokens.
fn program(launch: Launch, call: &DescribedCall, count: usize) -> Program {
    let Launch { after, next, work } = launch;
    let after = after.iter().map(|phase| 1 << phase).sum();
    Program { label: call.label(), after, next, work, count: count as u32, ..Program::default() }
}

impl<'a> Launcher<'a> {
    /// Queues those `halves` of a dispatch. A second half has no `input`.
    pub fn dispatch(self, halves: Halves, mut input: DispatchInput<'a>) -> Result<()> {
        let moe = self.moe;
        let mut launch = Launch { after: &[phase::SENT], next: phase::SENT, work: 0 };
        if halves != Halves::Second {
            input = moe.choose(self.stream, input)?;
            launch.work = FIRST_STAGE | SENDS;
            launch.after = BETWEEN_ROUNDS;
            if moe.shape.exchanges_counts() {
                self.exchange_counts(input.count)?;
                launch.after = &[phase::SENDING];
            }
        }
        if halves == Halves::First {
            return self.deliver(launch, input);
        }

        if moe.uses_network() && moe.is_prefill() {
            if halves == Halves::Both {
                self.deliver(launch, input)?;
            }
            self.control(&[phase::SENT], &[WAIT + SENT], phase::FORWARDING, 0)?;
            let launch = Launch::within(&[phase::FORWARDING], SECOND_STAGE);
            self.deliver(
                launch,
                DispatchInput { form: input.form & NO_TOKENS, ..moe.no_input(0) },
            )?;
            let steps = [SEND + FORWARDING_DONE, WAIT + FORWARDING_DONE, CLOSE];
            self.control(&[phase::FORWARDING], &steps, phase::RECEIVED, 0)?;
        } else {
            launch.work |= RECEIVES | if moe.uses_network() { SECOND_STAGE } else { 0 };
            self.deliver(Launch { next: phase::RECEIVED, ..launch }, input)?;
        }
        if moe.shape.crosses_once != 0 {
            let args = arguments!(
                moe,
                Program::default(),
                &moe.own.counts,
                &moe.own.offsets,
                &moe.received
            );
            let grid = moe.grid(moe.blocks, 0);
            moe.calls.launch_without_waits::<moe_fill_duplicates>(self.stream, grid, args)?;
        }
        moe.label_rows(self.stream)
    }

    /// Queues those `halves` of a combine.
    pub fn combine(self, halves: Halves, input: CombineInput) -> Result<()> {
        let moe = self.moe;
        if moe.uses_network() && moe.is_prefill() {
            return self.combine_through_forwarders(halves, input);
        }
        let sends = FIRST_STAGE | SENDS;
        let mut launch = match halves {
            Halves::First => {
                let launch =
                    Launch { after: &[phase::RECEIVED], next: phase::OUTPUTS_READY, work: sends };
                return self.sum(launch, input);
            }
            Halves::Second => {
                Launch { after: &[phase::OUTPUTS_READY], next: phase::IDLE, work: RECEIVES }
            }
            Halves::Both => {
                let is_ready = input.private.is_empty() && !moe.uses_network();
                let work = RECEIVES | if is_ready { SENDS } else { sends };
                Launch { after: &[phase::RECEIVED], next: phase::IDLE, work }
            }
        };
        if moe.is_prefill() {
            self.sum(launch, input)?;
            launch = Launch::within(&[phase::IDLE], 0);
        }
        self.sum(Launch { work: launch.work | SECOND_STAGE, ..launch }, input)
    }

    /// Prefill's combine across nodes, in which each forwarder sums its node's outputs.
    fn combine_through_forwarders(self, halves: Halves, input: CombineInput) -> Result<()> {
        let moe = self.moe;
        if halves != Halves::Second {
            self.sum(Launch::within(&[phase::RECEIVED], FIRST_STAGE), input)?;
            let steps = [SEND + OUTPUTS_READY, WAIT + OUTPUTS_READY];
            self.control(&[phase::RECEIVED], &steps, phase::REDUCING, 0)?;
            let reducing = Launch::within(&[phase::REDUCING], SECOND_STAGE);
            self.sum(reducing, CombineInput { count: moe.inbox_places(), ..input })?;

            let call = moe.call_of(reducing);
            let grid = moe.grid(moe.blocks_for(moe.inbox_places().div_ceil(moe.threads)), 0);
            let args = arguments!(moe, program(reducing, &call, 0), &moe.own.routes);
            self.launch::<moe_return>(reducing, &call, grid, args)?;
        }
        let (after, steps, next): (&[u32], &[u8], _) = match halves {
            Halves::First => (&[phase::REDUCING], &[SEND + RETURNED], phase::OUTPUTS_READY),
            Halves::Second => (&[phase::OUTPUTS_READY], &[WAIT + RETURNED], phase::IDLE),
            Halves::Both => (&[phase::REDUCING], &[SEND + WAIT + RETURNED], phase::IDLE),
        };
        self.control(after, steps, next, 0)?;
        if halves != Halves::First {
            self.sum(Launch::within(&[phase::IDLE], SECOND_STAGE), input)?;
        }
        Ok(())
    }

    /// The control steps after which the members' rows are packed and free, for a dispatch of `count` tokens.
    fn exchange_counts(self, count: usize) -> Result<()> {
        let steps = [MASK_FAILED, TAKE_COUNTS, SEND + WAIT + COUNTS, PACK, SEND + WAIT + READY];
        let first = usize::from(self.moe.shape.masks_failures == 0);
        self.control(BETWEEN_ROUNDS, &steps[first..], phase::SENDING, count)
    }

    /// Launches at most seven control `steps`, which start from one of the phases `after` and lead to `next`.
    fn control(self, after: &'static [u32], steps: &[u8], next: u32, count: usize) -> Result<()> {
        let moe = self.moe;
        let launch = Launch { after, next, work: SENDS | RECEIVES };
        let call = moe.call_of(launch);
        // Threads with no member to wait for help to move what arrives through the proxy.
        let grid =
            Grid::new(1, moe.threads.min(moe_control::MAX_THREADS)).shared_bytes(HEADER_BYTES);
        let args = arguments!(
            moe,
            program(launch, &call, count),
            steps.iter().rev().fold(0, |steps, &step| steps << 8 | u64::from(step)),
            &moe.own.send_counts,
            &moe.own.counts,
            &moe.own.offsets,
            &moe.received,
            &moe.scales,
            &moe.origins,
            &moe.outputs,
        );
        self.launch::<moe_control>(launch, &call, grid, args)
    }

    /// Launches the dispatch kernel.
    fn deliver(self, launch: Launch, input: DispatchInput) -> Result<()> {
        let moe = self.moe;
        let shape = &moe.shape;
        let places = if launch.does(SECOND_STAGE) { moe.inbox_places() } else { 0 };
        let route_bytes = shape.topk * size_of::<Route>();
        let is_quick = moe.may_be_quick()
            && launch.after == BETWEEN_ROUNDS
            && input.form & FP8_TOKENS == 0
            && shape.hidden == shape.pitch
            && shape.records_out.len == 0
            && moe.own.counts.len() <= moe.threads;
        // A batch has at most a thread for each choice, or in a quick launch a lane.
        let most_routed = moe.threads / shape.topk;
        let most_sent =
            if is_quick { 32 / shape.topk } else { most_routed.min(BATCH_CHANNELS / shape.pitch) };
        let batch =
            moe.batch_for(input.count, most_sent.min(BATCH_BYTES / (shape.record + route_bytes)));
        let forwarded_batch = moe.batch_for(places, most_routed);
        let blocks =
            moe.blocks_for(input.count.div_ceil(batch).max(places.div_ceil(forwarded_batch)));
        let records = if shape.records_out.len == 0 { batch * shape.record } else { 0 };
        let grid = moe.grid(blocks, batch.max(forwarded_batch) * route_bytes + records);

        let call = moe.call_of(launch);
        let program = Program {
            batch: batch as u32,
            forwarded_batch: forwarded_batch as u32,
            input: input.form,
            scale_stride: input.scale_stride,
            work: launch.work | if is_quick { QUICK } else { 0 },
            ..program(launch, &call, input.count)
        };
        let args = arguments!(
            moe,
            program,
            input.tokens,
            input.scales,
            input.ids,
            &moe.own.routes,
            &moe.own.counts,
            &moe.own.offsets,
            &moe.received,
            &moe.scales,
            &moe.origins,
        );
        match (moe.is_fp8, moe.uses_network()) {
            (true, true) => self.launch::<moe_dispatch_fp8>(launch, &call, grid, args),
            (true, false) => self.launch::<moe_dispatch_fp8_direct>(launch, &call, grid, args),
            (false, true) => self.launch::<moe_dispatch_bf16>(launch, &call, grid, args),
            (false, false) => self.launch::<moe_dispatch_bf16_direct>(launch, &call, grid, args),
        }
    }

    /// Launches the combine kernel.
    fn sum(self, launch: Launch, input: CombineInput) -> Result<()> {
        let moe = self.moe;
        let shape = &moe.shape;
        let tokens = if launch.does(SECOND_STAGE) { input.count } else { 0 };
        // Each warp gets one run if that is enough. Otherwise it gets several, so that all end at about the same time.
        let warps = moe.blocks * shape.warps.get();
        let wanted_runs = if tokens <= warps { warps } else { RUNS_PER_WARP * warps };
        let run_pieces = match shape.topk {
            ..=32 => shape.sum_pieces.div_ceil((wanted_runs / tokens.max(1)).max(1)),
            _ => 1,
        };
        let runs_per_token = shape.sum_pieces.div_ceil(run_pieces);
        let runs = tokens * runs_per_token;
        // Forwarders and a second half need the weights after the caller may have changed them.
        let kept = if launch.does(FIRST_STAGE) && !launch.does(RECEIVES) { input.count } else { 0 };
        let moves_rows = !input.private.is_empty() || moe.uses_network() && !moe.is_prefill();
        let blocks = if launch.does(FIRST_STAGE) && moves_rows {
            moe.blocks
        } else {
            moe.blocks_for(
                runs.div_ceil(RUNS_PER_BLOCK.min(shape.warps.get()))
                    .max((kept * shape.topk).div_ceil(moe.threads)),
            )
        };

        let is_quick = moe.may_be_quick()
            && launch.does(RECEIVES)
            && launch.does(SECOND_STAGE)
            && runs <= warps;
        // The second stage writes the sums, and peers may write the next step's rows meanwhile.
        let keeps_own_outputs = launch.does(FIRST_STAGE)
            && launch.does(SECOND_STAGE)
            && !overlap(input.private, input.sums)
            && !overlap(input.private, &moe.received);
        let call = moe.call_of(launch);
        let program = Program {
            split: Split::new(runs, blocks),
            runs: Divisor::new(runs_per_token),
            run_pieces: run_pieces as u32,
            work: launch.work | if is_quick { QUICK } else { 0 },
            input: if keeps_own_outputs { KEEPS_OWN_OUTPUTS } else { 0 },
            ..program(launch, &call, kept)
        };
        let args = arguments!(
            moe,
            program,
            input.weights,
            &moe.own.routes,
            moe.outputs.untyped(),
            input.sums,
            &moe.own.lost,
            input.private,
            &moe.own.counts,
            &moe.own.offsets,
            &moe.origins,
        );
        match moe.uses_network() {
            true => self.launch::<moe_combine>(launch, &call, moe.grid(blocks, 0), args),
            false => self.launch::<moe_combine_direct>(launch, &call, moe.grid(blocks, 0), args),
        }
    }

    fn launch<K: Kernel>(
        self,
        launch: Launch,
        call: &DescribedCall,
        grid: Grid,
        args: impl Args<K::Params>,
    ) -> Result<()> {
        match launch.does(SENDS | RECEIVES) {
            true => self.moe.calls.launch::<K>(self.stream, call, grid, args),
            false => self.moe.calls.launch_without_waits::<K>(self.stream, grid, args),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{COUNTS, DispatchInput, Halves, Launcher, SEND, phase};
    use crate::{MoeOptions, UntypedMoe};
    use gin_device::Bf16;
    use gin_host::DataType;

    #[test]
    fn no_peer_is_told_of_tokens_whose_kernel_faulted() {
        let culprits = gin_host::run_local(2, &gin_host::Config::default(), |comm| {
            let options = MoeOptions::decode().tokens(2).hidden(8).topk(1).experts(2);
            let moe = UntypedMoe::new(comm, &comm.world()?, &options, DataType::Bf16)?;
            let stream = comm.stream();
            // The public calls would refuse rank 1's, which are too short.
            let tokens = comm.buffer::<Bf16>(16 - 8 * comm.rank())?;
            let ids = comm.buffer::<i32>(2)?;
            let input = DispatchInput { tokens: &tokens, ids: &ids, ..moe.no_input(2) };
            Launcher { moe: &moe, stream }.dispatch(Halves::Both, input)?;
            Ok::<_, gin_host::Error>(stream.synchronize().err().map(|error| error.culprit()))
        });
        assert_eq!(culprits.unwrap(), [Some(Some(1)), Some(None)]);
    }

    /// Rank 2's token reaches its forwarder, rank 0. But rank 1, which has the expert, finds rank 2 failed
    /// before it has that rank's counts.
    #[test]
    fn a_forwarder_passes_on_no_token_that_its_expert_has_not_counted() {
        let turn = std::sync::Barrier::new(3);
        let config = gin_host::Config::default().pretend_node_size(2);
        let counts = gin_host::run_local(3, &config, |comm| {
            let options = MoeOptions::prefill().tokens(1).hidden(8).topk(1).experts(3);
            let moe = UntypedMoe::new(
                comm,
                &comm.world()?,
                &options.mask_failures(true),
                DataType::Bf16,
            )?;
            let stream = comm.stream();
            let tokens = comm.buffer::<Bf16>(8)?;
            let ids = comm.buffer_from(&[1])?;
            if comm.rank() == 1 {
                Launcher { moe: &moe, stream }.control(
                    &[phase::SENDING, phase::IDLE],
                    &[SEND + COUNTS],
                    phase::IDLE,
                    0,
                )?;
                while comm.failed_ranks().is_empty() {
                    std::thread::yield_now();
                }
            }
            let count = usize::from(comm.rank() != 1);
            let sent = moe.dispatch_send(stream, &tokens, &ids, count)?;
            if comm.rank() != 2 {
                moe.dispatch_receive(stream, &sent)?;
            }
            let outcome = stream.synchronize();
            if comm.rank() == 2 {
                comm.monitor().abort();
            }
            turn.wait();
            outcome.and_then(|()| moe.counts().to_vec())
        });
        assert_eq!(counts.unwrap()[1], [1]);
    }

    /// Rank 2 sends its counts and then fails. Only its forwarder, rank 0, waits for it again. So rank 1, which
    /// has set a row aside for it, has masked nobody.
    #[test]
    fn an_ordered_row_that_never_comes_is_not_counted() {
        let turn = std::sync::Barrier::new(3);
        let config = gin_host::Config::default().pretend_node_size(2);
        let counts = gin_host::run_local(3, &config, |comm| {
            let options =
                MoeOptions::prefill().tokens(1).hidden(8).topk(1).experts(3).mask_failures(true);
            let moe = UntypedMoe::new(comm, &comm.world()?, &options, DataType::Bf16)?;
            let stream = comm.stream();
            let tokens = comm.buffer::<Bf16>(8)?;
            let ids = comm.buffer_from(&[1])?;
            let mut sent = None;
            if comm.rank() == 2 {
                moe.choose(stream, DispatchInput { ids: &ids, ..moe.no_input(1) })?;
                Launcher { moe: &moe, stream }.exchange_counts(1)?;
            } else {
                sent = Some(moe.dispatch_send(stream, &tokens, &ids, 1)?);
            }
            stream.synchronize()?;
            turn.wait();
            match sent {
                Some(sent) => _ = moe.dispatch_receive(stream, &sent)?,
                None => comm.monitor().abort(),
            }
            let outcome = stream.synchronize();
            turn.wait();
            Ok::<_, gin_host::Error>(outcome.and_then(|()| moe.counts().to_vec()).ok())
        });
        assert_eq!(counts.unwrap()[1], Some(vec![2]));
    }
}
