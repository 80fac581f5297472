//! Latency and bandwidth against size, as SVG.

use crate::report::Results;
use crate::sample::Sample;
use gin_rt::report::{Chart, Line, Point};
use std::path::Path;

/// A sample's name, its label, its colour, and whether it is a peer's, which is dashed.
type Series = (&'static str, &'static str, usize, bool);

const BLUE: usize = 0;
const ORANGE: usize = 1;
const GREEN: usize = 2;

/// Each file's stem, its title and its lines.
const PLOTS: [(&str, &str, &[Series]); 3] = [
    (
        "latency",
        "Round trip of a put with a signal, GPU windows",
        &[
            ("gin.direct.round_trip", "gin-rt, direct", BLUE, false),
            ("nvshmem.round_trip", "NVSHMEM", BLUE, true),
            ("gin.shm.round_trip", "gin-rt, proxies over shm", GREEN, false),
            ("gin.tcp.round_trip", "gin-rt, loopback TCP", ORANGE, false),
            ("nccl.sockets.round_trip", "NCCL, loopback sockets", ORANGE, true),
        ],
    ),
    (
        "bandwidth",
        "Bandwidth of puts, GPU windows",
        &[
            ("gin.direct.bandwidth", "gin-rt, direct", BLUE, false),
            ("nvshmem.bandwidth", "NVSHMEM", BLUE, true),
            ("gin.shm.bandwidth", "gin-rt, proxy over shm", GREEN, false),
            ("gin.tcp.bandwidth", "gin-rt, loopback TCP", ORANGE, false),
            ("nccl.sockets.bandwidth", "NCCL, loopback sockets", ORANGE, true),
        ],
    ),
    (
        "collectives",
        "Collectives among four processes",
        &[
            ("gin.allreduce", "gin-rt allreduce", BLUE, false),
            ("nvshmem.allreduce", "NVSHMEM allreduce", BLUE, true),
            ("gin.alltoall", "gin-rt all-to-all", ORANGE, false),
            ("nvshmem.alltoall", "NVSHMEM all-to-all", ORANGE, true),
        ],
    ),
];

/// Draws the medians, with a bar for each range. A plot with no samples gets no file.
pub fn draw_all(results: &Results, folder: &Path) -> gin_rt::Result<()> {
    let named = |name| results.samples.iter().filter(move |sample| sample.name == name);
    for (stem, title, series) in PLOTS {
        let Some(first) = series.iter().find_map(|it| named(it.0).next()) else { continue };
        let lines = series.iter().map(|&(name, label, colour, is_dashed)| {
            let points = named(name).map(point).collect();
            Line { label: label.into(), colour, is_dashed, points }
        });
        let gpu = results.gpu.as_deref().unwrap_or_default();
        let chart = Chart {
            title: title.into(),
            subtitle: format!("Every rank on one {gpu}, so these are not network figures"),
            unit: first.unit.replace("us", "µs"),
            lines: lines.collect(),
        };
        chart.save(&folder.join(format!("{stem}.svg")))?;
    }
    Ok(())
}

fn point(sample: &Sample) -> Point {
    let spread = sample.spread();
    let range = Some([spread.least, spread.most]);
    Point { bytes: sample.bytes.unwrap_or(0), value: spread.median, range }
}
