//! The service kernel's code. Each block's first warp claims a batch of entries, and all its warps
//! execute them.

use super::{THREADS, shares};
use gin_device::abi::{InboxCursor, InboxEntry, InboxView};
use gin_device::arch::{self, WARP};
use gin_device::copy::CopyGroup;
use gin_device::inbox::{InboxServer, execute_entry};

const ALL_LANES: u32 = u32::MAX;
/// A launch is slow to start, so the kernel stays for this long after the last entry.
const LINGER_NS: u64 = 100_000;
/// The kernel ends after this long even if there is more to do.
const LIFETIME_NS: u64 = 2_000_000;
/// So that the blocks share long transfers, a batch takes half of the bytes in sight, or up to this many.
const LEAST_BATCH_BYTES: u32 = 112 << 10;

/// A full warp of entries is cut into shares if it has more bytes than this. Half of them would keep one block
/// busy long after the others have finished.
const MOST_UNSHARED_BYTES: u32 = 1 << 20;

#[unsafe(no_mangle)]
extern "ptx-kernel" fn gin_serve_inbox(view: InboxView) {
    // SAFETY: the host keeps the inbox until this launch has ended.
    let server = unsafe { InboxServer::new(view) };
    // SAFETY: as above.
    let cursor = unsafe { &*view.cursor };
    let batch = arch::dynamic_shared_memory().0.cast::<[u64; 2]>();
    // In shared memory, the batch's first ticket takes no registers during the copies.
    let first_ticket = batch.wrapping_add(WARP as usize).cast::<u64>();
    let thread = arch::position().thread[0];
    let started = arch::now_ns();
    if thread == 0 {
        server.count_service_blocks(1);
    }
    loop {
        let mut has_entry = false;
        if thread < WARP
            && let Some((ticket, words)) = claim_batch(server, cursor, started)
        {
            has_entry = true;
            // SAFETY: the launch has a slot of shared memory for each lane.
            unsafe { arch::store(batch.add(thread as usize), words, 16) };
            if thread == 0 {
                // SAFETY: the launch has a word of shared memory after those.
                unsafe { arch::store(first_ticket, ticket, 8) };
            }
        }
        let count = arch::block_count(has_entry);
        if count == 0 {
            break;
        }
        // With few entries, several warps share each.
        let group_size = (THREADS >> count.next_power_of_two().trailing_zeros()).max(WARP);
        let copy_group = CopyGroup { member: thread % group_size, size: group_size };
        let mut index = thread / group_size;
        while index < count {
            // SAFETY: the first `count` lanes stored their entries before the barrier, and the block
            // has claimed those.
            unsafe {
                execute_entry::<false>(
                    InboxEntry::decode(arch::load(batch.add(index as usize), 16)),
                    copy_group,
                )
            };
            index += THREADS / group_size;
        }
        arch::block_count(true);
        if thread < count {
            // SAFETY: thread 0 stored it before the barriers, and stores the next only after the warp barrier below.
            server.finish(unsafe { arch::load(first_ticket, 8) } + u64::from(thread));
        }
        arch::warp_sync(ALL_LANES);
    }
    if thread == 0 {
        server.count_service_blocks(-1);
    }
}

/// Called by a whole warp. Waits for entries, and gives its first lanes a ticket and an entry each.
/// It gives no lane any when it is time for the kernel to end.
#[inline(always)]
fn claim_batch(server: InboxServer, cursor: &InboxCursor, started: u64) -> Option<(u64, [u64; 2])> {
    let lane = arch::lane();
    let mut idle_since = arch::now_ns();
    let is_over = |idle_since: u64| {
        let now = arch::now_ns();
        let is_over =
            now.wrapping_sub(idle_since) > LINGER_NS || now.wrapping_sub(started) > LIFETIME_NS;
        arch::ballot(ALL_LANES, is_over) != 0
    };

    let mut last_head = server.head();
    let head = loop {
        if let Some(share) = shares::take(cursor, last_head) {
            return share;
        }
        if is_over(idle_since) {
            return None;
        }
        let locked = if lane == 0 && !server.is_locked() { server.try_lock() } else { None };
        if arch::ballot(ALL_LANES, locked.is_some()) != 0 {
            break arch::shuffle_value(ALL_LANES, locked.unwrap_or(0), 0);
        }
        // While any block finds work, all stay.
        let head = server.head();
        if head != last_head {
            last_head = head;
            idle_since = arch::now_ns();
        }
    };

    let ticket = head + u64::from(lane);
    loop {
        let words = server.read(ticket);
        let bytes = sum_up_to_lane(words.map_or(0, |words| InboxEntry::decode(words).len));
        let all_bytes = arch::shuffle(ALL_LANES, bytes, WARP - 1);
        let posted = arch::ballot(ALL_LANES, words.is_some()).trailing_ones();
        let limit = (all_bytes / 2).max(LEAST_BATCH_BYTES);
        let fits = words.is_some() && (lane == 0 || bytes <= limit);
        let mut count = arch::ballot(ALL_LANES, fits).trailing_ones();
        let mut claimed = count;
        // With a longer queue of short entries, the other blocks are busy, and their claims overlap with
        // copying.
        if count < posted
            && (posted < WARP || all_bytes > MOST_UNSHARED_BYTES)
            && let Some(share_len) = shares::offer(cursor, head, posted, words.unwrap_or_default())
        {
            count = share_len;
            claimed = posted;
        }
        if count > 0 || is_over(idle_since) {
            if lane == 0 {
                server.unlock(head + u64::from(claimed));
            }
            return words.filter(|_| lane < count).map(|words| (ticket, words));
        }
    }
}

/// The sum of the `value`s of this lane and those below it.
#[inline(always)]
fn sum_up_to_lane(value: u32) -> u32 {
    let lane = arch::lane();
    let mut sum = value;
    for distance in [1, 2, 4, 8, 16] {
        let below = arch::shuffle(ALL_LANES, sum, lane.saturating_sub(distance));
        if lane >= distance {
            sum += below;
        }
    }
    sum
}
