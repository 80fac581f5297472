//! Submitting a kernel: binding its arguments, checking its grid, and handing it to a backend's
//! queue.

use super::args::{Args, Binder};
use super::grid::Grid;
use super::running::{Launch, Work};
use super::slot::LaunchSlot;
use crate::memory::Storage;
use crate::runtime::Runtime;
use crate::runtime::slots::CapturedKernel;
use gin_base::backend::{Body, Entry, Queue, Request, Running, Shape};
use gin_base::error::{Error, Result, fail};
use gin_base::kernels::ForeignKernel;
use gin_device::{Fault, Gin, Kernel};
use std::sync::{Arc, Weak};

/// Runs one thread of a kernel on the CPU.
type Function<P> = fn(Gin, P) -> Result<(), Fault>;

/// A kernel that is about to be launched. `P` is the tuple of its parameters after the `Gin`.
pub(crate) struct Call<P> {
    entry: Entry,
    /// It is `None` for PTX that was built elsewhere, which cannot run on the CPU.
    function: Option<Function<P>>,
    max_threads: usize,
    pub binder: Binder,
}

/// The result of submitting a kernel.
pub(crate) enum Submitted {
    /// It has been queued.
    Running(Launch),
    /// It is in the graph that the stream is capturing.
    Captured {
        slot: usize,
        name: &'static str,
        arguments: Vec<Arc<Storage>>,
        /// What tracks the graph's replays, if the graph is the application's own.
        application_replays: Option<Weak<dyn Running>>,
    },
}

/// A kernel's parameters on their way to the thread that runs it on the CPU.
struct CpuParameters<P>(Gin, P);

// SAFETY: they are plain data and pointers to memory that any thread may use while the launch lives.
unsafe impl<P> Send for CpuParameters<P> {}
// SAFETY: they are only ever copied.
unsafe impl<P> Sync for CpuParameters<P> {}

impl<P: Copy> CpuParameters<P> {
    fn run(&self, function: Option<Function<P>>) {
        if let Some(function) = function {
            gin_device::enter(self.0, |gin| function(gin, self.1));
        }
    }
}

impl<P: Copy + 'static> Call<P> {
    pub fn new<K: Kernel<Params = P>>(runtime: &Runtime) -> Self {
        let entry = Entry {
            name: K::NAME,
            symbol: K::ENTRY,
            foreign: None,
            param_types: Some(K::PARAM_TYPES),
        };
        Self {
            entry,
            function: Some(K::call),
            max_threads: K::MAX_THREADS,
            binder: Binder::new(runtime),
        }
    }

    pub fn foreign(runtime: &Runtime, kernel: &ForeignKernel<P>) -> Self {
        let (module, symbol) = kernel.module_and_entry();
        let entry = Entry { name: symbol, symbol, foreign: Some(module), param_types: None };
        Self { entry, function: None, max_threads: usize::MAX, binder: Binder::new(runtime) }
    }

    /// Starts the kernel, or leaves it to a graph if `queue` `is_capturing`.
    pub fn submit(
        self,
        runtime: &Arc<Runtime>,
        queue: &dyn Queue,
        is_capturing: bool,
        grid: Grid,
        args: impl Args<P>,
    ) -> Result<Submitted> {
        runtime.monitor.check_alive()?;
        let name = self.entry.name;
        self.try_submit(runtime, queue, is_capturing, grid, args)
            .map_err(|error: Error| error.during(format_args!("launching `{name}`")))
            .inspect_err(|error| runtime.report_if_of_device(error))
    }

    fn try_submit<A: Args<P>>(
        self,
        runtime: &Arc<Runtime>,
        queue: &dyn Queue,
        is_capturing: bool,
        grid: Grid,
        args: A,
    ) -> Result<Submitted> {
        let Self { entry, function, max_threads, mut binder } = self;
        let shape = grid.check()?;
        let params = args.bind_all(&mut binder)?;
        if shape.block_size() > max_threads {
            fail!(
                LaunchRefused,
                "a block of {} threads is larger than its `max_threads` of {max_threads}",
                shape.block_size()
            );
        }
        check_residency(runtime, entry, shape)?;

        let slot = LaunchSlot::take(runtime, entry.name, binder.kept, is_capturing)?;
        let view = slot.view(shape.resident);
        // SAFETY: the slot keeps the runtime, and so all that the view points to, while the kernel can run.
        let gin = unsafe { Gin::new(view) };
        let body = || -> Body {
            let parameters = CpuParameters(gin, params);
            Arc::new(move || parameters.run(function))
        };
        A::with_addresses(&gin, &params, |addresses| {
            let request = Request { entry, shape, view, addresses, body: &body };
            // SAFETY: the addresses are those of the kernel's parameters, whose memory the slot keeps.
            unsafe {
                if is_capturing {
                    capture(runtime, queue, request, slot)
                } else {
                    launch(runtime, queue, request, slot)
                }
            }
        })
    }
}

/// # Safety
/// The request is valid for `Queue::launch` for as long as `slot` lives.
unsafe fn launch(
    runtime: &Arc<Runtime>,
    queue: &dyn Queue,
    request: Request,
    slot: LaunchSlot,
) -> Result<Submitted> {
    let mut launch = Launch::pending(runtime, Work::Kernel(slot));
    // SAFETY: the caller's contract, and the launch keeps the slot until the kernel has ended.
    launch.started(runtime.launch_tracker.track(|| unsafe { queue.launch(request) })?);
    Ok(Submitted::Running(launch))
}

/// # Safety
/// As for [`launch`].
unsafe fn capture(
    runtime: &Runtime,
    queue: &dyn Queue,
    request: Request,
    slot: LaunchSlot,
) -> Result<Submitted> {
    let index = slot.index;
    let name = slot.kernel;
    let arguments = slot.arguments.clone();
    // SAFETY: the caller's contract, and the graph keeps the slot.
    let replays = unsafe { queue.capture(request, Box::new(slot)) }?;
    let application_replays = replays.as_ref().map(Arc::downgrade);
    if let Some(replays) = replays {
        for storage in &arguments {
            storage.captured_in(&replays);
        }
        let _unseen = runtime.monitor.0.activity.expect_unseen_kernels();
        runtime.launches().captured.insert(index, CapturedKernel { name, replays, _unseen });
    }
    Ok(Submitted::Captured { slot: index, name, arguments, application_replays })
}

/// Refuses a grid whose blocks must run together but cannot. Each rank that shares a device gets an
/// equal part of it, so that all ranks decide alike.
fn check_residency(runtime: &Runtime, entry: Entry, shape: Shape) -> Result<()> {
    let blocks = shape.block_count();
    let threads = shape.block_size();
    let sharers = runtime.sharers;
    let room = runtime.device.resident_blocks(entry, shape)? / sharers;
    if shape.resident && blocks > room {
        let shared = if sharers > 1 {
            format!(" for each of the {sharers} ranks that share it")
        } else {
            String::new()
        };
        fail!(
            LaunchRefused,
            "{blocks} blocks of {threads} threads must run at the same time, but {} has room for {room}{shared}. \
             Use fewer, or `Grid::independent_blocks` if no block waits for another{}",
            runtime.device.name(),
            runtime.device.residency_hint(),
        );
    }
    Ok(())
}
