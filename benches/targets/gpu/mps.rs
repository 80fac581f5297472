//! The MPS daemon, without which processes take turns on the GPU.

use crate::part::PartError;
use crate::program;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

/// A daemon that runs until the standard input of its `script` is closed.
struct Daemon {
    script: Child,
    pipe_directory: String,
}

/// All parts share one daemon, since its server takes seconds to start.
static DAEMON: Mutex<Option<Daemon>> = Mutex::new(None);

fn start() -> Result<Daemon, PartError> {
    let mut script = Command::new("benches/with-mps")
        .args(["sh", "-c", r#"echo "$CUDA_MPS_PIPE_DIRECTORY"; cat"#])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let first_line =
        script.stdout.as_mut().and_then(|stdout| BufReader::new(stdout).lines().next());
    match first_line {
        Some(line) => Ok(Daemon { pipe_directory: line?, script }),
        None => {
            program::parse_output::<()>(&script.wait_with_output()?)?;
            Err(PartError::Failed("benches/with-mps ended early".into()))
        }
    }
}

/// Makes `command` a client of the daemon, which is started if need be.
pub fn join(command: &mut Command) -> Result<(), PartError> {
    let mut daemon = DAEMON.lock().unwrap_or_else(PoisonError::into_inner);
    let running = match daemon.take() {
        Some(running) => running,
        None => start()?,
    };
    command.env("CUDA_MPS_PIPE_DIRECTORY", &running.pipe_directory).env("PEERS_UNDER_MPS", "1");
    *daemon = Some(running);
    Ok(())
}

/// Stops the daemon, if it was started.
pub fn stop() {
    if let Some(mut daemon) = DAEMON.lock().unwrap_or_else(PoisonError::into_inner).take() {
        _ = daemon.script.wait(); // This closes its standard input first.
    }
}
