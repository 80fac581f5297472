//! The barriers, shuffles and votes of one block, as a GPU keeps them. A thread that has exited
//! counts as having arrived everywhere.

use gin_device::arch::{GroupCall, WARP, WarpCall};
use gin_device::{Fault, FaultKind};
use std::mem::{discriminant, take};

const LANES: usize = WARP as usize;

#[derive(Clone, Copy, Default)]
struct WarpState {
    live: u32,
    /// Lanes waiting in `meet`.
    meeting: u32,
    /// Lanes waiting at the block's barrier.
    at_barrier: u32,
    /// Lanes waiting to learn who else is making the same call.
    gathering: u32,
    /// The first thread to begin the warp's current call, until all lanes have.
    first: Option<(usize, GroupCall)>,
}

/// A thread that cannot go on, because its group is in another call or gave other arguments.
#[derive(Clone, Copy)]
pub struct Stuck {
    pub thread: usize,
    /// A member of the group that differs from it.
    pub other: usize,
    pub fault: Fault,
}

#[derive(Clone, Copy)]
struct ThreadState {
    mask: u32,
    call: WarpCall,
    key: u32,
    answer: u32,
}

pub struct BlockState {
    threads: Vec<ThreadState>,
    warps: Vec<WarpState>,
    live: usize,
    at_barrier: usize,
    votes: u32,
    /// The first thread to begin the block's current call, until all threads have.
    first: Option<(usize, GroupCall)>,
    /// The thread whose call `begin` has just refused.
    refused: Option<Stuck>,
    /// Threads whose answer is ready. The scheduler takes them from here.
    pub woken: Vec<usize>,
}

fn lanes_of(mask: u32) -> impl Iterator<Item = usize> {
    let without_lowest = |&rest: &u32| Some(rest & rest.wrapping_sub(1));
    std::iter::successors(Some(mask), without_lowest)
        .take_while(|&rest| rest != 0)
        .map(|rest| rest.trailing_zeros() as usize)
}

fn warp_and_bit(thread: usize) -> (usize, u32) {
    (thread / LANES, 1 << (thread % LANES))
}

impl BlockState {
    pub fn new(size: usize) -> Self {
        let warp = |first: usize| WarpState {
            live: u32::MAX >> (LANES - (size - first).min(LANES)),
            ..Default::default()
        };
        Self {
            threads: vec![ThreadState { mask: 0, call: WarpCall::Sync, key: 0, answer: 0 }; size],
            warps: (0..size).step_by(LANES).map(warp).collect(),
            live: size,
            first: None,
            refused: None,
            at_barrier: 0,
            votes: 0,
            woken: Vec::new(),
        }
    }

    pub fn answer(&self, thread: usize) -> u32 {
        self.threads[thread].answer
    }

    pub fn has_ended(&self) -> bool {
        self.live == 0
    }

    /// Compares a thread's call with that of the first member of its group to begin one. If this
    /// returns false, the thread must end its turn, and `take_stuck` then gives it.
    pub fn begin(&mut self, thread: usize, call: &GroupCall) -> bool {
        let first = match call.is_of_block() {
            true => &mut self.first,
            false => &mut self.warps[thread / LANES].first,
        };
        let Some((other, expected)) = first else {
            *first = Some((thread, *call));
            return true;
        };
        let Err(fault) = call.check_against(expected) else { return true };
        self.refused = Some(Stuck { thread, other: *other, fault });
        false
    }

    /// After a turn of `thread`: a thread that can never go on, which the caller must end with its
    /// fault. That is one whose call was refused, or a lane of that warp if some lanes wait for the
    /// warp and all the rest for something else.
    pub fn take_stuck(&mut self, thread: usize) -> Option<Stuck> {
        if self.refused.is_some() {
            return self.refused.take();
        }
        let first_thread = thread / LANES * LANES;
        let warp = &self.warps[thread / LANES];
        if warp.meeting == 0 || warp.live != warp.meeting | warp.at_barrier {
            return None;
        }
        let lane = warp.meeting.trailing_zeros() as usize;
        let others = if warp.at_barrier != 0 { warp.at_barrier } else { warp.meeting };
        let fault = match &warp.first {
            Some((_, call)) => call.divergence(),
            None => Fault::of_kernel(FaultKind::Divergence),
        };
        Some(Stuck {
            thread: first_thread + lane,
            other: first_thread + others.ilog2() as usize,
            fault,
        })
    }

    pub fn arrive(&mut self, thread: usize, vote: bool) {
        let (warp, bit) = warp_and_bit(thread);
        self.warps[warp].at_barrier |= bit;
        self.at_barrier += 1;
        self.votes += u32::from(vote);
        self.open_barrier_if_full();
    }

    fn open_barrier_if_full(&mut self) {
        if self.at_barrier == self.live {
            let votes = take(&mut self.votes);
            self.at_barrier = 0;
            self.first = None;
            for warp in 0..self.warps.len() {
                let lanes = take(&mut self.warps[warp].at_barrier);
                self.wake(warp, lanes, |_, _| votes);
            }
        }
    }

    pub fn meet(&mut self, thread: usize, mask: u32, call: WarpCall) {
        let (warp, bit) = warp_and_bit(thread);
        (self.threads[thread].mask, self.threads[thread].call) = (mask, call);
        self.warps[warp].meeting |= bit;
        self.end_meeting_if_full(thread);
    }

    fn end_meeting_if_full(&mut self, thread: usize) {
        let (warp, bit) = warp_and_bit(thread);
        let ThreadState { mask, call, .. } = self.threads[thread];
        let lanes = (mask | bit) & self.warps[warp].live;
        let threads = &self.threads[warp * LANES..];
        let agrees = |lane: usize| {
            threads[lane].mask == mask && discriminant(&threads[lane].call) == discriminant(&call)
        };
        if lanes & !self.warps[warp].meeting != 0 || !lanes_of(lanes).all(agrees) {
            return;
        }
        let votes = lanes_of(lanes).fold(0, |votes, lane| {
            votes | u32::from(threads[lane].call == WarpCall::Ballot(true)) << lane
        });
        self.warps[warp].meeting &= !lanes;
        self.warps[warp].first.take_if(|(first, _)| lanes & warp_and_bit(*first).1 != 0);
        self.wake(warp, lanes, |threads, lane| match threads[lane].call {
            WarpCall::Shuffle { from, .. } => {
                match threads.get(from as usize).map(|source| source.call) {
                    Some(WarpCall::Shuffle { value, .. }) if lanes >> from & 1 != 0 => value,
                    _ => 0xdead_beef, // Unspecified on a GPU, so nothing that could pass for right.
                }
            }
            WarpCall::Ballot(_) | WarpCall::Sync => votes,
        });
    }

    /// Adds a thread to those of its warp that are making the same call. Returns whether it is the
    /// first, and then the caller must `end_gathering` once the other lanes have had a turn.
    pub fn gather(&mut self, thread: usize, key: u32) -> bool {
        let (warp, bit) = warp_and_bit(thread);
        self.threads[thread].key = key;
        let state = &mut self.warps[warp];
        let first = state.gathering == 0;
        state.gathering |= bit;
        if first && state.live & !(state.meeting | state.at_barrier) == bit {
            self.end_gathering(warp);
            return false;
        }
        first
    }

    pub fn end_gathering(&mut self, warp: usize) {
        let lanes = take(&mut self.warps[warp].gathering);
        self.wake(warp, lanes, |threads, lane| {
            lanes_of(lanes).fold(0, |same, other| {
                same | u32::from(threads[other].key == threads[lane].key) << other
            })
        });
    }

    /// The thread has returned, or was stuck.
    pub fn exit(&mut self, thread: usize) {
        let (warp, bit) = warp_and_bit(thread);
        self.warps[warp].meeting &= !bit;
        self.warps[warp].first.take_if(|(first, _)| *first == thread);
        self.warps[warp].live &= !bit;
        self.live -= 1;
        for lane in lanes_of(self.warps[warp].meeting) {
            self.end_meeting_if_full(warp * LANES + lane);
        }
        self.open_barrier_if_full();
    }

    /// `answer` gets the warp's threads and a lane.
    fn wake(&mut self, warp: usize, lanes: u32, answer: impl Fn(&[ThreadState], usize) -> u32) {
        for lane in lanes_of(lanes) {
            self.threads[warp * LANES + lane].answer = answer(&self.threads[warp * LANES..], lane);
            self.woken.push(warp * LANES + lane);
        }
    }
}
