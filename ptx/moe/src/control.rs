//! The control kernel, which does the signals and waits between the kernels that move rows. It is
//! one block, with a thread for each member.

use crate::holes::Rows;
use crate::plan::{Area, DIRECT, KernelPlan, NONE, Peer, Shape, code};
use crate::segments::Segments;
use crate::state::{CALLS, HAS_MASKED, MASKS_TO_COMPARE, PHASE, ROUND, UNFINISHED, phase};
use bytemuck::{Pod, Zeroable};
use gin_device::collective::{CallLabel, CollectiveCall, Needs, opaque};
use gin_device::prelude::*;

/// The messages between members. Each is a signal, and some have a put before it.
pub mod message {
    /// In prefill, to all members: how many tokens their experts will get. It also shows that the
    /// sender has finished the last round.
    pub const COUNTS: u8 = 0;
    /// To the members that write to this rank: its rows and its inboxes are free.
    pub const READY: u8 = 1;
    /// To direct members and forwarders: the tokens have been sent. Forwarders also get the tokens'
    /// ids.
    pub const SENT: u8 = 2;
    /// In prefill, to direct members: the tokens that the sender forwards have been delivered too.
    pub const FORWARDING_DONE: u8 = 3;
    /// To direct members: the sender's outputs can be read. In prefill it also goes to forwarders,
    /// with the weights.
    pub const OUTPUTS_READY: u8 = 4;
    /// From forwarders: the outputs or their sums have been sent back. It says which choices they
    /// cover.
    pub const RETURNED: u8 = 5;
    /// To all, in the first call after the host has masked a rank. The signal's amount is a hash of the
    /// masked ranks, so of two members that differ, one waits here and the other then waits for it.
    pub const MASKS: u8 = 6;
    /// The number of messages, each of which has a signal.
    pub const ALL: usize = 7;
}

/// The steps of a [`Program`].
pub mod step {
    /// Masks the members that are known to have failed.
    pub const MASK_FAILED: u8 = 1;
    /// In prefill, moves the counts of this rank's tokens to where they are sent from.
    pub const TAKE_COUNTS: u8 = 2;
    /// In prefill, gives each local expert its rows.
    pub const PACK: u8 = 3;
    /// Ends a dispatch, and counts each local expert's rows. No step follows it.
    pub const CLOSE: u8 = 4;
    /// Added to a message: sends it.
    pub const SEND: u8 = 0x10;
    /// Added to a message: waits for it.
    pub const WAIT: u8 = 0x20;
}

/// What one launch of [`moe_control()`] does.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Program {
    /// Up to eight steps, one in each byte from the lowest up.
    pub steps: u64,
    /// A bit for each phase that the steps may start from.
    pub after: u32,
    /// The phase that they lead to.
    pub next: u32,
    /// The dispatch or combine that they are part of.
    pub label: CallLabel,
}

macro_rules! entry {
    ($name:ident, network: $has_network:literal) => {
        /// Runs the steps of `program`.
        #[kernel(max_threads = 256)]
        pub fn $name(
            gin: Gin,
            shape: Shape,
            peers: Buffer<Peer>,
            staging: Window<u8>,
            state: Window<u32>,
            program: Program,
            stall_record: Buffer<u64>,
            signals: Signal,
            send_counts: Buffer<u32>,
            counts: Buffer<u32>,
            offsets: Buffer<u32>,
            received: Buffer<u8>,
            scales: Buffer<f32>,
            origins: Buffer<[u32; 2]>,
            outputs: Buffer<Bf16>,
        ) -> Result<(), Fatal> {
            // Without the network's code, the kernel starts sooner.
            let gin = if $has_network { gin } else { gin.direct_only() };
            let gin = if shape.masks_failures != 0 { gin.carrying_on().best_effort() } else { gin };
            let memory = Memory {
                state,
                stall_record,
                send_counts,
                segments: Segments { counts, offsets },
                rows: Rows { tokens: received, scales, origins, outputs },
            };
            run::<$has_network>(
                &KernelPlan { gin, shape, peers, staging },
                program,
                signals,
                memory,
            )
        }
    };
}

entry!(moe_control, network: true);
entry!(moe_control_direct, network: false);

/// This rank's buffers that the steps use.
struct Memory {
    state: Window<u32>,
    stall_record: Buffer<u64>,
    send_counts: Buffer<u32>,
    segments: Segments,
    rows: Rows,
}

/// Runs the steps. Once a member is masked, a dispatch also ends by filling the holes among the
/// rows, and a combine begins by undoing that for the outputs.
#[inline(always)]
fn run<const HAS_NETWORK: bool>(
    plan: &KernelPlan,
    program: Program,
    signals: Signal,
    Memory { state, stall_record, send_counts, segments, rows }: Memory,
) -> Result<(), Fatal> {
    let KernelPlan { gin, shape, .. } = plan;
    let block = gin.block();
    let Program { mut steps, after, next, label } = program;
    let words = state.load_vector::<4>(0)?;
    let mut has_masked = state.load(HAS_MASKED)? != 0;
    let masks = state.load(MASKS_TO_COMPARE)?;
    // A member that has masked this rank reads its phase.
    let own_phase = state.atomic(PHASE, Scope::System)?;
    let before = if words[UNFINISHED] == 0 { words[PHASE] } else { phase::BROKEN };
    let round = words[ROUND];
    let calls = words[CALLS].wrapping_add(u32::from(label.part == 0));
    let call = CollectiveCall { label, number: calls.wrapping_sub(1), record: stall_record };
    block.sync()?;
    if block.member() == 0 {
        own_phase.store(phase::BROKEN, Ordering::Relaxed); // Until all steps have succeeded.
    }
    if after >> before & 1 == 0 {
        let text = "the MoE plan is out of step: a call has failed, or graphs were replayed out of order; make a new plan";
        gin.report(code::OUT_OF_STEP, text, []);
        return Ok(());
    }
    // Rare work stays outside the loop of steps, or the compiler would work out its addresses in
    // every launch.
    if has_masked && after == 1 << phase::RECEIVED {
        plan.restore_outputs(segments, rows, round)?;
        block.sync()?;
    }
    let mut amount = 1;
    if masks != 0 && label.part == 0 {
        amount = masks;
        if block.member() == 0 {
            state.store(MASKS_TO_COMPARE, 0)?;
        }
        steps = steps << 8 | u64::from(step::SEND + step::WAIT + message::MASKS);
    }
    while steps != 0 && steps != step::CLOSE.into() {
        // Otherwise the compiler works out every step's addresses before the loop, in every launch.
        let round = opaque(round.into()) as u32;
        let step = steps as u8;
        let message = steps as u8 & 0xf;
        match step {
            step::TAKE_COUNTS => plan.take_counts(send_counts, round as usize)?,
            step::PACK => plan.pack(segments, round as usize)?,
            // In decode, the last combine has already shown that the rows are free.
            _ if step > 0xf
                && message == message::READY
                && shape.is_prefill == 0
                && before == phase::IDLE => {}
            _ => {
                for member in block.stride(shape.members).filter(|&member| member != shape.member) {
                    has_masked |= plan.step_with_member::<HAS_NETWORK>(
                        &call,
                        member,
                        step,
                        signals.at(message.into()),
                        amount,
                        round as usize,
                    )?;
                }
            }
        }
        if step & step::WAIT != 0 {
            gin.help_waiting_threads();
        }
        if shape.masks_failures != 0 {
            has_masked = block.max(u32::from(has_masked))? != 0;
        }
        block.sync()?;
        steps >>= 8;
        amount = 1;
    }
    // `CLOSE` is always the last step.
    if steps != 0 {
        if has_masked {
            plan.evict_masked(state)?;
            block.sync()?;
        }
        plan.close(segments)?;
        block.sync()?;
        if has_masked {
            plan.fill_holes(segments, rows, round)?;
            block.sync()?;
        }
    }
    if block.member() == 0 {
        own_phase.store(next, Ordering::Relaxed);
        state.store(ROUND, round.wrapping_add(u32::from(next == phase::SENDING)))?;
        state.store(CALLS, calls)?;
        state.store(HAS_MASKED, has_masked.into())?;
    }
    Ok(())
}

impl KernelPlan {
    /// Does a step with one member, whose signal adds `amount`. Returns whether it has masked that
    /// member.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn step_with_member<const HAS_NETWORK: bool>(
        &self,
        call: &CollectiveCall,
        member: usize,
        step: u8,
        signal: Signal,
        amount: u32,
        round: usize,
    ) -> Result<bool, Fatal> {
        let gin = self.gin;
        let peer = self.peers.load(member)?;
        let message = step & 0xf;
        let peer = match HAS_NETWORK {
            true => peer,
            false => Peer { forwarder: DIRECT, link: NONE, its_inbox: NONE, ..peer },
        };
        let rank = peer.rank as usize;
        let is_direct = peer.forwarder == DIRECT;
        let is_our_forwarder = peer.link != NONE;
        let is_our_sender = peer.its_inbox != NONE;
        if peer.is_masked != 0 {
            return Ok(false);
        }
        if step & step::SEND != 0
            && self.is_sent_between(message, is_direct, is_our_forwarder, is_our_sender)
        {
            let [from, to] = self.payload(message, member, peer, round)?;
            self.send_message(peer.rank, to, from, signal, amount)?;
        }
        let has_failed = if step == step::MASK_FAILED {
            gin.has_failed(rank)
        } else if step & step::WAIT != 0
            && self.is_sent_between(message, is_direct, is_our_sender, is_our_forwarder)
        {
            let waited = call.wait_after_trying(
                gin,
                (rank, Needs::ThisCall),
                true,
                #[inline(always)]
                |gin| gin.wait_more_from(gin.thread(), rank, signal, amount.into()),
            );
            match waited {
                Err(_) if self.shape.masks_failures != 0 && gin.has_failed(rank) => true,
                waited => waited.map(|()| false)?,
            }
        } else {
            false
        };
        if has_failed {
            // Loading the entry again is cheaper than the registers that would hold it during a wait.
            let member = opaque(member as u64) as usize;
            let peer = self.peers.load(member)?;
            self.peers.store(member, Peer { is_masked: 1, ..peer })?;
            // In prefill, its tokens may have reached a forwarder although its counts have not arrived
            // here. They have no room then, so the forwarder must not pass them on.
            let cursors = self.area::<u64>(self.shape.cursors)?;
            let word = self.shape.first_refusal + member;
            cursors.atomic(word, Scope::System)?.store(1, Ordering::Relaxed);
        }
        Ok(has_failed)
    }

    #[inline(always)]
    fn send_message(
        &self,
        rank: u32,
        to: Window<u8>,
        from: Window<u8>,
        signal: Signal,
        amount: u32,
    ) -> Result<(), Fatal> {
        let gin = self.context_for(rank)?;
        let thread = self.gin.thread();
        if from.is_empty() {
            gin.signal(thread, rank as usize, signal.by(amount.into()))?;
        } else {
            gin.put_signal(thread, rank as usize, to, from, signal)?;
        }
        Ok(())
    }

    /// Whether a member sends `message` to a receiver that is direct, is its forwarder, or is one
    /// that it forwards for.
    #[inline(always)]
    fn is_sent_between(
        &self,
        message: u8,
        is_direct: bool,
        to_forwarder: bool,
        from_forwarder: bool,
    ) -> bool {
        let is_prefill = self.shape.is_prefill != 0;
        match message {
            message::COUNTS | message::MASKS => true,
            message::READY => is_direct || from_forwarder && !is_prefill,
            message::SENT => is_direct || to_forwarder,
            message::FORWARDING_DONE => is_direct,
            message::OUTPUTS_READY => is_direct || to_forwarder && is_prefill,
            _ => from_forwarder,
        }
    }

    /// The source and the destination of what goes with `message`.
    #[inline(always)]
    fn payload(
        &self,
        message: u8,
        member: usize,
        peer: Peer,
        round: usize,
    ) -> Result<[Window<u8>; 2], Fatal> {
        let shape = &self.shape;
        let choices = self.shape.choices();
        let (from, part, to, place, len): (Area, _, Area, _, _) = match message {
            message::COUNTS => {
                let [from, to] = self.counts(shape.member, member, round)?;
                return Ok([from.cast()?, to.cast()?]);
            }
            _ if peer.forwarder == DIRECT => Default::default(),
            message::SENT => (shape.ids_out, 0, shape.ids_in, peer.inbox, 4 * choices),
            message::OUTPUTS_READY => {
                (shape.weights_out, 0, shape.weights_in, peer.inbox, 4 * choices)
            }
            message::RETURNED => {
                (shape.served_out, peer.its_inbox, shape.served_in, peer.its_link, choices)
            }
            _ => Default::default(),
        };
        Ok([
            self.area(from)?.chunk(part as usize, len)?,
            self.area(to)?.chunk(place as usize, len)?,
        ])
    }
}
