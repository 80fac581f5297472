//! The bootstrap: ranks that cannot connect, and connections that must be refused.

use gin_rt::{Communicator, Config, Error, ErrorKind, Job, Result, Setup};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

/// Rank 0 of a local job, with its address and token.
fn root(world: usize) -> (Job, String, String) {
    let job = Job::local(world).unwrap().remove(0);
    let value = |name| job.env().find(|variable| variable.0 == name).unwrap().1;
    (job.clone(), value("GIN_ROOT"), value("GIN_TOKEN"))
}

fn connect_all(ranks: &[(Job, Config)]) -> Vec<Result<Communicator>> {
    thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .iter()
            .map(|(job, config)| scope.spawn(|| Communicator::connect(job, config)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_all_fail(outcomes: Vec<Result<Communicator>>, kind: ErrorKind, words: &str) {
    for error in outcomes.into_iter().map(Result::unwrap_err) {
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn ranks_that_disagree_on_the_job_are_all_told_how() {
    for (others, words) in [
        ([(1, 3), (2, 4)], "world size: rank 0 has 3 and rank 2 has 4"),
        ([(1, 3), (1, 3)], "they are rank 1"),
    ] {
        let (first, address, token) = root(3);
        let others = others.map(|(rank, world)| Job::new(rank, world, &address, &token).unwrap());
        let ranks: Vec<_> =
            [first].into_iter().chain(others).map(|job| (job, Config::default())).collect();
        assert_all_fail(connect_all(&ranks), ErrorKind::Mismatch, words);
    }
}

#[test]
fn ranks_that_disagree_on_a_setting_are_all_told_how() {
    let ranks: Vec<_> = Job::local(3)
        .unwrap()
        .into_iter()
        .zip([4, 4, 2].map(|count| Config::default().contexts(count)))
        .collect();
    assert_all_fail(
        connect_all(&ranks),
        ErrorKind::Mismatch,
        "(GIN_CONTEXTS): rank 0 has 4 and rank 2 has 2",
    );
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let jobs = Job::local(3).unwrap().into_iter().take(2);
    let ranks: Vec<_> = jobs
        .zip([1, 10].map(|seconds| Config::default().timeout(Duration::from_secs(seconds))))
        .collect();
    assert_all_fail(connect_all(&ranks), ErrorKind::Timeout, "for rank 2");
}

#[test]
fn strangers_and_wrong_tokens_do_not_disturb_a_job() {
    let (first, address, token) = root(2);
    let config = Config::default();
    thread::scope(|scope| {
        let root = scope.spawn(|| Communicator::connect(&first, &config)?.host_allgather(b"a"));
        let _strangers =
            [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &[0xff; 3], &[0; 4], &[3, 0, 0, 0, 1, 2, 3]].map(
                |greeting| {
                    let mut stranger = TcpStream::connect(&address).unwrap();
                    stranger.write_all(greeting).unwrap();
                    stranger
                },
            );
        let refused = Communicator::connect(&Job::new(1, 2, &address, "guess").unwrap(), &config)
            .unwrap_err();
        assert!(refused.to_string().contains("GIN_TOKEN"), "{refused}");
        let member =
            Communicator::connect(&Job::new(1, 2, &address, &token).unwrap(), &config).unwrap();
        assert_eq!(
            [member.host_allgather(b"b").unwrap(), root.join().unwrap().unwrap()],
            [[b"a", b"b"]; 2]
        );
    });
}

/// A listener on a free port, with its address.
fn listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// Forwards the next connection to `relay` on to `root`. Returns the bytes that its client and `root` sent.
fn relay_one(relay: &TcpListener, root: &str) -> [Vec<u8>; 2] {
    let client = relay.accept().unwrap().0;
    let root = TcpStream::connect(root).unwrap();
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        let mut sent = Vec::new();
        let mut buffer = [0; 4096];
        while let Ok(read @ 1..) = from.read(&mut buffer) {
            sent.extend(&buffer[..read]);
            let _ = to.write_all(&buffer[..read]);
        }
        let _ = to.shutdown(Shutdown::Write);
        sent
    };
    thread::scope(|scope| {
        let up = scope.spawn(|| pass(&client, &root));
        let down = pass(&root, &client);
        [up.join().unwrap(), down]
    })
}

fn connect_and_drop(job: &Job) -> Result<()> {
    Communicator::connect(job, &Config::default())?.host_barrier()
}

#[test]
fn a_slow_member_gets_in_through_a_flood_of_silent_connections() {
    let (first, address, token) = root(2);
    let (relay, relay_address) = listener();
    let member = Job::new(1, 2, &relay_address, &token).unwrap();
    thread::scope(|scope| {
        let ranks = [&first, &member].map(|job| scope.spawn(|| connect_and_drop(job)));
        // The member's first connection is held up until the flood has pushed it out.
        let connection = relay.accept().unwrap();
        let mut held_up = TcpStream::connect(&address).unwrap();
        let _flood = [(); 200].map(|()| TcpStream::connect(&address).unwrap());
        held_up.read_to_end(&mut Vec::new()).unwrap();
        drop(connection);
        relay_one(&relay, &address);
        for rank in ranks {
            rank.join().unwrap().unwrap();
        }
    });
}

#[test]
fn a_recorded_handshake_holds_no_token_and_fools_neither_side() {
    let (first, address, token) = root(2);
    let (relay, relay_address) = listener();
    let member = Job::new(1, 2, &relay_address, &token).unwrap();
    let [sent, answered] = thread::scope(|scope| {
        for job in [&first, &member] {
            scope.spawn(|| connect_and_drop(job).unwrap());
        }
        relay_one(&relay, &address)
    });
    for bytes in [&sent, &answered] {
        assert!(!String::from_utf8_lossy(bytes).contains(&token));
    }
    thread::scope(|scope| {
        let fooled = scope.spawn(|| connect_and_drop(&member));
        let (mut connection, _) = relay.accept().unwrap();
        connection.write_all(&answered).unwrap();
        assert!(fooled.join().unwrap().unwrap_err().to_string().contains("another token"));

        let root = scope.spawn(|| connect_and_drop(&first));
        let mut replay = TcpStream::connect(&address).unwrap();
        replay.write_all(&sent).unwrap();
        // Rank 0 closes that connection, and the real rank 1 can still join.
        let _ = replay.read_to_end(&mut Vec::new());
        connect_and_drop(&Job::new(1, 2, &address, &token).unwrap()).unwrap();
        root.join().unwrap().unwrap();
    });
}

#[test]
fn a_rank_that_reaches_another_service_tells_it_nothing() {
    for (banner, seconds, words) in
        [(&b"220 mail ready\r\n"[..], 600.0, "some other program"), (b"", 0.2, "does not answer")]
    {
        let (service, address) = listener();
        let job = Job::new(1, 2, &address, "t").unwrap();
        let timeout = Duration::from_secs_f64(seconds);
        let rank =
            thread::spawn(move || Communicator::connect(&job, &Config::default().timeout(timeout)));
        let mut connection = service.accept().unwrap().0;
        let mut received = Vec::new();
        connection.write_all(banner).unwrap();
        let error = rank.join().unwrap().unwrap_err();
        let _ = connection.read_to_end(&mut received);
        assert!(received.is_empty() && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_rank_that_gave_up_can_be_replaced() {
    for successor_comes_first in [true, false] {
        let (first, address, token) = root(3);
        let job = |rank| Job::new(rank, 3, &address, &token).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| connect_and_drop(&first).unwrap());
            let impatient = Config::default().timeout(Duration::from_millis(100));
            assert_eq!(
                Communicator::connect(&job(1), &impatient).unwrap_err().kind(),
                ErrorKind::Timeout
            );
            for rank in if successor_comes_first { [1, 2] } else { [2, 1] } {
                scope.spawn(move || connect_and_drop(&job(rank)).unwrap());
                // This only makes the order likely. Either order must work.
                thread::sleep(Duration::from_millis(50));
            }
        });
    }
}

#[test]
fn one_job_connects_communicators_one_after_another_while_the_earlier_ones_live() {
    // Rank 0 keeps its listener in the first, and opens one for each bootstrap in the second.
    for jobs in [Job::local(3), Job::local_processes(3)] {
        let jobs = jobs.unwrap();
        let rank = |job: &Job| {
            let connect = |_| {
                // The others are early for each bootstrap.
                thread::sleep(Duration::from_millis(if job.rank() == 0 { 20 } else { 0 }));
                Communicator::connect(job, &Config::default()).unwrap()
            };
            let communicators: Vec<_> = (0..4).map(connect).collect();
            for (comm, index) in communicators.iter().zip(0..4).rev() {
                let gathered = comm.host_allgather(&[index, job.rank() as u8]).unwrap();
                assert_eq!(gathered, [0, 1, 2].map(|rank| [index, rank]));
            }
            communicators
        };
        thread::scope(|scope| {
            let ranks: Vec<_> = jobs.iter().map(|job| scope.spawn(|| rank(job))).collect();
            let _alive: Vec<_> = ranks.into_iter().map(|rank| rank.join().unwrap()).collect();
        });
    }
}

#[test]
fn a_rank_that_is_early_for_the_next_bootstrap_is_not_told_how_the_last_one_failed() {
    let (first, address, token) = root(3);
    let job = |rank, world| Job::new(rank, world, &address, &token).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let eager = job(1, 3);
            connect_and_drop(&eager).or_else(|_| connect_and_drop(&eager)).unwrap();
        });
        scope.spawn(|| connect_and_drop(&job(2, 9)).unwrap_err());
        assert_eq!(connect_and_drop(&first).unwrap_err().kind(), ErrorKind::Mismatch);
        scope.spawn(|| connect_and_drop(&job(2, 3)).unwrap());
        connect_and_drop(&first).unwrap();
    });
}

/// Calls `Job::from_allgather` on a thread for each rank number and its settings. The allgather returns their
/// messages in the order of `ranks`.
fn from_allgather(ranks: &[(usize, Config)]) -> Vec<Result<Job>> {
    let messages = Mutex::new(vec![Vec::new(); ranks.len()]);
    let barrier = Barrier::new(ranks.len());
    let make = |index: usize| {
        let (rank, config) = &ranks[index];
        Job::from_allgather(*rank, ranks.len(), config, |mine, all| {
            messages.lock().unwrap()[index] = mine.to_vec();
            barrier.wait();
            all.copy_from_slice(&messages.lock().unwrap().concat());
            barrier.wait();
            Ok::<_, String>(())
        })
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..ranks.len()).map(|index| scope.spawn(move || make(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn an_applications_allgather_makes_a_job_on_loopback_with_a_fresh_token() {
    let [first, second] = [(); 2].map(|()| {
        let jobs = from_allgather(&[0, 1, 2].map(|rank| (rank, Config::default())));
        let ranks: Vec<_> = jobs.into_iter().map(|job| (job.unwrap(), Config::default())).collect();
        for (rank, comm) in connect_all(&ranks).into_iter().enumerate() {
            assert_eq!(comm.unwrap().rank(), rank);
        }
        let value = |name| ranks[2].0.env().find(|variable| variable.0 == name).unwrap().1;
        assert!(value("GIN_ROOT").starts_with("127.0.0.1:"));
        value("GIN_TOKEN")
    });
    assert!(first != second && first.len() >= 32);
}

#[test]
fn a_rank_that_fails_does_not_leave_the_others_in_the_applications_allgather() {
    let good = |rank| (rank, Config::default());
    for (ranks, words) in [
        ([good(0), (1, Config::default().contexts(0)), good(2)], "GIN_CONTEXTS is 0"),
        ([good(0), good(1), good(3)], "count from 0 to 2"),
        ([good(0), good(2), good(1)], "rank 2 in the place of rank 1"),
    ] {
        for error in from_allgather(&ranks).into_iter().map(Result::unwrap_err) {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn an_applications_allgather_that_goes_wrong_is_named() {
    for (outcome, words) in [(Err("link down"), "failed: link down"), (Ok(()), "did not fill")] {
        let error = Job::from_allgather(0, 2, &Config::default(), |_, _| outcome).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn abort_ends_the_wait_for_other_ranks() {
    let setup = Setup::new(&root(2).0, &Config::default());
    setup.monitor().abort();
    assert_eq!(setup.connect().unwrap_err().kind(), ErrorKind::Aborted);
}

#[test]
fn one_local_ranks_error_ends_the_others_waits() {
    let outcome = gin_rt::run_local(3, &Config::default(), |comm| match comm.rank() {
        1 => comm.buffer::<u64>(usize::MAX).map(drop),
        _ => comm.host_barrier(),
    });
    assert_eq!(outcome.as_ref().map_err(Error::kind), Err(ErrorKind::InvalidInput));
}
