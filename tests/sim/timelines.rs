//! The timelines of the simulator and of the real proxy.

use gin_device::prelude::*;
use gin_rt::{Backend, Communicator, Config, Grid, Transport, run_local};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

const SENT: Signal = Signal::new(0);

/// Passes 48 bytes round the ring, starting at rank 0.
#[kernel]
fn relay(gin: Gin, send: Window<u8>, recv: Window<u8>) -> Result<(), Fault> {
    let me = gin.thread();
    let rank = gin.rank();
    if rank != 0 {
        gin.wait_next_from(me, rank - 1, SENT)?;
    }
    gin.put_signal(me, (rank + 1) % gin.world_size(), recv, send, SENT)?;
    gin.flush(me)
}

struct Span {
    rank: u64,
    name: String,
    /// In nanoseconds.
    times: [u64; 2],
}

/// The spans, and the arrows as pairs of those. It checks what Perfetto needs of both.
fn read(path: &Path, ranks: u64) -> (Vec<Span>, Vec<[usize; 2]>) {
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let named = events.iter().filter(|event| event["name"] == "process_name");
    let named = BTreeSet::from_iter(named.map(|event| event["pid"].as_u64().unwrap()));
    assert_eq!(named, (1..=ranks).collect());
    let nanoseconds = |value: &Value| (value.as_f64().unwrap() * 1e3).round() as u64;
    let mut spans = Vec::new();
    let mut tracks = BTreeMap::<_, Vec<_>>::new();
    let mut arrows = BTreeMap::new();
    for event in events.iter().filter(|event| event["ph"] != "M") {
        let start = nanoseconds(&event["ts"]);
        let track = tracks.entry(event["tid"].as_u64()).or_default();
        if event["ph"] == "X" {
            let rank = event["pid"].as_u64().unwrap() - 1;
            let name = event["name"].as_str().unwrap().into();
            spans.push(Span { rank, name, times: [start, start + nanoseconds(&event["dur"])] });
            track.push(spans.len() - 1);
        } else {
            let span = *track.last().filter(|&&span| spans[span].times[0] == start).unwrap();
            arrows.entry(event["id"].to_string()).or_insert([0; 2])
                [usize::from(event["ph"] == "f")] = span;
        }
    }
    for track in tracks.values() {
        for ([a, b], [c, d]) in track
            .iter()
            .flat_map(|&x| track.iter().map(move |&y| (x, y)))
            .map(|(x, y)| (spans[x].times, spans[y].times))
        {
            assert!(!(a < c && c < b && b < d), "spans overlap in part");
        }
    }
    assert!(arrows.values().all(|&[from, to]| spans[from].times[0] < spans[to].times[0]));
    (spans, arrows.into_values().collect())
}

/// The ranks at the ends of the arrows of puts of that size.
fn puts((spans, arrows): &(Vec<Span>, Vec<[usize; 2]>), bytes: usize) -> Vec<[u64; 2]> {
    let is_put =
        |ends: &&[usize; 2]| spans[ends[0]].name.starts_with(&format!("put of {bytes} bytes"));
    let mut puts =
        Vec::from_iter(arrows.iter().filter(is_put).map(|ends| ends.map(|end| spans[end].rank)));
    puts.sort();
    puts
}

fn trace_relay(config: Config) -> (Vec<Span>, Vec<[usize; 2]>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "what an earlier run left").unwrap();
    let rank = |comm: &Communicator| {
        comm.run::<relay>(Grid::new(1, 1), (&comm.window(48)?, &comm.window(48)?))
    };
    run_local(3, &config.trace(file.path()), rank).unwrap();
    read(file.path(), 3)
}

#[test]
fn a_simulated_run_has_its_waits_as_spans_and_an_arrow_for_each_put() {
    let mut waits = 0;
    for seed in 0..8 {
        let timeline = trace_relay(Config::default().backend(Backend::Sim).seed(seed));
        assert_eq!(puts(&timeline, 48), [[0, 1], [1, 2], [2, 0]]);
        let (spans, arrows) = &timeline;
        // A rank that starts late does not wait.
        let is_wait = |span: &&Span| span.name.starts_with("waiting for signal 0 from rank 1");
        let Some(wait) = spans.iter().find(is_wait) else { continue };
        waits += 1;
        let arrival = arrows.iter().map(|ends| &spans[ends[1]]).find(|end| end.rank == 2).unwrap();
        assert!(
            wait.rank == 2
                && wait.name.contains("timelines.rs:17")
                && arrival.times[0] <= wait.times[1]
        );
    }
    assert!(waits > 0);
}

#[test]
fn the_real_proxy_writes_the_same_format() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let timeline = trace_relay(Config::default().transport(transport).proxy_threads(2));
        assert_eq!(puts(&timeline, 48), [[0, 1], [1, 2], [2, 0]]);
        assert!(timeline.0.iter().any(|span| span.name == "waiting for completions"));
    }
}

#[test]
fn a_nodes_processes_share_one_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_gin"));
    bench.args(
        "bench put-latency --processes --transport shm --sizes 24 --iters 1 --warmup 0".split(' '),
    );
    assert!(bench.env("GIN_TRACE", file.path()).output().unwrap().status.success());
    // Each launch has one more round.
    assert_eq!(puts(&read(file.path(), 2), 24), [[0, 1], [0, 1], [1, 0], [1, 0]]);
}

#[test]
fn a_file_that_cannot_be_written_is_an_error_that_names_it() {
    for backend in [Backend::Cpu, Backend::Sim] {
        let config = Config::default().backend(backend).trace("/nowhere/trace.json");
        let error = run_local(2, &config, Communicator::host_barrier).unwrap_err().to_string();
        assert!(error.contains("`/nowhere/trace.json` (GIN_TRACE)"), "{error}");
    }
}
