//! Ranks that leave at different times.

use gin_rt::device::Signal;
use gin_rt::{Communicator, Config, Job, Result};
use std::process::Command;
use std::time::Duration;

/// Rank 0 leaves as soon as it has its data, and rank 1 two seconds later.
fn run_rank(job: &Job, config: &Config) -> Result<()> {
    let comm = Communicator::connect(job, config)?;
    let window = comm.window::<u8>(2)?;
    let stream = comm.stream();
    let peer = 1 - comm.rank();
    window.write(0, &[10 + comm.rank() as u8])?;
    stream.group(|| {
        stream.put(peer, &window, 1, &window, ..1).and(stream.signal(peer, Signal::new(0), 1))
    })?;
    stream.wait_from(peer, Signal::new(0), 1).and(stream.synchronize())?;
    assert_eq!(window.to_vec()?[1], 10 + peer as u8);
    std::thread::sleep(Duration::from_secs(2 * comm.rank() as u64));
    comm.monitor().async_error()
}

/// This test starts copies of itself as the ranks. With a timeout of a day, a drop that waited for the peer would hang.
#[test]
fn a_rank_may_exit_long_before_its_peer_drops_its_communicator() {
    const RANK_VARIABLE: &str = "EXIT_TEST_RANK";
    if std::env::var_os(RANK_VARIABLE).is_some() {
        return run_rank(&Job::from_env().unwrap(), &Config::from_env().unwrap()).unwrap();
    }
    let jobs = ["direct", "shm", "tcp"].map(|path| {
        let itself = "exit::a_rank_may_exit_long_before_its_peer_drops_its_communicator";
        let root =
            std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        [0, 1].map(|rank| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--exact", itself]).envs([
                (RANK_VARIABLE, "1"),
                ("GIN_TRANSPORT", path),
                ("GIN_TIMEOUT", "1day"),
            ]);
            command
                .envs(Job::new(rank, 2, &root, path).unwrap().env())
                .stdout(std::process::Stdio::piped())
                .spawn()
                .unwrap()
        })
    });
    for rank in jobs.into_iter().flatten() {
        let report = String::from_utf8(rank.wait_with_output().unwrap().stdout).unwrap();
        assert!(report.contains("test result: ok. 1 passed"), "{report}");
    }
}
