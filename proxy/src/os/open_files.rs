//! The limit on a process's open files. A rank has several sockets for each peer, and the usual soft
//! limit of 1,024 is soon reached.

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io;

/// Raises the soft limit to the hard one, as NCCL does.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    // If this is refused, the process keeps its old limit, and an error at that limit explains
    // itself.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Whether the error is `EMFILE`.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::MFILE)
}

/// Returns the advice to append to an error's message, if the message ends with that of `EMFILE`.
pub(crate) fn remedy_for(message: &str) -> Option<String> {
    if !message.ends_with(&io::Error::from(Errno::MFILE).to_string()) {
        return None;
    }
    let limit = getrlimit(Resource::Nofile).current?;
    Some(format!(
        "; this process may have at most {limit} open files, so raise the hard limit (`ulimit -Hn`, \
         or LimitNOFILE under systemd)"
    ))
}
