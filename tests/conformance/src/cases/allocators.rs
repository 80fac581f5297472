//! Windows in the memory of an application's GPU allocator, such as PyTorch's.

use super::driver::{cuda, enter_context};
use super::windows::{LEN, exchange};
use crate::rank::{Rank, assert_same, noise};
use gin_rt::device::Signal;
use gin_rt::{Memory, Result, Transport, Window};
use std::sync::Arc;

const CHUNK: usize = 2 << 20;
const CHUNKS: usize = 4;

/// How a segment is allocated.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Malloc,
    /// As separate chunks of virtual memory, with this mask of shareable handle types.
    Virtual(u64),
}

/// A block of `CHUNKS` chunks, from which an allocator cuts tensors.
struct Segment {
    start: usize,
    kind: Kind,
}

impl Segment {
    fn new(rank: &Rank, kind: Kind) -> Arc<Self> {
        let mut start = 0;
        enter_context(rank);
        if let Kind::Virtual(handle_types) = kind {
            let mut device = 0;
            cuda!(c"cuCtxGetDevice"(&mut device => *mut u32));
            // Pinned memory on that device, which it may read and write.
            let properties = [1 | handle_types << 32, 1 | u64::from(device) << 32, 0, 0];
            let access = [1, device, 3];
            cuda!(c"cuMemAddressReserve"(&mut start => *mut usize, 2 * CHUNKS * CHUNK => usize, 0 => usize, 0 => u64, 0 => u64));
            for address in (start..).step_by(CHUNK).take(CHUNKS) {
                let mut memory = 0;
                cuda!(c"cuMemCreate"(&mut memory => *mut u64, CHUNK => usize, &properties => *const [u64; 4], 0 => u64));
                cuda!(c"cuMemMap"(address => usize, CHUNK => usize, 0 => usize, memory => u64, 0 => u64));
                cuda!(c"cuMemRelease"(memory => u64));
            }
            cuda!(c"cuMemSetAccess"(start => usize, CHUNKS * CHUNK => usize, &access => *const [u32; 3], 1 => usize));
        } else {
            cuda!(c"cuMemAlloc_v2"(&mut start => *mut usize, CHUNKS * CHUNK => usize));
        }
        Arc::new(Self { start, kind })
    }

    /// Collective. Registers `len` bytes at `offset`, and zeroes them.
    fn register(self: &Arc<Self>, rank: &Rank, offset: usize, len: usize) -> Result<Window<u8>> {
        let start = (self.start + offset) as *mut u8;
        // SAFETY: the callers give a range of the segment, which the owner keeps.
        let window = unsafe { rank.register(Memory::Device, start, len, self.clone()) }?;
        window.write(0, &vec![0; len])?;
        rank.host_barrier()?;
        Ok(window)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.kind == Kind::Malloc {
            cuda!(c"cuMemFree_v2"(self.start => usize));
        } else {
            cuda!(c"cuMemUnmap"(self.start => usize, CHUNKS * CHUNK => usize));
            cuda!(c"cuMemAddressFree"(self.start => usize, 2 * CHUNKS * CHUNK => usize));
        }
    }
}

/// Asserts that this many registrations still hold the segment. Ranks that are threads take turns, since
/// only one at a time can be freeing.
fn assert_owners(rank: &Rank, segment: &Arc<Segment>, owners: usize) -> Result<()> {
    for turn in 0..rank.world_size() {
        rank.host_barrier()?;
        if turn == rank.rank() {
            rank.stream().synchronize()?;
            assert_eq!(Arc::strong_count(segment) - 1, owners);
        }
    }
    rank.host_barrier()
}

/// Each rank's tensors lie at other offsets. One crosses from a chunk into the next, one spans three, and
/// the first is registered twice.
pub fn tensors_of_one_segment_are_mapped_and_released_one_by_one(rank: &Rank) -> Result<()> {
    let shift = 512 * rank.rank();
    let long_len = 2 * CHUNK;
    let long_source = rank.filled(&noise(rank.rank(), long_len))?;
    for kind in [Kind::Malloc, Kind::Virtual(1)] {
        let segment = Segment::new(rank, kind);
        let mut first = segment.register(rank, CHUNK - 4096 - shift, LEN)?;
        let mut again = segment.register(rank, CHUNK - 4096 - shift, LEN)?;
        let mut long = segment.register(rank, CHUNK + CHUNK / 2 + shift, long_len)?;
        for window in [&first, &again, &long] {
            assert_eq!(window.registration(), rank.window::<u8>(1)?.registration());
        }
        exchange(rank, &rank.zeros(LEN)?, &first)?;
        rank.deregister(&mut first)?;
        assert_owners(rank, &segment, 2)?;

        again.write(0, &[0; 8])?;
        rank.host_barrier()?;
        exchange(rank, &rank.zeros(LEN)?, &again)?;
        rank.deregister(&mut again)?;
        assert_owners(rank, &segment, 1)?;

        rank.stream().put(rank.next(), &long, 0, &long_source, ..)?;
        rank.stream().barrier(Signal::new(9))?;
        rank.stream().synchronize()?;
        assert_same("the long tensor", &long.to_vec()?, &noise(rank.previous(), long_len));
        rank.deregister(&mut long)?;
        assert_owners(rank, &segment, 0)?;
    }
    Ok(())
}

pub fn virtual_memory_without_a_shareable_handle_is_staged_between_processes(
    rank: &Rank,
) -> Result<()> {
    let segment = Segment::new(rank, Kind::Virtual(0));
    let mut window = segment.register(rank, CHUNK - 4096, LEN)?;
    let processes = rank.host_allgather(&std::process::id().to_ne_bytes())?;
    let is_local =
        matches!(rank.placement().paths[rank.next()], Transport::Direct | Transport::Shm);
    if is_local && processes[rank.next()] != processes[rank.rank()] {
        let registration = window.registration();
        assert!(registration.contains("not asked for a handle type"), "{registration}");
    }
    exchange(rank, &rank.zeros(LEN)?, &window)?;
    rank.deregister(&mut window)?;
    assert_owners(rank, &segment, 0)
}
