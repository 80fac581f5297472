//! The protocol.
//!
//! 1. A rank that starts an exchange tells its senders that it is *ready*: its stream has finished
//!    with what they wrote the last time.
//! 2. Warps take the jobs in turn. A job writes straight to a direct peer, or packs for the proxy.
//! 3. The warp that finishes a message's last job sends it, while the others go on to the next peer's.
//! 4. In each stage, the first block waits for some senders, and then all unpack what those sent.

use crate::copy::{Rows, copy, unrolled};
use crate::stopwatch::Stopwatch;
use crate::tables::state::{JOBS_DONE, ROUND, UNDER_WAY};
use crate::tables::{FIELDS, Job, Message, NONE, Sender, Span, Stage, Step};
use crate::transpose::transpose;
use crate::unmapped::put_rows;
use gin_device::prelude::*;

const OUT_OF_TURN: u32 = 1;

/// Does one [`Step`] of an exchange. Blocks are whole warps, and fields that no job names are not touched.
#[kernel(max_threads = 384)]
pub fn exchange(
    gin: Gin,
    signals: Signal,
    step: Step,
    jobs: Buffer<Job>,
    messages: Buffer<Message>,
    senders: Buffer<Sender>,
    stages: Buffer<Stage>,
    indices: Buffer<u32>,
    state: Buffer<u64>,
    staging: Window<u8>,
    field0: Window<u8>,
    field1: Window<u8>,
    field2: Window<u8>,
    field3: Window<u8>,
    field4: Window<u8>,
    field5: Window<u8>,
    field6: Window<u8>,
) -> Result<(), Fatal> {
    let launch = Launch {
        gin,
        stopwatch: Stopwatch { gin, state, is_on: step.timed != 0 },
        messages,
        senders,
        indices,
        state,
        round: state.load(ROUND)?,
        arrived: signals,
        ready: signals.at(step.ready as usize),
        staging,
        fields: [field0, field1, field2, field3, field4, field5, field6],
    };
    if step.opens != 0 && gin.block().index() == 0 {
        launch.open()?;
    }
    let mut is_done = true;
    for job in share(gin, step.sends) {
        // Loading the job twice is cheaper than the registers that would hold it during the wait.
        launch.await_receiver(&jobs.load(job)?)?;
        is_done &= launch.send(&jobs.load(job)?)?;
    }
    // A loop of its own, so that this rare case takes no registers from the usual one.
    for job in share(gin, if is_done { Span::default() } else { step.sends }) {
        launch.send_if_unmapped(&jobs.load(job)?)?;
    }
    for stage in step.stages.range() {
        let stage = stages.load(stage)?;
        // A signal may be in host memory, where pollers take turns. So one block watches for all.
        if gin.block().index() == 0 {
            launch.await_senders(stage.senders)?;
        }
        // The longer deadline leaves the error to the block that knows which rank is missing.
        gin.with_timeout(Duration::from_secs(step.patience_s)).grid_sync()?;
        if gin.thread().index() == 0 {
            launch.stopwatch.lap()?;
        }
        for job in share(gin, stage.jobs) {
            launch.unpack(&jobs.load(job)?)?;
        }
    }
    if step.closes != 0 && gin.warp().index() == 0 {
        launch.close()?;
    }
    Ok(())
}

/// This warp's share of `jobs`. Neighbouring jobs go to different blocks, so that a few use many SMs.
#[inline(always)]
fn share(gin: Gin, jobs: Span) -> impl Iterator<Item = usize> {
    let (warp, block) = (gin.warp(), gin.block());
    jobs.every(warp.index_in_block() * block.count() + block.index(), warp.count())
}

struct Launch {
    gin: Gin,
    stopwatch: Stopwatch,
    messages: Buffer<Message>,
    senders: Buffer<Sender>,
    indices: Buffer<u32>,
    state: Buffer<u64>,
    round: u64,
    arrived: Signal,
    ready: Signal,
    staging: Window<u8>,
    fields: [Window<u8>; FIELDS],
}

impl Launch {
    /// Spelled out, since a computed index would move all the fields from parameters to the stack.
    #[inline(always)]
    fn array(&self, number: u32) -> Window<u8> {
        let mut array = self.staging;
        unrolled!(field in [0, 1, 2, 3, 4, 5, 6] => if number as usize == field {
            array = self.fields[field];
        });
        array
    }

    /// A peer keeps to one context, so that no signal overtakes the last round's puts.
    #[inline(always)]
    fn towards(&self, peer: usize) -> Result<Gin, Fatal> {
        Ok(self.gin.context((peer as u32 % (self.gin.contexts() as u32).max(1)) as usize)?)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn open(&self) -> Result<(), Fatal> {
        let (gin, block) = (self.gin, self.gin.block());
        if block.member() == 0 {
            self.stopwatch.start()?;
        }
        for sender in block.stride(self.senders.len()) {
            let rank = self.senders.load(sender)?.rank;
            self.towards(rank)?.already_released().signal(gin.thread(), rank, self.ready)?;
        }
        if block.member() == 0 {
            if self.state.load(UNDER_WAY)? != 0 {
                let text = "an exchange was started, but the plan's last one has failed or has not been waited for";
                gin.report(OUT_OF_TURN, text, []);
            }
            self.state.store(UNDER_WAY, 1)?;
        }
        Ok(())
    }

    /// The array that `job` writes to, unless it is a peer's and cannot be mapped.
    #[inline(always)]
    fn view(&self, job: &Job) -> Result<Option<Buffer<u8>>, Fatal> {
        let (gin, array, peer) = (self.gin, self.array(job.to.array), job.peer as usize);
        Ok(if job.peer == NONE {
            Some(*array)
        } else {
            gin.peer_view(peer, gin.remote(peer, array)?)?
        })
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_receiver(&self, job: &Job) -> Result<(), Fatal> {
        let (gin, warp) = (self.gin, self.gin.warp());
        if job.peer != NONE {
            if warp.member() == 0 {
                self.stopwatch.note_contact()?;
            }
            gin.wait_from(
                warp,
                job.peer as usize,
                self.ready,
                self.round + 1 - u64::from(job.slack),
            )?;
        }
        Ok(())
    }

    /// False if it has left the job for later.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send(&self, job: &Job) -> Result<bool, Fatal> {
        let (gin, warp) = (self.gin, self.gin.warp());
        let Some(view) = self.view(job)? else { return Ok(false) };
        let to = Rows::new(view, job.to, job.unit, self.round)?;
        let from = Rows::new(*self.array(job.from.array), job.from, job.unit, self.round)?;
        match job.transposes {
            0 => copy(warp, job, to, from, self.indices)?,
            _ => transpose(gin, job, to, from)?,
        }
        if job.message != NONE && self.completes_message(job)? {
            self.deliver(self.messages.load(job.message as usize)?)?;
        }
        Ok(true)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_if_unmapped(&self, job: &Job) -> Result<(), Fatal> {
        if self.view(job)?.is_none() {
            let (gin, peer) = (self.towards(job.peer as usize)?, job.peer as usize);
            let (to, from) =
                (gin.remote(peer, self.array(job.to.array))?, self.array(job.from.array));
            put_rows(gin, job, to, from, self.indices, self.round)?;
            if self.completes_message(job)? {
                gin.signal(gin.thread(), peer, self.arrived)?;
            }
        }
        Ok(())
    }

    /// What is packed is already in its destination's order.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn unpack(&self, job: &Job) -> Result<(), Fatal> {
        let to = Rows::new(*self.array(job.to.array), job.to, job.unit, self.round)?;
        let from = Rows::new(*self.staging, job.from, job.unit, self.round)?;
        copy(self.gin.warp(), job, to, from, self.indices)
    }

    /// The warp has done `job`. True for one lane, if that was the last that its message waits for.
    #[inline(always)]
    fn completes_message(&self, job: &Job) -> Result<bool, Fatal> {
        let warp = self.gin.warp();
        warp.sync()?;
        if warp.member() != 0 || job.siblings == 1 {
            return Ok(warp.member() == 0);
        }
        let done = self.state.atomic(JOBS_DONE + job.message as usize, Scope::Device)?;
        Ok(done.fetch_add(1, Ordering::AcqRel) + 1 == (self.round + 1) * u64::from(job.siblings))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn deliver(&self, message: Message) -> Result<(), Fatal> {
        let (peer, bytes) = (message.peer as usize, message.bytes);
        let (gin, me) = (self.towards(peer)?, self.gin.thread());
        if bytes == 0 {
            return Ok(gin.signal(me, peer, self.arrived)?);
        }
        let (there, here) = (message.to.start_in(self.round), message.from.start);
        let to = gin.remote(peer, self.array(message.to.array))?.slice(there..there + bytes)?;
        let from = self.array(message.from.array).slice(here..here + bytes)?;
        self.stopwatch.note_contact()?;
        gin.wait_from(me, peer, self.ready, self.round + 1 - u64::from(message.slack))?;
        Ok(gin.put_signal(me, peer, to, from, self.arrived)?)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_senders(&self, senders: Span) -> Result<(), Fatal> {
        let (gin, block) = (self.gin, self.gin.block());
        for sender in senders.every(block.member(), block.size()) {
            let sender = self.senders.load(sender)?;
            self.stopwatch.note_contact()?;
            gin.wait_more_from(gin.thread(), sender.rank, self.arrived, sender.messages)?;
        }
        Ok(())
    }

    /// Every block has read the round and sent its messages, since there has been a stage.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn close(&self) -> Result<(), Fatal> {
        let (gin, warp) = (self.gin, self.gin.warp());
        if !self.messages.is_empty() {
            for context in warp.stride(gin.contexts()) {
                gin.context(context)?.flush(gin.thread())?;
            }
            warp.sync()?;
        }
        if warp.member() == 0 {
            self.state.store(ROUND, self.round + 1)?;
            self.state.store(UNDER_WAY, 0)?;
            self.stopwatch.stop()?;
        }
        Ok(())
    }
}
