//! Help, completions, terminals, Ctrl-C and closed pipes.

use crate::support::{bench, gin, printed};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use serde_json::Value;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

#[test]
fn each_help_has_an_example() {
    for name in ["", "bench", "completions", "doctor", "new", "run", "status"] {
        let help = printed(&gin(&format!("{name} --help")).output().unwrap());
        let examples = help.split_once("\nExample").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&format!("gin {name}")), "{help}");
    }
}

#[test]
fn bash_completes_commands_benchmarks_and_flags() {
    let script = printed(&gin("completions Bash").output().unwrap());
    for (typed, completed) in
        [("do", "doctor"), ("bench put-", "put-latency"), ("bench rate --pl", "--plot")]
    {
        let complete = format!(
            "{script}
            COMP_WORDS=(gin {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _gin gin ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        let output = Command::new("bash").args(["-c", &complete]).output().unwrap();
        assert_eq!(printed(&output).trim(), completed);
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let run = "bench put-latency --sizes 8,16 --iters 2";
    for arguments in ["--help", "completions zsh", "status", run, &format!("{run} --csv")] {
        let (reader, closed) = io::pipe().unwrap();
        drop(reader);
        let mut command = gin(arguments);
        command.env("GIN_LOG", "info").stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(command.status().unwrap().code(), Some(0), "{arguments}");
    }
}

#[test]
fn only_a_terminal_gets_a_progress_bar_and_it_is_cleared() {
    let arguments = "put-latency --sizes 8,4K --iters 20 --warmup 1 --processes --csv";
    assert_eq!(String::from_utf8_lossy(&bench(arguments).output().unwrap().stderr), "");

    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&master).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(ptsname(&master, Vec::new()).unwrap(), flags, Mode::empty());
    let child = bench(arguments).env("TERM", "xterm").stderr(terminal.unwrap()).spawn().unwrap();
    let mut screen = Vec::new();
    // The read ends with an error once no process has the terminal open.
    let _ = File::from(master).read_to_end(&mut screen);
    let screen = String::from_utf8_lossy(&screen);
    assert!(screen.contains("4K, size 2 of 2") && screen.contains("/21 rounds"), "{screen}");
    assert!(screen.ends_with("\x1b[2K"), "{screen:?}");
    assert_eq!(printed(&child.wait_with_output().unwrap()).lines().count(), 3);
}

#[test]
fn ctrl_c_ends_all_ranks_with_one_message_and_keeps_the_plot() {
    let endless = ["8"; 10_000].join(",");
    for flags in ["", "--processes", "--backend sim"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = bench(&format!("put-latency --sizes {endless} --json {flags}"));
        command.args(["--iters=20", "--plot=plot.svg"]).current_dir(&folder).process_group(0);
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let second: Value = lines.nth(1).unwrap().unwrap().parse().unwrap();
        kill_process_group(Pid::from_child(&child), Signal::INT).unwrap();
        assert!(lines.all(|line| line.unwrap().parse::<Value>().is_ok()));

        let output = child.wait_with_output().unwrap();
        let ending = (output.status.signal(), &*String::from_utf8_lossy(&output.stderr));
        assert_eq!(ending, (Some(Signal::INT.as_raw()), "gin: interrupted\n"), "{flags}");
        let peer = Pid::from_raw(second["sides"][1]["pid"].as_i64().unwrap() as i32).unwrap();
        assert!(test_kill_process(peer).is_err(), "{flags}");
        let svg = std::fs::read_to_string(folder.path().join("plot.svg")).unwrap();
        assert!(svg.contains("<circle") && svg.trim_end().ends_with("</svg>"), "{flags}: {svg}");
    }
}

#[test]
fn escape_characters_in_settings_stay_text() {
    let red = "\x1b[31m";
    for (arguments, name) in [
        ("bench barrier --iters 1", "GIN_TRANSPORT"),
        ("bench barrier --iters 1", "GIN_LOG"),
        ("bench barrier --iters 1", "GIN_\x1b[31m"),
        ("doctor", "GIN_TIMEOUT"),
    ] {
        let output = gin(arguments).env(name, red).output().unwrap();
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(shown.contains("[31m") && !shown.contains(red), "{name:?}: {shown:?}");
    }
}

/// Under MPS, a few processes with 32 hardware queues each exhaust the GPU's.
#[test]
fn ranks_that_are_processes_keep_cudas_number_of_queues() {
    let endless = ["8"; 10_000].join(",");
    let mut command =
        bench(&format!("put-latency --sizes {endless} --iters 20 --json --processes"));
    command.env_remove("CUDA_DEVICE_MAX_CONNECTIONS").process_group(0);
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let row: Value = lines.next().unwrap().unwrap().parse().unwrap();
    // Rank 1 has inherited whatever rank 0 has set for itself.
    let environment = std::fs::read(format!("/proc/{}/environ", row["sides"][1]["pid"]));
    kill_process_group(Pid::from_child(&child), Signal::INT).unwrap();
    lines.for_each(drop);
    child.wait().unwrap();
    let environment = String::from_utf8_lossy(&environment.unwrap()).into_owned();
    assert!(environment.contains("GIN_RANK=1"));
    assert!(!environment.contains("CUDA_DEVICE_MAX_CONNECTIONS"));
}
