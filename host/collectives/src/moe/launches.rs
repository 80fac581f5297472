//! The launches that make up each half of a dispatch and of a combine.
//!
//! | Launches of a whole call | All members direct | Across the network |
//! |---|---|---|
//! | Decode dispatch | Dispatch | Control, dispatch, control, dispatch, control |
//! | Decode combine | Combine | Return, control, combine |
//!
//! A combine from the caller's own buffer starts with one more, which moves the outputs. Prefill and
//! ordered plans start by exchanging counts. `routing` has the launches before and after a dispatch.

use super::inputs::DispatchInput;
use super::plan::UntypedMoe;
use gin_device::Kernel;
use gin_host::{Args, Buffer, DescribedCall, Grid, Result, Stream, UntypedBuffer};
use gin_moe_kernels::combine::{moe_combine, moe_combine_direct};
use gin_moe_kernels::control::moe_control;
use gin_moe_kernels::control::step::{CLOSE, MASK_FAILED, PACK, SEND, TAKE_COUNTS, WAIT};
use gin_moe_kernels::dispatch::{
    moe_dispatch_bf16, moe_dispatch_bf16_direct, moe_dispatch_fp8, moe_dispatch_fp8_direct,
};
use gin_moe_kernels::divisor::Divisor;
use gin_moe_kernels::launch::HEADER_BYTES;
use gin_moe_kernels::messages::message::{
    COUNTS, FORWARDING_DONE, OUTPUTS_READY, READY, RETURNED, SENT,
};
use gin_moe_kernels::outputs::moe_send_outputs;
use gin_moe_kernels::plan::Program;
use gin_moe_kernels::plan::half::{RECEIVES, SENDS};
use gin_moe_kernels::plan::input::NO_TOKENS;
use gin_moe_kernels::returns::moe_return;
use gin_moe_kernels::route::Route;
use gin_moe_kernels::state::phase;

/// The phases that a dispatch may start from.
const BETWEEN_ROUNDS: &[u32] = &[phase::IDLE, phase::RECEIVED];

/// The place of one launch in its call.
#[derive(Clone, Copy)]
struct Stage {
    /// The phases that it may start from.
    after: &'static [u32],
    /// The phase that it leads to.
    next: u32,
    /// The halves of the call that a kernel which moves rows signals and waits for by itself.
    halves: u32,
}

/// Queues the launches of a call. It holds control steps back until another kernel has to follow
/// them, so that consecutive steps share one launch of the control kernel.
pub(super) struct LaunchBuilder<'a> {
    moe: &'a UntypedMoe,
    stream: &'a Stream,
    steps: Vec<u8>,
    /// Where the held steps start from and lead to.
    held: Stage,
    /// The tokens of a dispatch that starts by exchanging counts.
    count: usize,
    /// Whether that dispatch only sets up the routes.
    sends_no_tokens: bool,
}

impl Stage {
    /// A kernel that only moves rows, and leaves the rank in the phase that it found.
    fn within(phase: &'static [u32; 1]) -> Self {
        Self { after: phase, next: phase[0], halves: 0 }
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

    /// Whether forwarders take tokens for their whole node.
    fn forwards_within_nodes(&self) -> bool {
        self.uses_network() && self.is_prefill()
    }

    /// Whether `outputs` are the plan's own, which direct members can read.
    fn is_in_place(&self, outputs: &UntypedBuffer) -> bool {
        outputs.as_ptr() == self.outputs.as_ptr().cast()
    }

    /// As many of the `wanted` blocks as the plan may use, and at least one.
    pub(super) fn blocks_for(&self, wanted: usize) -> usize {
        self.blocks.min(wanted).max(1)
    }

    /// The grid of a kernel that moves rows.
    fn grid(&self, blocks: usize) -> Grid {
        let batch = self.shape.batch * self.shape.topk * size_of::<Route>();
        Grid::new(blocks, self.threads).shared_bytes(HEADER_BYTES + batch).independent_blocks()
    }

    /// The call that a launch belongs to. The phase that it starts from tells a call's launches apart.
    /// Members may differ in whether they split a call into halves, so its description does not say.
    fn call_of(&self, stage: Stage) -> DescribedCall {
        let [dispatch, combine] = self.described;
        match stage.after[0] {
            phase::IDLE => dispatch,
            phase::RECEIVED => combine,
            first @ (phase::REDUCING | phase::OUTPUTS_READY) => combine.part(first as u16),
            first => dispatch.part(first as u16),
        }
    }

    /// The program of a launch that signals or waits.
    fn signalling_program(&self, stage: Stage) -> Program {
        let Stage { after, next, halves } = stage;
        let after = after.iter().map(|phase| 1 << phase).sum();
        Program { label: self.call_of(stage).label(), after, next, halves, ..Program::default() }
    }

    /// The program of a kernel that moves the rows of `count` tokens, whose `blocks` share out `items`.
    fn program(&self, stage: Stage, count: usize, items: usize, blocks: usize) -> Program {
        let mut program = self.signalling_program(stage);
        program.count = count as u32;
        program.each = (items / blocks) as u32;
        program.extra = (items % blocks) as u32;
        if stage.halves == 0 {
            program.label.part = u16::MAX; // It begins no call, whatever its phase.
        }
        program
    }
}

impl<'a> LaunchBuilder<'a> {
    pub fn new(moe: &'a UntypedMoe, stream: &'a Stream) -> Self {
        Self {
            moe,
            stream,
            steps: Vec::new(),
            held: Stage::within(&[phase::IDLE]),
            count: 0,
            sends_no_tokens: false,
        }
    }

    pub fn dispatch(&mut self, input: DispatchInput) -> Result<()> {
        let input = self.moe.choose(self.stream, input)?;
        if self.moe.uses_network() {
            self.send_to_forwarders(input)?;
            return self.dispatch_receive();
        }
        self.dispatch_direct(input, SENDS | RECEIVES, phase::RECEIVED)?;
        self.moe.label_rows(self.stream)
    }

    pub fn dispatch_send(&mut self, input: DispatchInput) -> Result<()> {
        let input = self.moe.choose(self.stream, input)?;
        if !self.moe.uses_network() {
            return self.dispatch_direct(input, SENDS, phase::SENT);
        }
        self.send_to_forwarders(input)?;
        self.flush()
    }

    pub fn dispatch_receive(&mut self) -> Result<()> {
        let UntypedMoe { shape, own, .. } = self.moe;
        if !self.moe.uses_network() {
            let stage = Stage { after: &[phase::SENT], next: phase::RECEIVED, halves: RECEIVES };
            self.deliver(stage, self.moe.no_input(0), &own.routes)?;
            return self.moe.label_rows(self.stream);
        }
        self.control(&[phase::SENT], &[WAIT + SENT], phase::FORWARDING);
        // The tokens and their ids are in the inboxes.
        let places = shape.inboxes * shape.tokens;
        self.deliver(
            Stage::within(&[phase::FORWARDING]),
            self.moe.no_input(places),
            &own.forwarded_routes,
        )?;
        let steps: &[u8] = if self.moe.forwards_within_nodes() {
            &[SEND + FORWARDING_DONE, WAIT + FORWARDING_DONE, CLOSE]
        } else {
            &[CLOSE]
        };
        self.control(&[phase::FORWARDING], steps, phase::RECEIVED);
        self.flush()?;
        self.moe.label_rows(self.stream)
    }

    pub fn combine(
        &mut self,
        outputs: &UntypedBuffer,
        weights: &UntypedBuffer,
        sums: &UntypedBuffer,
        count: usize,
    ) -> Result<()> {
        if !self.moe.uses_network() && self.moe.is_in_place(outputs) {
            let stage =
                Stage { after: &[phase::RECEIVED], next: phase::IDLE, halves: SENDS | RECEIVES };
            return self.combine_direct(stage, weights, sums, count);
        }
        let kept = if self.moe.forwards_within_nodes() { count } else { 0 };
        self.send_outputs(outputs, weights, kept)?;
        self.receive_outputs(weights, sums, count)
    }

    pub fn combine_send(
        &mut self,
        outputs: &UntypedBuffer,
        weights: &UntypedBuffer,
        count: usize,
    ) -> Result<()> {
        self.send_outputs(outputs, weights, count)?;
        self.flush()
    }

    /// It uses the weights that the first half kept.
    pub fn combine_receive(&mut self, sums: &UntypedBuffer, count: usize) -> Result<()> {
        self.receive_outputs(&self.moe.own.nothing, sums, count)
    }

    /// Those `halves` of a dispatch among direct members, which lead to the phase `next`.
    fn dispatch_direct(&mut self, input: DispatchInput, halves: u32, next: u32) -> Result<()> {
        let mut after = BETWEEN_ROUNDS;
        if self.moe.shape.exchanges_counts() {
            self.prepare_rows(input);
            after = &[phase::SENDING];
        }
        self.deliver(Stage { after, next, halves }, input, &self.moe.own.routes)
    }

    /// The first half of a dispatch across the network.
    fn send_to_forwarders(&mut self, input: DispatchInput) -> Result<()> {
        self.prepare_rows(input);
        self.deliver(Stage::within(&[phase::SENDING]), input, &self.moe.own.routes)?;
        self.control(&[phase::SENDING], &[SEND + SENT], phase::SENT);
        Ok(())
    }

    /// The control steps after which the members' rows are free, and packed if counts are exchanged.
    fn prepare_rows(&mut self, input: DispatchInput) {
        let shape = &self.moe.shape;
        self.count = input.count;
        self.sends_no_tokens = input.form & NO_TOKENS != 0;
        let mut steps = Vec::new();
        if shape.masks_failures != 0 {
            steps.push(MASK_FAILED);
        }
        if shape.exchanges_counts() {
            steps.extend([TAKE_COUNTS, SEND + COUNTS, WAIT + COUNTS, PACK]);
        }
        steps.extend([SEND + READY, WAIT + READY]);
        self.control(BETWEEN_ROUNDS, &steps, phase::SENDING);
    }

    /// The first half of a combine. It keeps the weights of the first `kept` tokens.
    fn send_outputs(
        &mut self,
        outputs: &UntypedBuffer,
        weights: &UntypedBuffer,
        kept: usize,
    ) -> Result<()> {
        let UntypedMoe { shape, own, .. } = self.moe;
        if !self.moe.uses_network() {
            let stage =
                Stage { after: &[phase::RECEIVED], next: phase::OUTPUTS_READY, halves: SENDS };
            return self.move_outputs(stage, outputs, weights, kept);
        }
        if kept != 0 || !self.moe.is_in_place(outputs) {
            self.move_outputs(Stage::within(&[phase::RECEIVED]), outputs, weights, kept)?;
        }
        if self.moe.forwards_within_nodes() {
            let reducing = Stage::within(&[phase::REDUCING]);
            let places = shape.inboxes * shape.tokens;
            self.control(
                &[phase::RECEIVED],
                &[SEND + OUTPUTS_READY, WAIT + OUTPUTS_READY],
                phase::REDUCING,
            );
            self.sum(reducing, places, &own.nothing, &own.forwarded_routes, &own.nothing)?;
            self.send_back(reducing)?;
            self.control(&[phase::REDUCING], &[SEND + RETURNED], phase::OUTPUTS_READY);
        } else {
            self.send_back(Stage::within(&[phase::RECEIVED]))?;
            self.control(
                &[phase::RECEIVED],
                &[SEND + OUTPUTS_READY, SEND + RETURNED],
                phase::OUTPUTS_READY,
            );
        }
        Ok(())
    }

    /// The second half of a combine. With empty `weights`, it uses those that the first half kept.
    fn receive_outputs(
        &mut self,
        weights: &UntypedBuffer,
        sums: &UntypedBuffer,
        count: usize,
    ) -> Result<()> {
        let after = &[phase::OUTPUTS_READY];
        if !self.moe.uses_network() {
            let stage = Stage { after, next: phase::IDLE, halves: RECEIVES };
            return self.combine_direct(stage, weights, sums, count);
        }
        let steps: &[u8] = if self.moe.forwards_within_nodes() {
            &[WAIT + RETURNED]
        } else {
            &[WAIT + OUTPUTS_READY, WAIT + RETURNED]
        };
        self.control(after, steps, phase::IDLE);
        self.sum(Stage::within(&[phase::IDLE]), count, weights, &self.moe.own.routes, sums)
    }

    /// Waits for direct members' outputs, and sums them.
    fn combine_direct(
        &mut self,
        stage: Stage,
        weights: &UntypedBuffer,
        sums: &UntypedBuffer,
        count: usize,
    ) -> Result<()> {
        let routes = &self.moe.own.routes;
        if !self.moe.is_prefill() {
            return self.sum(stage, count, weights, routes, sums);
        }
        // After a long wait, a launch's leader does all its sums alone. Prefill has too many for that,
        // so one block waits in a launch of its own.
        self.sum(stage, 0, weights, routes, sums)?;
        self.sum(Stage::within(&[phase::IDLE]), count, weights, routes, sums)
    }

    /// Adds control `steps`, which start from one of the phases `after` and lead to `next`.
    fn control(&mut self, after: &'static [u32], steps: &[u8], next: u32) {
        if self.steps.is_empty() {
            self.held.after = after;
        }
        self.steps.extend(steps);
        self.held.next = next;
    }

    /// Launches the held control steps. There are at most seven, which leaves the kernel room for
    /// one of its own.
    fn flush(&mut self) -> Result<()> {
        let moe = self.moe;
        let steps = self.steps.drain(..).rev().fold(0, |steps, step| steps << 8 | u64::from(step));
        if steps == 0 {
            return Ok(());
        }
        // Threads with no member to wait for help to move what arrives through the proxy.
        let grid =
            Grid::new(1, moe.threads.min(moe_control::MAX_THREADS)).shared_bytes(HEADER_BYTES);
        let args = arguments!(
            moe,
            Program { count: self.count as u32, ..moe.signalling_program(self.held) },
            steps,
            &moe.own.send_counts,
            &moe.own.counts,
            &moe.own.offsets,
            &moe.received,
            &moe.scales,
            &moe.origins,
            &moe.outputs,
        );
        moe.calls.launch::<moe_control>(self.stream, &moe.call_of(self.held), grid, args)
    }

    /// Queues a kernel that moves rows, after the held control steps.
    fn launch<K: Kernel>(
        &mut self,
        stage: Stage,
        blocks: usize,
        args: impl Args<K::Params>,
    ) -> Result<()> {
        self.flush()?;
        let calls = &self.moe.calls;
        let grid = self.moe.grid(blocks);
        match stage.halves {
            0 => calls.launch_without_waits::<K>(self.stream, grid, args),
            _ => calls.launch::<K>(self.stream, &self.moe.call_of(stage), grid, args),
        }
    }

    /// Launches the dispatch kernel, for this rank's tokens or for those in its inboxes.
    fn deliver(
        &mut self,
        stage: Stage,
        input: DispatchInput,
        routes: &Buffer<Route>,
    ) -> Result<()> {
        let moe = self.moe;
        let blocks = moe.blocks_for(input.count);
        let program = moe.program(stage, input.count, input.count, blocks);
        let mut args = arguments!(
            moe,
            Program { input: input.form, scale_stride: input.scale_stride, ..program },
            input.tokens,
            input.scales,
            input.ids,
            routes,
            &moe.own.counts,
            &moe.own.offsets,
            &moe.received,
            &moe.scales,
            &moe.origins,
        );
        if self.sends_no_tokens {
            let shape = &mut args.0;
            shape.dispatch_pieces = Divisor::new(0);
        }
        match (moe.is_fp8, moe.uses_network()) {
            (true, true) => self.launch::<moe_dispatch_fp8>(stage, blocks, args),
            (true, false) => self.launch::<moe_dispatch_fp8_direct>(stage, blocks, args),
            (false, true) => self.launch::<moe_dispatch_bf16>(stage, blocks, args),
            (false, false) => self.launch::<moe_dispatch_bf16_direct>(stage, blocks, args),
        }
    }

    /// Launches the kernel that moves the caller's `outputs`, unless they are in place, and keeps the
    /// weights of `kept` tokens.
    fn move_outputs(
        &mut self,
        stage: Stage,
        outputs: &UntypedBuffer,
        weights: &UntypedBuffer,
        kept: usize,
    ) -> Result<()> {
        let moe = self.moe;
        let (outputs, blocks): (&UntypedBuffer, _) = match moe.is_in_place(outputs) {
            true => {
                (&moe.own.nothing, moe.blocks_for((kept * moe.shape.topk).div_ceil(moe.threads)))
            }
            false => (outputs, moe.blocks),
        };
        let args = arguments!(
            moe,
            moe.program(stage, kept, 0, blocks),
            &moe.own.counts,
            &moe.own.offsets,
            &moe.origins,
            outputs,
            &moe.outputs,
            weights,
        );
        self.launch::<moe_send_outputs>(stage, blocks, args)
    }

    /// Launches the kernel that returns outputs, or their sums, to remote members.
    fn send_back(&mut self, stage: Stage) -> Result<()> {
        let moe = self.moe;
        let routes = &moe.own.forwarded_routes;
        let blocks = moe.blocks_for(routes.len().div_ceil(moe.threads));
        let program = moe.program(stage, 0, 0, blocks);
        let args = arguments!(moe, program, routes, &moe.outputs);
        self.launch::<moe_return>(stage, blocks, args)
    }

    /// Launches the combine kernel, for this rank's tokens or for those in its inboxes.
    fn sum(
        &mut self,
        stage: Stage,
        count: usize,
        weights: &UntypedBuffer,
        routes: &Buffer<Route>,
        sums: &UntypedBuffer,
    ) -> Result<()> {
        let moe = self.moe;
        // A few tokens are spread thinly, since one SM would take long to read all of a token's rows.
        let pieces = count * moe.shape.sum_pieces.get();
        let blocks = moe.blocks_for(pieces.div_ceil(moe.shape.warps.get().div_ceil(4)));
        let args = arguments!(
            moe,
            moe.program(stage, count, pieces, blocks),
            weights,
            routes,
            &moe.own.counts,
            &moe.own.offsets,
            &moe.outputs,
            sums,
            &moe.own.lost,
        );
        match moe.uses_network() {
            true => self.launch::<moe_combine>(stage, blocks, args),
            false => self.launch::<moe_combine_direct>(stage, blocks, args),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{COUNTS, DispatchInput, LaunchBuilder, SEND, phase};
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
            LaunchBuilder::new(&moe, stream).dispatch(input)?;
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
                let mut launches = LaunchBuilder::new(&moe, stream);
                launches.control(&[phase::IDLE], &[SEND + COUNTS], phase::IDLE);
                launches.flush()?;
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
}
