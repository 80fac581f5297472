//! Warnings and log lines reach the user of an ordinary program. Each program is this binary, run
//! again with one of its ignored tests.

use gin_host::{Config, Error, ProxyCpus, run_local};
use std::process::Command;

const WARNING: &str =
    "GIN_TIMOUT is set, but gin-rt has no such variable; the nearest is GIN_TIMEOUT";

fn connect_twice() {
    for _ in 0..2 {
        run_local(2, &Config::from_env().unwrap(), |_| Ok::<_, Error>(())).unwrap();
    }
}

/// Panics if there is a subscriber already.
fn subscribe_on_stdout() {
    tracing::subscriber::set_global_default(tracing_subscriber::fmt().finish()).unwrap();
}

#[test]
#[ignore = "a program that the other tests run"]
fn subscribes_last() {
    connect_twice();
    subscribe_on_stdout();
}

#[test]
#[ignore = "a program that the other tests run"]
fn subscribes_first() {
    subscribe_on_stdout();
    connect_twice();
}

#[test]
#[ignore = "a program that the other tests run"]
fn never_subscribes() {
    connect_twice();
}

#[test]
#[ignore = "a program that the other tests run"]
fn pins_its_proxy() {
    let core = rustix::thread::sched_getcpu();
    let config = Config::default().proxy_cpus(ProxyCpus::List(vec![core]));
    run_local(1, &config, |_| Ok::<_, Error>(())).unwrap();
}

/// How often the warning is on stdout, and on stderr.
fn warnings(program: &str, log: &str) -> [usize; 2] {
    count_in_output(program, log, WARNING)
}

/// How often `words` are on stdout, and on stderr, when `program` runs with `GIN_LOG` set to `log`.
fn count_in_output(program: &str, log: &str, words: &str) -> [usize; 2] {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", "--nocapture", program])
        .envs([("GIN_TIMOUT", "5s"), ("GIN_LOG", log)])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).matches(words).count())
}

#[test]
fn a_warning_is_printed_once_and_leaves_room_for_a_later_subscriber() {
    assert_eq!(warnings("subscribes_last", ""), [0, 1]);
}

#[test]
fn a_programs_own_subscriber_gets_the_warning_instead() {
    assert_eq!(warnings("subscribes_first", ""), [1, 0]);
}

#[test]
fn the_log_level_can_silence_it() {
    assert_eq!(warnings("never_subscribes", "off"), [0, 0]);
    assert_eq!(warnings("never_subscribes", "warn"), [0, 1]);
}

#[test]
fn the_filter_gin_host_covers_the_crates_below_that() {
    let line_of_gin_base = "proxy thread 0 runs on cores";
    assert_eq!(count_in_output("pins_its_proxy", "gin_host=info", line_of_gin_base), [0, 1]);
    assert_eq!(count_in_output("pins_its_proxy", "gin_proxy=info", line_of_gin_base), [0, 0]);
}
