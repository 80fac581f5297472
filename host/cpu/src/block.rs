//! The barriers, shuffles and votes of one block, as a GPU keeps them.
//!
//! This is a state machine with no threads of its own. A scheduler tells it that a thread has entered a
//! call, suspends that thread, and resumes the threads that then appear in [`BlockState::woken`]. A thread
//! that has exited counts as having arrived everywhere.

use gin_device::arch::{GroupCall, WARP, WarpCall};
use gin_device::{Fault, FaultKind};
use std::mem::{discriminant, take};

const LANES: usize = WARP as usize;
/// What a shuffle reads from a lane that takes no part. On a GPU that is unspecified, so here it is
/// nothing that could pass for right.
const UNSPECIFIED: u32 = 0xdead_beef;

/// Where the lanes of one warp are. Each mask has a bit for each lane.
#[derive(Clone, Copy, Default)]
struct WarpState {
    /// Lanes that have not exited.
    live: u32,
    /// Lanes waiting in a sync, shuffle or vote of the warp.
    in_warp_call: u32,
    /// Lanes waiting at the block's barrier.
    at_barrier: u32,
    /// Lanes waiting to learn which others are making the same call.
    coalescing: u32,
    /// The first thread to begin the warp's current group call, and its call, until all lanes have.
    first_caller: Option<(usize, GroupCall)>,
}

/// The arguments of a thread's latest call, and its answer.
#[derive(Clone, Copy)]
struct ThreadState {
    /// The lanes that take part in `call`.
    mask: u32,
    call: WarpCall,
    /// Lanes with equal keys are coalesced.
    key: u32,
    answer: u32,
}

/// A thread that can never go on, because its group is in another call or gave other arguments.
#[derive(Clone, Copy)]
pub struct StuckThread {
    /// Its index in the block.
    pub thread: usize,
    /// A member of the group that differs from it.
    pub other: usize,
    /// The fault with which it must end.
    pub fault: Fault,
}

/// Which threads of one block wait for which. Threads are named by their index in the block.
pub struct BlockState {
    threads: Vec<ThreadState>,
    warps: Vec<WarpState>,
    /// How many threads have not exited.
    live: usize,
    /// How many of them wait at the barrier, and how many of those have voted yes.
    at_barrier: usize,
    votes: u32,
    /// The first thread to begin the block's current group call, and its call, until all threads have.
    first_caller: Option<(usize, GroupCall)>,
    /// The thread whose call `begin_group_call` has just refused.
    refused: Option<StuckThread>,
    /// Threads whose answer is ready. The scheduler takes them from here.
    pub woken: Vec<usize>,
}

/// The lanes whose bits are set, from the lowest.
fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// A thread's warp, and its bit in that warp's masks.
fn warp_and_bit(thread: usize) -> (usize, u32) {
    (thread / LANES, 1 << (thread % LANES))
}

impl BlockState {
    /// A block of `size` threads, none of which waits.
    pub fn new(size: usize) -> Self {
        let warp = |first_thread: usize| {
            let lanes = (size - first_thread).min(LANES);
            WarpState { live: u32::MAX >> (LANES - lanes), ..Default::default() }
        };
        Self {
            threads: vec![ThreadState { mask: 0, call: WarpCall::Sync, key: 0, answer: 0 }; size],
            warps: (0..size).step_by(LANES).map(warp).collect(),
            live: size,
            at_barrier: 0,
            votes: 0,
            first_caller: None,
            refused: None,
            woken: Vec::new(),
        }
    }

    /// What a woken thread's call returns.
    pub fn answer(&self, thread: usize) -> u32 {
        self.threads[thread].answer
    }

    /// Whether all its threads have exited.
    pub fn has_ended(&self) -> bool {
        self.live == 0
    }

    /// Compares a thread's call with that of the first member of its group to begin one. If this returns
    /// false, the thread must end its turn, and [`take_stuck`](Self::take_stuck) then gives it.
    pub fn begin_group_call(&mut self, thread: usize, call: &GroupCall) -> bool {
        let first_caller = if call.is_of_block() {
            &mut self.first_caller
        } else {
            &mut self.warps[thread / LANES].first_caller
        };
        let Some((other, expected)) = first_caller else {
            *first_caller = Some((thread, *call));
            return true;
        };
        let Err(fault) = call.check_against(expected) else { return true };
        self.refused = Some(StuckThread { thread, other: *other, fault });
        false
    }

    /// Finds a thread that can never go on, after a turn of `thread`. The caller must end it.
    ///
    /// That is a thread whose call was refused, or a lane of `thread`'s warp if some lanes there wait for
    /// the warp and all the rest wait for something else.
    pub fn take_stuck(&mut self, thread: usize) -> Option<StuckThread> {
        if self.refused.is_some() {
            return self.refused.take();
        }
        let warp = &self.warps[thread / LANES];
        if warp.in_warp_call == 0 || warp.live != warp.in_warp_call | warp.at_barrier {
            return None;
        }
        let first_thread = thread / LANES * LANES;
        let others = if warp.at_barrier != 0 { warp.at_barrier } else { warp.in_warp_call };
        Some(StuckThread {
            thread: first_thread + warp.in_warp_call.trailing_zeros() as usize,
            other: first_thread + others.ilog2() as usize,
            fault: match &warp.first_caller {
                Some((_, call)) => call.divergence(),
                None => Fault::of_kernel(FaultKind::Divergence),
            },
        })
    }

    /// A thread enters the block's barrier, as in `__syncthreads_count`. Its answer counts the yes votes.
    pub fn enter_barrier(&mut self, thread: usize, vote: bool) {
        let (warp, bit) = warp_and_bit(thread);
        self.warps[warp].at_barrier |= bit;
        self.at_barrier += 1;
        self.votes += u32::from(vote);
        self.open_barrier_if_full();
    }

    fn open_barrier_if_full(&mut self) {
        if self.at_barrier != self.live {
            return;
        }
        let votes = take(&mut self.votes);
        self.at_barrier = 0;
        self.first_caller = None;
        for warp in 0..self.warps.len() {
            let lanes = take(&mut self.warps[warp].at_barrier);
            self.wake(warp, lanes, |_, _| votes);
        }
    }

    /// A thread enters a sync, shuffle or vote of the lanes in `mask`.
    pub fn enter_warp_call(&mut self, thread: usize, mask: u32, call: WarpCall) {
        let (warp, bit) = warp_and_bit(thread);
        self.threads[thread].mask = mask;
        self.threads[thread].call = call;
        self.warps[warp].in_warp_call |= bit;
        self.end_warp_call_if_full(thread);
    }

    /// Answers the call that `thread` is in, if every live lane of its mask is in a like one.
    fn end_warp_call_if_full(&mut self, thread: usize) {
        let (warp, bit) = warp_and_bit(thread);
        let ThreadState { mask, call, .. } = self.threads[thread];
        let lanes = (mask | bit) & self.warps[warp].live;
        if lanes & !self.warps[warp].in_warp_call != 0 {
            return;
        }
        let mut ballot = 0;
        for lane in lanes_of(lanes) {
            let other = &self.threads[warp * LANES + lane];
            if other.mask != mask || discriminant(&other.call) != discriminant(&call) {
                return;
            }
            ballot |= u32::from(other.call == WarpCall::Ballot(true)) << lane;
        }
        self.warps[warp].in_warp_call &= !lanes;
        self.warps[warp].first_caller.take_if(|(first, _)| lanes & warp_and_bit(*first).1 != 0);
        self.wake(warp, lanes, |threads, lane| {
            let WarpCall::Shuffle { from, .. } = threads[lane].call else { return ballot };
            match threads.get(from as usize).map(|source| source.call) {
                Some(WarpCall::Shuffle { value, .. }) if lanes >> from & 1 != 0 => value,
                _ => UNSPECIFIED,
            }
        });
    }

    /// A thread asks which lanes of its warp are here with the same `key`, as in
    /// `__match_any_sync(__activemask(), key)`.
    ///
    /// Returns whether it is the first to wait. The caller must then call
    /// [`end_coalescing`](Self::end_coalescing) once the other lanes have had a turn.
    pub(crate) fn coalesce(&mut self, thread: usize, key: u32) -> bool {
        let (warp, bit) = warp_and_bit(thread);
        self.threads[thread].key = key;
        let state = &mut self.warps[warp];
        let is_first = state.coalescing == 0;
        state.coalescing |= bit;
        let could_come = state.live & !(state.in_warp_call | state.at_barrier);
        if is_first && could_come == bit {
            self.end_coalescing(warp);
            return false;
        }
        is_first
    }

    /// Answers each lane that is in [`coalesce`](Self::coalesce) with the mask of those that have its key.
    pub(crate) fn end_coalescing(&mut self, warp: usize) {
        let lanes = take(&mut self.warps[warp].coalescing);
        self.wake(warp, lanes, |threads, lane| {
            let mut same_key = 0;
            for other in lanes_of(lanes) {
                same_key |= u32::from(threads[other].key == threads[lane].key) << other;
            }
            same_key
        });
    }

    /// A thread has returned, or was stuck. No call waits for it any more.
    pub fn exit(&mut self, thread: usize) {
        let (warp, bit) = warp_and_bit(thread);
        self.warps[warp].in_warp_call &= !bit;
        self.warps[warp].first_caller.take_if(|(first, _)| *first == thread);
        self.warps[warp].live &= !bit;
        self.live -= 1;
        for lane in lanes_of(self.warps[warp].in_warp_call) {
            self.end_warp_call_if_full(warp * LANES + lane);
        }
        self.open_barrier_if_full();
    }

    /// Wakes some lanes of a warp. `answer` gets the threads from the warp's first on, and a lane.
    fn wake(&mut self, warp: usize, lanes: u32, answer: impl Fn(&[ThreadState], usize) -> u32) {
        let first_thread = warp * LANES;
        for lane in lanes_of(lanes) {
            self.threads[first_thread + lane].answer = answer(&self.threads[first_thread..], lane);
            self.woken.push(first_thread + lane);
        }
    }
}
