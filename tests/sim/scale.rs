//! Large jobs. `cargo bench --bench simulator` has their time and memory.

use crate::support::exchange;
use gin_device::prelude::*;
use gin_rt::sim::{FindingKind, Simulation};
use gin_rt::{Communicator, Grid};

#[test]
fn an_all_to_all_on_64_ranks_is_right_and_clean() {
    Simulation::new(64)
        .seeds(0..1)
        .run(|comm| exchange(comm, Grid::new(1, 4), 16, &mut 0))
        .unwrap();
}

#[kernel]
fn barrier_without(gin: Gin, absent: usize) -> Result<(), Fault> {
    if gin.rank() == absent { Ok(()) } else { gin.barrier(gin.warp(), gin.world(), Signal::new(0)) }
}

/// Its threads outnumber the guard pages that a process can have by default.
#[test]
fn the_one_rank_of_1024_that_misses_a_barrier_is_named_first() {
    let rank = |comm: &Communicator| comm.run::<barrier_without>(Grid::new(1, 32), (777,));
    let finding = Simulation::new(1024).run(rank).unwrap_err();
    assert_eq!((finding.kind, finding.parties[0].rank), (FindingKind::PartialBarrier, 777));
    assert!(finding.to_string().lines().count() < 30);
}
