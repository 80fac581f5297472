//! Communicators that come and go, or live side by side.

use super::streams::Pipeline;
use crate::KERNELS;
use crate::rank::Rank;
use gin_rt::{Backend, Communicator, Config, Job, Result, Setup};
use std::time::{Duration, Instant};

/// The settings for a job inside this process, on the run's backend and path.
fn alike(rank: &Rank) -> Result<Config> {
    let placement = rank.placement();
    Ok(Config::from_env()?
        .backend(placement.backend)
        .transport(placement.paths[rank.rank()])
        .pretend_node_size(2)
        .contexts(1)
        .kernels(KERNELS))
}

fn use_once(comm: &Communicator, rank: &Rank, round: usize) -> Result<()> {
    let inner = Rank { comm, memory: rank.memory };
    let pipeline = Pipeline::new(&inner, 1000)?;
    let stream = comm.stream();
    pipeline.check(round, || pipeline.queue(stream).and(stream.synchronize()))?;
    comm.host_barrier()
}

/// The process's threads, descriptors and shared mappings, the GPU's used bytes, and the heap's.
fn holdings(rank: &Rank) -> ([usize; 4], usize) {
    let entries = |path| std::fs::read_dir(path).unwrap().count();
    let mappings =
        std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:gin-rt").count();
    let on_gpu = if rank.placement().backend == Backend::Cuda {
        super::interop::used_gpu_bytes(rank)
    } else {
        0
    };
    // SAFETY: it only reads the allocator's statistics.
    let heap = unsafe { libc::mallinfo2() };
    (
        [entries("/proc/self/task"), entries("/proc/self/fd"), mappings, on_gpu],
        heap.uordblks + heap.hblkhd,
    )
}

/// Rank 0 runs the jobs, while the others keep still.
pub fn a_hundred_cycles_leave_nothing_behind(rank: &Rank) -> Result<()> {
    const WARM_UP: usize = 3;
    const HEAP_SLACK: usize = 1 << 20;
    let config = alike(rank)?;
    let mut before = Default::default();
    for cycle in 0..WARM_UP + 100 {
        rank.host_barrier()?;
        if rank.rank() == 0 {
            if cycle == WARM_UP {
                before = holdings(rank);
            }
            gin_rt::run_local(2, &config, |comm| use_once(comm, rank, cycle))?;
        }
    }
    // A kernel's thread on the CPU ends just after its launch does.
    let end = Instant::now() + Duration::from_secs(5);
    let within = |now: ([usize; 4], usize)| {
        now.0.iter().zip(before.0).all(|(&now, before)| now <= before)
            && now.1 <= before.1 + HEAP_SLACK
    };
    while rank.rank() == 0 && !within(holdings(rank)) {
        assert!(Instant::now() < end, "{before:?} became {:?}", holdings(rank));
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Rank 0 is also both ranks of a second job, whose communicators other threads connect and use.
pub fn several_communicators_live_in_one_process(rank: &Rank) -> Result<()> {
    if rank.rank() != 0 {
        return use_once(rank, rank, 0);
    }
    let setups = Job::local(2)?
        .iter()
        .map(|job| Ok(Setup::new(job, &alike(rank)?)))
        .collect::<Result<_>>()?;
    let others = gin_host::run_setups(setups, |_, setup| setup.connect())?;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            others.iter().map(|comm| scope.spawn(move || use_once(comm, rank, 1))).collect();
        threads
            .into_iter()
            .fold(use_once(rank, rank, 0), |outcome, thread| outcome.and(thread.join().unwrap()))
    })
}
