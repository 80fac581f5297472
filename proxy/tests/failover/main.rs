//! The failover protocol on a fake network, in seeded runs with no clock. Two ranks stream to each
//! other, and what each receiver sees must be what one pass through the sender's program gives.

mod network;
mod program;
mod rank;

use fastrand::Rng;
use gin_proxy::failover::Path;
use gin_proxy::{RETRIES_EXCEEDED, Status, Work};
use network::{Fault, Network, Port};
use program::{Target, write_stamp};
use rank::{Rank, SEARCH_TIMEOUT, TICK};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

const FAULTS: [Fault; 4] = [Fault::Down, Fault::Silent, Fault::Mute, Fault::Late];

/// One seeded run of two ranks on a fake network.
struct Run<'a> {
    network: &'a RefCell<Network>,
    ranks: [Rank<'a>; 2],
    nics: [u8; 2],
    random: Rng,
    /// The tick before which each rank's lane is not stepped.
    paused_until: [u64; 2],
    /// For each rank, the tick before which its protocol is not stepped, and how long it pauses
    /// after each step.
    protocol_paused: [(u64, Duration); 2],
}

fn ticks(time: Duration) -> u64 {
    time.div_duration_f64(TICK) as u64
}

/// Prints the seed of a run that panics.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the run with seed {}", self.0);
        }
    }
}

fn for_each_run(runs: u64, ambiguous: bool, mut body: impl FnMut(&mut Run)) {
    for seed in (0..runs).map(Seed) {
        let mut random = Rng::with_seed(seed.0);
        let nics = [[2, 2], [2, 2], [1, 2], [3, 2]][random.usize(..4)];
        let mut network = Network::new(random.fork());
        for (rank, nics) in nics.into_iter().enumerate() {
            network.open((rank, random.u8(..nics)));
            network.ends[rank].remote = Some(1 - rank);
        }
        let network = &RefCell::new(network);
        let rank =
            |rank| Rank::new(network, rank, nics, program::random(&mut random, 300, ambiguous));
        let ranks = [0, 1].map(rank);
        let protocol_paused = Default::default();
        body(&mut Run { network, ranks, nics, random, paused_until: [0; 2], protocol_paused });
    }
}

impl Run<'_> {
    fn tick(&mut self) {
        self.network.borrow_mut().tick();
        let now = self.network.borrow().now;
        for (rank, paused_until) in self.ranks.iter_mut().zip(&mut self.paused_until) {
            if now >= *paused_until {
                rank.step_lane([0, 0, 0, 0, 0, 1, 2, 5][self.random.usize(..8)]);
                *paused_until =
                    now + if self.random.u8(..100) == 0 { self.random.u64(..50) } else { 0 };
            }
        }
        for (rank, (paused_until, pause)) in self.ranks.iter_mut().zip(&mut self.protocol_paused) {
            if now >= *paused_until {
                rank.step_protocol();
                *paused_until = now + ticks(*pause);
            }
        }
    }

    fn run_random_ticks(&mut self, most: u64) {
        for _ in 0..self.random.u64(..most) {
            self.tick();
        }
    }

    /// Ticks until `condition` holds for both ranks, and returns how many ticks that took.
    fn run_until(&mut self, condition: impl Fn(&Rank) -> bool) -> u32 {
        let ticks = (0..100_000).find(|_| {
            self.tick();
            self.ranks.iter().all(&condition)
        });
        ticks.expect("it hangs")
    }

    fn inject_fault(&mut self, port: Port, fault: Fault) {
        self.network.borrow_mut().faults.push((port, fault));
        if fault == Fault::Down {
            self.ranks[port.0].protocol.port_is_down(port.1, &Status::Local("down".into()));
        }
    }

    /// Breaks the port that a lane is using, on a rank that has another.
    fn inject_random_fault(&mut self) {
        let rank = if self.nics[0] == 1 { 1 } else { self.random.usize(..2) };
        let fault = FAULTS[self.random.usize(..FAULTS.len())];
        self.inject_fault((rank, self.ranks[rank].io.path().local), fault);
    }

    fn clear_faults(&mut self) {
        for ((rank, nic), _) in std::mem::take(&mut self.network.borrow_mut().faults) {
            self.ranks[rank].protocol.port_is_up(nic);
        }
    }

    /// Faults come and go, also in the middle of a move, and the last one stays.
    fn stream_through_faults(&mut self) {
        for _ in 0..3 {
            self.clear_faults();
            self.run_random_ticks(100);
            self.inject_random_fault();
            self.run_random_ticks(150);
        }
        self.run_until(|rank| rank.is_done());
        self.run_random_ticks(300); // For the packets that are late.
    }

    /// Compares what each receiver saw with the reference. If the sender's lane failed, it must be
    /// a prefix.
    fn check_observations(&self) {
        for (sender, receiver) in self.ranks.iter().zip(self.network.borrow().targets.iter().rev())
        {
            let reference = Target::after(&sender.program);
            if sender.failure.is_none() {
                assert_eq!(
                    (&receiver.observations, receiver.cells),
                    (&reference.observations, reference.cells)
                );
            }
            assert!(reference.observations.starts_with(&receiver.observations));
            let covered = Target::after(&sender.program[..sender.completed]);
            assert!(receiver.observations.starts_with(&covered.observations));
        }
    }
}

#[test]
fn receivers_see_each_request_once_and_in_order_through_any_one_fault() {
    let mut failovers = 0;
    let mut too_late = 0;
    for_each_run(2000, false, |run| {
        run.stream_through_faults();
        assert_eq!(run.ranks.each_ref().map(|rank| &rank.failure), [&None; 2]);
        run.check_observations();
        failovers += run.ranks.iter().map(|rank| rank.io.failovers).sum::<u64>();
        too_late += run.network.borrow().too_late;
    });
    assert!(failovers > 4000 && too_late > 1000, "{failovers} and {too_late} prove too little");
}

/// Checks what holds however writes are reordered: signals come once and in order, each after the
/// writes before it, none of which lands again, and no packet lands twice.
fn check_contract(sender: &Rank, receiver: &Target) {
    let is_signal = |work: &Work| matches!(work, Work::Add { amount: 1.., .. });
    let mut signals = sender.program.iter().enumerate().filter(|(_, work)| is_signal(work));
    let mut landed = BTreeSet::new();
    let mut covered = 0;
    for &work in &receiver.log {
        if let Some(stamp) = write_stamp(work) {
            assert!(stamp > covered as u64, "{work:?} landed after a later signal");
            let is_packet =
                matches!(work, Work::Packets { .. } | Work::Value { is_packet: true, .. });
            assert!(landed.insert(stamp) || !is_packet, "{work:?} landed twice");
        } else if is_signal(&work) {
            let (index, expected) = signals.next().expect("a signal too many");
            assert_eq!(work, *expected);
            for &earlier in &sender.program[covered..index] {
                assert!(write_stamp(earlier).is_none_or(|stamp| landed.contains(&stamp)));
            }
            covered = index;
        }
    }
    assert!(sender.failure.is_some() || signals.next().is_none(), "a signal was lost");
}

#[test]
fn the_contract_holds_through_faults_when_writes_land_out_of_order() {
    for ambiguous in [false, true] {
        let mut failovers = 0;
        for_each_run(500, ambiguous, |run| {
            run.network.borrow_mut().reorders_writes = true;
            run.stream_through_faults();
            for (rank, sender) in run.ranks.iter().enumerate() {
                assert!(ambiguous || sender.failure.is_none(), "{:?}", sender.failure);
                check_contract(sender, &run.network.borrow().targets[1 - rank]);
                failovers += sender.io.failovers;
            }
        });
        assert!(failovers > 50, "{failovers} failovers prove too little");
    }
}

#[test]
fn an_unknown_outcome_fails_its_lane_with_the_reason_and_is_never_repeated() {
    let reasons = ["low-latency packets", "a window address", "add up to zero"];
    let mut given = [0; 3];
    let mut survived = 0;
    for_each_run(1000, true, |run| {
        run.stream_through_faults();
        run.check_observations();
        for rank in &run.ranks {
            match rank.failure.as_ref().map(Status::to_string) {
                Some(why) => {
                    given[reasons.iter().position(|it| why.contains(it)).expect(&why)] += 1
                }
                None => survived += rank.io.failovers,
            }
        }
    });
    assert!(given.iter().all(|&count| count > 20) && survived > 20, "{given:?}, {survived}");
}

#[test]
fn lanes_go_back_to_a_repaired_port_with_no_unknown_outcome() {
    for_each_run(300, true, |run| {
        let programs = run.ranks.each_mut().map(|rank| std::mem::take(&mut rank.program));
        run.inject_fault((1, run.ranks[1].home.local), Fault::Down);
        run.run_until(|rank| rank.io.path() != rank.home);
        for (rank, program) in run.ranks.iter_mut().zip(programs) {
            rank.program = program;
        }
        run.clear_faults();
        run.run_until(|rank| rank.is_done() && rank.io.path() == rank.home);
        assert_eq!(run.ranks.each_ref().map(|rank| &rank.failure), [&None; 2]);
        run.check_observations();
    });
}

#[test]
fn a_peer_that_is_slow_to_answer_is_waited_for() {
    for_each_run(30, false, |run| {
        run.run_random_ticks(50);
        run.protocol_paused[1].1 = Duration::from_millis(run.random.u64(1100..1600));
        run.inject_fault((1, run.ranks[1].home.local), Fault::Down);
        run.run_until(|rank| rank.is_done());
        assert_eq!(run.ranks.each_ref().map(|rank| &rank.failure), [&None; 2]);
        run.check_observations();
    });
}

#[test]
fn a_lane_on_its_way_home_outlasts_a_peer_that_stalls() {
    for_each_run(30, false, |run| {
        let programs = run.ranks.each_mut().map(|rank| std::mem::take(&mut rank.program));
        run.inject_fault((1, run.ranks[1].home.local), Fault::Down);
        run.run_until(|rank| rank.io.path() != rank.home);
        run.run_random_ticks(100);
        run.clear_faults();
        let moves = |run: &Run| run.ranks.each_ref().map(|rank| rank.io.moves_asked);
        let before = moves(run);
        while moves(run) == before {
            run.tick();
        }
        let stalls = usize::from(moves(run)[0] != before[0]);
        run.protocol_paused[stalls].0 = run.network.borrow().now + ticks(2 * SEARCH_TIMEOUT);
        for (rank, program) in run.ranks.iter_mut().zip(programs) {
            rank.program = program;
        }
        run.run_until(|rank| rank.is_done());
        assert_eq!(run.ranks.each_ref().map(|rank| &rank.failure), [&None; 2]);
        run.check_observations();
    });
}

#[test]
fn with_no_path_left_the_first_error_comes_back_in_bounded_time() {
    for_each_run(100, false, |run| {
        run.run_random_ticks(50);
        for nic in 0..run.nics[1] {
            run.inject_fault((1, nic), Fault::Silent);
        }
        assert!(TICK * run.run_until(|rank| rank.is_done()) < 2 * SEARCH_TIMEOUT);
        for rank in &run.ranks {
            assert_eq!(rank.failure, Some(Status::Verbs(RETRIES_EXCEEDED)));
            let route = |path: Path| Some(format!("{path:?}"));
            assert_eq!(rank.lane.failed_route().map(|at| at.device.clone()), route(rank.home));
        }
        run.check_observations();
    });
}

#[test]
fn an_idle_lane_outlives_an_outage_of_every_path() {
    for_each_run(50, false, |run| {
        let programs = run.ranks.each_mut().map(|rank| std::mem::take(&mut rank.program));
        for nic in 0..run.nics[1] {
            run.inject_fault((1, nic), Fault::Down);
        }
        for _ in 0..ticks(2 * SEARCH_TIMEOUT) {
            run.tick();
        }
        run.clear_faults();
        for (rank, program) in run.ranks.iter_mut().zip(programs) {
            rank.program = program;
        }
        run.run_until(|rank| rank.is_done());
        assert_eq!(run.ranks.each_ref().map(|rank| &rank.failure), [&None; 2]);
        run.check_observations();
    });
}
