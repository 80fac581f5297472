//! Fuzz tests of each side of the handshake, against another side that sends mutated messages.

use super::admission::admit;
use super::deadline::Deadline;
use super::handshake::{Answer, Challenge, Hello, MAX_FRAME};
use super::join::join;
use super::message_socket::{MessageSocket, poll_readable};
use super::sockets::{Listener, endpoints_to_connect_to};
use crate::monitor::Monitor;
use gin_base::error::ErrorKind;
use gin_base::job::Job;
use gin_base::outcome::pack;
use gin_fuzz::{Case, Target};
use serde::Serialize;
use socket2::SockRef;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

/// Only a test that has failed waits this long.
const TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns what was sent.
fn send_mutated(case: &mut Case, socket: &MessageSocket, message: &impl Serialize) -> Vec<u8> {
    let bytes = case.mutate_framed(&postcard::to_stdvec(message).unwrap());
    let socket = SockRef::from(socket);
    socket.send(&bytes).unwrap();
    // Otherwise the other side would wait for the rest of a message that was cut short.
    let _ = socket.shutdown(Shutdown::Write);
    bytes
}

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|run| run == part)
}

#[test]
fn fuzz_hellos_to_rank_0() {
    // This subscriber swallows the warnings about wrong tokens.
    let _quiet = tracing::subscriber::set_default(tracing_subscriber::registry());
    let target = Target { name: "hellos", cost: 20, max_bytes: 16 << 10, least_percent: 30 };
    target.run(|case| {
        let jobs = Job::local_processes(2).unwrap();
        let monitor = Monitor::default();
        let deadline = Deadline::new(TEST_TIMEOUT, &monitor);
        // A member signs whatever it claims, so nonsense gets past the check of the token.
        let mut member = jobs[1].clone();
        let signs_nonsense = case.one_in(4);
        if signs_nonsense {
            (member.rank, member.world) = (case.boundary() as usize, case.boundary() as usize);
            member.world = case.pick(&[2, member.world]);
        }
        let endpoint = &endpoints_to_connect_to(&member.root).unwrap()[0];
        let mut theirs = case.fork();
        let call = || {
            let socket = loop {
                deadline.check().unwrap();
                match endpoint.connect(&deadline) {
                    Ok(socket) => break socket,
                    Err(_) => thread::yield_now(),
                }
            };
            let mut socket = MessageSocket::new(socket).unwrap();
            let challenge: Challenge = socket.receive(MAX_FRAME, &deadline).unwrap();
            let hello = challenge.answer(&member, 0).unwrap().0;
            let is_intact = if signs_nonsense {
                socket.send_now(&hello).unwrap();
                true
            } else {
                let sent = send_mutated(&mut theirs, &socket, &hello);
                let heard = sent.get(4..).and_then(|body| postcard::from_bytes::<Hello>(body).ok());
                heard.map(|heard| postcard::to_stdvec(&heard)) == Some(postcard::to_stdvec(&hello))
            };
            let answer = socket.receive::<Answer>(usize::MAX, &deadline).ok();
            monitor.abort();
            drop(endpoint.connect(&deadline)); // Wakes rank 0.
            (is_intact, answer)
        };
        let (admitted, (is_intact, answer)) = thread::scope(|scope| {
            let caller = scope.spawn(call);
            (case.measure(|| admit(&jobs[0], &deadline)), caller.join().unwrap())
        });
        let belongs = is_intact && (member.rank, member.world) == (1, 2);
        assert!(belongs || admitted.is_err());
        if let Some(Answer::Authenticated { verdict, .. }) = &answer {
            assert!(is_intact, "a forged hello was countersigned");
            assert_eq!(verdict.is_ok(), belongs, "{verdict:?}");
        }
        answer.is_some()
    });
}

#[test]
fn fuzz_challenges_and_answers_from_rank_0() {
    let target = Target { name: "answers", cost: 40, max_bytes: 16 << 10, least_percent: 15 };
    target.run(|case| {
        let jobs = Job::local_processes(2).unwrap();
        let monitor = Monitor::default();
        let deadline = Deadline::new(TEST_TIMEOUT, &monitor);
        let never = Monitor::default();
        let listener = Listener::open(&jobs[0], &deadline).unwrap();
        let mut theirs = case.fork();
        // Returns whether the rank has been sent rank 0's signature.
        let mut serve = || {
            let deadline = Deadline::new(TEST_TIMEOUT, &never);
            let mut socket = loop {
                deadline.check().unwrap();
                poll_readable([listener.socket.as_fd()]);
                if let Ok((socket, _)) = listener.socket.accept() {
                    break MessageSocket::new(socket).unwrap();
                }
            };
            let challenge = Challenge::new().unwrap();
            let mut has_signed = false;
            if theirs.one_in(3) {
                send_mutated(&mut theirs, &socket, &challenge);
            } else {
                socket.send_now(&challenge).unwrap();
                let hello: Hello = socket.receive(MAX_FRAME, &deadline).unwrap();
                let signature = challenge.verify_and_sign(&jobs[0], 0, &hello).unwrap();
                let verdict = theirs.pick(&[Ok(()), Err((ErrorKind::Mismatch, "é".repeat(20)))]);
                let sent = send_mutated(
                    &mut theirs,
                    &socket,
                    &Answer::Authenticated { signature, verdict },
                );
                has_signed = holds(&sent, &signature);
            }
            while socket.receive::<Hello>(MAX_FRAME, &deadline).is_ok() {}
            monitor.abort();
            has_signed
        };
        let (joined, has_signed) = thread::scope(|scope| {
            let root = scope.spawn(&mut serve);
            (case.measure(|| join(&jobs[1], &deadline).map(drop)), root.join().unwrap())
        });
        let why = joined.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let was_believed = joined.is_ok() || why.contains("says:");
        assert!(has_signed || !was_believed, "a forged answer was believed");
        was_believed || why.contains("another token")
    });
}

#[test]
fn fuzz_an_applications_allgather() {
    let target = Target { name: "invitations", cost: 2, max_bytes: 32 << 10, least_percent: 20 };
    let config = crate::Config::default();
    target.run(|case| {
        let root = case.pick(&["node-0:29400", "[fd00::1]:65520-65535", "@job"]);
        let messages = [
            pack(Ok((env!("CARGO_PKG_VERSION"), 0usize, [0u8; 32]))).unwrap(),
            pack(Ok(Some((root, "token")))).unwrap(),
        ];
        let mut messages = messages.to_vec();
        let spoilt = case.random.usize(..2);
        messages[spoilt] = case.mutate(&messages[spoilt]);
        let mut messages = messages.into_iter();
        let allgather = |mine: &[u8], all: &mut [u8]| {
            let mut first = messages.next().unwrap();
            first.resize(mine.len(), 0);
            all.copy_from_slice(&[&first, mine].concat());
            Ok::<_, String>(())
        };
        // Rank 1 only parses the root here, and calls nobody.
        match case.measure(|| Job::from_allgather(1, 2, &config, allgather)) {
            Ok(job) => {
                assert_eq!((job.rank, job.world), (1, 2));
                true
            }
            Err(error) => {
                !["malformed", "did not fill"].iter().any(|why| error.to_string().contains(why))
            }
        }
    });
}
