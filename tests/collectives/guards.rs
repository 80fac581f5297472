//! Mistakes in kernels that must end in a fault, and never in a wrong result. These kernels have no
//! PTX, so they run on the CPU and in the simulator.

use crate::support::{Paths, simulation};
use gin_device::prelude::*;
use gin_rt::collectives::{ReduceOp, Standard, StandardOptions};
use gin_rt::sim::FindingKind;
use gin_rt::{Communicator, Config, Error, Grid, Result, Transport, run_local};

/// Runs `body` on two ranks, on the CPU backend's direct and proxy paths and in the simulator.
fn everywhere(body: impl Fn(&Communicator) -> Result<()> + Sync) {
    for transport in [Transport::Direct, Transport::Shm] {
        run_local(2, &Config::default().transport(transport), &body).unwrap();
    }
    if let Err(finding) = simulation(2, Paths::Proxy, 0..2).run(&body) {
        panic!("{finding}");
    }
}

#[track_caller]
fn assert_fault(outcome: Result<()>, kind: &str, words: &str) -> Error {
    let error = outcome.expect_err(words);
    let fault = error.kernel_fault().expect("a kernel's fault").fault;
    assert_eq!(format!("{:?}", fault.kind()), kind, "{error}");
    assert!(error.to_string().contains(words), "`{words}` is not in: {error}");
    error
}

#[kernel]
fn add_to_every_numbered_signal(gin: Gin) -> Result<(), Fault> {
    for index in 0..gin.signals() {
        gin.signal(gin.thread(), 1 - gin.rank(), Signal::new(index))?;
    }
    gin.quiet(gin.thread())
}

#[kernel]
fn read_reserved(gin: Gin, first: Signal, offset: usize, seen: Buffer<u64>) -> Result<(), Fault> {
    seen.store(0, gin.read_signal(first.at(offset))?)
}

#[kernel]
fn add_to_reserved(gin: Gin, first: Signal, offset: usize) -> Result<(), Fault> {
    gin.signal(gin.thread(), gin.rank(), first.at(offset))?;
    gin.wait_next_from(gin.thread(), gin.rank(), first.at(offset))
}

#[test]
fn a_numbered_signal_is_never_a_reserved_one() {
    everywhere(|comm| {
        let reserved = comm.reserve_signals(2)?;
        let seen = comm.buffer(1)?;
        comm.run::<add_to_every_numbered_signal>(Grid::new(1, 1), ())?;
        comm.host_barrier()?;
        for offset in 0..2 {
            comm.run::<read_reserved>(Grid::new(1, 1), (&reserved, offset, &seen))?;
            assert_eq!(seen.to_vec()?, [0]);
        }
        comm.host_barrier()
    });
}

#[test]
fn an_allreduce_is_right_after_a_kernel_has_added_to_every_numbered_signal() {
    everywhere(|comm| {
        const LEN: usize = 1 << 15;
        let plan = Standard::new(comm, &comm.world()?, &StandardOptions::default())?;
        let input = comm.buffer_from(&vec![comm.rank() as i32 + 1; LEN])?;
        let output = comm.buffer::<i32>(LEN)?;
        comm.run::<add_to_every_numbered_signal>(Grid::new(1, 1), ())?;
        comm.host_barrier()?;
        plan.all_reduce(comm.stream(), &output, &input, LEN, ReduceOp::Sum)?;
        comm.stream().synchronize()?;
        assert!(output.to_vec()?.iter().all(|&sum| sum == 3));
        comm.host_barrier()
    });
}

#[test]
fn a_reserved_signal_cannot_step_into_the_next_reservation() {
    everywhere(|comm| {
        let _next = comm.reserve_signals(2)?;
        let reserved = comm.reserve_signals(2)?;
        comm.run::<add_to_reserved>(Grid::new(1, 1), (&reserved, 1))?;
        comm.host_barrier()?;
        let beyond = comm.run::<add_to_reserved>(Grid::new(1, 1), (&reserved, 2));
        assert_fault(beyond, "BadSignal", "its reservation ends");
        comm.host_barrier()
    });
}

#[test]
fn signals_can_be_reserved_beside_the_most_that_can_be_numbered() {
    let config = Config::default().transport(Transport::Shm).signals(1 << 16);
    run_local(1, &config, |comm| {
        let reserved = comm.reserve_signals(1)?;
        comm.run::<add_to_reserved>(Grid::new(1, 1), (&reserved, 0))
    })
    .unwrap();
}

/// What the fault of each of `differ_in`'s calls says.
const DIFFERENCES: [&str; 22] = [
    "put is one call by a whole group, but its members differ in `peer`: this thread gives",
    "the byte at which `to` starts",
    "the byte at which `from` starts",
    "the length in bytes",
    "differ in `to`",
    "get is one call by a whole group, but its members differ in the byte at which `to` starts",
    "`value`",
    "differ in `signal`",
    "the amount of `signal`",
    "the context",
    "`sender`",
    "`count`",
    "`flag`",
    "`flag`",
    "the source's stride",
    "`rows`",
    "`team`",
    "`peer`",
    "the counter",
    "the element of `words`",
    "the member to broadcast `from`",
    "differ in `from`",
];

/// The group's last member gives one argument of call number `which` another value than the rest do.
fn differ_in(
    gin: Gin,
    group: impl Group,
    which: usize,
    a: Window<u64>,
    b: Window<u64>,
) -> Result<(), Fault> {
    let odd = usize::from(group.member() == group.size() - 1);
    let signal = Signal::new(0);
    let to = a.chunk(0, 2)?;
    let from = b.chunk(0, 2)?;
    let words = *b.chunk(3, 1)?.cast::<u32>()?;
    let packets = a.chunk(2, 2)?.cast::<Packet>()?;
    match which {
        0 => gin.put(group, odd, to, from),
        1 => gin.put(group, 0, a.chunk(odd, 2)?, from),
        2 => gin.put(group, 0, to, b.chunk(odd, 2)?),
        3 => gin.put(group, 0, a.slice(..2 + odd)?, b.slice(..2 + odd)?),
        4 => gin.put(group, 0, [to, from][odd], b.chunk(1, 2)?),
        5 => gin.get(group, 0, a.chunk(odd, 2)?, from),
        6 => gin.put_value(group, 0, to, 0, 1 + odd as u64),
        7 => gin.put_signal(group, 0, to, from, signal.at(odd)),
        8 => gin.signal(group, 0, signal.by(1 + odd as u64)),
        9 => gin.context(odd)?.flush(group),
        10 => gin.wait_from(group, odd, signal, 0),
        11 => gin.wait_total(group, signal, odd as u64),
        12 => gin.put_packets(group, 0, packets, words, from.cast()?, 1 + odd as u32),
        13 => gin.wait_packets(group, 0, words, packets, 1 + odd as u32),
        14 => gin.put_strided(group, 0, a, b, Strided::new(2, 1).source_stride(1 + odd)),
        15 => gin.put_indexed(group, 0, a, b, 1 + odd, 1, |row| Ok((row, row))),
        16 => gin.sync_team(group, gin.world().row(1 + odd)?, signal),
        17 => gin.flush_peer(group, odd),
        18 => gin.wait_counter(group, Counter::new(odd), 0),
        19 => gin.wait_word(group, 0, a, odd, 0),
        20 => group.broadcast(1u32, odd).map(drop),
        _ => group.copy(*to, *b.chunk(odd, 2)?),
    }
}

/// It ignores the fault, which must end the launch all the same.
#[kernel]
fn differ(gin: Gin, which: usize, a: Window<u64>, b: Window<u64>) -> Result<(), Fault> {
    let _ = match gin.block().size() {
        ..=32 => differ_in(gin, gin.warp(), which, a, b),
        _ => differ_in(gin, gin.block(), which, a, b),
    };
    Ok(())
}

#[test]
fn members_that_give_a_group_call_different_arguments_fault_and_send_nothing() {
    everywhere(|comm| {
        let a = comm.window::<u64>(8)?;
        let b = comm.window::<u64>(8)?;
        b.write(0, &[7; 8])?;
        for threads in [5, 40] {
            for (which, words) in DIFFERENCES.into_iter().enumerate() {
                comm.host_barrier()?;
                if comm.rank() == 0 {
                    let outcome = comm.run::<differ>(Grid::new(1, threads), (which, &a, &b));
                    let error = assert_fault(outcome, "ArgumentMismatch", words);
                    assert!(error.to_string().contains("guards.rs"), "{error}");
                }
            }
        }
        comm.host_barrier()?;
        assert_eq!(a.to_vec()?, [0; 8]);
        Ok(())
    });
}

const WAYS_TO_DIVERGE: usize = 7;

/// The first warp's odd and even lanes are in different calls. The second warp waits for a signal
/// meanwhile, unless the calls are the block's.
#[kernel]
fn diverge(gin: Gin, way: usize, words: Window<u32>) -> Result<(), Fault> {
    let warp = gin.warp();
    let block = gin.block();
    let signal = Signal::new(0);
    if warp.index() == 1 && way > 1 {
        return gin.wait_total(warp, signal.at(1), 1);
    }
    let is_odd = warp.member() % 2 == 1;
    match (way, is_odd) {
        (0, false) => block.sync(),
        (0, true) => gin.flush(block),
        (1, _) if warp.index() == 0 => block.sync(),
        (1, _) => gin.signal(block, 0, signal),
        (2, false) => gin.put_value(warp, 0, words, 0, 1),
        (2, true) => gin.signal(warp, 0, signal),
        (3, false) => gin.signal(warp, 0, signal),
        (3, true) => gin.signal(warp, 0, signal),
        (4, false) => block.sync(),
        (4, true) => warp.sync(),
        (5, false) => words.store(0, warp.ballot(true)),
        (5, true) => words.store(1, warp.ballot(false)),
        (_, false) => gin.signal(warp.each_lane(true), 0, signal),
        (_, true) => warp.sum(1u32).map(drop),
    }
}

#[test]
fn members_in_different_group_calls_are_a_divergence() {
    for way in 0..WAYS_TO_DIVERGE {
        let launch = |comm: &Communicator| {
            comm.run::<diverge>(Grid::new(1, 64), (way, &comm.window::<u32>(2)?))
        };
        let config = Config::default().timeout(Duration::from_secs(5));
        let error = assert_fault(run_local(1, &config, launch).map(drop), "Divergence", "calls");
        assert!(error.to_string().contains("guards.rs"), "{error}");
        let finding = simulation(1, Paths::Proxy, 0..1).run(launch).unwrap_err();
        assert_eq!(finding.kind, FindingKind::PartialBarrier, "{finding}");
    }
}

#[kernel]
fn move_rows(
    gin: Gin,
    gets: u32,
    to: Window<u32>,
    from: Window<u32>,
    bad: [usize; 2],
) -> Result<(), Fault> {
    let starts = |row| Ok(if row == 2 { (bad[0], bad[1]) } else { (2 * row, 2 * row) });
    match gets {
        0 => gin.put_indexed(gin.warp(), 1, to, from, 3, 2, starts),
        _ => gin.get_indexed(gin.warp(), 1, to, from, 3, 2, starts),
    }
}

#[test]
fn a_bad_index_names_its_row_its_peer_and_its_side() {
    let put_to = "put of row 2 to rank 1 is outside the destination, `to`, at that rank";
    let put_from = "put of row 2 to rank 1 is outside the source, `from`, at this rank";
    let get_to = "get of row 2 from rank 1 is outside the destination, `to`, at this rank";
    let get_from = "get of row 2 from rank 1 is outside the source, `from`, at that rank";
    // The last two fit this rank's copy of the window, but not the peer's shorter one.
    let cases = [
        (0, [15, 0], put_to, 15, 16),
        (0, [0, 99], put_from, 99, 16),
        (1, [15, 0], get_to, 15, 16),
        (1, [0, 99], get_from, 99, 16),
        (0, [7, 0], put_to, 7, 8),
        (1, [0, 12], get_from, 12, 8),
    ];
    everywhere(|comm| {
        let len = [16, 8][comm.rank()];
        let to = comm.window::<u32>(len)?;
        let from = comm.window::<u32>(len)?;
        for (gets, bad, side, start, len) in cases {
            if comm.rank() == 0 {
                let outcome = comm.run::<move_rows>(Grid::new(1, 4), (gets, &to, &from, bad));
                let words =
                    format!("{side}: the row starts at element {start}, and there are {len}");
                assert_fault(outcome, "OutOfBounds", &words);
            }
        }
        comm.host_barrier()
    });
}

/// Stores this rank's number, the members, and each world rank's number, for a team and its column.
#[kernel]
fn describe_teams(gin: Gin, team: Team, out: Buffer<usize>) -> Result<(), Fault> {
    let mut at = 0;
    for team in [team, team.column(2)?] {
        let numbers = gin.ranks().map(|rank| team.rank_of(rank).unwrap_or(9));
        for value in [team.rank()].into_iter().chain(team.world_ranks()).chain(numbers) {
            out.store(at, value)?;
            at += 1;
        }
    }
    Ok(())
}

#[test]
fn a_team_keeps_the_order_that_it_was_given() {
    let seen = run_local(3, &Config::default(), |comm| {
        let team = comm.team(&[2, 0, 1])?;
        let out = comm.buffer(13)?;
        comm.run::<describe_teams>(Grid::new(1, 1), (&team, &out))?;
        let on_host = [team.row(2)?, team.column(2)?, team];
        let on_host = on_host.map(|team| (team.rank(), team.world_ranks().to_vec()));
        Ok::<_, Error>((on_host, out.to_vec()?))
    });
    let seen = seen.unwrap();
    assert_eq!(seen[0].0, [(1, vec![2, 0]), (0, vec![0]), (1, vec![2, 0, 1])]);
    assert_eq!(seen[1].0, [(0, vec![1]), (1, vec![2, 1]), (2, vec![2, 0, 1])]);
    assert_eq!(seen[1].1, [2, 2, 0, 1, 1, 2, 0, 1, 2, 1, 9, 1, 0]);
}

#[test]
fn a_plan_is_refused_if_the_members_list_their_team_in_different_orders() {
    everywhere(|comm| {
        let team = comm.team(&[comm.rank(), 1 - comm.rank()])?;
        let refused = Standard::new(comm, &team, &StandardOptions::default()).err().unwrap();
        assert!(refused.to_string().contains("ranks 1, 0"), "{refused}");
        Ok(())
    });
}
