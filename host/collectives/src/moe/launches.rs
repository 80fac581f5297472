//! The launches that make up each half of a dispatch and of a combine.
//!
//! Kernels that move rows alternate with the control kernel, which signals and waits. A decode
//! dispatch within one node is three launches: control, dispatch, control.

use super::plan::UntypedMoe;
use gin_device::Kernel;
use gin_host::{Args, Buffer, DescribedCall, Grid, Result, Stream, UntypedBuffer};
use gin_moe_kernels::combine::moe_combine;
use gin_moe_kernels::control::message::{
    COUNTS, FORWARDING_DONE, OUTPUTS_READY, READY, RETURNED, SENT,
};
use gin_moe_kernels::control::step::{CLOSE, MASK_FAILED, PACK, SEND, TAKE_COUNTS, WAIT};
use gin_moe_kernels::control::{Program, moe_control, moe_control_direct};
use gin_moe_kernels::dispatch::{moe_dispatch_bf16, moe_dispatch_fp8, moe_dispatch_fp8_direct};
use gin_moe_kernels::returns::moe_return;
use gin_moe_kernels::route::{Route, moe_count};
use gin_moe_kernels::stage::moe_stage;
use gin_moe_kernels::state::phase;

/// Queues the launches of a call. It holds control steps back until another kernel has to follow
/// them, so that consecutive steps share one launch of the control kernel.
pub(super) struct LaunchBuilder<'a> {
    moe: &'a UntypedMoe,
    stream: &'a Stream,
    steps: Vec<u8>,
    /// A bit for each phase that the held steps may start from.
    after: u32,
    /// The phase that they lead to.
    next: u32,
}

impl UntypedMoe {
    /// Whether any two members need the network.
    fn uses_network(&self) -> bool {
        self.shape.inboxes != 0
    }

    /// Whether forwarders take tokens for their whole node.
    fn forwards_within_nodes(&self) -> bool {
        self.uses_network() && self.shape.is_prefill != 0
    }

    /// The grid of a kernel whose blocks share out `tokens` tokens.
    fn grid(&self, tokens: usize) -> Grid {
        let batch = self.threads.max(self.shape.topk) * size_of::<Route>();
        Grid::new(self.blocks.min(tokens).max(1), self.threads)
            .shared_bytes(batch)
            .independent_blocks()
    }
}

impl<'a> LaunchBuilder<'a> {
    pub fn new(moe: &'a UntypedMoe, stream: &'a Stream) -> Self {
        Self { moe, stream, steps: Vec::new(), after: 0, next: 0 }
    }

    pub fn dispatch_send(
        &mut self,
        tokens: &UntypedBuffer,
        ids: &UntypedBuffer,
        count: usize,
    ) -> Result<()> {
        let UntypedMoe { shape, own, .. } = self.moe;
        let mut steps = Vec::new();
        if shape.masks_failures != 0 {
            steps.push(MASK_FAILED);
        }
        if shape.is_prefill != 0 {
            let grid = self.moe.grid((count * shape.topk).div_ceil(self.moe.threads));
            self.launch::<moe_count>(grid, (*shape, count, ids, &own.send_counts))?;
            steps.extend([TAKE_COUNTS, SEND + COUNTS, WAIT + COUNTS, PACK]);
        }
        steps.extend([SEND + READY, WAIT + READY]);
        self.control(&[phase::IDLE, phase::RECEIVED], &steps, phase::SENDING);
        self.deliver(count, tokens, ids, &own.routes)?;
        self.control(&[phase::SENDING], &[SEND + SENT], phase::SENT);
        Ok(())
    }

    pub fn dispatch_receive(&mut self) -> Result<()> {
        let UntypedMoe { shape, own, outputs, .. } = self.moe;
        self.control(&[phase::SENT], &[WAIT + SENT], phase::FORWARDING);
        if self.moe.uses_network() {
            // The tokens and their ids are in the inboxes.
            self.deliver(
                shape.inboxes * shape.tokens,
                outputs,
                &own.nothing,
                &own.forwarded_routes,
            )?;
        }
        let steps: &[u8] = if self.moe.forwards_within_nodes() {
            &[SEND + FORWARDING_DONE, WAIT + FORWARDING_DONE, CLOSE]
        } else {
            &[CLOSE]
        };
        self.control(&[phase::FORWARDING], steps, phase::RECEIVED);
        Ok(())
    }

    /// With `keeps_weights`, the second half does not need them from the caller.
    pub fn combine_send(
        &mut self,
        outputs: &UntypedBuffer,
        weights: &UntypedBuffer,
        count: usize,
        keeps_weights: bool,
    ) -> Result<()> {
        let UntypedMoe { shape, own, staging, outputs: staged, .. } = self.moe;
        let experts = if outputs.as_ptr() == staged.as_ptr().cast() { 0 } else { own.counts.len() };
        let choices =
            if keeps_weights || self.moe.forwards_within_nodes() { count * shape.topk } else { 0 };
        if experts + choices != 0 {
            let grid = self.moe.grid(if experts == 0 {
                choices.div_ceil(self.moe.threads)
            } else {
                usize::MAX
            });
            let args = (
                *shape,
                staging,
                &self.moe.state,
                experts,
                &own.counts,
                &own.offsets,
                outputs,
                staged,
                choices,
                weights,
            );
            self.launch::<moe_stage>(grid, args)?;
        }
        if self.moe.forwards_within_nodes() {
            self.control(
                &[phase::RECEIVED],
                &[SEND + OUTPUTS_READY, WAIT + OUTPUTS_READY],
                phase::REDUCING,
            );
            self.sum(shape.inboxes * shape.tokens, None, &own.forwarded_routes, staged)?;
            self.send_back(phase::REDUCING)?;
            self.control(&[phase::REDUCING], &[SEND + RETURNED], phase::OUTPUTS_READY);
            return Ok(());
        }
        let mut steps = vec![SEND + OUTPUTS_READY];
        if self.moe.uses_network() {
            self.send_back(phase::RECEIVED)?;
            steps.push(SEND + RETURNED);
        }
        self.control(&[phase::RECEIVED], &steps, phase::OUTPUTS_READY);
        Ok(())
    }

    /// With no `weights`, it uses those that the first half kept.
    pub fn combine_receive(
        &mut self,
        weights: Option<&UntypedBuffer>,
        sums: &UntypedBuffer,
        count: usize,
    ) -> Result<()> {
        let mut steps = Vec::new();
        if !self.moe.forwards_within_nodes() {
            steps.push(WAIT + OUTPUTS_READY);
        }
        if self.moe.uses_network() {
            steps.push(WAIT + RETURNED);
        }
        self.control(&[phase::OUTPUTS_READY], &steps, phase::IDLE);
        self.sum(count, weights, &self.moe.own.routes, sums)
    }

    /// Queues a kernel that waits for no member, and so needs no label.
    fn launch<K: Kernel>(&self, grid: Grid, args: impl Args<K::Params>) -> Result<()> {
        self.moe.calls.launch_without_waits::<K>(self.stream, grid, args)
    }

    /// Adds control `steps`, which start from one of the phases `after` and lead to `next`.
    fn control(&mut self, after: &[u32], steps: &[u8], next: u32) {
        if self.steps.is_empty() {
            self.after = after.iter().map(|phase| 1 << phase).sum();
        }
        self.steps.extend(steps);
        self.next = next;
    }

    /// Launches the held control steps. There are at most seven, which leaves the kernel room for
    /// one of its own.
    pub fn finish(&mut self) -> Result<()> {
        let UntypedMoe { shape, own, staging, signals, threads, calls, .. } = self.moe;
        let steps = self.steps.drain(..).rev().fold(0, |steps, step| steps << 8 | u64::from(step));
        if steps == 0 {
            return Ok(());
        }
        let busy =
            shape.members.max(own.counts.len()).max(own.send_counts.len()).next_multiple_of(32);
        // Threads with no member to wait for help to move what arrives through the proxy.
        let useful = if self.moe.uses_network() { usize::MAX } else { busy };
        let grid = Grid::new(1, useful.min(moe_control::MAX_THREADS).min(*threads));
        let call = &self.described();
        let program = Program { steps, after: self.after, next: self.next, label: call.label() };
        let args = (
            *shape,
            &own.peers,
            staging,
            &self.moe.state,
            program,
            calls.record(),
            signals,
            &own.send_counts,
            &own.counts,
            &own.offsets,
            &self.moe.received,
            &self.moe.scales,
            &self.moe.origins,
            &self.moe.outputs,
        );
        match self.moe.uses_network() {
            true => calls.launch::<moe_control>(self.stream, call, grid, args),
            false => calls.launch::<moe_control_direct>(self.stream, call, grid, args),
        }
    }

    /// The call that the held steps belong to. The phase that they start from tells its launches
    /// apart. Members may differ in whether they split a call into halves, so its description does
    /// not say.
    fn described(&self) -> DescribedCall {
        let [dispatch, combine] = self.moe.described;
        match self.after.trailing_zeros() {
            phase::IDLE => dispatch,
            phase::RECEIVED => combine,
            first @ (phase::REDUCING | phase::OUTPUTS_READY) => combine.part(first as u16),
            first => dispatch.part(first as u16),
        }
    }

    /// Launches the dispatch kernel, for this rank's tokens or for those in its inboxes.
    fn deliver(
        &mut self,
        count: usize,
        tokens: &UntypedBuffer,
        ids: &UntypedBuffer,
        routes: &Buffer<Route>,
    ) -> Result<()> {
        self.finish()?;
        let UntypedMoe { shape, own, staging, received, scales, origins, .. } = self.moe;
        let grid = self.moe.grid(count);
        let args = (
            *shape,
            &own.peers,
            staging,
            &self.moe.state,
            self.next,
            count,
            tokens,
            ids,
            &own.senders,
            routes,
            received,
            scales,
            origins,
        );
        match self.moe.is_fp8 {
            true if self.moe.uses_network() => self.launch::<moe_dispatch_fp8>(grid, args),
            true => self.launch::<moe_dispatch_fp8_direct>(grid, args),
            false => self.launch::<moe_dispatch_bf16>(grid, args),
        }
    }

    /// Launches the kernel that returns outputs, or their sums, to remote members.
    fn send_back(&self, phase: u32) -> Result<()> {
        let UntypedMoe { shape, own, staging, outputs, threads, .. } = self.moe;
        let grid = self.moe.grid(own.forwarded_routes.len().div_ceil(*threads));
        let args = (
            *shape,
            &own.peers,
            staging,
            &self.moe.state,
            phase,
            &own.senders,
            &own.forwarded_routes,
            outputs,
        );
        self.launch::<moe_return>(grid, args)
    }

    /// Launches the combine kernel, for this rank's tokens or for those in its inboxes.
    fn sum(
        &mut self,
        count: usize,
        weights: Option<&UntypedBuffer>,
        routes: &Buffer<Route>,
        sums: &UntypedBuffer,
    ) -> Result<()> {
        self.finish()?;
        let UntypedMoe { shape, own, staging, outputs, .. } = self.moe;
        let weights = weights.unwrap_or(&own.nothing);
        let args = (
            *shape,
            &own.peers,
            staging,
            &self.moe.state,
            self.next,
            count,
            weights,
            &own.senders,
            routes,
            outputs,
            sums,
            &own.lost,
        );
        self.launch::<moe_combine>(self.moe.grid(count), args)
    }
}

#[cfg(test)]
mod tests {
    use super::{COUNTS, LaunchBuilder, SEND, phase};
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
            let mut launches = LaunchBuilder::new(&moe, stream);
            launches.dispatch_send(&tokens, &ids, 2)?;
            launches.dispatch_receive().and_then(|()| launches.finish())?;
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
                launches.finish()?;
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
