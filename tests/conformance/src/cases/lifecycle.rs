//! Communicators that are created and dropped repeatedly, or that exist side by side.

use super::streams::Pipeline;
use crate::KERNELS;
use crate::rank::{Rank, assert_error};
use gin_rt::{Backend, Communicator, Config, ErrorKind, Job, Result, Setup};
use std::time::{Duration, Instant};

/// The settings for a job inside this process, on the run's backend and path.
pub fn config_like(rank: &Rank) -> Result<Config> {
    let placement = rank.placement();
    Ok(Config::from_env()?
        .backend(placement.backend)
        .transport(placement.paths[rank.rank()])
        .pretend_node_size(2)
        .contexts(1)
        .kernels(KERNELS))
}

/// Passes one round of checked data through `comm`.
fn use_once(comm: &Communicator, rank: &Rank, round: usize) -> Result<()> {
    let inner = Rank { comm, memory: rank.memory };
    let pipeline = Pipeline::new(&inner, 1000)?;
    let stream = comm.stream();
    pipeline.check(round, || pipeline.queue(stream).and(stream.synchronize()))?;
    comm.host_barrier()
}

/// The resources that this process holds.
#[derive(Debug, Default)]
struct Resources {
    threads: usize,
    descriptors: usize,
    shared_mappings: usize,
    gpu_bytes: usize,
    heap_bytes: usize,
}

impl Resources {
    fn now(rank: &Rank) -> Self {
        let entries = |path| std::fs::read_dir(path).unwrap().count();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let on_gpu = rank.placement().backend == Backend::Cuda;
        // SAFETY: it only reads the allocator's statistics.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            threads: entries("/proc/self/task"),
            descriptors: entries("/proc/self/fd"),
            shared_mappings: maps.matches("memfd:gin-rt").count(),
            gpu_bytes: if on_gpu { super::driver::used_gpu_bytes(rank) } else { 0 },
            heap_bytes: heap.uordblks + heap.hblkhd,
        }
    }

    fn exceed(&self, before: &Self) -> bool {
        const HEAP_SLACK: usize = 1 << 20;
        self.threads > before.threads
            || self.descriptors > before.descriptors
            || self.shared_mappings > before.shared_mappings
            || self.gpu_bytes > before.gpu_bytes
            || self.heap_bytes > before.heap_bytes + HEAP_SLACK
    }
}

/// Rank 0 runs the jobs, while the others only wait.
pub fn a_hundred_cycles_leave_nothing_behind(rank: &Rank) -> Result<()> {
    const WARM_UP: usize = 3;
    let config = config_like(rank)?;
    let mut before = Resources::default();
    for cycle in 0..WARM_UP + 100 {
        rank.host_barrier()?;
        if rank.rank() == 0 {
            if cycle == WARM_UP {
                before = Resources::now(rank);
            }
            gin_rt::run_local(2, &config, |comm| use_once(comm, rank, cycle))?;
        }
    }
    // A kernel's thread on the CPU ends just after its launch does.
    let end = Instant::now() + Duration::from_secs(5);
    while rank.rank() == 0 && Resources::now(rank).exceed(&before) {
        assert!(Instant::now() < end, "{before:?} became {:?}", Resources::now(rank));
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
        .map(|job| Ok(Setup::new(job, &config_like(rank)?)))
        .collect::<Result<_>>()?;
    let others = gin_host::run_setups(setups, |_, setup| setup.connect())?;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            others.iter().map(|comm| scope.spawn(move || use_once(comm, rank, 1))).collect();
        use_once(rank, rank, 0)?;
        for thread in threads {
            thread.join().unwrap()?;
        }
        Ok(())
    })
}

/// No setting gives a process more than 32 queues.
pub fn more_thread_ranks_than_hardware_queues_are_refused(rank: &Rank) -> Result<()> {
    if rank.rank() == 0 {
        let config = Config::from_env()?.backend(Backend::Cuda).contexts(1);
        let outcome = gin_rt::run_local(33, &config, |comm| comm.host_barrier());
        assert_error(outcome, ErrorKind::Setup, "CUDA_DEVICE_MAX_CONNECTIONS");
    }
    Ok(())
}
