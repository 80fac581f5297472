//! The parts that run `gin bench`, which checks its own data.

use super::config;
use crate::part::{PartError, PartResult, Settings};
use crate::program;
use crate::sample::Sample;
use serde_json::Value;
use std::process::Command;

const LATENCY_SIZES: &str = "8,512,4K,64K,1M";
const BANDWIDTH_SIZES: &str = "4K,16K,64K,256K,1M";

/// The output of several runs of one `gin bench` command.
struct Runs {
    /// For each run, its JSON rows.
    rows: Vec<Vec<Value>>,
    arguments: String,
}

impl Runs {
    fn of(settings: &Settings, arguments: &str) -> Result<Self, PartError> {
        config::gpu_name()?;
        // Processes that share a GPU need MPS.
        let runner = if arguments.contains("--processes") { "benches/with-mps" } else { "env" };
        let mut command = Command::new(runner);
        command.arg(&settings.gin).arg("bench").args(arguments.split_whitespace());
        command.args(["--backend", "cuda", "--json"]);
        let mut rows = Vec::new();
        for _ in 0..settings.repeats {
            rows.push(program::run(&mut command)?);
        }
        Ok(Self { rows, arguments: arguments.into() })
    }

    /// The sample of one field of one row, over all the runs.
    fn sample(&self, row: usize, name: &str, field: &str) -> Result<Sample, PartError> {
        let read = |run: &Vec<Value>, field: &str| {
            let value = run.get(row).and_then(|row| row[field].as_f64());
            value.ok_or_else(|| PartError::Failed(format!("{} gave no {field}", self.arguments)))
        };
        let runs = self.rows.iter().map(|run| read(run, field)).collect::<Result<Vec<_>, _>>()?;
        let sample = Sample::new(name, if field == "gb_per_s" { "GB/s" } else { "us" }, runs);
        let bytes = read(&self.rows[0], "bytes")? as usize;
        Ok(sample.with_bytes(bytes).with_note(format!("gin bench {}", self.arguments)))
    }

    /// A sample of `field` for each row.
    fn by_size(&self, name: &str, field: &str) -> PartResult {
        (0..self.rows[0].len()).map(|row| self.sample(row, name, field)).collect()
    }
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
    samples.extend(bandwidth.by_size(&format!("gin.{path}.bandwidth"), "gb_per_s")?);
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
    latency_and_bandwidth(settings, "direct", "--transport direct --processes", "")
}

pub fn tcp(settings: &Settings) -> PartResult {
    latency_and_bandwidth(settings, "tcp", "--transport tcp --processes", "--contexts 4")
}

pub fn moe(settings: &Settings) -> PartResult {
    let mut samples = Vec::new();
    for (mode, tokens) in [("decode", 128), ("prefill", 4096)] {
        let runs = Runs::of(settings, &format!("moe --ranks 8 --mode {mode} --tokens {tokens}"))?;
        for (row, call) in ["dispatch", "combine", "in_place"].into_iter().enumerate() {
            samples.push(runs.sample(row, &format!("gin.moe.{mode}.{call}"), "p50_us")?);
            samples.push(runs.sample(row, &format!("bare.moe.{mode}.{call}"), "floor_us")?);
        }
    }
    Ok(samples)
}

/// NVSHMEM's collectives work on its symmetric memory, so ours work on windows.
pub fn collectives(settings: &Settings) -> PartResult {
    let mut samples = Vec::new();
    for name in ["allreduce", "alltoall"] {
        let runs =
            Runs::of(settings, &format!("{name} --ranks 4 --processes --windows --iters 10"))?;
        samples.extend(runs.by_size(&format!("gin.{name}"), "p50_us")?);
    }
    Ok(samples)
}
