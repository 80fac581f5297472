//! Sends and receives.

use crate::rounds::assert_fails;
use crate::support::{Paths, on_gpu, run, simulate, simulate_on_a_busy_gpu, simulation};
use fastrand::Rng;
use gin_device::prelude::*;
use gin_rt::collectives::{Operand, PointToPoint, PointToPointOptions, Transfer};
use gin_rt::sim::{LinkModel, Moment};
use gin_rt::{Communicator, Config, DataType, ErrorKind, Grid, Result};

const UNWRITTEN: u8 = 0xa5;

/// A plan whose slots hold a few hundred bytes.
fn cramped(comm: &Communicator) -> Result<PointToPoint> {
    let options = PointToPointOptions::default().sms(2).scratch_bytes(comm.world_size() << 11);
    PointToPoint::new(comm, &comm.world()?, &options)
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Sends `messages` of up to `longest` bytes between random members. Each member makes all its receives and
/// then all its sends as one batch, which deadlocks unless they progress together.
fn random_batch(
    comm: &Communicator,
    plan: &PointToPoint,
    seed: u64,
    messages: u64,
    longest: usize,
) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for message in 0..messages {
        let [sender, receiver] = [(); 2].map(|()| rng.usize(..comm.world_size()));
        let len = [0, rng.usize(..40), longest, rng.usize(..longest)][rng.usize(..4)];
        let [to_offset, from_offset] = [(); 2].map(|()| [0, rng.usize(..20)][rng.usize(..2)]);
        let data = noise(seed << 16 | message, from_offset + len);
        if comm.rank() == receiver {
            let expected =
                [&vec![UNWRITTEN; to_offset], &data[from_offset..], &[UNWRITTEN; 3]].concat();
            let to = comm.buffer_from(&vec![UNWRITTEN; expected.len()])?;
            receives.push((to, to_offset, len, sender, expected));
        }
        if comm.rank() == sender {
            sends.push((comm.buffer_from(&data)?, from_offset, len, receiver));
        }
    }
    let mut transfers = Vec::new();
    for (to, offset, len, sender, _) in &receives {
        let to = gin_rt::collectives::UntypedOperand::from(to.untyped()).at(*offset);
        transfers.push(Transfer::receive_untyped(to, *len, DataType::U8, *sender));
    }
    let sources = Vec::from_iter(sends.iter().map(|(from, offset, ..)| from.at(*offset)));
    for (from, &(_, _, len, receiver)) in sources.iter().zip(&sends) {
        transfers.push(Transfer::send(from, len, receiver));
    }
    comm.host_barrier()?;
    plan.batch(comm.stream(), &transfers)?;
    comm.stream().synchronize()?;
    for (to, _, len, sender, expected) in &receives {
        assert!(
            to.to_vec()? == *expected,
            "seed {seed}: {len} bytes from {sender} to {}",
            comm.rank()
        );
    }
    comm.host_barrier()
}

#[test]
fn random_batches_deliver_every_message() {
    for seed in 0..8 {
        run(1 + seed as usize % 5, Paths::of_seed(seed), |comm| {
            let plan = cramped(comm)?;
            random_batch(comm, &plan, seed, 3, 700)?;
            random_batch(comm, &plan, 100 + seed, 10, 700)?;
            let plan = PointToPoint::new(comm, &comm.world()?, &PointToPointOptions::default())?;
            random_batch(comm, &plan, 200 + seed, 6, if on_gpu() { 9 << 20 } else { 1 << 20 })
        });
    }
}

#[test]
fn batches_of_several_launches_do_not_deadlock() {
    for paths in [Paths::Direct, Paths::Nodes(2)] {
        run(4, paths, |comm| {
            let options = PointToPointOptions::default().scratch_bytes(4 << 10);
            random_batch(comm, &PointToPoint::new(comm, &comm.world()?, &options)?, 1, 150, 400)
        });
    }
}

/// Rank 0's batch takes two launches. The others use separate calls, so no launch may wait for a reply to a
/// request that a later one sends.
#[test]
fn a_batch_of_several_launches_gets_the_replies_to_its_requests() {
    run(4, Paths::Direct, |comm| {
        let plan = cramped(comm)?;
        let stream = comm.stream();
        let numbers = Vec::from_iter(1..=18u32);
        let [requests, replies] = [comm.buffer_from(&numbers)?, comm.buffer(18)?];
        let places = Vec::from_iter((0..18).map(|index| (requests.at(index), replies.at(index))));
        comm.host_barrier()?;
        if comm.rank() == 0 {
            let mut transfers = Vec::new();
            for (index, (request, reply)) in places.iter().enumerate() {
                transfers.push(Transfer::send(request, 1, 1 + index % 3));
                transfers.push(Transfer::receive(reply, 1, 1 + index % 3));
            }
            plan.batch(stream, &transfers)?;
        } else {
            for _ in 0..6 {
                plan.receive(stream, &replies, 1, 0)?;
                plan.send(stream, &replies, 1, 0)?;
            }
        }
        stream.synchronize()?;
        assert!(comm.rank() != 0 || replies.to_vec()? == numbers);
        comm.host_barrier()
    });
}

#[test]
fn batches_are_clean_in_the_simulator() {
    for paths in [Paths::Direct, Paths::Nodes(2)] {
        simulate(3, paths, 0..2, |comm| random_batch(comm, &cramped(comm)?, 3, 6, 900));
        simulate_on_a_busy_gpu(3, paths, 0, |comm| random_batch(comm, &cramped(comm)?, 4, 6, 900));
    }
}

/// Rank 2 gets its first message only after its second has arrived, and rank 3 makes no call.
#[test]
fn a_batch_serves_its_peers_in_any_order_and_a_graph_replays_it() {
    for paths in [Paths::Direct, Paths::Proxy] {
        run(4, paths, |comm| {
            let plan = cramped(comm)?;
            let stream = comm.stream();
            let [first, second] = [comm.buffer::<u8>(1100)?, comm.buffer(1100)?];
            let queue = || match comm.rank() {
                0 => {
                    plan.send(stream, &first, 1100, 2)?;
                    plan.send(stream, &second, 1100, 1)
                }
                1 => {
                    plan.receive(stream, &first, 1100, 0)?;
                    plan.send(stream, &first, 1100, 2)
                }
                _ => plan.batch(
                    stream,
                    &[Transfer::receive(&second, 1100, 1), Transfer::receive(&first, 1100, 0)],
                ),
            };
            let graph = (comm.rank() < 3).then(|| stream.capture(queue)).transpose()?;
            comm.host_barrier()?;
            for turn in 0..3 {
                let data = [noise(turn, 1100), noise(9 + turn, 1100)];
                if comm.rank() == 0 {
                    first.write(0, &data[0])?;
                    second.write(0, &data[1])?;
                }
                graph.iter().try_for_each(|graph| stream.replay(graph))?;
                stream.synchronize()?;
                assert!(comm.rank() != 2 || [first.to_vec()?, second.to_vec()?] == data);
            }
            comm.host_barrier()
        });
    }
}

#[kernel]
fn read_clock(gin: Gin, ns: Buffer<u64>) -> Result<(), Fault> {
    ns.store(0, gin.now_ns())
}

/// Both ranks soon wait for room to send, which only the other's receive can make. The clock is the simulator's.
#[test]
fn an_exchange_receives_while_it_waits_to_send() {
    let model = LinkModel::default().latency(Duration::from_micros(5));
    let outcome = simulation(2, Paths::Proxy, 0..1).link_model(model).run(|comm| -> Result<()> {
        let plan = cramped(comm)?;
        let [to, from] = [comm.buffer::<u8>(4096)?, comm.buffer(4096)?];
        let [start, end] = [comm.buffer(1)?, comm.buffer(1)?];
        let other = 1 - comm.rank();
        comm.run::<read_clock>(Grid::new(1, 1), (&start,))?;
        let transfers = [Transfer::send(&from, 4096, other), Transfer::receive(&to, 4096, other)];
        plan.batch(comm.stream(), &transfers)?;
        comm.run::<read_clock>(Grid::new(1, 1), (&end,))?;
        // Each lane moves 16 slots, two for each round trip of 10 µs.
        let ns = end.to_vec()?[0] - start.to_vec()?[0];
        assert!(ns < 2 * 8 * 10_000, "{ns} ns");
        comm.host_barrier()
    });
    outcome.unwrap();
}

/// Rank 1 expects other messages than rank 0 sends, and then the right one.
fn differing_receives(comm: &Communicator) -> Result<()> {
    let plan = cramped(comm)?;
    let stream = comm.stream();
    let data = comm.buffer_from(&[comm.rank() as u32; 1000])?;
    let reply = comm.buffer_from(&[comm.rank() as u32])?;
    let receive =
        |count, data_type| Transfer::receive_untyped(data.untyped().into(), count, data_type, 0);
    for (sent, transfer, words) in [
        (1000, receive(1, DataType::U32), "sent 4000 bytes, but this rank's receive is for 4"),
        (0, receive(1000, DataType::U32), "sent 0 bytes, but this rank's receive is for 4000"),
        (1000, receive(1000, DataType::F32), "another type or tag"),
        (3, receive(3, DataType::U32).tag(1), "another type or tag"),
    ] {
        if comm.rank() == 0 {
            plan.send(stream, &data, sent, 1)?;
            // A short send ends without its receive, so only a later transfer can fail.
            let is_short = sent < 1000;
            if is_short {
                plan.receive(stream, &reply, 1, 1)?;
            }
            assert_fails(stream.synchronize(), ErrorKind::Mismatch, "rank 1 dropped a message");
            if !is_short {
                plan.receive(stream, &reply, 1, 1)?;
            }
        } else {
            plan.batch(stream, &[transfer])?;
            assert_fails(stream.synchronize(), ErrorKind::Mismatch, words);
            assert_eq!(data.to_vec()?, [1; 1000]);
            plan.send(stream, &reply, 1, 0)?;
        }
        stream.synchronize()?;
        assert_eq!(reply.to_vec()?, [1]);
    }
    let transfers = [Transfer::send(&data, 1000, 1), receive(1000, DataType::U32)];
    plan.batch(stream, &[transfers[comm.rank()].tag(7)])?;
    stream.synchronize()?;
    assert_eq!(data.to_vec()?, [0; 1000]);
    comm.host_barrier()
}

#[test]
fn a_receive_that_differs_from_its_message_drops_it_and_both_ranks_fail() {
    for paths in [Paths::Direct, Paths::Proxy] {
        run(2, paths, differing_receives);
    }
}

#[test]
fn differing_receives_are_clean_in_the_simulator() {
    for paths in [Paths::Direct, Paths::Proxy] {
        simulate(2, paths, 0..3, differing_receives);
    }
}

#[test]
fn a_message_to_oneself_that_differs_fails_only_once() {
    run(1, Paths::Direct, |comm| {
        let plan = cramped(comm)?;
        let stream = comm.stream();
        let [to, from] = [comm.buffer::<u8>(2)?, comm.buffer_from(&[7u8, 8])?];
        plan.batch(stream, &[Transfer::send(&from, 1, 0), Transfer::receive(&to, 2, 0)])?;
        assert_fails(stream.synchronize(), ErrorKind::Mismatch, "sent 1 bytes");
        plan.batch(stream, &[Transfer::send(&from, 2, 0), Transfer::receive(&to, 2, 0)])?;
        stream.synchronize()?;
        assert_eq!(to.to_vec()?, [7, 8]);
        Ok(())
    });
}

#[test]
fn bad_transfers_are_refused_at_once() {
    run(1, Paths::Direct, |comm| {
        let plan = cramped(comm)?;
        let stream = comm.stream();
        let data = comm.buffer::<f32>(4)?;
        let invalid = ErrorKind::InvalidInput;
        assert_fails(plan.send(stream, &data, 1, 1), invalid, "to member 1 is outside the team");
        assert_fails(
            plan.receive(stream, &data.at(1), 4, 0),
            invalid,
            "needs 4 elements, but has 3",
        );
        let end = data.at(1);
        assert_fails(
            plan.batch(stream, &[Transfer::send(&data, 2, 0), Transfer::receive(&end, 2, 0)]),
            invalid,
            "overlap",
        );
        plan.batch(stream, &[])?;
        stream.synchronize()
    });
}

#[test]
fn short_messages_arrive_after_their_sender_has_left() {
    for paths in [Paths::Direct, Paths::Proxy] {
        run(2, paths, |comm| {
            let plan = cramped(comm)?;
            let data = comm.buffer_from(&[5 + comm.rank() as u32])?;
            if comm.rank() == 0 {
                plan.send(comm.stream(), &data, 1, 1)?;
            } else {
                std::thread::sleep(Duration::from_millis(100));
                plan.receive(comm.stream(), &data, 1, 0)?;
            }
            comm.stream().synchronize()?;
            assert_eq!(data.to_vec()?, [5]);
            Ok(())
        });
    }
}

#[test]
fn a_batch_whose_messages_never_come_ends_at_the_deadline() {
    let config = Config::default().with_env().unwrap().timeout(Duration::from_secs(3));
    gin_rt::run_local(1, &config, |comm| -> Result<()> {
        let plan = cramped(comm)?;
        let [first, second] = [comm.buffer::<u8>(1)?, comm.buffer(1)?];
        plan.batch(
            comm.stream(),
            &[Transfer::receive(&first, 1, 0), Transfer::receive(&second, 1, 0)],
        )?;
        let error = comm.stream().synchronize().unwrap_err();
        assert_eq!(
            error.kernel_fault().map(|it| it.fault.kind()),
            Some(gin_rt::device::FaultKind::Timeout),
            "{error}"
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_peer_that_dies_in_a_batch_is_blamed() {
    let blamed = std::cell::Cell::new(0);
    let outcome = simulation(2, Paths::Proxy, 0..6).kill_rank(1, Moment::Random).run(|comm| {
        let Ok(plan) = cramped(comm) else { return Ok(()) };
        let [to, from] = [comm.buffer::<u8>(3000)?, comm.buffer(3000)?];
        let other = 1 - comm.rank();
        plan.batch(
            comm.stream(),
            &[Transfer::receive(&to, 3000, other), Transfer::send(&from, 3000, other)],
        )?;
        if let Err(error) = comm.stream().synchronize() {
            assert_eq!(error.culprit(), Some(1), "{error}");
            blamed.set(blamed.get() + 1);
        }
        _ = comm.host_barrier(); // It fails if the rank has died.
        Ok(())
    });
    assert!(outcome.is_ok() && blamed.get() > 0, "{outcome:?}");
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn random_batches_are_clean_in_the_simulator_under_48_seeds() {
    for seed in 0..48 {
        simulate(2 + seed as usize % 3, Paths::of_seed(seed), seed..seed + 1, |comm| {
            let plan = cramped(comm)?;
            random_batch(comm, &plan, seed, 5, 900)?;
            random_batch(comm, &plan, 100 + seed, if seed % 5 == 0 { 50 } else { 5 }, 600)
        });
    }
}
