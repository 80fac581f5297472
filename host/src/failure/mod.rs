//! Failure handling: which ranks have failed, who is to blame, and which waits end.

pub mod calls;
pub mod lookout;
pub mod watch;
