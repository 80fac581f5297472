//! What the benchmarks measure and report.

use crate::support::{assert_fails, bench, gin, rows};
use gin_rt::Job;

#[test]
fn every_benchmark_gives_a_verified_row_for_each_size() {
    for name in ["put-latency", "get-latency", "bandwidth", "rate"] {
        let rows = rows(
            &bench(&format!("{name} --sizes 0,3,8,1001,1M --iters 3 --warmup 0 --json"))
                .output()
                .unwrap(),
        );
        assert_eq!(
            rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect::<Vec<_>>(),
            [0, 3, 8, 1001, 1 << 20]
        );
        for row in rows {
            assert_eq!(
                [&row["bench"], &row["backend"], &row["transport"]],
                [name, "cpu", "direct"]
            );
            assert_eq!([&row["ranks"], &row["iters"], &row["wrong"]], [2, 3, 0]);
            let [p50, p99, gb_per_s, mops, bytes] =
                ["p50_us", "p99_us", "gb_per_s", "mops", "bytes"]
                    .map(|key| row[key].as_f64().unwrap());
            assert!(
                0.0 < p50
                    && p50 <= p99
                    && mops > 0.0
                    && (gb_per_s - mops * bytes / 1e3).abs() < 1e-6,
                "{row}"
            );
        }
    }
}

#[test]
fn the_standard_collectives_have_the_sizes_and_bandwidths_of_nccl_tests() {
    for (arguments, bytes, bus_factor) in [
        ("alltoall --windows", 39_996, 2.0 / 3.0),
        ("alltoallv --ranks-per-node 2", 39_996, 2.0 / 3.0),
        ("All-Gather --dtype I64", 39_984, 2.0 / 3.0),
        ("broadcast --processes", 40_000, 1.0),
        ("reduce-scatter --dtype bf16 --op MAX", 39_996, 2.0 / 3.0),
        ("allreduce", 40_000, 4.0 / 3.0),
    ] {
        let flags = "--ranks 3 --sizes 0,40000 --iters 2 --warmup 0 --calls 1 --json";
        let rows = rows(&bench(&format!("{arguments} {flags}")).output().unwrap());
        let sizes_and_wrong = rows.iter().flat_map(|row| [&row["bytes"], &row["wrong"]]);
        assert_eq!(Vec::from_iter(sizes_and_wrong), [0, 0, bytes, 0], "{arguments}");
        let [mean, algbw, busbw] = ["mean_us", "algbw_gb_per_s", "busbw_gb_per_s"]
            .map(|key| rows[1][key].as_f64().unwrap());
        let errors = [algbw * mean * 1e3 / f64::from(bytes) - 1.0, busbw / algbw - bus_factor];
        assert!(errors.iter().all(|error| error.abs() < 1e-6), "{}", rows[1]);
    }
}

#[test]
fn the_moe_collective_reports_its_floor_and_what_crossed_between_nodes() {
    let shape = "moe --ranks 4 --ranks-per-node 2 --tokens 3 --hidden 128 --topk 4 --experts 4";
    // Every token goes to both ranks of the other node, and each call adds small tables and signals.
    for (flags, row, crossings) in [("--dtype BF16", 256, 2), ("--mode prefill", 144, 1)] {
        let rows = rows(&bench(&format!("{shape} {flags} --iters 1 --json")).output().unwrap());
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| &row["phase"])),
            ["dispatch", "combine", "in-place"]
        );
        assert!(rows.iter().all(|row| row["wrong"] == 0 && row["floor_us"].as_f64() > Some(0.0)));
        let bytes = rows[0]["network_bytes"].as_u64().unwrap();
        let of_rows = 4 * 3 * crossings * row;
        assert!((of_rows..of_rows + 768).contains(&bytes), "{}", rows[0]);
        assert!(rows[0]["descriptors_per_token"].as_f64().unwrap() > crossings as f64);
    }
    assert_fails(&mut bench("moe --dtype f32"), 2, "bf16 or fp8");
    assert_fails(&mut bench("moe --topk 9 --experts 8"), 2, "only 8 experts");
}

#[test]
fn the_moe_collective_sweeps_every_combination_of_its_lists() {
    // At this skew nearly all rows go to rank 0, which prefill must have room for.
    let flags =
        "--ranks 4 --mode prefill --tokens 1,40 --hidden 128 --skew 0,4 --topk 2 --experts 8";
    let rows = rows(&bench(&format!("moe {flags} --iters 1 --json")).output().unwrap());
    let shapes = rows.iter().step_by(3).map(|row| format!("{} {}", row["tokens"], row["skew"]));
    assert_eq!(Vec::from_iter(shapes), ["1 0.0", "40 0.0", "1 4.0", "40 4.0"]);
    assert!(rows.iter().all(|row| row["wrong"] == 0));
    assert_fails(&mut bench("moe --skew 5"), 2, "from 0 to 4");
    assert_fails(&mut bench("moe --tokens 1,024"), 2, "commas separate counts");
}

#[test]
fn the_moe_collective_checks_the_sums_of_each_variant() {
    let variants = ["plain", "ordered", "replicas", "by-rank", "columns", "ue8m0", "halves"];
    let shape = "moe --ranks 2 --tokens 3 --hidden 640 --topk 4 --experts 4 --iters 1";
    let command = format!("{shape} --variant {} --json", variants.join(","));
    let rows = rows(&bench(&command).output().unwrap());
    assert!(rows.iter().all(|row| row["wrong"] == 0));
    assert_eq!(Vec::from_iter(rows.iter().step_by(3).map(|row| &row["variant"])), variants);
    // By rank, a token has a row on each of the two ranks, in place of one for each of four experts.
    assert_eq!([&rows[0]["bytes"], &rows[9]["bytes"]], [12 * 660, 6 * 660]);
    assert_fails(&mut bench("moe --dtype bf16 --variant ue8m0"), 2, "need --dtype fp8");
}

#[test]
fn a_collectives_round_is_timed_from_its_barrier_to_its_end() {
    // Each call is one exchange of packets, which takes the link's latency.
    let arguments = "allreduce --backend sim --link-latency 50us --sizes 8 --iters 2 --calls 3";
    let row = &rows(&bench(&format!("{arguments} --json")).output().unwrap())[0];
    assert!((row["p50_us"].as_f64().unwrap() - 50.0).abs() < 1.0, "{row}");
    let table = String::from_utf8(bench(arguments).output().unwrap().stdout).unwrap();
    for words in ["SIMULATED", "nodes: 2", "busbw GB/s", " f32 ", " sum "] {
        assert!(table.contains(words), "{table}");
    }
}

#[test]
fn any_pair_of_processes_can_be_measured() {
    let rows = rows(
        &bench("put-latency --ranks 3 --processes --pair 2,1 --sizes 8 --iters 50 --json")
            .output()
            .unwrap(),
    );
    let [first, second] = [0, 1].map(|side| &rows[0]["sides"][side]);
    assert_eq!(
        [&first["rank"], &second["rank"], &rows[0]["ranks"], &rows[0]["wrong"]],
        [2, 1, 3, 0]
    );
    assert!(rows.len() == 1 && first["pid"] != second["pid"]);
}

#[test]
fn ranks_that_were_started_by_hand_join_and_only_rank_0_prints() {
    let root =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let start = |rank| {
        bench("get-latency --sizes 8 --iters 5 --json")
            .envs(Job::new(rank, 2, &root, "t").unwrap().env())
            .spawn()
            .unwrap()
    };
    assert_eq!([1, 0].map(start).map(|rank| rows(&rank.wait_with_output().unwrap()).len()), [0, 1]);
}

#[test]
fn the_table_says_what_ran_and_what_was_timed() {
    let output = bench("put-latency --sizes 4k --iters 5").env("GIN_LOG", "INFO").output().unwrap();
    let table = String::from_utf8_lossy(&output.stdout);
    for words in [
        "cpu backend",
        "path direct",
        "no NIC",
        "registration: shared memory",
        "round trip",
        "not network figures",
        " 4K ",
    ] {
        assert!(table.contains(words), "{table}");
    }
    assert!(String::from_utf8_lossy(&output.stderr).contains("is direct"));
}

#[test]
fn bad_usage_exits_2_and_a_failed_run_1() {
    for (arguments, words) in [
        ("latency", "put-latency"),
        ("rate --sizes 4Q", "not a size"),
        ("rate --ranks 1", "at least 2"),
        ("rate --pair 0,2", "count from 0 to 1"),
        ("rate --iters 0", "at least 1"),
        ("rate --transport pigeon", "is not auto or"),
        ("rate --dtype f32", "--dtype does not apply to rate"),
        ("allgather --op max", "only to reduce-scatter, allreduce"),
        ("allreduce --pair 0,1", "--pair does not apply"),
        ("alltoallv --windows", "--windows does not apply"),
        ("allreduce --dtype fp8", "not f32, f64"),
        ("allreduce --calls 0", "from 1 to 1024"),
        ("alltoallv --scratch 1k", "a team of 2 needs 2048"),
        ("allreduce --sms 0", "at least one SM"),
    ] {
        assert_fails(&mut bench(arguments), 2, words);
    }
    assert_fails(bench("rate").env("GIN_TIMEOUT", "30"), 2, "GIN_TIMEOUT");
    assert_fails(bench("rate").env("GIN_LOG", "loud"), 2, "GIN_LOG");
    assert_fails(bench("rate").env("GIN_RANK", "0"), 2, "not set: GIN_WORLD_SIZE, GIN_ROOT");
    if !cfg!(feature = "cuda") {
        assert_fails(&mut bench("rate --backend cuda"), 2, "--features cuda");
    }
    if !cfg!(feature = "verbs") {
        assert_fails(&mut bench("rate --transport verbs"), 2, "--features verbs");
    }
    let root =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    assert_fails(
        bench("rate").envs(Job::new(0, 2, &root, "t").unwrap().env()).env("GIN_TIMEOUT", "200ms"),
        1,
        "for rank 1",
    );
}

#[test]
fn every_benchmark_runs_in_the_simulator_and_says_so() {
    let row = |arguments: &str| {
        let output =
            bench(&format!("{arguments} --backend sim --iters 2 --json")).output().unwrap();
        rows(&output).remove(0)
    };
    for name in ["put-latency", "get-latency", "bandwidth", "rate", "barrier"] {
        let row = row(&format!("{name} --seed 7 --sizes 16 --ranks 3"));
        assert_eq!((&row["simulated"]["seed"], &row["wrong"]), (&7.into(), &0.into()), "{row}");
    }
    let [first, again, other] = [1, 1, 2]
        .map(|seed| row(&format!("put-latency --sizes 8 --seed {seed}"))["p50_us"].clone());
    assert!(first == again && first != other);
    // Each way, a put and its signal take 1 µs each to send and 20 µs to cross.
    let modelled =
        row("put-latency --sizes 8 --link-latency 20US --link-rate 1m --link-bandwidth 50GB/s");
    assert!((modelled["p50_us"].as_f64().unwrap() - 44.0).abs() < 0.1, "{modelled}");
}

#[test]
fn a_bad_value_is_blamed_on_its_flag() {
    for flag in ["--contexts 0", "--contexts 257", "--ranks-per-node 0"] {
        let output = bench(&format!("rate {flag}")).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{message}");
        let (name, _) = flag.split_once(' ').unwrap();
        assert!(message.contains(name) && !message.contains("GIN_"), "{message}");
    }
}

#[test]
fn pretend_nodes_get_no_warning_about_rdma() {
    let output = bench("put-latency --ranks-per-node 1 --sizes 8 --iters 1 --json").output();
    let output = output.unwrap();
    assert_eq!(rows(&output).len(), 1);
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

#[test]
fn the_gpu_is_timed_by_default_if_there_is_one() {
    let mut doctor = gin("doctor --json");
    let report = doctor.env("GIN_BACKEND", "cuda").output().unwrap().stdout;
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    let mut findings = report["findings"].as_array().unwrap().iter();
    let has_gpu = findings.any(|finding| finding["check"] == "gpu" && finding["level"] == "ok");
    let mut bench = bench("put-latency --sizes 8 --iters 1 --json");
    let rows = rows(&bench.env_remove("GIN_BACKEND").output().unwrap());
    assert_eq!(rows[0]["backend"], if has_gpu { "cuda" } else { "cpu" });
}
