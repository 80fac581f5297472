//! The conformance suite: what every backend and transport must do, written once.
//!
//! Cases work on any number of ranks from two up, and check with assertions on every rank.

mod application;
mod cases;
mod rank;
mod script;
pub mod stand_in;
pub mod tampered;

pub use cases::{CASES, is_simulated_unchecked};
pub use rank::Rank;

use gin_rt::device::Window;
use gin_rt::{Backend, Communicator, Config, ForeignKernel, Kernels, Memory, Result, Transport};

/// The PTX of the suite's kernels.
pub static KERNELS: Kernels = gin_rt::include_kernels!("gin-test-kernels");
/// The PTX of the kernels that the suite launches with a device handle.
pub static HANDLE_KERNELS: Kernels = gin_rt::include_kernels!("gin-handle-kernels");
/// The PTX of a kernel without `#[kernel]`, as plain text.
pub static PLAIN_KERNEL: Kernels = Kernels::from_ptx(
    "plain",
    include_str!(concat!(env!("OUT_DIR"), "/gin-plain-kernel.sm_70.ptx")),
);

type ShiftParams = (Window<u8>, Window<u8>, usize);

/// The kernel in [`PLAIN_KERNEL`]. It is an error if its parameters' sizes are not the expected ones.
pub fn plain_shift() -> Result<ForeignKernel<ShiftParams>> {
    // SAFETY: those are the parameters in `tests/plain-kernel`, whose body runs through `enter`.
    unsafe { ForeignKernel::new(&PLAIN_KERNEL, "plain_shift") }
}

/// One test of the suite, and the settings under which it runs.
pub struct Case {
    /// The behaviour that it checks.
    pub name: &'static str,
    /// Adjusts the run's settings for this case.
    pub configure: fn(Config) -> Config,
    /// What it needs of the run.
    pub needs: Needs,
    /// The file of `cases/` that has it.
    pub module: &'static str,
    /// Runs on every rank.
    pub check: fn(&Rank) -> Result<()>,
}

/// What a case needs beyond what every run has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    /// Nothing.
    Nothing,
    /// Two ranks with 4 GiB of memory each.
    LargeMemory,
    /// A path through the proxy.
    Proxy,
    /// Two kernels of one rank that run at the same time.
    Overlap,
    /// As `Overlap`, in a process that runs nothing but the suite, on a real backend.
    Process,
    /// The CPU backend.
    Cpu,
    /// A real GPU.
    Gpu,
    /// A real GPU, and a process for each rank.
    GpuProcess,
}

impl Case {
    /// Whether it launches its kernels itself, and needs none of the suite's others.
    pub fn uses_device_handle(&self) -> bool {
        self.module == "device_handle"
    }

    /// Collective. Runs the case on this rank, with windows in `memory`. If the case does not apply to
    /// this run, it returns the reason instead. `large` allows the case that needs 8 GiB.
    pub fn run(
        &self,
        comm: &Communicator,
        memory: Memory,
        large: bool,
    ) -> Result<Option<&'static str>> {
        let placement = comm.placement();
        if self.uses_device_handle()
            && placement.backend == Backend::Cuda
            && !cfg!(feature = "cust")
        {
            return Ok(Some("it needs a build with --features cust"));
        }
        match self.needs {
            Needs::LargeMemory if !large => return Ok(Some("--no-large was given")),
            Needs::LargeMemory
                if placement.paths.contains(&Transport::Verbs) || comm.world_size() != 2 =>
            {
                return Ok(Some("it runs on two ranks, and not over verbs"));
            }
            Needs::Proxy if placement.paths.contains(&Transport::Direct) => {
                return Ok(Some("it is about the proxy"));
            }
            Needs::Cpu if placement.backend == Backend::Cuda => {
                return Ok(Some("it would hang a GPU"));
            }
            Needs::Gpu | Needs::GpuProcess if placement.backend != Backend::Cuda => {
                return Ok(Some("it needs a GPU"));
            }
            Needs::GpuProcess if shares_a_process(comm)? => {
                return Ok(Some("it needs --processes"));
            }
            Needs::Process if placement.backend == Backend::Sim => {
                return Ok(Some("it is about threads, sockets and real communicators"));
            }
            _ => {}
        }
        (self.check)(&Rank { comm, memory })?;
        // A peer may still be using this rank's windows, unless the case ended with an abort.
        if comm.monitor().async_error().is_ok() {
            comm.host_barrier()?;
        }
        Ok(None)
    }
}

/// Collective. Whether all ranks are threads of one process.
fn shares_a_process(comm: &Communicator) -> Result<bool> {
    let ids = comm.host_allgather(&std::process::id().to_le_bytes())?;
    Ok(ids.iter().all(|id| *id == ids[0]))
}
