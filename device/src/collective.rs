//! Support for the kernels of the shipped collectives: above all, how a stalled kernel tells its
//! host which call it is in.
//!
//! Members that make different calls never take each other's data, because a hash of the call is in
//! their flags and headers. So they wait for each other. A wait that lasts longer than
//! [`CallLabel::stall_ns`] writes its call to the plan's *stall record* in host memory. The hosts
//! compare those records and end the waits. A call that does not stall pays nothing for this.

use crate::arch::Scope;
use crate::call::Call;
use crate::fault::{Fault, FaultKind};
use crate::gin::Gin;
use crate::group::no_arguments;
use crate::memory::Buffer;
use bytemuck::{Pod, Zeroable};
use core::sync::atomic::Ordering;
use core::time::Duration;

pub use crate::arch::opaque;

/// The length of a call's description, in 8-byte words.
pub const TEXT_WORDS: usize = 12;

/// The words of a stall record. The host may read them half written, so they have a checksum.
pub mod record {
    /// The launch that stalled, as [`launch_id`](super::launch_id) gives it.
    pub const LAUNCH: usize = 0;
    /// The `LAUNCH` word XOR the label's signature.
    pub const CHECKSUM: usize = 1;
    /// The label's text.
    pub const TEXT: usize = 2;
    /// Two words for each world rank, one for each [`Needs`](super::Needs). While a thread waits
    /// for that rank, the word is a copy of `LAUNCH`.
    pub const AWAITED: usize = TEXT + super::TEXT_WORDS;
}

/// An id for one launch of a plan's call `number`. It is never zero.
#[inline(always)]
pub fn launch_id(number: u32, part: u16) -> u64 {
    u64::from(number) << 32 | u64::from(part) << 1 | 1
}

/// The host's description of a call, which is the same on members that make the same call.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CallLabel {
    /// The call in words, as UTF-8 that is padded with zeros.
    pub text: [u64; TEXT_WORDS],
    /// A hash of the text.
    pub signature: u64,
    /// How long a wait lasts before it counts as a stall.
    pub stall_ns: u32,
    /// Tells the launches of one call apart. It is zero in the first.
    pub part: u16,
    pub padding: u16,
}

/// Which of the plan's calls a peer must have begun before a wait for it can end.
#[derive(Clone, Copy)]
pub enum Needs {
    ThisCall = 0,
    PreviousCall = 1,
}

/// The call that a collective's kernel is making.
#[derive(Clone, Copy)]
pub struct CollectiveCall {
    pub label: CallLabel,
    /// How many calls the plan made before this one. The device counts them, so that replays count.
    pub number: u32,
    /// The plan's stall record.
    pub record: Buffer<u64>,
}

impl CollectiveCall {
    /// A hash of the call and its number.
    #[inline(always)]
    pub fn signature(&self) -> u64 {
        self.label.signature.wrapping_add(self.number.into())
    }

    /// The signature, as a packet's flag.
    #[inline(always)]
    pub fn flag(&self) -> u32 {
        (self.signature() as u32).max(1)
    }

    /// Runs `wait`, the calling thread's wait for `peer`. If `shows_stall` is set and the wait
    /// stalls, the host is told until it ends. A few threads for each peer are enough for that.
    #[inline(always)]
    pub fn wait<T>(
        &self,
        gin: Gin,
        (peer, needs): (usize, Needs),
        shows_stall: bool,
        wait: impl Fn(Gin) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let awaited = record::AWAITED + 2 * peer + needs as usize;
        let mut is_brief = shows_stall;
        // A loop, so that a kernel has one copy of the wait's code.
        loop {
            let brief = Duration::from_nanos(self.label.stall_ns.into());
            let outcome = wait(if is_brief { gin.with_timeout(brief) } else { gin });
            if is_brief && outcome.as_ref().is_err_and(|it| it.kind() == FaultKind::Timeout) {
                is_brief = false;
                self.show_stall(awaited)?;
                continue;
            }
            if shows_stall && !is_brief {
                store(self.record, awaited, 0)?;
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
                self.wait(gin, awaited, shows_stall, wait)
            }
            outcome => outcome,
        }
    }

    /// Writes the call to the stall record, and marks word `awaited` as being waited for.
    #[inline(always)]
    fn show_stall(&self, awaited: usize) -> Result<(), Fault> {
        let launch = launch_id(self.number, self.label.part);
        // One check of the length serves all these stores.
        let head = self.record.slice(..record::AWAITED)?;
        // A computed index would move the label from the kernel's parameters to the stack.
        macro_rules! store_text {
            ($($word:literal)+) => { $(store(head, record::TEXT + $word, self.label.text[$word])?;)+ };
        }
        const { assert!(TEXT_WORDS == 12) };
        store_text!(0 1 2 3 4 5 6 7 8 9 10 11);
        store(head, record::CHECKSUM, launch ^ self.label.signature)?;
        store(head, record::LAUNCH, launch)?;
        store(self.record, awaited, launch)
    }
}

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
}
