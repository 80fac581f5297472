//! The kernel, and the protocol of one exchange, which is also called a *round*.
//!
//! 1. A rank that starts an exchange tells its peers that it is *ready*: its stream has finished
//!    with what they wrote the last time. It says so with a packet whose flag is a hash of the
//!    call. So no peer writes to a rank that makes another call, or takes its data.
//! 2. The warps share out the send jobs, and wait until those jobs' receivers are ready. A job
//!    either writes straight to a direct peer, or packs data for the proxy.
//! 3. The warp that finishes a message's last job sends that message, while the others go on to the
//!    next peer's jobs.
//! 4. In each receive stage, one block waits for some senders. Then all blocks unpack what those
//!    sent.
//!
//! The blocks take this work from a [task queue](crate::task_queue). First comes one share of the
//! sends for each block. Then each stage has a task for its wait, and one share of its jobs for
//! each block.

use crate::copy::{Rows, copy, unrolled};
use crate::stopwatch::Stopwatch;
use crate::tables::state::{JOBS_DONE, LAST_FLAG, ROUND, UNDER_WAY};
use crate::tables::{
    CopyJob, FIELDS, LaunchParams, Message, NONE, Peer, ReceiveStage, TableRange, header,
};
use crate::task_queue::TaskQueue;
use crate::transpose::transpose;
use crate::unmapped::{pieces, put_piece};
use gin_device::collective::{CollectiveCall, Needs, opaque};
use gin_device::prelude::*;

/// The code of the error for a call that the plan's state does not allow.
const OUT_OF_ORDER: u32 = 1;

/// Runs one launch of an exchange. Its blocks are whole warps. It does not touch a field that no
/// job names.
#[kernel(max_threads = 384)]
pub fn exchange(
    gin: Gin,
    arrived: Signal,
    params: LaunchParams,
    jobs: Buffer<CopyJob>,
    messages: Buffer<Message>,
    peers_and_stages: Buffer<u8>,
    indices: Buffer<u32>,
    state: Buffer<u64>,
    stall_record: Buffer<u64>,
    staging: Window<u8>,
    field0: Window<u8>,
    field1: Window<u8>,
    field2: Window<u8>,
    field3: Window<u8>,
    field4: Window<u8>,
    field5: Window<u8>,
    field6: Window<u8>,
) -> Result<(), Fatal> {
    let launch = Exchange {
        gin,
        params,
        stopwatch: Stopwatch { gin, state, is_on: params.is_timed != 0 },
        messages,
        peers_and_stages,
        indices,
        state,
        stall_record,
        round: state.load(ROUND)?,
        arrived,
        staging,
        fields: [field0, field1, field2, field3, field4, field5, field6],
    };
    let queue =
        TaskQueue { gin, counter: launch.header()?.atomic(header::TASK_COUNTER, Scope::Device)? };
    let has_stages = !params.stages.range().is_empty();
    let has_last_task = has_stages || params.is_last_launch != 0;
    let Some(task) = queue.first_task(has_last_task)? else {
        let text = "an earlier call of this plan has failed or is still running; make a new plan";
        gin.report(OUT_OF_ORDER, text, []);
        return Ok(());
    };
    // The compiler would otherwise make a second copy of the sends for this task.
    if opaque(task as u64) == 0 {
        if params.is_first_launch != 0 {
            launch.begin_exchange()?;
        }
        launch.check_peers()?;
    }
    launch.send_share(jobs, task)?;
    if !has_last_task {
        return queue.leave();
    }
    let mut progress = queue.finish_first(has_stages)?;

    // Blocks that wait for another block have a longer deadline. That leaves the error to the block
    // that waits for a peer, which knows which rank is missing.
    let block_timeout = Duration::from_secs(params.block_timeout_s);
    let blocks = gin.block().count() as u32;
    // The number of tasks before the current stage.
    let mut tasks = blocks;
    for number in params.stages.range() {
        let stage = launch.stage(number)?;
        let shares = if stage.jobs.range().is_empty() { 0 } else { blocks };
        while progress.next <= tasks + shares {
            // A signal may be in host memory, whose loads cross PCIe one at a time. So one block
            // waits for all.
            let is_wait_task = progress.next == tasks;
            if is_wait_task {
                launch.await_senders(stage.senders)?;
            }
            let is_last_task = shares == 0 && number + 1 == params.stages.end;
            if !is_last_task || params.is_timed != 0 {
                queue.await_tasks(tasks + u32::from(!is_wait_task), block_timeout)?;
            }
            if !is_wait_task {
                for job in share(gin, stage.jobs, (progress.next - tasks - 1) as usize) {
                    launch.unpack(&jobs.load(job)?)?;
                }
            } else if gin.block().member() == 0 {
                launch.stopwatch.lap()?;
            }
            progress = queue.finish_later(progress.next)?;
        }
        tasks += 1 + shares;
    }
    if progress.done == tasks {
        if params.is_last_launch != 0 {
            launch.end_exchange()?;
        }
        queue.reset();
    }
    Ok(())
}

/// The calling warp's jobs in share `number` of `jobs`. Neighbouring jobs are in different shares,
/// so that even a few jobs use many SMs.
#[inline(always)]
fn share(gin: Gin, jobs: TableRange, number: usize) -> impl Iterator<Item = usize> {
    jobs.every(first_job(gin, number), gin.warp().count())
}

/// The calling warp's first job in a share. Each loop computes this anew, so that it takes no
/// registers in between.
#[inline(always)]
fn first_job(gin: Gin, share: usize) -> usize {
    opaque(gin.warp().index_in_block() as u64) as usize * gin.block().count() + share
}

/// The arguments of one launch, and the steps of the protocol.
struct Exchange {
    gin: Gin,
    params: LaunchParams,
    stopwatch: Stopwatch,
    messages: Buffer<Message>,
    peers_and_stages: Buffer<u8>,
    indices: Buffer<u32>,
    state: Buffer<u64>,
    stall_record: Buffer<u64>,
    round: u64,
    arrived: Signal,
    staging: Window<u8>,
    fields: [Window<u8>; FIELDS],
}

impl Exchange {
    /// The array with that `number`. The cases are spelled out, since a computed index would move
    /// all the fields from the kernel's parameters to the stack.
    #[inline(always)]
    fn array(&self, number: u32) -> Window<u8> {
        let mut array = self.staging;
        let number = opaque(number.into()) as u32;
        unrolled!(field in [0, 1, 2, 3, 4, 5, 6] => if number as usize == field {
            array = self.fields[field];
        });
        array
    }

    /// The handle for operations with `peer`. They all use one context, so that no signal overtakes
    /// the last round's puts.
    #[inline(always)]
    fn context_for(&self, peer: usize) -> Result<Gin, Fatal> {
        Ok(self.gin.context((peer as u32 % self.gin.contexts() as u32) as usize)?)
    }

    #[inline(always)]
    fn header(&self) -> Result<Window<u64>, Fatal> {
        Ok(self.staging.cast()?)
    }

    #[inline(always)]
    fn peers(&self) -> Result<Buffer<Peer>, Fatal> {
        Ok(self.peers_and_stages.slice(..self.params.peer_bytes)?.cast()?)
    }

    #[inline(always)]
    fn stage(&self, number: usize) -> Result<ReceiveStage, Fatal> {
        Ok(self.peers_and_stages.slice(self.params.peer_bytes..)?.cast()?.load(number)?)
    }

    /// Loading the call's number for each use is cheaper than a register that holds it.
    #[inline(always)]
    fn call(&self) -> Result<CollectiveCall, Fatal> {
        let number = self.header()?.load(header::CALLS)? as u32;
        Ok(CollectiveCall { label: self.params.label, number, record: self.stall_record })
    }

    /// The element of the staging window that says that `rank` is ready for `round`.
    #[inline(always)]
    fn ready_place(&self, rank: usize, round: u64) -> usize {
        let row = self.params.pattern as usize * self.gin.world_size() + rank;
        header::READY + row * header::READY_DEPTH + round as usize % header::READY_DEPTH
    }

    /// The calling thread waits until `peer` has started this same call. If this rank may be a
    /// round ahead of it, the call before is enough.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_ready(&self, peer: usize, rounds_ahead: u32, shows_stall: bool) -> Result<(), Fatal> {
        let call = self.call()?;
        let (needs, flag) = match rounds_ahead {
            0 => (Needs::ThisCall, call.flag()),
            _ => (Needs::PreviousCall, self.state.load(LAST_FLAG)? as u32),
        };
        if flag == 0 {
            return Ok(()); // There was no last call.
        }
        let packets = self.staging.cast::<Packet>()?;
        let place = self.ready_place(peer, self.round - u64::from(rounds_ahead));
        call.wait(
            self.gin,
            (peer, needs),
            shows_stall,
            #[inline(always)]
            |gin| gin.wait_packet(peer, packets, place, flag),
        )?;
        Ok(())
    }

    /// Tells the peers that this rank is ready, and notes that the call has begun. One block does
    /// this.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn begin_exchange(&self) -> Result<(), Fatal> {
        let gin = self.gin;
        let block = self.gin.block();
        if block.member() == 0 {
            self.stopwatch.start()?;
        }
        let peers = self.peers()?;
        // The packets go as plain words, which a failover may repeat. That does no harm here, since
        // a stale flag never ends a later round's wait.
        let words = self.staging.cast::<u64>()?;
        let place = self.ready_place(gin.rank(), self.round);
        for peer in block.stride(peers.len()) {
            let rank = peers.load(peer)?.rank;
            let ready = Packet::new(0, self.call()?.flag());
            let sender = self.context_for(rank)?.already_released();
            sender.put_value(gin.thread(), rank, words, place, bytemuck::cast(ready))?;
        }
        if block.member() == 0 {
            if self.state.load(UNDER_WAY)? != 0 {
                let text =
                    "an exchange was started, but the plan's last one has not been waited for";
                gin.report(OUT_OF_ORDER, text, []);
            }
            self.state.store(UNDER_WAY, 1)?;
            let (index, entry) = self.call()?.history_entry();
            self.header()?.store(header::HISTORY + index, entry)?;
        }
        Ok(())
    }

    /// The array that `job` writes to, unless it is a peer's and cannot be mapped.
    #[inline(always)]
    fn view(&self, job: &CopyJob) -> Result<Option<Buffer<u8>>, Fatal> {
        let gin = self.gin;
        let array = self.array(job.to.array);
        let peer = job.peer as usize;
        Ok(if job.peer == NONE {
            Some(*array)
        } else {
            gin.peer_view(peer, gin.remote(peer, array)?)?
        })
    }

    /// The calling warp does its send jobs in share `number`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_share(&self, jobs: Buffer<CopyJob>, number: usize) -> Result<(), Fatal> {
        let gin = self.gin;
        let sends = self.params.sends;
        self.await_receivers(jobs, number)?;
        let mut is_done = true;
        for job in share(gin, sends, number) {
            is_done &= self.send(&jobs.load(job)?)?;
        }
        // A loop of its own, so that this rare case takes no registers from the usual one.
        for job in share(gin, if is_done { TableRange::default() } else { sends }, number) {
            self.send_if_unmapped(jobs.chunk(job, 1)?)?;
        }
        Ok(())
    }

    /// The warp waits for the receivers of its jobs in share `number`, with a lane for each job.
    /// These waits come before all the copies, since among them they would take too many registers.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_receivers(&self, jobs: Buffer<CopyJob>, number: usize) -> Result<(), Fatal> {
        let warp = self.gin.warp();
        let first = first_job(self.gin, number) + warp.member() * warp.count();
        for job in self.params.sends.every(first, warp.size() * warp.count()) {
            let CopyJob { mut peer, mut rounds_ahead, message, .. } = jobs.load(job)?;
            if peer == NONE && message != NONE {
                Message { peer, rounds_ahead, .. } = self.messages.load(message as usize)?;
            }
            if peer != NONE {
                self.stopwatch.note_contact()?;
                self.await_ready(peer as usize, rounds_ahead, false)?;
            }
        }
        Ok(warp.sync()?)
    }

    /// Does a send job. Returns false, having done nothing, if its destination is not mapped.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send(&self, job: &CopyJob) -> Result<bool, Fatal> {
        let gin = self.gin;
        let warp = self.gin.warp();
        let Some(view) = self.view(job)? else { return Ok(false) };
        let to = Rows::new(view, job.to, job.unit, self.round)?;
        let from = Rows::new(*self.array(job.from.array), job.from, job.unit, self.round)?;
        match job.transposes {
            0 => copy(warp, job, to, from, self.indices)?,
            _ => transpose(gin, job, to, from)?,
        }
        if job.message != NONE && self.completes_message(job)? {
            self.send_message(self.messages.load(job.message as usize)?)?;
        }
        Ok(true)
    }

    /// Does a job that `send` has left, with puts through the proxy.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_if_unmapped(&self, job: Buffer<CopyJob>) -> Result<(), Fatal> {
        if self.view(&job.load(0)?)?.is_some() {
            return Ok(());
        }
        // Loading the job again is cheaper than the registers that would hold it during a put.
        for piece in self.gin.warp().stride(pieces(&job.load(0)?)) {
            let job = job.load(0)?;
            let gin = self.context_for(job.peer as usize)?;
            let to = gin.remote(job.peer as usize, self.array(job.to.array))?;
            put_piece(
                gin,
                &job,
                piece as u32,
                to,
                self.array(job.from.array),
                self.indices,
                self.round,
            )?;
        }
        let job = job.load(0)?;
        if self.completes_message(&job)? {
            let peer = job.peer as usize;
            self.context_for(peer)?.signal(self.gin.thread(), peer, self.arrived)?;
        }
        Ok(())
    }

    /// Copies from an inbox to a field. Packed data is already in its destination's order, so this
    /// never transposes.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn unpack(&self, job: &CopyJob) -> Result<(), Fatal> {
        let to = Rows::new(*self.array(job.to.array), job.to, job.unit, self.round)?;
        let from = Rows::new(*self.staging, job.from, job.unit, self.round)?;
        copy(self.gin.warp(), job, to, from, self.indices)
    }

    /// The warp calls this when it has done `job`. It returns true in one lane if that was the last
    /// job of its message.
    #[inline(always)]
    fn completes_message(&self, job: &CopyJob) -> Result<bool, Fatal> {
        let warp = self.gin.warp();
        warp.sync()?;
        if warp.member() != 0 || job.message_jobs == 1 {
            return Ok(warp.member() == 0);
        }
        let done = self.state.atomic(JOBS_DONE + job.message as usize, Scope::Device)?;
        Ok(done.fetch_add(1, Ordering::AcqRel) + 1
            == (self.round + 1) * u64::from(job.message_jobs))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_message(&self, message: Message) -> Result<(), Fatal> {
        let peer = message.peer as usize;
        let bytes = message.bytes;
        let gin = self.context_for(peer)?;
        let me = self.gin.thread();
        if bytes == 0 {
            return Ok(gin.signal(me, peer, self.arrived)?);
        }
        let there = message.to.start_in(self.round);
        let here = message.from.start;
        let to = gin.remote(peer, self.array(message.to.array))?.slice(there..there + bytes)?;
        let from = self.array(message.from.array).slice(here..here + bytes)?;
        Ok(gin.put_signal(me, peer, to, from, self.arrived)?)
    }

    /// Waits until each peer that this launch needs has got far enough, so that nothing is taken
    /// from a sender that makes another call. The block's last warp does this, since it has the
    /// fewest jobs. Of all the waits for a receiver, only this one shows a stall to the host, since
    /// too many threads make the others.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn check_peers(&self) -> Result<(), Fatal> {
        let warp = self.gin.warp();
        let peers = self.peers()?;
        let is_last = (warp.index_in_block() + 1) * warp.size() == self.gin.block().size();
        for peer in warp.stride(if is_last { peers.len() } else { 0 }) {
            let Peer { rank, messages, rounds_ahead } = peers.load(peer)?;
            let is_awaited = messages != 0 && self.params.awaits_senders != 0;
            if is_awaited || rounds_ahead != NONE && self.params.is_first_launch != 0 {
                self.await_ready(rank, if is_awaited { 0 } else { rounds_ahead }, true)?;
            }
        }
        Ok(())
    }

    /// The block waits for all the messages of `senders`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_senders(&self, senders: TableRange) -> Result<(), Fatal> {
        let gin = self.gin;
        let block = self.gin.block();
        for sender in senders.every(block.member(), block.size()) {
            let sender = self.peers()?.load(sender)?;
            self.stopwatch.note_contact()?;
            let Peer { rank, messages, .. } = sender;
            self.call()?.wait(
                gin,
                (rank, Needs::Data),
                true,
                #[inline(always)]
                |gin| gin.wait_more_from(gin.thread(), rank, self.arrived, messages.into()),
            )?;
        }
        gin.help_waiting_threads(); // A barrier follows.
        Ok(())
    }

    /// Flushes the puts and ends the round. One block does this, once every task is done.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn end_exchange(&self) -> Result<(), Fatal> {
        let gin = self.gin;
        let block = self.gin.block();
        if !self.messages.is_empty() {
            for context in block.stride(gin.contexts()) {
                gin.context(context)?.flush(gin.thread())?;
            }
            gin.help_waiting_threads();
            block.sync()?;
        }
        if block.member() == 0 {
            let call = self.call()?;
            self.header()?.store(header::CALLS, u64::from(call.number) + 1)?;
            self.state.store(LAST_FLAG, call.flag().into())?;
            self.state.store(ROUND, self.round + 1)?;
            self.state.store(UNDER_WAY, 0)?;
            self.stopwatch.stop()?;
        }
        Ok(())
    }
}
