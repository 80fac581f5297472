//! Messages to the user.

use gin_host::status::printable;
use gin_rt::{Error, ErrorKind, Result};
use std::io::{self, Write};

pub fn print_message(message: impl std::fmt::Display) {
    // In one write, since other ranks share the terminal. If it fails there is nobody to tell.
    let _ = io::stderr().write_all(printable(&format!("gin: {message}\n")).as_bytes());
}

/// Writes to standard output. A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(printable(text).as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(why) if why.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Setup, format_args!("writing the report: {why}")))
        }
        _ => Ok(()),
    }
}

pub fn print_json(report: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string(report).map_err(|why| Error::new(ErrorKind::Internal, why))?;
    print(&(json + "\n"))
}
