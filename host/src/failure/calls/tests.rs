//! Two ranks' logs, with the test in the place of their kernels and of the network between them.

use super::{Announcement, ApplicationGraph, CallLog, Description, DeviceCounter, PlanId, PlanLog};
use super::{StallLimits, StreamTicket};
use gin_base::backend::Running;
use gin_base::error::Result;
use gin_device::collective::{Needs, launch_id, record};
use gin_proxy::Allocation;
use std::sync::Arc;
use std::time::Duration;

const NEVER: StallLimits =
    StallLimits { single_stream: Duration::MAX, near_deadline: Duration::MAX };

/// One of two ranks, with two plans and one stream.
struct Rank {
    rank: usize,
    log: CallLog,
    stream: StreamTicket,
    /// Each plan's stall record and its counter of calls.
    plans: [[Arc<Allocation>; 2]; 2],
}

fn description() -> Description {
    Description::new(format_args!("a call"))
}

impl Rank {
    fn new(rank: usize) -> Self {
        let log = CallLog::default();
        let plans = [(); 2].map(|()| {
            let [record, counter] = [(); 2].map(|()| Arc::new(Allocation::private(4096).unwrap()));
            let id = PlanId { serial: log.next_serial(), lowest_rank: 0 };
            let memory = Arc::downgrade(&counter);
            let on_device = DeviceCounter { memory, offset: 0, is_history: false, inbox: None };
            log.add_plan(PlanLog::new(id, rank, 2, &record, on_device, NEVER));
            [record, counter]
        });
        Self { rank, stream: log.open_stream(), log, plans }
    }

    fn queue(&self, plan: usize) {
        self.log.note_launch(plan as u64, description(), 0, self.stream.number);
    }

    fn capture(&self, plan: usize, graph: &Arc<dyn Running>) {
        self.queue(plan);
        let graph = ApplicationGraph { replays: Arc::downgrade(graph), stream: self.stream.number };
        self.log.note_capture(plan as u64, Some(graph));
    }

    fn write_record(&self, plan: usize, word: usize, value: u64) {
        self.plans[plan][0].write_host(8 * word as u64, &value.to_ne_bytes());
    }

    fn set_calls_begun(&self, plan: usize, count: u32) {
        self.plans[plan][1].write_host(0, &(u64::from(count) << 32).to_ne_bytes());
    }

    /// Does what a kernel does when it has waited long for the other rank.
    fn stall(&self, plan: usize, number: u32) {
        let id = launch_id(number, 0);
        self.set_calls_begun(plan, number + 1);
        self.write_record(plan, record::CHECKSUM, id ^ description().signature());
        self.write_record(plan, record::LAUNCH, id);
        self.write_record(plan, record::awaited(1 - self.rank, Needs::ThisCall), id);
    }

    fn end_stall(&self, plan: usize) {
        self.write_record(plan, record::awaited(1 - self.rank, Needs::ThisCall), 0);
    }

    /// Reviews this rank's log, tells `other` the news, and returns whether it has found a mismatch.
    fn finds_mismatch(&self, other: &Self) -> bool {
        let mut has_found = false;
        for announcement in self.log.review(0) {
            match announcement {
                Announcement::Stall(stall) => other.log.hear_stall(stall),
                Announcement::Call(call) => other.log.hear_call(call),
                Announcement::Failure(_) | Announcement::LocalFailure(_) => has_found = true,
            }
        }
        has_found
    }
}

/// Stands for one of the application's graphs.
struct Replays;

impl Running for Replays {
    fn is_finished(&self) -> bool {
        true
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_stall_that_has_ended_is_no_part_of_a_cycle() {
    for has_ended in [false, true] {
        let [first, second] = [0, 1].map(Rank::new);
        for plan in [0, 1] {
            first.queue(plan);
            second.queue(1 - plan);
        }
        first.stall(0, 0);
        assert!(!first.finds_mismatch(&second));
        if has_ended {
            first.end_stall(0);
            assert!(!first.finds_mismatch(&second));
        }
        second.stall(1, 0);
        assert_eq!(second.finds_mismatch(&first), !has_ended);
    }
}

#[test]
fn the_applications_graphs_are_a_mismatch_if_each_has_both_plans_in_another_order() {
    for is_one_graph in [true, false] {
        let graphs: [Arc<dyn Running>; 2] = [Arc::new(Replays), Arc::new(Replays)];
        let ranks = [0, 1].map(Rank::new);
        for rank in &ranks {
            rank.capture(rank.rank, &graphs[0]);
            // Two graphs may be replayed on two streams.
            rank.capture(1 - rank.rank, &graphs[usize::from(!is_one_graph)]);
            rank.set_calls_begun(1 - rank.rank, 7);
            rank.stall(rank.rank, 7);
        }
        assert!(!ranks[0].finds_mismatch(&ranks[1]));
        assert_eq!(ranks[1].finds_mismatch(&ranks[0]), is_one_graph);
    }
}

#[test]
fn slow_data_in_the_applications_graph_is_no_mismatch() {
    let graph: Arc<dyn Running> = Arc::new(Replays);
    let [behind, ahead] = [0, 1].map(Rank::new);
    for rank in [&behind, &ahead] {
        rank.capture(0, &graph);
        rank.capture(1, &graph);
    }
    // One rank has finished its call of plan 0, but what it sent there has not arrived yet.
    behind.set_calls_begun(1, 7);
    behind.stall(0, 7);
    ahead.set_calls_begun(0, 8);
    ahead.stall(1, 7);
    for _ in 0..2 {
        assert!(!behind.finds_mismatch(&ahead) && !ahead.finds_mismatch(&behind));
    }
}
