//! What a collective's kernel needs to take part in the check for calls that disagree.
//!
//! The host describes each call in a line of text, and gives the kernel a hash of it in a
//! [`CallLabel`]. The kernel puts that hash into the flags and headers that it sends anyway, so members
//! that make different calls never take each other's data. They wait for each other instead.
//!
//! The kernel makes those waits through [`CollectiveCall::wait`]. One that lasts longer than
//! [`CallLabel::stall_ns`] is a *stall*, and is written to the plan's stall [`record`] in host memory.
//! The hosts compare their records and end the waits with an error. A call that does not stall writes
//! nothing.

use crate::arch::{self, Scope, WARP};
use crate::call::Call;
use crate::fault::{Fault, FaultKind};
use crate::gin::Gin;
use crate::group::{Group, GroupOps, Warp, no_arguments};
use crate::memory::Buffer;
use bytemuck::{Pod, Zeroable};
use core::sync::atomic::Ordering;
use core::time::Duration;

pub use crate::arch::opaque;
pub use crate::comm::{PacketReceiver, PacketSender};
pub use crate::memory::PacketPair;

/// Keeps a GPU's assembler from moving later instructions above it, such as the first use of several loads.
#[inline(always)]
pub fn keep_order() {
    #[cfg(target_arch = "nvptx64")]
    crate::arch::keep_order();
}

/// Keeps a GPU's assembler from unrolling the loop that starts with it.
#[inline(always)]
pub fn keep_rolled() {
    #[cfg(target_arch = "nvptx64")]
    crate::arch::keep_rolled();
}

/// Lets a GPU launch the stream's next kernel while this one ends. That kernel's blocks then take up SMs, so a
/// block calls this only after its last wait.
#[inline(always)]
pub fn launch_dependents() {
    #[cfg(target_arch = "nvptx64")]
    arch::launch_dependents();
}

/// The code of a [`Gin::report`] that the host gives as a mismatch. It is for a kernel that finds by itself
/// that the members' calls disagree.
pub const MISMATCH: u32 = u32::from_be_bytes(*b"diff");

/// How many of its latest calls a plan with a history remembers on the device.
pub const HISTORY_WORDS: usize = 8;

/// The 64-bit words of a stall record.
pub mod record {
    use super::{HISTORY_WORDS, Needs};

    /// The launch that stalled, as [`launch_id`](super::launch_id) gives it.
    pub const LAUNCH: usize = 0;
    /// The `LAUNCH` word XOR the label's signature. It also shows the host a half-written record.
    pub const CHECKSUM: usize = 1;
    /// Where the host has the plan's count of calls copied to. Kernels leave these words alone.
    pub const SNAPSHOT: usize = 2;
    const AWAITED: usize = SNAPSHOT + HISTORY_WORDS;
    const WORDS_PER_RANK: usize = 3;

    /// The word that is a copy of `LAUNCH` while a thread is stalled for that need of that world rank.
    #[inline(always)]
    pub const fn awaited(rank: usize, needs: Needs) -> usize {
        AWAITED + WORDS_PER_RANK * rank + needs as usize
    }

    /// The length of a record.
    pub const fn len(world_size: usize) -> usize {
        AWAITED + WORDS_PER_RANK * world_size
    }
}

/// An id for one launch of a plan's call `number`. It is never zero.
#[inline(always)]
pub fn launch_id(number: u32, part: u16) -> u64 {
    u64::from(number) << 32 | u64::from(part) << 1 | 1
}

/// The flag in the packets of a plan's call `number`, whose label has that `signature`. It is never zero, and
/// differs from call to call.
#[inline(always)]
pub fn call_flag(signature: u64, number: u32) -> u32 {
    (signature as u32).wrapping_add(number) | 1 << 31
}

/// What the host tells a kernel about the call that it is part of.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CallLabel {
    /// A hash of the call's description, which is the same on members that make the same call.
    pub signature: u64,
    /// How long a wait lasts before it counts as a stall.
    pub stall_ns: u32,
    /// Tells the launches of one call apart. It is zero in the first.
    pub part: u16,
    /// Zero.
    pub padding: u16,
}

/// What a peer has to do before a wait for it can end.
#[derive(Clone, Copy)]
pub enum Needs {
    /// Begin the same call of the plan.
    ThisCall = 0,
    /// Begin the call before it.
    PreviousCall = 1,
    /// Send the data of this call, which it is known to have begun.
    Data = 2,
}

/// The call that a collective's kernel is making.
#[derive(Clone, Copy)]
pub struct CollectiveCall {
    /// From the host.
    pub label: CallLabel,
    /// How many calls the plan made before this one. The device counts them, so that replays count.
    pub number: u32,
    /// The plan's stall record.
    pub record: Buffer<u64>,
}

impl CollectiveCall {
    /// A hash of the call and its number, for a header.
    #[inline(always)]
    pub fn signature(&self) -> u64 {
        self.label.signature.wrapping_add(self.number.into())
    }

    /// A hash of the call and its number, for a packet's flag.
    #[inline(always)]
    pub fn flag(&self) -> u32 {
        call_flag(self.label.signature, self.number)
    }

    /// The index and the value of the word that this call leaves in its plan's history as it begins.
    #[inline(always)]
    pub fn history_entry(&self) -> (usize, u64) {
        let calls_begun = u64::from(self.number.wrapping_add(1));
        (self.number as usize % HISTORY_WORDS, calls_begun << 32 | u64::from(self.flag()))
    }

    /// Runs `wait`, which is the calling thread's wait for `peer`. If `shows_stall` is set and the wait
    /// stalls, the host sees that until the wait ends. One thread for each peer should set it.
    #[inline(always)]
    pub fn wait<T>(
        &self,
        gin: Gin,
        (peer, needs): (usize, Needs),
        shows_stall: bool,
        wait: impl Fn(Gin) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let awaited = record::awaited(peer, needs);
        let mut is_brief = shows_stall;
        // The loop runs at most twice. It gives the kernel a single copy of the wait's code.
        loop {
            let brief = Gin { wait_ns: self.label.stall_ns.into(), ..gin };
            let outcome = wait(if is_brief { brief } else { gin });
            if is_brief && outcome.as_ref().is_err_and(|it| it.kind() == FaultKind::Timeout) {
                is_brief = false;
                self.show_stall(awaited)?;
                continue;
            }
            if shows_stall && !is_brief {
                store(self.record, opaque(awaited as u64) as usize, 0)?;
            }
            return outcome;
        }
    }

    /// As [`wait`](Self::wait), after a first try that has none of its code. That takes about 0.5 µs
    /// off a wait for a signal, in a kernel that has the registers for a second copy of `wait`.
    #[inline(always)]
    pub fn wait_after_trying<T>(
        &self,
        gin: Gin,
        awaited: (usize, Needs),
        shows_stall: bool,
        wait: impl Fn(Gin) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        match wait(gin.with_timeout(Duration::from_millis(1))) {
            Err(fault) if fault.kind() == FaultKind::Timeout => {
                rarely_reached();
                self.wait(gin, awaited, shows_stall, wait)
            }
            outcome => outcome,
        }
    }

    /// Writes the call to the stall record, and marks word `awaited` as being waited for.
    #[inline(always)]
    fn show_stall(&self, awaited: usize) -> Result<(), Fault> {
        // `opaque` keeps these values from being computed before the wait, and held in registers.
        let launch = launch_id(opaque(self.number.into()) as u32, self.label.part);
        store(self.record, record::CHECKSUM, launch ^ self.label.signature)?;
        store(self.record, record::LAUNCH, launch)?;
        store(self.record, opaque(awaited as u64) as usize, launch)
    }
}

/// On a GPU, repeats `load` for up to about 15 µs until `is_done` holds of its result, in the tightest loop
/// possible. If that gives nothing, the caller must go on to a proper wait.
#[inline(always)]
pub fn polls_briefly<T: Copy>(
    gin: Gin,
    load: impl Fn() -> T,
    is_done: impl Fn(T) -> bool,
) -> Option<T> {
    const POLLS: u32 = 64;
    // This loop does not serve the inbox.
    if cfg!(target_arch = "nvptx64") && gin.view.uses_inbox == 0 {
        let mut polls = 0;
        loop {
            keep_rolled();
            let seen = load();
            polls += 1;
            if is_done(seen) | (polls == POLLS) {
                if is_done(seen) {
                    return Some(seen);
                }
                break;
            }
        }
        rarely_reached();
    }
    None
}

/// Has the compiler lay the caller's branch out of the usual path, whose instructions a short kernel
/// fetches one cache miss at a time. The call itself is optimised away.
#[cold]
#[inline(never)]
pub fn rarely_reached() {}

#[inline(always)]
fn store(record: Buffer<u64>, word: usize, value: u64) -> Result<(), Fault> {
    record.atomic(word, Scope::System)?.store(value, Ordering::Relaxed);
    Ok(())
}

impl Gin {
    /// The block waits until `done`, a count that the launch's other blocks raise, reaches `count`.
    /// Unlike [`grid_sync`](Self::grid_sync), it needs only the blocks that it waits for to be running.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn wait_for_blocks(self, done: impl Fn() -> u64, count: u64) -> Result<(), Fault> {
        let site = Call::GridSync.here();
        let block = self.block();
        let poll = || match done() {
            seen if seen >= count => Ok(()),
            seen => Err([seen, count, 0]),
        };
        self.by_leader(
            block,
            site,
            no_arguments,
            #[inline(always)]
            || self.poll_until(site, None, poll, |_| None),
        )
    }

    /// The calling thread waits until `have_come` says that stores of a direct `peer` have arrived.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn wait_for_stores(self, peer: usize, have_come: impl Fn() -> bool) -> Result<(), Fault> {
        let site = Call::WaitPacket.here();
        self.check_rank(site, peer)?;
        let poll = || have_come().then_some(()).ok_or([0, 1, 0]);
        self.poll_until(site, Some(peer), poll, |check| self.sender_failure(site, check, peer))
    }

    /// The calling thread repeats `load` until `is_done` holds of its result, which it returns. After `timeout` it
    /// returns nothing, which is no error.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn poll_at_most<T: Copy>(
        self,
        timeout: Duration,
        load: impl Fn() -> T,
        is_done: impl Fn(T) -> bool,
    ) -> Result<Option<T>, Fault> {
        if let Some(seen) = polls_briefly(self, &load, &is_done) {
            return Ok(Some(seen));
        }
        let poll = || Some(load()).filter(|&seen| is_done(seen)).ok_or([0, 1, 0]);
        match self.with_timeout(timeout).poll_until(Call::GridSync.here(), None, poll, |_| None) {
            Err(fault) if fault.kind() == FaultKind::Timeout => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

impl<T: Pod> Buffer<T> {
    /// Reads a 16-byte element as two relaxed atomic words at system scope. On a GPU that is one instruction.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn load_atomic_pair(self, index: usize) -> Result<T, Fault> {
        let words = self.pair(index)?;
        #[cfg(target_arch = "nvptx64")]
        // SAFETY: an element of the buffer, which is aligned to 16.
        let pair = unsafe { arch::load_generic_pair(words.as_ptr()) };
        #[cfg(not(target_arch = "nvptx64"))]
        let pair = [
            words.atomic(0, Scope::System)?.load(Ordering::Relaxed),
            words.atomic(1, Scope::System)?.load(Ordering::Relaxed),
        ];
        Ok(bytemuck::cast(pair))
    }

    /// Writes a 16-byte element as two relaxed atomic words at system scope.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn store_atomic_pair(self, index: usize, value: T) -> Result<(), Fault> {
        let words = self.pair(index)?;
        let pair: [u64; 2] = bytemuck::cast(value);
        #[cfg(target_arch = "nvptx64")]
        // SAFETY: an element of the buffer, which is aligned to 16.
        unsafe {
            arch::store_generic_pair(words.as_ptr(), pair)
        };
        #[cfg(not(target_arch = "nvptx64"))]
        for (half, word) in pair.into_iter().enumerate() {
            words.atomic(half, Scope::System)?.store(word, Ordering::Relaxed);
        }
        Ok(())
    }

    #[inline(always)]
    #[track_caller]
    fn pair(self, index: usize) -> Result<Buffer<u64>, Fault> {
        const { assert!(size_of::<T>() == 16 && align_of::<T>() == 16) };
        let element = self.part(Call::Access.here(), index, 1)?;
        // SAFETY: the same 16 bytes.
        Ok(unsafe { Buffer::from_raw_parts(element.as_ptr().cast(), 2) })
    }
}

impl Warp {
    /// Gives every lane the `buffer` and the `value` of each of the `N` lanes from `first_lane` on, modulo 32. So
    /// each lane can look up one of several buffers that all lanes use.
    ///
    /// It fails unless all 32 lanes call it, with buffers of one length below 2^32.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn gather_buffers<T: Pod, V: Pod, const N: usize>(
        self,
        buffer: Buffer<T>,
        value: V,
        first_lane: usize,
    ) -> Result<(LaneBuffers<T, N>, [V; N]), Fault> {
        let site = Call::Sync.here();
        if !self.enter(site, no_arguments)?.is_complete || self.size() != WARP as usize {
            return Err(site.fault(FaultKind::Cancelled, [0; 3]));
        }
        let len = arch::shuffle_value(u32::MAX, buffer.len() as u32, 0);
        if self.vote(buffer.len() != len as usize) != 0 {
            return Err(site.fault(FaultKind::OutOfBounds, [0, len.into(), buffer.len() as u64]));
        }
        let mut starts = [buffer.as_ptr(); N];
        let mut values = [value; N];
        for index in 0..N {
            let lane = (first_lane + index) as u32 % WARP;
            starts[index] = arch::shuffle_value(u32::MAX, buffer.as_ptr() as u64, lane) as *mut T;
            values[index] = arch::shuffle_value(u32::MAX, value, lane);
        }
        Ok((LaneBuffers { starts, len }, values))
    }
}

/// Buffers of one length that a warp's lanes have looked up. See [`Warp::gather_buffers`].
#[derive(Clone, Copy)]
pub struct LaneBuffers<T, const N: usize> {
    starts: [*mut T; N],
    len: u32,
}

impl<T: Pod, const N: usize> LaneBuffers<T, N> {
    /// The buffer of lane number `index` among them.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Buffer<T> {
        // SAFETY: that lane made the call too, with a buffer of this start and length. All of a warp's lanes may
        // use the same memory.
        unsafe { Buffer::from_raw_parts(self.starts[index], self.len as usize) }
    }
}

/// A kernel's parameter that holds up to `N` buffers. Those after the last are empty.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct BufferList<const N: usize>(pub [Buffer<u8>; N]);
