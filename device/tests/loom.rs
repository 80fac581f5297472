//! Model checks of the shipped ring: loom runs the real `Producer::post` and `Consumer` under the
//! schedules and stale reads that the memory model allows, up to a bound on preemptions.
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test -p gin-device --test loom --profile loom --target-dir target/loom
//! ```
//!
//! `LOOM_MAX_PREEMPTIONS` overrides each test's bound, for a deeper run.
#![cfg(loom)]

use gin_device::FaultKind;
use gin_device::abi::{LAP_MASK, Mirror, RingCursor, RingPort, Slot, alarm};
use gin_device::arch::{Position, Scheduler, Scope, WarpCall, Word, with_scheduler};
use gin_device::ring::{Consumer, Producer, Slots, WaitLimits};
use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};
use loom::thread::{self, JoinHandle};
use std::cell::Cell;
use std::rc::Rc; // Loom's threads share one OS thread, and its `Arc` would add ordering.
use std::sync::atomic::Ordering::Release;

/// Longer than the interval between a wait's looks at the alarm.
const LONG_TICK_NS: u64 = 1_000_000;
/// Two waiters can yield to each other for ever at no cost in preemptions. After this many idle
/// polls an execution therefore stops branching and runs to its end on a fair schedule.
const EXPLORED_POLLS: u32 = 4;
const POLLS_WHEN_STUCK: u32 = 100;

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000; // Enough for `POLLS_WHEN_STUCK` to be reached first.
    builder.check(model);
}

/// A descriptor in which every word holds the id and its own index, clear of the lap bits.
fn descriptor(id: u64) -> [u64; 4] {
    [1, 2, 3, 4].map(|place| id << 8 | place << 4)
}

fn id_of([a, b, c, d]: [u64; 4]) -> u64 {
    let id = a >> 8;
    assert_eq!([a & !LAP_MASK, b, c & !LAP_MASK, d], descriptor(id), "torn descriptor");
    id
}

fn sorted(mut ids: Vec<u64>) -> Vec<u64> {
    ids.sort_unstable();
    ids
}

/// One ring, with what its producers need.
#[derive(Default)]
struct Ring {
    slots: Vec<Slot>,
    port: RingPort,
    cursor: RingCursor,
    alarm: Word,
    alarm_mirror: Mirror,
    idle_polls: Cell<u32>,
}

impl Ring {
    fn slots(&self) -> Slots {
        // SAFETY: the vector has at least that many slots, and each user keeps the ring alive.
        unsafe { Slots::new(self.slots.as_ptr(), self.slots.len().ilog2()) }
    }

    fn post(&self, id: u64, release: bool) -> Result<(), FaultKind> {
        let limits = WaitLimits {
            alarm: &self.alarm,
            alarm_mirror: &self.alarm_mirror,
            timeout_ns: u64::MAX,
            inbox: gin_device::abi::InboxView::NONE,
            expects_inbox: false,
        };
        Producer { context: 0, slots: self.slots(), port: &self.port, cursor: &self.cursor, limits }
            .post(descriptor(id), release)
            .map(drop)
    }

    fn idle(&self) {
        let polls = self.idle_polls.get() + 1;
        self.idle_polls.set(polls);
        assert!(polls < POLLS_WHEN_STUCK, "the ring is stuck: a descriptor or a credit was lost");
        if polls > EXPLORED_POLLS {
            loom::skip_branch();
        }
        thread::yield_now();
    }
}

/// The consumer, which runs on the model's main thread.
struct Proxy {
    consumer: Consumer,
    ring: Rc<Ring>,
}

impl Proxy {
    fn new(capacity: usize, first_ticket: u64) -> Self {
        let slots = (0..capacity).map(|_| Slot::default()).collect();
        let ring = Rc::new(Ring { slots, ..Ring::default() });
        ring.cursor.tail.store(first_ticket, Scope::Device);
        ring.cursor.credit.copy.store(first_ticket, Scope::Device);
        // SAFETY: the proxy keeps the ring alive for as long as the consumer.
        let consumer = unsafe { Consumer::new(ring.slots(), &ring.port, first_ticket) };
        Self { consumer, ring }
    }

    /// A thread alone in its warp. Its clock stands still, so it never looks at the alarm.
    fn lane(&self) -> Lane {
        Lane { ring: self.ring.clone(), index: 0, warp: None, now: Cell::new(1), tick_ns: 0 }
    }

    fn try_take(&mut self) -> Option<u64> {
        let id = id_of(self.consumer.peek()?);
        self.consumer.advance();
        self.consumer.publish_credit();
        Some(id)
    }

    fn take(&mut self) -> u64 {
        loop {
            match self.try_take() {
                Some(id) => return id,
                None => self.ring.idle(),
            }
        }
    }

    /// Takes `count` descriptors while `producers` run, and checks that they left no more.
    fn take_all(&mut self, count: usize, producers: [JoinHandle<()>; 2]) -> Vec<u64> {
        let ids = (0..count).map(|_| self.take()).collect();
        for producer in producers {
            producer.join().unwrap();
        }
        assert_eq!(self.try_take(), None, "a descriptor that nobody posted");
        assert_eq!(self.ring.cursor.tail.load(Scope::Device), self.consumer.head());
        assert_eq!(self.ring.port.poisoned.load(Scope::System), 0);
        ids
    }
}

/// The rendezvous of a warp's two lanes. Its lock orders memory at every call, which a GPU promises
/// only for `WarpCall::Sync`, so these tests cannot show that the ring needs that call.
#[derive(Default)]
struct Warp {
    calls: Mutex<[Vec<WarpCall>; 2]>,
    arrived: Condvar,
}

impl Warp {
    const LANES: u32 = 0b11;

    /// Returns what each lane brought.
    fn meet(&self, lane: usize, call: WarpCall) -> [WarpCall; 2] {
        let mut calls = self.calls.lock().unwrap();
        let meeting = calls[lane].len();
        calls[lane].push(call);
        self.arrived.notify_one();
        while calls[1 - lane].len() <= meeting {
            calls = self.arrived.wait(calls).unwrap();
        }
        calls.each_ref().map(|calls| calls[meeting])
    }
}

/// One thread of a kernel.
struct Lane {
    ring: Rc<Ring>,
    index: u32,
    warp: Option<Rc<Warp>>,
    now: Cell<u64>,
    tick_ns: u64,
}

impl Lane {
    fn spawn<R: 'static>(self, body: impl FnOnce(&Ring) -> R + 'static) -> JoinHandle<R> {
        thread::spawn(move || with_scheduler(&self, || body(&self.ring)))
    }
}

// SAFETY: the models only post to a ring, which uses no shared memory.
unsafe impl Scheduler for Lane {
    fn position(&self) -> Position {
        let thread = [self.index, 0, 0];
        Position { thread, block_dims: [2, 1, 1], block: [0; 3], grid_dims: [1; 3] }
    }

    fn shared_memory(&self) -> (*mut u8, usize) {
        unreachable!("the ring uses no shared memory")
    }

    fn now_ns(&self) -> u64 {
        self.now.replace(self.now.get() + self.tick_ns)
    }

    fn pause(&self) {
        self.ring.idle();
    }

    fn preempt(&self) {}

    fn lanes_together(&self, _: u32) -> u32 {
        // No meeting here: its ordering would stand in for the ring's own.
        if self.warp.is_some() { Warp::LANES } else { 1 }
    }

    fn meet_warp(&self, mask: u32, call: WarpCall) -> u32 {
        assert_eq!(mask, self.lanes_together(0));
        let calls = self.warp.as_ref().map_or([call; 2], |warp| warp.meet(self.index as _, call));
        match (call, calls) {
            (_, [WarpCall::Sync, WarpCall::Sync]) => 0,
            (_, [WarpCall::Ballot(a), WarpCall::Ballot(b)]) => {
                (u32::from(a) | u32::from(b) << 1) & mask
            }
            (
                WarpCall::Shuffle { from, .. },
                [WarpCall::Shuffle { value: a, .. }, WarpCall::Shuffle { value: b, .. }],
            ) => [a, b][from as usize],
            _ => panic!("the lanes diverged: {calls:?}"),
        }
    }

    fn block_count(&self, _: bool) -> u32 {
        unreachable!("the ring uses no block barrier")
    }
}

/// One producer posts 1 and 2 while another posts 3. Both kinds of post take part, because they
/// acquire their credit differently.
fn two_producers(capacity: usize, first_ticket: u64) {
    let mut proxy = Proxy::new(capacity, first_ticket);
    let producers = [
        proxy.lane().spawn(|ring| {
            ring.post(1, false).unwrap();
            ring.post(2, true).unwrap();
        }),
        proxy.lane().spawn(|ring| ring.post(3, false).unwrap()),
    ];
    let ids = proxy.take_all(3, producers);
    assert!(matches!(ids[..], [1, 2, 3] | [1, 3, 2] | [3, 1, 2]), "consumed {ids:?}");
}

/// Two lanes post together. The follower's ticket comes from the leader's claim, so lane order is
/// the only possible order.
fn two_lanes(capacity: usize) {
    let mut proxy = Proxy::new(capacity, 0);
    let warp = Rc::new(Warp::default());
    let lanes = [0, 1].map(|index| {
        Lane { index, warp: Some(warp.clone()), ..proxy.lane() }
            .spawn(move |ring| ring.post(u64::from(index) + 1, true).unwrap())
    });
    assert_eq!(proxy.take_all(2, lanes), [1, 2]);
}

#[test]
fn two_producers_lose_duplicate_and_tear_nothing() {
    check(3, || two_producers(4, 0));
}

#[test]
fn a_full_ring_of_one_slot_loses_duplicates_and_tears_nothing() {
    check(2, || two_producers(1, 0));
}

#[test]
fn a_full_ring_of_two_slots_loses_duplicates_and_tears_nothing() {
    check(2, || two_producers(2, 0));
}

#[test]
fn tickets_wrap_around_without_loss() {
    // With the first start the ticket that waits for room is the one that wraps. With the second,
    // a wrapped ticket also finds room by a credit that has not wrapped.
    for first_ticket in [u64::MAX - 1, u64::MAX] {
        check(2, move || two_producers(2, first_ticket));
    }
}

#[test]
fn data_written_before_a_releasing_post_is_visible_to_the_consumer() {
    // In the smaller ring, one of the posts fills its slot from the wait for room.
    for capacity in [2, 1] {
        check(2, move || {
            let mut proxy = Proxy::new(capacity, 0);
            let data = Rc::new([UnsafeCell::new(0), UnsafeCell::new(0)]);
            let producers = [1, 2].map(|id| {
                let data = data.clone();
                proxy.lane().spawn(move |ring| {
                    // SAFETY: this is the cell's only writer, and loom panics on a race.
                    data[id as usize - 1].with_mut(|value| unsafe { *value = id });
                    ring.post(id, true).unwrap();
                })
            });
            for _ in &producers {
                let id = proxy.take();
                // SAFETY: the post orders the write before this read, or else loom panics.
                assert_eq!(data[id as usize - 1].with(|value| unsafe { *value }), id);
            }
            proxy.take_all(0, producers);
        });
    }
}

#[test]
fn lanes_of_a_warp_claim_adjacent_slots_with_one_atomic() {
    check(2, || two_lanes(2));
}

#[test]
fn a_warp_gets_through_a_ring_smaller_than_itself() {
    check(2, || two_lanes(1));
}

#[test]
fn abort_ends_the_wait_for_room_and_poisons_the_ring() {
    check(2, || {
        let mut proxy = Proxy::new(1, 0);
        let producers = [&[1, 2][..], &[3]].map(|ids| {
            Lane { tick_ns: LONG_TICK_NS, ..proxy.lane() }.spawn(move |ring| {
                ids.iter().map(|&id| (id, ring.post(id, false))).collect::<Vec<_>>()
            })
        });
        // One credit: the second ticket races with the abort, and the third never gets room.
        let mut consumed = vec![proxy.take()];
        proxy.ring.alarm.atomic().store(alarm::ABORTED, Release);
        let posts: Vec<_> = producers.into_iter().flat_map(|lane| lane.join().unwrap()).collect();
        consumed.extend(std::iter::from_fn(|| proxy.try_take()));

        let mut accepted = Vec::new();
        for &(id, result) in &posts {
            match result {
                Ok(()) => accepted.push(id),
                Err(kind) => assert!(matches!(kind, FaultKind::Aborted | FaultKind::Poisoned)),
            }
        }
        assert!(posts.iter().any(|post| post.1 == Err(FaultKind::Aborted)), "{posts:?}");
        assert_eq!(sorted(consumed), accepted);
        assert_eq!(proxy.ring.port.poisoned.load(Scope::System), 1);
        let late = with_scheduler(&proxy.lane(), || proxy.ring.post(4, false));
        assert_eq!(late, Err(FaultKind::Poisoned));
    });
}
