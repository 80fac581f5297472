//! The plots of latency and bandwidth against size, and of MoE steps against tokens.

use crate::report::Results;
use crate::sample::Sample;
use gin_rt::report::{Axis, Chart, Line, Point};
use std::path::Path;

/// One line of a plot: the name of its samples, its label and its colour. A peer's line is dashed.
type Series = (&'static str, &'static str, usize);

const BLUE: usize = 0;
const ORANGE: usize = 1;
const GREEN: usize = 2;
const PINK: usize = 3;

/// Each file's stem, its title and its lines.
const PLOTS: [(&str, &str, &[Series]); 3] = [
    (
        "latency",
        "Round trip of a put with a signal, GPU windows",
        &[
            ("gin.direct.round_trip", "gin-rt, direct", BLUE),
            ("nvshmem.round_trip", "NVSHMEM", BLUE),
            ("gin.shm.round_trip", "gin-rt, proxies over shm", GREEN),
            ("gin.tcp.round_trip", "gin-rt, loopback TCP", ORANGE),
            ("nccl.sockets.round_trip", "NCCL, loopback sockets", ORANGE),
        ],
    ),
    (
        "bandwidth",
        "Bandwidth of puts, GPU windows",
        &[
            ("gin.direct.bandwidth", "gin-rt, direct", BLUE),
            ("nvshmem.bandwidth", "NVSHMEM", BLUE),
            ("gin.shm.bandwidth", "gin-rt, proxy over shm", GREEN),
            ("gin.tcp.bandwidth", "gin-rt, loopback TCP", ORANGE),
            ("nccl.sockets.bandwidth", "NCCL, loopback sockets", ORANGE),
        ],
    ),
    (
        "collectives",
        "Collectives among four processes",
        &[
            ("gin.allreduce", "gin-rt allreduce", BLUE),
            ("torch.allreduce", "PyTorch allreduce", BLUE),
            ("nvshmem.allreduce", "NVSHMEM allreduce", GREEN),
            ("gin.alltoall", "gin-rt all-to-all", ORANGE),
            ("nvshmem.alltoall", "NVSHMEM all-to-all", ORANGE),
        ],
    ),
];

/// One line of a MoE plot: the name of its samples, its label, its colour, and its ranks, hidden size and skew.
type MoeSeries = (&'static str, &'static str, usize, (u64, u64, f64));

const STEP: &str = "gin.moe.sweep.step_in_place";

const MOE_PLOTS: [(&str, &str, &[MoeSeries]); 2] = [
    (
        "moe-ranks",
        "MoE dispatch and in-place combine, hidden size 7,168",
        &[
            (STEP, "gin-rt, 8 ranks", BLUE, (8, 7168, 0.0)),
            ("deepep.step", "DeepEP, 8 ranks, half the experts", BLUE, (8, 7168, 0.0)),
            (STEP, "gin-rt, 4 ranks", ORANGE, (4, 7168, 0.0)),
            ("deepep.step", "DeepEP, 4 ranks", ORANGE, (4, 7168, 0.0)),
            (STEP, "gin-rt, 2 ranks", GREEN, (2, 7168, 0.0)),
            ("deepep.step", "DeepEP, 2 ranks", GREEN, (2, 7168, 0.0)),
        ],
    ),
    (
        "moe-shapes",
        "MoE dispatch and in-place combine, 8 ranks",
        &[
            (STEP, "hidden 7,168, most rows to one rank", PINK, (8, 7168, 1.0)),
            (STEP, "hidden 7,168", BLUE, (8, 7168, 0.0)),
            (STEP, "hidden 4,096", ORANGE, (8, 4096, 0.0)),
            (STEP, "hidden 2,048", GREEN, (8, 2048, 0.0)),
        ],
    ),
];

/// Draws the medians, with a bar for each range. A plot with no samples gets no file.
pub fn draw_all(results: &Results, folder: &Path) -> gin_rt::Result<()> {
    let named = |name| results.samples.iter().filter(move |sample| sample.name == name);
    let gpu = results.gpu.as_deref().unwrap_or_default();
    let save = |stem: &str, title: &str, axis, unit: &str, lines| {
        let subtitle = format!("Every rank on {gpu}, so these are not network figures");
        let chart =
            Chart { title: title.into(), subtitle, axis, unit: unit.replace("us", "µs"), lines };
        chart.save(&folder.join(format!("{stem}.svg")))
    };
    for (stem, title, series) in PLOTS {
        let Some(first) = series.iter().find_map(|&(name, ..)| named(name).next()) else {
            continue;
        };
        let lines =
            series.iter().map(|&(name, label, colour)| line(name, label, colour, named(name)));
        save(stem, title, Axis::Bytes, &first.unit, lines.collect())?;
    }
    if named(STEP).next().is_none() {
        return Ok(());
    }
    for (stem, title, series) in MOE_PLOTS {
        let lines = series.iter().map(|&(name, label, colour, layer)| {
            let is_of_layer = |sample: &&Sample| {
                sample.shape.is_some_and(|shape| (shape.ranks, shape.hidden, shape.skew) == layer)
            };
            line(name, label, colour, named(name).filter(is_of_layer))
        });
        save(stem, title, Axis::Count("tokens on each rank"), "us", lines.collect())?;
    }
    Ok(())
}

fn line<'a>(
    name: &str,
    label: &str,
    colour: usize,
    samples: impl Iterator<Item = &'a Sample>,
) -> Line {
    let mut points = Vec::new();
    for sample in samples {
        let size = sample.shape.map(|shape| shape.tokens).or(sample.bytes).unwrap_or(0);
        let spread = sample.spread();
        points.push(Point { size, value: spread.median, range: Some([spread.least, spread.most]) });
    }
    Line { label: label.into(), colour, is_dashed: !name.starts_with("gin."), points }
}
