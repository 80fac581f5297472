//! Thread identity, warp and block cooperation, time and output.

use crate::arch::{BLOCK_HEADER_BYTES, Position};
use core::arch::{asm, global_asm};
use core::ops::ControlFlow;

// The header is static shared memory, so that a launch need not ask for any.
global_asm!(".shared .align 128 .b8 gin_block_header[640];");
global_asm!(".extern .shared .align 128 .b8 gin_shared_memory[];");
const _: () = assert!(BLOCK_HEADER_BYTES == 640);

/// Reads a special register, such as `%laneid`.
macro_rules! special {
    ($name:expr) => {{
        let value: u32;
        // SAFETY: reads a register that is constant for the life of the thread.
        unsafe {
            asm!(concat!("mov.u32 {}, %", $name, ";"), out(reg32) value,
                options(pure, nomem, nostack));
        }
        value
    }};
}

macro_rules! special_xyz {
    ($name:literal) => {
        [
            special!(concat!($name, ".x")),
            special!(concat!($name, ".y")),
            special!(concat!($name, ".z")),
        ]
    };
}

#[inline(always)]
pub fn position() -> Position {
    if cfg!(feature = "whole-warps") {
        return Position {
            thread: [special!("tid.x"), 0, 0],
            block_dims: [special!("ntid.x"), 1, 1],
            block: [special!("ctaid.x"), 0, 0],
            grid_dims: [special!("nctaid.x"), 1, 1],
        };
    }
    Position {
        thread: special_xyz!("tid"),
        block_dims: special_xyz!("ntid"),
        block: special_xyz!("ctaid"),
        grid_dims: special_xyz!("nctaid"),
    }
}

#[inline(always)]
pub fn lane() -> u32 {
    special!("laneid")
}

/// The `BLOCK_HEADER_BYTES` of shared memory that the runtime keeps for itself.
#[inline(always)]
pub fn block_header() -> *mut u8 {
    let start: *mut u8;
    // SAFETY: only computes an address.
    unsafe {
        asm!("cvta.shared.u64 {}, gin_block_header;", out(reg64) start,
            options(pure, nomem, nostack));
    }
    start
}

/// The start and length of the shared memory that the launch asked for.
#[inline(always)]
pub fn dynamic_shared_memory() -> (*mut u8, usize) {
    let distance: u64;
    // SAFETY: only computes with addresses.
    unsafe {
        asm!(
            "{{ .reg .u64 header; mov.u64 header, gin_block_header;",
            "mov.u64 {0}, gin_shared_memory; sub.u64 {0}, {0}, header; }}",
            out(reg64) distance, options(pure, nomem, nostack),
        );
    }
    // The distance is a constant, so a kernel keeps one generic address in registers and not two.
    (block_header().wrapping_add(distance as usize), special!("dynamic_smem_size") as usize)
}

/// Starts to fetch the line at `address` into the L2 cache.
///
/// # Safety
/// The address is readable.
#[inline(always)]
pub(crate) unsafe fn prefetch(address: u64) {
    // SAFETY: the caller's contract, and a prefetch changes no memory.
    unsafe { asm!("prefetch.L2 [{}];", in(reg64) address, options(nostack)) };
}

/// Keeps ptxas from unrolling the loop that starts with it.
#[inline(always)]
pub(crate) fn keep_rolled() {
    // SAFETY: it is no instruction.
    unsafe { asm!(".pragma \"nounroll\";", options(nostack)) };
}

/// Returns `value`, but the compiler cannot tell. What a loop computes from the result stays in the
/// loop, instead of taking registers all the way round it and the loops that enclose it.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: it only copies a register.
    unsafe { asm!("mov.b64 {0}, {0};", inout(reg64) value, options(nostack)) };
    value
}

/// Keeps ptxas from moving later instructions above it. The `pmevent` has no effect outside a
/// profiler.
#[inline(always)]
pub(crate) fn keep_order() {
    // SAFETY: it touches no register and no memory.
    unsafe { asm!("pmevent 15;", options(nostack)) };
}

#[inline(always)]
pub(crate) fn lane_bit() -> u32 {
    special!("lanemask_eq")
}

/// The lanes that were executing one call together, and that go on to make the same calls.
#[derive(Clone, Copy)]
pub(crate) struct ActiveLanes {
    pub mask: u32,
}

#[inline(always)]
pub(crate) fn active_lanes() -> ActiveLanes {
    let mask: u32;
    // SAFETY: reads a register.
    unsafe { asm!("activemask.b32 {};", out(reg32) mask, options(nostack)) };
    ActiveLanes { mask }
}

impl ActiveLanes {
    /// Broadcasts the lowest lane's `value`. Afterwards the other lanes see all that that lane has
    /// seen.
    #[inline(always)]
    pub fn of_first(self, value: [u64; 2]) -> [u64; 2] {
        self.sync();
        crate::arch::shuffle_value(self.mask, value, self.mask.trailing_zeros())
    }

    #[inline(always)]
    pub fn sync(self) {
        warp_sync(self.mask);
    }
}

/// The lanes that are executing this call together and passed the same `key`, or nothing for a lane
/// that is known to be alone.
#[inline(always)]
pub fn lanes_together(key: u32) -> Option<u32> {
    let mut lanes: u32;
    // SAFETY: every lane in the active mask gets the same mask, and so goes on to the match.
    unsafe {
        asm!("activemask.b32 {};", out(reg32) lanes, options(nostack));
        if lanes == lane_bit() {
            return None;
        }
        asm!("match.any.sync.b32 {0}, {1}, {0};", inout(reg32) lanes, in(reg32) key,
            options(nostack));
    }
    Some(lanes)
}

#[inline(always)]
pub fn shuffle(mask: u32, value: u32, from: u32) -> u32 {
    let result;
    // SAFETY: exchanges registers and touches no memory.
    unsafe {
        asm!("shfl.sync.idx.b32 {}, {}, {}, 31, {};", out(reg32) result, in(reg32) value,
            in(reg32) from, in(reg32) mask, options(nostack));
    }
    result
}

/// The lanes of `mask` that have not exited and voted true.
#[inline(always)]
pub fn ballot(mask: u32, vote: bool) -> u32 {
    let result;
    // SAFETY: exchanges registers and touches no memory.
    unsafe {
        asm!("{{ .reg .pred yes; setp.ne.u32 yes, {1}, 0; vote.sync.ballot.b32 {0}, yes, {2}; }}",
            out(reg32) result, in(reg32) u32::from(vote), in(reg32) mask, options(nostack));
    }
    result
}

/// Orders the memory accesses of the lanes in `mask`.
#[inline(always)]
pub fn warp_sync(mask: u32) {
    // SAFETY: a barrier only orders accesses.
    unsafe { asm!("bar.warp.sync {};", in(reg32) mask, options(nostack)) }
}

/// A block barrier that counts the threads that have not exited and voted true. It is the
/// non-aligned form, since rustc does not keep a warp's lanes on one copy of the instruction.
#[inline(always)]
pub fn block_count(vote: bool) -> u32 {
    let count;
    // SAFETY: a barrier only orders accesses.
    unsafe {
        asm!("{{ .reg .pred yes; setp.ne.u32 yes, {1}, 0; barrier.red.popc.u32 {0}, 0, yes; }}",
            out(reg32) count, in(reg32) u32::from(vote), options(nostack));
    }
    count
}

#[inline(always)]
pub fn now_ns() -> u64 {
    let now;
    // SAFETY: reads a register.
    unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nostack)) };
    now
}

/// Called between the polls of a wait. A long wait leaves memory bandwidth to others.
#[inline(always)]
pub fn pause(long_wait: bool) {
    if long_wait {
        // SAFETY: only suspends this thread.
        unsafe { asm!("nanosleep.u32 256;", options(nostack)) }
    }
}

/// Sleeps for about as long as a store takes to reach the host and be answered.
#[inline(always)]
pub(crate) fn sleep_one_round_trip() {
    // SAFETY: only suspends this thread.
    unsafe { asm!("nanosleep.u32 700;", options(nostack)) }
}

/// Lets other threads run. A GPU does that by itself.
#[inline(always)]
pub fn preempt() {}

/// Ends the calling thread. Unlike a trap, this leaves the CUDA context usable.
#[inline(always)]
pub fn exit() -> ! {
    // SAFETY: nothing runs afterwards, and the thread owns nothing that others rely on.
    unsafe { asm!("exit;", options(noreturn, nostack)) }
}

/// Waits until the stream's previous kernel has ended and its writes are visible. The host launches
/// kernels as programmatic dependents, which may start before that. In any other launch this does nothing.
#[cfg(gin_sm90)]
#[inline(always)]
pub fn await_previous_kernel() {
    // SAFETY: it only waits. With no `nomem`, the compiler moves no access above it.
    unsafe { asm!("griddepcontrol.wait;", options(nostack)) };
}

/// Lets the stream's next kernel start its blocks, if that is a programmatic dependent. It does so once each block
/// of this launch has made this call or ended, and they wait for this launch's end before they use its data.
#[inline(always)]
pub(crate) fn launch_dependents() {
    if cfg!(gin_sm90) {
        // SAFETY: it touches no register and no memory.
        unsafe { asm!("griddepcontrol.launch_dependents;", options(nostack)) };
    }
}

/// If `word` is not null and holds an address, stores `value` there and ends the thread.
///
/// The instructions are predicated, since the same check as a Rust branch at the start of a kernel
/// made ptxas give it up to 50 more registers.
///
/// # Safety
/// `word` is null or readable. It holds zero, or an aligned address that is writable or unmapped.
#[inline(always)]
pub(crate) unsafe fn stop_if_redirected(word: *const u64, value: u64) -> ControlFlow<()> {
    // SAFETY: the caller's contract, and the thread owns nothing that others rely on.
    unsafe {
        asm!(
            "{{ .reg .pred set; .reg .u64 to;",
            "setp.ne.u64 set, {word}, 0;",
            "mov.u64 to, 0;",
            "@set ld.u64 to, [{word}];",
            "setp.ne.u64 set, to, 0;",
            "@set st.u64 [to], {value};",
            "@set exit; }}",
            word = in(reg64) word, value = in(reg64) value, options(nostack),
        );
    }
    ControlFlow::Continue(())
}

/// Prints `line` when the launch ends.
pub fn print(line: &core::ffi::CStr) {
    unsafe extern "C" {
        fn vprintf(format: *const u8, arguments: *const *const core::ffi::c_char) -> i32;
    }
    // SAFETY: the format takes one terminated string, and that is what it gets.
    unsafe { vprintf(c"%s\n".as_ptr().cast(), &line.as_ptr()) };
}
