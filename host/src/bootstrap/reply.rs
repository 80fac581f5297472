//! What rank 0 sends to a rank that it has admitted.

use super::deadline::Deadline;
use super::message_list::MessageList;
use super::message_socket::MessageSocket;
use gin_base::error::{Error, ErrorKind};
use gin_base::job::Job;

/// Rank 0's reason why the job cannot go on. The handshake has one too, so its layout is fixed.
pub type RootError = (ErrorKind, String);

/// Rank 0's half of an exchange: every rank's message for the receiver.
pub type Reply = Result<MessageList, RootError>;

pub fn to_root_error(error: &Error) -> RootError {
    (error.kind(), error.to_string())
}

/// On rank 0: sends `error` in place of a rank's next reply.
pub fn send_error(socket: &mut MessageSocket, error: &Error, deadline: &Deadline) {
    // If this fails the rank has gone, and need not be told.
    let _ = socket.send(&Reply::Err(to_root_error(error)), deadline);
}

/// On another rank: the error to return for one that rank 0 has sent.
pub fn error_from_root(job: &Job, (kind, why): RootError) -> Error {
    Error::new(kind, format_args!("rank 0 at {} says: {why}", job.root))
}
