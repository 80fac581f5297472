//! Proxy threads sleep while no kernel runs, and wake for all that needs them. This is a program of its own
//! with one test, since it finds the process's proxy threads by their name.

use gin_device::Signal;
use gin_host::{Communicator, Config, Result, Transport, run_local};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

const GO: Signal = Signal::new(0);

/// The scheduler's statistics of each proxy thread, which change whenever it runs.
fn proxy_statistics() -> Vec<String> {
    let mut statistics = Vec::new();
    for task in fs::read_dir("/proc/self/task").unwrap() {
        let task = task.unwrap().path();
        if fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("gin-proxy")) {
            let status = fs::read_to_string(task.join("status")).unwrap();
            let facts = status.lines().filter(|it| it.contains("ctxt") || it.starts_with("State"));
            statistics.push(facts.collect());
        }
    }
    assert_eq!(statistics.len(), 2);
    statistics
}

/// Returns once both proxies have slept for a tenth of a second on end.
#[track_caller]
fn await_deep_sleep() {
    let end = Instant::now() + Duration::from_secs(20);
    loop {
        let before = proxy_statistics();
        thread::sleep(Duration::from_millis(100));
        if before.iter().all(|it| it.contains("sleeping")) && proxy_statistics() == before {
            return;
        }
        assert!(Instant::now() < end, "the proxies do not sleep: {before:?}");
    }
}

/// Rank 0 does nearly all. It sets `is_waiting` once it waits for rank 1's signal.
fn run_rank(comm: &Communicator, is_waiting: &AtomicBool) -> Result<()> {
    let stream = comm.stream();
    let source = comm.window::<u64>(1)?;
    let copy = comm.window::<u64>(1)?;
    source.write(0, &[40 + comm.rank() as u64])?;
    comm.host_barrier()?;
    if comm.rank() == 1 {
        while !is_waiting.load(Ordering::Relaxed) {
            comm.monitor().async_error()?;
            thread::sleep(Duration::from_millis(10));
        }
        thread::sleep(Duration::from_millis(100));
        stream.signal(0, GO, 1)?;
        stream.synchronize()?;
        return comm.host_barrier();
    }
    let get = || {
        copy.write(0, &[0])?;
        stream.get(1, &copy, 0, &source, ..)
    };
    let check = || -> Result<()> {
        stream.synchronize()?;
        assert_eq!(copy.to_vec()?, [41]);
        Ok(())
    };

    // A launch wakes this rank's proxy, and its request wakes the peer's. Both go back to sleep, although
    // nobody waits for the launch.
    await_deep_sleep();
    get()?;
    await_deep_sleep();
    check()?;

    // So does a replay, at any moment of the proxies' way to sleep.
    let graph = stream.capture(|| stream.get(1, &copy, 0, &source, ..))?;
    for step in 0..40 {
        thread::sleep(Duration::from_micros(250 * step));
        copy.write(0, &[0])?;
        stream.replay(&graph)?;
        check()?;
    }
    await_deep_sleep();

    // Work that posts long after its launch finds the proxy awake.
    stream.wait_from(1, GO, 1)?;
    get()?;
    is_waiting.store(true, Ordering::Relaxed);
    check()?;
    comm.host_barrier()
}

#[test]
fn proxies_sleep_while_no_kernel_runs_and_wake_for_launches_and_peers() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let config = Config::default().transport(transport).timeout(Duration::from_secs(30));
        let is_waiting = AtomicBool::new(false);
        run_local(2, &config, |comm| run_rank(comm, &is_waiting)).unwrap();
    }
}
