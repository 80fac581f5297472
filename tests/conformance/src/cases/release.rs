//! On a GPU, dropped memory is freed, and freeing it never waits for a kernel.

use super::application_graphs::ApplicationGraph;
use super::driver::{Handle, cuda, enter_context, used_gpu_bytes};
use super::lifecycle::config_like;
use super::memory::{add_one, delay, while_rank_0_waits};
use crate::rank::{Rank, assert_fault};
use gin_rt::device::{FaultKind, Signal};
use gin_rt::{Buffer, Communicator, Job, Memory, Result, Window};
use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

const MIB: usize = 1 << 20;

/// GPU memory of the application's. Dropping it calls `cuMemFree`, which waits for every kernel.
struct Tensor {
    address: usize,
    bytes: usize,
    /// Counts the tensors that exist.
    live: Arc<AtomicUsize>,
}

impl Tensor {
    fn new(rank: &Rank, bytes: usize, live: &Arc<AtomicUsize>) -> Self {
        let mut address = 0;
        enter_context(rank);
        cuda!(c"cuMemAlloc_v2"(&mut address => *mut usize, bytes => usize));
        live.fetch_add(1, SeqCst);
        Self { address, bytes, live: live.clone() }
    }

    fn lend(self, rank: &Rank) -> Result<Buffer<u32>> {
        // SAFETY: the whole allocation, which the owner keeps.
        unsafe { rank.buffer_from_raw(Memory::Device, self.address as _, self.bytes / 4, self) }
    }

    fn register(self, rank: &Rank) -> Result<Window<u32>> {
        // SAFETY: the whole allocation, which the owner keeps.
        unsafe { rank.register(Memory::Device, self.address as _, self.bytes / 4, self) }
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        cuda!(c"cuMemFree_v2"(self.address => usize));
        self.live.fetch_sub(1, SeqCst);
    }
}

pub fn dropped_gpu_memory_comes_back_while_a_kernel_waits(rank: &Rank) -> Result<()> {
    while_rank_0_waits(rank, || {
        if rank.rank() == 0 {
            let before = used_gpu_bytes(rank);
            for _ in 0..20 {
                drop(rank.buffer::<u8>(256 * MIB)?);
                drop(rank.buffer::<u8>(100)?);
            }
            let after = used_gpu_bytes(rank);
            assert!(after < before + 256 * MIB, "{before} bytes in use became {after}");
        }
        Ok(())
    })
}

/// Spins until the word at `flag` is set or five seconds have passed, and then stores 2 there.
const SPIN: &CStr = c".version 7.0
.target sm_70
.address_size 64
.entry spin(.param .u64 flag) {
    .reg .u64 address, end, now;
    .reg .u32 value;
    .reg .pred waiting;
    ld.param.u64 address, [flag];
    mov.u64 end, %globaltimer;
    add.u64 end, end, 5000000000;
again:
    ld.volatile.u32 value, [address];
    mov.u64 now, %globaltimer;
    setp.lt.u64 waiting, now, end;
    setp.eq.and.u32 waiting, value, 0, waiting;
    @waiting bra again;
    st.volatile.u32 [address], 2;
    ret;
}";

/// The application's kernel stands for one of NCCL's, which waits for something that the host does later.
pub fn memory_and_communicators_are_freed_while_the_applications_kernel_runs(
    rank: &Rank,
) -> Result<()> {
    let flag = rank.buffer_in::<u32>(Memory::Host, 1)?;
    let mut address = flag.as_ptr();
    let mut parameters = [(&raw mut address).cast()];
    let other_communicator = Communicator::connect(&Job::local(1)?[0], &config_like(rank)?)?;
    drop(other_communicator.window::<u8>(8)?); // Over tcp, this brings the buffers for staging.
    let [mut module, mut function, mut stream] = [null_mut(); 3];
    enter_context(rank);
    cuda!(c"cuModuleLoadData"(&mut module => *mut Handle, SPIN.as_ptr() => *const c_char));
    cuda!(c"cuModuleGetFunction"(&mut function => *mut Handle, module => Handle, c"spin".as_ptr() => *const c_char));
    cuda!(c"cuStreamCreate"(&mut stream => *mut Handle, 1 => u32));
    rank.host_barrier()?;
    let before = used_gpu_bytes(rank);
    cuda!(c"cuLaunchKernel"(function => Handle, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32,
        0 => u32, stream => Handle, parameters.as_mut_ptr() => *mut Handle, null_mut() => Handle));
    for _ in 0..4 {
        rank.deregister(&mut rank.window::<u8>(256 * MIB)?)?;
        for bytes in [100, 3 * MIB] {
            rank.deregister(&mut rank.window_in::<u8>(Memory::Host, bytes)?)?;
            let buffer = rank.buffer_in::<u8>(Memory::Host, bytes)?;
            assert_eq!(buffer.to_vec()?, vec![0; bytes]);
            buffer.write(bytes - 1, &[1])?;
        }
    }
    drop(other_communicator);
    let after = used_gpu_bytes(rank);
    assert_eq!(flag.to_vec()?, [0], "a release waited until the kernel gave up");
    assert!(after < before + 256 * MIB, "{before} bytes in use became {after}");
    flag.write(0, &[1])?;
    cuda!(c"cuStreamSynchronize"(stream => Handle));
    cuda!(c"cuStreamDestroy_v2"(stream => Handle));
    assert_eq!(flag.to_vec()?, [2]);
    Ok(())
}

/// Each step is queued before the last has ended, and the stream is never synchronised.
pub fn lent_memory_comes_back_while_launches_overlap(rank: &Rank) -> Result<()> {
    if rank.rank() != 0 {
        return Ok(());
    }
    let live = Arc::default();
    let steps = [rank.buffer::<u32>(1)?, rank.buffer::<u32>(1)?];
    for step in 0..24 {
        let tensor = Tensor::new(rank, 256 * MIB, &live).lend(rank)?;
        add_one(rank.stream(), &steps[step % 2], &tensor)?;
        drop(tensor);
        delay(rank, rank.stream())?;
        steps[step % 2].to_vec()?; // The delay is still running, and keeps the GPU busy.
        let tensors = live.load(SeqCst);
        assert!(tensors <= 12, "{tensors} tensors are alive at step {step}");
    }
    rank.stream().synchronize()?;
    assert_eq!(live.load(SeqCst), 0);
    Ok(())
}

pub fn deregistered_memory_comes_back_while_the_application_keeps_a_graph(
    rank: &Rank,
) -> Result<()> {
    let live = Arc::default();
    let cells = rank.buffer::<u32>(1)?;
    let graph =
        ApplicationGraph::capture(rank, rank.stream(), || add_one(rank.stream(), &cells, &cells))?;
    for round in 0..100 {
        let mut window = Tensor::new(rank, 1024 * MIB, &live).register(rank)?;
        graph.replay(rank.stream());
        rank.deregister(&mut window)?;
        assert_eq!(live.load(SeqCst), 0, "the owner was not dropped in round {round}");
    }
    assert_eq!(cells.to_vec()?, [100]);
    Ok(())
}

/// Rank 0's replay waits for rank 1, which first waits for rank 0's host.
pub fn a_running_graph_of_the_application_holds_back_releases_and_reads(rank: &Rank) -> Result<()> {
    const GO: Signal = Signal::new(0);
    if rank.rank() != 0 {
        rank.host_barrier()?;
        if rank.rank() == 1 {
            rank.stream().signal(0, GO, 1).and(rank.stream().synchronize())?;
        }
        return rank.host_barrier();
    }
    let live = Arc::default();
    let cells = rank.buffer::<u32>(1)?;
    let empty = rank.buffer::<u32>(0)?;
    let other = rank.new_stream()?;
    let tensor = Tensor::new(rank, MIB, &live).lend(rank)?;
    let graph = ApplicationGraph::capture(rank, rank.stream(), || {
        rank.stream().wait_more_from(1, GO, 1)?;
        delay(rank, rank.stream())?;
        add_one(rank.stream(), &cells, &cells)
    })?;
    let faulty =
        ApplicationGraph::capture(rank, rank.stream(), || add_one(rank.stream(), &cells, &empty))?;
    graph.replay(rank.stream());
    drop(tensor);
    other.synchronize()?;
    assert_eq!(live.load(SeqCst), 1, "the owner was dropped under a running graph");
    rank.host_barrier()?;
    assert_eq!(cells.to_vec()?, [1], "a read overtook the replay");
    rank.host_barrier()?;
    rank.stream().synchronize()?;
    assert_eq!(live.load(SeqCst), 0, "the owner was not dropped");

    faulty.replay(rank.stream());
    assert_fault(rank.stream().synchronize(), FaultKind::OutOfBounds, "`add_to_each`");
    rank.stream().synchronize()
}

/// Linux gives out thread ids in order, so the ids of two new threads bound the number started between them.
pub fn destroying_a_large_graph_starts_no_threads(rank: &Rank) -> Result<()> {
    if rank.rank() != 0 {
        return Ok(());
    }
    // SAFETY: it takes no arguments.
    let next_thread_id = || std::thread::spawn(|| unsafe { libc::gettid() }).join().unwrap();
    let live = Arc::default();
    let cells = rank.buffer::<u32>(1)?;
    let tensor = Tensor::new(rank, MIB, &live).lend(rank)?;
    let kernels = || (0..2000).try_for_each(|_| add_one(rank.stream(), &cells, &tensor));
    let graph = ApplicationGraph::capture(rank, rank.stream(), kernels)?;
    drop(tensor);
    let before = next_thread_id();
    drop(graph);
    let started = Instant::now();
    while live.load(SeqCst) != 0 {
        assert!(started.elapsed() < Duration::from_secs(30), "the graph's memory was not freed");
        rank.stream().synchronize()?;
    }
    let threads = next_thread_id() - before;
    assert!(threads < 500, "{threads} threads were started");
    Ok(())
}

/// Has `stream` write 0x5eed to the start of `tensor` after a pause.
fn write_late(tensor: &Tensor, stream: Handle) {
    extern "C" fn pause(_: Handle) {
        std::thread::sleep(Duration::from_millis(100));
    }
    cuda!(c"cuLaunchHostFunc"(stream => Handle, pause => extern "C" fn(Handle), null_mut() => Handle));
    cuda!(c"cuMemsetD32Async"(tensor.address => usize, 0x5eed => u32, 4 => usize, stream => Handle));
}

/// The writer is on a stream that gin-rt has never seen.
pub fn memory_is_registered_after_the_applications_own_writes(rank: &Rank) -> Result<()> {
    let fetched = rank.zeros::<u32>(4)?;
    let tensor = Tensor::new(rank, MIB, &Arc::default());
    let mut stream = null_mut();
    cuda!(c"cuStreamCreate"(&mut stream => *mut Handle, 1 => u32));
    write_late(&tensor, stream);
    let mut window = tensor.register(rank)?;
    assert_eq!(window.to_vec()?[..4], [0x5eed; 4]);
    rank.stream().get(rank.next(), &fetched, 0, &window, ..4)?;
    assert_eq!(fetched.to_vec()?, [0x5eed; 4]);
    cuda!(c"cuStreamDestroy_v2"(stream => Handle));
    rank.stream().synchronize()?;
    rank.deregister(&mut window)
}

pub fn memory_is_never_registered_unordered_while_a_kernel_waits(rank: &Rank) -> Result<()> {
    let writer = rank.new_stream()?;
    let tensor = Tensor::new(rank, MIB, &Arc::default());
    let start = tensor.address as *mut u32;
    let mut window = None;
    while_rank_0_waits(rank, || {
        // SAFETY: the tensor is freed only after the window has been deregistered.
        let refused = unsafe { rank.register(Memory::Device, start, 4, ()) }.err().unwrap();
        assert!(refused.to_string().contains("use `register_on`"), "{refused}");
        write_late(&tensor, writer.as_raw());
        // SAFETY: the same.
        let registered = unsafe { rank.register_on(&writer, Memory::Device, start, 4, ()) }?;
        assert_eq!(window.insert(registered).to_vec()?, [0x5eed; 4]);
        Ok(())
    })?;
    rank.deregister(&mut window.unwrap())?;
    rank.host_barrier()
}
