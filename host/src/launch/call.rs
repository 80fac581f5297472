//! Submitting a kernel: binding its arguments, checking its grid, and handing it to a backend's
//! queue.

use super::args::{Args, Binder};
use super::grid::Grid;
use super::running::{Launch, Work};
use super::slot::LaunchSlot;
use crate::memory::Storage;
use crate::runtime::Runtime;
use crate::runtime::slots::CapturedKernel;
use gin_base::backend::{Entry, Queue, Request, Running, Shape};
use gin_base::error::{Error, Result, fail};
use gin_base::kernels::ForeignKernel;
use gin_device::{Fault, Gin, Kernel};
use std::sync::{Arc, Weak};

/// Runs one thread of a kernel on the CPU.
type Body<P> = fn(Gin, P) -> Result<(), Fault>;

/// A kernel that is about to be launched. `P` is the tuple of its parameters after the `Gin`.
pub(crate) struct Call<P> {
    entry: Entry,
    /// It is `None` for PTX that was built elsewhere, which cannot run on the CPU.
    body: Option<Body<P>>,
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
    fn run(&self, body: Body<P>) {
        gin_device::enter(self.0, |gin| body(gin, self.1));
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
            body: Some(K::call),
            max_threads: K::MAX_THREADS,
            binder: Binder::new(runtime),
        }
    }

    pub fn foreign(runtime: &Runtime, kernel: &ForeignKernel<P>) -> Self {
        let (module, symbol) = kernel.module_and_entry();
        let entry = Entry { name: symbol, symbol, foreign: Some(module), param_types: None };
        Self { entry, body: None, max_threads: usize::MAX, binder: Binder::new(runtime) }
    }

    /// Starts the kernel, or leaves it to the graph that `queue` is capturing.
    pub fn submit(
        self,
        runtime: &Arc<Runtime>,
        queue: &dyn Queue,
        grid: Grid,
        args: impl Args<P>,
    ) -> Result<Submitted> {
        runtime.monitor.check_alive()?;
        let name = self.entry.name;
        self.try_submit(runtime, queue, grid, args)
            .map_err(|error: Error| error.during(format_args!("launching `{name}`")))
            .inspect_err(|error| runtime.report_if_of_device(error))
    }

    fn try_submit<A: Args<P>>(
        self,
        runtime: &Arc<Runtime>,
        queue: &dyn Queue,
        grid: Grid,
        args: A,
    ) -> Result<Submitted> {
        let Self { entry, body, max_threads, mut binder } = self;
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

        let captured = queue.is_capturing()?;
        let slot = LaunchSlot::take(runtime, entry.name, binder.kept, captured)?;
        let view = slot.view(shape.resident);
        // SAFETY: the slot keeps the runtime, and so all that the view points to, while the kernel can run.
        let gin = unsafe { Gin::new(view) };
        let addresses = [vec![(&raw const gin).cast()], A::addresses(&params)].concat();
        let parameters = CpuParameters(gin, params);
        let body = Arc::new(move || {
            if let Some(body) = body {
                parameters.run(body);
            }
        });
        let request = Request { entry, shape, view, addresses: &addresses, body };
        if captured {
            let index = slot.index;
            let name = entry.name;
            let arguments = slot.arguments.clone();
            // SAFETY: the addresses are those of the kernel's parameters, whose memory the slot keeps.
            let replays = unsafe { queue.capture(request, Box::new(slot)) }?;
            let application_replays = replays.as_ref().map(Arc::downgrade);
            if let Some(replays) = replays {
                for storage in &arguments {
                    storage.used_by(&replays);
                }
                let _unseen = runtime.monitor.0.activity.expect_unseen_kernels();
                runtime
                    .launches()
                    .captured
                    .insert(index, CapturedKernel { name, replays, _unseen });
            }
            return Ok(Submitted::Captured { slot: index, name, arguments, application_replays });
        }
        let mut launch = Launch::pending(runtime, Work::Kernel(slot));
        // SAFETY: as above, and the launch keeps the slot until the kernel has ended.
        launch.started(runtime.launch_tracker.track(|| unsafe { queue.launch(request) })?);
        Ok(Submitted::Running(launch))
    }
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
