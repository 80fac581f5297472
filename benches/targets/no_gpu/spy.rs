//! Counts the doorbells and completions that gin-rt asks of libibverbs, and its heap allocations
//! meanwhile. It replaces two entries of gin-rt's table of libibverbs functions.

use gin_proxy::SetupError;
use gin_proxy::verbs::Library;
use gin_proxy::verbs::sys::{IBV_WR_RDMA_WRITE, ibv_cq, ibv_qp, ibv_send_wr, ibv_wc};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Mutex;

/// What gin-rt has asked of libibverbs.
#[derive(Default)]
pub struct Counts {
    pub doorbells: u64,
    pub completions: u64,
    pub writes: u64,
    /// How many allocations the posting thread had made by its first write, and by its last.
    allocated: Option<[u64; 2]>,
}

impl Counts {
    /// The allocations between the first write and the last. One thread must have posted both.
    pub fn allocations(&self) -> u64 {
        self.allocated.map_or(0, |[first, last]| last - first)
    }
}

static COUNTS: Mutex<Counts> =
    Mutex::new(Counts { doorbells: 0, completions: 0, writes: 0, allocated: None });

/// Returns the counts of all threads since the last call.
pub fn take() -> Counts {
    std::mem::take(&mut COUNTS.lock().unwrap())
}

thread_local!(static ALLOCATED: Cell<u64> = const { Cell::new(0) });

/// The system's allocator, with a count of each thread's allocations.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + 1);
        // SAFETY: the caller's arguments.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + 1);
        // SAFETY: the caller's arguments.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + 1);
        // SAFETY: the caller's arguments.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's arguments.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Starts counting, on the NICs that are opened from now on.
pub fn install() -> Result<(), SetupError> {
    let replace = |table: &mut Library| {
        table.post_send = Some(post_send);
        table.poll_cq = Some(poll_cq);
    };
    // SAFETY: both functions forward their arguments to the provider's.
    unsafe { Library::replace_entries(replace) }
}

unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a valid chain.
    let chain = unsafe { std::iter::successors(first.as_ref(), |request| request.next.as_ref()) };
    let writes = chain.filter(|it| it.opcode == IBV_WR_RDMA_WRITE).count() as u64;
    let mut counts = COUNTS.lock().unwrap();
    counts.doorbells += 1;
    counts.writes += writes;
    if writes > 0 {
        counts.allocated.get_or_insert([ALLOCATED.get(); 2])[1] = ALLOCATED.get();
    }
    drop(counts);
    // SAFETY: the caller's arguments, and a live queue pair keeps its device open.
    unsafe { ((*(*pair).context).ops.post_send)(pair, first, refused) }
}

unsafe extern "C" fn poll_cq(queue: *mut ibv_cq, most: c_int, room: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's arguments, and a live completion queue keeps its device open.
    let polled = unsafe { ((*(*queue).context).ops.poll_cq)(queue, most, room) };
    if polled > 0 {
        COUNTS.lock().unwrap().completions += polled as u64;
    }
    polled
}
