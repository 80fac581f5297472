//! The plots of latency and bandwidth against size.

use crate::report::Results;
use crate::sample::Sample;
use gin_rt::report::{Chart, Line, Point};
use std::path::Path;

/// One line of a plot: the name of its samples, its label and its colour. A peer's line is dashed.
type Series = (&'static str, &'static str, usize);

const BLUE: usize = 0;
const ORANGE: usize = 1;
const GREEN: usize = 2;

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

/// Draws the medians, with a bar for each range. A plot with no samples gets no file.
pub fn draw_all(results: &Results, folder: &Path) -> gin_rt::Result<()> {
    let named = |name| results.samples.iter().filter(move |sample| sample.name == name);
    for (stem, title, series) in PLOTS {
        let Some(first) = series.iter().find_map(|&(name, ..)| named(name).next()) else {
            continue;
        };
        let lines = series.iter().map(|&(name, label, colour)| {
            let points = named(name).map(point).collect();
            Line { label: label.into(), colour, is_dashed: !name.starts_with("gin."), points }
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
