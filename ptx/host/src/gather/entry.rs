//! The kernel itself.

use super::{Batch, LINGER_NS, Mailbox, Order, Piece, THREADS};
use gin_device::arch::{self, Scope, atomic64};
use gin_device::crew::Crew;

#[unsafe(no_mangle)]
extern "ptx-kernel" fn gin_gather(batch: Batch) {
    let at = arch::position();
    let crew = Crew { member: at.thread[0], size: THREADS };
    let offset = core::mem::offset_of!(Batch, pieces) + at.block[0] as usize * size_of::<Piece>();
    let (to, from, len);
    // SAFETY: there are no more blocks than pieces. Indexed in Rust, the whole parameter would first
    // be copied to every thread's stack.
    unsafe {
        core::arch::asm!(
            "{{ .reg .u64 at; mov.u64 at, gin_gather_param_0; add.u64 at, at, {};",
            "ld.param.u64 {}, [at]; ld.param.u64 {}, [at+8]; ld.param.u64 {}, [at+16]; }}",
            in(reg64) offset, out(reg64) to, out(reg64) from, out(reg64) len,
            options(nostack),
        );
    }
    let mailbox = batch.mailbox as *mut Mailbox;
    // SAFETY: the proxy has checked the ranges of each piece and order, and keeps them until its mark.
    // The copier keeps the mailbox until its stream is done, and only a batch with one offers or lingers.
    unsafe {
        let is_done = || atomic64::load(&raw mut (*mailbox).progress, Scope::System) >= batch.mark;
        if !batch.was_offered || arch::block_count(crew.member == 0 && is_done()) == 0 {
            carry_out(crew, [to, from, len, batch.mark], mailbox);
        }
        if batch.lingers
            && let Some(order) = await_order(crew, mailbox, batch.turn)
        {
            carry_out(crew, order, mailbox);
        }
    }
}

/// # Safety
/// The order's ranges are live, and so is the mailbox unless it is null.
#[inline(always)]
unsafe fn carry_out(crew: Crew, [to, from, len, mark]: Order, mailbox: *mut Mailbox) {
    // SAFETY: the caller's contract.
    unsafe { crew.copy(to, from, len as usize) };
    if !mailbox.is_null() {
        arch::block_count(true);
        if crew.member == 0 {
            arch::fence_release(Scope::System); // Partner: the load in `Copier::reached`.
            // SAFETY: the caller's contract.
            unsafe { atomic64::store(&raw mut (*mailbox).progress, mark, Scope::System) };
        }
    }
}

/// Eight lanes read the order with one load, and hand it to the block.
///
/// # Safety
/// The mailbox is live, and the launch has `SHARED_BYTES`.
#[inline(always)]
unsafe fn await_order(crew: Crew, mailbox: *mut Mailbox, turn: u32) -> Option<Order> {
    const READERS: u32 = 0xff;
    let (shared, lane, started) = (arch::shared_memory().0, crew.member as usize, arch::now_ns());
    let mut is_ours = false;
    while lane < 8 && !is_ours {
        // SAFETY: the caller's contract.
        let word = unsafe { atomic64::load(&raw mut (*mailbox).order[lane], Scope::System) };
        let ahead = ((word >> 32) as u32).wrapping_sub(turn) as i32;
        is_ours = arch::ballot(READERS, ahead != 0) == 0;
        if is_ours {
            arch::fence_acquire(Scope::System); // Partner: the stores in `StreamCopier::order`.
            // SAFETY: the caller's contract.
            unsafe { arch::store(shared.cast::<u32>().add(lane), word as u32, 4) };
        } else if arch::ballot(
            READERS,
            ahead > 0 || arch::now_ns().wrapping_sub(started) > LINGER_NS,
        ) != 0
        {
            break;
        }
    }
    // SAFETY: the caller's contract, and the barrier follows the stores.
    let order =
        (arch::block_count(is_ours) != 0).then(|| unsafe { arch::load(shared.cast::<Order>(), 8) });
    order.filter(|&[_, _, len, _]| len != 0)
}
