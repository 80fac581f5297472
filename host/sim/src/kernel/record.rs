//! What kernel code gets from the simulator, and what the simulator makes of its notes.

use crate::race::{AccessKind, Issue, Polled, Target};
use crate::state::block::{BLOCK_LEVEL, Issued, WARP_LEVEL, Wait};
use crate::state::timeline::place;
use crate::state::wire::Tag;
use crate::state::{Alarm, State, Task};
use crate::world::World;
use gin_cpu::BlockState;
use gin_device::abi::opcode;
use gin_device::arch::{GroupCall, Position, Scheduler, WARP, WarpCall};
use gin_device::observe::{Addend, Count, Flush, Line, Moment, Note, Observer, Spot};

/// A thread gives way before one in this many of its loads and stores, and of its operations.
const ACCESSES_PER_TURN: u32 = 32;
const OPERATIONS_PER_TURN: u32 = 4;
/// A thread that loads one element more often in a row is taken to be polling it.
const MAX_REPEATED_LOADS: u64 = 1000;

impl World {
    /// The running thread's block and index. There is none while coroutines are being unwound.
    fn thread(&self) -> Option<(usize, usize)> {
        let Some(Task::Thread(block, thread)) = self.running.get() else { return None };
        Some((block, thread)).filter(|_| !std::thread::panicking())
    }

    fn give_way(&self, (block, thread): (usize, usize), delay: u64) {
        self.state().schedule(Task::Thread(block, thread), delay);
        self.suspend();
    }

    fn join(&self, level: usize, call: impl FnOnce(&mut BlockState, usize)) -> u32 {
        let Some((block, thread)) = self.thread() else { return 0 };
        self.state().arrive(block, thread, level, |state| call(state, thread));
        self.suspend();
        self.state().blocks[block].state.answer(thread)
    }
}

// SAFETY: positions come from the launch's shape, whose shared memory includes the header. That memory
// is a mapping of whole pages, which the launch keeps until it ends.
unsafe impl Scheduler for World {
    fn position(&self) -> Position {
        self.position.get()
    }

    fn shared_memory(&self) -> (*mut u8, usize) {
        let (block, _) = self.thread().expect("only a kernel's threads have shared memory");
        let shared = &self.state().blocks[block].shared;
        (shared.address() as *mut u8, shared.bytes() as usize)
    }

    fn now_ns(&self) -> u64 {
        self.state().now()
    }

    fn pause(&self) {
        self.preempt();
    }

    fn preempt(&self) {
        let delay = self.state().poll_delay();
        if let Some(thread) = self.thread() {
            self.give_way(thread, delay);
        }
    }

    /// Lanes that happen to post together would also happen to be ordered.
    fn lanes_together(&self, _: u32) -> u32 {
        1 << (self.position().thread_in_block() % WARP)
    }

    fn begin_group_call(&self, call: &GroupCall) {
        let Some((block, thread)) = self.thread() else { return };
        if !self.state().begin_group_call(block, thread, call) {
            self.suspend(); // The driver ends this thread.
        }
    }

    fn meet_warp(&self, mask: u32, call: WarpCall) -> u32 {
        let own = self.lanes_together(0);
        if mask != own {
            let level = if call == WarpCall::Sync { WARP_LEVEL } else { 0 };
            return self.join(level, |state, thread| state.meet(thread, mask, call));
        }
        match call {
            WarpCall::Shuffle { value, .. } => value,
            WarpCall::Ballot(vote) => own * u32::from(vote),
            WarpCall::Sync => 0,
        }
    }

    fn block_count(&self, vote: bool) -> u32 {
        self.join(BLOCK_LEVEL, |state, thread| state.arrive(thread, vote))
    }
}

impl Observer for World {
    fn note(&self, note: Note) {
        let Some(at @ (block, thread)) = self.thread() else { return };
        let delay = self.state().delay_before(block, thread, &note);
        if let Some(delay) = delay {
            self.give_way(at, delay);
        }
        if let Note::Posts(context) = note {
            let member = self.state().member_of(block);
            self.start_engine(member, context);
        }
        self.state().take_note(block, thread, note);
        if self.state().has_ended {
            self.suspend();
        }
    }

    fn moment(&self) -> Moment {
        self.state().checker.as_ref().map(|checker| checker.moment()).unwrap_or_default()
    }

    fn sleep(&self, since_ns: u64, timeout_ns: u64) {
        let Some((block, thread)) = self.thread() else { return };
        let is_last_resort = timeout_ns >= self.state().plan.timeout_ns();
        let alarm = Alarm { time: since_ns.saturating_add(timeout_ns), is_last_resort };
        self.state().put_to_sleep(Task::Thread(block, thread), Some(alarm));
        self.suspend();
    }
}

/// # Safety
/// `len` bytes at `address` are readable, and `len` is at most 8.
unsafe fn polled(address: u64, len: u64, at: Line) -> Polled {
    let mut value = [0; 8];
    // SAFETY: the caller's contract.
    unsafe { value.as_mut_ptr().copy_from(address as *const u8, len as usize) };
    Polled { address, len, value: u64::from_le_bytes(value), at }
}

impl State {
    fn member_of(&self, block: usize) -> usize {
        self.streams[self.blocks[block].stream].member
    }

    fn peer_process(&self, member: usize, rank: usize) -> usize {
        self.groups[self.members[member].group].processes[rank]
    }

    /// How long the others run before the thread does what it has noted, if they do at all.
    fn delay_before(&mut self, block: usize, index: usize, note: &Note) -> Option<u64> {
        if let &Note::Access { address, writes, at, .. } = note {
            let thread = &mut self.blocks[block].threads[index];
            let is_repeat = !writes && thread.loaded.0 == address;
            thread.loaded = (address, if is_repeat { thread.loaded.1 + 1 } else { 0 });
            if thread.loaded.1 > MAX_REPEATED_LOADS {
                thread.polled_at = Some(at);
                return Some(self.poll_delay());
            }
        }
        let &Note::Issues { peer, transfer, addition, .. } = note else {
            let is_turn = matches!(note, Note::Access { .. }) && self.links.is_none();
            return (is_turn && self.whims.random.u32(..ACCESSES_PER_TURN) == 0).then_some(0);
        };
        let process = self.blocks[block].process;
        let now = self.now();
        let is_struck = self.take_step(process, false);
        let is_direct =
            self.plan.is_direct(process, self.peer_process(self.member_of(block), peer));
        let Some(links) = &mut self.links else {
            return (is_struck || self.whims.random.u32(..OPERATIONS_PER_TURN) == 0).then_some(1);
        };
        let crossings = match transfer.map(|transfer| transfer.opcode) {
            Some(opcode::GET) => 2,
            Some(opcode::PUT_VALUE) => 1,
            _ => addition.is_some().into(),
        };
        let bytes = transfer.map_or(0, |transfer| transfer.len);
        is_direct
            .then(|| links.copy(process, now, bytes, crossings) - now)
            .or(is_struck.then_some(1))
    }

    fn take_note(&mut self, key: usize, index: usize, note: Note) {
        let member = self.member_of(key);
        let now = self.now();
        let stands_for = self.launch_of(key).stands_for;
        let process = self.blocks[key].process;
        let line = |at: Line| stands_for.unwrap_or(at);
        let group = &self.groups[self.members[member].group];
        let checker = self.checker.as_mut();
        let thread = &mut self.blocks[key].threads[index];
        let view = &mut thread.view;
        let verdict = match note {
            Note::Access { address, len, writes, at } => {
                let at = thread.acts_for.take().unwrap_or(at);
                let deed = if writes { AccessKind::Store } else { AccessKind::Load };
                checker.map(|checker| checker.access(view, address..address + len, deed, line(at)))
            }
            Note::Atomic { address, len, reads, writes, order, at } => {
                // SAFETY: the thread has just used this element.
                let word = unsafe { polled(address, len, at) };
                let is_change = writes
                    && std::mem::replace(&mut thread.wrote, (address, word.value)) != thread.wrote;
                thread.polled_at = Some(at);
                let verdict = checker.map(|checker| {
                    checker.atomic((view, thread.fenced.as_ref()), word, (reads, writes), order)
                });
                if is_change {
                    self.make_progress();
                    for neighbour in self.plan.node_of(process) {
                        self.touch(neighbour);
                    }
                }
                verdict
            }
            Note::SawPacket { address, at } => {
                // SAFETY: the thread has just read this packet.
                let packet = unsafe { polled(address, 8, at) };
                checker.map(|checker| checker.see_packet(view, packet))
            }
            Note::Resets { signal, at } => {
                checker.map(|checker| checker.reset(view, member, signal, at))
            }
            Note::Takes { count, at } => {
                checker.map(|checker| checker.take(view, member, count, line(at)))
            }
            Note::Saw { count, target, at } => {
                thread.polled_at = Some(at);
                match (checker, count) {
                    (None, _) => {}
                    (Some(checker), Count::Signal { index, sender }) => checker.see_signal(
                        view,
                        (member, index),
                        sender.map(|rank| group.processes[rank]),
                        target,
                    ),
                    (Some(checker), Count::Word(word)) => checker.see_word(view, word, target),
                    (Some(checker), Count::Counter(index)) => {
                        checker.see_counter(view, member, index, target.unwrap_or(0))
                    }
                }
                return;
            }
            Note::Flushed(flush) => {
                let flush = Flush { peer: flush.peer.map(|rank| group.processes[rank]), ..flush };
                return checker.into_iter().for_each(|checker| checker.flush(view, member, flush));
            }
            Note::ActsFor(at) => return thread.acts_for = Some(at),
            Note::Fence => return thread.fenced = Some(view.clone()),
            Note::Waits { fault, is_barrier, at } => {
                thread.post = None; // Its last post may have failed.
                let since = thread.wait.map_or(now, |wait| wait.since);
                thread.polled_at = Some(at);
                return thread.wait = Some(Wait { fault, is_barrier, at: line(at), since });
            }
            Note::WaitEnded => return self.end_wait(key, index),
            Note::Issues { .. } => return self.issue(key, index, note, stands_for),
            Note::Posts(context) => {
                let taken = self.members[member].tickets.entry(context).or_default();
                return thread.post = Some((member, context, std::mem::replace(taken, *taken + 1)));
            }
            Note::Posted { context, ticket, adds, is_weak } => {
                thread.post = None;
                let update = thread.issued.update.take_if(|_| adds);
                let origin = thread.issued.origin.take();
                let tag = Tag { is_weak, update, origin };
                if let Some(&socket) = self.members[member]
                    .sockets
                    .get(&context)
                    .filter(|_| adds || tag.origin.is_some())
                {
                    self.sockets[socket].tags.insert(ticket, tag);
                }
                return self.wake_engine(member, context, 0);
            }
            Note::Added(word) => {
                let update = thread.issued.update.take();
                let peer = thread.issued.peer;
                // SAFETY: the thread has just added to this word.
                let sum = unsafe { (word as *const u64).read() };
                for (checker, update) in checker.into_iter().zip(update) {
                    checker.arrive(&update, sum);
                }
                return self.touch(peer);
            }
            Note::ReachesGridBarrier => return self.reach_grid_barrier(key),
            Note::PassesGridBarrier => {
                let opened = self.launch_of(key).grid_barrier.opened.clone();
                return self.blocks[key].threads[index].view.acquire(&opened);
            }
        };
        self.judge(verdict.unwrap_or(Ok(())));
    }

    pub fn end_wait(&mut self, key: usize, index: usize) {
        let thread = &mut self.blocks[key].threads[index];
        if let (Some(Wait { fault, at, since, .. }), agent) =
            (thread.wait.take(), thread.view.agent)
        {
            self.record_span(agent, since, || format!("{fault:#}{}", place(Some(at))));
        }
    }

    fn reach_grid_barrier(&mut self, key: usize) {
        let block = &self.blocks[key];
        let stream = &mut self.streams[block.stream];
        let Some(launch) = &mut stream.launch else { return };
        let barrier = &mut launch.grid_barrier;
        // No one sees this before all the other blocks have arrived too.
        block.gathering().release(stream.agent, &mut barrier.gathered);
        barrier.arrived += 1;
        if barrier.arrived == launch.kernel.shape.block_count() {
            (barrier.arrived, barrier.opened) = (0, barrier.gathered.clone());
            self.make_progress();
            self.touch(self.blocks[key].process);
        }
    }

    fn issue(&mut self, key: usize, index: usize, note: Note, stands_for: Option<Line>) {
        let Note::Issues { peer: rank, context, transfer, addition, at } = note else { return };
        let member = self.member_of(key);
        let process = self.blocks[key].process;
        let peer = self.peer_process(member, rank);
        // The engine refuses an operation on a stale window.
        let locate = |Spot { window, offset }| {
            let known = self.members[member]
                .windows
                .get(&window.slot())
                .filter(|known| known.id == window)?;
            Some(known.region[rank].address() + offset)
        };
        let target = |to| match to {
            Addend::Signal(index) => {
                Some(Target::Signal { member: self.fellows(member).start + rank, index })
            }
            Addend::Word(word) => locate(word).map(Target::Word),
        };
        let issue = Issue {
            context: (member, context),
            peer,
            transfer: transfer.and_then(|transfer| Some((transfer, locate(transfer.remote)?))),
            addition: addition.and_then(|addition| Some((addition, target(addition.to)?))),
            at: stands_for.unwrap_or(at),
        };
        let mut origin = self.origin_of(self.blocks[key].threads[index].view.agent, &note);
        if self.plan.is_direct(process, peer) {
            if let Some(origin) = origin.take() {
                self.record_arrival(origin, peer);
            }
            self.touch(peer);
        }
        if transfer.is_some_and(|transfer| transfer.counter.is_some()) {
            self.touch(process);
        }
        let thread = &mut self.blocks[key].threads[index];
        match self
            .checker
            .as_mut()
            .map_or(Ok(None), |checker| checker.issue(&mut thread.view, &issue))
        {
            Ok(update) => thread.issued = Issued { peer, update, origin },
            Err(race) => self.judge(Err(race)),
        }
    }
}
