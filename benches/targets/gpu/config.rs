//! The settings of GPU ranks that are threads of this process.

use crate::part::PartError;
use gin_rt::{Backend, Communicator, Config, Transport};
use std::sync::LazyLock;

/// The note on a sample whose peer library runs its ranks as processes.
pub const AS_THREADS: &str = "two threads of one process, with no MPS";

/// The settings for such ranks. It makes the part skip if there is no GPU.
pub fn for_threads(transport: Transport) -> Result<Config, PartError> {
    let config = Config::from_env()?.backend(Backend::Cuda).transport(transport);
    gpu_name()?;
    Ok(config.proxy_spin(true).kernels(gin_rt::SHIPPED_KERNELS))
}

pub fn gpu_name() -> Result<String, PartError> {
    static NAME: LazyLock<Result<String, String>> = LazyLock::new(|| {
        let config = Config::default().backend(Backend::Cuda);
        let name = |comm: &Communicator| Ok::<_, gin_rt::Error>(comm.placement().device.clone());
        match gin_rt::run_local(1, &config, name) {
            Ok(mut names) => Ok(names.remove(0)),
            Err(why) => Err(format!("a GPU: {why}")),
        }
    });
    NAME.clone().map_err(PartError::Needs)
}
