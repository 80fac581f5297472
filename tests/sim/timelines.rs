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

/// A slice on one of a timeline's tracks.
struct Span {
    rank: u64,
    name: String,
    /// In nanoseconds.
    start: u64,
    end: u64,
}

/// A timeline, as read back from its file.
struct Timeline {
    spans: Vec<Span>,
    /// The indices of the spans at each arrow's tail and head.
    arrows: Vec<[usize; 2]>,
}

impl Timeline {
    /// Reads the file of a job of `ranks` ranks, and checks what Perfetto needs of it.
    fn read(path: &Path, ranks: u64) -> Self {
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let named = events.iter().filter(|event| event["name"] == "process_name");
        let named = BTreeSet::from_iter(named.map(|event| event["pid"].as_u64().unwrap()));
        assert_eq!(named, (1..=ranks).collect());

        let nanoseconds = |value: &Value| (value.as_f64().unwrap() * 1e3).round() as u64;
        let mut spans = Vec::<Span>::new();
        let mut tracks = BTreeMap::<_, Vec<usize>>::new();
        let mut arrows = BTreeMap::new();
        // The phases are M for metadata, X for a span, and s and f for an arrow's start and finish.
        for event in events.iter().filter(|event| event["ph"] != "M") {
            let start = nanoseconds(&event["ts"]);
            let track = tracks.entry(event["tid"].as_u64()).or_default();
            if event["ph"] == "X" {
                track.push(spans.len());
                spans.push(Span {
                    rank: event["pid"].as_u64().unwrap() - 1,
                    name: event["name"].as_str().unwrap().into(),
                    start,
                    end: start + nanoseconds(&event["dur"]),
                });
            } else {
                let span = *track.last().unwrap();
                assert_eq!(
                    spans[span].start, start,
                    "an arrow's end belongs to the span before it"
                );
                let ends = arrows.entry(event["id"].to_string()).or_insert([0; 2]);
                ends[usize::from(event["ph"] == "f")] = span;
            }
        }
        for track in tracks.values() {
            for first in track.iter().map(|&index| &spans[index]) {
                for second in track.iter().map(|&index| &spans[index]) {
                    let starts_inside = first.start < second.start && second.start < first.end;
                    assert!(!starts_inside || second.end <= first.end, "spans overlap in part");
                }
            }
        }
        assert!(arrows.values().all(|&[tail, head]| spans[tail].start < spans[head].start));
        Self { spans, arrows: arrows.into_values().collect() }
    }

    /// The sender and the receiver of each put of that size, in order.
    fn puts(&self, bytes: usize) -> Vec<[u64; 2]> {
        let mut puts = Vec::new();
        for &[tail, head] in &self.arrows {
            if self.spans[tail].name.starts_with(&format!("put of {bytes} bytes")) {
                puts.push([self.spans[tail].rank, self.spans[head].rank]);
            }
        }
        puts.sort();
        puts
    }
}

/// The timeline of `relay` on three ranks.
fn trace_relay(config: Config) -> Timeline {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "what an earlier run left").unwrap();
    let rank = |comm: &Communicator| {
        comm.run::<relay>(Grid::new(1, 1), (&comm.window(48)?, &comm.window(48)?))
    };
    run_local(3, &config.trace(file.path()), rank).unwrap();
    Timeline::read(file.path(), 3)
}

#[test]
fn a_simulated_run_has_its_waits_as_spans_and_an_arrow_for_each_put() {
    let mut source = include_str!("timelines.rs").lines();
    let wait_line = 1 + source.position(|line| line.contains("gin.wait_next_from")).unwrap();
    let mut waits = 0;
    for seed in 0..8 {
        let timeline = trace_relay(Config::default().backend(Backend::Sim).seed(seed));
        assert_eq!(timeline.puts(48), [[0, 1], [1, 2], [2, 0]]);
        let Timeline { spans, arrows } = &timeline;
        // A rank that starts late does not wait.
        let is_wait = |span: &&Span| span.name.starts_with("waiting for signal 0 from rank 1");
        let Some(wait) = spans.iter().find(is_wait) else { continue };
        waits += 1;
        let arrival = arrows.iter().map(|ends| &spans[ends[1]]).find(|end| end.rank == 2).unwrap();
        assert_eq!(wait.rank, 2);
        assert!(wait.name.ends_with(&format!("timelines.rs:{wait_line}")), "{}", wait.name);
        assert!(arrival.start <= wait.end);
    }
    assert!(waits > 0);
}

#[test]
fn the_real_proxy_writes_the_same_format() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let timeline = trace_relay(Config::default().transport(transport).proxy_threads(2));
        assert_eq!(timeline.puts(48), [[0, 1], [1, 2], [2, 0]]);
        assert!(timeline.spans.iter().any(|span| span.name == "waiting for completions"));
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
    assert_eq!(Timeline::read(file.path(), 2).puts(24), [[0, 1], [0, 1], [1, 0], [1, 0]]);
}

#[test]
fn a_file_that_cannot_be_written_is_an_error_that_names_it() {
    for backend in [Backend::Cpu, Backend::Sim] {
        let config = Config::default().backend(backend).trace("/nowhere/trace.json");
        let error = run_local(2, &config, Communicator::host_barrier).unwrap_err().to_string();
        assert!(error.contains("`/nowhere/trace.json` (GIN_TRACE)"), "{error}");
    }
}
