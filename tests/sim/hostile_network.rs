//! With the checks off, the network really does what the contract allows.

use gin_device::prelude::*;
use gin_rt::Grid;
use gin_rt::sim::Simulation;
use std::cell::RefCell;
use std::collections::BTreeSet;

const SENT: Signal = Signal::new(0);
const LEN: usize = 64;

/// The values that rank 1's kernel has left in its buffer, over 60 seeds. Each rank's `send` starts with ones.
fn outcomes<K>(ranks: usize, threads: usize) -> BTreeSet<u32>
where
    K: gin_device::Kernel<Params = (Window<u32>, Window<u32>, Buffer<u32>)>,
{
    let seen = RefCell::new(BTreeSet::new());
    let ran = Simulation::new(ranks).unchecked().seeds(0..60).run(|comm| {
        let send = comm.window(LEN)?;
        let recv = comm.window(2 * LEN)?;
        let noted = comm.buffer(1)?;
        send.write(0, &[1; LEN])?;
        comm.run::<K>(Grid::new(1, threads), (&send, &recv, &noted))?;
        let noted = noted.to_vec()?[0];
        if comm.rank() == 1 {
            seen.borrow_mut().insert(noted);
        }
        Ok(())
    });
    ran.unwrap();
    seen.take()
}

fn sum(cells: Window<u32>) -> Result<u32, Fault> {
    (0..cells.len()).map(|index| cells.load(index)).sum()
}

#[kernel]
fn two_puts_to_one_place(
    gin: Gin,
    _: Window<u32>,
    recv: Window<u32>,
    noted: Buffer<u32>,
) -> Result<(), Fault> {
    let me = gin.thread();
    if gin.rank() == 0 {
        gin.put_value(me, 1, recv, 0, 1)?;
        return gin.put_value_signal(me, 1, recv, 0, 2, SENT);
    }
    gin.wait_next_from(me, 0, SENT)?;
    noted.store(0, recv.load(0)?)
}

#[test]
fn puts_overtake_each_other() {
    assert_eq!(outcomes::<two_puts_to_one_place>(2, 1), [1, 2].into());
}

#[kernel]
fn weak_after_a_put(
    gin: Gin,
    send: Window<u32>,
    recv: Window<u32>,
    noted: Buffer<u32>,
) -> Result<(), Fault> {
    let me = gin.thread();
    let halves = [recv.chunk(0, LEN)?, recv.chunk(1, LEN)?];
    if gin.rank() == 0 {
        gin.put(me, 1, halves[0], send)?;
        return gin.put_signal(me, 1, halves[1], send, SENT.weak());
    }
    gin.wait_next_from(me, 0, SENT)?;
    noted.store(0, 1000 * sum(halves[1])? + sum(halves[0])?)
}

#[test]
fn a_weak_signal_overtakes_other_puts_which_arrive_in_pieces() {
    let seen = outcomes::<weak_after_a_put>(2, 1);
    assert!(seen.iter().all(|sums| sums / 1000 == LEN as u32), "its own put is whole: {seen:?}");
    assert!(seen.contains(&64_000) && seen.contains(&64_064) && seen.len() > 4, "{seen:?}");
}

#[kernel]
fn overwrites_its_source(
    gin: Gin,
    send: Window<u32>,
    recv: Window<u32>,
    noted: Buffer<u32>,
) -> Result<(), Fault> {
    let me = gin.thread();
    if gin.rank() == 0 {
        gin.put_signal(me, 1, recv.slice(..1)?, send.slice(..1)?, SENT)?;
        let start = gin.now_ns();
        while gin.now_ns() - start < 3000 {}
        return send.store(0, 2);
    }
    gin.wait_next_from(me, 0, SENT)?;
    noted.store(0, recv.load(0)?)
}

#[test]
fn a_source_is_read_long_after_its_put() {
    assert_eq!(outcomes::<overwrites_its_source>(2, 1), [1, 2].into());
}

/// Rank 0 puts to rank 1, flushes or quiets, and signals rank 2, which signals rank 1. Returns what has arrived.
fn relay_through_rank_2(
    gin: Gin,
    send: Window<u32>,
    recv: Window<u32>,
    quiet: bool,
) -> Result<u32, Fault> {
    let me = gin.thread();
    match gin.rank() {
        0 => {
            gin.put(me, 1, recv.slice(..1)?, send.slice(..1)?)?;
            if quiet { gin.quiet(me) } else { gin.flush(me) }?;
            gin.signal(me, 2, SENT)?;
        }
        2 => {
            gin.wait_next_from(me, 0, SENT)?;
            gin.signal(me, 1, SENT)?;
        }
        _ => gin.wait_next_from(me, 2, SENT)?,
    }
    recv.load(0)
}

#[kernel]
fn after_a_flush(
    gin: Gin,
    send: Window<u32>,
    recv: Window<u32>,
    noted: Buffer<u32>,
) -> Result<(), Fault> {
    noted.store(0, relay_through_rank_2(gin, send, recv, false)?)
}

#[kernel]
fn after_a_quiet(
    gin: Gin,
    send: Window<u32>,
    recv: Window<u32>,
    noted: Buffer<u32>,
) -> Result<(), Fault> {
    noted.store(0, relay_through_rank_2(gin, send, recv, true)?)
}

#[test]
fn a_put_may_arrive_after_its_flush_but_not_after_its_quiet() {
    assert_eq!(outcomes::<after_a_flush>(3, 1), [0, 1].into());
    assert_eq!(outcomes::<after_a_quiet>(3, 1), [1].into());
}

/// Notes whether a warp has taken all its 20 turns before the other has taken 5.
#[kernel]
fn race_of_warps(
    gin: Gin,
    _: Window<u32>,
    recv: Window<u32>,
    noted: Buffer<u32>,
) -> Result<(), Fault> {
    let (warp, turns) = (gin.warp(), |warp| recv.atomic(warp, Scope::Device));
    if warp.member() != 0 {
        return Ok(());
    }
    for _ in 0..20 {
        turns(warp.index())?.fetch_add(1, Ordering::Relaxed);
    }
    if turns(1 - warp.index())?.load(Ordering::Relaxed) < 5 {
        noted.store(0, 1 + warp.index() as u32)?;
    }
    Ok(())
}

#[test]
fn either_warp_may_starve() {
    assert_eq!(outcomes::<race_of_warps>(2, 64), [0, 1, 2].into());
}
