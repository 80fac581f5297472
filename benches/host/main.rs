//! Microbenchmarks of the host's side: the ring, the engine and the set-up allgather. They need no GPU and no
//! NIC, and each checks its data.
//!
//! ```sh
//! cargo bench --bench host -- --save-baseline before   # before a change
//! cargo bench --bench host -- --baseline before        # after it
//! cargo bench --bench host -- engine                   # only those whose names match
//! ```

mod allgather;
mod case;
mod proxy;
#[path = "../support/mod.rs"]
mod support;

use case::Case;
use criterion::{Criterion, SamplingMode, Throughput};
use std::time::Duration;

fn main() {
    let groups = [
        ("ring", proxy::ring_cases()),
        ("engine", proxy::engine_cases()),
        ("allgather", allgather::cases()),
    ];
    // Only `cargo bench` passes this flag. Criterion has a mode for `cargo test` too, but it refuses flags of
    // the test harness, such as `--skip` and `--test-threads`.
    if std::env::args().any(|argument| argument == "--bench") {
        measure(&groups);
    } else {
        run_each_once(&groups);
    }
}

fn measure(groups: &[(&str, Vec<Case>)]) {
    let mut criterion = Criterion::default()
        .sample_size(30)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    for (name, cases) in groups {
        let mut group = criterion.benchmark_group(*name);
        // Every sample has a set-up of its own, so none should be much shorter than the others.
        group.sampling_mode(SamplingMode::Flat);
        for case in cases {
            group.throughput(Throughput::Elements(case.operations));
            group.bench_function(&case.name, |bencher| {
                bencher.iter_custom(|iterations| case.run(iterations));
            });
        }
        group.finish();
    }
    criterion.final_summary();
}

fn run_each_once(groups: &[(&str, Vec<Case>)]) {
    for (name, cases) in groups {
        for case in cases {
            case.run(1);
            eprintln!("{name}/{} ... ok", case.name);
        }
    }
}
