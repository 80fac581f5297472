//! From a rank's settings and its GPU's place to the options of the verbs transport.

use gin_base::config::{self, Config};
use gin_base::topology::GpuLocality;
use gin_proxy::Health;
use gin_proxy::verbs::{Locality, Options, Partition, Sources};
use std::sync::Arc;
use std::time::Duration;

/// The longest that a lane looks for another NIC, and so the longest that failover delays an error.
const MAX_FAILOVER_TIME: Duration = Duration::from_secs(5);

/// Prefers the NICs that are nearest to a GPU.
#[derive(Debug)]
struct NearGpu(GpuLocality);

impl Locality for NearGpu {
    fn preferred(&self, devices: &[&str]) -> Vec<usize> {
        self.0.share_of_nics(devices)
    }
}

/// The options for a rank whose GPU, if it has one, is at `gpu`. `config` must have been checked, so
/// that its numbers fit the narrower types here.
pub(crate) fn verbs_options(
    config: &Config,
    (rank, world): (usize, usize),
    local_rank: usize,
    gpu: Option<&GpuLocality>,
    health: Arc<Health>,
) -> Options {
    let partition = match config.ib_pkey {
        None => Partition::Default,
        Some(config::Partition::Key(key)) => Partition::Key(key),
        Some(config::Partition::Index(index)) => Partition::Index(index),
    };
    Options {
        rank,
        world,
        local_rank,
        contexts: config.contexts,
        queue_depth: config.queue_depth as u32,
        devices: config.ib_hca.clone(),
        locality: gpu.map(|gpu| Arc::new(NearGpu(gpu.clone())) as _),
        gid_index: config.ib_gid_index.map(|index| index as u8),
        traffic_class: config.ib_tc as u8,
        service_level: config.ib_sl as u8,
        partition,
        ack_timeout: config.ib_timeout as u8,
        retries: config.ib_retries as u8,
        failover: config.ib_failover.then(|| MAX_FAILOVER_TIME.min(config.timeout / 4)),
        health,
        warn: |message| gin_base::logging::warn(message),
        sources: Sources {
            devices: config.source_of("GIN_IB_HCA"),
            gid_index: config.source_of("GIN_IB_GID_INDEX"),
            partition: config.source_of("GIN_IB_PKEY"),
        },
    }
}
