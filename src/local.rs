//! A whole job in one process, on real ranks or simulated ones.

use gin_host::{Backend, Communicator, Config, Error};
use gin_sim::Simulation;

/// Runs `body` on `world_size` ranks, each a thread of this process, and returns their results in
/// rank order. If one fails or panics, the others are aborted and its error or panic comes back.
///
/// With [`Backend::Sim`], the ranks are simulated on this thread instead.
pub fn run_local<T: Send, E: From<Error> + Send>(
    world_size: usize,
    config: &Config,
    body: impl Fn(&Communicator) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    if config.backend == Backend::Sim {
        Simulation::new(world_size).config(config).run_once(body)
    } else {
        gin_host::run_local(world_size, config, body)
    }
}
