//! The `gin` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    // SAFETY: no other thread has been started.
    ExitCode::from(unsafe { gin_rt::command::main(std::env::args_os(), None) })
}
