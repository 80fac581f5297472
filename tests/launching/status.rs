//! `gin status`, on live ranks and on their dumps.

use crate::support::{
    Finished, GIN, Running, Scratch, command, eventually, run, test_command_line,
};
use gin_rt::device::Signal;
use gin_rt::{Communicator, Config, Job};
use rustix::process::Signal as OsSignal;
use serde_json::{Value, json};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::{env, fs};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/launching/dump-version-1.json");
/// The test that the others start as their ranks.
const RANK_TEST: &str = "status::a_rank";

/// Not a test by itself, but the program of the other tests' ranks. It signals rank 0, plays its `ROLE`,
/// and stays alive until its input closes.
///
/// A role is the number of a rank to wait for in vain, `barrier`, `often` to time out repeatedly, or
/// `idle`.
#[test]
#[ignore = "other tests run it"]
fn a_rank() {
    let Ok(role) = env::var("ROLE") else { return };
    let comm = Communicator::connect(&Job::from_env().unwrap(), &Config::from_env().unwrap());
    let comm = comm.unwrap();
    let stream = comm.stream();
    stream.signal(0, Signal::new(1), 1).and(stream.synchronize()).and(comm.host_barrier()).unwrap();
    let wait = |peer| stream.wait_from(peer, Signal::new(0), 1).and(stream.synchronize());
    match (&*role, role.parse()) {
        (_, Ok(peer)) => drop(wait(peer).unwrap_err()),
        ("barrier", _) => drop(comm.host_barrier().unwrap_err()),
        ("often", _) => {
            for _ in 0..6 {
                drop(wait(0).unwrap_err());
            }
        }
        _ => {}
    }
    let _ = std::io::stdin().read(&mut [0]);
}

/// The processes of a job, in rank order.
struct Ranks(Vec<Running>);

impl Ranks {
    fn start(roles: &[&str], variables: &str) -> Self {
        let start = |(job, role): (&Job, &&str)| {
            let mut command = command(&test_command_line(RANK_TEST), variables);
            Running::start(command.envs(job.env()).env("ROLE", role).stdin(Stdio::piped()))
        };
        Self(Job::local_processes(roles.len()).unwrap().iter().zip(roles).map(start).collect())
    }

    /// Runs `gin status` on only these ranks, and not on those of other tests.
    fn status(&self, flags: &[&str]) -> Finished {
        let pids = Vec::from_iter(self.0.iter().map(|rank| rank.pid().to_string()));
        status(&[&["--pid", &pids.join(",")], flags].concat())
    }

    /// Polls `gin status` until `holds` accepts its report.
    #[track_caller]
    fn wait_for_report(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let mut report = Value::Null;
        eventually(|| {
            report = serde_json::from_str(&self.status(&["--json"]).stdout).unwrap_or_default();
            !report.is_null() && holds(&report)
        });
        report
    }
}

fn status(words: &[&str]) -> Finished {
    run(&mut command(&[&[GIN, "status"], words].concat(), ""))
}

/// The report that `gin status` makes of a file or a folder.
#[track_caller]
fn merged(path: &str) -> Value {
    serde_json::from_str(&status(&["--json", path]).succeeded().stdout).unwrap()
}

/// The first verdict's kind and ranks.
fn verdict(report: &Value) -> Value {
    json!([report["verdicts"][0]["kind"], report["verdicts"][0]["ranks"]])
}

fn waiting_ranks(report: &Value) -> usize {
    let states = report["communicators"].as_array().unwrap().iter();
    states.filter(|state| state["waits"] != json!([])).count()
}

#[test]
fn stuck_ranks_show_their_paths_counters_and_waits_and_whom_they_lead_to() {
    let variables = "GIN_PRETEND_NODE_SIZE=2 GIN_IB_DISABLE=1";
    let ranks = Ranks::start(&["2", "idle", "1"], variables);
    // On a busy machine, two ranks may also be seen waiting while the first signal is on its way.
    let report = ranks.wait_for_report(|report| {
        let requests = &report["communicators"][2]["peers"][0]["requests"];
        waiting_ranks(report) == 2 && requests["outstanding"] == 0
    });
    assert_eq!(verdict(&report), json!(["awaited", [1]]), "{report}");
    let last = &report["communicators"][2];
    let requests = json!({"posted": 1, "outstanding": 0, "backlog": 0});
    assert_eq!(last["peers"][0], json!({"rank": 0, "path": "tcp", "requests": requests}));
    assert_eq!(last["rings"][0]["capacity"], 8192);

    let text = ranks.status(&[]).succeeded().stdout;
    for words in ["errors: 0", "direct to ranks 0-1", "rank 1 has no wait"] {
        assert!(text.contains(words), "{text}");
    }
    let scratch = Scratch::new();
    let saved = report.to_string();
    fs::write(scratch.path("saved"), saved).unwrap();
    assert_eq!(merged(&scratch.path("saved")), report);
}

#[test]
fn a_kernel_and_a_host_call_that_wait_for_each_other_are_a_cycle() {
    let report =
        Ranks::start(&["1", "barrier"], "").wait_for_report(|report| waiting_ranks(report) == 2);
    assert_eq!(verdict(&report), json!(["cycle", [0, 1]]), "{report}");
}

#[test]
fn a_stopped_rank_does_not_hold_up_the_report_and_is_blamed() {
    let mut ranks = Ranks::start(&["1", "idle"], "");
    ranks.wait_for_report(|report| waiting_ranks(report) == 1);
    ranks.0[1].signal(OsSignal::STOP);
    let report = ranks.wait_for_report(|report| report["unanswered"] != json!([]));
    assert_eq!(report["unanswered"][0]["pid"], ranks.0[1].child().id());
    assert!(report["unanswered"][0]["reason"].as_str().unwrap().contains("stopped"), "{report}");
    assert_eq!(report["verdicts"][0]["ranks"], json!([1]), "{report}");
}

#[test]
fn the_dumps_of_a_killed_ranks_peers_name_it() {
    let scratch = Scratch::new();
    let folder = scratch.path("new/dumps");
    let ranks = Ranks::start(&["1", "2", "idle"], &format!("GIN_DUMP_DIR={folder}"));
    ranks.wait_for_report(|report| waiting_ranks(report) == 2);
    assert!(!fs::exists(&folder).unwrap(), "nothing has failed yet");
    ranks.0[2].signal(OsSignal::KILL);
    for rank in ranks.0 {
        drop(rank.finish());
    }

    let report = merged(&folder);
    assert_eq!(verdict(&report), json!(["cause", [2]]), "{report}");
    for file in fs::read_dir(&folder).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn the_dumps_of_ranks_that_timed_out_name_the_rank_that_they_waited_for() {
    // Both jobs wait out their timeouts at the same time.
    let jobs = [["1", "2", "idle"], ["barrier", "barrier", "idle"]].map(|roles| {
        let scratch = Scratch::new();
        let variables = format!("GIN_DUMP_DIR={} GIN_TIMEOUT=2s", scratch.path("dumps"));
        (roles, Ranks::start(&roles, &variables), scratch)
    });
    for (roles, mut ranks, scratch) in jobs {
        let _idle = ranks.0.pop();
        for rank in ranks.0 {
            drop(rank.finish().succeeded());
        }
        let report = merged(&scratch.path("dumps"));
        assert_eq!(verdict(&report), json!(["awaited", [2]]), "{roles:?}: {report}");
    }
}

#[test]
fn the_dump_of_a_rank_that_could_not_connect_names_the_rank_that_never_came() {
    let scratch = Scratch::new();
    let variables = format!("GIN_DUMP_DIR={} GIN_TIMEOUT=100ms", scratch.path(""));
    let mut rank = command(&[GIN, "bench", "barrier"], &variables);
    run(rank.envs(Job::local_processes(2).unwrap()[0].env())).assert_failed(1, "for rank 1");
    let report = merged(&scratch.path(""));
    assert_eq!(verdict(&report), json!(["awaited", [1]]), "{report}");
}

#[test]
fn lanes_that_have_failed_over_are_shown() {
    let mut dump: Value = serde_json::from_slice(&fs::read(FIXTURE).unwrap()).unwrap();
    let detours =
        [0, 1].map(|context| json!({"context": context, "peer": 1, "device": "mlx5_7", "port": 2}));
    dump["communicators"][0]["failovers"] = json!({"count": 5, "returns": 3, "detours": detours});
    let scratch = Scratch::new();
    fs::write(scratch.path("dump"), dump.to_string()).unwrap();
    let text = status(&[&scratch.path("dump")]).succeeded().stdout;
    let lines = "failover moves: 5, returns: 3\n  detour   lanes to rank 1 leave by mlx5_7:2\n";
    assert!(text.contains(lines), "{text}");
}

#[test]
fn a_process_that_fails_often_keeps_four_dumps() {
    let scratch = Scratch::new();
    let variables = format!("GIN_DUMP_DIR={} GIN_TIMEOUT=500ms", scratch.path(""));
    Ranks::start(&["often"], &variables).0.remove(0).finish().succeeded();
    assert_eq!(fs::read_dir(&scratch.0).unwrap().count(), 4);
}

#[test]
fn a_dump_folder_that_cannot_be_used_is_refused_at_the_start() {
    let variables = format!("GIN_DUMP_DIR={FIXTURE}/dumps");
    run(&mut command(&[GIN, "bench", "barrier"], &variables)).assert_failed(2, "GIN_DUMP_DIR");
}

#[test]
fn a_dump_of_version_1_is_read_whatever_fields_are_added_to_it() {
    fn add_fields(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                for field in fields.values_mut() {
                    add_fields(field);
                }
                fields.insert("from_a_later_release".into(), json!({"x": [1]}));
            }
            Value::Array(items) => {
                for item in items {
                    add_fields(item);
                }
            }
            _ => {}
        }
    }
    let mut dump: Value = serde_json::from_slice(&fs::read(FIXTURE).unwrap()).unwrap();
    let report = merged(FIXTURE);
    assert_eq!(
        (&report["errors"], &report["communicators"]),
        (&dump["errors"], &dump["communicators"])
    );
    assert_eq!(verdict(&report), json!(["cause", [1]]));

    let scratch = Scratch::new();
    add_fields(&mut dump);
    fs::write(scratch.path("gin-a.json"), dump.to_string()).unwrap();
    fs::copy(FIXTURE, scratch.path("gin-b.json")).unwrap();
    assert_eq!(merged(&scratch.path("")), report);
}

#[test]
fn what_is_not_a_dump_is_refused_by_name() {
    let scratch = Scratch::new();
    let dump = fs::read_to_string(FIXTURE).unwrap();
    status(&[&scratch.path("")]).assert_failed(2, "no dumps");
    status(&[&scratch.path("absent")]).assert_failed(2, "absent: No such file");
    status(&["--pid", &std::process::id().to_string()]).assert_failed(2, "no communicator");
    for (contents, words) in [
        (r#"{"version": 2, "errors": 7}"#, "file: it has format version 2"),
        ("[1]", "no format version"),
        (r#"{"version": 1}"#, "missing field"),
        (&dump[..dump.len() / 2], "not a gin-rt report"),
        (&"[".repeat(100_000), "not a gin-rt report"),
    ] {
        fs::write(scratch.path("file"), contents).unwrap();
        status(&[&scratch.path("file")]).assert_failed(2, words);
    }
}

#[test]
fn escape_characters_in_a_host_name_stay_text() {
    let scratch = Scratch::new();
    let dump = fs::read_to_string(FIXTURE).unwrap().replace("node09", r"node\u001b[31m");
    fs::write(scratch.path("file"), dump).unwrap();
    let shown = status(&[&scratch.path("file")]).succeeded().stdout;
    assert!(shown.contains("[31m") && !shown.contains('\x1b'), "{shown:?}");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(run(command(&[GIN, "status", FIXTURE], "").stdout(writer)).succeeded().stderr, "");
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn ranks_in_other_namespaces_are_found_but_not_by_another_user() {
    // The outer namespace hides every process but this test's.
    let script = r#"
        sleep 600 | unshare -mnpf sh -c 'mount -t tmpfs none /dev/shm; exec "$@"' sh "$@" >&2 &
        for try in $(seq 200); do "$0" status | grep -q 'rank 0 of 1' && break; sleep 0.1; done
        "$0" status --json
        setpriv --reuid=65534 /proc/self/fd/3 status --json 3<"$0"
        stat -Lc %a $(find /proc/[0-9]*/fd -lname '*gin-status.sock*')"#;
    let mut command =
        command(&["unshare", "-pf", "--mount-proc", "sh", "-c", script, GIN], "ROLE=idle");
    command.args(test_command_line(RANK_TEST));
    let finished = run(command.envs(Job::local_processes(1).unwrap()[0].env())).succeeded();
    let lines = Vec::from_iter(finished.stdout.lines().map(|line| line.parse::<Value>().unwrap()));
    assert_eq!(lines[0]["communicators"][0]["world_size"], 1, "{finished:?}");
    assert_eq!((&lines[1]["communicators"], &lines[2]), (&json!([]), &json!(600)));
}

#[test]
fn reports_open_when_joined_piped_or_saved_with_a_byte_order_mark() {
    let scratch = Scratch::new();
    let file = scratch.path("reports.json");
    let first = fs::read_to_string(FIXTURE).unwrap();
    let second = first.replace("\"rank\": 0", "\"rank\": 7");
    let ranks_in = |arguments: &[&str]| {
        let mut status = command(&[&[GIN, "status", "--json"], arguments].concat(), "");
        let finished = run(status.stdin(fs::File::open(&file).unwrap())).succeeded();
        let report: Value = finished.stdout.parse().unwrap();
        report["communicators"].as_array().unwrap().len()
    };
    fs::write(&file, &second).unwrap();
    let expected = ranks_in(&[FIXTURE, &file]);
    assert!(expected > ranks_in(&[FIXTURE]));
    for joined in [format!("{first}{second}"), format!("\u{feff}{first}\r\n\u{feff}{second}")] {
        fs::write(&file, joined).unwrap();
        assert_eq!([ranks_in(&[&file]), ranks_in(&["-"])], [expected; 2]);
    }
    let utf16 = "\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, cause) in [(utf16, "UTF-16"), (Vec::new(), "it is empty")] {
        fs::write(&file, bytes).unwrap();
        run(&mut command(&[GIN, "status", &file], "")).assert_failed(2, cause);
    }
}
