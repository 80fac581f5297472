//! `gin bench` and perftest in turns, from `rxe0` to `rxe1`.

use super::{child, guest};
use crate::sample::{Bench, Sample, Samples, Stop};
use serde_json::Value;
use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

const BULK: usize = 64 << 10;
const WORD: usize = 8;
const GETS: usize = 300;
/// Rounds of `gin bench bandwidth`, and the puts in each.
const ROUNDS: usize = 2;
const PUTS_IN_A_ROUND: usize = 256;
/// Of perftest's table: the mean Gb/s of `ib_write_bw`, and the median µs of `ib_read_lat`.
const BANDWIDTH_COLUMN: usize = 3;
const MEDIAN_COLUMN: usize = 4;
const PORT: u16 = 18515;

pub fn measure(bench: &Bench) -> Samples {
    if Command::new("ib_write_bw").arg("--version").output().is_err() {
        return Err(Stop::Needs("ib_write_bw and ib_read_lat, from the package perftest".into()));
    }
    guest::measure(bench, "perftest", in_turns)
}

fn in_turns(bench: &Bench) -> Samples {
    let mut samples = [
        Sample::new("gin.rxe.bandwidth", "MB/s", []).of_bytes(BULK),
        Sample::new("perftest.write_bw", "MB/s", []).of_bytes(BULK),
        Sample::new("gin.rxe.get", "us", []).of_bytes(WORD),
        Sample::new("perftest.read_lat", "us", []).of_bytes(WORD),
    ];
    for _ in 0..bench.repeats {
        let figures = [
            gin(bench, "bandwidth", [BULK, ROUNDS], "gb_per_s")? * 1e3,
            perftest("ib_write_bw", [BULK, ROUNDS * PUTS_IN_A_ROUND], BANDWIDTH_COLUMN)? * 1e3 / 8.,
            gin(bench, "get-latency", [WORD, GETS], "p50_us")?,
            perftest("ib_read_lat", [WORD, GETS], MEDIAN_COLUMN)?,
        ];
        for (sample, figure) in samples.iter_mut().zip(figures) {
            sample.runs.push(figure);
        }
    }
    Ok(samples.into())
}

/// The command fails if any byte is wrong.
fn gin(bench: &Bench, name: &str, [bytes, iters]: [usize; 2], field: &str) -> Result<f64, Stop> {
    let flags = format!("--sizes {bytes} --iters {iters} --transport verbs --processes --json");
    let output = Command::new(&bench.gin)
        .args(["bench", name, "--backend=cpu"])
        .args(flags.split(' '))
        .output()?;
    let row: Value = child::answer_of(&output)?;
    row[field].as_f64().ok_or_else(|| Stop::Failed(format!("gin bench {name} gave no {field}")))
}

fn perftest(program: &str, [bytes, iters]: [usize; 2], column: usize) -> Result<f64, Stop> {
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
    let said = String::from_utf8_lossy(&client.stderr);
    figure.ok_or_else(|| Stop::Failed(format!("{program} gave no result: {table}{said}")))
}

/// Connecting to find out would use up the server's one client.
fn is_listening() -> bool {
    let listener = format!(":{PORT:04X} 00000000:0000 0A");
    fs::read_to_string("/proc/net/tcp").is_ok_and(|sockets| sockets.contains(&listener))
}
