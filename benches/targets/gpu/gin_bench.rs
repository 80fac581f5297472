//! The parts that time transfers and standard collectives with `gin bench`.

use super::runs::Runs;
use crate::part::{PartResult, Settings};
use crate::sample::Sample;

const LATENCY_SIZES: &str = "8,512,4K,64K,1M";
const DIRECT_LATENCY_SIZES: &str = "8,16,32,64,256,512,4K,8K,16K,64K,1M";
const BANDWIDTH_SIZES: &str = "4K,16K,64K,256K,1M";
const COLLECTIVE_SIZES: &str = "1K,4K,16K,64K,256K,1M,4M,16M,64M";

/// The bandwidth of each size's median round, which is what the peers report. `gb_per_s` is that of the mean.
fn median_rates(runs: &Runs, name: &str) -> PartResult {
    let mut samples = Vec::new();
    for (row, times) in runs.by_size(name, "p50_us")?.into_iter().enumerate() {
        let bytes = runs.values(row, "bytes")?[0] * runs.values(row, "ops_per_iter")?[0];
        let rates = times.runs.iter().map(|us| bytes / us / 1e3).collect();
        samples.push(Sample { unit: "GB/s".into(), runs: rates, ..times });
    }
    Ok(samples)
}

fn latency_and_bandwidth(
    settings: &Settings,
    path: &str,
    flags: &str,
    bulk_flags: &str,
) -> PartResult {
    let latency = Runs::of(settings, &format!("put-latency --sizes {LATENCY_SIZES} {flags}"))?;
    let bandwidth =
        Runs::of(settings, &format!("bandwidth --sizes {BANDWIDTH_SIZES} {flags} {bulk_flags}"))?;
    let mut samples = latency.by_size(&format!("gin.{path}.round_trip"), "p50_us")?;
    samples.extend(median_rates(&bandwidth, &format!("gin.{path}.bandwidth"))?);
    Ok(samples)
}

pub fn gpu_windows(settings: &Settings) -> PartResult {
    let mut samples = latency_and_bandwidth(settings, "shm", "--transport shm", "")?;
    let halve = |trip: &Sample| Sample {
        name: "gin.shm.one_way".into(),
        runs: trip.runs.iter().map(|us| us / 2.0).collect(),
        ..trip.clone()
    };
    let is_4k_trip =
        |sample: &&Sample| sample.name.ends_with("round_trip") && sample.bytes == Some(4096);
    samples.extend(samples.iter().find(is_4k_trip).map(halve));
    Ok(samples)
}

pub fn direct(settings: &Settings) -> PartResult {
    let flags = "--transport direct --processes";
    let latency =
        Runs::of_list(settings, &format!("put-latency {flags} --sizes {DIRECT_LATENCY_SIZES}"))?;
    let mut samples = latency.by_size("gin.direct.round_trip", "p50_us")?;
    let streams = Runs::of_list(
        settings,
        &format!("bandwidth {flags} --iters 50 --sizes {BANDWIDTH_SIZES}"),
    )?;
    samples.extend(median_rates(&streams, "gin.direct.bandwidth")?);
    Ok(samples)
}

pub fn tcp(settings: &Settings) -> PartResult {
    latency_and_bandwidth(settings, "tcp", "--transport tcp --processes", "--contexts 4")
}

/// NVSHMEM's collectives work on its symmetric memory, so ours work on windows.
pub fn collectives(settings: &Settings) -> PartResult {
    let mut samples = Vec::new();
    for name in ["allreduce", "alltoall"] {
        let flags =
            format!("--ranks 4 --processes --windows --iters 10 --sizes {COLLECTIVE_SIZES}");
        let runs = Runs::of_list(settings, &format!("{name} {flags}"))?;
        samples.extend(runs.by_size(&format!("gin.{name}"), "p50_us")?);
    }
    Ok(samples)
}

/// A small `alltoallv`, and an `alltoall` of the same size. Both are on buffers.
pub fn alltoallv(settings: &Settings) -> PartResult {
    let mut samples = Vec::new();
    for name in ["alltoallv", "alltoall"] {
        let runs = Runs::of_list(settings, &format!("{name} --ranks 4 --processes --sizes 1K"))?;
        samples.extend(runs.by_size(&format!("gin.buffers.{name}"), "p50_us")?);
    }
    Ok(samples)
}
