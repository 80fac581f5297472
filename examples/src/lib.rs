//! How every example starts its ranks.

use gin_rt::{Communicator, Config, Job, Kernels, Result};

/// The PTX that `build.rs` made.
pub static KERNELS: Kernels = gin_rt::include_kernels!("gin-example-kernels");

/// Runs `rank_main` as one rank of a job that a launcher such as `gin run` started. With no launcher, it
/// starts `threads` ranks, each on a thread of this process.
pub fn run(threads: usize, rank_main: fn(&Communicator) -> Result<()>) -> Result<()> {
    let config = Config::from_env()?.kernels(KERNELS);
    if Job::is_in_env() {
        let comm = Communicator::connect(&Job::from_env()?, &config)?;
        rank_main(&comm)
    } else {
        gin_rt::run_local(threads, &config, rank_main)?;
        Ok(())
    }
}
