//! One launch of a kernel, as the CPU backend and the simulator both run it.

use crate::coroutine::ThreadCoroutine;
use crate::panics::{panic_message, record_panic_locations, take_panic_location};
use corosensei::CoroutineResult;
use corosensei::stack::Stack;
use gin_base::backend::{Body, Request, Shape};
use gin_device::abi::{FaultRecord, LaunchView};
use gin_device::arch::Position;
use gin_device::{Fault, FaultKind, Scope};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What fresh shared memory holds. A GPU gives no zeros, so a kernel must not come to rely on them.
pub const SHARED_MEMORY_FILL: u8 = 0xa5;

/// How many threads run at once in a launch whose blocks need not all be resident.
const INDEPENDENT_THREADS: usize = 1024;

/// A kernel with its grid and its arguments, ready to run.
#[derive(Clone)]
pub struct Kernel {
    /// Its name, for people.
    pub name: &'static str,
    /// Its grid.
    pub shape: Shape,
    /// Runs one of its threads.
    pub body: Body,
    view: LaunchView,
}

// SAFETY: the view points to memory that any thread may use while the launch lives.
unsafe impl Send for Kernel {}
// SAFETY: as above, and the view itself is only ever read.
unsafe impl Sync for Kernel {}

/// The x, y and z of the item with that linear index, in a box of those dimensions.
#[inline]
fn coordinates(index: usize, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let index = index as u32;
    [index % x, index / x % y, index / x / y]
}

impl Kernel {
    pub(crate) fn new(Request { entry, shape, view, body, .. }: Request) -> Self {
        record_panic_locations();
        Self { name: entry.name, shape, body: body(), view }
    }

    /// A kernel that uses no gin-rt call, and must not panic.
    #[cfg(test)]
    pub(crate) fn of_one_thread(body: impl Fn() + Send + Sync + 'static) -> Self {
        let shared_bytes = gin_device::arch::BLOCK_HEADER_BYTES;
        let shape = Shape {
            blocks: [1; 3],
            threads: [1; 3],
            shared_bytes,
            resident: false,
            may_start_early: false,
        };
        // SAFETY: a view has only integers and raw pointers.
        let view = unsafe { std::mem::zeroed() };
        Self { name: "test", shape, body: std::sync::Arc::new(body), view }
    }

    /// How many of its blocks run at the same time. Each further block starts when one has ended.
    pub fn blocks_at_once(&self) -> usize {
        let blocks = self.shape.block_count();
        if self.shape.resident {
            blocks
        } else {
            blocks.min(INDEPENDENT_THREADS / self.shape.block_size())
        }
    }

    /// CUDA's `threadIdx`, `blockIdx` and dimensions for a thread, from its block's linear index and its own.
    #[inline]
    pub fn position(&self, block: usize, thread: usize) -> Position {
        let Shape { blocks, threads, .. } = self.shape;
        Position {
            thread: coordinates(thread, threads),
            block_dims: threads,
            block: coordinates(block, blocks),
            grid_dims: blocks,
        }
    }

    /// Gives one of its threads a turn, and returns whether that thread has ended. A panic ends the thread,
    /// and becomes the launch's fault.
    ///
    /// # Safety
    /// The launch's memory is alive.
    pub unsafe fn resume<S: Stack>(&self, thread: &mut ThreadCoroutine<S>) -> bool {
        let panic = match catch_unwind(AssertUnwindSafe(|| thread.resume(()))) {
            Ok(outcome) => return outcome == CoroutineResult::Return(()),
            Err(panic) => panic,
        };
        let (file, line) = take_panic_location();
        let fault = Fault::of_kernel(FaultKind::Panic);
        let LaunchView { record, state, .. } = self.view;
        // SAFETY: the caller's contract.
        unsafe { FaultRecord::raise(record, state, fault, (&file, line), panic_message(&*panic)) };
        true
    }

    /// Records `fault` as if the thread at the scheduler's current position had returned it.
    ///
    /// # Safety
    /// The launch's memory is alive.
    pub unsafe fn raise(&self, fault: Fault) {
        // SAFETY: the caller's contract.
        unsafe { FaultRecord::raise_returned(self.view.record, self.view.state, fault) };
    }

    /// The launch's record of its first fault, if a thread has faulted.
    ///
    /// # Safety
    /// The launch's memory is alive, and none of its threads runs while the record is borrowed.
    #[inline]
    pub unsafe fn fault_record(&self) -> Option<&FaultRecord> {
        // SAFETY: the caller's contract.
        unsafe { ((*self.view.state).faulted.load(Scope::Device) != 0).then(|| &*self.view.record) }
    }
}
