//! A stand-in for an application that launches kernels itself, with a device handle.
//!
//! On a GPU it makes its own CUDA calls through `cust`, and gin-rt sees none of its launches.

mod on_cpu;
#[cfg(feature = "cust")]
mod on_gpu;

use crate::rank::Rank;
use gin_rt::device::{Gin, Kernel};
use gin_rt::{Args, DeviceHandle, Result};
use std::ffi::c_void;
use std::sync::Arc;

/// The application has this many streams.
const STREAMS: usize = 2;

/// One kernel with all its arguments, which can be launched any number of times.
pub struct KernelCall {
    entry: &'static str,
    blocks: u32,
    threads: [u32; 3],
    is_cooperative: bool,
    arguments: Arc<dyn Arguments>,
}

/// A kernel's `Gin` and its other arguments.
trait Arguments: Send + Sync {
    /// The address of each, as the driver takes them.
    #[cfg_attr(not(feature = "cust"), allow(dead_code))]
    fn addresses(&self) -> Vec<*mut c_void>;
    /// Runs one thread of the kernel on the CPU.
    fn run_thread(&self);
}

/// The `Arguments` of a kernel whose parameters after the `Gin` are the tuple `P`.
struct TypedArguments<P> {
    gin: Gin,
    params: P,
    addresses: fn(&Gin, &P) -> Vec<*const c_void>,
    body: fn(Gin, P),
}

// SAFETY: they are plain data, and pointers to memory that any thread may use.
unsafe impl<P> Send for TypedArguments<P> {}
// SAFETY: they are only ever copied.
unsafe impl<P> Sync for TypedArguments<P> {}

impl<P: Copy> Arguments for TypedArguments<P> {
    fn addresses(&self) -> Vec<*mut c_void> {
        let addresses = (self.addresses)(&self.gin, &self.params);
        addresses.into_iter().map(<*const c_void>::cast_mut).collect()
    }

    fn run_thread(&self) {
        (self.body)(self.gin, self.params);
    }
}

impl KernelCall {
    /// Kernel `K` on one thread.
    pub fn new<K: Kernel>(handle: &DeviceHandle, args: impl Args<K::Params>) -> Result<Self> {
        // SAFETY: only the kernel gets it.
        Self::with_gin::<K, _>(handle, unsafe { handle.gin() }, args)
    }

    /// Kernel `K` with a grid barrier. Cases launch it on one stream, with a few blocks.
    pub fn cooperative<K: Kernel>(
        handle: &DeviceHandle,
        args: impl Args<K::Params>,
    ) -> Result<Self> {
        // SAFETY: only the kernel gets it, and its launches are cooperative and never overlap.
        let call = Self::with_gin::<K, _>(handle, unsafe { handle.cooperative_gin() }, args)?;
        Ok(Self { is_cooperative: true, ..call })
    }

    fn with_gin<K: Kernel, A: Args<K::Params>>(
        handle: &DeviceHandle,
        gin: Gin,
        args: A,
    ) -> Result<Self> {
        // SAFETY: only the kernel gets them, together with the handle's `Gin`.
        let params = unsafe { handle.bind_all::<K>(args) }?;
        let body = |gin, params| gin_rt::device::enter(gin, |gin| K::call(gin, params));
        let addresses =
            |gin: &Gin, params: &K::Params| A::with_addresses(gin, params, <[_]>::to_vec);
        let arguments = Arc::new(TypedArguments { gin, params, addresses, body });
        Ok(Self { entry: K::ENTRY, blocks: 1, threads: [1; 3], is_cooperative: false, arguments })
    }

    /// The `extern_shift` of `tests/plain-kernel` on one block, which runs only on a GPU.
    pub fn extern_shift(
        handle: &DeviceHandle,
        [send, recv]: [&gin_rt::Window<u8>; 2],
        awaited: usize,
        statuses: &gin_rt::Buffer<u32>,
    ) -> Result<Self> {
        use gin_rt::device::{Buffer, Window};
        type Params = (Window<u8>, Window<u8>, usize, *mut u32);
        // SAFETY: only the kernel gets these, and it starts with `begin`.
        let (gin, params) = unsafe {
            let statuses: Buffer<u32> = handle.bind(statuses)?;
            (handle.gin(), (handle.bind(send)?, handle.bind(recv)?, awaited, statuses.as_ptr()))
        };
        let addresses = |gin: &Gin, (a, b, c, d): &Params| {
            use std::ptr::from_ref;
            vec![
                from_ref(gin).cast(),
                from_ref(a).cast(),
                from_ref(b).cast(),
                from_ref(c).cast(),
                from_ref(d).cast(),
            ]
        };
        let body = |_, _| panic!("`extern_shift` runs only on a GPU");
        let arguments = Arc::new(TypedArguments { gin, params, addresses, body });
        let threads = [96, 1, 1];
        Ok(Self { entry: "extern_shift", blocks: 1, threads, is_cooperative: false, arguments })
    }

    /// The same call on another grid.
    pub fn on(self, blocks: u32, threads: [u32; 3]) -> Self {
        Self { blocks, threads, ..self }
    }
}

/// The application's streams, and its one graph.
pub trait Application {
    /// Queues a kernel, with no dynamic shared memory.
    fn launch(&self, stream: usize, call: &KernelCall);
    /// Makes the graph, of these kernels one after another.
    fn capture(&mut self, calls: &[&KernelCall]);
    /// Queues the graph.
    fn replay(&self, stream: usize);
    /// Waits for all the streams. On the CPU they are gin-rt's, and may report lost operations too.
    fn synchronize(&self) -> Result<()>;

    /// Waits for all the streams, and returns the handle's error.
    fn finish(&self, handle: &DeviceHandle) -> Result<()> {
        let synchronized = self.synchronize();
        handle.check().and(synchronized)
    }
}

/// Collective. No rank returns before all are ready, since loading a module waits for running kernels.
pub fn start(rank: &Rank) -> Result<Box<dyn Application>> {
    let application: Box<dyn Application> = match rank.placement().backend {
        #[cfg(feature = "cust")]
        gin_rt::Backend::Cuda => Box::new(on_gpu::CudaApplication::new(rank)),
        _ => Box::new(on_cpu::CpuApplication::new(rank)?),
    };
    rank.host_barrier()?;
    Ok(application)
}
