//! The GPU's side of its inbox, through which proxies move data to and from GPU memory.
//!
//! A proxy must not call the driver, since such a call can block behind a kernel that is waiting
//! for that proxy. So it posts its copies to the inbox, and two kinds of device code execute them:
//!
//! - The *service kernel*, which a helper thread launches. It is quick, but may not get to run.
//! - Every waiting thread of any kernel. It takes short entries, and long ones that the service
//!   kernel does not come for. So a kernel that holds up the driver never waits for the driver.
//!
//! Entries are claimed in order and finish in any order. A thread that has claimed one never waits.

use crate::abi::{
    INBOX_SLOTS, InboxCursor, InboxEntry, InboxRing, InboxView, SHORT_COPY, entry_kind,
};
use crate::arch::{self, Scope};
use crate::copy::{CopyGroup, store_value};

/// How long waiting threads leave a long copy to the service kernel.
const SERVICE_GRACE_NS: u64 = 200_000;

/// A GPU thread's access to the inbox.
#[derive(Clone, Copy)]
pub struct InboxServer<'a> {
    ring: &'a InboxRing,
    cursor: &'a InboxCursor,
}

impl InboxServer<'_> {
    /// # Safety
    /// The view is not `NONE`, and its inbox outlives this value.
    #[inline(always)]
    pub unsafe fn new(view: InboxView) -> Self {
        // SAFETY: the caller's contract.
        unsafe { Self { ring: &*view.ring, cursor: &*view.cursor } }
    }

    /// The first ticket that nobody had claimed a moment ago.
    #[inline(always)]
    pub fn head(self) -> u64 {
        self.cursor.head.load(Scope::Device) >> 1
    }

    /// Whether another thread has the ring locked. Asking first saves the atomic of a `try_lock`
    /// that would fail.
    #[inline(always)]
    pub fn is_locked(self) -> bool {
        self.cursor.head.load(Scope::Device) & 1 != 0
    }

    /// Locks the ring for reading and returns its head, unless it is locked. A GPU's loads of one
    /// line of host memory are serialised, so several readers would only slow each other.
    ///
    /// The lock guards nothing but the word that holds it, and so needs no fence.
    #[inline(always)]
    pub fn try_lock(self) -> Option<u64> {
        let before = self.cursor.head.fetch_or(1, Scope::Device);
        (before & 1 == 0).then_some(before >> 1)
    }

    /// Unlocks the ring. The caller has claimed the tickets from the old head up to `head`.
    #[inline(always)]
    pub fn unlock(self, head: u64) {
        self.cursor.head.store(head << 1, Scope::Device);
    }

    /// The words of `ticket`'s entry, if a proxy has posted it.
    #[inline(always)]
    pub fn read(self, ticket: u64) -> Option<[u64; 2]> {
        let words = self.ring.entries[(ticket % INBOX_SLOTS) as usize].load();
        if !InboxEntry::is_posted(words, ticket) {
            return None;
        }
        arch::fence_acquire(Scope::System); // Partner: the proxy's releasing store of the entry.
        Some(words)
    }

    /// Tells the proxy that all of `ticket`'s entry has been executed.
    #[inline(always)]
    pub fn finish(self, ticket: u64) {
        arch::fence_release(Scope::System); // Partner: the acquiring load in `Inbox::is_done`.
        self.ring.done[(ticket % INBOX_SLOTS) as usize].store(ticket + 1, Scope::System);
    }

    /// Called by one thread of each block of the service kernel, with 1 as it starts and -1 as it ends.
    #[inline(always)]
    pub fn count_service_blocks(self, change: i64) {
        self.cursor.service_blocks.fetch_add(change as u64, Scope::Device);
        self.cursor.passed_over_ns.store(0, Scope::Device);
    }

    /// Claims the next entry, if there is one and `accepts` it. Returns its ticket and its words.
    #[inline(always)]
    pub fn claim(self, accepts: impl FnOnce(InboxEntry) -> bool) -> Option<(u64, [u64; 2])> {
        let ticket = self.try_lock()?;
        let words = self.read(ticket).filter(|&words| accepts(InboxEntry::decode(words)));
        self.unlock(ticket + u64::from(words.is_some()));
        Some((ticket, words?))
    }

    /// Whether a long copy has been waiting for the service kernel for too long.
    #[inline(always)]
    fn service_is_stuck(self) -> bool {
        let now = arch::now_ns();
        let since = self.cursor.passed_over_ns.load(Scope::Device);
        if since == 0 {
            self.cursor.passed_over_ns.store(now, Scope::Device);
            return false;
        }
        now.wrapping_sub(since) > SERVICE_GRACE_NS
    }
}

/// Executes the caller's share of an entry, which all members of `copy_group` execute together.
/// With `FEW_REGISTERS` it takes fewer registers and more time.
///
/// # Safety
/// The entry has been claimed for this group, and is not finished.
#[inline(always)]
pub unsafe fn execute_entry<const FEW_REGISTERS: bool>(entry: InboxEntry, copy_group: CopyGroup) {
    let InboxEntry { kind, len, to, operand } = entry;
    // SAFETY: the proxy has checked the entry's ranges, and keeps them until it is finished.
    unsafe {
        match kind {
            entry_kind::COPY if FEW_REGISTERS => copy_group.copy_in_few_registers(to, operand, len),
            // The entry may hold packets, which the CPU's quicker copy could store twice.
            #[cfg(not(target_arch = "nvptx64"))]
            entry_kind::COPY => copy_group.copy_share(to, operand, len as usize),
            #[cfg(target_arch = "nvptx64")]
            entry_kind::COPY => copy_group.copy(to, operand, len as usize),
            _ if copy_group.member != 0 => {}
            entry_kind::STORE => store_value(to, operand, len.into()),
            _ => {
                // The proxy has seen the data that this signal covers arrive.
                // Partner: the acquire fence that ends a wait for the word.
                arch::fence_release(Scope::System);
                arch::add_global(to as _, operand);
            }
        }
    }
}

/// Executes up to `entries` entries on the waiting lanes that call this together.
///
/// A kernel needs the registers of its wait and of this function at once, so this uses few.
///
/// # Safety
/// The pointers are those of a running launch's `InboxView`, and are not null.
#[cold]
#[inline(never)]
pub(crate) unsafe fn serve_while_waiting(
    ring: *const InboxRing,
    cursor: *const InboxCursor,
    entries: u32,
) {
    // SAFETY: the caller's contract.
    let server = unsafe { InboxServer::new(InboxView { ring, cursor }) };
    for _ in 0..entries {
        arch::keep_rolled();
        if !serve_next(server) {
            return;
        }
    }
    // A signal probably follows the entry. If the next poll just missed it, the wait would spend
    // another PCIe round trip in this function.
    arch::sleep_one_round_trip();
}

/// Executes the next entry on the lanes that call this together. Returns false if there is none for
/// them.
#[inline(always)]
fn serve_next(server: InboxServer) -> bool {
    let lanes = arch::active_lanes();
    let member = (lanes.mask & (arch::lane_bit() - 1)).count_ones();
    let mut claimed = None;
    // The two loads overlap.
    let is_taken = (server.cursor.service_blocks.load(Scope::Device) != 0) | server.is_locked();
    if member == 0 && !is_taken {
        claimed = server.claim(|entry| entry.len <= SHORT_COPY || server.service_is_stuck());
    }
    let (ticket, words) = claimed.unwrap_or_default();
    let words = lanes.of_first(words);
    if words[0] == 0 {
        return false;
    }
    let copy_group = CopyGroup { member, size: lanes.mask.count_ones() };
    // SAFETY: the first lane has claimed it.
    unsafe { execute_entry::<true>(InboxEntry::decode(words), copy_group) };
    lanes.sync();
    if member == 0 {
        server.finish(ticket);
    }
    true
}

/// Returns once all threads of the block have called it, or the launch has faulted. Meanwhile they
/// execute the long copies that the service kernel has not taken. One thread alone has too few
/// loads in flight for that, and with CUDA_DEVICE_MAX_CONNECTIONS=1 the service kernel never gets
/// to run.
///
/// # Safety
/// The pointers are those of the running launch's view.
#[cfg(target_arch = "nvptx64")]
#[inline(never)]
pub(crate) unsafe fn serve_until_block_arrives(
    ring: *const InboxRing,
    cursor: *const InboxCursor,
    state: *const crate::abi::LaunchState,
) {
    use crate::abi::SharedHeader;
    use crate::arch::{Update, atomic32};
    /// The pauses between looks at the inbox. Thousands of warps may be here, all reading the same
    /// words in L2.
    const PAUSES_PER_LOOK: u32 = 16;

    // SAFETY: the caller's contract, and `enter` has zeroed the header's count.
    unsafe {
        let server = InboxServer::new(InboxView { ring, cursor });
        let count = (&raw mut (*SharedHeader::of_block()).helping).cast::<u32>();
        if atomic32::update(count, Update::Add, 1, Scope::Block) + 1
            == arch::position().block_size()
        {
            return atomic32::store(count, 0, Scope::Block);
        }
        let mut pauses = 0;
        while atomic32::load(count, Scope::Block) != 0 {
            arch::keep_rolled();
            if pauses < PAUSES_PER_LOOK {
                arch::pause(true);
                pauses += 1;
            } else if (*state).faulted.load(Scope::Device) != 0 {
                return; // A thread that has faulted never comes.
            } else if server.cursor.passed_over_ns.load(Scope::Device) == 0 || !serve_next(server) {
                pauses = 0;
            }
        }
    }
}
