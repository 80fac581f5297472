//! Processes that exit, pause, fork or freeze, and networks that split, while a job runs.
//!
//! Each test starts copies of this program, in which the same test acts as a rank: see [`as_rank`].

use crate::hosts::{ADDRESSES, Host};
use crate::support::{
    Finished, Running, command, eventually, finish_all, test_command_line, this_test, unique,
};
use gin_device::prelude::*;
use gin_rt::collectives::{ReduceOp, Standard, StandardOptions};
use gin_rt::{Communicator, Config, ErrorKind, Grid, Job, Result};
use rustix::process::{Pid, Signal as OsSignal, WaitOptions, waitpid};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{ChildStdout, Command, Stdio};
use std::time::Duration;

/// With these, no wait can end by a timer.
const NO_TIMERS: &str = "GIN_TIMEOUT=1day GIN_PEER_TIMEOUT=1day";

/// The process of one rank, as its test sees it.
struct Rank {
    process: Running,
    output: BufReader<ChildStdout>,
}

impl Rank {
    fn start(mut command: Command) -> Self {
        let mut process = Running::start(command.stdin(Stdio::piped()));
        let output = BufReader::new(process.child().stdout.take().unwrap());
        Self { process, output }
    }

    /// Returns once the rank has called `reach_checkpoint`.
    fn wait_for_checkpoint(&mut self) {
        let mut lines = (&mut self.output).lines();
        if !lines.any(|line| line.unwrap().ends_with("@checkpoint")) {
            let mut errors = String::new();
            self.process.child().stderr.take().unwrap().read_to_string(&mut errors).unwrap();
            panic!("a rank ended early: {errors}");
        }
    }

    /// Ends the rank's `wait_until_resumed`.
    fn resume(&mut self) {
        self.process.child().stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    fn signal(&self, signal: OsSignal) {
        self.process.signal(signal);
    }
}

fn finish(ranks: impl IntoIterator<Item = Rank>) -> Finished {
    let (processes, _open_outputs): (Vec<_>, Vec<_>) =
        ranks.into_iter().map(|rank| (rank.process, rank.output)).unzip();
    finish_all(processes)
}

/// Starts the calling test again, once for each rank of a job.
fn start_ranks(world: usize, variables: &str) -> Vec<Rank> {
    let job = format!("GIN_WORLD_SIZE={world} GIN_ROOT=@lifetimes-{} GIN_TOKEN=t", unique());
    let test = this_test();
    let words = test_command_line(&test);
    let start = |rank| Rank::start(command(&words, &format!("GIN_RANK={rank} {job} {variables}")));
    (0..world).map(start).collect()
}

/// This process's communicator, if it was started as a rank.
fn as_rank() -> Option<Communicator> {
    std::env::var_os("GIN_RANK")?;
    let comm = Communicator::connect(&Job::from_env().unwrap(), &Config::from_env().unwrap());
    let comm = comm.unwrap();
    comm.host_barrier().unwrap();
    Some(comm)
}

/// In a rank: ends the test's `wait_for_checkpoint`.
fn reach_checkpoint() {
    println!("@checkpoint");
}

/// In a rank: waits for the test's `resume`.
fn wait_until_resumed() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

fn wait_for(comm: &Communicator, peer: usize, count: u64) -> Result<()> {
    comm.stream().wait_from(peer, Signal::new(0), count)?;
    comm.stream().synchronize()
}

fn exchange_signals(comm: &Communicator, peer: usize) -> Result<()> {
    comm.stream().signal(peer, Signal::new(0), 1)?;
    wait_for(comm, peer, 1)
}

/// The two that stay are not neighbours in the failure detector, and so have to connect to each other.
#[test]
fn two_of_64_go_on_after_the_others_have_exited_cleanly() {
    const STAYING: [usize; 2] = [0, 21];
    if let Some(comm) = as_rank() {
        if STAYING.contains(&comm.rank()) {
            wait_until_resumed();
            assert_eq!(comm.failed_ranks(), [0; 0]);
            exchange_signals(&comm, STAYING[0] + STAYING[1] - comm.rank()).unwrap();
            let shrunk = comm.shrink().unwrap();
            assert_eq!(shrunk.placement().former_ranks, STAYING);
            shrunk.host_barrier().unwrap();
            comm.monitor().async_error().unwrap();
        }
        return;
    }
    let mut ranks = start_ranks(64, "GIN_SIGNALS=16 GIN_CONTEXTS=1 GIN_RING_DEPTH=16");
    let mut staying = [ranks.remove(STAYING[1]), ranks.remove(STAYING[0])];
    finish(ranks);
    for rank in &mut staying {
        rank.resume();
    }
    finish(staying);
}

#[test]
fn a_rank_whose_neighbours_have_all_left_still_learns_of_a_death() {
    if let Some(comm) = as_rank() {
        if comm.rank() % 6 == 0 {
            assert_eq!(wait_for(&comm, 6 - comm.rank(), 1).unwrap_err().culprit(), Some(6));
        }
        return;
    }
    let mut ranks = start_ranks(12, NO_TIMERS);
    let victim = ranks.remove(6);
    let mut survivor = ranks.remove(0);
    finish(ranks);
    victim.signal(OsSignal::KILL);
    eventually(|| survivor.process.has_exited());
    finish([survivor]);
}

#[test]
fn a_pause_shorter_than_the_deadline_does_no_harm() {
    if let Some(comm) = as_rank() {
        if comm.rank() == 1 {
            reach_checkpoint();
            wait_until_resumed();
        }
        exchange_signals(&comm, 1 - comm.rank()).unwrap();
        return comm.host_barrier().unwrap();
    }
    let mut jobs = ["direct", "tcp"].map(|path| start_ranks(2, &format!("GIN_TRANSPORT={path}")));
    for job in &mut jobs {
        job[1].wait_for_checkpoint();
        job[1].signal(OsSignal::STOP);
    }
    // A lost host would have been declared failed after 10 s.
    std::thread::sleep(Duration::from_secs(12));
    for mut job in jobs {
        job[1].signal(OsSignal::CONT);
        job[1].resume();
        finish(job);
    }
}

/// `GIN_TIMEOUT` is the deadline of a wait. A short one is no reason to kill a process.
#[test]
fn a_short_pause_does_no_harm_under_a_short_deadline_either() {
    if std::env::var_os("GIN_RANK").is_some() {
        let job = Job::from_env().unwrap();
        let config = Config::from_env().unwrap();
        // A loaded machine may miss so short a deadline.
        let connect = |_| Communicator::connect(&job, &config).ok();
        let comm = (0..10).find_map(connect).unwrap();
        reach_checkpoint();
        wait_until_resumed();
        return assert_eq!(comm.failed_ranks(), [0; 0]);
    }
    let mut ranks = start_ranks(2, "GIN_TIMEOUT=2s");
    for rank in &mut ranks {
        rank.wait_for_checkpoint();
    }
    ranks[1].signal(OsSignal::STOP);
    std::thread::sleep(Duration::from_secs(4));
    assert_eq!(ranks[1].process.child().try_wait().unwrap(), None, "it was killed");
    ranks[1].signal(OsSignal::CONT);
    for rank in &mut ranks {
        rank.resume();
    }
    finish(ranks);
}

#[kernel]
fn count_in_rank_0(gin: Gin, window: Window<u64>) -> Result<(), Fault> {
    let view = gin.peer_view(0, window)?;
    for count in 1..u64::MAX {
        match view {
            Some(view) => view.store(0, count)?,
            None => gin.put_value(gin.thread(), 0, window, 0, count)?,
        }
    }
    Ok(())
}

#[test]
fn a_frozen_rank_that_was_declared_failed_cannot_change_a_survivors_window() {
    wake_a_writer_that_was_declared_failed(&["direct", "shm", "tcp"]);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs Soft-RoCE: tests/run long"]
fn on_soft_roce_a_frozen_rank_that_was_declared_failed_cannot_change_a_survivors_window() {
    wake_a_writer_that_was_declared_failed(&["verbs"]);
}

fn wake_a_writer_that_was_declared_failed(paths: &[&str]) {
    if let Some(comm) = as_rank() {
        let window = comm.window::<u64>(1).unwrap();
        if comm.rank() == 1 {
            return comm.run::<count_in_rank_0>(Grid::new(1, 1), (&window,)).unwrap();
        }
        eventually(|| window.to_vec().unwrap() != [0]);
        reach_checkpoint();
        assert_eq!(wait_for(&comm, 1, 1).unwrap_err().culprit(), Some(1));
        window.write(0, &[0]).unwrap();
        reach_checkpoint();
        wait_until_resumed();
        assert_eq!(window.to_vec().unwrap(), [0]);
        return;
    }
    // The jobs wait out their peer timeouts at the same time.
    let mut jobs = Vec::new();
    for path in paths {
        let variables = format!("GIN_TIMEOUT=1day GIN_PEER_TIMEOUT=2s GIN_TRANSPORT={path}");
        let mut ranks = start_ranks(2, &variables);
        ranks[0].wait_for_checkpoint();
        ranks[1].signal(OsSignal::STOP);
        jobs.push(ranks);
    }
    for mut ranks in jobs {
        ranks[0].wait_for_checkpoint();
        ranks[1].signal(OsSignal::CONT);
        std::thread::sleep(Duration::from_millis(500));
        ranks[0].resume();
        finish([ranks.remove(0)]);
    }
}

/// Rank 0 is the victim, since its side would win a tie.
#[test]
fn one_of_two_shrinks_after_the_other_has_died_or_frozen() {
    if let Some(comm) = as_rank() {
        reach_checkpoint();
        assert_eq!(wait_for(&comm, 0, 1).unwrap_err().culprit(), Some(0));
        assert_eq!(comm.shrink().unwrap().placement().former_ranks, [1]);
        return;
    }
    let cases = [(OsSignal::KILL, "direct"), (OsSignal::STOP, "direct"), (OsSignal::STOP, "tcp")];
    let jobs = cases.map(|(signal, path)| {
        let variables = format!("GIN_TIMEOUT=1day GIN_PEER_TIMEOUT=2s GIN_TRANSPORT={path}");
        let mut ranks = start_ranks(2, &variables);
        for rank in &mut ranks {
            rank.wait_for_checkpoint();
        }
        ranks[0].signal(signal);
        ranks
    });
    for mut ranks in jobs {
        finish(ranks.pop());
    }
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn only_one_side_of_a_split_network_shrinks() {
    if let Some(comm) = as_rank() {
        reach_checkpoint();
        eventually(|| comm.failed_ranks().len() == 2);
        if comm.rank() < 2 {
            return comm.shrink().unwrap().host_barrier().unwrap();
        }
        let refusal = comm.shrink().unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::PeerFailed);
        assert!(refusal.to_string().contains("ranks 0-1 cannot be reached"), "{refusal}");
        let shrunk = comm.shrink_without_quorum().unwrap();
        assert_eq!(shrunk.placement().former_ranks, [2, 3]);
        return shrunk.host_barrier().unwrap();
    }
    let hosts = Host::pair();
    let test = this_test();
    let words = test_command_line(&test);
    // The deadline is far off, and the lost host has to be noticed long before it.
    let job = format!("GIN_WORLD_SIZE=4 GIN_ROOT={}:29400 GIN_TIMEOUT=1day", ADDRESSES[0]);
    let start = |rank: usize| {
        Rank::start(hosts[rank / 2].command(&words, &format!("GIN_RANK={rank} {job} GIN_TOKEN=t")))
    };
    let mut ranks = Vec::from_iter((0..4).map(start));
    for rank in &mut ranks {
        rank.wait_for_checkpoint();
    }
    // The addresses stay, and every packet between the hosts is dropped.
    for (host, other) in hosts.iter().zip([ADDRESSES[1], ADDRESSES[0]]) {
        host.shell(&format!("ip neighbour replace {other} lladdr 02:00:00:00:00:99 dev eth0"));
    }
    finish(ranks);
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn ranks_shrink_while_their_first_interface_is_down() {
    if let Some(comm) = as_rank() {
        reach_checkpoint();
        wait_until_resumed();
        let shrunk = comm.shrink().unwrap();
        exchange_signals(&shrunk, 1 - shrunk.rank()).unwrap();
        return shrunk.host_barrier().unwrap();
    }
    let hosts = Host::pair();
    Host::join(&hosts, 1, ["10.78.0.1", "10.78.0.2"]);
    let test = this_test();
    let words = test_command_line(&test);
    let job = format!("GIN_WORLD_SIZE=2 GIN_ROOT={}:29400 GIN_TIMEOUT=20s", ADDRESSES[0]);
    let mut ranks = [0, 1].map(|rank| {
        Rank::start(hosts[rank].command(&words, &format!("GIN_RANK={rank} {job} GIN_TOKEN=t")))
    });
    for rank in &mut ranks {
        rank.wait_for_checkpoint();
    }
    hosts[1].shell("ip link set eth0 down");
    for rank in &mut ranks {
        rank.resume();
    }
    finish(ranks);
}

/// Returns the child's id in the parent, and nothing in the child.
fn fork() -> Option<Pid> {
    // SAFETY: the children below only drop values, read their input and exit.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    Pid::from_raw(child)
}

#[kernel]
fn wait_for_peer(gin: Gin) -> Result<(), Fault> {
    gin.wait_next_from(gin.thread(), 1 - gin.rank(), Signal::new(2))
}

#[test]
fn a_forked_child_drops_what_it_inherited_and_the_parent_goes_on() {
    if let Some(comm) = as_rank() {
        let peer = 1 - comm.rank();
        let window = comm.window::<u8>(8).unwrap();
        let plan =
            Standard::new(&comm, &comm.world().unwrap(), &StandardOptions::default()).unwrap();
        let sum = comm.buffer_from(&[1]).unwrap();
        let all_reduce = |stream| plan.all_reduce(stream, &sum, &sum, 1, ReduceOp::Sum);
        let stream = comm.new_stream().unwrap();
        let graph = stream.capture(|| stream.put(peer, &window, 0, &window, 4..)).unwrap();
        let launch = comm.launch::<wait_for_peer>(Grid::new(1, 1), ()).unwrap();
        // Both streams have work that only the parent will finish.
        stream.wait_from(peer, Signal::new(1), 1).unwrap();
        all_reduce(&stream).unwrap();
        let Some(child) = fork() else {
            // SAFETY: it only sets a timer, which ends a child that hangs.
            unsafe { libc::alarm(15) };
            let refusals = [comm.host_barrier(), all_reduce(comm.stream())];
            let is_refused =
                refusals.into_iter().all(|it| it.unwrap_err().to_string().contains("forked"));
            assert!(stream.synchronize().is_err());
            comm.monitor().abort();
            drop((launch, graph, stream, window, plan, sum, comm));
            std::process::exit(if is_refused { 0 } else { 3 });
        };
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0), "{status:?}");
        comm.host_barrier().unwrap();
        let third = comm.new_stream().unwrap();
        for signal in [1, 2] {
            third.signal(peer, Signal::new(signal), 1).unwrap();
        }
        third.synchronize().unwrap();
        launch.wait().unwrap();
        stream.replay(&graph).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(sum.to_vec().unwrap(), [2]);
        comm.monitor().async_error().unwrap();
        return comm.host_barrier().unwrap();
    }
    for path in ["direct", "tcp"] {
        finish(start_ranks(2, &format!("GIN_TIMEOUT=20s GIN_TRANSPORT={path}")));
    }
}

#[test]
fn a_rank_with_a_forked_worker_is_declared_failed_as_soon_as_it_is_killed() {
    if let Some(comm) = as_rank() {
        if comm.rank() == 0 {
            reach_checkpoint();
            return eventually(|| comm.failed_ranks() == [1]);
        }
        if fork().is_some() {
            reach_checkpoint();
        }
        wait_until_resumed();
        std::process::exit(0);
    }
    let mut ranks = start_ranks(2, NO_TIMERS);
    for rank in &mut ranks {
        rank.wait_for_checkpoint();
    }
    ranks[1].signal(OsSignal::KILL);
    finish([ranks.remove(0)]);
}
