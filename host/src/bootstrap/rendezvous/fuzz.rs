//! Fuzz tests of an exchange, with mutated set-up messages both to rank 0 and from it.

use super::*;
use crate::network::paths::{PeerCapabilities, choose};
use gin_base::config::{SharedSettings, Transport};
use gin_base::error::{Error, ErrorKind};
use gin_base::topology::{Nodes, RankLocation};
use gin_fuzz::{Case, Target, framed};
use gin_proxy::Memory;
use gin_proxy::tcp::Listener;
use socket2::{Domain, Socket, Type};
use std::io::Write;
use std::net::{Ipv4Addr, Shutdown};

/// A rank of a job of two, and the other's end of their connection.
fn connected(job: &Job) -> (Rendezvous, Socket) {
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
    let sockets = vec![MessageSocket::new(ours).unwrap()];
    let timeout = Duration::from_secs(30);
    (Rendezvous { job: job.clone(), sockets, timeout, monitor: Monitor::default() }, theirs)
}

fn say_only(mut socket: &Socket, bytes: &[u8]) {
    socket.write_all(bytes).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
}

/// Gives `consume` what decodes. Returns whether anything did.
fn exchange<T: Clone + Serialize + DeserializeOwned>(
    case: &mut Case,
    job: &Job,
    valid: &T,
    consume: impl FnOnce(Vec<T>),
) -> bool {
    let error = Error::new(ErrorKind::Setup, "it went wrong");
    let mut row = vec![pack(if case.one_in(8) { Err(&error) } else { Ok(valid) }).unwrap(); 2];
    // Either the message is spoilt, or the frame around it.
    let spoils_message = case.one_in(2);
    if spoils_message {
        row[0] = case.mutate(&row[0]);
    }
    let body = match job.rank {
        0 => postcard::to_stdvec(&row).unwrap(),
        _ => postcard::to_stdvec(&Reply::Ok(MessageList(row))).unwrap(),
    };
    let bytes = match spoils_message {
        true => framed(&body),
        false => case.mutate_framed(&body),
    };
    let (mut rendezvous, theirs) = connected(job);
    say_only(&theirs, &bytes);
    case.measure(|| match rendezvous.exchange(Ok(()), |(), _| valid.clone()) {
        Ok(((), messages)) => {
            assert_eq!(messages.len(), job.world);
            consume(messages);
            true
        }
        Err(error) => error.to_string().contains("failed: "),
    })
}

#[test]
fn fuzz_set_up_messages() {
    let jobs = Job::local_processes(2).unwrap();
    let settings = SharedSettings::of(&Config::default());
    let introduction = (RankLocation::of_process(), settings, [7u8; 16], Duration::from_secs(10));
    let capabilities = PeerCapabilities { direct: Ok(()), verbs: Err("no NIC".into()) };
    let address = Listener::bind(Ipv4Addr::LOCALHOST.into(), vec![1]).unwrap().address_for(0);
    let key = vec![1u8; 30];

    let target = Target { name: "set-up", cost: 1, max_bytes: 64 << 10, least_percent: 20 };
    target.run(|case| {
        let job = &jobs[case.random.usize(..2)];
        // The types that set-up and the failure detector exchange. Nothing connects to an address.
        match case.random.u8(..8) {
            0 | 1 => exchange(case, job, &introduction, |ranks| {
                let places: Vec<_> = ranks.into_iter().map(|rank| rank.0).collect();
                let teams = Nodes::new(&places, None).teams(1);
                assert!(teams.iter().all(|team| team.contains(&1)));
            }),
            2 => {
                let same_node = case.one_in(2);
                exchange(case, job, &capabilities, |ranks| {
                    let ends = [(0, &ranks[0]), (1, &ranks[1])];
                    let choice = choose(Transport::Auto, same_node, ends).unwrap();
                    assert_ne!(choice.path, Transport::Auto);
                })
            }
            3 => exchange(case, job, &address, drop),
            4 => exchange(case, job, &String::from("GPU-0123"), drop),
            5 => exchange(case, job, &(MessageList(vec![key.clone(); 3]), key.clone(), true), drop),
            6 => exchange(case, job, &(Memory::Host, key.clone()), drop),
            _ => exchange(case, job, &(vec![0usize, 1], String::from("no peer access")), drop),
        }
    });
}

/// Mutation keeps frames short, and this is the worst that a long one can do.
#[test]
fn a_row_of_too_many_messages_takes_little_more_memory_than_its_bytes() {
    const BYTES: usize = 2_000_000;
    let row = postcard::to_stdvec(&vec![0u8; BYTES]).unwrap(); // Each zero is an empty message.
    for job in Job::local_processes(2).unwrap() {
        // Rank 0's reply begins with its `Ok`.
        let bytes = framed(&[&[0][..job.rank], &row].concat());
        let (mut rendezvous, theirs) = connected(&job);
        let (outcome, peak) = std::thread::scope(|scope| {
            scope.spawn(|| say_only(&theirs, &bytes));
            gin_fuzz::peak_of(|| rendezvous.exchange(Ok(()), |(), _| ()))
        });
        assert!(outcome.is_err_and(|error| error.kind() == ErrorKind::Setup));
        // A buffer that grows by doubling is held twice while it moves.
        assert!(peak <= 4 * BYTES as u64, "{peak} bytes for a frame of {BYTES}");
    }
}
