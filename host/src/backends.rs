//! Opens the backend that a communicator's settings ask for.

use gin_base::backend::Device;
use gin_base::config::{Backend, Config};
use gin_base::error::{Result, fail};
use gin_proxy::Health;
use std::sync::Arc;

pub(crate) const SIMULATED_ALONE: &str = "`sim` runs all ranks on one thread, so it needs GIN_BACKEND=sim and `run_local`, or `simulate`, and no launcher";

pub(crate) fn open(
    config: &Config,
    local_rank: usize,
    health: &Arc<Health>,
) -> Result<Arc<dyn Device>> {
    match config.backend {
        Backend::Cpu => Ok(Arc::new(gin_cpu::Cpu)),
        #[cfg(feature = "cuda")]
        Backend::Cuda => {
            static HOST_KERNELS: gin_base::Kernels = gin_base::include_kernels!("gin-host-kernel");
            Ok(Arc::new(gin_cuda::Cuda::open(config, local_rank, &HOST_KERNELS, health)?))
        }
        #[cfg(not(feature = "cuda"))]
        Backend::Cuda => {
            let _ = (local_rank, health);
            fail!(
                InvalidInput,
                "the cuda backend was not compiled in; build with `--features cuda`"
            )
        }
        _ => fail!(InvalidInput, "{SIMULATED_ALONE}"),
    }
}

/// The driver's CUDA version and the number of GPUs, unless the backend was not compiled in.
pub(crate) fn gpu_census() -> Option<Result<(i32, usize)>> {
    #[cfg(feature = "cuda")]
    return Some(gin_cuda::driver_version_and_gpu_count());
    #[cfg(not(feature = "cuda"))]
    None
}
