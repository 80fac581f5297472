//! How long waits show themselves to the host while they last.
//!
//! Time is cut into beats. In each, the first few long waits write a record, so nothing has to be
//! cleared when a wait ends, and thousands of waiting warps cost PCIe next to nothing.

use crate::arch::{self, Scope, Update, Word, atomic64};
use crate::fault::{Call, FAULT_WORDS, Fault};
use bytemuck::{Pod, Zeroable};

pub const WAIT_RECORDS: usize = 64;
/// A beat is 2 to this power nanoseconds, about 67 ms.
pub const BEAT_SHIFT: u32 = 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct WaitRecord {
    /// The fault that its timeout would be.
    pub fault: [u64; FAULT_WORDS],
    /// The block in the high half, and the thread in the low.
    pub place: u64,
    /// The address of the launch's `FaultRecord`.
    pub launch: u64,
    pub waited_ns: u64,
    pub beat: u64,
}

// SAFETY: nothing but words.
unsafe impl Zeroable for WaitRecord {}
// SAFETY: nothing but words, which fill its size.
unsafe impl Pod for WaitRecord {}

impl WaitRecord {
    /// # Safety
    /// The pointers are those of the running launch's view.
    #[cold]
    #[inline(never)]
    #[allow(clippy::too_many_arguments)] // An array would be passed through the stack.
    pub(crate) unsafe fn publish(
        records: *mut Self,
        turn: *const Word,
        launch: u64,
        head: u64,
        a: u64,
        b: u64,
        c: u64,
        started: u64,
    ) {
        let now = arch::now_ns();
        let beat = now >> BEAT_SHIFT;
        let turn = turn.cast_mut().cast();
        // SAFETY: the caller's contract, and the index is checked.
        unsafe {
            // The beat in the high bits resets the count in the low.
            atomic64::update(turn, Update::Max, beat << BEAT_SHIFT, Scope::Device);
            let index =
                atomic64::update(turn, Update::Add, 1, Scope::Device) as usize % (1 << BEAT_SHIFT);
            if index < WAIT_RECORDS {
                let at = arch::position();
                let place = u64::from(at.block_in_grid()) << 32 | u64::from(at.thread_in_block());
                let record = Self {
                    fault: [head, a, b, c],
                    place,
                    launch,
                    waited_ns: now.saturating_sub(started),
                    beat,
                };
                arch::store(records.add(index), record, 16);
            }
        }
    }

    /// Formatted with `{:#}`, it says what is being waited for.
    pub fn fault(&self) -> Fault {
        Call::Kernel.here().receive(self.fault)
    }
}
