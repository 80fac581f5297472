//! An application whose CUDA calls block the driver while kernels wait for the network.

use super::driver::{Handle, cuda, enter_context};
use crate::rank::{Rank, assert_same};
use gin_kernels::exchange::all_to_all;
use gin_rt::collectives::{ReduceOp, Standard, StandardOptions};
use gin_rt::{Buffer, Grid, Result, Window};
use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::time::Duration;

/// Long enough for a rank to be inside the driver before its peers send anything.
const HEAD_START: Duration = Duration::from_millis(30);
/// The elements for each peer: one word, few enough to go as packets, and more than the staging buffers hold at once.
const COUNTS: [usize; 3] = [2, 1001, 1_200_000];

/// Each waits for every kernel of the process, and most hold up its other threads' driver calls.
const BLOCKING_CALLS: [fn(usize); 4] =
    [allocate_and_free, free_pinned_memory, launch_a_new_kernel, synchronize_the_device];

fn allocate_and_free(_round: usize) {
    let mut address = 0;
    cuda!(c"cuMemAlloc_v2"(&mut address => *mut u64, 64 << 20 => usize));
    cuda!(c"cuMemFree_v2"(address => u64));
}

fn free_pinned_memory(_round: usize) {
    let mut memory = null_mut();
    cuda!(c"cuMemHostAlloc"(&mut memory => *mut Handle, 1 << 20 => usize, 0 => u32));
    cuda!(c"cuMemFreeHost"(memory => Handle));
}

/// Imitates a framework's first launch of a kernel that is loaded lazily, on the default stream.
fn launch_a_new_kernel(round: usize) {
    let name = format!("first_launch_{round}");
    let text = format!(".version 7.0\n.target sm_70\n.address_size 64\n.entry {name}() {{ ret; }}");
    let text = CString::new(text).unwrap();
    let name = CString::new(name).unwrap();
    let mut module = null_mut();
    let mut function = null_mut();
    cuda!(c"cuModuleLoadData"(&mut module => *mut Handle, text.as_ptr() => *const c_char));
    cuda!(c"cuModuleGetFunction"(&mut function => *mut Handle, module => Handle, name.as_ptr() => *const c_char));
    cuda!(c"cuLaunchKernel"(function => Handle, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32,
        0 => u32, null_mut() => Handle, null_mut() => Handle, null_mut() => Handle));
}

fn synchronize_the_device(_round: usize) {
    cuda!(c"cuCtxSynchronize"());
}

/// Small enough for sums to be exact.
fn value(round: usize, rank: usize, index: usize) -> f32 {
    ((round * 31 + rank * 7 + index) % 4093) as f32
}

/// The memory for an allreduce, an all-to-all kernel and a host get, which are queued on one stream.
struct Work {
    plan: Standard,
    sums: Buffer<f32>,
    send: Window<f32>,
    recv: Window<f32>,
    fetched: Window<f32>,
}

impl Work {
    fn new(rank: &Rank) -> Result<Self> {
        let most = COUNTS[COUNTS.len() - 1];
        Ok(Self {
            plan: Standard::new(rank, &rank.world()?, &StandardOptions::default())?,
            sums: rank.buffer(most)?,
            send: rank.zeros(most * rank.world_size())?,
            recv: rank.zeros(most * rank.world_size())?,
            fetched: rank.zeros(most)?,
        })
    }

    fn fill(&self, rank: &Rank, round: usize, count: usize) -> Result<()> {
        let own = |index| value(round, rank.rank(), index);
        let values = Vec::from_iter((0..count * rank.world_size()).map(own));
        self.send.write(0, &values)?;
        self.sums.write(0, &values[..count])?;
        rank.host_barrier()
    }

    fn queue(&self, rank: &Rank, count: usize) -> Result<()> {
        let stream = rank.stream();
        self.plan.all_reduce(stream, &self.sums, &self.sums, count, ReduceOp::Sum)?;
        stream.launch::<all_to_all>(Grid::new(12, 64), (&self.send, &self.recv, count))?;
        stream.get(rank.next(), &self.fetched, 0, &self.send, ..count)
    }

    fn check(&self, rank: &Rank, round: usize, count: usize) -> Result<()> {
        let ranks = 0..rank.world_size();
        let sum = |index| ranks.clone().map(|peer| value(round, peer, index)).sum::<f32>();
        assert_same(
            "the sums",
            &self.sums.to_vec()?[..count],
            &Vec::from_iter((0..count).map(sum)),
        );

        let piece = |index| value(round, index / count, rank.rank() * count + index % count);
        let pieces = Vec::from_iter((0..count * rank.world_size()).map(piece));
        assert_same("the pieces", &self.recv.to_vec()?[..pieces.len()], &pieces);

        let theirs = Vec::from_iter((0..count).map(|index| value(round, rank.next(), index)));
        assert_same("what was fetched", &self.fetched.to_vec()?[..count], &theirs);
        rank.host_barrier()
    }
}

/// The ranks start one after another, so each but the last is in its call before its kernels can end.
pub fn work_completes_while_the_application_blocks_the_driver(rank: &Rank) -> Result<()> {
    let work = Work::new(rank)?;
    enter_context(rank);
    let mut round = 0;
    for blocking_call in BLOCKING_CALLS {
        for count in COUNTS {
            round += 1;
            work.fill(rank, round, count)?;
            let turn = (rank.rank() + round) % rank.world_size();
            std::thread::sleep(HEAD_START * turn as u32);
            work.queue(rank, count)?;
            blocking_call(round);
            rank.stream().synchronize()?;
            work.check(rank, round, count)?;
        }
    }
    Ok(())
}
