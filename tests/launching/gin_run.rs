//! `gin run`.

use crate::support::{BENCH, GIN, Lines, Running, command, eventually, launchers, run};
use rustix::fs::{Mode, OFlags};
use rustix::process::{
    Pid, Signal, ioctl_tiocsctty, kill_process, kill_process_group, setsid, test_kill_process,
};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// Sleeps in a way that a shell's traps can interrupt. An early Ctrl-C may end a `sleep` as it starts.
const IDLE: &str = "while :; do sleep 600 & wait; done";
/// Starts a child, and an orphan in its own session that ignores `SIGTERM`. All three print their ids.
const PROCESS_TREE: &str = "(setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 600' &); \
                      sleep 600 & echo $!; echo $$";

/// `gin run` with these options, whose ranks run `script` in a shell.
fn gin_run(options: &str, script: &str) -> Command {
    // A shell cannot trap a signal that was ignored when it started, as under nohup, so reset them all.
    let mut command = command(&["env", "--default-signal", GIN, "run"], "");
    command.args(options.split(' ')).args(["--", "sh", "-c", script]);
    command
}

/// Reads `count` lines, each with a process id.
fn read_pids(lines: &mut Lines, count: usize) -> Vec<Pid> {
    let pids: Vec<_> = lines
        .take(count)
        .iter()
        .map(|line| Pid::from_raw(line.parse().unwrap()).unwrap())
        .collect();
    assert_eq!(pids.len(), count);
    pids
}

fn all_gone(pids: &[Pid]) -> bool {
    pids.iter().all(|&pid| test_kill_process(pid).is_err())
}

#[test]
fn its_ranks_form_a_job_also_inside_another_launchers() {
    let [(_, outer), ..] = launchers(0, 3, 2);
    let row = run(command(&[GIN, "run", "-n4"], &outer).args(BENCH)).succeeded().row();
    assert_ne!(row["sides"][0]["pid"], row["sides"][1]["pid"]);
}

#[test]
fn its_ranks_can_run_one_program_after_another() {
    let mut job = gin_run("-n4", r#""$@" >/dev/null && "$@""#);
    run(job.arg("sh").args(BENCH)).succeeded().row();
}

#[test]
fn each_job_has_a_root_and_a_token_of_its_own() {
    let [first, second] = [(); 2].map(|()| {
        let script = "echo $GIN_RANK $GIN_LOCAL_RANK $GIN_WORLD_SIZE $GIN_ROOT $GIN_TOKEN";
        let lines = Running::start(&mut gin_run("-n2", script)).lines().take(2);
        let secrets = lines[0].strip_prefix("0 0 2 ").unwrap();
        assert_eq!(lines[1], format!("1 1 2 {secrets}"));
        secrets.split(' ').map(String::from).collect::<Vec<_>>()
    });
    assert!(first[0] != second[0] && first[1] != second[1] && first[1].len() >= 32);
}

#[test]
fn only_rank_0_reads_standard_input() {
    let mut job = Running::start(gin_run("-n3", "echo $GIN_RANK:$(cat)").stdin(Stdio::piped()));
    let mut lines = job.lines();
    assert_eq!(lines.take(2), ["1:", "2:"]);
    job.child().stdin.take().unwrap().write_all(b"typed").unwrap();
    assert_eq!(lines.rest(), "0:typed\n");
    job.finish().succeeded();
}

#[test]
fn the_first_failure_is_named_and_gives_the_status() {
    for (failure, code, words) in
        [("exit 7", 7, "exited with status 7"), ("kill -KILL $$", 137, "SIGKILL")]
    {
        let script = format!("[ $GIN_RANK != 2 ] || {failure}; exec sleep 600");
        let finished = run(&mut gin_run("-n3", &script));
        finished.assert_failed(code, "gin: rank 2 ");
        assert!(finished.stderr.contains(words) && finished.stderr.lines().count() == 1);
    }
}

#[test]
fn the_others_are_asked_to_end_before_they_are_killed() {
    for (grace, on_term) in [("10min", "echo asked; exit 9"), ("2s", "echo asked")] {
        let script = format!(
            "if [ $GIN_RANK = 0 ]; then read line; exit 3; fi; trap '{on_term}' TERM; \
             echo ready; while :; do sleep 0.05 & wait; done"
        );
        let mut job =
            Running::start(gin_run(&format!("-n2 --grace={grace}"), &script).stdin(Stdio::piped()));
        let mut lines = job.lines();
        assert_eq!(lines.take(1), ["ready"]);
        job.finish().assert_failed(3, "rank 0");
        assert_eq!(lines.rest(), "asked\n");
    }
}

#[test]
fn every_rank_gets_each_signal_once() {
    let traps = r#"for s in INT TERM HUP QUIT USR1 USR2; do trap "echo $s" $s; done"#;
    let mut job =
        Running::start(&mut gin_run("-n2 --grace=50ms", &format!("{traps}; echo ready; {IDLE}")));
    let mut lines = job.lines();
    lines.take(2);
    for (signal, name) in [
        (Signal::INT, "INT"),
        (Signal::HUP, "HUP"),
        (Signal::QUIT, "QUIT"),
        (Signal::TERM, "TERM"),
        (Signal::USR1, "USR1"),
        (Signal::USR2, "USR2"),
    ] {
        job.signal(signal);
        assert_eq!(lines.take(2), [name; 2]);
    }
    // They have had their SIGTERM, so only SIGKILL is left.
    drop(job);
    assert_eq!(lines.rest(), "");
}

#[test]
fn a_terminal_gives_rank_0_its_input_and_each_rank_one_interrupt() {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&master).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(ptsname(&master, Vec::new()).unwrap(), flags, Mode::empty());
    let script =
        format!("trap 'echo INT' INT; trap 'echo USR1' USR1; read line; echo :$line; {IDLE}");
    let mut command = gin_run("-n2 --grace=50ms", &script);
    command.stdin(terminal.unwrap());
    // SAFETY: the hook only makes system calls.
    unsafe {
        command.pre_exec(|| Ok(setsid().and_then(|_| ioctl_tiocsctty(rustix::stdio::stdin()))?))
    };
    let mut job = Running::start(&mut command);
    let mut keyboard = File::from(master);
    let mut lines = job.lines();
    keyboard.write_all(b"typed\n").unwrap();
    assert_eq!(lines.take(2), [":", ":typed"]);

    // While gin is stopped, a second interrupt cannot merge with the first.
    job.signal(Signal::STOP);
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(lines.take(2), ["INT"; 2]);
    job.signal(Signal::CONT);
    job.signal(Signal::USR1);
    assert_eq!(lines.take(2), ["USR1"; 2]);
}

#[test]
fn nothing_outlives_a_job_however_its_ranks_end() {
    for code in [0, 5] {
        let script = format!("{PROCESS_TREE}; read line; exit {code}");
        let mut job = Running::start(gin_run("-n1 --grace=50ms", &script).stdin(Stdio::piped()));
        let processes = read_pids(&mut job.lines(), 3);
        drop(job.child().stdin.take());
        assert_eq!(job.child().wait().unwrap().code(), Some(code));
        assert!(all_gone(&processes));
    }
}

#[test]
fn nothing_outlives_a_job_whose_launcher_is_killed() {
    for victim in ["gin", "its group", "the supervisor"] {
        let mut command = gin_run("-n2 --grace=50ms", &format!("echo $PPID; {PROCESS_TREE}; wait"));
        let mut job = Running::start(command.process_group(0));
        let mut processes = read_pids(&mut job.lines(), 8);
        // Both ranks have printed their parent's id, so it is the one that appears twice.
        let supervisor = processes.windows(2).find(|pair| pair[0] == pair[1]).unwrap()[0];
        processes.retain(|&pid| pid != supervisor);
        match victim {
            "gin" => kill_process(job.pid(), Signal::KILL),
            "the supervisor" => kill_process(supervisor, Signal::KILL),
            _ => {
                eventually(|| rustix::process::getpgid(Some(supervisor)) == Ok(supervisor));
                kill_process_group(job.pid(), Signal::KILL)
            }
        }
        .unwrap();
        eventually(|| all_gone(&processes));
        assert_ne!(job.finish().code, Some(0));
    }
}

#[test]
fn a_program_that_cannot_start_is_named_once() {
    for (arguments, code, words) in [
        ("-n4 -- no-such-program", 127, "`no-such-program`"),
        ("-n4 /dev/null", 126, "executable"),
        ("-n0 true", 2, "1 to 65536"),
        ("-n2", 2, "required"),
        ("-n2 --grace=5 true", 2, "unit"),
    ] {
        let finished = run(command(&[GIN, "run"], "").args(arguments.split(' ')));
        finished.assert_failed(code, words);
        assert!(code == 2 || finished.stderr.lines().count() == 1, "{finished:?}");
    }
}

#[test]
fn with_min_ranks_the_job_goes_on_until_too_few_are_left() {
    let mut job =
        gin_run("-n3 --min-ranks=2", "[ $GIN_RANK != 2 ] || exit 7; sleep 0.3; echo done");
    let finished = run(&mut job).succeeded();
    assert_eq!(finished.stdout, "done\ndone\n");
    assert!(finished.stderr.contains("rank 2") && finished.stderr.contains("the job goes on"));
    run(&mut gin_run("-n3 --min-ranks=2", "[ $GIN_RANK = 0 ] || exit 7; exec sleep 600"))
        .assert_failed(7, "ending the others");
    run(&mut gin_run("-n3 --min-ranks=4", "true")).assert_failed(2, "more than the 3 ranks");
}
