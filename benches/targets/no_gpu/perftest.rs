//! `gin bench` beside perftest on Soft-RoCE, from `rxe0` to `rxe1`. The two take turns in each run.

use super::guest;
use crate::part::{PartError, PartResult, Settings};
use crate::program;
use crate::sample::Sample;
use serde_json::Value;
use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

const BULK_BYTES: usize = 64 << 10;
const WORD_BYTES: usize = 8;
const GETS: usize = 300;
/// Rounds of `gin bench bandwidth`, and the puts in each.
const ROUNDS: usize = 2;
const PUTS_IN_A_ROUND: usize = 256;
/// The columns of perftest's table that hold the mean Gb/s of `ib_write_bw`, and the median µs of `ib_read_lat`.
const BANDWIDTH_COLUMN: usize = 3;
const MEDIAN_COLUMN: usize = 4;
const PORT: u16 = 18515;

pub fn measure(settings: &Settings) -> PartResult {
    if Command::new("ib_write_bw").arg("--version").output().is_err() {
        return Err(PartError::Needs(
            "ib_write_bw and ib_read_lat, from the package perftest".into(),
        ));
    }
    guest::measure(settings, "perftest", in_turns)
}

fn in_turns(settings: &Settings) -> PartResult {
    let mut samples = [
        Sample::new("gin.rxe.bandwidth", "MB/s", []).with_bytes(BULK_BYTES),
        Sample::new("perftest.write_bw", "MB/s", []).with_bytes(BULK_BYTES),
        Sample::new("gin.rxe.get", "us", []).with_bytes(WORD_BYTES),
        Sample::new("perftest.read_lat", "us", []).with_bytes(WORD_BYTES),
        Sample::new("perftest.read_lat_crowded", "us", []).with_bytes(WORD_BYTES),
    ];
    for _ in 0..settings.repeats {
        let figures = [
            gin(settings, "bandwidth", [BULK_BYTES, ROUNDS], "gb_per_s")? * 1e3,
            perftest("ib_write_bw", [BULK_BYTES, ROUNDS * PUTS_IN_A_ROUND], BANDWIDTH_COLUMN)?
                * 1e3
                / 8.,
            gin(settings, "get-latency", [WORD_BYTES, GETS], "p50_us")?,
            perftest("ib_read_lat", [WORD_BYTES, GETS], MEDIAN_COLUMN)?,
            beside_a_busy_thread(|| perftest("ib_read_lat", [WORD_BYTES, GETS], MEDIAN_COLUMN))?,
        ];
        for (sample, figure) in samples.iter_mut().zip(figures) {
            sample.runs.push(figure);
        }
    }
    Ok(samples.into())
}

/// Runs `measure` while another thread spins, as a kernel that waits for its proxy does. Soft-RoCE does its
/// work in kernel threads, which are slower to start when no core is idle.
fn beside_a_busy_thread<T>(measure: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                std::thread::yield_now();
            }
        });
        let result = measure();
        is_done.store(true, Ordering::Relaxed);
        result
    })
}

/// Runs `gin bench`, which fails if any byte is wrong, and returns one field of its result.
fn gin(
    settings: &Settings,
    name: &str,
    [bytes, iters]: [usize; 2],
    field: &str,
) -> Result<f64, PartError> {
    let flags = format!("--sizes {bytes} --iters {iters} --transport verbs --processes --json");
    let mut command = Command::new(&settings.gin);
    command.args(["bench", name, "--backend=cpu"]).args(flags.split(' '));
    // As in a program with default settings, the target's idle proxy sleeps. So does perftest's server.
    command.env("GIN_PROXY_SPIN", "0");
    let rows: Vec<Value> = program::run(&mut command)?;
    let figure = rows.first().and_then(|row| row[field].as_f64());
    figure.ok_or_else(|| PartError::Failed(format!("gin bench {name} gave no {field}")))
}

/// Runs a perftest server and its client, and returns one column of the client's result.
fn perftest(program: &str, [bytes, iters]: [usize; 2], column: usize) -> Result<f64, PartError> {
    let on = |device| {
        let flags = format!("-d {device} -p {PORT} -s {bytes} -n {iters} -F --report_gbits");
        let mut command = Command::new(program);
        command.args(flags.split(' '));
        command
    };
    let mut server = on("rxe1").stdout(Stdio::null()).spawn()?;
    while !is_listening() && server.try_wait()?.is_none() {
        std::thread::sleep(Duration::from_millis(50));
    }
    let client = on("rxe0").arg("127.0.0.1").output()?;
    if !client.status.success() {
        server.kill()?;
    }
    server.wait()?;
    let table = String::from_utf8_lossy(&client.stdout);
    let figure = table.lines().find_map(|line| {
        let cells = Vec::from_iter(line.split_whitespace());
        cells.get(column).filter(|_| cells[0] == bytes.to_string())?.parse().ok()
    });
    let stderr = String::from_utf8_lossy(&client.stderr);
    figure.ok_or_else(|| PartError::Failed(format!("{program} gave no result: {table}{stderr}")))
}

/// Whether the server is listening. Connecting to find out would take the place of its one client.
fn is_listening() -> bool {
    let listener = format!(":{PORT:04X} 00000000:0000 0A");
    fs::read_to_string("/proc/net/tcp").is_ok_and(|sockets| sockets.contains(&listener))
}
