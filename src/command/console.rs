//! Writing to the user's terminal. Control characters are escaped, since the text may quote a peer or a
//! file.

use crate::{Error, ErrorKind, Result};
use gin_host::status::printable;
use std::io::{self, Write};

/// Writes one line to standard error, after the name of the command.
pub fn print_message(message: impl std::fmt::Display) {
    // One write keeps the line whole among other ranks' output. If it fails, there is nobody to tell.
    let _ = io::stderr().write_all(printable(&format!("gin: {message}\n")).as_bytes());
}

/// Writes to standard output. It is no error if the reader has closed the pipe, as `head` does.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(printable(text).as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(why) if why.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Setup, format_args!("writing the report: {why}")))
        }
        _ => Ok(()),
    }
}

/// Writes `report` to standard output, as one line of JSON.
pub fn print_json(report: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string(report).map_err(|why| Error::new(ErrorKind::Internal, why))?;
    print(&(json + "\n"))
}
