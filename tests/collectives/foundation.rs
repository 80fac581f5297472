//! The parts of the host and device APIs that collectives are built on. These kernels have no PTX,
//! so they run on the CPU.

use crate::support::{Paths, simulate};
use gin_device::prelude::*;
use gin_rt::{Bytes, Config, ErrorKind, Grid, Transport, run_local};

#[kernel]
fn list_members(_gin: Gin, team: Team, list: Buffer<usize>) -> Result<(), Fault> {
    list.store(0, team.rank())?;
    for (rank, at) in team.world_ranks().zip(1..) {
        list.store(at, rank)?;
    }
    Ok(())
}

#[test]
fn a_kernel_sees_the_hosts_team() {
    let seen = run_local(5, &Config::default().pretend_node_size(2), |comm| {
        let odd_or_even = comm.world()?.column(2)?;
        let teams =
            [comm.team(&[4, comm.rank() % 4])?, comm.node()?, comm.rail()?, odd_or_even.row(2)?];
        let seen = |team: gin_rt::Team| {
            let list = comm.buffer(team.size() + 1)?;
            comm.run::<list_members>(Grid::new(1, 1), (&team, &list)).and_then(|()| list.to_vec())
        };
        teams.into_iter().map(seen).collect::<gin_rt::Result<Vec<_>>>()
    });
    assert_eq!(seen.unwrap()[4], [&[0, 4, 0][..], &[0, 4], &[2, 0, 2, 4], &[0, 4]]);
}

#[test]
fn a_bad_team_is_refused() {
    run_local(2, &Config::default(), |comm| {
        let me = comm.rank();
        for (ranks, words) in [([me, 2], "names rank 2, but"), ([me, me], "twice")] {
            assert!(comm.team(&ranks).unwrap_err().to_string().contains(words));
        }
        assert!(comm.team(&[1 - me]).unwrap_err().to_string().contains("not in its own team"));
        Ok::<_, gin_rt::Error>(())
    })
    .unwrap();
}

#[kernel]
fn read_and_signal(gin: Gin, signal: Signal, seen: Buffer<u64>) -> Result<(), Fault> {
    seen.store(0, gin.read_signal_from(gin.rank(), signal.at(1))?)?;
    for peer in gin.ranks() {
        gin.signal(gin.thread(), peer, signal.at(1))?;
    }
    Ok(())
}

#[test]
fn reserved_signals_are_fresh_and_are_given_out_again_once_all_have_dropped_them() {
    simulate(3, Paths::Proxy, 0..10, |comm| {
        let seen = comm.buffer(1)?;
        let mut kept = Vec::new();
        for (round, start) in [2046, 2046, 2044, 2044].into_iter().enumerate() {
            let signals = comm.reserve_signals(2)?;
            comm.run::<read_and_signal>(Grid::new(1, 1), (&signals, &seen))?;
            assert_eq!((signals.indices().start, seen.to_vec()?), (start, vec![0]));
            kept.extend((round == 1 && comm.rank() == 2).then_some(signals));
        }
        let refused = comm.reserve_signals(1023).unwrap_err();
        assert!(refused.to_string().contains("raise GIN_SIGNALS"), "{refused}");
        Ok(())
    });
}

#[kernel]
fn report_and_meet(gin: Gin, then_fault: u32) -> Result<(), Fault> {
    if gin.rank() == 0 {
        gin.report(7, "id {} is not below {}", [-3i32 as usize, 4]);
        // Long enough for the peer to hear of a fault.
        let slowly = gin.with_timeout(Duration::from_millis(200));
        let waited = slowly.wait_next_from(gin.block(), 1, Signal::new(1));
        assert_eq!(waited.map_err(|fault| fault.kind()), Err(FaultKind::Timeout));
    }
    gin.barrier(gin.block(), gin.world(), Signal::new(0))?;
    if then_fault != 0 { Err(Fault::custom(then_fault)) } else { Ok(()) }
}

#[test]
fn a_report_is_an_error_for_its_own_rank_alone_and_a_fault_replaces_it() {
    let errors = run_local(2, &Config::default(), |comm| {
        let run = |code: u32| comm.run::<report_and_meet>(Grid::new(1, 40), (code,)).err();
        Ok::<_, gin_rt::Error>([run(0), run(9)])
    });
    let [[Some(report), Some(fault)], [None, _]] = &errors.unwrap()[..] else { panic!() };
    assert!(report.to_string().ends_with(": id -3 is not below 4"), "{report}");
    let of =
        |error: &gin_rt::Error| error.kernel_fault().map(|it| (it.fault.kind(), it.fault.code()));
    assert_eq!(
        (report.kind(), of(report)),
        (ErrorKind::Kernel, Some((FaultKind::Reported, Some(7))))
    );
    assert_eq!(of(fault), Some((FaultKind::Custom, Some(9))));
}

#[kernel]
fn end_with(gin: Gin, code: u32) -> Result<(), Fault> {
    match code {
        1 => gin.report(code, "odd", []),
        2 => return Err(Fault::custom(code)),
        _ => {}
    }
    Ok(())
}

#[test]
fn a_report_that_a_stream_has_put_away_hides_no_later_fault() {
    let codes = run_local(1, &Config::default(), |comm| {
        for code in [1].into_iter().chain([0; 600]).chain([2]) {
            comm.stream().launch::<end_with>(Grid::new(1, 1), (code,))?;
        }
        Ok::<_, gin_rt::Error>(
            comm.stream().synchronize().unwrap_err().kernel_fault().unwrap().fault.code(),
        )
    });
    assert_eq!(codes.unwrap(), [Some(2)]);
}

#[kernel(max_threads = 40)]
fn shift_bytes(gin: Gin, to: Buffer<u8>, from: Window<u8>) -> Result<(), Fatal> {
    Ok(gin.block().copy(to.slice(3..)?, *from.slice(..from.len() - 3)?)?)
}

#[test]
fn a_group_copies_the_bytes_of_typed_memory() {
    let values: Vec<u32> = (0..999u32).map(|at| at.wrapping_mul(0x9e37_79b9)).collect();
    let copied = run_local(1, &Config::default().transport(Transport::Direct), |comm| {
        let to = comm.buffer::<u16>(2 * 999)?;
        let from = comm.window::<u32>(999)?;
        from.write(0, &values)?;
        comm.run::<shift_bytes>(Grid::new(1, 40), (Bytes(&to), Bytes(&from)))?;
        let refused = comm.run::<shift_bytes>(Grid::new(1, 41), (Bytes(&to), Bytes(&from)));
        assert!(refused.unwrap_err().to_string().contains("`max_threads` of 40"));
        let short = comm.buffer::<u8>(4)?;
        let fatal = comm.run::<shift_bytes>(Grid::new(1, 40), (&short, Bytes(&from))).unwrap_err();
        assert_eq!(fatal.kernel_fault().unwrap().fault.kind(), FaultKind::LengthMismatch);
        to.to_vec()
    });
    let bytes: &[u8] = bytemuck::cast_slice(&values);
    let expected = [&[0; 3], &bytes[..bytes.len() - 3]].concat();
    assert_eq!(bytemuck::cast_slice::<_, u8>(&copied.unwrap()[0]), expected);
}
