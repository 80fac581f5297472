//! An application that makes CUDA calls of its own, or brings PTX of its own.

use super::driver::{Handle, cuda, enter_context};
use super::streams::Pipeline;
use crate::rank::{Rank, assert_error, assert_fault, assert_same, noise};
use gin_rt::device::{Buffer, FaultKind};
use gin_rt::{Backend, ErrorKind, ForeignKernel, Grid, Kernels, Memory, Result};
use std::ptr::null_mut;
use std::sync::LazyLock;

/// The application captures in CUDA's thread-local mode, and replays on another stream.
pub fn the_application_captures_its_own_stream_and_replays_it(rank: &Rank) -> Result<()> {
    let pipeline = Pipeline::new(rank, 100)?;
    let other_stream = rank.stream();
    let mut own = null_mut();
    let mut graph = null_mut();
    let mut instance = null_mut();
    enter_context(rank);
    cuda!(c"cuStreamCreate"(&mut own => *mut Handle, 1 => u32));
    // SAFETY: the stream is destroyed after the handle.
    let stream = unsafe { rank.stream_from_raw(own) }?;
    // The driver's calls for streams and graphs can wait for another rank's kernel, so none may be running.
    rank.host_barrier()?;
    pipeline.check(0, || pipeline.queue(&stream).and(stream.synchronize()))?;
    rank.host_barrier()?;

    cuda!(c"cuStreamBeginCapture_v2"(own => Handle, 1 => u32));
    pipeline.queue(&stream)?;
    drop(rank.buffer::<u8>(1)?); // The driver forbids that to a capturing thread, unless told otherwise.
    cuda!(c"cuStreamEndCapture"(own => Handle, &mut graph => *mut Handle));
    cuda!(c"cuGraphInstantiateWithFlags"(&mut instance => *mut Handle, graph => Handle, 0 => u64));
    cuda!(c"cuGraphDestroy"(graph => Handle));
    drop(stream);
    cuda!(c"cuStreamDestroy_v2"(own => Handle));
    rank.host_barrier()?;
    for round in 1..=100 {
        pipeline.check(round, || {
            cuda!(c"cuGraphLaunch"(instance => Handle, other_stream.as_raw() => Handle));
            other_stream.synchronize()
        })?;
    }
    rank.host_barrier()?;
    cuda!(c"cuGraphExecDestroy"(instance => Handle));
    Ok(())
}

/// Rank 0 reserves three granules of addresses, and maps a separate allocation at each of the first two.
pub fn virtual_and_pooled_memory_is_taken_as_far_as_it_is_mapped(rank: &Rank) -> Result<()> {
    const GRANULE: usize = 2 << 20;
    if rank.rank() != 0 {
        return Ok(());
    }
    let mut device = 0;
    let mut start = 0;
    let mut pooled = 0;
    let stream = rank.stream().as_raw();
    enter_context(rank);
    cuda!(c"cuCtxGetDevice"(&mut device => *mut u32));
    // Pinned memory on that device, which it may read and write.
    let properties = [1, 1 | u64::from(device) << 32, 0, 0];
    let access = [1, device, 3];
    cuda!(c"cuMemAddressReserve"(&mut start => *mut usize, 3 * GRANULE => usize, 0 => usize, 0 => u64, 0 => u64));
    for address in [start, start + GRANULE] {
        let mut memory = 0;
        cuda!(c"cuMemCreate"(&mut memory => *mut u64, GRANULE => usize, &properties => *const [u64; 4], 0 => u64));
        cuda!(c"cuMemMap"(address => usize, GRANULE => usize, 0 => usize, memory => u64, 0 => u64));
        cuda!(c"cuMemRelease"(memory => u64));
        cuda!(c"cuMemSetAccess"(address => usize, GRANULE => usize, &access => *const [u32; 3], 1 => usize));
    }
    cuda!(c"cuMemAllocAsync"(&mut pooled => *mut usize, 2 * GRANULE => usize, stream => Handle));
    cuda!(c"cuStreamSynchronize"(stream => Handle));

    // SAFETY: the memory is freed after its buffers, and a range that is not all there is refused.
    let take =
        |address, len| unsafe { rank.buffer_from_raw(Memory::Device, address as *mut u8, len, ()) };
    assert_error(take(start, 2 * GRANULE + 1), ErrorKind::InvalidInput, "nothing is mapped at");
    for address in [start, pooled] {
        let buffer = take(address + 16, 2 * GRANULE - 16)?;
        let data = noise(address, 2 * GRANULE - 16);
        buffer.write(0, &data)?;
        assert_same("the application's memory", &buffer.to_vec()?, &data);
    }
    cuda!(c"cuMemFree_v2"(pooled => usize));
    cuda!(c"cuMemUnmap"(start => usize, 2 * GRANULE => usize));
    cuda!(c"cuMemAddressFree"(start => usize, 3 * GRANULE => usize));
    Ok(())
}

/// `to[i] = from[i] + addend`, by the first thread of a block. A buffer is an address and a length.
pub static FOREIGN: LazyLock<Kernels> = LazyLock::new(|| {
    let text = format!(
        ".version 7.0
.target sm_70
.address_size 64
.visible .entry foreign_add(.param .align 8 .b8 gin[{}], .param .align 8 .b8 to[16],
                            .param .align 8 .b8 from[16], .param .u32 addend)
{{
    .reg .pred %done;
    .reg .u32 %thread, %value, %addend;
    .reg .u64 %to, %from, %left;
    mov.u32 %thread, %tid.x;
    setp.ne.u32 %done, %thread, 0;
    @%done ret;
    ld.param.u64 %to, [to];
    ld.param.u64 %left, [to+8];
    ld.param.u64 %from, [from];
    ld.param.u32 %addend, [addend];
next:
    setp.eq.u64 %done, %left, 0;
    @%done ret;
    ld.u32 %value, [%from];
    add.u32 %value, %value, %addend;
    st.u32 [%to], %value;
    add.u64 %from, %from, 4;
    add.u64 %to, %to, 4;
    sub.u64 %left, %left, 1;
    bra next;
}}
",
        size_of::<gin_rt::device::Gin>()
    );
    Kernels::from_ptx("foreign", text.leak())
});

pub fn ptx_that_was_built_elsewhere_is_checked_and_launched(rank: &Rank) -> Result<()> {
    type Params = (Buffer<u32>, Buffer<u32>, u32);
    // SAFETY: the entry takes these parameters, and the wrong descriptions are refused.
    let kernel = unsafe {
        assert_error(
            ForeignKernel::<Params>::new(&FOREIGN, "add"),
            ErrorKind::InvalidInput,
            "only [\"foreign_add\"]",
        );
        assert_error(
            ForeignKernel::<(u32,)>::new(&FOREIGN, "foreign_add"),
            ErrorKind::InvalidInput,
            "16, 16, 4] bytes",
        );
        ForeignKernel::<Params>::new(&FOREIGN, "foreign_add")?
    };
    let to = rank.buffer(3)?;
    let from = rank.buffer_from(&[1, 2, 3])?;
    let stream = rank.stream();
    let outcome =
        stream.launch_foreign(&kernel, Grid::new(1, 2), (&to, &from, 10)).and(stream.synchronize());
    if rank.placement().backend == Backend::Cuda {
        outcome?;
        assert_eq!(to.to_vec()?, [11, 12, 13]);
    } else {
        assert_error(outcome, ErrorKind::LaunchRefused, "cuda backend");
    }
    Ok(())
}

pub fn a_kernel_without_the_attribute_communicates_and_reports_its_fault(
    rank: &Rank,
) -> Result<()> {
    rank.load_kernels(&crate::PLAIN_KERNEL)?;
    let kernel = crate::plain_shift()?;
    let stream = rank.stream();
    let send = rank.filled(&noise(rank.rank(), 10_001))?;
    let recv = rank.zeros::<u8>(10_001)?;
    let shift = |first: usize| {
        stream.launch_foreign(&kernel, Grid::new(2, 64), (&send, &recv, first))?;
        stream.synchronize()
    };
    shift(0)?;
    assert_same("what arrived", &recv.to_vec()?, &noise(rank.previous(), 10_001));
    rank.host_barrier()?;
    assert_fault(shift(1 << 20), FaultKind::BadSignal, "`plain_shift` failed");
    rank.host_barrier()
}
