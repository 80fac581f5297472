//! Passes on what a thread has done to the parts that need to know: the race checker, the wire, the timeline,
//! and the tasks that sleep until something changes.

use crate::race::{AccessKind, AtomicAccess, OperationCall, RaceResult, SignalTarget, WordRead};
use crate::report::report_if_race;
use crate::state::{DescriptorTag, IssuedOperation, RingTicket, State, ThreadId, Wait};
use gin_device::observe::{
    AddTarget, Addition, Count, Flush, KernelEvent, SourceLine, Transfer, WindowOffset,
};

/// Records one note of a running thread. A race ends the run.
pub fn record(state: &mut State, id: ThreadId, note: KernelEvent) {
    let result = check(state, id, note);
    report_if_race(state, result);
    let result = track(state, id, note);
    report_if_race(state, result);
}

/// Reads the word that an atomic or a wait for a packet has just used.
///
/// # Safety
/// `len` bytes at `address` are readable, and `len` is at most 8.
unsafe fn read_word(address: u64, len: u64, at: SourceLine) -> WordRead {
    let mut value = [0; 8];
    // SAFETY: the caller's contract.
    unsafe { value.as_mut_ptr().copy_from(address as *const u8, len as usize) };
    WordRead { address, len, value: u64::from_le_bytes(value), at }
}

/// Tells the race checker, if the run has one, of a note that is not an operation's call.
fn check(state: &mut State, id: ThreadId, note: KernelEvent) -> RaceResult {
    let Some(checker) = &mut state.checker else { return Ok(()) };
    let block = state.gpus.block_mut(id.block);
    let member = block.launch.member;
    let host_call = block.launch.host_call;
    let thread = &mut block.threads[id.index];
    let clock = &mut thread.clock;
    let process_of = |rank| state.communicators.process_of_rank(member, rank);
    match note {
        KernelEvent::ActsFor(at) => thread.acts_for = Some(at),
        KernelEvent::Access { address, len, writes, at } => {
            let at = host_call.or(thread.acts_for.take()).unwrap_or(at);
            let kind = if writes { AccessKind::Store } else { AccessKind::Load };
            checker.access(clock, address..address + len, kind, at)?;
        }
        KernelEvent::Atomic { address, len, reads, writes, order, at } => {
            // SAFETY: the thread has just used this element.
            let word = unsafe { read_word(address, len, at) };
            let access = AtomicAccess { word, reads, writes, order };
            checker.atomic(clock, thread.clock_at_last_fence.as_ref(), access)?;
        }
        KernelEvent::Fence => thread.clock_at_last_fence = Some(clock.clone()),
        KernelEvent::SawPacket { address, at } => {
            // SAFETY: the thread has just read this packet.
            let packet = unsafe { read_word(address, 8, at) };
            checker.observe_packet(clock, packet)?;
        }
        KernelEvent::Resets { signal, at } => checker.reset_signal(clock, member, signal, at)?,
        KernelEvent::Takes { count, at } => {
            checker.consume(clock, member, count, host_call.unwrap_or(at))?
        }
        KernelEvent::Saw { count: Count::Signal { index, sender }, target, .. } => {
            checker.observe_signal(clock, member, index, sender.map(process_of), target);
        }
        KernelEvent::Saw { count: Count::Word(address), target, .. } => {
            checker.observe_word(clock, address, target);
        }
        KernelEvent::Saw { count: Count::Counter(index), target, .. } => {
            checker.observe_counter(clock, member, index, target.unwrap_or(0));
        }
        KernelEvent::Flushed(flush) => {
            checker.flush(clock, member, Flush { peer: flush.peer.map(process_of), ..flush });
        }
        KernelEvent::Added(address) => {
            if let Some(update) = thread.issued.update.take() {
                // SAFETY: the thread has just added to this word.
                let sum = unsafe { (address as *const u64).read() };
                checker.update_arrived(&update, sum);
            }
        }
        KernelEvent::PassesGridBarrier => state.gpus.leave_grid_barrier(id),
        KernelEvent::Issues { .. }
        | KernelEvent::Posts(_)
        | KernelEvent::Posted { .. }
        | KernelEvent::ReachesGridBarrier
        | KernelEvent::Waits { .. }
        | KernelEvent::WaitEnded => {}
    }
    Ok(())
}

/// Does what every run needs, checked or not: follows waits and operations, and wakes whoever they concern.
fn track(state: &mut State, id: ThreadId, note: KernelEvent) -> RaceResult {
    let process = id.block.process;
    let block = state.gpus.block_mut(id.block);
    let member = block.launch.member;
    let host_call = block.launch.host_call;
    let thread = &mut block.threads[id.index];
    let scheduler = &mut state.scheduler;
    match note {
        KernelEvent::Atomic { address, len, writes, at, .. } => {
            thread.polled_at = Some(at);
            // SAFETY: the thread has just used this element.
            let write = (address, unsafe { read_word(address, len, at) }.value);
            // To write the same value again, as a spin lock does, is no progress.
            if writes && std::mem::replace(&mut thread.last_atomic_write, write) != write {
                scheduler.note_progress();
                for neighbour in state.settings.nodes().node_of(process) {
                    scheduler.notify(neighbour);
                }
            }
        }
        KernelEvent::Saw { at, .. } => thread.polled_at = Some(at),
        KernelEvent::Waits { fault, is_barrier, at } => {
            thread.ticket = None; // Its last post may have failed.
            thread.polled_at = Some(at);
            let since = thread.wait.map_or(scheduler.now(), |wait| wait.since);
            thread.wait = Some(Wait { fault, is_barrier, at: host_call.unwrap_or(at), since });
        }
        KernelEvent::WaitEnded => thread.end_wait(&mut state.timeline),
        KernelEvent::Issues { peer, context, transfer, addition, at } => {
            return issue(state, id, peer, context, transfer, addition, at);
        }
        KernelEvent::Posts(context) => {
            let tickets_taken = &mut state.communicators.member_mut(member).tickets_taken;
            let taken = tickets_taken.entry(context).or_default();
            thread.ticket = Some(RingTicket { member, context, number: *taken });
            *taken += 1;
        }
        KernelEvent::Posted { context, ticket, adds, is_weak } => {
            thread.ticket = None;
            let update = if adds { thread.issued.update.take() } else { None };
            let arrow = thread.issued.arrow.take();
            if adds || arrow.is_some() {
                state.wire.tag(member, context, ticket, DescriptorTag { is_weak, update, arrow });
            }
            scheduler.schedule_engine(process, member, context, 0);
        }
        KernelEvent::Added(_) => scheduler.notify(thread.issued.peer),
        KernelEvent::ReachesGridBarrier => {
            let is_last = state.gpus.arrive_at_grid_barrier(id.block);
            if is_last {
                scheduler.note_progress();
                scheduler.notify(process);
            }
        }
        KernelEvent::ActsFor(_)
        | KernelEvent::Access { .. }
        | KernelEvent::Fence
        | KernelEvent::SawPacket { .. }
        | KernelEvent::Resets { .. }
        | KernelEvent::Takes { .. }
        | KernelEvent::Flushed(_)
        | KernelEvent::PassesGridBarrier => {}
    }
    Ok(())
}

/// A thread calls a put, a get or a signal. Its descriptors, or its direct copy and addition, follow.
fn issue(
    state: &mut State,
    id: ThreadId,
    peer_rank: usize,
    context: u32,
    transfer: Option<Transfer>,
    addition: Option<Addition>,
    at: SourceLine,
) -> RaceResult {
    let process = id.block.process;
    let block = state.gpus.block_mut(id.block);
    let member = block.launch.member;
    let thread = &mut block.threads[id.index];
    let peer = state.communicators.process_of_rank(member, peer_rank);

    let mut arrow = state.timeline.start_arrow(thread.clock.actor, peer_rank, transfer, at);
    if state.settings.nodes().is_direct(process, peer) {
        if let Some(start) = arrow.take() {
            state.timeline.end_arrow(start, peer);
        }
        state.scheduler.notify(peer);
    }
    if transfer.is_some_and(|transfer| transfer.counter.is_some()) {
        state.scheduler.notify(process);
    }
    thread.issued = IssuedOperation { peer, update: None, arrow };

    let Some(checker) = &mut state.checker else { return Ok(()) };
    // A stale window has no address. The engine will refuse the operation, so there is nothing to check.
    let address_of = |WindowOffset { window, offset }| {
        let known = state.communicators.member(member).windows.get(&window.slot())?;
        (known.id == window).then(|| known.region[peer_rank].address() + offset)
    };
    let target_of = |addend| match addend {
        AddTarget::Signal(index) => {
            let member = state.communicators.members_with(member).start + peer_rank;
            Some(SignalTarget::Indexed { member, index })
        }
        AddTarget::Word(word) => address_of(word).map(SignalTarget::Word),
    };
    let call = OperationCall {
        context: (member, context),
        peer,
        transfer: transfer.and_then(|transfer| Some((transfer, address_of(transfer.remote)?))),
        addition: addition.and_then(|addition| Some((addition, target_of(addition.to)?))),
        at: block.launch.host_call.unwrap_or(at),
    };
    thread.issued.update = checker.issue(&mut thread.clock, &call)?;
    Ok(())
}
